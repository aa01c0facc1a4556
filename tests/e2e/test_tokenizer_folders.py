"""A folder's tokenizer files are read together as AutoTokenizer reads them, or the start warns."""

import json
import random
import shutil

import grpc
import pytest
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from support import chat_reference, published
from support.api import pb, rpc
from support.chat_reference import turns
from support.family_tokenizers import family_json
from support.files import damage, drop_a_merge, edit_json, read_json, write_json
from support.sample_texts import PROSE, SCRIPTS
from support.text_driver import EncodeError, LoadError
from support.tiny_model import TinyModel
from support.tiny_tokenizer import EOS_ID, VOCABULARY, tokenizer_json

SPELLINGS = "<a> <b> <c>x<|endoftext|> <|im_end|> <|padding|> <think> the <unk> <s> </s> <mask>\t<eos>"
TEXTS = ["a</s>b", " a", "x\n\n1. a 1234 e\u0301", SPELLINGS, SPELLINGS.replace(" ", ""), PROSE]
TEXTS += SCRIPTS[3:5]  # With combining marks.
TEMPLATE = (
    "{{ [bos_token, eos_token, unk_token, pad_token, mask_token, image_token, mine]"
    " | map('string') | join('/') }}\r\n"
)
HELLO = turns("user", "Hello")


def token(content, **flags):
    plain = dict.fromkeys(["lstrip", "normalized", "rstrip", "single_word", "special"], False)
    return {"content": content} | plain | flags


def file_of(family):
    return tokenizer_json() if family == "tiny" else json.loads(family_json(family))


def listed(family, *tokens):
    """An added_tokens_decoder with the file's tokens and these, the last first."""
    own = {each.pop("id"): each for each in file_of(family)["added_tokens"]}
    size = Tokenizer.from_str(json.dumps(file_of(family))).get_vocab_size()
    ids = {each["content"]: id_ for id_, each in own.items()}
    more = {ids.get(each["content"], size + place): each for place, each in enumerate(tokens)}
    return dict(reversed((own | more).items()))


def case(family, name, model_type="llama", *, files=None, split=False, **settings):
    def write(folder):
        file = file_of(family)
        if split:
            write_json(folder / "vocab.json", file["model"]["vocab"])
            lines = ["#version: 0.2", *map(" ".join, file["model"]["merges"]), ""]
            (folder / "merges.txt").write_text("\n".join(lines), newline=split)
        else:
            write_json(folder / "tokenizer.json", file)
        named = {"tokenizer_class": name} if name else {}
        write_json(folder / "tokenizer_config.json", {"chat_template": TEMPLATE} | named | settings)
        write_json(folder / "config.json", {"model_type": model_type, "vocab_size": 2048})
        for file_name, content in (files or {}).items():
            write_json(folder / file_name, content)
        return folder

    return write


PLAIN, GPT2, LLAMA, QWEN = "PreTrainedTokenizerFast", "GPT2Tokenizer", "LlamaTokenizer", "Qwen2Tokenizer"
GEMMA, QWEN3_5 = "GemmaTokenizer", "Qwen3_5Tokenizer"
NEW_TOKENS = [token("<a>", special=True, lstrip=True), token("<b>", normalized=True), token("the")]
OLD_FILES = {
    "added_tokens.json": {"<c>": VOCABULARY + 2, "<a>": VOCABULARY, "<b>": VOCABULARY + 1},
    "special_tokens_map.json": {"pad_token": "<a>", "additional_special_tokens": ["<b>", "<think>"]},
}
STALE_MAP = {"special_tokens_map.json": {"pad_token": token("<a>", rstrip=True), "bos_token": None}}

