#include "kernels/cuda/card.h"

#include <stdio.h>

/* The first with bf16 tensor cores and cp.async. */
enum { OLDEST_CAPABILITY = 80 };

/* The first card and driver whose graphs can start a kernel before the previous one has ended. */
enum { EARLY_START_CAPABILITY = 90, EARLY_START_DRIVER = 12030 };

/* Neither earlier nor later cards have the instruction. */
enum { WGMMA_GENERATION = 9 };

/* Raise it with any change to a kernel that changes a bit. */
enum { ARITHMETIC_VERSION = 3 };

/* A runtime works with every driver of its major version. */
#define DRIVER_REMEDY                                             \
    (CUDART_VERSION < 13000 ? "update the driver to 525 or later" \
                            : "update the driver to 580 or later, or build with CUDA 12.8")

/* 12030 for CUDA 12.3, and 0 without a driver. */
static int driver_version(void)
{
    int version = 0;
    return cudaDriverGetVersion(&version) == cudaSuccess ? version : 0;
}

/* The runtime calls a missing driver an old one. */
static void explain_driver(struct error *err)
{
    const int version = driver_version();
    if (version == 0)
        error_set(err, ERROR_UNSUPPORTED,
                  "no NVIDIA driver was found; install one, or start the container with --gpus all");
    else
        error_set(err, ERROR_UNSUPPORTED,
                  "the NVIDIA driver supports CUDA %d.%d, but this build needs CUDA %d; %s", version / 1000,
                  version % 1000 / 10, CUDART_VERSION / 1000, DRIVER_REMEDY);
}

/* NVIDIA's images hold a driver library for hosts with an older one, which only some cards accept. */
static const char *remedy_for(cudaError_t status)
{
    return status == cudaErrorCompatNotSupportedOnDevice
               ? "update the driver"
               : "check nvidia-smi, and restart after a driver's update";
}

static uint32_t count_visible(struct error *why_none)
{
    int count = 0;
    const cudaError_t status = cudaGetDeviceCount(&count);
    if (status == cudaSuccess && count > 0) return (uint32_t)count;
    if (status == cudaSuccess || status == cudaErrorNoDevice)
        error_set(why_none, ERROR_UNSUPPORTED,
                  "no GPU is visible; check nvidia-smi and CUDA_VISIBLE_DEVICES");
    else if (status == cudaErrorInsufficientDriver || status == cudaErrorStubLibrary)
        explain_driver(why_none);
    else
        error_set(why_none, ERROR_UNAVAILABLE, "CUDA cannot start: %s; %s", cudaGetErrorString(status),
                  remedy_for(status));
    return 0;
}

static bool check_card(uint32_t index, cudaError_t status, struct error *err)
{
    if (status == cudaSuccess) return true;
    return error_set(err, ERROR_UNAVAILABLE, "GPU %u cannot be opened: %s; check nvidia-smi", index,
                     cudaGetErrorString(status));
}

static uint32_t capability_of(const struct cudaDeviceProp *card)
{
    return (uint32_t)(10 * card->major + card->minor);
}

static bool read_card(uint32_t index, struct cudaDeviceProp *card, struct error *err)
{
    if (!check_card(index, cudaGetDeviceProperties(card, (int)index), err)) return false;
    if (capability_of(card) >= OLDEST_CAPABILITY) return true;
    return error_set(err, ERROR_UNSUPPORTED,
                     "GPU %u (%s) has compute capability %d.%d, but the kernels need 8.0 or later; choose "
                     "another with CUDA_VISIBLE_DEVICES",
                     index, card->name, card->major, card->minor);
}

/* Rank r takes GPU r, so the count ends at the first that will not do. */
uint32_t cuda_device_count(struct error *why_none)
{
    const uint32_t visible = count_visible(why_none);
    for (uint32_t index = 0; index < visible; index++) {
        struct cudaDeviceProp card;
        struct error unused;
        if (!read_card(index, &card, index == 0 ? why_none : &unused)) return index;
    }
    return visible;
}

bool card_open(struct cuda_device *device, uint32_t index, struct error *err)
{
    const uint32_t visible = count_visible(err);
    if (visible == 0) return false;
    if (index >= visible)
        return error_set(err, ERROR_INVALID,
                         "GPU %u does not exist: %u can be seen; lower --tensor-parallel, or check "
                         "CUDA_VISIBLE_DEVICES",
                         index, visible);
    struct cudaDeviceProp card;
    if (!read_card(index, &card, err) || !check_card(index, cudaSetDevice((int)index), err)) return false;

    device->capability = capability_of(&card);
    device->multiprocessors = (uint32_t)card.multiProcessorCount;
    device->has_wgmma = card.major == WGMMA_GENERATION;
    device->block_shared_bytes = card.sharedMemPerBlockOptin;
    device->starts_kernels_early =
        device->capability >= EARLY_START_CAPABILITY && driver_version() >= EARLY_START_DRIVER;
    snprintf(device->base.description, sizeof device->base.description, "cuda (%.64s, %zu GiB)", card.name,
             (card.totalGlobalMem + (1 << 29)) >> 30);
    snprintf(device->base.arithmetic, sizeof device->base.arithmetic, "cuda-%d bf16 sm_%u",
             ARITHMETIC_VERSION, device->capability);
    return true;
}
