"""The commands that jobs run. They are lists of words and never pass through a shell, so paths stay paths."""

import hashlib
import os
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path
from typing import Any

from paper.project import Project, container_program
from paper.sweeps import Launch
from revpipe.errors import RevpipeError
from revpipe.experiments.sources import Module
from revpipe.files import write_json
from revpipe.schedule.table import is_file

_INSIDE = "/mnt/run"
# Runs in each node's task, to tell torchrun which node that is.
_NUMBERED = ["sh", "-c", 'PET_NODE_RANK="$SLURM_NODEID" exec "$@"', "sh"]


def _execute(command: list[str], log: Path, environment: dict[str, str] | None = None) -> None:
    with log.open("a") as file:
        print("$", shlex.join(command), file=file, flush=True)
        start = file.tell()
        status = subprocess.call(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, env=environment)
    if status:
        lines = log.read_bytes()[start:].decode(errors="replace").splitlines()
        causes = [line[line.index("revpipe: ") :] for line in lines if "revpipe: " in line] or lines
        raise RevpipeError(f"exit status {status}: {causes[-1] if causes else 'no output'} (see {log})")


def fetch(name: str, out: str, log: Path) -> None:
    _execute([sys.executable, "-m", "revpipe", "data", name, out], log)


def build_command(project: Project, program: str, recipe: str, image: str, root: bool) -> list[str]:
    config = project.config
    fakeroot = [] if root or config["wrapper"] else ["--fakeroot"]
    # The flag is parsed as CSV, so a value with a comma or a quote is quoted.
    pairs = (f"{key.upper()}={value}" for key, value in config["build_arguments"].items())
    arguments = [word for pair in pairs for word in ("--build-arg", _csv(pair))]
    return [
        *config["wrapper"],
        program,
        "build",
        "--force",
        *fakeroot,
        *arguments,
        *config["build_options"],
        image,
        recipe,
    ]


def _csv(text: str) -> str:
    return '"' + text.replace('"', '""') + '"' if re.search('[,"]', text) else text


def build_image(project: Project, recipe: str, image: str, log: Path) -> None:
    _execute(build_command(project, container_program(), recipe, image, os.geteuid() == 0), log)


class _Mounts:
    """Gives the container the files that a launch reads, read-only, and nothing else of the host."""

    def __init__(self, contained: bool) -> None:
        self._contained = contained
        self._targets: dict[str, str] = {}
        self._places: dict[str, str] = {}  # by target

    def readable(self, path: str) -> str:
        if not self._contained or Path(path).parts[0] == "results":
            return path
        return self._targets.setdefault(
            path, f"/mnt/input/{len(self._targets)}{'.csv' * path.lower().endswith('.csv')}"
        )

    def in_place(self, path: str) -> None:
        """Under the same name, since the user's code knows it by that."""
        if Path(path).parts[:1] != ("results",):
            self._places[os.path.normpath(os.path.join(_INSIDE, path))] = path

    def importable(self, name: str, module: Module) -> None:
        """A top-level module or package goes into the working directory, where a spec is looked for."""
        if "." not in name and (source := module.folders[0] if module.folders else module.file):
            self._places[f"{_INSIDE}/{source.name}"] = str(source)

    def options(self) -> list[str]:
        mounts = [("results", f"{_INSIDE}/results", "")] + [
            (s, target, ",ro") for s, target in self._targets.items()
        ]
        mounts += [(source, target, ",ro") for target, source in sorted(self._places.items())]
        specs = (
            f"type=bind,{_csv(f'src={Path(source).resolve()}')},{_csv(f'dst={target}')}{mode}"
            for source, target, mode in mounts
        )
        return [word for spec in specs for word in ("--mount", spec)]


