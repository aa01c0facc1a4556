#include "worker/torch/state_dict.h"

#include "common/file.h"
#include "common/numbers.h"
#include "worker/model/stored_file.h"
#include "worker/torch/pickle.h"
#include "worker/torch/zip.h"

static const struct storage_type {
    const char *global, *type_name;
    uint64_t element_bytes;
    bool usable;
    enum number_type type;
} storage_types[] = {
    {"torch.FloatStorage", "F32", 4, .usable = true, .type = NUMBER_F32},
    {"torch.HalfStorage", "F16", 2, .usable = true, .type = NUMBER_F16},
    {"torch.BFloat16Storage", "BF16", 2, .usable = true, .type = NUMBER_BF16},
    {"torch.LongStorage", "I64", 8, .usable = false},
    {"torch.BoolStorage", "BOOL", 1, .usable = false},
};

/* The arguments of _rebuild_tensor_v2, and the items of a reference to a storage. */
enum { TENSOR_STORAGE, TENSOR_OFFSET, TENSOR_SHAPE, TENSOR_STRIDES };
enum { STORAGE_TYPE = 1, STORAGE_KEY };

/* Every member lies in one folder, whose name does not matter. */
static const struct zip_member *find_member(const struct zip *zip, const char *prefix, struct span key)
{
    for (const struct zip_member *member = zip->members; member < zip->members + zip->count; member++) {
        const char *slash = memchr(member->name.data, '/', member->name.size);
        if (!slash) continue;
        const struct span name = span_from(member->name, (size_t)(slash + 1 - member->name.data));
        if (span_starts_with(name, span_of(prefix)) && span_equal(span_from(name, strlen(prefix)), key))
            return member;
    }
    return NULL;
}

/* NULL unless `parent` has such an item. `parent` may be NULL, but no dict. */
static const struct pickled *item_of(const struct pickled *parent, size_t index, enum pickled_kind kind)
{
    return parent && index < parent->count && parent->items[index]->kind == kind ? parent->items[index]
                                                                                 : NULL;
}

static bool get_count(const struct pickled *parent, size_t index, uint64_t *count)
{
    const struct pickled *item = item_of(parent, index, PICKLED_INTEGER);
    if (!item || item->integer < 0) return false;
    *count = (uint64_t)item->integer;
    return true;
}

static bool is_call(const struct pickled *value, const char *global)
{
    return value && value->kind == PICKLED_CALL && span_is(value->text, global);
}

static bool not_a_tensor(struct error *err)
{
    return error_set(err, ERROR_INVALID, "not a tensor; the file must hold a state dict and nothing else");
}

static const struct storage_type *type_of(const struct pickled *storage)
{
    const struct pickled *global = item_of(storage, STORAGE_TYPE, PICKLED_GLOBAL);
    for (size_t i = 0; global && i < COUNT_OF(storage_types); i++)
        if (span_is(global->text, storage_types[i].global)) return &storage_types[i];
    return NULL;
}

static bool read_shape(const struct pickled *call, struct stored_tensor *tensor, uint64_t *elements,
                       struct error *err)
{
    const struct pickled *shape = item_of(call, TENSOR_SHAPE, PICKLED_TUPLE);
    const struct pickled *strides = item_of(call, TENSOR_STRIDES, PICKLED_TUPLE);
    if (!shape || shape->count > SAFETENSORS_MAX_DIMENSIONS) return not_a_tensor(err);
    tensor->dimensions = (uint32_t)shape->count;
    *elements = 1;
    for (size_t i = shape->count; i-- > 0;) {
        uint64_t stride = 0;
        if (!get_count(shape, i, &tensor->shape[i]) || !get_count(strides, i, &stride))
            return not_a_tensor(err);
        if (tensor->shape[i] > 1 && stride != *elements)
            return error_set(err, ERROR_UNSUPPORTED, "not stored row by row; save it after .contiguous()");
        if (__builtin_mul_overflow(*elements, tensor->shape[i], elements)) return not_a_tensor(err);
    }
    return true;
}

