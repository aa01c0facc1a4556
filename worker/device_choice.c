#include "worker/device_choice.h"

#include "common/hosts.h"
#include "common/log.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cuda/cuda.h"
#include "worker/agreement.h"
#include "worker/gpu_presence.h"

/* Far longer than a step. A rank that dies is noticed at once by whatever started it. */
enum { NCCL_TIMEOUT_SECONDS = 120 };

static bool are_enough_gpus(uint32_t gpus, const struct settings *settings, struct error *why_not)
{
    const uint32_t ranks = ranks_per_host(settings);
    char needed[32] = "as many GPUs";
    if (settings->hosts > 1) snprintf(needed, sizeof needed, "%u GPUs on each host", ranks);
    if (gpus > 0 && gpus < ranks)
        error_set(why_not, ERROR_INVALID,
                  "--tensor-parallel %u needs %s, but only %u can be used; lower it, or check "
                  "CUDA_VISIBLE_DEVICES",
                  settings->tensor_parallel, needed, gpus);
    return gpus >= ranks;
}

static void announce_cpu(uint32_t gpus, const struct error *why)
{
    if (gpus > 0 || gpu_is_present(""))
        log_warning("--device auto chose cpu, though this machine has an NVIDIA GPU: %s. --device cpu "
                    "silences this warning",
                    why->message);
    else
        log_info("--device auto chose cpu: %s", why->message);
}

static enum activations cpu_activations(const struct settings *settings)
{
    if (settings->activations == CHOOSE_ACTIVATIONS_INT8) return ACTIVATIONS_INT8;
    return settings->activations == CHOOSE_ACTIVATIONS_BF16 ? ACTIVATIONS_BF16 : ACTIVATIONS_F32;
}

static struct device *open_cpu(const struct settings *settings, struct group *group, struct error *err)
{
    const struct cpu_options options = {.kernels = settings->cpu_kernels,
                                        .threads = settings->threads,
                                        .ranks = ranks_per_host(settings),
                                        .kv_16_bit = settings->kv_cache_type == KV_CACHE_F16,
                                        .activations = cpu_activations(settings)};
    struct backend *backend = cpu_backend_create(&options, err);
    if (!backend) return NULL;
    return device_create(backend,
                         settings->tensor_parallel > 1 ? group_collective_create(group, backend) : NULL);
}

static struct collective *join_nccl(const struct settings *settings, struct group *group,
                                    struct backend *backend, struct error *err)
{
    struct nccl_id id = {{0}};
    if (settings->rank == 0 && !nccl_id_create(&id, err)) return NULL;
    if (!group_broadcast(group, &id, sizeof id, err)) return NULL;
    return nccl_collective_create(backend, &id, settings->rank, settings->tensor_parallel,
                                  NCCL_TIMEOUT_SECONDS, err);
}

static struct device *open_cuda(const struct settings *settings, struct group *group, struct error *err)
{
    if (settings->kv_cache_type != KV_CACHE_AUTO) {
        error_set(err, ERROR_UNSUPPORTED,
                  "--kv-cache-type: a GPU keeps bf16; leave the flag out, or use --device cpu");
        return NULL;
    }
    if (settings->activations != CHOOSE_ACTIVATIONS_AUTO &&
        settings->activations != CHOOSE_ACTIVATIONS_BF16) {
        error_set(err, ERROR_UNSUPPORTED,
                  "--activations: %s is not supported on CUDA, which multiplies in bf16; leave the flag out, "
                  "or use --device cpu",
                  settings->activations == CHOOSE_ACTIVATIONS_F32 ? "f32" : "int8");
        return NULL;
    }
    const struct cuda_options options = {.device = local_rank(settings), .graphs = !settings->no_cuda_graphs};
    struct backend *backend = cuda_backend_create(&options, err);
    if (!backend) return NULL;
    if (settings->tensor_parallel == 1) return device_create(backend, NULL);
    struct collective *collective = join_nccl(settings, group, backend, err);
    if (collective) return device_create(backend, collective);
    backend->ops->destroy(backend);
    return NULL;
}

static bool choose_kind(const struct settings *settings, bool *on_gpu, struct error *err)
{
    *on_gpu = false;
    if (settings->device == DEVICE_CPU) return true;
    const bool announces = settings->device == DEVICE_AUTO && settings->rank == 0;
    struct error why_not = {0};
    const uint32_t gpus = cuda_device_count(&why_not);
    *on_gpu = are_enough_gpus(gpus, settings, &why_not);
    if (*on_gpu) {
        if (announces) log_info("--device auto chose cuda, since every rank has a GPU");
        return true;
    }
    if (settings->device == DEVICE_CUDA)
        return error_set(err, ERROR_INVALID, "--device cuda: %s; --device cpu needs no GPU", why_not.message);
    if (announces) announce_cpu(gpus, &why_not);
    return true;
}

struct device *device_choose(const struct settings *settings, struct group *group, struct error *err)
{
    bool on_gpu;
    if (!choose_kind(settings, &on_gpu, err)) return NULL;
    const char *complaint =
        on_gpu ? "--device: cuda, but cpu on host 0" : "--device: cpu, but cuda on host 0";
    if (!agree_on(settings, group, span_of(on_gpu ? "cuda" : "cpu"), complaint, err)) return NULL;
    return (on_gpu ? open_cuda : open_cpu)(settings, group, err);
}

void device_log_faster_flags(const struct device *device, const struct settings *settings,
                             const struct mode *mode)
{
    if (device->rank != 0 || !device->backend->shares_host_memory) return;
    struct error err;
    const struct cpu_abilities cpu = {.vectors = cpu_kernels_find(settings->cpu_kernels, &err) !=
                                                 &cpu_kernels_portable,
                                      .bf16_dot = cpu_has_bf16_dot(device->backend)};
    struct buffer flags = {0};
    mode_list_faster_flags(mode, settings->kv_cache_type, cpu, &flags);
    if (flags.size)
        log_info("these flags round more, and are faster on this CPU, each with its own fingerprint: %s",
                 flags.data);
    buffer_free(&flags);
}

bool device_connect_ranks(struct device *device, struct error *err)
{
    if (!device->collective || device->backend->shares_host_memory) return true;
    return nccl_collective_warm_up(device->collective, device->most_gathered_bytes / device->ranks, err);
}
