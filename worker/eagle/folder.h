/* Tells an EAGLE head from a draft model, and works out from its files what it computes. */
#pragma once

#include "worker/eagle/head.h"
#include "worker/model/checkpoint.h"

/* A zeroed one is closed. */
struct eagle_folder {
    struct checkpoint *checkpoint; /* NULL if the folder holds no head. */
    struct eagle_spec spec;        /* Points into this struct. */

    /* The rest is private. */
    struct id_list draft_ids;
};

/* Refuses by name a variant that would be computed wrongly, and a head that does not fit the target. Errors
 * begin with a file's path. Close it even after one. */
bool eagle_folder_open(struct eagle_folder *folder, const char *path, const struct model_spec *target,
                       struct error *err);
void eagle_folder_close(struct eagle_folder *folder);
