#include "router/draft/policy.h"

#include "common/numbers.h"

/* Each possible draft token gets a level from its chance of acceptance: level 1 is nearly certain, and
 * level 0 is drafted whatever it costs. A step drafts all tokens up to one level, so the search is over
 * levels and its cost is linear in the sequences. */
enum { LEVEL_COUNT = 20 };

/* How far past the chosen length a drafter may go when it is sure of its guesses. */
enum { CONFIDENT_EXTRA_TOKENS = 3 };

/* A drafter's first passes find the caches cold. It takes this many for them to be forgotten. */
enum { SETTLED_MEASUREMENTS = 16 };

static const float PRIOR_ACCEPTANCE = 0.8F, PRIOR_TRIALS = 6;
/* With experts, only drafts that are far better than that pay, so that prior alone would never try one. */
static const float HOPED_ACCEPTANCE = 0.95F;
/* Old evidence fades at every step, so that a drafter that was given up on is tried again. */
static const float SEQUENCE_FADE = 0.97F, SERVER_FADE = 0.99F;
/* Until it has been measured, a drafter's pass is taken to cost this share of the target's. */
static const double PRIOR_DRAFT_COST = 0.3, LEAST_DRAFT_SHARE = 0.05;
/* A draft must promise this much, as the estimates are rough. With experts, a batch's drafts have
 * taken about 15% longer than the curves said. */
static const double LEAST_GAIN = 1.03, LEAST_SPARSE_BATCH_GAIN = 1.15;

static float acceptance_rate(const struct acceptance *record, float prior)
{
    return (record->accepted + PRIOR_TRIALS * prior) / (record->tried + PRIOR_TRIALS);
}

static void fade(struct acceptance *record, float factor)
{
    record->accepted *= factor;
    record->tried *= factor;
}

/* The tokens that one drafter offers one sequence. */
struct offer {
    const struct guess *guess;
    float rate; /* Of the worker's drafter. */
    uint32_t count, demanded;
    bool by_worker;
};

static struct offer make_offer(const struct draft_policy *policy, const struct draft_choice *choice,
                               bool with_worker)
{
    const struct guess *guess = &choice->guess;
    const float rate =
        acceptance_rate(choice->acceptance, acceptance_rate(&policy->acceptance, PRIOR_ACCEPTANCE));
    /* A guess costs no pass, so it wins even if it is a little less likely. */
    const bool guess_wins = guess->count > 0 && (guess->chances[0] >= 0.85F * rate ||
                                                 (guess->predicted && guess->chances[0] >= 0.5F));
    struct offer offer = {.guess = guess, .rate = rate, .by_worker = with_worker && !guess_wins};
    offer.count = offer.by_worker ? choice->most_tokens : guess->count;
    if (offer.by_worker)
        offer.demanded = policy->worker_demanded;
    else if (guess->predicted)
        while (offer.demanded < offer.count && guess->chances[offer.demanded] >= 0.5F) offer.demanded++;
    return offer;
}

/* That the target accepts this token and all before it, given the chance of those before. */
static float chance_of(const struct offer *offer, uint32_t token, float before)
{
    return offer->by_worker ? before * offer->rate : offer->guess->chances[token];
}

static uint32_t level_of(const struct offer *offer, uint32_t token, float chance)
{
    return token < offer->demanded ? 0 : 1 + (uint32_t)((1 - chance) * LEVEL_COUNT);
}

static uint32_t tokens_within(const struct offer *offer, uint32_t level)
{
    float chance = 1;
    for (uint32_t i = 0; i < offer->count; i++) {
        chance = chance_of(offer, i, chance);
        if (level_of(offer, i, chance) > level) return i;
    }
    return offer->count;
}

/* What some draft tokens would add to a step. */
struct tally {
    double expected_tokens;
    uint32_t rows, worker_rows, worker_passes;
};

