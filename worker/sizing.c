#include "worker/sizing.h"

#include "common/bounds.h"
#include "common/numbers.h"
#include "worker/step/plan.h"

enum {
    HOST_BATCH_ROWS = 512,
    DEVICE_BATCH_ROWS = 2048,
    MOST_BLOCKS = 1 << 24,
    LEAST_CACHED_CONTEXTS = 64, /* So that a server with few slots still has a prefix cache. */
    /* Adapters get the free memory over this. */
    HOST_ADAPTER_DIVISOR = 4,
    DEVICE_ADAPTER_DIVISOR = 20,
    /* Recurrent states get the free memory over this, but no more of them than are of use. */
    HOST_STATE_DIVISOR = 4,
    DEVICE_STATE_DIVISOR = 3,
    USEFUL_STATES_PER_SEQUENCE = 4,
    LEAST_USEFUL_STATES = 64,
    /* Below this, a pass is so short that sampling and overheads outweigh what a low-bit copy saves. These
     * are weights of 16 bits: narrower ones must save as many bytes. */
    LEAST_HOST_SELF_DRAFT_WEIGHTS = 250000000,
    LEAST_DEVICE_SELF_DRAFT_WEIGHTS = 2000000000,
};

static const double DRAFT_BITS = 4.5;
/* A drafter that reads more of what the target reads gains next to nothing, even if nine guesses in ten are
 * right. */
static const double MOST_DRAFT_SHARE = 2.0 / 3;

bool sizing_context(const struct settings *settings, const struct model_spec *spec, uint32_t *context_tokens,
                    struct error *err)
{
    *context_tokens = settings->max_context ? settings->max_context : spec->positions;
    return *context_tokens <= spec_longest_context(spec) ||
           error_set(err, ERROR_INVALID, "--max-context: %u is more than the model's context of %u tokens",
                     *context_tokens, spec_longest_context(spec));
}

uint32_t sizing_batch_rows(const struct settings *settings, struct resources resources)
{
    if (settings->max_batch_tokens) return settings->max_batch_tokens;
    return resources.on_host ? HOST_BATCH_ROWS : DEVICE_BATCH_ROWS;
}

/* The head, the dense layers and the experts, of which `weights` counts either the picked or all. */
static double matrix_bytes(const struct model_spec *spec, uint64_t weights, struct weight_bits bits)
{
    const double head = (double)spec_logits(spec) * spec->hidden;
    const double common = (double)spec_multiplied_weights(spec) * (1.0 - spec_sparsity(spec).routed_share);
    return (head * bits.vocabulary + (common - head) * bits.dense +
            ((double)weights - common) * bits.experts) /
           8;
}

float sizing_routed_share(const struct model_spec *spec, struct weight_bits bits)
{
    const uint64_t multiplied = spec_multiplied_weights(spec);
    return (float)(matrix_bytes(spec, multiplied, (struct weight_bits){.experts = bits.experts}) /
                   matrix_bytes(spec, multiplied, bits));
}

/* The drafter shares a matrix that has 4 bits already. */
static double copied_bits(double bits)
{
    return bits > DRAFT_BITS ? DRAFT_BITS : 0;
}

static bool copy_saves_enough(const struct model_spec *spec, struct weight_bits bits, bool on_host)
{
    const uint64_t multiplied = spec_multiplied_weights(spec);
    const uint64_t least = on_host ? LEAST_HOST_SELF_DRAFT_WEIGHTS : LEAST_DEVICE_SELF_DRAFT_WEIGHTS;
    const double target_bytes = matrix_bytes(spec, multiplied, bits);
    const double draft_bytes = (double)multiplied * DRAFT_BITS / 8;
    return multiplied >= least && draft_bytes <= MOST_DRAFT_SHARE * target_bytes &&
           target_bytes - draft_bytes >= (double)least * (16 - DRAFT_BITS) / 8;
}

