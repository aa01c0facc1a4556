/* How the matmul kernels fetch each layout of matrix.cuh, and turn it into operands.
 *
 * Codes are dequantised in registers, two at a time. Each weight becomes the bf16 number nearest to the float
 * that kernels/coding.h defines, so a coded matrix gives the bits of a plain one of the same weights. */
#pragma once

#include "kernels/cuda/matrix.cuh"

/* ---- Fetching. A unit is the least that a warp fetches of a tile, in `parts` that may have a warp each. */

template <uint32_t Bits> struct layout {
    using own_layout = layout; /* For the formats that derive from it. */
    static constexpr uint32_t unit_chunks = 8 / Bits, parts = 1, weight_bytes = sizeof(fragment);

    /* With room for the longest scales and the zeros of each chunk's group. */
    static constexpr uint32_t zeros_piece = sizeof(float), group_pieces = zeros_piece + 1;
    struct unit {
        fragment codes;
        uint4 groups[unit_chunks][group_pieces];
    };

    using source = const char *;
};

template <> struct layout<16> {
    using own_layout = layout;
    static constexpr uint32_t unit_chunks = 1, parts = CHUNK_STEPS, weight_bytes = sizeof(dense_chunk);
    using unit = dense_chunk;
    using source = const fragment *;
};

template <class Layout>
DEVICE_INLINE typename Layout::source find_source(const matrix &weights, uint32_t tile, uint32_t part)
{
    return reinterpret_cast<typename Layout::source>(tile_start(weights, tile) + part * sizeof(fragment));
}

DEVICE_INLINE void fetch_fragment(fragment &to, const fragment &from)
{
    cp_async_16(&to.lanes[this_lane()], &from.lanes[this_lane()]);
}

DEVICE_INLINE void fetch_unit(layout<16>, dense_chunk &to, const matrix &, const fragment *from,
                              uint32_t part, size_t index)
{
    fetch_fragment(to.steps[part], from[index * CHUNK_STEPS]);
}

/* Each of the first few lanes also takes one piece of a group. */
template <uint32_t Bits>
DEVICE_INLINE void fetch_unit(layout<Bits>, typename layout<Bits>::unit &to, const matrix &weights,
                              const char *tile, uint32_t, uint32_t index)
{
    using own = layout<Bits>;
    fetch_fragment(to.codes, reinterpret_cast<const fragment *>(tile)[index]);
    const uint32_t chunk = this_lane() / own::group_pieces, piece = this_lane() % own::group_pieces;
    const uint32_t scale_pieces = scale_bytes(weights.coding.scale);
    const bool exists = piece < scale_pieces || (piece == own::zeros_piece && weights.coding.has_zeros);
    const uint32_t offset =
        group_offset(weights, index * own::unit_chunks + chunk) + MIN(piece, scale_pieces) * sizeof(uint4);
    if (chunk < own::unit_chunks && exists) cp_async_16(&to.groups[chunk][piece], tile + offset);
}

/* ---- Dequantising. A pair is two bf16 numbers in a word, which are weights of one output. */

constexpr uint32_t BOTH_HALVES = 0x00010001;
constexpr uint32_t PAIR_OF_1 = 0x3f80 * BOTH_HALVES, PAIR_OF_128 = 0x4300 * BOTH_HALVES;
constexpr uint32_t PAIR_SIGNS = 0x8000 * BOTH_HALVES;

DEVICE_INLINE uint32_t pair_sum(uint32_t a, uint32_t b)
{
    return fma_bf16x2(a, PAIR_OF_1, b);
}

DEVICE_INLINE uint32_t pair_product(uint32_t a, uint32_t b)
{
    return fma_bf16x2(a, b, PAIR_SIGNS);
}

/* What levels_of adds for a group with this zero. */
template <code_type Code> DEVICE_INLINE uint32_t offset_for(uint32_t zero)
{
    if (Code == CODE_INT4) return (PAIR_OF_128 | PAIR_SIGNS) + zero * BOTH_HALVES;
    const float offset = 0x1p23F + 128 - float_from_bits(float_to_bits(0x1p23F) + zero);
    return pack_bf16(offset, offset);
}

