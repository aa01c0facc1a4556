#include "tests/unit/worker/stream.h"

#include <check.h>

struct stream stream_create(uint32_t slot, uint32_t prompt_tokens, uint64_t seed)
{
    struct stream stream = {
        .slot = slot, .settings = plain_settings(prompt_tokens), .token_count = prompt_tokens};
    stream.settings.seed = seed;
    stream.settings.sampling.frequency_penalty = 0.3F;
    for (uint32_t i = 0; i < SEQUENCE_BLOCKS; i++) stream.blocks[i] = i * TINY_SLOTS + slot;
    for (uint32_t i = 0; i < prompt_tokens; i++) stream.tokens[i] = random_below(&seed, TINY_VOCABULARY);
    return stream;
}

struct work next_work(struct stream *stream, uint32_t most_rows, uint32_t draft_limit)
{
    struct work work = {.slot = stream->slot, .first = stream->computed};
    if (!stream->opened) {
        work.open = &stream->settings;
        work.tokens = (struct word_list){stream->tokens, stream->token_count};
        work.blocks = (struct word_list){stream->blocks, SEQUENCE_BLOCKS};
    }
    work.count = work.reported = MIN(stream->token_count - stream->computed, most_rows);
    if (work.first + work.count == stream->token_count)
        work.draft_limit = MIN(draft_limit, MIN(most_rows - work.count, TINY_CONTEXT - stream->token_count));
    work.masked = stream->masked && work.first + work.count >= stream->settings.prompt_tokens;
    return work;
}

struct mask_router router;

struct step_result run_plan(struct tiny_worker worker, struct stream *streams, struct plan plan)
{
    struct step_result result;
    struct error err;
    struct masked_sequence sequences[TINY_SLOTS];
    for (size_t i = 0; i < plan.work_count; i++) {
        struct stream *stream = &streams[plan.work[i].slot - streams->slot];
        stream->hybrid = model_runner_limits(worker.runner)->states > 0;
        if (stream->hybrid && !stream->settings.state) stream->settings.state = stream->slot;
        sequences[i] = (struct masked_sequence){stream->tokens, stream->settings.prompt_tokens};
    }
    mask_router_attach(&router, model_runner_limits(worker.runner), &plan, sequences);
    ck_assert_msg(model_runner_run(worker.runner, &plan, &result, &err), "%s", err.message);
    const struct report_row *row = (const struct report_row *)result.reports.items;
    for (size_t i = 0; i < plan.work_count; i++) {
        struct stream *stream = &streams[plan.work[i].slot - streams->slot];
        for (uint32_t left = plan.work[i].reported + result.outcomes[i].accepted; left > 0; left--, row++) {
            ck_assert(row->valid);
            stream->rows[++stream->computed] = *row;
            stream->tokens[stream->computed] = row->token;
        }
        stream->opened = true;
        stream->token_count = MAX(stream->token_count, stream->computed + 1);
        stream->drafted += result.outcomes[i].drafted;
        stream->accepted += result.outcomes[i].accepted;
    }
    ck_assert_ptr_eq(row, result.reports.items + result.reports.count);
    return result;
}

struct step_result run_one(struct tiny_worker worker, struct stream *stream, struct work work)
{
    return run_plan(worker, stream, (struct plan){.work = &work, .work_count = 1});
}

void run_until(struct tiny_worker worker, struct stream *stream, uint32_t position, uint32_t draft_limit)
{
    const uint32_t rows = model_runner_limits(worker.runner)->batch_rows;
    while (stream->computed < position)
        run_one(worker, stream, next_work(stream, MIN(rows, position - stream->computed), draft_limit));
}

void assert_equals_solo_run(const struct stream *stream, uint32_t first_position)
{
    const struct tiny_worker worker =
        tiny_worker_create((struct tiny_options){.batch_rows = 1, .hybrid = stream->hybrid});
    struct stream solo = stream_create(0, stream->settings.prompt_tokens, stream->settings.seed);
    memcpy(solo.tokens, stream->tokens, solo.token_count * sizeof *solo.tokens);
    solo.masked = stream->masked;
    run_until(worker, &solo, stream->computed, 0);
    ck_assert_mem_eq(solo.rows + first_position + 1, stream->rows + first_position + 1,
                     (stream->computed - first_position) * sizeof *solo.rows);
    device_destroy(worker.device);
}

void assert_always_right(const struct stream *stream)
{
    ck_assert_uint_gt(stream->drafted, 0);
    ck_assert_uint_eq(stream->accepted, stream->drafted);
}
