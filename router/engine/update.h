/* One of AdminService's calls, between the front end that took it and the engine's thread. Any thread may
 * call these functions. */
#pragma once

#include "common/settings.h"
#include "lockstep/v1/inference.pb-c.h"
#include "router/engine/stream.h"
#include "router/request/served_model.h"

struct update;

/* See LoadWeightsResponse. */
struct update_result {
    struct fingerprint fingerprint;
    uint64_t rounded_values;
};

/* True once it has taken effect. False, with ERROR_NONE, until the waker has been called. */
bool update_take(struct update *update, struct update_result *result, struct error *err);

/* Cancels it unless it has ended. Once this returns, the waker is not called again. */
void update_release(struct update *update);
