"""Where the microbatches of one run of a program come from, and what becomes of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from revpipe import tree
from revpipe.layers import extras
from revpipe.layers.activation import Activation, Gradient
from revpipe.layers.audit import Audit
from revpipe.layers.context import AfterLayer, Autocast, Criterion, StepContext
from revpipe.layers.graph import Grads
from revpipe.nests import flatten
from revpipe.runtime.batch import Batch
from revpipe.streams.checks import Record


@dataclass(frozen=True)
class Work:
    """What one run of a program works on."""

    batch: Batch
    sizes: Sequence[int]  # of its microbatches
    samples: int  # in all replicas
    key: tuple[int, ...]  # to the random numbers
    autocast: Autocast
    has_backward: bool = False
    dry: bool = False  # gradients are on as in training, but no backward pass follows
    is_trial: bool = False  # it is a dry run, in either mode
    is_familiar: bool = False  # earlier calls like it have shown which attributes the modules set
    waits: bool = False  # no backward pass may begin before the last forward pass is over
    gain: float = 1.0  # a factor on all gradients
    audit: Audit | None = None


class Ending(Protocol):
    """What becomes of the last stage's outputs."""

    @property
    def criteria(self) -> Sequence[Criterion]:
        """The criteria: one for each microbatch, or none."""

    def take(self, microbatch: int, output: Activation, ctx: StepContext) -> None: ...

    def gradients(self, microbatch: int) -> Grads: ...


class Microbatches:
    """It feeds the first stage and the last, and collects what the layers report as they run.

    `local_side` names the side inputs that no other rank's layers take.
    """

    def __init__(self, work: Work, ending: Ending, device: torch.device, local_side: frozenset[str]) -> None:
        self.work, self.ending = work, ending
        self._device, self._local_side = device, local_side
        self.collector = extras.Collector(work.gain)
        self.records: dict[tuple[int, int], Record] = {}
        self.input_grads: list[tuple[Tensor, Tensor]] = []  # the caller's tensors, each with its gradient
        self._side: dict[int, dict[str, Any]] = {}
        self._uploads: dict[Any, Any] = {}  # the side inputs and masks of the present pass
        self._token = object()

    def input(self, microbatch: int) -> Activation:
        assert self.work.batch.inputs is not None
        return Activation.of(self.work.batch.inputs[microbatch]).to(self._device)

    def take_input_gradient(self, microbatch: int, gradient: Gradient) -> None:
        assert self.work.batch.inputs is not None
        given, _ = flatten(self.work.batch.inputs[microbatch])
        for tensor, grad in zip(given, gradient.tensors, strict=True):
            if tensor.requires_grad and grad is not None:
                self.input_grads.append((tensor, grad))

    def context(self, microbatch: int, after_layer: AfterLayer) -> StepContext:
        work, criteria = self.work, self.ending.criteria
        return StepContext(
            self._device,
            work.autocast,
            self.side_inputs(microbatch),
            (*work.key, microbatch),
            work.has_backward,
            criterion=criteria[microbatch] if criteria else None,
            local_side=self._local_side,
            audit=work.audit,
            share=work.sizes[microbatch] / (work.samples or 1),
            dry=work.dry,
            is_trial=work.is_trial,
            is_familiar=work.is_familiar,
            step=self._token,
            records=self.records,
            collector=self.collector,
            uploads=self._uploads,
            after_layer=after_layer,
        )

    def side_inputs(self, microbatch: int) -> dict[str, Any]:
        """Return them as leaves of our own, whose gradients later reach the caller's, summed over ranks."""
        if microbatch not in self._side:
            given = {name: pieces[microbatch % len(pieces)] for name, pieces in self.work.batch.side.items()}
            self._side[microbatch] = tree.map_tensors(given, tree.own_leaf)
            if self.work.audit:
                self.work.audit.accounted.update(tree.tensors_in(self._side[microbatch]))
        return self._side[microbatch]

    def end_pass(self) -> None:
        self._uploads.clear()
