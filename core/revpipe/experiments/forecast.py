"""What the planner's simulator says of a profiling run, from the measured costs of its layers."""

from collections.abc import Sequence
from dataclasses import asdict
from itertools import pairwise
from typing import Any

from revpipe.experiments import setup
from revpipe.experiments.run import Run
from revpipe.plan.plan import Plan
from revpipe.plan.search import Proposal
from revpipe.schedule.transfers import Link

BANDWIDTHS = [10 ** (third / 3) for third in range(18, 34)]  # from 1 MB to 100 GB a second


def _proposals(run: Run, links: Sequence[Link], settled: Plan | None = None) -> list[Proposal]:
    """Return the planner's best for each link on rank 0, and none on the other ranks."""
    assert run.settings.data_parallel
    ranks = run.mesh.world // run.settings.data_parallel
    planner = setup.planner(run.task, run.mesh, ranks)
    with setup.autocast(run.settings, run.device):
        return planner.proposals((*setup.sample(run.task), {}), links, settled)


def prediction(run: Run, plan: Plan) -> dict[str, Any]:
    """Return each pipeline rank's peak, and unless the planner made the plan, the stages' costs behind it."""
    if plan.predicted_bytes:
        return {"predicted_activation_bytes": plan.predicted_bytes}
    if not (proposals := _proposals(run, [Link()], plan)):
        return {}
    stages = list(map(asdict, proposals[0].stages))
    return {"predicted_activation_bytes": proposals[0].peaks, "stage_costs": stages}


def by_bandwidth(run: Run) -> dict[str, Any]:
    """Return the best plan for each link, and the time that the fastest link's plan would take over it."""
    links = [Link(bandwidth=bandwidth, serial=True) for bandwidth in BANDWIDTHS]
    proposals = _proposals(run, links)
    return {
        "by_bandwidth": [
            {
                "bandwidth": link.bandwidth,
                "seconds_per_step": proposal.seconds,
                "unchanged_seconds_per_step": proposals[-1].seconds_over([link] * len(proposals[-1].stages)),
                "bytes_sent_per_step": _bytes_sent(proposal),
                "predicted_activation_bytes": max(proposal.peaks),
                "plan": proposal.plan().to_dict(),
            }
            for link, proposal in zip(links, proposals, strict=False)
        ]
    }


def _bytes_sent(proposal: Proposal) -> int:
    schedule = proposal.candidate.schedule
    cuts = zip(pairwise(schedule.placement), pairwise(proposal.stages), strict=True)
    crossing = (up.forward_message + down.backward_message for (a, b), (up, down) in cuts if a != b)
    return schedule.microbatches * sum(crossing)
