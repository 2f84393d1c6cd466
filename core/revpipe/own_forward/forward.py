"""One microbatch's way through a model's forward on one stage, from top to bottom."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

from revpipe import _torch, tree
from revpipe._torch import within_custom_function
from revpipe.cutting.stage import Finished, Member, Stage, backward_now
from revpipe.errors import ConfigError, note_layer
from revpipe.layers import extras
from revpipe.layers.activation import Activation, Gradient
from revpipe.layers.context import Autocast, StepContext, as_it_is
from revpipe.layers.coupling import Coupling, FirstCoupling
from revpipe.layers.lookups import row_gradients
from revpipe.layers.side import check_named, side_names
from revpipe.logits.head import Head, Postponing
from revpipe.logits.reductions import ChunkSize
from revpipe.nests import ContextValues, Nest, flatten, unflatten
from revpipe.own_forward import attributes
from revpipe.own_forward.blocks import Arguments, Block, FurtherArguments, Residual, mean_of
from revpipe.own_forward.inline import InlineGraph
from revpipe.own_forward.intercept import intercepted
from revpipe.own_forward.log import Log, StageEnd, Value
from revpipe.own_forward.operation import Operation
from revpipe.own_forward.parent import BlockCall, ParentModel
from revpipe.own_forward.placeholder import BETWEEN_REVERSIBLE_BLOCKS
from revpipe.own_forward.tracer import Tracer
from revpipe.own_forward.unused import UnusedTensors
from revpipe.own_forward.wiring import Wired, WiredTape
from revpipe.policies.segments import Entry

_SETTINGS = (bool, int, float, str)


class _StageFinished(BaseException):
    """Forward has come to the next stage's first layer. It is no Exception, so forward cannot catch it."""


def _set_in(context: ContextValues, before: ContextValues) -> ContextValues:
    changed = [(key, item) for key, item in context.items() if before.get(key, before) is not item]
    return dict(sorted(changed, key=lambda pair: pair[0].name) if len(changed) > 1 else changed)


