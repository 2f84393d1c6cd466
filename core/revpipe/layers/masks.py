"""A mask in a few numbers for each position, so that nothing square has to cross a rank or wait in flight.

Along a row, a causal, padded, packed or windowed mask changes its value only a few times. Its code lists
those changes. A table of relative positions is constant along its diagonals instead, and its code is its
first row and column. Either code is made from the values, so it is exact however the model has computed them.

Making a mask again by its own operations would not do, since those may write in place, run under `vmap`, or
be the caller's. A square tensor that needs a gradient, as T5's position bias does, or that has neither
pattern, stays whole. Within a block, torch's attention may turn a mask into floats, and that copy lives as
long as the block's other activations.
"""

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from revpipe.fingerprints import as_integers, is_dense

_SHORTEST = 32  # positions
_SAVING = 4  # a code is at most this part of its mask
_SLAB = 2**20  # elements that are compared at once


class Form(NamedTuple):
    """What it takes besides the code to make a mask again."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    is_diagonal: bool


@dataclass(eq=False)
class PackedMask:
    form: Form
    code: Tensor

    def unpacked(self) -> Tensor:
        shape, dtype, is_diagonal = self.form
        if is_diagonal:
            return self.code.unfold(-1, shape[-1], 1).flip(-2).contiguous()
        mask = torch.zeros(shape, dtype=dtype, device=self.code.device)
        bits = as_integers(mask).view(-1, shape[-1])
        place_type = _place_type(shape)
        count = len(self.code) // (place_type.itemsize + bits.itemsize)
        places, changes = self.code.split([count * place_type.itemsize, count * bits.itemsize])
        if count:
            bits.view(-1)[places.view(place_type)] = changes.clone().view(bits.dtype)
            bits.cumsum_(1, dtype=bits.dtype)  # it wraps around, as the differences did
        return mask


def _place_type(shape: tuple[int, ...]) -> torch.dtype:
    return torch.int32 if prod(shape) < 2**31 else torch.int64


def packed(tensor: Tensor) -> PackedMask | None:
    """Return None unless it has two dimensions of positions, and a code that is much smaller than it."""
    shape = tuple(tensor.shape)
    if len(shape) < 2 or min(shape[-2:]) < _SHORTEST or not (shape[-1] == shape[-2] or len(shape) > 3):
        return None
    if not (is_dense(tensor) and tensor.numel()) or tensor.is_complex():
        return None
    bits = as_integers(tensor)
    if (code := _changes(bits)) is not None:
        return PackedMask(Form(shape, tensor.dtype, is_diagonal=False), code)
    if all(own[..., 1:, 1:].equal(own[..., :-1, :-1]) for own in (bits[..., :2, :], bits)):
        code = torch.cat([tensor[..., 1:, 0].flip(-1), tensor[..., 0, :]], -1)
        return PackedMask(Form(shape, tensor.dtype, is_diagonal=True), code)
    return None


def _changes(bits: Tensor) -> Tensor | None:
    """Return the bytes of the places at which a row's value changes, followed by those of the changes."""
    width, place_type = bits.shape[-1], _place_type(tuple(bits.shape))
    room = bits.nbytes // _SAVING // (place_type.itemsize + bits.itemsize)
    rows, places, changes = bits.reshape(-1, width), [], []
    for start in range(0, len(rows), step := max(_SLAB // width, 1)):
        slab = rows[start : start + step]
        differences = slab.clone()
        differences[:, 1:] -= slab[:, :-1]
        if (room := room - int(differences.count_nonzero())) < 0:
            return None
        found = differences.view(-1).nonzero()[:, 0]
        places.append((found + start * width).to(place_type))
        changes.append(differences.take(found))
    return torch.cat([torch.cat(own).view(torch.uint8) for own in (places, changes)])
