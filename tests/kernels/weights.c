#include "tests/kernels/weights.h"

#include "kernels/math/numbers.h"
#include "tests/kernels/batches.h"
#include "tests/kernels/picks.h"
#include "tests/kernels/products.h"

/* ---- Random weights */

static const struct code_traits {
    float spread;        /* About the greatest of the usual values. */
    int free_scale_bits; /* Of bf16's 8 significant bits, those that a value leaves to its scale. */
} code_traits[] = {[CODE_INT8] = {192, 1}, [CODE_INT4] = {12, 4}, [CODE_FP8] = {256, 4}, [CODE_FP4] = {6, 6}};

/* Near `size`, within a factor of 2 or 3. */
static float random_scale(struct trial *trial, const struct coding *coding, enum grain grain, float size)
{
    static const int type_bits[] = {[SCALE_F32] = 24, [SCALE_BF16] = 8, [SCALE_F16] = 11, [SCALE_E8M0] = 1};
    int bits = type_bits[coding->scale];
    if (grain == GRAIN_EXACT) bits = MIN(bits, code_traits[coding->code].free_scale_bits);
    const uint32_t leading = 1U << (bits - 1), significand = leading + random_below(trial, leading);
    float scale = ldexpf((float)significand, ilogbf(size) - bits + (int)random_below(trial, 3));
    if (coding->scale == SCALE_E8M0) return scale;
    if (coding->scale == SCALE_F16) scale = number_rounded(NUMBER_F16, scale); /* It may be subnormal. */
    const uint32_t kind = random_below(trial, 32);
    return kind == 0 && grain == GRAIN_ROUGH ? 0 : kind < 8 ? -scale : scale;
}

static uint8_t random_zero(struct trial *trial, enum code_type type)
{
    static const uint8_t edges[] = {0, 1, 8, 15, 127, 128, 255};
    const uint32_t kind = random_below(trial, 2 * COUNT_OF(edges));
    return (uint8_t)((kind < COUNT_OF(edges) ? edges[kind] : random_word(trial)) % (1U << code_bits(type)));
}

/* The first codes of a matrix count through all values. */
static uint32_t random_code(struct trial *trial, enum code_type type, size_t serial)
{
    const uint32_t values = 1U << code_bits(type);
    const uint32_t code = serial < values ? (uint32_t)serial : random_below(trial, values);
    return type == CODE_FP8 && (code & ~FP8_SIGN_BIT) == FP8_NAN_BITS ? code - 1 : code;
}

static void draw_record(struct trial *trial, const struct weights *weights, size_t output, enum grain grain,
                        float size)
{
    const struct coding *coding = &weights->shape.coding;
    const uint32_t inputs = weights->shape.inputs;
    const struct record_layout layout = record_layout_for(coding, inputs);
    uint8_t *record = memset(weights_output(weights, output), 0xff, layout.bytes);
    for (size_t group = 0; group < layout.groups; group++) {
        const float scale = random_scale(trial, coding, grain, size / code_traits[coding->code].spread);
        memcpy(record + group * sizeof scale, &scale, sizeof scale);
        if (coding->has_zeros) record[layout.zeros_offset + group] = random_zero(trial, coding->code);
    }
    for (uint32_t i = 0; i < inputs; i++)
        code_write(record + layout.codes_offset, coding->code, i,
                   random_code(trial, coding->code, output * inputs + i));
}

static void draw_numbers(struct trial *trial, const struct weights *weights, size_t output, enum grain grain,
                         float size)
{
    float block_size = 0;
    for (uint32_t i = 0; i < weights->shape.inputs; i++) {
        if (i % CODE_BLOCK_INPUTS == 0) block_size = size * (float)random_below(trial, 16) / 16;
        float number = 0; /* A sum, so that it is bell-shaped as real weights are. */
        for (int term = 0; term < 3; term++) number += random_float(trial, block_size);
        number_write(weights_output(weights, output), weights->shape.type, i,
                     grain == GRAIN_EXACT ? bf16_operand(number) : number);
    }
}