TOKEN_SETTINGS = {
    "defaults": {},
    "listed": {"added_tokens_decoder": listed("tiny", *NEW_TOKENS), "pad_token": "<b>"},
    "listed past a gap": {"added_tokens_decoder": listed("tiny") | {900: token("<b>"), 700: token("<a>")}},
    "listed with other flags": {
        "added_tokens_decoder": listed("tiny", token("<|im_end|>", lstrip=True, special=True))
    },
    "named": {"pad_token": "<a>", "eos_token": "<b>", "image_token": "<c>", "bos_token": "the"},
    "named by a dict": {"pad_token": token("<a>", rstrip=True) | {"__type": "AddedToken"}, "unk_token": None},
    "additional": {"additional_special_tokens": ["<b>", "<a>"]},
    "extra": {"extra_special_tokens": ["<b>"], "additional_special_tokens": ["<a>"]},
    "extra by name": {"extra_special_tokens": {"mine": "<c>"}},
    "old files": {"files": OLD_FILES},
    "a map": {"files": STALE_MAP, "bos_token": "<|im_end|>"},
    "a stale map": {"files": STALE_MAP | OLD_FILES, "added_tokens_decoder": listed("tiny")},
    "add_bos_token": {"add_bos_token": True, "add_eos_token": True, "bos_token": "<|im_end|>"},
    "add_prefix_space": {"add_prefix_space": True},
    "clean_up": {"clean_up_tokenization_spaces": True},
    "templates in a dict": {"chat_template": {"rag": "no", "default": "yes"}},
}
AGREEING = {
    **{
        f"{name}: {title}": case("tiny", name, **settings)
        for title, settings in TOKEN_SETTINGS.items()
        for name in (PLAIN, GPT2)
    },
    **{
        f"vocab.json: {title}": case("tiny", GPT2, split="\n", **TOKEN_SETTINGS[title])
        for title in ("defaults", "listed", "add_bos_token", "add_prefix_space", "old files")
    },
    "vocab.json from Windows": case("tiny", None, "gpt2", split="\r\n"),
    "vocab.json of Qwen": case("qwen", QWEN, "qwen2", split="\n", added_tokens_decoder=listed("qwen")),
    "vocab.json of GPT-NeoX": case("tiny", "GPTNeoXTokenizerFast", split="\n"),
    **{
        f"{family} {settings}": case(family, LLAMA, **settings)
        for family in ("llama2", "llama2-normalized")
        for settings in ({}, {"legacy": True}, {"legacy": False}, {"add_prefix_space": False})
    },
    "Llama, converted lately": case("mistral", LLAMA, legacy=False),
    "Llama, converted lately, without a space": case("mistral", LLAMA, add_prefix_space=False),
    "Llama's class on Mistral": case("llama2", "LlamaTokenizerFast", "mistral", legacy=False),
    "Llama's class on Ministral": case("llama2", "LlamaTokenizerFast", "ministral", legacy=False),
    "Llama's class on Qwen 2": case("qwen", "LlamaTokenizerFast", "qwen2"),
    "no class on Qwen 3": case("qwen", None, "qwen3"),
    "no class on Llama": case("llama3", None),
    "no class on Qwen 3's experts": case("qwen", None, "qwen3_moe"),
    "no class on Qwen3-Next": case("qwen", None, "qwen3_next"),
    **{
        f"{name} on {kind}": case("qwen3_5", name, kind, added_tokens_decoder=listed("qwen3_5"))
        for kind in ("qwen3_5", "qwen3_5_moe", "qwen3_5_text", "qwen3_5_moe_text")
        for name in (None, QWEN, QWEN3_5, "TokenizersBackend")
        if (name, kind) != (QWEN, "qwen3_5_text")
    },
    "Qwen3.5 with names for other media": case(
        "qwen3_5",
        QWEN,
        "qwen3_5",
        added_tokens_decoder=listed("qwen3_5", token("<a>", special=True), token("<b>", special=True)),
        additional_special_tokens=["<|im_start|>", "<|im_end|>"],
        extra_special_tokens={"image_token": "<b>"},
        add_prefix_space=False,
        eos_token="<|im_end|>",
        unk_token=None,
    ),
    "gpt-oss": case("gpt_oss", PLAIN, "gpt_oss"),
    **{f"no class on {kind}": case("gemma", None, kind) for kind in ("gemma3", "gemma3_text", "gemma4")},
    **{
        f"Gemma's class on {kind}": case("gemma", GEMMA, kind, added_tokens_decoder=listed("gemma"))
        for kind in ("gemma3", "gemma3_text", "gemma4", "gemma4_text")
    },
    "Gemma with other names": case(
        "gemma", GEMMA, "gemma4", mask_token=None, boi_token="<a>", add_bos_token=False
    ),
    **{
        f"Llama's class on {kind}": case("llama2", LLAMA, kind, legacy=False)
        for kind in ("mixtral", "mistral3", "phi3", "llava")
    },
    **{
        f"GPT-2's class on {kind}": case("olmo2", GPT2, kind)
        for kind in ("olmo2", "granitemoe", "glm4_moe", "phi3")
    },
    **{
        f"{name}: named, but not special": case("qwen", name, "qwen3", eos_token="<think>")
        for name in (PLAIN, QWEN)
    },
    "Qwen3.5: named, but not special": case("qwen3_5", QWEN3_5, eos_token="<think>"),
    "Qwen3.5: additional, but not special": case("qwen3_5", QWEN3_5, additional_special_tokens=["<think>"]),
    "Qwen: additional, but not special": case("qwen", QWEN, additional_special_tokens=["<think>"]),
}


