/* Spells one token's numbers in JSON, in the forms of a chat, a completion, a reply of tokens and
 * prompt_logprobs. */
#pragma once

#include "router/http/parameters.h"
#include "router/http/rope.h"
#include "router/http/token_names.h"
#include "router/request/chunk.h"

struct writer {
    struct presentation shown;
    const struct served_model *model;
    const struct token_names *names;

    /* As all of the reply's requests have them: */
    struct span model_name; /* It is the first one's, and lives as long as its stream. */
    uint32_t routed_start;
    bool parses_output, may_call, has_grammar;
};

/* For the replies to requests that differ from this one only in their prompts and seeds. */
struct writer writer_for(const struct request *request, struct presentation shown,
                         const struct served_model *model, const struct token_names *names);

/* Appends a token's entry, as a chat has it, to the items of a list. */
void add_chat_logprobs(struct rope *list, const struct writer *writer, const struct chunk_token *token);

/* The same, as a reply of tokens has it. */
void add_id_logprobs(struct rope *list, const struct writer *writer, const struct chunk_token *token);

/* The same, as prompt_logprobs has it. */
void add_prompt_logprobs(struct rope *list, const struct writer *writer, const struct chunk_token *token);

/* The parts of a completion's entry, which lie in separate lists. */
void write_token_name(const struct writer *writer, uint32_t id, struct buffer *out);
void write_logprob(struct buffer *out, float value);
void write_completion_alternatives(const struct writer *writer, const struct chunk_token *token,
                                   struct buffer *out);
