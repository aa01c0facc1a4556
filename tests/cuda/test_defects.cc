/* Each case is a small program that is sound unless its defect is planted. The emulator must pass the
 * one, and catch the other for the right reason. */
#include <cstdio>
#include <cstdlib>
#include <string>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/numbers.h"
#include "kernels/cuda/hopper.cuh"
#include "tests/cuda/harness.h"

namespace
{
constexpr uint32_t THREADS = 128, SHARED_ROWS = 32;
using tile = uint32_t[THREADS];

/* Each sound kernel leaves a 1 in word 0, and only thread 0 of block 0 decides so. */
__device__ void conclude(uint32_t *words, bool right)
{
    if (threadIdx.x == 0 && blockIdx.x == 0) words[0] = right;
}

__global__ void missing_barrier(uint32_t *words, bool planted)
{
    tile &shared = static_shared<tile>();
    shared[threadIdx.x] = threadIdx.x;
    if (!planted) __syncthreads();
    conclude(words, shared[THREADS - 1 - threadIdx.x] == THREADS - 1);
}

__global__ void missing_syncwarp(uint32_t *words, bool planted)
{
    tile &shared = static_shared<tile>();
    shared[threadIdx.x] = threadIdx.x;
    if (!planted) __syncwarp();
    conclude(words, shared[threadIdx.x ^ 1] == 1);
}

__global__ void skipped_barrier(uint32_t *words, bool planted)
{
    if (planted && threadIdx.x >= WARP_LANES) return;
    __syncthreads();
    conclude(words, true);
}

__global__ void divergent_barrier(uint32_t *words, bool planted)
{
    if (planted && threadIdx.x % 2) __syncthreads();
    if (!planted || threadIdx.x % 2 == 0) __syncthreads();
    conclude(words, true);
}

__global__ void divergent_warp(uint32_t *words, bool planted)
{
    const bool votes = planted && threadIdx.x % 2;
    conclude(words, votes ? __any_sync(ALL_LANES, 1) : __shfl_xor_sync(ALL_LANES, threadIdx.x, 1) == 1);
}

__global__ void unset_shared(uint32_t *words, bool planted)
{
    tile &shared = static_shared<tile>();
    if (!planted) shared[threadIdx.x] = 0;
    conclude(words, shared[threadIdx.x] == 0);
}

__global__ void early_read_of_copy(uint32_t *words, bool planted)
{
    uint32_t *chunk = dynamic_shared<uint32_t>() + 4 * threadIdx.x;
    cp_async_16(chunk, words + 4);
    cp_async_commit();
    cp_async_commit();
    planted ? cp_async_wait<2>() : cp_async_wait<1>();
    conclude(words, chunk[1] == 5);
    cp_async_wait<0>();
}

__global__ void misaligned_copy(uint32_t *words, bool planted)
{
    cp_async_16(dynamic_shared<uint4>() + threadIdx.x, words + (planted ? 6 : 4));
    cp_async_commit();
    cp_async_wait<0>();
    conclude(words, true);
}

__global__ void matrix_outside_shared(uint32_t *words, bool planted)
{
    uint32_t fragment[4];
    ldmatrix_x4(fragment, dynamic_shared<uint4>() + THREADS + threadIdx.x + planted);
    conclude(words, true);
}

__global__ void too_much_shared(uint32_t *words, bool planted)
{
    planted ? (void)static_shared<char[48 << 10]>() : (void)static_shared<char[44 << 10]>();
    conclude(words, true);
}

__global__ void far_overrun(uint32_t *words, bool planted)
{
    conclude(words, words[planted ? ROUND_UP(workbench::WORD_COUNT, 64) : 1] != 0);
}

__global__ void read_before_awaiting(uint32_t *words, bool planted)
{
    if (!planted) await_earlier_kernels();
    const uint32_t written = words[1];
    await_earlier_kernels();
    conclude(words, written == 7);
}

__global__ void copy_before_awaiting(uint32_t *words, bool planted)
{
    uint32_t *chunk = dynamic_shared<uint32_t>() + 4 * threadIdx.x;
    if (!planted) await_earlier_kernels();
    cp_async_16(chunk, words + 8);
    cp_async_commit();
    await_earlier_kernels();
    cp_async_wait<0>();
    conclude(words, chunk[0] == 7);
}

/* Fills the rows with ones, and starts to multiply them by ones. */
__device__ void start_product(float (&sums)[4][4])
{
    const uint32_t pair = pack_bf16(1, 1);
    const uint4 ones = {pair, pair, pair, pair};
    dynamic_shared<uint4>()[threadIdx.x] = dynamic_shared<uint4>()[THREADS + threadIdx.x] = ones;
    __syncthreads();
    wgmma_m64k16(sums, ones, dynamic_shared<slab_row>(), 0);
    wgmma_commit();
}

__global__ void early_read_of_product(uint32_t *words, bool planted)
{
    float sums[4][4] = {};
    start_product(sums);
    planted ? wgmma_wait<1>() : wgmma_wait<0>();
    conclude(words, sums[3][3] == 16);
    wgmma_wait<0>();
}

__global__ void early_refill_under_product(uint32_t *words, bool planted)
{
    float sums[4][4] = {};
    start_product(sums);
    if (!planted) wgmma_wait<0>();
    __syncthreads();
    dynamic_shared<uint4>()[threadIdx.x] = {};
    wgmma_wait<0>();
    conclude(words, true);
}

__global__ void missing_arrival(uint32_t *words, bool planted)
{
    uint64_t &barrier = static_shared<uint64_t>();
    if (threadIdx.x == 0) mbarrier_init(barrier, THREADS + planted);
    __syncthreads();
    mbarrier_arrive(barrier);
    mbarrier_wait(barrier, 0);
    conclude(words, true);
}

__global__ void wait_for_other_phase(uint32_t *words, bool planted)
{
    uint64_t &barrier = static_shared<uint64_t>();
    tile &shared = static_shared<tile>();
    if (threadIdx.x == 0) mbarrier_init(barrier, THREADS);
    __syncthreads();
    shared[threadIdx.x] = threadIdx.x;
    mbarrier_arrive(barrier);
    if (threadIdx.x != 0) return;
    mbarrier_wait(barrier, planted);
    conclude(words, shared[THREADS - 1] == THREADS - 1);
}

__global__ void write_seven(uint32_t *words)
{
    words[1] = words[8] = 7;
}

#ifdef __SANITIZE_ADDRESS__
__global__ void near_overrun(uint32_t *words, bool planted)
{
    conclude(words, words[workbench::WORD_COUNT - !planted] != 0);
}

__global__ void shared_overrun(uint32_t *words, bool planted)
{
    uint32_t *shared = static_shared<tile>();
    shared[threadIdx.x + planted] = 0;
    conclude(words, true);
}

__global__ void misaligned_vector(uint32_t *words, bool planted)
{
    conclude(words, reinterpret_cast<uint4 *>(words + 4 + planted)->x != 0);
}
#endif

#ifdef __SANITIZE_THREAD__
/* These two give the right answer in every order. */
__global__ void race_in_block(uint32_t *words, bool planted)
{
    uint32_t &count = static_shared<uint32_t>();
    planted ? count++ : atomicAdd(&count, 1);
    conclude(words, true);
}

__global__ void race_between_blocks(uint32_t *words, bool planted)
{
    if (threadIdx.x == 0) planted ? words[2]++ : atomicAdd(&words[2], 1);
    conclude(words, true);
}
#endif

struct defect {
    void (*kernel)(uint32_t *words, bool planted);
    const char *symptom;
};

#ifdef __SANITIZE_THREAD__
constexpr const char *RACE = "data race";
#else
constexpr const char *RACE = "wrong answer";
#endif
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
constexpr const char *FAULT = "Sanitizer";
#else
constexpr const char *FAULT = "Segmentation fault";
#endif

const defect defects[] = {
    {missing_barrier, RACE},
    {missing_syncwarp, RACE},
    {skipped_barrier, "deadlock"},
    {divergent_barrier, "different barriers"},
    {divergent_warp, "different operations"},
    {unset_shared, "wrong answer"},
    {early_read_of_copy, "wrong answer"},
    {misaligned_copy, "misaligned address"},
    {matrix_outside_shared, "outside shared memory"},
    {too_much_shared, "exceed the block's limit"},
    {far_overrun, FAULT},
    {read_before_awaiting, RACE},
    {copy_before_awaiting, "data race"},
    {early_read_of_product, "wrong answer"},
    {early_refill_under_product, "data race"},
    {missing_arrival, "deadlock"},
    {wait_for_other_phase, RACE},
#ifdef __SANITIZE_ADDRESS__
    {near_overrun, "use-after-poison"},
    {shared_overrun, "use-after-poison"},
    {misaligned_vector, "misaligned address"},
#endif
#ifdef __SANITIZE_THREAD__
    {race_in_block, RACE},
    {race_between_blocks, RACE},
#endif
};

void run_in_every_order(const defect &tried, bool planted)
{
    for (const emulator_order order : {EMULATOR_FORWARD, EMULATOR_REVERSE, EMULATOR_RANDOM}) {
        emulator_set_order(order);
        const workbench bench;
        const bool early = tried.kernel == read_before_awaiting || tried.kernel == copy_before_awaiting;
        launch(write_seven, {1, 1, 0, bench.stream}, bench.words);
        launch(tried.kernel, {2, THREADS, SHARED_ROWS * sizeof(slab_row), bench.stream, early}, bench.words,
               planted);
        if (bench.read()[0] != 1) fputs("wrong answer\n", stderr);
    }
}

/* What `program` writes on standard error in a process of its own, and the signal that ends it. */
std::string complaints_of(const std::function<void()> &program)
{
    int ends[2];
    ck_assert_int_eq(pipe(ends), 0);
    const pid_t child = fork();
    if (child == 0) {
        const rlimit no_core = {0, 0};
        setrlimit(RLIMIT_CORE, &no_core);
        dup2(ends[1], STDERR_FILENO);
        program();
        _exit(0);
    }
    close(ends[1]);
    std::string text;
    char piece[4096];
    for (ssize_t bytes; (bytes = read(ends[0], piece, sizeof piece)) > 0;) text.append(piece, bytes);
    close(ends[0]);
    int status;
    ck_assert_int_eq(waitpid(child, &status, 0), child);
    return WIFSIGNALED(status) ? text + strsignal(WTERMSIG(status)) : text;
}

void expect_symptom(const std::string &complaints, const char *symptom)
{
    ck_assert_msg(complaints.find(symptom) != std::string::npos, "no '%s' in: %.999s", symptom,
                  complaints.c_str());
}
} // namespace

START_TEST(a_sound_kernel_passes)
{
    const std::string complaints = complaints_of([=] { run_in_every_order(defects[_i], false); });
    ck_assert_msg(complaints.empty(), "%.999s", complaints.c_str());
}
END_TEST

START_TEST(a_planted_defect_is_caught)
{
    expect_symptom(complaints_of([=] { run_in_every_order(defects[_i], true); }), defects[_i].symptom);
}
END_TEST

START_TEST(host_code_cannot_read_device_memory)
{
    const workbench bench;
    ck_assert_uint_eq(bench.read()[1], 1);
    expect_symptom(complaints_of([&] { printf("%u\n", bench.words[1]); }), FAULT);
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, a_sound_kernel_passes, 0, COUNT_OF(defects));
    tcase_add_loop_test(tests, a_planted_defect_is_caught, 0, COUNT_OF(defects));
    tcase_add_test(tests, host_code_cannot_read_device_memory);
}
