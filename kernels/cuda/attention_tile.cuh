/* One step of attention: a warp's 16 queries meet a tile of keys, and update a running softmax.
 *
 * A lane holds parts of two queries, its quad's number and that plus 8, called its two halves. Scores are
 * kept in units of log2, so a weight is one instruction. A tile that a query does not see leaves its state as
 * it was, whatever the other queries see.
 *
 * A warp's registers hold at most 128 elements of a head, so a larger head is cut into parts, each with a
 * warp of its own. These warps add up their scores, and each then weighs its own part of the values. */
#pragma once

#include <float.h>

#include "kernels/cuda/cache.cuh"
#include "kernels/cuda/hopper.cuh"

constexpr uint32_t WARP_QUERIES = 16, LARGEST_PART = 128;
constexpr uint32_t ATTENTION_WARPS = 4, ATTENTION_THREADS = ATTENTION_WARPS * WARP_LANES;
constexpr uint32_t PIECE_NUMBERS = sizeof(uint4) / sizeof(uint16_t);

template <uint32_t Size> constexpr uint32_t PARTS = DIVIDE_UP(Size, LARGEST_PART);
template <uint32_t Size> constexpr uint32_t PART_SIZE = Size / PARTS<Size>;
template <uint32_t Size> constexpr uint32_t TILE_KEYS = PARTS<Size> == 1 ? 32 : 16;

template <uint32_t Size> DEVICE_INLINE uint32_t this_part()
{
    return this_warp() % PARTS<Size>;
}

/* The first element of this warp's part. */
template <uint32_t Size> DEVICE_INLINE uint32_t part_start()
{
    return this_part<Size>() * PART_SIZE<Size>;
}

/* The positions from `begin` up to, but without, `end`. */
struct key_range {
    uint32_t begin, end;
};

DEVICE_INLINE bool contains(key_range range, uint32_t position)
{
    return position >= range.begin && position < range.end;
}

/* The eight rows of an ldmatrix must fall into distinct banks. Rows that span the banks a whole number of
 * times are cut into slabs of that width, and swizzled as wgmma takes them. The others are padded to an odd
 * number of pieces. */
template <uint32_t Size> struct kv_tile {
    static constexpr uint32_t pieces = Size / PIECE_NUMBERS;
    static constexpr bool padded = pieces % SLAB_PIECES != 0;
    static constexpr uint32_t slab_pieces = padded ? pieces + 1 : SLAB_PIECES;
    using slabs = uint4[DIVIDE_UP(pieces, slab_pieces)][TILE_KEYS<Size>][slab_pieces];
    slabs keys, values;
};

template <uint32_t Size, class Slabs> DEVICE_INLINE auto *piece_of(Slabs &slabs, uint32_t key, uint32_t piece)
{
    if (kv_tile<Size>::padded) return &slabs[0][key][piece];
    return &slabs[piece / SLAB_PIECES][key][place_in_slab(key, piece % SLAB_PIECES)];
}

/* The same for piece 0 or 1 of a pair in this warp's part, and a key whose number equals the lane's modulo 8.
 * The swizzle is given only the bits that it changes, so that the pairs of an unrolled loop share a few
 * registers for their addresses. */
template <uint32_t Size>
DEVICE_INLINE const uint4 *piece_in_part(const typename kv_tile<Size>::slabs &slabs, uint32_t key,
                                         uint32_t pair, uint32_t piece)
{
    if (kv_tile<Size>::padded) return &slabs[0][key][2 * pair + piece];
    const uint32_t slab = part_start<Size>() / PIECE_NUMBERS / SLAB_PIECES + 2 * pair / SLAB_PIECES;
    return &slabs[slab][key][place_in_slab(this_lane(), 2 * pair % SLAB_PIECES + piece)];
}

/* Whether a block's warps can multiply together, with wgmma. */
template <uint32_t Size> constexpr bool TAKES_WGMMA = HAS_WGMMA &&PARTS<Size> == 1 && !kv_tile<Size>::padded;

/* The keys and values of one head of one sequence. */
struct kv_source {
    kv_layer cache;
    const uint32_t *blocks;
    uint32_t head;
    key_range written; /* Outside it, the cache and even the table of blocks may hold anything. */
};

