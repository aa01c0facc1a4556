#include "kernels/cuda/nccl_library.h"

#include <dlfcn.h>
#include <limits.h>
#include <string.h>

enum { OLDEST_VERSION = 21700 }; /* 2.17.0 */

static bool find(void *handle, const char *name, void *function, struct error *err)
{
    void *address = dlsym(handle, name);
    memcpy(function, &address, sizeof address);
    return address ||
           error_set(err, ERROR_UNSUPPORTED, "NCCL: it lacks %s; install NCCL 2.17 or later", name);
}

static bool check_version(void *handle, struct error *err)
{
    int (*get_version)(int *);
    int version = 0;
    if (!find(handle, "ncclGetVersion", &get_version, err)) return false;
    if (get_version(&version) == NCCL_SUCCESS && version >= OLDEST_VERSION) return true;
    return error_set(err, ERROR_UNSUPPORTED, "NCCL: version %d is too old; install NCCL 2.17 or later",
                     version);
}

bool nccl_library_load(struct nccl_library *library, struct error *err)
{
    void *handle = dlopen("libnccl.so.2", RTLD_NOW | RTLD_LOCAL);
    if (!handle)
        return error_set(err, ERROR_UNSUPPORTED,
                         "--tensor-parallel: more than one GPU needs NCCL (%s); install libnccl2, or add its "
                         "folder to LD_LIBRARY_PATH",
                         dlerror());
    return check_version(handle, err) && find(handle, "ncclGetUniqueId", &library->get_unique_id, err) &&
           find(handle, "ncclCommInitRankConfig", &library->init_rank, err) &&
           find(handle, "ncclCommGetAsyncError", &library->get_async_error, err) &&
           find(handle, "ncclAllGather", &library->all_gather, err) &&
           find(handle, "ncclCommAbort", &library->abort, err) &&
           find(handle, "ncclGetErrorString", &library->error_string, err);
}

/* NCCL reads `size` bytes, and gives its defaults to the fields that came after `version`. */
struct nccl_config nccl_blocking_config(void)
{
    const int unset = INT_MIN;
    return (struct nccl_config){.size = sizeof(struct nccl_config),
                                .magic = 0xcafebeef,
                                .version = OLDEST_VERSION,
                                .blocking = 1,
                                .cluster_size = unset,
                                .fewest_blocks = unset,
                                .most_blocks = unset};
}
