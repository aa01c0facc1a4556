#include "common/cancel.h"

#include <stddef.h>

static _Thread_local const atomic_bool *watched;

void cancel_watch(const atomic_bool *flag)
{
    watched = flag;
}

bool work_is_cancelled(void)
{
    return watched && atomic_load_explicit(watched, memory_order_relaxed);
}

bool check_not_cancelled(struct error *err)
{
    return !work_is_cancelled() || error_set(err, ERROR_UNAVAILABLE, "the request was cancelled");
}
