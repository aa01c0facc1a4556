#include "worker/device.h"

#include "common/memory.h"
#include "common/numbers.h"
#include "common/progress.h"

enum { STAGING_BYTES = 1 << 20, STAGING_ALIGNMENT = 64 };

/* One thing to give back. Exactly one of the three is set. */
struct holding {
    struct holding *next;
    void *memory, *staging;
    struct matrix *matrix;
};

struct device *device_create(struct backend *backend, struct collective *collective)
{
    struct device *device = NEW(struct device);
    device->backend = backend;
    device->ops = backend->ops;
    device->collective = collective;
    device->rank = collective ? collective->rank : 0;
    device->ranks = collective ? collective->ranks : 1;
    if (!backend->shares_host_memory) device->staging = device_allocate_staging(device, STAGING_BYTES);
    return device;
}

void device_destroy(struct device *device)
{
    if (!device) return;
    /* First, since it aborts a gather that waits for a lost rank, and a release would wait for that. */
    if (device->collective) device->collective->destroy(device->collective);
    for (const struct holding *holding = device->holdings; holding; holding = holding->next) {
        if (holding->memory) device->ops->release(device->backend, holding->memory);
        if (holding->staging) device->ops->release_staging(device->backend, holding->staging);
        if (holding->matrix) device->ops->matrix_destroy(device->backend, holding->matrix);
    }
    device->ops->destroy(device->backend);
    arena_free(&device->arena);
    free(device);
}

static bool has_failed(const struct device *device)
{
    return device->failure.kind != ERROR_NONE;
}

static struct holding *add_holding(struct device *device)
{
    struct holding *holding = ARENA_NEW(&device->arena, struct holding);
    holding->next = device->holdings;
    device->holdings = holding;
    return holding;
}

void device_reserve(struct device *device, struct backend_demand demand)
{
    struct backend_demand *most = &device->demand;
    *most = greater_demand(most, &demand);
    if (!has_failed(device)) device->ops->reserve(device->backend, most, &device->failure);
}

void *device_allocate(struct device *device, size_t count, size_t element_bytes)
{
    if (has_failed(device)) return NULL;
    struct holding *holding = add_holding(device);
    holding->memory = device->ops->allocate(device->backend, count * element_bytes, &device->failure);
    return holding->memory;
}

void *device_allocate_staging(struct device *device, size_t bytes)
{
    if (has_failed(device)) return NULL;
    struct holding *holding = add_holding(device);
    holding->staging = device->ops->allocate_staging(device->backend, bytes, &device->failure);
    return holding->staging;
}

struct matrix *device_create_matrix(struct device *device, const struct matrix_shape *shape)
{
    if (has_failed(device)) return NULL;
    struct holding *holding = add_holding(device);
    holding->matrix = device->ops->matrix_create(device->backend, shape, &device->failure);
    return holding->matrix;
}

static void wait_for_work(struct device *device)
{
    if (has_failed(device)) return;
    if (device->collective)
        device->collective->finish(device->collective, &device->failure);
    else
        device->ops->finish(device->backend, &device->failure);
    device->staging_used_bytes = 0;
    progress_note();
}

static void send_through_staging(struct device *device, char *to, const char *from, size_t bytes)
{
    for (size_t sent = 0, piece; sent < bytes; sent += piece) {
        piece = MIN(bytes - sent, (size_t)STAGING_BYTES);
        if (piece > STAGING_BYTES - device->staging_used_bytes) wait_for_work(device);
        if (has_failed(device)) return;
        char *staged = memcpy(device->staging + device->staging_used_bytes, from + sent, piece);
        device->staging_used_bytes += ROUND_UP(piece, STAGING_ALIGNMENT);
        device->ops->upload(device->backend, to + sent, staged, piece);
    }
}

void device_send(struct device *device, void *to, const void *from, size_t bytes)
{
    if (bytes == 0 || has_failed(device)) return;
    if (device->backend->shares_host_memory)
        device->ops->upload(device->backend, to, from, bytes);
    else
        send_through_staging(device, to, from, bytes);
}

static struct copy_args rows_of(char *to, const char *from, size_t row_bytes, size_t rows)
{
    return (struct copy_args){.to = to,
                              .from = from,
                              .to_stride_bytes = row_bytes,
                              .from_stride_bytes = row_bytes,
                              .row_bytes = row_bytes,
                              .rows = (uint32_t)rows};
}

/* A GPU shares a copy out by its rows. */
void device_copy(struct device *device, void *to, const void *from, size_t bytes)
{
    enum { ROW_BYTES = 8 << 10 };
    const size_t whole_bytes = bytes - bytes % ROW_BYTES;
    struct copy_args copies[2];
    uint32_t count = 0;
    if (whole_bytes > 0) copies[count++] = rows_of(to, from, ROW_BYTES, whole_bytes / ROW_BYTES);
    if (whole_bytes < bytes)
        copies[count++] =
            rows_of((char *)to + whole_bytes, (const char *)from + whole_bytes, bytes - whole_bytes, 1);
    if (count > 0) device->ops->copy(device->backend, copies, count);
}

void device_catch_up(struct device *device)
{
    if (!device->backend->shares_host_memory) wait_for_work(device);
}

bool device_finish(struct device *device, struct error *err)
{
    wait_for_work(device);
    if (has_failed(device)) *err = device->failure;
    return !has_failed(device);
}
