"""Lets the hooks on parameters see a step's gradient once and whole, as under one backward pass."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


@contextmanager
def held_back(parameters: Sequence[Tensor]) -> Iterator[None]:
    """Within it no hook runs. At its end the gradient that it has made passes through them."""
    hooked = [p for p in parameters if p._backward_hooks or p._post_accumulate_grad_hooks]
    tables: list[Any] = [t for p in hooked for t in (p._backward_hooks, p._post_accumulate_grad_hooks) if t]
    hooks, earlier = [dict(table) for table in tables], [parameter.grad for parameter in hooked]
    for table in tables:
        table.clear()
    for parameter in hooked:
        parameter.grad = None
    try:
        yield
    except BaseException:
        for parameter, grad in zip(hooked, earlier, strict=True):
            parameter.grad = grad
        raise
    finally:
        for table, own in zip(tables, hooks, strict=True):
            table.update(own)
    for parameter, grad in reversed(list(zip(hooked, earlier, strict=True))):
        made, parameter.grad = parameter.grad, grad
        if made is not None:
            torch.autograd.backward([parameter], [made])