/* The values, less their zero, of the codes that begin at bit `shift` of each half. All are exact in bf16. */
template <code_type Code> DEVICE_INLINE uint32_t levels_of(uint32_t word, uint32_t shift, uint32_t offset)
{
    /* Up to 7 bits in the fraction of 128 are added to it. An eighth chooses between -256 and -128. */
    if (Code == CODE_INT4) return pair_sum(and_xor(word >> shift, 0xf * BOTH_HALVES, PAIR_OF_128), offset);
    if (Code == CODE_INT8)
        return pair_sum(pair_sum(and_xor(word >> shift, 0x7f * BOTH_HALVES, PAIR_OF_128),
                                 and_xor(word >> shift, 0x80 * BOTH_HALVES, 0xc380 * BOTH_HALVES)),
                        offset);

    /* A small float is a bf16 number with fewer bits and another bias. */
    constexpr bool wide = Code == CODE_FP8;
    constexpr uint32_t exponent_bits = wide ? 4 : 2, magnitude = wide ? 0x07f0 : 0x01c0;
    constexpr uint32_t rebias = (wide ? 127 + 120 : 127 + 126) << 7;
    const uint32_t raised = word << ((wide ? 8 : 12) - shift);
    return pair_product(and_xor(raised >> (8 - exponent_bits), magnitude * BOTH_HALVES, raised & PAIR_SIGNS),
                        rebias * BOTH_HALVES);
}

/* Each way of scaling reads the scale of one of the quad's two outputs, and rounds its products once. */

template <class Number> DEVICE_INLINE Number of_quad(const uint4 *numbers)
{
    return reinterpret_cast<const Number *>(numbers)[this_quad()];
}

struct by_bf16 {
    uint32_t scale;
};

struct by_e8m0 {
    uint32_t scale;
};

/* An f16 scale is the sum of two bf16 numbers. The lesser has 3 bits, so its product with 4 is exact. */
struct by_f16 {
    uint32_t greater, lesser;
};

/* Takes any scale, with more than twice the instructions. */
struct by_float {
    float scale;
};

DEVICE_INLINE void read_scale(by_bf16 &to, const uint4 *scales, scale_type, uint32_t which)
{
    to.scale = (of_quad<uint32_t>(scales) >> 16 * which & 0xffff) * BOTH_HALVES;
}

DEVICE_INLINE void read_scale(by_e8m0 &to, const uint4 *scales, scale_type, uint32_t which)
{
    const uint32_t exponent = of_quad<uint16_t>(scales) >> 8 * which & 0xff;
    to.scale = MAX(exponent << 7, 1U << 6) * BOTH_HALVES;
}

DEVICE_INLINE void read_scale(by_f16 &to, const uint4 *scales, scale_type, uint32_t which)
{
    const float scale = widen_f16(static_cast<uint16_t>(of_quad<uint32_t>(scales) >> 16 * which));
    const float greater = unpack_bf16(float_to_bits(scale), 1);
    to = {pack_bf16(greater, greater), pack_bf16(scale - greater, scale - greater)};
}

/* Selects, where a branch would part the loop's instructions. */
DEVICE_INLINE void read_scale(by_float &to, const uint4 *scales, scale_type type, uint32_t which)
{
    const uint32_t byte = (2 * this_quad() + which) * scale_bytes(type);
    const uint32_t bits = reinterpret_cast<const uint32_t *>(scales)[byte / 4] >> byte % 4 * 8;
    const float half = widen_f16(static_cast<uint16_t>(bits)), power = e8m0_to_float(bits & 0xff);
    const float whole = float_from_bits(bits << (type == SCALE_BF16 ? 16 : 0));
    to.scale = type == SCALE_F16 ? half : type == SCALE_E8M0 ? power : whole;
}

template <class Narrow> DEVICE_INLINE uint32_t scaled(uint32_t levels, const Narrow &by)
{
    return pair_product(levels, by.scale);
}

