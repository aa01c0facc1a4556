"""TRL's own clients and its asynchronous trainer, against the server."""

import types

import pytest

from support.http_chats import spelled_bits
from support.tiny_model import TinyModel
from support.tiny_tokenizer import prompt_ids
from support.trainer_http import get

pytestmark = pytest.mark.full

STEPS = 12


@pytest.fixture
def folder(tiny):
    return tiny(TinyModel(dtype="float32"))


def count_vowels(completions, **_):
    return [float(sum(map(turns[0]["content"].count, "aeiou"))) for turns in completions]


def attend(query, key, value, *, cu_seqlens_q, cu_seqlens_k, softmax_scale, **_):
    """In place of FlashAttention's call for packed rows, which needs a GPU."""
    import torch

    def parts(rows, bounds):
        return [part.transpose(0, 1) for part in rows.split(bounds.diff().tolist())]

    results = []
    for q, k, v in zip(
        parts(query, cu_seqlens_q), parts(key, cu_seqlens_k), parts(value, cu_seqlens_k), strict=True
    ):
        seen = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril(k.shape[1] - q.shape[1])
        result = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, seen, scale=softmax_scale, enable_gqa=True
        )
        results.append(result.transpose(0, 1))
    return torch.cat(results)


def test_asynchronous_trainer_trains_an_adapter(start_server, folder, tmp_path, monkeypatch):
    from datasets import Dataset
    from peft import LoraConfig
    from torch.optim.lr_scheduler import LambdaLR
    from trl import AsyncGRPOConfig, AsyncGRPOTrainer
    from trl.trainer import async_grpo_trainer

    kernel = types.SimpleNamespace(flash_attn_varlen_func=attend)
    monkeypatch.setattr(async_grpo_trainer, "_flash_attn", lambda: kernel)
    monkeypatch.setattr(async_grpo_trainer, "get_peak_flops_per_device", lambda *_: None)
    server = start_server(
        folder, weights_dir=tmp_path, logprobs_mode="processed_logprobs", kv_cache_type="f32"
    )
    arguments = AsyncGRPOConfig(
        output_dir=str(tmp_path),
        vllm_server_base_url=server.http_url,
        use_cpu=True,
        bf16=False,
        max_steps=STEPS,
        max_staleness=1,
        learning_rate=1e-2,
        temperature=0.8,
        num_generations=4,
        per_device_train_batch_size=4,
        max_completion_length=8,
        max_concurrent_rollouts=8,
        token_budget=256,
        save_strategy="no",
        report_to=[],
    )
    prompts = Dataset.from_dict({"prompt": [[{"role": "user", "content": f"Say {n}."}] for n in range(64)]})
    lora = LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = AsyncGRPOTrainer(str(folder), count_vowels, arguments, prompts, peft_config=lora)
    # Samples lag a few steps behind. If only the first two steps learn, the last one's are of its own policy.
    trainer.create_optimizer()
    trainer.lr_scheduler = LambdaLR(trainer.optimizer, lambda step: float(step < 2))
    trainer.train()

    gaps = [row["sampling/sampling_logp_difference/max"] for row in trainer.state.log_history[:STEPS]]
    assert gaps[0] < 2e-4
    assert gaps[-1] < 2e-4
    base, *versions = (card["id"] for card in get(server, "/v1/models")["data"])
    assert versions == [f"trl-policy-v{STEPS}", f"trl-policy-v{STEPS + 1}"]
    untrained, trained = (
        [token.logprobs.raw for token in server.score([1], prompt_ids(24), model=name).only.tokens]
        for name in (base, versions[-1])
    )
    assert trained != pytest.approx(untrained, abs=0.1)

    client = trainer.vllm_client
    assert (client.get_dtype(), client.get_world_size(), client.get_max_model_len()) == (
        "torch.float32",
        1,
        1024,
    )
    with pytest.raises(Exception, match="takes no weights over NCCL"):
        client.init_weight_transfer_engine({})


def test_synchronous_client_generates_and_scores(plain, monkeypatch):
    from trl.generation import vllm_client

    # It asks for vLLM only to send weights.
    monkeypatch.setattr(vllm_client, "is_vllm_available", lambda: True)
    client, ids = vllm_client.VLLMClient(plain.http_url), prompt_ids(12)
    messages = [{"role": "user", "content": "Hello"}]
    options = {"n": 2, "max_tokens": 6, "temperature": 0.8, "top_k": 40, "generation_kwargs": {"seed": 1}}
    for output, prompt in [
        (client.generate([ids], **options), ids),
        (client.generate([ids], features=[None], **options), ids),  # By /inference/v1/generate.
        (client.chat([messages], **options), {"chat": {"messages": messages}}),
    ]:
        expected = plain.generate(
            prompt, 6, n=2, seed=1, sampling={"temperature": 0.8, "top_k": 40}, logprobs={}
        )
        for index in range(2):
            branch = expected.branches[index]
            assert output["completion_ids"][index] == branch.ids
            assert spelled_bits(value for (value,) in output["logprobs"][index]) == spelled_bits(
                token.logprobs.raw for token in branch.tokens
            )
    (scored,) = client.get_sequence_logprobs([ids], [4], top_logprobs=3)["actual_logprobs"]
    assert spelled_bits(value for (value,) in scored) == spelled_bits(
        token.logprobs.raw for token in plain.score(ids[:4], ids[4:]).only.tokens
    )
