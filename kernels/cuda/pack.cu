/* Packs the model's numbers or codes into the layouts of matrix.cuh. A warp packs one chunk of a tile. */
#include "kernels/cuda/pack.cuh"

namespace
{

constexpr uint32_t PACK_WARPS = 4;

/* Within the piece: the first or the second of this lane's outputs. */
DEVICE_INLINE uint32_t lane_output(uint32_t which)
{
    return blockIdx.y * TILE_OUTPUTS + 2 * this_quad() + which;
}

DEVICE_INLINE uint32_t lane_input(uint32_t chunk, uint32_t i)
{
    return chunk * CHUNK_INPUTS + i / 2 * 8 + 2 * place_in_quad() + i % 2;
}

DEVICE_INLINE char *packed_tile(const fill_piece &piece)
{
    return tile_start(piece.weights, piece.first / TILE_OUTPUTS + blockIdx.y);
}

DEVICE_INLINE float stored_number(const fill_piece &piece, uint32_t output, uint32_t input)
{
    const matrix_shape &shape = piece.weights.shape;
    if (output >= piece.count || input >= shape.inputs) return 0.0F;
    const size_t index = size_t{output} * shape.inputs + input;
    if (shape.type == NUMBER_F32) return static_cast<const float *>(piece.stored)[index];
    const uint16_t bits = static_cast<const uint16_t *>(piece.stored)[index];
    return shape.type == NUMBER_BF16 ? bf16_to_float(bits) : f16_to_float(bits);
}

DEVICE_INLINE void read_lane(float (&numbers)[LANE_INPUTS], const fill_piece &piece, uint32_t chunk,
                             uint32_t which)
{
#pragma unroll
    for (uint32_t i = 0; i < LANE_INPUTS; i++)
        numbers[i] = stored_number(piece, lane_output(which), lane_input(chunk, i));
}

__global__ void pack_dense_kernel(fill_piece piece)
{
    take_turn();
    const uint32_t chunk = blockIdx.x * PACK_WARPS + this_warp();
    if (chunk >= piece.weights.chunks) return;
    float even[LANE_INPUTS], odd[LANE_INPUTS];
    read_lane(even, piece, chunk, 0);
    read_lane(odd, piece, chunk, 1);

    dense_chunk &packed = reinterpret_cast<dense_chunk *>(packed_tile(piece))[chunk];
#pragma unroll
    for (uint32_t step = 0; step < CHUNK_STEPS; step++) {
        const uint32_t i = 4 * step;
        packed.steps[step].lanes[this_lane()] = {
            pack_bf16(even[i], even[i + 1]), pack_bf16(odd[i], odd[i + 1]),
            pack_bf16(even[i + 2], even[i + 3]), pack_bf16(odd[i + 2], odd[i + 3])};
    }
}

/* ---- Codes */

/* A lane's inputs of one chunk and output, and their group. Padding is a weight of 0. */
struct lane_codes {
    uint32_t codes[LANE_INPUTS];
    uint32_t zero;
    float scale;
};

DEVICE_INLINE lane_codes read_record(const fill_piece &piece, uint32_t chunk, uint32_t which)
{
    const coding &coding = piece.weights.coding;
    const uint32_t inputs = piece.weights.shape.inputs, group = chunk * CHUNK_INPUTS / coding.group_inputs;
    const record_layout layout = record_layout_for(&coding, inputs);
    lane_codes lane = {};
    if (lane_output(which) >= piece.count || group >= layout.groups) return lane;
    const uint8_t *record = static_cast<const uint8_t *>(piece.stored) + lane_output(which) * layout.bytes;
    lane.scale = record_scale(record, group);
    lane.zero = record_zero(record, &coding, layout, group);
#pragma unroll
    for (uint32_t i = 0; i < LANE_INPUTS; i++) {
        const uint32_t input = lane_input(chunk, i);
        lane.codes[i] =
            input < inputs ? code_read(record + layout.codes_offset, coding.code, input) : lane.zero;
    }
    return lane;
}

/* The multiple of `scale` that a code can give and that lies nearest to `number`. */
DEVICE_INLINE float nearest_level(float number, float scale, float zero)
{
    return scale == 0.0F ? 0.0F : fminf(fmaxf(rintf(number / scale), -zero), zero - 1);
}

DEVICE_INLINE float nearest_operand(float number)
{
    return bf16_to_float(to_operand(number));
}

/* For the quad's chunk. Codes reach further below zero than above, so the number of greatest size goes to
 * that side. Placings of it around the lowest level are tried, and the one with the least squared error is
 * kept. A number that is not finite makes the scale NaN. */
DEVICE_INLINE float choose_scale(const float (&numbers)[LANE_INPUTS], code_type code)
{
    constexpr int PLACINGS = 9;
    const float zero = static_cast<float>(usual_zero(code));
    const float nearest = code == CODE_INT4 ? 7.0F : 124.5F, spacing = code == CODE_INT4 ? 0.25F : 0.5F;
    float above = 0.0F, below = 0.0F;
    for (const float number : numbers) {
        above = fmaxf(above, number);
        below = fmaxf(below, -number);
    }
    above = quad_greatest(above);
    below = quad_greatest(below);
    const float extreme = above > below ? above : -below;
    const float unit = 1 / fmaxf(fabsf(extreme), 0x1p-126F); /* So that no square overflows or vanishes. */

    float best_scale = NAN, least_error = INFINITY;
#pragma unroll 1
    for (int placing = 0; placing < PLACINGS; placing++) {
        const float scale = nearest_operand(-extreme / (nearest + static_cast<float>(placing) * spacing));
        float error = 0.0F;
        for (const float number : numbers) {
            const float miss = (number - nearest_operand(nearest_level(number, scale, zero) * scale)) * unit;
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

DEVICE_INLINE lane_codes round_numbers(const fill_piece &piece, uint32_t chunk, uint32_t which)
{
    float numbers[LANE_INPUTS];
    read_lane(numbers, piece, chunk, which);
    const code_type code = piece.weights.coding.code;
    lane_codes lane = {{}, usual_zero(code), choose_scale(numbers, code)};
    const auto zero = static_cast<float>(lane.zero);
#pragma unroll
    for (uint32_t i = 0; i < LANE_INPUTS; i++)
        lane.codes[i] = static_cast<uint32_t>(nearest_level(numbers[i], lane.scale, zero) + zero);
    return lane;
}

DEVICE_INLINE void store_group(char *group, const coding &coding, const lane_codes &lane, uint32_t which)
{
    const uint32_t output = 2 * this_quad() + which, bytes = scale_bytes(coding.scale);
    const uint32_t bits = scale_to_bits(coding.scale, lane.scale);
    for (uint32_t i = 0; i < bytes; i++) group[output * bytes + i] = static_cast<char>(bits >> 8 * i);
    if (coding.has_zeros) group[TILE_OUTPUTS * bytes + output] = static_cast<char>(lane.zero);
}

template <uint32_t Bits> __global__ void pack_codes_kernel(fill_piece piece)
{
    take_turn();
    const matrix &weights = piece.weights;
    const uint32_t chunk = blockIdx.x * PACK_WARPS + this_warp();
    if (chunk >= weights.chunks) return;
    constexpr uint32_t unit_chunks = 8 / Bits, chunk_words = 4 / unit_chunks;
    uint32_t words[chunk_words] = {};
#pragma unroll
    for (uint32_t which = 0; which < 2; which++) {
        const lane_codes lane = weights.shape.format == MATRIX_CODED ? read_record(piece, chunk, which)
                                                                     : round_numbers(piece, chunk, which);
#pragma unroll
        for (uint32_t i = 0; i < LANE_INPUTS; i++) {
            const code_place place = place_of_pair(Bits, 0, i / 4, which + (i & 2));
            words[place.word] |= lane.codes[i] << (place.shift + 16 * (i % 2));
        }
        if (place_in_quad() == 0 && chunk * CHUNK_INPUTS % weights.coding.group_inputs == 0)
            store_group(packed_tile(piece) + group_offset(weights, chunk), weights.coding, lane, which);
    }

    uint4 &unit = reinterpret_cast<fragment *>(packed_tile(piece))[chunk / unit_chunks].lanes[this_lane()];
#pragma unroll
    for (uint32_t i = 0; i < chunk_words; i++)
        reinterpret_cast<uint32_t *>(&unit)[chunk % unit_chunks * chunk_words + i] = words[i];
}

} // namespace

void pack_piece(cuda_device *device, const fill_piece &piece)
{
    const uint32_t bits = piece.weights.bits;
    const dim3 grid(DIVIDE_UP(piece.weights.chunks, PACK_WARPS), DIVIDE_UP(piece.count, TILE_OUTPUTS));
    device_launch(device, "packing weights",
                  bits == 16  ? pack_dense_kernel
                  : bits == 8 ? pack_codes_kernel<8>
                              : pack_codes_kernel<4>,
                  {grid, PACK_WARPS * WARP_LANES}, piece);
}
