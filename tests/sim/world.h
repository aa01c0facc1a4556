/* A simulation with the real gate and table of adapters before its scheduler, and an admin who calls. */
#pragma once

#include "tests/sim/sim.h"

enum { MOST_CALLS = 128, NO_DEADLINE = 1 << 30 };

/* An adapter's hash is also its size. One that is 0 cannot be read. */
struct call {
    struct change change;
    char folder[8];
    uint64_t hash, hash_on_disk;
    double ended_seconds; /* 0 until then. */
    bool files_are_kept;
};

struct world {
    struct sim sim;
    struct adapter_table *table;
    struct gate *gate;
    uint64_t weights, memory;
    bool batch_is_open;
    uint32_t reading_turns; /* How long the workers take for an adapter. */

    struct call calls[MOST_CALLS];
    uint32_t call_count, open_calls;

    /* The load that the workers are busy with, if it has a place. */
    struct {
        uint32_t place, turns_left;
        struct adapter_report report;
    } reading;
};

/* It takes `sim`. The workers hold adapters whose sizes sum to `memory`. */
struct world *world_create(struct sim sim, uint32_t most_names, uint64_t memory);
void world_destroy(struct world *world);

/* `adapter` is its hash, or 0. */
struct fingerprint world_fingerprint(uint64_t weights, uint64_t adapter);

/* A time that nothing else has. */
double world_now(struct world *world);

/* `name` must outlive the world. `hash` is that of the adapter or the weights. */
struct call *world_call(struct world *world, enum change_kind kind, const char *name, uint64_t hash,
                        uint32_t drain_seconds);

/* One round of the engine's thread. */
void world_turn(struct world *world);
void world_crash(struct world *world);

static inline bool call_succeeded(const struct call *call)
{
    return call->ended_seconds > 0 && call->change.failure.kind == ERROR_NONE;
}
