/* Creates matrices, and packs the model's numbers into the layouts of matrix.cuh on the device. */
#include "kernels/cuda/matrix.cuh"

extern "C" {
#include "common/memory.h"
}

namespace
{

/* Warps that keep the memory of the largest cards busy. A constant, since it chooses an order of sums. */
constexpr uint32_t STREAMING_WARPS = 1536;
constexpr uint32_t MOST_INPUTS = 1 << 20, MOST_OUTPUTS = MAX_VOCABULARY;
constexpr size_t FILL_PIECE_BYTES = 16 << 20;
constexpr uint32_t PACK_WARPS = 4;

/* `count` outputs from `first` on, as the model stores them. */
struct fill_piece {
    matrix weights;
    const void *numbers;
    uint32_t first, count;
};

DEVICE_INLINE float stored_number(const fill_piece &piece, uint32_t output, uint32_t input)
{
    const matrix_shape &shape = piece.weights.shape;
    if (output >= piece.count || input >= shape.inputs) return 0.0F;
    const size_t index = size_t{output} * shape.inputs + input;
    if (shape.type == NUMBER_F32) return static_cast<const float *>(piece.numbers)[index];
    const uint16_t bits = static_cast<const uint16_t *>(piece.numbers)[index];
    return shape.type == NUMBER_BF16 ? bf16_to_float(bits) : f16_to_float(bits);
}

/* This lane's inputs of one chunk, for the first or the second of its outputs. */
DEVICE_INLINE void read_lane(float (&numbers)[LANE_INPUTS], const fill_piece &piece, uint32_t chunk,
                             uint32_t which)
{
    const uint32_t output = blockIdx.y * TILE_OUTPUTS + 2 * this_quad() + which;
#pragma unroll
    for (uint32_t i = 0; i < LANE_INPUTS; i++)
        numbers[i] = stored_number(piece, output, chunk * CHUNK_INPUTS + place_in_quad() * LANE_INPUTS + i);
}

/* A warp packs one chunk of tile blockIdx.y. */
__global__ void pack_dense_kernel(fill_piece piece)
{
    take_turn();
    const uint32_t chunk = blockIdx.x * PACK_WARPS + this_warp();
    if (chunk >= piece.weights.chunks) return;
    float even[LANE_INPUTS], odd[LANE_INPUTS];
    read_lane(even, piece, chunk, 0);
    read_lane(odd, piece, chunk, 1);

    dense_chunk &packed = dense_tile(piece.weights, piece.first / TILE_OUTPUTS + blockIdx.y)[chunk];
#pragma unroll
    for (uint32_t step = 0; step < CHUNK_STEPS; step++) {
        const uint32_t i = 4 * step;
        packed.steps[step].lanes[this_lane()] = {
            pack_bf16(even[i], even[i + 1]), pack_bf16(odd[i], odd[i + 1]),
            pack_bf16(even[i + 2], even[i + 3]), pack_bf16(odd[i + 2], odd[i + 3])};
    }
}

/* The multiple of `scale` that a code can give and that lies nearest to `number`. */
DEVICE_INLINE float nearest_level(float number, float scale)
{
    const float lowest = -float{LOW_BIT_ZERO}, highest = LOW_BIT_HIGHEST - LOW_BIT_ZERO;
    return scale == 0.0F ? 0.0F : fminf(fmaxf(rintf(number / scale), lowest), highest);
}

/* For the quad's chunk. Codes reach further below zero than above, so the number of greatest size goes
 * to that side; a few placings of it are tried, and the one with the least squared error is kept. */
DEVICE_INLINE float choose_scale(const float (&numbers)[LANE_INPUTS])
{
    float above = 0.0F, below = 0.0F;
    for (const float number : numbers) {
        above = fmaxf(above, number);
        below = fmaxf(below, -number);
    }
    above = quad_greatest(above);
    below = quad_greatest(below);
    const float extreme = above > below ? above : -below;

    float best_scale = 0.0F, least_error = INFINITY;
#pragma unroll 1
    for (int half_levels = 14; half_levels <= 18; half_levels++) {
        const float scale = bf16_to_float(to_operand(-2.0F * extreme / static_cast<float>(half_levels)));
        float error = 0.0F;
        for (const float number : numbers) {
            const float miss = number - nearest_level(number, scale) * scale;
            error = fmaf(miss, miss, error);
        }
        error = lanes_sum<QUAD_LANES>(error);
        if (error < least_error) {
            least_error = error;
            best_scale = scale;
        }
    }
    return best_scale;
}

/* A warp packs one chunk of tile blockIdx.y, and so a block one unit. */
__global__ void pack_low_bit_kernel(fill_piece piece)
{
    static_assert(PACK_WARPS == LOW_BIT_CHUNKS);
    take_turn();
    const uint32_t chunk = this_warp();
    uint32_t codes[CHUNK_STEPS] = {}, scales = 0;
#pragma unroll 1
    for (uint32_t which = 0; which < 2; which++) {
        float numbers[LANE_INPUTS];
        read_lane(numbers, piece, blockIdx.x * LOW_BIT_CHUNKS + chunk, which);
        const float scale = choose_scale(numbers);
        scales |= uint32_t{to_operand(scale)} << 16 * which;
#pragma unroll
        for (uint32_t i = 0; i < LANE_INPUTS; i++) {
            const auto code = static_cast<uint32_t>(nearest_level(numbers[i], scale) + LOW_BIT_ZERO);
            codes[i / 4] |= code << (16 * (i % 2) + 4 * (which + (i & 2)));
        }
    }

    low_bit_unit &unit = low_bit_tile(piece.weights, piece.first / TILE_OUTPUTS + blockIdx.y)[blockIdx.x];
    reinterpret_cast<uint2 *>(&unit.codes[chunk / 2].lanes[this_lane()])[chunk % 2] = {codes[0], codes[1]};
    if (place_in_quad() == 0) reinterpret_cast<uint32_t *>(&unit.scales[this_quad()])[chunk] = scales;
}

bool shape_is_supported(const matrix_shape &shape, error *err)
{
    if (shape.inputs == 0 || shape.inputs % LANE_INPUTS != 0 || shape.inputs > MOST_INPUTS)
        return error_set(err, ERROR_UNSUPPORTED,
                         "a matrix of %u inputs: the CUDA kernels need a multiple of %u, up to %u; "
                         "use --device cpu",
                         shape.inputs, LANE_INPUTS, MOST_INPUTS);
    if (shape.format != MATRIX_PLAIN && shape.format != MATRIX_DRAFT)
        return error_set(err, ERROR_UNSUPPORTED,
                         "the CUDA kernels take no quantised weights; use --device cpu");
    if (shape.outputs > MOST_OUTPUTS)
        return error_set(err, ERROR_UNSUPPORTED,
                         "a matrix of %u outputs: the CUDA kernels take up to %u; use --device cpu",
                         shape.outputs, MOST_OUTPUTS);
    return true;
}

/* A matrix with few outputs has its inputs split, so that one row still gives every warp a share. In a stack,
 * a row is taken to pick a quarter of the experts, and no more than 8. */
uint32_t wanted_split_k(const matrix_shape &shape)
{
    const uint32_t warp_outputs = (shape.format == MATRIX_DRAFT ? 2 : 1) * TILE_OUTPUTS;
    const uint32_t split_warps =
        DIVIDE_UP(shape.whole_outputs, warp_outputs) * MIN(MAX(shape.experts / 4, 1), 8);
    uint32_t split_k = 1;
    while (split_k < MOST_SPLITS && split_k * split_warps < STREAMING_WARPS) split_k *= 2;
    return split_k;
}

matrix lay_out(const matrix_shape &shape)
{
    const bool low_bit = shape.format == MATRIX_DRAFT;
    const uint32_t padding_chunks = low_bit ? LOW_BIT_CHUNKS : DENSE_PADDING_CHUNKS;
    matrix layout = {};
    layout.shape = shape;
    layout.tiles = DIVIDE_UP(shape.outputs, TILE_OUTPUTS);
    layout.chunks = ROUND_UP(DIVIDE_UP(shape.inputs, CHUNK_INPUTS), padding_chunks);
    layout.split_chunks = ROUND_UP(DIVIDE_UP(layout.chunks, wanted_split_k(shape)), padding_chunks);
    CHECK(layout.split_chunks > 0);
    layout.split_k = DIVIDE_UP(layout.chunks, layout.split_chunks);
    const size_t chunks = size_t{layout.tiles} * layout.chunks;
    layout.bytes = low_bit ? chunks / LOW_BIT_CHUNKS * sizeof(low_bit_unit) : chunks * sizeof(dense_chunk);
    return layout;
}

size_t stored_output_bytes(const matrix_shape &shape)
{
    return size_t{shape.inputs} * number_bytes(shape.type);
}

/* The outputs that pass through the scratch memory at once: whole tiles, and within a grid's height. */
uint32_t piece_outputs(const matrix_shape &shape)
{
    const size_t tile_bytes = TILE_OUTPUTS * stored_output_bytes(shape);
    CHECK(tile_bytes > 0);
    const size_t tiles = FILL_PIECE_BYTES / tile_bytes;
    return static_cast<uint32_t>(MIN(MAX(tiles, 1), UINT16_MAX)) * TILE_OUTPUTS;
}

} // namespace

