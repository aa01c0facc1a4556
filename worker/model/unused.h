/* What to make of a tensor that the files hold and the model has no use for. */
#pragma once

#include "worker/model/catalog.h"
#include "worker/model/spec.h"

enum unused_verdict {
    UNUSED_HARMLESS,
    UNUSED_UNEXPECTED, /* config.json may be of another model, or the family may lack a part. */
    UNUSED_UPLOADED,   /* The same in an upload, whose sender takes success to mean that it is served. */
    UNUSED_SCALE,      /* The weights that it belongs to would be served as their raw codes. */
    UNUSED_ACTIVATION_SCALE, /* Of a quantised checkpoint, which is served as its dequantised weights. */
    UNUSED_VERDICTS,
};

/* A zeroed one is empty. */
struct unused_tally {
    size_t counts[UNUSED_VERDICTS];
    const struct catalog_item *first[UNUSED_VERDICTS];
};

/* Whether the name and the spec say so. */
bool unused_is_harmless(const struct catalog *catalog, const char *name, const struct model_spec *spec);

void unused_count(struct unused_tally *tally, const struct catalog *catalog, const struct catalog_item *item,
                  const struct model_spec *spec);

/* Refuses those that may do harm. If it `logs`, it tells of those that the spec tolerates. */
bool unused_judge(const struct unused_tally *tally, const char *listing, const struct model_spec *spec,
                  bool logs, struct error *err);
