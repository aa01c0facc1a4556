from support.files import Tensors
from support.tiny_decoder import ABSENT, ROUTER_GAIN, Decoder, Weights, linear, rope, yarn
from support.tiny_model import Weight


class GraniteMoe(Decoder):
    def feed_forward(self, layer: int) -> Weights:
        experts, hidden, width = self.setting("num_local_experts", 8), self.hidden, self.intermediate
        yield from linear("block_sparse_moe.router.layer", experts, hidden, ROUTER_GAIN)
        yield Weight("block_sparse_moe.input_linear.weight", (experts, 2 * width, hidden), hidden**-0.5)
        yield Weight("block_sparse_moe.output_linear.weight", (experts, hidden, width), width**-0.5)

    def fuse(self, tensors: Tensors) -> Tensors:
        return {
            name.replace("input_linear.weight", "experts.gate_up_proj")
            .replace("output_linear.weight", "experts.down_proj")
            .replace("router.layer", "router"): tensor
            for name, tensor in tensors.items()
        }


MODEL = GraniteMoe("granitemoe", intermediate=96, tied=True).having(
    num_local_experts=8,
    num_experts_per_tok=3,
    embedding_multiplier=3,
    attention_multiplier=0.09,
    residual_multiplier=0.6,
    logits_scaling=1.5,
    rope_parameters=rope(rope_theta=1.5e6),
)

VARIANTS = {
    # The default attention_multiplier is 1, whatever the size of a head.
    "defaults": MODEL.bare()
    .sized(tied=None, heads=16, kv_heads=16, head_size=8)
    .having(head_dim=ABSENT, num_key_value_heads=ABSENT),
    "bias_untied_gelu": MODEL.sized(tied=False).having(attention_bias=True, hidden_act="gelu_pytorch_tanh"),
    "yarn": MODEL.having(rope_parameters=yarn(), rms_norm_eps=1e-2),
}

SPELLINGS = {
    "fused": MODEL.sized(fused=True),
    "published": MODEL.having(rope_parameters=ABSENT, rope_theta=1.5e6, rope_scaling=None),
    "keys_of_other_families": MODEL.having(sliding_window=8),
}

REFUSED = {"logits_scaling": MODEL.having(logits_scaling=0)}
