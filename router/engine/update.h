/* The call that loads new weights, between the front end that took it and the engine's thread. There is one
 * at a time. Any thread may call these functions. */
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

/* ---- For the caller, who got it from engine_load_weights */

/* True once the new weights serve. False, with ERROR_NONE, until the waker has been called. */
bool update_take(struct update *update, struct update_result *result, struct error *err);

/* Cancels it unless it has ended. Once this returns, the waker is not called again. */
void update_release(struct update *update);

/* ---- For the engine */

struct mailbox;

/* Checks --weights-dir. Its bell is rung whenever `update_peek` has news. */
struct update *update_create(const struct settings *settings, struct served_model *model,
                             struct mailbox *mailbox, struct error *err);
void update_destroy(struct update *update);

/* Reads the folder's tokenizer, which takes a while. */
bool update_open(struct update *update, const Lockstep__V1__LoadWeightsRequest *request,
                 struct stream_waker waker, struct error *err);

struct update_view {
    const char *folder; /* Absolute, and without links. Valid until update_settle. */
    double opened_seconds;
    uint32_t drain_seconds;
    bool checked;         /* The router's own checks have passed. */
    struct error refusal; /* They have not, or the caller has left. */
};

/* Whether one has been opened, and not yet settled. `view` may be NULL. */
bool update_peek(struct update *update, struct update_view *view);

/* Ends it with `failure`, or if that is NULL with `result`. */
void update_settle(struct update *update, struct update_result result, const struct error *failure);
