#include "router/request/task_pool.h"

#include <pthread.h>
#include <stdint.h>

#include "common/cancel.h"
#include "common/check.h"
#include "common/memory.h"
#include "router/callers/shares.h"

/* docs/operations.md lists these. */
enum { MOST_SMALL_BYTES = 64 << 10, MOST_MEDIUM_BYTES = 2 << 20, MOST_THREADS = 4 };
static const int thread_counts[LANE_COUNT] = {
    [LANE_SMALL_REQUESTS] = MOST_THREADS,
    [LANE_MEDIUM_REQUESTS] = MOST_THREADS,
    [LANE_LARGE_REQUESTS] = 2,
    [LANE_SHORT_TURNS] = 2,
    [LANE_LONG_TURNS] = 2,
    [LANE_FREEING] = 1,
};

static const struct share_bounds waiting_bounds = {MAX_WAITING_REQUESTS, MAX_ALL_WAITING_REQUESTS, 1};
static const struct share_bounds aside_bounds = {MAX_TASKS_ASIDE, MAX_ALL_TASKS_ASIDE, 1};
static const struct caller anonymous = {.weight = 1};

struct queue {
    pthread_mutex_t mutex;
    pthread_cond_t changed;
    pthread_t threads[MOST_THREADS];
    struct rotation tasks;
    struct shares waiting, aside;
    size_t count;
    bool stopping;
    uint32_t aside_count, stand_in_count; /* A stand-in ends when there are more of the second. */
};

static _Thread_local struct queue *own_queue;
static _Thread_local const struct caller *own_caller = &anonymous;

struct task_pool {
    struct queue queues[LANE_COUNT];
};

/* Under the mutex, for a task that has left the rotation. */
static void stop_counting(struct queue *queue, struct task *task)
{
    shares_change(&queue->waiting, waiting_bounds, task->caller, -1);
    queue->count--;
}

/* Under the mutex. */
static bool is_spare(const struct queue *queue, bool is_stand_in)
{
    return is_stand_in && queue->stand_in_count > queue->aside_count;
}

/* Waits for a task. NULL when the thread is to end. */
static struct task *next_task(struct queue *queue, bool is_stand_in)
{
    pthread_mutex_lock(&queue->mutex);
    while (queue->count == 0 && !queue->stopping && !is_spare(queue, is_stand_in))
        pthread_cond_wait(&queue->changed, &queue->mutex);
    struct task *task = is_spare(queue, is_stand_in) ? NULL : rotation_pop(&queue->tasks);
    if (task) stop_counting(queue, task);
    if (!task && is_stand_in) {
        queue->stand_in_count--;
        /* It may have been woken for a task, and task_pool_destroy may be waiting for it. */
        if (queue->count > 0 || queue->stopping) pthread_cond_broadcast(&queue->changed);
    }
    pthread_mutex_unlock(&queue->mutex);
    return task;
}

static void *serve(struct queue *queue, bool is_stand_in)
{
    own_queue = queue;
    for (struct task *task; (task = next_task(queue, is_stand_in));) {
        cancel_watch(&task->cancelled);
        own_caller = task->caller;
        task->run(task->context);
        cancel_watch(NULL);
    }
    return NULL;
}

static void *run_tasks(void *queue)
{
    return serve(queue, false);
}

static void *stand_in(void *queue)
{
    pthread_detach(pthread_self());
    return serve(queue, true);
}

struct task_pool *task_pool_create(void)
{
    struct task_pool *pool = NEW(struct task_pool);
    for (enum lane lane = 0; lane < LANE_COUNT; lane++) {
        struct queue *queue = &pool->queues[lane];
        pthread_mutex_init(&queue->mutex, NULL);
        pthread_cond_init(&queue->changed, NULL);
        rotation_init(&queue->tasks);
        for (int i = 0; i < thread_counts[lane]; i++)
            CHECK(pthread_create(&queue->threads[i], NULL, run_tasks, queue) == 0);
    }
    return pool;
}

void task_pool_destroy(struct task_pool *pool)
{
    for (enum lane lane = 0; lane < LANE_COUNT; lane++) {
        struct queue *queue = &pool->queues[lane];
        pthread_mutex_lock(&queue->mutex);
        queue->stopping = true;
        pthread_cond_broadcast(&queue->changed);
        pthread_mutex_unlock(&queue->mutex);
        for (int i = 0; i < thread_counts[lane]; i++) pthread_join(queue->threads[i], NULL);
        pthread_mutex_lock(&queue->mutex);
        while (queue->stand_in_count > 0) pthread_cond_wait(&queue->changed, &queue->mutex);
        pthread_mutex_unlock(&queue->mutex);
        pthread_cond_destroy(&queue->changed);
        pthread_mutex_destroy(&queue->mutex);
    }
    free(pool);
}

