"""A decoder-only language model, reversible or ordinary, with its embedding tied to its head."""

from collections import OrderedDict

import torch
from torch import Tensor, nn

from revpipe.models.blocks import transformer
from revpipe.models.catalog import Architecture


class TokenEmbedding(nn.Module):
    def __init__(self, vocabulary: int, context: int, width: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.position = nn.Parameter(torch.empty(context, width))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        # Unit-sized logits from a tied head; `forward` brings the embeddings to unit size too.
        for weight in (self.tokens.weight, self.position):
            nn.init.normal_(weight, std=0.5 * weight.shape[1] ** -0.5)

    def forward(self, tokens: Tensor) -> Tensor:
        return (self.tokens(tokens) + self.position[: tokens.shape[1]]) * self.position.shape[1] ** 0.5


class TokenHead(nn.Module):
    """It works on each position alone, so a ChunkedCrossEntropy may run it in chunks."""

    def __init__(self, norm: nn.Module, width: int, vocabulary: int) -> None:
        super().__init__()
        self.norm = norm
        self.logits = nn.Linear(width, vocabulary, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1] != self.logits.in_features:  # two streams; a tied head has the width of one
            x = torch.add(*x.chunk(2, -1))
        return self.logits(self.norm(x))


def gpt(arch: Architecture, context: int, vocabulary: int) -> nn.Sequential:
    embedding = TokenEmbedding(vocabulary, context, arch.width)
    body = transformer(arch, causal=True)
    head = TokenHead(nn.LayerNorm(arch.width), arch.width, vocabulary)
    if arch.tied:
        head.logits.weight = embedding.tokens.weight
    return nn.Sequential(OrderedDict(embedding=embedding, body=body, head=head))
