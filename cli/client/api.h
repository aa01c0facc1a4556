/* Short names for the public API's messages, and ways to build them in an arena. */
#pragma once

#include "common/message.h"
#include "lockstep/v1/inference.pb-c.h"

typedef Lockstep__V1__Adapter ApiAdapter;
typedef Lockstep__V1__Candidates ApiCandidates;
typedef Lockstep__V1__Chat ApiChat;
typedef Lockstep__V1__ChatMessage ApiChatMessage;
typedef Lockstep__V1__Classification ApiClassification;
typedef Lockstep__V1__ClassifyResponse ApiClassifyResponse;
typedef Lockstep__V1__Continuation ApiContinuation;
typedef Lockstep__V1__FinishReason ApiFinishReason;
typedef Lockstep__V1__GenerateRequest ApiGenerateRequest;
typedef Lockstep__V1__GenerateResponse ApiGenerateResponse;
typedef Lockstep__V1__GetModelResponse ApiModel;
typedef Lockstep__V1__LogprobOptions ApiLogprobOptions;
typedef Lockstep__V1__Logprobs ApiLogprobs;
typedef Lockstep__V1__Prompt ApiPrompt;
typedef Lockstep__V1__ScoreRequest ApiScoreRequest;
typedef Lockstep__V1__ScoreResponse ApiScoreResponse;
typedef Lockstep__V1__Token ApiToken;
typedef Lockstep__V1__TokenizeRequest ApiTokenizeRequest;
typedef Lockstep__V1__TokenizeResponse ApiTokenizeResponse;
typedef Lockstep__V1__Usage ApiUsage;

#define API_NEW(arena, name) message_create(&lockstep__v1__##name##__descriptor, arena)

/* Sets a field that the schema calls optional. */
#define API_SET(message, field, value)  \
    ((message)->field = (value),        \
     (message)->field##_presence_case = \
         protobuf_c_message_descriptor_get_field_by_name((message)->base.descriptor, #field)->id)

static inline size_t api_expert_count(const ApiToken *token)
{
    return token->routed_experts.len / sizeof(uint16_t);
}

static inline uint32_t api_expert(const ApiToken *token, size_t index)
{
    const uint8_t *bytes = token->routed_experts.data + index * sizeof(uint16_t);
    return bytes[0] | (uint32_t)bytes[1] << 8;
}

/* All of these borrow their text or ids. */
ApiPrompt *api_text_prompt(struct arena *arena, struct span text);
ApiPrompt *api_id_prompt(struct arena *arena, const uint32_t *ids, size_t count);
ApiContinuation *api_text_continuation(struct arena *arena, struct span text);
ApiContinuation *api_id_continuation(struct arena *arena, const uint32_t *ids, size_t count);

/* With `sampling` and `stopping` present, at their defaults. */
ApiGenerateRequest *api_generate_request(struct arena *arena, ApiPrompt *prompt);

/* With one item, or none if `continuation` is NULL. */
ApiScoreRequest *api_score_request(struct arena *arena, ApiPrompt *prompt, ApiContinuation *continuation);

/* Raw logprobs, with the pieces of `top` alternatives. */
ApiLogprobOptions *api_logprob_options(struct arena *arena, uint32_t top);
