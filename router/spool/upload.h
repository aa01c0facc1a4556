/* Weights or an adapter that a client has sent, as a folder in --spool-dir that workers load like any other.
 * One thread at a time. */
#pragma once

#include <stdint.h>

#include "common/error.h"
#include "common/span.h"

struct upload;

/* What the call asked for; see UploadHeader. */
struct upload_terms {
    struct span adapter; /* Empty for the model's weights. */
    bool has_drain_seconds;
    uint32_t drain_seconds;
};

struct upload_terms upload_terms(const struct upload *upload);

/* Absolute, and without links. */
const char *upload_folder(const struct upload *upload);

/* For the model's weights, once no other call can switch them: takes what the upload lacks, such as the
 * configuration, from the folder of the served weights. `served` is the upload that made that folder, or
 * NULL; the result does not need it to stay. It may copy files, so call it on the task pool. */
bool upload_complete(struct upload *upload, const char *served_folder, const struct upload *served,
                     struct error *err);

/* Has its folder removed, and does not wait for that. Takes NULL. */
void upload_destroy(struct upload *upload);
