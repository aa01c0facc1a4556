#include "router/request/task_pool.h"

#include <pthread.h>
#include <stdint.h>

#include "common/cancel.h"
#include "common/check.h"
#include "common/memory.h"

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

struct queue {
    pthread_mutex_t mutex;
    pthread_cond_t changed;
    pthread_t threads[MOST_THREADS];
    TAILQ_HEAD(, task) tasks;
    size_t count;
    bool stopping;
};

struct task_pool {
    struct queue queues[LANE_COUNT];
};

/* Under the mutex. */
static void dequeue(struct queue *queue, struct task *task)
{
    TAILQ_REMOVE(&queue->tasks, task, link);
    queue->count--;
    task->waits = false;
}

/* Waits for a task. NULL when the pool stops. */
static struct task *next_task(struct queue *queue)
{
    pthread_mutex_lock(&queue->mutex);
    while (queue->count == 0 && !queue->stopping) pthread_cond_wait(&queue->changed, &queue->mutex);
    struct task *task = TAILQ_FIRST(&queue->tasks);
    if (task) dequeue(queue, task);
    pthread_mutex_unlock(&queue->mutex);
    return task;
}

static void *run_tasks(void *queue)
{
    for (struct task *task; (task = next_task(queue));) {
        cancel_watch(&task->cancelled);
        task->run(task->context);
        cancel_watch(NULL);
    }
    return NULL;
}

struct task_pool *task_pool_create(void)
{
    struct task_pool *pool = NEW(struct task_pool);
    for (enum lane lane = 0; lane < LANE_COUNT; lane++) {
        struct queue *queue = &pool->queues[lane];
        pthread_mutex_init(&queue->mutex, NULL);
        pthread_cond_init(&queue->changed, NULL);
        TAILQ_INIT(&queue->tasks);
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
        pthread_cond_destroy(&queue->changed);
        pthread_mutex_destroy(&queue->mutex);
    }
    free(pool);
}

static bool enqueue(struct task_pool *pool, struct task *task, enum lane lane, size_t most_waiting)
{
    struct queue *queue = &pool->queues[lane];
    pthread_mutex_lock(&queue->mutex);
    const bool fits = queue->count < most_waiting;
    if (fits) {
        task->lane = lane;
        task->waits = true;
        task->cancelled = false;
        TAILQ_INSERT_TAIL(&queue->tasks, task, link);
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
    return enqueue(pool, task, lane, MAX_WAITING_REQUESTS) ||
           error_set(err, ERROR_UNAVAILABLE, "the server is full: %d requests wait to be read",
                     MAX_WAITING_REQUESTS);
}

void task_pool_run(struct task_pool *pool, struct task *task, enum lane lane)
{
    enqueue(pool, task, lane, SIZE_MAX);
}

bool task_pool_cancel(struct task_pool *pool, struct task *task)
{
    struct queue *queue = &pool->queues[task->lane];
    pthread_mutex_lock(&queue->mutex);
    const bool withdrawn = task->waits;
    if (withdrawn) dequeue(queue, task);
    task->cancelled = true;
    pthread_mutex_unlock(&queue->mutex);
    return withdrawn;
}
