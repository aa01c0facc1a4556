#include "worker/caches.h"

#include <math.h>
#include <stdio.h>

#include "common/log.h"
#include "common/numbers.h"

bool caches_measure(struct worker *worker, struct resources *resources, struct error *err)
{
    const struct device *device = worker->device;
    /* Ranks on one host measure the same memory, so none may still be loading. */
    uint64_t everyone_is_here = 0;
    if (!group_least(worker->group, &everyone_is_here, err)) return false;
    resources->on_host = device->backend->shares_host_memory;
    uint64_t free_bytes = device->ops->free_bytes(device->backend);
    /* A host counts pages as free until they are written. */
    if (resources->on_host) free_bytes -= MIN(free_bytes, worker->state_bytes);
    const bool ok = group_least(worker->group, &free_bytes, err);
    resources->free_bytes = free_bytes;
    return ok;
}

/* Lays the cache out, and tells whether every rank then has the memory for what the flags ask. */
static bool try_shape(struct worker *worker, struct cache_shape shape, uint32_t context_tokens,
                      struct resources resources, uint64_t *fits, struct error *err)
{
    if (!model_runner_lay_out_cache(worker->runner, shape, err)) return false;
    uint32_t blocks;
    struct error refusal;
    *fits = sizing_cache_blocks(worker->settings, context_tokens, shape,
                                model_runner_block_bytes(worker->runner), resources, &blocks, &refusal);
    return group_least(worker->group, fits, err);
}

/* Padding makes a sliding cache's blocks larger, so flags that ask for nearly all memory may fit only a flat
 * one. If neither fits, the shape stays. */
static bool flatten_to_fit(struct worker *worker, struct cache_shape *shape, uint32_t context_tokens,
                           struct resources resources, struct error *err)
{
    uint64_t fits = true;
    if (shape->sliding_pages && !try_shape(worker, *shape, context_tokens, resources, &fits, err))
        return false;
    if (fits) return true;
    if (!try_shape(worker, FLAT_CACHE, context_tokens, resources, &fits, err)) return false;
    if (!fits) return model_runner_lay_out_cache(worker->runner, *shape, err);
    *shape = FLAT_CACHE;
    if (worker->settings->rank == 0)
        log_warning("sliding layers keep every position, since only that layout of the KV cache fits the "
                    "memory; lower --kv-cache-tokens or --max-context");
    return true;
}

static bool choose_adapter_mib(struct worker *worker, struct cache_shape shape, uint32_t context_tokens,
                               struct resources resources, struct error *err)
{
    const struct settings *settings = worker->settings;
    const struct adapter_rivals rivals = {
        sizing_demanded_blocks(settings, context_tokens, shape) * model_runner_block_bytes(worker->runner),
        decoder_adapter_overhead_bytes(model_runner_decoder(worker->runner), settings->max_lora_rank)};
    uint64_t mib = sizing_adapter_mib(resources, rivals, worker->adapter_mib);
    if (!group_least(worker->group, &mib, err)) return false;
    worker->adapter_mib = settings->lora_memory_mib ? settings->lora_memory_mib : (uint32_t)mib;
    return settings->lora_memory_mib <= resources.free_bytes >> 20 ||
           error_set(err, ERROR_INVALID, "--lora-memory-mib: %u is more than the %zu MiB that are free",
                     settings->lora_memory_mib, resources.free_bytes >> 20);
}

/* Takes their memory out of `resources`. */
static bool open_adapters(struct worker *worker, struct cache_shape shape, uint32_t context_tokens,
                          struct resources *resources, struct error *err)
{
    const struct settings *settings = worker->settings;
    const uint32_t places = settings_adapter_places(settings);
    if (places == 0) return true;
    if (!choose_adapter_mib(worker, shape, context_tokens, *resources, err)) return false;
    if (worker->adapter_mib == 0) {
        if (settings->rank == 0)
            log_warning("the KV cache leaves no memory for adapters; see --lora-memory-mib");
        return true;
    }
    const struct lora_pool_size size = {(size_t)worker->adapter_mib << 20, places, settings->max_lora_rank};
    if (!model_runner_open_adapters(worker->runner, size, err)) return error_prefix(err, "--lora-memory-mib");
    if (settings->rank == 0) log_info("adapters may take %u MiB; see --lora-memory-mib", worker->adapter_mib);
    return caches_measure(worker, resources, err);
}

