/* x86-64 with AVX-512 F, BW and DQ: 32 registers of 16 lanes. ISA_VNNI and ISA_BF16 add those extensions.
 * portable/vector.h defines each function. */
#pragma once

#include <immintrin.h>

#if defined(ISA_BF16)
#define ISA_LABEL "AVX-512 with VNNI and BF16"
#define HAS_BF16_DOT 1
#elif defined(ISA_VNNI)
#define ISA_LABEL "AVX-512 with VNNI"
#define HAS_BF16_DOT 0
#else
#define ISA_LABEL "AVX-512"
#define HAS_BF16_DOT 0
#endif

enum { PART_LANES = 16, SUM_PARTS = 24 };

#define EVERY_OTHER_LANE(i)                                                                              \
    (i), (i) + 2, (i) + 4, (i) + 6, (i) + 8, (i) + 10, (i) + 12, (i) + 14, (i) + 16, (i) + 18, (i) + 20, \
        (i) + 22, (i) + 24, (i) + 26, (i) + 28, (i) + 30

#include "kernels/cpu/parts.h"

INLINE float_part part_fma(float_part a, float_part b, float_part c)
{
    return _mm512_fmadd_ps(a, b, c);
}

/* As with AVX2. */
INLINE float_part part_accumulate(float_part sum, float_part a, float_part b)
{
#ifdef ISA_UNTUNED
    return part_fma(a, b, sum);
#else
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#endif
}

INLINE uint32_t part_mask_bits(word_part mask)
{
    return _mm512_movepi32_mask((__m512i)mask);
}

INLINE word_part part_select(word_part mask, word_part yes, word_part no)
{
    return (word_part)_mm512_mask_blend_epi32((__mmask16)part_mask_bits(mask), (__m512i)no, (__m512i)yes);
}

INLINE float_part part_max(float_part a, float_part b)
{
    return _mm512_max_ps(a, b);
}

INLINE float_part part_min(float_part a, float_part b)
{
    return _mm512_min_ps(a, b);
}

INLINE word_part part_multiply_high(word_part a, word_part b)
{
    const __m512i even = _mm512_mul_epu32((__m512i)a, (__m512i)b);
    const __m512i odd =
        _mm512_mul_epu32(_mm512_srli_epi64((__m512i)a, 32), _mm512_srli_epi64((__m512i)b, 32));
    return (word_part)_mm512_mask_blend_epi32(0xaaaa, _mm512_srli_epi64(even, 32), odd);
}

INLINE float_part part_load_f16(const uint16_t *from)
{
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)from));
}

INLINE word_part part_load_halves(const uint16_t *from)
{
    return (word_part)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)from));
}

INLINE word_part part_load_bytes(const uint8_t *from)
{
    return (word_part)_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)from));
}

INLINE void part_store_bytes(int8_t *to, word_part part)
{
    _mm_storeu_si128((__m128i *)to, _mm512_cvtepi32_epi8((__m512i)part));
}

INLINE void part_store_f16(uint16_t *to, float_part part)
{
    _mm256_storeu_si256((__m256i *)to, _mm512_cvtps_ph(part, _MM_FROUND_TO_NEAREST_INT));
}

INLINE word_part part_look_up(const uint8_t table[16], word_part nibbles)
{
    const __m512i entries = _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)table));
    return (word_part)_mm512_shuffle_epi8(entries, (__m512i)nibbles);
}

/* With the intrinsics of the dot products, GCC copies each sum to another register and back. */

#ifdef ISA_BF16
INLINE __m512 part_without_tiny(float_part v)
{
    const __m512i sizes = (__m512i)((word_part)v << 1),
                  least = _mm512_set1_epi32((int32_t)(LEAST_OPERAND_BITS << 1));
    return _mm512_maskz_mov_ps(_mm512_cmpge_epu32_mask(sizes, least), v);
}

INLINE word_part part_pair(float_part first, float_part second)
{
    const word_part in_turns =
        (word_part){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001 + 0x100000;
    const __m512i halves = (__m512i)_mm512_cvtne2ps_pbh(part_without_tiny(first), part_without_tiny(second));
    return (word_part)_mm512_permutexvar_epi16((__m512i)in_turns, halves);
}

INLINE float_part part_dot_pairs(float_part sum, word_part a, word_part b)
{
#ifdef ISA_UNTUNED
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#else
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#endif
}
#endif

#ifdef ISA_VNNI
enum { SIGNED_CODES = 0 };

INLINE word_part part_dot_bytes(word_part sums, word_part codes, word_part bytes)
{
#ifdef ISA_UNTUNED
    return (word_part)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes, (__m512i)bytes);
#else
    __asm__ volatile("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(bytes));
    return sums;
#endif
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
enum { SIGNED_CODES = 1 };

/* Keeps GCC from regrouping the sums into a tree, which spills. */
INLINE word_part part_in_order(word_part sums)
{
#ifndef ISA_UNTUNED
    __asm__ volatile("" : "+v"(sums));
#endif
    return sums;
}

/* These four work as with AVX2. */

INLINE word_part part_dot_bytes(word_part sums, word_part codes, word_part bytes)
{
    const __m512i flipped = _mm512_mask_sub_epi8((__m512i)bytes, _mm512_movepi8_mask((__m512i)codes),
                                                 _mm512_setzero_si512(), (__m512i)bytes);
    const __m512i pairs = _mm512_maddubs_epi16(_mm512_abs_epi8((__m512i)codes), flipped);
    return part_in_order(sums + (word_part)_mm512_madd_epi16(pairs, _mm512_set1_epi16(1)));
}

INLINE word_part part_nibbles_begin(word_part start)
{
    (void)start;
    return (word_part){0};
}

INLINE word_part part_dot_nibbles(word_part sums, word_part nibbles, word_part bytes)
{
    return part_in_order(
        (word_part)_mm512_add_epi16((__m512i)sums, _mm512_maddubs_epi16((__m512i)nibbles, (__m512i)bytes)));
}

INLINE word_part part_nibbles_end(word_part sums, word_part start)
{
    return (word_part)_mm512_madd_epi16((__m512i)sums, _mm512_set1_epi16(1)) + start;
}
#endif
