"""Tries whether the model's output for one sample depends on the others in its microbatch.

If it does, the number of microbatches bears on the result, and the planner must not choose it.
"""

from typing import Any

import torch
from torch import Tensor

from revpipe.fingerprints import distance, is_dense, projection
from revpipe.logits.head import Lazy
from revpipe.runtime.batch import Piece
from revpipe.runtime.loss.criteria import Inspection
from revpipe.runtime.loss.examination import ForwardPasses
from revpipe.runtime.loss.outputs import Output


def _few_values(output: Tensor) -> Tensor:
    """Return the first sample's values. Of lazy logits, a weighted sum stands for each position's."""
    if not isinstance(output, Lazy):
        return output[0]
    weights = torch.arange(output.shape[-1], device=output.device).sin()
    return (output.detach() * weights).sum(-1)[0]


def mixes_samples(model: ForwardPasses) -> bool:
    """Run the first sample beside itself, and then beside the last. All ranks call this."""
    sizes, rows = model.sizes, list[list[Tensor]]()
    first, last = Piece(0, 0, 1), Piece(len(sizes) - 1, sizes[-1] - 1, sizes[-1]) if sizes else None

    def see(output: Output, *_: Any) -> None:
        tensors = (output.tensors[number] for number in output.guessed_dims(2))
        firsts = (_few_values(tensor) for tensor in tensors if is_dense(tensor) or isinstance(tensor, Lazy))
        rows.append(list(map(projection, firsts)))

    for other in (first, last):
        batch = model.batch.regrouped(sizes, [[first, other]] if last and other else [])
        model.dry_run(batch, batch.sizes or (), [Inspection(see)] if model.is_last else [])
    tolerance = 5e-2 if model.is_coarse else 1e-3 if model.mesh.device.type == "cpu" else 1e-2
    pairs = zip(*rows, strict=False) if rows else ()
    return any(model.mesh.gather(any(a.shape == b.shape and distance(a, b) > tolerance for a, b in pairs)))
