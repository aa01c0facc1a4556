/* Routing reads fixed numbers, not a matmul's, so rounding cannot give a back end other experts than the
 * reference. */
#include "kernels/cuda/probe.h"

enum { WIDTH = 72, INNER = 72, LAST = 19, EXPERTS = 5, TOP_K = 2, GROUPED_EXPERTS = 36 };

enum matrix_name { GATE_UP, DOWN, LOW_BIT, CODED };

enum stage_name { NORMED, GROUPED_WEIGHTS, WEIGHTS, GATED, PRODUCTS, COMBINED, DRAFTED, REORDERED };

struct pick_lists {
    uint32_t experts[PROBE_ROWS * TOP_K], by_expert[PROBE_ROWS * TOP_K], starts[GROUPED_EXPERTS + 1];
};

static const struct routing SOFTMAX = {EXPERTS, TOP_K, SCORING_SOFTMAX, .scale = 1};
static const struct routing GROUPED = {
    GROUPED_EXPERTS,    TOP_K,        SCORING_SIGMOID, .groups = 6, .kept_groups = 2,
    .normalises = true, .scale = 2.5F};

/* Each expert has a scale of its own, so the weights show which were picked. */
static struct picks route(const struct probe *probe, enum stage_name out, const struct routing *routing)
{
    struct pick_lists *lists = probe->state;
    const struct route_args args = {
        .picks = {lists->experts, probe_rows(probe, out), lists->by_expert, lists->starts, probe->count,
                  TOP_K},
        .logits = probe_numbers(probe, routing->experts),
        .choice_bias = routing->scoring == SCORING_SIGMOID ? probe->inputs->norm_weight : NULL,
        .expert_scales = probe->inputs->numbers,
        .routing = *routing,
        .rows = probe_batch(probe).rows};
    probe->backend->ops->route(probe->backend, &args);
    return args.picks;
}

static void multiply(const struct probe *probe, struct picks picks, enum stage_name out, enum stage_name in,
                     enum matrix_name name)
{
    const struct grouped_matmul_args args = {.out = probe_rows(probe, out),
                                             .out_stride = probe_width(probe, out) / TOP_K,
                                             .in = probe_rows(probe, in),
                                             .in_by_pick = in != NORMED,
                                             .weights = probe->matrices[name],
                                             .bias = name >= LOW_BIT ? NULL : probe->inputs->numbers,
                                             .picks = picks,
                                             .epilogue =
                                                 name == GATE_UP ? EPILOGUE_CLAMPED_SWIGLU : EPILOGUE_STORE};
    probe->backend->ops->grouped_matmul(probe->backend, &args);
}

static void run(const struct probe *probe)
{
    struct backend *backend = probe->backend;
    const struct norm_args norm = probe_norm(probe, NORMED, probe_numbers(probe, WIDTH), NORM_RMS);
    backend->ops->norm(backend, &norm);
    route(probe, GROUPED_WEIGHTS, &GROUPED);
    const struct picks picks = route(probe, WEIGHTS, &SOFTMAX);
    multiply(probe, picks, GATED, NORMED, GATE_UP);
    multiply(probe, picks, PRODUCTS, GATED, DOWN);
    backend->ops->combine(backend, &(struct combine_args){probe_rows(probe, COMBINED), LAST,
                                                          probe_rows(probe, PRODUCTS), LAST, picks});
    multiply(probe, picks, DRAFTED, NORMED, LOW_BIT);
    multiply(probe, picks, REORDERED, NORMED, CODED);
}

struct probe_plan probe_experts_plan(void)
{
    return (struct probe_plan){
        .run = run,
        .stages =
            {
                [NORMED] = {"RMS norm", NUMBER_BF16, WIDTH},
                [GROUPED_WEIGHTS] = {"routing in groups", NUMBER_F32, TOP_K},
                [WEIGHTS] = {"routing", NUMBER_F32, TOP_K},
                [GATED] = {"grouped matmul with clamped SwiGLU", NUMBER_BF16, TOP_K * INNER},
                [PRODUCTS] = {"grouped matmul", NUMBER_F32, TOP_K * LAST},
                [COMBINED] = {"combine", NUMBER_F32, LAST},
                [DRAFTED] = {"low-bit grouped matmul", NUMBER_F32, TOP_K * LAST, .approximate = true},
                [REORDERED] = {"grouped matmul of reordered int8", NUMBER_F32, TOP_K * LAST},
            },
        .matrices =
            {
                [GATE_UP] = {2 * INNER, WIDTH, PROBE_UNSPLIT_OUTPUTS, NUMBER_BF16, MATRIX_PLAIN, EXPERTS},
                [DOWN] = {LAST, INNER, LAST, NUMBER_BF16, MATRIX_PLAIN, EXPERTS},
                [LOW_BIT] = {LAST, WIDTH, LAST, NUMBER_BF16, MATRIX_DRAFT, EXPERTS},
                [CODED] = {LAST,
                           WIDTH,
                           PROBE_UNSPLIT_OUTPUTS,
                           .format = MATRIX_CODED,
                           EXPERTS,
                           {CODE_INT8, SCALE_F32, 32, .has_zeros = true, .reordered = true}},
            },
        .demand = {.rows = PROBE_ROWS,
                   .picks = PROBE_ROWS * TOP_K,
                   .experts = GROUPED_EXPERTS,
                   .expert_inputs = WIDTH,
                   .expert_outputs = 2 * INNER},
        .state_bytes = sizeof(struct pick_lists),
    };
}
