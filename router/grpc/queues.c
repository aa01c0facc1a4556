#include "router/grpc/queues.h"

#include "common/check.h"

enum { CALLS_PER_QUEUE = 1200 };

void queues_init(struct queues *queues, void (*handle)(void *context, grpc_event event), void *context)
{
    *queues = (struct queues){.count = 1, .handle = handle, .context = context};
    queues->each[0].handle = grpc_completion_queue_create_for_next(NULL);
    pthread_mutex_init(&queues->mutex, NULL);
}

static grpc_event next_event(const struct queue *queue)
{
    return grpc_completion_queue_next(queue->handle, gpr_inf_future(GPR_CLOCK_MONOTONIC), NULL);
}

void queues_free(struct queues *queues)
{
    for (struct queue *queue = queues->each + queues->count; queue-- > queues->each;) {
        grpc_completion_queue_shutdown(queue->handle);
        if (queue > queues->each) pthread_join(queue->thread, NULL);
        while (next_event(queue).type != GRPC_QUEUE_SHUTDOWN) continue;
        grpc_completion_queue_destroy(queue->handle);
    }
    pthread_mutex_destroy(&queues->mutex);
}

static void *run_further(void *context)
{
    const struct queue *queue = context;
    struct queues *all = queue->all;
    for (grpc_event event; (event = next_event(queue)).type == GRPC_OP_COMPLETE;) {
        pthread_mutex_lock(&all->mutex);
        all->handle(all->context, event);
        pthread_mutex_unlock(&all->mutex);
    }
    return NULL;
}

struct queue *queues_choose(struct queues *queues)
{
    struct queue *queue = queues->each;
    while (queue->call_count >= CALLS_PER_QUEUE && queue < queues->each + MOST_QUEUES - 1) queue++;
    if (queue->handle) return queue;
    const grpc_completion_queue_attributes attributes = {.version = GRPC_CQ_CURRENT_VERSION,
                                                         .cq_completion_type = GRPC_CQ_NEXT,
                                                         .cq_polling_type = GRPC_CQ_NON_POLLING};
    queue->handle =
        grpc_completion_queue_create(grpc_completion_queue_factory_lookup(&attributes), &attributes, NULL);
    queue->all = queues;
    queues->count++;
    CHECK(pthread_create(&queue->thread, NULL, run_further, queue) == 0);
    return queue;
}

void queues_run_first(struct queues *queues, int milliseconds)
{
    pthread_mutex_unlock(&queues->mutex);
    const gpr_timespec deadline =
        gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC), gpr_time_from_millis(milliseconds, GPR_TIMESPAN));
    const grpc_event event = grpc_completion_queue_next(queues->each[0].handle, deadline, NULL);
    pthread_mutex_lock(&queues->mutex);
    if (event.type == GRPC_OP_COMPLETE) queues->handle(queues->context, event);
}
