"""A busy machine spoils the planner's timings. These tests replace them with seeded noise."""

from unittest import mock

import numpy as np
import pytest

from reference import batch, classifier, pipeline
from revpipe.measure.timing import Stopwatch

CASES = [(2, "gpipe"), (4, "zb-h1"), ("auto", "1f1b")]


def stores_all(microbatches, schedule, seed):
    noise, laps = np.random.default_rng(seed), Stopwatch.laps

    def noisy(stopwatch):
        return noise.lognormal(-7, 1, len(laps(stopwatch))).tolist()

    options = {"activations": "auto", "memory_budget": "1GiB", "sample": batch(12)}
    with mock.patch.object(Stopwatch, "laps", noisy):
        pipe = pipeline(classifier(), microbatches, (schedule, 1), **options)
    # If backward follows at once, the last layer is stored whatever the plan calls its policy.
    assert set(pipe.plan.activations[:-1]) == {"store"}


@pytest.mark.parametrize(("microbatches", "schedule"), CASES)
def test_with_room_for_all_nothing_is_rerun_whatever_the_timings(ranks, microbatches, schedule):
    for seed in range(3):
        ranks(2).run(stores_all, microbatches, schedule, seed)
