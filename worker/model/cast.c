/* Each loop runs over a whole block in one type, so that the compiler can use vectors. */
#include "worker/model/cast.h"

#include "common/numbers.h"
#include "kernels/math/formats.h"

enum { BLOCK = 256 };

union block {
    double doubles[BLOCK];
    float floats[BLOCK];
    uint16_t halves[BLOCK];
};

static void widen(float *restrict to, const union block *restrict from, enum number_type type)
{
    if (type == NUMBER_F32)
        memcpy(to, from->floats, sizeof from->floats);
    else if (type == NUMBER_BF16)
        for (size_t i = 0; i < BLOCK; i++) to[i] = bf16_to_float(from->halves[i]);
    else
        for (size_t i = 0; i < BLOCK; i++) to[i] = f16_to_float(from->halves[i]);
}

static void narrow(union block *restrict to, const float *restrict from, enum number_type type)
{
    if (type == NUMBER_F32)
        memcpy(to->floats, from, sizeof to->floats);
    else if (type == NUMBER_BF16)
        for (size_t i = 0; i < BLOCK; i++) to->halves[i] = bf16_from_float(from[i]);
    else
        for (size_t i = 0; i < BLOCK; i++) to->halves[i] = f16_from_float(from[i]);
}

/* Of the two floats around an inexact value, the odd one is no tie in a 16-bit type. So rounding it again
 * gives what rounding the value once would. */
static float round_to_odd(double value)
{
    const float nearest = (float)value;
    if (!islessgreater((double)nearest, value)) return nearest;
    return float_from_bits((float_to_bits(nearest) - (fabs((double)nearest) > fabs(value))) | 1);
}

static bool has_infinity(const float *numbers)
{
    uint32_t found = 0;
    for (size_t i = 0; i < BLOCK; i++)
        found |= (float_to_bits(numbers[i]) & ~FLOAT_SIGN_BIT) == FLOAT_INFINITY_BITS;
    return found;
}

static bool check_range(const double *exact, const float *result, enum number_type type, struct error *err)
{
    if (!has_infinity(result)) return true;
    for (size_t i = 0; i < BLOCK; i++)
        if (isinf(result[i]) && isfinite(exact[i]))
            return error_set(err, ERROR_INVALID, "holds %g, which is too large for %s; see --dtype", exact[i],
                             safetensors_type_name(type));
    return true;
}

/* NaN is neither less nor greater, so it does not count. */
static uint32_t count_changes(const double *exact, const float *result)
{
    double count = 0; /* As wide as what is compared. */
    for (size_t i = 0; i < BLOCK; i++) count += islessgreater(exact[i], (double)result[i]) ? 1 : 0;
    return (uint32_t)count;
}

/* The block holds stored numbers before, and cast ones after. */
static bool cast_block(const struct cast_args *args, union block *block, struct error *err)
{
    double exact[BLOCK];
    float numbers[BLOCK];
    if (args->stored->doubles) {
        memcpy(exact, block->doubles, sizeof exact);
        for (size_t i = 0; i < BLOCK; i++)
            numbers[i] = args->type == NUMBER_F32 ? (float)exact[i] : round_to_odd(exact[i]);
    } else {
        widen(numbers, block, args->stored->type);
        for (size_t i = 0; i < BLOCK; i++) exact[i] = numbers[i];
    }
    narrow(block, numbers, args->type);
    widen(numbers, block, args->type);
    if (!check_range(exact, numbers, args->type, err)) return false;
    if (!args->rounded) return true;
    if (args->then_bf16)
        for (size_t i = 0; i < BLOCK; i++) numbers[i] = bf16_to_float(bf16_from_float(numbers[i]));
    *args->rounded += count_changes(exact, numbers);
    return true;
}

bool cast_numbers(const struct cast_args *args, struct error *err)
{
    const size_t from_bytes = stored_number_bytes(args->stored), to_bytes = number_bytes(args->type);
    for (size_t first = 0; first < args->count; first += BLOCK) {
        const size_t count = MIN(args->count - first, (size_t)BLOCK);
        union block block;
        if (count < BLOCK) memset(&block, 0, sizeof block);
        memcpy(&block, (const char *)args->from + first * from_bytes, count * from_bytes);
        if (!cast_block(args, &block, err)) return false;
        /* A NaN keeps its bits where the type stays, since they enter the fingerprint. */
        if (args->to != args->from) memcpy((char *)args->to + first * to_bytes, &block, count * to_bytes);
    }
    return true;
}
