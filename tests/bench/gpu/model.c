/* Whole steps of a model with random weights, through the worker's own model runner. Each time includes the
 * step's host work, its transfers and its wait for the device. */
#include <math.h>
#include <stdio.h>

#include "common/clock.h"
#include "common/memory.h"
#include "kernels/math/formats.h"
#include "tests/bench/gpu/bench.h"
#include "tests/unit/worker/llama_spec.h"
#include "worker/step/model_runner.h"

enum { VERIFIED_DRAFTS = 4 };

struct session {
    const struct bench *bench;
    struct model_runner *runner;
    uint32_t *blocks;  /* 0, 1, 2 and so on. */
    uint32_t *tokens;  /* Random, until slot 0 draws its own. */
    struct work *work; /* One for each slot. */
    struct step_result result;
};

static uint32_t short_prompt_tokens(const struct bench_size *size)
{
    return size->prompt_tokens / 16;
}

/* For a prompt and its output, even if every draft is accepted. */
static uint32_t blocks_for(const struct bench_size *size, uint32_t prompt_tokens)
{
    return DIVIDE_UP(prompt_tokens + (1 + VERIFIED_DRAFTS) * size->output_tokens, TOKENS_PER_BLOCK);
}

/* ---- Random weights */

static bool find_tensor(struct tensor_source *source, const char *name, struct tensor *tensor,
                        struct error *err)
{
    (void)source, (void)name, (void)err;
    tensor->type = NUMBER_BF16;
    return true;
}

/* The only vectors are the weights of norms. */
static bool read_tensor(struct tensor_source *source, const struct tensor *tensor, size_t offset_bytes,
                        size_t bytes, void *to, struct error *err)
{
    (void)source, (void)err;
    uint16_t *numbers = to;
    const size_t count = bytes / sizeof *numbers;
    if (tensor->shape.columns > 0)
        fill_with_weights(numbers, offset_bytes / sizeof *numbers, count);
    else
        for (size_t i = 0; i < count; i++) numbers[i] = bf16_from_float(1);
    return true;
}

static struct session open_session(const struct bench *bench, struct device *device)
{
    const struct bench_size *size = bench->size;
    struct tensor_source source = {.find = find_tensor, .read = read_tensor};
    const struct model_options options = {
        .context_tokens = blocks_for(size, size->prompt_tokens) * TOKENS_PER_BLOCK, .exact = true};
    struct error err;
    const struct model_spec spec = llama_spec(*size->model);
    const struct model *model = model_load(device, &spec, &source, options, &err);
    require_success(model, &err);

    struct session session = {.bench = bench};
    const uint32_t block_count = MAX(size->streams * blocks_for(size, short_prompt_tokens(size)),
                                     blocks_for(size, size->prompt_tokens));
    session.runner = model_runner_create(device, model, size->streams, size->prompt_tokens, &err);
    require_success(session.runner && model_runner_open_cache(session.runner, block_count, &err), &err);
    session.blocks = NEW_ARRAY(uint32_t, block_count);
    session.tokens = NEW_ARRAY(uint32_t, options.context_tokens);
    session.work = NEW_ARRAY(struct work, size->streams);
    for (uint32_t i = 0; i < block_count; i++) session.blocks[i] = i;
    for (uint32_t i = 0; i < options.context_tokens; i++)
        session.tokens[i] = float_to_bits(random_normal(i)) / 16 % size->model->vocabulary;
    return session;
}

/* ---- Steps */

static double run_step(struct session *session, const struct work *work, uint32_t work_count)
{
    struct error err;
    const struct plan plan = {.work = work, .work_count = work_count};
    const double start = clock_seconds();
    require_success(model_runner_run(session->runner, &plan, &session->result, &err), &err);
    return clock_seconds() - start;
}

/* Gives the slot a new sequence, and leaves its work ready to decode. */
static double prefill(struct session *session, uint32_t slot, uint32_t token_count, uint32_t reported)
{
    const struct sequence_settings settings = {
        .prompt_tokens = token_count,
        .seed = slot,
        .sampling = {.repetition_penalty = 1, .temperature = 1, .top_p = 1}};
    const uint32_t block_count = blocks_for(session->bench->size, token_count);
    const struct work work = {.slot = slot,
                              .open = &settings,
                              .tokens = {session->tokens, token_count},
                              .blocks = {session->blocks + slot * block_count, block_count},
                              .count = token_count,
                              .reported = reported};
    session->work[slot] = (struct work){.slot = slot, .first = token_count, .count = 1, .reported = 1};
    return run_step(session, &work, 1);
}

