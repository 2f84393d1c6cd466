"""The intervals, and the verdicts that follow from them."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from launching import ROOT
from paper import intervals
from paper.claims import Finding
from paper.intervals import Estimate
from revpipe import results
from tabulate_claims import agreement, rows, verdict


@pytest.fixture
def tables():
    return results.load("reference", root=ROOT / "results")


def timed(seconds, launch="a"):
    text = " ".join(map(str, seconds))
    return SimpleNamespace(step_seconds=text, batch_size=8, oversubscribed=False, alternated_in=launch)


def verdicts(tables):
    return {(row["Measure"], row["Settings"]): row["Verdict"] for row in rows(tables)}


def test_a_ratios_interval_is_that_of_scipys_paired_test():
    ours, theirs = np.random.default_rng(0).lognormal(size=(2, 9))
    expected = stats.ttest_rel(np.log(theirs), np.log(ours)).confidence_interval()
    assert intervals.speed_ratio(timed(ours), timed(theirs))[1:] == pytest.approx(np.exp(expected))


@pytest.mark.parametrize("truth", [0.9, 1.0, 1.1])
def test_on_a_drifting_machine_two_runs_hardly_ever_contradict_each_other(truth):
    random, found = np.random.default_rng(1), []
    for _ in range(2000):
        mood = random.lognormal(0, 0.3, 6)
        ours, theirs = mood * random.lognormal(0, 0.1, (2, 6))
        ratio = intervals.speed_ratio(timed(ours / truth), timed(theirs))
        found.append(verdict(Finding("budget_speedup", "", ratio), 1.0))
    held, not_held = (found.count(word) / len(found) for word in ("held", "not held"))
    assert 2 * held * not_held < 0.002
    assert truth == 1 or (held if truth > 1 else not_held) > 0.15


@pytest.mark.parametrize(
    ("estimate", "expected"),
    [
        (Estimate(1.2, 1.1, 1.3), "held"),
        (Estimate(1.2, 0.9, 1.5), "inconclusive"),
        (Estimate(0.8, 0.7, 0.9), "not held"),
        (intervals.speed_ratio(timed([1, 1], "a"), timed([2, 2], "b")), "inconclusive: no paired rounds"),
    ],
)
def test_a_verdict_needs_the_whole_interval(estimate, expected):
    assert verdict(Finding("budget_speedup", "", estimate), 1.0).partition(",")[0] == expected


@pytest.mark.parametrize(
    ("estimate", "expected"),
    [
        (Estimate(1.4, 1.3, 1.5), "agrees"),
        (Estimate(2.1, 1.7, 2.6), "inconclusive"),
        (Estimate(2.6, 2.5, 2.7), "differs"),
        (Estimate(0.95, 0.92, 0.98), "differs"),  # near enough, but on the other side of the threshold
        (Estimate(), "nothing to compare"),
    ],
)
def test_agreement_with_another_scale(estimate, expected):
    ours, theirs = (Finding("budget_speedup", "", own) for own in (estimate, Estimate(1.3, 1.2, 1.4)))
    assert agreement(ours, theirs, 1.0, tolerance=0.5) == expected


def slower(text):
    return " ".join(str(3 * float(seconds)) for seconds in text.split())


PEAK, NAN = "peak_activation_bytes", float("nan")


@pytest.mark.parametrize(
    ("measure", "table", "chosen", "column", "change"),
    [
        ("with microbatches", "memory", "series == 'microbatches' and num_microbatches > 6", PEAK, 1.2),
        ("with blocks", "memory", "series == 'blocks' and depth > 6", PEAK, 1.2),
        ("with blocks", "memory", "series == 'blocks' and depth > 6", PEAK, NAN),
        ("peak with ranks", "memory", "series == 'ranks' and ranks > 3", PEAK, 1.2),
        ("together", "memory_ranks", "method == 'reverse' and ranks == 16", PEAK, 1.2),
        ("checkpointed", "memory_ranks", "method == 'checkpoint' and ranks == 4", PEAK, 2),
        ("largest error", "errors", "stream == 'exact' and depth == 48", "gradient_error", NAN),
        ("largest error", "errors", "stream == 'exact' and depth == 48", "gradient_error", lambda _: 1e-9),
        ("test accuracy", "training", "method == 'reverse'", "test_accuracy", 0.9),
        ("language loss", "training", "method == 'reverse'", "test_loss", 1.2),
        ("language loss", "training", "method == 'reverse' and seed == 1", "test_loss", NAN),
        ("stored model's speed", "throughput", "method == 'reverse'", "step_seconds", slower),
        ("best peer's", "frontier", "method == 'auto'", "step_seconds", slower),
        ("best peer's", "frontier", "method == 'auto'", PEAK, 1.5),
    ],
)
def test_a_claim_is_not_held_by_results_that_break_it(tables, measure, table, chosen, column, change):
    before, frame = verdicts(tables), tables[table]
    assert "not held" not in before.values()
    changed = frame[column].map(change) if callable(change) else frame[column] * change
    frame[column] = changed.where(frame.eval(chosen), frame[column])
    assert verdicts(tables) == {key: "not held" if measure in key[0] else old for key, old in before.items()}


def test_timings_on_shared_cores_decide_no_claim(tables):
    tables["throughput"]["oversubscribed"] = tables["frontier"]["oversubscribed"] = True
    found = {verdict for (measure, _), verdict in verdicts(tables).items() if "speed" in measure}
    assert found == {"not measurable on this hardware"}


def test_one_seed_gives_no_interval_and_says_so(tables):
    tables["training"] = tables["training"].query("seed == 0")
    found = {verdict for (measure, _), verdict in verdicts(tables).items() if "ordinary" in measure}
    assert found == {"inconclusive: one seed, so no interval"}


def test_a_comparison_names_the_claim_that_moved(tables):
    mine = {name: table.assign(scale="mine") for name, table in tables.items()}
    mine["training"].loc[mine["training"]["method"] == "reverse", "test_accuracy"] -= 0.1
    for row in rows(mine, tables):
        assert row["Agreement"] == ("differs" if "test accuracy" in row["Measure"] else "agrees")
        assert row["In reference"] != "–"
