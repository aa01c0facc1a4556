#include "router/text/post_processor.h"

enum { MAX_IDS_ON_A_SIDE = 64 };

static bool add_id(struct id_list *side, const struct json_object *value, uint32_t id_end,
                   struct loading *loading)
{
    const int64_t id = json_object_is_type(value, json_type_int) ? json_object_get_int64(value) : -1;
    if (id < 0 || id >= id_end) return error_set(loading->err, ERROR_INVALID, "an id that no token has");
    if (side->count == MAX_IDS_ON_A_SIDE)
        return error_set(loading->err, ERROR_UNSUPPORTED, "adds more tokens than the limit of %d",
                         MAX_IDS_ON_A_SIDE);
    id_list_push(side, (uint32_t)id);
    digest_number(loading, (uint64_t)id);
    return true;
}

static bool add_special(struct id_list *side, const struct json_object *step, const char *name,
                        uint32_t id_end, struct loading *loading)
{
    const struct json_object *token = json_member(json_member(step, "special_tokens"), name);
    const struct json_object *ids = load_array(loading, token, "ids");
    bool ok = ids != NULL;
    for (size_t i = 0; ok && i < json_object_array_length(ids); i++)
        ok = add_id(side, json_object_array_get_idx(ids, i), id_end, loading);
    return ok || error_prefix(loading->err, "special_tokens: %.80s", name);
}

/* BERT's and RoBERTa's "cls" and "sep" are each a spelling and its id. */
static bool add_pair(struct id_list *side, const struct json_object *step, const char *name, uint32_t id_end,
                     struct loading *loading)
{
    const struct json_object *pair = load_array(loading, step, name);
    return (pair && add_id(side, json_object_array_get_idx(pair, 1), id_end, loading)) ||
           error_prefix(loading->err, "%s", json_span(json_member(step, "type")).data);
}

static bool load_template(struct post_processor *processor, const struct json_object *step, uint32_t id_end,
                          struct loading *loading)
{
    const struct json_object *items = load_array(loading, step, "single");
    if (!items) return false;
    size_t texts = 0;
    for (size_t i = 0; i < json_object_array_length(items); i++) {
        const struct json_object *item = json_object_array_get_idx(items, i);
        const struct span name = json_span(json_member(json_member(item, "SpecialToken"), "id"));
        if (json_member(item, "Sequence"))
            texts++;
        else if (!add_special(texts ? &processor->after : &processor->before, step, name.data, id_end,
                              loading))
            return false;
    }
    digest_number(loading, processor->before.count);
    return texts == 1 ||
           error_set(loading->err, ERROR_UNSUPPORTED, "single: must hold the text exactly once");
}

bool post_processor_load(struct post_processor *processor, struct json_object *section, uint32_t id_end,
                         struct loading *loading)
{
    struct step_list list;
    if (!load_steps(loading, section, "processors", &list)) return false;
    bool has_template = false;
    for (size_t i = 0; i < list.count; i++) {
        if (step_is(list.steps[i], "ByteLevel")) continue; /* It changes offsets, never ids. */
        const struct json_object *step = list.steps[i];
        const bool is_bert = step_is(step, "BertProcessing") || step_is(step, "RobertaProcessing");
        if (has_template || !(is_bert || step_is(step, "TemplateProcessing")))
            return refuse_step(loading, step,
                               "ByteLevel and one TemplateProcessing, BertProcessing or RobertaProcessing");
        if (is_bert ? !add_pair(&processor->before, step, "cls", id_end, loading) ||
                          !add_pair(&processor->after, step, "sep", id_end, loading)
                    : !load_template(processor, step, id_end, loading))
            return false;
        has_template = true;
    }
    return true;
}

void post_processor_free(struct post_processor *processor)
{
    id_list_free(&processor->before);
    id_list_free(&processor->after);
}
