/* Adapters, in floats and in two kernels. One shrinks each item's inputs to its terms' ranks, into the
 * scratch memory. The other expands that into the sums, and applies the epilogue.
 *
 * A block takes a tile of neighbouring items, or of picks in the order of their experts. If they all have the
 * same terms it reads each factor once for them, and otherwise it takes them one by one, with the same
 * arithmetic. No launch depends on which adapters a batch has. */
#include "kernels/cuda/kernel.cuh"
#include "kernels/math/elementary.h"
#include "kernels/math/epilogue.h"
#include "kernels/math/lora.h"

namespace
{

constexpr uint32_t TILE_ITEMS = 8, RANK_STEP = 4, SHRINK_THREADS = 256, EXPAND_THREADS = 128;

struct lora_job {
    lora_args args;
    float *shrunk; /* [items, MAX_LORA_PARTS, rank_stride], with zeros up to the next RANK_STEP. */
    uint32_t rank_stride;
    uint32_t tile_items; /* 1 or TILE_ITEMS. */
};

DEVICE_INLINE float *shrunk_of(const lora_job &job, uint32_t item, uint32_t part)
{
    return job.shrunk + (size_t{item} * MAX_LORA_PARTS + part) * job.rank_stride;
}

DEVICE_INLINE uint32_t item_at(const lora_args &args, uint32_t index)
{
    return args.picks.top_k ? args.picks.by_expert[index] : index;
}

/* Calls visit(an array of items, their terms) until tile blockIdx.x is covered. */
template <class Visit> DEVICE_INLINE void walk_tile(const lora_job &job, Visit visit)
{
    const lora_args &args = job.args;
    const uint32_t first = blockIdx.x * job.tile_items;
    const uint32_t end =
        min(first + job.tile_items, args.picks.top_k ? args.picks.starts[args.experts] : args.rows);
    if (first + TILE_ITEMS == end) {
        uint32_t items[TILE_ITEMS];
#pragma unroll
        for (uint32_t i = 0; i < TILE_ITEMS; i++) items[i] = item_at(args, first + i);
        const lora_term *terms = lora_terms(&args, items[0]);
        bool alike = true;
#pragma unroll
        for (uint32_t i = 1; i < TILE_ITEMS; i++) alike &= lora_terms(&args, items[i]) == terms;
        if (alike) return visit(items, terms);
    }
#pragma unroll 1
    for (uint32_t index = first; index < end; index++) {
        const uint32_t item[] = {item_at(args, index)};
        visit(item, lora_terms(&args, item[0]));
    }
}

/* ---- Shrinking. blockIdx.y is the part, and blockIdx.z the first step of ranks. */

struct thread_sums {
    float of[TILE_ITEMS * RANK_STEP][SHRINK_THREADS];
};

/* Each of a thread's sums is a chain over every SHRINK_THREADS-th input. */
template <uint32_t Items>
DEVICE_INLINE void sum_own_inputs(const lora_args &args, const uint32_t (&items)[Items],
                                  const lora_term &term, uint32_t first_rank)
{
    const uint16_t *in[Items];
    const float *a[RANK_STEP];
#pragma unroll
    for (uint32_t i = 0; i < Items; i++)
        in[i] = static_cast<const uint16_t *>(args.in) + size_t{lora_in_row(&args, items[i])} * args.inputs;
#pragma unroll
    for (uint32_t j = 0; j < RANK_STEP; j++)
        a[j] = term.a + size_t{min(first_rank + j, term.rank - 1)} * args.inputs;
    float sums[Items * RANK_STEP] = {};
#pragma unroll 4
    for (uint32_t input = threadIdx.x; input < args.inputs; input += SHRINK_THREADS) {
#pragma unroll
        for (uint32_t i = 0; i < Items * RANK_STEP; i++)
            sums[i] = fmaf(unpack_bf16(in[i / RANK_STEP][input], 0), a[i % RANK_STEP][input], sums[i]);
    }
#pragma unroll
    for (uint32_t i = 0; i < Items * RANK_STEP; i++)
        static_shared<thread_sums>().of[i][threadIdx.x] = sums[i];
}

/* By a whole warp: each lane adds its threads' sums in ascending order, and then the lanes add theirs. */
DEVICE_INLINE float total_of(const float (&sums)[SHRINK_THREADS])
{
    float total = 0.0F;
#pragma unroll
    for (uint32_t i = 0; i < SHRINK_THREADS; i += WARP_LANES) total += sums[i + this_lane()];
    return lanes_sum<WARP_LANES>(total);
}

/* Holds barriers. */
template <uint32_t Items>
DEVICE_INLINE void shrink(const lora_job &job, const uint32_t (&items)[Items], const lora_term term)
{
    for (uint32_t first = blockIdx.z * RANK_STEP; first < term.rank; first += gridDim.z * RANK_STEP) {
        sum_own_inputs(job.args, items, term, first);
        __syncthreads();
        const uint32_t j = this_warp() % RANK_STEP;
#pragma unroll
        for (uint32_t i = 0; i < Items; i++) {
            if (i % (SHRINK_THREADS / WARP_LANES / RANK_STEP) != this_warp() / RANK_STEP) continue;
            const float total = total_of(static_shared<thread_sums>().of[i * RANK_STEP + j]);
            if (this_lane() == 0)
                shrunk_of(job, items[i], blockIdx.y)[first + j] =
                    first + j < term.rank ? total * term.scale : 0.0F;
        }
        __syncthreads();
    }
}

__global__ void __launch_bounds__(SHRINK_THREADS) shrink_kernel(lora_job job)
{
    take_turn();
    walk_tile(job, [&](const auto &items, const lora_term *terms) {
        if (terms) shrink(job, items, terms[blockIdx.y]);
    });
}

/* ---- Expanding, with a thread for each column of results */

struct part_output {
    uint32_t part, output, outputs;
};

DEVICE_INLINE part_output find_output(const lora_args &args, uint32_t column)
{
    const uint32_t second = args.part_outputs[0], third = second + args.part_outputs[1];
    if (args.interleaved) return {column % 2, column / 2, second};
    if (column < second) return {0, column, second};
    if (column < third) return {1, column - second, args.part_outputs[1]};
    return {2, column - third, args.part_outputs[2]};
}

/* One column of the sums. Each gains one chain from 0, with the rank ascending. */
template <uint32_t Items>
DEVICE_INLINE void expand(float (&sums)[Items], const lora_job &job, const uint32_t (&items)[Items],
                          const lora_term *terms, uint32_t column)
{
#pragma unroll
    for (uint32_t i = 0; i < Items; i++)
        sums[i] = job.args.sums[size_t{items[i]} * job.args.sums_stride + column];
    const part_output at = find_output(job.args, column);
    if (!terms || terms[at.part].rank == 0) return;
    const lora_term term = terms[at.part];
    float addends[Items] = {};
#pragma unroll 4
    for (uint32_t first = 0; first < term.rank; first += RANK_STEP) {
        float b[RANK_STEP];
#pragma unroll
        for (uint32_t j = 0; j < RANK_STEP; j++)
            b[j] = first + j < term.rank ? term.b[size_t{first + j} * at.outputs + at.output] : 0.0F;
#pragma unroll
        for (uint32_t i = 0; i < Items; i++) {
            const float4 h = *reinterpret_cast<const float4 *>(shrunk_of(job, items[i], at.part) + first);
            addends[i] = fmaf(h.w, b[3], fmaf(h.z, b[2], fmaf(h.y, b[1], fmaf(h.x, b[0], addends[i]))));
        }
    }
#pragma unroll
    for (uint32_t i = 0; i < Items; i++) sums[i] += addends[i];
}

/* As finish_tile has it. */
DEVICE_INLINE float activated(epilogue kind, float y, float up)
{
    if (kind == EPILOGUE_SWIGLU) return math_silu(y) * up;
    if (kind == EPILOGUE_CLAMPED_SWIGLU) return math_clamped_swiglu(y, up);
    return kind == EPILOGUE_GEGLU ? math_gelu(y) * up : math_gelu(y);
}

template <uint32_t Items>
DEVICE_INLINE void finish(const lora_job &job, const uint32_t (&items)[Items], const lora_term *terms,
                          uint32_t column)
{
    const lora_args &args = job.args;
    if (args.epilogue == EPILOGUE_STORE && (!terms || terms[find_output(args, column).part].rank == 0))
        return;
    const bool gated = epilogue_is_gated(args.epilogue);
    float y[Items], up[Items] = {};
    expand(y, job, items, terms, gated ? 2 * column : column);
    if (gated) expand(up, job, items, terms, 2 * column + 1);
#pragma unroll
    for (uint32_t i = 0; i < Items; i++)
        if (args.epilogue == EPILOGUE_STORE)
            args.sums[size_t{items[i]} * args.sums_stride + column] = y[i];
        else
            static_cast<uint16_t *>(args.out)[size_t{items[i]} * args.out_stride + column] =
                to_operand(activated(args.epilogue, y[i], up[i]));
}

__global__ void __launch_bounds__(EXPAND_THREADS) expand_kernel(lora_job job, uint32_t columns)
{
    take_turn();
    const uint32_t column = blockIdx.y * EXPAND_THREADS + threadIdx.x;
    if (column >= columns) return;
    walk_tile(job, [&](const auto &items, const lora_term *terms) { finish(job, items, terms, column); });
}

uint32_t rank_stride_for(const backend_demand &demand)
{
    return ROUND_UP(MAX(demand.lora_rank, 1), RANK_STEP);
}

/* Most terms have far less than the highest rank, so blocks for all of that would mostly be left over. */
uint32_t rank_blocks_for(const cuda_device *device, const lora_job &job, uint32_t tiles)
{
    constexpr uint32_t USUAL_RANK = 16;
    return MIN(MAX(2 * device->multiprocessors / tiles, USUAL_RANK / RANK_STEP), job.rank_stride / RANK_STEP);
}

} // namespace

