"""The check's cases, the most important first, and the sizes of their models."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from revpipe.choices import ACTIVATIONS

MOST_RANKS = 8
PARTS = ("bits", "memory", "speed", "one-gpu", "nccl")
BASELINE = "torch checkpoint"  # speeds are given relative to this
PASSED, FAILED, MEASURED, SKIPPED, NOT_RUN = "passed", "FAILED", "measured", "skipped", "NOT RUN"


class Sizes(NamedTuple):
    """These are the sizes of the transformers whose bits and memory are checked."""

    blocks: int  # on each rank
    width: int
    heads: int
    context: int
    microbatch: int
    shrunk: bool  # and so the timed model does not fill the GPU either


FULL = Sizes(blocks=4, width=512, heads=8, context=1024, microbatch=4, shrunk=False)
SHRUNK = Sizes(blocks=1, width=16, heads=2, context=8, microbatch=2, shrunk=True)


@dataclass(frozen=True)
class Case:
    question: str  # the module that answers it
    title: str
    ranks: int
    function: str  # of that module, which is called with the mesh, the sizes and the arguments
    arguments: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Result:
    verdict: str
    finding: str
    figures: dict[str, Any] = field(default_factory=dict)
    detail: str = ""  # a traceback, or the end of a log


def cases(gpus: int, only: Collection[str] = ()) -> list[Case]:
    """`only` has some of PARTS. The case that describes the machine is always there."""
    found = [Case("machine", "the stream's fused kernels", 1, "describe"), *_on(1)]
    if gpus > 1:
        ranks = min(gpus, MOST_RANKS)
        found += [Case("machine", "NCCL's links", ranks, "links"), *_on(ranks)]
    first, *others = found
    return [
        first,
        *(case for case in others if {case.question, "nccl" if case.ranks > 1 else "one-gpu"} >= {*only}),
    ]


def _on(ranks: int) -> list[Case]:
    bits: list[tuple[Any, ...]] = [
        ("store's bits, in bf16", "same_bits", ("bf16",)),
        ("store's bits, in fp32", "same_bits", ("fp32",)),
        ("with torch's default kernels, in bf16", "default_kernels"),
        ("against plain autograd, in fp32", "against_autograd"),
        ("a Hugging Face Llama against its own forward", "against_transformers", (256, "checkpoint")),
        ("the same with 32,768 words, offloaded", "against_transformers", (2**15, "offload")),
        ("store's bits in a reversible Llama, in bf16", "reversible_llama"),
    ]
    if ranks == 1:
        # It comes first, because torch chooses its attention anew when a process first uses one.
        bits.insert(0, ("a transformer outside a pipeline, in bf16", "lone_transformer"))
        bits.append(("store's bits outside a pipeline, with cudnn.benchmark", "lone_sequence"))
    memory: list[tuple[Any, ...]] = [
        ("flat in depth", "flat_in_depth"),
        ("offload flat in depth", "offloaded"),
    ]
    memory += [(f"{policy} as predicted", "as_predicted", (policy,)) for policy in ACTIVATIONS]
    memory.append(("auto within its budget", "within_budget"))
    contestants = [
        ("revpipe", "reverse"),
        ("torch", "checkpoint"),
        ("torch", "offloaded"),
        ("torch", "store"),
    ]
    contestants += [("revpipe", policy) for policy in ACTIVATIONS if policy != "reverse"]
    speed = [(" ".join(contestant), "timed", contestant) for contestant in contestants]
    questions = {"bits": bits, "memory": memory, "speed": speed}
    return [Case(name, title, ranks, *call) for name, own in questions.items() for title, *call in own]
