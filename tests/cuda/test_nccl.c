/* The NCCL collective between processes, on the emulator's stand-in. The test itself is one rank. */
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/check.h"
#include "kernels/cuda/cuda.h"
#include "tests/unit/unit.h"

/* A part is more than the stand-in moves at once. No rank that is there takes the long timeout. */
enum { PART_BYTES = 70001, MOST_RANKS = 3, LONG_SECONDS = 120, SHORT_SECONDS = 1 };

struct rank {
    struct backend *backend;
    struct collective *group;
    char *parts, *staged;
    struct error err;
};

struct plan {
    struct nccl_id id;
    uint32_t ranks, timeout_seconds;
    bool replayed, on_one_device;
};

static struct plan make_plan(uint32_t ranks, uint32_t timeout_seconds)
{
    struct plan plan = {.ranks = ranks, .timeout_seconds = timeout_seconds};
    struct error err;
    ck_assert_msg(nccl_id_create(&plan.id, &err), "%s", err.message);
    return plan;
}

/* Linked in the self-test's place. These tests launch no kernel, and it is slow on the emulator. */
// NOLINTBEGIN(bugprone-reserved-identifier): the name is the linker's.
bool __wrap_cuda_self_test(struct backend *backend, struct error *err);

bool __wrap_cuda_self_test(struct backend *backend, struct error *err)
{
    (void)backend, (void)err;
    return true;
}
// NOLINTEND(bugprone-reserved-identifier)

static struct rank join(const struct plan *plan, uint32_t number)
{
    struct rank rank = {0};
    const struct cuda_options options = {.device = plan->on_one_device ? 0 : number, .graphs = true};
    struct backend *backend = rank.backend = cuda_backend_create(&options, &rank.err);
    CHECK(backend);
    rank.parts = backend->ops->allocate(backend, MOST_RANKS * PART_BYTES, &rank.err);
    rank.staged = backend->ops->allocate_staging(backend, MOST_RANKS * PART_BYTES, &rank.err);
    rank.group =
        nccl_collective_create(backend, &plan->id, number, plan->ranks, plan->timeout_seconds, &rank.err);
    return rank;
}

static void leave(const struct rank *rank)
{
    if (rank->group) rank->group->destroy(rank->group);
    rank->backend->ops->release(rank->backend, rank->parts);
    rank->backend->ops->release_staging(rank->backend, rank->staged);
    rank->backend->ops->destroy(rank->backend);
}

static void gather(void *context)
{
    struct rank *rank = context;
    rank->group->all_gather(rank->group, rank->parts, PART_BYTES);
}

static char byte_at(size_t place, uint32_t round)
{
    return (char)(place % 251 + round);
}

/* Returns whether every rank's bytes arrived. */
static bool exchange(struct rank *rank, const struct plan *plan, uint32_t round)
{
    const struct backend_ops *ops = rank->backend->ops;
    const size_t own = rank->group->rank * PART_BYTES, all_bytes = plan->ranks * PART_BYTES;
    for (size_t place = own; place < own + PART_BYTES; place++) rank->staged[place] = byte_at(place, round);
    ops->upload(rank->backend, rank->parts + own, rank->staged + own, PART_BYTES);
    plan->replayed ? ops->replay(rank->backend, 1, gather, rank) : gather(rank);
    ops->download(rank->backend, rank->staged, rank->parts, all_bytes);
    if (!rank->group->finish(rank->group, &rank->err)) return false;
    for (size_t place = 0; place < all_bytes; place++)
        if (rank->staged[place] != byte_at(place, round)) return false;
    return true;
}

/* The other rank exits after its rounds, without a word to the group. */
static pid_t start_rank(const struct plan *plan, uint32_t number, uint32_t rounds)
{
    const pid_t child = fork();
    if (child != 0) return child;
    struct plan patient = *plan;
    patient.timeout_seconds = LONG_SECONDS;
    struct rank rank = join(&patient, number);
    bool right = rank.group;
    for (uint32_t round = 0; round < rounds; round++) right = right && exchange(&rank, plan, round);
    _exit(!right);
}

