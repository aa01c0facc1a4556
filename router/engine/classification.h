/* A call of Classify, for both front ends: a stream for each prompt, gathered into one reply. One thread at a
 * time. */
#pragma once

#include "router/engine/engine.h"
#include "router/request/classify.h"

struct classification;

struct classification_caller {
    struct engine *engine;
    const struct served_model *model;
    const struct origin *origin;
    struct stream_waker waker;
    struct reply_share *share; /* Gains the reply's size. */
};

/* Checks and submits all prompts, or none. It tokenizes, so call it on the task pool. An error in one of
 * several prompts ends with that prompt's number. */
struct classification *classification_start(struct classification_caller caller,
                                            const Lockstep__V1__ClassifyRequest *message, struct error *err);

/* The reply, which lives as long as the classification. NULL, with ERROR_NONE, until the waker has been
 * called for the last prompt. */
const Lockstep__V1__ClassifyResponse *classification_take(struct classification *classification,
                                                          struct error *err);

/* Whether destroying it now would take too long for a port's own thread. */
bool classification_is_heavy(const struct classification *classification);

/* Cancels what is left. Once this returns, the waker is not called again. Takes NULL. */
void classification_destroy(struct classification *classification);
