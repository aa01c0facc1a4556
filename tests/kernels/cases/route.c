#include <float.h>
#include <math.h>

#include "common/numbers.h"
#include "tests/kernels/cases/cases.h"
#include "tests/kernels/picks.h"

struct route_shape {
    uint32_t rows;
    struct routing routing;
    bool choice_bias, expert_scales;
};

/* Rows take these in turn. */
enum row_kind { RANDOM, EQUAL, THREE_LEVELS, PADDING, WIDE, VERY_NEGATIVE, FAINT, ZEROS, EXTREME, ROW_KINDS };

/* The levels have exact sigmoids, so that ties between groups are exact too. */
static float random_logit(struct trial *trial, enum row_kind kind)
{
    static const float levels[] = {-200, 0, 200};
    switch (kind) {
    case EQUAL: return 1.5F;
    case THREE_LEVELS: return levels[random_below(trial, COUNT_OF(levels))];
    case PADDING: return NAN;
    case WIDE: return random_float(trial, 30) - 28;
    case VERY_NEGATIVE: return random_float(trial, 3) - 30000;
    case FAINT: return random_float(trial, 3) - 49; /* The sigmoids sum to about the 1e-20 that is added. */
    case ZEROS: return random_below(trial, 2) ? 0.0F : -0.0F;
    case EXTREME: return random_below(trial, 8) ? -FLT_MAX : FLT_MAX;
    default: return random_float(trial, 3);
    }
}

/* Takes the logits and the rows from the host, and returns the picks there. */
static struct picks route(struct trial *trial, struct route_args args, const float *logits,
                          const struct batch_row *rows, uint32_t row_count)
{
    const uint32_t experts = args.routing.experts, top_k = args.routing.top_k;
    const size_t bytes = sizeof(uint32_t) * row_count * top_k,
                 starts_bytes = sizeof(uint32_t) * (experts + 1);
    args.logits = device_floats(trial, logits, (size_t)row_count * experts);
    args.rows = device_input(trial, rows, row_count * sizeof *rows);
    args.picks = (struct picks){device_output(trial, NULL, bytes),
                                device_output(trial, NULL, bytes),
                                device_output(trial, NULL, bytes),
                                device_output(trial, NULL, starts_bytes),
                                row_count,
                                top_k};
    trial->backend->ops->route(trial->backend, &args);

    struct picks picks = {device_read(trial, args.picks.experts, bytes),
                          device_read(trial, args.picks.weights, bytes), .rows = row_count, .top_k = top_k};
    for (size_t i = 0; i < (size_t)row_count * top_k; i++)
        if (rows[i / top_k].slot == SLOT_NONE) picks.weights[i] = 0;
    picks_sort(trial, &picks, experts);
    expect_same(trial, "starts", device_read(trial, args.picks.starts, starts_bytes), picks.starts,
                experts + 1);
    expect_same(trial, "by_expert", device_read(trial, args.picks.by_expert, bytes), picks.by_expert,
                picks.starts[experts]);
    return picks;
}

static void expect_same_row(struct trial *trial, const char *what, const struct picks *some, size_t row,
                            const struct picks *all, size_t original)
{
    const size_t top_k = all->top_k;
    expect_same(trial, what, some->experts + row * top_k, all->experts + original * top_k, top_k);
    expect_same(trial, what, some->weights + row * top_k, all->weights + original * top_k, top_k);
}

static void check_other_batches(struct trial *trial, const struct route_args *args, const float *logits,
                                const struct batch_row *rows, const struct picks *all)
{
    for (uint32_t count = 1; count < all->rows; count *= 4) {
        const uint32_t *order = random_permutation(trial, all->rows);
        const struct picks some =
            route(trial, *args, chosen_rows(trial, logits, args->routing.experts, order, count),
                  chosen_rows(trial, rows, sizeof *rows / sizeof(uint32_t), order, count), count);
        for (uint32_t row = 0; row < count; row++)
            expect_same_row(trial, "a chosen row", &some, row, all, order[row]);
    }
    const struct picks none = route(trial, *args, logits, &rows[PADDING], 1);
    REQUIRE(trial, picks_pad(&none, 0) && none.starts[args->routing.experts] == 0);
}

static void expect_spoiled_row(struct trial *trial, const struct picks *picks, size_t row, uint32_t experts)
{
    const uint32_t *picked = picks->experts + row * picks->top_k;
    for (uint32_t rank = 0; rank < picks->top_k; rank++) {
        REQUIRE(trial, picked[rank] < experts && isnan(picks->weights[row * picks->top_k + rank]));
        for (uint32_t other = 0; other < rank; other++) REQUIRE(trial, picked[other] != picked[rank]);
    }
}

/* Each value spoils one logit of a row, and all of another. The first row stays as it was. */
static void check_non_finite(struct trial *trial, const struct route_args *args, const float *logits,
                             const struct picks *all)
{
    static const float values[] = {NAN, -NAN, INFINITY, -INFINITY};
    enum { ROWS = 1 + 2 * COUNT_OF(values) };
    const uint32_t experts = args->routing.experts;
    float *spoiled = chosen_rows(trial, logits, experts, (const uint32_t[ROWS]){0}, ROWS);
    for (size_t i = 0; i < COUNT_OF(values); i++) {
        spoiled[(2 * i + 1) * experts + random_below(trial, experts)] = values[i];
        for (uint32_t expert = 0; expert < experts; expert++)
            spoiled[(2 * i + 2) * experts + expert] = values[i];
    }
    const struct picks picks = route(trial, *args, spoiled, (const struct batch_row[ROWS]){{0}}, ROWS);
    expect_same_row(trial, "a row beside spoiled ones", &picks, 0, all, 0);
    for (size_t row = 1; row < ROWS; row++) expect_spoiled_row(trial, &picks, row, experts);
}

