#include "worker/model/tensor_names.h"

#include <string.h>

#include "common/memory.h"

/* As transformers holds experts in memory, and so as a trainer's state dict has them. */
static const struct tensor_alias fused_experts[] = {
    {"experts.gate_up_proj", {"experts.*.gate_proj.weight", "experts.*.up_proj.weight"}},
    {"experts.down_proj", {"experts.*.down_proj.weight"}},
    {0},
};

const struct tensor_names llama_tensor_names = {
    .prefix = "model.",
    .embedding = "embed_tokens",
    .final_norm = "norm",
    .head = "lm_head",
    .layers = "layers",
    .before_mixer = "input_layernorm",
    .before_feed_forward = "post_attention_layernorm",
    .attention = {.query = "self_attn.q_proj",
                  .key = "self_attn.k_proj",
                  .value = "self_attn.v_proj",
                  .output = "self_attn.o_proj",
                  .query_norm = "self_attn.q_norm",
                  .key_norm = "self_attn.k_norm",
                  .sinks = "self_attn.sinks"},
    .mlp = {"mlp.gate_proj", "mlp.up_proj", .down = "mlp.down_proj"},
    .shared_expert = {"mlp.shared_experts.gate_proj", "mlp.shared_experts.up_proj",
                      .down = "mlp.shared_experts.down_proj"},
    .expert = {"mlp.experts.*.gate_proj", "mlp.experts.*.up_proj", .down = "mlp.experts.*.down_proj"},
    .router = {.scores = "mlp.gate", .choice_bias = "mlp.gate.e_score_correction_bias"},
    .aliases = fused_experts,
};

char *expert_tensor_name(const char *name, uint32_t expert, const char *suffix)
{
    const char *star = strrchr(name, '*');
    return star ? string_format("%.*s%u%s%s", (int)(star - name), name, expert, star + 1, suffix)
                : string_format("%s%s", name, suffix);
}
