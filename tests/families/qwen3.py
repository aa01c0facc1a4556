from support.tiny_decoder import FULL, SLIDING, Decoder, Weights, yarn


class Qwen3(Decoder):
    def attention(self, layer: int) -> Weights:
        yield from super().attention(layer)
        yield from self.head_norms()


MODEL = Qwen3("qwen3", layers=4).having(
    rope_parameters=yarn(),
    use_sliding_window=True,
    sliding_window=8,
    layer_types=[SLIDING, FULL, FULL, SLIDING],
)

VARIANTS = {"layer_types": MODEL.having(layer_types=[FULL, SLIDING, SLIDING, FULL], attention_bias=True)}
