/* How a matmul's work is shared out on a large card, and that no way of sharing it changes a bit. */
#include "tests/cuda/backend/fixture.h"

struct product {
    struct backend *backend;
    struct matrix *weights;
    struct matmul_args args;
};

static struct product product_create(struct matrix_shape shape, uint32_t most_rows)
{
    struct error err = {0};
    struct backend *backend = open_backend(false);
    shape.type = NUMBER_BF16;
    const struct backend_demand demand = {.rows = most_rows, .matmul_outputs = shape.outputs};
    ck_assert(backend->ops->reserve(backend, &demand, &err));
    struct product product = {.backend = backend,
                              .weights = backend->ops->matrix_create(backend, &shape, &err)};
    uint16_t *weights = random_operands((size_t)shape.outputs * shape.inputs);
    uint16_t *in = random_operands((size_t)most_rows * shape.inputs);
    /* Rounding many weights takes the emulator long, and zeros are as much work for a matmul. */
    if (shape.format == MATRIX_PLAIN)
        backend->ops->matrix_fill(backend, product.weights, 0, 0, shape.outputs, weights);
    product.args = (struct matmul_args){
        .out = backend->ops->allocate(backend, sizeof(float) * most_rows * shape.outputs, &err),
        .out_stride = shape.outputs,
        .in = copy_to_device(backend, in, sizeof *in * most_rows * shape.inputs),
        .weights = product.weights,
    };
    free(weights);
    free(in);
    return product;
}

static void product_destroy(const struct product *product)
{
    struct backend *backend = product->backend;
    backend->ops->release(backend, product->args.out);
    backend->ops->release(backend, (void *)product->args.in);
    backend->ops->matrix_destroy(backend, product->weights);
    backend->ops->destroy(backend);
}

/* An element that is not written comes back as NaN. */
static struct emulator_load multiply(struct product *product, uint32_t rows, uint32_t multiprocessors,
                                     float *out)
{
    struct backend *backend = product->backend;
    const size_t bytes = sizeof *out * rows * product->args.out_stride;
    memset(out, 0xff, bytes);
    backend->ops->upload(backend, product->args.out, out, bytes);
    device_of(backend)->multiprocessors = multiprocessors;
    product->args.rows = rows;
    emulator_take_load();
    backend->ops->matmul(backend, &product->args);
    copy_to_host(backend, out, product->args.out, bytes);
    return emulator_take_load();
}

/* The counts of multiprocessors reach each tile, with its splits spread and, without scratch memory, not.
 * The last split is short. Those of mma.sync take their turn after those of wgmma. */
START_TEST(any_tile_gives_the_same_bits_spread_or_not)
{
    enum { ROWS = 70, OUTPUTS = 200 };
    static const uint32_t multiprocessor_counts[] = {1, 4, 10, 30, 60, 1000},
                          row_counts[] = {1, 12, 30, ROWS};
    static float expected[ROWS * OUTPUTS], found[ROWS * OUTPUTS];
    struct product product =
        product_create((struct matrix_shape){OUTPUTS, 840, .whole_outputs = OUTPUTS}, ROWS);
    multiply(&product, ROWS, 1, expected);
    if (_i % 2) device_of(product.backend)->scratch_bytes = 0;
    device_of(product.backend)->has_wgmma = _i < 2;
    for (size_t i = 0; i < COUNT_OF(multiprocessor_counts); i++) {
        for (size_t j = 0; j < COUNT_OF(row_counts); j++) {
            multiply(&product, row_counts[j], multiprocessor_counts[i], found);
            ck_assert(memcmp(found, expected, sizeof *found * row_counts[j] * OUTPUTS) == 0);
        }
    }
    product_destroy(&product);
}
END_TEST

/* A rank's share of a matrix of 4,096 outputs. The count of inputs changes no block's share. */
START_TEST(a_narrow_matrix_fills_the_card_from_33_to_127_rows)
{
    enum { MOST_ROWS = 127, OUTPUTS = 512 };
    static const uint32_t row_counts[] = {33, 64, 65, MOST_ROWS};
    static float out[MOST_ROWS * OUTPUTS];
    struct product product =
        product_create((struct matrix_shape){OUTPUTS, 512, .whole_outputs = 4096}, MOST_ROWS);
    for (size_t i = 0; i < COUNT_OF(row_counts); i++) {
        const struct emulator_load load = multiply(&product, row_counts[i], H100_MULTIPROCESSORS, out);
        ck_assert_uint_ge(load.products / load.busiest_block_products, H100_MULTIPROCESSORS * 3 / 4);
    }
    product_destroy(&product);
}
END_TEST

/* Llama-3.1-8B's first three matrices at 8 ranks, with their inputs cut where they outlast any ring. */
START_TEST(a_share_of_a_matrix_keeps_two_megabytes_in_flight)
{
    static const struct matrix_shape shares[] = {{768, 4096, .whole_outputs = 6144},
                                                 {512, 4096, .whole_outputs = 4096},
                                                 {3584, 1024, .whole_outputs = 28672}};
    enum { MOST_ROWS = 32 };
    float *out = NEW_ARRAY(float, (size_t)MOST_ROWS *shares[_i].outputs);
    struct product product = product_create(shares[_i], MOST_ROWS);
    for (uint32_t rows = 1; rows <= MOST_ROWS; rows += 15)
        ck_assert_uint_ge(multiply(&product, rows, H100_MULTIPROCESSORS, out).bytes_in_flight, 2 << 20);
    product_destroy(&product);
    free(out);
}
END_TEST

/* Its first two matrices whole, as one stream reads them. */
START_TEST(codes_keep_two_megabytes_in_flight)
{
    static const struct matrix_shape shapes[] = {{6144, 2048, 6144, .format = MATRIX_INT8},
                                                 {4096, 2048, 4096, .format = MATRIX_INT4}};
    float *out = NEW_ARRAY(float, shapes[_i].outputs);
    struct product product = product_create(shapes[_i], 1);
    ck_assert_uint_ge(multiply(&product, 1, H100_MULTIPROCESSORS, out).bytes_in_flight, 2 << 20);
    product_destroy(&product);
    free(out);
}
END_TEST

void add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, any_tile_gives_the_same_bits_spread_or_not, 0, 4);
    tcase_add_test(tests, a_narrow_matrix_fills_the_card_from_33_to_127_rows);
    tcase_add_loop_test(tests, a_share_of_a_matrix_keeps_two_megabytes_in_flight, 0, 3);
    tcase_add_loop_test(tests, codes_keep_two_megabytes_in_flight, 0, 2);
}
