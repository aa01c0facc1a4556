/* A matrix of codes gives the bits of a plain one of the same weights, and takes about its stored size. */
#include "kernels/math/codes.h"
#include "tests/cuda/backend/fixture.h"

static struct matrix *create(struct backend *backend, const struct matrix_shape *shape, const void *weights)
{
    struct error err = {0};
    struct matrix *matrix = backend->ops->matrix_create(backend, shape, &err);
    ck_assert_msg(matrix, "%s", err.message);
    if (weights) backend->ops->matrix_fill(backend, matrix, 0, 0, shape->outputs, weights);
    return matrix;
}

static struct matrix *create_twin(struct backend *backend, struct matrix_shape shape, const uint8_t *records)
{
    const struct record_layout layout = record_layout_for(&shape.coding, shape.inputs);
    float *weights = NEW_ARRAY(float, (size_t)shape.outputs *shape.inputs);
    for (uint32_t i = 0; i < shape.outputs * shape.inputs; i++)
        weights[i] =
            record_weight(records + i / shape.inputs * layout.bytes, &shape.coding, layout, i % shape.inputs);
    shape.format = MATRIX_PLAIN;
    shape.type = NUMBER_F32;
    struct matrix *twin = create(backend, &shape, weights);
    free(weights);
    return twin;
}

enum { ROWS = 70, OUTPUTS = 41, INPUTS = 840 };

/* Far from the usual ones: subnormal in their own type or in bf16, or negative. */
static void spread_scales(uint8_t *records, const struct matrix_shape *shape)
{
    const enum scale_type type = shape->coding.scale;
    const float factors[] = {type == SCALE_F16 ? 0x1p-9F : 0x1p-116F,
                             type == SCALE_E8M0 ? 0x1p40F : -0x1p12F};
    for (uint32_t output = 0; output < 8; output++) {
        uint8_t *record = records + output * matrix_output_bytes(shape);
        for (uint32_t group = 0; group < record_layout_for(&shape->coding, INPUTS).groups; group++) {
            const float scale =
                scale_from_bits(type, scale_to_bits(type, record_scale(record, group) * factors[output % 2]));
            memcpy(record + group * sizeof scale, &scale, sizeof scale);
        }
    }
}

static void multiply(struct backend *backend, const struct matmul_args *args, float *out)
{
    const size_t bytes = sizeof *out * args->rows * OUTPUTS;
    backend->ops->upload(backend, args->out, memset(out, 0xff, bytes), bytes);
    backend->ops->matmul(backend, args);
    copy_to_host(backend, out, args->out, bytes);
}

/* With split-K or without, the trials reach every kernel, and the tiles with their splits spread and not. */
static void compare_with_twin(struct backend *backend, const struct matrix_shape *shape,
                              struct matmul_args args)
{
    static const struct {
        uint32_t rows, multiprocessors;
    } trials[] = {{ROWS, 1}, {40, 1}, {40, 4}, {40, 1000}, {30, 1}, {12, 1000}, {3, 1}};
    static float expected[ROWS * OUTPUTS], found[ROWS * OUTPUTS];
    uint32_t state = 1;
    uint8_t *records = self_test_weights(shape, &state);
    spread_scales(records, shape);
    struct matrix *coded = create(backend, shape, records), *twin = create_twin(backend, *shape, records);
    args.weights = twin;
    multiply(backend, &args, expected);
    args.weights = coded;
    for (size_t i = 0; i < COUNT_OF(trials); i++) {
        args.rows = trials[i].rows;
        device_of(backend)->multiprocessors = trials[i].multiprocessors;
        multiply(backend, &args, found);
        ck_assert_msg(memcmp(found, expected, sizeof *found * args.rows * OUTPUTS) == 0,
                      "code %d with scale %d differs in trial %zu", shape->coding.code, shape->coding.scale,
                      i);
    }
    backend->ops->matrix_destroy(backend, coded);
    backend->ops->matrix_destroy(backend, twin);
    free(records);
}

START_TEST(every_code_and_scale_gives_the_bits_of_its_twin)
{
    static const uint32_t groups[] = {32, 96, 128, 1 << 30, 64};
    struct error err = {0};
    struct backend *backend = open_backend(false);
    ck_assert(backend->ops->reserve(backend,
                                    &(struct backend_demand){.rows = ROWS, .matmul_outputs = OUTPUTS}, &err));
    uint16_t *rows = random_operands((size_t)ROWS * INPUTS);
    void *in = copy_to_device(backend, rows, sizeof *rows * ROWS * INPUTS);
    void *out = backend->ops->allocate(backend, sizeof(float) * ROWS * OUTPUTS, &err);
    for (uint32_t i = 0; i < 16; i++) {
        const enum code_type code = i / 4;
        const struct matrix_shape shape = {
            OUTPUTS, INPUTS, (i + code) % 2 ? OUTPUTS : MAX_VOCABULARY, .format = MATRIX_CODED,
            .coding = {code, i % 4, groups[i % COUNT_OF(groups)], .has_zeros = usual_zero(code) && i % 3}};
        compare_with_twin(backend, &shape, (struct matmul_args){out, OUTPUTS, in, .rows = ROWS});
    }
    free(rows);
    backend->ops->release(backend, in);
    backend->ops->release(backend, out);
    backend->ops->destroy(backend);
}
END_TEST

START_TEST(codes_take_their_stored_size)
{
    static const struct {
        struct coding coding;
        double bits;
    } cases[] = {{{CODE_INT8, SCALE_BF16, .group_inputs = 32}, 8.5},
                 {{CODE_INT4, SCALE_BF16, .group_inputs = 32}, 4.5},
                 {{CODE_FP8, SCALE_F32, .group_inputs = 4096}, 8},
                 {{CODE_INT4, SCALE_F16, 128, .has_zeros = true, .reordered = true}, 4 + 20.0 / 128},
                 {{CODE_FP4, SCALE_E8M0, .group_inputs = 32}, 4.25}};
    struct backend *backend = open_backend(false);
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        const struct matrix_shape shape = {4096, 4096, 4096, .format = MATRIX_CODED,
                                           .coding = cases[i].coding};
        struct matrix *matrix = create(backend, &shape, NULL);
        const size_t free_beside = backend->ops->free_bytes(backend);
        backend->ops->matrix_destroy(backend, matrix);
        const double bits = 8.0 * (double)(backend->ops->free_bytes(backend) - free_beside) / 4096 / 4096;
        ck_assert_double_ge(bits, cases[i].bits);
        ck_assert_double_le(bits, 1.015 * cases[i].bits);
    }
    backend->ops->destroy(backend);
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_test(tests, every_code_and_scale_gives_the_bits_of_its_twin);
    tcase_add_test(tests, codes_take_their_stored_size);
}
