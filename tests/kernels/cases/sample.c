#include <float.h>
#include <stdio.h>

#include "common/numbers.h"
#include "kernels/math/formats.h"
#include "tests/kernels/cases/cases.h"
#include "tests/kernels/cases/sample_rows.h"

struct sample_shape {
    uint32_t vocabulary, rows;
};

static struct sample_outcome run_all(struct trial *trial, const struct sample_scene *scene)
{
    return sample_scene_run(trial, scene, 0, scene->row_count);
}

static const char *row_label(struct trial *trial, const struct sample_row *row, const char *what)
{
    enum { LABEL_BYTES = 200 };
    char *label = TRIAL_ARRAY(trial, char, LABEL_BYTES);
    snprintf(label, LABEL_BYTES,
             "row %u (task %u, mode %u, temperature %g, top_k %u, top_p %g, min_p %g): %s", row->slot,
             row->task, row->mode, row->sampling.temperature, row->sampling.top_k, row->sampling.top_p,
             row->sampling.min_p, what);
    return label;
}

/* The tolerance is relative, so that a logprob of -3e-9 cannot pass as 0. */
static void expect_numbers(struct trial *trial, const char *label, const float *values, size_t count)
{
    expect_close(trial, label, values, count, (struct tolerance){.absolute = 1e-30F, .relative = 2e-5F});
    for (size_t i = 0; i < count; i++)
        if (float_to_bits(values[i]) == FLOAT_SIGN_BIT) trial_fail(trial, "%s: number %zu is -0", label, i);
}

static void expect_report(struct trial *trial, const struct sample_row *row, const struct report_row *report)
{
    const struct report_shape shape = row->shape;
    expect_words(trial, row_label(trial, row, "valid"), &report->valid, 1);
    if (!report->valid) return;
    expect_words(trial, row_label(trial, row, "token"), &report->token, 1);
    if (row->mode == REPORT_TOKEN_ONLY) return;

    const uint32_t counts[] = {report->rank, report->kept};
    const float numbers[] = {report->raw, report->processed, report->value, report->entropy,
                             report->kept_log_mass};
    expect_words(trial, row_label(trial, row, "rank, kept"), counts, COUNT_OF(counts));
    expect_numbers(trial, row_label(trial, row, "raw, processed, value, entropy, kept_log_mass"), numbers,
                   COUNT_OF(numbers));
    expect_numbers(trial, row_label(trial, row, "allowed_log_mass"), &report->allowed_log_mass, 1);
    REQUIRE(trial, row->constraint.count > 0 || float_to_bits(report->allowed_log_mass) == 0);
    expect_words(trial, row_label(trial, row, "top ids"), report_top_ids(report), shape.top);
    expect_numbers(trial, row_label(trial, row, "top, selected and whole values"),
                   report_top_values(report, shape), shape.top + shape.selected + shape.whole);
}

/* ---- The same bits */

static void expect_same_report(struct trial *trial, const char *what, const struct sample_row *row,
                               const struct report_row *report, const struct report_row *first)
{
    const uint32_t words =
        row->mode == REPORT_TOKEN_ONLY ? 2 : report_words(row->shape); /* `token` and `valid`. */
    expect_same(trial, row_label(trial, row, what), report, first, words);
}

static void check_alone(struct trial *trial, const struct sample_scene *scene, struct sample_outcome first)
{
    for (uint32_t i = 0; i < scene->row_count; i += 3)
        expect_same_report(trial, "alone", &scene->rows[i], sample_scene_run(trial, scene, i, 1).reports[i],
                           first.reports[i]);
}

static void check_known(struct trial *trial, const struct sample_scene *scene, struct sample_outcome first)
{
    const struct sample_scene known = sample_scene_copy(trial, scene);
    for (uint32_t i = 0; i < known.row_count; i++) {
        known.rows[i].task = SAMPLE_KNOWN;
        known.tokens[next_token_index(&known.rows[i])] = first.reports[i]->token;
    }
    const struct sample_outcome scored = run_all(trial, &known);
    for (uint32_t i = 0; i < known.row_count; i++)
        expect_same_report(trial, "scored", &scene->rows[i], scored.reports[i], first.reports[i]);
}

