#include "tests/sim/sim.h"

#include <check.h>

#include "common/memory.h"
#include "router/schedule/state.h"
#include "tests/sim/require.h"

const struct capacity AMPLE = {.kv_blocks = MAX(64, CONTEXT_BLOCKS),
                               .slots = 8,
                               .batch_rows = 512,
                               .report_words = 1 << 20,
                               .vocabulary_size = FAKE_VOCABULARY,
                               .cache = {.full_pages = 1},
                               .mask_places = 512};

struct sim sim_create(struct capacity capacity, struct scheduler_options options, uint64_t seed)
{
    return (struct sim){capacity, scheduler_create(capacity, options), fake_worker_create(capacity, seed),
                        .plans_ahead = options.plan_ahead != PLAN_AHEAD_NEVER};
}

enum { LARGEST_ROW_WORDS = REPORT_HEADER_WORDS + 2 * 3 + 4 + FAKE_VOCABULARY + FAKE_ROUTED_WORDS };

static struct cache_shape random_sliding_shape(struct random *random)
{
    const uint32_t full_pages = random_between(random, 0, 2), sliding_pages = random_between(random, 1, 5);
    return (struct cache_shape){full_pages, sliding_pages, random_between(random, 0, 3)};
}

struct sim random_sim(struct random *random, bool with_masks)
{
    const bool plans_ahead = random->seed & 1, slides = random->seed & 2, has_states = random->seed & 8;
    const struct cache_shape shape = slides ? random_sliding_shape(random) : FLAT_CACHE;
    const uint32_t least_blocks = cache_blocks_for(shape, FAKE_CONTEXT);
    struct capacity capacity = {
        .kv_blocks =
            one_in(random, 8) ? least_blocks : random_between(random, least_blocks, 4 * CONTEXT_BLOCKS),
        .slots = random_between(random, 1, 10),
        .batch_rows = one_in(random, 3) ? random_between(random, 1, 8) : random_between(random, 9, 150),
        .report_words = LARGEST_ROW_WORDS * random_between(random, 1, 30),
        .vocabulary_size = FAKE_VOCABULARY,
        .cache = shape,
    };
    struct scheduler_options options = {.prefix_cache = !one_in(random, 4),
                                        .worker_drafts = one_in(random, 2)};
    options.worker_demanded = options.worker_drafts && one_in(random, 2);
    options.draft_tokens = one_in(random, 2) ? random_between(random, 1, MAX_DRAFT_TOKENS) : 0;
    if (plans_ahead) options.plan_ahead = PLAN_AHEAD_ALWAYS;
    if (with_masks) {
        capacity.mask_places =
            one_in(random, 2) ? random_between(random, 1, 6) : random_between(random, 7, 100);
        options.forced_drafts = !one_in(random, 4);
    }
    if (has_states) capacity.states = capacity.slots + random_between(random, 0, one_in(random, 2) ? 2 : 30);
    struct sim sim = sim_create(capacity, options, random->seed);
    sim.delays_masks = with_masks && one_in(random, 2);
    return sim;
}

static bool is_watched(const struct block_pool *pool)
{
    return pool &&
           (block_pool_has_cached(pool, WATCHED_BY_ONE) || block_pool_has_cached(pool, WATCHED_BY_SEVERAL));
}

void sim_destroy(struct sim *sim)
{
    ck_assert(!is_watched(sim->scheduler->pool) && !is_watched(sim->scheduler->states));
    ck_assert_uint_eq(scheduler_count_pages(sim->scheduler).referenced, 0);
    scheduler_destroy(sim->scheduler);
    fake_worker_destroy(sim->worker);
}

const Lockstep__Worker__V1__Plan *sim_plan(struct sim *sim)
{
    sim->now_seconds += 0.05;
    return scheduler_plan(sim->scheduler, sim->now_seconds);
}