size_t cuda_lora_scratch_bytes(const backend_demand *demand)
{
    return sizeof(float) * demand->lora_rows * MAX_LORA_PARTS * rank_stride_for(*demand);
}

void cuda_lora(backend *backend, const lora_args *args)
{
    cuda_device *device = device_of(backend);
    const uint32_t items = lora_items(args);
    CHECK(items <= device->demand.lora_rows && (args->picks.top_k > 0) == (args->experts > 0));
    if (items == 0) return;
    /* Tiles pay once they fill the card. Until then, neighbours find each other's factors in the cache. */
    const bool tiled = items > 2 * device->multiprocessors;
    const lora_job job = {*args, static_cast<float *>(device->scratch), rank_stride_for(device->demand),
                          tiled ? TILE_ITEMS : 1};
    const uint32_t tiles = DIVIDE_UP(items, job.tile_items);
    const dim3 grid(tiles, args->part_count, rank_blocks_for(device, job, tiles));
    device_launch(device, "shrinking for adapters", shrink_kernel, {grid, SHRINK_THREADS}, job);
    const uint32_t columns = lora_outputs(args) / (epilogue_is_gated(args->epilogue) ? 2 : 1);
    device_launch(device, "expanding for adapters", expand_kernel,
                  {dim3(tiles, DIVIDE_UP(columns, EXPAND_THREADS)), EXPAND_THREADS}, job, columns);
}
