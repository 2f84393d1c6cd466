"""Lists the layers of any model."""

from collections.abc import Sequence

from torch import nn

from revpipe.cutting.hosted import hosted_layers
from revpipe.cutting.sequential import sequential_layers
from revpipe.errors import ConfigError
from revpipe.layers.layer import Layer
from revpipe.layers.modules import ReversibleSequence
from revpipe.layers.reversed_list import ReversedList
from revpipe.layers.side import is_plain


def layers_of(model: nn.Module, blocks: str | Sequence[str] | None = None) -> list[Layer]:
    if not isinstance(model, nn.Module):
        raise ConfigError(f"the model must be an nn.Module, not a {type(model).__name__}")
    listed = is_plain(model) and not any(map(ReversedList.of, model.modules()))
    if isinstance(model, ReversibleSequence) or (listed and blocks is None):
        return sequential_layers(model)
    return hosted_layers(model, blocks)
