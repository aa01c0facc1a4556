#include "worker/model/decoder.h"

#include <math.h>

#include "common/numbers.h"
#include "worker/group/gather.h"
#include "worker/model/rope_cache.h"

/* What logits may take. A GPU needs many rows at once to keep its tensor cores busy. */
enum { HOST_LOGITS_BYTES = 16 << 20, DEVICE_LOGITS_BYTES = 256 << 20 };

/* A GPU shows progress only when it is waited for. A pass of more rows than this, which no default flag
 * allows, could take longer than --frozen-seconds, so it waits after each layer. */
enum { MOST_UNWATCHED_ROWS = 2048 };

/* Activations of which each rank computes some columns. */
struct columns {
    void *matrix;
    const struct split *split;
    size_t element_bytes;
};

static size_t operand_bytes(const struct decoder *decoder)
{
    return number_bytes(decoder->device->backend->operand_type);
}

static struct columns residual_of(const struct decoder *decoder)
{
    return (struct columns){decoder->residual, &decoder->model->split.hidden, sizeof(float)};
}

static struct columns attended_of(const struct decoder *decoder)
{
    return (struct columns){decoder->attended, &decoder->model->split.queries, operand_bytes(decoder)};
}

static struct columns activated_of(const struct decoder *decoder)
{
    return (struct columns){decoder->activated, &decoder->model->split.intermediate, operand_bytes(decoder)};
}

static struct columns logits_of(const struct decoder *decoder)
{
    return (struct columns){decoder->logits, &decoder->model->split.vocabulary, sizeof(float)};
}

static uint32_t qkv_width(struct head_shape heads)
{
    return (heads.queries + 2 * heads.keys) * heads.size;
}

/* ---- Memory */

static void *allocate_columns(const struct decoder *decoder, struct columns columns, uint32_t rows,
                              size_t *parts_bytes)
{
    const size_t scratch_bytes =
        gather_scratch_bytes(decoder->device, columns.split, rows, columns.element_bytes);
    *parts_bytes = MAX(*parts_bytes, scratch_bytes);
    return device_allocate(decoder->device, rows, columns.split->total * columns.element_bytes);
}

static void allocate_activations(struct decoder *decoder)
{
    struct device *device = decoder->device;
    const struct model_split *split = &decoder->model->split;
    const uint32_t rows = decoder->rows;
    size_t parts_bytes = 0;
    decoder->residual = allocate_columns(decoder, residual_of(decoder), rows, &parts_bytes);
    decoder->attended = allocate_columns(decoder, attended_of(decoder), rows, &parts_bytes);
    decoder->activated = allocate_columns(decoder, activated_of(decoder), rows, &parts_bytes);
    if (decoder->model->spec.names->head)
        decoder->logits = allocate_columns(decoder, logits_of(decoder), decoder->logit_rows, &parts_bytes);
    decoder->normed = device_allocate(device, rows, split->hidden.total * operand_bytes(decoder));
    decoder->qkv = device_allocate(device, rows, qkv_width(split->heads) * sizeof(float));
    decoder->queries = device_allocate(device, rows, split->queries.own.count * operand_bytes(decoder));
    if (parts_bytes) decoder->parts = device_allocate(device, parts_bytes, 1);
    device->most_gathered_bytes = MAX(device->most_gathered_bytes, parts_bytes);
}

static struct backend_demand demand_of(const struct decoder *decoder)
{
    const struct model_split *split = &decoder->model->split;
    const uint32_t attention_outputs = MAX(qkv_width(split->heads), split->hidden.most);
    const uint32_t other_outputs = MAX(2 * split->intermediate.most, split->vocabulary.most);
    return (struct backend_demand){
        .rows = decoder->rows,
        .sample_rows = decoder->logit_rows,
        .matmul_inputs = MAX(split->hidden.total, MAX(split->queries.total, split->intermediate.total)),
        .matmul_outputs = MAX(attention_outputs, other_outputs),
        .query_heads = split->heads.queries,
        .head_size = split->heads.size,
        .context_tokens = decoder->model->context_tokens,
        .vocabulary = split->vocabulary.total,
    };
}

