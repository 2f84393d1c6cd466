"""The package, installed outside the checkout as users install it."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import yaml

import revpipe
from launching import ROOT, TINY, environment, flags, summary


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]


@pytest.mark.slow
@pytest.mark.parametrize("route", ["wheel", "git"])
def test_the_installed_package_trains(tmp_path, route):
    source, target = tmp_path / "source", tmp_path / "installed"
    shutil.copytree(
        ROOT / "core", source / "core", ignore=shutil.ignore_patterns("*.egg-info", "__pycache__")
    )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    if route == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", source)
        (package,) = source.glob("dist/*.whl")
    else:
        git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=source"]):
            run(*git, *arguments)
        package = f"git+{source.as_uri()}"
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    run(sys.executable, "-m", "pip", "install", *offline, "--target", target, package)
    shutil.rmtree(source)
    arguments = flags({**TINY, "steps": 2, "out": "run"})
    run(target / "bin/revpipe", *arguments, cwd=tmp_path, env={**environment(), "PYTHONPATH": str(target)})
    assert summary(tmp_path / "run")["steps"] == 2
    assert json.loads((tmp_path / "run/run.json").read_text())["source"]["path"].startswith(
        f"{target}{os.sep}"
    )


def test_the_citation_is_of_this_version():
    assert yaml.safe_load((ROOT / "CITATION.cff").read_text())["version"] == revpipe.__version__
