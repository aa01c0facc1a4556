/* Slow work on a thread of its own, such as reading a folder, whose end the step thread can poll for. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "common/error.h"

struct errand {
    int ended_bell; /* A descriptor that is readable from the work's end on. */

    /* The rest is private. */
    bool (*work)(void *context, struct error *);
    void *context;
    pthread_t thread;
    atomic_bool abandoned;
    bool joined;
    struct error failure;
};

/* The errand must stay where it is until it is closed. */
void errand_start(struct errand *errand, bool (*work)(void *context, struct error *), void *context);

/* Has errand_goes_on fail from now on. */
void errand_abandon(struct errand *errand);
/* For the work to ask between its pieces. */
bool errand_goes_on(const struct errand *errand, struct error *err);

/* Waits for the work to end, and gives its result. */
bool errand_finish(struct errand *errand, struct error *err);

/* Abandons the work if it still goes on, and waits for the piece at hand. */
void errand_close(struct errand *errand);
