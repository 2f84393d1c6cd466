"""What reversal adds to a branch's own work: the stream's traffic with memory, and the host's time.

Both are for a branch's forward and reverse together, in a pipeline of one rank. They are differences between
a deep and a shallow model, divided by the added branches, so the model's two ends and the step's own cost
cancel. The bare module makes the same passes with nothing around them: forward, forward again, and backward.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from revpipe import _torch, tree
from revpipe._torch import TorchDispatchMode
from revpipe.distributed.launch import init_distributed
from revpipe.experiments.markdown import table
from revpipe.experiments.provenance import hardware
from revpipe.files import write_atomically, write_json
from revpipe.measure.timing import seconds
from revpipe.models import architecture
from revpipe.models.blocks import transformer
from revpipe.pipeline import Pipeline
from revpipe.streams.kernels import backend, eager

ROUNDS = 200
_DEPTHS = (2, 10)  # blocks
_ADDED_BRANCHES = 2 * (_DEPTHS[1] - _DEPTHS[0])
_LARGE, _TINY = (4, 128, 64), (1, 2, 8)  # batch, tokens, width. On the second, arithmetic takes no time.


class _Traffic(TorchDispatchMode):
    """It adds up the bytes of the tensors that each operator reads and writes."""

    bytes = 0

    def add(self, *groups: Any) -> None:
        for group in groups:
            self.bytes += sum({id(tensor): tensor.nbytes for tensor in tree.tensors_in(group)}.values())

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        name = operator.overloadpacket.__name__
        if not operator.is_view and "empty" not in name and operator is not _torch.UNDECLARED_VIEW:
            self.add(args[1:] if name == "copy_" else args, result)
        return result

    @contextmanager
    def with_fused_kernels(self, device: torch.device) -> Iterator[None]:
        """They are no operators of torch's. Each touches each of its tensors once, or in place twice."""

        def counted(kernel: Callable[..., Any], *arguments: Any) -> Any:
            result = kernel(*arguments)
            state, *others = arguments
            in_place = any(other is True or other is state for other in others)  # a subtraction, or a sum
            self.add(arguments, result, state if in_place else None)
            return result

        kernels = backend(device.type)
        with ExitStack() as stack:
            if kernels is not eager:
                for name in ("couple", "add_and_cast"):
                    stack.enter_context(patch.object(kernels, name, partial(counted, getattr(kernels, name))))
            yield


def _passes(
    depth: int, shape: tuple[int, ...], device: torch.device, bf16: bool
) -> dict[str, Callable[[], Any]]:
    """Return a step of the pipeline, and the same passes of the bare branches."""
    body: Any = transformer(architecture("revvit-tiny", depth=depth, width=shape[-1], heads=2), causal=False)
    pipe = Pipeline(nn.Sequential(body), loss_fn=lambda y, _: y.mean(), num_microbatches=1, device=device)
    x = torch.randn(shape, device=device, requires_grad=True)
    grad = torch.randn_like(x, dtype=torch.bfloat16 if bf16 else None)
    branches = [branch for block in body for branch in (block.f, block.g)]
    autocast = torch.autocast(device.type, torch.bfloat16, bf16, cache_enabled=False)

    def bare() -> None:
        with autocast:
            for branch in branches:
                branch(x)
            outputs = [branch(x.detach().requires_grad_()) for branch in branches]
        for output in outputs:
            output.backward(grad)

    def reverse() -> Tensor:
        with autocast:
            return pipe.step(x, x)

    for work in (reverse, bare):  # so that every later pass adds to the gradients, and nothing is compiled
        work()
    return {"reverse": reverse, "bare": bare}


def stream_bytes(device: torch.device, bf16: bool) -> float:
    """Return the bytes that reversal reads and writes for each element of a stream."""
    moved = {}
    for depth in _DEPTHS:
        for name, work in _passes(depth, _LARGE, device, bf16).items():
            traffic = _Traffic()
            with traffic.with_fused_kernels(device), traffic:
                work()
            moved[depth, name] = traffic.bytes
    shallow, deep = (moved[depth, "reverse"] - moved[depth, "bare"] for depth in _DEPTHS)
    return (deep - shallow) / _ADDED_BRANCHES / torch.Size(_LARGE).numel()


def host_seconds(device: torch.device, bf16: bool, rounds: int) -> dict[str, float]:
    """Return the host's seconds for one branch, as medians over rounds in which all take turns.

    The model that runs first also brings a step's code back into the processor's caches. That would not
    cancel, so each round has both orders.
    """
    shallow, deep = (_passes(depth, _TINY, device, bf16) for depth in _DEPTHS)
    times: dict[str, list[float]] = {name: [] for name in deep}
    for _ in range(rounds):
        ahead = {name: seconds(device, deep[name]) - seconds(device, shallow[name]) for name in deep}
        behind = {name: seconds(device, shallow[name]) - seconds(device, deep[name]) for name in deep}
        for name, own in times.items():
            own.append((ahead[name] - behind[name]) / 2)
    return {name: median(own) / _ADDED_BRANCHES for name, own in times.items()}


def run(device_name: str, rounds: int, out: Path) -> None:
    device = init_distributed(device_name)
    torch.set_num_threads(1)
    scores = {
        precision: {"stream_bytes": stream_bytes(device, bf16), **host_seconds(device, bf16, rounds)}
        for precision, bf16 in (("fp32", False), ("bf16", True))
    }
    rows = [
        {
            "Precision": precision,
            "Stream bytes an element": f"{score['stream_bytes']:.1f}",
            "Host µs a branch": f"{score['reverse'] * 1e6:.0f}",
            "Bare module µs": f"{score['bare'] * 1e6:.0f}",
            "Ratio": f"{score['reverse'] / score['bare']:.2f}",
        }
        for precision, score in scores.items()
    ]
    kernels = "torch's operators" if backend(device.type) is eager else "fused kernels"
    heading = f"{kernels.capitalize()} on {hardware(device)['device_name']}, torch {torch.__version__}."
    text = "\n".join(["### overhead", "", heading, "", *table(rows), ""])
    out.mkdir(parents=True, exist_ok=True)
    write_atomically(out / "overhead.md", text)
    write_json(out / "overhead.json", {"format_version": 1, "scores": scores})
    print(text, flush=True)
