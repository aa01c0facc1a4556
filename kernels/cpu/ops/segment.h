/* Attention of some queries over one segment of a sequence's keys.
 *
 * Segments lie at fixed positions. Within one, a query's score is a chain over the head's elements,
 * its total is a sum along the row of keys, and its result is a chain over the keys that it sees.
 * With a bf16 cache, queries and weights are bf16 too, and the total is that of the rounded weights. */
#pragma once

#include <stdalign.h>

#include "kernels/cpu/context.h"
#include "kernels/cpu/kv_layout.h"
#include "kernels/cpu/ops/tile.h"

enum {
    SEGMENT_KEYS = 256,
    SEGMENT_BLOCKS = SEGMENT_KEYS / TOKENS_PER_BLOCK,
    QUERY_STRIDE = MAX_HEAD_SIZE + LANES, /* No power of two, or all queries would share their cache sets. */
};

/* Positions from `first` up to, but not including, `end`. It is empty unless first < end. */
struct key_range {
    uint32_t first, end;
};

/* What some keys give one query, where a key's weight is exp(its score - highest). */
struct partial {
    float highest;
    float total;                            /* Of the weights: 0 only if there was no key. */
    alignas(CACHE_LINE_BYTES) float sums[]; /* Of the weighted values. */
};

/* The sums have room for whole tiles. */
INLINE size_t partial_bytes(uint32_t head_size)
{
    return sizeof(struct partial) + sizeof(float) * ROUND_UP(head_size, TILE_PANELS * LANES);
}

INLINE struct partial *partial_at(struct partial *partials, size_t index, uint32_t head_size)
{
    return (struct partial *)((char *)partials + index * partial_bytes(head_size));
}

/* Stores queries or weights. If they have been rounded to bf16, and part_dot_pairs is to take them, each even
 * lane also gets the next as its low half. */
INLINE void factors_store(float *to, struct floats factors, bool bf16)
{
    typedef uint64_t pair_part __attribute__((vector_size(sizeof(float_part))));
    if (HAS_BF16_DOT && bf16) {
        const pair_part pairs = (pair_part)factors.part[0];
        factors.part[0] = (float_part)(pairs | pairs >> 48);
    }
    floats_store(to, factors);
}

struct query_note {
    struct key_range visible; /* Neither end falls from one query to the next. */
    float *out;               /* Where its result will go. */
    const float *next_query;  /* What will most likely take its place. */
};

/* One head's keys in the blocks of a segment, which its values follow. Only those from `first` up to `end`
 * are set. */
struct segment_blocks {
    const char *keys[SEGMENT_BLOCKS];
    uint32_t first, end;
};

struct segment_args {
    struct partial *out;            /* [count] */
    const float *queries;           /* [count, QUERY_STRIDE], scaled, and from factors_store. */
    const struct query_note *notes; /* [count] */
    uint32_t count;
    bool last;          /* Of the queries' segments. */
    uint32_t first_key; /* Of the segment. */
    const struct segment_blocks *blocks;
    /* To fetch meanwhile. Blocks lie anywhere, so the hardware cannot guess what is read next. */
    const struct segment_blocks *ahead;
    size_t head_bytes;
    uint32_t head_size;
    enum number_type type;
};

void ISA(cpu_attend_segment)(const struct segment_args *args);
