"""The kinds of RoPE are tried here, since all families share them."""

from support.tiny_decoder import ABSENT, Decoder, Weights, rope, yarn


class Llama(Decoder):
    def feed_forward(self, layer: int) -> Weights:
        yield from self.mlp("mlp", self.intermediate, self.setting("mlp_bias", False))


ORIGINAL = "original_max_position_embeddings"
MODEL = Llama("llama").having(rope_parameters=yarn())

VARIANTS = {
    "biases_gelu": MODEL.having(attention_bias=True, mlp_bias=True, hidden_act="gelu_pytorch_tanh"),
    "yarn_not_truncated": MODEL.having(rope_parameters=yarn(truncate=False)),
    "yarn_betas": MODEL.having(rope_parameters=yarn(beta_fast=8, beta_slow=2.0)),
    "yarn_mscale": MODEL.having(rope_parameters=yarn(mscale=0.707, mscale_all_dim=1.5)),
    "yarn_attention_factor": MODEL.having(
        rope_parameters=yarn(attention_factor=0.8, mscale=2.0, mscale_all_dim=1.0)
    ),
    "yarn_from_the_whole_context": MODEL.having(rope_parameters=rope("yarn", factor=4.0)),
    "yarn_factor_below_one": MODEL.having(rope_parameters=yarn(factor=0.5)),
    # In these two the ramp ends past the last pair.
    "yarn_long_ramp": MODEL.having(rope_parameters=yarn(rope_theta=100.0, **{ORIGINAL: 1024})),
    "yarn_long_original": MODEL.sized(compared_tokens=500).having(rope_parameters=yarn(**{ORIGINAL: 131072})),
    "yarn_ramp_of_no_length": MODEL.having(rope_parameters=yarn(beta_fast=4, beta_slow=4, truncate=False)),
    "proportional": MODEL.having(rope_parameters=rope("proportional", partial_rotary_factor=0.25)),
    # transformers' Llama turns the whole head, whatever this says.
    "partial_rotary_factor": MODEL.having(rope_parameters=rope(), partial_rotary_factor=0.5),
    **{f"heads_of_{size}": MODEL.sized(heads=2, kv_heads=1, head_size=size) for size in (80, 96, 256, 512)},
}

SPELLINGS = {
    "rope_scaling": MODEL.having(
        rope_parameters=ABSENT, rope_scaling={"type": "yarn", "factor": 8, ORIGINAL: 128}
    ),
    "yarn_defaults": MODEL.having(
        rope_parameters=yarn(truncate=True, beta_fast=0, beta_slow=None, attention_factor=None)
    ),
    "yarn_mscale_alone": MODEL.having(rope_parameters=yarn(mscale=2.0)),
    "yarn_factor_implied": MODEL.having(rope_parameters=yarn(factor=None)),
    "original_length_outside": MODEL.having(rope_parameters=yarn(**{ORIGINAL: 512}), **{ORIGINAL: 128}),
}

REFUSED = {
    "partial_rotary_factor": MODEL.having(partial_rotary_factor=0.5),  # With scaling, transformers fails.
    "dynamic": MODEL.having(rope_parameters=rope("dynamic", factor=2.0)),
    "factor": MODEL.having(rope_parameters=yarn(factor=0)),
}
