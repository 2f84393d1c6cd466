"""What `print(pipe)` shows. It needs no other rank, since every rank knows all layers' shapes."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor

from revpipe.byte_sizes import readable
from revpipe.cutting.weights import Weights, holder
from revpipe.distributed.mesh import Mesh
from revpipe.layers.layer import Layer
from revpipe.layers.ordinary import Join
from revpipe.own_forward.blocks import Outer
from revpipe.plan.plan import Plan
from revpipe.schedule.actions import Schedule


def overview(mesh: Mesh, layers: Sequence[Layer], weights: Weights, plan: Plan, schedule: Schedule) -> str:
    """Return the schedule, and for each rank its parameters, its stages and their policies."""
    copies = [_counted(mesh.replicas, "replica")] if mesh.replicas > 1 else []
    copies += [_counted(mesh.tp_size, "tensor-parallel shard")] if mesh.tp_size > 1 else []
    microbatches = _counted(schedule.microbatches, "microbatch", "microbatches")
    ranks = " × ".join([*copies, _counted(mesh.pp_size, "rank")])
    lines = [f"Pipeline on {ranks}: {schedule.name}, {microbatches}"]

    parameters = {
        usage: getattr(*holder(layers[usage.layers[0]], usage))
        for usage in weights.usages
        if usage.is_parameter
    }
    total = sum(parameter.numel() for parameter in parameters.values())
    for rank in range(mesh.pp_size):
        own = [parameter for usage, parameter in parameters.items() if rank in weights.ranks_of(usage)]
        predicted = plan.predicted_bytes and plan.predicted_bytes[rank]
        peak = f"; activations predicted at {readable(predicted)}" if predicted else ""
        lines.append(f"  rank {rank}: {_share(own, total)}{peak}")
        for stage, (start, end) in enumerate(pairwise(plan.bounds)):
            if schedule.placement[stage] == rank:
                names = " to ".join(dict.fromkeys([layers[start].name, layers[end - 1].name]))
                chosen = Counter(plan.activations[own.index] for own in layers[start:end] if _has_policy(own))
                policies = ", ".join(f"{number} {policy}" for policy, number in chosen.items())
                lines.append(f"    stage {stage}: {names}{policies and f'; {policies}'}")
    if shared := [usage.name for usage in parameters if len(weights.ranks_of(usage)) > 1]:
        more = f" and {len(shared) - 1} more" if len(shared) > 1 else ""
        lines.append(f"  on several ranks: {shared[0]}{more}")
    if plan.tiled:
        lines.append(f"  in tiles: {_counted(len(plan.tiled), 'module')}, such as {plan.tiled[0]}")
    return "\n".join(lines)


def _has_policy(layer: Layer) -> bool:
    """Forward's own code is always stored, and to join the streams alone keeps nothing."""
    return not (isinstance(layer, Outer) or (isinstance(layer, Join) and not any(layer.named_parameters())))


def _share(parameters: Sequence[Tensor], total: int) -> str:
    held = sum(parameter.numel() for parameter in parameters)
    size = sum(parameter.numel() * parameter.itemsize for parameter in parameters)
    trained = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
    return f"{held:,} parameters ({held / (total or 1):.0%}, {readable(size)}), {trained:,} trained"


def _counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number} {noun if number == 1 else plural or noun + 's'}"
