/* Lets long work find out that nobody wants its result any more, however deep in a call it is. */
#pragma once

#include <stdatomic.h>

#include "common/error.h"

/* From now on, this thread's work is cancelled once `*flag` is set. With NULL, as at first, it never is. */
void cancel_watch(const atomic_bool *flag);

/* Cheap enough to ask for every word of a text. */
bool work_is_cancelled(void);

/* Fails with ERROR_UNAVAILABLE if it is. */
bool check_not_cancelled(struct error *err);
