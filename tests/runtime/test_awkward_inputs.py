"""Inputs that break other pipeline and reversible libraries."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from reference import (
    CLASSES,
    POLICIES,
    SCHEDULES,
    WIDTH,
    assert_matches,
    assert_same_bits,
    batch,
    branch,
    check_step,
    classifier,
    gradients,
    pipeline,
    plain_forward,
    reference,
    rotated,
    sequence,
    slow,
)
from revpipe import ChunkedCrossEntropy, LossScaler, ReversibleBlock, ReversibleSequence, models

VOCABULARY = 11


def language_model(blocks=4, tied=False):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Embedding(VOCABULARY, WIDTH),
        sequence(blocks),
        nn.Linear(2 * WIDTH, WIDTH),
        nn.Linear(WIDTH, VOCABULARY),
    )
    if tied:
        model[3].weight = model[0].weight
    return model


def tokens(*shape, seed=0):
    return torch.randint(VOCABULARY, shape, generator=torch.Generator().manual_seed(seed))


def token_loss(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def few_microbatches(schedule):
    for microbatches in (1, 2, 3):
        check_step(classifier(), *batch(6), microbatches, schedule)


def uneven_split(schedule):
    check_step(classifier(), *batch(10), 5, schedule)
    pipe = check_step(classifier(), *batch(8), 3, schedule)
    pipe.zero_grad()
    pipe.step(*batch(2))  # a short last batch
    assert_matches(pipe, reference(classifier(), *batch(2))[1])


def gradient_scale(schedule):
    for microbatches in (1, 4, 16):
        check_step(classifier(), *batch(16), microbatches, schedule)


def shapes(schedule):
    pipe = pipeline(language_model(), 3, schedule, token_loss, loss_weight=torch.numel)
    for lengths in ((5, 9, 3), (12, 12, 12, 12)):
        twin, xs = language_model(), [tokens(2, n, seed=i) for i, n in enumerate(lengths)]
        expected = sum(token_loss(plain_forward(twin, x), x) * x.numel() for x in xs) / (2 * sum(lengths))
        expected.backward()
        pipe.zero_grad()
        torch.testing.assert_close(pipe.step(xs, xs), expected.detach(), rtol=1e-4, atol=1e-4)
        assert_matches(pipe, gradients(twin))
    short = tokens(5, 2)
    logits = plain_forward(twin, short).detach()
    torch.testing.assert_close(pipe.evaluate(short, short), token_loss(logits, short), rtol=1e-4, atol=1e-4)
    predicted = pipe.predict(short if pipe.is_first else None)
    torch.testing.assert_close(predicted, logits if pipe.is_last else None, rtol=1e-3, atol=1e-3)


def masked_mean(logits, targets):
    losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
    return losses.sum() / (targets != -100).sum()  # 0/0, in value and gradient, where all are masked


def masked_loss(schedule):
    x = tokens(3, 7)
    y = x.clone()
    y[0, 1:] = y[2] = -100
    check_step(
        language_model(), x, y, 3, schedule, loss_fn=masked_mean, loss_weight=lambda t: (t != -100).sum()
    )


def chunked_loss(schedule):
    x, y, chunked = tokens(4, 7), tokens(4, 7, seed=1), ChunkedCrossEntropy(tokens=3)
    y[0, 1:] = -100
    loss, expected = reference(language_model(tied=True), x, y, token_loss)
    for mode in POLICIES:
        pipe = pipeline(
            language_model(tied=True), 2, schedule, chunked, loss_weight=chunked.weight, activations=mode
        )
        torch.testing.assert_close(pipe.step(x, y), loss, rtol=1e-4, atol=1e-4)
        assert_matches(pipe, expected)


def accumulation(schedule):
    twin, pipe = language_model(tied=True), pipeline(language_model(tied=True), 2, schedule, token_loss)
    for seed in range(3):
        x = tokens(4, 5, seed=seed)
        pipe.step(x, x)
        token_loss(plain_forward(twin, x), x).backward()
    assert_matches(pipe, gradients(twin))


def clipping(schedule):
    pipe = pipeline(language_model(tied=True), 2, schedule, token_loss)
    wanted = {"0.weight": 3.0, "3.bias": 4.0}  # the first is tied, so two ranks may hold it
    for name, parameter in pipe.named_parameters():
        parameter.grad = torch.zeros_like(parameter)
        parameter.grad.view(-1)[0] = wanted.get(name, 0.0)
    assert pipe.clip_grad_norm_(1.0).item() == pytest.approx(5.0)
    for name, parameter in pipe.named_parameters():
        assert parameter.grad.norm().item() == pytest.approx(wanted.get(name, 0.0) / 5, abs=1e-5)


def fp16(schedule):
    model = classifier()
    pipe = pipeline(model, 2, schedule)
    optimizer, scaler = torch.optim.SGD(pipe.parameters(), 1.0), LossScaler(pipe, 256.0)
    before = {name: parameter.detach().clone() for name, parameter in pipe.named_parameters()}
    x, y = batch(4)
    for inputs, poisoned, scale in (
        (x, True, 128.0),
        (x * 1e6, False, 64.0),
    ):  # in a gradient, then in a forward
        with torch.autocast("cpu", torch.float16):
            pipe.step(inputs, y)
        if poisoned and dist.get_rank() == 1:
            next(pipe.parameters()).grad.view(-1)[0] = torch.inf
        assert not scaler.step(optimizer)
        assert scaler.scale == scale
        assert_same_bits(dict(pipe.named_parameters()), before)
    with torch.autocast("cpu", torch.float16):
        pipe.step(x, y)
    assert scaler.step(optimizer)
    assert_matches(pipe, reference(classifier(), x, y)[1], tolerance=2e-2)


def replicas(schedule):
    x = tokens(7, 5)
    y = x.roll(1, 1)
    y[0, 1:] = -100
    twin = language_model(tied=True)
    options = {"data_parallel": 2, "loss_weight": lambda t: (t != -100).sum()}
    model = language_model(tied=True)
    with torch.no_grad():
        model[2].weight += dist.get_rank() // (
            dist.get_world_size() // 2
        )  # replicas must start from the first
    pipe = pipeline(model, 2, schedule, token_loss, **options)
    for cut in (3, 7):  # unequal shares, then an empty one, accumulated
        own = slice(cut) if pipe.replica == 0 else slice(cut, None)
        expected = token_loss(plain_forward(twin, x), y)
        expected.backward()
        torch.testing.assert_close(pipe.step(x[own], y[own]), expected.detach(), rtol=1e-4, atol=1e-4)
    assert_matches(pipe, gradients(twin))
    torch.optim.AdamW(pipe.parameters()).step()
    for other in pipe.mesh.gather(dict(pipe.named_parameters())):
        assert all(torch.equal(p, other[name]) for name, p in pipe.named_parameters() if name in other)


OPTIONS = {"scale": 0.5, "longer than a header's first frame": "x" * 10000}


class Pack(nn.Linear):
    def forward(self, x):
        return super().forward(x), x.argmax(1), x[:, :1] > 0, x[:, :1].detach().cos(), None, OPTIONS


class Carry(nn.Linear):
    def forward(self, packed):
        hidden, index, mask, table, nothing, options = packed
        assert (index.dtype, mask.dtype, table.requires_grad, nothing) == (
            torch.int64,
            torch.bool,
            False,
            None,
        )
        assert table.abs().min() > 0, "a made-up input"
        mixed = super().forward(hidden) * mask + table * hidden.gather(1, index[:, None])
        return hidden + options["scale"] * mixed, index, mask, table, nothing, options


class Unpack(nn.Linear):
    def forward(self, packed):
        return super().forward(packed[0])


def boundaries(schedule):
    for mode in POLICIES:
        torch.manual_seed(0)
        model = nn.Sequential(
            Pack(6, WIDTH), *(Carry(WIDTH, WIDTH) for _ in range(5)), Unpack(WIDTH, CLASSES)
        )
        check_step(model, *batch(6), 3, schedule, activations=mode)


def stateful_branches(schedule):
    found = []
    for mode in POLICIES:
        model = classifier(dropout=0.5)
        model.insert(1, nn.BatchNorm1d(WIDTH))
        for block in model[2]:
            block.f.insert(2, nn.BatchNorm1d(2 * WIDTH))
        pipe = pipeline(model, 4, schedule, activations=mode)
        pipe.step(*batch(12))
        pipe.evaluate(*batch(12))
        assert all(count == 4 for name, count in pipe.named_buffers() if name.endswith("tracked"))
        found.append({**gradients(pipe), **dict(pipe.named_buffers())})
    for other in found[1:]:
        assert_same_bits(found[0], other)


def autocast(schedule):
    model, seen = classifier(), []
    for block in model[1]:
        block.g[1].register_forward_hook(lambda module, args, output: seen.append(output.dtype))
    pipe = pipeline(model, 2, schedule)
    with torch.autocast("cpu", torch.bfloat16):
        pipe.step(*batch(4))
    seen = [dtype for part in pipe.mesh.gather(seen) for dtype in part]
    assert seen == [torch.bfloat16] * 16  # 4 blocks, 2 microbatches, each run twice


class Attending(nn.Linear):
    def forward(self, x, context, mask=None):
        return super().forward(x * context) * mask


def context(schedule):
    for mode in POLICIES:
        torch.manual_seed(0)
        blocks = [
            ReversibleBlock(nn.Sequential(nn.Tanh(), Attending(WIDTH, WIDTH)), branch(), chunks=n)
            for n in (1, 2, 1)
        ]
        model = nn.Sequential(nn.Linear(6, WIDTH), ReversibleSequence(blocks), nn.Linear(2 * WIDTH, CLASSES))
        (x, y), mask = batch(8), torch.rand(8, WIDTH) > 0.3
        source, encoder = torch.randn(8, 3), nn.Linear(3, WIDTH)
        twin_encoder, twin_x = copy.deepcopy(encoder), x.clone().requires_grad_()
        _, expected = reference(model, twin_x, y, context=twin_encoder(source), mask=mask)
        pipe = pipeline(model, 3, schedule, activations=mode)
        pipe.step(x.requires_grad_(), y, context=encoder(source), mask=mask)
        assert_matches(pipe, expected)
        torch.testing.assert_close(gradients(encoder), gradients(twin_encoder), rtol=1e-3, atol=1e-5)
        torch.testing.assert_close(x.grad, twin_x.grad if pipe.is_first else None, rtol=1e-3, atol=1e-5)


def widely_shared(schedule):
    torch.manual_seed(0)
    block = ReversibleBlock(branch(), branch())
    model = nn.Sequential(nn.Linear(6, WIDTH), ReversibleSequence([block] * 6), nn.Linear(2 * WIDTH, CLASSES))
    check_step(model, *batch(6), 3, schedule)


def revnet(schedule):
    torch.manual_seed(0)
    model = models.build(models.architecture("revnet-tiny", depth=3, width=4), (1, 8, 8), CLASSES)
    twin, x, y = copy.deepcopy(model), torch.randn(8, 1, 8, 8), batch(8)[1]
    for part, labels in zip(x.chunk(2), y.chunk(2), strict=True):  # BatchNorm sees microbatches
        (F.cross_entropy(plain_forward(twin, part), labels) / 2).backward()
    pipe = pipeline(model, 2, schedule)
    pipe.step(x, y)
    assert_matches(pipe, gradients(twin), tolerance=5e-3)
    for name, buffer in pipe.named_buffers():
        torch.testing.assert_close(buffer, twin.get_buffer(name), rtol=1e-3, atol=1e-4)


CASES = [
    (few_microbatches, 4),
    (uneven_split, 2),
    (uneven_split, 3),
    (gradient_scale, 1),
    (gradient_scale, 2),
    (gradient_scale, 4),
    (shapes, 3),
    (masked_loss, 2),
    (chunked_loss, 2),
    (accumulation, 3),
    (clipping, 2),
    (fp16, 2),
    (replicas, 2),
    (replicas, 4),
    (boundaries, 3),
    (stateful_branches, 2),
    (autocast, 2),
    (context, 3),
    (widely_shared, 3),
    (revnet, 3),
]


OTHERS = [schedule for schedule in SCHEDULES if schedule[0] != "1f1b"]


@pytest.mark.parametrize(("case", "world"), CASES)
@pytest.mark.parametrize("turn", [0, 1, *slow(2)])
def test_each_gives_plain_autograds_results_under_1f1b_and_two_other_schedules(ranks, case, world, turn):
    schedules = [("1f1b", 1), *rotated(OTHERS, CASES.index((case, world)), 2)]
    ranks(world).run(case, schedules[turn])
