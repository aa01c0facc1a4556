/* Runs plans: it drafts, runs the target once over all rows, samples and accepts. A step allocates
 * nothing, and waits for the device once. One with masked work may wait twice more; see masking.h. */
#pragma once

#include "worker/draft/drafter.h"
#include "worker/model/decoder.h"

struct model_runner;

/* The device owns the result. Give it a drafter if there is one, then open its cache. */
struct model_runner *model_runner_create(struct device *device, const struct model *model, uint32_t slots,
                                         uint32_t batch_rows, struct error *err);

const struct step_limits *model_runner_limits(const struct model_runner *runner);
struct decoder *model_runner_decoder(const struct model_runner *runner);
void model_runner_set_drafter(struct model_runner *runner, struct drafter *drafter);

/* Before the cache is opened. The pool is the model's, and its owner fills the places between steps. */
bool model_runner_open_adapters(struct model_runner *runner, struct lora_pool_size size, struct error *err);

/* The shape in which sliding layers keep only their window. All ranks must lay out the same one. A cache
 * that is opened without having been laid out is FLAT_CACHE. */
struct cache_shape model_runner_choose_cache(struct model_runner *runner);
/* It may be laid out again, with no more pages to a block than the first time. */
bool model_runner_lay_out_cache(struct model_runner *runner, struct cache_shape shape, struct error *err);

/* Once it is laid out: what each block of the cache will take, with the drafter's part. */
size_t model_runner_block_bytes(const struct model_runner *runner);

/* What a state and a slot's journal take, with the drafter's. Zeros if neither model has recurrent layers. */
struct state_costs model_runner_state_costs(const struct model_runner *runner);
/* Before the cache is opened, which otherwise gives each slot one state. It may lower the slots. */
bool model_runner_open_states(struct model_runner *runner, struct state_counts counts, struct error *err);

/* The context shrinks if the blocks cannot hold it. Also records the passes, so all ranks must call it. */
bool model_runner_open_cache(struct model_runner *runner, uint32_t block_count, struct error *err);

/* The result is valid until the next call. A plan that is refused as ERROR_INVALID has changed nothing.
 * If its masks are, the slots of its work must be opened anew. */
bool model_runner_run(struct model_runner *runner, const struct plan *plan, struct step_result *result,
                      struct error *err);
