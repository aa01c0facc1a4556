"""Lets TRL's GRPOTrainer sample from a server: `GRPOTrainer(..., rollout_func=Rollouts(client))`.

Only this module of the package imports torch and transformers.
"""

import hashlib
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from accelerate.utils import broadcast_object_list
from transformers import TrainerCallback

from ._client import Client
from ._errors import FingerprintChanged, InvalidRequest, LockstepError
from ._options import GREEDY_BELOW
from ._results import Floats, Loaded, ModelInfo
from ._uploads import join_push

GAP_METRIC = "sampling/sampling_logp_difference/max"  # What TRL calls it when it samples from vLLM.
SURPRISING_GAP = 0.01  # Between two passes in fp32.
IGNORED_LABEL = -100

_TYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "f16"}

# The client's option for each of transformers' generation_kwargs.
_GENERATION_OPTIONS = {
    **{name: name for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")},
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
}


class GapWarning(UserWarning):
    """The server's logprobs will differ from the trainer's, or do."""


class WeightSync(TrainerCallback):  # type: ignore[misc]
    """Keeps a server on a trainer's weights. A rollout_func of your own calls `sync` before it samples.

    A PEFT model's adapter is loaded under the name `adapter`, and the server must have its base already.
    """

    def __init__(self, client: Client, *, adapter: str = "policy") -> None:
        self.client = client
        self.pushes = 0
        self._adapter = adapter
        self._trainer: Any = None
        self._pinned: dict[str, Any] | None = None  # None once the weights may have changed.
        self._has_warned = False

    def sync(self, trainer: Any) -> dict[str, Any]:
        """Pushes the weights if they may have changed. Every process of the trainer must call it.

        Gives the options `model` and `fingerprint`, which hold a call to those very weights.
        """
        if trainer is not self._trainer:
            self._trainer, self._pinned = trainer, None
        if self not in trainer.callback_handler.callbacks:
            trainer.add_callback(self)
        if self._pinned is None:
            model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
            name = self._adapter if getattr(model, "peft_config", None) else None
            loaded = self._push_from_main(model, name)
            self.pushes += 1
            self._pinned = {"model": name, "fingerprint": loaded.fingerprint}
            if not self._has_warned and trainer.accelerator.is_main_process:
                self._warn(*_precision_problems(trainer, self.client.model_info(), loaded))
        return dict(self._pinned)

    def _push_from_main(self, model: Any, name: str | None) -> Loaded:
        """All processes get the outcome, so that none waits for one that has failed."""
        accelerator = self._trainer.accelerator
        weights, config = _weights(self._trainer, model, name is not None)
        outcome: Any = None
        if accelerator.is_main_process:
            try:
                if name is None:
                    outcome = self.client.push_weights(weights)
                else:
                    outcome = self.client.push_adapter(name, weights, config)
            except LockstepError as error:
                outcome = error
        elif weights is model:
            join_push(model)
        (outcome,) = broadcast_object_list([outcome])
        if not isinstance(outcome, Loaded):
            raise outcome
        return outcome

    def _warn(self, *problems: str) -> None:
        if problems and not self._has_warned:
            self._has_warned = True
            lines = ["Lockstep's logprobs differ from the trainer's:", *problems]
            warnings.warn("\n- ".join(lines), GapWarning, stacklevel=2)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._pinned = None

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._pinned = None  # A checkpoint may have been loaded.

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._pinned = None  # Or the best one.

    def on_evaluate(self, *_: Any, **__: Any) -> None:
        if self._trainer is not None and not self._trainer.is_in_train:
            self._pinned = None  # The script goes on, and may do anything to the model.

    on_predict = on_evaluate


class Rollouts(WeightSync):
    """A rollout_func, which adds itself to the trainer's callbacks. It samples as the GRPOConfig says.

    Its logprobs are those that the trainer computes: with the temperature, but no filter or penalty. The
    largest difference from the trainer's own forward pass is logged as GAP_METRIC.
    """

    def __init__(self, client: Client, *, adapter: str = "policy") -> None:
        super().__init__(client, adapter=adapter)
        self._round = 0  # Of sampling, since the last step or evaluation.
        self._meter: _GapMeter | None = None

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, Any]:
        """Gives one completion for each prompt: the trainer has repeated them for its groups."""
        options = _sampling_options(trainer)
        prompt_ids, images, _ = trainer._tokenize_prompts(prompts)
        if images:
            raise InvalidRequest("images: Lockstep serves text alone")
        pinned = self.sync(trainer)
        seeds = self._seeds(trainer, len(prompts))
        try:
            batch = self.client.generate(prompt_ids, seed=seeds, **options, **pinned)
            scored: Any = batch
            if _alters_logits(options, trainer.temperature):
                ids = batch.token_ids
                scored = self.client.score(prompt_ids, ids, temperature=trainer.temperature, **pinned)
        except FingerprintChanged as error:
            raise FingerprintChanged(
                f"the server no longer has the trainer's weights: it was started anew, or another client "
                f"has pushed its own ({error})"
            ) from error

        completion_ids = [ids.tolist() for ids in batch.token_ids]
        logprobs = [each.unfiltered_logprobs for each in scored]
        if trainer.model.training:
            self._meter = self._meter or _GapMeter(trainer.model)
            self._meter.expect(prompt_ids, completion_ids, logprobs)
        return {
            "prompt_ids": prompt_ids,
            "completion_ids": completion_ids,
            "logprobs": [each.tolist() for each in logprobs],
        }

    def _seeds(self, trainer: Any, count: int) -> list[int]:
        """They follow from the step and the row of the whole batch, so a resumed run has the same."""
        place = f"{trainer.args.seed} {trainer.model.training} {trainer.state.global_step} {self._round}"
        self._round += 1
        first = trainer.accelerator.process_index * count
        digests = (hashlib.sha256(f"{place} {row}".encode()).digest() for row in range(first, first + count))
        return [int.from_bytes(digest[:8], "big") for digest in digests]

    def _end_measuring(self) -> float | None:
        meter, self._meter = self._meter, None
        return meter.close() if meter else None

    def on_step_end(self, *_: Any, **__: Any) -> None:
        super().on_step_end()
        self._round = 0
        if (own_gap := self._end_measuring()) is None:
            return
        accelerator = self._trainer.accelerator
        gap = accelerator.gather(torch.tensor([own_gap], device=accelerator.device)).max().item()
        if gap < 0:
            return
        logged = self._trainer._metrics["train"][GAP_METRIC]
        logged[:] = [max([gap, *logged])]  # The trainer would log the mean of a longer list.
        if gap > SURPRISING_GAP and accelerator.is_main_process and _compute_type(self._trainer) == "f32":
            remedy = _last_remedy(self._trainer.model)
            self._warn(
                f"The largest |log ratio| is {gap:.2g}, though the server has what was pushed. {remedy}"
            )

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        super().on_train_begin()
        self._round = 0
        self._end_measuring()

    on_train_end = on_train_begin

    def on_evaluate(self, *_: Any, **__: Any) -> None:
        super().on_evaluate()
        self._round = 0

    on_predict = on_evaluate


