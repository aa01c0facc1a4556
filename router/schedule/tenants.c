#include "router/schedule/tenants.h"

#include "common/check.h"
#include "common/memory.h"

/* For how long, and for how many, cached prefixes keep their caller's share. docs/callers.md lists these. */
enum { MOST_IDLE_SECONDS = 300, MOST_IDLE_TENANTS = 16384 };

/* ---- The line */

static void leave_line(struct tenant *tenant)
{
    if (tenant->line) heap_remove(tenant->line, &tenant->in_line);
    tenant->line = NULL;
}

/* After any change of what decides its places. */
static void take_places(struct tenant *tenant)
{
    struct tenants *all = tenant->all;
    const double slots = tenant->running_count;
    if (slots == 0)
        heap_remove(&all->running, &tenant->in_running);
    else
        heap_set(&all->running, &tenant->in_running, slots > 1 ? -slots / tenant->weight : 0);

    struct heap *line = !tenant->waits || tenant->is_aside ? NULL
                        : slots > 0                        ? &all->slotted
                                                           : &all->slotless;
    if (line != tenant->line) leave_line(tenant);
    tenant->line = line;
    /* Time that it did not wait earns it nothing. */
    if (!tenant->has_turn) tenant->turn = MAX(tenant->turn, all->turn);
    tenant->has_turn = tenant->waits && slots == 0;
    if (line) heap_set(line, &tenant->in_line, slots > 0 ? tenant_next_load(tenant) : tenant->turn);
}

void tenant_set_waits(struct tenant *tenant, bool waits)
{
    if (tenant->waits == waits) return;
    tenant->waits = waits;
    take_places(tenant);
}

void tenant_set_page_slots(struct tenant *tenant, double page_slots)
{
    tenant->page_slots = page_slots;
    take_places(tenant);
}

struct tenant *tenants_next_in_line(const struct tenants *tenants, uint32_t slots)
{
    struct tenant *slotless = HEAP_OWNER(heap_top(&tenants->slotless), struct tenant, in_line);
    struct tenant *slotted = HEAP_OWNER(heap_top(&tenants->slotted), struct tenant, in_line);
    const bool is_owed = slotted && tenant_next_load(slotted) <= slots / (double)tenants->busy_weight;
    return is_owed || !slotless ? slotted : slotless;
}

void tenant_set_aside(struct tenant *tenant)
{
    if (tenant->is_aside) return;
    tenant->is_aside = true;
    SLIST_INSERT_HEAD(&tenant->all->aside, tenant, aside_link);
    leave_line(tenant);
}

void tenants_recall(struct tenants *tenants)
{
    for (struct tenant *tenant; (tenant = SLIST_FIRST(&tenants->aside));) {
        SLIST_REMOVE_HEAD(&tenants->aside, aside_link);
        tenant->is_aside = false;
        take_places(tenant);
    }
}

static void set_news(struct tenant *tenant, bool has_news)
{
    if (has_news && !tenant->has_news) TAILQ_INSERT_TAIL(&tenant->all->with_news, tenant, news_link);
    if (!has_news && tenant->has_news) TAILQ_REMOVE(&tenant->all->with_news, tenant, news_link);
    tenant->has_news = has_news;
}

struct tenant *tenants_next_with_news(struct tenants *tenants)
{
    struct tenant *tenant = TAILQ_FIRST(&tenants->with_news);
    if (tenant) set_news(tenant, false);
    return tenant;
}

struct tenant *tenants_most_slots(const struct tenants *tenants)
{
    struct tenant *tenant = HEAP_OWNER(heap_top(&tenants->running), struct tenant, in_running);
    return tenant && tenant->running_count > 1 ? tenant : NULL;
}

/* ---- Coming and going */

void tenants_init(struct tenants *tenants)
{
    *tenants = (struct tenants){0};
    TAILQ_INIT(&tenants->busy);
    TAILQ_INIT(&tenants->idle);
    TAILQ_INIT(&tenants->with_news);
}

static void reset_holders(struct tenant *tenant)
{
    holder_init(&tenant->pages, tenant->weight);
    holder_init(&tenant->states, tenant->weight);
}

void tenants_reset_holders(struct tenants *tenants)
{
    struct tenant *tenant;
    TAILQ_FOREACH(tenant, &tenants->busy, link) reset_holders(tenant);
    TAILQ_FOREACH(tenant, &tenants->idle, link) reset_holders(tenant);
}

static void rest(struct tenant *tenant)
{
    TAILQ_INSERT_TAIL(&tenant->all->idle, tenant, link);
    tenant->all->idle_count++;
    tenant->idle_seconds = tenant->all->now_seconds;
}

static void end_rest(struct tenants *tenants, struct tenant *tenant)
{
    TAILQ_REMOVE(&tenants->idle, tenant, link);
    tenants->idle_count--;
}

static struct tenant *find_or_add(struct tenants *tenants, uint64_t id)
{
    struct tenant *tenant = id_tree_find(&tenants->by_id, id);
    if (tenant) return tenant;
    tenant = id_tree_add(&tenants->by_id, id, sizeof *tenant);
    *tenant = (struct tenant){.id = id, .weight = 1, .all = tenants};
    TAILQ_INIT(&tenant->running);
    TAILQ_INIT(&tenant->jobs);
    reset_holders(tenant);
    rest(tenant);
    return tenant;
}

