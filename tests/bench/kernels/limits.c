#include "tests/bench/kernels/limits.h"

#include <string.h>

#include "common/clock.h"
#include "common/numbers.h"
#include "kernels/cpu/features.h"
#include "kernels/cpu/machine.h"
#include "kernels/cpu/pages.h"
#include "kernels/cpu/pool.h"
#include "tests/bench/kernels/probes.h"

enum {
    TASK_BYTES = 2 << 20,
    READ_TASKS = 384, /* Together far more than a cache holds, and about a small model's weights. */
    MULTIPLY_TASKS_PER_THREAD = 64,
    MULTIPLY_TASK_ROUNDS = 50 * 1000,
    REPEATS = 6,
};

static const struct read_pattern patterns[] = {{1, 0},    {2, 0},    {4, 0},    {8, 0},
                                               {1, 4096}, {2, 2048}, {4, 1024}, {8, 512}};

struct trial {
    const struct probes *probes;
    char *memory;
    struct read_pattern pattern;
};

/* A set with extensions has the limits of its family. */
static const struct probes *best_probes(void)
{
#if defined(__x86_64__)
    return cpu_has_avx512() ? &probes_avx512 : cpu_has_avx2() ? &probes_avx2 : &probes_portable;
#elif defined(__aarch64__)
    return &probes_neon;
#else
    return &probes_portable;
#endif
}

/* Pages that were never written would all be the same page of zeros. */
static void write_task(const void *job, uint32_t task, uint32_t thread)
{
    (void)thread;
    const struct trial *trial = job;
    memset(trial->memory + (size_t)task * TASK_BYTES, 1, TASK_BYTES);
}

static void read_task(const void *job, uint32_t task, uint32_t thread)
{
    (void)thread;
    const struct trial *trial = job;
    trial->probes->read(trial->memory + (size_t)task * TASK_BYTES, TASK_BYTES, trial->pattern);
}

static void multiply_task(const void *job, uint32_t task, uint32_t thread)
{
    (void)task;
    (void)thread;
    const struct trial *trial = job;
    trial->probes->multiply(MULTIPLY_TASK_ROUNDS, 0.7F);
}

static double tasks_per_second(struct pool *pool, uint32_t tasks, pool_task *run, const struct trial *trial)
{
    const double start = clock_seconds();
    pool_run(pool, tasks, run, trial);
    return tasks / (clock_seconds() - start);
}

static void run_trials(struct pool *pool, struct trial trial, struct limits *limits)
{
    const double task_flops = (double)MULTIPLY_TASK_ROUNDS * trial.probes->flops_per_round;
    pool_run(pool, READ_TASKS, write_task, &trial);
    for (size_t i = 0; i < REPEATS * COUNT_OF(patterns); i++) {
        trial.pattern = patterns[i % COUNT_OF(patterns)];
        const double bytes = TASK_BYTES * tasks_per_second(pool, READ_TASKS, read_task, &trial);
        const double flops = task_flops * tasks_per_second(pool, MULTIPLY_TASKS_PER_THREAD * limits->threads,
                                                           multiply_task, &trial);
        limits->read_bytes_per_second = MAX(limits->read_bytes_per_second, bytes);
        limits->flops_per_second = MAX(limits->flops_per_second, flops);
    }
}

bool limits_measure(uint32_t threads, struct limits *limits, struct error *err)
{
    *limits =
        (struct limits){.kernels = best_probes()->label, .threads = threads ? threads : machine_cores("")};
    struct page_heap heap = {0};
    char *memory = pages_allocate(&heap, (size_t)READ_TASKS * TASK_BYTES, err);
    struct pool *pool = memory ? pool_create(limits->threads, err) : NULL;
    const bool started = pool != NULL;
    if (started) run_trials(pool, (struct trial){.probes = best_probes(), .memory = memory}, limits);
    pool_destroy(pool);
    pages_release_all(&heap);
    return started;
}
