"""The intervals, and the verdicts that follow from them."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from launching import ROOT
from paper import comparisons, speeds
from paper.claims import Finding
from revpipe import results
from revpipe.measure.intervals import Estimate
from tabulate_claims import agreement, rows, verdict


@pytest.fixture
def tables():
    return results.load("reference", root=ROOT / "results")


def timed(seconds, launch="a"):
    text = " ".join(map(str, seconds))
    return SimpleNamespace(
        step_seconds=text, batch_size=8, oversubscribed=False, emulate=0, alternated_in=launch
    )


def verdicts(tables):
    return {(row["Measure"], row["Settings"]): row["Verdict"] for row in rows(tables)}


def test_a_ratios_interval_is_that_of_scipys_paired_test():
    ours, theirs = np.random.default_rng(0).lognormal(size=(2, 9))
    expected = stats.ttest_rel(np.log(theirs), np.log(ours)).confidence_interval()
    assert speeds.speed_ratio(timed(ours), timed(theirs))[1:] == pytest.approx(np.exp(expected))


@pytest.mark.parametrize("truth", [0.9, 1.0, 1.1])
def test_on_a_drifting_machine_two_runs_hardly_ever_contradict_each_other(truth):
    random, found = np.random.default_rng(1), []
    for _ in range(2000):
        mood = random.lognormal(0, 0.3, 6)
        ours, theirs = mood * random.lognormal(0, 0.1, (2, 6))
        ratio = speeds.speed_ratio(timed(ours / truth), timed(theirs))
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
        (speeds.speed_ratio(timed([1, 1], "a"), timed([2, 2], "b")), "inconclusive: no paired rounds"),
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
        ("with blocks", "memory", "series == 'blocks' and depth > 6", "status", lambda _: "out of memory"),
        ("peak with ranks", "memory", "series == 'ranks' and ranks > 3", PEAK, 1.2),
        ("together", "memory_ranks", "method == 'reverse' and ranks == 16", PEAK, 1.2),
        ("checkpointed", "memory_ranks", "method == 'checkpoint' and ranks == 4", PEAK, 2),
        ("largest error", "errors", "stream == 'exact' and depth == 48", "gradient_error", NAN),
        ("largest error", "errors", "stream == 'exact' and depth == 48", "gradient_error", lambda _: 1e-9),
        ("test accuracy", "training", "method == 'reverse'", "test_accuracy", 0.9),
        ("language loss", "training", "method == 'reverse'", "test_loss", 1.2),
        ("language loss", "training", "method == 'reverse' and seed == 1", "test_loss", NAN),
        ("stored model's speed", "throughput", "method == 'reverse'", "step_seconds", slower),
        ("tightest budget", "frontier", "method == 'auto'", "step_seconds", slower),
        ("tightest budget", "frontier", "method == 'auto'", PEAK, 1.5),
        ("tightest budget", "frontier", "method == 'auto'", "state_bytes", 1.5),
        ("context over the best peer's", "context", "method == 'torch-checkpoint'", "longest_context", 100),
        ("without reversal", "context", "method == 'nested'", "longest_context", 100),
        ("peer with the longest", "context", "method == 'reverse'", "step_seconds", slower),
        ("of tapered-v", "bubble", "schedule == 'tapered-v' and ranks == 16", "step_seconds", slower),
        ("its bound's", "bubble", "ranks == 16", "bound_seconds", 0.5),
    ],
)
def test_a_claim_is_not_held_by_results_that_break_it(tables, measure, table, chosen, column, change):
    before, frame = verdicts(tables), tables[table]
    assert "not held" not in before.values()
    changed = frame[column].map(change) if callable(change) else frame[column] * change
    frame[column] = changed.where(frame.eval(chosen), frame[column])
    assert verdicts(tables) == {key: "not held" if measure in key[0] else old for key, old in before.items()}


def test_timings_on_shared_cores_decide_no_claim_unless_they_are_emulated(tables):
    for name in ("throughput", "frontier", "context", "bubble"):
        tables[name]["oversubscribed"] = True
    timed = {key: verdict for key, verdict in verdicts(tables).items() if "speed" in key[0]}
    found = {("emulated" in settings, verdict) for (_, settings), verdict in timed.items()}
    assert found == {(False, "not measurable on this hardware"), (True, "held")}


def test_one_seed_gives_no_interval_and_says_so(tables):
    tables["training"] = tables["training"].query("seed == 0")
    found = {verdict for (measure, _), verdict in verdicts(tables).items() if "ordinary" in measure}
    assert found == {"inconclusive: one seed, so no interval"}


def narrower(tables):
    tables["memory_ranks"] = tables["memory_ranks"].query("ranks <= 8")


def without_a_twin(tables):
    names = {"store": "reversible-store", "checkpoint": "reversible-checkpoint"}
    for name in ("memory_ranks", "throughput"):
        tables[name]["method"] = tables[name]["method"].replace(names)


def swept_for_reversal_alone(tables):
    for name in ("training", "throughput", "frontier"):
        ours = tables[name]["method"].isin(["reverse", "auto"])
        tables[name].loc[ours, "swept"] = tables[name]["swept"].str.replace("{", '{"compile":true,')


def with_depth_out_of_step(tables):
    tables["memory_ranks"]["swept"] = tables["memory_ranks"]["swept"].str.replace('"depth":64', '"depth":65')


def with_a_diverged_ordinary_model(tables):
    training = tables["training"]
    training.loc[training.eval("method == 'store' and seed == 3 and group == 'vision'"), "test_accuracy"] = (
        NAN
    )


def with_no_peer_that_fits(tables):
    tables["frontier"].loc[tables["frontier"]["engine"] != "revpipe", PEAK] *= 1000


@pytest.mark.parametrize(
    "change",
    [
        *(narrower, without_a_twin, swept_for_reversal_alone),
        *(with_depth_out_of_step, with_a_diverged_ordinary_model, with_no_peer_that_fits),
    ],
)
def test_other_shapes_of_experiment_give_the_same_verdicts(tables, change):
    before = list(verdicts(tables).values())
    change(tables)
    assert list(verdicts(tables).values()) == before


def test_runs_on_another_batch_are_no_rivals(tables):
    frontier = tables["frontier"]
    frontier.loc[frontier["method"] == "torch-store", "batch_size"] *= 2
    assert [set(runs["batch_size"]) for _, runs in comparisons.contests(frontier)] == [{24}, {12}]


def test_the_emulated_bounds_are_those_of_the_textbook(tables):
    """With m microbatches on P ranks, 1F1B idles for P - 1 of them, and v stages a rank divide that by v."""
    for schedule, stages in (
        ("1f1b", 1),
        ("interleaved", 2),
        ("tapered-v", 4),
    ):  # a quarter of the work leads down
        for run in tables["bubble"].query(f"emulate > 0 and schedule == '{schedule}'").itertuples():
            expected = run.num_microbatches / (run.num_microbatches + (run.ranks - 1) / stages)
            assert run.busy_seconds / run.bound_seconds == pytest.approx(expected)
        for row in tables["bubble_simulated"].query(f"schedule == '{schedule}'").itertuples():
            assert row.bound_efficiency == pytest.approx(
                3 * row.ranks / (3 * row.ranks + (row.ranks - 1) / stages)
            )


def test_a_comparison_names_the_claim_that_moved(tables):
    mine = {name: table.assign(scale="mine") for name, table in tables.items()}
    mine["training"].loc[mine["training"]["method"] == "reverse", "test_accuracy"] -= 0.1
    for row in rows(mine, tables):
        assert row["Agreement"] == ("differs" if "test accuracy" in row["Measure"] else "agrees")
        assert row["In reference"] != "–"
