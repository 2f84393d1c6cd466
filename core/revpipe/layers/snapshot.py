"""Puts a module back as it was, after work that must leave no trace: a refused step, or a dry run.

Small tensors are copied every time. A large one is copied until a call has left it as it was, and again from
the moment that anything writes to it.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from revpipe._torch import version
from revpipe.fingerprints import is_dense
from revpipe.layers.closures import Variables
from revpipe.layers.contents import Contents
from revpipe.layers.random_state import GLOBAL_GENERATORS, RandomState, generators

_SMALL = 2**14  # elements


class Snapshots:
    """It takes snapshots of the state of one module. That is all it holds but its trained parameters.

    They also cover all that `function` reaches.
    """

    def __init__(self, module: nn.Module, function: Any = None) -> None:
        self._module, self._function = module, function
        self._contents: Contents | None = None
        self._constant: dict[int, int] = {}  # by the id of a large tensor, its version
        self._written: set[int] = set()

    def take(self, device: torch.device | None = None) -> "Snapshot":
        """With a `device`, it also has the state of torch's generators for that."""
        contents, variables = self._contents, Variables(self._function)
        if contents is None or not contents.unchanged() or contents.refrozen():
            whole = nn.ModuleList([self._module, variables.modules()]) if self._function else self._module
            contents = self._contents = Contents(whole, variables.reached(), variables.package)
        tensors = {id(held.tensor): held.tensor for held in contents.untrained if is_dense(held.tensor)}
        copies = [(tensor, tensor.clone()) for tensor in tensors.values() if self._may_change(tensor)]
        drawn_from = [*(generators(device) if device else ()), *GLOBAL_GENERATORS, *contents.generators]
        return Snapshot(contents, copies, RandomState(drawn_from), variables)

    def _may_change(self, tensor: Tensor) -> bool:
        if tensor.numel() <= _SMALL or id(tensor) in self._written:
            return True
        if isinstance(tensor, nn.Parameter):  # frozen weights are too many to copy even once
            self._constant.setdefault(id(tensor), version(tensor))
        if self._constant.get(id(tensor), version(tensor)) != version(tensor):
            self._written.add(id(tensor))
        return id(tensor) in self._written or id(tensor) not in self._constant

    def learn(self, snapshot: "Snapshot") -> None:
        """Note which of the large tensors have kept their values since that snapshot."""
        for tensor, copy in snapshot.copies:
            if tensor.numel() > _SMALL and id(tensor) not in self._written:
                if tensor.shape == copy.shape and tensor.equal(copy):
                    self._constant[id(tensor)] = version(tensor)
                else:
                    self._written.add(id(tensor))

    @contextmanager
    def undone(self) -> Iterator[None]:
        snapshot = self.take()
        try:
            yield
        finally:
            snapshot.restore()


class Snapshot:
    def __init__(
        self,
        contents: Contents,
        copies: list[tuple[Tensor, Tensor]],
        random: RandomState,
        variables: Variables,
    ) -> None:
        self._contents, self.copies, self._random, self._variables = contents, copies, random, variables

    def restore(self) -> None:
        self._variables.put_back()
        self._contents.put_back()
        self._random.restore()
        for tensor, copy in self.copies:
            if tensor.shape != copy.shape:
                tensor.data = copy.clone()
            elif not tensor.equal(copy):  # a write would fail a graph that has saved it
                with torch.inference_mode(tensor.is_inference()):
                    tensor.detach().copy_(copy)


@contextmanager
def state_kept(*functions: Any) -> Iterator[None]:
    """Put back whatever calls of those functions do to the objects that they reach."""
    with ExitStack() as stack:
        for function in functions:
            stack.enter_context(Snapshots(nn.Module(), function).undone())
        yield
