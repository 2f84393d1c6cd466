"""The contestants on a Hugging Face language model: transformers, torch's pipeline and revpipe.

Each is a function that adds a batch's gradients to `.grad`, and the parameters that this rank holds. A batch
has a microbatch of one sample for each rank. transformers runs them in turn on rank 0, while the others wait.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from revpipe.experiments.peers.checkpointing import checkpointed
from revpipe.loss import ChunkedCrossEntropy
from revpipe.pipeline import Pipeline

WORDS = 49_152
Batch = dict[str, Tensor]


class Trainer(NamedTuple):
    step: Callable[[Batch], object]
    parameters: list[nn.Parameter]
    pipe: Pipeline | None = None


def llama(depth: int, width: int = 64, tied: bool = False) -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes: dict[str, Any] = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": depth}
    sizes |= {"num_attention_heads": 4, "max_position_embeddings": 2**20, "tie_word_embeddings": tied}
    return LlamaForCausalLM(LlamaConfig(vocab_size=WORDS, use_cache=False, **sizes))


def batch(tokens: int) -> Batch:
    ids = torch.randint(WORDS, (dist.get_world_size(), tokens), generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids, "labels": ids}


def _next_tokens(labels: Tensor) -> Tensor:
    return F.pad(labels[:, 1:], (0, 1), value=-100)


def ours(model: nn.Module, device: torch.device, **options: Any) -> Trainer:
    microbatches = dist.get_world_size()
    pipe = Pipeline(
        model, loss_fn=lambda output, _: output.loss, num_microbatches=microbatches, device=device, **options
    )
    return Trainer(lambda batch: pipe.step(batch, None), list(pipe.parameters()), pipe)


def transformers_loop(model: Any, device: torch.device, chunk: int | None) -> Trainer:
    """It has gradient checkpointing. With `chunk`, its loss runs on that many positions at a time."""
    if dist.get_rank():
        return Trainer(lambda batch: None, [])
    model.to(device).train().gradient_checkpointing_enable({"use_reentrant": False})

    def loss(ids: Tensor) -> Tensor:
        if chunk is None:
            return model(input_ids=ids, labels=ids, use_cache=False).loss  # type: ignore[no-any-return]
        hidden = model.get_decoder()(input_ids=ids, use_cache=False).last_hidden_state
        return ChunkedCrossEntropy(chunk).with_head(model.get_output_embeddings(), hidden, _next_tokens(ids))

    def step(batch: Batch) -> Tensor:
        total, ids = torch.zeros((), device=device), batch["input_ids"].to(device)
        for sample in ids.split(1):
            (own := loss(sample) / len(ids)).backward()
            total += own.detach()
        return total

    return Trainer(step, list(model.parameters()))


class _Block(nn.Module):
    def __init__(self, block: nn.Module, tables: list[Tensor]) -> None:
        super().__init__()
        self.block, self._tables = block, tables

    def forward(self, x: Tensor) -> Tensor:
        return self.block(x, position_embeddings=tuple(self._tables))  # type: ignore[no-any-return]


class _TorchStage(nn.Module):
    """A rank's share of a Llama, cut by hand. The loss calls its head."""

    def __init__(self, model: Any, policy: str) -> None:
        super().__init__()
        rank, ranks, body = dist.get_rank(), dist.get_world_size(), model.model
        own = body.layers[len(body.layers) * rank // ranks : len(body.layers) * (rank + 1) // ranks]
        self._tables: list[Tensor] = []
        self.rotary, self.first = body.rotary_emb, nn.Identity() if rank else body.embed_tokens
        self.blocks = nn.Sequential(
            *checkpointed([_Block(b, self._tables) for b in own], policy, ranks - rank)
        )
        self.last: nn.Module = body.norm if rank == ranks - 1 else nn.Identity()
        self.head: nn.Module = model.lm_head if rank == ranks - 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x)
        if not self._tables or self._tables[0].shape[1] != x.shape[1]:
            self._tables[:] = self.rotary(x, torch.arange(x.shape[1], device=x.device)[None])
        return self.last(self.blocks(x))  # type: ignore[no-any-return]


def torch_pipeline(model: Any, device: torch.device, policy: str, chunk: int) -> Trainer:
    """It runs 1F1B with a chunked loss, and sums a tied weight's gradients itself."""
    pipelining, rank, ranks = (
        import_module("torch.distributed.pipelining"),
        dist.get_rank(),
        dist.get_world_size(),
    )
    module, table, ends = (
        _TorchStage(model, policy).to(device),
        model.model.embed_tokens.weight,
        [0, ranks - 1],
    )
    group, schedules = dist.new_group(ends), dict[int, Any]()

    def loss_fn(hidden: Tensor, target: Tensor) -> Tensor:
        return ChunkedCrossEntropy(chunk).with_head(module.head, hidden, target)

    def step(batch: Batch) -> Tensor | None:
        ids, losses = batch["input_ids"].to(device), list[Tensor]()
        if ids.shape[1] not in schedules:  # a stage keeps buffers of one shape, and these count as its memory
            schedules.clear()
            stage = pipelining.PipelineStage(module, rank, ranks, device)
            schedules[ids.shape[1]] = pipelining.Schedule1F1B(stage, ranks, loss_fn=loss_fn)
        last = {"target": _next_tokens(ids), "losses": losses} if rank == ranks - 1 else {}
        schedules[ids.shape[1]].step(*([] if rank else [ids]), **last, return_outputs=False)
        if model.lm_head.weight is table and rank in ends:
            dist.all_reduce(table.grad, group=group)
        return torch.stack(losses).detach().mean() if losses else None

    return Trainer(step, list(module.parameters()))
