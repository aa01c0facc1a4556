/* What the worker's tests share: a tiny model with random weights, and checks of errors. */
#pragma once

#include "tests/unit/worker/llama_spec.h"
#include "worker/step/model_runner.h"

enum { TINY_VOCABULARY = 101, TINY_CONTEXT = 96, TINY_SLOTS = 4, TINY_BLOCKS = 24, TINY_STATES = 8 };
enum { TINY_ADAPTER_PLACES = 4, TINY_ADAPTER_RANK = 8, TINY_POOL_BYTES = 128 << 10 };

extern struct model_spec tiny_spec;

/* SplitMix64. */
uint64_t random_next(uint64_t *state);
uint32_t random_below(uint64_t *state, uint32_t limit);

enum tiny_drafter { TINY_NO_DRAFTER, TINY_SELF_DRAFTER, TINY_TWIN_DRAFTER };

struct tiny_options {
    uint32_t batch_rows;
    enum tiny_drafter drafter; /* A twin is a draft model with the target's own weights. */
    uint32_t twin_context;     /* 0: the target's. */
    /* Has the CPU back end claim memory of its own and recorded work, so that steps take a GPU's path. */
    bool like_a_gpu;
    bool has_adapter_pool; /* See seeded_adapter.h. */
    /* The target, and so its twin, has recurrent layers first and last, and TINY_STATES states. */
    bool hybrid;
};

struct tiny_worker {
    struct device *device; /* Destroy it to release all. */
    struct model_runner *runner;
};

struct tiny_worker tiny_worker_create(struct tiny_options options);

/* How often a worker that is like a GPU has been waited for, and has been given a key for the first time. */
extern uint32_t tiny_finishes, tiny_recordings, tiny_replays;

/* Sampling at temperature 1, with raw logprobs. */
struct sequence_settings plain_settings(uint32_t prompt_tokens);

void assert_error(const struct error *err, const char *words);
