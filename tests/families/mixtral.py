from support.files import Tensors
from support.tiny_decoder import ABSENT, ROUTER_GAIN, Decoder, Weights, fuse_experts, linear, rope, yarn


class Mixtral(Decoder):
    def attention(self, layer: int) -> Weights:
        yield from self.projections(bias=False)

    def feed_forward(self, layer: int) -> Weights:
        experts = self.setting("num_experts", self.setting("num_local_experts", 8))
        yield from linear("block_sparse_moe.gate", experts, self.hidden, ROUTER_GAIN)
        for expert in range(experts):
            yield from linear(f"block_sparse_moe.experts.{expert}.w1", self.intermediate, self.hidden)
            yield from linear(f"block_sparse_moe.experts.{expert}.w2", self.hidden, self.intermediate)
            yield from linear(f"block_sparse_moe.experts.{expert}.w3", self.intermediate, self.hidden)

    def fuse(self, tensors: Tensors) -> Tensors:
        fused = fuse_experts(tensors, "w1", "w3", "w2")
        return {name.replace("block_sparse_moe", "mlp"): tensor for name, tensor in fused.items()}


MODEL = Mixtral("mixtral", intermediate=96).having(
    num_local_experts=6, num_experts_per_tok=2, rope_parameters=rope()
)

VARIANTS = {
    "defaults": MODEL.bare()
    .sized(heads=8, kv_heads=8, head_size=16)
    .having(head_dim=None, num_key_value_heads=ABSENT),
    "window": MODEL.having(sliding_window=8),
    "tied_gelu": MODEL.sized(tied=True, seed=1).having(hidden_act="gelu_new", num_experts_per_tok=4),
    "yarn": MODEL.having(rope_parameters=yarn(), rms_norm_eps=1e-2),
}

SPELLINGS = {
    "fused": MODEL.sized(fused=True),
    "num_experts": MODEL.having(num_local_experts=ABSENT, num_experts=6),
    # The noise is for training alone.
    "published": MODEL.having(
        rope_parameters=ABSENT, rope_theta=1e4, sliding_window=None, router_jitter_noise=0.1
    ),
    "keys_of_other_families": MODEL.having(attention_bias=True, norm_topk_prob=False),
}

REFUSED = {"num_experts_per_tok": MODEL.having(num_experts_per_tok=0)}
