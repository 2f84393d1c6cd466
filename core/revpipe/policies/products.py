"""Keeps the outputs of a run's matrix products, convolutions and attention, and hands them to its rerun.

Autograd still saves their inputs, which the rerun computes. A kept output would hide a difference in those
from the check at the rerun's end, so they are compared here.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from revpipe import _torch, tree
from revpipe._torch import TorchDispatchMode, version
from revpipe.fingerprints import is_dense
from revpipe.layers.comparison import Fingerprint
from revpipe.layers.rerun import LayerRun
from revpipe.layers.saved_tensors import SavedTensors, is_weight

_PRODUCTS = frozenset(
    [
        *(getattr(torch.ops.aten, name).default for name in ("mm", "addmm", "bmm", "baddbmm", "convolution")),
        *_torch.ATTENTIONS,
    ]
)


@dataclass(slots=True)
class _Product:
    call: list[Any]  # the operator, and the shapes of its tensors
    inputs: dict[int, Fingerprint]  # by their place among those
    output: Any  # None once something has overwritten it
    addresses: set[int]  # of the output's memory
    saved: int  # how many tensors autograd had saved by then


def _addresses(tensors: list[Tensor]) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in tensors if is_dense(tensor)}


def _arguments(operator: Any, args: Any, kwargs: dict[str, Any]) -> Iterator[tuple[Any, Any]]:
    """Yield each argument's entry in the operator's schema, and its value."""
    for index, argument in enumerate(_torch.schema_of(operator).arguments):
        yield argument, args[index] if index < len(args) else kwargs.get(argument.name)


class Products(TorchDispatchMode):
    """It is entered around the first run, then settled, and then entered around the rerun."""

    supports_higher_order_operators = True

    def __init__(self, run: LayerRun, saved: SavedTensors) -> None:
        super().__init__()
        self._run, self._saved, self._settled = run, saved, False
        self._products: list[_Product] = []

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Say yes, since otherwise a compiled layer would run eagerly."""
        return True

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Gradients are off within a custom or compiled function, whose kernels may write anywhere unseen.
        if operator in _PRODUCTS and not types and torch.is_grad_enabled():
            tensors = [argument for argument in args if isinstance(argument, Tensor)]
            call = [operator, *(tensor.shape for tensor in tensors)]
            if not self._settled:
                return self._keep(operator, args, kwargs, tensors, call)
            if (output := self._take(tensors, call)) is not None:
                return output
        elif not self._settled and (schema := _torch.schema_of(operator)) and schema.is_mutable:
            given = _arguments(operator, args, kwargs)
            written = _addresses(tree.tensors_in([value for own, value in given if own.is_write]))
            for product in self._products:
                product.output = None if product.addresses & written else product.output
        return operator(*args, **kwargs)

    def _keep(self, operator: Any, args: Any, kwargs: Any, tensors: list[Tensor], call: list[Any]) -> Any:
        kept = {address for own in self._products if own.output is not None for address in own.addresses}
        inputs = {
            place: self._run.ctx.fingerprint_of(tensor)
            for place, tensor in enumerate(tensors)
            if not (is_weight(tensor) or _addresses([tensor]) & kept)
        }
        output = operator(*args, **kwargs)
        # Attention with dropout has to draw again, or the rerun's later random numbers would be others.
        draws = torch.Tag.nondeterministic_seeded in operator.tags and any(
            own.name == "dropout_p" and value for own, value in _arguments(operator, args, kwargs)
        )
        addresses = _addresses(tree.tensors_in(output))
        self._products.append(_Product(call, inputs, None if draws else output, addresses, len(self._saved)))
        return output

    def settle(self) -> None:
        """Drop the products after the last saved tensor, where a rerun usually stops."""
        self._products = [own for own in self._products[::-1] if own.saved < len(self._saved)]
        for product in self._products:
            written = any(map(version, tree.tensors_in(product.output)))
            product.output = None if written else tree.map_tensors(product.output, Tensor.detach)
        self._settled = True

    def _take(self, tensors: list[Tensor], call: list[Any]) -> Any:
        """Return the kept output, or None if it has to be computed, as in a second rerun."""
        if not self._products or (product := self._products.pop()).call != call:
            return None
        found = [self._run.ctx.fingerprint_of(tensors[place]) for place in product.inputs]
        self._run.compare(list(product.inputs.values()), found)
        return product.output
