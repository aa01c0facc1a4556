/* The CPU's three arithmetics in scalar C. The kernels must give exactly these bits, at the edges too. */
#include <float.h>

#include "kernels/math/numbers.h"
#include "tests/kernels/cpu/suite.h"
#include "tests/kernels/weights.h"

/* ---- The definitions */

static float chain(const float *weights, const float *in, uint32_t count, enum activations activations)
{
    float sum = 0;
    for (uint32_t i = 0; i < count; i++)
        sum = activations == ACTIVATIONS_F32 ? fmaf(weights[i], in[i], sum)
                                             : fmaf(bf16_operand(weights[i]), bf16_operand(in[i]), sum);
    return sum;
}

/* A block's weights are its integers times its scale. */
struct block {
    int32_t integers[CODE_BLOCK_INPUTS];
    float scale;
};

static float add_block(float sum, const struct block *block, const float *in, uint32_t count)
{
    float greatest = 0;
    for (uint32_t i = 0; i < count; i++) {
        if (!isfinite(in[i])) return NAN;
        greatest = fmaxf(greatest, fabsf(in[i]));
    }
    int32_t total = 0;
    for (uint32_t i = 0; i < count && greatest > 127 * FLT_MIN; i++)
        total += block->integers[i] * (int32_t)rintf(in[i] * (127 / greatest));
    return fmaf((float)total, block->scale * (greatest / 127), sum);
}

static float sum_of_blocks(const struct block *blocks, const float *in, uint32_t count)
{
    float sum = 0;
    for (uint32_t first = 0; first < count; first += CODE_BLOCK_INPUTS)
        sum = add_block(sum, blocks++, in + first, MIN(count - first, CODE_BLOCK_INPUTS));
    return sum;
}

static bool takes_bytes(const struct matrix_shape *shape, enum activations activations)
{
    if (shape->format == MATRIX_DRAFT) return true;
    return activations == ACTIVATIONS_INT8 && shape->format != MATRIX_PLAIN &&
           matrix_coding(shape).code != CODE_FP8;
}

static struct block block_of_record(const uint8_t *record, const struct matrix_shape *shape, uint32_t first,
                                    uint32_t count)
{
    const struct coding *coding = &shape->coding;
    const struct record_layout layout = record_layout_for(coding, shape->inputs);
    const uint32_t group = first / coding->group_inputs;
    const float factor = coding->code == CODE_FP4 ? 2 : 1;
    struct block block = {.scale = record_scale(record, group) / factor};
    for (uint32_t i = 0; i < count; i++) {
        const uint32_t code = code_read(record + layout.codes_offset, coding->code, first + i);
        block.integers[i] = (int32_t)(code_value(coding->code, code) * factor) -
                            (int32_t)record_zero(record, coding, layout, group);
    }
    return block;
}

/* Finds the bf16 scale that the back end chose, up to a power of two and a sign, which change no product. */
static struct block block_of_rounded(struct trial *trial, const float *weights, uint32_t count,
                                     uint32_t levels)
{
    float greatest = 0;
    for (uint32_t i = 0; i < count; i++) greatest = fmaxf(greatest, fabsf(weights[i]));
    if (greatest == 0) return (struct block){.scale = 0};
    for (uint32_t level = levels; level > 0; level--) {
        struct block block = {.scale = number_rounded(NUMBER_BF16, greatest / (float)level)};
        bool fits = true;
        for (uint32_t i = 0; i < count && fits; i++) {
            block.integers[i] = (int32_t)rintf(weights[i] / block.scale);
            fits = (float)block.integers[i] * block.scale == weights[i];
        }
        if (fits) return block;
    }
    trial_fail(trial, "a group's weights are not codes times a bf16 scale");
}

static const struct block *blocks_of(struct trial *trial, const struct weights *weights, size_t output,
                                     const float *floats)
{
    const struct matrix_shape *shape = &weights->shape;
    struct block *blocks = TRIAL_ARRAY(trial, struct block, DIVIDE_UP(shape->inputs, CODE_BLOCK_INPUTS));
    for (uint32_t first = 0; first < shape->inputs; first += CODE_BLOCK_INPUTS) {
        const uint32_t count = MIN(shape->inputs - first, CODE_BLOCK_INPUTS);
        blocks[first / CODE_BLOCK_INPUTS] =
            shape->format == MATRIX_CODED
                ? block_of_record(weights_output(weights, output), shape, first, count)
                : block_of_rounded(trial, floats + first, count, usual_zero(matrix_coding(shape).code));
    }
    return blocks;
}

