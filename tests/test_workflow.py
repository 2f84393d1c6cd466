"""The Snakemake workflow, on a scratch copy of the project with a small scale."""

import json
import shutil

import pytest

from checkout import Checkout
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
    files = [made.path / "config.yaml", *made.path.glob("workflow/scripts/paper/*/*.py")]
    files.append(made.path / "core/revpipe/loss.py")
    copies = [(file, shutil.copy2(file, file.with_suffix(".kept"))) for file in files]
    yield made
    for file, copy in copies:
        copy.replace(file)


def append(file, text):
    file.write_text(file.read_text() + text)


def test_all_runs_the_three_experiments_and_a_second_run_has_nothing_to_do(made):
    tables = results.load("quick", root=made.path / "results")
    assert set(tables["runs"]["exp_mode"]) == {"training", "profiling", "actv_err"}
    for run in tables["training"].itertuples():
        summary = json.loads((made.path / "results/quick/training" / run.run / "summary.json").read_text())
        assert run.test_loss == pytest.approx(summary["test_loss"])
    for name in ("throughput", "training", "activation_error"):
        assert (made.path / "figures" / f"{name}.pdf").read_bytes().startswith(b"%PDF")
    assert not made.pending("all")


def test_editing_a_plot_redraws_only_that_plot(restored):
    append(restored.path / "workflow/scripts/paper/figures/training.py", "# an edit\n")
    assert restored.pending("all") == {"figure_training"}


def test_editing_a_setting_reruns_only_its_runs(restored):
    def change(config):
        config["scales"]["quick"]["training"]["vision"]["settings"]["lr"] = 1e-4
        config["scales"]["quick"]["profiling"]["throughput"]["settings"]["steps"] = "2"  # the same, quoted

    restored.edit("config.yaml", change)
    assert restored.pending("all") == TRAINING


def test_a_change_under_core_marks_the_runs_stale(restored):
    append(restored.path / "core/revpipe/loss.py", "# an edit\n")
    assert restored.pending("all") >= {"training_vision", "profiling_throughput", "actv_err_initial"}


def test_another_scale_redraws_the_figures_and_keeps_this_ones_results(made):
    figure = made.path / "figures/training.pdf"
    before = figure.read_bytes()
    made.snakemake("figures/training.pdf", "--config", "scale=Reference")
    assert figure.read_bytes() != before
    assert made.pending("all") == {"figure_training"}
    made.snakemake("all")
    assert figure.read_bytes() == before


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


def test_one_figure_needs_only_its_own_runs(tmp_path):
    pending = Checkout(tmp_path, small=False).pending("figures/throughput.pdf")
    assert pending == {"source", "profiling_throughput", "tidy_throughput", "figure_throughput"}


def test_the_paper_scale_is_planned_without_data_and_refused_before_it_starts(tmp_path):
    checkout = Checkout(tmp_path, small=False)
    pending = checkout.pending("all", "--config", "scale=paper")
    assert len([rule for rule in pending if rule.startswith(("figure_", "table_"))]) == 16
    output = checkout.snakemake("all", "--config", "scale=paper", "data_dir=/no/such folder", check=False)
    assert "the data folder /no/such folder does not exist" in output
    assert "Traceback" not in output
    assert not list(tmp_path.glob("results/paper/*/*/run.json"))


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


def test_a_folder_that_snakemake_would_read_as_shell_is_refused(tmp_path):
    output = Checkout(tmp_path / "it's $(touch pwned)").snakemake("all", check=False)
    assert "move the project" in output
    assert not list(tmp_path.rglob("pwned"))


def test_files_saved_on_windows_mean_the_same(restored):
    file = restored.path / "config.yaml"
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert not restored.pending("all")
