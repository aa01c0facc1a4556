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
    bool stream_usage, running_usage; /* In a last event, and in every event. */
    bool token_ids, names_by_id, routed_experts;
    bool hides_reasoning;
    bool has_structured_outputs; /* That member gave the constraint, so errors name it. */
    struct alternatives logprobs, prompt_logprobs;
};

/* Returns a request whose prompt is still of no kind or an empty chat, in `arena`. */
Lockstep__V1__GenerateRequest *read_parameters(struct json_object *body, const struct served_model *model,
                                               const struct settings *settings, struct presentation *shown,
                                               struct arena *arena, struct error *err);