/* ---- Numbers that a back end rounds to codes */

struct reading {
    const struct weights *weights;
    float *floats;
};

static void read_back(struct trial *trial, const void *argument)
{
    const struct reading *reading = argument;
    const struct matrix_shape *shape = &reading->weights->shape;
    memcpy(reading->floats, weights_as_kept(trial, reading->weights),
           sizeof(float) * shape->outputs * shape->inputs);
}

/* The codes are the same in every arithmetic, and that of f32 gives their weights unrounded. */
static const float *exact_weights(struct trial *trial, const struct weights *weights)
{
    const struct matrix_shape *shape = &weights->shape;
    if (shape->format == MATRIX_PLAIN || shape->format == MATRIX_CODED)
        return weights_as_given(trial, weights);
    const struct reading reading = {weights,
                                    TRIAL_ARRAY(trial, float, (size_t)shape->outputs * shape->inputs)};
    struct trial inner = {.backend = cpu_backend_create(&(struct cpu_options){.threads = 1}, &trial->reason)};
    REQUIRE(trial, inner.backend);
    trial_run(&inner, &(struct kernel_case){.name = "weights", .run = read_back, .shape = &reading});
    inner.backend->ops->destroy(inner.backend);
    trial_release(&inner);
    if (inner.verdict != VERDICT_PASSED) trial_fail(trial, "%s", inner.reason.message);
    return reading.floats;
}

/* ---- Edges */

enum edge {
    EDGE_NONE,
    EDGE_ZERO,
    EDGE_ONES, /* With the greatest codes, these three fill any sum of 16 bits. */
    EDGE_MINUS_ONES,
    EDGE_PAIRED_SIGNS,
    EDGE_LEAST_OPERAND,
    EDGE_SUBNORMAL,
    EDGE_LEAST_BYTE,
    EDGE_BF16_TIES,
    EDGE_BYTE_TIES,
    EDGE_ANY_SIZE,
    EDGE_HUGE,
    FINITE_EDGES, /* Weights have only those above. */
    EDGE_GREATEST = FINITE_EDGES,
    EDGE_ONE_NAN,
    EDGE_ONE_INFINITY,
    EDGES,
};

static float edge_number(struct trial *trial, enum edge edge, uint32_t i, bool is_chosen)
{
    const float any = random_float(trial, 1);
    switch (edge) {
    case EDGE_ZERO: return any * 0;
    case EDGE_ONES: return 1;
    case EDGE_MINUS_ONES: return -1;
    case EDGE_PAIRED_SIGNS: return i / 2 % 2 ? -1 : 1;
    case EDGE_LEAST_OPERAND:
        return copysignf(0x1p-56F + random_float(trial, i % 2 ? 0x1p-56F : 0x1p-63F), any);
    case EDGE_SUBNORMAL: return any * FLT_MIN;
    case EDGE_LEAST_BYTE:
        return (i % CODE_BLOCK_INPUTS == 0 ? (i % 64 ? 128.0F : 127.0F) : any * 127) * FLT_MIN;
    case EDGE_BF16_TIES: return float_from_bits((float_to_bits(any) & 0xffff0000) | 0x8000);
    case EDGE_BYTE_TIES: return i % 8 == 0 ? 127 : floorf(any * 126) + 0.5F;
    case EDGE_ANY_SIZE: return ldexpf(any, (int)random_below(trial, 100) - 80);
    case EDGE_HUGE: return any * 0x1p100F;
    case EDGE_GREATEST: return is_chosen ? FLT_MAX : any;
    case EDGE_ONE_NAN: return is_chosen ? float_from_bits(FLOAT_INFINITY_BITS + 1) : any;
    case EDGE_ONE_INFINITY: return is_chosen ? -INFINITY : any;
    default: return any;
    }
}

static float *edge_rows(struct trial *trial, uint32_t rows, uint32_t inputs)
{
    float *in = TRIAL_ARRAY(trial, float, (size_t)rows *inputs);
    for (size_t row = 0; row < rows; row++) {
        const uint32_t chosen = random_below(trial, inputs);
        for (uint32_t i = 0; i < inputs; i++)
            in[row * inputs + i] = edge_number(trial, row % EDGES, i, i == chosen);
    }
    return in;
}

/* The first outputs have the greatest codes with the least zeros, or the reverse. The next have the least and
 * great scales, and some that put weights about the least operand. */
