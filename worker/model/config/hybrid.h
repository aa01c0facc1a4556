/* What Qwen3.5 and Qwen3-Next share: gated delta nets between layers of gated attention. */
#pragma once

#include "worker/model/config/family.h"

/* With the projections of a delta net as Qwen3.5 stores them. */
void name_hybrid_tensors(struct tensor_names *names);

/* Fills in the whole spec, with a dense block in every layer. */
void read_hybrid(struct config_reader *reader, struct usual_defaults defaults);

/* A block of experts beside a gated shared one, for after that. */
struct feed_forward_spec read_hybrid_experts(struct config_reader *reader, uint32_t count, uint32_t top_k);
