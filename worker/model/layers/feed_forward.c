#include "worker/model/layers/feed_forward.h"

#include <math.h>

static void load_branch_norms(struct builder *builder, struct feed_forward *block)
{
    const struct tensor_names *names = &builder->spec->names;
    const uint32_t hidden = builder->spec->hidden;
    block->after_dense = load_norm(builder, names->branch_norms.after_dense, hidden);
    block->before_router =
        load_scaled_norm(builder, names->branch_norms.before_router, "", hidden, (float)(1 / sqrt(hidden)));
    block->before_experts = load_norm(builder, names->branch_norms.before_experts, hidden);
    block->after_experts = load_norm(builder, names->branch_norms.after_experts, hidden);
}

void feed_forward_load(struct builder *builder, const struct feed_forward_spec *spec,
                       struct feed_forward *block)
{
    const struct tensor_names *names = &builder->spec->names;
    const bool routes = spec->experts.routing.experts > 0;
    block->spec = spec;
    builder_begin_block(builder);
    if (spec->dense.width)
        block->dense = mlp_load(builder, &spec->dense, routes ? &names->shared_expert : &names->mlp, NULL);
    if (spec->gates_shared) {
        block->shared_gate = load_exact_linear(
            builder, builder_whole(builder, names->shared_expert_gate, 1, builder->spec->hidden), false);
        block->shared_logits = declare_own(builder, 1, sizeof(float), 1);
    }
    if (routes) block->experts = experts_load(builder, &spec->experts);
    if (routes && spec->dense.width)
        block->routed = declare_columns(builder, builder->hidden, sizeof(float), 1);
    if (spec->separate_norms) load_branch_norms(builder, block);
}

static void norm_branch(const struct flow *flow, const struct norm *norm, const struct columns *branch)
{
    flow_norm_in_place(flow, norm, flow_memory(flow, branch), norm->width, flow->rows.count);
}

static void run_experts_apart(struct flow *flow, const struct feed_forward *block)
{
    norm_branch(flow, &block->after_dense, &flow->stream->output);
    normalise(flow, &block->before_router);
    experts_route(flow, &block->experts);
    normalise(flow, &block->before_experts);
    experts_run(flow, &block->experts, &block->routed);
    norm_branch(flow, &block->after_experts, &block->routed);
}

void feed_forward_run(struct flow *flow, const struct feed_forward *block)
{
    const struct columns *output = &flow->stream->output;
    const bool is_dense = block->spec->dense.width > 0;
    if (is_dense) mlp_run(flow, &block->dense, NULL, output);
    if (block->spec->experts.routing.experts == 0) return;
    if (block->spec->gates_shared) {
        flow_project(flow, &block->shared_gate, flow->input, EPILOGUE_STORE, &block->shared_logits);
        flow_update(flow, output, POINTWISE_GATE_ROW, &block->shared_logits, 0);
    }
    if (block->spec->separate_norms) {
        run_experts_apart(flow, block);
    } else {
        experts_route(flow, &block->experts);
        experts_run(flow, &block->experts, is_dense ? &block->routed : output);
    }
    if (is_dense) flow_update(flow, output, POINTWISE_ADD, &block->routed, 1);
}
