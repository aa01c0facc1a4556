/* Seeded simulations of adapters, new weights and pauses. A failure names its iteration, which is the seed.
 */
#include <sodium.h>

#include "common/memory.h"
#include "tests/sim/world.h"
#include "tests/unit/unit.h"

enum { SEEDS = 500, CLIENT_COUNT = 50, MOST_IN_FLIGHT = 8, MOST_TURNS = 200000, TURNS_BETWEEN_CRASHES = 150 };

static const char *const NAMES[] = {"fake", "a", "b", "c", "d"};

struct visitor {
    struct client client;
    double submitted_seconds; /* Of its batch's first prompt. */
    double asked_seconds;     /* 0 while a pause holds it. */
    bool cancelled;
};

struct run {
    struct random random;
    struct world *world;
    bool is_rough; /* Calls have deadlines, pauses abort, and folders change. */
    struct visitor visitors[CLIENT_COUNT];
    uint32_t arrived, in_flight, calm_turns;
};

static void visit(struct run *run)
{
    struct world *world = run->world;
    struct visitor *visitor = &run->visitors[run->arrived++];
    struct request *request = random_request(&run->random);
    if (world->batch_is_open) {
        request->model_name = visitor[-1].client.request->model_name;
        request_set_origin(request, &visitor[-1].client.request->origin);
        visitor->submitted_seconds = visitor[-1].submitted_seconds;
    } else {
        request->model_name = span_of(NAMES[random_between(&run->random, 0, 3)]);
        visitor->submitted_seconds = world_now(world);
        from_caller(request, run->random.seed & 4 ? random_between(&run->random, 0, 3) : 0, 1);
        /* Some have been tokenized for a while. */
        request->origin.arrived_seconds =
            visitor->submitted_seconds - (one_in(&run->random, 5) ? 0.30005 : 0);
    }
    visitor->asked_seconds = gate_is_paused(world->gate) ? 0 : request->origin.arrived_seconds;
    world->batch_is_open = run->arrived < CLIENT_COUNT && one_in(&run->random, 3);
    client_start_at_gate(&visitor->client, request, world->gate, one_in(&run->random, 2));
}

static void call_at_random(struct run *run)
{
    struct random *random = &run->random;
    struct world *world = run->world;
    const uint32_t drain_seconds = run->is_rough ? random_between(random, 0, 3) : NO_DEADLINE;
    const char *name = NAMES[random_between(random, 1, 4)];
    const uint32_t draw = random_between(random, 0, 11);
    if (gate_is_paused(world->gate) && draw < 4) {
        world_call(world, CHANGE_RESUME, NULL, 0, 0);
    } else if (draw < 8) {
        world_call(world, CHANGE_LOAD_ADAPTER, name, random_between(random, 0, 7), drain_seconds);
    } else if (draw == 8) {
        world_call(world, CHANGE_UNLOAD_ADAPTER, name, 0, 0);
    } else if (draw == 9 && !gate_weights_change(world->gate)) {
        world_call(world, CHANGE_WEIGHTS, NULL, (uint64_t)random_between(random, 0, 2) << 32, drain_seconds);
    } else {
        world_call(world, CHANGE_PAUSE, NULL, 0, 0)->change.earlier_jobs =
            random_between(random, 0, run->is_rough ? EARLIER_ARE_ENDED : EARLIER_ARE_AWAITED);
    }
}

static void disturb_calls(struct run *run)
{
    struct world *world = run->world;
    struct call *call = &world->calls[random_between(&run->random, 0, world->call_count - 1)];
    if (call->ended_seconds == 0 && one_in(&run->random, 5))
        error_set(&call->change.failure, ERROR_UNAVAILABLE, "cancelled");
    if (call->ended_seconds > 0 && run->is_rough && one_in(&run->random, 5))
        call->hash_on_disk = one_in(&run->random, 2) ? call->hash : random_between(&run->random, 0, 7);
}

