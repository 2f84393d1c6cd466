"""`add_loss` and `log_metric` work from any layer, and count once however often that is rerun."""

import copy
import warnings
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import forwards
from reference import (
    CLASSES,
    POLICIES,
    SCHEDULES,
    WIDTH,
    Apply,
    assert_matches,
    batch,
    branch,
    classifier,
    gradients,
    pipeline,
    plain_forward,
    sequence,
)
from revpipe import (
    ChunkedCrossEntropy,
    ConfigError,
    ReversibleBlock,
    ReversibleSequence,
    add_loss,
    log_metric,
)


class Reports:
    """The reference's own bookkeeping, in place of revpipe's functions."""

    lists = None

    @classmethod
    def loss(cls, name, value):
        add_loss(name, value) if cls.lists is None else cls.lists[0].append((name, value))

    @classmethod
    def metric(cls, name, value):
        log_metric(name, value) if cls.lists is None else cls.lists[1].append((name, value))


class Experts(nn.Module):
    """Top-1 routing with the Switch Transformer's balancing loss."""

    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, 3), nn.ModuleList(branch() for _ in range(3))

    def forward(self, x):
        scores = self.router(x).softmax(-1)
        best, chosen = scores.max(-1)
        load = F.one_hot(chosen, 3).float().mean(0)
        Reports.loss("balance", 0.9 * (load * scores.mean(0)).sum())
        Reports.metric("confidence", best.mean())
        outputs = torch.stack([expert(x) for expert in self.experts], 1)
        return outputs[torch.arange(len(x)), chosen] * best[:, None]


class Penalised(nn.Linear):
    """Its loss is a mean over samples, so chunks and microbatches do not change it."""

    def forward(self, x):
        y = super().forward(x)
        Reports.loss("activity", y.square().mean())
        return y


def mixture():
    torch.manual_seed(0)
    blocks = [ReversibleBlock(branch(), Experts()) for _ in range(2)]
    blocks.append(ReversibleBlock(Penalised(WIDTH, WIDTH), branch(), chunks=2))
    return nn.Sequential(
        nn.Linear(6, WIDTH), Experts(), ReversibleSequence(blocks), Penalised(2 * WIDTH, CLASSES)
    )


class Routed(forwards.Plain):
    block = Experts

    def body(self, x):
        first = x
        Reports.loss("before", x.abs().mean())
        for block in self.blocks:
            x = x + block(x)
            Reports.loss("among", (x * first).mean())
            Reports.metric("blocks", 1.5)
        return x


def nested():
    torch.manual_seed(0)
    inner = sequence(2)
    inner[0].g = Experts()
    return nn.Sequential(nn.Linear(6, WIDTH), Wrapped(inner), nn.Linear(2 * WIDTH, CLASSES))


class Wrapped(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x) if Reports.lists is None else plain_forward(self.inner, x)


def with_accuracy(logits, target):
    Reports.metric("accuracy", (logits.argmax(-1) == target).float().mean())
    return F.cross_entropy(logits, target)


def expected_of(model, x, y, sizes):
    """The balancing loss is each microbatch's own, so the reference runs those in turn."""
    twin, loss, losses, metrics = copy.deepcopy(model), 0, {}, {}
    for inputs, target in zip(x.split(sizes), y.split(sizes), strict=True):
        Reports.lists, share = ([], []), len(inputs) / len(x)
        try:
            loss = loss + share * with_accuracy(plain_forward(twin, inputs), target)
        finally:
            (added, logged), Reports.lists = Reports.lists, None
        for name, value in added:
            loss, losses[name] = loss + share * value, losses.get(name, 0) + share * value.item()
        for name, value in logged:
            calls = sum(other == name for other, _ in logged)
            metrics[name] = metrics.get(name, 0) + share * torch.as_tensor(value).item() / calls
    loss.backward()
    return loss.detach(), gradients(twin), losses | metrics


