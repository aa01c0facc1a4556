#include "kernels/cpu/sample/sample.h"

#include "common/check.h"
#include "common/numbers.h"
#include "kernels/cpu/sample/distribution.h"

struct job {
    const struct sample_args *args;
    char *scratch;
};

/* One thread's memory: each array has an element for every id. */
struct workspace {
    struct candidate *candidates;
    float *adjusted;
    uint32_t *counts;
};

static size_t workspace_bytes(uint32_t vocabulary)
{
    return ROUND_UP((size_t)vocabulary, LANES) *
           (sizeof(struct candidate) + sizeof(float) + sizeof(uint32_t));
}

static struct workspace workspace_of(const struct job *job, uint32_t thread)
{
    const uint32_t vocabulary = job->args->vocabulary, padded = ROUND_UP(vocabulary, LANES);
    struct workspace space = {.candidates = (void *)(job->scratch + thread * workspace_bytes(vocabulary))};
    space.adjusted = (void *)(space.candidates + padded);
    space.counts = (void *)(space.adjusted + padded);
    return space;
}

/* What a constraint took from a distribution; see allowed_log_mass. All zero without one. */
struct forbidden {
    float weight, lead;
};

/* ---- Reporting */

/* One of the four modes. Every value of a row is computed by view_value, so an id has the same bits
 * wherever it is reported. */
struct view {
    struct distribution distribution;
    bool shows_logits;
    float log_total;
};

INLINE float view_value(const struct view *view, uint32_t id)
{
    const struct distribution *distribution = &view->distribution;
    if (id >= distribution->vocabulary) return -INFINITY;
    const float logit = distribution->logits[id];
    if (logit_key(logit, id) < distribution->cut) return -INFINITY;
    if (view->shows_logits) return positive_zero(logit / distribution->temperature);
    return scaled_logprob(logit_scaled(logit, distribution->top_logit, distribution->temperature),
                          view->log_total);
}

static void report_values(struct view view, const struct sample_row *row, const uint32_t *lists,
                          struct candidate *candidates, struct report_row *report)
{
    const struct report_shape shape = row->shape;
    uint32_t *top_ids = report_top_ids(report);
    float *top = report_top_values(report, shape), *selected = report_selected_values(report, shape);
    float *whole = report_whole_values(report, shape);

    report->value = view_value(&view, report->token);
    ISA(distribution_list)(&view.distribution, shape.top, top_ids, candidates);
    for (uint32_t i = 0; i < shape.top; i++) top[i] = view_value(&view, top_ids[i]);
    for (uint32_t i = 0; i < shape.selected; i++)
        selected[i] = view_value(&view, lists[row->selected_first + i]);
    for (uint32_t id = 0; id < shape.whole; id++) whole[id] = view_value(&view, id);
}

/* The two commonest settings need no second pass, which would give these same bits. */
static struct tails processed_tails(const struct distribution *processed, const struct distribution *raw,
                                    struct tails raw_tails)
{
    if (processed->logits == raw->logits && processed->temperature == 1) {
        if (processed->cut == raw->cut) return raw_tails;
        if (distribution_is_greedy(processed))
            return (struct tails){.removed = raw_tails.kept, .moment = raw_tails.moment};
    }
    return ISA(distribution_tails)(processed);
}

static uint32_t kept_count(const struct distribution *processed, const struct distribution *raw)
{
    if (processed->logits == raw->logits && processed->cut == raw->cut) return raw->vocabulary;
    return distribution_is_greedy(processed) ? 1 : ISA(distribution_count)(processed, processed->cut);
}

/* Fills the header but for `value`, and returns the view that `mode` asks for. */
static struct view report_header(const struct distribution *raw, const struct distribution *processed,
                                 struct forbidden forbidden, enum report_mode mode, struct report_row *report)
{
    const struct tails raw_tails = ISA(distribution_tails)(raw);
    const struct tails tails = processed_tails(processed, raw, raw_tails);
    const struct view raw_view = {*raw, .log_total = math_log1p(raw_tails.kept)};
    const struct view processed_view = {*processed, .log_total = math_log1p(tails.kept)};

