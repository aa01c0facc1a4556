"""A folder whose only vocabulary is tokenizer.model, as the slow tokenizers of transformers 4 saved it."""

import functools
import io
import random
import shutil

import pytest
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from transformers import AutoTokenizer, LlamaTokenizer

from support.admin import load
from support.files import edit_json, write_json
from support.sample_texts import CODE, FIXED_TEXTS, PROSE, SCRIPTS, random_texts
from support.text_driver import LoadError
from support.tiny_model import TinyModel

PIECES = 800
SPELLINGS = ["<s>", "</s>", "<unk>", "[INST]", "[REF]", "<pad>", "<a>"]
TEXTS = [*FIXED_TEXTS, " ".join(SPELLINGS), "a".join(SPELLINGS), *random_texts(1, 100, SPELLINGS)]


@functools.cache
def trained(**changes):
    """With Llama 2's settings, and a marker of each kind."""
    settings = {
        "model_type": "bpe",
        "vocab_size": PIECES,
        "byte_fallback": True,
        "character_coverage": 0.98,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "allow_whitespace_only_pieces": True,
        "split_digits": True,
        "control_symbols": ["[INST]"],
        "user_defined_symbols": ["[REF]"],
    }
    model = io.BytesIO()
    lines = iter("\n".join([PROSE, CODE, *SCRIPTS]).splitlines())
    SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=model, minloglevel=2, **settings | changes
    )
    return model.getvalue()


def edited(change):
    model = ModelProto.FromString(trained())
    change(model.pieces)
    return model.SerializeToString()


def write(folder, model=None, model_type="llama", files=None, **settings):
    (folder / "tokenizer.model").write_bytes(trained() if model is None else model)
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "LlamaTokenizer"} | settings)
    write_json(folder / "config.json", {"model_type": model_type, "vocab_size": 2048})
    for name, content in (files or {}).items():
        write_json(folder / name, content)
    return folder


OLD_FILES = {
    "added_tokens.json": {"<pad>": PIECES},
    "special_tokens_map.json": {"pad_token": "<pad>", "additional_special_tokens": ["<a>"]},
}
LISTED = {2: {"content": "</s>", "special": True, "rstrip": True}, PIECES: {"content": "<a>"}}
FOLDERS = {
    "defaults": dict,
    "as Vicuna": lambda: {
        "add_bos_token": True,
        "add_eos_token": False,
        "legacy": False,
        "pad_token": "<unk>",
    },
    "legacy, with an end": lambda: {"add_bos_token": True, "add_eos_token": True, "legacy": True},
    "without a space": lambda: {"add_prefix_space": False, "tokenizer_class": "LlamaTokenizerFast"},
    "old files": lambda: {"files": OLD_FILES},
    "listed": lambda: {"added_tokens_decoder": LISTED, "extra_special_tokens": {}},
    "additional": lambda: {"additional_special_tokens": ["<a>"]},
    "none additional": lambda: {"additional_special_tokens": []},
    "no byte fallback": lambda: {"model": trained(byte_fallback=False)},
    "a piece with NUL": lambda: {"model": edited(lambda pieces: pieces.extend(map(piece, ["\0", "a\0"])))},
}


def piece(spelling):
    return ModelProto.SentencePiece(piece=spelling)


@pytest.mark.parametrize("name", FOLDERS)
def test_it_is_read_as_by_auto_tokenizer(driver, tmp_path, name):
    reference = AutoTokenizer.from_pretrained(write(tmp_path, **FOLDERS[name]()))
    driver.assert_reads_as(tmp_path, reference, TEXTS)
    reference.save_pretrained(tmp_path / "saved")
    shutil.copy(tmp_path / "config.json", tmp_path / "saved")
    assert driver.ask(tmp_path, compare_with=str(tmp_path / "saved"))["warnings"] == []


def test_plain_text_has_the_ids_of_sentencepiece(driver, tmp_path):
    reference = SentencePieceProcessor(model_proto=trained())
    for text in (PROSE, *SCRIPTS):
        assert driver.encode(write(tmp_path), text=text).ids == reference.encode(text)


def test_where_auto_tokenizer_passes_over_the_class_we_follow_the_class_and_warn(driver, tmp_path):
    write(tmp_path, model_type="mistral", add_bos_token=True)
    driver.assert_reads_as(tmp_path, LlamaTokenizer.from_pretrained(tmp_path), TEXTS)
    (only,) = driver.ask(tmp_path, text="")["warnings"]
    assert "Lockstep follows LlamaTokenizer.from_pretrained" in only


REFUSED = {
    "only BPE": lambda: trained(model_type="unigram", hard_vocab_limit=False),
    "cut short": lambda: trained()[:1000],
    "not a SentencePiece model": bytes,
    "Git LFS": lambda: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
    f"piece {PIECES} must be 1 to 1024 bytes": lambda: edited(
        lambda pieces: pieces.append(piece("a" * 1025))
    ),
    "the same spelling": lambda: edited(lambda pieces: pieces.append(piece("a"))),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_file_that_cannot_serve_is_refused_with_the_cause(driver, tmp_path, cause):
    with pytest.raises(LoadError, match=rf"tokenizer\.model: .*{cause}"):
        driver.ask(write(tmp_path, REFUSED[cause]()), text="")


def test_a_damaged_file_loads_or_is_an_error(driver, tmp_path):
    chance, outcomes = random.Random(1), set()
    for number in range(300):
        (folder := tmp_path / str(number)).mkdir()
        model = bytearray(trained())
        model[chance.randrange(len(model))] = chance.randrange(256)
        try:
            driver.ask(write(folder, model), text=PROSE)
            outcomes.add("loaded")
        except LoadError:
            outcomes.add("refused")
    assert outcomes == {"loaded", "refused"}


def test_it_is_served_and_load_weights_takes_what_a_trainer_saves_from_it(start_server, tmp_path):
    served = TinyModel(layers=1, vocabulary=PIECES).write(tmp_path / "served")
    (served / "tokenizer.json").unlink()
    (served / "tokenizer.model").write_bytes(trained())
    write_json(served / "tokenizer_config.json", {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True})
    edit_json(served / "generation_config.json", eos_token_id=2)
    saved, reference = shutil.copytree(served, tmp_path / "saved"), AutoTokenizer.from_pretrained(served)
    reference.save_pretrained(saved)

    server = start_server(served, draft="none", weights_dir=tmp_path)
    assert server.tokenize({"text": PROSE}) == reference.encode(PROSE)
    assert load(server, saved) == server.get_model().fingerprint
