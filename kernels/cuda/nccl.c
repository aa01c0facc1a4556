/* All-gather between GPUs.
 *
 * NCCL's kernels wait for a lost rank for ever, and the worker's thread then blocks in whichever CUDA
 * call next needs the stream. So a watchdog thread keeps the deadline. It aborts the communicator, which
 * ends those kernels, and `finish` reports why.
 *
 * The communicator blocks, since from NCCL 2.23 on one that does not starts a thread for every collective.
 * A call may therefore wait for a lost rank too, and none is made with the lock held. */
#include <pthread.h>
#include <sched.h>
#include <time.h>

#include "common/clock.h"
#include "common/memory.h"
#include "kernels/cuda/device.h"
#include "kernels/cuda/nccl_library.h"

enum { WATCH_NANOSECONDS = 50 * 1000 * 1000, MEET_NANOSECONDS = 1000 * 1000, LEAST_PART_BYTES = 16 };

struct nccl_group {
    struct collective base;
    struct cuda_device *device;
    struct nccl_library library;
    struct nccl_id id;
    int card;
    uint32_t timeout_seconds;
    pthread_t watchdog;

    pthread_mutex_t lock;                   /* Guards the rest. */
    struct nccl_communicator *communicator; /* Only the watchdog may use it once there is a failure. */
    double deadline_seconds;                /* 0 while no rank is awaited. */
    bool calling;                           /* Whether a thread is inside NCCL, or about to be. */
    bool abandoned;                         /* If so, the watchdog frees the group. */
    struct error failure;
};

static bool is_healthy(const struct nccl_group *group)
{
    return group->failure.kind == ERROR_NONE;
}

static bool fail_with(struct error *err, const struct nccl_library *library, int result)
{
    const char *hint =
        result == NCCL_SYSTEM_ERROR ? "in a container, /dev/shm may be too small (--shm-size=1g); " : "";
    return error_set(err, ERROR_INTERNAL, "NCCL: %s; %sNCCL_DEBUG=WARN shows the details",
                     library->error_string(result), hint);
}

/* ---- With the lock held */

static void set_deadline(struct nccl_group *group)
{
    group->deadline_seconds = clock_seconds() + group->timeout_seconds;
}

static bool check_deadline(struct nccl_group *group)
{
    if (group->deadline_seconds == 0 || clock_seconds() <= group->deadline_seconds) return true;
    return error_set(&group->failure, ERROR_UNAVAILABLE,
                     "NCCL: another rank did not answer within %u seconds", group->timeout_seconds);
}

/* Records any failure, and returns whether the last call is still in progress. */
static bool poll_communicator(struct nccl_group *group)
{
    int state = NCCL_SUCCESS;
    const int result = group->library.get_async_error(group->communicator, &state);
    if (result != NCCL_SUCCESS) state = result;
    if (state != NCCL_SUCCESS && state != NCCL_IN_PROGRESS)
        return fail_with(&group->failure, &group->library, state);
    return check_deadline(group) && state == NCCL_IN_PROGRESS;
}

/* A call is left in progress only if NCCL_COMM_BLOCKING=0 overrides the configuration. Nothing else may enter
 * the stream until it has put its kernel there. */
static void complete_call(struct nccl_group *group, int result)
{
    if (result == NCCL_IN_PROGRESS) {
        while (poll_communicator(group)) sched_yield();
    } else if (result != NCCL_SUCCESS) {
        fail_with(&group->failure, &group->library, result);
    }
}

/* ---- Around a call that may wait */

static bool begin_call(struct nccl_group *group)
{
    pthread_mutex_lock(&group->lock);
    const bool healthy = is_healthy(group);
    set_deadline(group);
    group->calling = healthy;
    pthread_mutex_unlock(&group->lock);
    return healthy;
}

static void end_call(struct nccl_group *group, int result)
{
    pthread_mutex_lock(&group->lock);
    if (is_healthy(group)) complete_call(group, result);
    group->calling = false;
    pthread_mutex_unlock(&group->lock);
}

/* ---- The watchdog */

static void free_group(struct nccl_group *group)
{
    pthread_mutex_destroy(&group->lock);
    free(group);
}

/* Nothing can interrupt this call safely. On this thread, the worker's own can leave it behind. */
static void meet_ranks(struct nccl_group *group)
{
    struct nccl_config config = nccl_blocking_config();
    const int result = group->library.init_rank(&group->communicator, (int)group->base.ranks, group->id,
                                                (int)group->base.rank, &config);
    /* If it does not block, it may report success before the ranks have met. */
    end_call(group, result == NCCL_SUCCESS ? NCCL_IN_PROGRESS : result);
}

