/* Sixteen lanes of floats or 32-bit words, with the same bits on every instruction set.
 *
 * Files that include this are compiled once for each instruction set. A vector is made of one or
 * more registers, called parts. The compiler's vector operators do most of the work; each set's
 * folder adds the few operations that C cannot spell. Every float operation is one correctly
 * rounded IEEE operation a lane, with subnormals kept. Only the payload of a NaN may differ. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "kernels/math/formats.h"

/* Unrolled tiles are slow to compile, so the builds that they would not make fast do without. */
#ifdef ISA_UNTUNED
#define INLINE static inline
#define UNROLLED
#else
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 32")
#endif

/* A loop whose count is a constant once it is inlined, so that its arrays can live in registers. */
/* NOLINTNEXTLINE(bugprone-macro-parentheses): `i` is being declared. */
#define FOR_UNROLLED(i, count) UNROLLED for (int i = 0; (i) < (int)(count); (i)++)

/* A loop that is left whole, for the compiler to make vectors of. */
/* NOLINTNEXTLINE(bugprone-macro-parentheses): `i` is being declared. */
#define FOR_LANES(i, count) _Pragma("GCC unroll 1") for (int i = 0; (i) < (int)(count); (i)++)

#include ISA_VECTOR_HEADER

enum { LANES = 16, PARTS = LANES / PART_LANES };

struct floats {
    float_part part[PARTS];
};

/* Also a mask, whose lanes are all ones or all zeros. */
struct words {
    word_part part[PARTS];
};

/* The body of a function whose result's part `p` is `expression`. */
#define RETURN_PARTS(type, expression)                    \
    struct type result;                                   \
    FOR_UNROLLED(p, PARTS) result.part[p] = (expression); \
    return result

/* ---- Parts, for kernels that count their registers */

INLINE float_part part_load(const void *from)
{
    float_part part;
    memcpy(&part, from, sizeof part);
    return part;
}

INLINE void part_store(void *to, float_part part)
{
    memcpy(to, &part, sizeof part);
}

INLINE float_part part_splat(float value)
{
    return value - (float_part){0}; /* Adding zero would lose the sign of -0. */
}

INLINE word_part part_splat_word(const void *from)
{
    uint32_t word;
    memcpy(&word, from, sizeof word);
    return word + (word_part){0};
}

#if !HAS_BF16_DOT
/* Each word is two numbers from bf16_operand. Adds the product of the high halves, then that of the low. */
INLINE float_part part_dot_pairs(float_part sum, word_part a, word_part b)
{
    sum = part_accumulate(sum, (float_part)(a & 0xffff0000), (float_part)(b & 0xffff0000));
    return part_accumulate(sum, (float_part)(a << 16), (float_part)(b << 16));
}
#endif

/* ---- Memory. No pointer needs alignment. */

INLINE struct floats floats_splat(float value)
{
    RETURN_PARTS(floats, part_splat(value));
}

INLINE struct floats floats_load(const float *from)
{
    RETURN_PARTS(floats, part_load(from + p * PART_LANES));
}

INLINE void floats_store(float *to, struct floats v)
{
    FOR_UNROLLED(p, PARTS) part_store(to + p * PART_LANES, v.part[p]);
}

/* Reads at most `count` floats; the other lanes get `filler`. */
INLINE struct floats floats_load_first(const float *from, uint32_t count, float filler)
{
    if (count >= LANES) return floats_load(from);
    float lanes[LANES];
    floats_store(lanes, floats_splat(filler));
    memcpy(lanes, from, count * sizeof(float));
    return floats_load(lanes);
}

/* Writes at most `count` floats. */
INLINE void floats_store_first(float *to, uint32_t count, struct floats v)
{
    if (count >= LANES) {
        floats_store(to, v);
        return;
    }
    float lanes[LANES];
    floats_store(lanes, v);
    memcpy(to, lanes, count * sizeof(float));
}

