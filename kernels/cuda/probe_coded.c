/* A matrix for each format of formats.cuh. The reordered one alone has split-K. */
#include "kernels/cuda/probe.h"

enum { WIDTH = 104, LAST = 19, NORMED = 0 };

static const struct {
    const char *name;
    struct coding coding;
} CODINGS[] = {
    {"matmul of int8 with bf16 scales", {CODE_INT8, SCALE_BF16, .group_inputs = 32}},
    {"matmul of int8 with f16 scales", {CODE_INT8, SCALE_F16, 64, .has_zeros = true}},
    {"matmul of FP8", {CODE_FP8, SCALE_F32, .group_inputs = 128}},
    {"matmul of int4 with bf16 scales", {CODE_INT4, SCALE_BF16, .group_inputs = 32}},
    {"matmul of int4 with f16 scales", {CODE_INT4, SCALE_F16, 96, .has_zeros = true}},
    {"matmul of int4 with f32 scales", {CODE_INT4, SCALE_F32, 32, .has_zeros = true}},
    {"matmul of MXFP4", {CODE_FP4, SCALE_E8M0, .group_inputs = 32}},
    {"matmul of reordered FP4", {CODE_FP4, SCALE_BF16, 64, .reordered = true}},
};

static void run(const struct probe *probe)
{
    struct backend *backend = probe->backend;
    const struct norm_args norm = probe_norm(probe, NORMED, probe_numbers(probe, WIDTH), NORM_RMS);
    backend->ops->norm(backend, &norm);
    for (uint32_t i = 0; i < COUNT_OF(CODINGS); i++)
        backend->ops->matmul(backend, &(struct matmul_args){.out = probe_rows(probe, NORMED + 1 + i),
                                                            .out_stride = LAST,
                                                            .in = norm.out,
                                                            .weights = probe->matrices[i],
                                                            .rows = probe->count});
}

struct probe_plan probe_coded_plan(void)
{
    struct probe_plan plan = {.run = run,
                              .stages = {[NORMED] = {"RMS norm", NUMBER_BF16, WIDTH}},
                              .demand = {.rows = PROBE_ROWS, .matmul_inputs = WIDTH, .matmul_outputs = LAST}};
    for (uint32_t i = 0; i < COUNT_OF(CODINGS); i++) {
        const struct coding coding = CODINGS[i].coding;
        plan.stages[NORMED + 1 + i] = (struct probe_stage){CODINGS[i].name, NUMBER_F32, .width = LAST};
        plan.matrices[i] = (struct matrix_shape){LAST, WIDTH, coding.reordered ? LAST : PROBE_UNSPLIT_OUTPUTS,
                                                 .format = MATRIX_CODED, .coding = coding};
    }
    return plan;
}
