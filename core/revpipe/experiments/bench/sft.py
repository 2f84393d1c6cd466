"""The memory and time of a step of TRL's SFTTrainer with LoRA, on a pipeline and in one process."""

import os
import tempfile
from functools import partial
from statistics import median
from typing import Any

from revpipe.distributed.mesh import Mesh
from revpipe.experiments.bench import llamas
from revpipe.experiments.bench.scripts import Table, on_each_rank
from revpipe.measure.memory import peak_bytes
from revpipe.measure.timing import seconds

ROUNDS, _NAME, _TOKENS = 3, "HuggingFaceTB/SmolLM2-135M-Instruct", 512


def _steps(mesh: Mesh, is_pipelined: bool, accumulation: int, rounds: int, tokens: int) -> list[float]:
    """Return the second step's peak, the median of the later steps' seconds, and the last loss."""
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import PrinterCallback
    from trl import SFTConfig, SFTTrainer

    from revpipe.trainer.process import join_as_one_process
    from revpipe.trainer.subclass import pipelined

    sizes = {"per_device_train_batch_size": mesh.world // accumulation, "max_steps": rounds + 2}
    settings: dict[str, Any] = {**sizes, "gradient_accumulation_steps": accumulation, "logging_steps": 1}
    data = Dataset.from_dict({"input_ids": llamas.batch(tokens)["input_ids"].tolist()})
    with tempfile.TemporaryDirectory() as folder:
        args = SFTConfig(folder, use_cpu=True, bf16=False, save_strategy="no", disable_tqdm=True, **settings)
        if not is_pipelined:
            join_as_one_process(args)
        lora = LoraConfig(task_type="CAUSAL_LM", r=8, target_modules=["q_proj", "v_proj"])
        kind = pipelined(SFTTrainer) if is_pipelined else SFTTrainer
        trainer: Any = kind(_NAME, args, train_dataset=data, peft_config=lora)
        trainer.remove_callback(PrinterCallback)
        step, found = trainer.training_step, [list[float]() for _ in range(rounds + 2)]

        def measured(*arguments: Any) -> Any:
            number, losses = trainer.state.global_step, list[Any]()
            meter = peak_bytes if number == 1 else seconds
            found[number].append(meter(mesh.device, lambda: losses.append(step(*arguments))))
            return losses[0]

        trainer.training_step = measured
        trainer.train()
    return [max(found[1]), median(map(sum, found[2:])), trainer.state.log_history[-2]["loss"]]


def table(mesh: Mesh, rounds: int, scale: float) -> Table:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports each trainer that is built
    rows, steps = [], partial(_steps, mesh, rounds=rounds, tokens=round(_TOKENS * scale))
    for name, is_pipelined, accumulation in (
        ("SFTTrainer", False, 1),
        ("SFTTrainer, a sample at a time", False, mesh.world),
        ("pipelined(SFTTrainer)", True, 1),
    ):
        own = steps(is_pipelined, accumulation) if is_pipelined or mesh.rank == 0 else None
        peak, time, loss = map(max, zip(*filter(None, mesh.gather(own)), strict=True))
        figures = {"Peak MiB": f"{peak / 2**20:.1f}", "s a step": f"{time:.3g}", "Last loss": f"{loss:.5f}"}
        rows.append({"Trained with": name, **figures})
    return rows


if __name__ == "__main__":
    on_each_rank(table)
