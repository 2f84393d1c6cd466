import os
import re
import shlex
import shutil
from pathlib import Path

from launches.config import checked, read
from launches.scale import Scale
from launches.schema import Site
from snakemake.settings.types import DeploymentMethod

from revpipe.errors import RevpipeError


def explained(function, *arguments):
    """Bad input ends with its message, and no traceback."""
    try:
        return function(*arguments)
    except RevpipeError as error:
        raise WorkflowError(str(error)) from None


def configured():
    given = workflow.config_settings
    typed = dict(argument.split("=", 1) for argument in given.config_args)  # Snakemake's numbers, as text
    overrides = {k: typed[k].strip("'\"") if isinstance(v, int | float) else v for k, v in given.config.items()}
    return Scale(checked(*map(read, [*CONFIG_FILES, *given.configfiles]), overrides))


def launch(wildcards):
    return scale.launches[wildcards.experiment, wildcards.launch]


def sbatch(options):
    return shlex.join(options + config["sbatch_options"]) or None


def on_nodes(job, resources):
    options = [f"--nodes={resources.nodes}", f"--cpus-per-task={resources.cpus_per_task}"]
    options += [f"--gres={resources.gres}"] if resources.get("gres") else []
    return ["workflow/bin/on-nodes", str(job.ranks), *options, "--"] if resources.nodes > 1 else []


def launcher(job, nodes):
    """Small runs on this machine's CPUs would spend most of their time loading torch on every rank."""
    if nodes == 1 and config["accelerator"] == "cpu" and not IMAGE:
        return f"python3 -m revpipe fork {job.ranks}"
    alone = " --standalone --local-addr=127.0.0.1" if nodes == 1 else ""
    return f"torchrun --nnodes={nodes}{alone} --nproc_per_node={job.ranks // nodes} -m revpipe"


def in_container(job):
    """`container:` would bind the whole project, take no option for one job, and swallow a launch's srun."""
    tops = (m.folders[0] if m.folders else m.file for name, m in job.modules.items() if "." not in name)
    words = ["workflow/bin/contained", IMAGE, *(f"-r{p}" for p in job.paths), *(f"-m{t}" for t in tops), "--"]
    words += [*config["wrapper"], APPTAINER, "exec", "--no-home", "--no-mount=cwd", "--pwd=/mnt/run"]
    # Older Apptainers' --rocm binds the host's libraries over those of torch's wheel.
    words += {"cpu": [], "cuda": ["--nv"], "rocm": ["--bind=/dev/kfd,/dev/dri"]}[config["accelerator"]]
    command = shlex.join(words + [f"--bind={bind}" for bind in config["binds"]] + config["exec_options"])
    if job.experiment == "training" and config["unpack_image"] and APPTAINER == "apptainer":
        command += " ${SLURM_JOB_ID:+--unsquash}"  # Slurm's SIGTERM would end a FUSE mount before the save
    return f"\\\n  {command} {shlex.quote(IMAGE)}"


def pending():
    return [launch(job.wildcards) for job in workflow.dag.needrun_jobs(exclude_finished=False) if job.wildcards.get("launch")]


def runs_in(*sources):
    """Of each EXPERIMENT or EXPERIMENT/GROUP, with their launches."""
    runs = ((run, job) for job in scale.launches.values() for run in job.runs)
    return [(r, job) for r, job in runs if {r.experiment, f"{r.experiment}/{r.labels['group']}"} & {*sources}]


def available(folder=None):
    """The tidy tables for which the scale has runs, or else those that stand in the folder."""
    if scale.launches and folder in (None, RESULTS):
        names = {name for name, sources in ARTIFACTS["tidy"].items() if runs_in(*sources)}
        return names | {"fit"} if scale.predicts_fit else names
    return {file.stem for file in Path(folder or RESULTS).glob("*.csv")}


def possible(kind):
    return [name for name, tables in ARTIFACTS[kind].items() if available().issuperset(tables)]


def tidy_tables(kind, name):
    if name in ARTIFACTS[kind] and name not in possible(kind):
        raise WorkflowError(f"the scale {config['scale']} has no runs for {name}")
    tables, optional = ARTIFACTS[kind].get(name, []), ARTIFACTS["optional"].get(name, [])
    # A compared scale is left out of an artifact that it has no tables for, unless it has none at all.
    shown = [folder for folder in scale.shown if available(folder).issuperset(tables) or not available(folder)]
    return [
        f"{folder}/{table}.csv"
        for folder in ([RESULTS] if "site" in tables else shown)
        for table in tables + [table for table in optional if table in available(folder)]
    ]


scale = explained(configured)
config.clear()
config.update(scale.config)
ARTIFACTS, RESULTS, ENVIRONMENT = read("workflow/artifacts.yaml"), scale.results, "../envs/revpipe.yaml"
APPTAINER = next(filter(shutil.which, ["apptainer", "singularity"]), "apptainer")
CONTAINED = DeploymentMethod.APPTAINER in workflow.deployment_settings.deployment_method
IMAGE = os.path.expanduser(config["image"] or f"containers/{config['accelerator']}.sif") if CONTAINED else None

# Snakemake hands a Slurm job the project's path and its own interpreter's without quoting them.
if re.search(r"""[$`\\]|'.*"|".*'""", os.getcwd()):
    raise WorkflowError(f"move the project from {os.getcwd()} to a path without $, `, \\ or both kinds of quote")
os.environ.update(PATH=f"{Path.cwd()}/workflow/bin/slurm:{Path(sys.executable).parent}:{os.getenv('PATH')}")
if Path(sys.executable).is_relative_to(Path.cwd()):
    sys.executable = os.path.relpath(sys.executable)
os.environ.setdefault("REVPIPE_SLURM_CONF", os.getenv("SLURM_CONF", ""))  # these two are for bin/slurm
os.environ.update(REVPIPE_CLUSTERS=config["clusters"] or "")

# Snakemake gives these libraries all of a job's threads, in every rank. Without that they follow OpenMP.
shell.prefix("set -euo pipefail; trap : TERM; unset {{MKL,OPENBLAS,GOTO,NUMEXPR}}_NUM_THREADS; ")
