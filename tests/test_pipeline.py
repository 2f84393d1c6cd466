"""An argument that a Pipeline cannot honour is refused by name, before anything runs."""

import pytest
from torch import nn

from reference import batch, classifier, pipeline
from revpipe import ChunkedCrossEntropy, ConfigError, Plan, save_checkpoint

TWO_STAGES, STORED = ("interleaved", 2), ("store",) * 10


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss_fn": "cross_entropy"}, "loss_fn must be callable, not a str"),
        ({"loss_fn": nn.Linear(2, 2)}, "loss_fn has parameters"),
        ({"loss_over": "batch", "loss_weight": len}, "leave out loss_weight"),
        ({"loss_over": "batch", "loss_fn": ChunkedCrossEntropy()}, "keeps all logits"),
        ({"schedule": ("zb-v", 3)}, "has 2 chunks a rank, not 3"),
        ({"partition": [4]}, "covers 4 layers, but the model has 10"),
        ({"partition": ["head"], "schedule": TWO_STAGES}, "'head', which is not a layer"),
        ({"partition": ["0"], "schedule": TWO_STAGES}, "leaves a stage empty"),
        ({"plan": Plan("1f1b", 1, (0, 9), STORED[:9])}, "the plan is for 9 layers in 1 stages, not 10"),
        ({"plan": Plan("interleaved", 2, (0, 0, 10), STORED)}, "leave a stage empty"),
        ({"plan": Plan("1f1b", 1, (0, 10), STORED, branch_chunks=(1,))}, "branch_chunks for 1 layers"),
    ],
)
def test_a_bad_argument_is_named(options, message):
    with pytest.raises(ConfigError, match=message):
        pipeline(classifier(), **options)


def test_a_model_needs_a_layer():
    with pytest.raises(ConfigError, match="no layers"):
        pipeline(nn.Sequential())


def test_a_schedules_file_fixes_the_microbatches(tmp_path):
    (file := tmp_path / "mine.csv").write_text("0F0,0B0,0F1,0B1\n")
    with pytest.raises(ConfigError, match="is for 1 ranks and 2 microbatches, not 1 and 4"):
        pipeline(classifier(), 4, (str(file), 1))
    x, y = batch(6)
    with pytest.raises(ConfigError, match="has only 2 microbatches"):
        pipeline(classifier(), 2, (str(file), 1)).step(list(x.chunk(3)), list(y.chunk(3)))


def test_lists_of_microbatches_must_be_as_long_as_each_other():
    x, y = batch(6)
    with pytest.raises(ConfigError, match="the lists differ in length"):
        pipeline(classifier()).step(list(x.chunk(3)), list(y.chunk(2)))


def test_clipping_needs_a_positive_norm():
    with pytest.raises(ConfigError, match="max_norm must be positive"):
        pipeline(classifier()).clip_grad_norm_(0)


def test_only_an_object_with_a_state_dict_can_be_saved(tmp_path):
    with pytest.raises(ConfigError, match="state_dict"):
        save_checkpoint(tmp_path / "saved", pipeline(classifier()), epoch=3)
