/* What adapters add to a layer's four matmuls. Each timing goes round several layers' factors, so that they
 * come from memory. */
#include <stdio.h>

#include "common/memory.h"
#include "kernels/math/lora.h"
#include "tests/bench/gpu/bench.h"
#include "tests/unit/worker/llama_spec.h"

enum {
    RANK = 16,
    ADAPTERS = 4,
    MATRICES = 4,
    MOST_LAYERS = 32,
    TERMS = MOST_LAYERS * MATRICES * MAX_LORA_PARTS
};

struct adapter_tables {
    const struct lora_term *adapters[ADAPTERS + 1];
    struct lora_term terms[ADAPTERS][TERMS];
};

struct adapted_layers {
    const struct bench *bench;
    struct lora_args matrices[MATRICES];
    uint32_t layers, rows;
    /* In device memory. The factors are zeros, which take as long as any. */
    struct adapter_tables *tables;
    float *factors, *sums;
    void *in, *out;
    uint32_t *places;
};

static void shape_matrices(struct lora_args *matrices, const struct llama_sizes *model)
{
    const uint32_t queries = model->heads.queries * model->heads.size,
                   keys = model->heads.keys * model->heads.size;
    const uint32_t hidden = model->hidden, inner = model->intermediate;
    matrices[0] =
        (struct lora_args){.inputs = hidden, .part_count = 3, .part_outputs = {queries, keys, keys}};
    matrices[1] = (struct lora_args){.inputs = queries, .part_count = 1, .part_outputs = {hidden}};
    matrices[2] = (struct lora_args){.epilogue = EPILOGUE_SWIGLU,
                                     .inputs = hidden,
                                     .part_count = 2,
                                     .part_outputs = {inner, inner},
                                     .interleaved = true};
    matrices[3] = (struct lora_args){.inputs = inner, .part_count = 1, .part_outputs = {hidden}};
}

static size_t layer_floats(const struct lora_args *matrices)
{
    size_t floats = 0;
    for (const struct lora_args *each = matrices; each < matrices + MATRICES; each++)
        floats += (size_t)RANK * (each->part_count * each->inputs + lora_outputs(each));
    return floats;
}

static void upload_tables(const struct adapted_layers *all)
{
    struct adapter_tables *tables = NEW(struct adapter_tables);
    const float *next = all->factors;
    for (size_t adapter = 0; adapter < ADAPTERS; adapter++) {
        tables->adapters[adapter + 1] = all->tables->terms[adapter];
        for (size_t i = 0; i < (size_t)all->layers * MATRICES; i++) {
            const struct lora_args *matrix = &all->matrices[i % MATRICES];
            for (size_t part = 0; part < matrix->part_count; part++) {
                const float *b = next + (size_t)RANK * matrix->inputs;
                tables->terms[adapter][i * MAX_LORA_PARTS + part] = (struct lora_term){next, b, RANK, 2};
                next = b + (size_t)RANK * matrix->part_outputs[part];
            }
        }
    }
    bench_upload(all->bench, all->tables, tables, sizeof *tables);
    free(tables);
}

static void prepare(struct adapted_layers *all, uint32_t rows)
{
    const struct bench *bench = all->bench;
    shape_matrices(all->matrices, bench->size->model);
    const size_t layer_bytes = sizeof(float) * layer_floats(all->matrices);
    size_t widest = 0;
    for (size_t i = 0; i < MATRICES; i++)
        widest = MAX(widest, MAX(all->matrices[i].inputs, lora_outputs(&all->matrices[i])));
    all->layers = (uint32_t)MIN(DIVIDE_UP(bench->size->uncached_bytes, layer_bytes), MOST_LAYERS);
    all->tables = bench_allocate(bench, sizeof *all->tables);
    all->factors = bench_allocate(bench, layer_bytes * all->layers * ADAPTERS);
    all->sums = bench_allocate(bench, sizeof(float) * rows * widest);
    all->in = bench_upload_random(bench, 0, rows * widest);
    all->out = bench_allocate(bench, sizeof(uint16_t) * rows * widest);
    all->places = bench_allocate(bench, rows * sizeof *all->places);
    upload_tables(all);
    struct error err;
    const struct backend_demand demand = {.lora_rows = rows, .lora_rank = RANK};
    require_success(bench->backend->ops->reserve(bench->backend, &demand, &err), &err);
}

static void run_layers(void *context)
{
    const struct adapted_layers *all = context;
    for (uint32_t i = 0; i < all->layers * MATRICES; i++) {
        struct lora_args args = all->matrices[i % MATRICES];
        args.sums = all->sums, args.out = all->out, args.in = all->in;
        args.sums_stride = args.out_stride = lora_outputs(&args);
        args.rows = all->rows;
        args.places = all->places;
        args.adapters = all->tables->adapters;
        args.first_term = i * MAX_LORA_PARTS;
        cuda_lora(all->bench->backend, &args);
    }
}

/* The rows take that many adapters in turn. */
static double layer_microseconds(struct adapted_layers *all, uint32_t adapters)
{
    uint32_t *places = NEW_ARRAY(uint32_t, all->rows);
    for (uint32_t row = 0; row < all->rows; row++) places[row] = 1 + row % adapters;
    bench_upload(all->bench, all->places, places, all->rows * sizeof *places);
    free(places);
    return 1e6 * best_seconds(all->bench, run_layers, all) / all->layers;
}

void bench_adapters(const struct bench *bench)
{
    struct adapted_layers all = {.bench = bench};
    prepare(&all, bench->size->prompt_tokens);
    for (const uint32_t *rows = bench->size->row_counts; *rows; rows++) {
        all.rows = *rows;
        const double one = layer_microseconds(&all, 1), four = layer_microseconds(&all, ADAPTERS);
        printf(
            "{\"check\": \"a layer's adapters of rank %d, %u rows\", \"one_us\": %.1f, \"four_us\": %.1f}\n",
            RANK, all.rows, one, four);
    }
    void *const memory[] = {all.tables, all.factors, all.sums, all.in, all.out, all.places};
    for (size_t i = 0; i < COUNT_OF(memory); i++) bench->backend->ops->release(bench->backend, memory[i]);
}