class _GapMeter:
    """Reads the logprobs of the passes that train, so it costs no pass of its own. It lives for one step."""

    def __init__(self, model: Any) -> None:
        self._sampled: dict[tuple[int, ...], Floats] = {}
        self._passes: list[tuple[Any, ...]] = []
        self._hook = model.register_forward_hook(self._note, with_kwargs=True)

    def expect(self, prompts: list[list[int]], completions: list[list[int]], logprobs: list[Floats]) -> None:
        for prompt, completion, values in zip(prompts, completions, logprobs, strict=True):
            self._sampled[(len(completion), *prompt, *completion)] = values

    def _note(self, _model: Any, _arguments: Any, inputs: dict[str, Any], output: Any) -> None:
        # A pass without gradients may be the reference's, which is this model without its adapter.
        if torch.is_grad_enabled() and getattr(output, "log_probs", None) is not None:
            tensors = inputs["input_ids"], inputs["attention_mask"], inputs["labels"], output.log_probs
            self._passes.append(tuple(tensor.detach() for tensor in tensors))

    def close(self) -> float:
        """Gives the largest |log ratio|, infinity for NaN, or -1 if no pass was over the expected rows."""
        self._hook.remove()
        gaps = [-1.0]
        for tensors in self._passes:
            for ids, mask, labels, logprobs in zip(*(tensor.cpu() for tensor in tensors), strict=True):
                own = logprobs[labels[1:] != IGNORED_LABEL].float().numpy()
                if (sampled := self._sampled.get((len(own), *ids[mask.bool()].tolist()))) is not None:
                    gaps.append(np.abs(own - sampled).max())
        return float(np.nan_to_num(np.max(gaps), nan=np.inf, posinf=np.inf))


def _weights(trainer: Any, model: Any, is_adapter: bool) -> tuple[Any, Any]:
    """What to push, and an adapter's config if that does not carry it. It may gather from all processes."""
    accelerator = trainer.accelerator
    if accelerator.is_fsdp2 or not (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled):
        return model, None
    # These hide their shards from state_dict, so they are gathered as for a checkpoint.
    tensors = accelerator.get_state_dict(trainer.model_wrapped)
    if not (is_adapter and accelerator.is_main_process):
        return tensors, None
    from peft import get_peft_model_state_dict

    name = model.active_adapter
    own = get_peft_model_state_dict(model, tensors, adapter_name=name, save_embedding_layers=False)
    return own, model.peft_config[name]


