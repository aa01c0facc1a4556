#include "router/request/classify.h"

#include <stdio.h>

#include "common/memory.h"
#include "common/message.h"
#include "common/numbers.h"
#include "kernels/math/elementary.h"
#include "router/request/fields.h"

static bool check_size(const struct served_model *model, size_t prompts, struct error *err)
{
    const uint32_t labels = model->classifier.labels;
    if (labels == 0)
        return error_set(err, ERROR_PRECONDITION,
                         "model: it generates text; only a ...ForSequenceClassification model classifies");
    const size_t most = MIN((size_t)MAX_CLASSIFIED_PROMPTS, MAX_CLASSIFIED_SCORES / labels);
    return (prompts >= 1 && prompts <= most) ||
           error_set(err, ERROR_INVALID, "prompts: %zu prompts, but there must be 1 to %zu", prompts, most);
}

static bool read_all_but_prompts(const struct served_model *model,
                                 const Lockstep__V1__ClassifyRequest *message, struct request *shared,
                                 struct error *err)
{
    static const uint32_t first_label = 0;
    static const struct branch branch = {.known = {&first_label, 1}};
    shared->scoring = shared->classifying = true;
    shared->branches = &branch;
    shared->branch_count = shared->returned_count = 1;
    shared->logprobs = (struct logprob_options){
        .wanted = true, .mode = REPORT_RAW_LOGITS, .shape.whole = model->classifier.labels};
    return read_target(model, TARGET_FIELDS(message), shared, err) &&
           check_size(model, message->n_prompts, err) && read_sampling(model, NULL, shared, err) &&
           read_tools(message->tools, &shared->tools, &shared->tools_json, &shared->arena, err);
}

struct request *validate_classify(const struct served_model *model,
                                  const Lockstep__V1__ClassifyRequest *message, struct error *err)
{
    struct request *shared = NEW(struct request);
    if (!read_all_but_prompts(model, message, shared, err)) {
        request_destroy(shared);
        return NULL;
    }
    shared->shared_bytes = DIVIDE_UP(shared->arena.used_bytes, message->n_prompts);
    return shared;
}

/* transformers reads the last token that is no padding, or else the first. No later one can change it. */
static void drop_padding(struct ids *prompt, uint32_t pad_id)
{
    while (prompt->count > 1 && prompt->ids[prompt->count - 1] == pad_id) prompt->count--;
}

struct request *validate_classified_prompt(const struct served_model *model, struct request *shared,
                                           const Lockstep__V1__ClassifyRequest *message, size_t index,
                                           uint32_t *given_tokens, struct error *err)
{
    const Lockstep__V1__Prompt *prompt = message->prompts[index];
    const bool is_chat = prompt->kind_case == LOCKSTEP__V1__PROMPT__KIND_CHAT;
    const struct prompt_options options = {.bare = message->bare_presence_case ? message->bare : is_chat};
    struct request *request = request_borrow(shared);
    if (!read_fitting_prompt(model, prompt, options, request, err)) {
        request_destroy(request);
        return NULL;
    }
    *given_tokens = request->prompt.count;
    drop_padding(&request->prompt, model->classifier.pad_id);
    request->logprobs.prompt_from = request->logprobs.numbers_from = request->prompt.count;
    return request;
}

struct span label_name(const struct served_model *model, uint32_t label, struct arena *arena)
{
    char text[32];
    snprintf(text, sizeof text, "%u", label);
    const struct span given = json_span(json_member(model->label_names, text));
    if (given.size) return given;
    snprintf(text, sizeof text, "LABEL_%u", label);
    return arena_copy(arena, span_of(text));
}

static void softmax(const float *logits, uint32_t count, float *out)
{
    float top = logits[0];
    double total = 0;
    for (uint32_t i = 0; i < count; i++) top = MAX(top, logits[i]);
    for (uint32_t i = 0; i < count; i++) out[i] = math_exp(logits[i] - top);
    for (uint32_t i = 0; i < count; i++) total += out[i];
    for (uint32_t i = 0; i < count; i++) out[i] = (float)(out[i] / total);
}

void label_probabilities(struct classifier classifier, const float *logits, float *probabilities)
{
    if (classifier.activation == LABELS_SOFTMAX) {
        softmax(logits, classifier.labels, probabilities);
        return;
    }
    for (uint32_t i = 0; i < classifier.labels; i++)
        probabilities[i] = classifier.activation == LABELS_SIGMOID ? math_sigmoid(logits[i]) : logits[i];
}
