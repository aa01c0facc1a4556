"""One of two ranks of a trainer, for test_python_weights.py. Rank 0 pushes, and the other only gathers."""

import sys
from typing import Any

import numpy as np
import peft
import pytest
import torch
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

import lockstep_client as lc

IDS = list(range(100, 120))


def load(folder: str) -> Any:
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def with_adapter(model: Any) -> Any:
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, use_rslora=True)
    return peft.get_peft_model(model, config, adapter_name="policy")


def push_whole_tensors(client: lc.Client, folder: str, fingerprint: str, scratch: str) -> str:
    """Gives the adapter's fingerprint."""
    model = load(folder)
    forms = [model, model.named_parameters(), torch.compile(model)]
    forms += [
        {name: value.to(dtype) for name, value in model.state_dict().items()}
        for dtype in (torch.bfloat16, torch.float64)
    ]
    forms.append((name, value.t().contiguous().t()) for name, value in model.named_parameters())
    for weights in forms:
        assert client.push_weights(weights) == lc.Loaded(fingerprint, rounded_values=0)
    with pytest.raises(lc.InvalidRequest, match="meta device"):
        client.push_weights(load(folder).to("meta"))

    model = with_adapter(model)
    with pytest.raises(lc.InvalidRequest, match="push_adapter"):
        client.push_weights(model)
    pushed = client.push_adapter("policy", model)
    model.save_pretrained(scratch)
    assert client.load_adapter("saved", f"{scratch}/policy") == pushed
    ids = torch.tensor(IDS)
    expected = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0].detach()
    (score,) = client.score(ids[:1], ids[1:], model="policy")
    np.testing.assert_allclose(score.raw_logprobs, expected.numpy(), atol=1e-3, rtol=0)
    client.unload_adapter("saved")
    return pushed.fingerprint


def main(rank: str, address: str, admin_key: str, folder: str, fingerprint: str, scratch: str) -> None:
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{scratch}/store", world_size=2, rank=int(rank))
    model, adapted = fully_shard(load(folder)), fully_shard(with_adapter(load(folder)))
    if rank != "0":
        for weights in (model, model, model.named_parameters(), adapted):
            lc.join_push(weights)
    else:
        with lc.Client(address, admin_key=admin_key) as client, lc.Client(address) as stranger:
            adapter = push_whole_tensors(client, folder, fingerprint, scratch)
            with pytest.raises(lc.Unauthenticated):  # The ranks stay in step all the same.
                stranger.push_weights(model)
            assert client.push_weights(model).fingerprint == fingerprint
            assert client.push_weights(model.named_parameters()).fingerprint == fingerprint
            assert client.push_adapter("policy", adapted).fingerprint == adapter
            client.unload_adapter("policy")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
