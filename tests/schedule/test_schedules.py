"""Schedules as data: no processes, and no torch."""

import json
import random
import subprocess
import sys
from itertools import combinations, pairwise

import pytest

from revpipe import ConfigError
from revpipe.cli.main import main
from revpipe.plan.links import Links
from revpipe.plan.partition import balanced
from revpipe.schedule.actions import Action, Pass, Program, Reduce, Schedule, Transfer
from revpipe.schedule.checker import check_passes, check_programs
from revpipe.schedule.generators import SCHEDULES, buffer_bound, forward_only, generate
from revpipe.schedule.lowering import lower, with_reductions
from revpipe.schedule.pace import Pace
from revpipe.schedule.table import from_csv, resolve, to_csv
from revpipe.schedule.transfers import Link, Simulation, StageCost


@pytest.mark.parametrize("name", SCHEDULES)
def test_every_size_completes_without_buffering_within_its_bound(name):
    for ranks in (1, 2, 3, 4, 5, 8):
        for microbatches in (1, 2, 3, 5, 8, 17):
            for chunks in (1, 2, 3) if SCHEDULES[name].loops or SCHEDULES[name].zigzags else (1,):
                schedule = generate(name, ranks, microbatches, chunks)
                check_passes(schedule)
                assert max(check_programs(schedule, lower(schedule))) <= buffer_bound(schedule)
                evaluation = forward_only(schedule.placement, microbatches)
                assert max(check_programs(evaluation, lower(evaluation))) <= ranks + 2


def test_random_valid_orders_lower_safely():
    for seed in range(200):
        rng = random.Random(seed)
        ranks, microbatches = rng.randint(2, 4), rng.randint(1, 5)
        places = [*range(ranks), *(rng.randrange(ranks) for _ in range(rng.randint(0, 4)))]
        rng.shuffle(places)
        path = [(s, "F") for s in range(len(places))] + [(s, "B") for s in reversed(range(len(places)))]
        left, orders = {m: list(path) for m in range(microbatches)}, [[] for _ in range(ranks)]
        while waiting := [m for m in left if left[m]]:
            stage, kind = left[m := rng.choice(waiting)].pop(0)
            orders[places[stage]].append(Pass(stage, kind, m))
        schedule = Schedule("random", tuple(map(tuple, orders)), tuple(places), microbatches)
        programs = list(map(with_reductions, lower(schedule, drawn_pace(rng, schedule))))
        assert len(check_programs(schedule, programs)) == ranks


def drawn_pace(rng, schedule):
    stages = [{kind: rng.choice([0, 0.1, 1, 1, 3]) for kind in "FBIW"} for _ in range(schedule.stages)]
    return Pace.of(stages, rng.choice([0, 0, 0.1, 5]))


@pytest.mark.parametrize("name", SCHEDULES)
def test_at_any_pace_a_program_is_safe_and_messages_do_not_pile_up(name):
    for seed in range(12):
        rng, kind = random.Random(seed), SCHEDULES[name]
        lag = kind.lag and rng.randint(1, 3)
        schedule = generate(name, rng.randint(2, 5), rng.choice([1, 3, 40]), kind.usual_chunks, lag)
        programs = list(map(with_reductions, lower(schedule, drawn_pace(rng, schedule))))
        links = 2 * schedule.stages // schedule.ranks  # each may hold two messages more than usual
        assert max(check_programs(schedule, programs)) <= buffer_bound(schedule) + 2 * links


def test_a_receive_precedes_the_pass_during_which_its_message_is_made():
    def before_first_pass(lengths):
        _, program = lower(generate("gpipe", 2, 4), Pace.estimated((length, 0) for length in lengths))
        return [action.message.microbatch for action in program[: program.index(Pass(1, "F", 0))]]

    assert before_first_pass([2, 1]) == [0]
    assert before_first_pass([2, 3]) == [0, 1]


def test_the_checker_catches_an_average_of_unfinished_gradients():
    schedule = generate("1f1b", 1, 2)
    (program,) = lower(schedule)
    assert with_reductions(program)[-2:] == (Reduce(0), Pass(0, "B", 1))
    with pytest.raises(ConfigError, match="stage 0 in another pass than its last"):
        check_programs(schedule, [(program[0], Reduce(0), *program[1:])])


def test_the_checker_catches_the_naive_order_a_wrong_message_and_too_many_buffers():
    schedule = generate("1f1b", 2, 4)
    with pytest.raises(ConfigError, match="deadlock"):
        check_programs(schedule, lower_naively(schedule))
    first, second = lower(schedule)
    swapped = [
        a._replace(message=a.message._replace(microbatch=9)) if isinstance(a, Transfer) else a for a in second
    ]
    with pytest.raises(ConfigError, match="pairs microbatch"):
        check_programs(schedule, [first, swapped])
    with pytest.raises(ConfigError, match="more than 1 messages"):
        check_programs(schedule, [first, second], bound=1)


