/* Projections of one input that run as one matrix: queries, keys and values, or a gate and what it opens.
 * Where a checkpoint quantises them in ways that no one matrix can hold, they run as several. */
#pragma once

#include "worker/model/layers/flow.h"

struct fused {
    struct linear matrices[MAX_PARTS];
    uint32_t first_columns[MAX_PARTS];
    uint32_t count;
    struct columns ungated; /* Only if a gate runs apart: its floats, and then those that it opens. */
};

/* As load_linear. */
struct fused load_fused(struct builder *builder, struct weight_mapping mapping, bool biased);
/* For one with an epilogue: declares what it needs beside `out`. */
void fused_declare(struct builder *builder, struct fused *fused, const struct columns *out);

/* As flow_project, from the flow's input. `picks` is NULL unless it is a stack. */
void fused_project(const struct flow *flow, const struct fused *fused, const struct picks *picks,
                   enum epilogue epilogue, const struct columns *out);
