"""What it costs to cut a model by its own forward: a Llama beside the same modules in an `nn.Sequential`.

The forward is Hugging Face's, or a plain loop that does just what the Sequential does. Both sides run under
`checkpoint` on the same cut, a step each in turn. torchrun starts this file on each rank.
"""

from copy import deepcopy
from statistics import median
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from revpipe.distributed.mesh import Mesh
from revpipe.experiments.bench.scripts import Table, on_each_rank
from revpipe.experiments.bench.setups import LIKE_FOR_LIKE, SETUPS
from revpipe.measure.intervals import paired_ratio
from revpipe.measure.timing import now
from revpipe.pipeline import Pipeline

ROUNDS, _WARMUP, _WORDS = 200, 3, 256


class _Embedding(nn.Module):
    """It hands on the mask and the rotary tables, which a Llama makes once for all its blocks."""

    def __init__(self, body: Any) -> None:
        super().__init__()
        self.tokens, self.rotary = body.embed_tokens, body.rotary_emb

    def forward(self, batch: dict[str, Tensor]) -> tuple[Tensor, ...]:
        x = self.tokens(batch["input_ids"])
        positions = torch.arange(x.shape[1], device=x.device)
        mask = (positions[:, None] >= positions) & batch["attention_mask"].bool()[:, None, None]
        return x, mask, *self.rotary(x, positions[None])


class _Block(nn.Module):
    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block

    def forward(self, given: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        x, mask, cos, sin = given
        return self.block(x, attention_mask=mask, position_embeddings=(cos, sin)), mask, cos, sin


class _Head(nn.Sequential):
    def forward(self, given: tuple[Tensor, ...]) -> Tensor:  # type: ignore[override]
        return super().forward(given[0])


class _Loop(nn.Module):
    def __init__(self, llama: Any) -> None:
        super().__init__()
        self.embedding, self.blocks = _Embedding(llama.model), llama.model.layers
        self.norm, self.head = llama.model.norm, llama.lm_head

    def forward(self, batch: dict[str, Tensor]) -> Any:
        x, mask, cos, sin = self.embedding(batch)
        for block in self.blocks:
            x = block(x, attention_mask=mask, position_embeddings=(cos, sin))
        return self.head(self.norm(x))


_FORWARDS: dict[str, Any] = {"Hugging Face's": lambda llama: llama, "a plain loop": _Loop}


def _loss(output: Any, targets: Tensor) -> Tensor:
    return F.cross_entropy(getattr(output, "logits", output).flatten(0, 1), targets.flatten())


def _row(name: str, forward: str, device: torch.device, rounds: int) -> dict[str, str]:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = SETUPS[name]
    torch.manual_seed(0)
    config: Any = LlamaConfig(vocab_size=_WORDS)
    config.update({"hidden_size": sizes["width"], "intermediate_size": 8 * sizes["width"] // 3})
    config.update({"num_hidden_layers": sizes["depth"], "head_dim": sizes["width"] // sizes["heads"]})
    config.update({"num_attention_heads": sizes["heads"], "num_key_value_heads": sizes["heads"]})
    model = LlamaForCausalLM(config)
    twin = deepcopy(model)
    blocks, head = map(_Block, twin.model.layers), _Head(twin.model.norm, twin.lm_head)
    options = {"loss_fn": _loss, "loss_weight": len, "num_microbatches": sizes["num_microbatches"]}
    options |= {"activations": "checkpoint", "device": device}
    pipes = [Pipeline(_FORWARDS[forward](model), **options)]
    pipes.append(
        Pipeline(nn.Sequential(_Embedding(twin.model), *blocks, head), plan=pipes[0].plan, **options)
    )

    tokens = torch.randint(_WORDS, (sizes["microbatch_size"] * sizes["num_microbatches"], sizes["context"]))
    batch = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    batch["attention_mask"][::2, -3:] = 0
    seconds: list[list[float]] = [[], []]
    for number in range(_WARMUP + rounds):
        losses = []
        for index in (number % 2, 1 - number % 2):
            pipes[index].mesh.gather(None)
            began = now(device)
            losses.append(pipes[index].step(batch, tokens))
            seconds[index].append(max(pipes[index].mesh.gather(now(device) - began)))
            pipes[index].zero_grad()
        torch.testing.assert_close(*losses)
    own, listed = (times[_WARMUP:] for times in seconds)
    return {
        "Sizes": name,
        "Forward": forward,
        "Own forward, ms": f"{1000 * median(own):.1f}",
        "Sequential, ms": f"{1000 * median(listed):.1f}",
        "Ratio (95% interval)": f"{paired_ratio(own, listed):.3f}",
    }


def table(mesh: Mesh, rounds: int, scale: float) -> Table:
    return [_row(name, forward, mesh.device, rounds) for name in LIKE_FOR_LIKE for forward in _FORWARDS]


if __name__ == "__main__":
    on_each_rank(table)