/* Marks the prefix's pages, and returns how many were not marked yet. */
static uint32_t mark_pages(const struct prefix *prefix, const struct block_pool *pool, bool *marked)
{
    uint32_t count = 0;
    for (size_t i = 0; i < 2 * prefix->blocks.count; i++) {
        uint32_t page = i % 2 ? prefix_sliding_block(prefix, i / 2) : prefix->blocks.ids[i / 2];
        for (; page != BLOCK_NONE; page = block_pool_next_page(pool, page)) {
            count += !marked[page];
            marked[page] = true;
        }
    }
    return count;
}

static void require_only_window(const struct prefix *prefix, struct cache_shape shape)
{
    for (uint32_t i = 0; i + shape.window_blocks < prefix->computed / TOKENS_PER_BLOCK; i++)
        if (prefix_sliding_block(prefix, i) != BLOCK_NONE) ck_abort_msg("a block is held outside its window");
}

/* Every page is free, cached, or held by a sequence or a stem that can see it. */
static void take_census(const struct sim *sim)
{
    const struct scheduler *scheduler = sim->scheduler;
    const struct cache_census pages = scheduler_count_pages(scheduler);
    bool *marked = NEW_ARRAY(bool, pages.total);
    uint32_t held = 0;
    const struct sequence *sequence;
    TAILQ_FOREACH(sequence, &scheduler->running, link) {
        held += mark_pages(&sequence->prefix, scheduler->pool, marked);
        require_only_window(&sequence->prefix, sim->capacity.cache);
    }
    const struct job *job;
    TAILQ_FOREACH(job, &scheduler->jobs, link) {
        held += mark_pages(&job->stem, scheduler->pool, marked);
        require_only_window(&job->stem, sim->capacity.cache);
    }
    free(marked);
    if (held != pages.referenced ||
        pages.free + pages.cached + held != sim->capacity.kv_blocks * cache_block_pages(sim->capacity.cache))
        ck_abort_msg("a page is lost");
}

static uint32_t mark_state(uint32_t state, bool *marked)
{
    if (state == BLOCK_NONE || marked[state]) return 0;
    return marked[state] = true;
}

/* Every state is free, cached, or held by a sequence, a stem or an open step. */
static void take_state_census(const struct scheduler *scheduler)
{
    const struct cache_census states = scheduler_count_states(scheduler);
    bool *marked = NEW_ARRAY(bool, states.total);
    uint32_t held = 0;
    const struct sequence *sequence;
    TAILQ_FOREACH(sequence, &scheduler->running, link) held += mark_state(sequence->state, marked);
    const struct job *job;
    TAILQ_FOREACH(job, &scheduler->jobs, link) held += mark_state(job->stem_state, marked);
    for (const struct step *step = scheduler->steps; step < scheduler->steps + scheduler->open_steps; step++)
        for (size_t i = 0; i < step->snapshot_count; i++)
            held += mark_state(step->snapshots[i].state, marked);
    free(marked);
    if (held != states.referenced || states.free + states.cached + held != scheduler->capacity.states)
        ck_abort_msg("a state is lost");
}

/* The counts that the scheduler keeps as it goes are those of its lists, and a tenant holds what its
 * sequences and stems do. */
static void take_tenant_census(const struct scheduler *scheduler)
{
    struct scheduler_load load = {0};
    uint32_t referenced = 0;
    uint64_t weight = 0;
    const struct tenant *tenant;
    TAILQ_FOREACH(tenant, &scheduler->tenants.busy, link) {
        uint32_t running = 0;
        const struct job *job;
        TAILQ_FOREACH(job, &tenant->jobs, tenant_link) {
            running += job->running_count;
            load.waiting_jobs += job->running_count == 0 && !job->paused;
            REQUIRE(tenant->line || job->paused || !job_has_waiting_branches(job));
        }
        REQUIRE(running == tenant->running_count);
        load.running_sequences += running;
        referenced += tenant->pages.referenced;
        weight += tenant->weight;
    }
    const struct scheduler_load kept = scheduler_count_load(scheduler);
    REQUIRE(kept.waiting_jobs == load.waiting_jobs && kept.running_sequences == load.running_sequences);
    REQUIRE(referenced == scheduler_count_pages(scheduler).referenced &&
            weight == scheduler->tenants.busy_weight);
}