struct decoder *decoder_create(struct device *device, const struct model *model, enum precision precision,
                               const struct kv_cache *cache, uint32_t rows)
{
    const size_t budget_bytes = device->backend->shares_host_memory ? HOST_LOGITS_BYTES : DEVICE_LOGITS_BYTES;
    const uint32_t logit_rows = (uint32_t)(budget_bytes / sizeof(float) / model->spec.vocabulary);
    struct decoder *decoder = ARENA_NEW(&device->arena, struct decoder);
    *decoder = (struct decoder){.device = device,
                                .model = model,
                                .precision = precision,
                                .cache = cache,
                                .rows = rows,
                                .logit_rows = MIN(logit_rows, rows)};
    device_reserve(device, demand_of(decoder));
    allocate_activations(decoder);
    return decoder;
}

/* ---- Operations */

static void *own_columns(struct columns columns)
{
    return (char *)columns.matrix + columns.split->own.first * columns.element_bytes;
}

static struct columns from_row(struct columns columns, size_t row)
{
    columns.matrix = (char *)columns.matrix + row * columns.split->total * columns.element_bytes;
    return columns;
}

static void gather(const struct decoder *decoder, struct columns columns, uint32_t rows)
{
    const struct gather_args args = {columns.matrix, decoder->parts, columns.split, rows,
                                     columns.element_bytes};
    gather_columns(decoder->device, &args);
}

void decoder_embed(const struct decoder *decoder, const struct batch *batch)
{
    const struct embed_args args = {
        .out = own_columns(residual_of(decoder)),
        .out_stride = decoder->model->spec.hidden,
        .table = decoder->model->embedding,
        .positions = decoder->model->positions,
        .batch = *batch,
    };
    decoder->device->ops->embed(decoder->device->backend, &args);
    gather(decoder, residual_of(decoder), batch->row_count);
}

/* From the residual stream to `normed`. */
static void normalise(const struct decoder *decoder, struct norm_weights weights, const float *residual,
                      const uint32_t *in_rows, uint32_t rows)
{
    const struct model_spec *spec = &decoder->model->spec;
    const struct norm_args args = {
        .out = decoder->normed,
        .out_stride = spec->hidden,
        .in = residual,
        .in_stride = spec->hidden,
        .in_rows = in_rows,
        .weight = weights.weight,
        .bias = weights.bias,
        .rows = rows,
        .width = spec->hidden,
        .kind = spec->norm,
        .epsilon = spec->epsilon,
    };
    decoder->device->ops->norm(decoder->device->backend, &args);
}

void decoder_multiply(const struct decoder *decoder, const struct linear *linear, struct matmul_args args)
{
    args.weights = linear->weights[decoder->precision];
    args.bias = linear->bias;
    decoder->device->ops->matmul(decoder->device->backend, &args);
}

/* Computes this rank's columns of `out`, and gathers the others. */
static void project(const struct decoder *decoder, const struct linear *linear, const void *in,
                    enum epilogue epilogue, struct columns out, uint32_t rows)
{
    const struct matmul_args args = {.out = own_columns(out),
                                     .out_stride = out.split->total,
                                     .in = in,
                                     .rows = rows,
                                     .epilogue = epilogue};
    decoder_multiply(decoder, linear, args);
    gather(decoder, out, rows);
}

static struct batch batch_for(const struct decoder *decoder, uint32_t layer, struct batch batch)
{
    batch.tables = kv_cache_tables(decoder->cache, layer, batch.tables);
    return batch;
}

