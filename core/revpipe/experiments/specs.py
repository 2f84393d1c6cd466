"""From `--model` to its spec: a built-in one, or what a user's factory returns."""

import inspect
import os
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cache, partial
from importlib import import_module, invalidate_caches
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from revpipe.choices import suggestion
from revpipe.errors import ConfigError
from revpipe.experiments import sources
from revpipe.experiments.data.dataset import Dataset
from revpipe.experiments.data.pairs import seed_generators
from revpipe.experiments.data.user_code import blamed
from revpipe.experiments.settings import Settings
from revpipe.loss import ChunkedCrossEntropy
from revpipe.models import build
from revpipe.models.catalog import Architecture
from revpipe.models.spec import ModelSpec
from revpipe.streams.grid import USUAL_BITS

# Settings that do nothing unless the spec reads them.
_OF_THE_STREAMS = ("stream", "fraction_bits", "branch_chunks")
_OF_THE_MODEL = ("depth", "width", "heads", "patch", "tied", "dropout", "drop_path")
_OF_THE_LOSS = ("label_smoothing", "loss_chunk")
_OF_THE_DATA = ("dataset", "data_dir", "context", "image_size", "vocabulary", "token_type", "augment")


@dataclass(frozen=True)
class Loaded:
    spec: ModelSpec
    code_digest: str | None = None  # of a user's files
    read: set[str] | None = None  # the settings that a user's code has looked at so far

    def refuse_unread(self, settings: Settings) -> None:
        """A sweep over a setting that the spec ignores would draw one model as if it were several."""
        if self.read is None:
            return
        names = [*_OF_THE_MODEL, *_OF_THE_LOSS]
        if not settings.ordinary:
            names += _OF_THE_STREAMS
        if self.spec.has_own_data:
            names += [*_OF_THE_DATA, "mixup", "cutmix"]
        for name in names:
            value = getattr(settings, name)
            is_usual = value == getattr(Settings, name) or (name, value) == ("fraction_bits", USUAL_BITS)
            if name not in self.read and not is_usual:
                raise ConfigError(
                    f"--{name.replace('_', '-')}={value} would have no effect: {settings.model} did not read "
                    f"settings.{name} while it made the spec and built the model"
                )


def load(settings: Settings) -> Loaded:
    if not sources.is_spec(settings.model):
        return Loaded(built_in(settings.architecture, settings.label_smoothing, settings.loss_chunk))
    module_name, _, name = settings.model.partition(":")
    factory, digest = _imported(module_name)
    for part in name.split("."):
        if not hasattr(factory, part):
            known = [key for key, item in vars(factory).items() if _is_defined_in(item, module_name)]
            hint = f"; {suggestion(part, known)}" if known else ""
            raise ConfigError(f"the module {module_name} has no {name!r}{hint}")
        factory = getattr(factory, part)
    read: set[str] = set()
    spec: Any = factory
    if callable(factory) and not isinstance(factory, torch.nn.Module):
        seed_all(settings.seed)
        with blamed(settings.model):
            spec = factory(_noting(settings, read)) if takes_one(factory, optional=True) else factory()
    if not isinstance(spec, ModelSpec):
        gave = f"{'is' if spec is factory else 'returned'} a {type(spec).__name__}"
        raise ConfigError(f"{settings.model} {gave}; it must return a revpipe.models.ModelSpec")
    return Loaded(spec, digest, read)


@cache
def _imported(name: str) -> tuple[ModuleType, str]:
    """Import it, and return it with its files' digest. A later edit does not change the code that runs."""
    invalidate_caches()
    file, digest = sources.locate(name), sources.digest(sources.modules(name))
    if os.getcwd() not in sys.path[:1]:  # as under `python -m`
        sys.path.insert(0, os.getcwd())
    seed_all(0)  # for what the module draws at import, which the runs of a launch share
    with blamed(f"importing {name}"):
        module = import_module(name)
    if not ((found := getattr(module, "__file__", None)) and file.samefile(found)):
        raise ConfigError(f"Python already has another module called {name}; rename {file}")
    return module, digest


def _is_defined_in(item: Any, module: str) -> bool:
    return isinstance(item, ModelSpec) or (inspect.isfunction(item) and item.__module__ == module)


def seed_all(seed: int) -> None:
    seed_generators(seed)
    torch.manual_seed(seed)


def takes_one(function: Callable[..., Any], optional: bool = False) -> bool:
    """Say whether it needs a positional argument, or with `optional` accepts one."""
    try:
        first = next(iter(inspect.signature(function).parameters.values()), None)
    except (TypeError, ValueError):
        return False
    positional = first and first.kind in (first.POSITIONAL_ONLY, first.POSITIONAL_OR_KEYWORD)
    return bool(first and positional and (optional or first.default is first.empty))


def _noting(settings: Settings, read: set[str]) -> Settings:
    """Return a copy that adds the names of the settings which are read to `read`."""
    names = asdict(settings).keys()

    class RunSettings(Settings):
        def __getattribute__(self, name: str) -> Any:
            read.update(names if name == "__dict__" else [name])
            return super().__getattribute__(name)

    return RunSettings(**asdict(settings))


class _WithoutInitialising(TorchFunctionMode):
    """It skips `nn.init`. On the meta device that sets no values, and takes most of the time of building."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__module__", None) == nn.init.__name__:
            return kwargs["tensor"]
        return function(*args, **kwargs or {})


def built_in(arch: Architecture, label_smoothing: float = 0.0, loss_chunk: int | None = None) -> ModelSpec:
    """Return the spec of a named model."""

    def model(data: Dataset) -> nn.Module:
        with torch.device("meta"), _WithoutInitialising():  # each rank gives memory to its own layers only
            return build(arch, data.shape, data.classes)

    text = arch.is_language_model
    of_images = partial(F.cross_entropy, label_smoothing=label_smoothing)
    return ModelSpec(
        model=model,
        loss_fn=ChunkedCrossEntropy(loss_chunk) if text else of_images,
        data=arch.dataset,
        score="perplexity" if text else "accuracy",
        loss_weight=len,  # nothing is padded, and counting targets would stall a GPU
        no_decay="position",
        sizes=asdict(arch),
    )