static bool rank_succeeded(pid_t child)
{
    int status;
    ck_assert_int_eq(waitpid(child, &status, 0), child);
    return status == 0;
}

START_TEST(every_rank_gets_every_part)
{
    enum { ROUNDS = 4 };
    struct plan plan = make_plan(2 + _i / 2, LONG_SECONDS);
    plan.replayed = _i % 2;
    pid_t others[MOST_RANKS];
    for (uint32_t number = 1; number < plan.ranks; number++)
        others[number] = start_rank(&plan, number, ROUNDS);
    struct rank rank = join(&plan, 0);
    ck_assert_msg(rank.group, "%s", rank.err.message);
    for (uint32_t round = 0; round < ROUNDS; round++) ck_assert(exchange(&rank, &plan, round));
    for (uint32_t number = 1; number < plan.ranks; number++) ck_assert(rank_succeeded(others[number]));
    leave(&rank);
}
END_TEST

static unsigned threads_started(void)
{
    unsigned (*count)(void);
    void *address = dlsym(dlopen("libnccl.so.2", RTLD_NOW), "stand_in_threads_started");
    ck_assert_ptr_nonnull(address);
    memcpy(&count, &address, sizeof address);
    return count();
}

START_TEST(a_gather_takes_a_thread_only_if_the_environment_demands_it)
{
    const bool demanded = _i;
    demanded ? setenv("NCCL_COMM_BLOCKING", "0", true) : unsetenv("NCCL_COMM_BLOCKING");
    const struct plan plan = make_plan(2, LONG_SECONDS);
    const pid_t other = start_rank(&plan, 1, 2);
    struct rank rank = join(&plan, 0);
    ck_assert_msg(rank.group, "%s", rank.err.message);
    const unsigned before = threads_started();
    ck_assert(exchange(&rank, &plan, 0) && exchange(&rank, &plan, 1) && rank_succeeded(other));
    ck_assert_uint_eq(threads_started() - before, demanded ? 2 : 0);
    leave(&rank);
    unsetenv("NCCL_COMM_BLOCKING");
}
END_TEST

/* Returns whether gathers of many sizes work once the KV cache has taken all the memory. */
static bool gather_without_memory(struct rank *rank, bool warmed_up)
{
    const struct backend_ops *ops = rank->backend->ops;
    CHECK(rank->group && (!warmed_up || nccl_collective_warm_up(rank->group, PART_BYTES, &rank->err)));
    void *cache = ops->allocate(rank->backend, ops->free_bytes(rank->backend), &rank->err);
    CHECK(cache);
    for (size_t bytes = 1; bytes <= PART_BYTES; bytes += 1000)
        rank->group->all_gather(rank->group, rank->parts, bytes);
    const bool worked = rank->group->finish(rank->group, &rank->err);
    ops->release(rank->backend, cache);
    return worked;
}

START_TEST(only_after_the_warm_up_does_no_size_need_memory)
{
    const bool warmed_up = _i;
    const struct plan plan = make_plan(2, LONG_SECONDS);
    const pid_t other = fork();
    struct rank rank = join(&plan, other == 0);
    const bool worked = gather_without_memory(&rank, warmed_up);
    if (other == 0) _exit(!worked);
    ck_assert_msg(worked == warmed_up, "%s", rank.err.message);
    ck_assert(rank_succeeded(other) == warmed_up);
    if (!warmed_up) ck_assert_ptr_nonnull(strstr(rank.err.message, "NCCL: unhandled cuda error"));
    leave(&rank);
}
END_TEST

/* The stand-in stops a process that aborts from another device. */
START_TEST(a_later_rank_ends_on_its_own_device)
{
    const struct plan plan = make_plan(2, LONG_SECONDS);
    const pid_t other = start_rank(&plan, 0, 1);
    struct rank rank = join(&plan, 1);
    ck_assert_msg(rank.group, "%s", rank.err.message);
    ck_assert(exchange(&rank, &plan, 0) && rank_succeeded(other));
    leave(&rank);
}
END_TEST

