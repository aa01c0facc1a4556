/* Adapters, on fixed numbers in place of a matmul's sums. Rows change their adapter in the middle of a tile.
 */
#include "kernels/cuda/probe.h"

enum { WIDTH = 264, INNER = 19, SUMS = 2 * INNER, HIGHEST_RANK = 18, PLACES = 3, RUN_ROWS = 21 };
enum { EXPERTS = 2, TOP_K = 2, TERMS = 2 * EXPERTS };

enum stage_name { NORMED, STORED, GATED };

struct adapter_tables {
    const struct lora_term *adapters[PLACES];
    struct lora_term terms[PLACES][TERMS];
    uint32_t places[PROBE_ROWS];
};

struct lora_state {
    struct adapter_tables tables;
    float sums[PROBE_ROWS * TOP_K * SUMS], weights[PROBE_ROWS * TOP_K];
    uint32_t experts[PROBE_ROWS * TOP_K], by_expert[PROBE_ROWS * TOP_K], starts[EXPERTS + 1];
};

static bool set_up(const struct probe *probe, struct error *err)
{
    static const uint32_t RANKS[PLACES][TERMS] = {{0}, {HIGHEST_RANK, 1, 0, 4}, {3, 0, 5, 2}};
    struct lora_state *state = probe->state;
    struct adapter_tables tables = {0};
    for (size_t place = 1; place < PLACES; place++) {
        tables.adapters[place] = state->tables.terms[place];
        for (size_t i = 0; i < TERMS; i++) {
            const float *factors =
                probe->inputs->numbers + (place * TERMS + i) * HIGHEST_RANK * (WIDTH + SUMS);
            tables.terms[place][i] =
                (struct lora_term){factors, factors + (size_t)HIGHEST_RANK * WIDTH, RANKS[place][i], 0.05F};
        }
    }
    for (uint32_t row = 0; row < PROBE_ROWS; row++) tables.places[row] = (row / RUN_ROWS + 1) % PLACES;
    probe->backend->ops->upload(probe->backend, &state->tables, &tables, sizeof tables);
    return probe->backend->ops->finish(probe->backend, err);
}

static void add_terms(const struct probe *probe, struct lora_args args)
{
    struct backend *backend = probe->backend;
    const struct lora_state *state = probe->state;
    const uint32_t width = MAX(args.picks.top_k, 1) * SUMS;
    const size_t row_bytes = width * sizeof(float);
    const struct copy_args copy = {args.sums,   probe_numbers(probe, width), row_bytes, row_bytes, row_bytes,
                                   probe->count};
    backend->ops->copy(backend, &copy, 1);
    args.sums_stride = SUMS;
    args.in = probe_rows(probe, NORMED);
    args.rows = probe->count;
    args.inputs = WIDTH;
    args.places = state->tables.places + probe->first;
    args.adapters = state->tables.adapters;
    backend->ops->lora(backend, &args);
}

static void run(const struct probe *probe)
{
    struct backend *backend = probe->backend;
    struct lora_state *state = probe->state;
    const struct norm_args norm = probe_norm(probe, NORMED, probe_numbers(probe, WIDTH), NORM_RMS);
    backend->ops->norm(backend, &norm);
    add_terms(probe, (struct lora_args){.sums = probe_rows(probe, STORED),
                                        .part_count = 3,
                                        .part_outputs = {INNER, 9, INNER - 9}});
    const struct route_args route = {
        .picks = {state->experts, state->weights, state->by_expert, state->starts, probe->count, TOP_K},
        .logits = probe_numbers(probe, EXPERTS),
        .routing = {EXPERTS, TOP_K, SCORING_SOFTMAX, .scale = 1},
        .rows = probe_batch(probe).rows};
    backend->ops->route(backend, &route);
    add_terms(probe, (struct lora_args){.sums = state->sums,
                                        .out = probe_rows(probe, GATED),
                                        .out_stride = INNER,
                                        .epilogue = EPILOGUE_SWIGLU,
                                        .part_count = 2,
                                        .part_outputs = {INNER, INNER},
                                        .interleaved = true,
                                        .picks = route.picks,
                                        .experts = EXPERTS});
}

struct probe_plan probe_lora_plan(void)
{
    return (struct probe_plan){
        .set_up = set_up,
        .run = run,
        .stages =
            {
                [NORMED] = {"RMS norm", NUMBER_BF16, WIDTH},
                [STORED] = {"adapters", NUMBER_F32, SUMS},
                [GATED] = {"adapters of experts, with SwiGLU", NUMBER_BF16, TOP_K * INNER},
            },
        .demand = {.rows = PROBE_ROWS, .lora_rows = PROBE_ROWS * TOP_K, .lora_rank = HIGHEST_RANK},
        .state_bytes = sizeof(struct lora_state),
    };
}
