"""`check` names each cause of a gap, made for real between a server and an outside reference."""

import subprocess
import sys

import numpy as np
import pytest

from lockstep_client import Client, InvalidRequest
from lockstep_client.check import check
from support import ROOT, sampler
from support.adapters import write_adapter
from support.numpy_trainer import NumpyTrainer, log_softmax
from support.tiny_model import TinyModel
from support.tiny_tokenizer import BOS_ID, prompt_ids

MODEL = TinyModel()
TRAINER = NumpyTrainer(MODEL)
# After some steps in fp32, so that bf16 cannot hold its weights.
TRAINED = NumpyTrainer(TinyModel(dtype="float32", blur=0.02))
PROMPTS = [[BOS_ID, *prompt_ids(length, seed=length)] for length in (4, 9)]
SAMPLING = {"temperature": 0.7, "top_p": 0.9}


class Rollout:
    def __init__(self, client, prompts=PROMPTS, **options):
        self.client, self.prompts, self.options = client, prompts, SAMPLING | options
        self.batch = client.generate(prompts, n=2, seed=1, max_tokens=12, ignore_eos=True, **self.options)
        ids = [each.tolist() for each in client.tokenize(prompts) for _ in range(2)]
        self.pairs = list(zip(ids, (each.tolist() for each in self.batch.token_ids), strict=True))

    def logprobs(self, trainer=TRAINER, temperature=0.7):
        return [trainer.logprobs(prompt, ids, temperature) for prompt, ids in self.pairs]

    def kept(self, name):
        return [getattr(each, name) for each in self.batch]

    def processed(self, **sampling):
        def row(prompt, ids):
            logits = TRAINER.logits(prompt + ids)[len(prompt) - 1 :].astype(np.float32)
            return [sampler.process(logits[i], sampling, prompt, ids[:i]).logprobs[ids[i]] for i in range(12)]

        return [row(*pair) for pair in self.pairs]

    def check(self, logprobs, **more):
        return check(self.client, self.prompts, self.batch.token_ids, logprobs, **self.options | more)


@pytest.fixture
def client(serve, tiny):
    with Client(serve(tiny()).grpc_address) as connected:
        yield connected


@pytest.fixture
def rollout(client):
    return Rollout(client)


@pytest.fixture
def own_client(start_server, tiny, tmp_path):
    """Gives the client of a server that takes pushes."""
    return lambda **flags: Client(start_server(tiny(), spool_dir=tmp_path, **flags).grpc_address)


def assert_proven(report, *causes):
    assert report.causes == list(causes), str(report)
    assert all(finding.is_proven for finding in report.findings), str(report)
    assert report.gap > 1e-3
    assert not report.ok


def never_push():
    pytest.fail("the server was changed without need")


def test_a_right_set_up_gets_no_blame(rollout):
    ids = [prompt + ids for prompt, ids in rollout.pairs]
    for more in {}, {"sampled": rollout.kept("unfiltered_logprobs"), "trainer_ids": ids, "push": never_push}:
        report = rollout.check(rollout.logprobs(), **more)
        assert (report.ok, report.causes, report.tokens) == (True, [], 48)
        assert str(report).endswith("They agree.")
    errors = np.abs(np.array(rollout.logprobs()) - rollout.kept("unfiltered_logprobs"))
    assert (report.gap, report.mean_gap) == (errors.max(), errors.mean())
    assert rollout.check(rollout.logprobs(temperature=1), sampled=rollout.kept("raw_logprobs")).ok


def test_prompts_are_cut_as_they_were_for_the_rollouts(client):
    prompt, options = prompt_ids(MODEL.context), {"truncate_prompt_tokens": -1, "max_tokens": 8}
    (result,) = client.generate(prompt, seed=1, ignore_eos=True, **options)
    logprobs = TRAINER.logprobs(prompt[8:], result.token_ids.tolist(), 1)
    assert check(client, prompt, [result.token_ids], [logprobs], **options).ok


def test_greedy_rollouts_are_compared_raw(client):
    rollout = Rollout(client, temperature=0)
    assert rollout.check(rollout.logprobs(temperature=1)).ok


@pytest.mark.parametrize("kept", ["raw", "processed"])
def test_the_wrong_number_was_kept(rollout, kept):
    report = rollout.check(rollout.logprobs(), sampled=rollout.kept(f"{kept}_logprobs"), push=never_push)
    assert_proven(report, "mode")
    assert f"compared with the {kept} ones" in str(report)
    assert "`unfiltered_logprobs`" in report.findings[0].remedy


def test_the_trainer_has_another_mode(rollout, client):
    penalised = Rollout(client, repetition_penalty=1.5)
    for report, remedy in [
        (rollout.check(rollout.logprobs(temperature=1)), "`raw_logprobs`"),
        (rollout.check(rollout.processed(**SAMPLING)), "`processed_logprobs`"),
        (penalised.check(penalised.logprobs()), "temperature alone"),
    ]:
        assert_proven(report, "mode")
        assert remedy in report.findings[0].remedy