static void *watch(void *context)
{
    struct nccl_group *group = context;
    /* A new thread is on GPU 0, where even an abort would open a context, in memory that rank 0 has taken. */
    const cudaError_t status = cudaSetDevice(group->card);
    status == cudaSuccess ? meet_ranks(group) : end_call(group, NCCL_CUDA_ERROR);

    bool healthy = true, abandoned = false;
    while (healthy) {
        nanosleep(&(struct timespec){.tv_nsec = WATCH_NANOSECONDS}, NULL);
        pthread_mutex_lock(&group->lock);
        if (is_healthy(group)) group->calling ? check_deadline(group) : poll_communicator(group);
        healthy = is_healthy(group);
        abandoned = group->abandoned;
        pthread_mutex_unlock(&group->lock);
    }
    /* An abort frees the kernels at once, but returns only when no graph holds one. Even a healthy group
     * ends this way, since ncclCommDestroy would wait for the other ranks. An abort during a call is not
     * safe by NCCL's rules, and may crash the worker. It comes only once the call has waited out the timeout,
     * when nothing else would end it and the worker has to be restarted either way. */
    if (group->communicator) group->library.abort(group->communicator);
    if (abandoned) free_group(group);
    return NULL;
}

/* ---- The worker's thread */

static void all_gather(struct collective *collective, void *parts, size_t part_bytes)
{
    struct nccl_group *group = (struct nccl_group *)collective;
    const char *own = (char *)parts + collective->rank * part_bytes;
    if (!begin_call(group)) return;
    end_call(group, group->library.all_gather(own, parts, part_bytes, NCCL_TYPE_BYTE, group->communicator,
                                              group->device->stream));
}

static bool finish(struct collective *collective, struct error *err)
{
    struct nccl_group *group = (struct nccl_group *)collective;
    struct backend *backend = &group->device->base;
    pthread_mutex_lock(&group->lock);
    set_deadline(group); /* A replayed graph gathers without a call to all_gather. */
    pthread_mutex_unlock(&group->lock);

    const bool finished = backend->ops->finish(backend, err);

    pthread_mutex_lock(&group->lock);
    group->deadline_seconds = 0;
    const bool healthy = is_healthy(group);
    if (!healthy) *err = group->failure;
    pthread_mutex_unlock(&group->lock);
    return finished && healthy;
}

static void destroy(struct collective *collective)
{
    struct nccl_group *group = (struct nccl_group *)collective;
    pthread_mutex_lock(&group->lock);
    error_set(&group->failure, ERROR_UNAVAILABLE, "NCCL: the group has ended");
    pthread_mutex_unlock(&group->lock);

    cudaStreamSynchronize(group->device->stream);
    device_forget_graphs(group->device);
    pthread_join(group->watchdog, NULL);
    free_group(group);
}

/* Returns whether the ranks have met, or failed to, in time. If not, the watchdog owns the group. */
static bool await_meeting(struct nccl_group *group, struct error *err)
{
    bool waiting = true, abandoned = false;
    while (waiting && !abandoned) {
        nanosleep(&(struct timespec){.tv_nsec = MEET_NANOSECONDS}, NULL);
        pthread_mutex_lock(&group->lock);
        waiting = group->calling;
        abandoned = group->abandoned = waiting && !check_deadline(group);
        if (abandoned) {
            *err = group->failure;
            pthread_detach(group->watchdog);
        }
        pthread_mutex_unlock(&group->lock);
    }
    return !abandoned;
}

/* NCCL picks an algorithm by the size, and from 2.22 on connects each at its first use. One may be best in
 * only a narrow range, so the steps are small. */
bool nccl_collective_warm_up(struct collective *collective, size_t most_part_bytes, struct error *err)
{
    struct backend *backend = &((struct nccl_group *)collective)->device->base;
    most_part_bytes = MAX(most_part_bytes, (size_t)LEAST_PART_BYTES);
    void *parts = backend->ops->allocate(backend, collective->ranks * most_part_bytes, err);
    if (!parts) return false;
    for (size_t bytes = most_part_bytes; bytes >= LEAST_PART_BYTES; bytes -= bytes / 4)
        all_gather(collective, parts, bytes);
    const bool connected = finish(collective, err);
    backend->ops->release(backend, parts);
    return connected;
}

bool nccl_id_create(struct nccl_id *id, struct error *err)
{
    struct nccl_library library;
    if (!nccl_library_load(&library, err)) return false;
    const int result = library.get_unique_id(id);
    return result == NCCL_SUCCESS || fail_with(err, &library, result);
}

struct collective *nccl_collective_create(struct backend *backend, const struct nccl_id *id, uint32_t rank,
                                          uint32_t ranks, uint32_t timeout_seconds, struct error *err)
{
    CHECK(rank < ranks && ranks <= MAX_RANKS);
    struct nccl_library library;
    if (!nccl_library_load(&library, err)) return NULL;
    int card = 0;
    device_check(device_of(backend), cudaGetDevice(&card), "finding this thread's GPU");
    if (!device_healthy(device_of(backend), err)) return NULL;
    struct nccl_group *group = NEW(struct nccl_group);
    *group = (struct nccl_group){.base = {rank, ranks, all_gather, finish, destroy},
                                 .device = device_of(backend),
                                 .library = library,
                                 .id = *id,
                                 .card = card,
                                 .timeout_seconds = timeout_seconds,
                                 .lock = PTHREAD_MUTEX_INITIALIZER};

    begin_call(group);
    CHECK(pthread_create(&group->watchdog, NULL, watch, group) == 0);
    if (!await_meeting(group, err)) return NULL;

    /* A group that cannot work says so before the model is loaded. */
    if (nccl_collective_warm_up(&group->base, LEAST_PART_BYTES, err)) return &group->base;
    destroy(&group->base);
    return NULL;
}