/* All the block's threads share the work. What lies outside the written range becomes zeros. */
template <uint32_t Size>
DEVICE_INLINE void fetch_tile(kv_tile<Size> &to, const kv_source &from, uint32_t first_key)
{
    constexpr uint32_t key_threads = ROUND_UP(kv_tile<Size>::pieces, SLAB_PIECES),
                       keys_at_once = ATTENTION_THREADS / key_threads;
    static_assert(ATTENTION_THREADS % key_threads == 0 && TOKENS_PER_BLOCK % keys_at_once == 0);
    const uint32_t piece = threadIdx.x % key_threads, own_key = threadIdx.x / key_threads;
    if (piece >= kv_tile<Size>::pieces) return;
    const uint16_t *sources[TILE_KEYS<Size> / TOKENS_PER_BLOCK];
#pragma unroll
    for (uint32_t block = 0; block < TILE_KEYS<Size> / TOKENS_PER_BLOCK; block++) {
        const uint32_t position = first_key + block * TOKENS_PER_BLOCK;
        const uint32_t nearest = MIN(MAX(position, from.written.begin), from.written.end - 1);
        sources[block] =
            cached_key<Size>(from.cache, from.blocks, from.head, nearest - nearest % TOKENS_PER_BLOCK) +
            own_key * Size + piece * PIECE_NUMBERS;
    }
#pragma unroll
    for (uint32_t first = 0; first < TILE_KEYS<Size>; first += keys_at_once) {
        const uint32_t key = first + own_key;
        const uint16_t *source = sources[first / TOKENS_PER_BLOCK] + first % TOKENS_PER_BLOCK * Size;
        const bool present = contains(from.written, first_key + key);
        cp_async_16(piece_of<Size>(to.keys, key, piece), source, present);
        cp_async_16(piece_of<Size>(to.values, key, piece), source + VALUE_OFFSET<Size>, present);
    }
}

template <uint32_t Size> struct warp_queries {
    uint32_t steps[PART_SIZE<Size> / 16][4]; /* The `a` of each product with the keys. */
    key_range visible[2];
    float scale;
};

/* The top score of no keys. It is finite, so that the distance between two of them is 0 and not NaN. */
constexpr float NO_SCORE = -FLT_MAX;

/* Weights are relative to `top`. Within a split, `mass` covers only this lane's keys. */
template <uint32_t Size> struct softmax {
    float top[2], mass[2];
    float values[PART_SIZE<Size> / 8][4];
};

template <uint32_t Size> DEVICE_INLINE softmax<Size> empty_softmax()
{
    return {{NO_SCORE, NO_SCORE}, {}, {}};
}

template <uint32_t Size> using tile_scores = float[TILE_KEYS<Size> / 8][4];

/* Over this warp's part of the head. */
template <uint32_t Size>
DEVICE_INLINE void score_keys(tile_scores<Size> &scores, const warp_queries<Size> &queries,
                              const kv_tile<Size> &tile)
{
#pragma unroll
    for (uint32_t step = 0; step < PART_SIZE<Size> / 16; step++) {
#pragma unroll
        for (uint32_t group = 0; group < TILE_KEYS<Size> / 8; group += 2) {
            const uint32_t key = 8 * (group + this_lane() / 16) + this_lane() % 8;
            uint32_t b[4];
            ldmatrix_x4(b, piece_in_part<Size>(tile.keys, key, step, this_lane() / 8 % 2));
            mma_m16n8k16(scores[group], queries.steps[step], b[0], b[1]);
            mma_m16n8k16(scores[group + 1], queries.steps[step], b[2], b[3]);
        }
    }
}

template <uint32_t Groups> DEVICE_INLINE void pin_all(float (&sums)[Groups][4])
{
#pragma unroll
    for (uint32_t i = 0; i < 4 * Groups; i++) pin(sums[i / 4][i % 4]);
}

/* The same bits, for the whole block. meanwhile() runs beside the products. */
template <uint32_t Size, class Meanwhile>
DEVICE_INLINE void score_keys_together(tile_scores<Size> &scores, const warp_queries<Size> &queries,
                                       const kv_tile<Size> &tile, Meanwhile meanwhile)
{
    constexpr uint32_t slab_steps = SLAB_PIECES / 2;
    pin_all(scores);
    wgmma_fence();
#pragma unroll
    for (uint32_t step = 0; step < Size / 16; step++) {
        const uint32_t(&a)[4] = queries.steps[step];
        wgmma_m64k16(scores, {a[0], a[1], a[2], a[3]}, tile.keys[step / slab_steps], step % slab_steps);
    }
    wgmma_commit();
    meanwhile();
    wgmma_wait<0>();
    pin_all(scores);
}

template <uint32_t Size> struct part_scores {
    float4 of_warp[ATTENTION_WARPS][TILE_KEYS<Size> / 8][WARP_LANES];
};

/* Adds the parts' scores in ascending order, so that all their warps get the same bits. The whole block
 * calls it, with a barrier between one call and the next. */
template <uint32_t Size> DEVICE_INLINE void add_parts(tile_scores<Size> &scores, part_scores<Size> &shared)
{
#pragma unroll
    for (uint32_t group = 0; group < TILE_KEYS<Size> / 8; group++) {
        const float(&own)[4] = scores[group];
        shared.of_warp[this_warp()][group][this_lane()] = {own[0], own[1], own[2], own[3]};
    }
    __syncthreads();
#pragma unroll
    for (uint32_t part = 0; part < PARTS<Size>; part++) {
#pragma unroll
        for (uint32_t group = 0; group < TILE_KEYS<Size> / 8; group++) {
            const float4 next = shared.of_warp[this_warp() - this_part<Size>() + part][group][this_lane()];
            const float terms[4] = {next.x, next.y, next.z, next.w};
#pragma unroll
            for (uint32_t i = 0; i < 4; i++) scores[group][i] = part ? scores[group][i] + terms[i] : terms[i];
        }
    }
}