static void expect_from_whole(struct trial *trial, const char *label, const uint32_t *ids,
                              const float *values, uint32_t count, const float *whole)
{
    for (uint32_t i = 0; i < count; i++) expect_same(trial, label, &values[i], &whole[ids[i]], 1);
}

/* Asks for the whole row and nothing else, and finds each number of the first report in it. */
static void check_other_shape(struct trial *trial, const struct sample_scene *scene,
                              struct sample_outcome first)
{
    const struct report_shape whole_only = {.whole = scene->vocabulary};
    const struct sample_scene other = sample_scene_copy(trial, scene);
    for (uint32_t i = 0; i < other.row_count; i++) {
        other.rows[i].shape = whole_only;
        other.rows[i].mode %= REPORT_TOKEN_ONLY;
    }
    const struct sample_outcome second = run_all(trial, &other);
    for (uint32_t i = 0; i < other.row_count; i++) {
        const struct sample_row *row = &scene->rows[i];
        const struct report_row *report = first.reports[i];
        const char *label = row_label(trial, row, "with only the whole row");
        expect_same(trial, label, second.reports[i], report,
                    row->mode == REPORT_TOKEN_ONLY ? 2 : REPORT_HEADER_WORDS);
        if (row->mode == REPORT_TOKEN_ONLY) continue;
        const float *whole = report_whole_values(second.reports[i], whole_only);
        expect_from_whole(trial, label, &report->token, &report->value, 1, whole);
        expect_from_whole(trial, label, report_top_ids(report), report_top_values(report, row->shape),
                          row->shape.top, whole);
        expect_from_whole(trial, label, scene->lists + row->selected_first,
                          report_selected_values(report, row->shape), row->shape.selected, whole);
    }
}

static void check_other_mode(struct trial *trial, const struct sample_scene *scene,
                             struct sample_outcome first)
{
    const struct sample_scene other = sample_scene_copy(trial, scene);
    for (uint32_t i = 0; i < other.row_count; i++) {
        other.rows[i].shape = (struct report_shape){0};
        other.rows[i].mode = (other.rows[i].mode + 1) % REPORT_TOKEN_ONLY;
    }
    const struct sample_outcome second = run_all(trial, &other);
    for (uint32_t i = 0; i < other.row_count; i++) {
        if (scene->rows[i].mode == REPORT_TOKEN_ONLY) continue;
        struct report_row header = *second.reports[i];
        header.value = first.reports[i]->value;
        expect_same(trial, row_label(trial, &scene->rows[i], "in another mode"), &header, first.reports[i],
                    REPORT_HEADER_WORDS);
    }
}

static void check_random_rows(struct trial *trial, const void *argument)
{
    const struct sample_shape *shape = argument;
    const struct sample_scene scene = sample_scene_create(trial, shape->vocabulary, shape->rows);
    const struct sample_outcome outcome = run_all(trial, &scene);
    for (uint32_t i = 0; i < scene.row_count; i++) expect_report(trial, &scene.rows[i], outcome.reports[i]);
    expect_words(trial, "the token table", outcome.tokens, (size_t)scene.row_count * HISTORY_POSITIONS);
    if (!trial->reference) return;
    check_alone(trial, &scene, outcome);
    check_known(trial, &scene, outcome);
    check_other_shape(trial, &scene, outcome);
    check_other_mode(trial, &scene, outcome);
}

/* ---- Particular settings */

/* Every row draws with `sampling` and no lists, and reports its whole row in `mode`. */
static void set_rows(const struct sample_scene *scene, struct sampling sampling, enum report_mode mode)
{
    for (struct sample_row *row = scene->rows; row < scene->rows + scene->row_count; row++) {
        row->task = SAMPLE_DRAW;
        row->sampling = sampling;
        row->bias_ids.count = row->bias_values.count = row->allowed_mask.count = row->bad_words.count = 0;
        row->constraint.count = 0;
        row->mode = mode;
        row->shape = mode == REPORT_TOKEN_ONLY ? (struct report_shape){0}
                                               : (struct report_shape){.top = 3, .whole = scene->vocabulary};
    }
}

