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

from revpipe import tree
from revpipe.errors import ConfigError
from revpipe.layers import extras
from revpipe.layers.activation import Activation, Gradient
from revpipe.layers.blocks import Block, FurtherArguments, Residual
from revpipe.layers.context import Autocast, StepContext
from revpipe.layers.coupling import Coupling, FirstCoupling
from revpipe.layers.host import Call
from revpipe.layers.layer import Layer
from revpipe.layers.nests import Nest, Variables
from revpipe.layers.placeholder import BETWEEN_REVERSIBLE_BLOCKS
from revpipe.layers.side import check_named, side_names
from revpipe.runtime.replay import attributes
from revpipe.runtime.replay.intercept import intercepted
from revpipe.runtime.replay.log import Cut, Log, Value
from revpipe.runtime.replay.needs import Needs
from revpipe.runtime.replay.operation import Operation
from revpipe.runtime.replay.segment import Segment
from revpipe.runtime.replay.tracer import Tracer
from revpipe.runtime.replay.wiring import Wired, WiredTape
from revpipe.runtime.stage import Entry, Finished, Member, Stage, backward_now

_SETTINGS = (bool, int, float, str)


class _Leave(BaseException):
    """Forward has come to the next stage's first layer. Not an Exception, so that forward cannot catch it."""


def _set_in(context: Variables, before: Variables) -> Variables:
    changed = [(key, item) for key, item in context.items() if before.get(key, before) is not item]
    return dict(sorted(changed, key=lambda pair: pair[0].name) if len(changed) > 1 else changed)