def check(make, replicas=1, **options):
    torch.manual_seed(0)
    model, (x, y), sizes = make(), batch(13), [5, 4, 4] if replicas == 1 else [3, 3, 2, 2, 2, 1]
    loss, expected, metrics = expected_of(model, x, y, sizes)
    with warnings.catch_warnings(action="error"):
        pipe = pipeline(model, 3, loss_fn=with_accuracy, data_parallel=replicas, **options)
        x, y = (t.split([8, 5])[pipe.replica] if replicas > 1 else t for t in (x, y))
        for call in (pipe.step, pipe.evaluate):
            torch.testing.assert_close(call(x, y), loss, rtol=1e-4, atol=1e-4)
            assert pipe.metrics == pytest.approx(metrics, rel=1e-4)
    assert_matches(pipe, expected)


def every_way():
    for schedule, mode in product(SCHEDULES, POLICIES):
        check(mixture, schedule=schedule, activations=mode)
    for schedule, mode in product(SCHEDULES[:2] + SCHEDULES[-1:], POLICIES[:2]):
        check(Routed, schedule=schedule, activations=mode)
    for mode in POLICIES:
        check(nested, activations=mode)
    check(mixture, activations="auto", memory_budget=1e8)


def test_a_mixture_of_experts_gets_its_balancing_loss(ranks):
    check(mixture)
    for policy in POLICIES:
        ranks(2).run(check, mixture, activations=policy)
    ranks(2).run(check, mixture, replicas=2)


@pytest.mark.slow
def test_it_gets_that_loss_under_every_schedule_and_policy(ranks):
    ranks(2).run(every_way)


def padded_targets():
    model, (x, y) = classifier(), batch(8)
    model[0], y[:3] = Penalised(6, WIDTH), -100
    Reports.lists, twin = ([], []), copy.deepcopy(model)
    (F.cross_entropy(plain_forward(twin, x), y) + Reports.lists[0][0][1]).backward()
    Reports.lists = None
    for loss_fn in (F.cross_entropy, lambda logits, target: F.cross_entropy(logits, target)):
        model.zero_grad()
        (pipe := pipeline(model, loss_fn=loss_fn)).step(x, y)
        assert_matches(pipe, gradients(twin))


def test_an_extra_loss_counts_by_samples_where_the_main_loss_counts_by_targets(ranks):
    ranks(1).run(padded_targets)


def test_a_head_that_runs_in_chunks_and_a_branch_whose_output_is_unused_count_too():
    torch.manual_seed(0)
    (x, y), body = batch(8), ReversibleSequence([ReversibleBlock(branch(), Penalised(WIDTH, WIDTH))])
    for middle, loss_fn in (
        (nn.Identity(), ChunkedCrossEntropy(3)),
        (Apply(torch.Tensor.detach), F.cross_entropy),
    ):
        model = copy.deepcopy(nn.Sequential(nn.Linear(6, WIDTH), body, middle, Penalised(2 * WIDTH, CLASSES)))
        expected, pipe = expected_of(model, x, y, [8])[1], pipeline(model, 2, loss_fn=loss_fn)
        pipe.step(x, y)
        assert_matches(pipe, expected)


def reporting(*reports):
    return nn.Sequential(nn.Linear(6, CLASSES), Apply(lambda x: [report(x) for report in reports] and x))


def test_misuse_is_named():
    for reports, message in (
        ([lambda x: add_loss("wide", x)], "'wide' must be one number"),
        ([lambda x: log_metric(x.mean(), "name")], "a name first"),
        ([lambda x: add_loss("a", x.mean()), lambda x: log_metric("a", 1)], "both"),
        ([lambda x: checkpoint(lambda x: add_loss("a", x.mean()) or x, x, use_reentrant=True)], "reentrant"),
    ):
        with pytest.raises(ConfigError, match=message):
            pipeline(reporting(*reports)).step(*batch(4))
    with pytest.raises(ConfigError, match="no loss would include it"):
        mixture()(batch(4)[0])