static uint32_t *draw_orders(struct trial *trial, const struct matrix_shape *shape)
{
    const size_t experts = MAX(shape->experts, 1);
    uint32_t *orders = TRIAL_ARRAY(trial, uint32_t, experts * shape->inputs);
    for (size_t expert = 0; expert < experts; expert++) {
        const uint32_t *shuffled = random_permutation(trial, shape->inputs);
        for (uint32_t i = 0; i < shape->inputs; i++)
            orders[expert * shape->inputs + i] = shape->coding.reordered ? shuffled[i] : i;
    }
    return orders;
}

struct weights weights_random(struct trial *trial, struct matrix_shape shape, enum grain grain)
{
    struct weights weights = {.shape = shape, .orders = draw_orders(trial, &shape)};
    const size_t count = weights_output_count(&weights);
    weights.outputs = arena_allocate(&trial->arena, count, matrix_output_bytes(&shape));
    for (size_t output = 0; output < count; output++) {
        const bool stands_out = grain == GRAIN_ROUGH && output % 7 == 6;
        const float size =
            ldexpf(2 / sqrtf((float)shape.inputs), stands_out ? (int)random_below(trial, 25) - 14 : 0);
        (shape.format == MATRIX_CODED ? draw_record : draw_numbers)(trial, &weights, output, grain, size);
    }
    return weights;
}

/* ---- Views */

struct weights weights_share(struct trial *trial, const struct weights *all, uint32_t first, uint32_t count)
{
    const size_t output_bytes = matrix_output_bytes(&all->shape);
    struct weights share = *all;
    share.shape.outputs = count;
    share.outputs = arena_allocate(&trial->arena, weights_output_count(&share), output_bytes);
    for (size_t expert = 0; expert < MAX(all->shape.experts, 1); expert++)
        memcpy(weights_output(&share, expert * count),
               weights_output(all, expert * all->shape.outputs + first), count * output_bytes);
    return share;
}

float *weights_as_given(struct trial *trial, const struct weights *weights)
{
    const struct matrix_shape *shape = &weights->shape;
    const struct coding coding = matrix_coding(shape);
    const struct record_layout layout = record_layout_for(&coding, shape->inputs);
    float *floats = TRIAL_ARRAY(trial, float, weights_output_count(weights) * shape->inputs);
    for (size_t output = 0; output < weights_output_count(weights); output++) {
        const uint8_t *bytes = weights_output(weights, output);
        for (uint32_t i = 0; i < shape->inputs; i++)
            floats[output * shape->inputs + i] = shape->format == MATRIX_CODED
                                                     ? record_weight(bytes, &coding, layout, i)
                                                     : number_read(bytes, shape->type, i);
    }
    return floats;
}

/* An output's codes depend on no other output, so a stack's experts can be read as one table. */
float *weights_as_kept(struct trial *trial, const struct weights *weights)
{
    const uint32_t count = (uint32_t)weights_output_count(weights);
    struct weights table = *weights;
    table.shape.outputs = table.shape.whole_outputs = count;
    table.shape.experts = 0;
    table.shape.coding.reordered = false;

    uint32_t *tokens = TRIAL_ARRAY(trial, uint32_t, count);
    for (uint32_t i = 0; i < count; i++) tokens[i] = i;
    const struct sequence_tables tables = tables_create(trial, 1, count, 1);
    device_write(trial, tables.tokens, tokens, count * sizeof *tokens);
    const struct grid out =
        grid_create(trial, (struct grid){.rows = count, .width = table.shape.inputs}, NULL);
    const struct embed_args args = {
        .out = out.first,
        .out_stride = out.stride,
        .table = weights_upload(trial, &table),
        .batch = batch_create(trial, tables, &(struct piece){0, 0, count}, 1, (struct batch_style){0})};
    trial->backend->ops->embed(trial->backend, &args);
    return grid_read(trial, out);
}

