/* Per-layer inputs, as Gemma 4 has them. Each token has a short vector for each layer, made of a second
 * embedding and a projection of the first. A third block in the layer gates it into the residual stream. */
#pragma once

#include "worker/model/layers/flow.h"

struct layer_inputs {
    uint32_t layer_count;
    struct matrix *table;
    struct linear projection;
    struct norm norm, unchanged;
    struct columns inputs, looked_up;
};

struct input_gate {
    const struct layer_inputs *inputs; /* NULL in a model without them. */
    uint32_t layer;
    enum pointwise_kind kind;
    struct linear gate, output;
    struct norm before, after;
    struct columns opened, gated;
};

/* Before any layer's block, since the inputs last for the whole pass. */
const struct layer_inputs *layer_inputs_load(struct builder *builder);
/* From the rows' tokens and their embeddings, which the residual stream holds. */
void layer_inputs_run(struct flow *flow, const struct layer_inputs *inputs);

void input_gate_load(struct builder *builder, const struct layer_inputs *inputs, uint32_t layer,
                     struct input_gate *gate);
void input_gate_run(const struct flow *flow, const struct input_gate *gate);
