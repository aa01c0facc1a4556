/* A simulated client: one request, and a digest of all that it has received. */
#pragma once

#include "lockstep/v1/inference.pb-c.h"
#include "router/schedule/gate.h"
#include "tests/sim/fake_grammar.h"
#include "tests/sim/fake_worker.h"
#include "tests/sim/random.h"

#ifndef MOST_BRANCHES
#define MOST_BRANCHES 6
#endif

/* What a stream said, whatever the grouping into chunks and the order among branches. */
struct transcript {
    uint64_t prompt, branches[MOST_BRANCHES], texts[MOST_BRANCHES];
    uint32_t ended_branches, completion_tokens;
    bool any_branch;
};

struct client {
    struct request *request;
    struct job *job;   /* NULL once it has ended or been cancelled. */
    struct gate *gate; /* That it came through, or NULL. */
    uint64_t model;    /* That its solo run should have; see fake_worker.h. */
    struct fingerprint fingerprint;
    struct transcript transcript;
    uint32_t states[MOST_BRANCHES];              /* Of each branch in the request's grammar. */
    uint32_t output[FAKE_CONTEXT], output_count; /* Of the first branch. */
    struct usage usage;
    enum error_kind failure;
    bool complete;
};

const struct served_model *fake_model(void);

/* Any mix of features. Prompts often begin alike, so that the prefix cache has hits. */
struct request *random_request(struct random *random);

/* `choices` choices of `max_tokens` tokens each, after the first `prompt_tokens` of one fixed text. */
struct request *plain_request(uint64_t seed, uint32_t prompt_tokens, uint32_t max_tokens, uint32_t choices);

/* The same with one choice, but only the first `shared_tokens` are of that text. */
struct request *forking_request(uint64_t seed, uint32_t shared_tokens, uint32_t prompt_tokens,
                                uint32_t max_tokens);

/* Both of those at once. */
struct request *request_on_text(uint64_t seed, uint32_t shared_tokens, uint32_t prompt_tokens,
                                uint32_t max_tokens, uint32_t choices);

/* Scores a random prompt, with whole rows. */
struct request *scoring_request(uint64_t seed, uint32_t prompt_tokens);

/* At most once for a request. It keeps its time of arrival. */
struct request *from_caller(struct request *request, uint64_t caller, uint32_t weight);

/* Gives the request a fake grammar, in place of what may not come with one. It rewrites known tokens to fit:
 * all that are resumed, and most that are scored. */
struct request *constrained(struct request *request, uint32_t grammar, struct random *random);

/* The client borrows the request. Requests that have been given one time of arrival are a batch. It checks
 * each token and its mask against the grammar. */
void client_start(struct client *client, struct request *request, struct scheduler *scheduler, bool look_up);
void client_start_at_gate(struct client *client, struct request *request, struct gate *gate, bool look_up);
void client_cancel(struct client *client, struct scheduler *scheduler);

/* Hands every client its new chunks. */
void clients_receive(struct scheduler *scheduler);

bool transcripts_equal(const struct transcript *a, const struct transcript *b);