static void check_neutral(struct trial *trial, const void *argument)
{
    const struct sample_shape *shape = argument;
    const struct sample_scene scene = sample_scene_create(trial, shape->vocabulary, shape->rows);
    struct sampling keeps_all = NEUTRAL_SAMPLING;
    keeps_all.top_k = shape->vocabulary;
    static const enum report_mode pairs[][2] = {{REPORT_RAW_LOGPROBS, REPORT_PROCESSED_LOGPROBS},
                                                {REPORT_RAW_LOGITS, REPORT_PROCESSED_LOGITS}};
    for (size_t pair = 0; pair < COUNT_OF(pairs); pair++) {
        set_rows(&scene, NEUTRAL_SAMPLING, pairs[pair][0]);
        const struct sample_outcome raw = run_all(trial, &scene);
        set_rows(&scene, keeps_all, pairs[pair][1]);
        const struct sample_outcome processed = run_all(trial, &scene);
        for (uint32_t i = 0; i < scene.row_count; i++) {
            const struct report_row *report = processed.reports[i];
            expect_report(trial, &scene.rows[i], report);
            expect_same_report(trial, "processed and raw", &scene.rows[i], report, raw.reports[i]);
            expect_same(trial, "processed and raw", &report->processed, &report->raw, 1);
            REQUIRE(trial, report->kept == scene.vocabulary && float_to_bits(report->kept_log_mass) == 0);
        }
    }
}

static void check_greedy(struct trial *trial, const void *argument)
{
    const struct sample_shape *shape = argument;
    const struct sample_scene scene = sample_scene_create(trial, shape->vocabulary, shape->rows);
    struct sampling greedy = NEUTRAL_SAMPLING;
    greedy.top_k = 1;
    set_rows(&scene, greedy, REPORT_PROCESSED_LOGPROBS);
    const struct sample_outcome outcome = run_all(trial, &scene);
    for (uint32_t i = 0; i < scene.row_count; i++) {
        const struct report_row *report = outcome.reports[i];
        expect_report(trial, &scene.rows[i], report);
        REQUIRE(trial, report->rank == 1 && report->kept == 1 && float_to_bits(report->processed) == 0);
    }
}

/* Unfiltered draws, where the bounds that spare logarithms have the most to get wrong. */
static void check_draws(struct trial *trial, const void *argument)
{
    const struct sample_shape *shape = argument;
    const struct sample_scene scene = sample_scene_create(trial, shape->vocabulary, shape->rows);
    set_rows(&scene, NEUTRAL_SAMPLING, REPORT_TOKEN_ONLY);
    for (uint32_t i = 0; i < scene.row_count; i++)
        scene.rows[i].sampling.temperature = (float)(1 + i % 4) * 0.75F;
    const struct sample_outcome outcome = run_all(trial, &scene);
    for (uint32_t i = 0; i < scene.row_count; i++) expect_report(trial, &scene.rows[i], outcome.reports[i]);
}

/* Every other row has one logit that is not finite, at the start, at the end or anywhere. */
static void check_invalid(struct trial *trial, const void *argument)
{
    static const float faults[] = {NAN, INFINITY, -INFINITY, -NAN};
    const struct sample_shape *shape = argument;
    const struct sample_scene scene = sample_scene_create(trial, shape->vocabulary, shape->rows);
    for (size_t i = 0; i < scene.row_count; i += 2) {
        const uint32_t ids[] = {0, scene.vocabulary - 1, random_below(trial, scene.vocabulary)};
        scene.logits[i * scene.vocabulary + ids[i / 2 % COUNT_OF(ids)]] = faults[i / 2 % COUNT_OF(faults)];
    }
    for (uint32_t id = 0; id < scene.vocabulary; id++) scene.logits[id] = NAN;
    const struct sample_outcome outcome = run_all(trial, &scene);
    for (uint32_t i = 0; i < scene.row_count; i++) {
        expect_report(trial, &scene.rows[i], outcome.reports[i]);
        REQUIRE(trial, outcome.reports[i]->valid == i % 2 && outcome.reports[i]->token < scene.vocabulary);
        if (scene.rows[i].task == SAMPLE_GUESS)
            REQUIRE(trial, outcome.tokens[next_token_index(&scene.rows[i])] < scene.vocabulary);
    }
}

