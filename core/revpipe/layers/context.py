"""Everything that a layer's run depends on besides its input."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from revpipe import tree
from revpipe.layers.audit import Audit
from revpipe.layers.comparison import Fingerprint, fingerprinter
from revpipe.layers.extras import Collector, Site
from revpipe.layers.graph import Graph
from revpipe.layers.masks import PackedMask
from revpipe.layers.random_state import generators, seed_of
from revpipe.spans import NOTHING
from revpipe.streams.checks import Record

AfterLayer = Callable[[int], object]  # is told the index of a layer that a pass has just left


def as_it_is(output: Any) -> Any:
    """It stands for the last layer of a model whose own forward has already made the output."""
    return output


class Criterion:
    """What the last layer calls with one microbatch: its loss, or something that only looks at the output."""

    repeatable = True  # it is known to have no side effects, so it may be rerun with the last layer
    waits = True  # it returns tensors for a later loss, or none, so their gradients are not yet known
    keeps_output = False  # it returns the model's own tensors, so those have to be whole
    takes_lazy_logits = False  # it may run on a few of their positions at a time, in the first step too
    most_rows: int | None = None  # of logits that may be alive at once, if the user has said so
    factor: float | None = None  # the gradient of what it returns, unless it waits

    def tracing(self) -> AbstractContextManager[Any]:
        """Return a context for code that may compute a loss before this is called, as a model's end may."""
        return nullcontext()

    def __call__(self, head: Callable[[Any], Any], value: Any) -> Any:
        """Return the loss of `head(value)`. The loss calls the last layer, and so can do it in chunks."""
        raise NotImplementedError

    def gradient(self, loss: Tensor) -> Tensor:
        """Return the gradient with which backward begins. Only a criterion that does not wait has one."""
        assert self.factor is not None
        return torch.full_like(loss, self.factor)


class Autocast(NamedTuple):
    """Autocast's settings for one kind of device."""

    device_type: str
    enabled: bool
    dtype: torch.dtype
    caches: bool

    @staticmethod
    def current(device_type: str) -> "Autocast":
        enabled, dtype = torch.is_autocast_enabled(device_type), torch.get_autocast_dtype(device_type)
        return Autocast(device_type, enabled, dtype, torch.is_autocast_cache_enabled())

    @staticmethod
    def for_layers(device: torch.device) -> "Autocast":
        """Return the caller's without the cache, which would keep every weight past optimizer steps."""
        kind = device.type
        return Autocast(kind, torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind), False)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """They are set directly, since `torch.autocast` checks its arguments anew on every entry."""
        outside = Autocast.current(self.device_type)
        self._set()
        try:
            yield
        finally:
            outside._set()

    def _set(self) -> None:
        torch.set_autocast_enabled(self.device_type, self.enabled)
        torch.set_autocast_dtype(self.device_type, self.dtype)
        torch.set_autocast_cache_enabled(self.caches)


@dataclass(frozen=True)
class StepContext:
    """One microbatch's circumstances in a pipeline, or those of one call of a sequence on its own."""

    device: torch.device
    autocast: Autocast
    side: Mapping[str, Any]
    # (seed, step, replica, microbatch), from which each layer's random numbers follow. A sequence on its
    # own has none: it draws from the generators as they are, like any module.
    key: tuple[int, ...] | None
    has_backward: bool = True
    criterion: Criterion | None = None
    local_side: frozenset[str] = frozenset()  # the side inputs that no other rank's layers take
    audit: Audit | None = None  # in a pipeline's first step
    share: float = 1.0  # the microbatch's part of the samples of all replicas
    dry: bool = False  # a training step's forward pass alone: gradients are on, but no graph is kept
    is_trial: bool = False  # it is a dry run, in either mode
    is_familiar: bool = False  # earlier calls like it have shown which attributes the modules set
    is_for_gpu: bool = False  # the planner runs it on a CPU, as a GPU would
    is_side_on_device: bool = False  # a model's own forward has made it, perhaps with packed masks
    after_layer: AfterLayer = int
    samples: dict[int, int] = field(default_factory=dict, init=False)  # that each chunked branch was given
    _seeds: dict[tuple[int, int], int] = field(default_factory=dict, init=False)
    # Shared by the microbatches of a step:
    step: object = field(default_factory=object)  # stands for it
    records: dict[tuple[int, int], Record] = field(default_factory=dict)  # by position and chunk
    collector: Collector = field(default_factory=Collector)  # of extra losses and metrics
    # Side inputs on the device by name, and whole masks by their packed forms. A pass's end empties it.
    # A copy for each layer would stall the GPU, and one for each step would hold every microbatch's.
    uploads: dict[Any, Any] = field(default_factory=dict)

    @property
    def autocast_of_reruns(self) -> AbstractContextManager[None]:
        """A backward pass has switched autocast off, so without it they need nothing set."""
        return self.autocast.applied() if self.autocast.enabled else NOTHING

    @cached_property
    def generators(self) -> list[torch.Generator]:
        return generators(self.device)

    @cached_property
    def fingerprint_of(self) -> Callable[[Tensor], Fingerprint]:
        return fingerprinter(self.device)

    def seed(self, layer: int, chunk: int) -> int:
        if (layer, chunk) not in self._seeds:
            assert self.key is not None
            self._seeds[layer, chunk] = seed_of((*self.key, layer, chunk))
        return self._seeds[layer, chunk]

    def site(self, graph: Graph, fraction: float = 1.0, rerun: bool = False) -> Site:
        """Return where a run on that fraction of the microbatch reports its extra losses and metrics."""
        return Site(self.collector, self.share * fraction, graph if self.has_backward else None, not rerun)

    def unpacked(self, mask: PackedMask) -> Tensor:
        """Return the whole mask, which is made once for a pass."""
        if mask not in self.uploads:
            self.uploads[mask] = mask.unpacked()
        return self.uploads[mask]  # type: ignore[no-any-return]

    def drop_masks(self) -> None:
        for key in [key for key in self.uploads if isinstance(key, PackedMask)]:
            del self.uploads[key]

    def side_inputs(self, names: frozenset[str]) -> dict[str, Any]:
        """Return those of that name. A pipeline moves each to the device once for a pass."""
        own = {name: value for name, value in self.side.items() if name in names}
        if self.key is None:
            return own
        if self.is_side_on_device:
            return tree.map_items(own, PackedMask, self.unpacked)  # type: ignore[no-any-return]
        with torch.set_grad_enabled(self.has_backward):  # the first to ask may be a check without gradients
            self.uploads.update(
                {name: tree.to_device(own[name], self.device) for name in own.keys() - self.uploads.keys()}
            )
        return {name: self.uploads[name] for name in own}
