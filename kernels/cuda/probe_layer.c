#include "kernels/cuda/probe_layer.h"

#include "common/memory.h"
#include "kernels/cuda/self_test.h"
#include "kernels/math/formats.h"

/* Room for one key head in any back end's layout. */
enum { BLOCK_BYTES = 2 * TOKENS_PER_BLOCK * PROBE_HEAD_ROOM * (int)sizeof(float) };

enum matrix_name { TABLE, QKV, ATTENTION_OUT, GATE_UP, ACTIVATED, DRAFTED, MATRIX_COUNT };

struct inputs {
    uint32_t tokens[PROBE_ROWS], blocks[PROBE_BLOCKS];
    struct batch_row rows[PROBE_ROWS];
    struct batch_run runs[DIVIDE_UP(PROBE_ROWS, RUN_MAX_ROWS)];
    float weight[PROBE_WIDTH], bias[PROBE_WIDTH];
    float rope_cache[PROBE_ROWS * PROBE_HEAD_ROOM]; /* Any numbers will do. */
};

struct device_memory {
    uint8_t cache[PROBE_BLOCKS * BLOCK_BYTES];
    struct probe_outputs outputs;
    struct inputs inputs;
};

struct probe_layer {
    struct backend *backend;
    struct head_shape heads;
    struct matrix *matrices[MATRIX_COUNT];
    struct device_memory *device;
    struct inputs inputs;
    uint32_t first, count; /* The rows that are running. */
};

void probe_list_stages(uint32_t head_size, struct probe_stage stages[PROBE_STAGES])
{
#define AT(field) offsetof(struct probe_outputs, field)
    const struct probe_stage list[PROBE_STAGES] = {
        {"embed", AT(embedded), NUMBER_F32, PROBE_WIDTH, false},
        {"RMS norm", AT(normed), NUMBER_BF16, PROBE_WIDTH, false},
        {"matmul", AT(qkv), NUMBER_F32, (PROBE_QUERY_HEADS + 2) * head_size, false},
        {"store_kv", AT(queries), NUMBER_BF16, PROBE_QUERY_HEADS * head_size, false},
        {"attention", AT(attended), NUMBER_BF16, PROBE_QUERY_HEADS * head_size, false},
        {"matmul with a residual", AT(residual), NUMBER_F32, PROBE_WIDTH, false},
        {"layer norm", AT(renormed), NUMBER_BF16, PROBE_WIDTH, false},
        {"matmul with SwiGLU", AT(gated), NUMBER_BF16, PROBE_INNER, false},
        {"matmul with GELU", AT(activated), NUMBER_BF16, PROBE_LAST, false},
        {"low-bit matmul", AT(drafted), NUMBER_F32, PROBE_LAST, true},
    };
#undef AT
    memcpy(stages, list, sizeof list);
}

/* ---- Setting up */

static void fill_inputs(struct inputs *inputs)
{
    uint32_t state = 1;
    for (uint32_t row = 0; row < PROBE_ROWS; row++) {
        inputs->tokens[row] = row * 7 % PROBE_VOCABULARY;
        inputs->rows[row] = (struct batch_row){.slot = 0, .position = row};
    }
    for (uint32_t block = 0; block < PROBE_BLOCKS; block++) inputs->blocks[block] = PROBE_BLOCKS - 1 - block;
    for (uint32_t i = 0; i < PROBE_WIDTH; i++) {
        inputs->weight[i] = 1.5F + 0.25F * self_test_number(&state);
        inputs->bias[i] = 0.25F * self_test_number(&state);
    }
    for (size_t i = 0; i < COUNT_OF(inputs->rope_cache); i++)
        inputs->rope_cache[i] = self_test_number(&state);
}

static struct matrix *create_matrix(struct backend *backend, const struct matrix_shape *shape,
                                    struct error *err)
{
    struct matrix *matrix = backend->ops->matrix_create(backend, shape, err);
    if (!matrix) return NULL;
    const size_t count = (size_t)shape->outputs * shape->inputs;
    uint16_t *numbers = NEW_ARRAY(uint16_t, count);
    uint32_t state = shape->outputs;
    for (size_t i = 0; i < count; i++) numbers[i] = bf16_from_float(0.125F * self_test_number(&state));
    backend->ops->matrix_fill(backend, matrix, 0, 0, shape->outputs, numbers);
    free(numbers);
    return matrix;
}

