#include <math.h>
#include <string.h>

#include "common/numbers.h"
#include "tests/kernels/cases/cases.h"
#include "tests/kernels/device.h"
#include "tests/kernels/products.h"

struct product_shape {
    uint32_t rows, inputs, outputs;
    enum number_type type;
    enum epilogue epilogue;
    bool bias, low_bit;
};

struct product {
    struct product_shape shape;
    float *in, *weights, *bias;
};

struct range {
    uint32_t first, count;
};

/* The part of a whole result that these rows and outputs give. */
static float *cut_out(struct trial *trial, const struct product_shape *shape, const float *whole,
                      struct range rows, struct range outputs)
{
    const size_t stride = product_columns(shape->epilogue, shape->outputs),
                 width = product_columns(shape->epilogue, outputs.count);
    float *part = TRIAL_ARRAY(trial, float, width *rows.count);
    for (size_t row = 0; row < rows.count; row++)
        memcpy(part + row * width,
               whole + (rows.first + row) * stride + product_columns(shape->epilogue, outputs.first),
               width * sizeof(float));
    return part;
}

static const struct matrix *share_create(struct trial *trial, const struct product *product,
                                         struct range outputs)
{
    const struct product_shape *shape = &product->shape;
    const struct matrix_shape share = {outputs.count, shape->inputs, shape->outputs, shape->type,
                                       .format = shape->low_bit ? MATRIX_DRAFT : MATRIX_PLAIN};
    return device_matrix(trial, share, product->weights + (size_t)outputs.first * shape->inputs);
}

static float *multiply(struct trial *trial, const struct product *product, const struct matrix *share,
                       struct range rows, struct range outputs, uint32_t margin)
{
    const struct product_shape *shape = &product->shape;
    const struct grid out =
        grid_create(trial,
                    (struct grid){product_type(trial, shape->epilogue), rows.count,
                                  product_columns(shape->epilogue, outputs.count), .margin = margin},
                    NULL);
    const struct matmul_args args = {
        .out = out.first,
        .out_stride = out.stride,
        .in = device_operands(trial, product->in + (size_t)rows.first * shape->inputs,
                              (size_t)rows.count * shape->inputs),
        .weights = share,
        .bias = shape->bias ? device_floats(trial, product->bias + outputs.first, outputs.count) : NULL,
        .rows = rows.count,
        .epilogue = shape->epilogue,
    };
    trial->backend->ops->matmul(trial->backend, &args);
    return grid_read(trial, out);
}

static struct range random_range(struct trial *trial, uint32_t count, uint32_t limit)
{
    return (struct range){random_below(trial, limit - count + 1), count};
}

static void check_part(struct trial *trial, const char *what, const struct product *product,
                       const float *whole, const struct matrix *share, struct range rows,
                       struct range outputs)
{
    expect_same(trial, what, multiply(trial, product, share, rows, outputs, random_below(trial, 4)),
                cut_out(trial, &product->shape, whole, rows, outputs),
                (size_t)rows.count * product_columns(product->shape.epilogue, outputs.count));
}

/* Kernels choose their tiles by the row count, so these lie on both sides of the usual edges. */
static void check_fewer_rows(struct trial *trial, const struct product *product, const float *whole,
                             const struct matrix *matrix)
{
    static const uint32_t counts[] = {1, 2, 3, 4, 5, 6, 7, 8, 9, 13, 16, 17, 32, 33, 64, 65, 128, 129, 257};
    const struct product_shape *shape = &product->shape;
    for (size_t i = 0; i < COUNT_OF(counts) && counts[i] < shape->rows; i++)
        check_part(trial, "fewer rows", product, whole, matrix, random_range(trial, counts[i], shape->rows),
                   (struct range){0, shape->outputs});
}

/* Three uneven shares, each for all rows and for one. */
static void check_shares(struct trial *trial, const struct product *product, const float *whole)
{
    const struct product_shape *shape = &product->shape;
    const uint32_t edges[] = {0, shape->outputs / 14 * 2, shape->outputs / 10 * 6, shape->outputs};
    for (size_t i = 0; i + 1 < COUNT_OF(edges); i++) {
        const struct range outputs = {edges[i], edges[i + 1] - edges[i]};
        if (outputs.count == 0) continue;
        const struct matrix *share = share_create(trial, product, outputs);
        check_part(trial, "a share of the outputs", product, whole, share, (struct range){0, shape->rows},
                   outputs);
        check_part(trial, "one row of a share", product, whole, share, random_range(trial, 1, shape->rows),
                   outputs);
    }
}

static void check_nan_neighbour(struct trial *trial, struct product *product, const float *whole,
                                const struct matrix *matrix)
{
    const struct product_shape *shape = &product->shape;
    if (shape->rows < 2) return;
    for (uint32_t i = 0; i < shape->inputs; i++) product->in[shape->inputs + i] = NAN;
    const float *out =
        multiply(trial, product, matrix, (struct range){0, 2}, (struct range){0, shape->outputs}, 0);
    const uint32_t columns = product_columns(shape->epilogue, shape->outputs);
    expect_same(trial, "a row before a row of NaN", out, whole, columns);
    for (uint32_t i = 0; i < columns; i++) REQUIRE(trial, isnan(out[columns + i]));
}

