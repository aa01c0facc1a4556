/* A request that has been checked, and that the rest of the router trusts. Generating and scoring,
 * over gRPC or HTTP, all end in this type. It does not change once submitted. */
#pragma once

#include <stdatomic.h>

#include "common/arena.h"
#include "common/buffer.h"
#include "common/report.h"
#include "common/sampling.h"
#include "router/grammar/grammar.h"
#include "router/output/tools.h"
#include "router/request/origin.h"

/* docs/api.md lists these, with those of common/bounds.h. */
enum {
    MAX_REQUEST_BYTES = 64 << 20,
    /* With its framing. A request is cut off here, if its size could not be told sooner. */
    MAX_TRANSPORT_BYTES = 80 << 20,
    MAX_CHOICES = 128,
    MAX_SCORE_ITEMS = 16384,
    MAX_STOP_STRINGS = 64,
    MAX_STOP_STRING_BYTES = 1024,
    MAX_CHAT_MESSAGES = 16384,
    MAX_TOOLS = 1024,
    MAX_TOOL_NAME_BYTES = 128,
    MAX_TOOLS_BYTES = 4 << 20, /* Of all their definitions. */
    MAX_CONSTRAINT_BYTES = 1 << 20,
    MAX_CONSTRAINT_CHOICES = 16384,
    MAX_CACHE_SALT_BYTES = 1024,
    MAX_PREDICTION_TOKENS = 1 << 18,
    MAX_BEST_OF_BYTES = 256 << 20, /* Of the rows that best_of holds back until all choices end. */
};

/* Ids that something else owns. */
struct ids {
    const uint32_t *ids;
    uint32_t count;
};

struct stop_string {
    struct span text;
    /* [text.size + 1]: for each prefix, the size of the longest shorter one that it ends with. */
    const uint16_t *borders;
};

struct stop_rules {
    uint32_t max_tokens; /* Already cut to the room that the context leaves. */
    uint32_t min_tokens; /* No stop string counts within this many tokens. */
    struct ids eos_ids;  /* Empty with ignore_eos. */
    struct ids token_ids;
    const struct stop_string *strings;
    uint32_t string_count;
    bool include_match, shows_special_tokens;
    bool breaks_at_skipped; /* In a parsed output such a token may be a marker, so no character spans it. */
};

struct logprob_options {
    bool wanted; /* By the client. best_of needs numbers even if it is not. */
    enum report_mode mode;
    struct report_shape shape;
    const uint32_t *selected_ids; /* [shape.selected] */
    bool pieces;
    uint32_t prompt_from; /* The first prompt position to report; the prompt's length for none. */
    /* No earlier than that: the first whose numbers are wanted. The rows between are valid, and hold only
     * routed experts, so they need no logits. */
    uint32_t numbers_from;
    uint32_t routed_start; /* With shape.routed: tokens after this position come with experts. */
};

/* One continuation of the prompt: a choice to generate or an item to score. */
struct branch {
    uint32_t index;
    struct ids known;               /* An item's tokens, or the tokens that a choice resumes after. */
    const struct ids *selected_ids; /* NULL, or one list for each known token of an item. */
};

struct chat_time {
    bool is_chat;
    int64_t unix_seconds; /* What the template saw. */
};

struct constraint {
    const char *kind;   /* Its field of the API's Constraint; NULL for none. */
    struct span format; /* Of the text, as for grammars_compile. */
};

struct request {
    struct arena arena;     /* Owns all that the request points to, but for what `shared` owns. */
    struct request *shared; /* NULL, or what the requests of a batch have in common. */
    size_t shared_bytes;    /* This request's part of that. */
    atomic_uint borrowers;  /* Of a shared one: all who hold it, less one. */
    struct origin origin;   /* Set when it is submitted. */
    int64_t priority;       /* Lower runs first, among the requests of its caller. */
    bool scoring;
    bool classifying; /* A kind of scoring; see classify.h. */
    struct ids prompt;
    bool prompt_was_cut;
    bool prompt_is_agentic;            /* See conversation_is_agentic. */
    uint32_t generation_prompt_tokens; /* The last of a chat's. Counted only for a model that has states. */
    uint32_t unshared_tokens;          /* See request_lead. */
    uint32_t follower_count;           /* Likewise, as are the next two. */
    uint64_t follower_tokens;          /* Of their prompts. */
    bool follows;
    struct chat_time chat_time;
    struct span model_name; /* The adapter's, or else the served model's. A reply repeats it. */
    struct span cache_salt;
    struct span fingerprint; /* The one that it demands, or empty. The engine has the last word on it. */

    const struct branch *branches; /* None if only the prompt is scored. */
    uint32_t branch_count;
    uint32_t returned_count; /* Below branch_count with best_of. */

    uint64_t seed;
    struct sampling sampling;
    struct ids bias_ids;
    const float *bias_values;
    struct ids ending_ids;              /* The ids of both of the stop rules' lists. */
    struct ids allowed_mask, bad_words; /* As in common/sampling.h. */
    struct stop_rules stop;
    struct logprob_options logprobs;

    struct grammar *grammar;      /* NULL, or what every branch's output must match. The request holds it. */
    struct grammar *call_grammar; /* Its part that has calls, if an answer could pass for one. */
    struct constraint constraint;
    struct tools tools;
    struct span tools_json; /* Empty, or the list of their definitions. */
    bool parses_output;

    uint32_t max_draft_tokens;
    struct ids prediction;
    const struct text_index *prediction_index; /* It is large, so a batch has just one. */
};

static inline bool ids_contain(struct ids list, uint32_t id)
{
    for (uint32_t i = 0; i < list.count; i++)
        if (list.ids[i] == id) return true;
    return false;
}

struct ids ids_copy(const uint32_t *ids, size_t count, struct arena *arena);

/* Also puts the caller into the salt, so that no two callers share a cached prefix. Call it once. */
void request_set_origin(struct request *request, const struct origin *origin);

/* For the first request of a batch, and each of the others: raises `unshared_tokens` to those at the end of
 * its prompt that the other cannot take from it. It may be running before the others have been submitted.
 * It also answers for the other before the caller's limits, so that a batch passes them whole or not at all.
 */
void request_lead(struct request *first, struct request *other);

/* A copy that borrows all that `shared` points to, and keeps that alive. */
struct request *request_borrow(struct request *shared);

static inline size_t request_bytes(const struct request *request)
{
    return request->arena.used_bytes + request->shared_bytes;
}

/* Any thread. */
void request_destroy(struct request *request);

/* The ids selected for the token at `position`, in the prompt or in branch `number`. */
static inline struct ids request_selected_ids(const struct request *request, uint32_t number,
                                              uint32_t position)
{
    if (position >= request->prompt.count && request->branches[number].selected_ids)
        return request->branches[number].selected_ids[position - request->prompt.count];
    return (struct ids){request->logprobs.selected_ids, request->logprobs.shape.selected};
}
