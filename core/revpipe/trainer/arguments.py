"""Refuses what a pipeline cannot honour, and makes the Pipeline's arguments of the Trainer's."""

import inspect
import math
import os
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist
from torch import nn

from revpipe.choices import count, suggestion
from revpipe.errors import ConfigError
from revpipe.own_forward.reversed_list import is_made_reversible
from revpipe.pipeline import Pipeline

_REPLICAS = "for replicas, pass pipeline={'data_parallel': ...}"
_POLICY = "choose what is kept with pipeline={'activations': ...}"
_SAMPLING = "call trainer.pipe.generate from a callback"
# Each is refused unless it is None or False.
_REFUSED = {
    **dict.fromkeys(
        ("deepspeed", "fsdp", "parallelism_config"), f"the pipeline shares the model out; {_REPLICAS}"
    ),
    **dict.fromkeys(("ddp_bucket_cap_mb", "ddp_broadcast_buffers", "ddp_static_graph"), "no DDP runs"),
    **dict.fromkeys(("fp16_full_eval", "bf16_full_eval"), "it would convert the weights; pass bf16=True"),
    "fp16": "each rank would skip other steps; pass bf16=True",
    "torch_compile": "pass pipeline={'compile': True}",
    "use_liger_kernel": "it changes the model after the pipeline has cut it; apply Liger to the model first",
    "auto_find_batch_size": "pass a total_memory, a sample and num_microbatches='auto' in pipeline",
    "save_on_each_node": "each rank saves its own layers, so output_dir has to be shared",
    "enable_jit_checkpoint": "each rank would save at another moment; set control.should_save in a callback",
    "use_cache": "training keeps no keys and values",
    "debug": "its hooks would see only one rank's layers",
    "activation_offloading": _POLICY,
    "predict_with_generate": _SAMPLING,
}
_FROM_ACCELERATE = ("ACCELERATE_USE_DEEPSPEED", "ACCELERATE_USE_FSDP", "ACCELERATE_USE_MEGATRON_LM")
_OPTIMIZERS_IN_BACKWARD = ("lomo", "layerwise")
_SET_BY_THE_TRAINER = ("model", "loss_fn", "loss_weight", "loss_over", "device", "device_mesh")

# These run the model or differentiate it. TRL's and Seq2SeqTrainer's own are known to add nothing else.
_RUN_THE_MODEL = ("training_step", "prediction_step", "_inner_training_loop", "_run_epoch", "_wrap_model")
_KNOWN = ("transformers.trainer", "transformers.trainer_seq2seq", "trl.trainer.sft_trainer")
_USUAL_MICROBATCHES = 8  # for up to 4 stages alike, so that dropout stays as it is on other ranks


def refuse_overrides(kind: type) -> None:
    for owner in kind.__mro__:
        is_known = owner.__module__ in _KNOWN or owner.__module__.startswith("revpipe.")
        if not is_known and (names := [name for name in _RUN_THE_MODEL if name in vars(owner)]):
            raise ConfigError(
                f"{owner.__name__} overrides {names[0]}, which a pipeline has to do itself; override "
                "compute_loss, use a callback, or write a loop on revpipe.Pipeline"
            )


def refuse_arguments(args: Any, model: nn.Module | None) -> None:
    if model is None:
        raise _refusal("model_init", "it cuts one model; pass model")
    for name, reason in _REFUSED.items():
        if getattr(args, name, None):
            raise _refusal(name, reason)
    for name in _FROM_ACCELERATE:
        if os.environ.get(name, "").lower() == "true":
            raise _refusal(name, "start the script with torchrun")
    if args.mixed_precision not in ("no", "bf16"):
        raise _refusal(f"mixed_precision={args.mixed_precision}", "pass bf16=True")
    if args.accelerator_config.dispatch_batches:
        raise _refusal("dispatch_batches", "every rank reads the batches itself")
    if not args.dataloader_in_order:
        raise _refusal("dataloader_in_order=False", "all ranks need the same batches")
    if any(sign in args.optim.value for sign in _OPTIMIZERS_IN_BACKWARD):
        raise _refusal(f"optim={args.optim.value}", "it steps within the backward pass; use adamw_torch")
    if further := sorted((args.activation_checkpointing_kwargs or {}).keys() - {"use_reentrant"}):
        raise _refusal(f"activation_checkpointing_kwargs with {further[0]}", _POLICY)
    if len(set(getattr(model, "hf_device_map", {}).values())) > 1:
        raise _refusal("model with a device_map", "it places the layers itself; pass device_map=None")
    if args.push_to_hub and args.hub_strategy != "end" and is_made_reversible(model):
        raise _refusal("hub_strategy but 'end'", "transformers would leave out a reversible model's files")


def _refusal(name: str, reason: str) -> ConfigError:
    return ConfigError(f"a pipelined Trainer takes no {name}: {reason}")


def checked_options(options: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return a copy of the `pipeline` argument."""
    if not isinstance(options, Mapping | None):
        raise ConfigError(f"pipeline is a dict of Pipeline's arguments, not a {type(options).__name__}")
    known = [name for name in inspect.signature(Pipeline).parameters if name not in _SET_BY_THE_TRAINER]
    for name in options or ():
        if name in _SET_BY_THE_TRAINER:
            raise ConfigError(f"pipeline takes no {name}, since the Trainer decides that")
        if name not in known:
            raise ConfigError(f"pipeline has no argument {name!r}; {suggestion(name, known)}")
    return dict(options or {})


def microbatching(args: Any, options: Mapping[str, Any], is_packed: bool) -> tuple[bool, int | str]:
    """Say whether each batch is split, and return the number of a replica's microbatches in a call.

    If not, the batches of an optimizer's step are its microbatches. The way with more of them is taken.
    """
    replicas, given = count("data_parallel", options.get("data_parallel", 1)), options.get("num_microbatches")
    stages = max((dist.get_world_size() if dist.is_initialized() else 1) // replicas, 1)
    whole = math.ceil(args.gradient_accumulation_steps / replicas)
    rows = 1 if is_packed else math.ceil(args.per_device_train_batch_size / replicas)
    parts = min(rows, max(_USUAL_MICROBATCHES, 2 * stages))
    if given not in (None, 1) or "plan" in options:
        return True, given or "auto"
    if given == 1 or args.gradient_accumulation_steps / replicas >= parts:
        return False, whole
    return True, parts
