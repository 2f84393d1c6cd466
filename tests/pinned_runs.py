"""Seeded runs whose bits no change may move, nor raise their peaks of memory.

Usage: pinned_runs.py OUT, alone or under torchrun.

Besides the memory meter only released names are used, so the script runs on any release.
Kernels differ between processors, so digests are compared on one machine and never stored.
"""

import hashlib
import itertools
import json
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import revpipe
from revpipe import ChunkedCrossEntropy, Pipeline, ReversibleBlock, ReversibleSequence, models
from revpipe.measure.memory import peak_bytes

MODES = ("store", "checkpoint", "reverse")
TOKENS = torch.randint(13, (6, 5), generator=torch.Generator().manual_seed(0))
IMAGES = torch.randn(6, 1, 8, 8, generator=torch.Generator().manual_seed(0))


def built(name, shape, **changes):
    sizes = {"depth": 3, "width": 8, "heads": 2, "dropout": 0.1, "drop_path": 0.2}
    return models.build(models.architecture(name, **sizes, **changes), shape, 13)


def language(name="revgpt-tiny", dtype=torch.float32, **changes):
    """The embedding is tied to the head."""
    return built(name, (5,), **changes).to(dtype), TOKENS, TOKENS.roll(1), {}


def convolutions():
    return built("revnet-tiny", (1, 8, 8)), IMAGES, TOKENS[:, 0], {}


class Gated(nn.Linear):
    def forward(self, x, gate):
        return super().forward(x.relu_()) * gate


def gated():
    """A side input with a gradient, chunks of the tokens, a frozen branch, and two sequences in a row."""

    def sequence(width):
        blocks = [
            ReversibleBlock(Gated(width, width), nn.Linear(width, width), chunks=(1, n), chunk_dim=1)
            for n in (1, 2)
        ]
        return ReversibleSequence(blocks)

    model = nn.Sequential(nn.Embedding(13, 4), sequence(4), sequence(8), nn.Linear(16, 13))
    model[0].requires_grad_(False)
    model[1][0].f.requires_grad_(False)
    return model, TOKENS, TOKENS.roll(1), {"gate": torch.rand(6, 5, 1, requires_grad=True)}


CASES = {
    **{
        stream: lambda stream=stream: language(stream=stream)
        for stream in ("exact", "fp64", "fp32", "bf16", "fp16")
    },
    "ordinary": lambda: language("gpt-tiny"),
    "chunks": lambda: language(branch_chunks=2, fraction_bits=12),
    "bf16 weights": lambda: language(dtype=torch.bfloat16),
    "fp64 weights": lambda: language(dtype=torch.float64),
    "BatchNorm": convolutions,
    "side inputs": gated,
}
PRECISIONS = {"exact": (None, torch.bfloat16, torch.float16), "bf16 weights": (None,)}


def digest(named):
    found = hashlib.sha256()
    for name, tensor in named:
        values = None if tensor is None else tensor.detach().double().numpy().tobytes()
        found.update(repr((name, values)).encode())
    return found.hexdigest()[:16]


def train(case, mode, precision, schedule):
    """Two steps. Without a schedule the model runs as an ordinary module."""
    torch.manual_seed(0)
    model, inputs, targets, side = CASES[case]()
    loss_fn = F.cross_entropy if case == "BatchNorm" else ChunkedCrossEntropy(tokens=4)
    owner, record = model, []
    if schedule:
        options = {"schedule": schedule, "activations": mode, "partition": "even"}
        owner = Pipeline(model, loss_fn=loss_fn, num_microbatches=3, **options)
    for sequence in (module for module in model.modules() if isinstance(module, ReversibleSequence)):
        sequence.activations = mode
    optimizer = torch.optim.SGD(owner.parameters(), 0.1)
    for _ in range(2):
        with torch.autocast("cpu", precision, precision is not None):
            if schedule:
                loss = owner.step(inputs, targets, **side)
            else:
                x = inputs
                for layer in model:
                    x = layer(x, **side) if isinstance(layer, ReversibleSequence) else layer(x)
                loss = loss_fn(x, targets)
        if not schedule:
            loss.backward()
        grads = [(name, tensor.grad) for name, tensor in (*owner.named_parameters(), *side.items())]
        record += [loss.item().hex(), digest(grads), digest(owner.named_buffers())]
        optimizer.step()
        optimizer.zero_grad()
    return record


def peak(name, chunks, mode, precision, schedule):
    """Of a step in which a stream is 16 KiB, with default settings."""
    model = models.build(models.architecture(name, depth=4, width=16, branch_chunks=chunks), (16,), 13)
    tokens, loss_fn = torch.zeros(48, 16, dtype=torch.long), ChunkedCrossEntropy()
    model.body.activations = mode
    if schedule:
        pipe = Pipeline(model, loss_fn=loss_fn, num_microbatches=3, schedule=schedule, activations=mode)

    def step():
        with torch.autocast("cpu", precision, precision is not None):
            loss = pipe.step(tokens, tokens) if schedule else loss_fn(model(tokens[:16]), tokens[:16])
        if not schedule:
            loss.backward()

    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    return peak_bytes(torch.device("cpu"), step)


def main(out):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", revpipe.DriftWarning)
    revpipe.init_distributed("cpu")
    schedules = ("1f1b", "zb-v") if dist.is_initialized() else (None, "gpipe")
    records = {
        f"{case}, {mode}, {precision}, {schedule}": train(case, mode, precision, schedule)
        for (case, mode), schedule in zip(itertools.product(CASES, MODES), itertools.cycle(schedules))
        for precision in PRECISIONS.get(case, (None, torch.bfloat16))
    }
    kinds = (("gpt-tiny", 1), ("revgpt-tiny", 1), ("revgpt-tiny", 4))
    peaks = {
        repr(case): peak(*case[0], *case[1:])
        for case in itertools.product(kinds, MODES, (None, torch.bfloat16), schedules)
    }
    rank = dist.get_rank() if dist.is_initialized() else 0
    Path(f"{out}.{rank}").write_text(
        json.dumps({"source": revpipe.__file__, "runs": records, "peaks": peaks}, indent=1)
    )


if __name__ == "__main__":
    main(sys.argv[1])
