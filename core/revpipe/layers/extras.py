"""Extra losses and metrics, which any layer may report while it runs.

An extra loss never travels to the last stage. Its factor in the step's loss is known beforehand, so it is one
more root of its layer's graph, and gets its gradient there. A rerun makes that root anew, and counts nothing.
"""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from revpipe import _torch
from revpipe._torch import within_custom_function
from revpipe.errors import ConfigError
from revpipe.layers.graph import Graph


class Sum(NamedTuple):
    """All that a rank was told under one name."""

    is_loss: bool
    weighted: float
    weight: float


class Collector:
    """One step's values on one rank. `gain` is the factor on all gradients."""

    def __init__(self, gain: float = 1.0) -> None:
        self.gain = gain
        self.values: dict[tuple[str, bool], list[Tensor]] = defaultdict(list)  # by name and `is_loss`
        self.weights: dict[tuple[str, bool], list[float]] = defaultdict(list)

    def sums(self, read: Mapping[tuple[str, bool], Sequence[Sequence[float]]]) -> list[tuple[str, Sum]]:
        """`read` has the numbers in `values`."""
        found = []
        for (name, is_loss), weights in self.weights.items():
            products = [weight * value for weight, (value,) in zip(weights, read[name, is_loss], strict=True)]
            found.append((name, Sum(is_loss, sum(products), math.fsum(weights))))
        return found


def totals(sums: Sequence[tuple[str, Sum]]) -> tuple[dict[str, float], dict[str, float]]:
    """Return the extra losses and the metrics, from all ranks' sums."""
    losses, metrics = {}, {}
    for name in sorted({name for name, _ in sums}):
        own = [part for key, part in sums if key == name]
        weighted = sum(part.weighted for part in own)
        if len({part.is_loss for part in own}) > 1:
            raise ConfigError(f"{name!r} was given both to add_loss and to log_metric; rename one")
        if own[0].is_loss:
            losses[name] = weighted
        else:
            metrics[name] = weighted / (math.fsum(part.weight for part in own) or math.nan)
    return losses, metrics


class Site(NamedTuple):
    """Where the running code reports to."""

    collector: Collector
    weight: float  # the part of the batch that it works on
    graph: Graph | None
    counts: bool


class _Current(threading.local):
    site: Site | None = None


current = _Current()


@contextmanager
def reporting_to(site: Site) -> Iterator[None]:
    outer, current.site = current.site, site
    try:
        yield
    finally:
        current.site = outer


@contextmanager
def part(fraction: float) -> Iterator[None]:
    """Wrap code that runs on this fraction of the microbatch. With 0, its reports count for nothing."""
    site = current.site
    if not fraction:
        current.site = Site(Collector(), 0.0, None, counts=False)
    elif site:
        current.site = site._replace(weight=site.weight * fraction)
    try:
        yield
    finally:
        current.site = site


def retraction() -> Callable[[], None]:
    """Return a function that takes back all that is reported from now on, for code that will run again."""
    if (site := current.site) is None:
        return lambda: None
    tables: list[dict[Any, list[Any]]] = [site.collector.values, site.collector.weights]
    lengths = {key: len(values) for key, values in site.collector.values.items()}
    roots = site.graph.losses if site.graph else []
    first_root = len(roots)

    def retract() -> None:
        del roots[first_root:]
        for table in tables:
            for key, items in table.items():
                del items[lengths.get(key, 0) :]

    return retract


@torch.compiler.disable
def add_loss(name: str, value: Tensor) -> None:
    """Add `value`, a mean over the microbatch, to the loss of the running step, with its gradient.

    Call it from any layer or branch, or from `loss_fn`. It counts once, however often the layer is rerun.
    Microbatches count by their size, and `pipe.metrics[name]` is all that was added under that name.

    Example:
        >>> class Penalised(nn.Linear):
        ...     def forward(self, x):
        ...         y = super().forward(x)
        ...         add_loss("activity", 0.01 * y.square().mean())
        ...         return y

    Args:
        name: Its key in `pipe.metrics`.
        value: One number, with its coefficient applied.

    Raises:
        ConfigError: If `value` is not one number, or needs a gradient outside a Pipeline's step.
    """
    _report(name, value, True)


@torch.compiler.disable
def log_metric(name: str, value: Tensor | float) -> None:
    """Report `value`, a mean over the microbatch, from any layer or branch, or from `loss_fn`.

    After the call, `pipe.metrics[name]` is the mean of all such reports, on every rank. Microbatches count by
    their size. Reruns count for nothing, and so does a call outside a Pipeline.

    Example:
        >>> def loss_fn(logits, target):
        ...     log_metric("accuracy", (logits.argmax(-1) == target).float().mean())
        ...     return nn.functional.cross_entropy(logits, target)

    Args:
        name: Its key in `pipe.metrics`.
        value: One number.

    Raises:
        ConfigError: If `value` is not one number.
    """
    _report(name, value, False)


def _report(name: str, value: Tensor | float, is_loss: bool) -> None:
    if has_torch_function_unary(value):  # so that the replay of a model's forward can skip it
        handle_torch_function(_record, (value,), name, value, is_loss)
    else:
        _record(name, value, is_loss)


def _record(name: str, value: Tensor | float, is_loss: bool) -> None:
    if not isinstance(name, str):
        raise ConfigError(f"add_loss and log_metric take a name first, not a {type(name).__name__}")
    if not (isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)):
        gave = f"of shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
        raise ConfigError(f"{name!r} must be one number, the microbatch's mean, but is {gave}")
    if _torch.within_backward():  # a rerun in the midst of a backward pass
        return
    tensor = value if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)
    if (site := current.site) is None:
        if is_loss and tensor.requires_grad:
            raise ConfigError(
                f"add_loss({name!r}) was called outside a Pipeline's step, where no loss would include it; "
                "train with a Pipeline, which needs no second rank, or run the model under torch.no_grad()"
            )
        return
    if is_loss and site.graph is not None:
        if within_custom_function():
            raise ConfigError(
                f"add_loss({name!r}) would get no gradient within a reentrant checkpoint or another "
                "autograd.Function; pass use_reentrant=False"
            )
        if tensor.requires_grad:
            site.graph.add_root(tensor, site.weight * site.collector.gain)
    if site.counts:
        site.collector.values[name, is_loss].append(tensor.detach().reshape(()).clone())
        site.collector.weights[name, is_loss].append(site.weight)
