/* The parameters of a completion or a chat completion, but for its prompts and seeds. */
#pragma once

#include "common/report.h"
#include "common/settings.h"
#include "router/http/fields.h"
#include "router/request/served_model.h"

/* How many alternatives to list, if any logprobs are wanted at all. */
struct alternatives {
    bool wanted;
    uint32_t count;
    bool are_selected; /* They are the ids of logprob_token_ids. */
};

/* What the reply shows. The engine needs none of it. */
struct presentation {
    bool is_chat, stream, echo;
    bool is_tokens; /* A completion in the form of /inference/v1/generate: ids, and no text. */
    bool stream_usage, running_usage; /* In a last event, and in every event. */
    bool token_ids, names_by_id, routed_experts;
    bool hides_reasoning;
    bool has_structured_outputs; /* That member gave the constraint, so errors name it. */
    struct alternatives logprobs, prompt_logprobs;
};

/* Whether the prompt's ids and logprobs are at the top of the reply, and not in each choice. */
static inline bool shows_prompt_once(const struct presentation *shown)
{
    return shown->is_chat || shown->is_tokens;
}

static inline bool shows_output_ids(const struct presentation *shown)
{
    return shown->token_ids || shown->is_tokens;
}

/* As `logprobs_mode` spells it. */
const char *logprobs_mode_name(enum report_mode mode);

/* Returns a request whose prompt is still of no kind or an empty chat, in `arena`. */
Lockstep__V1__GenerateRequest *read_parameters(struct json_object *body, const struct served_model *model,
                                               const struct settings *settings, struct presentation *shown,
                                               struct arena *arena, struct error *err);
