#include "worker/model/decoder.h"

#include "common/numbers.h"
#include "worker/group/gather.h"

/* What logits may take. A GPU needs many rows at once to keep its tensor cores busy. */
enum { HOST_LOGITS_BYTES = 16 << 20, DEVICE_LOGITS_BYTES = 256 << 20 };

/* A GPU shows progress only when it is waited for. A pass of more rows than this, which no default flag
 * allows, could take longer than --frozen-seconds, so it waits after each layer. */
enum { MOST_UNWATCHED_ROWS = 2048 };

/* ---- The forward pass */

void decoder_embed(struct flow *flow, const struct model *model)
{
    const struct columns *residual = &model->stream.residual;
    flow_look_up(flow, model->embedding, model->positions, residual);
    if (model->spec.embedding_factor != 0)
        flow_update(flow, residual, POINTWISE_SCALE, NULL, model->spec.embedding_factor);
}

void decoder_finish_layer(struct flow *flow, const struct layer *layer, struct share wanted)
{
    if (layer->delta_net)
        delta_net_run(flow, layer->delta_net, wanted);
    else
        attention_run(flow, &layer->attention, wanted);
    if (wanted.count == 0) return;
    add_to_residual(flow, &layer->after_mixer);

    normalise(flow, &layer->before_feed_forward);
    feed_forward_run(flow, &layer->feed_forward);
    add_to_residual(flow, &layer->after_feed_forward);

    if (layer->input_gate.inputs) {
        normalise(flow, &layer->input_gate.before);
        input_gate_run(flow, &layer->input_gate);
        add_to_residual(flow, &layer->input_gate.after);
    }
    if (layer->scalar) flow_scale_residual(flow, layer->scalar);
}

void decoder_run(const struct decoder *decoder, const struct batch *batch, struct share wanted)
{
    const struct model *model = decoder->model;
    struct flow flow = decoder_flow(decoder, batch);
    decoder_embed(&flow, model);
    if (model->layer_inputs) layer_inputs_run(&flow, model->layer_inputs);
    for (uint32_t i = 0; i < model->spec.layer_count; i++) {
        normalise(&flow, &model->layers[i].before_mixer);
        if (decoder->forward.tap) decoder->forward.tap(decoder->forward.context, i, batch->row_count);
        decoder_finish_layer(&flow, &model->layers[i],
                             i + 1 < model->spec.layer_count ? all_rows(batch) : wanted);
        if (batch->row_count > MOST_UNWATCHED_ROWS) device_catch_up(decoder->device);
    }
    flow_settle(&flow);
}

void decoder_apply_head(const struct decoder *decoder, uint32_t count)
{
    const struct model *model = decoder->model;
    const struct columns logits = {model->vocabulary, sizeof(float), .repeats = 1};
    struct flow flow = decoder->flow;
    /* They have fewer rows than the rest, and so memory of their own. */
    flow.workspace = (char *)decoder->logits;
    flow.rows.count = count;
    flow.adapter_places = model->adapters->logit_places;
    flow_project(&flow, &model->head, decoder->normed, EPILOGUE_STORE, &logits);
    if (model->spec.logit_factor != 0)
        flow_update(&flow, &logits, POINTWISE_SCALE, NULL, model->spec.logit_factor);
    if (model->spec.logit_cap != 0)
        flow_update(&flow, &logits, POINTWISE_SOFTCAP, NULL, model->spec.logit_cap);
}

void decoder_compute_logits(const struct decoder *decoder, const uint32_t *batch_rows, uint32_t count)
{
    struct norm_args args = norm_of(&decoder->model->final_norm, decoder->residual, count);
    args.in_rows = batch_rows;
    args.out = decoder->normed;
    decoder->device->ops->norm(decoder->device->backend, &args);
    decoder_apply_head(decoder, count);
}

/* ---- Its memory */

struct flow decoder_flow(const struct decoder *decoder, const struct batch *batch)
{
    struct flow flow = decoder->flow;
    flow.batch = batch;
    flow.adapter_places = decoder->model->adapters->row_places;
    flow.rows = all_rows(batch);
    return flow;
}