class Visit:
    def __init__(self, stage: Stage, ctx: StepContext, needs: Needs) -> None:
        self._stage, self._ctx, self._needs, self.tape = stage, ctx, needs, WiredTape()
        self._members: dict[int, Any] = {member.layer.index: member for member in stage.members}  # type: ignore[union-attr]
        first: Layer = self._members[min(self._members)].layer
        assert first.host is not None
        self._host, self._start, self._end = first.host, first.index, first.index + len(self._members)
        self._last = self._host.calls[-1].layers.stop  # the index of the model's last layer
        self._calls_made, self._undo = 0, ExitStack()
        self._streams: Activation | None = None
        self._outside = dict(copy_context())
        self._hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
        self._watching: Callable[[], Any] = nullcontext

    def run(self, x: Activation, stores_loss: bool) -> Activation:
        host = self._host
        with extras.part(0), self._undo:  # nothing counts until a segment is opened
            try:
                args, kwargs = self._arrive(x)
                with intercepted(self, [*host.others, *(c.module for c in host.calls)], self._ctx.device):
                    output = host.model(*args, **kwargs)
                return self._finish(output, stores_loss)
            except _Leave:
                return self._depart()
            finally:
                self._tracer.end()

    # The stage's input and output

    def _arrive(self, x: Activation) -> Any:
        """Takes over `x`, and returns forward's arguments."""
        ctx, tape, tensors, x.tensors = self._ctx, self.tape, x.tensors, []
        if self._start:
            log: Log = x.skeleton.copy()
            tape.streams, tape.inputs = 2 * bool(x.working_dtype), log.sent
            if x.working_dtype:
                self._streams = Activation(tensors[:2], x.needs_grad[:2], None, x.working_dtype)
            values = map(Value, tensors[tape.streams :], x.needs_grad[tape.streams :])
            self._tracer = Tracer(log, dict(zip(log.sent, values, strict=True)), ctx.device)
            return self._tracer.replay(self._tracer.operation("its start", (), {}, {}))
        self._tracer = tracer = Tracer(Log(), {}, ctx.device)
        segment = self._begin_outer(0)
        tape.inputs = [-1 - index for index in range(len(tensors))]
        given = map(Value, tensors, x.needs_grad)
        inputs = [segment.enter(*pair, copy=True) for pair in zip(tape.inputs, given, strict=True)]
        segment.entered.clear()  # they are about to count as made
        side = tree.map_tensors(ctx.side_inputs(self._host.keywords), Tensor.clone)
        arguments = partial(self._host.arguments, tree.unflatten(inputs, x.skeleton), side)
        return tracer.operate(tracer.operation("its start", (), {}, {}), arguments)

    def _depart(self) -> Activation:
        log, values = self._tracer.log, self._tracer.values
        held = tuple(sorted(n for n, value in values.items() if value.tensor.layout == torch.strided))
        parents = self._host.parents.values()
        settings = [
            value for parent in parents for value in vars(parent).values() if type(value) in _SETTINGS
        ]
        key = hash((self._end, *settings, *log.events))
        log.assigned |= {path: names for path, names in self._host.assigned.items() if names}
        log.cuts.append(Cut(key, len(log.events), held))
        unused = self._needs.unused(key)
        self.tape.outputs = log.sent = [number for number in held if number not in unused]
        streams, sent = self._streams or Activation([], []), [values[number] for number in log.sent]
        return Activation(
            [*streams.tensors, *(value.tensor for value in sent)],
            [*streams.needs_grad, *(value.needs_grad for value in sent)],
            log,
            streams.working_dtype,
        )

    def _finish(self, output: Any, stores_loss: bool) -> Activation:
        """Forward has returned."""
        tracer, ctx = self._tracer, self._ctx
        if self._calls_made < len(self._host.calls):
            raise self._out_of_turn("returns")
        returned = tracer.operation("its end", [output], {})
        real = list(map(tracer.usable, returned.nest.tensors, returned.numbers))
        if not all(map(is_, real, returned.nest.tensors)):
            (output,) = Nest(real).build_call(returned.skeleton)[0]
        assert tracer.segment is not None
        tracer.settle(tracer.segment)
        self._needs.note(tracer.log)
        if ctx.criterion:
            output = ctx.criterion(lambda _: output, None)
        tensors, skeleton = tree.flatten(output)
        self.tape.outputs = numbers = tracer.next_numbers(len(tensors))
        tracer.segment.finish(dict(zip(numbers, tensors, strict=True)) if ctx.criterion else {})
        self._keep(tracer.segment)
        result = Activation.detached(tensors, skeleton)
        if ctx.criterion and ctx.training and not (stores_loss or ctx.criterion.waits):
            entry = self.tape[-1]
            self.tape.gradients[numbers[0]] = ctx.criterion.gradient(result.value())
            entry.saved = Finished(backward_now(entry.saved, Gradient([]), entry.member, ctx), [])
        return result

    # What forward does

    def operation(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(function, "__name__", "an operation")
        return self._outer(self._tracer.operation(name, args, kwargs), function)

    def _outer(self, operation: Operation, function: Callable[..., Any]) -> Any:
        if self._tracer.replaying:
            return self._tracer.replay(operation)
        return self._tracer.operate(operation, function, self._watching())

    def module_call(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        context = copy_context()
        result = self._module_call(module, args, kwargs, _set_in(context, self._outside))
        self._outside |= _set_in(copy_context(), context)  # not by forward, but as by a compiler
        return result

    def _module_call(self, module: nn.Module, args: Any, kwargs: dict[str, Any], variables: Variables) -> Any:
        host, tracer = self._host, self._tracer
        if module in host.others:
            function = module._compiled_call_impl or module._call_impl
            with self._attributes_followed(host.others[module], module):
                return self._outer(tracer.operation(host.others[module], args, kwargs, variables), function)
        if self._calls_made == len(host.calls) or (call := host.calls[self._calls_made]).module is not module:
            raise self._out_of_turn(f"calls {next(c.path for c in host.calls if c.module is module)}")
        self._calls_made += 1
        if extras.within_custom_function() or (
            torch._C._autograd._top_saved_tensors_default_hooks(True) != self._hooks
        ):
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
        """Around a call. A module that this stage holds too keeps its own attributes."""
        host, ctx = self._host, self._ctx
        if not self._tracer.replaying:
            if ctx.training and not ctx.audit:
                return nullcontext()
            watched = [*host.parents.items(), *module.named_modules(prefix=path)]
            stack = ExitStack()
            if ctx.audit or path not in host.assigned:
                stack.enter_context(attributes.variables_unchanged(host.parents.values(), path))
            stack.enter_context(attributes.noting(watched, host.assigned.setdefault(path, set()), self._undo))
            return stack
        for attribute in self._tracer.log.assigned.get(path, ()):
            owner = host.model.get_submodule(attribute[0])
            if not any(owner in member.layer.whole().modules() for member in self._members.values()):
                attributes.set_alarm(owner, attribute, self._undo)
        return nullcontext()

    def _out_of_turn(self, what: str) -> ConfigError:
        calls = self._host.calls
        due = f"where {calls[self._calls_made].path} is due" if self._calls_made < len(calls) else "again"
        return ConfigError(
            f"the model's forward {what} {due}; to be cut, it has to call each block once, in turn, as "
            "block(...), so switch off any layer drop, or name other blocks="
        )

    # The stage's own layers

    def _call(self, call: Call, operation: Operation, numbers: list[int]) -> Any:
        """Run the stage's layers among those that stand for the call, and return its result to forward."""
        tracer = self._tracer
        self._keep(tracer.close())
        for index in range(max(call.layers.start, self._start), call.layers.stop):
            if index == self._end:
                raise _Leave
            member = self._members[index]
            if isinstance(member.layer, Block):
                outcome, values = self._run_block(member, operation, numbers)
            elif isinstance(member.layer, Coupling):
                self._run_branch(member, call, operation, numbers)
                (outcome, specs), values = tracer.log.returned, []
            else:
                (outcome, specs), values = tracer.log.returned, [self._run_join(member)]

        following = call.layers.stop if call.ends_list else None
        segment = self._open(member.layer.name if following in (None, self._end) else None, following)
        handles = [tracer.receive(value, segment) for value in values]
        if not isinstance(member.layer, Block):
            tracer.log.hidden = tracer.next_numbers(1)[0]
            handles += [tracer.unmade(*spec) for spec in specs[len(values) :]]
        result = tracer.record(operation, outcome, handles)
        if following == self._end:
            raise _Leave
        return result

    def _run(self, member: Member, x: Activation, wired: Wired, side: Any = None) -> Activation:
        """Under the autocast and `no_grad` that forward may have put around the call."""
        ctx, autocast, recorded = self._ctx, Autocast.for_layers(self._ctx.device), len(self.tape)
        if side is not None or autocast != ctx.autocast or (ctx.training and not torch.is_grad_enabled()):
            training = ctx.training and torch.is_grad_enabled()
            ctx = replace(ctx, autocast=autocast, training=training, side=side or {}, local_side=frozenset())
            x.needs_grad = [needed and (training or ctx.dry) for needed in x.needs_grad]
        x = self._stage.run(member, x, ctx, self.tape)
        if len(self.tape) == recorded:
            self.tape.append(Entry(replace(member, recomputed=False), wired, [], None))
        else:
            wired.saved, self.tape[-1].saved = self.tape[-1].saved, wired
        return x

    def _run_block(self, member: Member, operation: Operation, numbers: list[int]) -> tuple[Any, list[Value]]:
        tracer, wired = self._tracer, Wired(self.tape.gradients, inputs=numbers)
        given = list(map(tracer.value, numbers))
        x = Activation([v.tensor for v in given], [v.needs_grad for v in given], operation.skeleton)
        output = self._run(member, x, wired)
        (outcome, wrote), values = output.skeleton, list(map(Value, output.tensors, output.needs_grad))
        wired.outputs = tracer.next_numbers(len(values) - wrote) + numbers[:wrote]
        if wrote:
            tracer.overwrite(numbers[0], values.pop(), operation.name)
        return outcome, values

    def _run_branch(self, member: Member, call: Call, operation: Operation, numbers: list[int]) -> None:
        tracer, layer, wired = self._tracer, member.layer, Wired(self.tape.gradients)
        if isinstance(layer, FirstCoupling):
            hidden, wired.inputs = tracer.value(numbers[0]), numbers[:1]
            self._streams = Activation([hidden.tensor], [hidden.needs_grad], tree.flatten(hidden.tensor)[1])
        elif isinstance(layer, Residual) and numbers[:1] != [tracer.log.hidden]:
            raise ConfigError(BETWEEN_REVERSIBLE_BLOCKS)
        assert self._streams is not None
        tensors = []
        for number in numbers[1:]:
            tensor, needs_grad = tracer.value(number)
            if needs_grad:
                tensor = wired.leaves[number] = tensor.detach().requires_grad_()
            tensors.append(tensor)
        if self._ctx.audit:
            self._ctx.audit.accounted.update(wired.leaves.values())
        x, self._streams = self._streams, None
        if isinstance(layer, Residual):
            further = FurtherArguments(operation.skeleton, tensors)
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

    def _open(self, name: str | None, outer: int | None) -> Segment:
        """The segment after a call belongs to that call's layer, or with no `name` to the layer `outer`."""
        if name is None:
            assert outer is not None
            return self._begin_outer(outer)
        segment = self._tracer.segment = Segment(name)
        extras.current.site = self._ctx.site(segment.graph)
        return segment

    def _begin_outer(self, index: int) -> Segment:
        ctx, member = self._ctx, self._members[index]
        for generator in ctx.generators:
            generator.manual_seed(ctx.seed(index, 0))
        if index == self._last and ctx.criterion:
            self._watching = ctx.criterion.watching
        self.tape.append(Entry(member, Wired(self.tape.gradients), [], None))
        return self._open(member.layer.name, None)

    def _keep(self, segment: Segment | None) -> None:
        """Give a finished segment to the layer that it belongs to."""
        if segment and (segment.outputs or segment.graph.losses):
            wired = self.tape[-1].saved
            assert isinstance(wired, Wired)
            wired.segment = segment
            if self._ctx.audit:
                self._ctx.audit.note(segment.name, segment.graph, segment.first_node)