DEVICE_INLINE uint32_t scaled(uint32_t levels, const by_f16 &by)
{
    return fma_bf16x2(levels, by.greater, pair_product(levels, by.lesser));
}

DEVICE_INLINE uint32_t scaled(uint32_t levels, const by_float &by)
{
    return pack_bf16(unpack_bf16(levels, 0) * by.scale, unpack_bf16(levels, 1) * by.scale);
}

/* ---- Formats: a layout, and how its units in shared memory become a lane's operands for one chunk */

using plain_format = layout<16>;

template <code_type Code, class Scaling>
struct coded_format : layout<Code == CODE_INT8 || Code == CODE_FP8 ? 8 : 4> {
};

DEVICE_INLINE void load_weights(plain_format, uint4 (&to)[CHUNK_STEPS], const dense_chunk &from,
                                const coding &, uint32_t)
{
#pragma unroll
    for (uint32_t step = 0; step < CHUNK_STEPS; step++) to[step] = from.steps[step].lanes[this_lane()];
}

template <code_type Code, class Scaling, class Unit>
DEVICE_INLINE void load_weights(coded_format<Code, Scaling>, uint4 (&to)[CHUNK_STEPS], const Unit &from,
                                const coding &coding, uint32_t chunk)
{
    const uint4 codes = from.codes.lanes[this_lane()];
    const uint4 *group = from.groups[chunk];
    const uint32_t zeros = coding.has_zeros
                               ? of_quad<uint16_t>(group + coded_format<Code, Scaling>::zeros_piece)
                               : usual_zero(Code) * 0x0101;
    Scaling scalings[2];
    read_scale(scalings[0], group, coding.scale, 0);
    read_scale(scalings[1], group, coding.scale, 1);
    const uint32_t offsets[2] = {offset_for<Code>(zeros & 0xff), offset_for<Code>(zeros >> 8)};
    const auto pair = [&](uint32_t step, uint32_t word) {
        const code_place place = place_of_pair(code_bits(Code), chunk, step, word);
        return scaled(levels_of<Code>(word_of(codes, place.word), place.shift, offsets[word % 2]),
                      scalings[word % 2]);
    };
#pragma unroll
    for (uint32_t step = 0; step < CHUNK_STEPS; step++)
        to[step] = {pair(step, 0), pair(step, 1), pair(step, 2), pair(step, 3)};
}

/* Calls use(the format) for a matrix whose weights have `Bits`. A kernel has only its loop within `use`, so a
 * format costs little code. Those of --quantize, of AWQ and GPTQ, and of MXFP4 have a scaling of their own.
 */
template <uint32_t Bits, class Use> DEVICE_INLINE void with_format(const coding &coding, Use use)
{
    if constexpr (Bits == 16) {
        use(plain_format{});
    } else if constexpr (Bits == 8) {
        if (coding.code == CODE_FP8)
            use(coded_format<CODE_FP8, by_float>{});
        else if (coding.scale == SCALE_BF16)
            use(coded_format<CODE_INT8, by_bf16>{});
        else
            use(coded_format<CODE_INT8, by_float>{});
    } else if (coding.code == CODE_FP4) {
        if (coding.scale == SCALE_E8M0)
            use(coded_format<CODE_FP4, by_e8m0>{});
        else
            use(coded_format<CODE_FP4, by_float>{});
    } else if (coding.scale == SCALE_BF16) {
        use(coded_format<CODE_INT4, by_bf16>{});
    } else if (coding.scale == SCALE_F16) {
        use(coded_format<CODE_INT4, by_f16>{});
    } else {
        use(coded_format<CODE_INT4, by_float>{});
    }
}

/* The same for a kernel that takes either bf16 or all codings. */
template <bool Coded, class Use> DEVICE_INLINE void with_any_format(const matrix &weights, Use use)
{
    if constexpr (!Coded)
        use(plain_format{});
    else if (weights.bits == 8)
        with_format<8>(weights.coding, use);
    else
        with_format<4>(weights.coding, use);
}
