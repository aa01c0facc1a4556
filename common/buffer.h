/* Growing arrays of bytes and of ids. A zeroed one is empty and ready for use. */
#pragma once

#include <stdint.h>

#include "common/span.h"

/* Once anything has been appended, even nothing, a NUL follows the bytes. */
struct buffer {
    char *data;
    size_t size, capacity;
};

/* Adds `size` bytes for the caller to fill. */
char *buffer_extend(struct buffer *buffer, size_t size);
/* For one that serves as scratch: grows it to `size` bytes if it has fewer, and returns them all. */
char *buffer_at_least(struct buffer *buffer, size_t size);
void buffer_append(struct buffer *buffer, struct span bytes);
void buffer_append_string(struct buffer *buffer, const char *string);
void buffer_append_byte(struct buffer *buffer, char byte);
__attribute__((format(printf, 2, 3))) void buffer_printf(struct buffer *buffer, const char *format, ...);
void buffer_truncate(struct buffer *buffer, size_t size);
void buffer_drop_front(struct buffer *buffer, size_t size);
/* Leaves it empty and ready for use. */
void buffer_free(struct buffer *buffer);

static inline struct span buffer_span(const struct buffer *buffer)
{
    return (struct span){buffer->data ? buffer->data : "", buffer->size};
}

struct id_list {
    uint32_t *ids;
    size_t count, capacity;
};

void id_list_push(struct id_list *list, uint32_t id);
void id_list_append(struct id_list *list, const uint32_t *ids, size_t count);
/* Leaves it empty and ready for use. */
void id_list_free(struct id_list *list);