def neox_with_a_bos(folder):
    processor = file_of("llama2")["post_processor"]
    path = case("tiny", "GPTNeoXTokenizer")(folder) / "tokenizer.json"
    edit_json(path, normalizer={"type": "NFC"}, post_processor=processor)
    return folder


WARNED = {
    "pre_tokenizer of tokenizer.json with GPT2Tokenizer's": case("llama3", GPT2),
    "pre_tokenizer of tokenizer.json with LlamaTokenizer's": case("mistral", LLAMA, legacy=True),
    "normalizer of tokenizer.json with Qwen2Tokenizer's": case("tiny", PLAIN, "qwen2"),
    "normalizer of tokenizer.json with GemmaTokenizer's": case("mistral", GEMMA, "gemma3"),
    "pre_tokenizer of tokenizer.json with Qwen2Tokenizer's": case("qwen3_5", QWEN, "qwen3_5_text"),
    "post_processor of tokenizer.json": neox_with_a_bos,
    "forgets the added tokens": case("qwen", QWEN, added_tokens_decoder={}),
    "tokenizer_class CodeLlamaTokenizer": case("llama2", "CodeLlamaTokenizer"),
}


@pytest.mark.parametrize("name", AGREEING)
def test_a_folder_is_read_as_by_auto_tokenizer(driver, tmp_path, name):
    reference = AutoTokenizer.from_pretrained(AGREEING[name](tmp_path))
    driver.assert_reads_as(tmp_path, reference, TEXTS)
    reply = driver.ask(tmp_path, messages=HELLO)
    rendered = chat_reference.render(reference, HELLO)
    assert reply["ids"] == reference.encode(rendered, add_special_tokens=False), rendered
    assert reply["warnings"] == []

    reference.save_pretrained(tmp_path / "saved")
    shutil.copy(tmp_path / "config.json", tmp_path / "saved")
    driver.ask(tmp_path, compare_with=str(tmp_path / "saved"))


@pytest.mark.parametrize("warning", WARNED)
def test_where_the_class_overrules_the_file_we_follow_the_file_and_warn(driver, tmp_path, warning):
    folder = WARNED[warning](tmp_path)
    (only,) = driver.ask(folder, text="")["warnings"]
    assert warning in only
    assert "PreTrainedTokenizerFast.from_pretrained" in only
    automatic, plain = AutoTokenizer.from_pretrained(folder), chat_reference.load(folder)
    assert any(automatic.encode(text) != plain.encode(text) for text in TEXTS)
    for text in ("x\n\n1. a 1234 e\u0301<think>", PROSE, SCRIPTS[4]):
        assert driver.encode(folder, text=text).ids == plain.encode(text)


@pytest.mark.parametrize("name", [GPT2, LLAMA])
def test_a_class_that_the_file_overrules_adds_no_default_token(driver, tmp_path, name):
    folder = case("llama3", name)(tmp_path)
    driver.assert_reads_as(folder, chat_reference.load(folder), TEXTS)


