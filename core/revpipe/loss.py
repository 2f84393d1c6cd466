"""Cross-entropy over a large vocabulary without holding all the logits."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from revpipe.choices import count
from revpipe.errors import ConfigError
from revpipe.layers import extras
from revpipe.layers.context import Autocast
from revpipe.logits.reductions import SMALLEST_CHUNK

_USUAL_TOKENS = 1024


class ChunkedCrossEntropy:
    """The mean cross-entropy of logits `[..., classes]` against targets `[...]`.

    As a Pipeline's `loss_fn` it runs the model's head on at most `tokens` positions at a time, and `weight`
    is the default `loss_weight`. The head of an `nn.Sequential` is its last layer, which must treat positions
    independently, as the first step tests. A model with a forward of its own returns the logits, or an object
    with `.logits`. The targets are taken as they are, so shift them yourself.

    Example:
        >>> model = nn.Sequential(nn.Embedding(1000, 8), nn.Linear(8, 1000))
        >>> pipe = Pipeline(model, loss_fn=ChunkedCrossEntropy(tokens=16), num_microbatches=2)
        >>> loss = pipe.step(torch.randint(1000, (4, 32)), torch.randint(1000, (4, 32)))

    Args:
        tokens: The most positions whose logits are alive at once. By default 1,024. On a GPU, a narrow head
            takes as many as make 2^24 logits or hidden values, since small chunks would leave it idle.
        ignore_index: Targets of this value do not count.

    Raises:
        ConfigError: If `tokens` is not a positive whole number.
    """

    def __init__(self, tokens: int | None = None, ignore_index: int = -100) -> None:
        self.tokens = _USUAL_TOKENS if tokens is None else count("tokens", tokens)
        self._may_grow = tokens is None
        self.ignore_index = ignore_index

    def weight(self, target: Tensor) -> Tensor:
        """Count the targets that are not ignored. The microbatches are weighted by that."""
        return (target != self.ignore_index).sum()

    def __call__(self, output: Any, target: Tensor) -> Tensor:
        logits = getattr(output, "logits", output)
        if not isinstance(logits, Tensor):
            raise ConfigError(
                f"ChunkedCrossEntropy takes logits or an output with `.logits`, not a {type(output).__name__}"
            )
        return self._sum(logits.flatten(0, -2), target.flatten()) / self.weight(target)

    def with_head(self, head: Callable[[Tensor], Tensor], hidden: Tensor, target: Tensor) -> Tensor:
        """Return `self(head(hidden), target)`, computed a chunk at a time."""
        rows, labels = hidden.flatten(0, -2), target.flatten()
        if len(rows) <= self.tokens:
            return self(head(rows), labels)

        def part(chunk: Tensor, chunk_labels: Tensor) -> Tensor:
            return self._sum(head(chunk), chunk_labels)

        size = self._chunk_size(head, rows)
        chunks = zip(rows.split(size), labels.split(size), strict=True)
        sums = [checkpoint(part, *chunk, use_reentrant=False) for chunk in chunks]
        return torch.stack(sums).sum() / self.weight(target)

    def _chunk_size(self, head: Callable[[Tensor], Tensor], rows: Tensor) -> int:
        """A chunk's kernels take a GPU less time than Python takes to launch them, unless they are large."""
        if rows.is_cpu or not self._may_grow:
            return self.tokens
        # Autocast's cache would keep a copy of the weights that leads to no gradient.
        with torch.no_grad(), Autocast.for_layers(rows.device).applied(), extras.part(0):
            classes = head(rows[:2]).shape[-1]
        return max(self.tokens, SMALLEST_CHUNK["gpu"][1] // max(classes, rows.shape[-1]))

    def _sum(self, logits: Tensor, labels: Tensor) -> Tensor:
        wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return F.cross_entropy(wide, labels, ignore_index=self.ignore_index, reduction="sum")
