/* Weights or an adapter that a client has sent, as a folder in --spool-dir that workers load like any other.
 * One thread at a time. */
#pragma once

#include <stdint.h>

#include "lockstep/v1/inference.pb-c.h"
#include "router/spool/spool.h"

struct upload;

/* ---- For the call that receives it. These write files, so call them on the task pool. */

/* Checks the header, and takes the room for all that it lists. */
struct upload *upload_begin(struct spool *spool, const Lockstep__V1__UploadHeader *header, struct error *err);

/* The next bytes of the tensors. It may alter the list of pieces. */
bool upload_write(struct upload *upload, struct iovec *pieces, size_t count, struct error *err);

/* Fails unless all bytes have come. */
bool upload_end(struct upload *upload, struct error *err);

/* ---- For the engine */

/* What the call asked for; see UploadHeader. */
struct upload_terms {
    struct span adapter; /* Empty for the model's weights. */
    bool partial;        /* Only workers that have the served weights may stage it. */
    bool has_drain_seconds;
    uint32_t drain_seconds;
};

struct upload_terms upload_terms(const struct upload *upload);

/* Absolute, and without links. */
const char *upload_folder(const struct upload *upload);

/* For the model's weights, once no other call can switch them: lays a partial upload over the folder of the
 * served weights. `served` is the upload that made that folder, or
 * NULL; the result does not need it to stay. It may copy files, so call it on the task pool. */
bool upload_complete(struct upload *upload, const char *served_folder, const struct upload *served,
                     struct error *err);

/* Has its folder removed, and does not wait for that. Takes NULL. */
void upload_destroy(struct upload *upload);
