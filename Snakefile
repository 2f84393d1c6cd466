"""Reproduces the experiments. config.yaml says what runs, and the profile says where."""

import atexit
import sys

from snakemake.utils import min_version

min_version("9.27")
sys.path.insert(0, f"{workflow.basedir}/workflow/scripts")

# --configfile and --config apply on top. launches/config.py says why these are no `configfile:`.
CONFIG_FILES = ["config.yaml", "profiles/slurm/site.yaml"]


report: "workflow/report/overview.rst"


include: "workflow/rules/common.smk"


rule all:
    default_target: True
    input:
        expand("figures/{name}.pdf", name=possible("figures")),
        expand("figures/{name}.{kind}", name=possible("tables"), kind=["tex", "csv", "md"]),
        [job.done for job in scale.launches.values()],


include: "workflow/rules/inputs.smk"
include: "workflow/rules/runs.smk"
include: "workflow/rules/artifacts.smk"


onstart:
    print(scale.bill(pending()), flush=True)
    explained(scale.check_ready, pending(), IMAGE and APPTAINER)
    if workflow.touch and any(job.name == "build_image" for job in workflow.dag.needrun_jobs()):
        raise WorkflowError(f"--touch would pass an old image off as new; first make the target {IMAGE}")
    for job in pending():
        job.mark.begin(adopt=workflow.touch)


onsuccess:
    if config["rehearse"]:
        shell("cat figures/site.md figures/cost.md 2>/dev/null || :")


atexit.register(lambda: workflow.dryrun and workflow.dag and print(scale.bill(pending())))  # it has no hook
