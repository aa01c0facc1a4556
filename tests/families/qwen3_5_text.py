from support.tiny_decoder import ABSENT, FULL, SLIDING, rope, yarn
from support.tiny_hybrid import LINEAR, Hybrid

MROPE = {"mrope_section": [3, 3, 2], "mrope_interleaved": True}
ROPE = rope(rope_theta=1e7, partial_rotary_factor=0.25)

# Its first and last layers are recurrent.
MODEL = Hybrid("qwen3_5_text").having(rope_parameters=ROPE)

VARIANTS = {
    "defaults": MODEL.bare()
    .sized(layers=4, interval=4, hidden=32, kv_heads=4, head_size=256)
    .sized(key_heads=16, value_heads=32, key_size=128, value_size=128)
    .having(
        head_dim=ABSENT,
        num_key_value_heads=ABSENT,
        full_attention_interval=ABSENT,
        linear_num_key_heads=ABSENT,
        linear_num_value_heads=ABSENT,
        linear_key_head_dim=ABSENT,
        linear_value_head_dim=ABSENT,
        linear_conv_kernel_dim=ABSENT,
    ),
    "attention_first_and_last": MODEL.having(layer_types=[FULL, LINEAR, FULL]),
    "no_recurrence": MODEL.sized(interval=1),
    "small_norm_weights": MODEL.sized(norm_spread=0.002, wide=False),
    "bias_tied": MODEL.sized(tied=True).having(attention_bias=True),
    "yarn": MODEL.having(rope_parameters=yarn(partial_rotary_factor=0.5, **MROPE), rms_norm_eps=1e-2),
    "two_taps_equal_heads": MODEL.sized(taps=2, key_heads=4, key_size=64, value_size=32),
    "eight_taps_one_key_head": MODEL.sized(taps=8, key_heads=1),
    "ragged": MODEL.sized(hidden=100, heads=6, head_size=24, value_heads=6, key_size=20, value_size=36),
}

SPELLINGS = {
    "published": MODEL.sized(shards=2).having(
        rope_parameters=ROPE | MROPE,
        layer_types=[LINEAR, FULL, LINEAR],
        attn_output_gate=True,
        mamba_ssm_dtype="float32",
        mlp_only_layers=[],
        mtp_num_hidden_layers=1,
    ),
    "layer_types_beat_the_interval": MODEL.having(
        layer_types=[LINEAR, FULL, LINEAR], full_attention_interval=3
    ),
}

REFUSED = {
    "hidden_act": MODEL.having(hidden_act="gelu_pytorch_tanh"),
    "layer_types": MODEL.having(layer_types=[LINEAR, FULL, SLIDING]),
    "one entry for each layer": MODEL.having(layer_types=[LINEAR, FULL]),
    "full_attention_interval": MODEL.sized(interval=4),
    "no layer is full_attention": MODEL.having(layer_types=[LINEAR] * 3),
    "linear_num_key_heads": MODEL.sized(key_heads=3),
    "linear_conv_kernel_dim": MODEL.sized(taps=9),
}
