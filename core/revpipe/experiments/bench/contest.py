"""One set-up's contest: time everyone in turn, then measure memory.

Memory and time come from separate launches, since the malloc setting that makes the resident size
meaningful also slows a step.
"""

import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from revpipe.errors import RevpipeError
from revpipe.experiments.bench import setups
from revpipe.experiments.bench.report import Score, report
from revpipe.experiments.bench.setups import Entries
from revpipe.experiments.parsing import settings_from
from revpipe.files import read_json, write_atomically, write_json
from revpipe.log import logger
from revpipe.measure.resident import DEFAULT_MALLOC


class Contest:
    def __init__(self, name: str, settings: dict[str, Any], ranks: int, out: Path) -> None:
        self._name, self._out, self._folder = name, out, out / name
        self._ranks = 1 if name in setups.ONE_RANK else ranks
        self._settings = {"threads": 1, **settings}
        self._parsed = settings_from({"model": "gpt-tiny", **self._settings}).resolved(self._ranks)
        self._scores: dict[str, Score] = {}

    def run(self) -> None:
        for phase in ("memory", "time"):
            shutil.rmtree(self._folder / phase, ignore_errors=True)
        if self._name == "one-gpu":
            entries = setups.with_offloading()
        elif self._ranks == 1:
            entries = setups.alone(self._installed("revlib"))
        elif self._name in setups.LIKE_FOR_LIKE:
            entries = setups.like_for_like()
        elif self._name in setups.REPLICATED:
            entries = setups.replicated()
        else:
            entries = setups.frugal(self._installed("deepspeed"))
        if self._parsed.steps:
            self._measure_time(entries)
        self._measure_memory(entries)
        text = report(self._name, self._scores, read_json(next(self._folder.glob("memory/*/run.json"))))
        write_atomically(self._out / f"{self._name}.md", text)
        scores = {name: vars(score) for name, score in self._scores.items()}
        write_json(
            self._out / f"{self._name}.json",
            {"format_version": 1, "settings": self._settings, "scores": scores},
        )
        print(text, flush=True)

    def _installed(self, peer: str) -> bool:
        if not find_spec(peer):
            logger.warning("%s is not installed, so it does not compete; see `make install-peers`", peer)
        return find_spec(peer) is not None

    def _measure_memory(self, entries: Entries) -> None:
        self._launch("memory", entries, {"measure": "memory"})
        for name in entries:
            summary, score = self._summary("memory", name), self._scores.setdefault(name, Score())
            score.peak_bytes = max(summary["peak_activation_bytes"])
            score.rss_bytes = max(summary.get("peak_rss_bytes", [0])) or None
            score.bytes_sent = sum(summary.get("bytes_sent_per_step", [])) or None

    def _measure_time(self, entries: Entries) -> None:
        self._launch("time", entries, {"measure": "time"})
        for name in entries:
            folder, score = self._folder / "time" / name, self._scores.setdefault(name, Score())
            score.seconds = [
                json.loads(line)["seconds"] for line in (folder / "metrics.jsonl").read_text().splitlines()
            ]
            score.oversubscribed = self._summary("time", name)["oversubscribed"]

    def _summary(self, phase: str, name: str) -> dict[str, Any]:
        summary = read_json(self._folder / phase / name / "summary.json")
        if summary["status"] != "finished":
            raise RevpipeError(f"{name} ran out of memory; choose a smaller model with --set")
        return summary

    def _launch(self, phase: str, entries: Entries, changes: dict[str, Any]) -> None:
        folder = self._folder / phase
        folder.mkdir(parents=True, exist_ok=True)
        variants = [
            {**self._settings, **own, **changes, "out": str(folder / name)} for name, own in entries.items()
        ]
        write_json(folder / "variants.json", variants)
        command = torchrun(
            self._ranks, "revpipe", "--exp-mode=profiling", f"--variants={folder}/variants.json"
        )
        logger.info("%s: %s, %d contestants", self._name, phase, len(entries))
        if phase == "memory":
            run_logged(command, folder, self._parsed.threads, MALLOC_MMAP_THRESHOLD_="16384")
        else:
            malloc = {DEFAULT_MALLOC: "1"} if self._name in setups.LIKE_FOR_LIKE else {}
            run_logged([*command, "--alternate"], folder, self._parsed.threads, **malloc)


def torchrun(ranks: int, module: str, *arguments: str) -> list[str]:
    """Return the command that runs `module` on that many ranks of this machine."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    return [*launcher, f"--nproc_per_node={ranks}", "-m", module, *arguments]


def run_logged(command: list[str], folder: Path, threads: int | None, **variables: str) -> None:
    """Its output goes to the file `log` in that folder."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}"  # DeepSpeed's ninja
    environment = {"KINETO_LOG_LEVEL": "6", **os.environ, "OMP_NUM_THREADS": str(threads), "PATH": path}
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "log").open("a") as log:
        if subprocess.call(command, stdout=log, stderr=log, env=environment | variables):
            raise RevpipeError(f"a launch failed; see {folder / 'log'}")
