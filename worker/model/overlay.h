/* Lays the tensors of partial uploads over the catalog of the whole model underneath. Both sides have lost
 * their wrappers and aliases by then, so one expert may replace its part of a fused stack. */
#pragma once

#include "worker/model/catalog.h"
#include "worker/model/spec.h"

/* Does nothing unless `shards` are of a partial upload. Refuses a name that the catalog lacks.
 *
 * If `spec` has a tied head, either of the two names replaces the embedding. If the last upload has both,
 * `*twin` becomes the head's item, for the caller to compare; otherwise NULL. `twin` may be NULL. */
bool overlay_apply(struct catalog *catalog, struct shards *shards, const struct model_spec *spec,
                   const struct catalog_item **twin, struct error *err);
