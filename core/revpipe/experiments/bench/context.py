"""The longest context that each way of training fits into one total memory, and its speed there.

The total is the fullest rank's weights, gradients, state of a fused AdamW, and measured peak in a step.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch

from revpipe.distributed.mesh import Mesh
from revpipe.experiments.bench import llamas
from revpipe.experiments.bench.llamas import Trainer
from revpipe.experiments.bench.scripts import Table, on_each_rank
from revpipe.measure.longest import longest_context
from revpipe.measure.memory import peak_bytes
from revpipe.measure.timing import seconds
from revpipe.reversing import make_reversible

ROUNDS, DEPTH, TOTAL = 1, 24, 128 * 2**20
_CHUNK = 32  # positions of a peer's loss. With 64 it would fit less
_COMMON = 512  # a context at which most fit
_TILED = ("mlp", "input_layernorm", "post_attention_layernorm")  # what the planner finds in a Llama


def _contestants(device: torch.device) -> Iterator[tuple[str, Callable[[], Trainer]]]:
    model = partial(llamas.llama, DEPTH, tied=True)

    def ours(policy: str, tiled: bool) -> Trainer:
        def made() -> torch.nn.Module:
            return make_reversible(model()) if policy == "reverse" else model()  # type: ignore[no-any-return]

        trainer = llamas.ours(made(), device, activations=policy, partition="even")
        if not tiled:
            return trainer
        assert trainer.pipe
        paths = tuple(f"model.layers.{block}.{name}" for block in range(DEPTH) for name in _TILED)
        return llamas.ours(made(), device, plan=replace(trainer.pipe.plan, tiled=paths))

    yield "transformers, checkpointed", lambda: llamas.transformers_loop(model(), device, None)
    yield "the same, loss chunked by hand", lambda: llamas.transformers_loop(model(), device, _CHUNK)
    for policy in ("checkpoint", "nested"):
        name = f"torch's pipeline, {policy}, loss chunked by hand"
        yield name, partial(lambda own: llamas.torch_pipeline(model(), device, own, _CHUNK), policy)
    leaner = ("nested", "reverse")
    for policy in ("store", "selective", "checkpoint", *leaner):
        yield f"revpipe, {policy}", partial(ours, policy, False)
    for policy in leaner:
        yield f"revpipe, {policy}, in tiles", partial(ours, policy, True)


def _row(mesh: Mesh, name: str, trainer: Trainer, rounds: int, scale: float) -> dict[str, str]:
    optimizer = torch.optim.AdamW([{"params": trainer.parameters}], fused=True)
    state = 4 * sum(parameter.nbytes for parameter in trainer.parameters)

    def step(batch: llamas.Batch) -> None:
        trainer.step(batch)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)

    def total_at(tokens: int) -> int:
        return max(mesh.gather(state + peak_bytes(mesh.device, partial(step, llamas.batch(tokens)))))

    def speed(tokens: int, rounds: int) -> str:
        work = partial(step, llamas.batch(tokens))
        best = min(max(mesh.gather(seconds(mesh.device, work))) for _ in range(rounds))
        return f"{mesh.world * tokens / best:,.0f}"

    step(llamas.batch(8))
    fullest = max(mesh.gather(state))
    longest = longest_context(total_at, round(fullest + scale * (TOTAL - fullest)))
    return {
        "Trained with": name,
        "State, MiB": f"{fullest / 2**20:.0f}",
        "Longest context": f"{longest[0]:,}" if longest else "none",
        "Total there, MiB": f"{longest[1] / 2**20:.1f}" if longest else "",
        "Tokens a second there": speed(longest[0], rounds) if longest else "",
        f"At {_COMMON} tokens": speed(_COMMON, 4 * rounds),
    }


def table(mesh: Mesh, rounds: int, scale: float) -> Table:
    return [_row(mesh, name, make(), rounds, scale) for name, make in _contestants(mesh.device)]


if __name__ == "__main__":
    on_each_rank(table)