/* Reads twice as many floats as there are lanes, and deals them out in turn. */
INLINE void floats_load_pairs(const float *from, struct floats *even, struct floats *odd)
{
    FOR_UNROLLED(p, PARTS) {
        const float_part low = part_load(from + 2 * p * PART_LANES),
                         high = part_load(from + (2 * p + 1) * PART_LANES);
        even->part[p] = __builtin_shufflevector(low, high, EVERY_OTHER_LANE(0));
        odd->part[p] = __builtin_shufflevector(low, high, EVERY_OTHER_LANE(1));
    }
}

INLINE struct words words_splat(uint32_t value)
{
    RETURN_PARTS(words, value + (word_part){0});
}

INLINE struct words words_load(const uint32_t *from)
{
    RETURN_PARTS(words, (word_part)part_load(from + p * PART_LANES));
}

INLINE void words_store(uint32_t *to, struct words v)
{
    FOR_UNROLLED(p, PARTS) part_store(to + p * PART_LANES, (float_part)v.part[p]);
}

/* first, first + 1, ... */
INLINE struct words words_count_from(uint32_t first)
{
    static const uint32_t lanes[LANES] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    RETURN_PARTS(words, words_load(lanes).part[p] + first);
}

/* ---- Conversions */

INLINE struct words floats_bits(struct floats v)
{
    RETURN_PARTS(words, (word_part)v.part[p]);
}

INLINE struct floats floats_from_bits(struct words v)
{
    RETURN_PARTS(floats, (float_part)v.part[p]);
}

/* The words are signed. */
INLINE struct floats floats_from_integers(struct words v)
{
    RETURN_PARTS(floats, __builtin_convertvector((integer_part)v.part[p], float_part));
}

/* Toward zero, to signed words. A lane that does not fit, or is NaN, differs between sets. */
INLINE struct words floats_truncate(struct floats v)
{
    RETURN_PARTS(words, (word_part) __builtin_convertvector(v.part[p], integer_part));
}

/* ---- Arithmetic */

#define DEFINE_OPERATOR(type, name, operator)                      \
    INLINE struct type type##_##name(struct type a, struct type b) \
    {                                                              \
        RETURN_PARTS(type, a.part[p] operator b.part[p]);          \
    }

DEFINE_OPERATOR(floats, add, +)
DEFINE_OPERATOR(floats, subtract, -)
DEFINE_OPERATOR(floats, multiply, *)
DEFINE_OPERATOR(floats, divide, /)
DEFINE_OPERATOR(words, add, +)
DEFINE_OPERATOR(words, subtract, -)
DEFINE_OPERATOR(words, multiply, *)
DEFINE_OPERATOR(words, and, &)
DEFINE_OPERATOR(words, or, |)
DEFINE_OPERATOR(words, xor, ^)

/* a * b + c, rounded once. */
INLINE struct floats floats_fma(struct floats a, struct floats b, struct floats c)
{
    RETURN_PARTS(floats, part_fma(a.part[p], b.part[p], c.part[p]));
}

INLINE struct floats floats_scale(struct floats v, float factor)
{
    return floats_multiply(v, floats_splat(factor));
}

/* a > b ? a : b, so a NaN on either side, or two zeros, gives b. */
INLINE struct floats floats_max(struct floats a, struct floats b)
{
    RETURN_PARTS(floats, part_max(a.part[p], b.part[p]));
}

/* a < b ? a : b */
INLINE struct floats floats_min(struct floats a, struct floats b)
{
    RETURN_PARTS(floats, part_min(a.part[p], b.part[p]));
}

INLINE struct floats floats_abs(struct floats v)
{
    return floats_from_bits(words_and(floats_bits(v), words_splat(0x7fffffff)));
}

INLINE struct words words_shift_left(struct words v, int bits)
{
    RETURN_PARTS(words, v.part[p] << bits);
}

