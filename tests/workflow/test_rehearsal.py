"""`--config rehearse=true`."""

import json
import subprocess

import pandas as pd
import pytest

from checkout import Checkout, needs
from launching import ROOT, rows
from paper import rehearsal
from paper.tidy import Result


@pytest.mark.slow
def test_a_rehearsal_is_short_stands_apart_and_reports(tmp_path):
    checkout = Checkout(tmp_path)
    settings = {"ranks": 2, "depth": 2, "width": 16, "batch_size": 8, "steps": 10**6}
    scale = {"training": {"long": {"settings": settings, "sweep": {"seed": [0, 1, 2]}}}}
    checkout.edit("config.yaml", lambda config: config["scales"].update(quick=scale))
    output = checkout.snakemake("figures/site.md", "figures/cost.md", "--config", "rehearse=true")
    (run,) = tmp_path.glob("results/rehearsal/quick/training/*/")
    assert len(rows(run)) == 30
    assert not (tmp_path / "results/quick").exists()
    assert "Loader of long: digits" in output
    step = json.loads((run / "summary.json").read_text())["seconds_per_step"]
    total = pd.read_csv(tmp_path / "figures/cost.csv", thousands=",").iloc[-1]
    assert total["Measured core-hours"] == pytest.approx(3 * 2 * 10**6 * step / 3600, rel=0.01)
    again = ("figures/site.md", "--config", "rehearse=true")
    assert not checkout.pending(*again)
    assert "check_long" in checkout.pending(*again, "partition=other")


def test_a_deeper_run_costs_its_share_more_than_the_rehearsed_one(tmp_path):
    record = json.loads((ROOT / "tests/fixtures/run-v1/run.json").read_text())
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/a.log").write_text("exit status 0 after 100 seconds\n")
    labels = {"group": "g", "method": "", "kind": "k", "launch": "a"}
    result = Result(tmp_path / "training/a", labels, record, {"seconds_per_step": 2.0})
    model = rehearsal.estimate(result.settings, result.ranks, True, 0)
    full = [("training", "k", result.ranks, 1000, 3 * model.step_seconds, 0)]
    (row,) = rehearsal.cost([result], {"runs": full, "gpus": True, "shrunk": False})
    start = 100 - 2 * record["settings"]["steps"]
    assert row["measured_hours"] == pytest.approx(result.ranks * (start + 1000 * 6) / 3600)


@pytest.mark.slow
@needs("pdftotext")
@pytest.mark.parametrize("scale", [pytest.param("gpu", marks=pytest.mark.longest), "paper"])
def test_a_gpu_scale_rehearses_without_gpus_or_data_and_marks_every_artifact(tmp_path, scale):
    output = Checkout(tmp_path, small=False).snakemake("all", "--config", f"scale={scale}", "rehearse=true")
    assert "not measured" in output  # the cost, from shrunk models
    figures, tables = (list(tmp_path.glob(f"figures/*.{kind}")) for kind in ("pdf", "csv"))
    assert (len(figures), len(tables)) == (16, 9)
    for figure in figures:
        assert f"rehearsal of {scale}" in subprocess.check_output(["pdftotext", figure, "-"], text=True)
    for table in tables:
        assert set(pd.read_csv(table)["Scale"]) == {f"rehearsal of {scale}"}
    assert "held" not in (tmp_path / "figures/claims.md").read_text()
    runs = pd.read_csv(tmp_path / f"results/rehearsal/{scale}/runs.csv")
    assert set(runs["status"]) == {"finished"}
