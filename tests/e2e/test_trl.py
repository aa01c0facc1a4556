"""The real GRPOTrainer on a tiny model, with lockstep_client.trl as its sampler."""

import json
import os
import subprocess
import sys
import warnings

import pytest

from lockstep_client import Client, FingerprintChanged, InvalidRequest, Unsupported
from support import ROOT
from support.tiny_model import TinyModel
from support.tiny_tokenizer import EOS_ID

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")]

CLOSE = 2e-4
GPT2 = {"model": TinyModel(family="gpt2"), "disable_dropout": True}


@pytest.fixture(scope="module")
def grpo():
    from support import grpo

    return grpo


@pytest.fixture
def own_server(start_server, tiny, tmp_path_factory):
    def start(model=None, **flags):
        return start_server(
            tiny(model), spool_dir=tmp_path_factory.mktemp("spool"), **{"dtype": "f32"} | flags
        )

    return start


@pytest.fixture
def client(own_server):
    with Client(own_server().grpc_address) as connected:
        yield connected


@pytest.fixture
def make(grpo, tiny, tmp_path):
    """Gives a trainer. A GapWarning is an error, unless the test expects it."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", grpo.GapWarning)
        yield lambda client, model=None, **settings: grpo.make_trainer(
            client, tiny(model), tmp_path, **settings
        )


def assert_close(trainer, steps):
    """By TRL's own pass, and so says the log."""
    assert len(trainer.gaps) == steps
    assert all(gap < CLOSE for gap in trainer.gaps.values()), trainer.gaps
    assert trainer.logged_gaps() == pytest.approx(trainer.gaps, abs=1e-7)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"lora": {}, "beta": 0.1},
        {
            "chat": True,
            "top_k": 20,
            "min_p": 0.01,
            "pad_to_multiple_of": 16,
            "activation_checkpointing": True,
        },
        {"repetition_penalty": 1.5},
        {"generation_kwargs": {"temperature": 1.2, "min_new_tokens": 3, "do_sample": True}},
        GPT2 | {"prompts": ["a", "b"]},
        {"model": TinyModel(family="qwen3"), "lora": {"use_rslora": True}},
    ],
    ids=["full", "lora", "chat", "penalty", "generation_kwargs", "gpt2", "tied"],
)
def test_the_logprobs_are_the_trainers_at_every_step(make, own_server, settings):
    client = Client(own_server(settings.get("model")).grpc_address)
    base = client.model_info().fingerprint
    trainer = make(client, **settings)
    trainer.train()
    assert_close(trainer, 3)
    assert trainer.rollout_func.pushes == 3
    served = client.model_info()
    assert [adapter.name for adapter in served.adapters] == (["policy"] if "lora" in settings else [])
    assert (served.fingerprint == base) == ("lora" in settings)


def test_it_samples_as_the_config_says(make, client):
    greedy = make(client, top_k=1, max_steps=1, max_completion_length=5)
    greedy.train()
    (batch,) = greedy.batches
    assert batch["completion_ids"] == [
        each.tolist() for each in client.generate(batch["prompt_ids"], temperature=0, max_tokens=5).token_ids
    ]

    # The trainer's ids end a completion, and not the server's.
    ending = make(client, top_k=1, max_steps=1)
    first = batch["completion_ids"][0]
    ending.eos_token_ids = [EOS_ID, first[2]]
    ending.train()
    assert ending.batches[0]["completion_ids"][0] == first[: first.index(first[2]) + 1]


def test_samples_are_independent_and_runs_repeat(make, client):
    long_and_varied = {"temperature": 2, "generation_kwargs": {"min_new_tokens": 8}}

    def run(**settings):
        # The weights stay, and each step samples the same prompt twice.
        trainer = make(client, prompts=["the"] * 8, learning_rate=0, **long_and_varied, **settings)
        trainer.train()
        return [tuple(ids) for batch in trainer.batches for ids in batch["completion_ids"]]

    twice_a_step = {"gradient_accumulation_steps": 2, "steps_per_generation": 1}
    first = run(**twice_a_step)
    assert len(set(first)) == len(first) == 3 * 2 * 8
    assert run(**twice_a_step) == first
    assert not set(run(seed=7, **twice_a_step)) & set(first)


@pytest.mark.parametrize(
    ("settings", "samplings", "pushes"),
    [
        ({"gradient_accumulation_steps": 2}, 4, 4),
        ({"gradient_accumulation_steps": 2, "steps_per_generation": 1}, 8, 4),
        ({"num_iterations": 2}, 2, 2),
        ({"steps_per_generation": 2}, 2, 2),
        # Each evaluation has two batches, and shares its push with the next step.
        ({"eval_strategy": "steps", "eval_steps": 2, "eval_on_start": True}, 10, 5),
    ],
)
def test_it_pushes_only_changed_weights_that_are_needed(make, client, settings, samplings, pushes):
    trainer = make(client, max_steps=4, **settings)
    trainer.train()
    assert (len(trainer.batches), trainer.rollout_func.pushes) == (samplings, pushes)
    assert_close(trainer, min(pushes, 4))


def test_an_evaluation_has_the_weights_of_its_time(make, client):
    trainer = make(client, max_steps=1)
    trainer.train()
    for _ in range(2):
        trainer.evaluate()
        assert client.model_info().fingerprint == client.push_weights(trainer.model).fingerprint
        trainer.model.lm_head.weight.data *= 2


