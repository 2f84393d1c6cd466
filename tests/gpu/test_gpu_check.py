"""`make gpu-check`, and `revpipe bench` on a machine with too few GPUs."""

import os
import subprocess
import sys
import textwrap
from unittest import mock

import pytest

from gpus import needs_the_mock
from launching import ROOT, environment
from revpipe.cli.main import main
from revpipe.gpu_check import report, runner
from revpipe.gpu_check.cases import Case, Result, cases


def made(*arguments, **variables):
    command = ["make", "--no-print-directory", "gpu-check", f"PYTHON={sys.executable}", *arguments]
    return subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)


def test_without_a_gpu_it_says_so_in_one_line(tmp_path):
    done = made(f"ARGS=--out={tmp_path}/report.md", **environment())
    assert (done.returncode, done.stderr) == (0, "")
    (line,) = done.stdout.splitlines()
    assert "finds no GPU" in line
    assert not list(tmp_path.iterdir())


@pytest.mark.gpu
@pytest.mark.timeout(1500)
@needs_the_mock
def test_it_runs_to_its_end_on_the_mock_device_and_says_that_it_was_one(tmp_path):
    """It needs none of the packages that only the experiments or a CPU's kernels use."""
    absent = dict.fromkeys(("PIL", "llvmlite", "sklearn", "scipy", "pandas", "pydantic", "snakemake"))
    mock_device = (ROOT / "tests/mock_cuda/sitecustomize.py").read_text()
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update({absent})\n{mock_device}")
    path = f"{tmp_path}:{os.environ['PYTHONPATH']}"
    done = made(f"ARGS=--shrunk --minutes=24 --out={tmp_path}/report.md", **os.environ | {"PYTHONPATH": path})
    page = (tmp_path / "report.md").read_text()
    assert done.returncode == 0, page + done.stderr
    assert "Devices: 2 × mock device (no real GPU)." in page
    assert "skipped" not in page
    for place in ("one GPU", "2 GPUs over NCCL"):
        for heading in ("Bits", "Memory", "Speed"):
            assert f"## {heading}, on {place}" in page
    assert page.count("| torch offloaded |") == page.count("| revpipe reverse |") == 2
    assert len(done.stdout.splitlines()) == len(cases(2)) + 2


TROUBLE = """
    import os, signal, sys, time, types
    from revpipe.distributed import launch
    from revpipe.gpu_check.cases import Result

    def act(mesh, sizes, how):
        if mesh.rank == mesh.world - 1:
            if how == "raise":
                raise ValueError("a | bug")
            if how == "crash":
                os.kill(os.getpid(), signal.SIGKILL)
            while how == "hang":
                time.sleep(1)
        return Result("passed", f"{len(mesh.gather(None))} ranks")

    sys.modules["revpipe.gpu_check.trouble"] = types.SimpleNamespace(act=act)
    on_the_cpu = launch.init_distributed
    launch.init_distributed = lambda device: on_the_cpu("cpu")
"""


@pytest.fixture
def troubled(tmp_path, monkeypatch):
    """The ranks are on the CPU, and have a question whose cases do as they are told."""
    (tmp_path / "sitecustomize.py").write_text(textwrap.dedent(TROUBLE))
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{ROOT / 'core'}")
    return lambda *asked: [Case("trouble", how, ranks, "act", (how,)) for how, ranks in asked]


@pytest.mark.slow
def test_a_case_that_raises_or_crashes_does_not_stop_the_rest(troubled):
    asked = troubled(("raise", 2), ("work", 2), ("crash", 2), ("work", 1))
    found = list(runner.results(asked, True, 580))
    assert [result.verdict for result in found] == ["FAILED", "passed", "FAILED", "passed"]
    assert [found[index].finding for index in (0, 1, 3)] == ["ValueError: a | bug", "2 ranks", "1 ranks"]
    assert "in act" in found[0].detail


@pytest.mark.slow
def test_a_hung_case_is_ended_and_shows_where_it_hung(troubled, monkeypatch):
    results = runner.results(troubled(("work", 1), ("hang", 1), ("work", 1)), True, 580)
    assert next(results).verdict == "passed"
    with mock.patch.object(runner.time, "monotonic", side_effect=[0, 100, 100]):
        hung = next(results)
    assert (hung.verdict, "in act" in hung.detail or "in main" in hung.detail) == ("FAILED", True)
    assert next(results).verdict == "passed"


def test_a_part_can_be_asked_for_alone():
    first, *others = cases(4, ["nccl", "speed"])
    assert first.function == "describe"
    assert {(case.question, case.ranks) for case in others} == {("speed", 4)}


def test_what_the_time_did_not_allow_is_reported_as_not_run():
    assert {result.verdict for result in runner.results(cases(8), True, 0)} == {"NOT RUN"}


def test_the_report_sets_each_speed_against_torchs_checkpoints_and_keeps_failures():
    sizes = dict.fromkeys(("depth", "width", "num_microbatches", "microbatch_size", "context", "steps"), 2)
    figures = {"sizes": sizes, "peak_bytes": 2**30, "total_bytes": 2**32, "memory_bytes": 2**33}
    results = {
        "revpipe reverse": Result("measured", "", {**figures, "seconds": 0.5, "host_seconds": 0.1}),
        "torch checkpoint": Result("measured", "", {**figures, "seconds": 0.4, "host_seconds": 0.1}),
        "torch store": Result("FAILED", "a | b", detail="first\n```\nlast"),
    }
    answers = [(Case("speed", title, 1, "timed"), result) for title, result in results.items()]
    page = report.page("1 × GPU", False, answers, 60)
    assert "| revpipe reverse | 0.5 | 0.80 | 1 | 4 | 50% | 20% |" in page
    assert "| torch store | FAILED | a \\| b |" in page
    assert "    first\n    ```\n    last" in page


def test_the_benchmark_runs_what_one_gpu_allows_and_refuses_the_rest(capsys):
    ran = []
    with (
        mock.patch(
            "revpipe.experiments.bench.contest.Contest.run", lambda contest: ran.append(contest._name)
        ),
        mock.patch("revpipe.experiments.bench.overhead.run", lambda *_: ran.append("overhead")),
        mock.patch.multiple("torch.cuda", is_available=lambda: True, device_count=lambda: 1),
    ):
        main(["bench"])
        assert ran == ["one-gpu", "overhead", "one-process"]
        assert "leaving out unmodified" in capsys.readouterr().err
        with pytest.raises(SystemExit):
            main(["bench", "deep-48"])
    assert "2 ranks need 2 GPUs, and this machine has 1" in capsys.readouterr().err
