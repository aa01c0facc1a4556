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

static const struct weight_bits BF16 = {16, 16, 16}, INT8 = {8.5, 8.5, 8.5}, INT4 = {4.5, 4.5, 8.5};
static const struct llama_sizes LLAMA_8B = {
    .vocabulary = 128256, .hidden = 4096, .intermediate = 14336, .layers = 32, .heads = {32, 8, 128}};

START_TEST(a_low_bit_copy_needs_a_large_model_and_spare_memory)
{
    const struct model_spec llama_8b = llama_spec(LLAMA_8B);
    const struct resources large = {80ULL << 30, false}, small = {24ULL << 30, false};
    ck_assert(sizing_wants_self_drafter(&llama_8b, BF16, 1, large));
    ck_assert(!sizing_wants_self_drafter(&llama_8b, BF16, 1, small));
    ck_assert(sizing_wants_self_drafter(&llama_8b, BF16, 2, small));
    ck_assert(!sizing_wants_self_drafter(&tiny_spec, BF16, 1, large));
}

START_TEST(a_low_bit_copy_must_read_far_less_than_quantised_weights)
{
    const struct model_spec llama_8b = llama_spec(LLAMA_8B);
    const struct resources host = {64ULL << 30, true}, small = {24ULL << 30, false};
    ck_assert(sizing_wants_self_drafter(&llama_8b, INT8, 1, small));
    ck_assert(!sizing_wants_self_drafter(&llama_8b, INT4, 1, host));
    ck_assert(!sizing_wants_self_drafter(&llama_8b, (struct weight_bits){4.5, 4.5, 16}, 1, host));

    const struct model_spec smol_360m = llama_spec((struct llama_sizes){
        .vocabulary = 49152, .hidden = 960, .intermediate = 2560, .layers = 32, .heads = {15, 5, 64}});
    ck_assert(sizing_wants_self_drafter(&smol_360m, BF16, 1, host));
    ck_assert(!sizing_wants_self_drafter(&smol_360m, INT8, 1, host));
}

/* gpt-oss-20b's sizes. Its checkpoint has 4-bit experts, and all else in bf16. */
START_TEST(experts_count_by_their_bytes)
{
    struct model_spec spec = llama_spec((struct llama_sizes){
        .vocabulary = 201088, .hidden = 2880, .intermediate = 2880, .layers = 24, .heads = {64, 8, 64}});
    for (uint32_t layer = 0; layer < spec.layer_count; layer++) {
        struct feed_forward_spec *block = &spec.layers[layer].feed_forward;
        *block = (struct feed_forward_spec){
            .experts = {.routing = {.experts = 32, .top_k = 4}, .each = block->dense}};
    }
    const struct weight_bits mxfp4 = {16, 4.5, 16};
    /* A token reads 2,389 million weights of experts, and 1,218 million others. */
    ck_assert_float_eq_tol(sizing_routed_share(&spec, BF16), 2389.0F / (2389 + 1218), 0.001F);
    ck_assert_float_eq_tol(sizing_routed_share(&spec, mxfp4), 2389 * 4.5F / (2389 * 4.5F + 1218 * 16),
                           0.001F);
    /* The weights take 14.3 GB, and the copy of those in bf16 0.7 GB. */
    ck_assert(sizing_wants_self_drafter(&spec, mxfp4, 1, (struct resources){23000000000, true}));
    ck_assert(!sizing_wants_self_drafter(&spec, mxfp4, 1, (struct resources){22000000000, true}));
}

static const struct {
    bool on_host;
    uint32_t free_mib, cache_mib, earlier_mib, expected_mib;
} pools[] = {
    {true, 8000, 7900, 0, 2000},
    {true, 1000, 0, 2000, 2000},
    {true, 2, 0, 0, 1},
    {false, 60000, 0, 0, 3000},
    {false, 60000, 52000, 0, 700},     /* The flags leave little... */
    {false, 60000, 58000, 0, 0},       /* ...or nothing. */
    {false, 400, 0, 0, 0},             /* Applying adapters would take most of the cache. */
    {false, 58000, 51000, 3000, 3000}, /* A restart keeps the size, with part of the reserve... */
    {false, 52000, 51000, 3000, 200},  /* ...but never at the cost of the context. */
};

