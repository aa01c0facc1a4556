#include "common/buffer.h"

#include <stdarg.h>
#include <stdio.h>

#include "common/check.h"
#include "common/memory.h"

char *buffer_extend(struct buffer *buffer, size_t size)
{
    RESERVE(buffer->data, buffer->capacity, buffer->size + size + 1);
    char *added = buffer->data + buffer->size;
    buffer->size += size;
    buffer->data[buffer->size] = '\0';
    return added;
}

char *buffer_at_least(struct buffer *buffer, size_t size)
{
    if (size > buffer->size) buffer_extend(buffer, size - buffer->size);
    return buffer->data;
}

void buffer_append(struct buffer *buffer, struct span bytes)
{
    char *added = buffer_extend(buffer, bytes.size);
    if (bytes.size) memcpy(added, bytes.data, bytes.size);
}

void buffer_append_string(struct buffer *buffer, const char *string)
{
    buffer_append(buffer, span_of(string));
}

void buffer_append_byte(struct buffer *buffer, char byte)
{
    *buffer_extend(buffer, 1) = byte;
}

void buffer_printf(struct buffer *buffer, const char *format, ...)
{
    char common_case[128];
    va_list arguments;
    va_start(arguments, format);
    const int size = vsnprintf(common_case, sizeof common_case, format, arguments);
    va_end(arguments);
    CHECK(size >= 0);
    if ((size_t)size < sizeof common_case) {
        buffer_append(buffer, (struct span){common_case, (size_t)size});
        return;
    }
    va_start(arguments, format);
    vsnprintf(buffer_extend(buffer, (size_t)size), (size_t)size + 1, format, arguments);
    va_end(arguments);
}

void buffer_truncate(struct buffer *buffer, size_t size)
{
    CHECK(size <= buffer->size);
    buffer->size = size;
    if (buffer->data) buffer->data[size] = '\0';
}

void buffer_drop_front(struct buffer *buffer, size_t size)
{
    CHECK(size <= buffer->size);
    if (size) memmove(buffer->data, buffer->data + size, buffer->size - size);
    buffer_truncate(buffer, buffer->size - size);
}

void buffer_free(struct buffer *buffer)
{
    free(buffer->data);
    *buffer = (struct buffer){0};
}

void id_list_push(struct id_list *list, uint32_t id)
{
    if (list->count == list->capacity) RESERVE(list->ids, list->capacity, list->count + 1);
    list->ids[list->count++] = id;
}

void id_list_append(struct id_list *list, const uint32_t *ids, size_t count)
{
    RESERVE(list->ids, list->capacity, list->count + count);
    if (count) memcpy(list->ids + list->count, ids, count * sizeof *ids);
    list->count += count;
}

void id_list_free(struct id_list *list)
{
    free(list->ids);
    *list = (struct id_list){0};
}
