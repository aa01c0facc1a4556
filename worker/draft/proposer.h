/* Drafting with a decoder: one pass for each guess, for all sequences at once. */
#pragma once

#include "worker/draft/drafter.h"
#include "worker/step/pass.h"

struct proposer {
    struct device *device;
    struct pass *pass; /* A drafter may add rows of its own, which run before or with the first guess. */
    uint32_t *reports;
    struct report_row *host_reports;
    /* A guess's surprise is minus the logarithm of the probability that the drafter gave it. */
    float *surprises; /* The sum over each request's guesses so far. */
    float mean_surprise;
    uint32_t passes; /* Since the last proposer_draft. */

    /* The rest is for a decoder with recurrent layers, and its drafter sets it. */
    struct state_track *tracks; /* By slot. */
    bool settles_first_row; /* The row that makes a first guess moves the state. No later one ever does. */
    /* May be NULL. Adds a request's earlier rows just before that row, so that one pass can take them all. */
    void (*lead_in)(void *context, const struct sequences *, const struct draft_request *);
    void *context;
};

/* The device keeps any failure. */
void proposer_init(struct proposer *proposer, const struct decoder *decoder,
                   const struct step_limits *limits);

/* Runs what the pass holds. */
void proposer_flush(struct proposer *proposer, const struct sequences *sequences);
/* Does so if it is full. Returns the rows that it can then take. */
uint32_t proposer_make_room(struct proposer *proposer, const struct sequences *sequences);

/* As drafter.draft, for a decoder whose cache holds all before each request's position. A request whose
 * limit is 0 is passed over. */
uint32_t proposer_draft(struct proposer *proposer, const struct sequences *sequences,
                        struct draft_request *requests, uint32_t count);