/* Few values, which leave ties. Most make a merit negative, and so worse than a dropped group's zeros would
 * be. */
static const float *random_choice_bias(struct trial *trial, uint32_t experts)
{
    float *bias = TRIAL_ARRAY(trial, float, experts);
    for (uint32_t i = 0; i < experts; i++) bias[i] = (float)random_below(trial, 4) / 4 - 1;
    return device_floats(trial, bias, experts);
}

static void check_route(struct trial *trial, const void *argument)
{
    const struct route_shape *shape = argument;
    const uint32_t experts = shape->routing.experts, top_k = shape->routing.top_k,
                   count = shape->rows * top_k;
    device_demand(trial, (struct backend_demand){.rows = shape->rows, .picks = count, .experts = experts});
    struct route_args args = {.routing = shape->routing};
    if (shape->choice_bias) args.choice_bias = random_choice_bias(trial, experts);
    if (shape->expert_scales)
        args.expert_scales = device_floats(trial, random_floats(trial, experts, 2), experts);
    float *logits = TRIAL_ARRAY(trial, float, (size_t)shape->rows *experts);
    for (size_t i = 0; i < (size_t)shape->rows * experts; i++)
        logits[i] = random_logit(trial, i / experts % ROW_KINDS);
    struct batch_row *rows = TRIAL_ARRAY(trial, struct batch_row, shape->rows);
    for (uint32_t row = PADDING; row < shape->rows; row += ROW_KINDS) rows[row].slot = SLOT_NONE;

    const struct picks all = route(trial, args, logits, rows, shape->rows);
    expect_words(trial, "experts", all.experts, count);
    expect_close(trial, "weights", all.weights, count,
                 (struct tolerance){.absolute = 1e-12F, .relative = 1e-5F});
    for (uint32_t rank = 0; rank < top_k; rank++) {
        REQUIRE(trial, all.experts[PADDING * top_k + rank] == EXPERT_NONE);
        REQUIRE(trial, shape->choice_bias || all.experts[EQUAL * top_k + rank] == rank);
    }
    check_other_batches(trial, &args, logits, rows, &all);
    check_non_finite(trial, &args, logits, &all);
}

#define ROUTE(name, size, rows, expert_count, picked, ...)                                              \
    {                                                                                                   \
        "route/" name "/" #rows "x" #picked "of" #expert_count, size, check_route,                      \
            &(const struct route_shape){rows, .routing.experts = expert_count, .routing.top_k = picked, \
                                        __VA_ARGS__},                                                   \
    }
#define SOFTMAX(normalised) \
    .routing.scoring = SCORING_SOFTMAX, .routing.normalises = (normalised), .routing.scale = 1
#define SIGMOID(normalised) \
    .routing.scoring = SCORING_SIGMOID, .routing.normalises = (normalised), .routing.scale = 2.5F
#define GROUPS(kept, count) .routing.groups = (count), .routing.kept_groups = (kept)

const struct kernel_case route_cases[] = {
    ROUTE("softmax", SIZE_SMALL, 40, 32, 8, SOFTMAX(true)),
    ROUTE("softmax", SIZE_SMALL, 9, 1, 1, SOFTMAX(true)),
    ROUTE("softmax", SIZE_SMALL, 19, 5, 5, SOFTMAX(true)),
    ROUTE("softmax-raw", SIZE_SMALL, 27, 67, 3, SOFTMAX(false)),
    ROUTE("softmax-scaled", SIZE_SMALL, 18, 128, 8, SOFTMAX(true), .expert_scales = true),
    ROUTE("softmax-most", SIZE_SMALL, 10, 1024, 32, SOFTMAX(false)),
    ROUTE("softmax-tall", SIZE_SMALL, 300, 8, 2, SOFTMAX(true)),
    ROUTE("sigmoid", SIZE_SMALL, 27, 160, 8, SIGMOID(true), GROUPS(1, 1), .choice_bias = true),
    ROUTE("sigmoid-raw", SIZE_SMALL, 18, 7, 2, SIGMOID(false)),
    ROUTE("groups", SIZE_SMALL, 63, 24, 4, SIGMOID(true), GROUPS(2, 8), .choice_bias = true),
    ROUTE("groups-unbiased", SIZE_SMALL, 27, 100, 6, SIGMOID(true), GROUPS(1, 2)),
    ROUTE("groups-just-enough", SIZE_SMALL, 27, 10, 4, SIGMOID(false), GROUPS(2, 5), .choice_bias = true),
    ROUTE("groups-most", SIZE_SMALL, 9, 1024, 32, SIGMOID(true), GROUPS(40, 512), .choice_bias = true),
    ROUTE("softmax", SIZE_MEDIUM, 2100, 128, 8, SOFTMAX(true)),
    ROUTE("groups", SIZE_MEDIUM, 130, 256, 8, SIGMOID(true), GROUPS(4, 8), .choice_bias = true),
    {0},
};
