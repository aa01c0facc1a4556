/* Spells choices in JSON. A choice's lists grow as chunks come, and are written out after each chunk
 * when streaming and otherwise at the end, so the two kinds of reply cannot differ. */
#pragma once

#include "router/http/experts_json.h"
#include "router/http/logprobs_json.h"

/* Each holds the items of a JSON list, without its brackets. */
enum list {
    LIST_TOKENS, /* A completion's logprobs: these five. */
    LIST_VALUES,
    LIST_ALTERNATIVES,
    LIST_OFFSETS,
    LIST_ALLOWED_MASSES,
    LIST_CONTENT, /* A chat's logprobs: these two. A reply of tokens has the first. */
    LIST_REASONING,
    LIST_CALLS,
    LIST_IDS,
    LIST_COUNT,
};

/* What has not been written out yet. A zeroed one is empty. */
struct choice_json {
    struct buffer text, reasoning;
    struct rope lists[LIST_COUNT];
    struct experts_json experts;
    enum finish_reason finish_reason;
    bool written;

    /* Writing leaves these. */
    struct rope undecided; /* The logprobs of the last tokens, which wait to learn their list. */
    uint32_t undecided_tokens, reasoning_tokens, call_count;
    uint32_t written_positions; /* Of its experts. */
    bool has_text;
};

struct prompt_json {
    struct ids ids;
    size_t characters;
    size_t *offsets;             /* [ids.count], in characters; only with echo. */
    struct choice_json echo;     /* What each choice begins with. */
    struct rope logprobs;        /* The items of prompt_logprobs. */
    struct rope id_list;         /* All of prompt_token_ids. */
    uint32_t copies_left;        /* The last one takes these three, and leaves them empty. */
    struct experts_json experts; /* What each choice's array begins with, in a chat too. */
    uint32_t expert_copies_left; /* The last one takes it. */
};

/* How often a reply holds a prompt's JSON. Its experts are the exception: every choice has those. */
static inline uint32_t prompt_json_copies(const struct presentation *shown, uint32_t choices)
{
    return shows_prompt_once(shown) ? 1 : choices;
}

/* `given` is the prompt's text, or has no data if it came as ids. */
void prompt_json_init(struct prompt_json *prompt, const struct writer *writer, struct ids ids,
                      struct span given, uint32_t choices);
void prompt_json_add(struct prompt_json *prompt, const struct writer *writer, const struct chunk *chunk);
void prompt_json_free(struct prompt_json *prompt);

/* The size of one copy so far, without the experts, and the memory that it holds besides. */
size_t prompt_json_bytes(const struct prompt_json *prompt);
size_t prompt_json_other_bytes(const struct prompt_json *prompt);

/* Appends the members that describe the prompt, each after a comma. That uses up a copy. */
void prompt_json_write(struct prompt_json *prompt, const struct writer *writer, struct rope *out);

void choice_json_add(struct choice_json *choice, const struct prompt_json *prompt,
                     const struct writer *writer, const struct chunk *chunk);
size_t choice_json_bytes(const struct choice_json *choice);
void choice_json_free(struct choice_json *choice);

/* Appends an item of "choices", and empties the choice of it. A completion's first holds a copy of the
 * prompt. */
void choice_json_write(struct choice_json *choice, struct prompt_json *prompt, const struct writer *writer,
                       size_t index, struct rope *out);

/* The memory that writing it now would add, at most. */
size_t choice_json_copied_bytes(const struct choice_json *choice, const struct prompt_json *prompt);

/* In the units of turn.h: the work of writing a choice now, and of adding a chunk to a choice or a prompt. */
size_t choice_json_work(const struct choice_json *choice, const struct prompt_json *prompt);
size_t chunk_json_work(const struct writer *writer, const struct chunk *chunk);
