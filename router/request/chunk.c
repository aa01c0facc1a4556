#include "router/request/chunk.h"

#include <stdlib.h>

void chunk_destroy(struct chunk *chunk)
{
    if (!chunk) return;
    arena_free(&chunk->arena);
    buffer_free(&chunk->text);
    buffer_free(&chunk->reasoning);
    free(chunk->calls);
    free(chunk->tokens);
    free(chunk);
}

size_t chunk_bytes(const struct chunk *chunk)
{
    return sizeof *chunk + chunk->arena.used_bytes + chunk->token_capacity * sizeof *chunk->tokens +
           chunk->text.capacity + chunk->reasoning.capacity + chunk->call_capacity * sizeof *chunk->calls;
}

void chunk_queue_push(struct chunk_queue *queue, struct chunk *chunk)
{
    chunk->next = NULL;
    *(queue->last ? &queue->last->next : &queue->first) = chunk;
    queue->last = chunk;
}

struct chunk *chunk_queue_pop(struct chunk_queue *queue)
{
    struct chunk *chunk = queue->first;
    if (!chunk) return NULL;
    queue->first = chunk->next;
    if (!queue->first) queue->last = NULL;
    chunk->next = NULL;
    return chunk;
}

void chunk_queue_clear(struct chunk_queue *queue)
{
    while (queue->first) chunk_destroy(chunk_queue_pop(queue));
}
