"""Gives a large table of embeddings its gradient without a temporary one of the table's size.

torch would make a gradient for the whole table in each backward pass, and add that to `.grad`. Here only the
rows that were looked up are added. They are summed in the same order, so the bits are the same.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from revpipe import _torch
from revpipe.fingerprints import is_dense

LARGE = 2**18  # elements


def has_large_table(modules: Iterable[nn.Module]) -> bool:
    return any(isinstance(own, nn.Embedding) and own.weight.numel() >= LARGE for own in modules)


def row_gradients(wanted: bool) -> AbstractContextManager[Any]:
    return _Lookups() if wanted and torch.is_grad_enabled() else nullcontext()


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, indices: Tensor, padding: int | None) -> Tensor:
        ctx.table, ctx.padding = table, -1 if padding is None else padding % len(table)
        ctx.save_for_backward(indices)
        return F.embedding(indices, table)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        table, indices = ctx.table, ctx.saved_tensors[0].flatten().long()
        grad, summed = grad.reshape(len(indices), -1), torch.ops.aten.embedding_dense_backward
        if table.grad is None or table.grad.is_sparse or not _torch.is_accumulating(ctx.next_functions[0][0]):
            return summed(grad, indices, len(table), ctx.padding, False), None, None
        # Each row's sum goes where it was first looked up. To count the distinct rows would stall a GPU.
        places = torch.arange(len(indices), device=indices.device)
        firsts = indices.new_full((len(table),), len(indices)).scatter_reduce_(0, indices, places, "amin")
        sums = summed(grad, firsts[indices], len(indices), -1, False)
        table.grad.index_add_(0, indices, sums.masked_fill_((indices == ctx.padding)[:, None], 0))
        return None, None, None


class _Lookups(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.embedding and not torch.compiler.is_compiling() and _is_plain(*args, **kwargs):
            return _Lookup.apply(args[1], args[0], kwargs["padding_idx"])
        return func(*args, **kwargs)


def _is_plain(indices: Tensor, table: Tensor, **options: Any) -> bool:
    if options["max_norm"] is not None or options["scale_grad_by_freq"] or options["sparse"]:
        return False
    is_trained = isinstance(table, nn.Parameter) and is_dense(table) and table.requires_grad
    is_large = table.numel() >= LARGE and 0 < indices.numel() < len(table)
    return is_trained and is_large and is_dense(indices) and not _torch.within_transform()