void sim_run(struct sim *sim, const Lockstep__Worker__V1__Plan *plan)
{
    if (plan) fake_worker_run(sim->worker, plan);
    const bool sends_masks = !sim->delays_masks || ++sim->turns % 3 != 0;
    if (sends_masks) fake_worker_get_masks(sim->worker, sim->scheduler);
    if (scheduler_open_steps(sim->scheduler) > (plan && sim->plans_ahead) &&
        fake_worker_has_result(sim->worker))
        fake_worker_answer(sim->worker, sim->scheduler);
    if (sends_masks) fake_worker_get_masks(sim->worker, sim->scheduler);
    clients_receive(sim->scheduler);
    take_census(sim);
    take_state_census(sim->scheduler);
    take_tenant_census(sim->scheduler);
}

void sim_crash(struct sim *sim)
{
    fake_worker_destroy(sim->worker);
    sim->worker = fake_worker_create(sim->capacity, 0);
    scheduler_blame_open_steps(sim->scheduler);
    scheduler_restart(sim->scheduler, sim->capacity);
    clients_receive(sim->scheduler);
}

void sim_preempt_latest(struct sim *sim)
{
    preempt_sequence(sim->scheduler, TAILQ_LAST(&sim->scheduler->running, sequence_list));
}

void sim_finish(struct sim *sim, const struct client *client)
{
    for (uint32_t step = 0; client->job; step++) {
        if (step == 10000) ck_abort_msg("a request never ends");
        sim_run(sim, sim_plan(sim));
    }
}

void require_solo_transcript(const struct client *client)
{
    struct sim solo = sim_create(AMPLE, (struct scheduler_options){0}, 0);
    fake_worker_set_weights(solo.worker, client->model);
    struct request plain = *client->request;
    plain.max_draft_tokens = 0;
    struct client alone;
    client_start(&alone, &plain, solo.scheduler, false);
    sim_finish(&solo, &alone);
    if (plain.grammar == fake_grammar(FAILING_GRAMMAR) && !alone.complete) {
        ck_assert(alone.failure == ERROR_INVALID && client->failure == ERROR_INVALID);
        /* How far the other branches came depends on the traffic. */
        ck_assert(plain.branch_count > 1 || transcripts_equal(&client->transcript, &alone.transcript));
    } else {
        ck_assert(alone.complete && client->complete);
        ck_assert_uint_eq(client->transcript.ended_branches, client->request->returned_count);
        ck_assert(transcripts_equal(&client->transcript, &alone.transcript));
    }
    sim_destroy(&solo);
}

uint32_t sim_serve(struct sim *sim, struct request **requests, size_t count)
{
    struct client clients[8];
    uint32_t cached_tokens = 0;
    for (size_t i = 0; i < count; i++) client_start(&clients[i], requests[i], sim->scheduler, false);
    for (size_t i = 0; i < count; i++) {
        sim_finish(sim, &clients[i]);
        require_solo_transcript(&clients[i]);
        cached_tokens += clients[i].usage.cached_prompt_tokens;
        request_destroy(requests[i]);
    }
    return cached_tokens;
}

uint32_t sim_serve_one(struct sim *sim, struct request *request)
{
    return sim_serve(sim, &request, 1);
}

void require_newcomer_to_outlive_failed_step(struct request *request, uint32_t steps_before)
{
    struct sim sim = sim_create(AMPLE, (struct scheduler_options){.plan_ahead = PLAN_AHEAD_ALWAYS}, 0);
    struct client early, late;
    client_start(&early, request, sim.scheduler, false);
    for (uint32_t step = 0; step < steps_before; step++) sim_run(&sim, sim_plan(&sim));
    client_start(&late, request, sim.scheduler, false);
    fake_worker_run(sim.worker, sim_plan(&sim));
    ck_assert_uint_eq(scheduler_open_steps(sim.scheduler), 2);
    fake_worker_forget(sim.worker);
    scheduler_fail_step(sim.scheduler, &(struct error){.kind = ERROR_INTERNAL});
    sim_finish(&sim, &late);
    ck_assert_int_eq(early.failure, ERROR_INTERNAL);
    require_solo_transcript(&late);
    sim_destroy(&sim);
    request_destroy(request);
}
