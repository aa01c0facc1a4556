#include "worker/model/config/wrapper.h"

#include <fnmatch.h>

#include "common/numbers.h"
#include "worker/model/config/classifier.h"

struct wrapper {
    const char *model_type, *class, *text_type;
    const char *text_class;   /* As which transformers also loads such a folder; or NULL. */
    bool takes_any_text_type; /* Otherwise text_config's own model_type is not read. */
    bool ties_head;           /* By default. One that does not still ties it if its text part does. */
    bool adjusts_logits;      /* As its text part would. Otherwise its head is a bare matrix. */
};

static const struct wrapper wrappers[] = {
    {"gemma3", "Gemma3ForConditionalGeneration", "gemma3_text", .ties_head = true},
    {"gemma4", "Gemma4ForConditionalGeneration", "gemma4_text", .adjusts_logits = true, .ties_head = true},
    {"mistral3", "Mistral3ForConditionalGeneration", "mistral", .takes_any_text_type = true,
     .ties_head = true},
    {"llava", "LlavaForConditionalGeneration", "llama", .takes_any_text_type = true},
    {"qwen3_5", "Qwen3_5ForConditionalGeneration", "qwen3_5_text", .text_class = "Qwen3_5ForCausalLM"},
    {"qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe_text",
     .text_class = "Qwen3_5MoeForCausalLM"},
};

const struct wrapper *wrapper_find(struct span model_type)
{
    for (const struct wrapper *wrapper = wrappers; wrapper < wrappers + COUNT_OF(wrappers); wrapper++)
        if (span_is(model_type, wrapper->model_type)) return wrapper;
    return NULL;
}

bool wrapper_check(const struct wrapper *wrapper, const struct json_object *config, struct error *err)
{
    const struct span class = config_class(config);
    /* As for a family, a trainer's name for it passes, but not a class with code of its own. */
    const bool is_renamed = fnmatch("*ForConditionalGeneration", class.size ? class.data : "", 0) == 0 &&
                            !json_member(config, "auto_map");
    const bool is_own =
        span_is(class, wrapper->class) || (wrapper->text_class && span_is(class, wrapper->text_class));
    if (class.size && !is_own && !is_renamed && !is_classifier(config))
        return error_set(err, ERROR_UNSUPPORTED, "architectures: \"%.*s\" is not supported, only %s",
                         SPAN_EXCERPT(class), wrapper->class);
    return json_object_is_type(json_member(config, "text_config"), json_type_object) ||
           error_set(err, ERROR_INVALID, "text_config: must be an object, since model_type is %s",
                     wrapper->model_type);
}

struct span wrapper_text_type(const struct wrapper *wrapper, const struct json_object *text_config)
{
    const struct span given = json_span(json_member(text_config, "model_type"));
    return wrapper->takes_any_text_type && given.size ? given : span_of(wrapper->text_type);
}

bool wrapper_settle_head(const struct wrapper *wrapper, const struct json_object *config,
                         struct model_spec *spec, struct error *err)
{
    bool own = wrapper->ties_head;
    if (!json_get_bool(config, "tie_word_embeddings", &own, err)) return false;
    spec->tied_head = own || (!wrapper->ties_head && spec->tied_head);
    if (!wrapper->adjusts_logits) spec->logit_factor = spec->logit_cap = 0;
    return true;
}
