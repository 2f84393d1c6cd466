"""Puts an existing architecture on two exact streams."""

from collections.abc import Sequence
from typing import TypeVar

from torch import nn

from revpipe.choices import ACTIVATIONS, choose
from revpipe.errors import ConfigError
from revpipe.huggingface.reversible import adapt, refuse_pretrained
from revpipe.own_forward.lists import block_lists, blocks_in
from revpipe.own_forward.reversed_list import ReversedList
from revpipe.reversible.modules import sequences_within
from revpipe.streams.formats import StreamFormat

Model = TypeVar("Model", bound=nn.Module)


def make_reversible(
    model: Model,
    blocks: str | Sequence[str] | None = None,
    *,
    stream: str = "exact",
    activations: str = "reverse",
    fraction_bits: int | str = "auto",
) -> Model:
    """Change `model` so that its blocks run on two streams, and return it. This is for training from scratch.

    Each residual block, less its skip, becomes a branch: it reads one stream and adds to the other, in turn.
    After the last block, forward goes on with the mean of the streams. The model keeps its class, its forward
    and the names of its weights, but computes another function, so **pretrained weights do not survive**.

    Example:
        >>> layer = nn.TransformerEncoderLayer(16, 2, 32, norm_first=True, batch_first=True)
        >>> model = make_reversible(nn.TransformerEncoder(layer, 8, enable_nested_tensor=False))
        >>> model(torch.randn(4, 10, 16)).shape
        torch.Size([4, 10, 16])

    Args:
        model: A module whose forward hands each block's result to the next.
        blocks: The dotted path of the list of blocks, or several. It is found if there is no doubt.
        stream: The streams' format, as for a ReversibleSequence.
        activations: What backward works from outside a Pipeline.
        fraction_bits: The exact stream's grid, as for a ReversibleSequence.

    Raises:
        ConfigError: If the blocks cannot be found, are pretrained, or are reversible already. When the model
            runs, if a block changes the hidden state's shape, or forward computes with it between two blocks.
    """
    if not isinstance(model, nn.Module):
        raise ConfigError(f"the model must be an nn.Module, not a {type(model).__name__}")
    format, policy = (
        StreamFormat.named(stream, fraction_bits),
        choose("activations", activations, ACTIVATIONS),
    )
    lists = [blocks_in(path, model.get_submodule(path)) for path in block_lists(model, blocks)]
    for path, block in (pair for listed in lists for pair in listed):
        if ReversedList.of(block) or sequences_within(block):
            raise ConfigError(f"{path} is reversible already")
    refuse_pretrained(nn.ModuleList(block for listed in lists for _, block in listed), model)
    for listed in lists:
        ReversedList(listed, format, policy)
    adapt(model)
    return model
