/* When one tenant must give up slots, pages or states for another. Whatever is free goes to anyone, so these
 * rules hold only when something is lacking.
 *
 * A tenant's load is its part of the slots or of the pages, whichever is larger, over its weight: dominant
 * resource fairness. One gives way while it would still have more of what is lacking than the other's load.
 * So that a light one is not shut out, its first sequence needs only that the giver has about its due. A
 * tenant's last sequence goes only if it fills much of the cache, and not before it has got further than it
 * had ever been. */
#include "router/schedule/state.h"

enum {
    KEPT_PART = 8,       /* So much of the cache is kept for others' prefixes, from any who run on more. */
    MODEST_PART = 16,    /* A tenant that asks for no more is modest. */
    PATIENCE_STEPS = 64, /* For so long the head of the line lets others pass. */
    WAITS_PER_OWED_STEP = 4,
};

static const double NEARLY = 0.875;

static uint32_t total_pages(const struct scheduler *scheduler)
{
    return block_pool_census(scheduler->pool).total;
}

static bool is_large(const struct scheduler *scheduler, int64_t pages)
{
    return pages > total_pages(scheduler) / KEPT_PART;
}

/* Those that it holds or counts on. */
static int64_t pages_of(const struct scheduler *scheduler, const struct tenant *tenant)
{
    int64_t pages = tenant->pages.referenced;
    const struct sequence *sequence;
    TAILQ_FOREACH(sequence, &tenant->running, tenant_link) pages += promised_pages(scheduler, sequence);
    return pages;
}

void weigh_pages(const struct scheduler *scheduler, struct tenant *tenant)
{
    if (is_shared(scheduler))
        tenant_set_page_slots(tenant, (double)pages_of(scheduler, tenant) * scheduler->capacity.slots /
                                          total_pages(scheduler));
}

void note_admission(const struct scheduler *scheduler, struct sequence *sequence)
{
    struct tenant *tenant = sequence->job->tenant;
    const struct head *head = &scheduler->head;
    const uint64_t waited = sequence->yielded_step ? scheduler->step - sequence->yielded_step : 0;
    sequence->owed_steps += (uint32_t)MIN(waited / WAITS_PER_OWED_STEP, PATIENCE_STEPS);
    sequence->yielded_step = 0;
    sequence->admitted_round = scheduler->round;
    sequence->passed_head = head->tenant && head->tenant != tenant ? head->number : 0;
    sequence->keeps_to_line = false;
    weigh_pages(scheduler, tenant);
}

/* ---- Giving way */

static void displace(struct scheduler *scheduler, struct sequence *sequence)
{
    sequence->job->tenant->yielded_round = scheduler->round;
    sequence->yielded_step = scheduler->step;
    scheduler->yields++;
    preempt_sequence(scheduler, sequence);
}

/* A paused one, or else the last. The first goes only if it is alone, so that the tenant gets somewhere. */
static struct sequence *least_missed(const struct scheduler *scheduler, const struct tenant *tenant)
{
    struct sequence *sequence, *last = NULL;
    TAILQ_FOREACH_REVERSE(sequence, &tenant->running, sequence_list, tenant_link) {
        if (sequence->job->paused) return sequence;
        const bool may_go = tenant->running_count == 1 || sequence != TAILQ_FIRST(&tenant->running);
        if (!last && may_go && may_be_displaced(scheduler, sequence)) last = sequence;
    }
    return last;
}

bool give_way(struct scheduler *scheduler, struct tenant *giver)
{
    struct sequence *sequence = least_missed(scheduler, giver);
    if (sequence) displace(scheduler, sequence);
    return sequence != NULL;
}

static bool may_lose_last(const struct scheduler *scheduler, const struct tenant *tenant, int64_t pages)
{
    const struct sequence *last = TAILQ_FIRST(&tenant->running);
    return is_large(scheduler, pages) &&
           (last->job->paused || (last->prefix.computed > last->reached && last->owed_steps == 0));
}

/* ---- Slots */

struct tenant *find_slot_giver(const struct scheduler *scheduler, const struct tenant *tenant, bool is_new)
{
    struct tenant *giver = tenants_most_slots(&scheduler->tenants);
    if (!giver || giver == tenant) return NULL;
    const double slots = giver->running_count;
    if (tenant->running_count > 0)
        return (slots - 1) / giver->weight >= tenant_next_load(tenant) ? giver : NULL;
    /* One that has waited takes no slot that is due, or each that came free would change hands twice. */
    return slots > tenant_due(giver, scheduler->capacity.slots) * (is_new ? NEARLY : 1) ? giver : NULL;
}

