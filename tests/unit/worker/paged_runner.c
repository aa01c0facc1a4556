#include "tests/unit/worker/paged_runner.h"

#include "common/check.h"

static const struct model *with_claims(struct device *device, const struct model *tiny)
{
    struct model *model = ARENA_NEW(&device->arena, struct model);
    *model = *tiny;
    model->cache_layers = ARENA_ARRAY(&device->arena, struct cache_layer, tiny->spec.layer_count);
    memcpy(model->cache_layers, tiny->cache_layers, tiny->spec.layer_count * sizeof *tiny->cache_layers);
    model->cache_layers[0].window = TOKENS_PER_BLOCK;
    model->sparsity = (struct sparsity){.layers = CLAIMED_EXPERT_LAYERS, .top_k = CLAIMED_TOP_K};
    return model;
}

static void claim_picks(struct decoder *decoder)
{
    const size_t count = (size_t)CLAIMED_EXPERT_LAYERS * decoder->rows * CLAIMED_TOP_K;
    uint32_t *picks = ARENA_ARRAY(&decoder->device->arena, uint32_t, count), *next = picks;
    for (uint32_t layer = 0; layer < CLAIMED_EXPERT_LAYERS; layer++)
        for (uint32_t row = 0; row < decoder->rows; row++)
            for (uint32_t place = 0; place < CLAIMED_TOP_K; place++)
                *next++ = claimed_expert(layer, row, place);
    decoder->routed_experts = device_allocate(decoder->device, count, sizeof *picks);
    device_send(decoder->device, decoder->routed_experts, picks, count * sizeof *picks);
}

struct tiny_worker paged_worker_create(struct tiny_options options)
{
    struct tiny_worker worker = tiny_worker_create(options);
    const struct model *model = with_claims(worker.device, model_runner_decoder(worker.runner)->model);
    struct error err;
    worker.runner = model_runner_create(worker.device, model, TINY_SLOTS, options.batch_rows, &err);
    CHECK(worker.runner);
    claim_picks(model_runner_decoder(worker.runner));
    CHECK(model_runner_lay_out_cache(worker.runner, model_runner_choose_cache(worker.runner), &err));
    CHECK(model_runner_open_cache(worker.runner, TINY_BLOCKS, &err));
    return worker;
}
