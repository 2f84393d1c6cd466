"""A scratch copy of the project, for tests that run Snakemake."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from launching import ROOT

PARTS = ("Makefile", "Snakefile", "config.yaml", "pyproject.toml", "constraints.txt", "README.md", "LICENSE")
FOLDERS = ("core", "workflow", "profiles", "containers", "results/reference")


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program}")


class Checkout:
    def __init__(self, path, small=True):
        self.path = Path(path)
        for folder in (folder for folder in FOLDERS if (ROOT / folder).exists()):
            shutil.copytree(
                ROOT / folder, self.path / folder, ignore=shutil.ignore_patterns("*.sif", "__pycache__")
            )
        for part in PARTS:
            shutil.copy(ROOT / part, self.path)
        (self.path / ".venv").symlink_to(sys.prefix)  # as after `make install`, the path is the checkout's
        if small:
            scale = yaml.safe_load((ROOT / "tests/support/small.yaml").read_text())
            self.edit("config.yaml", lambda config: config["scales"].update(quick=scale))

    def edit(self, file, change):
        content = yaml.safe_load((self.path / file).read_text())
        change(content)
        (self.path / file).write_text(yaml.safe_dump(content, sort_keys=False))

    def follow_the_guide(self):
        """Add the spec and the scale `mine` of docs/own-experiment.md."""
        guide = (ROOT / "docs/own-experiment.md").read_text()
        spec, scale = (re.search(f"```{kind}\n(.*?)```", guide, re.S)[1] for kind in ("python", "yaml"))
        (self.path / "my_model.py").write_text(spec)
        self.edit("config.yaml", lambda config: config["scales"].update(yaml.safe_load(scale)))

    def start(self, *arguments):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        command = [self.path / ".venv/bin/python", "-m", "snakemake", *arguments]
        return subprocess.Popen(command, cwd=self.path, **pipes)

    def finish(self, process, check=True):
        try:
            output = process.communicate()[0]
        finally:
            process.kill()
        logs = (
            f"== {log}\n{log.read_text()[-2500:]}"
            for folder in ("results", ".snakemake/slurm_logs")
            for log in (self.path / folder).rglob("*.log")
            if log.parent.name == "attempts" or folder != "results"
        )
        assert (process.returncode == 0) == check, output[-4000:] + "\n".join(logs)
        return output

    def snakemake(self, *arguments, check=True):
        return self.finish(self.start(*arguments), check)

    def pending(self, *arguments):
        """The jobs that would run, by the names of their logs."""
        return set(
            re.findall(r"^    log: .*/(.*)\.log$", self.snakemake("--dry-run", *arguments), re.MULTILINE)
        )

    def commands(self, *arguments):
        """What `-np` prints for each job, by the name of its log."""
        jobs = re.findall(
            r"    log: [^\n]*/([^\n]*)\.log\n(.*?)\n(?:\n|Job stats)", self.snakemake("-np", *arguments), re.S
        )
        return dict(jobs)