/* Differences and penalties of these logits overflow, which may give infinities but never NaN. */
static void check_overflow(struct trial *trial, const void *argument)
{
    const struct sample_shape *shape = argument;
    const struct sample_scene scene = sample_scene_create(trial, shape->vocabulary, shape->rows);
    for (size_t i = 0; i < (size_t)scene.row_count * scene.vocabulary; i++)
        scene.logits[i] = random_float(trial, FLT_MAX);
    const struct sample_outcome outcome = run_all(trial, &scene);
    for (uint32_t i = 0; i < scene.row_count; i++) {
        const struct report_row *report = outcome.reports[i];
        const struct report_shape lengths = scene.rows[i].shape;
        REQUIRE(trial, report->valid);
        expect_words(trial, row_label(trial, &scene.rows[i], "token"), &report->token, 1);
        if (scene.rows[i].mode == REPORT_TOKEN_ONLY) continue;
        REQUIRE(trial, report->raw <= 0 && report->processed <= 0 && report->entropy >= 0 &&
                           report->kept_log_mass <= 0 && report->allowed_log_mass <= 0);
        for (uint32_t j = 0; j < lengths.top + lengths.selected + lengths.whole; j++)
            REQUIRE(trial, !isnan(report_top_values(report, lengths)[j]));
    }
}

/* ---- Constraints */

enum allowance { ALLOW_ALL, ALLOW_BUT_TOP, ALLOW_BUT_LAST, ALLOW_TOP, ALLOW_LAST, ALLOWANCE_COUNT };

/* Those that allow much also set the bits past the vocabulary. */
static void constrain_row(struct sample_scene *scene, struct sample_row *row, enum allowance allowance)
{
    const float *logits = scene->logits + (size_t)row->slot * scene->vocabulary;
    const bool by_top = allowance == ALLOW_TOP || allowance == ALLOW_BUT_TOP;
    uint32_t *words = sample_scene_constrain(scene, row), singled_out = 0;
    for (uint32_t id = 0; id < scene->vocabulary; id++)
        if (by_top ? logits[id] > logits[singled_out] : logits[id] <= logits[singled_out]) singled_out = id;
    if (allowance < ALLOW_TOP) memset(words, 0xff, row->constraint.count * sizeof *words);
    if (allowance != ALLOW_ALL) words[singled_out / MASK_WORD_IDS] ^= 1U << singled_out % MASK_WORD_IDS;
}

/* `unconstrained` scores the same token. */
static void compare_with_unconstrained(struct trial *trial, const struct sample_row *row,
                                       const struct report_row *report,
                                       const struct report_row *unconstrained)
{
    const char *label = row_label(trial, row, "with and without its constraint");
    expect_same(trial, label, &report->raw, &unconstrained->raw, 1);
    expect_same(trial, label, &report->rank, &unconstrained->rank, 1);
    expect_same(trial, label, &report->entropy, &unconstrained->entropy, 1);
    const float sum = report->processed + report->allowed_log_mass;
    REQUIRE(trial, fabsf(sum - unconstrained->processed) <= 4e-5F * fabsf(unconstrained->processed) + 1e-30F);
    if (row->slot % ALLOWANCE_COUNT == ALLOW_ALL)
        expect_same_report(trial, "all allowed", row, report, unconstrained);
}