static void set_edge_records(const struct weights *weights)
{
    static const uint32_t extremes[][2] = {
        [CODE_INT8] = {0, 255}, [CODE_INT4] = {0, 15}, [CODE_FP8] = {0xfe, 0x7e}, [CODE_FP4] = {0xf, 0x7}};
    static const float wide_scales[] = {0x1p-127F, 0x1p-126F, 0x1p-62F, 0x1p-58F, 0x1p-56F, 0x1p100F};
    static const float f16_scales[COUNT_OF(wide_scales)] = {0x1p-24F,  0x3ffp-24F, 0x1p-14F,
                                                            -0x1p-24F, -65504,     65504};
    const struct coding *coding = &weights->shape.coding;
    const struct record_layout layout = record_layout_for(coding, weights->shape.inputs);
    for (size_t side = 0; side < 2; side++) {
        uint8_t *record = weights_output(weights, side);
        for (uint32_t i = 0; i < weights->shape.inputs; i++)
            code_write(record + layout.codes_offset, coding->code, i, extremes[coding->code][side]);
        if (coding->has_zeros)
            memset(record + layout.zeros_offset, (int)extremes[coding->code][!side], layout.groups);
    }
    for (size_t i = 0; i < COUNT_OF(wide_scales); i++)
        for (size_t group = 0; group < layout.groups; group++)
            memcpy(weights_output(weights, 2 + i) + group * sizeof(float),
                   (coding->scale == SCALE_F16 ? f16_scales : wide_scales) + i, sizeof(float));
}

/* One more has finite weights, with a scale that makes the codes which pad them infinite. */
static void set_overflowing_padding(const struct weights *weights, size_t output)
{
    const struct coding *coding = &weights->shape.coding;
    const struct record_layout layout = record_layout_for(coding, weights->shape.inputs);
    uint8_t *record = weights_output(weights, output);
    for (uint32_t i = 0; i < weights->shape.inputs; i++)
        code_write(record + layout.codes_offset, CODE_FP4, i, 1);
    for (size_t group = 0; group < layout.groups; group++)
        memcpy(record + group * sizeof(float), &(float){0x1p127F}, sizeof(float));
}

static struct weights edge_weights(struct trial *trial, const struct matrix_shape *shape)
{
    const struct weights weights = weights_random(trial, *shape, GRAIN_ROUGH);
    if (shape->format == MATRIX_CODED) set_edge_records(&weights);
    if (shape->coding.code == CODE_FP4) set_overflowing_padding(&weights, shape->outputs - 1);
    for (size_t output = 0; output < FINITE_EDGES && shape->format == MATRIX_PLAIN; output++)
        for (uint32_t i = 0; i < shape->inputs; i++)
            number_write(weights_output(&weights, output), shape->type, i,
                         edge_number(trial, output, i, false));
    return weights;
}

/* ---- Cases */

enum { ROWS = 5 * EDGES, OUTPUTS = 37 };

static float *defined_results(struct trial *trial, const struct weights *weights, const float *in)
{
    const enum activations activations = ((const struct cpu_options *)trial->context)->activations;
    const uint32_t inputs = weights->shape.inputs;
    float *ordered = TRIAL_ARRAY(trial, float, (size_t)ROWS *inputs);
    for (size_t i = 0; i < (size_t)ROWS * inputs; i++)
        ordered[i] = in[i - i % inputs + weights->orders[i % inputs]];
    const float *floats = exact_weights(trial, weights);
    float *results = TRIAL_ARRAY(trial, float, (size_t)ROWS *OUTPUTS);
    for (size_t output = 0; output < OUTPUTS; output++, floats += inputs) {
        const struct block *blocks =
            takes_bytes(&weights->shape, activations) ? blocks_of(trial, weights, output, floats) : NULL;
        for (size_t row = 0; row < ROWS; row++)
            results[row * OUTPUTS + output] =
                blocks ? sum_of_blocks(blocks, ordered + row * inputs, inputs)
                       : chain(floats, ordered + row * inputs, inputs, activations);
    }
    return results;
}

