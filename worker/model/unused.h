/* What to make of a tensor that the files hold and the model has no use for. */
#pragma once

#include "worker/model/catalog.h"
#include "worker/model/spec.h"

enum unused_verdict {
    UNUSED_HARMLESS,
    UNUSED_UNEXPECTED, /* config.json may be of another model, or the family may lack a part. */
    UNUSED_SCALE,      /* The weights that it belongs to would be served as their raw codes. */
};

enum unused_verdict unused_judge(const struct catalog *catalog, const struct catalog_item *item,
                                 const struct model_spec *spec);