class StageForward:
    """It lives for one forward pass, and leaves that pass's `tape`."""

    def __init__(self, stage: Stage, parent: ParentModel, unused: UnusedTensors, ctx: StepContext) -> None:
        self._stage, self._parent, self._unused_tensors, self._ctx = stage, parent, unused, ctx
        self.tape = WiredTape()
        self._members = stage.members
        self._start, self._end = min(self._members), max(self._members) + 1
        self._last = self._parent.calls[-1].layers.stop  # the index of the model's last layer
        self._running = self._start  # the layer that has begun last
        self._calls_made, self._undo = 0, ExitStack()
        self._streams: Activation | None = None
        self._outside = dict(copy_context())
        self._hooks = _torch.saved_tensors_hooks_in_force()
        self._watchers: list[Callable[[], AbstractContextManager[Any]]] = []  # of forward's own operations
        self._head: Head | None = None

    def run(self, x: Activation) -> Activation:
        parent = self._parent
        with extras.part(0), self._undo:  # nothing counts until an inline graph is opened
            try:
                args, kwargs = self._read_input(x)
                with intercepted(self, [*parent.others, *(c.module for c in parent.calls)], self._ctx.device):
                    output = parent.call(args, kwargs)
                result = self._finish(output)
                del output
                self._finish_backward(result)
                return result
            except _StageFinished:
                return self._make_output()
            except Exception as error:
                note_layer(error, self._members[self._running].layer.name)
                raise
            finally:
                self._tracer.end()

    # The stage's input and output

    def _read_input(self, x: Activation) -> Any:
        """Take over `x`, and return forward's arguments."""
        ctx, tape, tensors, x.tensors = self._ctx, self.tape, x.tensors, []
        if self._start:
            log: Log = x.skeleton.copy()
            tape.streams, tape.inputs = 2 if x.working_dtype else 0, log.sent
            if x.working_dtype:
                self._streams = Activation(tensors[:2], x.needs_grad[:2], None, x.working_dtype)
            self._tracer = Tracer(log, log.values(tensors[tape.streams :], x.needs_grad[tape.streams :]), ctx)
            return self._tracer.replay(self._tracer.operation("its start", (), {}, {}))
        self._tracer = tracer = Tracer(Log(), {}, ctx)
        inline = self._begin_outer(0)
        tape.inputs = [-1 - index for index in range(len(tensors))]
        given = map(Value, tensors, x.needs_grad)
        inputs = [inline.enter(*pair, copy=True) for pair in zip(tape.inputs, given, strict=True)]
        inline.entered.clear()  # they are about to count as made
        side = tree.map_tensors(ctx.side_inputs(self._parent.keywords), Tensor.clone)
        arguments = partial(self._parent.arguments, unflatten(inputs, x.skeleton), side)
        return tracer.operate(tracer.operation("its start", (), {}, {}), arguments)

    def _make_output(self) -> Activation:
        log, values = self._tracer.log, self._tracer.values
        held = tuple(sorted(n for n, value in values.items() if value.tensor.layout == torch.strided))
        parents = self._parent.parents.values()
        settings = [
            value for parent in parents for value in vars(parent).values() if type(value) in _SETTINGS
        ]
        key, makers = hash((self._end, *settings)), self._tracer.makers
        log.assigned |= {path: names for path, names in self._parent.assigned.items() if names}
        log.stage_ends.append(StageEnd(key, len(log.events), tuple((n, makers[n]) for n in held)))
        if not self._ctx.is_trial:  # which could not be repeated
            log.left |= {n: values[n].made for n in held if self._unused_tensors.is_unused(key, makers[n])}
        self.tape.outputs = log.sent = [number for number in held if number not in log.left]
        sent = [self._tracer.small(values[number], number) for number in log.sent]
        log.forms = {number: own.mask.form for number, own in zip(log.sent, sent, strict=True) if own.mask}
        streams = self._streams or Activation([], [])
        return Activation(
            [*streams.tensors, *(value.tensor for value in sent)],
            [*streams.needs_grad, *(value.needs_grad for value in sent)],
            log,
            streams.working_dtype,
        )

    def _finish(self, output: Any) -> Activation:
        """Compute the loss from what forward has returned, and make the last stage's output."""
        tracer, ctx = self._tracer, self._ctx
        if self._calls_made < len(self._parent.calls):
            raise self._out_of_turn("returns")
        returned = tracer.operation("its end", [output], {})
        real = list(map(tracer.usable, returned.nest.tensors, returned.numbers))
        if not all(map(is_, real, returned.nest.tensors)):
            (output,) = Nest(real).build_call(returned.skeleton)[0]
        assert tracer.inline is not None
        tracer.settle(tracer.inline)
        self._unused_tensors.note(tracer.log)
        if ctx.criterion:
            if self._head:
                self._head.chunks_gradients = ctx.criterion.takes_lazy_logits
            output = ctx.criterion(as_it_is, output)
        tensors, skeleton = flatten(output)
        self.tape.outputs = numbers = tracer.next_numbers(len(tensors))
        tracer.inline.finish(dict(zip(numbers, tensors, strict=True)) if ctx.criterion else {})
        self._keep(tracer.inline)
        return Activation.detached(tensors, skeleton)

    def _finish_backward(self, loss: Activation) -> None:
        """Run the last layer's backward pass now, if it would be rerun or if its head has begun it."""
        ctx, member, head = self._ctx, self._members[self._last], self._head
        if head:
            head.finish()
        is_due = member.finishes_loss or (head and head.has_postponed)
        if is_due and ctx.has_backward and ctx.criterion and not ctx.criterion.waits:
            entry = self.tape[-1]
            self.tape.gradients[self.tape.outputs[0]] = ctx.criterion.gradient(loss.value())
            entry.saved = Finished(backward_now(entry.saved, Gradient([]), member, ctx), [])

    # What forward does

    def operation(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(function, "__name__", "an operation")
        return self._outer(self._tracer.operation(name, args, kwargs), function)

    def _outer(self, operation: Operation, function: Callable[..., Any]) -> Any:
        if self._tracer.replaying:
            return self._tracer.replay(operation)
        return self._tracer.operate(operation, function, self._watchers)

    def module_call(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        context = copy_context()
        result = self._module_call(module, args, kwargs, _set_in(context, self._outside))
        self._outside |= _set_in(copy_context(), context)  # not by forward, but as by a compiler
        return result

    def _module_call(
        self, module: nn.Module, args: Any, kwargs: dict[str, Any], variables: ContextValues
    ) -> Any:
        parent, tracer = self._parent, self._tracer
        if module in parent.others:
            function = _torch.call_of(module)
            with self._attributes_followed(parent.others[module], module):
                return self._outer(tracer.operation(parent.others[module], args, kwargs, variables), function)
        if (
            self._calls_made == len(parent.calls)
            or (call := parent.calls[self._calls_made]).module is not module
        ):
            raise self._out_of_turn(f"calls {next(c.path for c in parent.calls if c.module is module)}")
        self._calls_made += 1
        if within_custom_function() or (_torch.saved_tensors_hooks_in_force() != self._hooks):
            raise ConfigError(
                f"the model's forward wraps {call.path} in torch's checkpoint or the like; call it directly, "
                "since activations='checkpoint' does the same"
            )
        operation = tracer.operation(call.path, args, kwargs, variables)
        numbers = tracer.announce(operation)
        if call.ends_list and call.layers.stop == self._start:
            self._begin_outer(self._start)
        with self._attributes_followed(call.path, module):
            return tracer.replay(operation) if tracer.replaying else self._call(call, operation, numbers)

    def _attributes_followed(self, path: str, module: nn.Module) -> AbstractContextManager[Any]:
        """Return the context for a call. A module that this stage holds too keeps its own attributes."""
        parent, ctx = self._parent, self._ctx
        if not self._tracer.replaying:
            if ctx.is_familiar or (ctx.has_backward and not ctx.audit):
                return nullcontext()
            watched = [*parent.parents.items(), *module.named_modules(prefix=path)]
            stack = ExitStack()
            if ctx.audit or path not in parent.assigned:
                stack.enter_context(attributes.variables_unchanged(parent.parents.values(), path))
            stack.enter_context(
                attributes.noting(watched, parent.assigned.setdefault(path, set()), self._undo)
            )
            return stack
        for attribute in self._tracer.log.assigned.get(path, ()):
            owner = parent.model.get_submodule(attribute[0])
            if not any(owner in member.layer.whole().modules() for member in self._members.values()):
                attributes.set_alarm(owner, attribute, self._undo)
        return nullcontext()

    def _out_of_turn(self, what: str) -> ConfigError:
        calls = self._parent.calls
        due = f"where {calls[self._calls_made].path} is due" if self._calls_made < len(calls) else "again"
        return ConfigError(
            f"the model's forward {what} {due}; to be cut, it has to call each block once, in turn, as "
            "block(...), so switch off any layer drop, or name other blocks="
        )

    # The stage's own layers

    def _call(self, call: BlockCall, operation: Operation, numbers: list[int]) -> Any:
        """Run the stage's layers among those that stand for the call, and return its result to forward."""
        tracer = self._tracer
        self._keep(tracer.close())
        for index in range(max(call.layers.start, self._start), call.layers.stop):
            if index == self._end:
                raise _StageFinished
            self._running, member = index, self._members[index]
            if isinstance(member.layer, Block):
                outcome, values = self._run_block(member, operation, numbers)
            elif isinstance(member.layer, Coupling):
                self._run_branch(member, call, operation, numbers)
                (outcome, specs), values = tracer.log.returned, []
                if outcome[1] and not call.ends_list:  # forward collects the hidden states
                    assert self._streams is not None
                    values = [Value(mean_of(self._streams, member.layer.stream), False)]
            else:
                (outcome, specs), values = tracer.log.returned, [self._run_join(member)]

        following = call.layers.stop if call.ends_list else None
        inline = self._open(member.layer.name if following in (None, self._end) else None, following)
        first = tracer.next_numbers(1)[0]
        handles = [tracer.receive(value, inline) for value in values]
        if not isinstance(member.layer, Block):
            tracer.log.hidden = first if isinstance(member.layer, Coupling) else None
            handles += [tracer.unmade(*spec) for spec in specs[len(values) :]]
        result = tracer.record(operation, outcome, handles)
        if following == self._end:
            raise _StageFinished
        return result

    def _run(self, member: Member, x: Activation, wired: Wired, side: Any = None) -> Activation:
        """Run one layer, under the autocast and `no_grad` that forward may have put around the call."""
        ctx, autocast, recorded = self._ctx, Autocast.for_layers(self._ctx.device), len(self.tape)
        if side is not None or autocast != ctx.autocast or (ctx.has_backward and not torch.is_grad_enabled()):
            has_backward = ctx.has_backward and torch.is_grad_enabled()
            ctx = replace(ctx, autocast=autocast, has_backward=has_backward, local_side=frozenset())
            ctx = replace(ctx, side=side or {}, is_side_on_device=True)
            x.needs_grad = [needed and (has_backward or ctx.dry) for needed in x.needs_grad]
        x = self._stage.run(member, x, ctx, self.tape)
        if len(self.tape) == recorded:
            self._add_entry(member, wired)
        else:
            wired.saved, self.tape[-1].saved = self.tape[-1].saved, wired
        return x

    def _add_entry(self, member: Member, wired: Wired) -> None:
        """Add one for a layer that has no graph of its own, so that the inline graph after it has a place."""
        streams = member.segment.streams_to_return(member.layer, Activation([], []))
        self.tape.append(Entry(member.layer.index, member.segment, wired, streams, ready=True))

    def _run_block(self, member: Member, operation: Operation, numbers: list[int]) -> tuple[Any, list[Value]]:
        tracer, wired = self._tracer, Wired(self.tape.gradients, inputs=numbers)
        given = [tracer.whole(tracer.value(number)) for number in numbers[:1]]  # the block may overwrite it
        given += [tracer.small(tracer.value(number), number) for number in numbers[1:]]
        skeleton = Arguments(operation.skeleton, [value.mask for value in given])
        x = Activation([v.tensor for v in given], [v.needs_grad for v in given], skeleton)
        output = self._run(member, x, wired)
        (outcome, wrote), values = output.skeleton, list(map(Value, output.tensors, output.needs_grad))
        if wrote:
            tracer.overwrite(numbers[0], values.pop(), operation.name)
        wired.outputs = tracer.next_numbers(len(values)) + (numbers[:1] if wrote else [])
        tracer.log.of_block = wired.outputs[:]
        return outcome, values

    def _run_branch(self, member: Member, call: BlockCall, operation: Operation, numbers: list[int]) -> None:
        tracer, layer, wired = self._tracer, member.layer, Wired(self.tape.gradients)
        if isinstance(layer, FirstCoupling):
            hidden, wired.inputs = tracer.whole(tracer.value(numbers[0])), numbers[:1]
            self._streams = Activation([hidden.tensor], [hidden.needs_grad], flatten(hidden.tensor)[1])
        elif isinstance(layer, Residual) and numbers[:1] != [tracer.log.hidden]:
            raise ConfigError(BETWEEN_REVERSIBLE_BLOCKS)
        assert self._streams is not None
        tensors: list[Any] = []  # a mask stands here in its packed form
        for number in numbers[1:]:
            tensor, needs_grad, mask, _ = tracer.small(tracer.value(number), number)
            if needs_grad:
                tensor = wired.leaves[number] = tensor.detach().requires_grad_()
            tensors.append(mask or tensor)
        if self._ctx.audit:
            self._ctx.audit.accounted.update(wired.leaves.values())
        x, self._streams = self._streams, None
        if isinstance(layer, Residual):
            further = FurtherArguments(
                operation.skeleton, tensors, not (self._ctx.has_backward or self._ctx.dry)
            )
            self._streams = self._run(member, x, wired, {"arguments": further})
            tracer.log.returned = further.outcome, further.specs
            return
        side = Nest([operation.nest.tensors[0], *tensors]).build_call(operation.skeleton)[1]
        side.pop("x", None)
        check_named(side, side_names(call.module))
        self._streams = self._run(member, x, wired, side)
        tracer.log.returned = (Nest(operation.nest.tensors).flatten(torch.empty(0)), ()), []

    def _run_join(self, member: Member) -> Value:
        assert self._streams is not None
        x, self._streams = self._streams, None
        output = self._run(member, x, Wired(self.tape.gradients, outputs=self._tracer.next_numbers(1)))
        return Value(output.tensors[0], output.needs_grad[0])

    # Forward's own code

    def _open(self, name: str | None, outer: int | None) -> InlineGraph:
        """Open an inline graph. It belongs to the layer `name`, or with no `name` to the layer `outer`."""
        if name is None:
            assert outer is not None
            return self._begin_outer(outer)
        inline = self._tracer.inline = InlineGraph(name)
        extras.current.site = self._ctx.site(inline.graph)
        return inline

    def _begin_outer(self, index: int) -> InlineGraph:
        ctx, member = self._ctx, self._members[index]
        self._running = index
        ctx.drop_masks()  # the blocks before it were their last users, as a rule
        for generator in ctx.generators:
            generator.manual_seed(ctx.seed(index, 0))
        self._watchers = [partial(row_gradients, True)] if member.layer.has_large_table else []
        if index == self._last and (criterion := ctx.criterion):
            if not criterion.keeps_output:
                parameters = set(member.layer.module.parameters())
                factor = criterion.factor if ctx.has_backward else None
                size = ChunkSize(ctx.is_for_gpu or ctx.device.type != "cpu", criterion.most_rows)
                self._head = Head(ctx.device, parameters, member.scope, factor, size)
                self._watchers.append(partial(Postponing, self._head))
            self._watchers.append(criterion.tracing)
        self._add_entry(member, Wired(self.tape.gradients))
        return self._open(member.layer.name, None)

    def _keep(self, inline: InlineGraph | None) -> None:
        """Give a finished inline graph to the layer that it belongs to."""
        if inline and (inline.outputs or inline.graph.losses):
            wired = self.tape[-1].saved
            assert isinstance(wired, Wired)
            wired.inline = inline
            if self._ctx.audit:
                self._ctx.audit.note(inline.name, inline.graph, inline.first_node)