/* Nearly all of the probability is allowed, or nearly none, for every spread of the logits. */
static void check_extreme_constraints(struct trial *trial, const void *argument)
{
    const struct sample_shape *shape = argument;
    struct sample_scene scene = sample_scene_create(trial, shape->vocabulary, shape->rows);
    set_rows(&scene, NEUTRAL_SAMPLING, REPORT_PROCESSED_LOGPROBS);
    for (uint32_t i = 0; i < scene.row_count; i++) {
        scene.rows[i].sampling.temperature = i % 3 ? 1 : 0.25F;
        constrain_row(&scene, &scene.rows[i], i % ALLOWANCE_COUNT);
    }
    const struct sample_outcome outcome = run_all(trial, &scene);
    const struct sample_scene unconstrained = sample_scene_copy(trial, &scene);
    for (uint32_t i = 0; i < scene.row_count; i++) {
        struct sample_row *row = &unconstrained.rows[i];
        expect_report(trial, row, outcome.reports[i]);
        REQUIRE(trial, mask_allows(scene.lists + row->constraint.first, row->constraint.count,
                                   outcome.reports[i]->token));
        row->task = SAMPLE_KNOWN;
        row->constraint.count = 0;
        unconstrained.tokens[next_token_index(row)] = outcome.reports[i]->token;
    }
    const struct sample_outcome scored = run_all(trial, &unconstrained);
    for (uint32_t i = 0; i < scene.row_count; i++)
        compare_with_unconstrained(trial, &scene.rows[i], outcome.reports[i], scored.reports[i]);
}

/* Even rows score a token that is forbidden. Odd ones have nothing left to draw. */
static void check_broken_constraints(struct trial *trial, const void *argument)
{
    const struct sample_shape *shape = argument;
    struct sample_scene scene = sample_scene_create(trial, shape->vocabulary, shape->rows);
    set_rows(&scene, NEUTRAL_SAMPLING, REPORT_PROCESSED_LOGPROBS);
    for (uint32_t i = 0; i < scene.row_count; i++) {
        struct sample_row *row = &scene.rows[i];
        sample_scene_constrain(&scene, row)[0] = i % 2 ? 0 : 1;
        row->task = i % 2 ? SAMPLE_DRAW : SAMPLE_KNOWN;
        scene.tokens[next_token_index(row)] = 1 + random_below(trial, scene.vocabulary - 1);
    }
    const struct sample_outcome outcome = run_all(trial, &scene);
    for (uint32_t i = 0; i < scene.row_count; i++) {
        const struct report_row *report = outcome.reports[i];
        expect_report(trial, &scene.rows[i], report);
        REQUIRE(trial, i % 2 ? !report->valid
                             : report->valid && report->processed == -INFINITY && isfinite(report->raw) &&
                                   report->kept == 1);
    }
}

#define SAMPLE(name, size, check, vocabulary, rows)                                                  \
    {                                                                                                \
        "sample/" name "/" #vocabulary, size, check, &(const struct sample_shape){vocabulary, rows}, \
    }

const struct kernel_case sample_cases[] = {
    SAMPLE("random", SIZE_SMALL, check_random_rows, 1, 5),
    SAMPLE("random", SIZE_SMALL, check_random_rows, 7, 35),
    SAMPLE("random", SIZE_SMALL, check_random_rows, 515, 35),
    SAMPLE("random", SIZE_SMALL, check_random_rows, 4099, 14),
    SAMPLE("neutral", SIZE_SMALL, check_neutral, 1027, 7),
    SAMPLE("greedy", SIZE_SMALL, check_greedy, 1027, 7),
    SAMPLE("draws", SIZE_SMALL, check_draws, 333, 56),
    SAMPLE("invalid", SIZE_SMALL, check_invalid, 1027, 26),
    SAMPLE("overflow", SIZE_SMALL, check_overflow, 100, 20),
    SAMPLE("constraint/extreme", SIZE_SMALL, check_extreme_constraints, 2101, 35),
    SAMPLE("constraint/broken", SIZE_SMALL, check_broken_constraints, 2101, 6),
    SAMPLE("random", SIZE_MEDIUM, check_random_rows, 130, 700),
    SAMPLE("random", SIZE_MEDIUM, check_random_rows, 50257, 14),
    SAMPLE("draws", SIZE_MEDIUM, check_draws, 700, 1000),
    SAMPLE("random", SIZE_LARGE, check_random_rows, 49152, 140),
    SAMPLE("neutral", SIZE_LARGE, check_neutral, 128256, 14),
    SAMPLE("constraint/extreme", SIZE_LARGE, check_extreme_constraints, 128256, 35),
    SAMPLE("draws", SIZE_LARGE, check_draws, 151936, 56),
    SAMPLE("random", SIZE_LARGE, check_random_rows, 1048576, 7),
    {0},
};
