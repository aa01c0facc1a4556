#include <math.h>
#include <string.h>

#include "common/clock.h"
#include "common/log.h"
#include "common/memory.h"
#include "kernels/math/noise.h"
#include "tests/bench/gpu/bench.h"

/* The first two kinds of codes are those of --quantize. */
const struct weight_format WEIGHT_FORMATS[] = {
    {"bf16", .bits = 16},
    {"int8", 8.5, {CODE_INT8, SCALE_BF16, .group_inputs = 32}, .for_experts = true},
    {"int4", 4.5, {CODE_INT4, SCALE_BF16, .group_inputs = 32}, .for_experts = true},
    {"FP8 in blocks", 8.25, .coding = {CODE_FP8, SCALE_F32, .group_inputs = 128}},
    {"AWQ", 4.1875, .coding = {CODE_INT4, SCALE_F16, 128, .has_zeros = true}},
    {"MXFP4", 4.25, {CODE_FP4, SCALE_E8M0, .group_inputs = 32}, .for_experts = true},
    {0},
};

void require_success(bool succeeded, const struct error *err)
{
    if (!succeeded) log_error("%s", err->message);
    CHECK(succeeded);
}

static void finish(struct backend *backend)
{
    struct error err;
    require_success(backend->ops->finish(backend, &err), &err);
}

void *bench_allocate(const struct bench *bench, size_t bytes)
{
    struct error err;
    void *memory = bench->backend->ops->allocate(bench->backend, bytes, &err);
    require_success(memory, &err);
    return memory;
}

void bench_upload(const struct bench *bench, void *to, const void *from, size_t bytes)
{
    bench->backend->ops->upload(bench->backend, to, from, bytes);
    finish(bench->backend);
}

void bench_download(const struct bench *bench, void *to, const void *from, size_t bytes)
{
    bench->backend->ops->download(bench->backend, to, from, bytes);
    finish(bench->backend);
}

void *bench_upload_random(const struct bench *bench, size_t first, size_t count)
{
    uint16_t *staged = NEW_ARRAY(uint16_t, count);
    void *memory = bench_allocate(bench, count * sizeof *staged);
    fill_with_weights(staged, first, count);
    bench_upload(bench, memory, staged, count * sizeof *staged);
    free(staged);
    return memory;
}

double best_seconds(const struct bench *bench, void (*work)(void *context), void *context)
{
    struct backend *backend = bench->backend;
    double best = INFINITY;
    for (uint32_t trial = 0; trial <= bench->size->trials; trial++) {
        const double start = clock_seconds();
        backend->ops->replay(backend, 0, work, context);
        finish(backend);
        if (trial > 0) best = fmin(best, clock_seconds() - start);
    }
    device_forget_graphs(device_of(backend));
    return best;
}

double best_seconds_without_wgmma(const struct bench *bench, void (*work)(void *context), void *context)
{
    struct cuda_device *device = device_of(bench->backend);
    const bool had_wgmma = device->has_wgmma;
    device->has_wgmma = false;
    const double seconds = best_seconds(bench, work, context);
    device->has_wgmma = had_wgmma;
    return seconds;
}

float random_normal(uint64_t index)
{
    const struct philox_block block =
        philox((struct philox_block){{(uint32_t)index}}, (uint32_t)(index >> 32), 0);
    float sum = 0;
    for (uint32_t i = 0; i < PHILOX_WORDS; i++) sum += noise_uniform(block.words[i]) - 0.5F;
    return sum * sqrtf(12.0F / PHILOX_WORDS);
}

void fill_with_weights(uint16_t *numbers, size_t first, size_t count)
{
    enum { POOL_COUNT = 2000003 }; /* A prime, so that no two rows of a matrix are alike. */
    static uint16_t pool[POOL_COUNT];
    static bool is_filled;
    for (uint32_t i = 0; i < POOL_COUNT && !is_filled; i++)
        pool[i] = bf16_from_float(0.02F * random_normal(i));
    is_filled = true;

    for (size_t done = 0, piece; done < count; done += piece) {
        const size_t start = (first + done) % POOL_COUNT;
        piece = MIN(count - done, POOL_COUNT - start);
        memcpy(numbers + done, pool + start, piece * sizeof *pool);
    }
}