def launch_command(
    project: Project, launch: Launch, variants_file: str, program: str | None, head: tuple[str, int] | None
) -> tuple[list[str], list[dict[str, Any]]]:
    """The command and its variants. With several nodes, `head` is the first's address and a free port."""
    config, mounts, variants = project.config, _Mounts(project.contained), []
    for run in launch.runs:
        schedule = run.settings.schedule if is_file(run.settings.schedule) else None
        paths = {
            "data_dir": project.data(run),
            "weights": project.weights(run),
            "plan": run.flags.get("plan"),
            "schedule": schedule,
        }
        for name, module in project.spec(run).items():
            mounts.importable(name, module)
        for path in run.settings.spec_files or ():
            mounts.in_place(path)
        variants.append(
            {**run.flags, **{k: mounts.readable(p) for k, p in paths.items() if p}, "out": run.folder}
        )

    nodes, each = project.shape(launch) if head else (1, launch.ranks)
    meeting = (
        [f"--master-addr={head[0]}", f"--master-port={head[1]}"]
        if head
        else ["--standalone", "--local-addr=127.0.0.1"]
    )
    command = ["python" if program else sys.executable, "-m", "torch.distributed.run", *meeting]
    command += [
        f"--nnodes={nodes}",
        f"--nproc_per_node={each}",
        "-m",
        "revpipe",
        f"--exp-mode={launch.experiment}",
    ]
    command += [
        f"--device={'cuda' if project.gpus else 'cpu'}",
        f"--variants={variants_file}",
        "--resume",
        "--overwrite",
    ]
    command += ["--alternate"] * launch.alternate
    interruptible = launch.experiment == "training" and "SLURM_JOB_ID" in os.environ
    if interruptible and len(launch.runs) == 1:
        minutes = project.minutes(launch)  # stop in good time: a signal leaves only seconds to save
        command.append(f"--time-limit={minutes - min(10, minutes / 5):g}")
    if program:
        accelerator = {"cpu": [], "cuda": ["--nv"], "rocm": ["--rocm"]}[config["accelerator"]]
        binds = [word for bind in config["binds"] for word in ("--bind", bind)]
        options = [
            "--no-home",
            "--no-mount",
            "cwd",
            "--pwd",
            _INSIDE,
            *mounts.options(),
            *accelerator,
            *binds,
        ]
        if interruptible and config["unpack_image"] and Path(program).name == "apptainer":
            options.append("--unsquash")  # Slurm's SIGTERM would end a FUSE mount before the run has saved
        options += config["exec_options"]
        command = [*config["wrapper"], program, "exec", *options, str(project.image), *command]
    if head:
        tasks = [
            f"--nodes={nodes}",
            f"--ntasks={nodes}",
            "--ntasks-per-node=1",
            f"--cpus-per-task={project.cpus_per_node(launch)}",
        ]
        gres = [f"--gres={project.gres(launch)}"] * project.gpus
        command = ["srun", *tasks, *gres, "--export=ALL", "--kill-on-bad-exit=1", *_NUMBERED, *command]
    return command, variants


def _environment(project: Project, launch: Launch) -> dict[str, str]:
    environment = dict(os.environ)
    if conf := environment.get("REVPIPE_SLURM_CONF"):
        environment.setdefault("SLURM_CONF", conf)
    # Snakemake sets these to the whole job's threads, and every rank would take that many.
    for name in ("OMP", "MKL", "OPENBLAS", "GOTO", "NUMEXPR"):
        environment[f"{name}_NUM_THREADS"] = str(project.threads_per_rank(launch))
    if launch.experiment == "profiling" and not launch.timed:
        environment["MALLOC_MMAP_THRESHOLD_"] = "16384"  # slow, but the resident size follows the tensors
    if project.image:
        # Slurm's, NCCL's and CUDA's variables must get in, so only those that bring code are kept out.
        environment = {
            k: v for k, v in environment.items() if not k.startswith(("PYTHON", "LD_PRELOAD", "VIRTUAL_ENV"))
        }
        environment |= {"TMPDIR": "/tmp", "REVPIPE_REVISION": "" if project.config["image"] else _revision()}
        with open(project.image, "rb") as image:
            environment["REVPIPE_IMAGE_DIGEST"] = f"sha256:{hashlib.file_digest(image, 'sha256').hexdigest()}"
    return environment


def _revision() -> str:
    try:
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()
    except OSError:
        return ""


def _first_node(environment: dict[str, str]) -> tuple[str, int]:
    """A batch script runs on its job's first node, so a port that is free here is free there."""

    def ask(*command: str) -> str:
        return subprocess.run(command, capture_output=True, text=True, check=True, env=environment).stdout

    nodes = ask("squeue", "--noheader", "--format=%N", f"--jobs={environment['SLURM_JOB_ID']}").strip()
    first = ask("scontrol", "show", "hostnames", nodes).split()[0]
    address = re.search(r"NodeAddr=(\S+)", ask("scontrol", "show", "node", first))
    with socket.socket() as probe:
        probe.bind(("", 0))
        return address[1] if address else first, probe.getsockname()[1]


def run_launch(project: Project, launch: Launch, log: Path) -> None:
    environment = _environment(project, launch)
    several = project.shape(launch)[0] > 1 and "SLURM_JOB_ID" in environment
    program, head = (
        container_program() if project.contained else None,
        _first_node(environment) if several else None,
    )
    command, variants = launch_command(project, launch, str(log.with_suffix(".json")), program, head)
    write_json(log.with_suffix(".json"), variants)
    try:
        _execute(command, log, environment)
    except RevpipeError:
        # A rank that runs out of memory records that as its run's result, but may have to end the job.
        if not all(Path(summary).exists() for summary in launch.summaries):
            raise