@pytest.mark.parametrize("temperature", [0.1, 0.69, 0.95, 4])
def test_the_trainers_temperature_is_found(rollout, temperature):
    report = rollout.check(rollout.logprobs(temperature=temperature))
    assert_proven(report, "temperature")
    assert report.temperature == pytest.approx(temperature, rel=1e-4)
    assert f"at temperature {temperature}." in str(report)


def test_the_samplers_temperature_is_found(client):
    rollout = Rollout(client, temperature=1.3)
    report = rollout.check(rollout.logprobs(), sampled=rollout.kept("unfiltered_logprobs"), temperature=0.7)
    assert_proven(report, "temperature")
    assert report.temperature == pytest.approx(1.3, rel=1e-4)


def test_shifts(rollout):
    right = rollout.logprobs()

    def unshifted(prompt, ids):
        return log_softmax(TRAINER.logits(prompt + ids)[len(prompt) :] / 0.7)[range(len(ids)), ids]

    early = [TRAINER.logprobs(prompt[:-1], prompt[-1:] + ids[:-1], 0.7) for prompt, ids in rollout.pairs]
    for logprobs, words in [
        (early, "token before"),
        ([[*row[1:], 0] for row in right], "token after"),
        ([row[1:] for row in right], "completion's first"),
        ([row[:-1] for row in right], "completion's last"),
        ([unshifted(*pair) for pair in rollout.pairs], "own position"),
    ]:
        report = rollout.check(logprobs)
        assert_proven(report, "shift")
        assert words in str(report)


@pytest.mark.parametrize(("start", "words"), [([], "lack their first"), ([BOS_ID] * 2, "id 0 before")])
def test_a_first_token_is_dropped_or_doubled(rollout, start, words):
    report = rollout.check([TRAINER.logprobs(start + prompt[1:], ids, 0.7) for prompt, ids in rollout.pairs])
    assert_proven(report, "tokenization")
    assert words in str(report)


def test_completions_were_tokenized_again(rollout, tiny):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(tiny() / "tokenizer.json"))
    again = [(prompt, tokenizer.encode(tokenizer.decode(ids, False)).ids) for prompt, ids in rollout.pairs]
    report = rollout.check([TRAINER.logprobs(prompt, ids, 0.7) for prompt, ids in again])
    assert_proven(report, "tokenization")
    assert "tokenized again" in str(report)


def test_another_template_is_found_from_the_trainers_ids(client):
    rollout = Rollout(client, [[{"role": "user", "content": text}] for text in ("Hello", "Count")])
    pairs = [(prompt[:-1], ids) for prompt, ids in rollout.pairs]  # Without the template's last line break.
    logprobs = [TRAINER.logprobs(prompt, ids, 0.7) for prompt, ids in pairs]
    trainer_ids = [prompt + ids for prompt, ids in pairs]
    assert rollout.check(logprobs).causes == ["unknown"]
    report = rollout.check(logprobs, trainer_ids=trainer_ids)
    assert_proven(report, "tokenization")
    assert f"From position {len(pairs[0][0])} of row 0" in str(report)
    raw = [TRAINER.logprobs(prompt, ids) for prompt, ids in pairs]
    assert_proven(rollout.check(raw, trainer_ids=trainer_ids), "tokenization", "mode")


def test_stale_weights(own_client):
    client = own_client(dtype="f32")
    rollout = Rollout(client)
    logprobs = rollout.logprobs(TRAINED)
    unsure = rollout.check(logprobs)
    assert unsure.causes == ["unknown"]
    assert "give `push`" in str(unsure)
    assert client.model_info().fingerprint == rollout.batch.fingerprint

    assert_proven(rollout.check(logprobs, push=lambda: client.push_weights(TRAINED.tensors)), "stale_weights")
    assert rollout.check(logprobs).ok
    # The server has caught up, but the rollouts have not.
    assert rollout.check(logprobs, sampled=rollout.kept("unfiltered_logprobs")).causes == ["stale_weights"]
    # Another client has pushed over this trainer's weights.
    assert_proven(rollout.check(rollout.logprobs(), fingerprint=rollout.batch.fingerprint), "stale_weights")


def test_an_adapter_that_was_pushed_but_not_asked_for(own_client, tmp_path):
    client = own_client()
    pushed = client.push_adapter("policy", write_adapter(tmp_path / "adapter", MODEL))
    rollout = Rollout(client, model="policy")
    logprobs = rollout.kept("unfiltered_logprobs")
    assert rollout.check(logprobs, fingerprint=pushed.fingerprint).ok
    report = rollout.check(logprobs, model=None, fingerprint=pushed.fingerprint)
    assert_proven(report, "stale_weights")
    assert "model='policy'" in report.findings[0].remedy
    assert "give its name as `model`" in str(rollout.check(logprobs, model=None))
    assert "`model`" not in str(rollout.check(rollout.logprobs()))