@pytest.mark.parametrize("settings", [{}, {"lora": {}}], ids=["full", "lora"])
def test_a_resumed_run_has_the_same_rollouts(make, client, tmp_path, settings):
    # TRL shuffles a resumed run's later epochs as it did the first.
    settings = settings | {"shuffle_dataset": False}
    whole = make(client, max_steps=4, save_strategy="steps", save_steps=2, **settings)
    whole.train()
    resumed = make(client, max_steps=4, **settings)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert resumed.batches == whole.batches[2:]


def test_weights_from_elsewhere_are_an_error(make, client):
    trainer = make(client)
    trainer.rollout_func.sync(trainer)
    client.push_weights(TinyModel(seed=1).tensors())
    with pytest.raises(FingerprintChanged, match="no longer has the trainer's weights"):
        trainer.rollout_func(["the"], trainer)


def test_a_rollout_func_of_ones_own(make, client, grpo):
    weights = grpo.WeightSync(client, adapter="mine")

    def rollout_func(prompts, trainer):
        batch = client.generate(prompts, max_tokens=6, temperature=0.7, seed=1, **weights.sync(trainer))
        return {
            "prompt_ids": [ids.tolist() for ids in client.tokenize(prompts)],
            "completion_ids": [ids.tolist() for ids in batch.token_ids],
            "logprobs": [each.unfiltered_logprobs.tolist() for each in batch],
        }

    trainer = make(client, lora={})
    trainer.rollout_func = rollout_func
    trainer.train()
    assert max(trainer.gaps.values()) < CLOSE
    assert (weights.pushes, client.model_info().adapters[0].name) == (3, "mine")


@pytest.mark.parametrize(
    ("flags", "settings", "words"),
    [
        ({"dtype": "bf16"}, {}, r"rounded [\d,]+ of the weights' values. Serve with --dtype f32"),
        ({"quantize": "int8"}, {}, "without --quantize"),
        ({"activations": "bf16"}, {}, "--activations f32"),
        ({"kv_cache_type": "f16"}, {}, "--kv-cache-type f32"),
        ({}, {"bf16": None}, "bf16=False"),
        ({}, {"model_init_kwargs": {"dtype": "bfloat16"}}, "Load the model in float32"),
        ({}, {"lora": {"lora_dropout": 0.5}}, "disable_dropout=True"),
        ({"model": TinyModel(blur=0.1)}, {"lora": {}}, "the same base"),
        ({"model": GPT2["model"]}, GPT2, "learned positions"),
    ],
)
def test_a_gap_is_warned_of_once_with_its_remedy(make, own_server, grpo, flags, settings, words):
    trainer = make(Client(own_server(**flags).grpc_address), **settings)
    with pytest.warns(grpo.GapWarning, match=words) as caught:
        trainer.train()
    assert [each.category for each in caught].count(grpo.GapWarning) == 1
    assert max(trainer.logged_gaps().values()) > CLOSE


def test_two_sides_in_bf16_get_no_warning(make, own_server):
    trainer = make(Client(own_server(dtype="bf16", activations="bf16").grpc_address), bf16=True)
    trainer.train()
    assert len(trainer.logged_gaps()) == 3


def test_what_it_cannot_honour_is_refused_by_name(make, client, serve, tiny):
    for name, settings in [
        ("generation_kwargs.num_beams", {"generation_kwargs": {"num_beams": 2}}),
        ("generation_kwargs.do_sample", {"generation_kwargs": {"do_sample": False}}),
        ("vllm_structured_outputs_regex", {"vllm_structured_outputs_regex": "a+"}),
        ("use_transformers_continuous_batching", {"use_transformers_continuous_batching": True}),
        ("temperature", {"temperature": 1e-9}),
        ("use_dora", {"lora": {"use_dora": True}}),
        ("modules_to_save", {"lora": {"modules_to_save": ["norm"]}}),
    ]:
        with pytest.raises(InvalidRequest, match=name):
            make(client, **settings).train()
    with_tools = make(client)
    with_tools.tools = [len]  # The tiny template shows none, so the constructor would refuse them.
    with pytest.raises(InvalidRequest, match=r"^tools: "):
        with_tools.rollout_func(["the"], with_tools)
    with pytest.raises(Unsupported, match="--spool-dir"):
        make(Client(serve(tiny()).grpc_address)).train()


def test_two_processes_sample_what_one_does(make, own_server, tiny, tmp_path):
    address = own_server().grpc_address
    untrained = Client(address).model_info().fingerprint
    alone = make(Client(address))
    alone.train()
    command = [sys.executable, "-m", "support.grpo", address, tiny(), tmp_path]
    env = os.environ | {
        "PYTHONPATH": f"{ROOT / 'tests'}:{ROOT / 'clients/python'}",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    subprocess.run(command, env=env, check=True)
    ranks = [json.loads((tmp_path / f"rank-{rank}.json").read_text()) for rank in range(2)]
    first_step = [ids for rank in ranks for ids in rank["batches"][0]["completion_ids"]]
    assert first_step == alone.batches[0]["completion_ids"]
    largest = {step: max(rank["gaps"][step] for rank in ranks) for step in ("1", "2", "3")}
    assert max(largest.values()) < CLOSE
    assert ranks[0]["logged"] == pytest.approx(largest, abs=1e-7)
    assert [rank["sharded"] for rank in ranks] == [untrained] * 2
    assert all("use_dora" in rank["refusal"] for rank in ranks)
