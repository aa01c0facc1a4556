/* A caller who always has so many requests open, and sends another as one ends. */
#pragma once

#include "tests/sim/sim.h"

struct load {
    uint32_t open, prompt_tokens, max_tokens;
    uint32_t shared_tokens; /* That all its prompts begin with. */
    uint32_t choices;       /* 0 is one. */
    bool is_batch, scores, stalls;
    uint32_t grammar; /* The number of a fake one, plus one. */
    int64_t priority;
};

struct crowd {
    struct caller caller;
    struct load load;
    struct client *clients; /* [load.open] */
    uint32_t sent, finished;
};

struct crowd crowd_create(uint64_t caller, uint32_t weight, struct load load);

/* Cancels what is open. */
void crowd_destroy(struct crowd *crowd, struct sim *sim);
void crowds_destroy_with_sim(struct crowd *crowds, size_t count, struct sim *sim);

/* Runs so many turns, and replaces ended requests before each. */
void crowds_run(struct crowd *crowds, size_t count, struct sim *sim, uint32_t turns);
