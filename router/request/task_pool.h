/* Threads for work whose length a client controls: parsing, tokenizing, spelling replies and freeing them.
 * Each lane has its own queue and threads, so that short work never waits behind long work. Within a
 * lane, callers take turns. Any thread. */
#pragma once

#include <stdatomic.h>
#include <stddef.h>

#include "common/error.h"
#include "router/callers/caller.h"
#include "router/callers/rotation.h"

enum lane {
    LANE_SMALL_REQUESTS,
    LANE_MEDIUM_REQUESTS,
    LANE_LARGE_REQUESTS,
    LANE_SHORT_TURNS, /* A reply is built in turns, each of which queues anew. */
    LANE_LONG_TURNS,
    LANE_FREEING,
    LANE_COUNT
};

/* In each lane, of one caller and of all. docs/api.md lists these. */
enum { MAX_WAITING_REQUESTS = 4096, MAX_ALL_WAITING_REQUESTS = 16384 };

/* Likewise. docs/structured-output.md lists these. */
enum { MAX_TASKS_ASIDE = 1024, MAX_ALL_TASKS_ASIDE = 1280 };

/* Freeing more than either is a task. */
enum { MOST_INLINE_FREED_BYTES = 4 << 20, MOST_INLINE_FREED_STREAMS = 16 };

/* Its owner fills the first three, and keeps it until it has been withdrawn or `run` is about to return. */
struct task {
    void (*run)(void *context);
    void *context;
    const struct caller *caller; /* NULL for the anonymous one. */

    struct rotation_entry place;
    enum lane lane;
    atomic_bool cancelled;
};

struct task_pool;

struct task_pool *task_pool_create(void);

/* Runs the tasks that still wait. */
void task_pool_destroy(struct task_pool *pool);

/* For a task that reads a request of `bytes`. Fails with ERROR_UNAVAILABLE when too many of its size wait. */
bool task_pool_admit(struct task_pool *pool, struct task *task, size_t bytes, struct error *err);

/* Of the caller's requests that wait to be read. */
size_t task_pool_waiting_bytes(struct task_pool *pool, const struct caller *caller);

/* For the later tasks of a request. It has one at a time, so the limits on requests bound these. */
void task_pool_run(struct task_pool *pool, struct task *task, enum lane lane);

/* Withdraws the task and returns true if it has not begun. Otherwise work_is_cancelled tells it to stop. */
bool task_pool_cancel(struct task_pool *pool, struct task *task);

/* A task calls these around a wait, during which another thread serves its lane. The first fails with
 * ERROR_UNAVAILABLE when too many wait already. Outside a pool they do nothing. */
bool task_pool_step_aside(struct error *err);
void task_pool_step_back(void);

/* That of the task which this thread runs. Outside a pool, the anonymous one. */
const struct caller *task_pool_running_caller(void);