static void tally_offer(const struct offer *offer, struct tally levels[LEVEL_COUNT])
{
    float chance = 1;
    for (uint32_t i = 0; i < offer->count; i++) {
        chance = chance_of(offer, i, chance);
        const uint32_t level = level_of(offer, i, chance);
        if (level >= LEVEL_COUNT) return;
        struct tally *tally = &levels[level];
        tally->expected_tokens += chance;
        tally->rows++;
        if (!offer->by_worker) continue;
        tally->worker_rows++;
        tally->worker_passes = MAX(tally->worker_passes, i + 1);
    }
}

/* Tokens for each floor of the target's pass. */
static double speed_with(const struct draft_policy *policy, const struct tally *drafts, uint32_t rows)
{
    double time = pass_cost_relative(&policy->verify, rows + drafts->rows);
    if (drafts->worker_passes > 0) {
        const bool measured = policy->draft.floor_seconds > 0 && policy->verify.floor_seconds > 0;
        const double floor =
            measured ? policy->draft.floor_seconds / policy->verify.floor_seconds : PRIOR_DRAFT_COST;
        const double pass_rows = (double)drafts->worker_rows / drafts->worker_passes;
        time += drafts->worker_passes * floor * pass_cost_relative(&policy->draft, pass_rows);
    }
    return (rows + drafts->expected_tokens) / time;
}

struct strategy {
    bool with_worker;
    uint32_t level;
    double speed;
    bool is_trial; /* The worker drafts one token for each sequence, to learn how its drafts fare. */
};

static struct strategy best_level(const struct draft_policy *policy, const struct draft_choice *choices,
                                  uint32_t count, bool with_worker)
{
    struct tally levels[LEVEL_COUNT] = {0};
    for (uint32_t i = 0; i < count; i++) {
        const struct offer offer = make_offer(policy, &choices[i], with_worker);
        tally_offer(&offer, levels);
    }
    struct tally sum = levels[0];
    const double least_gain = policy->sparsity.layers && count > 1 ? LEAST_SPARSE_BATCH_GAIN : LEAST_GAIN;
    struct strategy best = {with_worker, .speed = least_gain * speed_with(policy, &sum, count)};
    for (uint32_t level = 1; level < LEVEL_COUNT; level++) {
        sum.expected_tokens += levels[level].expected_tokens;
        sum.rows += levels[level].rows;
        sum.worker_rows += levels[level].worker_rows;
        sum.worker_passes = MAX(sum.worker_passes, levels[level].worker_passes);
        const double speed = speed_with(policy, &sum, count);
        if (speed > best.speed) best = (struct strategy){with_worker, level, .speed = speed};
    }
    return best;
}

static struct strategy best_strategy(const struct draft_policy *policy, const struct draft_choice *choices,
                                     uint32_t count)
{
    const struct strategy first = best_level(policy, choices, count, policy->worker_drafts);
    if (!policy->worker_drafts || policy->worker_demanded) return first;
    const struct strategy without = best_level(policy, choices, count, false);
    return without.speed >= first.speed ? without : first;
}

/* Tries the worker's drafter while the evidence leaves hope that it would pay. */
static struct strategy choose_strategy(const struct draft_policy *policy, const struct draft_choice *choices,
                                       uint32_t count)
{
    struct strategy strategy = best_strategy(policy, choices, count);
    if (strategy.with_worker || !policy->worker_drafts || policy->sparsity.layers == 0) return strategy;
    struct draft_policy hopeful = *policy;
    hopeful.acceptance.accepted += PRIOR_TRIALS * (HOPED_ACCEPTANCE - PRIOR_ACCEPTANCE);
    if (hopeful.draft.measurements < SETTLED_MEASUREMENTS) hopeful.draft.floor_seconds = 0;
    strategy.with_worker = strategy.is_trial =
        best_level(&hopeful, choices, count, true).speed > strategy.speed;
    return strategy;
}

/* The drafter can change when the workers restart. Any but `self` is taken to be dense. */
static void fit_costs_to_experts(struct draft_policy *policy)
{
    const struct sparsity *sparsity = &policy->sparsity;
    if (sparsity->layers == 0) return;
    policy->verify.picked_share = policy->draft.picked_share = (double)sparsity->top_k / sparsity->experts;
    policy->verify.routed_share = sparsity->routed_share;
    policy->draft.routed_share = policy->drafts_with_self ? sparsity->routed_share : 0;
    policy->draft.spread = 1; /* Its rows are of different sequences. */
}

