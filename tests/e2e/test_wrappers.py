"""The folder of a multimodal model is served as its text part."""

import re

import numpy as np
import pytest

import families
from golden import cases, family_cases
from support.admin import load
from support.examples import assert_same_model, refused
from support.files import edit_json, read_json, write_json, write_tensors
from support.tiny_model import TinyModel
from support.tiny_tokenizer import EOS_ID, prompt_ids, write_tokenizer

# The class in transformers, the text part, and tensors of the other parts.
WRAPPERS = {
    "gemma3": (
        "Gemma3ForConditionalGeneration",
        families.model("gemma3_text"),
        [
            "vision_tower.vision_model.post_layernorm.weight",
            "multi_modal_projector.mm_input_projection_weight",
        ],
    ),
    "gemma4": (
        "Gemma4ForConditionalGeneration",
        families.model("gemma4_text"),
        [
            "vision_tower.encoder.layers.0.self_attn.q_proj.input_max",
            "vision_tower.std_scale",
            "audio_tower.layers.0.self_attn.per_dim_scale",
            "embed_vision.embedding_projection.weight",
            "embed_audio.embedding_projection.weight",
        ],
    ),
    "mistral3": (
        "Mistral3ForConditionalGeneration",
        TinyModel("mistral"),
        ["vision_tower.ln_pre.weight", "multi_modal_projector.patch_merger.merging_layer.weight"],
    ),
    "llava": (
        "LlavaForConditionalGeneration",
        TinyModel("qwen2"),
        ["vision_tower.vision_model.embeddings.class_embedding", "multi_modal_projector.linear_1.bias"],
    ),
    "qwen3_5": (
        "Qwen3_5ForConditionalGeneration",
        families.model("qwen3_5_text"),
        ["visual.patch_embed.proj.weight", "visual.blocks.0.attn.qkv.bias"],
    ),
    "qwen3_5_moe": (
        "Qwen3_5MoeForConditionalGeneration",
        families.model("qwen3_5_moe_text"),
        ["visual.merger.linear_fc1.weight"],
    ),
}


def text_outside(text, others):
    return {f"language_model.{name}": each for name, each in text.items()} | others


def text_inside(text, others):
    inner = {name.replace("model.", "model.language_model.", 1): each for name, each in text.items()}
    return inner | {f"model.{name}": each for name, each in others.items()}


def write_wrapper(folder, kind, layout=text_inside, model=None, **outer):
    architecture, usual, others = WRAPPERS[kind]
    model = model or usual
    text_config = read_json(model.write(folder) / "config.json")
    text_config.pop("architectures", None)
    vision_config = {"hidden_size": 32, "num_hidden_layers": 1}
    config = {"model_type": kind, "architectures": [architecture], "vision_config": vision_config}
    write_json(folder / "config.json", config | {"text_config": text_config} | outer)
    write_tensors(folder, layout(model.tensors(), dict.fromkeys(others, np.ones(8, np.float32))), shards=2)
    return folder


def assert_no_warning(server, kind):
    """But that transformers gives Qwen3.5 a tokenizer class which the tiny tokenizer does not fit."""
    subjects = re.findall(r"warning: (\S*)", server.log)
    assert subjects == ["tokenizer:"] * kind.startswith("qwen3_5")


def edit_text_config(folder, *removed):
    text_config = read_json(folder / "config.json")["text_config"]
    kept = {key: value for key, value in text_config.items() if key not in removed}
    edit_json(folder / "config.json", text_config=kept)
    return folder


@pytest.mark.parametrize("layout", [text_outside, text_inside])
@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_wrapper_has_the_bits_of_its_text_part(serve, start_server, tiny, tmp_path, kind, layout):
    outer = {"tie_word_embeddings": False} if kind == "mistral3" else {}
    server = start_server(write_wrapper(tmp_path, kind, layout, **outer), draft="none")
    assert_same_model(server, serve(tiny(WRAPPERS[kind][1]), draft="none"))
    assert_no_warning(server, kind)


@pytest.mark.parametrize(
    ("kind", "model"),
    [(kind, WRAPPERS[kind][1]) for kind in ("gemma3", "gemma4", "mistral3")] + [("llava", TinyModel())],
)
def test_each_wrapper_has_a_default_text_part(serve, start_server, tiny, tmp_path, kind, model):
    edit_text_config(write_wrapper(tmp_path, kind, model=model), "model_type")
    assert_same_model(start_server(tmp_path, draft="none"), serve(tiny(model), draft="none"))


def test_qwen3_5_may_name_the_class_of_its_text_part(serve, start_server, tiny, tmp_path):
    server = start_server(
        write_wrapper(tmp_path, "qwen3_5", architectures=["Qwen3_5ForCausalLM"]), draft="none"
    )
    assert_same_model(server, serve(tiny(WRAPPERS["qwen3_5"][1]), draft="none"))


