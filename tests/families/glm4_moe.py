from support.files import Tensors
from support.seeded import noise
from support.tiny_decoder import ABSENT, ROUTER_GAIN, Decoder, Weights, linear, rope, yarn
from support.tiny_model import Weight

CORRECTION = "mlp.gate.e_score_correction_bias"


class Glm4Moe(Decoder):
    def attention(self, layer: int) -> Weights:
        yield from self.projections(self.setting("attention_bias", False), output_bias=False)
        if self.setting("use_qk_norm", False):
            yield from self.head_norms()

    def feed_forward(self, layer: int) -> Weights:
        if layer < self.setting("first_k_dense_replace", 1):
            yield from self.mlp("mlp", self.intermediate)
            return
        experts = self.setting("num_local_experts", self.setting("n_routed_experts", 128))
        width = self.setting("moe_intermediate_size")
        yield from linear("mlp.gate", experts, self.hidden, ROUTER_GAIN)
        yield Weight(CORRECTION, (experts,), 0.1)
        for expert in range(experts):
            yield from self.mlp(f"mlp.experts.{expert}", width)
        if shared := width * self.setting("n_shared_experts", 1):
            yield from self.mlp("mlp.shared_experts", shared)
        else:
            for part, shape in [
                ("gate", (0, self.hidden)),
                ("up", (0, self.hidden)),
                ("down", (self.hidden, 0)),
            ]:
                yield Weight(f"mlp.shared_experts.{part}_proj.weight", shape, 1.0)

    def tensors(self) -> Tensors:
        """The correction is published in float32. Far from 0, any narrower type would lose its order."""
        tensors = super().tensors()
        for name in [name for name in tensors if name.endswith(CORRECTION)]:
            tensors[name] = (-20 + 0.1 * noise(f"{self.seed} {name}", tensors[name].shape)).astype("float32")
        return tensors


MODEL = Glm4Moe("glm4_moe", layers=3).having(
    n_routed_experts=12,
    num_experts_per_tok=3,
    moe_intermediate_size=64,
    n_group=4,
    topk_group=2,
    routed_scaling_factor=2.5,
    use_qk_norm=True,
    attention_bias=True,
    rope_parameters=rope(partial_rotary_factor=0.5),
)

VARIANTS = {
    "defaults": MODEL.bare().sized(layers=2).having(moe_intermediate_size=32),
    "one_group": MODEL.having(n_group=1, topk_group=1),
    "every_expert_of_a_group": MODEL.having(topk_group=1),
    "weights_not_normalised": MODEL.having(norm_topk_prob=False),
    "no_dense_layer": MODEL.having(first_k_dense_replace=0),
    "two_dense_layers": MODEL.having(first_k_dense_replace=2),
    "two_shared_experts": MODEL.having(n_shared_experts=2),
    "no_shared_expert": MODEL.having(n_shared_experts=0),
    "plain_attention_tied_gelu": MODEL.sized(tied=True).having(
        use_qk_norm=False, attention_bias=False, hidden_act="gelu_pytorch_tanh"
    ),
    "whole_rotation": MODEL.having(rope_parameters=rope(), partial_rotary_factor=1.0),
    "partial_yarn": MODEL.having(rope_parameters=yarn(partial_rotary_factor=0.25), rms_norm_eps=1e-2),
}

SPELLINGS = {
    "fused": MODEL.sized(fused=True),
    "num_local_experts": MODEL.having(n_routed_experts=ABSENT, num_local_experts=12),
    "published": MODEL.having(
        rope_parameters=ABSENT, rope_theta=10000, rope_scaling=None, partial_rotary_factor=0.5
    ),
    "default_rotation": MODEL.having(rope_parameters=rope()),
}

REFUSED = {
    "n_group": MODEL.having(n_group=5),
    "topk_group": MODEL.having(topk_group=5),
    "num_experts_per_tok": MODEL.having(num_experts_per_tok=7),
}