static void disturb_visitors(struct run *run)
{
    struct world *world = run->world;
    bool has_a_suspect = false;
    run->in_flight = 0;
    for (struct visitor *visitor = run->visitors; visitor < run->visitors + run->arrived; visitor++) {
        struct job *job = visitor->client.job;
        if (!job) continue;
        run->in_flight++;
        has_a_suspect |= job->strikes >= 2;
        if (one_in(&run->random, 1500)) {
            visitor->cancelled = true;
            client_cancel(&visitor->client, world->sim.scheduler);
        } else if (job->scheduled && one_in(&run->random, job->paused ? 15 : 80)) {
            scheduler_pause(job, !job->paused, world->sim.now_seconds);
        }
    }
    if (++run->calm_turns < TURNS_BETWEEN_CRASHES || has_a_suspect || !one_in(&run->random, 50)) return;
    run->calm_turns = 0;
    world_crash(world);
}

static void watch_pause(struct run *run, double turn_began_seconds)
{
    const struct world *world = run->world;
    double resumed_seconds = 0;
    bool awaited = false;
    for (const struct call *call = world->calls; call < world->calls + world->call_count; call++) {
        if (!call_succeeded(call) || call->ended_seconds < turn_began_seconds) continue;
        if (call->change.kind == CHANGE_RESUME) resumed_seconds = call->ended_seconds;
        awaited |= call->change.earlier_jobs != EARLIER_GO_ON;
    }
    for (struct visitor *visitor = run->visitors; visitor < run->visitors + run->arrived; visitor++) {
        const struct job *job = visitor->client.job;
        if (visitor->asked_seconds == 0) visitor->asked_seconds = resumed_seconds;
        if (visitor->asked_seconds == 0 && !visitor->cancelled && (!job || job->scheduled))
            ck_abort_msg("a pause let a request through");
        if (awaited && !resumed_seconds && job && visitor->asked_seconds != 0)
            ck_abort_msg("a pause was answered before an earlier request ended");
    }
}

/* The last such call that was opened before the request asked, or had taken effect before it was ready. */
static const struct call *deciding_call(const struct world *world, const struct visitor *visitor,
                                        bool weights)
{
    const struct call *last = NULL;
    for (const struct call *call = world->calls; call < world->calls + world->call_count; call++) {
        const char *name = call->change.name;
        const bool concerns = weights ? call->change.kind == CHANGE_WEIGHTS
                                      : name && span_is(visitor->client.request->model_name, name);
        if (concerns && call_succeeded(call) &&
            (call->change.opened_seconds < visitor->asked_seconds ||
             call->ended_seconds < visitor->submitted_seconds))
            last = call;
    }
    return last;
}

static uint64_t weights_of(struct fingerprint fingerprint, const struct call *adapter)
{
    for (uint64_t weights = 0; weights <= 2ull << 32; weights += 1ull << 32)
        if (strcmp(fingerprint.text, world_fingerprint(weights, adapter ? adapter->hash : 0).text) == 0)
            return weights;
    ck_abort_msg("a request has the fingerprint of another adapter");
}

static void judge_visitor(const struct run *run, struct visitor *visitor)
{
    struct client *client = &visitor->client;
    if (visitor->cancelled || (run->is_rough && client->failure == ERROR_UNAVAILABLE)) return;
    const struct call *adapter = deciding_call(run->world, visitor, false);
    const struct call *weights = deciding_call(run->world, visitor, true);
    if (!span_is(client->request->model_name, "fake") &&
        (!adapter || adapter->change.kind == CHANGE_UNLOAD_ADAPTER)) {
        ck_assert_int_eq(client->failure, ERROR_NOT_FOUND);
        return;
    }
    ck_assert_int_eq(client->failure, ERROR_NONE);
    const uint64_t its_weights = weights_of(client->fingerprint, adapter);
    /* One that waits for its adapter past the deadline of later weights gets those. */
    if (!run->is_rough || !adapter) ck_assert_uint_eq(its_weights, weights ? weights->hash : 0);
    client->model = its_weights ^ (adapter ? adapter->hash : 0);
    require_solo_transcript(client);
    const struct visitor *before = visitor > run->visitors ? visitor - 1 : visitor;
    if (before->submitted_seconds == visitor->submitted_seconds && before->client.complete)
        ck_assert_str_eq(before->client.fingerprint.text, client->fingerprint.text);
}