def test_schedules_and_help_need_no_torch():
    code = "import sys, revpipe.cli.run, revpipe.cli.simulate; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("name", SCHEDULES)
def test_csv_round_trips_as_a_spreadsheet_saves_it(name, tmp_path):
    schedule = generate(name, 3, 4, SCHEDULES[name].usual_chunks)
    text = to_csv(schedule).lower().replace(",", ",, ").replace("\n", ',""\r\n')
    (tmp_path / "s.csv").write_text(text + "\r\n", encoding="utf-8-sig")
    read = resolve(tmp_path / "s.csv", 3, 4)
    assert (read.orders, read.placement) == (schedule.orders, schedule.placement)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0F0,0B0,0F1,0B1\n1F1,1B1,1F0,1B0", "deadlock: rank 0 at 0B0, rank 1 at 1F1"),
        ("0F0,0B0\n1F0", "misses the pass 1B0"),
        ("0F0,0I0", "misses the pass 0W0"),
        ("0B0,0F0", "0B0 of rank 0 needs 0F0"),
        ("0F0,0B0,0I0", "0I0 of rank 0 repeats"),
        ("0F0,0B0\n0F1", "0F1 of rank 1: that stage is on rank 0"),
        ("0F0,0X0", "'0X0' in line 1, column 2"),
        ("0F0;0B0", "'0F0;0B0' in line 1, column 1 .* separated by commas"),
        ("0F0,9F0", "misses the pass 1F0"),
        ("0F999999999", "above the limit"),
        ("", "no passes"),
    ],
)
def test_a_bad_csv_is_refused_with_the_cell_named(text, message):
    with pytest.raises(ConfigError, match=message):
        from_csv(text, "s.csv")


def simulate(capsys, **flags):
    main(["simulate", "--json", *(f"--{key.replace('_', '-')}={value}" for key, value in flags.items())])
    return json.loads(capsys.readouterr().out)


# Profiled times (Table 9) and bubble rates (Table 5) of Qi et al., arXiv 2401.10241, on 8 ranks.
@pytest.mark.parametrize(
    ("microbatches", "times", "rates"),
    [
        (24, (18.522, 18.086, 9.337, 0.601), (0.2431, 0.1585, 0.1083)),
        (32, (18.513, 18.086, 9.331, 0.626), (0.1985, 0.1242, 0.0837)),
        (64, (18.546, 18.097, 9.321, 0.762), (0.1240, 0.0674, 0.0444)),
        (24, (29.718, 29.444, 19.927, 0.527), (0.2347, 0.1323, 0.0698)),
        (32, (29.802, 29.428, 19.530, 0.577), (0.1898, 0.1045, 0.0559)),
        (64, (29.935, 29.621, 19.388, 0.535), (0.1091, 0.0554, 0.0294)),
    ],
)
def test_the_simulator_gives_the_published_bubble_rates(capsys, microbatches, times, rates):
    costs = dict(zip(("forward", "backward_input", "backward_weight", "latency"), times, strict=True))
    for name, rate in zip(("1f1b", "zb-h1", "zb-h2"), rates, strict=True):
        assert (
            round(
                simulate(capsys, schedule=name, ranks=8, num_microbatches=microbatches, **costs)[
                    "bubble_rate"
                ],
                4,
            )
            == rate
        )


def test_the_simulator_gives_the_textbook_times_and_memory(capsys):
    sizes = {"ranks": 4, "num_microbatches": 8}
    assert simulate(capsys, schedule="gpipe", **sizes)["step_time"] == 3 * (8 + 3)
    assert simulate(capsys, schedule="interleaved", **sizes)["step_time"] == 3 * (8 + 3 / 2)
    assert simulate(capsys, activations="reverse", **sizes)["step_time"] == 4 * (8 + 3)
    assert simulate(capsys, schedule="zb-v", **sizes)["bubble_rate"] == 0
    assert simulate(capsys, block_bytes=10, blocks=5, **sizes)["peak_activation_bytes"] == [200, 150, 100, 50]


@pytest.mark.parametrize("name", SCHEDULES)
def test_no_schedule_beats_its_lower_bound(capsys, name):
    for seed in range(6):
        rng = random.Random(seed)
        costs = {flag: rng.uniform(0.1, 2) for flag in ("forward", "backward_input", "backward_weight")}
        sizes = {"ranks": rng.randint(1, 5), "num_microbatches": rng.randint(1, 12)}
        found = simulate(capsys, schedule=name, latency=rng.choice([0, 0.3]), **sizes, **costs)
        assert found["lower_bound"] <= found["step_time"] * (1 + 1e-9)


