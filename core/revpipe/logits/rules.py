"""Finds out whether an operation on a lazy tensor can be put off, and makes a step of it.

It tries the operation on a small stand-in, and watches which of torch's kernels that calls. So the rules
hold for every function that is made of those kernels, whatever its name.
"""

from collections.abc import Callable
from contextlib import suppress
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, resolve_name

from revpipe import _torch, tree
from revpipe._torch import TorchDispatchMode, version
from revpipe.fingerprints import is_dense
from revpipe.logits.reductions import Classification
from revpipe.logits.steps import Call, Chunks, Move, RowWise, Step, call_on_rows

_VIEWS = frozenset(
    {"view", "_unsafe_view", "alias", "slice", "select", "squeeze", "unsqueeze", "transpose", "permute", "t"}
)
_COPIES = frozenset({"_to_copy", "detach", "lift_fresh", "scalar_tensor"})  # they lack the tag `pointwise`
_LINEAR = frozenset(
    {"add", "sub", "rsub", "neg", "mul", "div", "clone", "view", "squeeze", "sum", "mean", "_to_copy"}
)
# Each of these works on every line along its `dim` by itself.
_ALONG_A_DIMENSION = frozenset(
    {"_softmax", "_log_softmax", "logsumexp", "amax", "amin", "argmax", "argmin", "sum", "mean", "var", "std"}
    | {
        "linalg_vector_norm",
        "cumsum",
        "gather",
        "scatter",
        "index_select",
        "index_fill",
        "cat",
        "max",
        "min",
        "topk",
    }
)
_TRIED_ROWS = 2

Kernel = Callable[[str, Any, Any, dict[str, Any]], Any]  # it gets a name, the operator and its arguments


class _Unfit(Exception):
    pass


class Item(NamedTuple):
    """A function that gives one of the results of one of torch's, since a step has only one."""

    function: Callable[..., Any]
    place: int

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if type(args[0]) is not Tensor:
            return handle_torch_function(self, args[:1], *args, **kwargs)  # type: ignore[arg-type]
        return self.function(*args, **kwargs)[self.place]


class _Watching(TorchDispatchMode):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self._kernel = kernel

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._kernel(operator.overloadpacket.__name__.removesuffix("_"), operator, args, kwargs or {})


def step_for(call: Call, device: torch.device) -> Step | None:
    """Return None if the operation needs its lazy operands whole, and the operand if it changes nothing."""
    operands = call.operands()
    is_plain = all(isinstance(operand, Step) or is_dense(operand) for operand in operands)
    is_torchs = isinstance(call.function, Item) or resolve_name(call.function)  # others may do anything
    if not (is_plain and is_torchs) or call.kwargs.get("out") is not None:
        return None
    like = next(operand for operand in operands if isinstance(operand, Step))
    # Inference mode would show neither a function's kernels nor its writes.
    with torch.inference_mode(False), torch.set_grad_enabled(call.with_grad):
        call = call.with_operands(lambda own: own if isinstance(own, Step) else _own_copy(own))
        for rule in (_classification, _move, _row_wise) if like.shape else (_linear,):
            with suppress(_Unfit, RuntimeError, ValueError, TypeError, IndexError):  # a real fault recurs
                return rule(call, like, device)
    return None


def _own_copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _require(condition: object) -> None:
    if not condition:
        raise _Unfit


def _stand_in(step: Step, shape: tuple[int, ...], device: torch.device) -> Tensor:
    with torch.enable_grad():
        return torch.ones(shape, dtype=step.dtype, device=device, requires_grad=step.requires_grad).clone()


def _classification(call: Call, like: Step, device: torch.device) -> Step:
    options = call.kwargs
    _require(call.function in (torch.nn.functional.cross_entropy, torch.nn.functional.nll_loss))
    _require(options.get("size_average") is None and options.get("reduce") is None)
    logits, labels = call.args
    _require(logits is like and like.dim == 1 and isinstance(labels, Tensor))
    _require(labels.dtype == torch.int64 and labels.shape == like.positions)
    tried = _stand_in(like, (1, like.shape[1]), device), labels.new_zeros(1)
    result = call._replace(args=tried).run()
    return Classification(call, like.positions if result.dim() else (), result.dtype, result.requires_grad)