/* The first gather of its size waits inside NCCL, for a connection. */
START_TEST(a_call_that_waits_for_a_lost_rank_ends_in_an_error)
{
    struct plan plan = make_plan(2, 3 * SHORT_SECONDS);
    plan.replayed = _i;
    const pid_t other = start_rank(&plan, 1, 0);
    struct rank rank = join(&plan, 0);
    ck_assert_msg(rank.group, "%s", rank.err.message);
    ck_assert(rank_succeeded(other) && !exchange(&rank, &plan, 0));
    ck_assert_str_eq(rank.err.message, "NCCL: another rank did not answer within 3 seconds");
    leave(&rank);
}
END_TEST

START_TEST(a_lost_rank_ends_in_an_error)
{
    struct plan plan = make_plan(2, 3 * SHORT_SECONDS);
    plan.replayed = _i;
    const pid_t other = start_rank(&plan, 1, 2);
    struct rank rank = join(&plan, 0);
    ck_assert_msg(rank.group, "%s", rank.err.message);
    ck_assert(exchange(&rank, &plan, 0) && exchange(&rank, &plan, 1) && rank_succeeded(other));
    for (uint32_t round = 2; round < 4; round++) {
        rank.err = (struct error){0};
        ck_assert(!exchange(&rank, &plan, round));
        ck_assert_str_eq(rank.err.message, "NCCL: another rank did not answer within 3 seconds");
    }
    leave(&rank);
}
END_TEST

START_TEST(a_rank_that_never_comes_ends_in_an_error)
{
    const struct plan plan = make_plan(2, SHORT_SECONDS);
    const struct rank rank = join(&plan, 0);
    ck_assert_ptr_null(rank.group);
    ck_assert_ptr_nonnull(strstr(rank.err.message, "did not answer"));
    leave(&rank);
}
END_TEST

/* The call that was left behind then returns, and its thread cleans up while the late rank waits. */
START_TEST(a_rank_that_comes_too_late_ends_in_an_error_too)
{
    const struct plan plan = make_plan(2, SHORT_SECONDS);
    for (uint32_t number = 0; number < plan.ranks; number++) {
        const struct rank rank = join(&plan, number);
        ck_assert_ptr_null(rank.group);
        ck_assert_ptr_nonnull(strstr(rank.err.message, "did not answer"));
        leave(&rank);
    }
}
END_TEST

START_TEST(a_refusal_by_nccl_is_passed_on)
{
    struct plan plan = make_plan(2, LONG_SECONDS);
    plan.on_one_device = true;
    const pid_t other = start_rank(&plan, 1, 0);
    const struct rank rank = join(&plan, 0);
    ck_assert(!rank.group && !rank_succeeded(other));
    ck_assert_ptr_nonnull(strstr(rank.err.message, "NCCL: invalid usage"));
    leave(&rank);
}
END_TEST

START_TEST(a_lack_of_shared_memory_names_the_remedy)
{
    struct plan plan = make_plan(2, LONG_SECONDS);
    plan.id = (struct nccl_id){{0}}; /* The stand-in's id is the path of its shared memory. */
    const struct rank rank = join(&plan, 0);
    ck_assert_ptr_null(rank.group);
    ck_assert_ptr_nonnull(strstr(rank.err.message, "NCCL: unhandled system error; in a container, /dev/shm"));
    leave(&rank);
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, every_rank_gets_every_part, 0, 4);
    tcase_add_loop_test(tests, a_gather_takes_a_thread_only_if_the_environment_demands_it, 0, 2);
    tcase_add_loop_test(tests, only_after_the_warm_up_does_no_size_need_memory, 0, 2);
    tcase_add_test(tests, a_later_rank_ends_on_its_own_device);
    tcase_add_loop_test(tests, a_call_that_waits_for_a_lost_rank_ends_in_an_error, 0, 2);
    tcase_add_loop_test(tests, a_lost_rank_ends_in_an_error, 0, 2);
    tcase_add_test(tests, a_rank_that_never_comes_ends_in_an_error);
    tcase_add_test(tests, a_rank_that_comes_too_late_ends_in_an_error_too);
    tcase_add_test(tests, a_refusal_by_nccl_is_passed_on);
    tcase_add_test(tests, a_lack_of_shared_memory_names_the_remedy);
}
