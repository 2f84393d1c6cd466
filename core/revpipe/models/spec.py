"""All that an experiment knows of a model. Importing it loads no torch, since the settings need it."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from revpipe.choices import choose, dataset_named
from revpipe.errors import ConfigError

if TYPE_CHECKING:
    from torch import Tensor, nn

SCORES = ("loss", "accuracy", "perplexity")


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """A model with its data and its loss, for training, profiling and activation error.

    `--model=package.module:factory` names a function that takes the run's settings and returns one of these.
    Every rank calls it, with the generators of torch, NumPy and Python seeded by `--seed`.

    Example:
        >>> def factory(settings):
        ...     def model(data):
        ...         layers = [nn.Linear(8, 8) for _ in range(settings.depth or 4)]
        ...         return nn.Sequential(nn.Linear(data.shape[0], 8), *layers, nn.Linear(8, 1))
        ...
        ...     pairs = [(x, x.sum(0, keepdim=True)) for x in torch.randn(100, 3)]
        ...     return ModelSpec(model=model, data=pairs, loss_fn=nn.MSELoss())

    Args:
        model: A function that builds a new model each time it is called. If it takes an argument, that is
            the data set, with a sample's `shape` and, if it is built in, the number of `classes`. The model
            keeps the weights that it was built with. On the meta device it gets them from `weights`, or from
            `reset_parameters`.
        loss_fn: `loss_fn(output, target)` gives the loss of a batch.
        data: A map-style data set of `(inputs, target)` pairs, or the name of a built-in one, which
            `--dataset` overrides and must give if this is left out. Inputs and targets may be dicts.
        test_data: The held-out pairs. By default a fixed, random tenth of `data` is held out.
        collate_fn: Makes `(inputs, targets)` of a microbatch's samples, for example by padding them.
            The samples may then be anything.
        score: What evaluation reports: `loss`, `perplexity` (the loss and its exponential), or `accuracy`
            (a classifier's cross-entropy and accuracy).
        loss_weight: `loss_weight(target)` gives a microbatch's weight in the mean, as for a Pipeline.
        blocks: The dotted path of the model's list of blocks, or several, as for a Pipeline.
        weights: A folder of pretrained safetensors, from which each rank reads its own tensors.
        no_decay: Endings of the names of matrices that get no weight decay. Vectors never get any.
        sizes: The `depth`, `width` and `heads` that figures and tables show, if not the settings'. The
            depth is otherwise counted.
        loss_over: `batch` calls the loss once on all outputs, as for a Pipeline.

    Raises:
        ConfigError: If an argument is of the wrong kind, or a data set is empty.
    """

    model: Callable[..., "nn.Module"]
    loss_fn: Callable[[Any, Any], "Tensor"]
    data: Any = None
    test_data: Any = None
    collate_fn: Callable[[list[Any]], Any] | None = None
    score: str = "loss"
    loss_weight: Callable[[Any], Any] | None = None
    blocks: str | Sequence[str] | None = None
    weights: str | os.PathLike[str] | None = None
    no_decay: str | Sequence[str] = ()
    sizes: Mapping[str, Any] = field(default_factory=dict)
    loss_over: str = "auto"

    def __post_init__(self) -> None:
        from torch import nn

        if isinstance(self.model, nn.Module):
            raise ConfigError(
                "a spec's model is a function that builds it, since experiments need fresh copies; "
                f"pass model=lambda: {type(self.model).__name__}(...)"
            )
        for name in ("model", "loss_fn", "collate_fn", "loss_weight"):
            value = getattr(self, name)
            if not callable(value) and (value is not None or name in ("model", "loss_fn")):
                raise ConfigError(f"a spec's {name} must be a function, not a {type(value).__name__}")
        if not isinstance(self.weights, str | os.PathLike | None):
            raise ConfigError(f"a spec's weights must be a path, not a {type(self.weights).__name__}")
        if not isinstance(self.sizes, Mapping):
            raise ConfigError(f"a spec's sizes must be a dict, not a {type(self.sizes).__name__}")
        object.__setattr__(self, "score", choose("score", self.score, SCORES))
        if isinstance(self.data, str):
            object.__setattr__(self, "data", dataset_named("dataset", self.data))
        if self.has_own_data:
            _check_data("data", self.data)
            if self.test_data is not None:
                _check_data("test_data", self.test_data)
        elif self.test_data is not None or self.collate_fn:
            raise ConfigError("test_data and collate_fn go with data of the spec's own, not a built-in set")

    @property
    def has_own_data(self) -> bool:
        return not isinstance(self.data, str | None)


def _check_data(name: str, data: Any) -> None:
    from torch.utils.data import IterableDataset

    indexed = hasattr(data, "__getitem__") and hasattr(data, "__len__")
    if not indexed or isinstance(data, IterableDataset | Mapping | str | type):
        raise ConfigError(
            f"a spec's {name} must be a map-style data set, whose samples are numbered and counted, "
            f"not a {type(data).__name__}"
        )
    if not len(data):
        raise ConfigError(f"the spec's {name} is empty")