INLINE struct words words_shift_right(struct words v, int bits)
{
    RETURN_PARTS(words, v.part[p] >> bits);
}

/* The upper halves of the unsigned 64-bit products. */
INLINE struct words words_multiply_high(struct words a, struct words b)
{
    RETURN_PARTS(words, part_multiply_high(a.part[p], b.part[p]));
}

/* ---- Masks. Words compare as unsigned; a NaN fails every comparison but `unequal`. */

#define DEFINE_COMPARISON(type, name, operator)                         \
    INLINE struct words type##_##name(struct type a, struct type b)     \
    {                                                                   \
        RETURN_PARTS(words, (word_part)(a.part[p] operator b.part[p])); \
    }

DEFINE_COMPARISON(floats, less, <)
DEFINE_COMPARISON(floats, at_most, <=)
DEFINE_COMPARISON(floats, equal, ==)
DEFINE_COMPARISON(floats, unequal, !=)
DEFINE_COMPARISON(words, less, <)
DEFINE_COMPARISON(words, equal, ==)

INLINE struct words words_select(struct words mask, struct words yes, struct words no)
{
    RETURN_PARTS(words, part_select(mask.part[p], yes.part[p], no.part[p]));
}

INLINE struct floats floats_select(struct words mask, struct floats yes, struct floats no)
{
    return floats_from_bits(words_select(mask, floats_bits(yes), floats_bits(no)));
}

/* Bit i is set if lane i is. */
INLINE uint32_t mask_bits(struct words mask)
{
    uint32_t bits = 0;
    FOR_UNROLLED(p, PARTS) bits |= part_mask_bits(mask.part[p]) << (p * PART_LANES);
    return bits;
}

/* ---- Operands of bf16 products */

INLINE float_part part_operand(float_part v)
{
    const word_part bits = (word_part)v;
    const integer_part size = (integer_part)(bits & ~FLOAT_SIGN_BIT);
    const word_part rounded = part_select((word_part)(size > (int32_t)FLOAT_INFINITY_BITS), bits | 0x400000,
                                          bits + 0x7fff + (bits >> 16 & 1));
    return (float_part)(rounded & 0xffff0000 & (word_part)(size >= (int32_t)LEAST_OPERAND_BITS));
}

/* bf16_operand */
INLINE struct floats floats_operand(struct floats v)
{
    RETURN_PARTS(floats, part_operand(v.part[p]));
}

#if !HAS_BF16_DOT
INLINE word_part part_pair(float_part first, float_part second)
{
    return (word_part)part_operand(first) | (word_part)part_operand(second) >> 16;
}
#endif

/* Rounds both, and joins them for part_dot_pairs. */
INLINE struct words words_pair(struct floats first, struct floats second)
{
    RETURN_PARTS(words, part_pair(first.part[p], second.part[p]));
}

/* ---- Across lanes */

typedef float quarter __attribute__((vector_size(4 * sizeof(float))));

/* The one tree that ends every sum along a row: lane i takes lane i + 8, then i + 4, i + 2, i + 1. */
INLINE float floats_sum(struct floats v)
{
    quarter q[4];
    memcpy(q, &v, sizeof v);
    const quarter sums = (q[0] + q[2]) + (q[1] + q[3]);
    return (sums[0] + sums[2]) + (sums[1] + sums[3]);
}

INLINE float float_max(float a, float b)
{
    return a > b ? a : b;
}

INLINE quarter quarter_max(quarter a, quarter b)
{
    FOR_LANES(i, 4) a[i] = float_max(a[i], b[i]);
    return a;
}

/* By the same tree, with floats_max. */
INLINE float floats_greatest(struct floats v)
{
    quarter q[4];
    memcpy(q, &v, sizeof v);
    const quarter most = quarter_max(quarter_max(q[0], q[2]), quarter_max(q[1], q[3]));
    return float_max(float_max(most[0], most[2]), float_max(most[1], most[3]));
}
