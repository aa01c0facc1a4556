/* The requests that `verify` sends, and the ways of sending them that must change no bit. */
#pragma once

#include "cli/client/reply.h"

struct probe {
    ApiGenerateRequest *request; /* With no speculation, and a cache salt of its own. */
    struct reply alone;          /* What every way must give again. */
};

enum drafting { DRAFT_NOTHING, DRAFT_BY_SERVER, DRAFT_RIGHT, DRAFT_PARTLY_WRONG };

struct way {
    const char *name;
    bool together; /* All probes at once, and not in turn. */
    bool cached;   /* With the salt of the first run. */
    bool resumed;  /* From a token in the middle. */
    bool scored;   /* Score for the tokens of the first run. */
    enum drafting drafting;
};

struct probe_plan {
    const ApiModel *model;
    uint32_t count, output_tokens;
    uint64_t seed;
};

enum { CONSTRAINED_PROBES = 2 };

/* The probes, in `arena`: greedy and sampled in turn, with prompts of several lengths, and all four modes
 * of logprobs. After plan.count of them come those with a constraint, whose outputs may end sooner. */
struct probe *probes_create(struct connection *connection, struct probe_plan plan, struct arena *arena,
                            struct error *err);

/* Starts the probe in a way that leads to the tokens of `alone` from `*skipped_tokens` on. */
void probe_start(struct probe *probe, const struct way *way, struct connection *connection,
                 struct reply *reply, size_t *skipped_tokens);