static void choose_fixed(const struct draft_policy *policy, struct draft_choice *choice)
{
    choice->by_worker = policy->worker_drafts && !choice->guess.predicted && !choice->guess.forced;
    choice->tokens = MIN(policy->fixed_tokens, choice->by_worker ? choice->most_tokens : choice->guess.count);
}

void draft_policy_choose(struct draft_policy *policy, struct draft_choice *choices, uint32_t count,
                         bool thrifty)
{
    policy->verify.sequences = count;
    if (policy->fixed_tokens > 0) {
        for (uint32_t i = 0; i < count; i++) choose_fixed(policy, &choices[i]);
        return;
    }
    fit_costs_to_experts(policy);
    const struct strategy strategy = thrifty ? (struct strategy){.with_worker = policy->worker_demanded}
                                             : choose_strategy(policy, choices, count);
    for (struct draft_choice *choice = choices; choice < choices + count; choice++) {
        const struct offer offer = make_offer(policy, choice, strategy.with_worker);
        choice->by_worker = offer.by_worker;
        choice->tokens = tokens_within(&offer, strategy.level);
        if (choice->by_worker && strategy.is_trial) {
            choice->tokens = MIN(1, choice->most_tokens);
        } else if (choice->by_worker && choice->tokens > 0 && !thrifty) {
            choice->usual_tokens = choice->tokens;
            choice->tokens = MIN(choice->tokens + CONFIDENT_EXTRA_TOKENS, choice->most_tokens);
        }
        fade(choice->acceptance, SEQUENCE_FADE);
    }
    fade(&policy->acceptance, SERVER_FADE);
    fade(&policy->forced_acceptance, SERVER_FADE);
}

void draft_policy_measure(struct draft_policy *policy, struct step_timing step)
{
    fit_costs_to_experts(policy);
    if (step.draft_passes == 0 || step.draft_seconds > 0) {
        pass_cost_measure(&policy->verify, step.rows, step.seconds);
    } else if (policy->verify.floor_seconds > 0) {
        /* The drafter is charged for what the target's pass does not explain. */
        const double verify_seconds =
            policy->verify.floor_seconds * pass_cost_relative(&policy->verify, step.rows);
        step.draft_seconds = MAX(step.seconds - verify_seconds, LEAST_DRAFT_SHARE * step.seconds);
    }
    if (step.draft_passes > 0)
        pass_cost_measure(&policy->draft, (double)step.draft_rows / step.draft_passes,
                          step.draft_seconds / step.draft_passes);
}

static void record_draft(struct acceptance *record, uint32_t drafted, uint32_t accepted)
{
    record->accepted += (float)accepted;
    record->tried += (float)MIN(accepted + 1, drafted); /* Tokens after the first miss were never tried. */
}

void draft_policy_observe(struct draft_policy *policy, struct acceptance *sequence, uint32_t drafted,
                          uint32_t accepted)
{
    record_draft(sequence, drafted, accepted);
    record_draft(&policy->acceptance, drafted, accepted);
}

void draft_policy_rate_forced(const struct draft_policy *policy, struct acceptance *sequence,
                              struct guess *forced)
{
    fade(sequence, SEQUENCE_FADE);
    const float rate =
        acceptance_rate(sequence, acceptance_rate(&policy->forced_acceptance, PRIOR_ACCEPTANCE));
    for (uint32_t i = 0; i < forced->count; i++)
        forced->chances[i] = i ? forced->chances[i - 1] * rate : rate;
}

void draft_policy_observe_forced(struct draft_policy *policy, struct acceptance *sequence, uint32_t drafted,
                                 uint32_t accepted)
{
    record_draft(sequence, drafted, accepted);
    record_draft(&policy->forced_acceptance, drafted, accepted);
}
