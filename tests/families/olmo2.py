from dataclasses import dataclass

from support.files import Tensors
from support.tiny_decoder import ABSENT, Decoder, Weights, rope, yarn
from support.tiny_model import QUERY_KEY_GAIN


@dataclass(frozen=True)
class Olmo2(Decoder):
    first_key_head_scale: float = 1.0  # The norm spans all heads, so this changes the others too.

    def attention(self, layer: int) -> Weights:
        yield from super().attention(layer)
        yield self.norm("q_norm", self.heads * self.head_size, QUERY_KEY_GAIN)
        yield self.norm("k_norm", self.kv_heads * self.head_size, QUERY_KEY_GAIN)

    def layer_norms(self) -> Weights:
        yield self.norm("post_attention_layernorm", mean=0.4)
        yield self.norm("post_feedforward_layernorm", mean=0.4)

    def tensors(self) -> Tensors:
        tensors = super().tensors()
        for layer in range(self.layers):
            tensors[f"model.layers.{layer}.self_attn.k_proj.weight"][: self.head_size] *= (
                self.first_key_head_scale
            )
        return tensors


MODEL = Olmo2("olmo2").having(rms_norm_eps=1e-6, rope_parameters=rope(rope_theta=5e5))

VARIANTS = {
    "defaults": MODEL.bare().sized(heads=2).having(head_dim=ABSENT, num_key_value_heads=ABSENT),
    "one_large_key_head": MODEL.sized(first_key_head_scale=10.0),
    "bias_tied_gelu": MODEL.sized(tied=True).having(attention_bias=True, hidden_act="gelu_pytorch_tanh"),
    "yarn": MODEL.having(rope_parameters=yarn(), rms_norm_eps=1e-2),
    "ragged": MODEL.sized(hidden=100, heads=6, head_size=20, intermediate=150),
}

SPELLINGS = {
    "published": MODEL.having(rope_parameters=ABSENT, rope_theta=500000, rope_scaling=None),
    "keys_of_other_families": MODEL.having(sliding_window=8),
}
