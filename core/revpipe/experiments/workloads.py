"""Measures the layers of a built-in transformer that is too large for this machine.

The planner's probe runs each kind of layer hollow (`measure/hollow.py`) at a few sizes of microbatch.
A *size* is a number of images, or the number of tokens in a microbatch of one sequence.
"""

from dataclasses import dataclass, replace

import torch

from revpipe.cutting.sequential import SequentialModel
from revpipe.distributed.mesh import Mesh
from revpipe.experiments.specs import built_in
from revpipe.measure.hollow import untouched_zeros
from revpipe.models import Architecture, build
from revpipe.plan.costs import CHECKPOINT, REVERSE, STORE, LayerCosts
from revpipe.plan.elsewhere import HollowLayers
from revpipe.plan.probe import Probe
from revpipe.plan.sample import Sample
from revpipe.plan.sizes import Sizes
from revpipe.plan.tiling import set_tiles
from revpipe.runtime.loss.objective import Objective

_CPU = torch.device("cpu")
_TIMEOUT = 60.0  # seconds, for a mesh that has nobody to wait for
_FLOPS = 1.0  # any would do, since nothing is timed


@dataclass(frozen=True)
class Workload:
    """A built-in transformer, in its ordinary form, and the sizes at which its layers are measured."""

    arch: Architecture
    classes: int
    sizes: tuple[int, ...]  # the costs at others lie on straight lines through these
    image: tuple[int, int, int] | None = None  # a sample's shape, unless the model reads text

    def model(self, reversible: bool) -> SequentialModel:
        """Return it on the meta device, with every block's MLP in tiles."""
        arch = replace(self.arch, reversible=reversible)
        with torch.device("meta"):
            model = SequentialModel(build(arch, self.image or (max(self.sizes),), self.classes))
        set_tiles(model.layers, [path for path, _ in model.module.named_modules() if path.endswith(".g")])
        return model

    def sample(self, size: int) -> Sample:
        if self.image:
            images = untouched_zeros(torch.empty(size, *self.image, device="meta"))
            return Sample(images, torch.zeros(size, dtype=torch.int64), {}, size, size, ready_made=True)
        tokens = torch.zeros(1, size, dtype=torch.int64)
        return Sample(tokens, tokens, {}, 1, 1, ready_made=True)


class Measured:
    """The layers of a workload's ordinary or reversible form, with fp32 weights under bf16 autocast."""

    def __init__(self, workload: Workload, reversible: bool) -> None:
        self.workload, self.reversible, self.model = workload, reversible, workload.model(reversible)
        found = {size: self._probed(size) for size in workload.sizes}
        self._sizes = Sizes(timed=found, metered=found)

    def costs(self, size: int) -> LayerCosts:
        return self._sizes.costs(size, size)

    def _probed(self, size: int) -> LayerCosts:
        spec, sample = built_in(self.workload.arch), self.workload.sample(size)
        # Nested and offloaded layers are priced from checkpointed ones.
        strategies = [STORE, REVERSE if self.reversible else CHECKPOINT]
        probe = Probe(self.model, lambda _: {}, strategies, optional=False, splits=False, compile=False)
        mesh, objective = Mesh(1, _CPU, _TIMEOUT), Objective(spec.loss_fn, spec.loss_weight)
        with torch.autocast(_CPU.type, torch.bfloat16):
            measuring = HollowLayers(_FLOPS, True, mesh, probe, objective, None, sample, lambda _: None)
        measuring.measure_memory(sample.size)
        return measuring.sizes.metered[sample.size]
