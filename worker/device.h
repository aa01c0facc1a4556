/* A rank's back end, with all that is built on it. Models, caches, drafters and model runners take their
 * memory from a device and live until it is destroyed, so none has a destructor. One thread.
 *
 * The first failure is kept, and `device_finish` reports it: a caller may make many allocations or
 * transfers and check once. */
#pragma once

#include "common/arena.h"
#include "kernels/collective.h"

struct device {
    struct backend *backend;
    const struct backend_ops *ops;
    struct collective *collective; /* NULL in a group of one. */
    uint32_t rank, ranks;
    struct arena arena;         /* Host memory with the device's lifetime. */
    uint32_t recorders;         /* Counts the users of ops->replay, each of which needs keys of its own. */
    size_t most_gathered_bytes; /* By one all-gather, with every rank's part. */

    /* The rest is private. */
    struct backend_demand demand;
    struct holding *holdings;
    char *staging;
    size_t staging_used_bytes;
    struct error failure;
};

/* Takes over the back end and the collective, which may be NULL. */
struct device *device_create(struct backend *backend, struct collective *collective);
void device_destroy(struct device *device);

/* Raises the back end's scratch memory to cover `demand` too. */
void device_reserve(struct device *device, struct backend_demand demand);

/* Zeroed device memory, host memory for downloads, and weights. Each is NULL after a failure. */
void *device_allocate(struct device *device, size_t count, size_t element_bytes);
void *device_allocate_staging(struct device *device, size_t bytes);
struct matrix *device_create_matrix(struct device *device, const struct matrix_shape *shape);

/* `from` may be reused at once. It waits for the device only if a megabyte is already on its way. */
void device_send(struct device *device, void *to, const void *from, size_t bytes);

/* Within the device, between areas that do not overlap. */
void device_copy(struct device *device, void *to, const void *from, size_t bytes);

/* Waits for the work that has been given, so that the thread shows progress. Not while recording. */
void device_catch_up(struct device *device);

/* Waits for all work. Once it has failed, it always fails. */
bool device_finish(struct device *device, struct error *err);
