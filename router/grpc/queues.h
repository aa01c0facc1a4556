/* The completion queues of the port's calls. Debian's gRPC is built with its checks, and searches all that a
 * queue awaits for each event that comes. Every open call awaits its end, so with one queue the time would
 * grow as the square of the calls. A crowd therefore gets further queues, each with a thread.
 *
 * Events are handled under one mutex, as if by one thread. */
#pragma once

#include <grpc/grpc.h>
#include <pthread.h>
#include <stdbool.h>

enum { MOST_QUEUES = 10 };

struct queue {
    grpc_completion_queue *handle;
    uint32_t call_count; /* Kept by the calls. */
    struct queues *all;
    pthread_t thread;
};

struct queues {
    /* The first polls the connections, and has no thread here: see queues_run_first. */
    struct queue each[MOST_QUEUES];
    uint32_t count;
    pthread_mutex_t mutex;
    void (*handle)(void *context, grpc_event event);
    void *context;
};

void queues_init(struct queues *queues, void (*handle)(void *context, grpc_event event), void *context);

/* They must have no call left. Not under the mutex. */
void queues_free(struct queues *queues);

/* The one for a further call. Under the mutex. */
struct queue *queues_choose(struct queues *queues);

/* Handles the first queue's next event, if one comes in time. It is called under the mutex, which it gives up
 * while it waits. */
void queues_run_first(struct queues *queues, int milliseconds);
