"""What a real vocabulary and a mask cost: memory, time and traffic on Hugging Face language models."""

from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import Any

import torch

from revpipe.distributed.mesh import Mesh
from revpipe.experiments.bench import llamas
from revpipe.experiments.bench.llamas import Batch, Trainer
from revpipe.experiments.bench.scripts import Table, on_each_rank
from revpipe.measure.memory import peak_bytes
from revpipe.measure.timing import seconds
from revpipe.reversing import make_reversible

ROUNDS, PRETRAINED = 3, "HuggingFaceTB/SmolLM2-135M"
_MIB = 2**20


def _adapted(blank: bool) -> tuple[Any, str]:
    from huggingface_hub import snapshot_download
    from peft import LoraConfig, get_peft_model
    from transformers import AutoConfig, AutoModelForCausalLM

    folder = snapshot_download(PRETRAINED, allow_patterns=["*.json", "*.safetensors"])
    if blank:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.float32)
    else:
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    adapter = LoraConfig(task_type="CAUSAL_LM", r=8, target_modules=["q_proj", "v_proj"])
    return get_peft_model(model, adapter), folder


def _row(mesh: Mesh, names: tuple[str, str], trainer: Trainer, batch: Batch, rounds: int) -> dict[str, str]:
    """The first step makes the gradients, so that the second's peak is that of the activations."""
    step, pipe = partial(trainer.step, batch), trainer.pipe
    loss = mesh.gather(step())[0]
    sent = pipe.bytes_sent if pipe else 0
    peak = max(mesh.gather(peak_bytes(mesh.device, step)))
    sent = sum(mesh.gather(pipe.bytes_sent - sent)) if pipe else 0
    times = [max(mesh.gather(seconds(mesh.device, step))) for _ in range(rounds)]
    return {
        "Model": names[0],
        "Tokens": f"{batch['input_ids'].shape[1]:,}",
        "Trained with": names[1] + (", in tiles" if pipe and pipe.plan.tiled else ""),
        "Peak MiB": f"{peak / _MIB:.1f}",
        "MiB sent": f"{sent / _MIB:.2f}" if sent else "",
        "s a step": f"{median(times):.3g}",
        "Loss": f"{loss:.5f}",
    }


def _cases(
    device: torch.device, scale: float
) -> Iterator[tuple[tuple[str, str], Callable[[], Trainer], Batch]]:
    def tokens(number: int) -> Batch:
        return llamas.batch(round(number * scale))

    def ours_adapted() -> Trainer:
        model, folder = _adapted(blank=True)
        return llamas.ours(model, device, weights=folder)

    def reversible(**options: Any) -> Trainer:
        return llamas.ours(make_reversible(llamas.llama(16)), device, **options)

    name, short = "SmolLM2-135M, LoRA", tokens(512)
    for how, chunk in (("transformers", None), ("transformers, loss chunked by hand", 64)):
        yield (name, how), partial(llamas.transformers_loop, _adapted(blank=False)[0], device, chunk), short
    yield (name, "revpipe"), ours_adapted, short

    name, long = "Llama 16 × 64, reversible", tokens(8192)
    for batch in (tokens(4096), long):
        yield (name, "revpipe"), reversible, batch
    options = {"memory_budget": "48MiB", "sample": (long, None)}
    yield (name, "revpipe within 48 MiB"), partial(reversible, **options), long

    full = tokens(2048)  # the even cut gives the last rank blocks, so that it needs the mask
    positions = torch.arange(full["input_ids"].shape[1]).expand_as(full["input_ids"])
    is_real = positions < positions.shape[1] - 5
    padded = full | {"attention_mask": is_real.long(), "labels": full["labels"].where(is_real, -100)}
    for how, batch in (
        ("full", full),
        ("padded", padded),
        ("packed", full | {"position_ids": positions % 300}),
    ):
        yield (
            ("Llama 16 × 64", f"revpipe, a {how} batch"),
            lambda: llamas.ours(llamas.llama(16), device, partition="even"),
            batch,
        )


def table(mesh: Mesh, rounds: int, scale: float) -> Table:
    return [_row(mesh, names, make(), batch, rounds) for names, make, batch in _cases(mesh.device, scale)]


if __name__ == "__main__":
    on_each_rank(table)
