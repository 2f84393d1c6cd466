"""The headline command on real Slurm, in a real container. Run with `make test-cluster`."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import yaml

from checkout import Checkout
from launching import ROOT, rows, run_here
from slurm import ask, private_slurm, wait_until

pytestmark = pytest.mark.cluster
HEADLINE = ("--profile", "profiles/slurm", "all")
SITE = "profiles/slurm/site.yaml"


@pytest.fixture(scope="module")
def slurm():
    with private_slurm() as folder:
        yield folder


def works(*command):
    return subprocess.run(command, capture_output=True).returncode == 0


@pytest.fixture(scope="module")
def site():
    """This machine's settings: no image registry, the host's pip configuration, and maybe no privileges."""
    base = os.environ["REVPIPE_BASE_IMAGE"]
    wrapper = [] if works("apptainer", "exec", base, "true") else ["unshare", "-r"]
    has_fuse = works(*wrapper, "apptainer", "exec", base, "true")
    pip = dict(re.findall(r"\.([\w-]+)='(.*)'", ask(sys.executable, "-m", "pip", "config", "list")))
    options, binds = [], []
    for key in ("cert", "find-links", "index-url"):
        for value in pip.get(key, "").split():
            if os.path.exists(value):
                binds += ["--bind", f"{value}:/mnt/{key}:ro"]
            options.append(f"--{key}={f'/mnt/{key}' if os.path.exists(value) else value}")
    index = {"TORCH_INDEX": "default"} if "find-links" in pip else {}
    return {
        "cpu_ranks_per_node": 2,
        "exec_options": [] if has_fuse else ["--unsquash"],
        "wrapper": wrapper,
        "build_options": [*binds, "--mksquashfs-args", "-comp zstd -Xcompression-level 1"],
        "build_arguments": {
            "BOOTSTRAP": "localimage",
            "BASE": base,
            "PIP_OPTIONS": " ".join(["--quiet", *options]),
            **index,
        },
    }


def prepared(path, site):
    checkout = Checkout(path)
    checkout.edit(SITE, lambda settings: settings.update(site))
    polling = {"slurm-init-seconds-before-status-checks": 2, "seconds-between-status-checks": 2}
    checkout.edit("profiles/slurm/config.yaml", lambda profile: profile.update(polling))
    return checkout


def widen(config):
    scale = config["scales"]["quick"]
    scale["training"]["vision"]["settings"]["ranks"] = 4
    llama = {"model": "revllama-tiny", "corpus": "language-reference", "depth": 2, "width": 16, "context": 16}
    search = {
        "ranks": 2,
        "method": "reverse",
        "batch_size": 2,
        "measure": "time,context",
        "context_budget": "2MiB",
    }
    scale["profiling"]["context"] = {"settings": llama | search | {"loss_chunk": 16, "steps": 2}}
    waiting = {"ranks": 4, "method": "reverse", "width": 16, "batch_size": 4, "emulate": 0.001}
    scale["profiling"]["emulated"] = {"settings": waiting | {"measure": "time", "steps": 2}}


@pytest.fixture(scope="module")
def reproduced(slurm, site, tmp_path_factory):
    checkout = prepared(tmp_path_factory.mktemp("cluster") / "it's my prøject", site)
    checkout.edit("config.yaml", widen)
    spelt = {"time_limit": "0-0:25", "sbatch_options": ["--mail-type FAIL", "-p gpu-nodes"]}
    checkout.edit(SITE, lambda settings: settings.update(spelt))
    checkout.snakemake(*HEADLINE)
    return checkout


def jobs(wildcards):
    found = ask("scontrol", "--oneliner", "show", "jobs").splitlines()
    return [job for job in found if re.search(rf"Comment=rule_\w+_wildcards_{wildcards} ", job)]


def test_the_headline_command_builds_the_image_runs_in_it_and_draws(reproduced):
    (build,) = jobs("cpu")
    assert "JobState=COMPLETED" in build
    digest = hashlib.sha256((reproduced.path / "containers" / "cpu.sif").read_bytes()).hexdigest()
    records = [json.loads(file.read_text()) for file in reproduced.path.glob("results/quick/*/*/run.json")]
    assert {record["settings"]["exp_mode"] for record in records} == {"training", "profiling", "actv_err"}
    for record in records:
        assert record["image_digest"] == f"sha256:{digest}"
        assert record["kernels"] == "llvm"
        assert record["source"]["path"].startswith("/opt/venv/")
        if record["settings"]["exp_mode"] == "training":
            assert [rank["slurm_node"] for rank in record["ranks"]] == ["n1", "n1", "n2", "n2"]
    for wanted in ("OverSubscribe=NO", "TimeLimit=00:25:00", "MailType=FAIL", "Partition=gpu-nodes"):
        assert wanted in jobs("profiling_throughput")[0]
    for name in ("throughput", "context", "training", "activation_error"):
        assert (reproduced.path / "figures" / f"{name}.pdf").read_bytes().startswith(b"%PDF")
    assert not reproduced.pending(*HEADLINE)


def test_touch_does_not_pass_an_old_image_off_as_new(slurm, site, tmp_path):
    checkout = prepared(tmp_path, site)
    (tmp_path / "containers/cpu.sif").touch()
    assert "first make the target" in checkout.snakemake("--touch", "runs", "--sdm", "apptainer", check=False)
    assert "container-cpu" in checkout.pending("runs", "--sdm", "apptainer")


def test_sbatch_reads_each_time_as_the_other_tests_expect(slurm):
    for text, minutes in yaml.load((ROOT / "tests/cluster/times.yaml").read_text(), yaml.BaseLoader).items():
        job = ask(
            "sbatch", "--parsable", "--hold", f"--time={text}", "--output=/dev/null", "--wrap=true"
        ).strip()
        limit = re.search(r"TimeLimit=(?:(\d+)-)?(\d+):(\d+):00", ask("scontrol", "show", "job", job))
        ask("scancel", job)
        assert (int(limit[1] or 0) * 24 + int(limit[2])) * 60 + int(limit[3]) == int(minutes), text


def test_losses_equal_the_local_profiles(reproduced, tmp_path):
    local = Checkout(tmp_path)
    local.snakemake("results/quick/training.csv")
    for run in ("vision-store", "vision-reverse"):
        assert rows(local.path / "results/quick/training" / run) == rows(
            reproduced.path / "results/quick/training" / run
        )


@pytest.fixture
def with_image(reproduced, site, tmp_path):
    return prepared(tmp_path / "project", {**site, "image": str(reproduced.path / "containers" / "cpu.sif")})


def lines(file):
    return file.read_text().count("\n") if file.exists() else 0


def test_a_cancelled_or_preempted_job_is_retried_resumes_and_ends_with_the_same_losses(with_image, tmp_path):
    text = tmp_path / 'it\'s "a" tëxt, $(touch pwned).txt'
    text.write_text("The quick brown fox jumps over the lazy dog.\n" * 200)
    settings = {
        "model": "revgpt-tiny",
        "depth": 2,
        "width": 16,
        "context": 8,
        "batch_size": 4,
        "dropout": 0.1,
    }
    settings |= {"num_microbatches": 2, "steps": 1000, "data_dir": str(text)}
    scale = {"training": {"long": {"settings": {**settings, "ranks": 2}}}}
    with_image.edit("config.yaml", lambda config: config["scales"].update(quick=scale))
    run = with_image.path / "results/quick/training/long"

    snakemake = with_image.start("--profile", "profiles/slurm", "results/quick/training/long.done")
    metrics = run / "metrics.jsonl"
    preempt = [
        "sbatch",
        "--partition=urgent",
        "--nodes=2",
        "--exclusive",
        "--output=/dev/null",
        "--wrap=true",
    ]
    for steps, interruption in ((100, ["scancel", "--user=root"]), (400, preempt)):
        wait_until(lambda steps=steps: snakemake.poll() is not None or lines(metrics) > steps, "training")
        ask(*interruption)
    with_image.finish(snakemake)

    states = [re.search(r"JobState=(\w+)", job)[1] for job in jobs("training_long")]
    assert states == ["CANCELLED", "PREEMPTED", "COMPLETED"]
    attempts = sorted(with_image.path.glob("results/quick/logs/attempts/training_long-*"))
    assert ["got SIGTERM" in log.read_text() for log in attempts] == [True, True]
    logs = (with_image.path / "results/quick/logs/training_long.log").read_text()
    assert 400 < int(re.findall(r"resuming after step (\d+)", logs)[-1]) < 1000
    run_here(out=tmp_path / "whole", **settings)
    assert rows(run) == rows(tmp_path / "whole")
    assert not list(tmp_path.rglob("pwned"))


@pytest.mark.parametrize(("ranks", "nodes"), [(2, 1), (4, 2)])
def test_a_gpu_rule_gets_its_gpus_and_one_launcher_a_node(with_image, tmp_path, monkeypatch, ranks, nodes):
    # There is no GPU to run on, so a program under Apptainer's other name notes each start and fails.
    (tmp_path / "bin").mkdir()
    recorder = tmp_path / "bin" / "singularity"
    recorder.write_text(
        f'#!/bin/sh\necho "$SLURMD_NODENAME $CUDA_VISIBLE_DEVICES $*" >> {tmp_path}/starts\nsleep 2\nexit 1\n'
    )
    recorder.chmod(0o755)
    others = [
        folder
        for folder in os.environ["PATH"].split(os.pathsep)
        if not shutil.which("apptainer", path=folder)
    ]
    monkeypatch.setenv("PATH", os.pathsep.join([str(tmp_path / "bin"), *others]))
    gpus = {"accelerator": "cuda", "gpus_per_node": 2, "cpus_per_gpu": 2, "partition": "gpu-nodes"}
    with_image.edit(SITE, lambda settings: settings.update(gpus))
    scale = {"actv_err": {f"gpus{ranks}": {"settings": {"ranks": ranks}}}}
    with_image.edit("config.yaml", lambda config: config["scales"].update(quick=scale))
    with_image.snakemake("--profile", "profiles/slurm", "results/quick/errors.csv", check=False)

    (job,) = jobs(f"actv_err_gpus{ranks}")
    for wanted in ("TresPerNode=gres.gpu:2", f"NumNodes={nodes}", "Partition=gpu-nodes"):
        assert re.search(wanted, job), job
    starts = sorted(line.split() for line in (tmp_path / "starts").read_text().splitlines())
    assert len({words[0] for words in starts}) == len(starts) == nodes
    for words in starts:
        assert words[1] == "0,1"
        assert {"--nv", "--nproc_per_node=2", f"--nnodes={nodes}", "--device=cuda"} <= set(words)


def test_a_users_spec_runs_in_the_container_with_the_files_that_it_needs(with_image):
    with_image.follow_the_guide()
    (with_image.path / "lab").mkdir()
    (with_image.path / "lab/specs.py").write_text(
        "from my_model import spec\nopen('it\\'s, mine.txt').close()"
    )
    (with_image.path / "it's, mine.txt").write_text("read by the spec")
    settings = {"model": "lab.specs:spec", "spec_files": ["it's, mine.txt"], "ranks": 2}
    scale = {"actv_err": {"own": {"settings": settings}}}
    with_image.edit("config.yaml", lambda config: config["scales"].update(quick=scale))
    with_image.snakemake("results/quick/errors.csv", "--sdm", "apptainer")
    record = json.loads((with_image.path / "results/quick/actv_err/own/run.json").read_text())
    assert record["image_digest"]
    assert record["architecture"]["depth"] == 4


COMPILING = """
import json, os, pathlib, sys
from my_model import spec

