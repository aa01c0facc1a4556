/* Stands in for the compiler's header, so that the unchanged AVX-512 kernels run on AVX2 through SIMDe. */
#pragma once

#include_next <immintrin.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

/* SIMDe 0.7 lacks these two conversions. Each is the 256-bit instruction on both halves. */
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#define _mm512_cvtph_ps widen_halves
#define _mm512_cvtps_ph(floats, rounding)                           \
    _mm256_set_m128i(_mm256_cvtps_ph(half_of(floats, 1), rounding), \
                     _mm256_cvtps_ph(half_of(floats, 0), rounding))

static inline simde__m512 widen_halves(__m256i halves)
{
    simde__m512_private result;
    result.m256[0] = _mm256_cvtph_ps(_mm256_castsi256_si128(halves));
    result.m256[1] = _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1));
    return simde__m512_from_private(result);
}

static inline __m256 half_of(simde__m512 floats, int half)
{
    return simde__m512_to_private(floats).m256[half];
}

/* Its alias for this one has the wrong parameters. */
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16

/* Its vdpbf16ps adds the two products first, and keeps subnormals. By Intel's pseudo-code, the instruction is
 * a fused multiply-add of each word's high half and then one of its low half, with subnormals flushed to 0.
 */
#undef _mm512_dpbf16_ps
#define _mm512_dpbf16_ps(sums, a, b) add_pair_products(sums, (simde__m512)(a), (simde__m512)(b))

static inline __m256 flush_subnormals(__m256 floats)
{
    const __m256 magnitudes = _mm256_andnot_ps(_mm256_set1_ps(-0.0F), floats);
    const __m256 is_subnormal = _mm256_cmp_ps(magnitudes, _mm256_set1_ps(0x1p-126F), _CMP_LT_OQ);
    return _mm256_xor_ps(floats, _mm256_and_ps(magnitudes, is_subnormal));
}

static inline __m256 bf16_of_pairs(__m256 pairs, int is_high)
{
    const __m256i words = _mm256_castps_si256(pairs);
    return flush_subnormals(
        _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_srli_epi32(words, 16 * is_high), 16)));
}

static inline simde__m512 add_pair_products(simde__m512 sums, simde__m512 a, simde__m512 b)
{
    simde__m512_private result;
    for (int half = 0; half < 2; half++) {
        __m256 sum = flush_subnormals(half_of(sums, half));
        for (int is_high = 1; is_high >= 0; is_high--)
            sum = flush_subnormals(_mm256_fmadd_ps(bf16_of_pairs(half_of(a, half), is_high),
                                                   bf16_of_pairs(half_of(b, half), is_high), sum));
        result.m256[half] = sum;
    }
    return simde__m512_from_private(result);
}

/* It lacks these three changes of width. */
typedef uint8_t sixteen_bytes __attribute__((vector_size(16)));
typedef uint16_t sixteen_halves __attribute__((vector_size(32)));
typedef uint32_t sixteen_words __attribute__((vector_size(64)));

#undef _mm512_cvtepu8_epi32
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi32_epi8
#define _mm512_cvtepu8_epi32(bytes) \
    ((simde__m512i) __builtin_convertvector((sixteen_bytes)(bytes), sixteen_words))
#define _mm512_cvtepu16_epi32(halves) \
    ((simde__m512i) __builtin_convertvector((sixteen_halves)(halves), sixteen_words))
#define _mm512_cvtepi32_epi8(words) ((__m128i) __builtin_convertvector((sixteen_words)(words), sixteen_bytes))

/* And this one. It rounds to even, flushes subnormals, keeps a NaN quiet, and puts its second argument first.
 */
#undef _mm512_cvtne2ps_pbh
#define _mm512_cvtne2ps_pbh(high, low) \
    ((simde__m512bh)round_to_bf16((sixteen_words)(low), (sixteen_words)(high)))

static inline uint16_t bf16_of_bits(uint32_t bits)
{
    if ((bits & 0x7f800000) == 0) return (uint16_t)(bits >> 16 & 0x8000);
    if ((bits & 0x7fffffff) > 0x7f800000) return (uint16_t)(bits >> 16 | 0x40);
    return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

static inline simde__m512i round_to_bf16(sixteen_words low, sixteen_words high)
{
    simde__m512i_private result;
    for (int i = 0; i < 16; i++) {
        result.u16[i] = bf16_of_bits(low[i]);
        result.u16[16 + i] = bf16_of_bits(high[i]);
    }
    return simde__m512i_from_private(result);
}
