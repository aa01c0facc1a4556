#include "worker/torch/saved_tensor.h"

#include "common/numbers.h"

static const struct storage_type {
    const char *global, *type_name;
    uint64_t element_bytes;
} storage_types[] = {
    {"torch.DoubleStorage", "F64", 8},    {"torch.FloatStorage", "F32", 4}, {"torch.HalfStorage", "F16", 2},
    {"torch.BFloat16Storage", "BF16", 2}, {"torch.LongStorage", "I64", 8},  {"torch.IntStorage", "I32", 4},
    {"torch.ShortStorage", "I16", 2},     {"torch.CharStorage", "I8", 1},   {"torch.ByteStorage", "U8", 1},
    {"torch.BoolStorage", "BOOL", 1},
};

/* The arguments of _rebuild_tensor_v2 and _rebuild_from_type_v2, and the items of a reference to a storage.
 */
enum { TENSOR_STORAGE, TENSOR_OFFSET, TENSOR_SHAPE, TENSOR_STRIDES, TENSOR_METADATA = 6 };
enum { TYPED_FUNCTION, TYPED_ARGUMENTS = 2 };
enum { STORAGE_TYPE = 1, STORAGE_KEY, STORAGE_VIEW = 5 };

static const char rebuild_tensor[] = "torch._utils._rebuild_tensor_v2";

/* NULL unless `parent` has such an item. `parent` may be NULL, but no dict or list. */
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

/* The arguments of _rebuild_tensor_v2, or NULL. A parameter wraps that call, and so do Python attributes. */
static const struct pickled *unwrap(const struct pickled *value)
{
    if (is_call(value, "torch._utils._rebuild_parameter") ||
        is_call(value, "torch._utils._rebuild_parameter_with_state"))
        value = item_of(value, 0, PICKLED_CALL);
    if (!is_call(value, "torch._tensor._rebuild_from_type_v2"))
        return is_call(value, rebuild_tensor) ? value : NULL;
    const struct pickled *function = item_of(value, TYPED_FUNCTION, PICKLED_GLOBAL);
    return function && span_is(function->text, rebuild_tensor)
               ? item_of(value, TYPED_ARGUMENTS, PICKLED_TUPLE)
               : NULL;
}

static const struct storage_type *type_of(const struct pickled *storage)
{
    const struct pickled *global = item_of(storage, STORAGE_TYPE, PICKLED_GLOBAL);
    for (size_t i = 0; global && i < COUNT_OF(storage_types); i++)
        if (span_is(global->text, storage_types[i].global)) return &storage_types[i];
    return NULL;
}

static bool read_layout(const struct pickled *arguments, struct saved_tensor *saved,
                        struct stored_tensor *tensor)
{
    const struct pickled *shape = item_of(arguments, TENSOR_SHAPE, PICKLED_TUPLE);
    const struct pickled *strides = item_of(arguments, TENSOR_STRIDES, PICKLED_TUPLE);
    if (!shape || shape->count > SAFETENSORS_MAX_DIMENSIONS) return false;
    tensor->dimensions = (uint32_t)shape->count;
    uint64_t elements = saved->reach = 1;
    for (size_t i = shape->count; i-- > 0;) {
        uint64_t distance = 0;
        if (!get_count(shape, i, &tensor->shape[i]) || !get_count(strides, i, &tensor->strides[i]))
            return false;
        tensor->strided |= tensor->shape[i] > 1 && tensor->strides[i] != elements;
        if (__builtin_mul_overflow(elements, tensor->shape[i], &elements) ||
            __builtin_mul_overflow(MAX(tensor->shape[i], UINT64_C(1)) - 1, tensor->strides[i], &distance) ||
            __builtin_add_overflow(saved->reach, distance, &saved->reach))
            return false;
    }
    if (elements == 0) saved->reach = 0;
    tensor->strided &= elements > 0;
    return !__builtin_mul_overflow(elements, saved->element_bytes, &tensor->bytes);
}

bool saved_tensor_parse(const struct pickled *value, struct saved_tensor *saved, struct stored_tensor *tensor,
                        struct error *err)
{
    const struct pickled *arguments = unwrap(value);
    const struct pickled *storage = item_of(arguments, TENSOR_STORAGE, PICKLED_REFERENCE);
    const struct pickled *key = item_of(storage, STORAGE_KEY, PICKLED_STRING);
    const struct storage_type *type = type_of(storage);
    if (key && type)
        *saved = (struct saved_tensor){.storage_key = key->text, .element_bytes = type->element_bytes};
    if (!key || !type || !get_count(arguments, TENSOR_OFFSET, &saved->first) ||
        !read_layout(arguments, saved, tensor))
        return error_set(err, ERROR_INVALID,
                         "not a tensor; the file must hold a state dict and nothing else");
    /* Metadata says that the stored numbers are to be negated or conjugated. */
    const struct pickled *metadata = item_of(arguments, TENSOR_METADATA, PICKLED_DICT);
    if ((metadata && metadata->count) || item_of(storage, STORAGE_VIEW, PICKLED_TUPLE))
        return error_set(err, ERROR_UNSUPPORTED,
                         "this kind of view is not supported; save it after .clone()");
    tensor->type_name = type->type_name;
    safetensors_recognise_type(tensor);
    return true;
}
