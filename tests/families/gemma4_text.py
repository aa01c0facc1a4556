from support.tiny_decoder import ABSENT, FULL, ROUTER_GAIN, SLIDING, Decoder, Weights, linear, rope, yarn
from support.tiny_model import QUERY_KEY_GAIN, Weight


class Gemma4(Decoder):
    tied_by_default = True

    def is_full(self, layer: int) -> bool:
        types = self.setting("layer_types")
        return layer == self.layers - 1 or (types[layer] == FULL if types else layer % 6 == 5)

    def is_shared(self, layer: int) -> bool:
        return bool(layer >= self.layers - self.setting("num_kv_shared_layers", 0))

    def key_heads(self, layer: int) -> tuple[int, int]:
        """How many the layer has, and their size."""
        if "per_layer_config" in self.config():
            own = {int(key): value for key, value in self.setting("per_layer_config").items()}.get(layer, {})
            return own.get("num_key_value_heads", self.kv_heads), own.get("head_dim", self.head_size)
        if not self.is_full(layer):
            return self.kv_heads, self.head_size
        count = self.setting("attention_k_eq_v") and self.setting("num_global_key_value_heads")
        return count or self.kv_heads, self.setting("global_head_dim", 512)

    def embeddings(self) -> Weights:
        yield from super().embeddings()
        if width := self.setting("hidden_size_per_layer_input", 256):
            rows = self.setting("vocab_size_per_layer_input")
            yield Weight("embed_tokens_per_layer.weight", (rows, self.layers * width), width**-0.5)
            yield from linear("per_layer_model_projection", self.layers * width, self.hidden)
            yield self.norm("per_layer_projection_norm", width)

    def layer(self, layer: int) -> Weights:
        yield from super().layer(layer)
        yield self.norm("pre_feedforward_layernorm")
        yield self.norm("post_feedforward_layernorm")
        yield Weight("layer_scalar", (1,), 0.1, 0.75)
        if width := self.setting("hidden_size_per_layer_input", 256):
            yield from linear("per_layer_input_gate", width, self.hidden, 0.4)
            yield from linear("per_layer_projection", self.hidden, width)
            yield self.norm("post_per_layer_input_norm")

    def attention(self, layer: int) -> Weights:
        count, size = self.key_heads(layer)
        unused = ["v_proj"] if self.is_full(layer) and self.setting("attention_k_eq_v") else []
        unused += ["k_proj", "v_proj", "k_norm"] if self.is_shared(layer) else []
        bias = self.setting("attention_bias", False)
        weights = [
            *self.sized(kv_heads=count, head_size=size).projections(bias),
            self.norm("q_norm", size, QUERY_KEY_GAIN / size**0.5),  # Nothing else scales the scores.
            self.norm("k_norm", size, QUERY_KEY_GAIN),
        ]
        yield from (weight for weight in weights if not weight.name.startswith(tuple(unused)))

    def feed_forward(self, layer: int) -> Weights:
        doubled = self.is_shared(layer) and self.setting("use_double_wide_mlp")
        yield from self.mlp("mlp", self.intermediate * (2 if doubled else 1))
        if not self.setting("enable_moe_block"):
            return
        experts, width = self.setting("num_experts"), self.setting("moe_intermediate_size")
        yield from linear("router.proj", experts, self.hidden, ROUTER_GAIN)
        yield Weight("router.scale", (self.hidden,), 2.0, self.hidden**0.5)
        yield Weight("router.per_expert_scale", (experts,), 0.3, 1.0)
        yield Weight("experts.gate_up_proj", (experts, 2 * width, self.hidden), self.hidden**-0.5)
        yield Weight("experts.down_proj", (experts, self.hidden, width), width**-0.5)
        yield self.norm("pre_feedforward_layernorm_2")
        yield self.norm("post_feedforward_layernorm_1")
        yield self.norm("post_feedforward_layernorm_2")


PROPORTIONAL = rope("proportional", partial_rotary_factor=0.25, rope_theta=2e4)
PLAIN = Gemma4("gemma4_text", layers=3).having(
    sliding_window=8,
    layer_types=[SLIDING, SLIDING, FULL],
    global_head_dim=128,
    hidden_size_per_layer_input=0,
    rope_parameters={SLIDING: rope(rope_theta=500.0), FULL: PROPORTIONAL},
)
INPUTS = {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": PLAIN.vocabulary}
EXPERTS = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 64}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
SHARING = PLAIN.sized(layers=5).having(
    layer_types=[SLIDING, FULL, SLIDING, SLIDING, FULL], num_kv_shared_layers=2
)
MODEL = SHARING.having(
    **INPUTS, **EXPERTS, **KEYS_AS_VALUES, use_double_wide_mlp=True, final_logit_softcapping=30.0
)

VARIANTS = {
    "plain": PLAIN,
    "defaults": MODEL.bare("vocab_size_per_layer_input")
    .sized(layers=7, kv_heads=4, head_size=256)
    .having(head_dim=ABSENT, num_key_value_heads=ABSENT),
    "shared_kv": SHARING,
    "double_wide_mlp": SHARING.having(use_double_wide_mlp=True),
    "per_layer_inputs": PLAIN.having(**INPUTS),
    "longer_table_of_inputs": PLAIN.having(hidden_size_per_layer_input=64, vocab_size_per_layer_input=512),
    "experts": PLAIN.having(**EXPERTS),
    "keys_as_values": PLAIN.having(**KEYS_AS_VALUES),
    "global_key_heads_need_k_eq_v": PLAIN.having(num_global_key_value_heads=1, global_head_dim=96),
    "last_layer_is_made_full": PLAIN.having(layer_types=[FULL, SLIDING, SLIDING]),
    "largest_heads": SHARING.sized(heads=2, kv_heads=1, head_size=256).having(global_head_dim=512),
    "bias_untied_silu": MODEL.sized(tied=False).having(attention_bias=True, hidden_activation="silu"),
    "large_epsilon": MODEL.having(rms_norm_eps=0.05),
    "one_head_size": PLAIN.having(per_layer_config={}),
    "scaled_rope": PLAIN.having(rope_parameters={SLIDING: yarn(), FULL: PROPORTIONAL | {"factor": 4.0}}),
}

GLOBAL_HEADS = {"head_dim": 128, "num_key_value_heads": 1}
SPELLINGS = {
    "per_layer_config": MODEL.having(
        global_head_dim=ABSENT,
        num_global_key_value_heads=ABSENT,
        per_layer_config={"01": GLOBAL_HEADS, "4": GLOBAL_HEADS},
    ),
    # It concerns images alone.
    "bidirectional_vision": MODEL.having(use_bidirectional_attention="vision"),
}

REFUSED = {
    "use_bidirectional_attention": MODEL.having(use_bidirectional_attention="all"),
    "num_kv_shared_layers": SHARING.having(num_kv_shared_layers=4),
    "vocab_size_per_layer_input": MODEL.having(vocab_size_per_layer_input=100),
    "top_k_experts": MODEL.having(top_k_experts=None),
    "per_layer_config": PLAIN.having(per_layer_config={"1": {"skip": ["attention"]}}),
}