static void judge_load(const struct call *call)
{
    const char *message = call->change.failure.message;
    if (call_succeeded(call))
        ck_assert_uint_ne(call->hash, 0);
    else
        ck_assert_msg(strcmp(message, "cancelled") == 0 || strcmp(message, "folder: no room") == 0 ||
                          strstr(message, "--max-loras") || call->hash == 0,
                      "%s", message);
}

static void require_only_named_adapters(const struct world *world)
{
    uint32_t held = 0, named = 0;
    for (uint32_t place = 1; place <= FAKE_ADAPTER_PLACES; place++)
        held += fake_worker_adapter(world->sim.worker, place) != 0;
    for (const struct adapter *adapter = NULL; (adapter = adapter_table_next(world->table, adapter)); named++)
        ck_assert(adapter->state == ADAPTER_NAMED && adapter->job_count == 0);
    ck_assert_uint_le(held, named);
}

START_TEST(every_stream_equals_its_solo_run_on_the_versions_of_its_time)
{
    struct run *run = NEW(struct run);
    struct random *random = &run->random;
    random->seed = (uint64_t)_i;
    run->is_rough = _i % 8 >= 4;
    const uint32_t most_names = random_between(random, 1, FAKE_ADAPTER_PLACES / 2);
    const uint64_t memory = random_between(random, 7, 30);
    struct world *world = run->world = world_create(random_sim(random, false), most_names, memory);
    world->sim.now_seconds = 1;
    for (uint32_t i = 1; i <= most_names; i++) world_call(world, CHANGE_LOAD_ADAPTER, NAMES[i], i, 0);
    for (uint32_t turn = 0; run->arrived < CLIENT_COUNT || run->in_flight > 0 || world->open_calls > 0;
         turn++) {
        if (turn == MOST_TURNS) ck_abort_msg("a request or a call never ends");
        const bool has_room = run->in_flight < MOST_IN_FLIGHT || world->batch_is_open;
        if (run->arrived < CLIENT_COUNT && has_room && one_in(random, 3)) visit(run);
        if (run->arrived < CLIENT_COUNT && world->call_count < MOST_CALLS / 2 && one_in(random, 12))
            call_at_random(run);
        else if (gate_is_paused(world->gate) && !world->batch_is_open && one_in(random, 60))
            world_call(world, CHANGE_RESUME, NULL, 0, 0);
        world->reading_turns = random_between(random, 0, 8);
        const double began_seconds = world_now(world);
        world_turn(world);
        watch_pause(run, began_seconds);
        disturb_calls(run);
        disturb_visitors(run);
    }
    for (uint32_t turn = 0; turn <= MAX_OPEN_STEPS; turn++) world_turn(world);
    require_only_named_adapters(world);
    for (uint32_t i = 0; i < CLIENT_COUNT; i++) judge_visitor(run, &run->visitors[i]);
    for (uint32_t i = 0; i < world->call_count; i++)
        if (world->calls[i].change.kind == CHANGE_LOAD_ADAPTER) judge_load(&world->calls[i]);
    for (uint32_t i = 0; i < CLIENT_COUNT; i++) request_destroy(run->visitors[i].client.request);
    world_destroy(world);
    free(run);
}
END_TEST

/* ---- Single cases */

static struct world *plain_world(uint32_t most_names, uint64_t memory)
{
    return world_create(sim_create(AMPLE, (struct scheduler_options){.prefix_cache = true}, 0), most_names,
                        memory);
}

static void turn_for(struct world *world, double seconds)
{
    for (const double end = world_now(world) + seconds; world_now(world) < end;) world_turn(world);
}

static struct call *load(struct world *world, const char *name, uint64_t hash, uint32_t drain_seconds)
{
    struct call *call = world_call(world, CHANGE_LOAD_ADAPTER, name, hash, drain_seconds);
    turn_for(world, 0.3);
    return call;
}

