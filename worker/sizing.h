/* The sizes that a worker chooses where no flag gives them. It only computes. */
#pragma once

#include "common/cache_shape.h"
#include "common/settings.h"
#include "worker/model/spec.h"
#include "worker/model/state_cache.h"

/* What one rank has to work with. */
struct resources {
    size_t free_bytes;
    bool on_host; /* The memory is the machine's, which other programs need too. */
};

/* The context to prepare for, before the cache has had its say. */
bool sizing_context(const struct settings *settings, const struct model_spec *spec, uint32_t *context_tokens,
                    struct error *err);

uint32_t sizing_batch_rows(const struct settings *settings, struct resources resources);

/* What a weight takes in memory, with its share of a scale. */
struct weight_bits {
    double dense, experts; /* In the layers. */
    double vocabulary;     /* In the head and the embeddings. */
};

/* The experts' share of the bytes that one token reads. */
float sizing_routed_share(const struct model_spec *spec, struct weight_bits bits);

/* Whether `--draft auto` should load a 4-bit copy of the matrices that have more bits. */
bool sizing_wants_self_drafter(const struct model_spec *spec, struct weight_bits bits, uint32_t ranks,
                               struct resources resources);

/* What else wants the memory that adapters could have. */
struct adapter_rivals {
    size_t cache_bytes;    /* See sizing_demanded_blocks. */
    size_t overhead_bytes; /* What applying them takes. */
};

/* The blocks that the flags, or an earlier start, leave no choice about. */
uint64_t sizing_demanded_blocks(const struct settings *settings, uint32_t context_tokens,
                                struct cache_shape shape);

/* The default of --lora-memory-mib. It is 0 where any pool would keep the server from starting.
 * `earlier_mib` is what the first start took, or 0. It is kept if it can be, so that its adapters fit again.
 */
uint32_t sizing_adapter_mib(struct resources resources, struct adapter_rivals rivals, uint32_t earlier_mib);

/* What else wants the memory that recurrent states could have. */
struct state_rivals {
    uint64_t cache_blocks; /* See sizing_demanded_blocks. */
    size_t block_bytes;
    uint32_t adapter_mib; /* What the flag or an earlier start gives them, or 0. */
};

/* Divides --state-memory-mib, or its default. Refuses a budget that holds no sequence, or that the free
 * memory cannot hold. A worker that starts `again` takes the default in place of the latter. */
bool sizing_states(const struct settings *settings, struct state_costs costs, struct resources resources,
                   struct state_rivals rivals, bool again, struct state_counts *counts, struct error *err);

static inline size_t sizing_state_bytes(struct state_costs costs, struct state_counts counts)
{
    return counts.states * costs.state_bytes + counts.slots * costs.journal_bytes;
}

/* Refuses a cache or a context that a flag asks for and the memory cannot hold. */
bool sizing_cache_blocks(const struct settings *settings, uint32_t context_tokens, struct cache_shape shape,
                         size_t block_bytes, struct resources resources, uint32_t *block_count,
                         struct error *err);
