#include "tests/bench/kernels/experts.h"

#include "common/check.h"
#include "common/clock.h"
#include "common/memory.h"
#include "kernels/cpu/matrix.h"
#include "tests/bench/kernels/made_up.h"

enum {
    LAYERS = 24,
    WIDTH = 1024,
    EXPERT_WIDTH = 512,
    EXPERTS = 32,
    TOP_K = 8,
    MAX_PICKS = WORKLOAD_MAX_ROWS * TOP_K,
};

struct layer {
    struct matrix *router, *gate_up, *down;
};

struct experts_workload {
    struct backend *backend;
    struct layer layers[LAYERS];
    /* Each layer begins a row further on, and so picks other experts. */
    float *in; /* [WORKLOAD_MAX_ROWS + LAYERS, WIDTH] */
    float *gated, *results, *out;
    float logits[WORKLOAD_MAX_ROWS * EXPERTS], weights[MAX_PICKS];
    uint32_t experts[MAX_PICKS], by_expert[MAX_PICKS], starts[EXPERTS + 1];
    struct batch_row rows[WORKLOAD_MAX_ROWS];
};

struct experts_workload *experts_create(struct backend *backend, enum number_type type,
                                        enum matrix_format format)
{
    const struct backend_demand demand = {.rows = WORKLOAD_MAX_ROWS,
                                          .matmul_inputs = WIDTH,
                                          .matmul_outputs = EXPERTS,
                                          .picks = MAX_PICKS,
                                          .experts = EXPERTS,
                                          .expert_inputs = WIDTH,
                                          .expert_outputs = WIDTH};
    struct error err;
    CHECK(backend->ops->reserve(backend, &demand, &err));
    struct experts_workload *workload = NEW(struct experts_workload);
    workload->backend = backend;
    workload->in = made_up_numbers(backend, NUMBER_F32, (WORKLOAD_MAX_ROWS + LAYERS) * WIDTH, 1);
    workload->gated = allocate_or_stop(backend, sizeof(float[MAX_PICKS][EXPERT_WIDTH]));
    workload->results = allocate_or_stop(backend, sizeof(float[MAX_PICKS][WIDTH]));
    workload->out = allocate_or_stop(backend, sizeof(float[WORKLOAD_MAX_ROWS][WIDTH]));

    const struct matrix_shape router = {EXPERTS, WIDTH, EXPERTS, .type = type};
    const struct matrix_shape gate_up = {2 * EXPERT_WIDTH,  WIDTH, 2 * EXPERT_WIDTH, type, format,
                                         .experts = EXPERTS};
    const struct matrix_shape down = {WIDTH, EXPERT_WIDTH, WIDTH, type, format, .experts = EXPERTS};
    void *numbers = made_up_numbers(backend, type, 2 * EXPERT_WIDTH * WIDTH, 0.05F);
    for (size_t i = 0; i < LAYERS; i++)
        workload->layers[i] =
            (struct layer){made_up_matrix(backend, router, numbers),
                           made_up_matrix(backend, gate_up, numbers), made_up_matrix(backend, down, numbers)};
    backend->ops->release(backend, numbers);
    return workload;
}

void experts_destroy(struct experts_workload *workload)
{
    struct backend *backend = workload->backend;
    for (const struct layer *layer = workload->layers; layer < workload->layers + LAYERS; layer++) {
        backend->ops->matrix_destroy(backend, layer->router);
        backend->ops->matrix_destroy(backend, layer->gate_up);
        backend->ops->matrix_destroy(backend, layer->down);
    }
    float *const buffers[] = {workload->in, workload->gated, workload->results, workload->out};
    for (size_t i = 0; i < COUNT_OF(buffers); i++) backend->ops->release(backend, buffers[i]);
    free(workload);
}

static void route(struct experts_workload *workload, const struct layer *layer, const float *in,
                  struct picks picks)
{
    struct backend *backend = workload->backend;
    backend->ops->matmul(
        backend, &(struct matmul_args){workload->logits, EXPERTS, in, layer->router, .rows = picks.rows});
    const struct routing routing = {EXPERTS, TOP_K, SCORING_SOFTMAX, .normalises = true, .scale = 1};
    backend->ops->route(
        backend, &(struct route_args){picks, workload->logits, .routing = routing, .rows = workload->rows});
}

static void run_stage(struct experts_workload *workload, size_t index, enum expert_stage stage,
                      struct picks picks)
{
    struct backend *backend = workload->backend;
    const struct layer *layer = &workload->layers[index];
    const float *in = workload->in + index * WIDTH;
    const struct grouped_matmul_args gate_up = {
        workload->gated,           EXPERT_WIDTH,   in,
        .weights = layer->gate_up, .picks = picks, .epilogue = EPILOGUE_SWIGLU};
    const struct grouped_matmul_args down = {workload->results,      WIDTH,
                                             workload->gated,        .in_by_pick = true,
                                             .weights = layer->down, .picks = picks};
    if (stage == STAGE_ROUTE)
        route(workload, layer, in, picks);
    else if (stage == STAGE_COMBINE)
        backend->ops->combine(backend,
                              &(struct combine_args){workload->out, WIDTH, workload->results, WIDTH, picks});
    else
        backend->ops->grouped_matmul(backend, stage == STAGE_GATE_UP ? &gate_up : &down);
}

static void count_work(struct measurement *sum, const struct matrix *matrix, uint32_t matrices_read,
                       uint32_t rows)
{
    sum->bytes += (double)matrix->panel_bytes * matrix->shape.outputs / PANEL_OUTPUTS * matrices_read;
    sum->flops += 2.0 * rows * matrix->shape.outputs * matrix->shape.inputs;
}

struct experts_measurement experts_run(struct experts_workload *workload, uint32_t rows)
{
    const struct picks picks = {
        workload->experts, workload->weights, workload->by_expert, workload->starts, rows, TOP_K};
    struct experts_measurement result = {0};
    for (size_t i = 0; i < LAYERS; i++) {
        for (enum expert_stage stage = 0; stage < EXPERT_STAGES; stage++) {
            const double start = clock_seconds();
            run_stage(workload, i, stage, picks);
            const double seconds = clock_seconds() - start;
            result.stage_seconds[stage] += seconds;
            result.all.seconds += seconds;
        }
        uint32_t picked = 0;
        for (size_t expert = 0; expert < EXPERTS; expert++)
            picked += picks.starts[expert + 1] > picks.starts[expert];
        count_work(&result.all, workload->layers[i].router, 1, rows);
        count_work(&result.all, workload->layers[i].gate_up, picked, rows * TOP_K);
        count_work(&result.all, workload->layers[i].down, picked, rows * TOP_K);
    }
    return result;
}
