/* A layer's experts in published shapes, operation by operation. Each goes round several routings, so that
 * even one row's weights come from memory. */
#include <stdio.h>

#include "common/memory.h"
#include "kernels/cuda/self_test.h"
#include "tests/bench/gpu/bench.h"
#include "tests/unit/worker/llama_spec.h"

struct mixture {
    const char *name;
    uint32_t hidden, width, experts, top_k;
    enum epilogue gate;
};

static const struct mixture MIXTURES[] = {
    {"Qwen3-30B-A3B", 2048, 768, 128, 8, EPILOGUE_SWIGLU},
    {"gpt-oss-20b", 2880, 2880, 32, 4, EPILOGUE_CLAMPED_SWIGLU},
    {"Mixtral-8x7B", 4096, 14336, 8, 2, EPILOGUE_SWIGLU},
    {"a tiny model", 64, 32, 4, 2, EPILOGUE_GEGLU},
};

enum { MOST_ROUNDS = 16 };

struct layer {
    const struct bench *bench;
    const struct mixture *shape;
    const struct weight_format *format;
    struct matrix *up, *down;
    uint32_t rows, rounds;
    struct picks picks[MOST_ROUNDS];
    struct batch_row *batch_rows; /* Zeros, so none is padding. */
    float *logits, *products, *combined, *residual;
    void *in, *gated, *normed;
    void (*operation)(const struct layer *, uint32_t round); /* The one being timed. */
};

/* ---- Setting up */

static struct matrix *create_stack(const struct layer *layer, uint32_t outputs, uint32_t inputs)
{
    struct backend *backend = layer->bench->backend;
    const struct matrix_shape shape = shape_in_format(
        (struct matrix_shape){outputs, inputs, outputs, .experts = layer->shape->experts}, layer->format);
    struct error err;
    struct matrix *stack = backend->ops->matrix_create(backend, &shape, &err);
    require_success(stack, &err);
    void *staged = self_test_weights(&shape, &(uint32_t){1});
    for (uint32_t expert = 0; expert < shape.experts; expert++)
        backend->ops->matrix_fill(backend, stack, expert, 0, outputs, staged);
    free(staged);
    return stack;
}

static float *upload_logits(const struct bench *bench, size_t count)
{
    float *staged = NEW_ARRAY(float, count), *logits = bench_allocate(bench, count * sizeof *logits);
    for (size_t i = 0; i < count; i++) staged[i] = random_normal(i);
    bench_upload(bench, logits, staged, count * sizeof *logits);
    free(staged);
    return logits;
}

static struct picks allocate_picks(const struct layer *layer, size_t count)
{
    uint32_t *words = bench_allocate(layer->bench, sizeof *words * (3 * count + layer->shape->experts + 1));
    return (struct picks){words, (float *)(words + count), words + 2 * count, words + 3 * count,
                          .top_k = layer->shape->top_k};
}

static void prepare(struct layer *layer, size_t rows)
{
    const struct bench *bench = layer->bench;
    const struct mixture *shape = layer->shape;
    const size_t picks = rows * shape->top_k,
                 row_bytes = (size_t)layer->format->bits * shape->top_k * shape->hidden * shape->width / 8;
    layer->rounds = (uint32_t)MIN(DIVIDE_UP(bench->size->uncached_bytes, row_bytes), MOST_ROUNDS);
    const struct backend_demand demand = {.picks = (uint32_t)picks,
                                          .expert_inputs = MAX(shape->hidden, shape->width)};
    struct error err;
    require_success(bench->backend->ops->reserve(bench->backend, &demand, &err), &err);
    layer->up = create_stack(layer, 2 * shape->width, shape->hidden);
    layer->down = create_stack(layer, shape->hidden, shape->width);
    for (uint32_t round = 0; round < layer->rounds; round++)
        layer->picks[round] = allocate_picks(layer, picks);
    layer->batch_rows = bench_allocate(bench, rows * sizeof *layer->batch_rows);
    layer->logits = upload_logits(bench, (rows + layer->rounds) * shape->experts);
    layer->in = bench_upload_random(bench, 0, rows * shape->hidden);
    layer->gated = bench_allocate(bench, sizeof(uint16_t) * picks * shape->width);
    layer->products = bench_allocate(bench, sizeof(float) * picks * shape->hidden);
    layer->combined = bench_allocate(bench, sizeof(float) * rows * shape->hidden);
    layer->residual = bench_allocate(bench, sizeof(float) * rows * shape->hidden);
    layer->normed = bench_allocate(bench, sizeof(uint16_t) * rows * shape->hidden);
}

static void clear_away(const struct layer *layer)
{
    struct backend *backend = layer->bench->backend;
    void *const memory[] = {layer->batch_rows, layer->logits,   layer->in,       layer->gated,
                            layer->products,   layer->combined, layer->residual, layer->normed};
    for (size_t i = 0; i < COUNT_OF(memory); i++) backend->ops->release(backend, memory[i]);
    for (uint32_t round = 0; round < layer->rounds; round++)
        backend->ops->release(backend, layer->picks[round].experts);
    backend->ops->matrix_destroy(backend, layer->up);
    backend->ops->matrix_destroy(backend, layer->down);
}

/* ---- The operations */

