/* The end of a step that verifies two draft tokens, of which the first is right. The second row has a
 * constraint. */
#include <math.h>
#include <string.h>

#include "common/memory.h"
#include "kernels/cuda/self_test.h"

enum { ROWS = 3, VOCABULARY = 1001, TOP = 3, PROMPT_TOKENS = 4, TOKENS = 12, POSITION = 6, GOOD_DRAFT = 77 };
enum { MASK_WORDS = VOCABULARY / MASK_WORD_IDS + 1 };

#define TOLERANCE 1e-4F

struct report {
    struct report_row header;
    uint32_t top_ids[TOP];
    float top_values[TOP];
};

/* The same on the host and on the device. */
struct step {
    float logits[ROWS][VOCABULARY], moved[ROWS][VOCABULARY];
    uint32_t order[ROWS], tokens[TOKENS], accepted, mask[MASK_WORDS];
    struct word_update drafts[ROWS - 1];
    struct sample_row rows[ROWS];
    struct draft_span span;
    struct report reports[ROWS];
};

enum { REPORT_WORDS = sizeof(struct report) / sizeof(uint32_t) };

static const struct sampling SAMPLINGS[ROWS] = {
    {.repetition_penalty = 1, .temperature = 1, .top_k = 1, .top_p = 1},
    {.repetition_penalty = 1.3F, .frequency_penalty = 0.5F, .temperature = 0.8F, .top_k = 50, .top_p = 0.9F},
    {.repetition_penalty = 1, .temperature = 1, .top_p = 1},
};

static void fill_step(struct step *step)
{
    uint32_t state = 1;
    for (uint32_t row = 0; row < ROWS; row++) {
        for (uint32_t id = 0; id < VOCABULARY; id++) step->logits[row][id] = 4 * self_test_number(&state);
        step->order[row] = ROWS - 1 - row;
        step->rows[row] = (struct sample_row){.position = POSITION + row,
                                              .task = SAMPLE_DRAW,
                                              .prompt_tokens = PROMPT_TOKENS,
                                              .seed_low = 1,
                                              .sampling = SAMPLINGS[row],
                                              .mode = REPORT_RAW_LOGPROBS,
                                              .shape = {.top = TOP},
                                              .report_first = row * REPORT_WORDS};
    }
    for (uint32_t i = 0; i < MASK_WORDS; i++) step->mask[i] = 0x9e3779b9 * i;
    step->rows[1].constraint = (struct list_range){0, MASK_WORDS};
    step->logits[step->order[0]][GOOD_DRAFT] = 5;
    step->drafts[0] = (struct word_update){POSITION + 1, GOOD_DRAFT};
    step->drafts[1] = (struct word_update){POSITION + 2, GOOD_DRAFT};
    step->span = (struct draft_span){.position = POSITION, .row_words = REPORT_WORDS, .drafted = ROWS - 1};
}

static void run_kernels(struct backend *backend, struct step *step)
{
    const struct sequence_tables tables = {.tokens = step->tokens, .token_stride = TOKENS};
    uint32_t *reports = (uint32_t *)step->reports;
    backend->ops->update(backend, &(struct update_args){step->tokens, step->drafts, ROWS - 1});
    backend->ops->move(backend, &(struct move_args){.to = (float *)step->moved,
                                                    .from = (float *)step->logits,
                                                    .from_index = step->order,
                                                    .to_stride = VOCABULARY,
                                                    .from_stride = VOCABULARY,
                                                    .count = ROWS,
                                                    .width = VOCABULARY});
    backend->ops->sample(backend, &(struct sample_args){.reports = reports,
                                                        .logits = (float *)step->moved,
                                                        .logits_stride = VOCABULARY,
                                                        .rows = step->rows,
                                                        .lists = step->mask,
                                                        .row_count = ROWS,
                                                        .vocabulary = VOCABULARY,
                                                        .tables = tables});
    backend->ops->accept(backend, &(struct accept_args){&step->accepted, &step->span, 1, reports, tables});
}

static bool run_step(struct backend *backend, struct step *step, struct error *err)
{
    const struct backend_demand demand = {
        .sample_rows = ROWS, .vocabulary = VOCABULARY, .context_tokens = TOKENS};
    if (!backend->ops->reserve(backend, &demand, err)) return false;
    struct step *on_device = backend->ops->allocate(backend, sizeof *step, err);
    if (!on_device) return false;
    fill_step(step);
    backend->ops->upload(backend, on_device, step, sizeof *step);
    run_kernels(backend, on_device);
    backend->ops->download(backend, step, on_device, sizeof *step);
    const bool ran = backend->ops->finish(backend, err);
    backend->ops->release(backend, on_device);
    return ran;
}

static bool near(float found, float expected)
{
    return fabsf(found - expected) <= TOLERANCE;
}

static bool same_report(const struct report *found, const struct report *expected)
{
    for (size_t i = 0; i < TOP; i++)
        if (found->top_ids[i] != expected->top_ids[i] || !near(found->top_values[i], expected->top_values[i]))
            return false;
    const struct report_row *a = &found->header, *b = &expected->header;
    return a->token == b->token && a->valid == b->valid && a->rank == b->rank && a->kept == b->kept &&
           near(a->raw, b->raw) && near(a->processed, b->processed) && near(a->entropy, b->entropy) &&
           near(a->allowed_log_mass, b->allowed_log_mass);
}

static bool same_step(const struct step *found, const struct step *expected, struct error *err)
{
    for (uint32_t row = 0; row < ROWS; row++) {
        const struct report_row *a = &found->reports[row].header, *b = &expected->reports[row].header;
        if (same_report(&found->reports[row], &expected->reports[row])) continue;
        return error_set(
            err, ERROR_INTERNAL,
            "sample: row %u's report differs from the reference (token %u and logprob %g, against %u and %g)",
            row, a->token, a->raw, b->token, b->raw);
    }
    if (found->accepted == expected->accepted &&
        memcmp(found->tokens, expected->tokens, sizeof found->tokens) == 0)
        return true;
    return error_set(err, ERROR_INTERNAL,
                     "accept: the tokens differ from the reference (%u accepted, against %u)",
                     found->accepted, expected->accepted);
}

bool self_test_tokens(struct backend *backend, struct backend *reference, struct error *err)
{
    struct step *found = NEW(struct step), *expected = NEW(struct step);
    const bool passed = run_step(backend, found, err) && run_step(reference, expected, err) &&
                        same_step(found, expected, err);
    free(found);
    free(expected);
    return passed;
}
