"""Lets a module run twice, such that both runs find the same state, and that state moves once.

Whatever a run assigns is put back from the module's listed contents. What it writes in place needs a copy.
Copying every tensor for every run would be slow, so these are copied:

    buffers, and other small tensors    always
    large frozen parameters, and        in the layer's first run, which shows whether it writes them;
    large tensors in attributes         later, those that were ever seen to be written

A write that escapes this makes the rerun give another result, and `rerun.py` notices that.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from revpipe._torch import version
from revpipe.fingerprints import is_dense
from revpipe.layers.contents import Contents, Held
from revpipe.layers.observations import Observations
from revpipe.layers.random_state import GLOBAL_GENERATORS, RandomState

_SMALL, _LARGEST_EXAMINED = 2**10, 2**22  # elements


class State:
    """A module's state as one run finds it."""

    __slots__ = ("_copies", "_observations", "_random", "_versions", "contents", "examined", "generators")

    def __init__(self, contents: Contents, observations: Observations, examine: bool) -> None:
        self.contents, self._observations, self.examined = contents, observations, examine
        self._copies: dict[int, Tensor] = {}
        self._versions: list[int] = []
        for held in contents.untrained:
            self._versions.append(version(held.tensor))
            if self._needs_copy(held):
                self._copies[id(held.tensor)] = held.tensor.clone()
        self.generators = [*contents.generators, *(GLOBAL_GENERATORS if examine else observations.generators)]
        self._random = RandomState(self.generators) if self.generators else None

    def _always_kept(self, held: Held) -> bool:
        small = held.tensor.numel() <= _SMALL and (held.is_buffer or not held.in_torchs_module)
        return small or held.place in self._observations.written

    def _needs_copy(self, held: Held) -> bool:
        examined = self.examined and is_dense(held.tensor) and held.tensor.numel() <= _LARGEST_EXAMINED
        return held.is_buffer or examined or self._always_kept(held)

    def after_run(self) -> None:
        """Learn what the run wrote, and drop the large copies that the rerun will not need.

        Only the values show a write through `.data`. Comparing them waits for a GPU, so there only an
        examined run does.
        """
        if not (self._versions or self.examined):
            return
        for held, before in zip(self.contents.untrained, self._versions, strict=True):
            tensor, copy = held.tensor, self._copies.get(id(held.tensor))
            if self._always_kept(held):
                continue
            comparable = copy is not None and is_dense(tensor) and (self.examined or tensor.is_cpu)
            if version(tensor) != before or (comparable and not copy.equal(tensor)):  # type: ignore[union-attr]
                self._observations.written.add(held.place)
                if copy is not None and not self.examined:  # earlier runs, yet to be rerun, dropped theirs
                    self._observations.originals[held.place] = copy
            else:
                self._copies.pop(id(tensor), None)
        if self.examined and self._random:
            self._observations.generators |= set(self._random.moved(GLOBAL_GENERATORS))
            self._random.keep([*self.contents.generators, *self._observations.generators])
            self._observations.examined.add(self.contents.modes)

    def is_inert(self) -> bool:
        """Say whether a rerun needs nothing put back, and will change nothing."""
        return not (self._observations.assigns or self.contents.untrained or self._random)

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Within it the module is as it was found. Whatever is then done to it is thrown away."""
        contents, present = self.contents, self.contents.present()
        random = self._random.now() if self._random else None
        refrozen = contents.refrozen()
        try:
            _toggle(refrozen)
            contents.put_back()
            stand_ins: dict[int, Tensor] = {}
            for container, key, tensor, is_buffer, _ in contents.untrained:
                found = self._copies.get(id(tensor), self._observations.originals.get((id(container), key)))
                # All buffers are replaced, since BatchNorm's kernels write without counting a version.
                if id(tensor) not in stand_ins and (found is not None or is_buffer):
                    stand_ins[id(tensor)] = _like(tensor, (tensor if found is None else found).clone())
                container[key] = stand_ins.get(id(tensor), tensor)
            if self._random:
                self._random.restore()
            yield
        finally:
            _toggle(refrozen)
            contents.put_back(present)
            if random:
                random.restore()


def _toggle(tensors: list[Tensor]) -> None:
    for tensor in set(tensors):
        tensor.requires_grad_(not tensor.requires_grad)


def _like(tensor: Tensor, values: Tensor) -> Tensor:
    return nn.Parameter(values, requires_grad=False) if isinstance(tensor, nn.Parameter) else values