sys.path.append("/mnt/input")
import triton
from triton.backends.compiler import GPUTarget
from revpipe.streams.kernels import gpu

types = dict(state="*i32", update="*bf16", total="*i32", decoded="*fp32", record="*i32", size="i32")
constants = {"SCALE": 2.0**16, "SUBTRACT": False, "CHECKSUM": 2, "BLOCK": gpu.BLOCK}
types |= dict.fromkeys(constants, "constexpr")
source = triton.compiler.ASTSource(gpu.couple_kernel, types, constants)
binary = triton.compile(source, GPUTarget("cuda", 90, 32)).asm["cubin"]
cache = pathlib.Path(triton.knobs.cache.dir)
seen = {
    "cache": str(cache),
    "cached": [file.read_bytes() == binary for file in cache.rglob("couple_kernel.cubin")],
    "compilers": [name for name in ("CC", "CXX") if name in os.environ],
    "MIOpen can write": os.access(os.environ["MIOPEN_USER_DB_PATH"], os.W_OK),
}
pathlib.Path("results/triton.json").write_text(json.dumps(seen))
"""


def test_triton_compiles_the_streams_kernel_in_the_container_and_caches_it(with_image, monkeypatch):
    """The CPU image has no Triton, so the mock device's is bound into it."""
    for name in ("CC", "CXX", "TRITON_CACHE_DIR", "TRITON_PTXAS_PATH"):
        monkeypatch.setenv(name, "/opt/only/on/the/host")
    with_image.follow_the_guide()
    (with_image.path / "compiling.py").write_text(COMPILING)
    with_image.edit(SITE, lambda settings: settings.update(binds=[f"{ROOT}/.venv/triton:/mnt/input:ro"]))
    scale = {"actv_err": {"triton": {"settings": {"model": "compiling:spec"}}}}
    with_image.edit("config.yaml", lambda config: config["scales"].update(quick=scale))
    with_image.snakemake("--profile", "profiles/slurm", "results/quick/errors.csv")
    seen = json.loads((with_image.path / "results/triton.json").read_text())
    assert not os.path.exists(seen.pop("cache"))
    assert seen == {"cached": [True], "compilers": [], "MIOpen can write": True}


def test_a_rehearsal_checks_the_link_between_two_nodes(with_image):
    with_image.edit(SITE, lambda settings: settings.update(cpu_ranks_per_node=1))
    output = with_image.snakemake(
        "--profile", "profiles/slurm", "figures/site.md", "--config", "rehearse=true"
    )
    assert "| rehearsal of quick | Ranks and nodes | 2 on 2 |" in output
    assert "| rehearsal of quick | Stream kernels | llvm |" in output


def test_the_local_profile_can_use_the_container(with_image):
    with_image.snakemake("results/quick/errors.csv", "--sdm", "apptainer")
    record = json.loads((with_image.path / "results/quick/actv_err/initial-exact/run.json").read_text())
    assert record["image_digest"]
    assert record["ranks"][0]["slurm_node"] is None
