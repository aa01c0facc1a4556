/* Any CPU: the compiler's generic vectors, and the C library's fmaf. It is also the definition of
 * what the other sets' functions must do. Include kernels/cpu/vector.h instead. */
#pragma once

#include "kernels/math/formats.h"

#define ISA_LABEL "portable"
#define HAS_BF16_DOT 0 /* Whether part_dot_pairs is one instruction. */

enum {
    PART_LANES = 4,
    SUM_PARTS = 24,   /* The registers that a tile may fill with sums. */
    SIGNED_CODES = 1, /* Whether part_dot_bytes takes its codes as signed. */
};

#define EVERY_OTHER_LANE(i) (i), (i) + 2, (i) + 4, (i) + 6

#include "kernels/cpu/parts.h"

INLINE float_part part_fma(float_part a, float_part b, float_part c)
{
    for (int i = 0; i < PART_LANES; i++) c[i] = fmaf(a[i], b[i], c[i]);
    return c;
}

/* part_fma for the sums of a tile, which must each stay in one register. */
INLINE float_part part_accumulate(float_part sum, float_part a, float_part b)
{
    return part_fma(a, b, sum);
}

INLINE word_part part_select(word_part mask, word_part yes, word_part no)
{
    return (mask & yes) | (~mask & no);
}

INLINE float_part part_max(float_part a, float_part b)
{
    return (float_part)part_select((word_part)(a > b), (word_part)a, (word_part)b);
}

INLINE float_part part_min(float_part a, float_part b)
{
    return (float_part)part_select((word_part)(a < b), (word_part)a, (word_part)b);
}

INLINE uint32_t part_mask_bits(word_part mask)
{
    uint32_t bits = 0;
    for (int i = 0; i < PART_LANES; i++) bits |= (mask[i] >> 31) << i;
    return bits;
}

INLINE word_part part_multiply_high(word_part a, word_part b)
{
    for (int i = 0; i < PART_LANES; i++) a[i] = (uint32_t)((uint64_t)a[i] * b[i] >> 32);
    return a;
}

INLINE float_part part_load_f16(const uint16_t *from)
{
    float_part part = {0};
    for (int i = 0; i < PART_LANES; i++) part[i] = f16_to_float(from[i]);
    return part;
}

/* These two widen with zeros. */

INLINE word_part part_load_halves(const uint16_t *from)
{
    return (word_part){from[0], from[1], from[2], from[3]};
}

INLINE word_part part_load_bytes(const uint8_t *from)
{
    return (word_part){from[0], from[1], from[2], from[3]};
}

/* The low byte of each lane. */
INLINE void part_store_bytes(int8_t *to, word_part part)
{
    for (int i = 0; i < PART_LANES; i++) to[i] = (int8_t)part[i];
}

INLINE void part_store_f16(uint16_t *to, float_part part)
{
    for (int i = 0; i < PART_LANES; i++) to[i] = f16_from_float(part[i]);
}

/* Adds the products of each lane's four codes and four signed bytes, of which none is -128. */
INLINE word_part part_dot_bytes(word_part sums, word_part codes, word_part bytes)
{
    for (int shift = 0; shift < 32; shift += 8)
        sums += (word_part)(((integer_part)(codes << shift) >> 24) * ((integer_part)(bytes << shift) >> 24));
    return sums;
}

/* The same for codes below 16. These sums have a form of the set's own: begin, add at most eight times, and
 * end with the same `start`, which the result includes once. */
INLINE word_part part_nibbles_begin(word_part start)
{
    return start;
}

INLINE word_part part_dot_nibbles(word_part sums, word_part nibbles, word_part bytes)
{
    return part_dot_bytes(sums, nibbles, bytes);
}

INLINE word_part part_nibbles_end(word_part sums, word_part start)
{
    (void)start;
    return sums;
}

/* Replaces each byte, which is below 16, with that entry of the table. */
INLINE word_part part_look_up(const uint8_t table[16], word_part nibbles)
{
    word_part found = {0};
    for (int i = 0; i < PART_LANES; i++)
        for (int shift = 0; shift < 32; shift += 8)
            found[i] |= (uint32_t)table[nibbles[i] >> shift & 15] << shift;
    return found;
}
