"""Follows the operations of a model's own forward, outside its blocks, and replays or records each.

The tensor objects that forward holds are its *handles*. One that was made since the latest block is part of
the open inline graph, and is used as it is. Any other only names a number: an operation gets that number's
value in its place.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

from revpipe import _torch, tree
from revpipe._torch import next_node_number, within_custom_function
from revpipe.errors import ConfigError
from revpipe.layers.context import StepContext
from revpipe.layers.masks import packed
from revpipe.nests import ContextValues, Nest, Outcome, invoke
from revpipe.own_forward.inline import InlineGraph
from revpipe.own_forward.log import Event, Log, Made, Maker, Value
from revpipe.own_forward.operation import Operation, Origins
from revpipe.own_forward.placeholder import BETWEEN_REVERSIBLE_BLOCKS, HIDDEN, Placeholder

_CPU = torch.device("cpu")
_BACKWARDS = (Tensor.backward, torch.autograd.backward)
_HOOKS = frozenset({"register_hook", "retain_grad"})
_UNCOUNTED_WRITES = _HOOKS | {"__set__"}  # as in x.data = ...; they leave a tensor's version as it is
_SPARSE = (
    "the model's forward keeps a sparse tensor from one stage to another; make it dense, or make it anew"
)


class Tracer:
    """One stage's pass over one microbatch. `values` are those that came with `log`."""

    def __init__(self, log: Log, values: dict[int, Value], ctx: StepContext) -> None:
        self.log, self.values, self._ctx, self._device = log, values, ctx, ctx.device
        self.inline: InlineGraph | None = None
        self._ahead = log.events[::-1]  # those that are yet to be replayed, the next one last
        self._count = 0  # the number of the next tensor
        self._handles: dict[int, weakref.ref[Tensor]] = {}
        self._numbers: dict[int, int] = {}  # by the id of a handle
        self._origins: Origins = {}
        self.makers: dict[int, Maker] = {}
        self._made_by: Counter[str] = Counter()
        self._first_node, self._lenient = next_node_number(), [bool(log.events)]

    @property
    def replaying(self) -> bool:
        return bool(self._ahead)

    def operation(
        self, name: str, args: Any, kwargs: Any, variables: ContextValues | None = None
    ) -> Operation:
        return Operation(name, args, kwargs, variables, self.number_of, self._origins)

    def number_of(self, tensor: Tensor) -> int | None:
        number = self._numbers.get(id(tensor))
        handle = None if number is None else self._handles.get(number)
        return number if handle is not None and handle() is tensor else None

    def register(self, handle: Tensor, number: int | None = None) -> int:
        number = self._count if number is None else number
        if number >= self._count:
            self._count = number + 1
        self._handles[number], self._numbers[id(handle)] = weakref.ref(handle), number
        return number

    def next_numbers(self, count: int) -> list[int]:
        return list(range(self._count, self._count + count))

    def placeholder(self, made: Made, complaint: str = HIDDEN) -> Tensor:
        shape, dtype, is_cpu, requires_grad = made
        device = _CPU if is_cpu else self._device
        handle = Placeholder.like(shape, dtype, device, complaint, self._lenient)
        return handle.requires_grad_() if requires_grad else handle

    def _logged(self, operation: Operation) -> Event:
        """Find its event.

        Between two blocks the order may differ, as a set's does from process to process.
        """
        for index in reversed(range(len(self._ahead))):
            check, outcome, _, _ = event = self._ahead[index]
            if check == operation.check and (outcome is not None or index == len(self._ahead) - 1):
                del self._ahead[index]
                self._lenient[0] = self.replaying
                return event
            if outcome is None:
                break
        raise ConfigError(
            f"at {operation.name}, the model's forward does something else than on an earlier stage, so it "
            "depends on more than its arguments, as on a counter or on Python's random numbers; keep such "
            "state in a buffer or a submodule, and draw with torch"
        )

    def replay(self, operation: Operation) -> Any:
        """Return what it returned on an earlier stage.

        The tensors are real if this stage begins just there.
        """
        _, outcome, first, made = self._logged(operation)
        for number, own in enumerate(made, first):
            value = self.values.get(number)
            handle = self._enter(number, value) if self.inline and value else self.placeholder(own)
            operation.nest.tensors.append(handle)
            self.register(handle, number)
        return self._result(operation, outcome, range(first, first + len(made)))

    def _result(self, operation: Operation, outcome: Outcome, made: range) -> Any:
        for index, number in enumerate(made):
            self._note_maker(number, operation.name)
            if operation.is_pure:
                self._origins[number] = operation.check, index
        return operation.nest.receive(outcome)

    def _note_maker(self, number: int, name: str) -> None:
        self.makers[number] = name, self._made_by[name]
        self._made_by[name] += 1

    def record(self, operation: Operation, outcome: Outcome, handles: list[Tensor]) -> Any:
        """Log it, and return its result. `handles` are the tensors that it made, already registered."""
        made = tuple([(tuple(t.shape), t.dtype, t.is_cpu, t.requires_grad) for t in handles])
        numbers = range(self._count - len(made), self._count)
        self.log.events.append((operation.check, outcome, numbers.start, made))
        operation.nest.tensors += handles
        return self._result(operation, outcome, numbers)

    def operate(
        self, operation: Operation, function: Callable[..., Any], within: Iterable[Callable[[], Any]] = ()
    ) -> Any:
        """Run one of torch's functions, or a module beside the blocks, in the contexts that `within` make."""
        assert self.inline is not None
        name, handles, numbers = operation.name, operation.nest.tensors, operation.numbers
        if function in _BACKWARDS or (function is torch.autograd.grad and {*numbers} - {*self.inline.made}):
            raise ConfigError(
                f"the model's forward calls {name} itself, which cannot reach back through the blocks of a "
                "pipeline; it may differentiate only what it has computed since the latest block"
            )
        if operation.writes and numbers:
            self.usable(handles[0], numbers[0], copy=True)
        given = list(map(self.usable, handles, numbers))
        nest = Nest(given)
        unknown = [t for t, n in zip(given, numbers, strict=True) if n is None] if None in numbers else []
        if not operation.writes:  # a weight that is returned as it is has to travel like any other result
            nest.forget(unknown)
        with ExitStack() as contexts:
            for context in within:
                contexts.enter_context(context())
            if operation.arguments and all(map(is_, given, handles)):
                args, kwargs = operation.arguments
                outcome: Outcome = nest.flatten(function(*args, **kwargs)), ()
            else:
                outcome = invoke(function, operation.skeleton, nest)
        made = nest.tensors[len(given) :]
        if unknown or not operation.arguments:
            made = [self._own_object(tensor, unknown) for tensor in made]
        for tensor in made:
            self.inline.made.append(number := self.register(tensor))
            if unknown and tree.storage_id(tensor) in set(map(tree.storage_id, unknown)) - {None}:
                self.log.borrowed.add(number)
        if name in _UNCOUNTED_WRITES and numbers[0] in self.inline.entered:
            self.inline.pass_through(numbers[0])
        if name in _HOOKS:
            self.record(operation, (None, ()), [])
            return Nest().build(outcome[0])
        return self.record(operation, outcome, made)

    def _own_object(self, tensor: Tensor, given: list[Tensor]) -> Tensor:
        shared = isinstance(tensor, nn.Parameter) or any(tensor is other for other in given)
        return tensor.view_as(tensor) if shared or self.number_of(tensor) is not None else tensor

    def usable(self, handle: Tensor, number: int | None, copy: bool = False) -> Tensor:
        """Return what the open inline graph computes with in place of `handle`."""
        inline = self.inline
        assert inline is not None
        if number is None:
            if isinstance(handle, Placeholder):
                raise ConfigError(handle.complaint)
            if (node := handle.grad_fn) and self._first_node <= _torch.node_number(node) < inline.first_node:
                raise ConfigError(f"{HIDDEN}, and give an extra loss to revpipe.add_loss")
            return handle
        self.log.last_read[number] = len(self.log.events)
        if inline.made and number >= inline.made[0]:
            return handle
        tensor = inline.entered.get(number)
        tensor = self._enter(number, self.value(number), copy) if tensor is None else tensor
        if tensor is not handle and tensor.requires_grad and within_custom_function():
            raise ConfigError(
                "the model's forward gives an autograd.Function a tensor from before the latest block, which "
                "would get no gradient; give it that tensor's clone()"
            )
        return tensor

    def _enter(self, number: int, value: Value, copy: bool = False) -> Tensor:
        assert self.inline is not None
        return self.inline.enter(number, self.whole(value), copy)

    def whole(self, value: Value) -> Value:
        return Value(self._ctx.unpacked(value.mask), False) if value.mask else value

    def value(self, number: int) -> Value:
        self.log.last_read[number] = len(self.log.events)
        if number in self.log.left:
            self.log.missed, self.values[number] = True, self._filler(self.log.left.pop(number))
        if number not in self.values:
            raise ConfigError(BETWEEN_REVERSIBLE_BLOCKS if number in self.log.unmade else _SPARSE)
        return self.values[number]

    def small(self, value: Value, number: int) -> Value:
        """Return that number's value, packed if it is a mask, for a block to keep or a stage to send."""
        if value.may_be_mask and not (value.mask or value.needs_grad):
            if mask := packed(value.tensor):
                self._ctx.uploads[mask] = value.tensor
            value = self.values[number] = Value(mask.code if mask else value.tensor, False, mask, False)
        return value

    def _filler(self, made: Made) -> Value:
        """Return harmless values for a tensor that was left behind. They are the same in every attempt."""
        shape, dtype, is_cpu, needs_grad = made
        values = torch.ones(shape, dtype=dtype, device=_CPU)
        if values.is_floating_point():
            values.uniform_(0.25, 0.75, generator=torch.Generator().manual_seed(0))
        return Value(values if is_cpu else values.to(self._device), needs_grad)

    def announce(self, call: Operation) -> list[int]:
        """Log that a block is about to run, and return the numbers of its arguments.

        Those that have none, such as the model's own parameters, get one, and so travel to the block.
        """
        numbers = []
        for handle, number in zip(call.nest.tensors, call.numbers, strict=True):
            if number is None:
                number = self.register(handle if self.replaying else self.usable(handle, None))
                self._note_maker(number, f"an argument of {call.name}")
                if self.inline:
                    self.inline.made.append(number)
                    self.log.borrowed.add(number)
            numbers.append(number)
        if self.replaying:
            self._logged(call)
        else:
            self.log.events.append((call.check, None, self._count, ()))
        return numbers

    def receive(self, value: Value, inline: InlineGraph) -> Tensor:
        """Return a handle on a block's result, which `inline` follows."""
        self.values[self._count] = value
        self.register(handle := inline.enter(self._count, value))
        return handle

    def unmade(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Return a handle on a result that has no values."""
        handle = self.placeholder(
            (shape, dtype, self._device.type == "cpu", False), BETWEEN_REVERSIBLE_BLOCKS
        )
        self.log.unmade.add(self.register(handle))
        return handle

    def close(self) -> InlineGraph | None:
        """End the open inline graph. What forward can still reach of its tensors is kept as values."""
        inline, self.inline = self.inline, None
        if inline is None:
            return None
        self.settle(inline)
        outputs = {number: tensor for number, tensor in inline.written() if number in self._handles}
        self.log.of_block = [number for number in self.log.of_block if number not in outputs]
        made = {n: t for n in inline.made if n in self._handles and (t := self._handles[n]()) is not None}
        self._note_aliases({**inline.entered, **made} if made else {})
        outputs |= made
        for number, tensor in outputs.items():
            dense = tensor.layout == torch.strided
            self.values[number] = Value(
                tensor.detach().contiguous() if dense else tensor, tensor.requires_grad
            )
        inline.finish({number: tensor for number, tensor in outputs.items() if tensor.requires_grad})
        return inline

    def settle(self, inline: InlineGraph) -> None:
        """Forget what forward has dropped, and refuse a write that a tensor still in use should have seen."""
        for number in [number for number, handle in self._handles.items() if handle() is None]:
            del self._handles[number]
            self.values.pop(number, None)
        for number, _ in inline.written():
            self._refuse_lost_write(number, [*self._handles, *inline.entered], inline.name)

    def _note_aliases(self, tensors: dict[int, Tensor]) -> None:
        first: dict[int, int] = {}
        for number, tensor in tensors.items():
            if type(tensor) is Tensor and tensor.layout == torch.strided and tensor.numel():
                other = first.setdefault(id(tensor.untyped_storage()), number)
                if other != number:
                    self.log.aliases[number] = self.log.aliases.setdefault(other, other)

    def overwrite(self, number: int, value: Value, layer: str) -> None:
        """Note that a block has changed that tensor in place."""
        self._refuse_lost_write(number, self._handles, layer)
        self.values[number] = value

    def _refuse_lost_write(self, written: int, used: Iterable[int], layer: str) -> None:
        aliases = self.log.aliases
        same = [n for n in used if n != written and aliases.get(n, n) == aliases.get(written)]
        if written == self.log.hidden:
            raise ConfigError(BETWEEN_REVERSIBLE_BLOCKS)
        if same or written in self.log.borrowed:
            raise ConfigError(
                f"at {layer}, a tensor is changed in place that shares its memory with another, which the "
                "model's forward held before an earlier block; change a clone"
            )

    def end(self) -> None:
        self._lenient[0] = False
