#include "worker/model/strided.h"

#include "common/check.h"
#include "common/memory.h"
#include "common/numbers.h"
#include "common/progress.h"

enum { RUN_BYTES = 64 << 10 };

/* Strides count elements. */
struct axis {
    uint64_t count, stored_stride, stride;
};

/* Reads the elements along `axis`, as many at once as lie within RUN_BYTES. */
static bool gather_line(const struct shard *shard, uint64_t offset_bytes, struct axis axis,
                        size_t element_bytes, char *to, struct error *err)
{
    char run[RUN_BYTES];
    const uint64_t step_bytes = axis.count > 1 ? axis.stored_stride * element_bytes : 0;
    const uint64_t most = step_bytes ? MAX(RUN_BYTES / step_bytes, UINT64_C(1)) : axis.count;
    for (uint64_t first = 0; first < axis.count; first += most) {
        const uint64_t count = MIN(most, axis.count - first);
        if (!shard_read(shard, offset_bytes + first * step_bytes, (count - 1) * step_bytes + element_bytes,
                        run, err))
            return false;
        for (uint64_t i = 0; i < count; i++)
            memcpy(to + (first + i) * axis.stride * element_bytes, run + i * step_bytes, element_bytes);
    }
    progress_note();
    return true;
}

static bool gather(const struct shard *shard, const struct stored_tensor *tensor, char *to, struct error *err)
{
    const size_t element_bytes = stored_number_bytes(tensor);
    const struct axis columns = tensor->dimensions == 2
                                    ? (struct axis){tensor->shape[1], tensor->strides[1], 1}
                                    : (struct axis){1, UINT64_MAX, 1};
    const struct axis rows = {tensor->shape[0], tensor->strides[0], columns.count};
    const bool by_rows = columns.stored_stride < rows.stored_stride;
    const struct axis outer = by_rows ? rows : columns, inner = by_rows ? columns : rows;
    for (uint64_t line = 0; line < outer.count; line++)
        if (!gather_line(shard, tensor->offset_bytes + line * outer.stored_stride * element_bytes, inner,
                         element_bytes, to + line * outer.stride * element_bytes, err))
            return false;
    return true;
}

static const char *find_or_gather(struct strided_reader *reader, const struct shard *shard,
                                  const struct stored_tensor *tensor, struct error *err)
{
    for (size_t i = 0; i < STRIDED_KEPT_TENSORS; i++)
        if (reader->kept[i].tensor == tensor) return reader->kept[i].numbers;
    /* Only a view that repeats its elements can be, and nothing else bounds the memory that it takes. */
    if (tensor->bytes > shard->version.bytes) {
        error_set(err, ERROR_UNSUPPORTED, "%s: %.200s: larger than its file; save it after .contiguous()",
                  shard->path, tensor->name);
        return NULL;
    }
    const size_t place = reader->gathered_count++ % STRIDED_KEPT_TENSORS;
    free(reader->kept[place].numbers);
    char *numbers = reader->kept[place].numbers = NEW_ARRAY(char, tensor->bytes);
    reader->kept[place].tensor = gather(shard, tensor, numbers, err) ? tensor : NULL;
    return reader->kept[place].tensor ? numbers : NULL;
}

bool strided_read(struct strided_reader *reader, const struct shard *shard,
                  const struct stored_tensor *tensor, uint64_t offset_bytes, size_t bytes, void *to,
                  struct error *err)
{
    CHECK(tensor->usable && (tensor->dimensions == 1 || tensor->dimensions == 2));
    const char *numbers = find_or_gather(reader, shard, tensor, err);
    if (numbers) memcpy(to, numbers + offset_bytes, bytes);
    return numbers != NULL;
}

void strided_free(struct strided_reader *reader)
{
    for (size_t i = 0; i < STRIDED_KEPT_TENSORS; i++) free(reader->kept[i].numbers);
}
