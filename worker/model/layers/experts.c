#include "worker/model/layers/experts.h"

struct experts experts_load(struct builder *builder, const struct experts_spec *spec)
{
    const struct tensor_names *names = &builder->spec->names;
    const uint32_t count = spec->routing.experts, top_k = spec->routing.top_k;
    struct experts experts = {.routing = spec->routing, .index = builder->expert_layers++};
    experts.router =
        load_exact_linear(builder, builder_whole(builder, names->router.scores, count, builder->spec->hidden),
                          spec->router_bias);
    if (spec->choice_bias) experts.choice_bias = load_tensor(builder, names->router.choice_bias, count);
    if (spec->expert_scales) experts.expert_scales = load_tensor(builder, names->router.expert_scales, count);
    experts.stack = mlp_load(builder, &spec->each, &names->expert, &spec->routing);

    experts.logits = declare_own(builder, count, sizeof(float), 1);
    experts.weights = declare_own(builder, top_k, sizeof(float), 1);
    experts.by_expert = declare_own(builder, top_k, sizeof(uint32_t), 1);
    experts.starts = declare_own(builder, count + 1, sizeof(uint32_t), 1); /* Only one row of it is used. */
    experts.outputs = declare_own(builder, builder->hidden.own.count, sizeof(float), top_k);
    builder_demand(builder, (struct backend_demand){.picks = top_k});
    return experts;
}

static struct picks picks_of(const struct flow *flow, const struct experts *experts)
{
    const size_t first_row = (size_t)experts->index * flow->capacity + flow->rows.first;
    return (struct picks){.experts = flow->routed_experts + first_row * experts->routing.top_k,
                          .weights = flow_memory(flow, &experts->weights),
                          .by_expert = flow_memory(flow, &experts->by_expert),
                          .starts = flow_memory(flow, &experts->starts),
                          .rows = flow->rows.count,
                          .top_k = experts->routing.top_k};
}

void experts_route(const struct flow *flow, const struct experts *experts)
{
    flow_project(flow, &experts->router, flow->input, EPILOGUE_STORE, &experts->logits);
    const struct route_args args = {.picks = picks_of(flow, experts),
                                    .logits = flow_memory(flow, &experts->logits),
                                    .choice_bias = experts->choice_bias,
                                    .expert_scales = experts->expert_scales,
                                    .routing = experts->routing,
                                    .rows = flow->batch->rows + flow->rows.first};
    flow->device->ops->route(flow->device->backend, &args);
}

void experts_run(const struct flow *flow, const struct experts *experts, const struct columns *out)
{
    const struct picks picks = picks_of(flow, experts);
    const struct combine_args sum = {.out = flow_own_memory(flow, out),
                                     .out_stride = out->split.total,
                                     .in = flow_memory(flow, &experts->outputs),
                                     .width = out->split.own.count,
                                     .picks = picks};
    mlp_run(flow, &experts->stack, &picks, &experts->outputs);
    flow->device->ops->combine(flow->device->backend, &sum);
    flow_gather(flow, out);
}
