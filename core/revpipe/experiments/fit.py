"""Plans a Hugging Face language model for GPUs, from its config. Nothing of its size has to fit here."""

from dataclasses import dataclass, replace

import torch

from revpipe.distributed.mesh import Mesh
from revpipe.errors import ConfigError
from revpipe.experiments import setup
from revpipe.experiments.settings import Settings
from revpipe.huggingface.configs import blank_model
from revpipe.own_forward.model import layered
from revpipe.plan.elsewhere import Gpus
from revpipe.plan.plan import Plan
from revpipe.plan.planning import Planner
from revpipe.reversing import make_reversible
from revpipe.runtime.loss.objective import Objective
from revpipe.schedule.transfers import Link


@dataclass(frozen=True)
class LanguageModel:
    config: str  # a file, a folder or a name on the Hub
    dtype: str | None = None
    lora_rank: int | None = None
    reversible: bool = False


def plan_for_gpus(described: LanguageModel, settings: Settings, ranks: int, link: Link, gpus: Gpus) -> Plan:
    """Return the fastest plan for that many ranks, or raise an error that says why none fits."""
    if not settings.microbatch_size:
        raise ConfigError("nothing is timed with --hf-config, so num-microbatches cannot be auto")
    module = blank_model(described.config, described.dtype, described.lora_rank).train()
    model = layered(make_reversible(module) if described.reversible else module)
    request, device = setup.request(settings), torch.device("cpu")
    request.first_plan(model.layers, ranks)  # refuses impossible cuts before anything is measured
    objective = Objective(lambda output, _: output.loss)
    mesh = Mesh(1, device, settings.timeout)
    planner = Planner(mesh, model, request, objective, False, lambda _: {}, ranks, link, gpus=gpus)
    tokens = torch.ones(settings.microbatch_size, gpus.tokens, dtype=torch.int64)
    try:
        with setup.autocast(settings, device):
            plan = planner.plan(([{"input_ids": tokens, "labels": tokens.clone()}], None, {}))
    except ConfigError as error:
        raise ConfigError("; ".join([str(error), *(gpus.explanation() if gpus.lengths else ())])) from None
    return replace(plan, explanation=(*plan.explanation, *gpus.explanation()))
