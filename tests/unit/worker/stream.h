/* Drives a tiny worker as a router would. */
#pragma once

#include "tests/unit/worker/mask_router.h"

enum { SEQUENCE_BLOCKS = TINY_CONTEXT / TOKENS_PER_BLOCK, ROWS = 64 };

/* What a router would keep of a sequence. */
struct stream {
    uint32_t slot;
    struct sequence_settings settings;
    uint32_t blocks[SEQUENCE_BLOCKS];
    uint32_t tokens[TINY_CONTEXT + 1];
    struct report_row rows[TINY_CONTEXT + 1]; /* By the position of the token that they describe. */
    uint32_t token_count, computed;
    bool opened, masked, hybrid;
    uint32_t drafted, accepted;
};

/* It answers for every plan's masks. */
extern struct mask_router router;

/* With a random prompt. Its state is that of its slot's number, unless its settings name another. */
struct stream stream_create(uint32_t slot, uint32_t prompt_tokens, uint64_t seed);
struct work next_work(struct stream *stream, uint32_t most_rows, uint32_t draft_limit);

/* `streams` are those of neighbouring slots. */
struct step_result run_plan(struct tiny_worker worker, struct stream *streams, struct plan plan);
struct step_result run_one(struct tiny_worker worker, struct stream *stream, struct work work);
void run_until(struct tiny_worker worker, struct stream *stream, uint32_t position, uint32_t draft_limit);

/* Compares with the same sequence run alone, a position at a time, with no drafter. */
void assert_equals_solo_run(const struct stream *stream, uint32_t first_position);
void assert_always_right(const struct stream *stream);
