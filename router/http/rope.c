#include "router/http/rope.h"

#include <sys/mman.h>

#include "common/check.h"
#include "common/memory.h"
#include "common/numbers.h"

enum { BLOCK_BYTES = 256 << 10, MOST_COPIED_BYTES = 16 << 10 };

size_t rope_size(const struct rope *rope)
{
    return (rope->blocks ? evbuffer_get_length(rope->blocks) : 0) + rope->tail.size;
}

static void free_block(const void *data, size_t size, void *context)
{
    (void)size;
    (void)context;
    free((void *)data);
}

static void unmap_block(const void *data, size_t size, void *context)
{
    (void)context;
    munmap((void *)data, size);
}

/* A full block gets pages of its own, which go back to the system once it has been sent. malloc would keep
 * them in the arena of the thread that spelled it, and the process could outgrow what is counted. */
static bool add_mapped_copy(struct evbuffer *blocks, struct span bytes)
{
    void *pages =
        mmap(NULL, bytes.size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    if (pages == MAP_FAILED) return false;
    memcpy(pages, bytes.data, bytes.size);
    CHECK(evbuffer_add_reference(blocks, pages, bytes.size, unmap_block, NULL) == 0);
    return true;
}

/* Leaves the buffer empty. */
static void add_block(struct evbuffer *blocks, struct buffer *buffer)
{
    if (buffer->size == 0 || (buffer->size >= BLOCK_BYTES && add_mapped_copy(blocks, buffer_span(buffer)))) {
        buffer_free(buffer);
        return;
    }
    char *data = realloc(buffer->data, buffer->size); /* Without its spare room. */
    CHECK(data && evbuffer_add_reference(blocks, data, buffer->size, free_block, NULL) == 0);
    *buffer = (struct buffer){0};
}

static void seal_tail(struct rope *rope)
{
    if (!rope->blocks) rope->blocks = evbuffer_new();
    CHECK(rope->blocks != NULL);
    add_block(rope->blocks, &rope->tail);
}

struct buffer *rope_tail(struct rope *rope)
{
    if (rope->tail.size >= BLOCK_BYTES) seal_tail(rope);
    return &rope->tail;
}

struct buffer *rope_next_item(struct rope *list)
{
    const bool follows = rope_size(list) > 0;
    struct buffer *end = rope_tail(list);
    if (follows) buffer_append_byte(end, ',');
    return end;
}

void rope_append(struct rope *rope, struct span bytes)
{
    for (size_t at = 0; at < bytes.size; at += BLOCK_BYTES)
        buffer_append(rope_tail(rope), (struct span){bytes.data + at, MIN(bytes.size - at, BLOCK_BYTES)});
}

void rope_copy(struct rope *to, const struct rope *from)
{
    const int count = from->blocks ? evbuffer_peek(from->blocks, -1, NULL, NULL, 0) : 0;
    if (count > 0) {
        struct evbuffer_iovec *blocks = NEW_ARRAY(struct evbuffer_iovec, count);
        evbuffer_peek(from->blocks, -1, NULL, blocks, count);
        for (int i = 0; i < count; i++) rope_append(to, (struct span){blocks[i].iov_base, blocks[i].iov_len});
        free(blocks);
    }
    rope_append(to, buffer_span(&from->tail));
}

void rope_move(struct rope *to, struct rope *from)
{
    if (rope_size(from) <= MOST_COPIED_BYTES) {
        rope_copy(to, from);
        rope_free(from);
        return;
    }
    seal_tail(to);
    rope_hand_over(to->blocks, from);
}

void rope_hand_over(struct evbuffer *to, struct rope *from)
{
    if (from->blocks) CHECK(evbuffer_add_buffer(to, from->blocks) == 0);
    if (from->tail.size <= MOST_COPIED_BYTES)
        CHECK(evbuffer_add(to, buffer_span(&from->tail).data, from->tail.size) == 0);
    else
        add_block(to, &from->tail);
    rope_free(from);
}

void rope_free(struct rope *rope)
{
    if (rope->blocks) evbuffer_free(rope->blocks);
    buffer_free(&rope->tail);
    rope->blocks = NULL;
}
