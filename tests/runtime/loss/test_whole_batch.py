"""The loss is the whole batch's, and all that belongs to the samples is split with them."""

import warnings
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate

from reference import CLASSES, WIDTH, assert_matches, batch, classifier, gradients, pipeline, plain_forward
from revpipe import ConfigError, RevpipeWarning

WEIGHT = torch.tensor([1.0, 10, 10, 0, 2])
LOSSES = {
    "class weights": nn.CrossEntropyLoss(WEIGHT),
    "ignored": F.cross_entropy,
    "smoothed": partial(F.cross_entropy, weight=WEIGHT, label_smoothing=0.1),
    "sum": nn.CrossEntropyLoss(reduction="sum"),
    "wrapped": lambda y, t: F.cross_entropy(y.float(), t.flatten()) / 4,
    "wrapped with weights": lambda y, t: nn.NLLLoss(WEIGHT)(y.log_softmax(1), t),
    "wrapped sum": lambda y, t: F.mse_loss(y, y.detach().round(), reduction="sum"),
    "masked": lambda y, t: F.smooth_l1_loss(y[t > 0], torch.ones_like(y)[t > 0]),
    "masked rows": lambda y, t: F.multi_margin_loss(y[t > 0], t[t > 0]),
    "weighted error": lambda y, t: F.mse_loss(
        y, y.detach().round(), weight=(t > 0)[:, None] + 0 * y.detach()
    ),
    "two counts": lambda y, t: F.cross_entropy(y, t, WEIGHT + 1) + y.square().mean(),
    "two masks": lambda y, t: F.l1_loss(y[t > 0], 0 * y[t > 0]) + F.l1_loss(y[t <= 0], 0 * y[t <= 0]),
    "a part of a sum": lambda y, t: F.cross_entropy(y, t, reduction="sum") / 3,
    "a sum by its length": lambda y, t: F.cross_entropy(y, t, reduction="sum") / len(t),
    "compiled": torch.compile(lambda y, t: F.cross_entropy(y, t), backend="eager"),
}
EACH_REPLICAS_OWN = ("two counts", "two masks")  # no one weighting fits both terms
TARGETS = [[0, 0, 1, 2, 4, 4, 0, 1], [-100, -100, 3, 3, 1, -100, 2, 0]]


def whole_batch(name, replicas):
    for schedule in (("1f1b", 1), ("gpipe", 1)):
        twin, loss_fn = classifier(), LOSSES[name]
        pipe = pipeline(classifier(), 4 // replicas, schedule, loss_fn, data_parallel=replicas)
        for seed, labels in enumerate(TARGETS):  # accumulated
            x, y = batch(8, seed)[0], torch.tensor(labels)
            parts = replicas if name in EACH_REPLICAS_OWN else 1
            losses = map(loss_fn, plain_forward(twin, x).chunk(parts), y.chunk(parts))
            (expected := sum(losses) / parts).backward()
            own = x.chunk(replicas)[pipe.replica], y.chunk(replicas)[pipe.replica]
            with warnings.catch_warnings(action="error", category=RevpipeWarning):
                for loss in (pipe.evaluate(*own), pipe.step(*own)):
                    torch.testing.assert_close(loss, expected.detach(), rtol=1e-4, atol=1e-4)
        assert_matches(pipe, gradients(twin))


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("name", LOSSES)
def test_torchs_losses_give_the_value_of_the_uncut_batch(ranks, name, replicas):
    ranks(2).run(whole_batch, name, replicas)


def test_a_step_may_be_called_from_compiled_code():
    (x, y), pipe = batch(8), pipeline(classifier(), loss_fn=LOSSES["wrapped"])
    loss = torch.compile(lambda: pipe.step(x, y) * 4, backend="eager")()
    assert loss.item() == pytest.approx(F.cross_entropy(plain_forward(classifier(), x), y).item(), rel=1e-4)


def test_a_class_number_in_eight_bits_is_not_taken_for_minus_100():
    x, y, model = (
        batch(4)[0],
        torch.tensor([156, 1, 2, 3], dtype=torch.uint8),
        nn.Sequential(nn.Linear(6, 200)),
    )
    assert pipeline(model, 2).step(x, y).item() == pytest.approx(F.cross_entropy(model(x), y).item())


@pytest.mark.parametrize("schedule", ["1f1b", "zb-h1", "gpipe"])
def test_targets_get_their_gradient(schedule):
    x, teacher = batch(8)[0], nn.Linear(6, CLASSES)
    expected = torch.autograd.grad(
        F.mse_loss(plain_forward(classifier(), x), teacher(x).tanh()), teacher.weight
    )
    pipeline(classifier(), 4, (schedule, 1), F.mse_loss).step(x, teacher(x).tanh())
    torch.testing.assert_close(teacher.weight.grad, expected[0], rtol=1e-4, atol=1e-4)


class ByTask(nn.Linear):
    def forward(self, samples):
        assert samples["shape"] == (1,) * 8
        signs = torch.tensor([1.0 if task == "add" else -1.0 for task in samples["task"]])
        return super().forward(samples["x"]) * signs[:, None]


class ByName(nn.Linear):
    def forward(self, x, names, ages):
        return super().forward(x) * torch.tensor(list(map(len, names)) + ages).float()[:, None] / 9


class Named(nn.Linear):
    def forward(self, x, names):
        return {"logits": super().forward(x), "names": names}


def per_sample():
    (x, y), names, ages = batch(8), ["a" * n for n in range(8)], np.arange(8)[::-1].copy()
    inputs = default_collate([{"x": row, "task": "add" if n % 3 else "take"} for n, row in enumerate(x)])
    inputs["shape"], labels = (1,) * 8, [f"class {label}" for label in y]

    def loss_fn(output, labels):
        return F.cross_entropy(output["logits"], torch.tensor([int(label[-1]) for label in labels]))

    def model():
        torch.manual_seed(0)
        return nn.Sequential(ByTask(6, WIDTH), ByName(WIDTH, WIDTH), Named(WIDTH, CLASSES))

    twin, pipe = model(), pipeline(model(), 3, loss_fn=loss_fn)
    loss_fn(plain_forward(twin, inputs, names=names, ages=ages), labels).backward()
    inputs, side = inputs if pipe.is_first else None, {"names": names, "ages": None if pipe.is_last else ages}
    pipe.step(inputs, labels if pipe.is_last else None, **side)
    assert_matches(pipe, gradients(twin))
    predicted = pipe.predict(inputs, **side)
    assert not pipe.is_last or predicted["names"] == names
    with pytest.raises(ConfigError, match="side input names is a list of 5 for a batch of 8"):
        pipe.step(inputs, labels, **{**side, "names": names[:5]})


def test_values_that_are_no_tensors_are_split_with_the_batch(ranks):
    ranks(3).run(per_sample)


def shuffled(seed):
    generator = torch.Generator().manual_seed(seed)
    return next(iter(DataLoader(TensorDataset(*batch(64)), 8, shuffle=True, generator=generator)))


def different_batches():
    pipe = pipeline(classifier())
    pipe.step(*shuffled(0))
    with pytest.raises(ConfigError, match=r"ranks 0 and 1 were given different batches.*seed the data alike"):
        pipe.step(*shuffled(dist.get_rank()))
    assert all(parameter.grad is None for parameter in pipe.parameters())


def test_ranks_that_are_given_different_batches_are_refused(ranks):
    ranks(2).run(different_batches)
