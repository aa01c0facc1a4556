/* How a thread waits for a compile. For this folder only. */
#pragma once

#include <pthread.h>

#include "common/cancel.h"
#include "common/clock.h"
#include "router/grammar/bounds.h"

/* Nothing announces a cancellation, so a thread that waits looks up this often. */
enum { WAKE_MILLISECONDS = 100 };

/* The deadline is by clock_seconds. */
static inline bool may_wait_on(double deadline, struct error *err)
{
    return check_not_cancelled(err) &&
           (clock_seconds() < deadline ||
            error_set(err, ERROR_UNAVAILABLE, "the server is too busy to compile the grammar in %d seconds",
                      MAX_COMPILE_WAIT_SECONDS));
}

static inline bool wait_a_moment(pthread_cond_t *changed, pthread_mutex_t *mutex, double deadline,
                                 struct error *err)
{
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    const long nanoseconds = until.tv_nsec + WAKE_MILLISECONDS * 1000000L;
    until = (struct timespec){until.tv_sec + nanoseconds / 1000000000, nanoseconds % 1000000000};
    pthread_cond_timedwait(changed, mutex, &until);
    return may_wait_on(deadline, err);
}
