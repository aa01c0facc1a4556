#include "tests/sim/world.h"

#include <check.h>
#include <stdio.h>

#include "common/memory.h"

struct fingerprint world_fingerprint(uint64_t weights, uint64_t adapter)
{
    uint8_t hash[FINGERPRINT_HASH_BYTES] = {0};
    memcpy(hash, &weights, sizeof weights);
    const struct adapter version = {.key = adapter_key((const uint64_t[]){adapter, 0})};
    return adapter_fingerprint(adapter ? &version : NULL, fingerprint_of_hash(hash));
}

static void release_files(void *files)
{
    struct call *call = files;
    ck_assert(call->files_are_kept);
    call->files_are_kept = false;
}

struct world *world_create(struct sim sim, uint32_t most_names, uint64_t memory)
{
    struct world *world = NEW(struct world);
    world->sim = sim;
    world->memory = memory;
    world->table = adapter_table_create(2 * most_names, most_names, release_files);
    world->gate = gate_create(sim.scheduler, world->table, fake_model(), world_fingerprint(0, 0));
    return world;
}

void world_destroy(struct world *world)
{
    gate_destroy(world->gate);
    adapter_table_destroy(world->table);
    sim_destroy(&world->sim);
    for (uint32_t i = 0; i < world->call_count; i++) ck_assert(!world->calls[i].files_are_kept);
    free(world);
}

double world_now(struct world *world)
{
    return world->sim.now_seconds += 1e-4;
}

struct call *world_call(struct world *world, enum change_kind kind, const char *name, uint64_t hash,
                        uint32_t drain_seconds)
{
    ck_assert_uint_lt(world->call_count, MOST_CALLS);
    struct call *call = &world->calls[world->call_count];
    *call = (struct call){
        .change = {kind, world_now(world), name, call->folder, drain_seconds, true, .files = call},
        .hash = hash,
        .hash_on_disk = hash,
        .files_are_kept = true};
    snprintf(call->folder, sizeof call->folder, "%u", world->call_count++);
    world->open_calls++;
    gate_add_change(world->gate, &call->change);
    return call;
}

static void begin_reading(struct world *world, struct adapter_event event)
{
    const struct call *call = &world->calls[strtol(event.adapter->folder, NULL, 10)];
    if (world->reading.place || !call->files_are_kept) ck_abort_msg("a load comes at the wrong time");
    uint64_t needed = call->hash_on_disk, leaving = 0;
    for (uint32_t place = 1; place <= FAKE_ADAPTER_PLACES; place++)
        needed += fake_worker_adapter(world->sim.worker, place);
    for (uint32_t i = 0; i < event.leaving.count; i++)
        leaving += fake_worker_adapter(world->sim.worker, event.leaving.ids[i]);
    struct adapter_report report = {.hash = {call->hash_on_disk}, .rank = 1};
    if (call->hash_on_disk == 0) {
        error_set(&report.error, ERROR_INVALID, "damaged");
    } else if (needed > world->memory) {
        report.lacks_room = needed - leaving <= world->memory;
        error_set(&report.error, ERROR_INVALID, report.lacks_room ? "no room yet" : "no room");
    } else {
        fake_worker_set_adapter(world->sim.worker, event.place, call->hash_on_disk);
    }
    world->reading.place = event.place;
    world->reading.turns_left = world->reading_turns;
    world->reading.report = report;
}

static bool follow_events(struct world *world)
{
    bool eventful = false;
    for (struct adapter_event event;
         (event = gate_next_event(world->gate, true, world_now(world))).kind != ADAPTER_QUIET;
         eventful = true) {
        if (event.kind == ADAPTER_TO_LOAD) begin_reading(world, event);
        if (event.kind != ADAPTER_TO_DROP) continue;
        fake_worker_set_adapter(world->sim.worker, event.place, 0);
        if (world->reading.place == event.place) world->reading.place = 0;
    }
    return eventful;
}

static void switch_weights(struct world *world)
{
    const struct call *call = (const struct call *)gate_weights_change(world->gate);
    if (!call) return;
    if (call->change.failure.kind != ERROR_NONE) {
        gate_end_weights_change(world->gate, NULL);
    } else if (!world->batch_is_open && gate_may_switch(world->gate, world_now(world))) {
        world->weights = call->hash;
        fake_worker_set_weights(world->sim.worker, world->weights);
        scheduler_restart(world->sim.scheduler, world->sim.capacity);
        const struct fingerprint base = world_fingerprint(world->weights, 0);
        gate_end_weights_change(world->gate, &base);
    }
}

static void settle_calls(struct world *world)
{
    for (struct change *change; (change = gate_next_ended(world->gate)); world->open_calls--) {
        ((struct call *)change)->ended_seconds = world_now(world);
        if (change->files) release_files(change->files);
    }
}

void world_turn(struct world *world)
{
    if (world->reading.place && world->reading.turns_left-- == 0) {
        world->reading.place = 0;
        adapter_table_hear(world->table, &world->reading.report, world_now(world));
    }
    switch_weights(world);
    do {
        gate_advance(world->gate, !world->batch_is_open, world_now(world));
        settle_calls(world);
    } while (follow_events(world));
    sim_run(&world->sim, adapter_table_is_restored(world->table) ? sim_plan(&world->sim) : NULL);
}

void world_crash(struct world *world)
{
    sim_crash(&world->sim);
    fake_worker_set_weights(world->sim.worker, world->weights);
    adapter_table_lose_workers(world->table);
    world->reading.place = 0;
}
