#include "router/spool/tensor_file.h"

#include "common/json.h"
#include "common/memory.h"
#include "common/message.h"
#include "common/numbers.h"
#include "common/utf8.h"

/* The data begins at a page, so that whole pages are written. */
enum { ALIGNMENT_BYTES = 4096 };

/* Far above any model, and low enough that no sum of sizes overflows. */
static const uint64_t MAX_TENSOR_BYTES = (uint64_t)1 << 44;

static const struct {
    const char *name;
    uint32_t bytes;
} types[] = {{"F64", 8},     {"F32", 4}, {"F16", 2}, {"BF16", 2}, {"F8_E4M3", 1}, {"F8_E5M2", 1},
             {"F8_E8M0", 1}, {"I64", 8}, {"I32", 4}, {"I16", 2},  {"I8", 1},      {"U64", 8},
             {"U32", 4},     {"U16", 2}, {"U8", 1},  {"BOOL", 1}};

static bool check_name(struct span name, struct error *err)
{
    if (name.size == 0 || name.size > MAX_TENSOR_NAME_BYTES)
        return error_set(err, ERROR_INVALID, "name: must have 1 to %d bytes", MAX_TENSOR_NAME_BYTES);
    for (size_t at = 0, size; at < name.size; at += size)
        if (utf8_decode(span_from(name, at), &size) < ' ')
            return error_set(err, ERROR_INVALID, "name: must be UTF-8 without control characters");
    return !span_is(name, "__metadata__") ||
           error_set(err, ERROR_INVALID, "name: __metadata__ is not a tensor's");
}

static bool measure(const Lockstep__V1__TensorHeader *tensor, uint64_t *bytes, struct error *err)
{
    const struct span type = message_span(tensor->dtype);
    *bytes = 0;
    for (size_t i = 0; i < COUNT_OF(types); i++)
        if (span_is(type, types[i].name)) *bytes = types[i].bytes;
    if (*bytes == 0)
        return error_set(err, ERROR_INVALID,
                         "dtype: \"%.*s\" is not F64, F32, F16, BF16, or a type of a quantised module's",
                         SPAN_EXCERPT(type));
    if (tensor->n_shape > MAX_TENSOR_DIMENSIONS)
        return error_set(err, ERROR_INVALID, "shape: has more than %d dimensions", MAX_TENSOR_DIMENSIONS);
    for (size_t i = 0; i < tensor->n_shape; i++)
        if (tensor->shape[i] > MAX_TENSOR_BYTES || __builtin_mul_overflow(*bytes, tensor->shape[i], bytes) ||
            *bytes > MAX_TENSOR_BYTES)
            return error_set(err, ERROR_INVALID, "shape: makes over %ju TiB",
                             (uintmax_t)MAX_TENSOR_BYTES >> 40);
    return true;
}

void tensor_file_add(struct tensor_file *file, const struct listed_tensor *tensor)
{
    RESERVE(file->tensors, file->capacity, file->count + 1);
    file->tensors[file->count++] = (struct listed_tensor){
        arena_copy(&file->arena, span_of(tensor->name)).data,
        arena_copy(&file->arena, span_of(tensor->type_and_shape)).data, file->data_bytes, tensor->bytes};
    file->data_bytes += tensor->bytes;
}

static bool read_tensor(struct tensor_file *file, const Lockstep__V1__TensorHeader *tensor, struct error *err)
{
    const struct span name = message_span(tensor->name);
    uint64_t bytes;
    if (!check_name(name, err) || !measure(tensor, &bytes, err)) return false;
    struct buffer name_text = {0}, members = {0};
    buffer_append(&name_text, name);
    buffer_printf(&members, "\"dtype\":\"%.*s\",\"shape\":[", SPAN_EXCERPT(message_span(tensor->dtype)));
    for (size_t i = 0; i < tensor->n_shape; i++)
        buffer_printf(&members, "%s%ju", i ? "," : "", (uintmax_t)tensor->shape[i]);
    buffer_append_byte(&members, ']');
    tensor_file_add(file, &(struct listed_tensor){name_text.data, members.data, .bytes = bytes});
    buffer_free(&name_text);
    buffer_free(&members);
    return true;
}

static int compare_names(const void *left, const void *right)
{
    return strcmp(*(const char *const *)left, *(const char *const *)right);
}

static bool sort_names(struct tensor_file *file, struct error *err)
{
    const char **names = file->sorted_names = ARENA_ARRAY(&file->arena, const char *, file->count);
    for (size_t i = 0; i < file->count; i++) names[i] = file->tensors[i].name;
    qsort(names, file->count, sizeof *names, compare_names);
    for (size_t i = 1; i < file->count; i++)
        if (strcmp(names[i - 1], names[i]) == 0)
            return error_set(err, ERROR_INVALID, "tensors: %.200s: is listed twice", names[i]);
    return true;
}

bool tensor_file_read(struct tensor_file *file, const Lockstep__V1__UploadHeader *header, struct error *err)
{
    if (header->n_tensors == 0 || header->n_tensors > MAX_UPLOAD_TENSORS)
        return error_set(err, ERROR_INVALID, "tensors: %zu are listed, but there must be 1 to %d",
                         header->n_tensors, MAX_UPLOAD_TENSORS);
    for (size_t i = 0; i < header->n_tensors; i++)
        if (!read_tensor(file, header->tensors[i], err)) return error_within(err, "tensors[%zu]", i);
    return sort_names(file, err);
}

void tensor_file_free(struct tensor_file *file)
{
    free(file->tensors);
    arena_free(&file->arena);
}

bool tensor_file_has(const struct tensor_file *file, const char *name)
{
    return bsearch(&name, file->sorted_names, file->count, sizeof name, compare_names) != NULL;
}

bool tensor_file_spell_header(struct tensor_file *file, struct buffer *out, struct error *err)
{
    uint64_t length;
    buffer_extend(out, sizeof length);
    buffer_append_byte(out, '{');
    for (const struct listed_tensor *tensor = file->tensors; tensor < file->tensors + file->count; tensor++) {
        if (tensor > file->tensors) buffer_append_byte(out, ',');
        json_write_string(out, span_of(tensor->name));
        buffer_printf(out, ":{%s,\"data_offsets\":[%ju,%ju]}", tensor->type_and_shape,
                      (uintmax_t)tensor->offset_bytes, (uintmax_t)(tensor->offset_bytes + tensor->bytes));
    }
    buffer_append_byte(out, '}');
    while (out->size % ALIGNMENT_BYTES) buffer_append_byte(out, ' ');
    length = out->size - sizeof length;
    memcpy(out->data, &length, sizeof length);
    file->header_bytes = out->size;
    return (file->count <= MAX_UPLOAD_TENSORS && length <= MAX_TENSOR_LIST_BYTES) ||
           error_set(err, ERROR_INVALID, "tensors: %zu take %ju bytes to list, but the limits are %d and %d",
                     file->count, (uintmax_t)length, MAX_UPLOAD_TENSORS, MAX_TENSOR_LIST_BYTES);
}
