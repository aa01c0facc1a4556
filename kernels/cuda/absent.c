/* Takes the place of the CUDA back end in a build without it. */
#include "kernels/cuda/cuda.h"

static void refuse(struct error *err)
{
    error_set(err, ERROR_UNSUPPORTED,
              "this build has no CUDA back end; install the CUDA toolkit and build with -DLOCKSTEP_CUDA=ON, "
              "or use the CUDA image");
}

uint32_t cuda_device_count(struct error *why_none)
{
    refuse(why_none);
    return 0;
}

struct backend *cuda_backend_create(const struct cuda_options *options, struct error *err)
{
    (void)options;
    refuse(err);
    return NULL;
}

bool nccl_id_create(struct nccl_id *id, struct error *err)
{
    (void)id;
    refuse(err);
    return false;
}

struct collective *nccl_collective_create(struct backend *backend, const struct nccl_id *id, uint32_t rank,
                                          uint32_t ranks, uint32_t timeout_seconds, struct error *err)
{
    (void)backend, (void)id, (void)rank, (void)ranks, (void)timeout_seconds;
    refuse(err);
    return NULL;
}

bool nccl_collective_warm_up(struct collective *collective, size_t most_part_bytes, struct error *err)
{
    (void)collective, (void)most_part_bytes;
    refuse(err);
    return false;
}
