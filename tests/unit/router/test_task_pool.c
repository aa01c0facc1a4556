#include <sched.h>
#include <semaphore.h>

#include "common/cancel.h"
#include "common/memory.h"
#include "router/request/task_pool.h"
#include "tests/unit/unit.h"

enum { SMALL_THREADS = 4, LARGE_THREADS = 2, LARGE_BYTES = 64 << 20 };

struct gate {
    sem_t entered, opened;
    atomic_int passed;
};

static void gate_init(struct gate *gate)
{
    sem_init(&gate->entered, 0, 0);
    sem_init(&gate->opened, 0, 0);
    gate->passed = 0;
}

static void pass_gate(void *context)
{
    struct gate *gate = context;
    sem_post(&gate->entered);
    sem_wait(&gate->opened);
    sem_post(&gate->opened);
    gate->passed++;
}

static bool admit(struct task_pool *pool, struct task *task, struct gate *gate, size_t bytes,
                  struct error *err)
{
    *task = (struct task){.run = pass_gate, .context = gate};
    return task_pool_admit(pool, task, bytes, err);
}

START_TEST(a_full_pool_refuses_and_still_runs_all_that_it_took)
{
    enum { TAKEN = SMALL_THREADS + 4096 };
    struct gate gate;
    gate_init(&gate);
    struct task_pool *pool = task_pool_create();
    struct task *tasks = NEW_ARRAY(struct task, TAKEN + 1);
    struct error err;
    for (int i = 0; i < TAKEN; i++) {
        ck_assert(admit(pool, &tasks[i], &gate, 1, &err));
        if (i < SMALL_THREADS) sem_wait(&gate.entered);
    }
    ck_assert(!admit(pool, &tasks[TAKEN], &gate, 1, &err));
    ck_assert_int_eq(err.kind, ERROR_UNAVAILABLE);
    sem_post(&gate.opened);
    task_pool_destroy(pool);
    ck_assert_int_eq(gate.passed, TAKEN);
    free(tasks);
}
END_TEST

START_TEST(smaller_requests_pass_large_ones_and_a_withdrawn_one_never_runs)
{
    struct gate gate;
    gate_init(&gate);
    struct task_pool *pool = task_pool_create();
    struct task large[LARGE_THREADS], waiting, small, medium;
    struct error err;
    for (int i = 0; i < LARGE_THREADS; i++) {
        ck_assert(admit(pool, &large[i], &gate, LARGE_BYTES, &err));
        sem_wait(&gate.entered);
    }
    ck_assert(admit(pool, &waiting, &gate, LARGE_BYTES, &err));
    ck_assert(admit(pool, &small, &gate, 100, &err) && admit(pool, &medium, &gate, 1 << 20, &err));
    sem_wait(&gate.entered);
    sem_wait(&gate.entered);
    ck_assert(task_pool_cancel(pool, &waiting));
    sem_post(&gate.opened);
    task_pool_destroy(pool);
    ck_assert_int_eq(gate.passed, LARGE_THREADS + 2);
}
END_TEST

START_TEST(another_caller_is_taken_by_a_full_lane_and_runs_next_but_one)
{
    enum { TAKEN = LARGE_THREADS + 4096 };
    struct gate busy[LARGE_THREADS], flood, own;
    gate_init(&flood);
    gate_init(&own);
    struct task_pool *pool = task_pool_create();
    struct task *tasks = NEW_ARRAY(struct task, TAKEN + 1);
    struct error err;
    for (int i = 0; i < LARGE_THREADS; i++) {
        gate_init(&busy[i]);
        ck_assert(admit(pool, &tasks[i], &busy[i], LARGE_BYTES, &err));
        sem_wait(&busy[i].entered);
    }
    for (int i = LARGE_THREADS; i <= TAKEN; i++)
        ck_assert(admit(pool, &tasks[i], &flood, LARGE_BYTES, &err) == (i < TAKEN));
    const struct caller other = {1, .weight = 1};
    struct task task = {pass_gate, &own, .caller = &other};
    ck_assert(task_pool_admit(pool, &task, LARGE_BYTES, &err));
    ck_assert_uint_eq(task_pool_waiting_bytes(pool, &other), LARGE_BYTES);

    sem_post(&flood.opened);
    sem_post(&busy[0].opened);
    sem_wait(&own.entered);
    ck_assert_int_eq(flood.passed, 1);
    sem_post(&own.opened);
    sem_post(&busy[1].opened);
    task_pool_destroy(pool);
    free(tasks);
}
END_TEST

static void run_until_cancelled(void *context)
{
    struct gate *gate = context;
    gate->passed += !work_is_cancelled();
    sem_post(&gate->entered);
    while (!work_is_cancelled()) sched_yield();
    sem_post(&gate->opened);
}

START_TEST(a_running_task_is_told_to_stop_and_may_run_again)
{
    struct gate gate;
    gate_init(&gate);
    struct task_pool *pool = task_pool_create();
    struct task task = {.run = run_until_cancelled, .context = &gate};
    for (int i = 0; i < 2; i++) {
        task_pool_run(pool, &task, LANE_LONG_TURNS);
        sem_wait(&gate.entered);
        ck_assert(!task_pool_cancel(pool, &task));
        sem_wait(&gate.opened);
    }
    task_pool_destroy(pool);
    ck_assert_int_eq(gate.passed, 2);
}
END_TEST

static void wait_aside(void *context)
{
    struct gate *gate = context;
    struct error err;
    if (task_pool_step_aside(&err)) {
        pass_gate(gate);
        task_pool_step_back();
    } else if (err.kind == ERROR_UNAVAILABLE) {
        sem_post(&gate->entered);
    }
}

START_TEST(tasks_that_step_aside_hold_up_nobody_and_are_bounded)
{
    enum { MOST_ASIDE = 1024, COUNT = MOST_ASIDE + 3 };
    struct gate aside, plain;
    gate_init(&aside);
    gate_init(&plain);
    struct task_pool *pool = task_pool_create();
    struct task *tasks = NEW_ARRAY(struct task, COUNT), others[SMALL_THREADS];
    struct error err;
    for (int i = 0; i < COUNT; i++) {
        tasks[i] = (struct task){.run = wait_aside, .context = &aside};
        task_pool_run(pool, &tasks[i], LANE_SMALL_REQUESTS);
    }
    for (int i = 0; i < COUNT; i++) sem_wait(&aside.entered);
    for (int i = 0; i < SMALL_THREADS; i++) {
        ck_assert(admit(pool, &others[i], &plain, 1, &err));
        sem_wait(&plain.entered);
    }
    sem_post(&aside.opened);
    sem_post(&plain.opened);
    task_pool_destroy(pool);
    ck_assert_int_eq(aside.passed, MOST_ASIDE);
    ck_assert_int_eq(plain.passed, SMALL_THREADS);
    free(tasks);
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_test(tests, a_full_pool_refuses_and_still_runs_all_that_it_took);
    tcase_add_test(tests, smaller_requests_pass_large_ones_and_a_withdrawn_one_never_runs);
    tcase_add_test(tests, another_caller_is_taken_by_a_full_lane_and_runs_next_but_one);
    tcase_add_test(tests, a_running_task_is_told_to_stop_and_may_run_again);
    tcase_add_test(tests, tasks_that_step_aside_hold_up_nobody_and_are_bounded);
}
