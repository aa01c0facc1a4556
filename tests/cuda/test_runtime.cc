/* The emulator keeps the rules of the runtime API that the back end could break unnoticed. */
#include "tests/cuda/harness.h"

namespace
{
__global__ void add(uint32_t *words, uint32_t amount)
{
    words[threadIdx.x] += amount;
}

__global__ void load_rows(uint32_t stride_chunks)
{
    uint32_t fragment[4];
    ldmatrix_x4(fragment, dynamic_shared<uint4>() + threadIdx.x * stride_chunks);
}

uint32_t *pinned_word(uint32_t value)
{
    void *memory;
    ck_assert_int_eq(cudaMallocHost(&memory, sizeof value), cudaSuccess);
    return static_cast<uint32_t *>(memcpy(memory, &value, sizeof value));
}
} // namespace

START_TEST(pinned_copies_wait_for_a_synchronisation)
{
    const workbench bench;
    uint32_t *sent = pinned_word(5), *received = pinned_word(0);
    cudaMemcpyAsync(bench.words, sent, sizeof *sent, cudaMemcpyHostToDevice, bench.stream);
    cudaMemcpyAsync(received, bench.words, sizeof *sent, cudaMemcpyDeviceToHost, bench.stream);
    *sent = 6;
    cudaStreamSynchronize(nullptr);
    ck_assert_uint_eq(*received, 0);
    cudaStreamSynchronize(bench.stream);
    ck_assert_uint_eq(*received, 6);
    cudaFreeHost(sent);
    cudaFreeHost(received);
}
END_TEST

START_TEST(a_copy_must_fit_its_allocation_and_its_kind)
{
    const workbench bench;
    char host[workbench::BYTES] = {};
    ck_assert_int_eq(
        cudaMemcpyAsync(bench.words + 1, host, sizeof host, cudaMemcpyHostToDevice, bench.stream),
        cudaErrorInvalidValue);
    ck_assert_int_eq(cudaMemcpyAsync(bench.words, host, 4, cudaMemcpyDeviceToDevice, bench.stream),
                     cudaErrorInvalidValue);
}
END_TEST

START_TEST(a_graph_replays_the_arguments_that_it_captured)
{
    const workbench bench;
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    cudaStreamBeginCapture(bench.stream, cudaStreamCaptureModeThreadLocal);
    launch(add, {1, 2, 0, bench.stream}, bench.words, 10);
    ck_assert_int_eq(cudaStreamEndCapture(bench.stream, &graph), cudaSuccess);
    cudaGraphInstantiateWithFlags(&executable, graph, 0);
    cudaGraphDestroy(graph);
    ck_assert_uint_eq(bench.read()[1], 1);

    cudaGraphLaunch(executable, bench.stream);
    cudaGraphLaunch(executable, bench.stream);
    cudaGraphExecDestroy(executable);
    ck_assert_uint_eq(bench.read()[1], 21);
}
END_TEST

START_TEST(waiting_or_allocating_spoils_a_capture)
{
    const workbench bench;
    void *memory;
    cudaGraph_t graph;
    cudaStreamBeginCapture(bench.stream, cudaStreamCaptureModeThreadLocal);
    const cudaError_t status = _i == 0   ? cudaStreamSynchronize(bench.stream)
                               : _i == 1 ? cudaMalloc(&memory, 1)
                                         : cudaFree(bench.words);
    ck_assert_int_eq(status, cudaErrorStreamCaptureUnsupported);
    ck_assert_int_eq(cudaStreamEndCapture(bench.stream, &graph), cudaErrorStreamCaptureInvalidated);
    ck_assert_ptr_null(graph);
}
END_TEST

START_TEST(a_launch_beyond_the_limits_is_refused)
{
    const launch_shape shapes[] = {{0, 32, 0, nullptr},
                                   {1, 1025, 0, nullptr},
                                   {{1, 65536}, 32, 0, nullptr},
                                   {1, 32, (48 << 10) + 1, nullptr}};
    for (const launch_shape &shape : shapes) {
        launch(load_rows, shape, 1);
        ck_assert_int_eq(cudaGetLastError(), cudaErrorInvalidValue);
    }
    ck_assert_int_eq(allow_shared_bytes(load_rows, 227 << 10), cudaSuccess);
    launch(load_rows, {1, 32, 227 << 10, nullptr}, 200);
    cudaDeviceSynchronize();
    ck_assert_int_eq(cudaGetLastError(), cudaSuccess);
    ck_assert_int_eq(allow_shared_bytes(load_rows, 228 << 10), cudaErrorInvalidValue);
}
END_TEST

START_TEST(bank_conflicts_are_counted)
{
    const emulator_counts before = emulator_read_counts();
    for (const uint32_t stride_chunks : {9, 8}) launch(load_rows, {1, 32, 8 << 10, nullptr}, stride_chunks);
    cudaDeviceSynchronize();
    ck_assert_uint_eq(emulator_read_counts().matrix_loads - before.matrix_loads, 8);
    ck_assert_uint_eq(emulator_read_counts().conflicted_loads - before.conflicted_loads, 4);
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_test(tests, pinned_copies_wait_for_a_synchronisation);
    tcase_add_test(tests, a_copy_must_fit_its_allocation_and_its_kind);
    tcase_add_test(tests, a_graph_replays_the_arguments_that_it_captured);
    tcase_add_loop_test(tests, waiting_or_allocating_spoils_a_capture, 0, 3);
    tcase_add_test(tests, a_launch_beyond_the_limits_is_refused);
    tcase_add_test(tests, bank_conflicts_are_counted);
}
