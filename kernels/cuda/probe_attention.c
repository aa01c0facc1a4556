#include <math.h>

#include "common/check.h"
#include "kernels/cuda/probe.h"

enum { QUERY_HEADS = 2, WINDOW = 100 };

enum stage_name { QUERIES, ATTENDED };

/* Room for one key head in any back end's layout. */
static size_t block_bytes(const struct probe_heads *heads)
{
    return sizeof(float) * 2 * TOKENS_PER_BLOCK * heads->size;
}

static void run(const struct probe *probe)
{
    const struct probe_heads *heads = probe->plan->details;
    const struct store_kv_args store = {.queries = probe_rows(probe, QUERIES),
                                        .qkv = probe_numbers(probe, (QUERY_HEADS + 2) * heads->size),
                                        .cache = {probe->state, block_bytes(heads)},
                                        .heads = {.queries = QUERY_HEADS, .keys = 1, .size = heads->size},
                                        .query_norm = probe->inputs->norm_weight,
                                        .key_norm = probe->inputs->norm_weight,
                                        .norms_values = heads->norms_values,
                                        .epsilon = 1e-5F,
                                        .rope_cache = probe->inputs->numbers,
                                        .rotary_size = heads->rotary_size,
                                        .batch = probe_batch(probe)};
    probe->backend->ops->store_kv(probe->backend, &store);
    const struct attention_args attention = {.out = probe_rows(probe, ATTENDED),
                                             .out_stride = probe_width(probe, ATTENDED),
                                             .queries = store.queries,
                                             .cache = store.cache,
                                             .heads = store.heads,
                                             .scale = 0.8F / sqrtf((float)heads->size),
                                             .sinks = heads->has_sinks ? probe->inputs->norm_weight : NULL,
                                             .window = WINDOW,
                                             .batch = store.batch};
    probe->backend->ops->attention(probe->backend, &attention);
}

struct probe_plan probe_attention_plan(const struct probe_heads *heads)
{
    CHECK(heads->size <= PROBE_NORM_ROOM && (QUERY_HEADS + 2) * heads->size <= PROBE_ROW_ROOM);
    return (struct probe_plan){
        .run = run,
        .details = heads,
        .stages =
            {
                [QUERIES] = {"store_kv", NUMBER_BF16, QUERY_HEADS * heads->size},
                [ATTENDED] = {"attention", NUMBER_BF16, QUERY_HEADS * heads->size},
            },
        .demand = {.rows = PROBE_ROWS,
                   .query_heads = QUERY_HEADS,
                   .head_size = heads->size,
                   .context_tokens = PROBE_ROWS},
        .state_bytes = PROBE_BLOCKS * block_bytes(heads),
    };
}
