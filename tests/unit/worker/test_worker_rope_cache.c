#include <math.h>

#include "common/numbers.h"
#include "tests/unit/unit.h"
#include "tests/unit/worker/support.h"
#include "worker/model/rope_cache.h"

/* So far out, a frequency that is rounded otherwise than in transformers is wrong in the third digit. */
enum { POSITION = 20000, HEAD_SIZE = 64, PAIRS = 7 };

static const uint32_t pairs[PAIRS] = {0, 1, 5, 15, 16, 17, 31};

/* From LlamaRotaryEmbedding of transformers 5, in fp32. */
static const struct {
    struct rope_spec rope;
    float cosines[PAIRS], sines[PAIRS];
} cases[] = {
    {{ROPE_DEFAULT, .theta = 1e6},
     {0.8131997F, 0.9585913F, -0.8807445F, 0.8153887F, 0.4080821F, 0.9125732F, 0.9995258F},
     {0.5819848F, 0.2847854F, -0.4735918F, -0.5789138F, 0.9129453F, 0.4089134F, 0.0307937F}},
    {{ROPE_LINEAR, .theta = 1e4, .factor = 3},
     {0.9785734F, -0.5229213F, -0.7682671F, 0.5923357F, -0.7691934F, 0.9630924F, 0.6301776F},
     {0.2058980F, -0.8523809F, -0.6401294F, 0.8056912F, -0.6390160F, -0.2691709F, 0.7764510F}},
    {{ROPE_LLAMA3, .theta = 5e5, .factor = 32, .low_frequency_factor = 1, .high_frequency_factor = 4,
      .original_positions = 8192},
     {0.8131997F, -0.3590273F, -0.7086768F, 0.7786910F, -0.6721823F, -0.3624180F, 0.9999982F},
     {0.5819848F, 0.9333270F, -0.7055332F, 0.6274076F, 0.7403857F, 0.9320157F, 0.0018837F}},
};

START_TEST(a_far_position_agrees_with_transformers)
{
    struct device *device = tiny_worker_create((struct tiny_options){.batch_rows = 1}).device;
    struct rope_spec spec = cases[_i].rope;
    spec.size = HEAD_SIZE;
    struct rope_cache *rope_cache = rope_cache_create(device, &spec, POSITION + 1);
    rope_cache_cover(rope_cache, 5);
    rope_cache_cover(rope_cache, POSITION + 1);
    float row[HEAD_SIZE];
    device->ops->download(device->backend, row, rope_cache_table(rope_cache) + (size_t)POSITION * HEAD_SIZE,
                          sizeof row);
    for (size_t i = 0; i < PAIRS; i++) {
        ck_assert_float_eq_tol(row[pairs[i]], cases[_i].cosines[i], 1e-6F);
        ck_assert_float_eq_tol(row[HEAD_SIZE / 2 + pairs[i]], cases[_i].sines[i], 1e-6F);
    }
    device_destroy(device);
}

void add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, a_far_position_agrees_with_transformers, 0, COUNT_OF(cases));
}
