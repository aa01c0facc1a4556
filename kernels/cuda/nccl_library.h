/* NCCL, loaded when first needed: it is hundreds of megabytes, and a worker on one GPU does without.
 *
 * The few declarations that Lockstep needs are repeated here, so that it builds without NCCL's header.
 * They are those of NCCL 2.17, which later versions keep. */
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/cuda/cuda.h"

/* Of ncclResult_t. */
enum { NCCL_SUCCESS = 0, NCCL_CUDA_ERROR = 1, NCCL_SYSTEM_ERROR = 2, NCCL_IN_PROGRESS = 7 };
enum { NCCL_TYPE_BYTE = 1 }; /* ncclUint8 */

struct nccl_communicator;

struct nccl_config {
    size_t size;
    unsigned magic, version;
    int blocking, cluster_size, fewest_blocks, most_blocks;
    const char *network;
};

/* Each returns an ncclResult_t. */
struct nccl_library {
    int (*get_unique_id)(struct nccl_id *);
    int (*init_rank)(struct nccl_communicator **, int ranks, struct nccl_id, int rank, struct nccl_config *);
    int (*get_async_error)(struct nccl_communicator *, int *result);
    int (*all_gather)(const void *own, void *all, size_t count, int type, struct nccl_communicator *,
                      cudaStream_t);
    int (*abort)(struct nccl_communicator *);
    const char *(*error_string)(int result);
};

/* The library is never unloaded. */
bool nccl_library_load(struct nccl_library *library, struct error *err);

/* NCCL's defaults, with calls that return once their work is in the stream. */
struct nccl_config nccl_blocking_config(void);