def test_the_tapered_v_comes_close_to_a_bound_that_only_its_thin_stages_raise(capsys):
    sizes = {"ranks": 8, "num_microbatches": 32, "activations": "reverse"}
    assert simulate(capsys, **sizes)["lower_bound"] == 4 * (32 + 7)
    tapered = simulate(capsys, schedule="tapered-v", **sizes)
    assert tapered["lower_bound"] == 4 * (32 + 7 / 4)
    assert tapered["step_time"] < 1.01 * tapered["lower_bound"]
    assert simulate(capsys, schedule="tapered-v", chunks_per_rank=3, **sizes)["step_time"] < 4 * (32 + 7 / 4)
    assert simulate(capsys, schedule="tapered-v", taper=1, lag=1, **sizes)["step_time"] == 4 * (32 + 7 / 2)


def test_eager_1f1b_pays_a_latency_only_on_the_way_in_and_out(capsys):
    sizes = {"ranks": 8, "num_microbatches": 32, "activations": "reverse", "latency": 1}
    assert simulate(capsys, schedule="eager-1f1b", **sizes)["step_time"] == 4 * (32 + 7) + 2 * 7
    assert simulate(capsys, schedule="1f1b", **sizes)["step_time"] > 1.3 * (4 * (32 + 7) + 2 * 7)


@pytest.mark.parametrize(
    ("name", "is_flat"), [("1f1b", True), ("eager-1f1b", True), ("tapered-v", True), ("interleaved", False)]
)
def test_which_schedules_are_flat_in_ranks(capsys, name, is_flat):
    sizes = {"schedule": name, "activations": "reverse", "stream_bytes": 1, "blocks": 12}
    few, many = (
        max(simulate(capsys, ranks=ranks, num_microbatches=4 * ranks, **sizes)["peak_activation_bytes"])
        for ranks in (8, 32)
    )
    assert (few == many) == is_flat


def test_balanced_cuts_are_as_good_as_exhaustive_search():

    for seed in range(200):
        rng = random.Random(seed)
        costs = [rng.choice([0, 1, 2, 9, rng.random()]) for _ in range(rng.randint(1, 9))]
        stages = rng.randint(1, len(costs))
        cuts = [(0, *inner, len(costs)) for inner in combinations(range(1, len(costs)), stages - 1)]
        worst = {cut: max(sum(costs[a:b]) for a, b in pairwise(cut)) for cut in cuts}
        assert worst[balanced(costs, stages)] == pytest.approx(min(worst.values()))


def test_transfers_that_share_a_stream_take_turns():
    # Passes take no time and a message takes a second, so a rank's stream is busy for 2 a microbatch.
    schedule = generate("1f1b", 2, 4)
    costs = [StageCost(dict.fromkeys("FB", 0.0), forward_message=1, backward_message=1)] * 2
    apart, shared = (
        max(Simulation(schedule, lower(schedule), costs, [Link(bandwidth=1, serial=serial)]).ends)
        for serial in (False, True)
    )
    assert apart < shared == 8


def test_a_step_waits_for_the_slowest_link_that_its_cut_crosses():
    links = Links([Link(bandwidth=1), Link(bandwidth=0.1), Link(bandwidth=1e-9)])  # nothing crosses the last
    schedule = generate("1f1b", 3, 1)
    costs = [StageCost(dict.fromkeys("FB", 0.0), forward_message=1, backward_message=1)] * 3
    assert max(Simulation(schedule, lower(schedule), costs, links.along(schedule.placement)).ends) == 2 * (
        1 + 10
    )


def test_a_ranks_two_links_carry_messages_at_once():
    # On one stream, the middle rank's 4 messages for each microbatch would take 4 × 8 seconds.
    schedule = generate("gpipe", 3, 8)
    costs = [StageCost(dict.fromkeys("FB", 0.0), forward_message=1, backward_message=1)] * 3
    assert (
        max(Simulation(schedule, lower(schedule), costs, [Link(bandwidth=1, serial=True)] * 2).ends) == 2 * 9
    )


def lower_naively(schedule: Schedule) -> tuple[Program, ...]:
    """Receive, compute, send. This deadlocks 1F1B without buffering: the checker's negative control."""
    places = schedule.placement

    def around(rank: int, action: Pass) -> list[Action]:
        actions: list[Action] = [action]
        if (taken := schedule.consumes(action)) and places[taken.source] != rank:
            actions.insert(0, Transfer("recv", taken, places[taken.source]))
        if (given := schedule.produces(action)) and places[given.target] != rank:
            actions += (Transfer(kind, given, places[given.target]) for kind in ("send", "release"))
        return actions

    return tuple(
        tuple(step for action in order for step in around(rank, action))
        for rank, order in enumerate(schedule.orders)
    )