void decoder_cover(const struct decoder *decoder, uint32_t position_limit)
{
    for (size_t i = 0; i < MAX_ROPES; i++)
        if (decoder->model->ropes[i]) rope_cache_cover(decoder->model->ropes[i], position_limit);
}

static void reserve_scratch(const struct decoder *decoder)
{
    struct backend_demand demand = decoder->model->needs.demand;
    demand.rows = decoder->rows;
    demand.picks *= decoder->rows;
    demand.sample_rows = decoder->logit_rows;
    demand.context_tokens = decoder->model->context_tokens;
    demand.vocabulary = spec_logits(&decoder->model->spec);
    device_reserve(decoder->device, demand);
}

static void allocate_activations(struct decoder *decoder)
{
    struct device *device = decoder->device;
    const struct model *model = decoder->model;
    struct flow *flow = &decoder->flow;
    size_t parts_bytes = model->needs.gathered_bytes * decoder->rows;
    if (model->spec.names.head) {
        decoder->logits =
            device_allocate(device, decoder->logit_rows, spec_logits(&model->spec) * sizeof(float));
        parts_bytes = MAX(parts_bytes, gather_scratch_bytes(device, &model->vocabulary, decoder->logit_rows,
                                                            sizeof(float)));
    }
    if (parts_bytes) flow->parts = device_allocate(device, parts_bytes, 1);
    device->most_gathered_bytes = MAX(device->most_gathered_bytes, parts_bytes);
    const size_t picks = (size_t)model->sparsity.layers * model->sparsity.top_k;
    if (picks) decoder->routed_experts = device_allocate(device, decoder->rows, picks * sizeof(uint32_t));
    flow->routed_experts = decoder->routed_experts;
    flow->workspace = device_allocate(device, decoder->rows, model->needs.workspace_bytes);
    if (!flow->workspace) return;
    decoder->residual = flow_memory(flow, &model->stream.residual);
    decoder->normed = flow_memory(flow, &model->stream.normed);
}

struct decoder *decoder_create(struct device *device, const struct model *model, enum precision precision,
                               const struct kv_cache *cache, uint32_t rows)
{
    const size_t budget_bytes = device->backend->shares_host_memory ? HOST_LOGITS_BYTES : DEVICE_LOGITS_BYTES;
    const uint32_t logit_rows = (uint32_t)(budget_bytes / sizeof(float) / spec_logits(&model->spec));
    struct decoder *decoder = ARENA_NEW(&device->arena, struct decoder);
    *decoder = (struct decoder){
        .device = device,
        .model = model,
        .precision = precision,
        .cache = cache,
        .rows = rows,
        .logit_rows = MIN(logit_rows, rows),
        .flow = {.device = device,
                 .precision = precision,
                 .cache = cache,
                 .stream = &model->stream,
                 .residual_factor = model->spec.residual_factor != 0 ? model->spec.residual_factor : 1,
                 .adapters = model->adapters,
                 .capacity = rows}};
    reserve_scratch(decoder);
    allocate_activations(decoder);
    return decoder;
}

/* ---- Adapters */

static uint32_t most_lora_rows(const struct decoder *decoder)
{
    return decoder->rows * MAX(decoder->model->needs.demand.picks, 1);
}

size_t decoder_adapter_overhead_bytes(const struct decoder *decoder, uint32_t max_rank)
{
    const size_t projections = (size_t)most_lora_rows(decoder) * MAX_LORA_PARTS * max_rank;
    return (decoder->rows * decoder->model->adapters->most_sums + projections) * sizeof(float);
}

void decoder_open_adapters(const struct decoder *decoder, struct lora_pool_size size)
{
    struct device *device = decoder->device;
    struct adapters *adapters = decoder->model->adapters;
    device_reserve(device,
                   (struct backend_demand){.lora_rows = most_lora_rows(decoder), .lora_rank = size.max_rank});
    adapters->sums = device_allocate(device, decoder->rows, adapters->most_sums * sizeof(float));
    adapters->touched = ARENA_ARRAY(&device->arena, bool, adapters->targets.matrix_count);
    adapters->pool = lora_pool_create(device, &adapters->targets, size);
}
