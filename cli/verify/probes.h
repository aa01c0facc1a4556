/* The requests that `verify` sends, and the ways of sending them that must change no bit. */
#pragma once

#include "cli/client/reply.h"

struct probe {
    ApiGenerateRequest *request; /* With no speculation, and a cache salt of its own. */
    struct reply alone;          /* What every way must give again. */
};

enum drafting { DRAFT_NOTHING, DRAFT_BY_SERVER, DRAFT_RIGHT, DRAFT_PARTLY_WRONG };

/* What a way that sends the sequel, and no other probe, does before that. */
enum prelude {
    PRELUDE_NONE,
    PRELUDE_FIRST_TURN, /* Runs the probe whose prompt and output it begins with. */
    PRELUDE_SIBLINGS,   /* Runs two prompts that part from its own in the middle. */
    PRELUDE_NEIGHBOUR,  /* Starts a long stream, beside which a server cuts a prompt into chunks. */
};

struct way {
    const char *name;
    bool together; /* All probes at once, and not in turn. */
    bool cached;   /* With the salt of the first run, or of the prelude. */
    bool resumed;  /* From a token in the middle. */
    bool scored;   /* Score for the tokens of the first run. */
    enum drafting drafting;
    enum prelude prelude;
};

struct probe_plan {
    const ApiModel *model;
    struct span name; /* As asked for; may be empty. */
    uint32_t count, output_tokens;
    uint32_t adapters; /* How many of the model's take part. */
    uint64_t seed;
};

enum { PROBES_OF_ADAPTER = 2, CONSTRAINED_PROBES = 2 };

/* Those without a constraint. */
static inline uint32_t plan_free_probes(struct probe_plan plan)
{
    return plan.count + plan.adapters * PROBES_OF_ADAPTER;
}

/* The seed chooses which ones take part. */
static inline const ApiAdapter *plan_adapter(struct probe_plan plan, uint32_t index)
{
    return plan.model->adapters[(plan.seed % plan.model->n_adapters + index) % plan.model->n_adapters];
}

ProtobufCBinaryData fresh_salt(struct arena *arena);

/* The probes, in `arena`: greedy and sampled in turn, with prompts of several lengths, and all four modes
 * of logprobs. After plan.count of them come the adapters', and then those with a constraint, whose outputs
 * may end sooner. */
struct probe *probes_create(struct connection *connection, struct probe_plan plan, struct arena *arena,
                            struct error *err);

/* The probe's request as a way sends it, with what it adds in `arena`. */
ApiGenerateRequest probe_request(struct probe *probe, const struct way *way, struct arena *arena);

/* Starts the probe in a way that leads to the tokens of `alone` from `*skipped_tokens` on. */
void probe_start(struct probe *probe, const struct way *way, struct connection *connection,
                 struct reply *reply, size_t *skipped_tokens);
