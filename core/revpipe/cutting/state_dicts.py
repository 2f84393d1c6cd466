"""A rank's part of the uncut model's state dict, through its modules' own methods and hooks."""

from collections import OrderedDict
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor, nn

from revpipe import _torch
from revpipe.cutting.absent import OtherRanks, as_blanks
from revpipe.cutting.containers import ContainerLogic, has_logic
from revpipe.cutting.kinds import refuse_other_kind
from revpipe.cutting.model import LayeredModel
from revpipe.errors import ConfigError
from revpipe.layers.parts import joined
from revpipe.shards import is_sharded, sharded_like

Versions = Mapping[str, Any]  # each module's version in a state dict, by its path


class ModelState:
    """`own` are the indices of this rank's layers. Every rank has the containers' state."""

    def __init__(
        self, model: LayeredModel, own: Collection[int], other_ranks: OtherRanks, made_reversible: bool
    ) -> None:
        layers, self.made_reversible = model.layers, made_reversible
        parts = {part.home: part for layer in layers for part in layer.parts}
        self._order = {part.home: layer.index for layer in reversed(layers) for part in layer.parts}
        self._own = {part.home: part for layer in layers if layer.index in own for part in layer.parts}
        self._containers, self._other_ranks = model.containers(), other_ranks
        self._model, self._logic = model.module, ContainerLogic(model.module, list(parts.values()))

    def check_kind(self, was_made_reversible: bool | None, source: object) -> None:
        """Such weights have an ordinary model's names. With None, the source does not say what it holds."""
        refuse_other_kind(self.made_reversible, was_made_reversible, source)

    @property
    def container_logic(self) -> ContainerLogic | None:
        return self._logic if any(map(has_logic, self._containers.values())) else None

    def foreign_parameters(self) -> set[Tensor]:
        own = {parameter for _, module in self._own.values() for parameter in module.parameters()}
        return {parameter for parameter in self._model.parameters() if parameter not in own}

    def _home(self, key: str) -> str:
        """Return the path of the layer or container whose key it is."""
        parts = key.split(".")
        paths = (".".join(parts[:end]) for end in range(len(parts), -1, -1))
        return next(path for path in paths if path in self._order or path in self._containers)

    def is_own(self, key: str) -> bool:
        return (home := self._home(key)) in self._own or home in self._containers

    def position(self, key: str) -> int:
        """Sort keys as the uncut model has them."""
        return self._order.get(self._home(key), -1)

    def state_dict(self) -> OrderedDict[str, Any]:
        state: Any = OrderedDict()
        setattr(state, _torch.VERSIONS, OrderedDict())
        with as_blanks():  # a container's own parameter is a layer, maybe of another rank
            for path, container in self._containers.items():
                _torch.save_own_state(container, state, f"{path}." if path else "")
        for key in state.keys() & self._order.keys():
            del state[key]
        for home, (name, module) in self._own.items():
            own = module.state_dict()
            state.update((joined(name, key), value) for key, value in own.items())
            for path, version in _torch.versions_in(own).items():
                _torch.versions_in(state)[joined(home, path)] = version
        return state

    def check(self, shapes: Mapping[str, Any], source: object) -> None:
        """Refuse another model's state before any of it is loaded. `shapes` has None for what is no tensor.

        A layer with loading logic of its own may take other keys and shapes, so only its loading can tell.
        """
        lenient = {
            home for home, part in self._own.items() if any(map(_has_own_logic, part.module.modules()))
        }
        here = self.state_dict()
        for key, value in here.items():
            shape = tuple(value.shape) if isinstance(value, Tensor) else None
            if self._home(key) not in lenient and (
                key not in shapes or (shape is not None and shapes[key] != shape)
            ):
                has = f"has {shapes[key]}" if key in shapes else "lacks it"
                raise ConfigError(f"{source} is of another model: {key} is {shape} here, but it {has}")
        for key in shapes:
            if self.is_own(key) and key not in here and self._home(key) not in lenient:
                raise ConfigError(f"{source} is of another model: it has {key}, which this one lacks")

    def load(
        self,
        state: Mapping[str, Any],
        versions: Versions | None,
        source: object,
        added: Mapping[str, Any] | None = None,
    ) -> None:
        """`state` has at least this rank's keys. Without `versions`, it is of today's modules.

        `added` is the state of the `container_logic`.
        """
        present = self.state_dict()
        if versions is None:
            versions = _torch.versions_in(present)
        shares: dict[str, Any] = {path: OrderedDict() for path in (*self._own, *self._containers)}
        for key, value in state.items():
            if (home := self._home(key)) in shares:
                if isinstance(value, Tensor) and not is_sharded(value):
                    value = sharded_like(present.get(key), value)
                path = self._own[home].path if home in self._own else home
                shares[home][key.removeprefix(f"{path}." if path else "")] = value
        for name, (_, module) in self._own.items():
            paths = (path for path, _ in module.named_modules(remove_duplicate=False))
            named = {path: joined(name, path) for path in paths}
            known = {path: versions[full] for path, full in named.items() if full in versions}
            setattr(shares[name], _torch.VERSIONS, known)
            try:
                module.load_state_dict(shares[name])
            except RuntimeError as error:
                cause = " ".join(str(error).split())
                raise ConfigError(f"{source} is of another model: in layer {name}: {cause}") from None
        if logic := self.container_logic:
            theirs = {key: value for key, value in state.items() if self._home(key) in self._containers}
            logic.load_state_dict(theirs if added is None else added)
        else:
            for path, container in self._containers.items():
                _torch.load_own_state(container, shares[path])
        self._other_ranks.give_up()


def _has_own_logic(module: nn.Module) -> bool:
    kind = type(module)
    overrides = (_torch.own_state_loader(kind), kind.load_state_dict, kind.set_extra_state)
    return _torch.has_loading_hooks(module) or not all(
        getattr(m, "__module__", "").startswith("torch.nn.") for m in overrides
    )