static bool create_matrices(struct probe_layer *layer, struct error *err)
{
    const uint32_t attended = PROBE_QUERY_HEADS * layer->heads.size, qkv = attended + 2 * layer->heads.size;
    const struct matrix_shape shapes[MATRIX_COUNT] = {
        [TABLE] = {PROBE_VOCABULARY, PROBE_WIDTH, PROBE_VOCABULARY, .type = NUMBER_BF16},
        [QKV] = {qkv, PROBE_WIDTH, qkv, .type = NUMBER_BF16},
        [ATTENTION_OUT] = {PROBE_WIDTH, attended, PROBE_WIDTH, .type = NUMBER_BF16},
        /* As a share of a matrix too wide for split-K, which has a kernel of its own. */
        [GATE_UP] = {2 * PROBE_INNER, PROBE_WIDTH, MAX_VOCABULARY, .type = NUMBER_BF16},
        [ACTIVATED] = {PROBE_LAST, PROBE_INNER, PROBE_LAST, .type = NUMBER_BF16},
        [DRAFTED] = {PROBE_LAST, PROBE_WIDTH, PROBE_LAST, NUMBER_BF16, true},
    };
    for (size_t i = 0; i < MATRIX_COUNT; i++) {
        layer->matrices[i] = create_matrix(layer->backend, &shapes[i], err);
        if (!layer->matrices[i]) return false;
    }
    return true;
}

static bool set_up(struct probe_layer *layer, struct error *err)
{
    struct backend *backend = layer->backend;
    const struct backend_demand demand = {.rows = PROBE_ROWS,
                                          .matmul_inputs = PROBE_QUERY_HEADS * PROBE_HEAD_ROOM,
                                          .matmul_outputs = (PROBE_QUERY_HEADS + 2) * PROBE_HEAD_ROOM,
                                          .query_heads = PROBE_QUERY_HEADS,
                                          .head_size = layer->heads.size,
                                          .context_tokens = PROBE_ROWS};
    if (!backend->ops->reserve(backend, &demand, err) || !create_matrices(layer, err)) return false;
    CHECK(backend->ops->kv_block_bytes(backend, layer->heads, err) <= BLOCK_BYTES);
    layer->device = backend->ops->allocate(backend, sizeof *layer->device, err);
    return layer->device != NULL;
}

struct probe_layer *probe_layer_create(struct backend *backend, uint32_t head_size, struct error *err)
{
    struct probe_layer *layer = NEW(struct probe_layer);
    layer->backend = backend;
    layer->heads = (struct head_shape){.queries = PROBE_QUERY_HEADS, .keys = 1, .size = head_size};
    fill_inputs(&layer->inputs);
    if (set_up(layer, err)) return layer;
    probe_layer_destroy(layer);
    return NULL;
}

void probe_layer_destroy(struct probe_layer *layer)
{
    struct backend *backend = layer->backend;
    for (size_t i = 0; i < MATRIX_COUNT; i++)
        if (layer->matrices[i]) backend->ops->matrix_destroy(backend, layer->matrices[i]);
    if (layer->device) backend->ops->release(backend, layer->device);
    free(layer);
}

/* ---- Running */

/* The first running row of an output, in device memory. */
#define ROWS(layer, field, width) ((layer)->device->outputs.field + (size_t)(layer)->first * (width))

static struct batch running_batch(const struct probe_layer *layer)
{
    struct inputs *inputs = &layer->device->inputs;
    return (struct batch){.rows = inputs->rows + layer->first,
                          .runs = inputs->runs,
                          .row_count = layer->count,
                          .run_count = DIVIDE_UP(layer->count, RUN_MAX_ROWS),
                          .position_limit = PROBE_ROWS,
                          .tables = {inputs->tokens, inputs->blocks, PROBE_ROWS, PROBE_BLOCKS}};
}

static void norm(const struct probe_layer *layer, uint16_t *out, const float *in, enum norm_kind kind)
{
    const struct norm_args args = {.out = out,
                                   .out_stride = PROBE_WIDTH,
                                   .in = in,
                                   .in_stride = PROBE_WIDTH,
                                   .weight = layer->device->inputs.weight,
                                   .bias = kind == NORM_LAYER ? layer->device->inputs.bias : NULL,
                                   .rows = layer->count,
                                   .width = PROBE_WIDTH,
                                   .kind = kind,
                                   .epsilon = 1e-5F};
    layer->backend->ops->norm(layer->backend, &args);
}

