"""Writes the tidy table `fit`: what the planner predicts for models of real sizes on devices of 80 GB.

Nothing is trained or timed. The layers run on this machine's CPU, without their arithmetic. The assumptions
are the same for all methods:

- Weights, gradients and AdamW's two moments are fp32, and the passes run under bf16 autocast. So the ordinary
  model's stream is one fp32 tensor, and the reversible model's two streams are int32.
- AdamW's step needs one more copy of the weights, as torch's default one does, once the passes are over.
- Each replica keeps the whole optimizer state of its ranks. Nothing is sharded, and no tensor is split.
- The schedule is 1F1B, with a full pipeline. A Llama's microbatch is one sequence.
- Every block's MLP runs in tiles, even under `store`, and a Llama's head runs in chunks.
- Each method gets its own cut, within the limits that `revpipe/experiments/headroom.py` gives for all.
- A device may offload 256 GB, an eighth of a host that has about 2 TB. The time for that is not judged.
- All 80 GB can be used. The CUDA context, NCCL's buffers and fragments would come on top.

`reverse` runs the reversible model, and the other methods run its ordinary twin.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch

from revpipe import models, results
from revpipe.experiments.headroom import Cut, Cuts, Device, Prediction
from revpipe.experiments.workloads import Measured, Workload
from revpipe.files import write_atomically

METHODS = ("store", "checkpoint", "nested", "offload", "reverse")
DEVICE = Device(memory=80 * 10**9, host=256 * 10**9)


class Case(NamedTuple):
    """A model, and the sizes of microbatch that are asked about."""

    workload: Workload
    usual: int
    tried: range
    ranks: dict[int, int]  # of a pipeline, by the number of devices. The rest are replicas


def _llama(name: str, measured: tuple[int, ...], ranks: dict[int, int]) -> Case:
    workload = Workload(models.architecture(name), classes=128256, sizes=measured)
    return Case(workload, usual=8192, tried=range(min(measured), 2**20 + 1, 1024), ranks=ranks)


# On 512 devices the ranks are the largest power of two that is no more than the blocks. On 64 they are half
# as many, and on 8 a quarter, or else all 8. Measuring takes time in proportion to the size, so the largest
# size that is measured is only so large that memory grows in a straight line from there on.
CASES = {
    "vit-l": Case(
        Workload(models.architecture("vit-l"), 1000, sizes=(64, 256), image=(3, 224, 224)),
        usual=64,
        tried=range(64, 2**13 + 1, 8),
        ranks={8: 4, 64: 8, 512: 16},
    ),
    "llama-8b": _llama("llama-8b", (8192, 65536), {8: 8, 64: 16, 512: 32}),
    "llama-70b": _llama("llama-70b", (1024, 8192, 16384), {8: 8, 64: 32, 512: 64}),
}


def _spelt(cut: Cut) -> str:
    return " ".join(map(str, cut))


def _figures(prediction: Prediction, case: Case, device: Device) -> dict[str, Any]:
    usual_cut = prediction.leanest(case.usual, Device(device.memory))
    held = prediction.held(case.usual, usual_cut)
    fullest = max(held)
    largest, cut = prediction.largest(case.tried, device, usual_cut)
    limit = "sizes tried"
    if max(own.state for own in held) > device.memory:
        limit = "state"
    elif largest < case.tried[-1]:
        beyond = prediction.held(largest + case.tried.step if largest else case.tried[0], cut)
        limit = "device" if max(beyond).total > device.memory else "host"
    return {
        "usual_size": case.usual,
        "usual_cut": _spelt(usual_cut),
        "total_bytes": fullest.total,
        "state_bytes": fullest.state,
        "activation_bytes": fullest.activations,
        "offloaded_bytes": max(own.on_host for own in held),
        "largest_size": largest,
        "largest_cut": _spelt(cut),
        "limited_by": limit,
    }


def rows(name: str, case: Case, device: Device = DEVICE) -> Iterator[dict[str, Any]]:
    """Yield a row for each number of devices and each method."""
    ordinary, reversible = Measured(case.workload, reversible=False), Measured(case.workload, reversible=True)
    for devices, ranks in case.ranks.items():
        cuts, replicas = Cuts.of(ordinary, ranks), devices // ranks
        for method in METHODS:
            measured = reversible if method == "reverse" else ordinary
            yield {
                "run": f"fit-{name}-{devices}-{method}",
                "group": "fit",
                "method": method,
                "swept": "{}",
                "hardware": f"predicted for devices of {device.memory / 1e9:g} GB",
                "model": name,
                "parameters": sum(own.numel() for own in measured.model.module.parameters()),
                "devices": devices,
                "ranks": ranks,
                "replicas": replicas,
                "device_bytes": int(device.memory),
                "host_bytes": int(device.host),
                "unit": "images" if case.workload.image else "tokens",
                **_figures(Prediction(measured, method, cuts, replicas), case, device),
            }


def write(out: Path, found: list[dict[str, Any]]) -> None:
    frame = pd.DataFrame(found)
    frame.insert(0, "format_version", results.FORMAT_VERSION)
    write_atomically(out, results.as_text(frame).to_csv(index=False))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("out", type=Path, help="such as results/quick/fit.csv")
    out = parser.parse_args().out
    torch.set_num_threads(1)  # there is no arithmetic to share
    write(out, [row for name, case in CASES.items() for row in rows(name, case)])


if __name__ == "__main__":
    main()
