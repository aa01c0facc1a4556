/* Paged causal attention on tensor cores.
 *
 * Keys are cut into splits at fixed positions. A query's softmax starts afresh in each split, and the
 * splits are merged in ascending order. A block that has all the keys of a run merges them in registers as
 * it goes. A run that is long for its batch is spread over many blocks, which leave their splits in scratch
 * memory for another kernel to merge. Both do the same arithmetic, so prefill and decode give the same bits.
 * A sink belongs to no split: it joins the merged mass.
 *
 * A block takes a run's queries that share a key head, so that a key is read once for all of them. */
#include "kernels/cuda/attention_work.cuh"
#include "kernels/math/elementary.h"

namespace
{

template <uint32_t Size> constexpr uint32_t STAGES = Size <= 256 ? 3 : 2;
template <uint32_t Size> constexpr uint32_t BLOCK_QUERIES = (ATTENTION_WARPS * WARP_QUERIES) / PARTS<Size>;

/* A ring of tiles, and after it the scores that the warps of a head's parts add up. */
template <uint32_t Size>
constexpr size_t SHARED_BYTES = STAGES<Size> * sizeof(kv_tile<Size>) +
                                (Size > LARGEST_PART ? sizeof(part_scores<Size>) : 0);

/* Scratch memory is sized to spread this many rows of the longest context, within this many bytes. */
constexpr uint32_t SPREAD_ROWS = 64;
constexpr size_t MOST_SCRATCH_BYTES = 256 << 20;

/* ---- Merging */

/* One query's softmax over one split. */
template <uint32_t Size> struct alignas(float2) split_result {
    float values[Size];
    float top, mass;
};

struct merge_factors {
    float total, split;
};

/* Raises `top` to cover the split too. */
DEVICE_INLINE merge_factors merge_tops(float &top, float split_top)
{
    const float before = top;
    top = fmaxf(top, split_top);
    return {exp2_normal(before - top), exp2_normal(split_top - top)};
}

DEVICE_INLINE float merged(float total, float split, merge_factors factors)
{
    return fmaf(total, factors.total, split * factors.split);
}

template <uint32_t Size> DEVICE_INLINE void merge_split(softmax<Size> &total, const softmax<Size> &split)
{
#pragma unroll
    for (uint32_t half = 0; half < 2; half++) {
        const merge_factors factors = merge_tops(total.top[half], split.top[half]);
        total.mass[half] = merged(total.mass[half], split.mass[half], factors);
#pragma unroll
        for (uint32_t i = 0; i < PART_SIZE<Size> / QUAD_LANES; i++) {
            float &value = total.values[i / 2][2 * half + i % 2];
            value = merged(value, split.values[i / 2][2 * half + i % 2], factors);
        }
    }
}

/* A sink so high that its weight is infinite gives zeros, as it should. */
DEVICE_INLINE float with_sink(const attention_args &args, uint32_t head, float top, float mass)
{
    return args.sinks ? mass + exp2_normal(fmaf(args.sinks[head], LOG2_OF_E, -top)) : mass;
}

/* Adding zero clears the sign of a zero, the one thing that merging an empty split can change. */
DEVICE_INLINE uint16_t normalised(float value, float mass)
{
    return to_operand(value * (1.0F / mass) + 0.0F);
}

template <uint32_t Size>
DEVICE_INLINE uint16_t *output_of(const attention_args &args, uint32_t row, uint32_t head)
{
    return static_cast<uint16_t *>(args.out) + size_t{row} * args.out_stride + head * Size;
}

/* ---- A block's work */

/* blockIdx.x is the piece of work, and blockIdx.y a key head and a share of the queries that use it. */
DEVICE_INLINE uint32_t this_key_head(const attention_args &args)
{
    return blockIdx.y % args.heads.keys;
}

struct query_place {
    uint32_t row, head;
    bool real; /* If not, it repeats the last real query, and its result is dropped. */
};

/* `index` counts from the block's first query. */
template <uint32_t Size>
DEVICE_INLINE query_place place_of(const attention_args &args, batch_run run, uint32_t index)
{
    const uint32_t group = args.heads.queries / args.heads.keys, count = run.row_count * group;
    const uint32_t wanted = blockIdx.y / args.heads.keys * BLOCK_QUERIES<Size> + index,
                   query = MIN(wanted, count - 1);
    return {run.first_row + query / group, this_key_head(args) * group + query % group, wanted < count};
}

template <uint32_t Size> DEVICE_INLINE uint32_t first_query_of_warp()
{
    return this_warp() / PARTS<Size> * WARP_QUERIES;
}

template <uint32_t Size>
DEVICE_INLINE query_place own_place(const attention_args &args, batch_run run, uint32_t half)
{
    return place_of<Size>(args, run, first_query_of_warp<Size>() + half * WARP_QUADS + this_quad());
}

template <uint32_t Size> struct assignment {
    kv_source source;
    warp_queries<Size> queries;
    bool warp_has_queries; /* The other warps only help to fetch. */
};

template <uint32_t Size>
DEVICE_INLINE void load_query(warp_queries<Size> &to, const attention_args &args, query_place place,
                              uint32_t half)
{
    const uint32_t *pairs = static_cast<const uint32_t *>(args.queries) +
                            (size_t{place.row} * args.heads.queries + place.head) * (Size / 2) +
                            part_start<Size>() / 2;
#pragma unroll
    for (uint32_t i = 0; i < PART_SIZE<Size> / 8; i++)
        to.steps[i / 2][half + i % 2 * 2] = pairs[i * QUAD_LANES + place_in_quad()];
}

template <uint32_t Size>
DEVICE_INLINE assignment<Size> assign(const attention_args &args, const work_piece &piece)
{
    assignment<Size> own;
    own.source = {args.cache, blocks_of(args.batch.tables, piece.first.slot), this_key_head(args),
                  piece.keys};
    own.queries.scale = args.scale * LOG2_OF_E;
    own.warp_has_queries = place_of<Size>(args, piece.run, first_query_of_warp<Size>()).real;
#pragma unroll
    for (uint32_t half = 0; half < 2; half++) {
        const query_place place = own_place<Size>(args, piece.run, half);
        own.queries.visible[half] =
            visible_from(args, piece.first.position + place.row - piece.run.first_row);
        load_query(own.queries, args, place, half);
    }
    return own;
}

/* Calls split_done(its number, its softmax) for each split of the block's keys, in warps that have queries.
 */
template <bool Together, uint32_t Size, class SplitDone>
DEVICE_INLINE void walk_keys(const assignment<Size> &own, SplitDone split_done)
{
    constexpr uint32_t stages = STAGES<Size>, tile_keys = TILE_KEYS<Size>;
    const key_range keys = own.source.written;
    kv_tile<Size> *ring = dynamic_shared<kv_tile<Size>>();
    const uint32_t first_tile = keys.begin / tile_keys, end_tile = DIVIDE_UP(keys.end, tile_keys);
    const auto start_tile = [&](uint32_t tile) {
        if (tile < end_tile) fetch_tile(ring[tile % stages], own.source, tile * tile_keys);
        cp_async_commit();
    };
    for (uint32_t i = 0; i < stages - 1; i++) start_tile(first_tile + i);

    softmax<Size> state = empty_softmax<Size>();
#pragma unroll 1
    for (uint32_t tile = first_tile; tile < end_tile; tile++) {
        cp_async_wait<stages - 2>();
        if constexpr (Together) show_copies_to_wgmma();
        __syncthreads(); /* This tile has arrived, and every warp has left the one before. */
        tile_scores<Size> scores = {};
        if constexpr (Together) {
            score_keys_together(scores, own.queries, ring[tile % stages],
                                [&] { start_tile(tile + stages - 1); });
        } else {
            start_tile(tile + stages - 1);
            if (own.warp_has_queries) score_keys(scores, own.queries, ring[tile % stages]);
        }
        if constexpr (Size > LARGEST_PART)
            add_parts(scores, *reinterpret_cast<part_scores<Size> *>(ring + stages));
        if (!Together && !own.warp_has_queries) continue;
        const uint32_t first_key = tile * tile_keys, end_key = first_key + tile_keys;
        absorb_tile<Together>(state, scores, own.queries, ring[tile % stages], first_key);
        if (end_key < keys.end && end_key != next_boundary(end_key)) continue;
        for (float &mass : state.mass) mass = lanes_sum<QUAD_LANES>(mass);
        split_done(split_of(first_key), state);
        state = empty_softmax<Size>();
    }
}

template <bool Together, uint32_t Size>
DEVICE_INLINE void attend_whole(const attention_args &args, const work_piece &piece,
                                const assignment<Size> &own)
{
    softmax<Size> total = empty_softmax<Size>();
    walk_keys<Together>(own, [&](uint32_t, const softmax<Size> &split) { merge_split(total, split); });

#pragma unroll
    for (uint32_t half = 0; half < 2; half++) {
        /* Found again, since the walk needs every register. */
        const query_place place = own_place<Size>(args, piece.run, half);
        if (!place.real) continue;
        uint16_t *out =
            output_of<Size>(args, place.row, place.head) + part_start<Size>() + 2 * place_in_quad();
        const float mass = with_sink(args, place.head, total.top[half], total.mass[half]);
#pragma unroll
        for (uint32_t i = 0; i < PART_SIZE<Size> / QUAD_LANES; i++)
            out[i / 2 * 8 + i % 2] = normalised(total.values[i / 2][2 * half + i % 2], mass);
    }
}

template <uint32_t Size>
DEVICE_INLINE void store_split(split_result<Size> &to, const softmax<Size> &split, uint32_t half)
{
#pragma unroll
    for (uint32_t i = 0; i < PART_SIZE<Size> / 8; i++)
        reinterpret_cast<float2 *>(to.values + part_start<Size>())[i * QUAD_LANES + place_in_quad()] = {
            split.values[i][2 * half], split.values[i][2 * half + 1]};
    if (place_in_quad() != 0 || this_part<Size>() != 0) return;
    to.top = split.top[half];
    to.mass = split.mass[half];
}

template <bool Together, uint32_t Size>
DEVICE_INLINE void attend_piece(const attention_args &args, const work_piece &piece,
                                const assignment<Size> &own, split_result<Size> *results)
{
    const result_area area = piece.area;
    const uint32_t first_row = piece.run.first_row;
    const query_place places[2] = {own_place<Size>(args, piece.run, 0), own_place<Size>(args, piece.run, 1)};
    walk_keys<Together>(own, [&](uint32_t index, const softmax<Size> &split) {
#pragma unroll
        for (uint32_t half = 0; half < 2; half++) {
            const query_place place = places[half];
            const result_area own_area = area_of_row(args, area, place.row - first_row);
            if (place.real) store_split(results[result_index(own_area, place.head, index)], split, half);
        }
    });
}

template <bool Together, uint32_t Size>
DEVICE_INLINE void attend(const attention_args &args, const work_piece &piece, split_result<Size> *results)
{
    const assignment<Size> own = assign<Size>(args, piece);
    if (piece.area.splits == 0)
        attend_whole<Together>(args, piece, own);
    else
        attend_piece<Together>(args, piece, own, results);
}

/* ---- Kernels */

template <uint32_t Size>
__global__ void __launch_bounds__(ATTENTION_THREADS, 2)
    attention_kernel(attention_args args, work_list list, split_result<Size> *results, bool has_wgmma)
{
    take_turn();
    const work_piece &piece = list.pieces[blockIdx.x];
    if (piece.keys.begin >= piece.keys.end || !place_of<Size>(args, piece.run, 0).real) return;
    /* wgmma pays if all warps have queries. */
    if (TAKES_WGMMA<Size> && has_wgmma &&
        place_of<Size>(args, piece.run, BLOCK_QUERIES<Size> - WARP_QUERIES).real)
        attend<TAKES_WGMMA<Size>>(args, piece, results);
    else
        attend<false>(args, piece, results);
}

/* blockIdx.y is the head, and a thread has one element of it. */
template <uint32_t Size>
__global__ void merge_attention_kernel(attention_args args, work_list list, const split_result<Size> *results)
{
    take_turn();
    const uint32_t count = *list.spread_row_count;
    for (uint32_t index = blockIdx.x; index < count; index += gridDim.x) {
        const spread_row row = list.spread_rows[index];
        const uint32_t first = split_of(visible_from(args, row.position).begin),
                       last = split_of(row.position);
        float top = NO_SCORE, mass = 0.0F, value = 0.0F;
#pragma unroll 8
        for (uint32_t split = first; split <= last; split++) {
            const split_result<Size> &result = results[result_index(row.area, blockIdx.y, split)];
            const merge_factors factors = merge_tops(top, result.top);
            mass = merged(mass, result.mass, factors);
            value = merged(value, result.values[threadIdx.x], factors);
        }
        output_of<Size>(args, row.row, blockIdx.y)[threadIdx.x] =
            normalised(value, with_sink(args, blockIdx.y, top, mass));
    }
}

/* ---- Launching. The sequences' lengths decide nothing here, so one graph serves them all. */

template <uint32_t Size> void launch_attention(cuda_device *device, const attention_args &args)
{
    const size_t list_bytes = work_list_bytes(args.batch.row_count);
    CHECK(list_bytes <= device->scratch_bytes);
    auto *results = reinterpret_cast<split_result<Size> *>(static_cast<char *>(device->scratch) + list_bytes);
    const size_t result_room =
        (MIN(device->scratch_bytes, MOST_SCRATCH_BYTES) - list_bytes) / sizeof *results;
    const work_list list = list_work(device, args, device->scratch, static_cast<uint32_t>(result_room));

    static_assert(SHARED_BYTES<Size> <= MOST_SHARED_BYTES);
    const uint32_t run_queries =
        MIN(args.batch.row_count, uint32_t{RUN_MAX_ROWS}) * (args.heads.queries / args.heads.keys);
    const dim3 grid(list.piece_count, args.heads.keys * DIVIDE_UP(run_queries, BLOCK_QUERIES<Size>));
    device_launch(device, "attention", attention_kernel<Size>, {grid, ATTENTION_THREADS, SHARED_BYTES<Size>},
                  args, list, results, device->has_wgmma);
    device_launch(device, "merging attention", merge_attention_kernel<Size>,
                  {dim3(MIN(args.batch.row_count, SPREAD_ROWS), args.heads.queries), Size}, args, list,
                  results);
}

} // namespace

size_t cuda_attention_scratch_bytes(const backend_demand *demand)
{
    const size_t result_bytes = (size_t{demand->head_size} + 2) * sizeof(float); /* Of a split_result. */
    const size_t results =
        size_t{MIN(demand->rows, SPREAD_ROWS)} * demand->query_heads * splits_below(demand->context_tokens);
    return MIN(work_list_bytes(demand->rows) + results * result_bytes, MOST_SCRATCH_BYTES);
}

void cuda_attention(backend *backend, const attention_args *args)
{
    CHECK(is_aligned(args->queries, sizeof(uint32_t)) && is_aligned(args->cache.blocks, sizeof(uint4)));
    if (args->batch.run_count == 0) return;
    const bool launched = with_head_size(args->heads.size, [&](auto size) {
        launch_attention<decltype(size)::value>(device_of(backend), *args);
    });
    CHECK(launched);
}
