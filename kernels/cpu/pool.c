#include "kernels/cpu/pool.h"

#include <fenv.h>
#include <pthread.h>
#include <sched.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <string.h>

#include "common/check.h"
#include "common/clock.h"
#include "common/memory.h"
#include "common/progress.h"

enum {
    APART_BYTES = 128, /* Two cache lines, since CPUs fetch them in pairs. */
    /* Covers the gaps between the kernels of a pass. */
    SPIN_NANOSECONDS = 30 * 1000,
    /* Covers the gap between two steps, while offering the core to any thread that wants it. */
    YIELD_NANOSECONDS = 500 * 1000,
    SPREAD_INTERVAL_NANOSECONDS = 2 * 1000 * 1000,
};

/* A number that threads wait on. */
struct signal {
    alignas(APART_BYTES) _Atomic uint32_t value;
    _Atomic uint32_t sleepers;
    pthread_mutex_t lock;
    pthread_cond_t changed;
};

struct member {
    /* Tasks that nobody has taken: from the low half up to, but not including, the high half. */
    alignas(APART_BYTES) _Atomic uint64_t stretch;
    _Atomic int core; /* Where it last saw itself, or -1. */
    struct pool *pool;
    pthread_t thread;
};

struct pool {
    struct signal jobs_started, jobs_finished;
    alignas(APART_BYTES) _Atomic uint32_t unfinished_tasks;
    /* Read only by a thread that holds an unfinished task, which keeps them from changing. */
    pool_task *run;
    const void *job;
    alignas(APART_BYTES) atomic_bool stopping;
    uint32_t threads, started_threads;
    struct member members[];
};

static void relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

static void signal_raise(struct signal *signal)
{
    atomic_fetch_add(&signal->value, 1);
    if (atomic_load(&signal->sleepers) == 0) return;
    pthread_mutex_lock(&signal->lock);
    pthread_cond_broadcast(&signal->changed);
    pthread_mutex_unlock(&signal->lock);
}

static bool signal_poll(struct signal *signal, uint32_t seen)
{
    for (int i = 0; i < 32; i++) {
        if (atomic_load_explicit(&signal->value, memory_order_acquire) != seen) return true;
        relax();
    }
    return false;
}

/* Returns once the value is no longer `seen`. */
static void signal_wait(struct signal *signal, uint32_t seen)
{
    if (signal_poll(signal, seen)) return;
    const uint64_t start = clock_nanoseconds();
    for (uint64_t waited = 0; waited < YIELD_NANOSECONDS; waited = clock_nanoseconds() - start) {
        if (waited > SPIN_NANOSECONDS) sched_yield();
        if (signal_poll(signal, seen)) return;
    }
    pthread_mutex_lock(&signal->lock);
    atomic_fetch_add(&signal->sleepers, 1);
    while (atomic_load(&signal->value) == seen) pthread_cond_wait(&signal->changed, &signal->lock);
    atomic_fetch_sub(&signal->sleepers, 1);
    pthread_mutex_unlock(&signal->lock);
}

static uint64_t stretch_of(uint64_t first, uint64_t end)
{
    return end << 32 | first;
}

static bool take_task(struct member *member, bool from_front, uint32_t *task)
{
    uint64_t stretch = atomic_load(&member->stretch);
    for (;;) {
        const uint32_t first = (uint32_t)stretch, end = (uint32_t)(stretch >> 32);
        if (first == end) return false;
        *task = from_front ? first : end - 1;
        const uint64_t rest = from_front ? stretch_of(first + 1, end) : stretch_of(first, end - 1);
        if (atomic_compare_exchange_weak(&member->stretch, &stretch, rest)) return true;
    }
}

static void work(struct pool *pool, uint32_t thread)
{
    uint32_t done = 0;
    for (uint32_t i = 0; i < pool->threads; i++) {
        struct member *member = &pool->members[(thread + i) % pool->threads];
        for (uint32_t task; take_task(member, i == 0, &task); done++) {
            pool->run(pool->job, task, thread);
            progress_note();
        }
    }
    if (done && atomic_fetch_sub(&pool->unfinished_tasks, done) == done) signal_raise(&pool->jobs_finished);
}