/* Scales the scores. Most tiles are seen whole, and need no mask. */
template <uint32_t Size>
DEVICE_INLINE void mask_scores(tile_scores<Size> &scores, const warp_queries<Size> &queries,
                               uint32_t first_key)
{
#pragma unroll
    for (uint32_t i = 0; i < TILE_KEYS<Size> / 2; i++) scores[i / 4][i % 4] *= queries.scale;
    /* The second half's row is not before the first's. */
    if (first_key >= queries.visible[1].begin && first_key + TILE_KEYS<Size> <= queries.visible[0].end)
        return;
#pragma unroll
    for (uint32_t i = 0; i < TILE_KEYS<Size> / 2; i++) {
        const uint32_t position = first_key + i / 4 * 8 + 2 * place_in_quad() + i % 2;
        if (!contains(queries.visible[i % 4 / 2], position)) scores[i / 4][i % 4] = -INFINITY;
    }
}

/* Turns one half's scores into weights, and rescales its state to their new top. */
template <uint32_t Size>
DEVICE_INLINE void weigh_scores(tile_scores<Size> &scores, softmax<Size> &state, uint32_t half)
{
    float top = state.top[half];
#pragma unroll
    for (uint32_t i = 0; i < TILE_KEYS<Size> / QUAD_LANES; i++)
        top = fmaxf(top, scores[i / 2][2 * half + i % 2]);
    top = quad_greatest(top);

    const float shrink = exp2_normal(state.top[half] - top);
    state.top[half] = top;
    state.mass[half] *= shrink;
#pragma unroll
    for (uint32_t i = 0; i < PART_SIZE<Size> / QUAD_LANES; i++)
        state.values[i / 2][2 * half + i % 2] *= shrink;
#pragma unroll
    for (uint32_t i = 0; i < TILE_KEYS<Size> / QUAD_LANES; i++) {
        float &score = scores[i / 2][2 * half + i % 2];
        score = exp2_normal(score - top);
        state.mass[half] += score;
    }
}

/* The `a` of a product with 16 values. */
template <uint32_t Size> DEVICE_INLINE uint4 packed_weights(const tile_scores<Size> &weights, uint32_t step)
{
    const float(&low)[4] = weights[2 * step], (&high)[4] = weights[2 * step + 1];
    return {pack_bf16(low[0], low[1]), pack_bf16(low[2], low[3]), pack_bf16(high[0], high[1]),
            pack_bf16(high[2], high[3])};
}

template <uint32_t Size>
DEVICE_INLINE void add_values(softmax<Size> &state, const tile_scores<Size> &weights,
                              const kv_tile<Size> &tile)
{
#pragma unroll
    for (uint32_t step = 0; step < TILE_KEYS<Size> / 16; step++) {
        const uint4 packed = packed_weights<Size>(weights, step);
        const uint32_t a[4] = {packed.x, packed.y, packed.z, packed.w};
        const uint32_t key = 16 * step + this_lane() % 16;
#pragma unroll
        for (uint32_t piece = 0; piece < PART_SIZE<Size> / PIECE_NUMBERS; piece += 2) {
            uint32_t b[4];
            ldmatrix_x4_trans(b, piece_in_part<Size>(tile.values, key, piece / 2, this_lane() / 16));
            mma_m16n8k16(state.values[piece], a, b[0], b[1]);
            mma_m16n8k16(state.values[piece + 1], a, b[2], b[3]);
        }
    }
}

template <uint32_t Size>
DEVICE_INLINE void add_values_together(softmax<Size> &state, const tile_scores<Size> &weights,
                                       const kv_tile<Size> &tile)
{
    uint4 a[TILE_KEYS<Size> / 16];
#pragma unroll
    for (uint32_t step = 0; step < TILE_KEYS<Size> / 16; step++)
        pin(a[step] = packed_weights<Size>(weights, step));
    pin_all(state.values);
    wgmma_fence();
#pragma unroll
    for (uint32_t step = 0; step < TILE_KEYS<Size> / 16; step++)
        wgmma_m64k16_trans(state.values, a[step], &tile.values[0][16 * step], TILE_KEYS<Size>);
    wgmma_commit();
    wgmma_wait<0>();
    pin_all(state.values);
}

template <bool Together, uint32_t Size>
DEVICE_INLINE void absorb_tile(softmax<Size> &state, tile_scores<Size> &scores,
                               const warp_queries<Size> &queries, const kv_tile<Size> &tile,
                               uint32_t first_key)
{
    mask_scores(scores, queries, first_key);
    weigh_scores(scores, state, 0);
    weigh_scores(scores, state, 1);
    if constexpr (Together)
        add_values_together(state, scores, tile);
    else
        add_values(state, scores, tile);
}
