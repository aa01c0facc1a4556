/* The sampler. A row is cut into slices with a block for each, so that even one row fills the device.
 *
 * Settings live in device memory, where a recorded graph finds them, so every call launches the same
 * five kernels, and a block that its row does not need ends at once. A sum of floats is taken by each
 * thread over its ids, then across lanes, warps and slices: an order that only the vocabulary decides. */
#include "kernels/cuda/sample_report.cuh"
#include "kernels/cuda/sample_survey.cuh"

size_t cuda_sample_scratch_bytes(const backend_demand *demand)
{
    const size_t slice_bytes = sizeof(top_keys) + sizeof(draw_sums) + sizeof(forbidden_ids);
    const size_t row_bytes = sizeof(row_selection) + DIVIDE_UP(demand->vocabulary, SLICE_IDS) * slice_bytes +
                             demand->vocabulary * sizeof(float);
    return demand->sample_rows * row_bytes;
}

void cuda_sample(backend *backend, const sample_args *args)
{
    cuda_device *device = device_of(backend);
    const uint32_t rows = args->row_count, slices = DIVIDE_UP(args->vocabulary, SLICE_IDS);
    auto *selections = static_cast<row_selection *>(device->scratch);
    auto *tops = reinterpret_cast<top_keys *>(selections + rows);
    auto *sums = reinterpret_cast<draw_sums *>(tops + size_t{rows} * slices);
    auto *forbidden = reinterpret_cast<forbidden_ids *>(sums + size_t{rows} * slices);
    auto *adjusted = reinterpret_cast<float *>(forbidden + size_t{rows} * slices);
    const void *end = adjusted + size_t{rows} * args->vocabulary;
    CHECK(end <= static_cast<char *>(device->scratch) + device->scratch_bytes);

    const sample_job job = {*args, slices, selections, tops, sums, forbidden, adjusted};
    const kernel_shape by_slice = {{rows, slices}, SLICE_THREADS};
    device_launch(device, "sample", sample_survey_kernel, by_slice, job);
    device_launch(device, "sample", sample_histogram_kernel, by_slice, job);
    device_launch(device, "sample", sample_select_kernel, {{rows, SELECT_GOAL_COUNT}, SELECT_THREADS}, job);
    device_launch(device, "sample", sample_draw_kernel, by_slice, job);
    device_launch(device, "sample", sample_report_kernel, by_slice, job);
}
