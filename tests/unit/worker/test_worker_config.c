#include "common/memory.h"
#include "common/numbers.h"
#include "tests/unit/unit.h"
#include "tests/unit/worker/support.h"
#include "worker/model/config/match.h"
#include "worker/model/rope_frequencies.h"

#define SIZES                                                                                 \
    "'vocab_size': 100, 'hidden_size': 64, 'intermediate_size': 96, 'num_hidden_layers': 4, " \
    "'num_attention_heads': 8"
#define LLAMA "'model_type': 'llama', " SIZES
#define MISTRAL "'model_type': 'mistral', " SIZES
#define QWEN2 "'model_type': 'qwen2', " SIZES
#define QWEN3 "'model_type': 'qwen3', " SIZES
#define GPT2 "'model_type': 'gpt2', 'vocab_size': 100, 'n_embd': 48, 'n_layer': 2, 'n_head': 3"
#define LLAMA3_SCALING                                                                   \
    "'rope_type': 'llama3', 'factor': 32, 'low_freq_factor': 1, 'high_freq_factor': 4, " \
    "'original_max_position_embeddings': 512"

/* `members` has single quotes for double ones. Of two with one key, the later wins. */
static bool parse(const char *members, struct model_config *config, struct error *err)
{
    char *text = string_format("{%s}", members);
    for (char *quote = text; (quote = strchr(quote, '\'')) != NULL;) *quote = '"';
    struct json_object *json = json_tokener_parse(text);
    ck_assert_msg(json, "%s", text);
    const bool ok = config_parse(json, LONGROPE_SHORT, config, err);
    json_object_put(json);
    free(text);
    return ok;
}

static struct model_config parsed(const char *members)
{
    struct model_config config;
    struct error err;
    ck_assert_msg(parse(members, &config, &err), "%s", err.message);
    return config;
}

static bool mean_the_same(const char *first, const char *second)
{
    const struct model_config configs[] = {parsed(first), parsed(second)};
    struct buffer texts[2] = {{0}};
    for (size_t i = 0; i < 2; i++) spec_describe(&configs[i].spec, &texts[i]);
    const bool same = span_equal(buffer_span(&texts[0]), buffer_span(&texts[1]));
    for (size_t i = 0; i < 2; i++) buffer_free(&texts[i]);
    return same;
}

START_TEST(families_have_the_defaults_of_transformers)
{
    const struct model_spec llama = parsed(LLAMA).spec, qwen2 = parsed(QWEN2).spec,
                            qwen3 = parsed(QWEN3).spec;
    const struct attention_spec *attention = &llama.layers[0].attention;
    ck_assert(attention->heads.keys == 8 && attention->heads.size == 8 && llama.positions == 2048 &&
              !llama.tied_head);
    ck_assert(llama.ropes[0].kind == ROPE_DEFAULT && llama.ropes[0].theta == 10000 &&
              llama.norm.epsilon == 1e-6F);
    attention = &qwen2.layers[0].attention;
    ck_assert(attention->qkv_bias && !attention->output_bias && !attention->qk_norm &&
              attention->window == 0);
    attention = &qwen3.layers[0].attention;
    ck_assert(attention->qk_norm == QK_NORM_EACH_HEAD && !attention->qkv_bias &&
              attention->heads.size == 128);
    const struct model_spec gpt2 = parsed(GPT2 ", 'n_inner': null").spec;
    ck_assert(gpt2.layers[0].feed_forward.dense.width == 192 && gpt2.layers[0].attention.heads.size == 16 &&
              gpt2.tied_head && gpt2.ropes[0].kind == ROPE_NONE);
}

/* Of the matrices in transformers' default models, without the embedding and the convolutions. */
START_TEST(hybrids_have_as_many_weights_as_in_transformers)
{
    static const struct {
        const char *members;
        uint64_t weights;
    } counts[] = {{"'model_type': 'qwen3_5_text'", 7935623168},
                  {"'model_type': 'qwen3_5_moe_text'", 34150891520},
                  {"'model_type': 'qwen3_next'", 79361835008}};
    for (size_t i = 0; i < COUNT_OF(counts); i++) {
        const struct model_config config = parsed(counts[i].members);
        ck_assert_uint_eq(spec_matrix_weights(&config.spec), counts[i].weights);
    }
}