static bool read_tensor(const struct zip *zip, const struct pickled *call, struct stored_tensor *tensor,
                        struct error *err)
{
    if (is_call(call, "torch._utils._rebuild_parameter")) call = item_of(call, 0, PICKLED_CALL);
    if (!is_call(call, "torch._utils._rebuild_tensor_v2")) return not_a_tensor(err);
    const struct pickled *storage = item_of(call, TENSOR_STORAGE, PICKLED_REFERENCE);
    const struct pickled *key = item_of(storage, STORAGE_KEY, PICKLED_STRING);
    const struct storage_type *type = type_of(storage);
    uint64_t first = 0, elements = 0;
    if (!key || !type || !get_count(call, TENSOR_OFFSET, &first)) return not_a_tensor(err);
    if (!read_shape(call, tensor, &elements, err)) return false;
    const struct zip_member *member = find_member(zip, "data/", key->text);
    const uint64_t stored = member ? member->bytes / type->element_bytes : 0;
    if (!member || first > stored || elements > stored - first)
        return error_set(err, ERROR_INVALID, "its data is missing or too short; download the file again");
    tensor->type_name = type->type_name;
    tensor->usable = type->usable;
    tensor->type = type->type;
    tensor->offset_bytes = member->offset_bytes + first * type->element_bytes;
    tensor->bytes = elements * type->element_bytes;
    return true;
}

static bool list_tensors(const struct zip *zip, const struct pickled *dict, struct arena *arena,
                         struct safetensors_header *header, struct error *err)
{
    if (dict->kind != PICKLED_DICT || dict->count > STATE_DICT_MAX_TENSORS)
        return error_set(err, ERROR_INVALID, "must hold a dict of at most %d tensors",
                         STATE_DICT_MAX_TENSORS);
    *header = (struct safetensors_header){.tensors = ARENA_ARRAY(arena, struct stored_tensor, dict->count)};
    for (const struct pickled_entry *entry = dict->entries; entry; entry = entry->next) {
        if (entry->key->kind != PICKLED_STRING || entry->key->text.size > STATE_DICT_MAX_NAME_BYTES)
            return error_set(err, ERROR_INVALID, "a tensor's name must be a string of at most %d bytes",
                             STATE_DICT_MAX_NAME_BYTES);
        struct stored_tensor *tensor = &header->tensors[header->count++];
        tensor->name = arena_copy(arena, entry->key->text).data;
        if (!read_tensor(zip, entry->value, tensor, err)) return error_prefix(err, "%.200s", tensor->name);
    }
    return true;
}

static bool check_start(int descriptor, uint64_t file_bytes, struct error *err)
{
    char bytes[STORED_FILE_START_BYTES];
    const struct span start = {bytes, MIN(sizeof bytes, file_bytes)};
    if (!stored_file_read(descriptor, 0, start.size, bytes, err) || !file_check_not_lfs_pointer(start, err))
        return false;
    return span_starts_with(start, span_of("PK")) ||
           error_set(err, ERROR_UNSUPPORTED,
                     "not the zip archive that torch.save writes since PyTorch 1.6; save it as safetensors");
}

/* The contents live in `arena`. */
static bool read_member(int descriptor, const struct zip_member *member, struct arena *arena,
                        struct span *contents, struct error *err)
{
    if (member->bytes > PICKLE_MAX_BYTES)
        return error_set(err, ERROR_INVALID, "%.*s: exceeds %d bytes", SPAN_EXCERPT(member->name),
                         PICKLE_MAX_BYTES);
    char *bytes = ARENA_ARRAY(arena, char, member->bytes);
    *contents = (struct span){bytes, member->bytes};
    return stored_file_read(descriptor, member->offset_bytes, member->bytes, bytes, err);
}

bool state_dict_read(int descriptor, uint64_t file_bytes, struct arena *arena,
                     struct safetensors_header *header, struct error *err)
{
    struct zip zip;
    if (!check_start(descriptor, file_bytes, err) ||
        !zip_read_directory(descriptor, file_bytes, arena, &zip, err))
        return false;
    const struct zip_member *byte_order = find_member(&zip, "", span_of("byteorder"));
    const struct zip_member *pickle = find_member(&zip, "", span_of("data.pkl"));
    struct span order = span_of("little"), code = {0};
    if (!pickle)
        return error_set(err, ERROR_INVALID, "data.pkl: missing, so torch.save did not write this file");
    if ((byte_order && !read_member(descriptor, byte_order, arena, &order, err)) ||
        !read_member(descriptor, pickle, arena, &code, err))
        return false;
    if (!span_is(order, "little"))
        return error_set(err, ERROR_UNSUPPORTED, "byteorder: only little is supported");
    const struct pickled *dict = pickle_parse(code, arena, err);
    return dict ? list_tensors(&zip, dict, arena, header, err) : error_prefix(err, "data.pkl");
}
