/* Checks the API's messages. HTTP fills the same messages, so that the two cannot drift apart.
 *
 * An error begins with the path of the field, such as "sampling.top_p: ". These functions tokenize,
 * which can take long: call them from the task pool. */
#pragma once

#include "lockstep/v1/inference.pb-c.h"
#include "router/request/request.h"
#include "router/request/served_model.h"

/* What LiteLLM and others look for in an error, to learn that they should shorten the prompt. */
#define CONTEXT_EXCEEDED "This model's maximum context length is"

/* The caller owns the result, which borrows nothing from `message`. */
struct request *validate_generate(const struct served_model *model,
                                  const Lockstep__V1__GenerateRequest *message, struct error *err);
struct request *validate_score(const struct served_model *model, const Lockstep__V1__ScoreRequest *message,
                               struct error *err);

/* The two halves of validate_generate, for `count` messages that differ only in their prompts and seeds. The
 * first reads the rest into a request that cannot run. The caller may destroy that as soon as it has made
 * the others from it. `bare` is as in TokenizeRequest. */
struct request *validate_batch(const struct served_model *model, const Lockstep__V1__GenerateRequest *message,
                               uint32_t count, struct error *err);
struct request *validate_in_batch(const struct served_model *model, struct request *shared,
                                  const Lockstep__V1__GenerateRequest *message, bool bare, struct error *err);

struct tokenized {
    struct id_list ids;
    struct chat_time chat_time;
    bool was_cut;
    bool is_agentic;                   /* See conversation_is_agentic. */
    uint32_t generation_prompt_tokens; /* As in a request. */
};

/* These two check and answer at once, in `out`, which is zeroed. The caller frees what it holds. */
bool answer_tokenize(const struct served_model *model, const Lockstep__V1__TokenizeRequest *message,
                     struct tokenized *out, struct error *err);
bool answer_detokenize(const struct served_model *model, const Lockstep__V1__DetokenizeRequest *message,
                       struct buffer *out, struct error *err);

/* Accepts the model's name, an adapter's, or none. */
bool validate_model_name(const struct served_model *model, struct span name, struct error *err);

uint32_t most_top_logprobs(const struct served_model *model);
