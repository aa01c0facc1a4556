/* A long prompt that goes on from a probe's prompt and output, as a chat's next turn does, and the ways in
 * which a server comes to compute it in parts. A model with recurrent layers carries a state across each cut.
 */
#pragma once

#include "cli/verify/trial.h"

struct sequel {
    struct probe probe;
    struct probe *first_turn;
    uint32_t number; /* Among the probes, from 0. */
    uint32_t context_tokens;
};

/* `first_turn` has run, and must outlive the result. All but the prompt is as in `like`, which has the same
 * model. The caller runs sequel.probe alone, and frees its reply. */
struct sequel sequel_create(struct probe *first_turn, const ApiGenerateRequest *like, struct probe_plan plan,
                            struct arena *arena);

/* As trial_run, for a way that has a prelude. */
bool sequel_run(struct trial *trial, struct connection *connection, struct sequel *sequel,
                uint32_t patience_seconds, struct error *err);
