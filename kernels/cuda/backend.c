/* The back end's life, its memory and its table of operations. */
#include <string.h>

#include "common/log.h"
#include "common/memory.h"
#include "kernels/cuda/card.h"
#include "kernels/cuda/graphs.h"
#include "kernels/cuda/self_test.h"

enum { MEBIBYTE = 1 << 20 };
enum { LORA_ARITHMETIC = 1 }; /* Raise it with any change to the bits of lora.cu. */

static bool finish(struct backend *backend, struct error *err)
{
    struct cuda_device *device = device_of(backend);
    CHECK(!device->recording);
    device_check(device, cudaStreamSynchronize(device->stream), "running kernels");
    return device_healthy(device, err);
}

static size_t free_bytes(struct backend *backend)
{
    size_t available = 0, total = 0;
    device_check(device_of(backend), cudaMemGetInfo(&available, &total), "measuring memory");
    return available;
}

/* Running out of memory harms nothing, so unlike other failures it is not kept. */
static bool out_of_memory(cudaError_t status)
{
    if (status != cudaErrorMemoryAllocation) return false;
    cudaGetLastError(); /* Or the next launch would report it. */
    return true;
}

static void release(struct backend *backend, void *memory)
{
    struct cuda_device *device = device_of(backend);
    if (!memory) return;
    device_check(device, cudaStreamSynchronize(device->stream), "running kernels");
    device_check(device, cudaFree(memory), "releasing memory");
}

static void *allocate(struct backend *backend, size_t bytes, struct error *err)
{
    struct cuda_device *device = device_of(backend);
    CHECK(!device->recording);
    void *memory = NULL;
    const cudaError_t status = cudaMalloc(&memory, MAX(bytes, 1));
    if (out_of_memory(status)) {
        error_set(err, ERROR_INTERNAL, "the GPU has %zu MiB of memory free, but %zu MiB more are needed",
                  free_bytes(backend) / MEBIBYTE, bytes / MEBIBYTE + (bytes % MEBIBYTE != 0));
        return NULL;
    }
    if (device_check(device, status, "allocating memory"))
        device_check(device, cudaMemsetAsync(memory, 0, bytes, device->stream), "clearing memory");
    if (device_healthy(device, err)) return memory;
    release(backend, memory);
    return NULL;
}

static void release_staging(struct backend *backend, void *memory)
{
    if (memory) device_check(device_of(backend), cudaFreeHost(memory), "releasing pinned memory");
}

static void *allocate_staging(struct backend *backend, size_t bytes, struct error *err)
{
    struct cuda_device *device = device_of(backend);
    void *memory = NULL;
    const cudaError_t status = cudaMallocHost(&memory, MAX(bytes, 1));
    if (out_of_memory(status)) {
        error_set(err, ERROR_INTERNAL, "the host cannot pin %zu bytes of memory for the GPU", bytes);
        return NULL;
    }
    if (device_check(device, status, "pinning memory")) return memset(memory, 0, bytes);
    device_healthy(device, err);
    return NULL;
}

/* Host memory that is not pinned works too, but the call may then wait for the device. */
static void transfer(struct cuda_device *device, void *to, const void *from, size_t bytes,
                     enum cudaMemcpyKind kind)
{
    CHECK(!device->recording);
    if (bytes == 0) return;
    device_check(device, cudaMemcpyAsync(to, from, bytes, kind, device->stream),
                 "copying to or from the host");
}

static void upload(struct backend *backend, void *to, const void *from, size_t bytes)
{
    transfer(device_of(backend), to, from, bytes, cudaMemcpyHostToDevice);
}

static void download(struct backend *backend, void *to, const void *from, size_t bytes)
{
    transfer(device_of(backend), to, from, bytes, cudaMemcpyDeviceToHost);
}

static bool reserve(struct backend *backend, const struct backend_demand *demand, struct error *err)
{
    struct cuda_device *device = device_of(backend);
    /* A graph holds the room that it leaves for each term's rank. */
    if (demand->lora_rank > device->demand.lora_rank) device_forget_graphs(device);
    device->demand = greater_demand(&device->demand, demand);
    const size_t layer_bytes = MAX(cuda_matmul_scratch_bytes(device), cuda_attention_scratch_bytes(demand));
    const size_t sample_bytes = cuda_sample_scratch_bytes(demand);
    const size_t lora_bytes = cuda_lora_scratch_bytes(&device->demand);
    return device_grow_scratch(device, MAX(MAX(layer_bytes, lora_bytes), sample_bytes), err);
}

static void destroy(struct backend *backend)
{
    struct cuda_device *device = device_of(backend);
    device_forget_graphs(device);
    release(backend, device->scratch);
    if (device->stream) cudaStreamDestroy(device->stream);
    free(device->graphs);
    free(device);
}

static const struct backend_ops OPERATIONS = {
    .destroy = destroy,
    .reserve = reserve,
    .free_bytes = free_bytes,
    .allocate = allocate,
    .release = release,
    .allocate_staging = allocate_staging,
    .release_staging = release_staging,
    .upload = upload,
    .download = download,
    .finish = finish,
    .matrix_create = cuda_matrix_create,
    .matrix_fill = cuda_matrix_fill,
    .matrix_reorder = cuda_matrix_reorder,
    .matrix_destroy = cuda_matrix_destroy,
    .kv_block_bytes = cuda_kv_block_bytes,
    .delta_state_floats = cuda_delta_state_floats,
    .embed = cuda_embed,
    .norm = cuda_norm,
    .matmul = cuda_matmul,
    .pointwise = cuda_pointwise,
    .route = cuda_route,
    .grouped_matmul = cuda_grouped_matmul,
    .combine = cuda_combine,
    .lora = cuda_lora,
    .store_kv = cuda_store_kv,
    .attention = cuda_attention,
    .convolve = cuda_convolve,
    .delta_rule = cuda_delta_rule,
    .sample = cuda_sample,
    .accept = cuda_accept,
    .update = cuda_update,
    .copy = cuda_copy,
    .move = cuda_move,
};

/* The other kernels give the same bits, so a card whose wgmma does not can still serve. */
static bool test_kernels(struct cuda_device *device, struct error *err)
{
    if (cuda_self_test(&device->base, err)) return true;
    if (!device->has_wgmma || device->failure.kind != ERROR_NONE) return false;
    const struct error with_wgmma = *err;
    device->has_wgmma = false;
    if (!cuda_self_test(&device->base, err)) return false;
    log_warning("prompts will be slower, since only the kernels without wgmma passed the self-test: %s",
                with_wgmma.message);
    return true;
}

static bool start(struct cuda_device *device, const struct cuda_options *options, struct error *err)
{
    if (!card_open(device, options->device, err)) return false;
    device->has_wgmma &= !options->avoids_wgmma;
    device_check(device, cudaStreamCreateWithFlags(&device->stream, cudaStreamNonBlocking),
                 "creating a stream");
    if (!device_healthy(device, err)) return false;
    if (options->graphs) {
        device->graphs = graph_cache_create();
        device->operations.replay = cuda_replay;
    }
    if (test_kernels(device, err)) return true;
    return error_prefix(err, "%s failed its self-test, and will not serve", device->base.description);
}

struct backend *cuda_backend_create(const struct cuda_options *options, struct error *err)
{
    struct cuda_device *device = NEW(struct cuda_device);
    device->operations = OPERATIONS;
    device->base = (struct backend){
        .ops = &device->operations, .operand_type = NUMBER_BF16, .lora_arithmetic = LORA_ARITHMETIC};
    if (start(device, options, err)) return &device->base;
    destroy(&device->base);
    return NULL;
}
