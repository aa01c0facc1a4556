#include "worker/staging.h"

#include "common/check.h"
#include "common/hosts.h"
#include "common/memory.h"
#include "common/numbers.h"
#include "kernels/cpu/machine.h"
#include "kernels/cpu/pages.h"
#include "worker/errand.h"
#include "worker/model/destination.h"

enum { ALIGNMENT_BYTES = 64 };

struct staging {
    struct worker *worker;
    char *folder;
    struct errand errand;
    bool is_read;

    /* The reading thread's, until it has ended: */
    struct page_heap heap;
    char *numbers; /* Those of each of the worker's destinations in turn. */
    struct staged_weights weights;
    uint64_t base_stamp;
};

static size_t staged_bytes(const struct destination *destination)
{
    return ROUND_UP(destination_bytes(destination), ALIGNMENT_BYTES);
}

static bool allocate_numbers(struct staging *staging, struct error *err)
{
    size_t bytes = ALIGNMENT_BYTES;
    for (const struct destination *each = staging->worker->destinations; each; each = each->next)
        bytes += staged_bytes(each);
    /* Every rank takes as much from the same host. */
    const uint64_t needed_bytes = (uint64_t)bytes * ranks_per_host(staging->worker->settings);
    const uint64_t free_bytes = machine_free_bytes("");
    if (needed_bytes > free_bytes)
        return error_set(err, ERROR_UNAVAILABLE,
                         "the new weights need %ju MB of host memory, and %ju MB are free",
                         (uintmax_t)needed_bytes / 1000000, (uintmax_t)free_bytes / 1000000);
    staging->numbers = pages_allocate(&staging->heap, bytes, err);
    return staging->numbers != NULL;
}

static bool read_numbers(struct staging *staging, struct checkpoint *checkpoint, struct error *err)
{
    char *to = staging->numbers;
    for (const struct destination *each = staging->worker->destinations; each; each = each->next) {
        if (!errand_goes_on(&staging->errand, err) ||
            !destination_read(each, checkpoint_source(checkpoint), to, err))
            return false;
        to += staged_bytes(each);
    }
    return true;
}

static bool read_folder(void *context, struct error *err)
{
    struct staging *staging = context;
    struct checkpoint *checkpoint = worker_open_weights(staging->worker, staging->folder, err);
    const bool ok = checkpoint && checkpoint_check_base(checkpoint, staging->worker->base_stamp, err) &&
                    allocate_numbers(staging, err) && read_numbers(staging, checkpoint, err) &&
                    checkpoint_hash(checkpoint, &staging->weights.hash, err) &&
                    checkpoint_stamp(checkpoint, &staging->weights.files_stamp, err);
    if (ok) staging->weights.rounded_values = checkpoint_rounded_values(checkpoint);
    if (ok) staging->base_stamp = checkpoint_base_stamp(checkpoint);
    checkpoint_close(checkpoint);
    return ok;
}

struct staging *staging_start(struct worker *worker, const char *folder)
{
    struct staging *staging = NEW(struct staging);
    staging->worker = worker;
    staging->folder = string_format("%s", folder);
    errand_start(&staging->errand, read_folder, staging);
    return staging;
}

void staging_destroy(struct staging *staging)
{
    if (!staging) return;
    errand_close(&staging->errand);
    pages_release_all(&staging->heap);
    free(staging->folder);
    free(staging);
}

int staging_descriptor(const struct staging *staging)
{
    return staging->errand.ended_bell;
}

void staging_abandon(struct staging *staging)
{
    errand_abandon(&staging->errand);
}

bool staging_finish(struct staging *staging, struct staged_weights *weights, struct error *err)
{
    staging->is_read = errand_finish(&staging->errand, err);
    *weights = staging->weights;
    return staging->is_read;
}

bool staging_apply(const struct staging *staging, struct error *err)
{
    CHECK(staging->is_read);
    struct device *device = staging->worker->device;
    const char *from = staging->numbers;
    for (const struct destination *each = staging->worker->destinations; each; each = each->next) {
        destination_fill(each, device, from);
        from += staged_bytes(each);
    }
    staging->worker->base_stamp = staging->base_stamp;
    return device_finish(device, err);
}
