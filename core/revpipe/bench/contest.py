"""One set-up's contest: screen the peers, then measure memory, then time everyone in turn.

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

import torch

from revpipe.bench import setups
from revpipe.bench.launch import torchrun
from revpipe.bench.report import Score, report
from revpipe.bench.setups import BASELINES, Entries
from revpipe.errors import RevpipeError
from revpipe.experiments.peers.pipelines import SPLIT_BACKWARD
from revpipe.experiments.settings import Settings
from revpipe.files import read_json, write_atomically, write_json

_SCREENING_ROUNDS = 3


class Contest:
    def __init__(self, name: str, settings: dict[str, Any], ranks: int, out: Path) -> None:
        self._name, self._out, self._folder = name, out, out / name
        self._ranks = 1 if name == "one-process" else ranks
        self._settings = {"threads": 1, **settings}
        self._parsed = Settings.parsed({"model": "gpt-tiny", **self._settings}).resolved(self._ranks)
        self._scores: dict[str, Score] = {}

    def run(self) -> None:
        for phase in ("screen", "memory", "time"):
            shutil.rmtree(self._folder / phase, ignore_errors=True)
        if self._ranks == 1 or self._name in setups.LIKE_FOR_LIKE:
            entries = setups.alone(self._installed("revlib")) if self._ranks == 1 else setups.like_for_like()
            self._measure_time(entries)
            self._measure_memory(entries)
        else:
            self._against_pipelines()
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
            print(
                f"{peer} is not installed, so it does not compete; see `make install-peers`", file=sys.stderr
            )
        return find_spec(peer) is not None

    def _against_pipelines(self) -> None:
        peers = setups.peers(self._installed("deepspeed"))
        if torch.__version__ < "2.13" and (self._parsed.device == "cpu" or not torch.cuda.is_available()):
            # There torch's V schedules send to their own rank, which gloo cannot.
            peers = {name: own for name, own in peers.items() if not own["schedule"].endswith("-v")}
        if self._parsed.compile:
            peers = {name: own for name, own in peers.items() if own["schedule"] not in SPLIT_BACKWARD}
        if not self._parsed.steps:  # other schedules only hold more
            lean = {name: peers[name] for name in peers if name.endswith("-1f1b-checkpoint")}
            self._measure_memory(lean | setups.frugal())
            return
        peers = self._finalists(self._admitted(peers))
        self._measure_memory(peers)
        budgets = {name: min(self._scores[name].peaks()) for name in peers if name.endswith("checkpoint")}
        ours = self._admitted(setups.frugal() | setups.fast(budgets))
        self._measure_time(peers | ours)
        # Under the very plans that were timed.
        self._measure_memory(
            {
                name: {**own, "plan": str(self._folder / "time" / name / "plan.json")}
                for name, own in ours.items()
            }
        )

    def _admitted(self, entries: Entries) -> Entries:
        if self._name not in setups.FRONTIER_ONLY:
            return entries
        return {name: own for name, own in entries.items() if own.get("activations") != "store"}

    def _finalists(self, peers: Entries) -> Entries:
        """The baselines, DeepSpeed, and torch's fastest schedule in each mode, found on a shallow model."""
        tried = {name: own for name, own in peers.items() if own["engine"] == "torch"}
        shallow = {"depth": 2 * self._ranks, "steps": _SCREENING_ROUNDS, "measure": "time"}
        self._launch("screen", tried, shallow)
        rates = {name: self._summary("screen", name)["samples_per_second"] for name in tried}
        best = [
            max((name for name in tried if name.endswith(mode)), key=rates.__getitem__)
            for mode in {own["activations"] for own in tried.values()}
        ]
        return {name: own for name, own in peers.items() if name in (*BASELINES, *best) or name not in tried}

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
            score.plan = read_json(folder / "run.json")["plan"]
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
        environment = {**os.environ, "OMP_NUM_THREADS": str(self._parsed.threads)}
        environment["PATH"] = (
            f"{Path(sys.executable).parent}{os.pathsep}{environment.get('PATH', '')}"  # DeepSpeed's ninja
        )
        environment |= {"MALLOC_MMAP_THRESHOLD_": "16384"} if phase == "memory" else {}
        print(f"{self._name}: {phase}, {len(entries)} contestants", file=sys.stderr, flush=True)
        with (folder / "log").open("a") as log:
            if subprocess.call(
                command + ["--alternate"] * (phase != "memory"), stdout=log, stderr=log, env=environment
            ):
                raise RevpipeError(f"a launch failed; see {folder / 'log'}")
