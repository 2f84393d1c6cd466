"""Figures, tables and notebooks, from the reference results."""

import csv
import io
import json
import re
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import nbformat
import pandas as pd
import pytest
import yaml
from nbclient import NotebookClient
from scipy.stats import gmean
from snakemake.shell import shell

import conclude
import tabulate_environment
import tabulate_performance
from checkout import Checkout, needs
from launching import ROOT
from paper import formats, style
from revpipe import results
from revpipe.experiments.settings import Settings

ARTIFACTS = yaml.safe_load((ROOT / "workflow/artifacts.yaml").read_text())
FIGURES = ARTIFACTS["figures"]
TABLES = [name for name, tables in ARTIFACTS["tables"].items() if "site" not in tables]
NASTY = r"""=cmd|' /C calc'!A0 \input{/etc/passwd} $x_1^2$ 100% & #~ <b>é 日本"""


def output_of(*command, cwd=None):
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", cwd=cwd)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return done.stdout


@pytest.fixture
def tables():
    return results.load("reference", root=ROOT / "results")


@pytest.fixture(scope="module")
def drawn(tmp_path_factory):
    checkout = Checkout(tmp_path_factory.mktemp("reference"), small=False)
    checkout.snakemake("all", "--config", "scale=reference")
    assert not list(checkout.path.rglob("run.json"))
    return checkout


@pytest.mark.slow
@needs("pdffonts")
@pytest.mark.parametrize("name", FIGURES)
def test_a_figure_has_embedded_fonts_and_names_its_scale(drawn, name):
    figure = drawn.path / "figures" / f"{name}.pdf"
    fonts = output_of("pdffonts", figure).splitlines()[2:]
    assert fonts
    assert all("TrueType" in font and " yes " in font for font in fonts)
    assert "scale: reference" in output_of("pdftotext", figure, "-")


@pytest.mark.slow
@pytest.mark.parametrize("name", TABLES)
def test_a_table_names_its_scale(drawn, name):
    with (drawn.path / "figures" / f"{name}.csv").open() as file:
        assert {row["Scale"] for row in csv.DictReader(file)} == {"reference"}


@pytest.mark.slow
def test_a_figures_script_runs_alone_on_a_copy_of_its_table(drawn, tmp_path):
    (tmp_path / "reference").mkdir()
    shutil.copy(ROOT / "results/reference/memory.csv", tmp_path / "reference")
    script = [sys.executable, ROOT / "workflow/scripts/plot_memory.py"]
    output_of(*script, "mine.pdf", "reference/memory.csv", cwd=tmp_path)
    assert (tmp_path / "mine.pdf").read_bytes() == (drawn.path / "figures/memory.pdf").read_bytes()


@pytest.mark.slow
def test_a_script_does_not_write_over_a_tidy_table_that_is_given_first(drawn):
    table = drawn.path / "results/reference/scaling.csv"
    script = [sys.executable, ROOT / "workflow/scripts/tabulate_performance.py"]
    done = subprocess.run([*script, table, table.with_name("frontier.csv")], capture_output=True, text=True)
    assert "the first argument is the file to write" in done.stderr
    assert table.read_bytes() == (ROOT / "results/reference/scaling.csv").read_bytes()


@pytest.mark.slow
@needs("pdflatex")
def test_the_tables_compile_and_a_users_text_stays_text(drawn, tmp_path):
    (tmp_path / "nasty.tex").write_text(formats.latex([{"Name": NASTY}, {"Name": "[1] *"}]))
    body = [(drawn.path / "figures" / f"{name}.tex").read_text() for name in TABLES] + [r"\input{nasty}"]
    document = [r"\documentclass{article}\usepackage{booktabs}\begin{document}\tiny", *body[::-1]]
    (tmp_path / "tables.tex").write_text("\n\n".join([*document, r"\end{document}"]))
    output_of("pdflatex", "-halt-on-error", "-no-shell-escape", "tables.tex", cwd=tmp_path)
    text = output_of("pdftotext", "-layout", tmp_path / "tables.pdf", "-")
    assert "input{/etc/passwd}" in text
    assert "Memory is flat" in text.replace("ﬂ", "fl")


def test_a_users_text_is_no_formula_and_no_markup():
    rows = [{"Name": NASTY, "Value": "-1.5"}]
    assert list(csv.reader(io.StringIO(formats.as_csv(rows))))[1] == [f"'{NASTY}", "-1.5"]
    assert r"cmd\|" in formats.markdown(rows)
    assert r"\<b\>" in formats.markdown(rows)


@pytest.mark.slow
def test_the_rule_tidy_takes_ten_thousand_runs_and_a_methods_name_stays_text(tmp_path):
    command = re.search(
        r'"(workflow/bin/logged .*params.runs.*)"', (ROOT / "workflow/rules/artifacts.smk").read_text()
    )
    run = {"folder": str(ROOT / "tests/fixtures/run-v3"), "group": "mine", "method": "=1+1", "swept": {}}
    run |= {"kind": "training", "launch": "one", "alternate": False}
    params = SimpleNamespace(runs=[json.dumps(run)] * 10_000, settings="null")
    (table := tmp_path / "results/mine/runs.csv").parent.mkdir(parents=True)
    shell(
        f"cd {ROOT}; PATH={Path(sys.executable).parent}:$PATH; " + command[1].replace("\\\\", "\\"),
        log=tmp_path / "tidy.log",
        input=SimpleNamespace(script="workflow/scripts/tidy.py"),
        output=table,
        params=params,
    )
    assert [row["method"] for row in csv.DictReader(table.open())] == ["'=1+1"] * 10_000
    assert set(results.load("mine", root=tmp_path / "results")["runs"].method) == {"=1+1"}