START_TEST(windows_apply_to_the_layers_that_have_them)
{
    ck_assert_uint_eq(parsed(MISTRAL).spec.layers[0].attention.window, 4096);
    ck_assert_uint_eq(parsed(MISTRAL ", 'sliding_window': null").spec.layers[0].attention.window, 0);
    ck_assert_uint_eq(
        parsed(QWEN2 ", 'sliding_window': 8, 'max_window_layers': 0").spec.layers[0].attention.window, 0);
    const char *later = QWEN2 ", 'use_sliding_window': true, 'sliding_window': 8, 'max_window_layers': 3";
    const struct model_spec spec = parsed(later).spec;
    ck_assert(spec_window(&spec, 2) == 0 && spec_window(&spec, 3) == 8);
    ck_assert(mean_the_same(later, QWEN2
                            ", 'use_sliding_window': true, 'sliding_window': 8, 'layer_types': "
                            "['full_attention', 'full_attention', 'full_attention', 'sliding_attention']"));
}

START_TEST(both_rope_layouts_mean_the_same)
{
    const char *newer = LLAMA ", 'rope_parameters': {'rope_theta': 500000, " LLAMA3_SCALING "}";
    const struct rope_spec rope = parsed(newer).spec.ropes[0];
    ck_assert(rope.kind == ROPE_LLAMA3 && rope.theta == 500000 && rope.factor == 32 &&
              rope.original_positions == 512);
    ck_assert(mean_the_same(newer, LLAMA ", 'rope_theta': 5e5, 'rope_scaling': {" LLAMA3_SCALING "}"));
    ck_assert(mean_the_same(LLAMA ", 'rope_scaling': {'type': 'linear', 'factor': 2}",
                            LLAMA ", 'rope_parameters': {'rope_type': 'linear', 'factor': 2.0}"));
}

#define YARN(members) \
    LLAMA ", 'head_dim': 64, 'rope_parameters': {'rope_type': 'yarn', 'factor': 8, " members "}"
#define FROM_4096 "'original_max_position_embeddings': 4096"

static const uint32_t yarn_pairs[] = {1, 10, 11, 16, 22, 23, 31};

/* From transformers 5.17. From 131,072 positions the ramp ends past the last pair. */
static const struct {
    const char *members;
    float amplitude, frequencies[COUNT_OF(yarn_pairs)];
} yarns[] = {
    {YARN(FROM_4096),
     1.20794415F,
     {0.749894202F, 0.0562341288F, 0.0393313095F, 0.00596153876F, 0.000341976818F, 0.000166690181F,
      1.66690188e-05F}},
    {YARN(FROM_4096 ", 'truncate': true"),
     1.20794415F,
     {0.749894202F, 0.0562341288F, 0.0393313095F, 0.00596153876F, 0.000341976818F, 0.000166690181F,
      1.66690188e-05F}},
    {YARN(FROM_4096 ", 'truncate': false"),
     1.20794415F,
     {0.749894202F, 0.0562341288F, 0.0405524112F, 0.00598313287F, 0.00028863296F, 0.000166690181F,
      1.66690188e-05F}},
    {YARN("'original_max_position_embeddings': 131072"),
     1.20794415F,
     {0.749894202F, 0.0562341288F, 0.0421696492F, 0.00999999978F, 0.00177827943F, 0.00124376523F,
      5.25715186e-05F}},
    {YARN(FROM_4096 ", 'mscale': 0.7, 'mscale_all_dim': 1.3, 'beta_fast': 16, 'beta_slow': 2"),
     0.901783987F,
     {0.749894202F, 0.0562341288F, 0.0421696492F, 0.00611111103F, 0.000222284929F, 0.000166690181F,
      1.66690188e-05F}},
};

START_TEST(yarn_has_the_frequencies_of_transformers)
{
    const struct rope_spec rope = parsed(yarns[_i].members).spec.ropes[0];
    ck_assert_float_eq(rope.amplitude, yarns[_i].amplitude);
    for (size_t i = 0; i < COUNT_OF(yarn_pairs); i++)
        ck_assert_float_eq(rope_frequency(&rope, yarn_pairs[i]), yarns[_i].frequencies[i]);
}

