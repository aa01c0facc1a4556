#include "tests/bench/kernels/workload.h"

#include "common/bounds.h"
#include "common/check.h"
#include "common/clock.h"
#include "common/memory.h"
#include "kernels/cpu/matrix.h"
#include "tests/bench/kernels/made_up.h"

enum {
    LAYERS = 32,
    WIDTH = 960,
    HIDDEN = 2560,
    QUERY_HEADS = 15,
    KEY_HEADS = 5,
    HEAD_SIZE = 64,
    QKV_WIDTH = (QUERY_HEADS + 2 * KEY_HEADS) * HEAD_SIZE,
    BLOCK_GAP_BYTES = 8 << 10,
    CACHE_BLOCKS = WORKLOAD_CACHE_TOKENS / TOKENS_PER_BLOCK,
};

static const struct head_shape heads = {QUERY_HEADS, KEY_HEADS, HEAD_SIZE};

static const struct projection {
    uint32_t outputs, inputs;
    enum epilogue epilogue;
} projections[] = {
    {QKV_WIDTH, WIDTH, EPILOGUE_STORE},
    {WIDTH, WIDTH, EPILOGUE_STORE},
    {2 * HIDDEN, WIDTH, EPILOGUE_SWIGLU},
    {WIDTH, HIDDEN, EPILOGUE_STORE},
};

enum { MATRICES = LAYERS * COUNT_OF(projections) };

struct workload {
    struct backend *backend;
    struct matrix *matrices[MATRICES];
    struct kv_layer caches[LAYERS];
    size_t block_bytes; /* Of one layer. */
    float *in, *out;    /* [WORKLOAD_MAX_ROWS, HIDDEN] */
    uint32_t blocks[CACHE_BLOCKS];
    struct batch_row rows[WORKLOAD_MAX_ROWS];
    struct batch_run runs[WORKLOAD_MAX_ROWS];
};

static struct measurement create_matrices(struct workload *workload, enum number_type type,
                                          enum matrix_format format)
{
    struct backend *backend = workload->backend;
    void *numbers = made_up_numbers(backend, type, 2 * HIDDEN * WIDTH, 0.05F);
    struct measurement filling = {.seconds = -clock_seconds()};
    for (size_t i = 0; i < MATRICES; i++) {
        const struct projection *projection = &projections[i % COUNT_OF(projections)];
        const struct matrix_shape shape = {projection->outputs, projection->inputs, projection->outputs, type,
                                           .format = format};
        workload->matrices[i] = made_up_matrix(backend, shape, numbers);
        filling.bytes += (double)number_bytes(type) * shape.outputs * shape.inputs;
    }
    filling.seconds += clock_seconds();
    backend->ops->release(backend, numbers);
    return filling;
}

/* The sequences share out the cache's blocks. */
static struct batch batch_for(struct workload *workload, struct attention_load load)
{
    struct batch batch = {
        .rows = workload->rows,
        .runs = workload->runs,
        .position_limit = load.context,
        .tables = {.blocks = workload->blocks, .block_stride = CACHE_BLOCKS / load.sequences}};
    for (uint32_t slot = 0; slot < load.sequences; slot++)
        for (uint32_t row = 0; row < load.rows; row++) {
            if (row % RUN_MAX_ROWS == 0)
                workload->runs[batch.run_count++] =
                    (struct batch_run){batch.row_count, MIN(load.rows - row, RUN_MAX_ROWS)};
            workload->rows[batch.row_count++] = (struct batch_row){slot, load.context - load.rows + row};
        }
    return batch;
}

static void fill_cache(struct workload *workload, struct kv_layer cache)
{
    struct backend *backend = workload->backend;
    for (uint32_t end = WORKLOAD_MAX_ROWS; end <= WORKLOAD_CACHE_TOKENS; end += WORKLOAD_MAX_ROWS) {
        const struct store_kv_args store = {
            .queries = workload->out,
            .qkv = workload->in,
            .cache = cache,
            .heads = heads,
            .batch = batch_for(workload, (struct attention_load){1, WORKLOAD_MAX_ROWS, end})};
        backend->ops->store_kv(backend, &store);
    }
}

