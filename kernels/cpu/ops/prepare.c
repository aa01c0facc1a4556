#include "kernels/cpu/ops/prepare.h"

#include <float.h>

#include "kernels/cpu/ops/code_block.h"
#include "kernels/math/elementary.h"

INLINE void round_chunk(float *out, const float *in)
{
    FOR_UNROLLED(i, CHUNK_INPUTS / LANES)
        floats_store(out + i * LANES, floats_operand(floats_load(in + i * LANES)));
}

INLINE void pair_chunk(uint32_t *out, const float *in)
{
    struct floats even, odd;
    floats_load_pairs(in, &even, &odd);
    words_store(out, words_pair(even, odd));
}

/* By their bits, where NaN is the greatest. */
INLINE float largest_magnitude(const float *in)
{
    uint32_t largest = 0;
    FOR_LANES(i, CHUNK_INPUTS) {
        const uint32_t size = float_to_bits(in[i]) & ~FLOAT_SIGN_BIT;
        largest = MAX(largest, size);
    }
    return float_from_bits(largest);
}

INLINE void quantize_chunk(struct byte_chunk *out, const float *in, int32_t zero)
{
    const float largest = largest_magnitude(in);
    const float inverse_scale = largest > INT8_MAX * FLT_MIN ? INT8_MAX / largest : 0;
    word_part sums = {0};
    FOR_UNROLLED(p, CHUNK_INPUTS / PART_LANES) {
        const word_part shifted =
            (word_part)(part_load(in + p * PART_LANES) * inverse_scale + ROUNDING_SHIFT);
        part_store_bytes(out->bytes + p * PART_LANES, shifted);
        sums += shifted;
    }
    uint32_t lanes[PART_LANES], sum = 0;
    part_store(lanes, (float_part)sums);
    FOR_LANES(i, PART_LANES) sum += lanes[i];
    out->sum = (int16_t)sum; /* Which drops the shifts. */
    out->offset = -zero * out->sum;
    out->scale = float_is_finite(largest) ? largest / INT8_MAX : NAN;
}

/* A chunk that cannot be read where it lies. */
static const float *gather_chunk(float *out, const struct matrix *weights, const float *row, uint32_t first)
{
    const uint32_t count = MIN(weights->shape.inputs - first, CHUNK_INPUTS);
    for (uint32_t i = 0; i < count; i++) out[i] = row[weights->order ? weights->order[first + i] : first + i];
    for (uint32_t i = count; i < CHUNK_INPUTS; i++) out[i] = 0;
    return out;
}

INLINE void prepare_row(enum activations activations, void *out, size_t stride_bytes,
                        const struct matrix *weights, const float *row)
{
    const uint32_t inputs = weights->shape.inputs, in_place = weights->order ? 0 : inputs;
    const int32_t zero = weights->coding.code == CODE_INT4 ? (int32_t)usual_zero(CODE_INT4)
                                                           : (int32_t)usual_zero(CODE_INT8) - BYTE_BIAS;
    for (uint32_t first = 0; first < inputs; first += CHUNK_INPUTS, out = (char *)out + stride_bytes) {
        float gathered[CHUNK_INPUTS];
        const float *in =
            first + CHUNK_INPUTS <= in_place ? row + first : gather_chunk(gathered, weights, row, first);
        if (activations == ACTIVATIONS_INT8)
            quantize_chunk(out, in, zero);
        else if (activations == ACTIVATIONS_F32)
            memcpy(out, in, sizeof gathered);
        else if (HAS_BF16_DOT)
            pair_chunk(out, in);
        else
            round_chunk(out, in);
    }
}

void ISA(cpu_prepare_rows)(char *out, const struct matrix *weights, const float *const *in, uint32_t count)
{
    const size_t bytes = chunk_bytes(weights);
    for (uint32_t first = 0, rows; first < count; first += rows) {
        rows = prepared_tile_rows(weights, count - first);
        char *to = out + first * prepared_row_bytes(weights);
        for (uint32_t row = first; row < first + rows; row++, to += bytes) switch (weights->activations) {
            case ACTIVATIONS_F32: prepare_row(ACTIVATIONS_F32, to, rows * bytes, weights, in[row]); break;
            case ACTIVATIONS_BF16: prepare_row(ACTIVATIONS_BF16, to, rows * bytes, weights, in[row]); break;
            case ACTIVATIONS_INT8: prepare_row(ACTIVATIONS_INT8, to, rows * bytes, weights, in[row]); break;
            }
    }
}
