/* Frequencies are rounded to fp32 at the steps where transformers rounds them. At position 100,000 one such
 * rounding is a hundredth of a radian, and models were trained with it. */
#include "worker/model/rope_frequencies.h"

#include <math.h>

#include "common/numbers.h"

double portable_log(double x)
{
    int exponent;
    const double mantissa = frexp(x, &exponent), s = (mantissa - 1) / (mantissa + 1);
    double sum = 0; /* log(mantissa) = 2 atanh(s), and |s| is at most a third. */
    for (int power = 39; power >= 1; power -= 2) sum = sum * s * s + 1.0 / power;
    return exponent * M_LN2 + 2 * s * sum;
}

/* base^exponent for an exponent below 1, as a product of repeated square roots. IEEE 754 rounds
 * these exactly, whereas pow differs from one libm to the next. */
static float fractional_power(float base, float exponent)
{
    double power = 1, root = base;
    while (exponent > 0) {
        root = sqrt(root);
        exponent *= 2;
        if (exponent >= 1) {
            power *= root;
            exponent -= 1;
        }
    }
    return (float)power;
}

/* Llama 3 slows the long waves by `factor`, keeps the short ones, and blends those between. */
static float llama3_frequency(const struct rope_spec *rope, float frequency)
{
    const double low = rope->low_frequency_factor, high = rope->high_frequency_factor;
    const float factor = (float)rope->factor, wavelength = 1.0F / frequency * (float)(2 * M_PI);
    if (wavelength > (float)(rope->original_positions / low)) return frequency / factor;
    if (wavelength < (float)(rope->original_positions / high) || high == low) return frequency;
    const float turns = 1.0F / wavelength * (float)rope->original_positions;
    const float blend = (turns - (float)low) / (float)(high - low);
    return (1.0F - blend) * frequency / factor + blend * frequency;
}

/* The pair whose wave turns so often within the original context. */
static double pair_that_turns(const struct rope_spec *rope, double turns)
{
    return rope->size * portable_log(rope->original_positions / (turns * 2 * M_PI)) /
           (2 * portable_log(rope->theta));
}

/* YaRN does the like, but blends by the pair's number. Its ramp may end past the last pair. */
static float yarn_frequency(const struct rope_spec *rope, uint32_t pair, float period)
{
    double low = pair_that_turns(rope, rope->high_frequency_factor);
    double high = pair_that_turns(rope, rope->low_frequency_factor);
    low = MAX(rope->rounds_ramp ? floor(low) : low, 0.0);
    high = MIN(rope->rounds_ramp ? ceil(high) : high, rope->size - 1.0);
    if (low == high) high += 0.001;
    const float ramp = ((float)pair - (float)low) / (float)(high - low);
    const float kept = 1.0F - MIN(MAX(ramp, 0.0F), 1.0F);
    return 1.0F / ((float)rope->factor * period) * (1.0F - kept) + 1.0F / period * kept;
}

float rope_frequency(const struct rope_spec *rope, uint32_t pair)
{
    const float period = fractional_power((float)rope->theta, (float)(2 * pair) / (float)rope->size);
    switch (rope->kind) {
    case ROPE_LINEAR: return 1.0F / period / (float)rope->factor;
    case ROPE_LLAMA3: return llama3_frequency(rope, 1.0F / period);
    case ROPE_YARN: return yarn_frequency(rope, pair, period);
    case ROPE_LONG: return 1.0F / (rope->pair_factors[pair] * period);
    case ROPE_PROPORTIONAL: return pair < rope->turning_pairs ? 1.0F / period / (float)rope->factor : 0;
    default: return 1.0F / period;
    }
}