/* Both copies together must leave a third of the memory to the cache. */
bool sizing_wants_self_drafter(const struct model_spec *spec, struct weight_bits bits, uint32_t ranks,
                               struct resources resources)
{
    const struct weight_bits both = {bits.dense + copied_bits(bits.dense),
                                     bits.experts + copied_bits(bits.experts),
                                     bits.vocabulary + copied_bits(bits.vocabulary)};
    const double bytes = matrix_bytes(spec, spec_matrix_weights(spec), both) +
                         (double)spec_table_weights(spec) * bits.vocabulary / 8;
    return copy_saves_enough(spec, bits, resources.on_host) &&
           bytes / ranks <= (double)resources.free_bytes / 3 * 2;
}

uint64_t sizing_demanded_blocks(const struct settings *settings, uint32_t context_tokens,
                                struct cache_shape shape)
{
    if (settings->kv_cache_tokens) return DIVIDE_UP(settings->kv_cache_tokens, TOKENS_PER_BLOCK);
    return cache_blocks_for(shape, settings->max_context ? context_tokens : settings->promised_context);
}

static size_t less(size_t bytes, size_t taken_bytes)
{
    return bytes - MIN(taken_bytes, bytes);
}

uint32_t sizing_adapter_mib(struct resources resources, struct adapter_rivals rivals, uint32_t earlier_mib)
{
    /* A host's pages cost nothing until an adapter has them, so there the cache loses nothing. */
    if (resources.on_host)
        return earlier_mib ? earlier_mib
                           : (uint32_t)MAX(resources.free_bytes / HOST_ADAPTER_DIVISOR >> 20, 1);
    /* The cache keeps what it must have, and a tenth stays free, as in default_blocks. */
    const size_t spare_bytes = less(resources.free_bytes / 10 * 9, rivals.cache_bytes);
    if (earlier_mib) {
        const size_t most_bytes =
            spare_bytes + less(resources.free_bytes, rivals.cache_bytes + spare_bytes) / 2;
        return (uint32_t)MIN(earlier_mib, less(most_bytes, rivals.overhead_bytes) >> 20);
    }
    return (uint32_t)(MIN(resources.free_bytes / DEVICE_ADAPTER_DIVISOR,
                          less(spare_bytes / 2, rivals.overhead_bytes)) >>
                      20);
}

/* The cache takes nine blocks of every whole ten; see default_blocks. */
static size_t bytes_beside_cache(struct resources resources, struct state_rivals rivals)
{
    return less(resources.free_bytes, DIVIDE_UP(rivals.cache_blocks, 9) * 10 * rivals.block_bytes);
}

static size_t default_state_bytes(const struct settings *settings, struct state_costs costs,
                                  struct resources resources, struct state_rivals rivals)
{
    const struct state_counts useful = {
        MAX(settings->max_sequences * USEFUL_STATES_PER_SEQUENCE, (uint32_t)LEAST_USEFUL_STATES),
        settings->max_sequences};
    const size_t share_bytes =
        resources.free_bytes / (resources.on_host ? HOST_STATE_DIVISOR : DEVICE_STATE_DIVISOR);
    const size_t adapter_bytes = resources.on_host ? 0 : (size_t)rivals.adapter_mib << 20;
    const size_t spare_bytes = less(bytes_beside_cache(resources, rivals), adapter_bytes);
    return MIN(sizing_state_bytes(costs, useful), MIN(share_bytes, spare_bytes / 10 * 9));
}

/* For every two sequences there is at least one snapshot, if there is more than one sequence. */
static struct state_counts divide_states(size_t bytes, struct state_costs costs, uint32_t max_sequences)
{
    const size_t held = 2 * bytes / (3 * costs.state_bytes + 2 * costs.journal_bytes);
    const size_t slots = MAX(MIN(held, max_sequences), 1);
    const size_t states = (bytes - slots * costs.journal_bytes) / costs.state_bytes;
    return (struct state_counts){(uint32_t)MIN(states, MAX_STATES), (uint32_t)slots};
}