def test_a_default_token_needs_a_row_in_a_wrappers_text_part(driver, tmp_path):
    folder = case("tiny", "GPTNeoXTokenizer")(tmp_path)
    edit_json(folder / "tokenizer.json", normalizer={"type": "NFC"})
    write_json(folder / "config.json", {"model_type": "gemma4", "text_config": {"vocab_size": VOCABULARY}})
    assert max(driver.encode(folder, text="<|padding|>", parse_special_tokens=True).ids) < VOCABULARY


def test_settings_that_are_not_followed_are_named(driver, tmp_path):
    forced = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
    case("tiny", PLAIN, split_special_tokens=True, clean_up_tokenization_spaces=True, **{forced: True})(
        tmp_path
    )
    (tmp_path / "added_tokens.json").write_text("{")
    warnings = " ".join(driver.ask(tmp_path, text="")["warnings"])
    for name in ("split_special_tokens", "clean_up_tokenization_spaces", "added_tokens.json"):
        assert name in warnings


def test_a_vocabulary_that_cannot_be_read_says_what_to_do(driver, tmp_path):
    with pytest.raises(LoadError, match="set tokenizer_class"):
        driver.ask(case("tiny", PLAIN, split="\n")(tmp_path), text="")
    (case("tiny", GPT2, split="\n")(tmp_path) / "merges.txt").write_text("a b c\n")
    with pytest.raises(LoadError, match=r"vocab\.json and merges\.txt: model: merges\[0\]"):
        driver.ask(tmp_path, text="")
    (tmp_path / "merges.txt").rename(tmp_path / "tokenizer.model")
    with pytest.raises(LoadError, match=r"tokenizer\.model only if .* is LlamaTokenizer.*save_pretrained"):
        driver.ask(tmp_path, text="")
    (tmp_path / "tokenizer.model").rename(tmp_path / "tekken.json")
    with pytest.raises(LoadError, match=r"does not read tekken\.json.*save_pretrained"):
        driver.ask(tmp_path, text="")


def test_a_damaged_folder_loads_or_is_an_error(driver, tmp_path):
    chance, outcomes = random.Random(1), set()
    for number in range(300):
        (folder := tmp_path / str(number)).mkdir()
        path = chance.choice(sorted(chance.choice(list(AGREEING.values()))(folder).glob("*.json")))
        damage(content := read_json(path), chance)
        path.write_text(json.dumps(content))
        try:
            driver.ask(folder, messages=HELLO)
            driver.ask(folder, text=SPELLINGS, parse_special_tokens=True, compare_with=str(folder))
            outcomes.add("loaded")
        except (LoadError, EncodeError):
            outcomes.add("refused")
    assert outcomes == {"loaded", "refused"}


@pytest.mark.parametrize("name", [published.SMOL_135M_INSTRUCT, published.GPT2])
def test_a_published_tokenizer_means_the_same_when_saved_again(driver, tmp_path, name):
    source = published.folder(name)
    AutoTokenizer.from_pretrained(source).save_pretrained(tmp_path)
    assert driver.ask(tmp_path, compare_with=str(source))["warnings"] == []
    reply = driver.ask(source, compare_with=str(tmp_path), text=TEXTS[2])
    assert reply["ids"] == chat_reference.load(source).encode(TEXTS[2])
    assert len(reply["warnings"]) == (name == published.SMOL_135M_INSTRUCT)


def edit_file(change):
    def spoil(folder):
        file = read_json(folder / "tokenizer.json")
        change(file)
        write_json(folder / "tokenizer.json", file)

    return spoil


def edit_settings(*removed, **changed):
    return lambda folder: edit_json(folder / "tokenizer_config.json", *removed, **changed)


