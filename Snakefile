"""Reproduces the experiments. config.yaml says what runs, and the profile says where."""

import sys
from pathlib import Path

from snakemake.utils import min_version

min_version("9.0")
sys.path.insert(0, str(Path(workflow.basedir, "workflow", "scripts")))


# Read by common.smk, which is stricter than `configfile:`. --config and --configfile apply on top.
CONFIG_FILES = ["config.yaml", "profiles/slurm/site.yaml"]


report: "workflow/report/overview.rst"


include: "workflow/rules/common.smk"


rule all:
    default_target: True
    input:
        [f"figures/{name}.pdf" for name in project.possible(FIGURES)],
        [f"figures/{name}.{kind}" for name in project.possible(TABLES) for kind in FORMATS],


include: "workflow/rules/inputs.smk"
include: "workflow/rules/runs.smk"
include: "workflow/rules/artifacts.smk"


onstart:
    one_line_errors(project.check_ready, workflow.dag.needrun_jobs())
