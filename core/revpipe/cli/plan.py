"""`revpipe plan`: the planner's choice for a model and a budget, without training."""

import json
import os
from pathlib import Path

from revpipe.cli.main import COMMANDS
from revpipe.cli.parser import Parser, given_settings
from revpipe.errors import ConfigError
from revpipe.experiments.parsing import Amount, Count, Size, parsed, settings_from
from revpipe.files import check_writable


def main(arguments: list[str]) -> None:
    parser = Parser(
        "revpipe plan",
        f"{COMMANDS['plan']}. Takes a run's flags; --schedule and --activations default to auto, and "
        "--out is a file for --plan to read. Under torchrun it also measures the link between the ranks.",
    )
    parser.add_argument("--ranks", metavar="X", help="plan for this many ranks from one process")
    parser.add_argument("--latency", metavar="X", default="0", help="seconds a message, with --ranks")
    parser.add_argument("--bandwidth", metavar="X", help="bytes a second, with --ranks")
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")
    parser.add_settings()
    given = parser.parse(arguments)
    started = int(os.environ.get("WORLD_SIZE", "1"))
    world = parsed(Count, given.ranks, "ranks") if given.ranks else started
    if started not in (1, world):
        raise ConfigError(f"--ranks is {world}, but {started} were started")
    settings = settings_from({"schedule": "auto", "activations": "auto", **given_settings(given)}).resolved(
        world
    )
    if settings.out:
        check_writable(Path(settings.out))
    latency = parsed(Amount, given.latency, "latency")
    bandwidth = parsed(Size, given.bandwidth, "bandwidth") if given.bandwidth else float("inf")

    from revpipe.experiments import setup
    from revpipe.experiments.launch import ranks_started
    from revpipe.experiments.task import Task
    from revpipe.schedule.transfers import Link

    assert settings.data_parallel
    with ranks_started(settings) as mesh:
        task, link = Task(settings, mesh.control, {}), Link(latency, bandwidth, serial=True)
        planner = setup.planner(task, mesh, world // settings.data_parallel, link if started == 1 else None)
        with setup.autocast(settings, mesh.device):
            plan = planner.plan((*setup.sample(task), {}))
        if mesh.rank == 0:
            print(json.dumps(plan.to_dict()) if given.json else plan)
            if settings.out:
                plan.save(settings.out)
