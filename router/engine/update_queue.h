/* The engine's end of the updates: which are pending, and which have news for its thread. */
#pragma once

#include "router/engine/mailbox.h"
#include "router/engine/update.h"
#include "router/schedule/gate.h"

/* Of each kind but CHANGE_WEIGHTS, which has one. docs/operations.md lists it. */
enum { MAX_PENDING_UPDATES = 1024 };

struct update_queue;

/* It keeps the model's `weights_may_change`, and rings the mailbox's bell when it has news. */
struct update_queue *update_queue_create(struct served_model *model, struct mailbox *mailbox);

/* Every update must have been released. */
void update_queue_destroy(struct update_queue *queue);

/* Any thread. Posts a copy of `change`, whose `files` are NULL or an upload. It owns that, even if it fails.
 * Without a waker, nobody takes or releases the result. */
struct update *update_open(struct update_queue *queue, struct change change, struct stream_waker waker,
                           struct error *err);

/* Any thread, once for a load that was opened without `checked`. `refusal` is ERROR_NONE if it may go on. */
void update_check(struct update *update, const struct error *refusal);

/* Any thread. Those that have been opened and not settled: of one kind, and of all. */
uint32_t update_queue_count(struct update_queue *queue, enum change_kind kind);
uint32_t update_queue_total(struct update_queue *queue);

/* Brings the engine's changes up to date, and returns one that is new to it. NULL if there is none. */
struct change *update_queue_next(struct update_queue *queue);

/* Answers the caller. The engine lets go of the change, and of any files that it still has. */
void update_settle(struct change *change);

/* An upload's caller named no folder, so the paths in `folder` give way to the fields that filled them.
 * update_settle does this too. */
void update_speak_of_upload(struct error *err, const char *folder);
