"""A spec made ready for one run: its data is open, and it builds fresh, seeded copies of its model."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from revpipe.cutting.model import LayeredModel
from revpipe.distributed.control import ControlPlane
from revpipe.errors import ConfigError
from revpipe.experiments import datasets, specs
from revpipe.experiments.data.batches import Data
from revpipe.experiments.data.dataset import sha256
from revpipe.experiments.data.digest import files_digest, pieces_of
from revpipe.experiments.data.pairs import Pairs
from revpipe.experiments.data.user_code import blamed
from revpipe.experiments.data.walk import files_at
from revpipe.experiments.settings import Settings
from revpipe.layers.coupling import Coupling
from revpipe.own_forward.model import layered
from revpipe.reversible.modules import ReversibleBlock

# On the parameters of every model that was built, since a launch's runs share the user's module.
_BUILT = "_revpipe_built"


@dataclass(frozen=True)
class Description:
    """What `run.json` says of a model."""

    architecture: dict[str, Any]
    identity: dict[str, str]  # digests of a user's model and data, which a resumed run must share


class Task:
    """Every rank makes it, and calls `model`, at the same time."""

    def __init__(self, settings: Settings, control: ControlPlane, listings: datasets.Listings) -> None:
        self._control, self._given = control, settings
        with control.together():
            self._loaded = specs.load(settings)
            self.spec, self.code_digest = self._loaded.spec, self._loaded.code_digest
            self.settings = settings.with_dataset(self._dataset_name())
        control.agree({"the spec's code": self.code_digest, "dataset": self.settings.dataset})
        self.data: Data = datasets.opened(self.settings, self.spec, control, listings)
        control.agree({"data": self.data.digest[:12]})

    def _dataset_name(self) -> str | None:
        if self.spec.has_own_data:
            return None
        if not (name := self._given.dataset or self.spec.data):
            raise ConfigError(f"{self._given.model} names no data; give its spec some, or pass --dataset")
        return name

    def model(self) -> nn.Module:
        spec, name = self.spec, self.settings.model
        with self._control.together():
            specs.seed_all(self.settings.seed)
            with blamed(f"building the model of {name}"):
                network = spec.model(self.data) if specs.takes_one(spec.model) else spec.model()
            specs.seed_all(self.settings.seed)  # it keys dropout, and the user's code may have set another
            if not isinstance(network, nn.Module):
                raise ConfigError(f"the model of {name} is a {type(network).__name__}, not an nn.Module")
            for path, parameter in network.named_parameters():
                if vars(parameter).get(_BUILT) == id(parameter):  # a copy has another id
                    raise ConfigError(
                        f"the model of {name} shares {path} with an earlier copy; build all of it inside the "
                        "spec's model function"
                    )
                vars(parameter)[_BUILT] = id(parameter)
            if not any(parameter.requires_grad for parameter in network.parameters()):
                raise ConfigError(f"the model of {name} has no parameters to train")
            self._loaded.refuse_unread(self._given)
        return network if network.training else network.train()  # from_pretrained leaves it in eval mode

    def layered(self, network: nn.Module) -> LayeredModel:
        return layered(network, self.spec.blocks)

    def describe(self, network: nn.Module) -> Description:
        """Describe a model that no pipeline has cut yet."""
        settings, model = self.settings, self.layered(network)
        streams = [layer.stream.name for layer in model.layers if isinstance(layer, Coupling)]
        reversible_blocks = sum(isinstance(module, ReversibleBlock) for module in network.modules())
        found = {
            "depth": settings.depth or reversible_blocks or model.depth,
            "width": settings.width,
            "heads": settings.heads,
            "reversible": bool(streams),
            "stream": streams[0] if streams else None,
        }
        parameters = sum(parameter.numel() for parameter in network.parameters())
        architecture = {**found, **self.spec.sizes, "parameters": parameters}
        with blamed("writing the spec's sizes"):
            json.dumps(architecture)
        if not self.code_digest:
            return Description(architecture, self._samples_digest())
        shapes = [(name, tuple(p.shape), p.dtype, p.requires_grad) for name, p in network.named_parameters()]
        identity = {
            "spec_code": self.code_digest,
            "spec_parameters": sha256(repr(shapes).encode()),
            "spec_files": self._files_digest(),
        }
        return Description(architecture, identity | self._samples_digest())

    def _samples_digest(self) -> dict[str, str]:
        """A resume also compares what the data's own digest is too quick to read."""
        control = self._control
        if self.settings.exp_mode != "training":
            return {}
        if isinstance(self.data, Pairs):
            return {"spec_samples": self.data.thorough_digest(control)}
        if spot_digest := getattr(self.data, "spot_digest", None):  # of a folder of images
            return {"images": control.on_rank_0(spot_digest)}
        return {}

    def _files_digest(self) -> str:
        with self._control.together():
            paths = [*(self.settings.spec_files or ()), *filter(None, [self.spec.weights])]
            if self.spec.has_own_data and Path(self.settings.data_dir or ".").is_file():
                paths.append(str(self.settings.data_dir))  # the data's own digest is only of some samples
            pieces = pieces_of([file for path in paths for file in files_at(Path(path).expanduser())])
        return files_digest(pieces, self._control)
