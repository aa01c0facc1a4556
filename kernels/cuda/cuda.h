/* The CUDA back end. In a build without nvcc these functions exist, and fail by saying so. */
#pragma once

#include "kernels/collective.h"

struct cuda_options {
    uint32_t device; /* Counted among the visible ones. */
    bool graphs;
    bool avoids_wgmma; /* For tests: takes the kernels of cards without it, which give the same bits. */
};

/* The GPUs that can be used; 0, with the reason, if there are none. */
uint32_t cuda_device_count(struct error *why_none);

/* Runs the self-test too, and fails if it does. Release it with ops->destroy. */
struct backend *cuda_backend_create(const struct cuda_options *options, struct error *err);

/* Rank 0 makes the group's id, which the caller carries to the other ranks. */
struct nccl_id {
    char bytes[128];
};

bool nccl_id_create(struct nccl_id *id, struct error *err);

/* Waits for all ranks. `backend` must outlive the result. */
struct collective *nccl_collective_create(struct backend *backend, const struct nccl_id *id, uint32_t rank,
                                          uint32_t ranks, uint32_t timeout_seconds, struct error *err);

/* Connects all that gathers of up to this size need, which takes time and device memory. Every rank calls it
 * at once, before the KV cache takes the memory that is free, and not while recording. */
bool nccl_collective_warm_up(struct collective *collective, size_t most_part_bytes, struct error *err);
