/* Threads for work whose length a client controls: parsing, tokenizing, spelling replies and freeing them.
 * Each lane has its own queue and threads, so that short work never waits behind long work. Any thread. */
#pragma once

#include <stdatomic.h>
#include <stddef.h>
#include <sys/queue.h>

#include "common/error.h"

enum lane {
    LANE_SMALL_REQUESTS,
    LANE_MEDIUM_REQUESTS,
    LANE_LARGE_REQUESTS,
    LANE_SHORT_TURNS, /* A reply is built in turns, each of which queues anew. */
    LANE_LONG_TURNS,
    LANE_FREEING,
    LANE_COUNT
};

/* docs/api.md lists it. */
enum { MAX_WAITING_REQUESTS = 4096 };

/* In each lane. docs/structured-output.md lists it. */
enum { MAX_TASKS_ASIDE = 1024 };

/* Freeing more than either is a task. */
enum { MOST_INLINE_FREED_BYTES = 4 << 20, MOST_INLINE_FREED_STREAMS = 16 };

/* Its owner fills the first two, and keeps it until it has been withdrawn or `run` is about to return. */
struct task {
    void (*run)(void *context);
    void *context;

    TAILQ_ENTRY(task) link;
    enum lane lane;
    bool waits;
    atomic_bool cancelled;
};

struct task_pool;

struct task_pool *task_pool_create(void);

/* Runs the tasks that still wait. */
void task_pool_destroy(struct task_pool *pool);

/* For a task that reads a request of `bytes`. Fails with ERROR_UNAVAILABLE when too many of its size wait. */
bool task_pool_admit(struct task_pool *pool, struct task *task, size_t bytes, struct error *err);

/* For the later tasks of a request. It has one at a time, so the limits on requests bound these. */
void task_pool_run(struct task_pool *pool, struct task *task, enum lane lane);

/* Withdraws the task and returns true if it has not begun. Otherwise work_is_cancelled tells it to stop. */
bool task_pool_cancel(struct task_pool *pool, struct task *task);

/* A task calls these around a wait, during which another thread serves its lane. The first fails with
 * ERROR_UNAVAILABLE when too many wait already. Outside a pool they do nothing. */
bool task_pool_step_aside(struct error *err);
void task_pool_step_back(void);
