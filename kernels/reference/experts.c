#include "common/check.h"
#include "kernels/math/epilogue.h"
#include "kernels/reference/kernels.h"
#include "kernels/reference/sums.h"

/* ---- Routing */

/* The lowest of the best that are open, which it closes. NaN is worse than any number. */
static uint32_t take_best(const float *merits, bool *open, uint32_t count)
{
    uint32_t best = count;
    for (uint32_t i = 0; i < count; i++)
        if (open[i] &&
            (best == count || merits[i] > merits[best] || (isnan(merits[best]) && !isnan(merits[i]))))
            best = i;
    CHECK(best < count);
    open[best] = false;
    return best;
}

static void open_all(bool *open, uint32_t count)
{
    for (uint32_t i = 0; i < count; i++) open[i] = true;
}

static void close_dropped_groups(const struct routing *routing, const float *merits, bool *open)
{
    const uint32_t size = routing->experts / routing->groups;
    CHECK(size >= 2);
    float group_merits[MAX_EXPERTS] = {0};
    bool dropped[MAX_EXPERTS] = {0};
    for (size_t group = 0; group < routing->groups; group++) {
        const float *members = merits + group * size;
        const float best = members[take_best(members, open + group * size, size)];
        group_merits[group] = best + members[take_best(members, open + group * size, size)];
    }
    open_all(dropped, routing->groups);
    for (uint32_t i = 0; i < routing->kept_groups; i++) take_best(group_merits, dropped, routing->groups);
    for (uint32_t expert = 0; expert < routing->experts; expert++) open[expert] = !dropped[expert / size];
}

/* Merits are floats, as in the models' own code: what rounds to the same float is a tie. */
static void pick(const struct route_args *args, const float *logits, uint32_t *experts)
{
    const struct routing *routing = &args->routing;
    const bool by_score = routing->scoring == SCORING_SIGMOID;
    float merits[MAX_EXPERTS] = {0};
    bool open[MAX_EXPERTS] = {0};
    for (uint32_t i = 0; i < routing->experts; i++)
        merits[i] =
            by_score ? (float)sigmoid(logits[i]) + (args->choice_bias ? args->choice_bias[i] : 0) : logits[i];
    open_all(open, routing->experts);
    if (by_score && routing->groups >= 2) close_dropped_groups(routing, merits, open);
    for (uint32_t rank = 0; rank < routing->top_k; rank++)
        experts[rank] = take_best(merits, open, routing->experts);
}

static double score(const struct routing *routing, const float *logits, uint32_t expert)
{
    double inverse = 0;
    for (uint32_t i = 0; i < routing->experts; i++)
        inverse += isfinite(logits[i]) ? exp((double)logits[i] - logits[expert]) : NAN;
    return routing->scoring == SCORING_SOFTMAX || isnan(inverse) ? 1 / inverse : sigmoid(logits[expert]);
}

static void weigh(const struct route_args *args, const float *logits, const uint32_t *experts, float *weights)
{
    const struct routing *routing = &args->routing;
    double sum = routing->scoring == SCORING_SIGMOID ? 1e-20 : 0;
    for (uint32_t rank = 0; rank < routing->top_k; rank++) sum += score(routing, logits, experts[rank]);
    for (uint32_t rank = 0; rank < routing->top_k; rank++) {
        const double share = score(routing, logits, experts[rank]) / (routing->normalises ? sum : 1);
        weights[rank] =
            (float)(share * routing->scale * (args->expert_scales ? args->expert_scales[experts[rank]] : 1));
    }
}

static void sort_by_expert(const struct picks *picks, uint32_t experts)
{
    uint32_t placed = 0;
    for (uint32_t expert = 0; expert < experts; expert++) {
        picks->starts[expert] = placed;
        for (uint32_t i = 0; i < picks->rows * picks->top_k; i++)
            if (picks->experts[i] == expert) picks->by_expert[placed++] = i;
    }
    picks->starts[experts] = placed;
}

void reference_route(struct backend *backend, const struct route_args *args)
{
    (void)backend;
    const struct picks *picks = &args->picks;
    CHECK(args->routing.experts <= MAX_EXPERTS && args->routing.top_k == picks->top_k);
    for (size_t row = 0; row < picks->rows; row++) {
        const float *logits = args->logits + row * args->routing.experts;
        uint32_t *experts = picks->experts + row * picks->top_k;
        float *weights = picks->weights + row * picks->top_k;
        for (uint32_t rank = 0; rank < picks->top_k; rank++) experts[rank] = EXPERT_NONE, weights[rank] = 0;
        if (args->rows[row].slot == SLOT_NONE) continue;
        pick(args, logits, experts);
        weigh(args, logits, experts, weights);
    }
    sort_by_expert(picks, args->routing.experts);
}

/* ---- The experts' work */

void reference_grouped_matmul(struct backend *backend, const struct grouped_matmul_args *args)
{
    const enum number_type type = backend->operand_type;
    const enum number_type out_type = epilogue_gives_operands(args->epilogue) ? type : NUMBER_F32;
    const struct plain_matrix *stack = (const void *)args->weights;
    const size_t inputs = stack->shape.inputs, outputs = stack->shape.outputs;
    for (size_t i = 0; i < (size_t)args->picks.rows * args->picks.top_k; i++) {
        const uint32_t expert = args->picks.experts[i];
        if (expert == EXPERT_NONE) continue;
        CHECK(expert < stack->shape.experts);
        struct plain_matrix alone = {stack->shape, stack->weights + expert * outputs * inputs,
                                     stack->order ? stack->order + expert * inputs : NULL};
        alone.shape.experts = 0;
        const struct matmul_args one = {
            .out = number_at(args->out, out_type, i * args->out_stride),
            .in = number_at(args->in, type, (args->in_by_pick ? i : i / args->picks.top_k) * inputs),
            .weights = (const struct matrix *)&alone,
            .bias = args->bias ? args->bias + expert * outputs : NULL,
            .rows = 1,
            .epilogue = args->epilogue};
        reference_matmul(backend, &one);
    }
}

void reference_combine(struct backend *backend, const struct combine_args *args)
{
    (void)backend;
    const struct picks *picks = &args->picks;
    for (size_t row = 0; row < picks->rows; row++) {
        if (picks->experts[row * picks->top_k] == EXPERT_NONE) continue;
        for (uint32_t column = 0; column < args->width; column++) {
            float sum = 0;
            for (size_t i = row * picks->top_k; i < (row + 1) * picks->top_k; i++)
                sum = fmaf(args->in[i * args->width + column], picks->weights[i], sum);
            args->out[row * args->out_stride + column] = sum;
        }
    }
}
