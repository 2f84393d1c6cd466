"""Puts an existing architecture on two exact streams."""

import warnings
from collections.abc import Sequence
from typing import TypeVar

from torch import nn

from revpipe.choices import ACTIVATIONS, choose
from revpipe.cutting import huggingface
from revpipe.cutting.lists import block_lists, blocks_in
from revpipe.errors import ConfigError, RevpipeWarning
from revpipe.layers.modules import sequences_within
from revpipe.layers.reversed_list import ReversedList
from revpipe.streams.formats import Stream

Model = TypeVar("Model", bound=nn.Module)


def make_reversible(
    model: Model,
    blocks: str | Sequence[str] | None = None,
    *,
    stream: str = "exact",
    activations: str = "reverse",
    fraction_bits: int = 16,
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
        fraction_bits: With k of them, the exact stream resolves 2^−k and holds ±2^(31−k).

    Raises:
        ConfigError: If the blocks cannot be found or are reversible already. When the model runs, if a block
            changes the hidden state's shape, or if forward computes with it between two blocks.
    """
    if not isinstance(model, nn.Module):
        raise ConfigError(f"the model must be an nn.Module, not a {type(model).__name__}")
    format, policy = Stream.named(stream, fraction_bits), choose("activations", activations, ACTIVATIONS)
    lists = [blocks_in(path, model.get_submodule(path)) for path in block_lists(model, blocks)]
    for path, block in (pair for listed in lists for pair in listed):
        if ReversedList.of(block) or sequences_within(block):
            raise ConfigError(f"{path} is reversible already")
    if huggingface.is_pretrained(model):
        warnings.warn(huggingface.NOT_REVERSIBLE, RevpipeWarning, stacklevel=2)
    for listed in lists:
        ReversedList(listed, format, policy)
    huggingface.stop_caching(model)
    return model