START_TEST(yarn_reaches_as_far_as_it_is_scaled_for)
{
    const struct model_spec spec = parsed(YARN(FROM_4096) ", 'max_position_embeddings': 5000").spec;
    ck_assert(spec.positions == 5000 && spec_longest_context(&spec) == 32768);
}

START_TEST(every_setting_that_changes_a_bit_changes_the_description)
{
    static const char *const changed[] = {
        LLAMA ", 'rope_theta': 10001",
        LLAMA ", 'rms_norm_eps': 1.0001e-6",
        LLAMA ", 'num_key_value_heads': 4",
        LLAMA ", 'mlp_bias': true",
        LLAMA ", 'attention_bias': true",
        LLAMA ", 'tie_word_embeddings': true",
        LLAMA ", 'rope_scaling': {'type': 'linear', 'factor': 2}",
        MISTRAL,
    };
    for (size_t i = 0; i < COUNT_OF(changed); i++)
        ck_assert_msg(!mean_the_same(LLAMA, changed[i]), "%s", changed[i]);
    ck_assert(!mean_the_same(GPT2, GPT2 ", 'scale_attn_weights': false"));
    ck_assert(!mean_the_same(GPT2, GPT2 ", 'scale_attn_by_inverse_layer_idx': true"));
    ck_assert(!mean_the_same(MISTRAL, MISTRAL ", 'layer_types': ['sliding_attention', 'full_attention', "
                                              "'sliding_attention', 'sliding_attention']"));
    ck_assert(mean_the_same(LLAMA, LLAMA ", 'dtype': 'float16', 'attention_dropout': 0.1"));
}

START_TEST(what_transformers_does_not_read_changes_nothing)
{
    ck_assert(mean_the_same(LLAMA, LLAMA ", 'original_max_position_embeddings': -1"));
    ck_assert(mean_the_same("'model_type': 'gpt_oss'", "'model_type': 'gpt_oss', 'hidden_act': 'gelu'"));
}

#define GEMMA3 "'model_type': 'gemma3_text'"
#define GLM "'model_type': 'glm4_moe', 'head_dim': 64"

START_TEST(rope_settings_combine_as_in_transformers)
{
    ck_assert(mean_the_same(GLM ", 'partial_rotary_factor': null", GLM ", 'partial_rotary_factor': 1"));
    ck_assert(!mean_the_same(GLM, GLM ", 'partial_rotary_factor': 1"));
    ck_assert(mean_the_same(
        GEMMA3 ", 'rope_theta': 500, 'rope_scaling': {'rope_type': 'linear', 'factor': 8}",
        GEMMA3 ", 'rope_parameters': {'full_attention': {'rope_type': 'default', 'rope_theta': 500}}, "
               "'rope_scaling': {'rope_type': 'linear', 'factor': 8}"));
}

static const struct {
    const char *served, *given, *message;
} disagreements[] = {
    {LLAMA, MISTRAL ", 'sliding_window': null, 'max_position_embeddings': 2048, 'rms_norm_eps': 0.01",
     "rms_norm_eps: 0.01, but the served model has 1e-06"},
    {LLAMA, QWEN2 ", 'max_position_embeddings': 2048", "model_type: qwen2, but the served model has llama"},
    {GPT2, GPT2 ", 'n_positions': 64", "n_positions: 64, but the served model has 1024"},
};

START_TEST(other_weights_are_refused_for_the_setting_that_differs)
{
    const struct model_config served = parsed(disagreements[_i].served);
    struct model_config given = parsed(disagreements[_i].given);
    struct error err;
    ck_assert(!config_agrees(&given, &served, &err));
    assert_error(&err, disagreements[_i].message);
}

START_TEST(special_ids_are_one_or_a_list)
{
    const struct model_config config = parsed(LLAMA ", 'bos_token_id': 0, 'eos_token_id': [7, 100, 99]");
    ck_assert(config.bos.count == 1 && config.bos.items[0] == 0);
    ck_assert(config.eos.count == 2 && config.eos.items[0] == 7 && config.eos.items[1] == 99);
    ck_assert_uint_eq(parsed(LLAMA ", 'bos_token_id': null").bos.count, 0);
}

