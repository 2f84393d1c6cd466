"""Runs are pooled only if they differ in the seed alone."""

import json
from dataclasses import fields
from importlib import import_module

import numpy as np
import pandas as pd
import pytest
import yaml
from matplotlib.figure import Figure

from checkout import Checkout
from launching import ROOT
from paper import variants
from projects import project
from revpipe import results
from revpipe.experiments.settings import Settings

ARTIFACTS = yaml.safe_load((ROOT / "workflow/artifacts.yaml").read_text())
WORDS = {
    "model": ["revvit-tiny", "revnet-tiny"],
    "dataset": ["digits", "fashion-mnist"],
    "schedule": ["1f1b", "gpipe"],
    "activations": ["store", "reverse"],
    "stream": ["exact", "fp32"],
    "precision": ["fp32", "bf16"],
    "par_mode": ["pp", "dp"],
    "partition": ["even", "cost"],
    "memory_budget": ["1000000", "1000001"],
    "ranks": [1, 2],
    "lr": ["1e-3", "1.0001e-3"],
}
NEED_OTHERS = {"data_parallel", "chunks_per_rank", "vocabulary", "weight_scale", "heads", "width"}
NEED_OTHERS |= {"augment_magnitude", "augment_operations", "random_erasing", "resume", "overwrite", "emulate"}


def sweeps():
    yield from WORDS.items()
    for item in fields(Settings):
        kinds = getattr(item.type, "__args__", [item.type])
        values = {bool: [False, True], int: [2, 4], float: [0.25, 0.5]}.get(kinds[0])
        if values and item.name not in WORDS.keys() | NEED_OTHERS:
            yield item.name, values


@pytest.mark.parametrize(("key", "values"), list(sweeps()))
def test_each_value_of_any_setting_has_a_label_of_its_own(key, values):
    launches = project({"sweep": {key: values, "method": ["store", "reverse"]}}).launches.values()
    runs = pd.DataFrame([run.labels for launch in launches for run in launch.runs])
    labels = variants.labels(runs)
    assert list(labels.value_counts()) == [2, 2]
    assert list(runs.groupby(labels)["method"].nunique()) == [2, 2]


@pytest.fixture(scope="module")
def single():
    return results.load("reference", root=ROOT / "results")


@pytest.fixture(scope="module")
def swept(single):
    """The reference, as if `dropout` had been swept too, and its second value had changed every result."""

    def variant(table, dropout, factor):
        scaled = ("peak_", "predicted_", "simulated_", "test_", "loss", "seconds", "end", "efficiency")
        scaled += ("activation_", "gradient_error", "deepest", "longest_", "bound_")
        table = table.assign(**{c: table[c] * factor for c in table if c.startswith(scaled)})
        if "step_seconds" in table:  # by another factor for each method, or ratios would stay as they were
            table["step_seconds"] = [
                " ".join(str(float(seconds) * factor ** len(method)) for seconds in text.split())
                for text, method in zip(table["step_seconds"].fillna(""), table["method"], strict=True)
            ]
        settings = table["swept"].map(lambda text: json.dumps(json.loads(text) | {"dropout": dropout}))
        return table.assign(swept=settings, run=table["run"] + str(dropout))

    return {
        name: pd.concat([variant(table, 0, 1), variant(table, 0.5, 1.01)], ignore_index=True)
        for name, table in single.items()
    }


def drawn(name, tables):
    """The heights of every line, and the length of every bar."""
    figure = Figure()
    import_module(f"plot_{name}").draw(figure, tables)
    lines = [tuple(np.nan_to_num(line.get_ydata()).round(9)) for axes in figure.axes for line in axes.lines]
    bars = [(round(bar.get_width(), 9),) for axes in figure.axes for own in axes.containers for bar in own]
    words = " ".join(text.get_text() for text in figure.findobj(lambda item: hasattr(item, "get_text")))
    return [shape for shape in lines + bars if shape], words


@pytest.mark.parametrize("name", [name for name, tables in ARTIFACTS["figures"].items() if tables])
def test_a_figure_gives_each_value_its_own_lines_and_names_it(single, swept, name):
    (before, _), (after, words) = drawn(name, single), drawn(name, swept)
    assert set(before) < set(after)
    assert len(after) == 2 * len(before)
    assert "dropout 0.5" in words


@pytest.mark.parametrize("name", ["accuracy", "performance", "traffic", "claims"])
def test_a_table_gives_each_value_its_own_rows(single, swept, name):
    before, after = (pd.DataFrame(import_module(f"tabulate_{name}").rows(own)) for own in (single, swept))
    if name == "claims":  # this one is the worst of all runs
        before, after = (own[own["Claim"] != "Gradients are exact"] for own in (before, after))
    first = after[~after["Settings"].str.contains("dropout 0.5")]
    assert len(after) == 2 * len(first)
    assert first.drop(columns="Settings").to_dict("records") == before.drop(columns="Settings").to_dict(
        "records"
    )


@pytest.mark.slow
@pytest.mark.longest
def test_so_it_is_from_the_configuration_to_the_files(tmp_path):
    def widen(config):
        scale = config["scales"]["quick"]
        training = {"model": ["revvit-tiny", "revnet-tiny"], "lr": ["1e-3", "1e-2"], "seed": [0, 1]}
        scale["training"]["vision"] |= {"sweep": training, "together": list(training)}
        timed = {"method": ["store", "reverse"], "depth": [2, 4], "num_microbatches": [2, 4]}
        scale["profiling"]["throughput"] |= {"sweep": timed, "together": list(timed)}

    checkout = Checkout(tmp_path)
    checkout.edit("config.yaml", widen)
    checkout.snakemake("figures/accuracy.csv", "figures/throughput.pdf")
    table = pd.read_csv(tmp_path / "figures/accuracy.csv")
    assert list(table["Seeds"]) == [2] * 4
    assert table["Settings"][1] == "vision, model revvit-tiny, lr 0.01"
    lines, words = drawn("throughput", results.load("quick", root=tmp_path / "results"))
    assert {len(line) for line in lines} == {2}
    assert "depth 2" in words
    assert "depth 4" in words