/* ---- Pages */

/* What a tenant would hold with a further sequence. */
struct claim {
    const struct tenant *tenant;
    int64_t pages;
    double load; /* In pages for its weight. Its slots count instead if they are a larger part of all. */
    bool is_modest;
};

static struct claim claim_of(const struct scheduler *scheduler, const struct tenant *tenant, int64_t more)
{
    const uint32_t short_pages = SHORT_ROWS / TOKENS_PER_BLOCK * cache_block_pages(scheduler->capacity.cache);
    const int64_t pages = pages_of(scheduler, tenant) + more;
    const double slot_pages =
        (tenant->running_count + 1.0) * total_pages(scheduler) / scheduler->capacity.slots;
    return (struct claim){tenant, pages, MAX((double)pages, slot_pages) / tenant->weight,
                          pages <= MAX(total_pages(scheduler) / MODEST_PART, short_pages)};
}

int64_t missing_pages(const struct scheduler *scheduler, const struct sequence *sequence)
{
    const struct tenant *tenant = sequence->job->tenant, *head = scheduler->head.tenant;
    const int64_t needed = pages_to_start(scheduler, sequence), missing = needed - spare_pages(scheduler);
    const bool passes = head && head != tenant;
    if (passes && sequence->keeps_to_line) return INT32_MAX;
    if (!passes && scheduler->kept_pages == 0) return missing;
    const struct claim claim = claim_of(scheduler, tenant, needed);
    const bool is_first = tenant->running_count == 0;
    const int64_t kept = !is_first && is_large(scheduler, claim.pages) ? scheduler->kept_pages : 0;
    if (!passes || (is_first && claim.is_modest)) return missing + kept;
    return MAX(missing + kept, claim.pages - (int64_t)tenant_due(tenant, total_pages(scheduler)));
}

static bool outweighs(const struct tenant *giver, int64_t pages, struct claim claim)
{
    return (double)pages / giver->weight >= claim.load;
}

static bool dwarfs(int64_t pages, struct claim claim)
{
    return claim.is_modest && pages >= 2 * claim.pages;
}

static bool owes_pages(const struct scheduler *scheduler, const struct tenant *giver, int64_t pages,
                       const struct claim *claim)
{
    if (giver == claim->tenant) return false;
    if (giver->running_count == 1) return dwarfs(pages, *claim) && may_lose_last(scheduler, giver, pages);
    if (outweighs(giver, pages - pages / giver->running_count, *claim)) return true;
    return claim->tenant->running_count == 0 && dwarfs(pages, *claim) &&
           (double)pages > NEARLY * tenant_due(giver, total_pages(scheduler));
}

typedef bool giver_test(const struct scheduler *scheduler, const struct tenant *giver, int64_t pages,
                        const struct claim *claim);

/* Of those that pass the test, the one with the most pages for its weight gives up a sequence. */
static bool take_from_heaviest(struct scheduler *scheduler, giver_test *test, const struct claim *claim)
{
    struct tenant *heaviest = NULL;
    int64_t most = 0;
    for (size_t i = 0; i < scheduler->tenants.running.count; i++) {
        struct tenant *tenant = tenants_running_at(&scheduler->tenants, i);
        const int64_t pages = pages_of(scheduler, tenant);
        if (heaviest && pages * heaviest->weight <= most * tenant->weight) continue;
        if (!test(scheduler, tenant, pages, claim) || !least_missed(scheduler, tenant)) continue;
        heaviest = tenant;
        most = pages;
    }
    return heaviest && give_way(scheduler, heaviest);
}

/* Drops another's stem that no sequence runs on: any, or one whose tenant has more than the claim. */
static bool drop_idle_stem(struct scheduler *scheduler, struct claim claim, bool any)
{
    struct job *job;
    TAILQ_FOREACH_REVERSE(job, &scheduler->stems, job_list, stem_link) {
        const int64_t pages = job->tenant->pages.referenced;
        if (job->running_count > 0 || job->tenant == claim.tenant ||
            !(any || outweighs(job->tenant, pages, claim) || dwarfs(pages, claim)))
            continue;
        release_stem(scheduler, job);
        return true;
    }
    return false;
}

static bool has_passed_head(const struct scheduler *scheduler, const struct sequence *sequence)
{
    return sequence->passed_head == scheduler->head.number;
}