static double decode(struct session *session, uint32_t streams)
{
    const double seconds = run_step(session, session->work, streams);
    for (uint32_t slot = 0; slot < streams; slot++)
        session->work[slot].first += 1 + session->result.outcomes[slot].accepted;
    return seconds;
}

static const struct report_row *reported_rows(const struct session *session)
{
    return (const struct report_row *)session->result.reports.items;
}

/* ---- Measurements */

/* The least that a step could read and compute: every weight once, and each sequence's keys and values. */
static void print_step(const struct session *session, const char *name, uint32_t streams, uint32_t rows,
                       uint32_t context_tokens, double seconds)
{
    const struct bench *bench = session->bench;
    const struct llama_sizes *model = bench->size->model;
    const struct model_spec spec = llama_spec(*model);
    const double weights = (double)spec_multiplied_weights(&spec),
                 head = (double)model->vocabulary * model->hidden;
    const double cached =
        2.0 * model->layers * model->heads.keys * model->heads.size * context_tokens * streams;
    const double bytes = sizeof(uint16_t) * (weights + cached);
    const double flops = 2 * ((weights - head) * rows + head) * streams;
    printf("%-8s %7u %5u %7u %9.3f %9.0f %6.0f%% %6.0f%%\n", name, streams, rows, context_tokens,
           seconds * 1e3, streams * rows / seconds, 100 * bytes / seconds / bench->limits.bytes_per_second,
           100 * flops / seconds / bench->limits.flops_per_second);
}

static void measure_prefill(struct session *session, uint32_t token_count)
{
    double best = INFINITY;
    for (uint32_t trial = 0; trial <= session->bench->size->trials; trial++)
        best = fmin(best, prefill(session, 0, token_count, 1));
    print_step(session, "prefill", 1, token_count, token_count, best);
}

static int compare_seconds(const void *left, const void *right)
{
    const double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

static void measure_decode(struct session *session, uint32_t streams, uint32_t prompt_tokens, uint32_t drafts)
{
    const uint32_t steps = session->bench->size->output_tokens;
    for (uint32_t slot = 0; slot < streams; slot++) {
        prefill(session, slot, prompt_tokens, 1);
        session->work[slot].draft = (struct word_list){session->tokens, drafts};
    }
    double *seconds = NEW_ARRAY(double, steps);
    for (uint32_t step = 0; step < steps; step++) seconds[step] = decode(session, streams);
    qsort(seconds, steps, sizeof *seconds, compare_seconds);
    print_step(session, drafts ? "verify" : "decode", streams, 1 + drafts, prompt_tokens + steps / 2,
               seconds[steps / 2]);
    free(seconds);
}

/* The promise, at full size: tokens drawn one by one from graphs, then scored together in one prefill. */
static bool scoring_repeats_generating(struct session *session, uint32_t prompt_tokens)
{
    const uint32_t count = session->bench->size->output_tokens;
    struct report_row *drawn = NEW_ARRAY(struct report_row, count);
    prefill(session, 0, prompt_tokens, 1);
    for (uint32_t i = 0; i < count; i++) {
        drawn[i] = reported_rows(session)[0];
        session->tokens[prompt_tokens + i] = drawn[i].token;
        decode(session, 1);
    }
    prefill(session, 0, prompt_tokens + count, count + 1);
    bool same = true;
    for (uint32_t i = 0; i < count; i++) {
        const struct report_row scored = reported_rows(session)[i];
        same &= drawn[i].valid && scored.token == drawn[i].token &&
                float_to_bits(scored.raw) == float_to_bits(drawn[i].raw);
    }
    free(drawn);
    printf("%s: scoring %u generated tokens gave %s bits.\n", same ? "ok" : "FAIL", count,
           same ? "the same" : "other");
    return same;
}

bool bench_model(const struct bench *bench)
{
    const struct bench_size *size = bench->size;
    const uint32_t short_prompt = short_prompt_tokens(size);
    struct device *device = device_create(bench->backend, NULL);
    struct session session = open_session(bench, device);

    puts("\nWhole steps, as shares of the card's limits. The target is 85% of memory for one stream's "
         "decode.");
    puts("step     streams  rows context        ms    rows/s  memory compute");
    measure_decode(&session, 1, short_prompt, 0);
    measure_decode(&session, 1, size->prompt_tokens, 0);
    measure_decode(&session, 1, short_prompt, VERIFIED_DRAFTS);
    measure_decode(&session, size->streams, short_prompt, 0);
    measure_prefill(&session, short_prompt);
    measure_prefill(&session, size->prompt_tokens);
    const bool same = scoring_repeats_generating(&session, short_prompt);

    free(session.blocks);
    free(session.tokens);
    free(session.work);
    device_destroy(device);
    return same;
}