static bool enqueue(struct task_pool *pool, struct task *task, enum lane lane, size_t bytes, bool may_refuse)
{
    struct queue *queue = &pool->queues[lane];
    if (!task->caller) task->caller = &anonymous;
    pthread_mutex_lock(&queue->mutex);
    const bool fits = !may_refuse || shares_have_room(&queue->waiting, waiting_bounds, task->caller, 1);
    if (fits) {
        task->lane = lane;
        task->cancelled = false;
        task->place = (struct rotation_entry){task, .bytes = bytes};
        rotation_push(&queue->tasks, &task->place, task->caller->id);
        shares_change(&queue->waiting, waiting_bounds, task->caller, 1);
        queue->count++;
        pthread_cond_signal(&queue->changed);
    }
    pthread_mutex_unlock(&queue->mutex);
    return fits;
}

bool task_pool_admit(struct task_pool *pool, struct task *task, size_t bytes, struct error *err)
{
    const enum lane lane = bytes <= MOST_SMALL_BYTES    ? LANE_SMALL_REQUESTS
                           : bytes <= MOST_MEDIUM_BYTES ? LANE_MEDIUM_REQUESTS
                                                        : LANE_LARGE_REQUESTS;
    return enqueue(pool, task, lane, bytes, true) ||
           error_set(err, ERROR_UNAVAILABLE, "the server is full: %d requests wait to be read",
                     MAX_WAITING_REQUESTS);
}

size_t task_pool_waiting_bytes(struct task_pool *pool, const struct caller *caller)
{
    size_t bytes = 0;
    for (enum lane lane = LANE_SMALL_REQUESTS; lane <= LANE_LARGE_REQUESTS; lane++) {
        struct queue *queue = &pool->queues[lane];
        pthread_mutex_lock(&queue->mutex);
        bytes += rotation_bytes(&queue->tasks, caller->id);
        pthread_mutex_unlock(&queue->mutex);
    }
    return bytes;
}

void task_pool_run(struct task_pool *pool, struct task *task, enum lane lane)
{
    enqueue(pool, task, lane, 0, false);
}

bool task_pool_cancel(struct task_pool *pool, struct task *task)
{
    struct queue *queue = &pool->queues[task->lane];
    pthread_mutex_lock(&queue->mutex);
    const bool withdrawn = task->place.line != NULL;
    if (withdrawn) {
        rotation_remove(&queue->tasks, &task->place);
        stop_counting(queue, task);
    }
    task->cancelled = true;
    pthread_mutex_unlock(&queue->mutex);
    return withdrawn;
}

/* Under the mutex. One that is spare, and has not noticed yet, serves as well as a new one. */
static bool find_stand_in(struct queue *queue)
{
    if (queue->stand_in_count > queue->aside_count) return true;
    pthread_t thread;
    if (pthread_create(&thread, NULL, stand_in, queue) != 0) return false;
    queue->stand_in_count++;
    return true;
}

bool task_pool_step_aside(struct error *err)
{
    struct queue *queue = own_queue;
    if (!queue) return true;
    pthread_mutex_lock(&queue->mutex);
    const uint32_t count = queue->aside_count;
    const bool ok = shares_have_room(&queue->aside, aside_bounds, own_caller, 1) && find_stand_in(queue);
    queue->aside_count += ok;
    shares_change(&queue->aside, aside_bounds, own_caller, ok);
    pthread_mutex_unlock(&queue->mutex);
    return ok ||
           error_set(err, ERROR_UNAVAILABLE, "the server is full: %u requests wait for grammars", count);
}

void task_pool_step_back(void)
{
    struct queue *queue = own_queue;
    if (!queue) return;
    pthread_mutex_lock(&queue->mutex);
    queue->aside_count--;
    shares_change(&queue->aside, aside_bounds, own_caller, -1);
    pthread_cond_broadcast(&queue->changed);
    pthread_mutex_unlock(&queue->mutex);
}

const struct caller *task_pool_running_caller(void)
{
    return own_caller;
}
