/* Fetches pieces of the KV cache ahead of their use, a little at a time between attention's products. */
#pragma once

#include "kernels/cpu/ops/segment.h"

enum { FETCH_STREAMS = 4 }; /* Memory is read fastest at a few places at once. */

struct kv_fetch {
    const char *pieces[2 * SEGMENT_BLOCKS + FETCH_STREAMS];
    size_t count, piece_bytes;
    size_t next, offset_bytes; /* How far it has come, in the FETCH_STREAMS pieces from `next` on. */
    size_t step_bytes;         /* Of each stream. */
};

/* Adds the piece that begins so far into each of the blocks, from the `first` of them up to the `end`. */
INLINE void kv_fetch_add(struct kv_fetch *fetch, const struct segment_blocks *blocks, uint32_t first,
                         uint32_t end, size_t offset_bytes)
{
    for (uint32_t i = blocks->first + first; i < MIN(blocks->first + end, blocks->end); i++)
        fetch->pieces[fetch->count++] = blocks->keys[i] + offset_bytes;
}

/* Spreads the pieces over about so many calls of kv_fetch_step. */
INLINE void kv_fetch_start(struct kv_fetch *fetch, size_t piece_bytes, uint32_t steps)
{
    for (; fetch->count % FETCH_STREAMS; fetch->count++)
        fetch->pieces[fetch->count] = fetch->pieces[fetch->count - 1];
    const uint32_t lines = (uint32_t)(fetch->count / FETCH_STREAMS * piece_bytes / CACHE_LINE_BYTES);
    fetch->piece_bytes = piece_bytes;
    fetch->next = fetch->offset_bytes = 0;
    fetch->step_bytes = (size_t)DIVIDE_UP(lines, steps) * CACHE_LINE_BYTES;
}

INLINE void kv_fetch_step(struct kv_fetch *fetch)
{
    if (fetch->next == fetch->count) return;
    const char *const *streams = fetch->pieces + fetch->next;
    const size_t end = MIN(fetch->offset_bytes + fetch->step_bytes, fetch->piece_bytes);
    for (size_t at = fetch->offset_bytes; at < end; at += CACHE_LINE_BYTES)
        FOR_UNROLLED(i, FETCH_STREAMS) __builtin_prefetch(streams[i] + at);
    fetch->offset_bytes = end < fetch->piece_bytes ? end : 0;
    fetch->next += end < fetch->piece_bytes ? 0 : FETCH_STREAMS;
}
