"""The models and batches on which bits and memory are checked. Every rank builds the same ones."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from revpipe.distributed.mesh import Mesh
from revpipe.gpu_check.cases import Sizes
from revpipe.models import architecture, build
from revpipe.models.blocks import Attention
from revpipe.pipeline import Pipeline

WORDS = 256


class _DroppingAttention(Attention):
    """It also drops attention weights, and those random numbers are drawn inside the fused kernel."""

    def mixed(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(query, key, value, dropout_p=0.1, is_causal=True)


def transformer(sizes: Sizes, depth: int, dropout: bool) -> nn.Sequential:
    torch.manual_seed(0)
    changes = {"depth": depth, "width": sizes.width, "heads": sizes.heads, "dropout": 0.1 * dropout}
    model: Any = build(architecture("revgpt-s", tied=False, **changes), (sizes.context,), WORDS)
    if dropout:
        for block in model.body:
            block.f = _DroppingAttention(sizes.width, sizes.heads, True, block.f.drop)
    return model


def llama(sizes: Sizes, depth: int, words: int = WORDS) -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    options: dict[str, Any] = {"vocab_size": words, "num_hidden_layers": depth, "use_cache": False}
    options |= {"num_attention_heads": sizes.heads, "num_key_value_heads": sizes.heads // 2}
    options |= {"hidden_size": sizes.width, "intermediate_size": 3 * sizes.width}
    return LlamaForCausalLM(LlamaConfig(**options))


def microbatches(mesh: Mesh) -> int:
    return 2 * mesh.world


def batch(mesh: Mesh, sizes: Sizes) -> tuple[Tensor, Tensor]:
    """Return tokens, and the token that follows each."""
    shape = (sizes.microbatch * microbatches(mesh), sizes.context + 1)
    tokens = torch.randint(WORDS, shape, generator=torch.Generator().manual_seed(1)).to(mesh.device)
    return tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()


def next_token_loss(output: Any, targets: Tensor) -> Tensor:
    return F.cross_entropy(getattr(output, "logits", output).flatten(0, 1), targets.flatten())


def pipeline(mesh: Mesh, model: nn.Module, activations: str, **options: Any) -> Pipeline:
    torch.manual_seed(0)  # it keys the dropout
    return Pipeline(
        model,
        loss_fn=next_token_loss,
        loss_weight=len,
        num_microbatches=microbatches(mesh),
        activations=activations,
        device=mesh.device,
        **options,
    )


def autocast(precision: str) -> torch.autocast:
    return torch.autocast("cuda", torch.bfloat16, enabled=precision == "bf16")
