"""What the experiments share: the ranks agree on a run, and rank 0 keeps its folder."""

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
from revpipe.log import logger
from revpipe.plan.plan import Plan
from revpipe.streams import kernels


class Run:
    path: Path
    lasting: dict[str, int]
    token: str | None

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
        """Claim the folder, once the run is known to be possible. Return what `RunFolder.claim` does."""
        settings, state, self._model = self.settings, "", model
        with self.control.together():
            if self.mesh.rank == 0:
                self.folder = RunFolder(settings.out, settings.exp_mode)
                state = self.folder.claim(self._record(plan), settings.resume, settings.overwrite)
                if plan and state == "fresh":
                    plan.save(self.folder.path / "plan.json")
        state, self.opened = self._shared(state), True
        if state == "finished":
            self.say(f"{self.path} is already finished")
        return state

    def go_on(self, plan: Plan, from_start: bool) -> None:
        """Record that a run which `open` found to be "resumed" now goes on, or else starts again."""
        with self.control.together():
            if self.folder:
                (self.folder.start if from_start else self.folder.go_on)(self._record(plan))
                plan.save(self.path / "plan.json")
        self._shared("")

    def _shared(self, state: str) -> str:
        """Tell all ranks of the folder, and return rank 0's `state`."""
        own = self.folder and (state, self.folder.path, self.folder.lasting, self.folder.token)
        shared = self.control.gather(own)[0]
        assert shared
        state, self.path, self.lasting, self.token = shared
        return state

    def _record(self, plan: Plan | None) -> dict[str, Any]:
        settings, model = self.settings, self._model
        ranks = {"ranks": self.mesh.world} if settings.exp_mode == "profiling" else {}
        return {
            "started": datetime.now(UTC).isoformat(timespec="seconds"),
            "settings": asdict(settings.with_microbatches(plan.num_microbatches if plan else None)),
            "identity": {**settings.identity(), **model.identity, "data": self.data.digest, **ranks},
            "architecture": model.architecture,
            "data": {"sha256": self.data.digest, "shape": self.data.shape, "classes": self.data.classes},
            **provenance.software(),
            "backend": dist.get_backend() if self.mesh.world > 1 else None,
            "kernels": self.kernels,
            "ranks": self.ranks,
            "plan": plan and plan.to_dict(),
        }

    def say(self, text: str) -> None:
        if self.mesh.rank == 0:
            logger.info("%s", text)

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
