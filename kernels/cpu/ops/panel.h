/* A panel holds 16 outputs' numbers as one vector for each input, in the matrix's `type`.
 *
 * Widening a bf16 only takes moving it to the top of its word. So each two neighbouring parts are
 * stored interleaved: one load, a mask and a shift then give both. The earlier is the high half. Where a
 * part is a whole vector, a word so holds two inputs as part_dot_pairs takes them. */
#pragma once

#include "kernels/cpu/matrix.h"
#include "kernels/cpu/vector.h"
#include "kernels/math/formats.h"

_Static_assert((int)PANEL_OUTPUTS == (int)LANES, "a panel is one vector wide");

/* Counts numbers from the start of the panel. */
INLINE size_t panel_place(enum number_type type, size_t input, uint32_t lane)
{
    if (type != NUMBER_BF16) return input * LANES + lane;
    const size_t part = input * PARTS + lane / PART_LANES;
    return (part / 2 * PART_LANES + lane % PART_LANES) * 2 + 1 - part % 2;
}

INLINE float panel_number(const void *panel, enum number_type type, size_t input, uint32_t lane)
{
    const size_t place = panel_place(type, input, lane);
    if (type == NUMBER_F32) return ((const float *)panel)[place];
    const uint16_t half = ((const uint16_t *)panel)[place];
    return type == NUMBER_BF16 ? bf16_to_float(half) : f16_to_float(half);
}

/* Part `p` of an input's vector. `panel` may have been advanced by an even number of inputs. */
INLINE float_part panel_part(const void *panel, enum number_type type, size_t input, int p)
{
    const size_t part = input * PARTS + p;
    if (type == NUMBER_F32) return part_load((const float *)panel + part * PART_LANES);
    if (type == NUMBER_F16) return part_load_f16((const uint16_t *)panel + part * PART_LANES);
    const word_part pair = (word_part)part_load((const uint32_t *)panel + part / 2 * PART_LANES);
    return (float_part)(part % 2 ? pair << 16 : pair & 0xffff0000);
}

INLINE struct floats panel_vector(const void *panel, enum number_type type, size_t input)
{
    RETURN_PARTS(floats, panel_part(panel, type, input, p));
}

/* Rounds to `type`, which is not bf16. */
INLINE void panel_store(void *panel, enum number_type type, size_t input, struct floats v)
{
    if (type == NUMBER_F32) {
        floats_store((float *)panel + input * LANES, v);
        return;
    }
    FOR_UNROLLED(p, PARTS) part_store_f16((uint16_t *)panel + input * LANES + p * PART_LANES, v.part[p]);
}

/* Stores an even input and the next, as floats, or through bf16_operand. */
INLINE void panel_store_two(void *panel, enum number_type type, size_t input, struct floats first,
                            struct floats second)
{
    if (type == NUMBER_F32) {
        panel_store(panel, type, input, first);
        panel_store(panel, type, input + 1, second);
        return;
    }
    const struct floats both[] = {first, second};
    FOR_UNROLLED(i, PARTS) {
        const word_part pair = part_pair(both[2 * i / PARTS].part[2 * i % PARTS],
                                         both[(2 * i + 1) / PARTS].part[(2 * i + 1) % PARTS]);
        part_store((uint32_t *)panel + input / 2 * LANES + i * PART_LANES, (float_part)pair);
    }
}