static void submit(struct world *world, struct client *client, struct request *request, const char *name,
                   uint64_t hash)
{
    request->model_name = span_of(name);
    request->origin.arrived_seconds = world_now(world);
    client_start_at_gate(client, request, world->gate, false);
    client->model = hash;
    world_turn(world);
}

static void start(struct world *world, struct client *client, const char *name, uint64_t hash)
{
    submit(world, client, plain_request(1, 40, 50, 1), name, hash);
}

/* `failure` is what it must end with. Returns its cached prompt tokens. */
static uint32_t finish(struct world *world, struct client *client, enum error_kind failure)
{
    if (client->job) scheduler_pause(client->job, false, world_now(world));
    turn_for(world, 5);
    ck_assert(!client->job && client->failure == failure);
    if (failure == ERROR_NONE) require_solo_transcript(client);
    request_destroy(client->request);
    return client->usage.cached_prompt_tokens;
}

static uint32_t ask(struct world *world, const char *name, uint64_t hash, enum error_kind failure)
{
    struct client client;
    start(world, &client, name, hash);
    return finish(world, &client, failure);
}

static void start_and_stall(struct world *world, struct client *client, const char *name, uint64_t hash)
{
    start(world, client, name, hash);
    scheduler_pause(client->job, true, world_now(world));
}

START_TEST(only_equal_adapters_share_a_prefix_and_no_call_drops_one)
{
    struct world *world = plain_world(3, 100);
    load(world, "a", 1, 0);
    ck_assert_uint_eq(ask(world, "fake", 0, ERROR_NONE), 0);
    ck_assert_uint_eq(ask(world, "a", 1, ERROR_NONE), 0);
    load(world, "b", 1, 0);
    load(world, "a", 2, 0);
    ck_assert_uint_eq(ask(world, "a", 2, ERROR_NONE), 0);
    world_call(world, CHANGE_UNLOAD_ADAPTER, "a", 0, 0);
    ask(world, "a", 2, ERROR_NOT_FOUND);
    ck_assert_uint_eq(ask(world, "b", 1, ERROR_NONE), 2 * TOKENS_PER_BLOCK);
    ck_assert_uint_eq(ask(world, "fake", 0, ERROR_NONE), 2 * TOKENS_PER_BLOCK);
    world_destroy(world);
}
END_TEST

/* The room that lacks is a place, and then memory. */
/* The first turn's prompt fills no block, or one. */
START_TEST(an_outputs_blocks_serve_the_next_turn_on_its_own_adapter_alone)
{
    enum { OUTPUT_TOKENS = 50 };
    const uint32_t prompt_tokens = _i % 2 ? 20 : 5, own = (uint32_t)_i / 2;
    struct world *world = plain_world(2, 100);
    load(world, NAMES[1], 1, 0);
    load(world, NAMES[2], 2, 0);
    struct client first, next;
    submit(world, &first, plain_request(1, prompt_tokens, OUTPUT_TOKENS, 1), NAMES[own], own);
    finish(world, &first, ERROR_NONE);
    ck_assert_uint_eq(first.output_count, OUTPUT_TOKENS);
    for (uint32_t hash = 0; hash <= 2; hash++) {
        struct request *request = plain_request(1, prompt_tokens + OUTPUT_TOKENS, 4, 1);
        memcpy((uint32_t *)request->prompt.ids + prompt_tokens, first.output,
               sizeof(uint32_t[OUTPUT_TOKENS]));
        const uint32_t full_blocks = request->prompt.count / TOKENS_PER_BLOCK;
        submit(world, &next, request, NAMES[hash], hash);
        ck_assert_uint_eq(finish(world, &next, ERROR_NONE), hash == own ? full_blocks * TOKENS_PER_BLOCK : 0);
    }
    world_destroy(world);
}
END_TEST