START_TEST(the_default_pool_of_adapters_leaves_the_cache_what_it_must_have)
{
    const struct resources resources = {(size_t)pools[_i].free_mib << 20, pools[_i].on_host};
    const struct adapter_rivals rivals = {(size_t)pools[_i].cache_mib << 20, .overhead_bytes = 300 << 20};
    ck_assert_uint_eq(sizing_adapter_mib(resources, rivals, pools[_i].earlier_mib), pools[_i].expected_mib);
}

/* A state has 20 MiB and a journal 2, and there may be 8 sequences. */
static const struct {
    uint32_t flag_mib, free_mib, cache_blocks, adapter_mib;
    bool on_host, again;
    struct state_counts expected;
    const char *refusal;
} budgets[] = {
    {.free_mib = 100000, .on_host = true, .expected = {64, 8}},
    {.free_mib = 2000, .on_host = true, .expected = {24, 8}},
    {.free_mib = 2000, .expected = {32, 8}},
    {.free_mib = 800, .on_host = true, .expected = {9, 6}},
    {.free_mib = 2000, .cache_blocks = 1620, .expected = {8, 5}},
    {.free_mib = 2000, .cache_blocks = 900, .adapter_mib = 800, .expected = {8, 5}},
    {.free_mib = 2000, .cache_blocks = 1900, .expected = {1, 1}},
    {.free_mib = 22, .expected = {1, 1}},
    {.free_mib = 21, .refusal = "one sequence needs 22 MiB, but its weights leave 21 MiB"},
    {.flag_mib = 22, .free_mib = 2000, .expected = {1, 1}},
    {.flag_mib = 63, .free_mib = 2000, .expected = {3, 1}},
    {.flag_mib = 64, .free_mib = 2000, .expected = {3, 2}},
    {.flag_mib = 2000, .free_mib = 2000, .expected = {99, 8}},
    {.flag_mib = 1 << 20, .free_mib = 1 << 20, .expected = {MAX_STATES, 8}},
    {.flag_mib = 21,
     .free_mib = 2000,
     .refusal = "--state-memory-mib: 21 is too little, since one sequence needs 22"},
    {.flag_mib = 2001, .free_mib = 2000, .refusal = "--state-memory-mib: 2001 is more than the 2000 MiB"},
    {.flag_mib = 1000, .free_mib = 2000, .cache_blocks = 90, .again = true, .expected = {49, 8}},
    {.flag_mib = 2000, .free_mib = 2000, .cache_blocks = 90, .again = true, .expected = {32, 8}},
};

START_TEST(states_follow_the_flag_or_the_free_memory)
{
    const struct settings settings = {.state_memory_mib = budgets[_i].flag_mib, .max_sequences = 8};
    const struct resources resources = {(size_t)budgets[_i].free_mib << 20, budgets[_i].on_host};
    const struct state_rivals rivals = {budgets[_i].cache_blocks, BLOCK_BYTES, budgets[_i].adapter_mib};
    struct state_counts counts = {0};
    struct error err;
    ck_assert_int_eq(sizing_states(&settings, (struct state_costs){20 << 20, 2 << 20}, resources, rivals,
                                   budgets[_i].again, &counts, &err),
                     !budgets[_i].refusal);
    if (budgets[_i].refusal) assert_error(&err, budgets[_i].refusal);
    ck_assert_uint_eq(counts.states, budgets[_i].expected.states);
    ck_assert_uint_eq(counts.slots, budgets[_i].expected.slots);
}

void add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, states_follow_the_flag_or_the_free_memory, 0, COUNT_OF(budgets));
    tcase_add_loop_test(tests, the_default_pool_of_adapters_leaves_the_cache_what_it_must_have, 0,
                        COUNT_OF(pools));
    tcase_add_test(tests, a_low_bit_copy_must_read_far_less_than_quantised_weights);
    tcase_add_test(tests, experts_count_by_their_bytes);
    tcase_add_loop_test(tests, the_cache_follows_the_flags_or_the_free_memory, 0, COUNT_OF(caches));
    tcase_add_test(tests, a_context_longer_than_the_models_is_refused);
    tcase_add_test(tests, a_low_bit_copy_needs_a_large_model_and_spare_memory);
}