static void route(const struct layer *layer, uint32_t round)
{
    const struct mixture *shape = layer->shape;
    const struct route_args args = {
        .picks = layer->picks[round],
        .logits = layer->logits + (size_t)round * shape->experts,
        .routing = {shape->experts, shape->top_k, SCORING_SOFTMAX, .normalises = true, .scale = 1},
        .rows = layer->batch_rows};
    cuda_route(layer->bench->backend, &args);
}

static void multiply_up(const struct layer *layer, uint32_t round)
{
    const struct grouped_matmul_args args = {
        layer->gated,         layer->shape->width,          layer->in,
        .weights = layer->up, .picks = layer->picks[round], .epilogue = layer->shape->gate};
    cuda_grouped_matmul(layer->bench->backend, &args);
}

static void multiply_down(const struct layer *layer, uint32_t round)
{
    const struct grouped_matmul_args args = {layer->products,        layer->shape->hidden,
                                             layer->gated,           .in_by_pick = true,
                                             .weights = layer->down, .picks = layer->picks[round]};
    cuda_grouped_matmul(layer->bench->backend, &args);
}

static void combine(const struct layer *layer, uint32_t round)
{
    const uint32_t width = layer->shape->hidden;
    cuda_combine(layer->bench->backend,
                 &(struct combine_args){layer->combined, width, layer->products, width, layer->picks[round]});
}

/* As a shared expert's output is added. */
static void add(const struct layer *layer, uint32_t round)
{
    const uint32_t width = layer->shape->hidden;
    (void)round;
    cuda_pointwise(layer->bench->backend,
                   &(struct pointwise_args){layer->combined, layer->combined, layer->products, width, width,
                                            width, layer->rows, width, POINTWISE_ADD, 1});
}

static void add_and_norm(const struct layer *layer, uint32_t round)
{
    const uint32_t width = layer->shape->hidden;
    (void)round;
    const struct norm_args args = {layer->normed,
                                   width,
                                   .in = layer->combined,
                                   .in_stride = width,
                                   .residual = layer->residual,
                                   .in_factor = 1,
                                   .weight = layer->products,
                                   .rows = layer->rows,
                                   .width = width,
                                   .epsilon = 1e-5F};
    cuda_norm(layer->bench->backend, &args);
}

/* ---- Timing */

static void run_rounds(void *context)
{
    const struct layer *layer = context;
    for (uint32_t round = 0; round < layer->rounds; round++) layer->operation(layer, round);
}

static double print_seconds(struct layer *layer, const char *name,
                            void (*operation)(const struct layer *, uint32_t))
{
    layer->operation = operation;
    const double seconds = best_seconds(layer->bench, run_rounds, layer) / layer->rounds;
    printf(", \"%s_us\": %.1f", name, seconds * 1e6);
    return seconds;
}

static double mean_picked_experts(const struct layer *layer)
{
    uint32_t starts[MAX_EXPERTS + 1], picked = 0;
    for (uint32_t round = 0; round < layer->rounds; round++) {
        bench_download(layer->bench, starts, layer->picks[round].starts,
                       sizeof *starts * (layer->shape->experts + 1));
        for (uint32_t expert = 0; expert < layer->shape->experts; expert++)
            picked += starts[expert + 1] > starts[expert];
    }
    return (double)picked / layer->rounds;
}

/* The two rates are those of the grouped matmuls, and count the picked experts alone. */
static void measure(struct layer *layer)
{
    const struct mixture *shape = layer->shape;
    for (uint32_t round = 0; round < layer->rounds; round++) layer->picks[round].rows = layer->rows;
    printf("{\"check\": \"experts of %s", shape->name);
    if (layer->format != WEIGHT_FORMATS) printf(" in %s", layer->format->name);
    printf(", %u rows\"", layer->rows);
    print_seconds(layer, "route", route);
    double seconds = print_seconds(layer, "up", multiply_up);
    seconds += print_seconds(layer, "down", multiply_down);
    printf(", \"down_us_without_wgmma\": %.1f",
           best_seconds_without_wgmma(layer->bench, run_rounds, layer) / layer->rounds * 1e6);
    print_seconds(layer, "combine", combine);
    print_seconds(layer, "add", add);
    print_seconds(layer, "norm", add_and_norm);
    const double weights = 3.0 * shape->hidden * shape->width, picked = mean_picked_experts(layer);
    printf(", \"picked\": %.1f, \"memory_share\": %.3f, \"tflops\": %.1f}\n", picked,
           layer->format->bits / 8 * weights * picked / seconds / layer->bench->limits.bytes_per_second,
           2e-12 * weights * layer->rows * shape->top_k / seconds);
}

void bench_experts(const struct bench *bench, const struct weight_format *format)
{
    const uint32_t hidden = bench->size->model->hidden;
    for (const struct mixture *shape = MIXTURES; shape < MIXTURES + COUNT_OF(MIXTURES); shape++) {
        if (shape->hidden > hidden || 2 * shape->hidden < hidden) continue;
        struct layer layer = {.bench = bench, .shape = shape, .format = format};
        prepare(&layer, bench->size->prompt_tokens);
        for (const uint32_t *rows = bench->size->row_counts; *rows; rows++) {
            layer.rows = *rows;
            measure(&layer);
        }
        clear_away(&layer);
    }
}