static const struct {
    const char *members, *message;
} refusals[] = {
    {SIZES, "model_type: missing"},
    {"'model_type': 'gemma2', 'architectures': ['Gemma2ForCausalLM']", "\"gemma2\" of Gemma2ForCausalLM"},
    {LLAMA ", 'architectures': ['LlamaForTokenClassification']", "LlamaForTokenClassification"},
    {LLAMA ", 'quantization_config': {'quant_method': 'hqq'}", "hqq"},
    {LLAMA ", 'hidden_act': 'gelu'", "hidden_act: \"gelu\""},
    {GPT2 ", 'activation_function': 'gelu'", "activation_function: \"gelu\""},
    {GPT2 ", 'add_cross_attention': true", "add_cross_attention"},
    {LLAMA ", 'per_layer_config': {'1': {'rms_norm_eps': 0.1}}", "per_layer_config"},
    {LLAMA ", 'architectures': ['OwnForCausalLM'], 'auto_map': {}", "OwnForCausalLM"},
    {GPT2 ", 'n_head': 5", "n_head: must divide n_embd"},
    {LLAMA ", 'rope_scaling': {'type': 'dynamic', 'factor': 2}", "rope_scaling: rope_type: \"dynamic\""},
    {LLAMA ", 'rope_parameters': {'rope_type': 'longrope'}", "short_factor: must be a list of 4"},
    {LLAMA ", 'rope_parameters': {'rope_type': 'linear'}", "factor"},
    {LLAMA ", 'rope_parameters': {" LLAMA3_SCALING ", 'high_freq_factor': 0.5}", "high_freq_factor"},
    {LLAMA ", 'rope_parameters': {'full_attention': {}}", "each type of layer"},
    {LLAMA ", 'rope_scaling': 2", "rope_scaling: must be an object"},
    {LLAMA ", 'rope_theta': 0", "rope_theta"},
    {LLAMA ", 'partial_rotary_factor': 0.5, 'rope_scaling': {" LLAMA3_SCALING "}", "partial_rotary_factor"},
    {LLAMA ", 'hidden_size': 0", "hidden_size: must be from 1 to"},
    {LLAMA ", 'vocab_size': 2000000", "vocab_size: must be from 1 to"},
    {LLAMA ", 'num_hidden_layers': -1", "num_hidden_layers"},
    {LLAMA ", 'num_key_value_heads': 3", "num_key_value_heads: must divide"},
    {LLAMA ", 'head_dim': 7", "head_dim: must be even"},
    {LLAMA ", 'num_attention_heads': 4096, 'head_dim': 1024", "wider than the limit"},
    {LLAMA ", 'rms_norm_eps': -1", "rms_norm_eps"},
    {LLAMA ", 'tie_word_embeddings': 'yes'", "tie_word_embeddings"},
    {LLAMA ", 'eos_token_id': ['</s>']", "eos_token_id"},
    {MISTRAL
     ", 'layer_types': ['sliding_attention', 'chunked_attention', 'sliding_attention', 'full_attention']",
     "layer_types: \"chunked_attention\" at layer 1"},
};

START_TEST(what_the_decoder_lacks_is_refused_by_name)
{
    struct model_config config;
    struct error err;
    ck_assert(!parse(refusals[_i].members, &config, &err));
    assert_error(&err, refusals[_i].message);
}

void add_tests(TCase *tests)
{
    tcase_add_test(tests, families_have_the_defaults_of_transformers);
    tcase_add_test(tests, hybrids_have_as_many_weights_as_in_transformers);
    tcase_add_test(tests, windows_apply_to_the_layers_that_have_them);
    tcase_add_test(tests, both_rope_layouts_mean_the_same);
    tcase_add_test(tests, every_setting_that_changes_a_bit_changes_the_description);
    tcase_add_loop_test(tests, yarn_has_the_frequencies_of_transformers, 0, COUNT_OF(yarns));
    tcase_add_test(tests, yarn_reaches_as_far_as_it_is_scaled_for);
    tcase_add_test(tests, what_transformers_does_not_read_changes_nothing);
    tcase_add_test(tests, rope_settings_combine_as_in_transformers);
    tcase_add_loop_test(tests, other_weights_are_refused_for_the_setting_that_differs, 0,
                        COUNT_OF(disagreements));
    tcase_add_test(tests, special_ids_are_one_or_a_list);
    tcase_add_loop_test(tests, what_the_decoder_lacks_is_refused_by_name, 0, COUNT_OF(refusals));
}
