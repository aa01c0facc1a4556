/* Creates matrices, chooses their layout and order of sums, and brings their weights to the device. */
#include "kernels/cuda/pack.cuh"

extern "C" {
#include "common/memory.h"
}

namespace
{

/* Warps that keep the memory of the largest cards busy. A constant, since it chooses an order of sums. */
constexpr uint32_t STREAMING_WARPS = 1536;
constexpr uint32_t MOST_INPUTS = 1 << 20, MOST_OUTPUTS = MAX_VOCABULARY;
constexpr size_t FILL_PIECE_BYTES = 16 << 20;
constexpr uint32_t CACHE_LINE_BYTES = 128;
static_assert(MOST_INPUTS / CHUNK_INPUTS <= 1 << 15, "see group_offset");
static_assert(CHUNK_INPUTS == CODE_BLOCK_INPUTS, "a chunk lies within one group");

bool shape_is_supported(const matrix_shape &shape, error *err)
{
    if (shape.inputs == 0 || shape.inputs % LANE_INPUTS != 0 || shape.inputs > MOST_INPUTS)
        return error_set(err, ERROR_UNSUPPORTED,
                         "a matrix of %u inputs: the CUDA kernels need a multiple of %u, up to %u; "
                         "use --device cpu",
                         shape.inputs, LANE_INPUTS, MOST_INPUTS);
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
    const uint32_t split_warps =
        DIVIDE_UP(shape.whole_outputs, TILE_OUTPUTS) * MIN(MAX(shape.experts / 4, 1), 8);
    uint32_t split_k = 1;
    while (split_k < MOST_SPLITS && split_k * split_warps < STREAMING_WARPS) split_k *= 2;
    return split_k;
}

void lay_out_groups(matrix &layout)
{
    const coding &coding = layout.coding;
    const uint32_t group_chunks = MIN(coding.group_inputs / CHUNK_INPUTS, layout.chunks);
    CHECK(group_chunks > 0 && coding.group_inputs % CHUNK_INPUTS == 0);
    layout.groups_offset = layout.tile_bytes;
    layout.group_bytes = TILE_OUTPUTS * (scale_bytes(coding.scale) + coding.has_zeros);
    layout.group_reciprocal = DIVIDE_UP(1U << 31, group_chunks);
    layout.tile_bytes +=
        ROUND_UP(DIVIDE_UP(layout.chunks, group_chunks) * layout.group_bytes, CACHE_LINE_BYTES);
}

matrix lay_out(const matrix_shape &shape)
{
    matrix layout = {};
    layout.shape = shape;
    layout.tiles = DIVIDE_UP(shape.outputs, TILE_OUTPUTS);
    layout.chunks = ROUND_UP(DIVIDE_UP(shape.inputs, CHUNK_INPUTS), PADDING_CHUNKS);
    layout.split_chunks = ROUND_UP(DIVIDE_UP(layout.chunks, wanted_split_k(shape)), PADDING_CHUNKS);
    CHECK(layout.split_chunks > 0);
    layout.split_k = DIVIDE_UP(layout.chunks, layout.split_chunks);

    const bool coded = shape.format != MATRIX_PLAIN;
    if (coded) layout.coding = matrix_coding(&shape);
    layout.bits = coded ? code_bits(layout.coding.code) : 16;
    layout.tile_bytes = layout.chunks * (TILE_OUTPUTS * CHUNK_INPUTS / 8) * layout.bits;
    if (coded) lay_out_groups(layout);
    layout.bytes = size_t{layout.tiles} * layout.tile_bytes;
    if (layout.coding.reordered) layout.bytes += ROUND_UP(shape.inputs * sizeof(uint32_t), CACHE_LINE_BYTES);
    return layout;
}

/* The outputs that pass through the scratch memory at once: whole tiles, and within a grid's height. */
uint32_t piece_outputs(const matrix_shape &shape)
{
    const size_t tile_bytes = TILE_OUTPUTS * matrix_output_bytes(&shape);
    CHECK(tile_bytes > 0);
    const size_t tiles = FILL_PIECE_BYTES / tile_bytes;
    return static_cast<uint32_t>(MIN(MAX(tiles, 1), UINT16_MAX)) * TILE_OUTPUTS;
}

} // namespace

matrix *cuda_matrix_create(backend *backend, const matrix_shape *shape, error *err)
{
    if (!shape_is_supported(*shape, err)) return nullptr;
    const size_t piece_bytes = MIN(piece_outputs(*shape), shape->outputs) * matrix_output_bytes(shape);
    cuda_device *device = device_of(backend);
    const matrix layout = lay_out(*shape);
    auto *weights = static_cast<matrix *>(memory_duplicate(&layout, sizeof layout));
    device->reordered_matrices += weights->coding.reordered;
    if (device_grow_scratch(device, MAX(piece_bytes, cuda_matmul_scratch_bytes(device)), err))
        weights->weights = backend->ops->allocate(backend, MAX(shape->experts, 1) * weights->bytes, err);
    if (weights->weights) return weights;
    cuda_matrix_destroy(backend, weights);
    return nullptr;
}

void cuda_matrix_fill(backend *backend, matrix *weights, uint32_t expert, uint32_t first, uint32_t count,
                      const void *numbers)
{
    cuda_device *device = device_of(backend);
    const matrix_shape &shape = weights->shape;
    CHECK(expert < MAX(shape.experts, 1));
    CHECK(first % MATRIX_FILL_UNIT == 0 && first <= shape.outputs && count <= shape.outputs - first);
    const size_t output_bytes = matrix_output_bytes(&shape);

    for (uint32_t done = 0; done < count; done += piece_outputs(shape)) {
        const fill_piece piece = {expert_of(*weights, expert), device->scratch, first + done,
                                  MIN(count - done, piece_outputs(shape))};
        backend->ops->upload(backend, device->scratch,
                             static_cast<const char *>(numbers) + done * output_bytes,
                             piece.count * output_bytes);
        pack_piece(device, piece);
    }
    /* The caller may reuse `numbers` at once, and matmuls read weights before their turn. */
    device_check(device, cudaStreamSynchronize(device->stream), "packing weights");
}

void cuda_matrix_reorder(backend *backend, matrix *weights, uint32_t expert, const uint32_t *order)
{
    cuda_device *device = device_of(backend);
    CHECK(weights->coding.reordered && expert < MAX(weights->shape.experts, 1));
    backend->ops->upload(backend, input_order(expert_of(*weights, expert)), order,
                         weights->shape.inputs * sizeof *order);
    device_check(device, cudaStreamSynchronize(device->stream), "ordering a matrix's inputs");
}

void cuda_matrix_destroy(backend *backend, matrix *weights)
{
    if (!weights) return;
    device_of(backend)->reordered_matrices -= weights->coding.reordered;
    backend->ops->release(backend, weights->weights);
    free(weights);
}
