/* x86-64 with AVX2, FMA and F16C: 16 registers of 8 lanes. portable/vector.h defines each function. */
#pragma once

#include <immintrin.h>

#define ISA_LABEL "AVX2"
#define HAS_BF16_DOT 0

enum { PART_LANES = 8, SUM_PARTS = 12, SIGNED_CODES = 1 };

#define EVERY_OTHER_LANE(i) (i), (i) + 2, (i) + 4, (i) + 6, (i) + 8, (i) + 10, (i) + 12, (i) + 14

#include "kernels/cpu/parts.h"

INLINE float_part part_fma(float_part a, float_part b, float_part c)
{
    return _mm256_fmadd_ps(a, b, c);
}

/* Given the choice, GCC overwrites a factor instead, and then spills while it moves the sums back. */
INLINE float_part part_accumulate(float_part sum, float_part a, float_part b)
{
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
}

INLINE word_part part_select(word_part mask, word_part yes, word_part no)
{
    return (word_part)_mm256_blendv_ps((__m256)no, (__m256)yes, (__m256)mask);
}

INLINE float_part part_max(float_part a, float_part b)
{
    return _mm256_max_ps(a, b);
}

INLINE float_part part_min(float_part a, float_part b)
{
    return _mm256_min_ps(a, b);
}

INLINE uint32_t part_mask_bits(word_part mask)
{
    return (uint32_t)_mm256_movemask_ps((__m256)mask);
}

INLINE word_part part_multiply_high(word_part a, word_part b)
{
    const __m256i even = _mm256_mul_epu32((__m256i)a, (__m256i)b);
    const __m256i odd =
        _mm256_mul_epu32(_mm256_srli_epi64((__m256i)a, 32), _mm256_srli_epi64((__m256i)b, 32));
    return (word_part)_mm256_blend_epi32(_mm256_srli_epi64(even, 32), odd, 0xaa);
}

INLINE float_part part_load_f16(const uint16_t *from)
{
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)from));
}

INLINE word_part part_load_halves(const uint16_t *from)
{
    return (word_part)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i *)from));
}

INLINE word_part part_load_bytes(const uint8_t *from)
{
    return (word_part)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)from));
}

INLINE void part_store_bytes(int8_t *to, word_part part)
{
    const word_part fours = (word_part)_mm256_shuffle_epi8((__m256i)part, _mm256_set1_epi32(0x0c080400));
    const uint32_t words[] = {fours[0], fours[4]};
    memcpy(to, words, sizeof words);
}

INLINE void part_store_f16(uint16_t *to, float_part part)
{
    _mm_storeu_si128((__m128i *)to, _mm256_cvtps_ph(part, _MM_FROUND_TO_NEAREST_INT));
}

/* The bytes take the codes' signs, so that a pair of products stays below 2^15, where it would saturate. */
INLINE word_part part_dot_bytes(word_part sums, word_part codes, word_part bytes)
{
    const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)codes),
                                               _mm256_sign_epi8((__m256i)bytes, (__m256i)codes));
    sums += (word_part)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
    __asm__ volatile("" : "+x"(sums)); /* Or GCC regroups the sums into a tree, which spills. */
    return sums;
}

INLINE word_part part_nibbles_begin(word_part start)
{
    (void)start;
    return (word_part){0};
}

/* Two 16-bit sums to a lane: 8 * 2 * 15 * 127 just fits. */
INLINE word_part part_dot_nibbles(word_part sums, word_part nibbles, word_part bytes)
{
    __m256i result = _mm256_add_epi16((__m256i)sums, _mm256_maddubs_epi16((__m256i)nibbles, (__m256i)bytes));
    __asm__ volatile("" : "+x"(result));
    return (word_part)result;
}

INLINE word_part part_nibbles_end(word_part sums, word_part start)
{
    return (word_part)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1)) + start;
}

INLINE word_part part_look_up(const uint8_t table[16], word_part nibbles)
{
    const __m256i entries = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)table));
    return (word_part)_mm256_shuffle_epi8(entries, (__m256i)nibbles);
}
