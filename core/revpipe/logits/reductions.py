"""Makes something small of the logits, a chunk of rows at a time, and takes its gradients in the same way."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from revpipe.logits.gradients import Gradients
from revpipe.logits.steps import Chunks, Product, Step, ancestors, attached

# The fewest rows and logits in a chunk. With fewer, a device would mostly read the weight or start kernels.
SMALLEST_CHUNK = {"cpu": (64, 2**18), "gpu": (1024, 2**24)}
_WIDE = 512  # from this width on, a CPU's products are a fifth faster with twice the rows


class ChunkSize(NamedTuple):
    """It depends on no plan, so that neither do the bits. `most` is the user's limit on the rows."""

    on_gpu: bool
    most: int | None

    def rows(self, product: Step) -> int:
        """A chunk is as large as the hidden state, unless that would be slow."""
        hidden, classes = product.call.args[0], product.shape[-1]
        rows, logits = SMALLEST_CHUNK["gpu" if self.on_gpu else "cpu"]
        rows *= 2 if hidden.shape[-1] >= _WIDE and not self.on_gpu else 1
        rows = max(rows, max(logits, hidden.numel()) // classes)
        return min(rows, self.most or rows)


@dataclass(eq=False, kw_only=True)
class Classification(Step):
    """A call of `F.cross_entropy` or `F.nll_loss`. Its rows are the positions' losses."""

    def rows(self, chunks: Chunks, rows: Tensor) -> Tensor:
        logits, labels = self.call.args
        arguments = chunks.rows(logits, rows), labels.take(rows)
        call = self.call._replace(args=arguments, kwargs={**self.call.kwargs, "reduction": "none"})
        return call.run()[:, None]  # type: ignore[no-any-return]

    @property
    def is_plain(self) -> bool:
        options = self.call.kwargs
        is_weighted = options.get("weight") is not None or options.get("label_smoothing")
        return self.call.function is F.cross_entropy and not is_weighted

    def counted(self) -> Tensor:
        """Return each position's weight in the mean."""
        labels, weight = self.call.args[1].flatten(), self.call.kwargs.get("weight")
        counts = labels != self.call.kwargs["ignore_index"]
        return counts if weight is None else weight[labels * counts] * counts

    def plain_backward(self, chunks: Chunks, rows: Tensor, factors: Tensor) -> Tensor:
        """Return the rows' losses, and run backward. Autograd would need one more chunk of memory."""
        logits, labels = chunks.rows(self.call.args[0], rows), self.call.args[1].take(rows)
        edge, dtype, ignored = get_gradient_edge(logits), logits.dtype, self.call.kwargs["ignore_index"]
        scores = logits.detach().log_softmax(1, dtype=_wide(dtype))
        del logits
        losses, counts = F.nll_loss(scores, labels, ignore_index=ignored, reduction="none"), labels != ignored
        factors = factors.to(scores.dtype) * counts[:, None]
        scores = scores.exp_().mul_(factors).scatter_add_(1, (labels * counts)[:, None], -factors).to(dtype)
        torch.autograd.backward([edge], [scores])
        return losses[:, None]


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


class Reduction:
    """It computes `step`, which has few values for each row of its lazy operand, or one for all.

    `direct` returns the parameters in whose `.grad` a backward pass may add at once.
    """

    def __init__(self, step: Step, size: ChunkSize, direct: Callable[[], Collection[Tensor]]) -> None:
        self.step, self._direct = step, direct
        self._count = prod(step.inputs()[0].positions)
        products = [own for own in ancestors([step]) if isinstance(own, Product)]
        self._size = min(map(size.rows, products))
        self._device = products[0].call.args[0].device

    def _chunks(self, gradients: Gradients | None) -> Iterator[tuple[Chunks, Tensor]]:
        chunks = Chunks(self.step, gradients)
        for rows in torch.arange(self._count, device=self._device).split(self._size):
            yield chunks, rows
            chunks.forget()

    def _values(self) -> Tensor:
        return torch.cat([self.step.rows(chunks, rows) for chunks, rows in self._chunks(None)])

    def _backward(self, factors: Tensor, direct: Collection[Tensor]) -> tuple[Tensor, dict[Tensor, Tensor]]:
        """Return the rows' values, and the sources' gradients if `factors` are those of the values."""
        step, gradients, values = self.step, Gradients(direct), []
        with torch.enable_grad(), torch.autocast(self._device.type, enabled=False):
            for chunks, rows in self._chunks(gradients):
                if isinstance(step, Classification) and step.is_plain:
                    values.append(step.plain_backward(chunks, rows, factors[rows]))
                else:
                    found = step.rows(chunks, rows)
                    found.backward(factors[rows].to(found.dtype))
                    values.append(found.detach())
        return torch.cat(values), gradients.sums

    def _divisor(self) -> Any:
        step = self.step
        assert isinstance(step, Classification)
        return step.counted().sum(dtype=_wide(step.dtype)) if step.call.kwargs["reduction"] == "mean" else 1

    def _result(self, values: Tensor) -> Tensor:
        step = self.step
        if not step.shape:
            return (values.sum(dtype=_wide(values.dtype)) / self._divisor()).to(step.dtype)
        like = step.inputs()[0]
        if len(step.shape) < len(like.shape):
            return values.view(step.shape).clone()
        return values.view(*like.positions, -1).movedim(-1, like.dim).clone()

    def _factors(self, grad: Tensor) -> Tensor:
        """Return the gradient of the rows' values, from that of the result."""
        if not self.step.shape:  # a mean over nothing has the gradient 0
            divisor = torch.as_tensor(self._divisor(), device=self._device)
            return (grad.to(_wide(grad.dtype)) / divisor).where(divisor != 0, 0).expand(self._count, 1)
        like = self.step.inputs()[0]
        return (grad.movedim(like.dim, -1) if grad.dim() == len(like.shape) else grad).reshape(
            self._count, -1
        )

    def now(self) -> Tensor:
        """Return the result. If backward comes to it, it computes the chunks again."""
        result = self._result(self._values())
        return attached(
            result, self.step, lambda grad: self._backward(self._factors(grad), self._direct())[1]
        )

    def with_gradients(self, grad: Tensor, direct: Collection[Tensor] | None) -> Tensor:
        """Return a result that is one number, and take the gradients from the same chunks.

        With `direct`, the result's gradient is sure to be `grad`. Otherwise that only sets their scale.
        """
        values, sums = self._backward(self._factors(grad), direct or ())

        def gradients(real: Tensor) -> dict[Tensor, Tensor]:
            if direct is not None:
                return sums
            return {source: total * (real / grad).to(total.dtype) for source, total in sums.items()}

        return attached(self._result(values), self.step, gradients)