DIFFERENCES = {
    "vocabulary: id 3 is": edit_file(lambda file: file["model"]["vocab"].update({"Ā": 4, "ā": 3})),
    f"vocabulary: only one has id {VOCABULARY}": edit_settings(pad_token="<pad>"),
    "added tokens: .<.im_end.>": edit_file(lambda file: file["added_tokens"][2].update(lstrip=True)),
    "merges: one has 210 and the other 209": drop_a_merge,
    "merges: .* first 0 agree": edit_file(lambda file: file["model"]["merges"].reverse()),
    "normalizer": edit_file(lambda file: file.update(normalizer={"type": "NFC"})),
    "pre_tokenizer": edit_file(lambda file: file["pre_tokenizer"].update(use_regex=False)),
    "ignore_merges": edit_file(lambda file: file["model"].update(ignore_merges=True)),
    "post_processor": edit_file(lambda file: file.update(post_processor=file_of("llama2")["post_processor"])),
    "from line 1 on": edit_settings(chat_template=TEMPLATE + "more"),
    "only one has it": edit_settings("chat_template"),
    "it reads bos_token": edit_settings(bos_token="<|im_end|>"),
}


@pytest.mark.parametrize("cause", DIFFERENCES)
def test_a_real_difference_is_named(driver, tmp_path, cause):
    (tmp_path / "other").mkdir()
    DIFFERENCES[cause](case("tiny", PLAIN)(tmp_path / "other"))
    with pytest.raises(LoadError, match=cause):
        driver.ask(case("tiny", PLAIN)(tmp_path), compare_with=str(tmp_path / "other"))


def test_the_tokenizers_eos_token_ends_an_output_too(start_server, tmp_path):
    def serve(name, eos_ids):
        folder = TinyModel(layers=1).write(tmp_path / name)
        for file in folder.glob("*config.json"):
            if file.name != "tokenizer_config.json":
                edit_json(file, eos_token_id=eos_ids)
        return start_server(folder, draft="none")

    tuned, spelled_out = serve("tuned", 0), serve("spelled-out", [0, EOS_ID])
    assert list(tuned.get_model().eos_token_ids) == [0, EOS_ID]
    assert tuned.get_model().fingerprint == spelled_out.get_model().fingerprint
    for id_ in (0, EOS_ID):
        reply = tuned.generate({"chat": {"messages": HELLO}}, 5, sampling={"logit_bias": {id_: 100}})
        assert reply.only.ids == [id_]


def test_a_default_token_enters_the_fingerprint_only_if_the_template_reads_it(start_server, tmp_path):
    def fingerprint(name, template):
        folder = TinyModel(layers=1).write(tmp_path / f"{name}-{len(template)}")
        edit_json(folder / "tokenizer_config.json", tokenizer_class=name, chat_template=template)
        return start_server(folder, draft="none").get_model().fingerprint

    for template, moves in [("{# unk_token #}a", False), ("{{ unk_token }}", True)]:
        assert (fingerprint(PLAIN, template) != fingerprint(GPT2, template)) == moves


def test_load_weights_takes_a_tokenizer_that_a_trainer_saved_again(start_server, tmp_path):
    served = TinyModel(layers=1).write(tmp_path / "served")
    digits = {"type": "Digits", "individual_digits": True}
    steps = {"type": "Sequence", "pretokenizers": [digits, tokenizer_json()["pre_tokenizer"]]}
    edit_json(served / "tokenizer.json", pre_tokenizer=steps)
    edit_json(served / "tokenizer_config.json", tokenizer_class=GPT2)
    saved = shutil.copytree(served, tmp_path / "saved")
    AutoTokenizer.from_pretrained(served, pad_token="<|im_end|>").save_pretrained(saved)
    assert "Digits" not in (saved / "tokenizer.json").read_text()

    server = start_server(served, draft="none", weights_dir=tmp_path)
    assert "PreTrainedTokenizerFast.from_pretrained" in server.log
    fingerprint, admin = server.get_model().fingerprint, rpc.AdminServiceStub(server.channel)
    assert admin.LoadWeights(pb.LoadWeightsRequest(folder="saved")).fingerprint == fingerprint
    edit_json(saved / "tokenizer_config.json", eos_token="<|im_start|>")
    with pytest.raises(grpc.RpcError, match="its eos_token differs"):
        admin.LoadWeights(pb.LoadWeightsRequest(folder="saved"))
