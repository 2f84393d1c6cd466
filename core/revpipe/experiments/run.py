"""What the experiments share: the ranks agree on a run, and rank 0 keeps its folder."""

import sys
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch.distributed as dist

from revpipe.distributed.mesh import Mesh
from revpipe.experiments import provenance
from revpipe.experiments.datasets import Listings
from revpipe.experiments.folder import RunFolder, naming, write_summary
from revpipe.experiments.settings import Settings
from revpipe.experiments.task import Description, Task
from revpipe.files import read_json, write_json
from revpipe.plan.plan import Plan
from revpipe.streams import kernels


class Run:
    def __init__(self, settings: Settings, mesh: Mesh, listings: Listings) -> None:
        self.mesh, self.control, self.device = mesh, mesh.control, mesh.device
        local = ("device", "threads", "workers", "data_dir", "timeout")
        mesh.control.agree(
            {key.replace("_", "-"): value for key, value in asdict(settings).items() if key not in local}
        )
        self.task = Task(settings, mesh.control, listings)
        self.settings, self.data = self.task.settings, self.task.data
        self.ranks = mesh.control.gather(provenance.hardware(self.device))
        names = mesh.control.gather(kernels.name(self.device.type))
        self.kernels = "eager" if "eager" in names else names[0]  # one slow rank holds up all
        self.folder: RunFolder | None = None  # on rank 0
        self.opened = False

    def open(self, model: Description, plan: Plan | None = None) -> str:
        """Claim the folder, once the run is known to be possible. Returns what `RunFolder.claim` does."""
        settings, state = self.settings, None
        with self.control.together():
            if self.mesh.rank == 0:
                self.folder = RunFolder(settings.out, settings.exp_mode)
                ranks = {"ranks": self.mesh.world} if settings.exp_mode == "profiling" else {}
                record = {
                    "started": datetime.now(UTC).isoformat(timespec="seconds"),
                    "settings": asdict(settings.with_microbatches(plan.num_microbatches if plan else None)),
                    "identity": {**settings.identity(), **model.identity, "data": self.data.digest, **ranks},
                    "architecture": model.architecture,
                    "data": {
                        "sha256": self.data.digest,
                        "shape": self.data.shape,
                        "classes": self.data.classes,
                    },
                    **provenance.software(),
                    "backend": dist.get_backend() if self.mesh.world > 1 else None,
                    "kernels": self.kernels,
                    "ranks": self.ranks,
                    "plan": plan and plan.to_dict(),
                }
                verdict = self.folder.claim(record, settings.resume, settings.overwrite)
                state = verdict, self.folder.path, self.folder.lasting
                if plan and state[0] != "finished":
                    plan.save(self.folder.path / "plan.json")
        shared = self.control.gather(state)[0]
        assert shared
        self.path: Path = shared[1]
        self.lasting: dict[str, int] = shared[2]
        self.opened = True
        if shared[0] == "finished":
            self.say(f"{self.path} is already finished")
        return shared[0]

    def replan(self, plan: Plan) -> None:
        """Record that this plan has replaced the one that the run was opened with."""
        settings = self.settings.with_microbatches(plan.num_microbatches)
        with self.control.together():
            if self.folder:
                plan.save(self.path / "plan.json")
                record = read_json(self.path / "run.json")
                record["settings"] |= {
                    k: getattr(settings, k) for k in ("num_microbatches", "microbatch_size")
                }
                write_json(self.path / "run.json", {**record, "plan": plan.to_dict()})

    def say(self, text: str) -> None:
        if self.mesh.rank == 0:
            print(text, file=sys.stderr, flush=True)

    def log(self, row: dict[str, Any]) -> None:
        if self.folder:
            self.folder.log(row)

    def finish(self, summary: dict[str, Any], headline: str) -> None:
        self.control.gather(None)  # every rank's files are complete
        with self.control.together():
            if self.folder:
                with naming(self.path / "summary.json"):
                    write_summary(self.path, summary)
                self.folder.close()
                print(f"{self.path}: {headline}", flush=True)