START_TEST(a_load_waits_for_the_room_of_a_retiring_version_until_its_deadline)
{
    struct world *world = _i ? plain_world(3, 7) : plain_world(1, 100);
    struct client oldest, older;
    load(world, "a", 2, 0);
    start_and_stall(world, &oldest, "a", 2);
    ck_assert(call_succeeded(load(world, "a", 3, 0)));
    start_and_stall(world, &older, "a", 3);
    const struct call *waiting = load(world, "a", 4, 3);
    turn_for(world, 2);
    ck_assert(waiting->ended_seconds == 0 && oldest.job);
    turn_for(world, 2);
    ck_assert(call_succeeded(waiting));
    finish(world, &oldest, ERROR_UNAVAILABLE);
    finish(world, &older, ERROR_NONE);
    world_destroy(world);
}
END_TEST

START_TEST(a_load_that_cannot_fit_ends_no_request)
{
    struct world *world = plain_world(3, 7);
    struct client early;
    load(world, "a", 2, 0);
    start_and_stall(world, &early, "a", 2);
    load(world, "a", 3, 0);
    ck_assert_str_eq(load(world, "b", 5, 0)->change.failure.message, "folder: no room");
    finish(world, &early, ERROR_NONE);
    world_destroy(world);
}
END_TEST

START_TEST(a_changed_folder_loses_only_its_adapter_until_it_is_put_back)
{
    struct world *world = plain_world(3, 100);
    struct client losing, other;
    struct call *changed = load(world, "a", 1, 0);
    load(world, "b", 2, 0);
    start(world, &losing, "a", 1);
    start(world, &other, "b", 2);
    changed->hash_on_disk = 3;
    world_crash(world);
    finish(world, &losing, ERROR_UNAVAILABLE);
    finish(world, &other, ERROR_NONE);
    ask(world, "a", 1, ERROR_UNAVAILABLE);
    changed->hash_on_disk = 1;
    turn_for(world, 60);
    ask(world, "a", 1, ERROR_NONE);
    world_destroy(world);
}
END_TEST

START_TEST(an_adapter_that_keeps_ending_workers_is_given_up)
{
    struct world *world = plain_world(3, 100);
    load(world, "a", 1, 0);
    world->reading_turns = 2;
    for (uint32_t i = 0; i <= MAX_LOST_GROUPS; i++) {
        world_crash(world);
        world_turn(world);
    }
    turn_for(world, 70);
    ask(world, "a", 1, ERROR_UNAVAILABLE);
    ask(world, "fake", 0, ERROR_NONE);
    world_destroy(world);
}
END_TEST

START_TEST(a_load_that_hangs_fails_and_holds_up_only_its_own_name)
{
    struct world *world = plain_world(3, 100);
    struct client waiting;
    load(world, "a", 1, 0);
    load(world, "b", 2, 0);
    world->reading_turns = UINT32_MAX;
    const struct call *hanging = load(world, "a", 3, 0);
    start(world, &waiting, "a", 1);
    ask(world, "b", 2, ERROR_NONE);
    ck_assert(waiting.job && !waiting.job->scheduled);
    world->sim.now_seconds += MAX_READING_SECONDS;
    finish(world, &waiting, ERROR_NONE);
    ck_assert_int_eq(hanging->change.failure.kind, ERROR_UNAVAILABLE);
    world_destroy(world);
}
END_TEST

void add_tests(TCase *tests)
{
    if (sodium_init() < 0) abort();
    tcase_add_loop_test(tests, every_stream_equals_its_solo_run_on_the_versions_of_its_time, 0, SEEDS);
    tcase_add_test(tests, only_equal_adapters_share_a_prefix_and_no_call_drops_one);
    tcase_add_loop_test(tests, an_outputs_blocks_serve_the_next_turn_on_its_own_adapter_alone, 0, 4);
    tcase_add_loop_test(tests, a_load_waits_for_the_room_of_a_retiring_version_until_its_deadline, 0, 2);
    tcase_add_test(tests, a_load_that_cannot_fit_ends_no_request);
    tcase_add_test(tests, a_changed_folder_loses_only_its_adapter_until_it_is_put_back);
    tcase_add_test(tests, an_adapter_that_keeps_ending_workers_is_given_up);
    tcase_add_test(tests, a_load_that_hangs_fails_and_holds_up_only_its_own_name);
}