static void multiply(const struct probe_layer *layer, void *out, uint32_t width, const uint16_t *in,
                     enum matrix_name name, enum epilogue epilogue)
{
    const struct matmul_args args = {.out = out,
                                     .out_stride = width,
                                     .in = in,
                                     .weights = layer->matrices[name],
                                     .bias = epilogue == EPILOGUE_GELU ? layer->device->inputs.bias : NULL,
                                     .rows = layer->count,
                                     .epilogue = epilogue};
    layer->backend->ops->matmul(layer->backend, &args);
}

static void attend(const struct probe_layer *layer, uint16_t *out, const float *qkv)
{
    const uint32_t width = PROBE_QUERY_HEADS * layer->heads.size;
    const struct store_kv_args store = {.queries = ROWS(layer, queries, width),
                                        .qkv = qkv,
                                        .cache = {layer->device->cache, BLOCK_BYTES},
                                        .heads = layer->heads,
                                        .query_norm = layer->device->inputs.weight,
                                        .key_norm = layer->device->inputs.weight,
                                        .epsilon = 1e-5F,
                                        .rope_cache = layer->device->inputs.rope_cache,
                                        .batch = running_batch(layer)};
    layer->backend->ops->store_kv(layer->backend, &store);
    const struct attention_args attention = {.out = out,
                                             .out_stride = width,
                                             .queries = store.queries,
                                             .cache = store.cache,
                                             .heads = layer->heads,
                                             .scale = 0.1F,
                                             .window = 100,
                                             .batch = store.batch};
    layer->backend->ops->attention(layer->backend, &attention);
}

static void run_kernels(void *context)
{
    const struct probe_layer *layer = context;
    struct backend *backend = layer->backend;
    const uint32_t attended_width = PROBE_QUERY_HEADS * layer->heads.size;
    const uint32_t qkv_width = attended_width + 2 * layer->heads.size;
    const size_t row_bytes = PROBE_WIDTH * sizeof(float);
    float *embedded = ROWS(layer, embedded, PROBE_WIDTH), *residual = ROWS(layer, residual, PROBE_WIDTH);
    float *qkv = ROWS(layer, qkv, qkv_width);
    uint16_t *normed = ROWS(layer, normed, PROBE_WIDTH), *renormed = ROWS(layer, renormed, PROBE_WIDTH);
    uint16_t *attended = ROWS(layer, attended, attended_width), *gated = ROWS(layer, gated, PROBE_INNER);

    backend->ops->embed(backend, &(struct embed_args){embedded, PROBE_WIDTH, layer->matrices[TABLE], NULL,
                                                      running_batch(layer)});
    norm(layer, normed, embedded, NORM_RMS);
    multiply(layer, qkv, qkv_width, normed, QKV, EPILOGUE_STORE);
    attend(layer, attended, qkv);
    backend->ops->copy(
        backend, &(struct copy_args){residual, embedded, row_bytes, row_bytes, row_bytes, layer->count}, 1);
    multiply(layer, residual, PROBE_WIDTH, attended, ATTENTION_OUT, EPILOGUE_ADD);
    norm(layer, renormed, residual, NORM_LAYER);
    multiply(layer, gated, PROBE_INNER, renormed, GATE_UP, EPILOGUE_SWIGLU);
    multiply(layer, ROWS(layer, activated, PROBE_LAST), PROBE_LAST, gated, ACTIVATED, EPILOGUE_GELU);
    multiply(layer, ROWS(layer, drafted, PROBE_LAST), PROBE_LAST, renormed, DRAFTED, EPILOGUE_STORE);
}

bool probe_layer_run(struct probe_layer *layer, uint32_t first, uint32_t count, bool replayed,
                     struct probe_outputs *outputs, struct error *err)
{
    struct backend *backend = layer->backend;
    layer->first = first;
    layer->count = count;
    for (uint32_t row = 0; row < count; row += RUN_MAX_ROWS)
        layer->inputs.runs[row / RUN_MAX_ROWS] = (struct batch_run){row, MIN(count - row, RUN_MAX_ROWS)};
    memset(outputs, 0xff, sizeof *outputs);
    backend->ops->upload(backend, &layer->device->inputs, &layer->inputs, sizeof layer->inputs);
    backend->ops->upload(backend, &layer->device->outputs, outputs, sizeof *outputs);
    if (replayed)
        backend->ops->replay(backend, layer->heads.size, run_kernels, layer);
    else
        run_kernels(layer);
    backend->ops->download(backend, outputs, &layer->device->outputs, sizeof *outputs);
    return backend->ops->finish(backend, err);
}
