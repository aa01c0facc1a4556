#include "kernels/cuda/probe.h"

enum { WIDTH = 136, INNER = 72, LAST = 19 };

enum matrix_name { TABLE, SQUARE, GATE_UP, NARROW, NARROW_GATE_UP, LOW_BIT };

enum stage_name {
    EMBEDDED,
    NORMED,
    PRODUCT,
    RESIDUAL,
    RENORMED,
    SWIGLU,
    GELU,
    GEGLU,
    DRAFTED,
    CAPPED,
    GATED
};

static void multiply(const struct probe *probe, enum stage_name out, enum stage_name in,
                     enum matrix_name name, enum epilogue epilogue)
{
    const struct matmul_args args = {.out = probe_rows(probe, out),
                                     .out_stride = probe_width(probe, out),
                                     .in = probe_rows(probe, in),
                                     .weights = probe->matrices[name],
                                     .bias = epilogue == EPILOGUE_GELU ? probe->inputs->numbers : NULL,
                                     .rows = probe->count,
                                     .epilogue = epilogue};
    probe->backend->ops->matmul(probe->backend, &args);
}

static void pointwise(const struct probe *probe, enum stage_name out, enum stage_name a, enum stage_name b,
                      enum pointwise_kind kind)
{
    const struct pointwise_args args = {.out = probe_rows(probe, out),
                                        .a = probe_rows(probe, a),
                                        .b = probe_rows(probe, b),
                                        .out_stride = WIDTH,
                                        .a_stride = WIDTH,
                                        .b_stride = WIDTH,
                                        .rows = probe->count,
                                        .width = WIDTH,
                                        .kind = kind,
                                        .factor = 1.5F};
    probe->backend->ops->pointwise(probe->backend, &args);
}

static void run(const struct probe *probe)
{
    struct backend *backend = probe->backend;
    const size_t row_bytes = WIDTH * sizeof(float);
    float *embedded = probe_rows(probe, EMBEDDED), *residual = probe_rows(probe, RESIDUAL);
    backend->ops->embed(
        backend, &(struct embed_args){embedded, WIDTH, probe->matrices[TABLE], NULL, probe_batch(probe)});
    const struct norm_args first = probe_norm(probe, NORMED, embedded, NORM_RMS);
    backend->ops->norm(backend, &first);
    multiply(probe, PRODUCT, NORMED, SQUARE, EPILOGUE_STORE);

    const struct copy_args copy = {residual,    probe_numbers(probe, WIDTH), row_bytes, row_bytes, row_bytes,
                                   probe->count};
    backend->ops->copy(backend, &copy, 1);
    struct norm_args second = probe_norm(probe, RENORMED, probe_rows(probe, PRODUCT), NORM_LAYER);
    second.residual = residual;
    second.in_factor = 0.7F;
    backend->ops->norm(backend, &second);

    multiply(probe, SWIGLU, RENORMED, GATE_UP, EPILOGUE_SWIGLU);
    multiply(probe, GELU, SWIGLU, NARROW, EPILOGUE_GELU);
    multiply(probe, GEGLU, RENORMED, NARROW_GATE_UP, EPILOGUE_GEGLU);
    multiply(probe, DRAFTED, RENORMED, LOW_BIT, EPILOGUE_STORE);
    pointwise(probe, CAPPED, RESIDUAL, RESIDUAL, POINTWISE_SOFTCAP);
    pointwise(probe, GATED, PRODUCT, CAPPED, POINTWISE_SWIGLU);
}

struct probe_plan probe_dense_plan(void)
{
    return (struct probe_plan){
        .run = run,
        .stages =
            {
                [EMBEDDED] = {"embed", NUMBER_F32, WIDTH},
                [NORMED] = {"RMS norm", NUMBER_BF16, WIDTH},
                [PRODUCT] = {"matmul", NUMBER_F32, WIDTH},
                [RESIDUAL] = {"residual sum", NUMBER_F32, WIDTH},
                [RENORMED] = {"layer norm", NUMBER_BF16, WIDTH},
                [SWIGLU] = {"matmul with SwiGLU", NUMBER_BF16, INNER},
                [GELU] = {"matmul with GELU", NUMBER_BF16, LAST},
                [GEGLU] = {"matmul with GeGLU", NUMBER_BF16, LAST},
                [DRAFTED] = {"low-bit matmul", NUMBER_F32, LAST, .approximate = true},
                [CAPPED] = {"soft cap", NUMBER_F32, WIDTH},
                [GATED] = {"pointwise SwiGLU", NUMBER_BF16, WIDTH},
            },
        .matrices =
            {
                [TABLE] = {PROBE_VOCABULARY, WIDTH, PROBE_VOCABULARY, .type = NUMBER_BF16},
                [SQUARE] = {WIDTH, WIDTH, WIDTH, .type = NUMBER_BF16},
                [GATE_UP] = {2 * INNER, WIDTH, PROBE_UNSPLIT_OUTPUTS, .type = NUMBER_BF16},
                [NARROW] = {LAST, INNER, LAST, .type = NUMBER_BF16},
                [NARROW_GATE_UP] = {2 * LAST, WIDTH, 2 * LAST, .type = NUMBER_BF16},
                [LOW_BIT] = {LAST, WIDTH, LAST, NUMBER_BF16, .format = MATRIX_DRAFT},
            },
        .demand = {.rows = PROBE_ROWS, .matmul_inputs = WIDTH, .matmul_outputs = 2 * INNER},
    };
}