/* Whether the head of the line has waited long enough, and now waits only for those who have passed it. */
static bool head_is_overdue(const struct scheduler *scheduler, int64_t needed)
{
    if (scheduler->step < scheduler->head.step + PATIENCE_STEPS) return false;
    int64_t earlier = 0;
    const struct sequence *sequence;
    TAILQ_FOREACH(sequence, &scheduler->running, link)
        if (!has_passed_head(scheduler, sequence)) earlier += most_pages_of(scheduler, sequence);
    return earlier == 0 || earlier + needed + scheduler->kept_pages <= total_pages(scheduler);
}

static bool displace_passer(struct scheduler *scheduler)
{
    struct sequence *sequence;
    TAILQ_FOREACH_REVERSE(sequence, &scheduler->running, sequence_list, link) {
        if (!has_passed_head(scheduler, sequence) || !may_be_displaced(scheduler, sequence)) continue;
        displace(scheduler, sequence);
        sequence->keeps_to_line = true;
        return true;
    }
    return false;
}

bool claim_pages(struct scheduler *scheduler, struct sequence *sequence)
{
    if (!is_shared(scheduler)) return false;
    const struct tenant *tenant = sequence->job->tenant;
    const int64_t needed = pages_to_start(scheduler, sequence);
    const struct claim claim = claim_of(scheduler, tenant, needed);
    /* One that may not pass the head of the line has no use for more room. */
    if (missing_pages(scheduler, sequence) > needed - spare_pages(scheduler) + scheduler->kept_pages)
        return false;
    if (drop_idle_stem(scheduler, claim, false) || take_from_heaviest(scheduler, owes_pages, &claim))
        return true;
    return scheduler->head.tenant == tenant && head_is_overdue(scheduler, needed) &&
           (drop_idle_stem(scheduler, claim, true) || displace_passer(scheduler));
}

/* ---- Outputs that outgrow the cache */

static uint32_t count_kept_pages(const struct scheduler *scheduler)
{
    const uint32_t most = total_pages(scheduler) / KEPT_PART;
    uint32_t cached = block_pool_owned_cached(scheduler->pool);
    for (size_t i = 0; i < scheduler->tenants.running.count; i++) {
        const struct tenant *tenant = tenants_running_at(&scheduler->tenants, i);
        /* These have more use for the room. */
        if (is_large(scheduler, tenant->pages.referenced) || tenant->waiting_jobs > 0)
            cached -= tenant->pages.cached;
    }
    return MIN(cached, most);
}

static bool may_give_for_running(const struct scheduler *scheduler, const struct tenant *giver, int64_t pages,
                                 const struct claim *claim)
{
    (void)claim;
    return giver->running_count > 1 ||
           (scheduler->tenants.running.count > 1 && may_lose_last(scheduler, giver, pages));
}

static bool may_give_for_cached(const struct scheduler *scheduler, const struct tenant *giver, int64_t pages,
                                const struct claim *claim)
{
    (void)claim;
    return giver->running_count > 1 && is_large(scheduler, pages);
}

void keep_promises(struct scheduler *scheduler)
{
    scheduler->kept_pages = 0;
    if (scheduler->tenants.busy_count + scheduler->tenants.idle_count == 1) return;
    /* While half of the cache is to spare, a bound will do, and spares a visit to each tenant. */
    scheduler->kept_pages = MIN(block_pool_owned_cached(scheduler->pool), total_pages(scheduler) / KEPT_PART);
    if (pages_after_known_tokens(scheduler) > total_pages(scheduler) / 2) return;
    scheduler->kept_pages = count_kept_pages(scheduler);
    for (int64_t left; (left = pages_after_known_tokens(scheduler)) < scheduler->kept_pages;)
        if (!take_from_heaviest(scheduler, left < 0 ? may_give_for_running : may_give_for_cached, NULL))
            return;
}

/* ---- States */

bool claim_state(struct scheduler *scheduler, const struct tenant *tenant)
{
    struct job *job, *heaviest = NULL;
    double most = tenant->running_count > 0 ? holder_load(&tenant->states) : 0;
    TAILQ_FOREACH_REVERSE(job, &scheduler->stems, job_list, stem_link) {
        if (job->tenant == tenant || holder_load(&job->tenant->states) <= most) continue;
        heaviest = job;
        most = holder_load(&job->tenant->states);
    }
    if (heaviest) release_stem(scheduler, heaviest);
    return heaviest != NULL;
}
