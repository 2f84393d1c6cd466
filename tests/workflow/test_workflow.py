"""The Snakemake workflow, on a scratch copy of the project with a small scale."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import yaml

from checkout import Checkout
from launching import ROOT, rows, summary
from revpipe import results

TRAINING = {"training_vision", "tidy_training", "tidy_curves", "tidy_runs"}
TRAINING |= {"figure_training", "table_models", "table_accuracy", "table_environment"}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    checkout = Checkout(tmp_path_factory.mktemp("workflow") / "it's my prøject")
    checkout.snakemake("all")
    return checkout


@pytest.fixture
def restored(made):
    """The finished checkout. What a test edits is put back, times included."""
    files = [made.path / "config.yaml", *made.path.glob("workflow/scripts/**/*.py")]
    files.append(made.path / "core/revpipe/loss.py")
    copies = [(file, shutil.copy2(file, file.with_suffix(".kept"))) for file in files]
    yield made
    for file, copy in copies:
        copy.replace(file)


def append(file, text):
    file.write_text(file.read_text() + text)


@pytest.mark.slow
def test_all_runs_the_three_experiments_and_a_second_run_has_nothing_to_do(made):
    tables = results.load("quick", root=made.path / "results")
    assert set(tables["runs"]["exp_mode"]) == {"training", "profiling", "actv_err"}
    for run in tables["training"].itertuples():
        summary = json.loads((made.path / "results/quick/training" / run.run / "summary.json").read_text())
        assert run.test_loss == pytest.approx(summary["test_loss"])
    for name in ("throughput", "training", "activation_error"):
        assert (made.path / "figures" / f"{name}.pdf").read_bytes().startswith(b"%PDF")
    assert not made.pending("all")


def made_by_make(checkout, *arguments):
    # Without `ARGS=`, this make would take the arguments that `make test-slow` was given for pytest.
    command = ["make", "--no-print-directory", "--old-file=.venv/workflow", "ARGS=", *arguments]
    done = subprocess.run(
        command, cwd=checkout.path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    return done.returncode, done.stdout


@pytest.mark.slow
def test_make_is_brief_and_ends_with_where_the_figures_are(restored):
    append(restored.path / "workflow/scripts/plot_training.py", "# an edit that is drawn\n")
    status, output = made_by_make(restored)
    assert status == 0, output
    assert "2 of 2 jobs done" in output and "localrule" not in output
    assert len(output.splitlines()) < 12
    assert f"{len(list(restored.path.glob('figures/*.pdf')))} figures and" in output.splitlines()[-2]
    assert "localrule plot" in max(restored.path.glob(".snakemake/log/*")).read_text()


@pytest.mark.slow
def test_make_names_the_cause_of_a_failure(tmp_path):
    checkout = Checkout(tmp_path)
    scale = {"actv_err": {"odd": {"settings": {"patch": 3}}}}
    checkout.edit("config.yaml", lambda config: config["scales"].update(quick=scale))
    status, output = made_by_make(checkout)
    assert status != 0
    assert "do not tile" in output and "are in figures/" not in output


@pytest.mark.slow
def test_editing_a_plot_redraws_only_that_plot(restored):
    append(restored.path / "workflow/scripts/plot_training.py", "# an edit\n")
    assert restored.pending("all") == {"figure_training"}


@pytest.mark.slow
def test_editing_a_setting_reruns_only_its_runs(restored):
    def change(config):
        config["scales"]["quick"]["training"]["vision"]["settings"]["lr"] = 1e-4
        config["scales"]["quick"]["profiling"]["throughput"]["settings"]["steps"] = "2"  # the same, quoted

    restored.edit("config.yaml", change)
    assert restored.pending("all") == TRAINING


@pytest.mark.slow
def test_a_change_under_core_marks_the_runs_stale(restored):
    append(restored.path / "core/revpipe/loss.py", "# an edit\n")
    assert restored.pending("all") >= {"training_vision", "profiling_throughput", "actv_err_initial"}


@pytest.mark.slow
def test_editing_shared_drawing_code_redraws_everything_and_reruns_nothing(restored):
    append(restored.path / "workflow/scripts/paper/artifacts.py", "# an edit\n")
    drawn = {file.stem for file in (restored.path / "figures").glob("*.*")} - {"scale"}
    pending = restored.pending("all") - {"clear_figures"}
    assert {re.sub("^(figure|table)_", "", name) for name in pending} == drawn


@pytest.mark.slow
def test_the_sites_settings_rerun_nothing(made):
    assert not made.pending("all", "--config", "time_limit=5", "partition=other", "cpu_ranks_per_node=1")


@pytest.mark.slow
def test_a_run_that_is_gone_or_was_made_again_by_hand_is_not_taken_as_done(made, tmp_path):
    copy = Checkout.__new__(Checkout)
    copy.path = shutil.copytree(made.path, tmp_path / "moved", symlinks=True)
    shutil.rmtree(copy.path / "results/quick/profiling/throughput-store")
    (copy.path / "results/quick/actv_err/initial-exact/summary.json").touch()
    files = set((copy.path / "results").rglob("*"))
    assert copy.pending("runs") == {"profiling_throughput", "actv_err_initial"}
    assert "profiling_throughput" in copy.pending("figures/throughput.pdf")
    assert set((copy.path / "results").rglob("*")) == files  # asking has changed nothing
    copy.snakemake("runs")
    assert summary(copy.path / "results/quick/profiling/throughput-store")["status"] == "finished"
    assert not copy.pending("runs")


@pytest.mark.slow
def test_asking_what_another_sweep_would_cost_loses_nothing(restored):
    def sweep(methods):
        group = {"sweep": {"method": methods}}
        restored.edit("config.yaml", lambda c: c["scales"]["quick"]["profiling"]["throughput"].update(group))

    sweep(["store", "checkpoint", "reverse"])
    assert restored.pending("runs") == {"profiling_throughput"}
    sweep(["store", "reverse"])
    assert not restored.pending("all")


@pytest.mark.slow
def test_no_artifact_of_another_scale_stays_and_its_results_do(made):
    figures = made.path / "figures"
    before = (figures / "training.pdf").read_bytes()
    (figures / "mine.pdf").write_text("not the workflow's")
    made.snakemake("figures/memory.pdf", "figures/traffic.tex", "--config", "scale=Reference")
    assert {file.stem for file in figures.iterdir()} == {"memory", "traffic", "mine", "scale"}
    assert not made.pending("runs")
    assert "has no runs for memory" in made.snakemake("figures/memory.pdf", check=False)
    made.snakemake("all")
    assert not {"memory", "traffic"} & {file.stem for file in figures.iterdir()}
    assert (figures / "training.pdf").read_bytes() == before
    (figures / "mine.pdf").unlink()


@pytest.mark.slow
def test_the_printed_launch_line_can_be_pasted_and_gives_the_same_run(made, tmp_path):
    printed = Checkout(tmp_path).commands("all")["training_vision"]
    path = f"{tmp_path}/.venv/bin:{os.environ['PATH']}"
    line = printed[printed.index("python3 -m revpipe") :]
    subprocess.run(["bash", "-c", line], cwd=tmp_path, env={**os.environ, "PATH": path}, check=True)
    run = "results/quick/training/vision-reverse"
    assert rows(tmp_path / run) == rows(made.path / run)


@pytest.mark.slow
def test_a_retry_keeps_the_failed_attempts_log(tmp_path):
    checkout = Checkout(tmp_path)
    scale = {"training": {"odd": {"settings": {"patch": 3}}}}
    checkout.edit("config.yaml", lambda config: config["scales"].update(quick=scale))
    assert "do not tile" in checkout.snakemake("runs", "--config", "retries=1", check=False)
    logs = [file.read_text() for file in tmp_path.glob("results/quick/logs/attempts/training_odd-*")]
    assert len(logs) == 2
    assert all("revpipe fork" in log.splitlines()[0] and "do not tile" in log for log in logs)


def test_a_launch_goes_on_after_a_run_that_is_out_of_memory_ends_it(tmp_path):
    ends_at_each = """for out in a b c; do
        [ -e $out/summary.json ] && continue
        [ $out = $0 ] && exit 1
        status=$([ $out = c ] && echo finished || echo out of memory)
        printf '{"status": "%s"}' "$status" > $out/summary.json
        [ $out = c ] || exit 1
    done"""
    variants = [f'--variant={{"seed": 1, "out": "{name}"}}' for name in "abc"]
    for name in "abc":
        (tmp_path / name).mkdir()
        (tmp_path / name / "summary.json").write_text("an older run's")
    guarded = [sys.executable, ROOT / "workflow/bin/despite_oom.py", "bash", "-c", ends_at_each]
    assert subprocess.run([*guarded, "none", *variants], cwd=tmp_path).returncode == 0
    assert [summary(tmp_path / name)["status"] for name in "abc"] == ["out of memory"] * 2 + ["finished"]
    assert subprocess.run([*guarded, "b", *variants], cwd=tmp_path).returncode == 1  # another failure


@pytest.mark.slow
def test_the_first_releases_runs_are_adopted_and_tabulated(tmp_path):
    checkout, folder = Checkout(tmp_path), tmp_path / "results/quick/training/stored"
    shutil.copytree(ROOT / "tests/fixtures/run-v1", folder)
    record = (folder / "run.json").read_text()
    scale = {"training": {"stored": {"settings": {"method": "reverse"}}}}
    checkout.edit("config.yaml", lambda config: config["scales"].update(quick=scale))
    checkout.snakemake("results/source.sha256")
    checkout.snakemake("--touch", "runs")
    assert "rule train" not in checkout.snakemake("results/quick/training.csv")
    table = results.load("quick", root=tmp_path / "results")["training"]
    assert list(table["test_loss"]) == [pytest.approx(summary(folder)["test_loss"])]
    assert (folder / "run.json").read_text() == record


@pytest.mark.slow
def test_the_guides_spec_gives_its_figures_and_an_edit_reruns_it(tmp_path):
    checkout, mine = Checkout(tmp_path), ("--config", "scale=mine")
    checkout.follow_the_guide()
    checkout.snakemake("all", *mine)
    for name in ("memory", "throughput", "activation_error", "gradient_error"):
        assert (tmp_path / "figures" / f"{name}.pdf").read_bytes().startswith(b"%PDF")
    memory = results.load("mine", root=tmp_path / "results")["memory"]
    peaks = memory.groupby(["method", "depth"])["peak_activation_bytes"].max()
    assert peaks["reverse", 16] < 1.1 * peaks["reverse", 4]
    assert peaks["reversible-store", 16] > 3 * peaks["reversible-store", 4]  # it has no ordinary twin
    append(tmp_path / "my_model.py", "# an edit\n")
    assert checkout.pending("all", *mine) >= {"profiling_throughput", "actv_err_initial"}


@pytest.mark.slow
def test_one_figure_needs_only_its_own_runs(tmp_path):
    pending = Checkout(tmp_path, small=False).pending("figures/throughput.pdf")
    assert pending == {
        "source",
        "clear_figures",
        "profiling_throughput",
        "tidy_throughput",
        "figure_throughput",
    }


@pytest.mark.slow
def test_the_paper_scale_is_planned_without_data_and_refused_before_it_starts(tmp_path):
    checkout = Checkout(tmp_path, small=False)
    pending = checkout.pending("all", "--config", "scale=paper")
    assert len([rule for rule in pending if rule.startswith(("figure_", "table_"))]) == 23
    for folder in ("train/n01", "val"):
        (tmp_path / "flat" / folder).mkdir(parents=True)
    (tmp_path / "flat/val/ILSVRC2012_val_00000001.JPEG").touch()
    for folder, message in (
        ("/no/such folder", "folder /no/such folder does not exist"),
        ("flat", "flat val"),
    ):
        output = checkout.snakemake("all", "--config", "scale=paper", f"data_dir={folder}", check=False)
        assert message in output
        assert "GPU-hours" in output
        assert "Traceback" not in output
    assert not list(tmp_path.glob("results/paper/*/*/run.json"))


@pytest.mark.slow
def test_only_the_paper_scales_training_artifacts_wait_for_imagenets_training(tmp_path):
    names = yaml.safe_load((ROOT / "workflow/artifacts.yaml").read_text())["figures"].keys() - {"training"}
    pending = Checkout(tmp_path, small=False).pending(
        *(f"figures/{n}.pdf" for n in names), "--config", "scale=paper"
    )
    assert [name for name in pending if name.startswith("training")] == ["training_language_reverse_seed0"]


@pytest.mark.slow
@pytest.mark.parametrize("scale", ["quick", "cpu", "gpu", "paper", "reference"])
def test_a_dry_run_shows_every_jobs_command_and_the_cost(tmp_path, scale):
    output = Checkout(tmp_path, small=False).snakemake("-np", "all", "--config", f"scale={scale}")
    jobs = re.findall(r"^(?:local)?rule (\w+):", output, re.M)
    assert len(re.findall(r"^Shell command: (?!None)", output, re.M)) == len(jobs) - 1  # `all` has none
    assert (jobs.count("plot"), jobs.count("tabulate")) == (16, 7)
    bill = output.partition("Estimated cost")[2]
    assert ("GPU-hours" if scale in ("gpu", "paper") else "core-hours") in bill
    billed = dict(re.findall(r"^(\w+) +(\d+) ", bill, re.M))
    for experiment, rule in (("training", "train"), ("profiling", "profile"), ("actv_err", "measure_error")):
        assert int(billed.get(experiment, 0)) == jobs.count(rule)
    assert int(billed["total"]) == output.count(" --exp-mode=")


@pytest.mark.slow
def test_a_profile_sets_one_kind_of_jobs_resources_and_the_command_follows(tmp_path):
    checkout = Checkout(tmp_path, small=False)
    resources = {"train": {"runtime": 100, "cpus_per_task": 96}, "profile": {"slurm_partition": "quiet"}}
    checkout.edit("profiles/slurm/config.yaml", lambda profile: profile.update({"set-resources": resources}))
    site = [
        "scale=paper",
        "accelerator=rocm",
        "partition=usual",
        "data_dir=~/my images",
        "sbatch_options=-M east",
    ]
    jobs = checkout.commands("--profile", "profiles/slurm", "runs", "--config", *site)
    home = os.path.expanduser("~/my images")
    wanted = {
        "training_vision_store_seed0": [
            "=usual",
            "runtime=100",
            "--time-limit=90",
            "--workers=88",
            f"'-r{home}'",
            f"'--data-dir={home}'",
        ],
        "profiling_scaling_ranks64_depth128_m256": ["=quiet", "gres=gpu:8", "mpi=srun", "--nnodes=8"],
    }
    for name, words in wanted.items():
        assert [
            word for word in (*words, "containers/rocm.sif", "clusters=east") if word not in jobs[name]
        ] == []
    assert ("--fakeroot" in jobs["container-rocm"]) == (os.geteuid() > 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("scael: cpu\n", "did you mean 'scale'"),
        ("scale: cpu\n", "'scale' twice"),
        ("claims: [\n", "config.yaml"),
    ],
)
def test_a_bad_file_gives_a_message_and_no_traceback(tmp_path, text, message):
    checkout = Checkout(tmp_path, small=False)
    append(tmp_path / "config.yaml", text)
    output = checkout.snakemake("--dry-run", check=False)
    assert message in output
    assert "Traceback" not in output


def test_overrides_are_read_as_they_were_typed(tmp_path):
    checkout = Checkout(tmp_path)
    (tmp_path / "mine.yaml").write_text("account: 0123\ntime_limit: 0:20:00\n")
    output = checkout.snakemake("--dry-run", "all", "--configfile", "mine.yaml", "--config", "qos=2024.10")
    for resource in ("slurm_account=0123", "runtime=20,", "qos=2024.10"):
        assert resource in output


@pytest.mark.slow
def test_a_folder_that_snakemake_would_read_as_shell_is_refused(tmp_path):
    output = Checkout(tmp_path / "it's $(touch pwned)").snakemake("all", check=False)
    assert "move the project" in output
    assert not list(tmp_path.rglob("pwned"))


@pytest.mark.slow
def test_files_saved_on_windows_mean_the_same(restored):
    file = restored.path / "config.yaml"
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert not restored.pending("all")