bool sizing_states(const struct settings *settings, struct state_costs costs, struct resources resources,
                   struct state_rivals rivals, bool again, struct state_counts *counts, struct error *err)
{
    const size_t least_bytes = costs.state_bytes + costs.journal_bytes;
    const size_t least_mib = DIVIDE_UP(least_bytes, 1 << 20), free_mib = resources.free_bytes >> 20;
    size_t bytes = (size_t)settings->state_memory_mib << 20;
    if (bytes == 0 || (again && bytes > bytes_beside_cache(resources, rivals)))
        bytes = MAX(default_state_bytes(settings, costs, resources, rivals), least_bytes);
    if (least_bytes > resources.free_bytes)
        return error_set(err, ERROR_INVALID,
                         "--model: the recurrent state of one sequence needs %zu MiB, but its weights leave "
                         "%zu MiB; use a smaller model or more GPUs",
                         least_mib, free_mib);
    if (bytes < least_bytes)
        return error_set(err, ERROR_INVALID,
                         "--state-memory-mib: %u is too little, since one sequence needs %zu MiB",
                         settings->state_memory_mib, least_mib);
    if (bytes > resources.free_bytes)
        return error_set(
            err, ERROR_INVALID,
            "--state-memory-mib: %u is more than the %zu MiB that are free; one sequence needs %zu MiB",
            settings->state_memory_mib, free_mib, least_mib);
    *counts = divide_states(bytes, costs, settings->max_sequences);
    return true;
}

static uint64_t default_blocks(const struct settings *settings, uint32_t context_tokens,
                               struct cache_shape shape, uint64_t free_blocks, bool on_host)
{
    /* A GPU keeps a tenth for recorded graphs and NCCL. */
    const uint64_t spare_blocks = free_blocks / 10 * 9;
    uint64_t blocks = on_host ? free_blocks / 2 : spare_blocks;
    if (settings->max_context)
        blocks = MAX(blocks, MIN(cache_blocks_for(shape, context_tokens), spare_blocks));
    /* Less memory than at the first start must not cost the context, so it may take half the reserve too. */
    const uint64_t promised_blocks = cache_blocks_for(shape, settings->promised_context);
    blocks = MAX(blocks, MIN(promised_blocks, (spare_blocks + free_blocks) / 2));
    const uint64_t context_blocks = DIVIDE_UP(context_tokens, TOKENS_PER_BLOCK);
    const uint64_t useful_blocks =
        context_blocks * MAX(settings->max_sequences, (uint32_t)LEAST_CACHED_CONTEXTS);
    return MIN(blocks, MIN(useful_blocks, (uint64_t)MOST_BLOCKS));
}

bool sizing_cache_blocks(const struct settings *settings, uint32_t context_tokens, struct cache_shape shape,
                         size_t block_bytes, struct resources resources, uint32_t *block_count,
                         struct error *err)
{
    const size_t free_blocks = resources.free_bytes / block_bytes;
    *block_count = settings->kv_cache_tokens ? DIVIDE_UP(settings->kv_cache_tokens, TOKENS_PER_BLOCK)
                                             : (uint32_t)default_blocks(settings, context_tokens, shape,
                                                                        free_blocks, resources.on_host);
    if (*block_count > free_blocks)
        return error_set(err, ERROR_INVALID,
                         "--kv-cache-tokens: %u tokens need %zu MB, but the free memory holds %zu tokens",
                         settings->kv_cache_tokens, *block_count * block_bytes / 1000000,
                         free_blocks * TOKENS_PER_BLOCK);
    if (*block_count == 0)
        return error_set(
            err, ERROR_INVALID,
            "--model: its weights leave no memory for the KV cache; use a smaller model or more GPUs");
    if (settings->max_context && *block_count < cache_blocks_for(shape, context_tokens))
        return error_set(err, ERROR_INVALID,
                         "--max-context: %u tokens, but the KV cache holds %u; lower it%s", context_tokens,
                         (uint32_t)cache_longest_sequence(shape, *block_count),
                         settings->kv_cache_tokens ? ", or raise --kv-cache-tokens" : "");
    return true;
}
