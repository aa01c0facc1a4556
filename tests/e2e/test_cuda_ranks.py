"""What several ranks do with NCCL before they are ready, on the emulator's stand-in."""

import os
import re

import pytest

import families
from support.tiny_model import TinyModel
from support.tiny_tokenizer import prompt_ids

MODEL = TinyModel(layers=1, hidden=64, heads=2, kv_heads=2, head_size=64, intermediate=96)
# Two ranks share its one key head, and gather more of its experts' results than of its logits.
MIXTURE = families.model("qwen3_moe").sized(layers=1, hidden=64, heads=2, kv_heads=1)
MIXTURE = MIXTURE.having(num_experts_per_tok=8, moe_intermediate_size=192)


@pytest.mark.parametrize("model", [MODEL, MIXTURE], ids=["dense", "experts"])
def test_no_algorithm_connects_during_a_request(start_server, emulated_dir, tiny, model):
    server = start_server(
        tiny(model),
        bin_dir=emulated_dir,
        env=os.environ | {"NCCL_DEBUG": "INFO"},
        device="cuda",
        tensor_parallel=2,
        draft="none",
        max_context=64,
        max_batch_tokens=64,
        max_sequences=1,
        frozen_seconds=600,
    )

    def connected():
        return sorted(re.findall(r"rank 0 connected algorithm (\d)", server.log))

    assert connected() == ["0", "1", "2", "3"]
    # It makes the largest gather that these flags allow.
    assert len(server.score(prompt_ids(64), logprobs={"prompt_from": 1}).prompt_tokens) == 63
    assert connected() == ["0", "1", "2", "3"]
