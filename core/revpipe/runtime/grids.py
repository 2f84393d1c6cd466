"""The fixed-point scales, or grids, of a pipeline's exact streams. All ranks move them alike."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from revpipe.layers.coupling import Coupling, FirstCoupling
from revpipe.layers.layer import Layer
from revpipe.layers.ordinary import Join
from revpipe.reversible.modules import ReversibleSequence
from revpipe.streams import grid
from revpipe.streams.checks import Fault
from revpipe.streams.formats import ExactStream
from revpipe.streams.grid import Extent

Extents = dict[str, list[Extent]]  # a sequence goes by the name of its first branch


class Grids:
    """`own` are this rank's layers of `model`."""

    def __init__(self, model: Sequence[Layer], own: Mapping[int, Layer]) -> None:
        self._own, self._fixed = own, dict[str, int]()
        self._sequence_of: dict[int, str] = {}  # by a layer's index
        self.bits: dict[str, int] = {}  # of those that follow their values
        name = ""
        for layer in model:
            name = layer.name if isinstance(layer, FirstCoupling) else name
            if isinstance(layer, Coupling | Join) and isinstance(layer.stream, ExactStream):
                self._sequence_of[layer.index] = name
                (self.bits if layer.stream.follows else self._fixed)[name] = layer.stream.fraction_bits

    def move_to(self, bits: Mapping[str, int]) -> None:
        if (moved := {name: bits.get(name, now) for name, now in self.bits.items()}) == self.bits:
            return
        self.bits = moved
        for index, layer in self._own.items():
            if isinstance(layer, Coupling | Join) and (name := self._sequence_of.get(index)) in moved:
                layer.stream = ExactStream(moved[name], follows=True)

    @contextmanager
    def moved_to(self, bits: Mapping[str, int]) -> Iterator[None]:
        """Use those grids for a while, and then go back to the present ones."""
        present = self.bits
        self.move_to(bits)
        try:
            yield
        finally:
            self.move_to(present)

    def _within_layers(self) -> dict[str, ReversibleSequence]:
        """Return this rank's sequences that are no layers of the pipeline. Each moves its own grid."""
        parts = (part for layer in self._own.values() for part in layer.parts)
        modules = (pair for path, part in parts for pair in part.named_modules(prefix=path))
        return {path: module for path, module in modules if isinstance(module, ReversibleSequence)}

    def everywhere(self) -> dict[str, int]:
        return {path: own.grid_bits for path, own in self._within_layers().items()} | self.bits

    def restore(self, bits: Mapping[str, int]) -> None:
        """Any that `bits` does not name go back to the usual grid."""
        self.move_to({name: bits.get(name, grid.USUAL_BITS) for name in self.bits})
        for path, sequence in self._within_layers().items():
            sequence.grid_bits = bits.get(path, grid.USUAL_BITS)

    def ends(self, extents: Iterable[Extent]) -> list[Extent]:
        """Return the smallest and the largest of each sequence, which are all that matter."""
        return [end for own in self._by_sequence(extents).values() for end in (min(own), max(own))]

    def _by_sequence(self, extents: Iterable[Extent]) -> Extents:
        found: Extents = {}
        for extent in extents:
            found.setdefault(self._sequence_of[grid.layer_at(extent.position)], []).append(extent)
        return found

    def can_mend(self, fault: Fault) -> bool:
        """Say whether it is an overflow of a stream whose grid can move."""
        return fault.kind == "overflow" and self._sequence_of.get(grid.layer_at(fault.position)) in self.bits

    def adapt(self, extents: Iterable[Extent]) -> bool:
        """Move them to suit those extents. Return whether the pass that had them was on good grids."""
        is_good, moves = True, {}
        by_place = sorted(self._by_sequence(extents).items(), key=lambda item: item[1][0].position)
        for name, own in by_place:
            if name in self._fixed:
                grid.warn_if_coarse(self._fixed[name], own)
            elif is_good:  # after a poor grid, the values are wrong
                moves[name] = grid.next_bits(self.bits[name], own)
                is_good = not grid.is_poor(self.bits[name], own)
        self.move_to(moves)
        return is_good
