/* Picks each row's experts, and sorts the picks by expert. Sums go by ascending expert, or by rank. */
#include "common/check.h"
#include "common/numbers.h"
#include "kernels/cpu/ops/ops.h"
#include "kernels/math/routing.h"

enum { TASK_ROWS = 16 };

/* Keeps the `count` greatest keys that it is offered, in descending order. They start as zeros. */
static void offer(uint64_t *best, uint32_t count, uint64_t key)
{
    if (key < best[count - 1]) return;
    uint32_t place = count - 1;
    for (; place > 0 && best[place - 1] < key; place--) best[place] = best[place - 1];
    best[place] = key;
}

static void offer_experts(uint64_t *best, uint32_t top_k, const float *merits, uint32_t first, uint32_t count)
{
    for (uint32_t expert = first; expert < first + count; expert++)
        offer(best, top_k, routing_key(merits[expert], expert));
}

static void offer_kept_groups(uint64_t *best, const struct routing *routing, const float *merits)
{
    const uint32_t size = routing->experts / routing->groups;
    uint64_t kept[MAX_EXPERTS / 2];
    memset(kept, 0, routing->kept_groups * sizeof *kept);
    for (uint32_t group = 0; group < routing->groups; group++)
        offer(kept, routing->kept_groups,
              routing_key(routing_group_merit(merits + (size_t)group * size, size), group));
    for (uint32_t i = 0; i < routing->kept_groups; i++)
        offer_experts(best, routing->top_k, merits, routing_key_index(kept[i]) * size, size);
}

static void pick(uint32_t *experts, const struct route_args *args, const float *logits)
{
    const struct routing *routing = &args->routing;
    float merits[MAX_EXPERTS] = {0};
    for (uint32_t expert = 0; expert < routing->experts; expert++)
        merits[expert] = routing_merit(routing->scoring, logits, args->choice_bias, expert);
    uint64_t best[MAX_TOP_K] = {0};
    if (routing_has_groups(routing))
        offer_kept_groups(best, routing, merits);
    else
        offer_experts(best, routing->top_k, merits, 0, routing->experts);
    for (uint32_t rank = 0; rank < routing->top_k; rank++) experts[rank] = routing_key_index(best[rank]);
}

static bool all_finite(const float *logits, uint32_t count)
{
    bool finite = true;
    for (uint32_t i = 0; i < count; i++) finite &= float_is_finite(logits[i]);
    return finite;
}

static void weigh(float *weights, const uint32_t *experts, const struct route_args *args, const float *logits)
{
    const struct routing *routing = &args->routing;
    const bool sums_all = routing_sums_all(routing), finite = all_finite(logits, routing->experts);
    const float greatest = logits[experts[0]];
    float sum = 0;
    for (uint32_t i = 0; i < (sums_all ? routing->experts : routing->top_k); i++)
        sum += routing_score(routing->scoring, logits[sums_all ? i : experts[i]], greatest);
    for (uint32_t rank = 0; rank < routing->top_k; rank++) {
        const float score = routing_score(routing->scoring, logits[experts[rank]], greatest);
        weights[rank] = finite ? routing_weight(routing, score, sum) : NAN;
        if (args->expert_scales) weights[rank] *= args->expert_scales[experts[rank]];
    }
}

static void route_row(const struct route_args *args, size_t row)
{
    const uint32_t top_k = args->routing.top_k;
    uint32_t *experts = args->picks.experts + row * top_k;
    float *weights = args->picks.weights + row * top_k;
    if (args->rows[row].slot == SLOT_NONE) {
        for (uint32_t rank = 0; rank < top_k; rank++) experts[rank] = EXPERT_NONE, weights[rank] = 0;
        return;
    }
    const float *logits = args->logits + row * args->routing.experts;
    pick(experts, args, logits);
    weigh(weights, experts, args, logits);
}

static void route_task(const void *job, uint32_t task, uint32_t thread)
{
    (void)thread;
    const struct route_args *args = job;
    for (uint32_t row = task * TASK_ROWS; row < MIN((task + 1) * TASK_ROWS, args->picks.rows); row++)
        route_row(args, row);
}

/* Counts to find where each expert's picks end, then places them from the last to the first. */
static void sort_by_expert(const struct picks *picks, uint32_t experts)
{
    const uint32_t count = picks->rows * picks->top_k;
    memset(picks->starts, 0, (experts + 1) * sizeof *picks->starts);
    for (uint32_t i = 0; i < count; i++)
        if (picks->experts[i] != EXPERT_NONE) picks->starts[picks->experts[i]]++;
    for (uint32_t expert = 0; expert < experts; expert++) picks->starts[expert + 1] += picks->starts[expert];
    for (uint32_t i = count; i-- > 0;)
        if (picks->experts[i] != EXPERT_NONE) picks->by_expert[--picks->starts[picks->experts[i]]] = i;
}

void ISA(cpu_route)(const struct cpu_context *cpu, const struct route_args *args)
{
    const struct routing *routing = &args->routing;
    CHECK(routing->experts <= MAX_EXPERTS && routing->top_k == args->picks.top_k);
    CHECK(routing->top_k > 0 && routing->top_k <= MIN(routing->experts, MAX_TOP_K));
    CHECK(!routing_has_groups(routing) ||
          (routing->groups <= routing->experts / 2 && routing->kept_groups <= routing->groups &&
           routing->experts / routing->groups * routing->kept_groups >= routing->top_k));
    pool_run(cpu->pool, DIVIDE_UP(args->picks.rows, TASK_ROWS), route_task, args);
    sort_by_expert(&args->picks, routing->experts);
}