matrix *cuda_matrix_create(backend *backend, const matrix_shape *shape, error *err)
{
    if (!shape_is_supported(*shape, err)) return nullptr;
    const size_t piece_bytes = MIN(piece_outputs(*shape), shape->outputs) * stored_output_bytes(*shape);
    if (!device_grow_scratch(device_of(backend), piece_bytes, err)) return nullptr;

    matrix layout = lay_out(*shape);
    layout.weights = backend->ops->allocate(backend, MAX(shape->experts, 1) * layout.bytes, err);
    return layout.weights ? static_cast<matrix *>(memory_duplicate(&layout, sizeof layout)) : nullptr;
}

void cuda_matrix_fill(backend *backend, matrix *weights, uint32_t expert, uint32_t first, uint32_t count,
                      const void *numbers)
{
    cuda_device *device = device_of(backend);
    const matrix_shape &shape = weights->shape;
    CHECK(expert < MAX(shape.experts, 1));
    CHECK(first % MATRIX_FILL_UNIT == 0 && first <= shape.outputs && count <= shape.outputs - first);
    const size_t output_bytes = stored_output_bytes(shape);

    for (uint32_t done = 0; done < count; done += piece_outputs(shape)) {
        const fill_piece piece = {expert_of(*weights, expert), device->scratch, first + done,
                                  MIN(count - done, piece_outputs(shape))};
        backend->ops->upload(backend, device->scratch,
                             static_cast<const char *>(numbers) + done * output_bytes,
                             piece.count * output_bytes);
        const dim3 grid(DIVIDE_UP(weights->chunks, PACK_WARPS), DIVIDE_UP(piece.count, TILE_OUTPUTS));
        device_launch(device, "packing weights",
                      shape.format == MATRIX_DRAFT ? pack_low_bit_kernel : pack_dense_kernel,
                      {grid, PACK_WARPS * WARP_LANES}, piece);
    }
    /* The caller may reuse `numbers` at once, and matmuls read weights before their turn. */
    device_check(device, cudaStreamSynchronize(device->stream), "packing weights");
}

void cuda_matrix_destroy(backend *backend, matrix *weights)
{
    if (!weights) return;
    backend->ops->release(backend, weights->weights);
    free(weights);
}
