"""Heads that are refused, and what the reader of pytorch_model.bin takes."""

import pickle
import shutil
import zipfile
from dataclasses import replace

import numpy as np
import pytest

from golden import eagle
from support.examples import GREEDY, draft_counts, endless_request
from support.files import edit_json, write_tensors
from support.tiny_head import TinyHead

THIRD = TinyHead("eagle3")
SAVED = eagle.FOLDER / "fitted-eagle3"


@pytest.fixture
def refusal(failed_start, tiny):
    return lambda folder, target=eagle.TARGET: failed_start(tiny(target), draft=folder)


@pytest.mark.parametrize(
    "change",
    [
        {"norm_before_residual": True},
        {"eagle_aux_hidden_state_layer_ids": [1, 2, 3]},
        {"transformer_layer_config": {"hidden_size": 64}},
        {"fc_norm": True},
        {"norm_output": True},
        {"num_hidden_layers": 2},
        {"hidden_size": 128},
        {"target_hidden_size": 128},
        {"vocab_size": 512},
        {"draft_vocab_size": 0},
    ],
    ids=str,
)
def test_a_setting_is_refused_by_name(refusal, tmp_path, change):
    edit_json(THIRD.write(tmp_path) / "config.json", **change)
    assert f"config.json: {next(iter(change))}: " in refusal(tmp_path)


def test_nested_settings_count_and_false_ones_do_not(refusal, tmp_path):
    nested = {"eagle_aux_hidden_state_layer_ids": [1, 2, 3]}
    edit_json(THIRD.write(tmp_path) / "config.json", eagle_config=nested, fc_norm=False)
    assert "eagle_aux_hidden_state_layer_ids: " in refusal(tmp_path)
    edit_json(tmp_path / "config.json", eagle_config={}, norm_output=True)
    assert "norm_output: " in refusal(tmp_path)


@pytest.mark.parametrize(
    ("name", "tensor", "words"),
    [
        ("fc_norm.weight", np.ones(64, np.float16), "not supported"),
        ("fc.weight", np.ones((64, 128), np.float16), "its shape is [64, 128]"),
        ("lm_head.weight", None, "missing"),
        ("d2t", None, "missing"),
        ("d2t", np.zeros(400, np.int32), "must hold 64-bit integers"),
        ("d2t", np.zeros(399, np.int64), "its shape is [399]"),
        ("d2t", np.full(400, 2**63 - 1), "entry 0 "),
        ("d2t", np.full(400, -1), "entry 0 "),
        ("d2t", -np.arange(400), "entry 1 repeats"),
    ],
)
def test_a_tensor_is_refused_by_name(refusal, tmp_path, name, tensor, words):
    tensors = THIRD.tensors() | {name: tensor}
    write_tensors(THIRD.write(tmp_path), {key: value for key, value in tensors.items() if value is not None})
    log = refusal(tmp_path)
    assert f": {name}: " in log
    assert words in log


def test_a_target_that_cannot_have_the_head_is_refused(refusal, tiny):
    assert "at least 7 layers" in refusal(tiny(THIRD), replace(eagle.TARGET, layers=6))
    assert "not supported for GPT-2" in refusal(tiny(TinyHead()), replace(eagle.TARGET, family="gpt2"))


def test_eagle3_may_have_the_whole_vocabulary_and_no_d2t(start_server, tiny, tmp_path):
    head = replace(THIRD, draft_vocabulary=THIRD.vocabulary)
    write_tensors(
        head.write(tmp_path), {name: each for name, each in head.tensors().items() if name != "d2t"}
    )
    request = endless_request(eagle.PROMPT, 8)
    reply = start_server(tiny(eagle.TARGET), draft=tmp_path, draft_tokens=2).run(request)
    assert reply == start_server(tiny(eagle.TARGET), draft="none").run(request)
    assert reply.usage.drafted_tokens > 0


def repack(folder, changes, compression=zipfile.ZIP_STORED):
    """Copies the saved head, with a function applied to each member that `changes` names. None drops it."""
    shutil.copy(SAVED / "config.json", folder)
    with (
        zipfile.ZipFile(SAVED / "pytorch_model.bin") as source,
        zipfile.ZipFile(folder / "pytorch_model.bin", "w", compression) as copy,
    ):
        for name in source.namelist():
            change = changes.get(name.split("/", 1)[1], bytes)
            if change:
                copy.writestr(name, change(source.read(name)))
    return folder


@pytest.mark.parametrize("zip64", [False, True])
def test_another_writers_archive_gives_the_same_drafts(start_server, tiny, tmp_path, monkeypatch, zip64):
    if zip64:
        monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 0)  # Every size and offset then takes the wide form.
    request = endless_request(eagle.PROMPT, 40, sampling=GREEDY)
    counts = [
        draft_counts([start_server(tiny(eagle.TARGET), draft=folder, draft_tokens=2).run(request)])
        for folder in (SAVED, repack(tmp_path, {}))
    ]
    assert counts[0] == counts[1]
    assert counts[0][0] > 0


def test_a_pickle_that_would_call_a_function_is_refused(refusal, tmp_path):
    marker = tmp_path / "made-by-the-pickle"
    repack(tmp_path, {"data.pkl": lambda _: f"cos\nmkdir\n(V{marker}\ntR.".encode()})
    assert "data.pkl: names os.mkdir" in refusal(tmp_path)
    assert not marker.exists()


@pytest.mark.parametrize(
    ("member", "change", "words"),
    [
        ("data.pkl", None, "data.pkl: missing"),
        ("data.pkl", lambda data: data[:-1], "data.pkl: truncated"),
        ("data.pkl", lambda _: b"(" * 1_100_000, "exceeds 1048576 bytes"),
        ("data.pkl", lambda _: b")" + b"\x85" * 200_000 + b".", "must hold a dict"),
        ("data.pkl", lambda _: pickle.dumps({"epoch": 3}, protocol=2), "epoch: not a tensor"),
        ("data.pkl", lambda _: pickle.dumps({"epoch": 3}, protocol=4), "opcode 0x95"),
        ("data.pkl", lambda data: data.replace(b"K\xc0K\x01\x86", b"K\x01K\x41\x86"), "too short"),
        ("data/0", None, "its data is missing"),
        ("data/0", lambda data: data[:-1], "too short"),
        ("byteorder", lambda _: b"big", "byteorder: "),
    ],
)
def test_a_damaged_member_is_refused(refusal, tmp_path, member, change, words):
    log = refusal(repack(tmp_path, {member: change}))
    assert "pytorch_model.bin: " in log
    assert words in log


def test_a_damaged_archive_is_refused(refusal, tmp_path):
    assert "compressed" in refusal(repack(tmp_path, {}, zipfile.ZIP_DEFLATED))
    for contents, words in [
        ((SAVED / "pytorch_model.bin").read_bytes()[:-100], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (pickle.dumps({}, protocol=2), "not the zip archive"),
    ]:
        (tmp_path / "pytorch_model.bin").write_bytes(contents)
        assert words in refusal(tmp_path)
