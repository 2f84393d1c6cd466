"""A model with large streams and little arithmetic, and its peak of memory in a step."""

import torch
from torch import nn

from reference import pipeline
from revpipe import ReversibleBlock, ReversibleSequence
from revpipe.measure.memory import peak_bytes
from revpipe.measure.resident import peak_rss_bytes

CPU, ROWS, WIDTH = torch.device("cpu"), 8192, 8  # a stream of 256 KiB


def model(blocks, chunks=1):
    def branch():
        return nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.ReLU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    torch.manual_seed(0)
    body = ReversibleSequence(ReversibleBlock(branch(), branch(), chunks=chunks) for _ in range(blocks))
    return nn.Sequential(nn.Linear(2, WIDTH), body, nn.Linear(2 * WIDTH, 2))


def peaks(blocks, microbatches, schedule=("1f1b", 1), mode="reverse", chunks=1, rows=ROWS, rss=False):
    pipe = pipeline(model(blocks, chunks), microbatches, schedule, activations=mode)
    x, y = torch.randn(microbatches * rows, 2), torch.zeros(microbatches * rows, dtype=torch.long)
    for parameter in pipe.parameters():
        parameter.grad = torch.zeros_like(parameter)
    ours = peak_bytes(CPU, lambda: pipe.step(x, y))
    return (ours, peak_rss_bytes(lambda: pipe.step(x, y))) if rss else ours