static int note_core(struct member *member)
{
    const int core = sched_getcpu();
    atomic_store_explicit(&member->core, core, memory_order_relaxed);
    return core;
}

/* Linux may wake a thread on the core of its waker, and leave both there for seconds while another core
 * idles. So a thread that meets another moves to a free core, and then lifts the restriction again. */
static void spread_out(struct member *member)
{
    const struct pool *pool = member->pool;
    const int core = note_core(member);
    cpu_set_t allowed, unused;
    if (core < 0 || sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
    unused = allowed;
    for (const struct member *other = pool->members; other < pool->members + pool->threads; other++) {
        const int taken = atomic_load_explicit(&other->core, memory_order_relaxed);
        if (other != member && taken >= 0) CPU_CLR(taken, &unused);
    }
    if (CPU_ISSET(core, &unused) || CPU_COUNT(&unused) == 0) return;
    if (sched_setaffinity(0, sizeof unused, &unused) == 0) sched_setaffinity(0, sizeof allowed, &allowed);
    note_core(member);
}

static void *serve(void *argument)
{
    struct member *member = argument;
    struct pool *pool = member->pool;
    for (uint64_t next_spread = 0;;) {
        const uint32_t seen = atomic_load(&pool->jobs_started.value);
        if (atomic_load(&pool->stopping)) return NULL;
        if (clock_nanoseconds() >= next_spread) {
            spread_out(member);
            next_spread = clock_nanoseconds() + SPREAD_INTERVAL_NANOSECONDS;
        }
        work(pool, (uint32_t)(member - pool->members));
        signal_wait(&pool->jobs_started, seen);
    }
}

void pool_run(struct pool *pool, uint32_t task_count, pool_task *run, const void *job)
{
    if (task_count <= 1 || pool->threads == 1) {
        for (uint32_t task = 0; task < task_count; task++) {
            run(job, task, 0);
            progress_note();
        }
        return;
    }
    const uint32_t finished = atomic_load(&pool->jobs_finished.value);
    note_core(&pool->members[0]);
    pool->run = run;
    pool->job = job;
    atomic_store_explicit(&pool->unfinished_tasks, task_count, memory_order_relaxed);
    for (uint64_t i = 0; i < pool->threads; i++) {
        const uint64_t stretch =
            stretch_of(task_count * i / pool->threads, task_count * (i + 1) / pool->threads);
        atomic_store_explicit(&pool->members[i].stretch, stretch, memory_order_release);
    }
    signal_raise(&pool->jobs_started);
    work(pool, 0);
    signal_wait(&pool->jobs_finished, finished);
}

static struct pool *allocate_pool(uint32_t threads)
{
    const size_t bytes = sizeof(struct pool) + threads * sizeof(struct member);
    struct pool *pool = aligned_alloc(APART_BYTES, bytes);
    CHECK(pool);
    memset(pool, 0, bytes);
    pool->jobs_started =
        (struct signal){.lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
    pool->jobs_finished =
        (struct signal){.lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
    pool->threads = threads;
    for (uint32_t i = 0; i < threads; i++) atomic_init(&pool->members[i].core, -1);
    return pool;
}

struct pool *pool_create(uint32_t threads, struct error *err)
{
    CHECK(threads > 0 && threads <= POOL_MAX_THREADS);
    fesetenv(FE_DFL_ENV); /* New threads inherit it. */
    struct pool *pool = allocate_pool(threads);
    for (pool->started_threads = 1; pool->started_threads < threads; pool->started_threads++) {
        struct member *member = &pool->members[pool->started_threads];
        member->pool = pool;
        const int cause = pthread_create(&member->thread, NULL, serve, member);
        if (cause == 0) continue;
        error_set(err, ERROR_INTERNAL, "--threads: cannot start %u threads (%s); ask for fewer", threads,
                  strerror(cause));
        pool_destroy(pool);
        return NULL;
    }
    return pool;
}

void pool_destroy(struct pool *pool)
{
    if (!pool) return;
    atomic_store(&pool->stopping, true);
    signal_raise(&pool->jobs_started);
    for (uint32_t i = 1; i < pool->started_threads; i++) pthread_join(pool->members[i].thread, NULL);
    free(pool);
}

uint32_t pool_threads(const struct pool *pool)
{
    return pool->threads;
}