/* Ranks with more heads need more for each state and block. */
static bool agree_on_most(struct worker *worker, size_t *bytes, struct error *err)
{
    uint64_t complement = ~(uint64_t)*bytes;
    const bool ok = group_least(worker->group, &complement, err);
    *bytes = ~complement;
    return ok;
}

static void log_states(const struct worker *worker, struct state_costs costs, struct state_counts counts)
{
    const double mib = 1 << 20;
    char lowered[64] = "";
    if (counts.slots < worker->settings->max_sequences)
        snprintf(lowered, sizeof lowered, ", which lowers --max-sequences from %u",
                 worker->settings->max_sequences);
    log_info(
        "recurrent states may take %.0f MiB, at %.4g MiB each: %u for sequences%s, and %u for snapshots; see "
        "--state-memory-mib",
        ceil((double)worker->state_bytes / mib), (double)costs.state_bytes / mib, counts.slots, lowered,
        counts.states - counts.slots);
}

/* Takes their memory out of `resources`. */
static bool open_states(struct worker *worker, struct cache_shape shape, uint32_t context_tokens, bool again,
                        struct resources *resources, struct error *err)
{
    const struct settings *settings = worker->settings;
    struct state_costs costs = model_runner_state_costs(worker->runner);
    if (costs.state_bytes == 0) return true;
    struct state_rivals rivals = {sizing_demanded_blocks(settings, context_tokens, shape),
                                  model_runner_block_bytes(worker->runner),
                                  MAX(settings->lora_memory_mib, worker->adapter_mib)};
    struct state_counts counts;
    if (!agree_on_most(worker, &costs.state_bytes, err) ||
        !agree_on_most(worker, &costs.journal_bytes, err) ||
        !agree_on_most(worker, &rivals.block_bytes, err) ||
        !sizing_states(settings, costs, *resources, rivals, again, &counts, err))
        return false;
    if (!model_runner_open_states(worker->runner, counts, err))
        return error_prefix(err, "--state-memory-mib");
    worker->state_bytes = sizing_state_bytes(costs, counts);
    if (settings->rank == 0) log_states(worker, costs, counts);
    return caches_measure(worker, resources, err);
}

bool caches_open(struct worker *worker, uint32_t context_tokens, bool again, struct error *err)
{
    model_runner_set_drafter(worker->runner, worker->drafter);
    struct cache_shape shape = model_runner_choose_cache(worker->runner);
    struct resources resources;
    uint32_t own_blocks = 0;
    if (!group_broadcast(worker->group, &shape, sizeof shape, err) ||
        !model_runner_lay_out_cache(worker->runner, shape, err) || !caches_measure(worker, &resources, err) ||
        !open_states(worker, shape, context_tokens, again, &resources, err) ||
        !open_adapters(worker, shape, context_tokens, &resources, err) ||
        !flatten_to_fit(worker, &shape, context_tokens, resources, err) ||
        !sizing_cache_blocks(worker->settings, context_tokens, shape,
                             model_runner_block_bytes(worker->runner), resources, &own_blocks, err))
        return false;
    uint64_t blocks = own_blocks; /* Ranks with more heads have larger blocks. */
    if (!group_least(worker->group, &blocks, err) ||
        !model_runner_open_cache(worker->runner, (uint32_t)blocks, err))
        return false;
    const uint32_t held_tokens = model_runner_limits(worker->runner)->context_tokens;
    if (held_tokens < context_tokens && worker->settings->rank == 0)
        log_warning("the context is %u tokens, not the model's %u, since the KV cache holds no more; see "
                    "--kv-cache-tokens",
                    held_tokens, context_tokens);
    return true;
}
