"""The planner's search, on costs that are given and not timed."""

import math

import numpy as np
import pytest

from reference import classifier
from revpipe.own_forward.model import layered
from revpipe.plan.costs import FIELDS, STRATEGIES, LayerCosts
from revpipe.plan.explanation import explain
from revpipe.plan.footprint import Budget, Footprint
from revpipe.plan.links import Links
from revpipe.plan.request import Request
from revpipe.plan.search import Search, best_proposal
from revpipe.schedule.transfers import Link

KIB, BATCH = 1024, 32


def costs(size=1, slow_layers=(), blocks=8):
    """A forward pass takes 1 s, and 1 s more for each sample. A stored layer holds 16 KiB for each."""
    layers = layered(classifier(blocks)).layers
    table = np.zeros((len(layers), len(STRATEGIES), len(FIELDS)))
    for number, (policy, _) in enumerate(STRATEGIES):
        rerun = 0 if policy == "store" else 1
        held = {"store": 16, "selective": 8, "checkpoint": 1, "nested": 1}.get(policy, 0)
        seconds = np.array([1, 2 + rerun, 1 + rerun, 1]) * (1 + size)
        table[:, number] = [*seconds, *np.array([16, 18, 18, 16, held, 16]) * size * KIB]
    table[list(slow_layers), :, :4] *= 4
    usable = np.tile([chunks == 1 and policy != "offload" for policy, chunks in STRATEGIES], (len(layers), 1))
    message = np.full(len(layers), 2 * size * KIB)
    none = np.zeros(len(layers))
    return LayerCosts(layers, table, usable, message, message, none, message / 2, none, none)


def best(budget=math.inf, schedule="1f1b", numbers=(8,), link=None, slow_layers=()):
    request = Request.checked(schedule, "auto", 1, "auto", None, None)
    links = Links([link or Link()] * 2)
    state = Footprint(layered(classifier(8)))
    searches = (
        Search(request, 2, n, costs(BATCH // n, slow_layers), state, links, None, int) for n in numbers
    )
    return best_proposal(searches, Budget(budget))


def test_with_room_for_all_it_stores_all_and_takes_the_textbooks_time():
    plan = best().plan()
    assert (set(plan.activations), plan.bounds) == ({"store"}, (0, 9, 18))
    assert plan.predicted_seconds == pytest.approx((8 + 2 - 1) * 9 * 3 * 5)  # (m + p − 1)(F + B)


def test_more_memory_is_never_slower_and_every_budget_is_kept():
    least = max(best(1).peaks)
    budgets = np.geomspace(least, 20 * least, 8).round()
    proposals = list(map(best, budgets))
    assert all(max(own.peaks) <= budget for own, budget in zip(proposals, budgets, strict=True))
    seconds = [own.seconds for own in proposals]
    assert seconds == sorted(seconds, reverse=True)
    assert seconds[-1] < 0.8 * seconds[0]
    assert not best(least - 1).fits


def test_more_memory_buys_larger_microbatches():
    few, many = (best(budget * KIB, numbers=(8, 16, 32)).plan().num_microbatches for budget in (4000, 50))
    assert few < many == 32


def test_the_cut_moves_towards_the_slow_layers():
    assert best(slow_layers=range(3)).bounds[1] < 9 < best(slow_layers=range(15, 18)).bounds[1]


def test_a_schedule_of_its_own_choice_has_less_bubble_than_1f1b():
    assert best(schedule="auto").seconds < 0.95 * best().seconds


def test_over_a_slow_link_no_stream_comes_back():
    slow = best(200 * KIB, link=Link(bandwidth=20, serial=True))
    assert slow.fits
    assert slow.stages[1].backward_message == slow.stages[0].forward_message
    assert explain(slow, None)[0].startswith("bound by transfers")


def on_four_ranks(schedule, microbatches, budget=math.inf, link=None, partition=None):
    request = Request.checked(schedule, microbatches, 1, "reverse", partition, None)
    state, links = Footprint(layered(classifier(23))), Links([link or Link()] * 4)
    search = Search(request, 4, microbatches, costs(blocks=23), state, links, None, int)
    return best_proposal([search], Budget(budget))


def test_the_taper_and_the_lag_follow_the_microbatches_and_the_budget():
    few, many = (on_four_ranks("tapered-v", microbatches) for microbatches in (4, 32))
    assert few.plan().lag < many.plan().lag
    assert many.seconds < on_four_ranks("tapered-v", 32, partition="even").seconds
    tight = on_four_ranks("tapered-v", 32, budget=0.85 * max(many.peaks))
    assert tight.fits
    assert tight.plan().lag < many.plan().lag


def test_a_tapered_v_is_chosen_unless_its_traffic_costs_more_than_it_saves():
    budget = 2 * max(on_four_ranks("1f1b", 32).peaks)
    quick, slow = (Link(bandwidth=bandwidth, occupies=True) for bandwidth in (20 * KIB, KIB / 10))
    assert on_four_ranks("auto", 32, budget, quick).plan().schedule == "tapered-v"
    assert on_four_ranks("auto", 32, budget, slow).plan().schedule in ("1f1b", "eager-1f1b")