/* As in a worker, a block holds all layers, and its stride is no large power of two. */
static void create_caches(struct workload *workload)
{
    struct backend *backend = workload->backend;
    struct error err;
    workload->block_bytes = backend->ops->kv_block_bytes(backend, heads, &err);
    const size_t stride_bytes = LAYERS * workload->block_bytes + BLOCK_GAP_BYTES;
    char *blocks = allocate_or_stop(backend, CACHE_BLOCKS * stride_bytes);
    for (uint32_t i = 0; i < CACHE_BLOCKS; i++) workload->blocks[i] = i;
    for (size_t layer = 0; layer < LAYERS; layer++) {
        workload->caches[layer] = (struct kv_layer){blocks + layer * workload->block_bytes, stride_bytes};
        fill_cache(workload, workload->caches[layer]);
    }
}

struct workload *workload_create(struct backend *backend, enum number_type type, enum matrix_format format,
                                 struct measurement *filling)
{
    const struct backend_demand demand = {.rows = WORKLOAD_MAX_ROWS,
                                          .matmul_inputs = HIDDEN,
                                          .matmul_outputs = 2 * HIDDEN,
                                          .query_heads = QUERY_HEADS,
                                          .head_size = HEAD_SIZE,
                                          .context_tokens = WORKLOAD_CACHE_TOKENS};
    struct error err;
    CHECK(backend->ops->reserve(backend, &demand, &err));
    struct workload *workload = NEW(struct workload);
    workload->backend = backend;
    workload->in = made_up_numbers(backend, NUMBER_F32, WORKLOAD_MAX_ROWS * HIDDEN, 1);
    workload->out = made_up_numbers(backend, NUMBER_F32, WORKLOAD_MAX_ROWS * HIDDEN, 1);
    *filling = create_matrices(workload, type, format);
    create_caches(workload);
    return workload;
}

void workload_destroy(struct workload *workload)
{
    struct backend *backend = workload->backend;
    for (size_t i = 0; i < MATRICES; i++) backend->ops->matrix_destroy(backend, workload->matrices[i]);
    backend->ops->release(backend, workload->caches[0].blocks);
    backend->ops->release(backend, workload->in);
    backend->ops->release(backend, workload->out);
    free(workload);
}

struct measurement workload_multiply(struct workload *workload, uint32_t rows)
{
    struct measurement result = {.seconds = -clock_seconds()};
    for (size_t i = 0; i < MATRICES; i++) {
        const struct matrix *weights = workload->matrices[i];
        const struct matmul_args matmul = {.out = workload->out,
                                           .out_stride = MIN(weights->shape.outputs, HIDDEN),
                                           .in = workload->in,
                                           .weights = weights,
                                           .rows = rows,
                                           .epilogue = projections[i % COUNT_OF(projections)].epilogue};
        workload->backend->ops->matmul(workload->backend, &matmul);
        result.bytes += (double)weights->panel_bytes * weights->shape.outputs / PANEL_OUTPUTS;
        result.flops += 2.0 * rows * weights->shape.outputs * weights->shape.inputs;
    }
    result.seconds += clock_seconds();
    return result;
}

struct measurement workload_attend(struct workload *workload, struct attention_load load)
{
    struct attention_args attention = {.out = workload->out,
                                       .out_stride = WIDTH,
                                       .queries = workload->in,
                                       .heads = heads,
                                       .scale = 0.125F,
                                       .batch = batch_for(workload, load)};
    const double start = clock_seconds();
    for (size_t layer = 0; layer < LAYERS; layer++) {
        attention.cache = workload->caches[layer];
        workload->backend->ops->attention(workload->backend, &attention);
    }
    const double mean_keys = load.context - (load.rows - 1) / 2.0;
    return (struct measurement){.seconds = clock_seconds() - start,
                                .bytes = (double)workload->block_bytes / TOKENS_PER_BLOCK * LAYERS *
                                         load.sequences * load.context,
                                .flops = 4 * mean_keys * WIDTH * LAYERS * attention.batch.row_count};
}
