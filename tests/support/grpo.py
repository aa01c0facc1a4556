"""A small GRPOTrainer that records what it sampled. As a program, it trains in two processes."""

import sys
from pathlib import Path
from typing import Any

import torch
from accelerate import debug_launcher
from datasets import Dataset
from peft import LoraConfig
from torch.distributed.fsdp import fully_shard
from trl import GRPOConfig, GRPOTrainer

from lockstep_client import Client, InvalidRequest
from lockstep_client.trl import GAP_METRIC, GapWarning, Rollouts, WeightSync
from support.files import write_json

__all__ = ["GapWarning", "WeightSync", "make_trainer"]

PROMPTS = ["the cat sat", "on the mat and then on the other one", "a", "here is another"]
SETTINGS = {
    "max_steps": 3,
    "learning_rate": 1e-3,
    "per_device_train_batch_size": 8,
    "num_generations": 4,
    "max_completion_length": 8,
    "temperature": 0.7,
    "top_p": 0.9,
    "bf16": False,
    "use_cpu": True,
    "activation_checkpointing": False,
    "pad_to_multiple_of": None,
    "logging_steps": 1,
    "save_strategy": "no",
    "disable_tqdm": True,
}


class RecordingTrainer(GRPOTrainer):  # type: ignore[misc]
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.batches: list[dict[str, Any]] = []
        # By step: the largest difference of the two numbers that the loss has, on the sampler's weights.
        self.gaps: dict[int, float] = {}

    def _generate(self, prompts: list[Any]) -> Any:
        result = super()._generate(prompts)
        self.batches.append({"prompt_ids": result[0], "completion_ids": result[1], "logprobs": result[4]})
        if self.model.training:
            self._sampled_at = self.state.global_step
        return result

    def _get_per_token_logps_and_entropies(self, *arguments: Any, **keywords: Any) -> Any:
        result = super()._get_per_token_logps_and_entropies(*arguments, **keywords)
        self._own_logprobs = result[0].detach()
        return result

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> Any:
        loss = super()._compute_loss(model, inputs)
        if self.model.training and self._sampled_at == self.state.global_step:
            errors = (self._own_logprobs - inputs["sampling_per_token_logps"])[inputs["completion_mask"] == 1]
            assert not errors.isnan().any()
            step = self.state.global_step + 1
            self.gaps[step] = max(errors.abs().max().item(), self.gaps.get(step, 0))
        return loss

    def logged_gaps(self) -> dict[int, float]:
        return {each["step"]: each[GAP_METRIC] for each in self.state.log_history if GAP_METRIC in each}


def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [sum(ids) / 1000 for ids in completion_ids]


def make_trainer(
    client: Client,
    model: Path,
    folder: Path,
    prompts: list[str] = PROMPTS,
    chat: bool = False,
    lora: dict[str, Any] | None = None,
    **settings: Any,
) -> RecordingTrainer:
    torch.set_num_threads(1)
    data = Dataset.from_dict({"prompt": [[{"role": "user", "content": p}] if chat else p for p in prompts]})
    return RecordingTrainer(
        str(model),
        reward,
        GRPOConfig(str(folder), **SETTINGS | settings),
        data,
        data,
        peft_config=None if lora is None else LoraConfig(r=4, target_modules="all-linear", **lora),
        rollout_func=Rollouts(client),
    )


def train_as_a_rank(address: str, model: Path, folder: Path) -> None:
    client = Client(address)
    trainer = make_trainer(client, model, folder, per_device_train_batch_size=4)
    trainer.train()
    record: dict[str, Any] = {
        "batches": trainer.batches,
        "gaps": trainer.gaps,
        "logged": trainer.logged_gaps(),
    }
    # Accelerate shards nothing on a CPU, so this stands in for training under FSDP2.
    sharded = make_trainer(client, model, folder)
    fully_shard(sharded.model, mesh=torch.distributed.init_device_mesh("cpu", (2,)))
    record["sharded"] = sharded.rollout_func.sync(sharded)["fingerprint"]
    try:
        make_trainer(client, model, folder, lora={"use_dora": True}).train()
    except InvalidRequest as error:
        write_json(
            folder / f"rank-{trainer.accelerator.process_index}.json", record | {"refusal": str(error)}
        )


if __name__ == "__main__":
    debug_launcher(train_as_a_rank, (sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])), num_processes=2)
