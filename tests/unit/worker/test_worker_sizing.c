#include "common/numbers.h"
#include "tests/unit/unit.h"
#include "tests/unit/worker/support.h"
#include "worker/sizing.h"

enum { BLOCK_BYTES = 1 << 20, CONTEXT_TOKENS = 1600 }; /* 100 blocks. */

static const struct {
    uint32_t max_context, kv_cache_tokens, free_blocks;
    bool on_host;
    uint32_t blocks;
    bool slides; /* Three of four layers, so that the context needs 28 blocks. */
    const char *refusal;
} caches[] = {
    {.free_blocks = 1000, .on_host = true, .blocks = 500},
    {.free_blocks = 1000, .blocks = 900},
    {.free_blocks = 1000000, .blocks = 256 * 100},
    {.free_blocks = 150, .on_host = true, .blocks = 75},
    {.free_blocks = 150, .on_host = true, .max_context = CONTEXT_TOKENS, .blocks = 100},
    {.free_blocks = 1000, .kv_cache_tokens = 1, .blocks = 1},
    {.free_blocks = 1000, .kv_cache_tokens = 33, .blocks = 3},
    {.free_blocks = 0, .refusal = "no memory for the KV cache"},
    {.free_blocks = 10, .kv_cache_tokens = 161, .refusal = "the free memory holds 160 tokens"},
    {.free_blocks = 100,
     .max_context = CONTEXT_TOKENS,
     .refusal = "--max-context: 1600 tokens, but the KV cache holds 1440"},
    {.free_blocks = 1000,
     .max_context = CONTEXT_TOKENS,
     .kv_cache_tokens = 64,
     .refusal = "raise --kv-cache-tokens"},
    {.free_blocks = 40, .on_host = true, .slides = true, .max_context = CONTEXT_TOKENS, .blocks = 28},
    {.free_blocks = 30, .slides = true, .max_context = CONTEXT_TOKENS, .refusal = "the KV cache holds 1536"},
};

START_TEST(the_cache_follows_the_flags_or_the_free_memory)
{
    const struct settings settings = {.max_context = caches[_i].max_context,
                                      .kv_cache_tokens = caches[_i].kv_cache_tokens,
                                      .max_sequences = 256};
    const struct resources resources = {(size_t)caches[_i].free_blocks * BLOCK_BYTES, caches[_i].on_host};
    const struct cache_shape shape = caches[_i].slides ? (struct cache_shape){1, 3, 2} : FLAT_CACHE;
    uint32_t blocks = 0;
    struct error err;
    ck_assert_int_eq(
        sizing_cache_blocks(&settings, CONTEXT_TOKENS, shape, BLOCK_BYTES, resources, &blocks, &err),
        !caches[_i].refusal);
    if (caches[_i].refusal)
        assert_error(&err, caches[_i].refusal);
    else
        ck_assert_uint_eq(blocks, caches[_i].blocks);
}

START_TEST(a_context_longer_than_the_models_is_refused)
{
    uint32_t context = 0;
    struct error err;
    ck_assert(sizing_context(&(struct settings){0}, &tiny_spec, &context, &err) && context == TINY_CONTEXT);
    ck_assert(
        !sizing_context(&(struct settings){.max_context = TINY_CONTEXT + 1}, &tiny_spec, &context, &err));
    assert_error(&err, "--max-context: 97");
}

START_TEST(a_low_bit_copy_needs_a_large_model_and_spare_memory)
{
    const struct model_spec llama_8b = llama_spec((struct llama_sizes){
        .vocabulary = 128256, .hidden = 4096, .intermediate = 14336, .layers = 32, .heads = {32, 8, 128}});
    const struct resources large = {80ULL << 30, false}, small = {24ULL << 30, false};
    ck_assert(sizing_wants_self_drafter(&llama_8b, 2, 1, large));
    ck_assert(!sizing_wants_self_drafter(&llama_8b, 2, 1, small));
    ck_assert(sizing_wants_self_drafter(&llama_8b, 2, 2, small));
    ck_assert(!sizing_wants_self_drafter(&tiny_spec, 2, 1, large));
}

void add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, the_cache_follows_the_flags_or_the_free_memory, 0, COUNT_OF(caches));
    tcase_add_test(tests, a_context_longer_than_the_models_is_refused);
    tcase_add_test(tests, a_low_bit_copy_needs_a_large_model_and_spare_memory);
}