/* Instruction sets differ in the NaN that they make. */
static void check_rows(struct trial *trial, struct multiplication job, const float *defined, uint32_t first,
                       uint32_t count)
{
    job.in += (size_t)first * job.weights.shape.inputs;
    job.picks.rows = count;
    const float *results = multiplication_run(trial, &job);
    defined += (size_t)first * OUTPUTS;
    for (size_t i = 0; i < (size_t)count * OUTPUTS; i++)
        if (isnan(defined[i]) ? !isnan(results[i]) : float_to_bits(results[i]) != float_to_bits(defined[i]))
            trial_fail(trial, "among %u rows, output %zu of one with edge %zu is %a, but is defined as %a",
                       count, i % OUTPUTS, (first + i / OUTPUTS) % EDGES, results[i], defined[i]);
}

static void check_definition(struct trial *trial, const void *argument)
{
    const struct matrix_shape *shape = argument;
    if (!trial->reference) return;
    struct multiplication job = multiplication_create(trial, edge_weights(trial, shape), ROWS, 1);
    job.in = edge_rows(trial, ROWS, shape->inputs);
    const float *defined = defined_results(trial, &job.weights, job.in);
    check_rows(trial, job, defined, 0, ROWS);
    /* Every edge meets the kernels for one row, for a few, and for a small batch. */
    for (uint32_t count = 1; count <= 16; count *= 4)
        for (uint32_t first = 0; first < EDGES; first += count) check_rows(trial, job, defined, first, count);
}

/* Codes must not hide a weight that is not finite, and a scale that is too small to hold gives zeros. */
static void check_rounded_edges(struct trial *trial, const void *argument)
{
    static const enum edge edges[] = {EDGE_ONE_NAN, EDGE_ONE_INFINITY, EDGE_SUBNORMAL};
    if (!trial->reference) return;
    const struct weights weights = weights_random(trial, *(const struct matrix_shape *)argument, GRAIN_EXACT);
    const uint32_t inputs = weights.shape.inputs;
    for (size_t output = 0; output < COUNT_OF(edges); output++)
        for (uint32_t i = 0; i < CODE_BLOCK_INPUTS; i++)
            number_write(weights_output(&weights, output), weights.shape.type, i,
                         edge_number(trial, edges[output], i, i == 5));
    const float *kept = weights_as_kept(trial, &weights);
    for (size_t output = 0; output < COUNT_OF(edges); output++, kept += inputs) {
        for (uint32_t i = 0; i < CODE_BLOCK_INPUTS; i++)
            REQUIRE(trial, edges[output] == EDGE_SUBNORMAL ? kept[i] == 0 : isnan(kept[i]));
        for (uint32_t i = CODE_BLOCK_INPUTS; i < inputs; i++) REQUIRE(trial, isfinite(kept[i]));
    }
}

#define PRODUCT(name, inputs, ...)                                                      \
    {                                                                                   \
        "cpu/product/" name, SIZE_SMALL, check_definition, &(const struct matrix_shape) \
        {                                                                               \
            OUTPUTS, inputs, OUTPUTS, __VA_ARGS__                                       \
        }                                                                               \
    }

const struct kernel_case cpu_arithmetic_cases[] = {
    PRODUCT("f32", 67, ROUNDED(PLAIN, F32)),
    PRODUCT("bf16", 97, ROUNDED(PLAIN, BF16)),
    PRODUCT("f16", 64, ROUNDED(PLAIN, F16)),
    PRODUCT("int8", 96, CODED(INT8, BF16, 32)),
    PRODUCT("int8-zeros", 139, CODED(INT8, F32, 128, ZEROS)),
    PRODUCT("int4", 96, CODED(INT4, F32, 64)),
    PRODUCT("int4-zeros", 139, CODED(INT4, F16, 64, ZEROS, ORDER)),
    PRODUCT("fp8", 75, CODED(FP8, F32, 64)),
    PRODUCT("fp8-order", 64, CODED(FP8, E8M0, 32, ORDER)),
    PRODUCT("fp4", 96, CODED(FP4, E8M0, 32)),
    PRODUCT("fp4-ragged", 75, CODED(FP4, F32, 64)),
    PRODUCT("to-int8", 91, ROUNDED(INT8, F32)),
    PRODUCT("to-int4", 96, ROUNDED(INT4, BF16)),
    PRODUCT("to-draft", 91, ROUNDED(DRAFT, F16)),
    {"cpu/rounding/int8", SIZE_SMALL, check_rounded_edges,
     &(const struct matrix_shape){OUTPUTS, 64, OUTPUTS, ROUNDED(INT8, F32)}},
    {"cpu/rounding/int4", SIZE_SMALL, check_rounded_edges,
     &(const struct matrix_shape){OUTPUTS, 64, OUTPUTS, ROUNDED(INT4, F32)}},
    {0},
};