def test_rounded_weights(own_client):
    client = own_client(dtype="bf16")

    def push():
        return client.push_weights(TRAINED.tensors)

    stale = Rollout(client)
    assert stale.check(stale.logprobs(TRAINED), push=push).causes == ["stale_weights", "rounded_weights"]

    rollout = Rollout(client)
    report = rollout.check(rollout.logprobs(TRAINED), push=push)
    assert report.causes == ["rounded_weights"]
    assert f"rounded {push().rounded_values:,} values" in str(report)
    assert "--dtype f32" in report.findings[0].remedy
    both = rollout.check(rollout.logprobs(TRAINED), sampled=rollout.kept("raw_logprobs"))
    assert both.causes == ["mode", "rounded_weights"]
    hotter = rollout.check(rollout.logprobs(TRAINED, 1.4))
    assert hotter.causes == ["temperature", "rounded_weights"]
    assert hotter.temperature == pytest.approx(1.4, rel=0.02)
    assert "Give `push`" in str(hotter)
    assert not hotter.findings[1].is_proven


def test_a_mode_is_suspected_beneath_a_larger_gap(rollout):
    far = NumpyTrainer(TinyModel(blur=0.03))
    report = rollout.check(rollout.logprobs(far), sampled=rollout.kept("raw_logprobs"))
    assert report.causes == ["mode", "unknown"]
    assert not report.findings[0].is_proven


@pytest.mark.parametrize(
    ("flags", "cause"), [({"quantize": "int8"}, "rounded_weights"), ({"activations": "bf16"}, "precision")]
)
def test_a_faster_mode(serve, tiny, flags, cause):
    rollout = Rollout(Client(serve(tiny(), **flags).grpc_address))
    report = rollout.check(rollout.logprobs())
    assert report.causes == [cause]
    assert f"--{next(iter(flags))}" in report.findings[0].remedy
    assert rollout.check(rollout.logprobs(), tolerance=1).ok


def test_it_says_when_it_cannot_tell(own_client):
    client = own_client()
    rollout = Rollout(client)
    other_epsilon = NumpyTrainer(MODEL)
    other_epsilon.config["rms_norm_eps"] = 1e-2
    report = rollout.check(rollout.logprobs(other_epsilon), push=lambda: client.push_weights(TRAINER.tensors))
    assert report.causes == ["unknown"]
    assert "just pushed" in str(report)
    padded = rollout.check([[*row, 0, 0] for row in rollout.logprobs()])
    assert (padded.causes, padded.gap) == (["unknown"], np.inf)
    assert "padding" in str(padded)
    # Some temperature would fit a single token.
    assert check(client, PROMPTS[0], [[7]], [[-30.0]]).causes == ["unknown"]


def test_bad_input_is_named(rollout):
    right = rollout.logprobs()
    for name, logprobs, more in [
        ("logprobs", right[1:], {}),
        ("logprobs", [row * np.nan for row in right], {}),
        ("logprobs", [row.sum() for row in right], {}),
        ("sampled", right, {"sampled": [row[1:] for row in right]}),
        ("trainer_ids", [row - 1 for row in right], {"trainer_ids": rollout.batch.token_ids}),
        ("tolerance", right, {"tolerance": np.nan}),
    ]:
        with pytest.raises(InvalidRequest, match=f"^{name}: "):
            rollout.check(logprobs, **more)
    with pytest.raises(TypeError, match="temprature"):
        rollout.check(right, temprature=1)


def test_it_imports_no_trainer():
    script = "import sys, lockstep_client.check; assert not {'torch', 'transformers', 'trl'} & {*sys.modules}"
    subprocess.run([sys.executable, "-Bc", script], cwd=ROOT / "clients/python", check=True)


@pytest.mark.full
def test_transformers_as_the_trainer(own_client, tiny):
    import torch
    from transformers import AutoModelForCausalLM

    client = own_client(dtype="f32")
    model = AutoModelForCausalLM.from_pretrained(tiny(), dtype="float32")
    rollout = Rollout(client)

    def logprobs(temperature=0.7):
        def row(prompt, ids):
            logits = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]
            return (logits.float() / temperature).log_softmax(-1)[range(len(ids)), ids]

        return [row(*pair) for pair in rollout.pairs]

    def push():
        client.push_weights(model)

    assert rollout.check(logprobs()).ok
    assert_proven(rollout.check(logprobs(), sampled=rollout.kept("raw_logprobs")), "mode")
    assert rollout.check(logprobs(0.6)).temperature == pytest.approx(0.6, rel=1e-4)
    with torch.autocast("cpu", torch.bfloat16):
        report = rollout.check(logprobs(), push=push)
    assert report.causes == ["unknown"]
    assert "its precision" in str(report)
    torch.cat(logprobs()).sum().backward()
    torch.optim.Adam(model.parameters(), 1e-5).step()
    assert_proven(rollout.check(logprobs(), push=push), "stale_weights")
