/* Checks of the messages that several calls share, for validate.c and classify.c. Each error begins with
 * `path`, or with the path that the field has in every call. */
#pragma once

#include "router/request/validate.h"

bool check_utf8(struct span text, const char *path, struct error *err);

bool check_ids(const struct served_model *model, const uint32_t *ids, size_t count, const char *path,
               struct error *err);

/* Checks at most `most` ids, and copies them into the arena. */
bool read_ids(const struct served_model *model, const uint32_t *ids, size_t count, size_t most,
              const char *path, struct arena *arena, struct ids *out, struct error *err);

/* What a request runs on. */
struct target_fields {
    struct span model, fingerprint, cache_salt;
    int64_t priority;
};

#define TARGET_FIELDS(message)                                                                    \
    ((struct target_fields){message_span((message)->model), message_span((message)->fingerprint), \
                            message_span((message)->cache_salt), (message)->priority})

bool read_target(const struct served_model *model, struct target_fields fields, struct request *request,
                 struct error *err);

struct prompt_options {
    bool bare;              /* As in TokenizeRequest. */
    bool must_fit;          /* The context. */
    uint32_t output_tokens; /* What a truncate_prompt_tokens of -1 leaves room for. */
    struct span tools_json; /* For a chat. */
};

/* For read_prompt. */
bool read_chat(const struct served_model *model, const Lockstep__V1__Chat *chat,
               struct encode_options options, struct span tools_json, struct tokenized *out,
               struct error *err);

/* Fills `out`, which is zeroed. The caller frees its ids, after a failure too. */
bool read_prompt(const struct served_model *model, const Lockstep__V1__Prompt *prompt,
                 struct prompt_options options, struct tokenized *out, struct error *err);

/* The same for a request, whose prompt must fit the context. Its tools come first. */
bool read_fitting_prompt(const struct served_model *model, const Lockstep__V1__Prompt *prompt,
                         struct prompt_options options, struct request *request, struct error *err);

/* The message may be NULL. `list_json` gets the list that a template sees, in the arena, unless it is empty.
 */
bool read_tools(const Lockstep__V1__Tools *message, struct tools *tools, struct span *list_json,
                struct arena *arena, struct error *err);

/* One to `most` tokens, in the arena. */
bool read_continuation(const struct served_model *model, const Lockstep__V1__Continuation *continuation,
                       uint32_t most, const char *path, struct arena *arena, struct ids *out,
                       struct error *err);

/* These fill their part of a request, in this order, and need no prompt. The message may be NULL. */
bool read_sampling(const struct served_model *model, const Lockstep__V1__Sampling *message,
                   struct request *request, struct error *err);
bool read_stopping(const struct served_model *model, const Lockstep__V1__Stopping *message,
                   struct request *request, struct error *err);
bool read_logprobs(const struct served_model *model, const Lockstep__V1__LogprobOptions *message,
                   struct request *request, struct error *err);
bool read_routed_experts(const struct served_model *model, bool wanted, uint32_t prompt_start,
                         struct request *request, struct error *err);
bool read_removed_tokens(const struct served_model *model, const Lockstep__V1__Sampling *message,
                         struct request *request, struct error *err);
bool read_constraint(const Lockstep__V1__Constraint *message, struct request *request, struct error *err);

/* These complete those parts once the request has its prompt. The second may wait for the compiler. */
bool fit_options_to_prompt(const struct served_model *model, const Lockstep__V1__LogprobOptions *logprobs,
                           struct request *request, struct error *err);
bool compile_grammar(const struct served_model *model, struct request *request, struct error *err);

/* Whether the request's grammar, if it has one, lets an output begin with these. */
bool check_grammar_allows(const struct request *request, struct ids tokens, const char *path,
                          struct error *err);