    const uint32_t token = report->token;
    report->raw = view_value(&raw_view, token);
    report->processed = view_value(&processed_view, token);
    report->rank =
        token == raw->top_id ? 1 : ISA(distribution_count)(raw, logit_key(raw->logits[token], token));
    report->entropy = tail_entropy(raw_tails.kept, raw_tails.moment);
    report->kept = kept_count(processed, raw);
    report->kept_log_mass = tail_kept_log_mass(tails.kept, tails.removed);
    report->allowed_log_mass =
        allowed_log_mass(1 + (tails.kept + tails.removed), forbidden.weight, forbidden.lead);

    struct view view = mode == REPORT_RAW_LOGPROBS || mode == REPORT_RAW_LOGITS ? raw_view : processed_view;
    view.shows_logits = mode == REPORT_RAW_LOGITS || mode == REPORT_PROCESSED_LOGITS;
    return view;
}

/* ---- One row */

static struct forbidden constrain(struct mask mask, bool is_reported, float *scratch,
                                  struct distribution *distribution)
{
    const struct distribution before = *distribution;
    const float weight = is_reported ? ISA(mask_forbidden_weight)(mask, &before) : 0;
    ISA(mask_apply)(mask, scratch, before.logits, before.vocabulary);
    ISA(distribution_start)(distribution, scratch, before.vocabulary);
    distribution->temperature = before.temperature;
    return (struct forbidden){weight,
                              logit_scaled(before.top_logit, distribution->top_logit, before.temperature)};
}

/* Returns false if no token is left to draw. */
static bool process(const struct sample_args *args, const struct sample_row *row, struct workspace space,
                    struct distribution *distribution, struct forbidden *forbidden)
{
    const float *logits = ISA(logits_adjust)(args, row, distribution->logits, space.adjusted, space.counts);
    if (logits == space.adjusted) ISA(distribution_start)(distribution, logits, args->vocabulary);
    distribution->temperature = row->sampling.temperature;
    if (row->constraint.count)
        *forbidden = constrain(mask_in(args, row->constraint), row->mode != REPORT_TOKEN_ONLY, space.adjusted,
                               distribution);
    if (!float_is_finite(distribution->top_logit)) return false;
    ISA(distribution_filter)(distribution, &row->sampling, space.candidates);
    return true;
}

static uint32_t *next_token(const struct sample_args *args, const struct sample_row *row)
{
    return &args->tables.tokens[(size_t)row->slot * args->tables.token_stride + row->position + 1];
}

/* Returns false if the row is not valid. */
static bool sample_logits(const struct sample_args *args, const struct sample_row *row, const float *logits,
                          struct workspace space, struct report_row *report)
{
    struct distribution raw;
    if (!ISA(distribution_start)(&raw, logits, args->vocabulary)) return false;
    struct distribution processed = raw;
    struct forbidden forbidden = {0};
    if (!process(args, row, space, &processed, &forbidden)) return false;

    const struct noise_source source = {row->seed_low, row->seed_high, row->choice, row->position + 1};
    const uint32_t token =
        row->task == SAMPLE_KNOWN ? *next_token(args, row) : ISA(distribution_draw)(&processed, source);
    if (token >= args->vocabulary) return false;
    *report = (struct report_row){.token = token, .valid = 1};
    if (row->mode == REPORT_TOKEN_ONLY) return true;

    const struct view view = report_header(&raw, &processed, forbidden, row->mode, report);
    report_values(view, row, args->lists, space.candidates, report);
    return true;
}

static void sample_task(const void *context, uint32_t task, uint32_t thread)
{
    const struct job *job = context;
    const struct sample_args *args = job->args;
    const struct sample_row *row = &args->rows[task];
    if (row->slot == SLOT_NONE) return;

    const float *logits = args->logits + (size_t)task * args->logits_stride;
    struct report_row *report = (struct report_row *)(args->reports + row->report_first);
    if (!sample_logits(args, row, logits, workspace_of(job, thread), report))
        memset(report, 0, report_words(row->shape) * sizeof(uint32_t));
    if (row->task == SAMPLE_GUESS) *next_token(args, row) = report->token;
}

size_t ISA(cpu_sample_scratch_bytes)(const struct backend_demand *demand, uint32_t threads)
{
    return threads * workspace_bytes(demand->vocabulary);
}

void ISA(cpu_sample)(const struct cpu_context *context, const struct sample_args *args)
{
    CHECK(args->vocabulary > 0 && args->vocabulary <= context->demand.vocabulary);
    const struct job job = {args, context->scratch};
    pool_run(context->pool, args->row_count, sample_task, &job);
}