def _move(call: Call, like: Step, device: torch.device) -> Step:
    """Try it on the rows' numbers. They are repeated along the class dimension, and so take little memory."""
    _require(call.args[0] is like and sum(isinstance(own, Step) for own in call.operands()) == 1)
    _require(call.function not in (torch.clone, Tensor.clone))
    classes = range(like.shape[like.dim])

    def kernel(name: str, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        nonlocal classes
        numbers = args[0]
        if name == "clone":
            return tree.without_repeats(numbers).clone(**kwargs).expand(numbers.shape)
        if name == "index":
            _require(_class_dim(numbers) == numbers.dim() - 1 >= _indexed_dims(args[1]))
            return (chosen := operator(numbers[..., :1], args[1])).expand(*chosen.shape[:-1], len(classes))
        _require((name in _VIEWS and operator is not torch.ops.aten.view.dtype) or name == "lift_fresh")
        if name == "slice" and args[1] % numbers.dim() == _class_dim(numbers):
            classes = classes[slice(*(*args[2:], None, None)[:3])]
        return operator(*args, **kwargs)

    numbers = torch.arange(prod(like.positions), device=device).view(like.positions)
    numbers = numbers.unsqueeze(like.dim).expand(like.shape)
    with _Watching(kernel):
        result = call.function(numbers, *call.args[1:], **call.kwargs)
    _require(isinstance(result, Tensor) and result is not numbers and result.dim() > 1 and result.numel())
    dim = _class_dim(result)
    _require(result.shape[dim] == len(classes))
    return Move(
        call,
        tuple(result.shape),
        like.dtype,
        like.requires_grad and call.with_grad,
        dim,
        is_view=True,
        origins=result.select(dim, 0).flatten(),
        classes=slice(classes.start, classes.stop, classes.step),
    )


def _class_dim(numbers: Tensor) -> int:
    (dim,) = (dim for dim, size in enumerate(numbers.shape) if size > 1 and not numbers.stride(dim))
    return dim


def _indexed_dims(indices: list[Tensor | None]) -> int:
    return sum(index.dim() if index is not None and index.dtype == torch.bool else 1 for index in indices)


class _StandIns(Chunks):
    """It gives a call rows of ones in place of those of its lazy operands."""

    def rows(self, step: Step, rows: Tensor) -> Tensor:
        return _stand_in(step, (len(rows), step.shape[step.dim]), rows.device)

    def rows_of(self, source: Tensor, rows: Tensor) -> Tensor:
        return source.flatten(0, -2)[rows]

    def all_of(self, source: Tensor | None) -> Tensor | None:
        return source


def _is_pointwise(name: str, operator: Any) -> bool:
    """The form that works in place may lack the tag."""
    plain = getattr(
        getattr(torch.ops.aten, name), _torch.schema_of(operator).overload_name or "default", None
    )
    return name in _COPIES or torch.Tag.pointwise in (plain or operator).tags


def _row_wise(call: Call, like: Step, device: torch.device) -> Step:
    """Its kernels must work on each element by itself, or along the class dimension."""
    ndim, operands = len(like.shape), call.operands()
    alike = [own for own in operands if isinstance(own, Step) or own.dim() > 1]
    for own in alike:
        _require(len(own.shape) <= ndim)
        _require(not isinstance(own, Step) or (own.positions, own.dim) == (like.positions, like.dim))
    _require(like.dim == ndim - 1 or all(isinstance(own, Step) or not own.dim() for own in operands))

    def kernel(name: str, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        _require(torch.Tag.nondeterministic_seeded not in operator.tags)
        if not _is_pointwise(name, operator):
            _require(name in _ALONG_A_DIMENSION and tree.tensors_in(args)[0].dim() == ndim)
            dims = tree.items_in(
                _torch.arguments_of(operator, args, kwargs).get("dim", -1 if name == "topk" else [])
            )
            _require(len(dims) == 1 and dims[0] % ndim == like.dim)
            _require(all(own.shape[:-1] == like.shape[:-1] for own in alike))  # it may not broadcast
        return operator(*args, **kwargs)

    rows = torch.zeros(_TRIED_ROWS, dtype=torch.int64, device=device)
    tried = call_on_rows(call, like, _StandIns(like), rows)
    result, in_place, is_view = _tried(call, tried, kernel)
    if result is None:
        return like
    positions = (_TRIED_ROWS, *[1] * (ndim - 2))
    shape = list(like.positions)
    if result.dim() == ndim:
        _require(result.movedim(like.dim, -1).shape[:-1] == positions)
        shape.insert(like.dim, result.shape[like.dim])
    else:
        _require(result.shape == positions)
    _require(result.device == rows.device)
    return RowWise(
        call,
        tuple(shape),
        result.dtype,
        result.requires_grad,
        like.dim,
        is_view,
        like=like,
        in_place=in_place,
    )


def _linear(call: Call, like: Step, device: torch.device) -> Step:
    """The operation is on a loss whose value is not yet known. Its gradient must not depend on that value."""
    stand_ins = {own: _stand_in(own, (), device) for own in call.operands() if isinstance(own, Step)}

    def kernel(name: str, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        is_lazy = [any(argument is own for own in stand_ins.values()) for argument in args]
        _require(name in _LINEAR and any(is_lazy) and not kwargs.get("rounding_mode"))
        _require(not (name == "mul" and all(is_lazy)) and not (name == "div" and is_lazy[1]))
        return operator(*args, **kwargs)

    tried = call.with_operands(lambda own: stand_ins.get(own, own))
    result, in_place, is_view = _tried(call, tried, kernel)
    if result is None:
        return like
    _require(not result.dim() and result.is_floating_point() and result.device == stand_ins[like].device)
    _require(result.requires_grad)
    return RowWise(call, (), result.dtype, True, is_view=is_view, like=like, in_place=in_place)


def _tried(call: Call, tried: Call, kernel: Kernel) -> tuple[Tensor | None, bool, bool]:
    """Run `tried` for `call`. Return its result, and whether that overwrites or views its first argument.

    The result is None if it is that argument, as it was.
    """
    given = tree.tensors_in(tried.operands())
    before = list(map(version, given))
    with _Watching(kernel):
        result = tried.run()
    first, *others = (version(own) != old for own, old in zip(given, before, strict=True))
    _require(isinstance(result, Tensor) and not any(others))
    if result is not given[0]:
        _require(not first and not any(result is own for own in given))
        return result, False, tree.storage_id(result) == tree.storage_id(given[0])
    _require(isinstance(call.args[0], Step))
    if first:
        _require(call.with_grad or not call.args[0].requires_grad)
        return result, True, False
    _require(not call.function.__name__.endswith("_"))  # such as `requires_grad_`
    return None, False, False
