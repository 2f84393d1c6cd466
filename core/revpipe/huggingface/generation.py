"""`pipe.generate`: the model's own `generate`, whose calls of the model go to the pipeline."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from revpipe import _torch, tree
from revpipe.errors import ConfigError
from revpipe.huggingface.models import is_model
from revpipe.layers.context import Autocast
from revpipe.own_forward.parent import called_through
from revpipe.runtime.decoding import Decoding
from revpipe.runtime.worker import Worker

if TYPE_CHECKING:
    from revpipe.huggingface.caches import StageCache

_OWN_CACHE = "each stage keeps a dynamic cache of its own"
_SECOND_CACHE = "it would need a second cache"
_REFUSED = {
    **dict.fromkeys(("cache", "past_key_values", "cache_params"), _OWN_CACHE),
    **dict.fromkeys(("negative_prompt_ids", "assistant_early_exit"), _SECOND_CACHE),
    "synced_gpus": "the ranks keep in step by themselves",
    "adapter_names": "only the first rank would choose those adapters; call set_adapter on every rank",
    "custom_generate": "it may use the model in ways that the pipeline cannot follow",
    "compile_config": "pass compile=True to the Pipeline",
}


def generate(worker: Worker, step: int, inputs: Any, options: dict[str, Any]) -> Any:
    """Return what the model's `generate` returns for `inputs`, on every rank. `step` counts the steps."""
    mesh = worker.mesh
    if inputs is None:  # as in generate(**tokenizer(text))
        inputs = {name: value for name, value in options.items() if isinstance(value, Tensor)} or None
    # Each of a list's batches has a cache of its own. Replicas keep in step, so they need as many.
    is_list = isinstance(inputs, list) and all(isinstance(own, Tensor | Mapping) for own in inputs)
    given = mesh.control.gather((worker.is_first, len(inputs) if is_list else None), "generate")
    length, *others = {length for is_first, length in given if is_first}
    if others:
        raise ConfigError("for generate, the replicas' lists of batches must be equally long")
    if length is None:
        return _generate(worker, step, inputs, options)
    return [_generate(worker, step, inputs[n] if worker.is_first else None, options) for n in range(length)]


def _generate(worker: Worker, step: int, inputs: Any, options: dict[str, Any]) -> Any:
    mesh, model = worker.mesh, worker.model.module
    with mesh.control.together():
        inner = _generating(model)
        _check_call(worker, inputs)
        cache, options = _arranged(inner, options) if is_model(inner) else (None, options)
    autocast = Autocast.current(mesh.device.type)
    mesh.control.agree({"autocast": autocast.enabled and autocast.dtype, "use_cache": cache is not None})
    streams = mesh.gather(options.get("streamer") is not None)
    for ranks in mesh.pipelines():
        if any(streams[rank] for rank in ranks) and not streams[first := ranks[worker.schedule.placement[0]]]:
            raise ConfigError(f"generate runs on rank {first}, so pass the streamer there")

    def lead(forward: Callable[[Any], Any]) -> Any:
        names = list(inspect.signature(inner.forward).parameters)
        with _torch.called_as(inner, lambda *args, **kwargs: forward(_as_inputs(names, args, kwargs))):
            return _generated(model, inputs, options | ({"cache": cache} if cache else {}), mesh.device)

    def on_a_stage(_: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if cache:
            cache.begin_stage()
        return _torch.hooks_and_forward(inner, *args, **kwargs)

    with called_through(on_a_stage), cache.in_use() if cache else nullcontext():
        return Decoding(worker, step, cache).run(lead)


def _generating(model: Any) -> nn.Module:
    """Return the module that the model's `generate` calls."""
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        raise ConfigError("generate does not run peft's prompt learning; save the adapter, and load it whole")
    if not (inner.can_generate() if is_model(inner) else hasattr(inner, "generate")):
        raise ConfigError(f"a {type(inner).__name__} has no generate; for its outputs, call pipe.predict")
    if is_model(inner) and inner.config.is_encoder_decoder:
        raise ConfigError("generate does not run an encoder-decoder model; save it, and load it whole")
    return inner  # type: ignore[no-any-return]


def _check_call(worker: Worker, inputs: Any) -> None:
    if worker.mesh.tp_size > 1:
        raise ConfigError("generate does not run under tensor parallelism; save the model, and load it whole")
    worker.refuse_unfit_model()
    if worker.is_first and inputs is None:
        raise ConfigError(f"rank {worker.mesh.rank} has the first stage, so its inputs cannot be None")
    if worker.is_first and not (isinstance(inputs, Tensor | Mapping) and tree.tensors_in(_plain(inputs))):
        raise ConfigError(
            f"generate takes a tensor or a mapping of tensors, and this {type(inputs).__name__} is neither; "
            "pass what the tokenizer returns with return_tensors='pt'"
        )


def _plain(inputs: Any) -> Any:
    return dict(inputs) if isinstance(inputs, Mapping) else inputs


def _arranged(model: Any, options: dict[str, Any]) -> tuple["StageCache | None", dict[str, Any]]:
    """Refuse what a pipeline cannot do. Return this rank's cache, and the options that `generate` gets."""
    from revpipe.huggingface.caches import StageCache

    given = options.get("generation_config")
    asked = {key: value for key, value in vars(given).items() if value is not None} if given else {}
    asked |= options
    for name, reason in _REFUSED.items():
        if asked.get(name) is not None and asked[name] is not False:
            raise ConfigError(f"generate on a pipeline takes no {name}: {reason}")
    if asked.get("cache_implementation") not in (None, "dynamic"):
        raise ConfigError(f"generate on a pipeline takes no cache_implementation: {_OWN_CACHE}")
    if asked.get("guidance_scale", model.generation_config.guidance_scale) not in (None, 1):
        raise ConfigError(f"generate on a pipeline takes no guidance_scale: {_SECOND_CACHE}")

    # Training switches the model's own use of a cache off, and another kind of cache gives the same tokens.
    settings = {
        "use_cache": asked.get("use_cache", True),
        "cache_implementation": None,
        "disable_compile": True,
    }
    if settings["use_cache"] and not model._supports_default_dynamic_cache():
        raise ConfigError(f"{type(model).__name__} has a cache of its own kind; pass use_cache=False")
    cache = StageCache(model.config.get_text_config(decoder=True)) if settings["use_cache"] else None
    return cache, options | settings


def _generated(model: Any, inputs: Any, options: dict[str, Any], device: torch.device) -> Any:
    args, kwargs = ((), {**inputs, **options}) if isinstance(inputs, Mapping) else ((inputs,), options)
    on_device = {key: own.to(device) for key, own in kwargs.items() if isinstance(own, Tensor)}
    result = model.generate(*tree.to_device(args, device), **kwargs | on_device)
    if isinstance(result, Mapping) and "cache" in result:  # it is only this rank's part
        return type(result)(**{key: value for key, value in result.items() if key != "cache"})
    return result


def _as_inputs(names: list[str], args: Any, kwargs: dict[str, Any]) -> Any:
    """Return a call's arguments as the pipeline takes them. `names` are those of forward's."""
    return args[0] if len(args) == 1 and not kwargs else dict(zip(names, args, strict=False)) | kwargs
