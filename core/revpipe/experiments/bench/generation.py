"""How fast `pipe.generate` is beside the model's own `generate` in one process, and what a token sends."""

import time
from collections.abc import Callable
from copy import deepcopy
from statistics import median
from typing import Any

import torch
from torch import Tensor

from revpipe.distributed.mesh import Mesh
from revpipe.experiments.bench import llamas
from revpipe.experiments.bench.language import PRETRAINED
from revpipe.experiments.bench.scripts import Table, on_each_rank
from revpipe.pipeline import Pipeline
from revpipe.reversing import make_reversible

ROUNDS, _NEW_TOKENS = 3, 24
_SIZES = ((1, 32), (1, 512), (8, 32))  # the prompts' number and length


class _Clock:
    """It is a streamer that notes when each token comes, and what `count` says then."""

    def __init__(self, count: Callable[[], int]) -> None:
        self._count, self.marks = count, list[tuple[float, int]]()

    def put(self, tokens: Tensor) -> None:
        self.marks.append((time.perf_counter(), self._count()))

    def end(self) -> None:
        del self.marks[0]  # the prompt's


def _each_token(generate: Callable[..., Any], prompts: Tensor, count: Callable[[], int]) -> tuple[Any, ...]:
    """Return the tokens, and for each after the first, its seconds and by how much `count` rose."""
    clock, lengths = _Clock(count), dict.fromkeys(("min_new_tokens", "max_new_tokens"), _NEW_TOKENS)
    tokens = generate(prompts, use_cache=True, do_sample=False, pad_token_id=0, streamer=clock, **lengths)
    first, last = (clock.marks[0], clock.marks[-1]) if clock.marks else ((0, 0), (0, 0))
    return tokens, *((end - start) / (_NEW_TOKENS - 1) for start, end in zip(first, last, strict=True))


def _row(mesh: Mesh, pipe: Pipeline, whole: Any, prompts: Tensor, rounds: int) -> dict[str, str]:
    """The contestants take turns. The other ranks wait while rank 0 runs the whole model."""
    times: dict[str, list[float]] = {"Pipeline": [], "One process": [], "With all ranks' threads": []}
    for _ in range(rounds):
        tokens, seconds, sent = _each_token(pipe.generate, prompts, lambda: pipe.bytes_sent)
        times["Pipeline"].append(seconds)
        for name, threads in zip(list(times)[1:], (1, mesh.world), strict=True):
            if mesh.rank == 0:
                torch.set_num_threads(threads)
                expected, seconds, _ = _each_token(whole.generate, prompts, int)
                times[name].append(seconds)
                torch.set_num_threads(1)
        mesh.gather(None)
    if mesh.rank:
        return {}
    return {
        "Prompts": f"{len(prompts)} of {prompts.shape[1]}",
        **{f"{name}, tokens/s": f"{len(prompts) / median(own):.1f}" for name, own in times.items()},
        "KiB from stage 0 for each token": f"{sent / len(prompts) / 1024:.1f}",
        "Same tokens": "yes" if tokens.equal(expected) else "no",
    }


def table(mesh: Mesh, rounds: int, scale: float) -> Table:
    from transformers import AutoModelForCausalLM

    models = {
        "SmolLM2-135M": AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float32),
        "Llama 16 × 64, reversible": make_reversible(llamas.llama(16)),
    }
    rows, generator = [], torch.Generator().manual_seed(0)
    for name, model in models.items():
        whole = deepcopy(model).eval().to(mesh.device) if mesh.rank == 0 else None
        pipe = Pipeline(model, loss_fn=lambda output, _: output.loss, num_microbatches=1, device=mesh.device)
        for number, length in _SIZES:
            prompts = torch.randint(3, llamas.WORDS, (number, round(length * scale)), generator=generator)
            rows.append({"Model": name, **_row(mesh, pipe, whole, prompts.to(mesh.device), rounds)})
    return rows


if __name__ == "__main__":
    on_each_rank(table)