def _refuse_unsupported(trainer: Any) -> None:
    args, other_sampler = trainer.args, "picks another sampler; leave it out"
    later_turns = "TRL would sample the turns after a call with transformers, not from the server"
    for name, is_set, reason in [
        ("use_vllm", args.use_vllm, other_sampler),
        ("use_transformers_continuous_batching", args.use_transformers_continuous_batching, other_sampler),
        ("vllm_structured_outputs_regex", args.vllm_structured_outputs_regex, "is for vLLM alone"),
        ("environment_factory", trainer.environment_factories, later_turns),
        ("tools", trainer.tools, later_turns),
        ("temperature", args.temperature < GREEDY_BELOW, "the trainer divides by it, so it cannot be 0"),
    ]:
        if is_set:
            raise InvalidRequest(f"{name}: {reason}")


def _sampling_options(trainer: Any) -> dict[str, Any]:
    _refuse_unsupported(trainer)
    options = {
        "temperature": trainer.temperature,
        "top_p": trainer.top_p,
        "top_k": trainer.top_k,
        "min_p": trainer.min_p,
        "repetition_penalty": trainer.repetition_penalty,
        "max_tokens": trainer.max_completion_length,
        # The trainer takes a completion that ends with any other id for one that was cut off.
        "stop_token_ids": [id_ for id_ in trainer.eos_token_ids if id_ is not None],
        "ignore_eos": True,
    }
    for name, value in (trainer.args.generation_kwargs or {}).items():
        if name in _GENERATION_OPTIONS:
            options[_GENERATION_OPTIONS[name]] = value
        elif (name, value) != ("do_sample", True):
            known = ", ".join(_GENERATION_OPTIONS)
            raise InvalidRequest(f"generation_kwargs.{name}: is not supported; these are: {known}")
    return options


def _alters_logits(options: dict[str, Any], temperature: float) -> bool:
    """Whether sampling differs from the trainer's pass by more than filters, whose share a reply reports."""
    has_penalty = options["repetition_penalty"] not in (None, 1)
    return bool(has_penalty or options.get("min_tokens") or options["temperature"] != temperature)


def _compute_type(trainer: Any) -> str:
    if (mixed := trainer.accelerator.mixed_precision) != "no":
        return str(mixed).replace("fp", "f")
    narrow = (_TYPE_NAMES[each.dtype] for each in trainer.model.parameters() if each.dtype in _TYPE_NAMES)
    return next(narrow, "f32")


def _has_dropout(model: Any) -> bool:
    return any(isinstance(module, torch.nn.Dropout) and module.p > 0 for module in model.modules())


def _last_remedy(model: Any) -> str:
    if any(name.endswith(".wpe") for name, _ in model.named_modules()):
        return (
            "TRL pads prompts on the left, which moves this model's learned positions. Give a batch's "
            "prompts one length, and set pad_to_multiple_of=None."
        )
    return (
        "Serve the config.json that the trainer loaded, and for an adapter the same base, with --dtype f32."
    )


def _precision_problems(trainer: Any, server: ModelInfo, pushed: Loaded) -> Iterator[str]:
    own = _compute_type(trainer)
    # A trainer under autocast rounds its matrices too.
    rounds_alike = own == server.activations != "f32"
    if (rounded := pushed.rounded_values or server.rounded_values) and not rounds_alike:
        remedy = " Serve with --dtype f32." if server.dtype != "f32" else ""
        yield f"The server rounded {rounded:,} of the weights' values.{remedy}"
    if server.quantize != "none":
        yield f"The server quantises the weights to {server.quantize}. Serve without --quantize."
    if own != server.activations:
        if not server.device.lower().startswith("cpu"):
            remedy = "A GPU serves in bf16 alone: train with bf16=True, or serve on a CPU."
        elif own == "f32":
            remedy = "Serve with --activations f32."
        else:
            remedy = "Load the model in float32, and set bf16=False and fp16=False; TRL's default is bf16."
        yield f"The trainer multiplies in {own}, and the server in {server.activations}. {remedy}"
    elif own == "f32" and server.kv_cache_type != "f32":
        yield f"The server keeps keys and values in {server.kv_cache_type}. Serve with --kv-cache-type f32."
    if _has_dropout(trainer.model):
        yield "The trainer's pass has dropout. Set disable_dropout=True."
