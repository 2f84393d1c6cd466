"""How far rebuilt activations, and the gradients made from them, are from the stored ones."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from revpipe import tree


@dataclass(frozen=True)
class Difference:
    """Sums over pairs of tensors, from which the relative error and the cosine of all follow."""

    error: float = 0.0  # Σ (found − true)²
    true: float = 0.0
    found: float = 0.0

    @staticmethod
    def between(found: Tensor, true: Tensor) -> "Difference":
        found, true = found.double(), true.double()
        return Difference(*(tensor.square().sum().item() for tensor in (found - true, true, found)))

    def __add__(self, other: "Difference") -> "Difference":
        return Difference(
            *(mine + theirs for mine, theirs in zip(astuple(self), astuple(other), strict=True))
        )

    @property
    def relative(self) -> float:
        return math.sqrt(self.error / self.true) if self.true else math.inf if self.error else 0.0

    @property
    def cosine(self) -> float:
        if not self.error:
            return 1.0
        norms = math.sqrt(self.true * self.found)
        return (self.true + self.found - self.error) / (2 * norms) if norms else 0.0


def _note(calls: list[Tensor], module: nn.Module, args: Any, kwargs: Any) -> None:
    if torch.is_grad_enabled():  # the trial of a branch's chunks is no part of the step
        value = tree.tensors_in((args, kwargs))[0]  # a model's own forward may pass it by keyword
        calls.append(value.detach().to("cpu", copy=True))


@contextmanager
def inputs_seen(modules: Mapping[str, nn.Module]) -> Iterator[dict[str, list[Tensor]]]:
    """Collect host copies of what each module is called with, in order."""
    seen: dict[str, list[Tensor]] = {name: [] for name in modules}
    hooks = [
        module.register_forward_pre_hook(partial(_note, seen[name]), with_kwargs=True)
        for name, module in modules.items()
    ]
    try:
        yield seen
    finally:
        for hook in hooks:
            hook.remove()