/* ---- On the device */

static void reorder(struct trial *trial, struct matrix *matrix, const struct weights *weights,
                    uint32_t expert)
{
    if (!weights->shape.coding.reordered) return;
    uint32_t *order = chosen_rows(trial, weights->orders, weights->shape.inputs, &expert, 1);
    trial->backend->ops->matrix_reorder(trial->backend, matrix, expert, order);
    memset(order, 0xff, weights->shape.inputs * sizeof *order); /* The caller may reuse it at once. */
}

/* Backwards, so that an expert that spills into the next is noticed. An order may come first or last. */
void weights_refill(struct trial *trial, struct matrix *matrix, const struct weights *weights)
{
    const struct matrix_shape *shape = &weights->shape;
    for (uint32_t expert = MAX(shape->experts, 1); expert-- > 0;) {
        if (expert % 2) reorder(trial, matrix, weights, expert);
        device_fill(trial, matrix, shape, expert, weights_output(weights, (size_t)expert * shape->outputs));
        if (expert % 2 == 0) reorder(trial, matrix, weights, expert);
    }
}

struct matrix *weights_upload(struct trial *trial, const struct weights *weights)
{
    struct matrix *matrix = device_empty_matrix(trial, &weights->shape);
    weights_refill(trial, matrix, weights);
    return matrix;
}

struct multiplication multiplication_create(struct trial *trial, struct weights weights, uint32_t rows,
                                            uint32_t top_k)
{
    const struct matrix_shape *shape = &weights.shape;
    struct backend_demand demand = {.rows = rows};
    struct multiplication job = {.weights = weights};
    if (shape->experts) {
        demand.picks = rows * top_k, demand.experts = shape->experts;
        demand.expert_inputs = shape->inputs, demand.expert_outputs = shape->outputs;
        job.picks = picks_random(trial, rows, top_k, shape->experts);
    } else {
        demand.matmul_inputs = shape->inputs, demand.matmul_outputs = shape->outputs;
        job.picks = (struct picks){TRIAL_ARRAY(trial, uint32_t, rows), TRIAL_ARRAY(trial, float, rows),
                                   .rows = rows, .top_k = 1};
    }
    device_demand(trial, demand);
    job.matrix = weights_upload(trial, &weights);
    return job;
}

static void launch(struct trial *trial, const struct multiplication *job, struct grid out)
{
    const struct matrix_shape *shape = &job->weights.shape;
    const size_t in_rows = (size_t)job->picks.rows * (job->in_by_pick ? job->picks.top_k : 1);
    const void *in = device_operands(trial, job->in, in_rows * shape->inputs);
    const float *bias =
        job->bias ? device_floats(trial, job->bias, weights_output_count(&job->weights)) : NULL;
    struct backend *backend = trial->backend;
    if (shape->experts == 0) {
        backend->ops->matmul(backend, &(struct matmul_args){out.first, out.stride, in, job->matrix, bias,
                                                            job->picks.rows, job->epilogue});
        return;
    }
    const struct picks picks = picks_upload(trial, &job->picks, shape->experts);
    backend->ops->grouped_matmul(backend,
                                 &(struct grouped_matmul_args){out.first, out.stride, in, job->in_by_pick,
                                                               job->matrix, bias, picks, job->epilogue});
}

float *multiplication_run(struct trial *trial, const struct multiplication *job)
{
    const struct grid shape = {product_type(trial, job->epilogue), job->picks.rows * job->picks.top_k,
                               product_columns(job->epilogue, job->weights.shape.outputs),
                               .margin = random_below(trial, 4)};
    const struct grid out = grid_create(trial, shape, NULL);
    launch(trial, job, out);
    float *results = grid_read(trial, out);
    for (size_t i = 0; i < (size_t)out.rows * out.width; i++) {
        if (job->picks.experts[i / out.width] != EXPERT_NONE) continue;
        REQUIRE(trial, isnan(results[i]));
        results[i] = 0;
    }
    return results;
}