static void check_product(struct trial *trial, const void *argument)
{
    const struct product_shape *shape = argument;
    const size_t out_count = (size_t)shape->rows * product_columns(shape->epilogue, shape->outputs);
    device_demand(trial, (struct backend_demand){.rows = shape->rows,
                                                 .matmul_inputs = shape->inputs,
                                                 .matmul_outputs = shape->outputs});
    struct product product = {.shape = *shape};
    product.in = random_factors(trial, (size_t)shape->rows * shape->inputs, 1);
    product.weights = random_weights(trial, shape->outputs, shape->inputs);
    product.bias = random_bias(trial, shape->outputs, shape->epilogue);

    const struct range rows = {0, shape->rows}, outputs = {0, shape->outputs};
    const struct matrix *matrix = share_create(trial, &product, outputs);
    const float *whole = multiply(trial, &product, matrix, rows, outputs, 0);
    expect_close(trial, "product", whole, out_count,
                 product_tolerance(trial, shape->epilogue, shape->inputs, shape->low_bit));
    if (!trial->reference || shape->low_bit) return;
    check_fewer_rows(trial, &product, whole, matrix);
    check_shares(trial, &product, whole);
    check_nan_neighbour(trial, &product, whole, matrix);
}

#define PRODUCT(name, size, rows, inputs, outputs, weight_type, ...)                                    \
    {                                                                                                   \
        "matmul/" name "/" #rows "x" #inputs "x" #outputs, size, check_product,                         \
            &(const struct product_shape){rows, inputs, outputs, weight_type, .epilogue = __VA_ARGS__}, \
    }

const struct kernel_case matmul_cases[] = {
    PRODUCT("store", SIZE_SMALL, 1, 64, 1, NUMBER_BF16, EPILOGUE_STORE),
    PRODUCT("store", SIZE_SMALL, 19, 192, 203, NUMBER_BF16, EPILOGUE_STORE),
    PRODUCT("store-f16", SIZE_SMALL, 10, 96, 77, NUMBER_F16, EPILOGUE_STORE, .bias = true),
    PRODUCT("store-f32", SIZE_SMALL, 35, 64, 131, NUMBER_F32, EPILOGUE_STORE, .bias = true),
    PRODUCT("store-ragged", SIZE_SMALL, 7, 37, 50, NUMBER_BF16, EPILOGUE_STORE),
    PRODUCT("store", SIZE_SMALL, 21, 128, 96, NUMBER_BF16, EPILOGUE_STORE, .bias = true),
    PRODUCT("store-deep", SIZE_SMALL, 6, 4160, 40, NUMBER_BF16, EPILOGUE_STORE),
    PRODUCT("store-tall", SIZE_SMALL, 150, 1088, 34, NUMBER_BF16, EPILOGUE_STORE, .bias = true),
    PRODUCT("gelu", SIZE_SMALL, 18, 64, 150, NUMBER_F32, EPILOGUE_GELU, .bias = true),
    PRODUCT("swiglu", SIZE_SMALL, 70, 128, 182, NUMBER_BF16, EPILOGUE_SWIGLU),
    PRODUCT("swiglu-bias", SIZE_SMALL, 5, 320, 64, NUMBER_F16, EPILOGUE_SWIGLU, .bias = true),
    PRODUCT("geglu", SIZE_SMALL, 20, 96, 134, NUMBER_BF16, EPILOGUE_GEGLU),
    PRODUCT("clamped", SIZE_SMALL, 11, 64, 170, NUMBER_BF16, EPILOGUE_CLAMPED_SWIGLU, .bias = true),
    PRODUCT("low-bit", SIZE_SMALL, 1, 256, 150, NUMBER_BF16, EPILOGUE_STORE, .low_bit = true),
    PRODUCT("low-bit-added-bias", SIZE_SMALL, 19, 192, 70, NUMBER_F32, EPILOGUE_STORE, .bias = true,
            .low_bit = true),
    PRODUCT("store", SIZE_MEDIUM, 3, 64, 50257, NUMBER_F32, EPILOGUE_STORE),
    PRODUCT("geglu", SIZE_MEDIUM, 140, 128, 132, NUMBER_BF16, EPILOGUE_GEGLU),
    PRODUCT("clamped", SIZE_MEDIUM, 140, 128, 132, NUMBER_BF16, EPILOGUE_CLAMPED_SWIGLU, .bias = true),
    PRODUCT("swiglu", SIZE_MEDIUM, 270, 192, 260, NUMBER_BF16, EPILOGUE_SWIGLU),
    PRODUCT("store-lone-last-row", SIZE_MEDIUM, 433, 64, 128, NUMBER_BF16, EPILOGUE_STORE),
    PRODUCT("store", SIZE_MEDIUM, 10, 1536, 576, NUMBER_BF16, EPILOGUE_STORE),
    PRODUCT("store", SIZE_LARGE, 18, 576, 49152, NUMBER_BF16, EPILOGUE_STORE),
    PRODUCT("store", SIZE_LARGE, 530, 2048, 1536, NUMBER_BF16, EPILOGUE_STORE, .bias = true),
    PRODUCT("gelu", SIZE_LARGE, 300, 768, 3072, NUMBER_F32, EPILOGUE_GELU, .bias = true),
    PRODUCT("swiglu", SIZE_LARGE, 70, 2048, 16384, NUMBER_BF16, EPILOGUE_SWIGLU),
    PRODUCT("store", SIZE_LARGE, 140, 14336, 1024, NUMBER_BF16, EPILOGUE_STORE),
    {0},
};
