#include "worker/peft/options.h"

#include "common/numbers.h"

static const char merge_advice[] = "serve the model that merge_and_unload() gives";

static const char *const accepted[] = {
    /* Read here or in config.c. */
    "peft_type", "bias", "init_lora_weights", "r", "lora_alpha", "use_rslora", "rank_pattern",
    "alpha_pattern", "target_modules", "exclude_modules", "target_parameters", "layers_to_transform",
    "layers_pattern",
    /* Labels. */
    "auto_mapping", "base_model_name_or_path", "revision", "task_type", "peft_version",
    /* For training alone, or for an option that is checked itself. */
    "inference_mode", "lora_dropout", "runtime_config", "megatron_core", "qalora_group_size", "eva_config",
    "loftq_config", "corda_config", "astra_config", "lora_ga_config",
    /* The factors lie the same way with and without it. */
    "fan_in_fan_out",
    /* If it has any effect, the embedding gets tensors, which are refused. */
    "ensure_weight_tying", NULL};

static const struct {
    const char *option, *meaning;
} refused[] = {
    {"use_dora", "DoRA"},
    {"modules_to_save", "training whole modules"},
    {"lora_bias", "a bias on lora_B"},
    {"trainable_token_indices", "training the embeddings of tokens"},
    {"layer_replication", "repeating layers"},
    {"use_qalora", "QA-LoRA"},
    {"use_bdlora", "block-diagonal LoRA"},
    {"velora_config", "VeLoRA"},
    {"monteclora_config", "MonteCLoRA"},
    {"kasa_config", "KaSA"},
    {"megatron_config", "an adapter on Megatron's layers"},
};

/* These cannot be merged either. */
static const char *const refused_for_good[] = {"alora_invocation_tokens", "arrow_config", NULL};

static const char *const starts_that_keep_the_base[] = {"gaussian", "eva",  "orthogonal",
                                                        "mica",     "nora", NULL};

static bool is_among(const char *word, const char *const *words)
{
    while (*words && strcasecmp(*words, word) != 0) words++;
    return *words != NULL;
}

bool peft_option_is_on(struct json_object *value)
{
    if (json_object_is_type(value, json_type_array)) return json_object_array_length(value) > 0;
    if (json_object_is_type(value, json_type_object)) return json_object_object_length(value) > 0;
    return json_object_get_boolean(value);
}

static bool check_option(const char *option, struct json_object *value, struct error *err)
{
    if (!peft_option_is_on(value) || is_among(option, accepted)) return true;
    for (size_t i = 0; i < COUNT_OF(refused); i++)
        if (strcmp(option, refused[i].option) == 0)
            return error_set(err, ERROR_UNSUPPORTED, "%s: %s is not supported; %s", option,
                             refused[i].meaning, merge_advice);
    if (is_among(option, refused_for_good))
        return error_set(err, ERROR_UNSUPPORTED, "%s: an adapter that varies by token is not supported",
                         option);
    return error_set(err, ERROR_UNSUPPORTED,
                     "%.100s: an unknown option is switched on; remove it if it does not change the outputs",
                     option);
}

static bool check_start(struct json_object *start, struct error *err)
{
    if (!json_object_is_type(start, json_type_string) ||
        is_among(json_object_get_string(start), starts_that_keep_the_base))
        return true;
    return error_set(
        err, ERROR_UNSUPPORTED,
        "init_lora_weights: \"%.*s\" is not supported, as it may change the base's weights; save "
        "the adapter with path_initial_model_for_weight_conversion, or set this to true if the "
        "served weights are the changed ones",
        SPAN_EXCERPT(json_span(start)));
}

bool peft_options_check(const struct json_object *config, struct error *err)
{
    struct span type = {0}, bias = span_of("none");
    if (!json_get_span(config, "peft_type", &type, err)) return false;
    if (!type.size) return error_set(err, ERROR_INVALID, "peft_type: missing");
    if (!span_is(type, "LORA"))
        return error_set(err, ERROR_UNSUPPORTED, "peft_type: \"%.*s\" is not supported, only LORA",
                         SPAN_EXCERPT(type));
    if (!json_get_span(config, "bias", &bias, err)) return false;
    if (!span_is(bias, "none"))
        return error_set(err, ERROR_UNSUPPORTED, "bias: \"%.*s\" is not supported, only none; %s",
                         SPAN_EXCERPT(bias), merge_advice);
    json_object_object_foreach(config, option, value)
        if (!check_option(option, value, err)) return false;
    return check_start(json_member(config, "init_lora_weights"), err);
}
