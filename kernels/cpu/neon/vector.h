/* Any 64-bit Arm CPU: 32 registers of 4 lanes. ISA_DOT adds the dot products of bytes. Those of bf16 round in
 * their own way, and are of no use. portable/vector.h defines each function. */
#pragma once

#include <arm_neon.h>

#ifdef ISA_DOT
#define ISA_LABEL "NEON with dot products"
#else
#define ISA_LABEL "NEON"
#endif
#define HAS_BF16_DOT 0

enum { PART_LANES = 4, SUM_PARTS = 24, SIGNED_CODES = 1 };

#define EVERY_OTHER_LANE(i) (i), (i) + 2, (i) + 4, (i) + 6

#include "kernels/cpu/parts.h"

INLINE float_part part_fma(float_part a, float_part b, float_part c)
{
    return vfmaq_f32(c, a, b);
}

/* Keeps a tile's steps in order: GCC would gather their loads first, and spill. */
INLINE float_part part_accumulate(float_part sum, float_part a, float_part b)
{
    __asm__ volatile("fmla %0.4s, %1.4s, %2.4s" : "+w"(sum) : "w"(a), "w"(b));
    return sum;
}

INLINE word_part part_select(word_part mask, word_part yes, word_part no)
{
    return vbslq_u32(mask, yes, no);
}

/* Not vmaxq_f32, which treats NaN and the two zeros in its own way. */
INLINE float_part part_max(float_part a, float_part b)
{
    return vbslq_f32(vcgtq_f32(a, b), a, b);
}

INLINE float_part part_min(float_part a, float_part b)
{
    return vbslq_f32(vcltq_f32(a, b), a, b);
}

INLINE uint32_t part_mask_bits(word_part mask)
{
    return vaddvq_u32(mask & (word_part){1, 2, 4, 8});
}

INLINE word_part part_multiply_high(word_part a, word_part b)
{
    const uint64x2_t low = vmull_u32(vget_low_u32(a), vget_low_u32(b)), high = vmull_high_u32(a, b);
    return vuzp2q_u32(vreinterpretq_u32_u64(low), vreinterpretq_u32_u64(high));
}

INLINE float_part part_load_f16(const uint16_t *from)
{
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
}

INLINE word_part part_load_halves(const uint16_t *from)
{
    return vmovl_u16(vld1_u16(from));
}

INLINE word_part part_load_bytes(const uint8_t *from)
{
    return (word_part){from[0], from[1], from[2], from[3]};
}

INLINE void part_store_bytes(int8_t *to, word_part part)
{
    for (int i = 0; i < PART_LANES; i++) to[i] = (int8_t)part[i];
}

INLINE void part_store_f16(uint16_t *to, float_part part)
{
    vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(part)));
}

INLINE word_part part_look_up(const uint8_t table[16], word_part nibbles)
{
    return (word_part)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)nibbles);
}

#ifdef ISA_DOT
INLINE word_part part_dot_bytes(word_part sums, word_part codes, word_part bytes)
{
    __asm__ volatile("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(codes), "w"(bytes));
    return sums;
}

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
#else
/* Two 16-bit sums to a lane, as with AVX2. */
INLINE int16x8_t part_pair_products(word_part codes, word_part bytes)
{
    const int8x16_t a = (int8x16_t)codes, b = (int8x16_t)bytes;
    return vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
}

INLINE word_part part_dot_bytes(word_part sums, word_part codes, word_part bytes)
{
    return (word_part)vpadalq_s16((int32x4_t)sums, part_pair_products(codes, bytes));
}

INLINE word_part part_nibbles_begin(word_part start)
{
    (void)start;
    return (word_part){0};
}

INLINE word_part part_dot_nibbles(word_part sums, word_part nibbles, word_part bytes)
{
    return (word_part)vaddq_s16((int16x8_t)sums, part_pair_products(nibbles, bytes));
}

INLINE word_part part_nibbles_end(word_part sums, word_part start)
{
    return (word_part)vpadalq_s16((int32x4_t)start, (int16x8_t)sums);
}
#endif
