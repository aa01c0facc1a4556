"""Teaches SmolLM2-135M to write digits with TRL's GRPOTrainer, which samples from a server of its own."""

import argparse
import tempfile
from typing import Any

from datasets import Dataset
from peft import LoraConfig
from transformers import PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

import lockstep_client
from lockstep_client.trl import GAP_METRIC, Rollouts

MODEL = "HuggingFaceTB/SmolLM2-135M"
PROMPTS = ["The answer is", "It happened in", "She counted to", "The price was"]


def share_of_digits(completions: list[str], **_: Any) -> list[float]:
    return [sum(map(str.isdigit, text)) / max(len(text), 1) for text in completions]


class Progress(TrainerCallback):  # type: ignore[misc]
    def on_log(self, _args: Any, state: Any, _control: Any, logs: dict[str, float], **_: Any) -> None:
        if "reward" in logs:
            print(
                f"step {state.global_step} reward {logs['reward']:.3f} gap {logs[GAP_METRIC]:.2e}", flush=True
            )


def main(lora: bool, dtype: str, program: str, output_dir: str) -> None:
    config = GRPOConfig(
        output_dir,
        max_steps=10,
        learning_rate=2e-3 if lora else 6e-5,
        lr_scheduler_type="constant",
        per_device_train_batch_size=16,
        num_generations=8,
        max_completion_length=12,
        temperature=0.8,
        top_p=0.95,
        bf16=False,  # TRL's default rounds the trainer's own pass.
        use_cpu=True,
        activation_checkpointing=False,
        pad_to_multiple_of=None,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
    )
    with lockstep_client.serve(MODEL, program=program, device="cpu", dtype=dtype) as server:
        trainer = GRPOTrainer(
            MODEL,
            share_of_digits,
            config,
            Dataset.from_dict({"prompt": PROMPTS}),
            peft_config=LoraConfig(r=8, target_modules="all-linear") if lora else None,
            rollout_func=Rollouts(server.client),
            callbacks=[Progress()],
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lora", action="store_true", help="train an adapter, not the weights")
    parser.add_argument("--dtype", default="f32", help="the server's; with bf16 it rounds the weights")
    parser.add_argument("--program", default="lockstep", help="the path of lockstep")
    with tempfile.TemporaryDirectory() as folder:
        main(**vars(parser.parse_args()), output_dir=folder)
