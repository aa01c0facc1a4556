/* A piece of a reply: consecutive tokens of the prompt or of one branch. */
#pragma once

#include "router/output/parser.h"
#include "router/request/request.h"

/* With this much waiting for its reader, a request is paused until the reader has taken half. */
enum { FULL_STREAM_BYTES = 512 << 10 };

enum finish_reason {
    FINISH_NONE,
    FINISH_LENGTH,
    FINISH_END_OF_SEQUENCE,
    FINISH_STOP_TOKEN,
    FINISH_STOP_STRING,
    FINISH_TOOL_CALLS,
};

struct usage {
    uint32_t prompt_tokens, completion_tokens, reasoning_tokens;
    uint32_t cached_prompt_tokens, drafted_tokens, accepted_draft_tokens;
};

/* How much of a chunk's text, reasoning and calls its tokens have released, up to and with one of them. */
struct released {
    uint32_t text_bytes, reasoning_bytes, calls;
};

struct chunk_token {
    uint32_t id, position;
    const struct report_row *row; /* NULL if the client wants no logprobs here, and at position 0. */
    struct report_shape shape;    /* Of that row, which ends before the experts. */
    const uint16_t *experts;      /* NULL, or those of the position before, as in common/report.h. */
    const uint32_t *selected_ids; /* [shape.selected]; they belong to the request. */
    size_t text_offset;           /* In characters, where the token begins in its choice's text. */
    enum token_part part;
    struct released released;
};

/* All of the prompt's chunks come before any branch's. Only a branch's last chunk, or the reply's,
 * can be without tokens. */
struct chunk {
    struct chunk *next;
    struct arena arena; /* Owns the rows, the experts and the calls' text. */
    bool of_prompt;
    uint32_t index; /* Of the branch. */
    struct chunk_token *tokens;
    size_t token_count, token_capacity;
    size_t wire_bytes;  /* At least what its tokens take when serialised. */
    struct buffer text; /* What these tokens release, in whole characters. */

    /* What they release besides, if the output is parsed. */
    struct buffer reasoning;
    struct tool_call *calls;
    size_t call_count, call_capacity;

    bool ends_branch;
    enum finish_reason finish_reason; /* Of a choice. */
    double total_logprob;             /* Of a scored item: the sum of its raw logprobs. */
    bool greedy;                      /* Of a scored item: whether every token has rank 1. */

    bool ends_reply;
    struct usage usage; /* Set with ends_reply. */
};

void chunk_destroy(struct chunk *chunk);

/* The memory that it holds. */
size_t chunk_bytes(const struct chunk *chunk);

/* Owns its chunks. A zeroed one is empty. */
struct chunk_queue {
    struct chunk *first, *last;
};

void chunk_queue_push(struct chunk_queue *queue, struct chunk *chunk);
/* NULL if it is empty. */
struct chunk *chunk_queue_pop(struct chunk_queue *queue);
void chunk_queue_clear(struct chunk_queue *queue);
