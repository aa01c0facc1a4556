/* What a rank tells the router about itself; see step.proto. */
#pragma once

#include "lockstep/worker/v1/step.pb-c.h"
#include "worker/worker.h"

/* The result borrows from all three. `folder` is the one that the worker has loaded. */
Lockstep__Worker__V1__Hello hello_describe(const struct worker *worker, const char *folder,
                                           struct arena *arena);
