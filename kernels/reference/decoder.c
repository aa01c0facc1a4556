#include "common/bounds.h"
#include "common/check.h"
#include "common/memory.h"
#include "common/numbers.h"
#include "kernels/math/epilogue.h"
#include "kernels/math/lora.h"
#include "kernels/math/numbers.h"
#include "kernels/reference/kernels.h"
#include "kernels/reference/sums.h"

static const float *matrix_row(const struct plain_matrix *matrix, uint32_t output)
{
    CHECK(output < matrix->shape.outputs);
    return matrix->weights + (size_t)output * matrix->shape.inputs;
}

void reference_embed(struct backend *backend, const struct embed_args *args)
{
    (void)backend;
    const struct plain_matrix *table = (const void *)args->table, *positions = (const void *)args->positions;
    CHECK(!table->order && !(positions && positions->order));
    for (uint32_t r = 0; r < args->batch.row_count; r++) {
        const struct batch_row row = args->batch.rows[r];
        if (row.slot == SLOT_NONE) continue;
        const uint32_t token = slot_tokens(&args->batch.tables, row.slot)[row.position];
        for (uint32_t i = 0; i < table->shape.inputs; i++) {
            double sum = token < table->shape.outputs ? matrix_row(table, token)[i] : 0;
            if (positions) sum += matrix_row(positions, row.position)[i];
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

static const float *add_to_residual(const struct norm_args *args, size_t row, const float *in)
{
    float *residual = args->residual + row * args->width;
    for (uint32_t i = 0; i < args->width; i++) residual[i] += in[i] * args->in_factor;
    return residual;
}

void reference_norm(struct backend *backend, const struct norm_args *args)
{
    const enum number_type type = args->float_out ? NUMBER_F32 : backend->operand_type;
    for (uint32_t r = 0; r < args->rows; r++) {
        const float *in = args->in + (size_t)(args->in_rows ? args->in_rows[r] : r) * args->in_stride;
        if (args->residual) in = add_to_residual(args, r, in);
        const double centre = args->kind == NORM_LAYER ? mean(in, args->width) : 0;
        const double spread = spread_around(centre, in, args->width, args->epsilon);
        for (uint32_t i = 0; i < args->width; i++) {
            double out = args->kind == NORM_NONE ? in[i] : (in[i] - centre) / spread * args->weight[i];
            if (args->kind == NORM_LAYER && args->bias) out += args->bias[i];
            number_write(args->out, type, (size_t)r * args->out_stride + i, (float)out);
        }
    }
}

/* ---- Activations */

static double gelu(double x)
{
    return x / 2 * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
}

static double silu(double x)
{
    return x / (1 + exp(-x));
}

static double clamped_swiglu(double gate, double up)
{
    if (isnan(gate) || isnan(up)) return NAN;
    const double g = fmin(gate, GLU_LIMIT), u = fmax(fmin(up, GLU_LIMIT), -GLU_LIMIT);
    return g / (1 + exp(-GLU_SLOPE * g)) * (u + 1);
}

static double pointwise_result(const struct pointwise_args *args, enum number_type type, size_t row,
                               uint32_t column)
{
    const double a = args->a[row * args->a_stride + column];
    const size_t b = row * args->b_stride + column;
    switch (args->kind) {
    case POINTWISE_SCALE: return a * args->factor;
    case POINTWISE_SCALE_BY: return a * args->b[0];
    case POINTWISE_ADD: return (float)a + args->b[b] * args->factor;
    case POINTWISE_SOFTCAP: return isfinite(a) ? tanh(a / args->factor) * args->factor : NAN;
    case POINTWISE_SWIGLU: return silu(a) * args->b[b];
    case POINTWISE_GEGLU: return gelu(a) * args->b[b];
    case POINTWISE_GATE: return number_read(args->out, type, row * args->out_stride + column) * sigmoid(a);
    case POINTWISE_GATE_ROW: return a * sigmoid(args->b[row * args->b_stride]);
    }
    UNREACHABLE();
}

void reference_pointwise(struct backend *backend, const struct pointwise_args *args)
{
    const bool operands =
        args->kind == POINTWISE_SWIGLU || args->kind == POINTWISE_GEGLU || args->kind == POINTWISE_GATE;
    const enum number_type type = operands ? backend->operand_type : NUMBER_F32;
    for (size_t row = 0; row < args->rows; row++)
        for (uint32_t i = 0; i < args->width; i++)
            number_write(args->out, type, row * args->out_stride + i,
                         (float)pointwise_result(args, type, row, i));
}

/* ---- Matrix products */

static double product(const struct matmul_args *args, enum number_type type, uint32_t row, uint32_t output)
{
    const struct plain_matrix *weights = (const void *)args->weights;
    const void *in = number_at(args->in, type, (size_t)row * weights->shape.inputs);
    const float *factors = matrix_row(weights, output);
    double sum = 0;
    for (uint32_t i = 0; i < weights->shape.inputs; i++)
        sum += (double)number_read(in, type, weights->order ? weights->order[i] : i) * factors[i];
    return args->bias ? sum + args->bias[output] : sum;
}

/* `y` holds the sums that make one result. They are floats, so that storing them first changes no bit. */
static double epilogue_result(enum epilogue epilogue, const float *y)
{
    switch (epilogue) {
    case EPILOGUE_STORE: return y[0];
    case EPILOGUE_GELU: return gelu(y[0]);
    case EPILOGUE_SWIGLU: return silu(y[0]) * y[1];
    case EPILOGUE_GEGLU: return gelu(y[0]) * y[1];
    case EPILOGUE_CLAMPED_SWIGLU: return clamped_swiglu(y[0], y[1]);
    }
    UNREACHABLE();
}

static double matmul_result(const struct matmul_args *args, enum number_type type, uint32_t row,
                            uint32_t column)
{
    const bool gated = epilogue_is_gated(args->epilogue);
    const float y[] = {(float)product(args, type, row, gated ? 2 * column : column),
                       gated ? (float)product(args, type, row, 2 * column + 1) : 0};
    return epilogue_result(args->epilogue, y);
}

void reference_matmul(struct backend *backend, const struct matmul_args *args)
{
    const struct matrix_shape *shape = &((const struct plain_matrix *)args->weights)->shape;
    CHECK(shape->experts == 0);
    const enum number_type type = backend->operand_type;
    const enum number_type out_type = epilogue_gives_operands(args->epilogue) ? type : NUMBER_F32;
    const uint32_t columns = epilogue_is_gated(args->epilogue) ? shape->outputs / 2 : shape->outputs;
    for (uint32_t row = 0; row < args->rows; row++)
        for (uint32_t column = 0; column < columns; column++)
            number_write(args->out, out_type, (size_t)row * args->out_stride + column,
                         (float)matmul_result(args, type, row, column));
}

/* ---- Adapters */

static void add_term(const struct lora_args *args, enum number_type type, uint32_t item, uint32_t part)
{
    const struct lora_term term = lora_terms(args, item)[part];
    if (term.rank == 0) return;
    CHECK(term.rank <= MAX_LORA_RANK);
    const void *in = number_at(args->in, type, (size_t)lora_in_row(args, item) * args->inputs);
    double shrunk[MAX_LORA_RANK] = {0};
    for (size_t j = 0; j < term.rank; j++)
        for (uint32_t i = 0; i < args->inputs; i++)
            shrunk[j] += (double)number_read(in, type, i) * term.a[j * args->inputs + i];
    for (uint32_t output = 0; output < args->part_outputs[part]; output++) {
        double addend = 0;
        for (size_t j = 0; j < term.rank; j++)
            addend += shrunk[j] * term.b[j * args->part_outputs[part] + output];
        float *sum = args->sums + (size_t)item * args->sums_stride + lora_column(args, part, output);
        *sum = (float)(*sum + addend * term.scale);
    }
}

void reference_lora(struct backend *backend, const struct lora_args *args)
{
    const size_t step = epilogue_is_gated(args->epilogue) ? 2 : 1;
    for (size_t item = 0; item < lora_items(args); item++) {
        if (lora_expert(args, (uint32_t)item) == EXPERT_NONE) continue;
        for (uint32_t part = 0; lora_terms(args, (uint32_t)item) && part < args->part_count; part++)
            add_term(args, backend->operand_type, (uint32_t)item, part);
        if (args->epilogue == EPILOGUE_STORE) continue;
        const float *sums = args->sums + item * args->sums_stride;
        for (size_t column = 0; column < lora_outputs(args) / step; column++)
            number_write(args->out, backend->operand_type, item * args->out_stride + column,
                         (float)epilogue_result(args->epilogue, sums + column * step));
    }
}
