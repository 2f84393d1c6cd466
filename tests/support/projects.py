"""The workflow's launches for the shipped configuration with some changes, without Snakemake."""

import copy

import yaml

from launches.config import checked
from launches.scale import Scale
from launching import ROOT

CLEAN = yaml.safe_load((ROOT / "config.yaml").read_text())
CLEAN |= yaml.safe_load((ROOT / "profiles/slurm/site.yaml").read_text())


def project(group=None, **top):
    config = {**copy.deepcopy(CLEAN), **top}
    if group is not None:
        config["scales"]["quick"] = {"training": {"mine": group}}
    return Scale(checked(config))