void tenants_free(struct tenants *tenants)
{
    CHECK(tenants->busy_count == 0);
    id_tree_clear(&tenants->by_id);
    heap_free(&tenants->running);
    heap_free(&tenants->slotless);
    heap_free(&tenants->slotted);
}

void tenants_forget_idle(struct tenants *tenants, struct pools pools, double now_seconds)
{
    tenants->now_seconds = now_seconds;
    for (struct tenant *tenant = TAILQ_FIRST(&tenants->idle), *next; tenant; tenant = next) {
        next = TAILQ_NEXT(tenant, link);
        const bool is_recent = tenants->idle_count <= MOST_IDLE_TENANTS &&
                               now_seconds - tenant->idle_seconds < MOST_IDLE_SECONDS;
        /* An open step may still write a snapshot for it. */
        if (is_recent || tenant->states.referenced > 0) return;
        block_pool_disown(pools.pages, &tenant->pages);
        if (pools.states) block_pool_disown(pools.states, &tenant->states);
        end_rest(tenants, tenant);
        id_tree_remove(&tenants->by_id, tenant);
    }
}

/* ---- Jobs and sequences */

/* Takes the job out of the counts before it changes, and puts it back afterwards. */
static void count_job(const struct job *job, bool counts)
{
    if (job->running_count > 0 || job->paused) return;
    job->tenant->waiting_jobs += counts ? 1 : -1U;
    job->tenant->all->waiting_jobs += counts ? 1 : -1U;
}

void tenants_add_job(struct tenants *tenants, struct job *job)
{
    const struct caller *caller = &job->request->origin.caller;
    struct tenant *tenant = job->tenant = find_or_add(tenants, caller->id);
    if (TAILQ_EMPTY(&tenant->jobs)) {
        end_rest(tenants, tenant);
        TAILQ_INSERT_TAIL(&tenants->busy, tenant, link);
        tenants->busy_count++;
    } else {
        tenants->busy_weight -= tenant->weight;
    }
    tenant->weight = tenant->pages.weight = tenant->states.weight = MAX(caller->weight, 1);
    tenants->busy_weight += tenant->weight;

    struct job *before = TAILQ_LAST(&tenant->jobs, job_list);
    while (before && before->priority > job->priority) before = TAILQ_PREV(before, job_list, tenant_link);
    if (before)
        TAILQ_INSERT_AFTER(&tenant->jobs, before, job, tenant_link);
    else
        TAILQ_INSERT_HEAD(&tenant->jobs, job, tenant_link);
    count_job(job, true);
    tenant->waits = true;
    take_places(tenant);
    set_news(tenant, true);
}

void tenants_remove_job(struct job *job)
{
    struct tenant *tenant = job->tenant;
    struct tenants *all = tenant->all;
    count_job(job, false);
    TAILQ_REMOVE(&tenant->jobs, job, tenant_link);
    job->tenant = NULL;
    if (!TAILQ_EMPTY(&tenant->jobs)) return;
    tenant_set_waits(tenant, false);
    set_news(tenant, false);
    TAILQ_REMOVE(&all->busy, tenant, link);
    all->busy_count--;
    all->busy_weight -= tenant->weight;
    rest(tenant);
}

void tenants_pause_job(struct job *job, bool paused)
{
    struct tenant *tenant = job->tenant;
    count_job(job, false);
    job->paused = paused;
    count_job(job, true);
    if (paused || !job_has_waiting_branches(job)) return;
    tenant_set_waits(tenant, true);
    set_news(tenant, true);
}

/* The common time moves on even for those who come and go, who would otherwise always be first. */
static void use_turn(struct tenant *tenant)
{
    struct tenants *all = tenant->all;
    all->turn = MAX(all->turn + 1 / (double)all->busy_weight, tenant->turn);
    tenant->turn += 1.0 / tenant->weight;
}

void tenants_start_sequence(struct sequence *sequence)
{
    struct job *job = sequence->job;
    struct tenant *tenant = job->tenant;
    struct sequence *before = TAILQ_LAST(&tenant->running, sequence_list);
    while (before && before->job->priority > job->priority)
        before = TAILQ_PREV(before, sequence_list, tenant_link);
    if (before)
        TAILQ_INSERT_AFTER(&tenant->running, before, sequence, tenant_link);
    else
        TAILQ_INSERT_HEAD(&tenant->running, sequence, tenant_link);
    count_job(job, false);
    job->running_count++;
    if (tenant->running_count++ == 0) use_turn(tenant);
    take_places(tenant);
}

void tenants_stop_sequence(struct sequence *sequence)
{
    struct job *job = sequence->job;
    struct tenant *tenant = job->tenant;
    TAILQ_REMOVE(&tenant->running, sequence, tenant_link);
    job->running_count--;
    count_job(job, true);
    tenant->running_count--;
    take_places(tenant);
}