/* From `input` to `queries` and the cache. */
static void store_keys_and_values(const struct decoder *decoder, uint32_t layer, const void *input,
                                  const struct batch *batch)
{
    const struct model *model = decoder->model;
    const struct layer_weights *weights = &model->layers[layer];
    const struct matmul_args product = {.out = decoder->qkv,
                                        .out_stride = qkv_width(model->split.heads),
                                        .in = input,
                                        .rows = batch->row_count,
                                        .epilogue = EPILOGUE_STORE};
    decoder_multiply(decoder, &weights->qkv, product);
    const struct store_kv_args args = {
        .queries = decoder->queries,
        .qkv = decoder->qkv,
        .cache = kv_cache_layer(decoder->cache, layer),
        .heads = model->split.heads,
        .query_norm = weights->query_norm,
        .key_norm = weights->key_norm,
        .epsilon = model->spec.epsilon,
        .rope_cache = model->rope_cache ? rope_cache_table(model->rope_cache) : NULL,
        .batch = batch_for(decoder, layer, *batch),
    };
    decoder->device->ops->store_kv(decoder->device->backend, &args);
}

/* From `queries` and the cache to `attended`. */
static void attend(const struct decoder *decoder, uint32_t layer, const struct batch *batch)
{
    const struct model *model = decoder->model;
    const struct attention_args args = {
        .out = own_columns(attended_of(decoder)),
        .out_stride = model->split.queries.total,
        .queries = decoder->queries,
        .cache = kv_cache_layer(decoder->cache, layer),
        .heads = model->split.heads,
        .scale = spec_attention_scale(&model->spec, layer),
        .window = spec_window(&model->spec, layer),
        .first_key = model->spec.first_key,
        .batch = batch_for(decoder, layer, *batch),
    };
    decoder->device->ops->attention(decoder->device->backend, &args);
    gather(decoder, attended_of(decoder), batch->row_count);
}

/* ---- The model */

/* From `attended` to `residual`. */
static void feed_forward(const struct decoder *decoder, uint32_t layer, struct share rows)
{
    const struct layer_weights *weights = &decoder->model->layers[layer];
    const enum epilogue activation = decoder->model->spec.names->gate ? EPILOGUE_SWIGLU : EPILOGUE_GELU;
    const struct columns residual = from_row(residual_of(decoder), rows.first);
    const void *attended = from_row(attended_of(decoder), rows.first).matrix;

    project(decoder, &weights->output, attended, EPILOGUE_ADD, residual, rows.count);
    normalise(decoder, weights->mlp_norm, residual.matrix, NULL, rows.count);
    project(decoder, &weights->up, decoder->normed, activation, activated_of(decoder), rows.count);
    project(decoder, &weights->down, decoder->activated, EPILOGUE_ADD, residual, rows.count);
}

void decoder_finish_layer(const struct decoder *decoder, uint32_t layer, const void *input,
                          const struct batch *batch, struct share wanted)
{
    store_keys_and_values(decoder, layer, input, batch);
    if (wanted.count == 0) return;
    attend(decoder, layer, batch);
    feed_forward(decoder, layer, wanted);
    if (batch->row_count > MOST_UNWATCHED_ROWS) device_catch_up(decoder->device);
}

void decoder_run_layer(const struct decoder *decoder, uint32_t layer, const struct batch *batch,
                       struct share wanted)
{
    normalise(decoder, decoder->model->layers[layer].attention_norm, decoder->residual, NULL,
              batch->row_count);
    decoder_finish_layer(decoder, layer, decoder->normed, batch, wanted);
}

void decoder_cover(const struct decoder *decoder, uint32_t position_limit)
{
    if (decoder->model->rope_cache) rope_cache_cover(decoder->model->rope_cache, position_limit);
}

void decoder_run(const struct decoder *decoder, const struct batch *batch, struct share wanted)
{
    const uint32_t layers = decoder->model->spec.layers;
    decoder_embed(decoder, batch);
    for (uint32_t layer = 0; layer < layers; layer++)
        decoder_run_layer(decoder, layer, batch, layer + 1 < layers ? all_rows(batch) : wanted);
}

void decoder_apply_head(const struct decoder *decoder, uint32_t count)
{
    project(decoder, &decoder->model->head, decoder->normed, EPILOGUE_STORE, logits_of(decoder), count);
}

void decoder_compute_logits(const struct decoder *decoder, const uint32_t *batch_rows, uint32_t count)
{
    normalise(decoder, decoder->model->final_norm, decoder->residual, batch_rows, count);
    decoder_apply_head(decoder, count);
}