@pytest.mark.parametrize(("kind", "outer"), [("mistral3", {}), ("llava", {"tie_word_embeddings": True})])
def test_the_wrapper_may_tie_the_head(serve, start_server, tiny, tmp_path, kind, outer):
    model = TinyModel("mistral", tied=True)
    edit_text_config(write_wrapper(tmp_path, kind, model=model, **outer), "tie_word_embeddings")
    assert_same_model(start_server(tmp_path, draft="none"), serve(tiny(model), draft="none"))


@pytest.mark.parametrize(("outer", "ids"), [({}, [EOS_ID, 9]), ({"eos_token_id": [EOS_ID, 7]}, [EOS_ID, 7])])
def test_the_wrappers_end_ids_come_before_the_text_parts(start_server, tmp_path, outer, ids):
    model = families.model("gemma3_text").having(eos_token_id=[EOS_ID, 9])
    (write_wrapper(tmp_path, "gemma3", model=model, **outer) / "generation_config.json").unlink()
    assert start_server(tmp_path).get_model().eos_token_ids == ids


REFUSED = {
    "quantization_config": {"quantization_config": {"quant_method": "hqq"}},
    "text_config": {"text_config": "gemma3_text"},
    "OwnForConditionalGeneration": {"architectures": ["OwnForConditionalGeneration"], "auto_map": {}},
    "ministral3": {"model_type": "mistral3", "text_config": {"model_type": "ministral3"}},
    # Its text part attends to the image, and its prompt in both directions.
    "paligemma": {"model_type": "paligemma", "architectures": ["PaliGemmaForConditionalGeneration"]},
}


@pytest.mark.parametrize("words", REFUSED)
def test_a_wrapper_is_refused_by_name(failed_start, tmp_path_factory, words):
    assert words in failed_start(write_wrapper(tmp_path_factory.mktemp("model"), "gemma3", **REFUSED[words]))


def test_an_unexpected_tensor_of_the_text_part_stops_the_start(failed_start, tmp_path):
    def layout(text, others):
        return text_inside(text | {"model.layers.0.mlp.up_proj.bias": np.ones(8, np.float32)}, others)

    assert "layers.0.mlp.up_proj.bias" in failed_start(write_wrapper(tmp_path, "gemma3", layout))


def test_the_image_token_may_lie_past_the_last_row(start_server, tmp_path):
    """So it does in Gemma 3 1B, which has the tokenizer of the larger ones."""
    model = families.model("gemma3_text")
    edit_json(model.write(tmp_path) / "tokenizer_config.json", image_token="<image_soft_token>")
    server = start_server(tmp_path)
    family_cases.check(server, "gemma3_text")
    with refused("prompt"):
        server.generate("a<image_soft_token>", 1)


def test_new_weights_may_come_wrapped_or_bare(start_server, tiny, tmp_path, tmp_path_factory):
    model = families.model("gemma3_text")
    server = start_server(write_wrapper(tmp_path, "gemma3"), weights_dir=tmp_path_factory.getbasetemp())
    first = server.get_model().fingerprint
    load(server, tiny(model, seed=1))
    assert_same_model(server, start_server(tiny(model, seed=1)))
    assert load(server, tmp_path) == first


@pytest.mark.full
@pytest.mark.parametrize("as_published", [True, False])
@pytest.mark.parametrize(
    ("kind", "model"),
    [
        *((kind, WRAPPERS[kind][1]) for kind in WRAPPERS),
        ("gemma3", families.model("gemma3_text/softcapping")),  # The wrapper does not apply the cap.
        ("qwen3_5", families.model("qwen3_5_text/bias_tied")),
        ("llava", families.model("qwen3_moe")),
        ("llava", families.model("granitemoe")),  # Nor does this one scale the logits.
    ],
)
def test_a_wrapper_straight_from_save_pretrained(start_server, tiny, tmp_path, kind, model, as_published):
    import transformers

    from golden import make_logprobs

    text = make_logprobs.load(tiny(model))
    tower = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        kind,
        text_config=text.config.to_dict(),
        vision_config=tower | {"intermediate_size": 32},
        tie_word_embeddings=text.config.tie_word_embeddings,
        **({"audio_config": tower} if kind == "gemma4" else {"image_token_index": 32000}),
    )
    wrapper = transformers.AutoModelForImageTextToText.from_config(config, dtype="float32").eval()
    wrapper.model.language_model.load_state_dict(text.model.state_dict())
    wrapper.lm_head.load_state_dict(text.lm_head.state_dict())
    wrapper.save_pretrained(tmp_path, save_original_format=as_published)
    write_tokenizer(tmp_path)
    server = start_server(tmp_path)
    cases.check_scoring(server, make_logprobs.expected_values(wrapper, prompt_ids(100)))
    assert_no_warning(server, kind)
