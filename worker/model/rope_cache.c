/* Frequencies and angles are rounded to fp32 at the steps where transformers rounds them. At position
 * 100,000 one such rounding is a hundredth of a radian, and models were trained with it. */
#include "worker/model/rope_cache.h"

#include "common/numbers.h"
#include "kernels/math/rotation.h"

enum { POSITIONS_PER_FILL = 32 };

struct rope_cache {
    struct device *device;
    float *table;
    float *piece; /* [POSITIONS_PER_FILL, head_size], on the host. */
    float frequencies[MAX_HEAD_SIZE / 2];
    uint32_t head_size, filled_positions;
};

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

static float pair_frequency(const struct rope_spec *rope, uint32_t pair, uint32_t head_size)
{
    const float frequency = 1.0F / fractional_power((float)rope->theta, (float)(2 * pair) / (float)head_size);
    if (rope->kind == ROPE_LINEAR) return frequency / (float)rope->factor;
    return rope->kind == ROPE_LLAMA3 ? llama3_frequency(rope, frequency) : frequency;
}

struct rope_cache *rope_cache_create(struct device *device, const struct model_spec *spec, uint32_t positions)
{
    const uint32_t head_size = spec->heads.size;
    struct rope_cache *rope_cache = ARENA_NEW(&device->arena, struct rope_cache);
    rope_cache->device = device;
    rope_cache->head_size = head_size;
    rope_cache->table =
        device_allocate(device, ROUND_UP(positions, POSITIONS_PER_FILL), head_size * sizeof(float));
    rope_cache->piece = ARENA_ARRAY(&device->arena, float, (size_t)head_size *POSITIONS_PER_FILL);
    for (uint32_t pair = 0; pair < head_size / 2; pair++)
        rope_cache->frequencies[pair] = pair_frequency(&spec->rope, pair, head_size);
    return rope_cache;
}

static void compute_position(const struct rope_cache *rope_cache, uint32_t position, float *row)
{
    const uint32_t pairs = rope_cache->head_size / 2;
    for (uint32_t pair = 0; pair < pairs; pair++) {
        const struct rotation rotation = math_rotation((float)position * rope_cache->frequencies[pair]);
        row[pair] = rotation.cosine;
        row[pairs + pair] = rotation.sine;
    }
}

void rope_cache_cover(struct rope_cache *rope_cache, uint32_t position_limit)
{
    const size_t size = rope_cache->head_size;
    for (; rope_cache->filled_positions < position_limit;
         rope_cache->filled_positions += POSITIONS_PER_FILL) {
        const uint32_t first = rope_cache->filled_positions;
        for (uint32_t i = 0; i < POSITIONS_PER_FILL; i++)
            compute_position(rope_cache, first + i, rope_cache->piece + i * size);
        device_send(rope_cache->device, rope_cache->table + first * size, rope_cache->piece,
                    size * POSITIONS_PER_FILL * sizeof(float));
    }
}

const float *rope_cache_table(const struct rope_cache *rope_cache)
{
    return rope_cache->table;
}
