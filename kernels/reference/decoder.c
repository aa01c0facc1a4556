#include "common/check.h"
#include "common/memory.h"
#include "common/numbers.h"
#include "kernels/math/numbers.h"
#include "kernels/reference/kernels.h"
#include "kernels/reference/sums.h"

static const void *matrix_row(const struct plain_matrix *matrix, enum number_type type, uint32_t output)
{
    CHECK(output < matrix->shape.outputs);
    return number_at(matrix->operands, type, (size_t)output * matrix->shape.inputs);
}

void reference_embed(struct backend *backend, const struct embed_args *args)
{
    const enum number_type type = backend->operand_type;
    const struct plain_matrix *table = (const void *)args->table, *positions = (const void *)args->positions;
    for (uint32_t r = 0; r < args->batch.row_count; r++) {
        const struct batch_row row = args->batch.rows[r];
        if (row.slot == SLOT_NONE) continue;
        const uint32_t token = slot_tokens(&args->batch.tables, row.slot)[row.position];
        for (uint32_t i = 0; i < table->shape.inputs; i++) {
            double sum =
                token < table->shape.outputs ? number_read(matrix_row(table, type, token), type, i) : 0;
            if (positions) sum += number_read(matrix_row(positions, type, row.position), type, i);
            args->out[(size_t)r * args->out_stride + i] = (float)sum;
        }
    }
}

/* ---- Norms */

static double mean(const float *in, uint32_t width)
{
    double sum = 0;
    for (uint32_t i = 0; i < width; i++) sum += in[i];
    return sum / width;
}

void reference_norm(struct backend *backend, const struct norm_args *args)
{
    const enum number_type type = args->float_out ? NUMBER_F32 : backend->operand_type;
    for (uint32_t r = 0; r < args->rows; r++) {
        const float *in = args->in + (size_t)(args->in_rows ? args->in_rows[r] : r) * args->in_stride;
        const double centre = args->kind == NORM_LAYER ? mean(in, args->width) : 0;
        const double spread = spread_around(centre, in, args->width, args->epsilon);
        for (uint32_t i = 0; i < args->width; i++) {
            double out = args->kind == NORM_NONE ? in[i] : (in[i] - centre) / spread * args->weight[i];
            if (args->kind == NORM_LAYER && args->bias) out += args->bias[i];
            number_write(args->out, type, (size_t)r * args->out_stride + i, (float)out);
        }
    }
}

/* ---- Matrix products */

static double gelu(double x)
{
    return x / 2 * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
}

static double silu(double x)
{
    return x / (1 + exp(-x));
}

static double product(const struct matmul_args *args, enum number_type type, uint32_t row, uint32_t output)
{
    const struct plain_matrix *weights = (const void *)args->weights;
    const void *in = number_at(args->in, type, (size_t)row * weights->shape.inputs);
    const double sum = dot(in, matrix_row(weights, type, output), type, weights->shape.inputs);
    return args->bias ? sum + args->bias[output] : sum;
}

static void multiply_one(const struct matmul_args *args, enum number_type type, uint32_t row, uint32_t column)
{
    const size_t index = (size_t)row * args->out_stride + column;
    float *floats = args->out;
    switch (args->epilogue) {
    case EPILOGUE_STORE: floats[index] = (float)product(args, type, row, column); break;
    case EPILOGUE_ADD: floats[index] = (float)(floats[index] + product(args, type, row, column)); break;
    case EPILOGUE_GELU:
        number_write(args->out, type, index, (float)gelu(product(args, type, row, column)));
        break;
    case EPILOGUE_GEGLU:
    case EPILOGUE_CLAMPED_SWIGLU: UNREACHABLE();
    case EPILOGUE_SWIGLU:
        number_write(
            args->out, type, index,
            (float)(silu(product(args, type, row, 2 * column)) * product(args, type, row, 2 * column + 1)));
        break;
    }
}

void reference_matmul(struct backend *backend, const struct matmul_args *args)
{
    const uint32_t outputs = ((const struct plain_matrix *)args->weights)->shape.outputs;
    const uint32_t columns = args->epilogue == EPILOGUE_SWIGLU ? outputs / 2 : outputs;
    for (uint32_t row = 0; row < args->rows; row++)
        for (uint32_t column = 0; column < columns; column++)
            multiply_one(args, backend->operand_type, row, column);
}