@pytest.mark.slow
def test_the_report_has_every_artifact(drawn):
    drawn.snakemake("--report", "report.html", "--config", "scale=reference")
    page = (drawn.path / "report.html").read_text()
    for file in [*(f"{name}.pdf" for name in FIGURES), *(f"{name}.csv" for name in TABLES)]:
        assert file in page
    assert "rise of the resident size" in page


@needs("pdftotext")
@pytest.mark.parametrize("name", ["throughput", "memory", "memory_ranks", "scaling", "frontier", "context"])
def test_running_out_of_memory_is_drawn_and_a_users_name_stays_text(tables, tmp_path, name):
    frame = tables[name]
    stores = frame["method"].isin(["store", "torch-store"])
    measured = [column for column in frame if column.startswith(("peak_", "samples_", "bytes_", "longest_"))]
    frame[measured] = frame[measured].astype(float).mask(stores)
    frame.loc[stores, ["status", "step_seconds"]] = "out of memory", ""
    frame["method"] = frame["method"].replace(["checkpoint", "torch-checkpoint"], r"$\mine$")
    with style.canvas(tmp_path / "figure.pdf", (style.PAGE, 4), 1) as (part,):
        import_module(f"plot_{name}").draw(part, tables)
    text = output_of("pdftotext", tmp_path / "figure.pdf", "-")
    assert "out of memory" in text
    assert r"$\mine$" in text


@pytest.mark.slow
@pytest.mark.parametrize("name", ["training", "profiling", "activation_error"])
def test_a_notebook_is_kept_without_outputs_and_draws(drawn, name):
    folder = drawn.path / "workflow" / "notebooks"
    notebook = nbformat.read(folder / f"{name}.ipynb", as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    NotebookClient(notebook, timeout=120, resources={"metadata": {"path": folder}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("image/png" in output.get("data", {}) for output in outputs)


def test_the_releases_tidy_tables_open_whole_and_are_drawn(tmp_path):
    folder = ROOT / "tests/fixtures/tables-v1"
    for name, table in results.load(str(folder)).items():
        stored = pd.read_csv(folder / f"{name}.csv").drop(
            columns=["format_version", "series"], errors="ignore"
        )
        pd.testing.assert_frame_equal(table[list(stored)], stored)
    scripts = ROOT / "workflow/scripts"
    output_of(sys.executable, scripts / "plot_frontier.py", tmp_path / "old.pdf", folder / "frontier.csv")
    rates = {row["Samples/s (95% interval)"] for row in tabulate_performance.rows(results.load(str(folder)))}
    assert rates == {f"{rate:.1f}" for rate in pd.read_csv(folder / "frontier.csv")["samples_per_second"]}


@needs("pdftotext")
def test_tables_from_before_totals_and_emulation_are_drawn_in_totals(tmp_path):
    tables = results.load(str(ROOT / "tests/fixtures/tables-v2"))
    # The tightest plan's cut has 3 MiB more state than the peers', so within its total they fit two samples.
    seconds = tables["frontier"].drop_duplicates("run").set_index("run")["step_seconds"].str.split()
    ours, theirs = (
        gmean([*map(float, seconds[f"frontier-{run}"])]) for run in ("auto-3.8mib", "torch-checkpoint-m16")
    )
    expected = {"frontier": f"{theirs / ours:.2f}×", "expansion": "total memory", "scaling": "deepest model"}
    for name, words in expected.items():
        with style.canvas(tmp_path / "figure.pdf", (style.PAGE, 4), 1) as (part,):
            import_module(f"plot_{name}").draw(part, tables)
        assert words in output_of("pdftotext", tmp_path / "figure.pdf", "-")


def test_make_ends_with_each_claims_verdicts(tmp_path):
    rows = ["Claim,Verdict", "Flat,held", "Fast,not held", "Flat,held", "Fast,held"]
    (tmp_path / "claims.csv").write_text("\n".join(rows))
    lines = [" ".join(line.split()) for line in conclude.verdicts(tmp_path / "claims.csv")]
    assert lines == ["Flat held (2 of 2)", "Fast not held (1 of 2); held (1 of 2)"]


def test_tables_from_before_kernels_were_recorded_open_whole_and_say_so():
    folder = ROOT / "tests/fixtures/tables-v2"
    tables, stored = results.load(str(folder)), pd.read_csv(folder / "runs.csv", dtype=str)
    assert set(tables["runs"]) == {*stored, "scale", "kernels"} - {"format_version"}
    assert tables["runs"]["source_sha256"].tolist() == stored["source_sha256"].tolist()
    assert {"Item": "Stream kernels", "Value": "not recorded"} in tabulate_environment.rows(tables)


def test_the_reference_results_are_small_and_every_column_is_described(tables):
    assert sum(file.stat().st_size for file in (ROOT / "results/reference").iterdir()) < 3e6
    manual, flags = (ROOT / "results/README.md").read_text(), vars(Settings())
    for name, frame in tables.items():
        assert [word for word in (name, *frame) if f"`{word}`" not in manual and word not in flags] == []
