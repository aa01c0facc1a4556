#include "worker/model/safetensors.h"

#include <inttypes.h>
#include <stdlib.h>

#include "common/file.h"
#include "common/json.h"
#include "common/numbers.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "Numbers are used as the file stores them.");

static const char *const type_names[] = {[NUMBER_F32] = "F32", [NUMBER_BF16] = "BF16", [NUMBER_F16] = "F16"};

const char *safetensors_type_name(enum number_type type)
{
    return type_names[type];
}

void safetensors_recognise_type(struct stored_tensor *tensor)
{
    tensor->usable = tensor->doubles = strcmp(tensor->type_name, "F64") == 0;
    tensor->type = NUMBER_F32;
    for (size_t type = 0; type < COUNT_OF(type_names); type++) {
        if (strcmp(tensor->type_name, type_names[type]) != 0) continue;
        tensor->usable = true;
        tensor->type = (enum number_type)type;
    }
}

bool safetensors_header_bytes(struct span start, uint64_t file_bytes, size_t *header_bytes, struct error *err)
{
    uint64_t length;
    if (!file_check_not_lfs_pointer(start, err)) return false;
    if (start.size < sizeof length)
        return error_set(err, ERROR_INVALID, "truncated to %zu bytes; download it again", start.size);
    memcpy(&length, start.data, sizeof length);
    if (length > SAFETENSORS_MAX_HEADER_BYTES)
        return error_set(err, ERROR_INVALID,
                         "not a safetensors file, since its header would exceed %d bytes; download it again",
                         SAFETENSORS_MAX_HEADER_BYTES);
    if (length + sizeof length > file_bytes)
        return error_set(err, ERROR_INVALID, "truncated within its header; download it again");
    *header_bytes = length;
    return true;
}

static bool read_counts(const struct json_object *entry, const char *key, uint64_t *counts, size_t most,
                        uint32_t *length, struct error *err)
{
    const struct json_object *array = json_member(entry, key);
    if (!json_object_is_type(array, json_type_array) || json_object_array_length(array) > most)
        return error_set(err, ERROR_INVALID, "%s: must be a list of at most %zu numbers", key, most);
    *length = (uint32_t)json_object_array_length(array);
    for (uint32_t i = 0; i < *length; i++) {
        const struct json_object *item = json_object_array_get_idx(array, i);
        if (!json_object_is_type(item, json_type_int) || json_object_get_int64(item) < 0)
            return error_set(err, ERROR_INVALID, "%s: must hold whole numbers that are not negative", key);
        counts[i] = json_object_get_uint64(item);
    }
    return true;
}

/* A tensor of another type, such as a stored attention mask, does no harm as long as nothing asks for it. */
static bool check_size(struct stored_tensor *tensor, struct error *err)
{
    safetensors_recognise_type(tensor);
    if (!tensor->usable) return true;
    uint64_t bytes = stored_number_bytes(tensor);
    bool overflowed = false;
    for (uint32_t i = 0; i < tensor->dimensions; i++)
        overflowed |= __builtin_mul_overflow(bytes, tensor->shape[i], &bytes);
    return (!overflowed && bytes == tensor->bytes) ||
           error_set(err, ERROR_INVALID, "data_offsets: %" PRIu64 " bytes do not match its shape and type",
                     tensor->bytes);
}

static bool parse_tensor(const struct json_object *entry, struct arena *arena, struct stored_tensor *tensor,
                         struct error *err)
{
    const struct span type = json_span(json_member(entry, "dtype"));
    if (type.size == 0 || memchr(type.data, 0, type.size))
        return error_set(err, ERROR_INVALID, "dtype: must be the name of a type");
    tensor->type_name = arena_copy(arena, type).data;
    uint64_t offsets[2] = {0};
    uint32_t offset_count = 0;
    if (!read_counts(entry, "shape", tensor->shape, SAFETENSORS_MAX_DIMENSIONS, &tensor->dimensions, err) ||
        !read_counts(entry, "data_offsets", offsets, 2, &offset_count, err))
        return false;
    if (offset_count != 2 || offsets[0] > offsets[1])
        return error_set(err, ERROR_INVALID, "data_offsets: must be a start and an end");
    tensor->offset_bytes = offsets[0];
    tensor->bytes = offsets[1] - offsets[0];
    return check_size(tensor, err);
}

static bool parse_tensors(struct json_object *object, struct arena *arena, struct safetensors_header *header,
                          struct error *err)
{
    header->tensors = ARENA_ARRAY(arena, struct stored_tensor, json_object_object_length(object));
    header->count = 0;
    json_object_object_foreach(object, name, entry) {
        if (strcmp(name, "__metadata__") == 0) continue;
        struct stored_tensor *tensor = &header->tensors[header->count++];
        tensor->name = arena_copy(arena, span_of(name)).data;
        if (!parse_tensor(entry, arena, tensor, err)) return error_prefix(err, "%.200s", name);
    }
    return true;
}

static int compare_places(const void *left, const void *right)
{
    const struct stored_tensor *a = left, *b = right;
    if (a->offset_bytes != b->offset_bytes) return a->offset_bytes < b->offset_bytes ? -1 : 1;
    return (a->bytes > b->bytes) - (a->bytes < b->bytes);
}

static bool check_coverage(struct safetensors_header *header, uint64_t data_bytes, struct error *err)
{
    qsort(header->tensors, header->count, sizeof *header->tensors, compare_places);
    uint64_t end = 0;
    for (size_t i = 0; i < header->count; i++) {
        const struct stored_tensor *tensor = &header->tensors[i];
        if (tensor->offset_bytes != end)
            return error_set(err, ERROR_INVALID, "%.200s: data_offsets: %s the tensor before it",
                             tensor->name, tensor->offset_bytes < end ? "overlap" : "leave a gap after");
        end += tensor->bytes;
    }
    if (end == data_bytes) return true;
    return error_set(err, ERROR_INVALID,
                     "%s: its header describes %" PRIu64 " bytes of data, but it has %" PRIu64
                     "; download it again",
                     end > data_bytes ? "truncated" : "too long", end, data_bytes);
}

bool safetensors_parse_header(struct span json, uint64_t data_bytes, struct arena *arena,
                              struct safetensors_header *header, struct error *err)
{
    struct json_object *object = json_parse_object(json, err);
    if (!object) return error_prefix(err, "damaged header");
    const bool ok = parse_tensors(object, arena, header, err);
    json_object_put(object);
    return ok && check_coverage(header, data_bytes, err);
}
