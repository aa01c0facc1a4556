/* What the files of the CUDA back end share. Host code is C; each .cu file holds kernels and the
 * function that launches them. All of it runs on the back end's one thread and one stream. */
#pragma once

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "common/bounds.h"
#include "common/check.h"
#include "common/numbers.h"
#include "kernels/cuda/cuda.h"

struct cuda_device {
    struct backend base;
    struct backend_ops operations;
    cudaStream_t stream;
    uint32_t capability;       /* 90 for compute capability 9.0. */
    uint32_t multiprocessors;  /* May choose a tile, never an order of sums. */
    bool has_wgmma;            /* Likewise. */
    size_t block_shared_bytes; /* The most that a block may have. */
    struct error failure;      /* The first one, which every `finish` from then on reports. */
    /* Any operation may use all of it, and finds it holding anything. Aligned to 256 bytes. */
    void *scratch;
    size_t scratch_bytes;
    struct backend_demand demand; /* The greatest so far. */
    uint32_t reordered_matrices;  /* Those that exist, whose inputs pass through the scratch memory. */
    struct graph_cache *graphs;   /* NULL if they are off. */
    bool recording;
    bool starts_kernels_early; /* Whether graphs may use programmatic dependent launch. */
};

static inline struct cuda_device *device_of(struct backend *backend)
{
    return (struct cuda_device *)backend;
}

/* Returns whether `status` is success, and keeps the first failure. After a launch, pass it
 * cudaGetLastError(). */
bool device_check(struct cuda_device *device, cudaError_t status, const char *what);

/* Returns false, with the failure that was kept, if there is one. Waits for nothing. */
bool device_healthy(const struct cuda_device *device, struct error *err);

/* Moving the scratch memory drops the recorded graphs, which hold its address. */
bool device_grow_scratch(struct cuda_device *device, size_t bytes, struct error *err);

/* Drops every recorded graph. NCCL cannot destroy a group while a graph holds one of its calls. */
void device_forget_graphs(struct cuda_device *device);

/* ---- The operations of backend_ops, and the scratch memory that each needs for a demand. */

void cuda_embed(struct backend *backend, const struct embed_args *args);
void cuda_norm(struct backend *backend, const struct norm_args *args);
void cuda_matmul(struct backend *backend, const struct matmul_args *args);
void cuda_pointwise(struct backend *backend, const struct pointwise_args *args);
void cuda_route(struct backend *backend, const struct route_args *args);
void cuda_grouped_matmul(struct backend *backend, const struct grouped_matmul_args *args);
void cuda_combine(struct backend *backend, const struct combine_args *args);
void cuda_lora(struct backend *backend, const struct lora_args *args);
void cuda_store_kv(struct backend *backend, const struct store_kv_args *args);
void cuda_attention(struct backend *backend, const struct attention_args *args);
void cuda_convolve(struct backend *backend, const struct convolve_args *args);
void cuda_delta_rule(struct backend *backend, const struct delta_rule_args *args);
void cuda_sample(struct backend *backend, const struct sample_args *args);
void cuda_accept(struct backend *backend, const struct accept_args *args);
void cuda_update(struct backend *backend, const struct update_args *args);
void cuda_copy(struct backend *backend, const struct copy_args *copies, uint32_t count);
void cuda_move(struct backend *backend, const struct move_args *args);

size_t cuda_matmul_scratch_bytes(const struct cuda_device *device);
size_t cuda_lora_scratch_bytes(const struct backend_demand *demand);
size_t cuda_attention_scratch_bytes(const struct backend_demand *demand);
size_t cuda_sample_scratch_bytes(const struct backend_demand *demand);

struct matrix *cuda_matrix_create(struct backend *backend, const struct matrix_shape *shape,
                                  struct error *err);
void cuda_matrix_fill(struct backend *backend, struct matrix *weights, uint32_t expert, uint32_t first,
                      uint32_t count, const void *numbers);
void cuda_matrix_reorder(struct backend *backend, struct matrix *weights, uint32_t expert,
                         const uint32_t *order);
void cuda_matrix_destroy(struct backend *backend, struct matrix *weights);
size_t cuda_kv_block_bytes(struct backend *backend, struct head_shape heads, struct error *err);
size_t cuda_delta_state_floats(struct backend *backend, struct delta_shape shape, struct error *err);

#ifdef __cplusplus
}
#endif
