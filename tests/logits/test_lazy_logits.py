"""A model's head and loss run on a few positions at a time, with the results of its own forward."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from families import check_model, own_forward
from reference import SCHEDULES, assert_matches, assert_same_bits, gradients, merged, pipeline
from revpipe import ChunkedCrossEntropy, ConfigError, add_loss, log_metric
from revpipe.measure.memory import peak_bytes

CPU = torch.device("cpu")
WORDS, WIDTH, LENGTH = 4096, 8, 400  # a chunk has 64 rows
WHOLE = 2 * LENGTH * WORDS * 4  # bytes of a microbatch's logits


def mean_loss(logits, labels, **options):
    return F.cross_entropy(logits.reshape(-1, logits.shape[-1]), labels.flatten(), **options)


class Model(nn.Module):
    """`end(model, hidden, labels)` returns the loss, or the loss and the logits."""

    def __init__(self, end, tied=False):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(3))
        self.head, self.end = nn.Linear(WIDTH, WORDS), end
        self.scale, self.down = nn.Parameter(torch.tensor(1.5)), nn.Linear(WIDTH, 2, bias=False)
        self.up = nn.Parameter(torch.randn(2, WORDS))
        if tied:
            self.head.weight = self.table.weight

    def forward(self, tokens, labels):
        x = self.table(tokens)
        for block in self.blocks:
            x = block(x)
        found = self.end(Ends(self.head, self.scale, self.down, self.up), x, labels)
        return dict(zip(("loss", "logits"), found if isinstance(found, tuple) else (found,), strict=False))


class Ends:
    def __init__(self, head, scale, down, up):
        self.head, self.scale, self.down, self.up = head, scale, down, up


def batch(size=4):
    tokens, labels = torch.randint(100, (2, size, LENGTH), generator=torch.Generator().manual_seed(1))
    labels[0, 50:] = -100
    return {"tokens": tokens, "labels": labels}


def its_loss(output, _):
    return output["loss"]


def plain(m, x, labels):
    return mean_loss(logits := m.head(x), labels), logits


def overwritten(m, x, labels):
    logits = m.head(x).float()
    logits /= 2
    logits[:, :, [200, 300]] = -30.0
    loss = mean_loss(logits, labels)
    loss += 0.1 * x.square().mean()
    return loss


def by_hand(m, x, labels):
    scores = m.head(x).log_softmax(-1).gather(2, labels.clamp(min=0)[..., None]).squeeze(-1)
    return -(scores * (labels >= 0)).sum() / labels.numel()


def with_z_loss(m, x, labels):
    return mean_loss(logits := m.head(x), labels) + 0.1 * logits.logsumexp(dim=-1).pow(2).mean()


def measured(m, x, labels):
    logits = m.head(x)
    with torch.no_grad():
        log_metric("accuracy", (logits.argmax(-1) == labels).float().mean())
    log_metric("loss", loss := mean_loss(logits, labels))
    return 3 * loss


def extra(m, x, labels):
    return mean_loss(logits := m.head(x), labels) + logits.detach().amax(-1).mean() + logits.square().mean()


CLASS_WEIGHTS = torch.rand(WORDS, generator=torch.Generator().manual_seed(2))
IN_CHUNKS = {
    "plain": plain,
    "capped": lambda m, x, y: mean_loss(3 * torch.tanh(m.head(x) / 3), y),
    "learnt scale": lambda m, x, y: mean_loss(m.head(x) * m.scale, y) * m.scale,
    "adapted": lambda m, x, y: mean_loss(m.head(x) + m.down(x) @ m.up, y),
    "transposed weight": lambda m, x, y: mean_loss(torch.matmul(x, m.head.weight.t()) + m.head.bias, y),
    "normalised weight": lambda m, x, y: mean_loss(F.linear(x, F.normalize(m.head.weight)), y),
    "shifted": lambda m, x, y: mean_loss(m.head(x)[..., :-1, :].contiguous(), y[..., 1:]),
    "fewer classes": lambda m, x, y: mean_loss(m.head(x)[:, 1:, :1000], y[:, 1:]),
    "chosen rows": lambda m, x, y: F.cross_entropy(m.head(x)[y >= 0], y[y >= 0]),
    "classes second": lambda m, x, y: F.cross_entropy(m.head(x).transpose(1, 2), y),
    "a factor a row": lambda m, x, y: mean_loss(m.head(x) * x[..., :1] + x[:, :1, 1:2], y),
    "used twice": lambda m, x, y: mean_loss((z := m.head(x)) * z.sigmoid(), y),
    "smoothed": lambda m, x, y: mean_loss(m.head(x), y, label_smoothing=0.1, weight=CLASS_WEIGHTS),
    "unreduced": lambda m, x, y: (mean_loss(m.head(x), y, reduction="none") * y.flatten()).mean(),
    "likelihood": lambda m, x, y: F.nll_loss(m.head(x).flatten(0, 1).log_softmax(1), y.flatten()),
    "not linear": lambda m, x, y: mean_loss(m.head(x), y).sqrt(),
    "two losses": lambda m, x, y: (
        mean_loss(z := m.head(x), y) - mean_loss(z, y.flip(1), reduction="sum") / 900
    ),
    "overwritten": overwritten,
    "by hand": by_hand,
    "z-loss": with_z_loss,
    "measured": measured,
    "extra": extra,
}


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.square()

    @staticmethod
    def backward(ctx, grad):
        return 2 * ctx.saved_tensors[0] * grad


class Reversed(torch.autograd.Function):
    forward, backward = staticmethod(lambda ctx, x: x), staticmethod(lambda ctx, grad: -grad)


def hooked(m, x, labels):
    (logits := m.head(x)).register_hook(lambda grad: 2 * grad)
    return mean_loss(logits, labels)


def written_through_a_view(m, x, labels):
    logits = m.head(x)
    flat, before = logits.view(-1, WORDS), logits * 2
    logits[:, :100].mul_(0.5)
    return F.cross_entropy(flat, labels.flatten()) + mean_loss(before, labels)


def input_overwritten(m, x, labels):
    logits = F.linear(hidden := x * 2, m.head.weight.detach())
    hidden.zero_()
    return mean_loss(logits, labels)


def differentiated(m, x, labels):
    loss = mean_loss(m.head(hidden := x * 2), labels)
    return loss + 1e3 * torch.autograd.grad(loss, hidden, create_graph=True)[0].square().sum()


def scaled_and_custom(m, x, labels):
    logits = m.head(x)
    logits *= 0.3
    return mean_loss(Doubled.apply(logits), labels)


def softly(x: torch.Tensor) -> torch.Tensor:
    return x.tanh() * x


WHOLE_AFTER_ALL = {
    "mixes positions": lambda m, x, y: mean_loss(m.head(x).cumsum(1) / 20, y),
    "best position": lambda m, x, y: mean_loss(m.head(x) - m.head(x).max(1, keepdim=True).values, y),
    "softmax over positions": lambda m, x, y: mean_loss(m.head(x).softmax(1), y),
    "soft labels": lambda m, x, y: F.cross_entropy(
        (z := m.head(x)).transpose(1, 2), z.softmax(2).mT.detach()
    ),
    "custom function": scaled_and_custom,
    "custom identity": lambda m, x, y: mean_loss(Reversed.apply(m.head(x)), y),
    "scripted": lambda m, x, y: mean_loss(torch.jit.script(softly)(m.head(x)), y),
    "hooked": hooked,
    "written through a view": written_through_a_view,
    "input overwritten": input_overwritten,
    "differentiated": differentiated,
}


def step_peak(pipe, *arguments):
    return peak_bytes(CPU, lambda: pipe.step(*arguments))


@pytest.mark.parametrize("name", IN_CHUNKS)
def test_whatever_keeps_positions_apart_runs_in_chunks(name):
    pipe = check_model(Model(IN_CHUNKS[name]), batch(2), None, its_loss, microbatches=1)
    assert step_peak(pipe, batch(2), None) < 0.6 * WHOLE


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", WHOLE_AFTER_ALL)
def test_anything_else_gets_the_whole_logits(name):
    check_model(Model(WHOLE_AFTER_ALL[name]), batch(2), None, its_loss, microbatches=1)


MOVES = [
    lambda z, y: (z[:, 1:], y[:, 1:]),
    lambda z, y: (z.transpose(0, 1), y.transpose(0, 1)),
    lambda z, y: (z[[1, 0, 1]], y[[1, 0, 1]]),
    lambda z, y: (z.reshape(2, -1, z.shape[-1]), y.reshape(2, -1)),
    lambda z, y: (z.contiguous().mul_(0.9), y),
    lambda z, y: (z.clone().add_(z), y),
    lambda z, y: (z[..., :-7], y),
    lambda z, y: (z.double().float(), y),
    lambda z, y: (z - z.mean(-1, keepdim=True), y),
    lambda z, y: (z + z.detach().tanh(), y),
    lambda z, y: (torch.where(y[..., None] > 20, z, -z), y),
    lambda z, y: (torch.cat([z, z[..., :80]], -1), y),
]


@pytest.mark.parametrize("seed", range(12))
def test_a_drawn_chain_of_operations_has_autograds_gradients(seed):
    def end(m, x, labels):
        logits = m.head(x)
        for move in random.Random(seed).choices(MOVES, k=5):
            logits, labels = move(logits, labels)
        return mean_loss(logits, labels)

    check_model(Model(end), batch(2), None, its_loss, microbatches=1)


def flops(work):
    def product(_, first, second, **__):
        return 2 * first[0] * first[1] * second[1]

    with FlopCounterMode(display=False, custom_mapping={torch.ops.aten.addmm_: product}) as counter:
        work()
    return counter.get_total_flops()


@pytest.mark.parametrize("frozen", [False, True])
def test_the_head_has_no_further_product(frozen):
    model = Model(plain)
    model.head.requires_grad_(not frozen)
    expected = flops(lambda: own_forward(model, batch(), None, its_loss))
    pipe = check_model(model, batch(), None, its_loss, microbatches=2, activations="store")
    assert flops(lambda: pipe.step(batch(), None)) == pytest.approx(expected, rel=0.02)


def wide_model(tied):
    model = Model(plain)
    model.table, model.head = nn.Embedding(WORDS, 1024, padding_idx=3), nn.Linear(1024, WORDS, bias=False)
    model.blocks = nn.ModuleList(nn.LayerNorm(1024) for _ in range(2))
    del model.up
    model.up = None
    nn.init.normal_(model.table.weight, std=0.02)
    if tied:
        model.head.weight = model.table.weight
    return model


def peak_beside_a_large_weight(tied):
    inputs = {name: tensor[:, :70] for name, tensor in batch(2).items()}
    model = wide_model(tied)
    expected = own_forward(model, inputs, None, lambda output, _: output["loss"] / 2)[1]
    pipe = pipeline(model, 2, loss_fn=lambda output, _: output["loss"] / 6)
    for _ in range(2):
        pipe.step(inputs, None)
    peak = step_peak(pipe, inputs, None)
    assert_matches(pipe, expected, 1e-5)
    return peak


@pytest.mark.parametrize("tied", [False, True])
def test_no_gradient_is_made_beside_the_tables_or_the_heads_own(ranks, tied):
    assert max(ranks(2).run(peak_beside_a_large_weight, tied)) < 0.4 * 4 * 1024 * WORDS


def test_a_tables_rows_get_the_bits_of_torchs_own_gradient():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(WORDS, 64, padding_idx=3), nn.Linear(64, 5))
    twin, tokens = copy.deepcopy(model), torch.randint(8, (4, 50))
    pipe = pipeline(model, 2, loss_fn=lambda output, _: output.sum(), loss_weight=len)
    pipe.step(tokens, tokens)
    for part in tokens.chunk(2):
        (twin(part).sum() / 2).backward()
    assert_same_bits(gradients(pipe), gradients(twin))


def bits(schedule, policy):
    model = Model(with_z_loss, tied=True)
    pipe = pipeline(model, 4, schedule, its_loss, activations=policy, loss_weight=len)
    for _ in range(2):
        pipe.step(batch(), batch()["labels"])
    return merged(pipe)


def test_the_bits_depend_on_neither_cut_nor_schedule_nor_policy(ranks):
    alone = bits(("1f1b", 1), "checkpoint")
    for schedule in (SCHEDULES[0], SCHEDULES[2], SCHEDULES[4]):
        assert_same_bits(ranks(2).run(bits, schedule, "store")[0], alone)


def test_logits_that_are_wanted_are_right():
    def also_the_logits(output, _):
        return output["loss"] + output["logits"][:, :, 0].square().mean()

    model, kept = Model(plain), []
    expected = copy.deepcopy(model)(**batch())["logits"].detach()
    pipe = check_model(model, batch(), None, also_the_logits, microbatches=1)
    torch.testing.assert_close(pipe.predict(batch())["logits"], expected)
    model.head.register_forward_hook(lambda module, inputs, output: kept.append(output.detach()))
    pipeline(model, 1, loss_fn=its_loss).step(batch(), None)
    model.head.weight.data.zero_()
    assert type(kept[-1]) is torch.Tensor
    torch.testing.assert_close(kept[-1], expected)


def test_an_extra_loss_from_the_logits_has_its_gradient():
    def end(m, x, labels):
        add_loss("again", 0.5 * mean_loss(logits := m.head(x), labels.flip(1)))
        return mean_loss(logits, labels)

    both = Model(lambda m, x, y: mean_loss(m.head(x), y) + 0.5 * mean_loss(m.head(x), y.flip(1)))
    loss, expected = own_forward(both, batch(), None, its_loss)
    pipe = pipeline(Model(end), 1, loss_fn=its_loss)
    torch.testing.assert_close(pipe.step(batch(), None), loss)
    assert_matches(pipe, expected)


@pytest.mark.parametrize("end", [plain, with_z_loss])
def test_under_autocast_the_error_is_that_of_the_whole_logits(end):
    exact = own_forward(Model(end), batch(), None, its_loss)[1]
    pipe = pipeline(Model(end), 1, loss_fn=its_loss)
    with torch.autocast("cpu", torch.bfloat16):
        loss, whole = own_forward(Model(end), batch(), None, its_loss)
        torch.testing.assert_close(pipe.step(batch(), None), loss, rtol=2e-3, atol=0)
    for name, grad in gradients(pipe).items():
        if grad is not None:
            assert (grad - exact[name]).norm() < 2 * (whole[name] - exact[name]).norm(), name


def test_a_microbatch_without_labels_adds_nothing():
    inputs = batch()
    inputs["labels"][:2] = -100
    check_model(Model(plain), inputs, None, its_loss, microbatches=2)


class OnlyLogits(Model):
    def forward(self, tokens):
        x = self.table(tokens)
        for block in self.blocks:
            x = block(x)
        return 2 * self.head(x)


def test_chunked_cross_entropy_takes_a_model_that_returns_logits():
    tokens, labels = batch().values()
    loss, expected = own_forward(OnlyLogits(None), tokens, labels, mean_loss)
    pipe = pipeline(OnlyLogits(None), 2, loss_fn=ChunkedCrossEntropy(tokens=16))
    assert step_peak(pipe, tokens, labels) < 0.15 * WHOLE
    assert_matches(pipe, expected)
    torch.testing.assert_close(pipe.evaluate(tokens, labels), loss)
    with pytest.raises(ConfigError, match="takes logits"):
        pipeline(Model(plain), 1, loss_fn=ChunkedCrossEntropy()).step(batch(), labels)


def test_evaluation_in_inference_mode_is_right_and_runs_in_chunks():
    def end(m, x, labels):
        F.relu(logits := m.head(x).float(), inplace=True)
        return mean_loss(logits, labels).mean()

    expected, pipe = (
        own_forward(Model(end), batch(), None, its_loss)[0],
        pipeline(Model(end), 2, loss_fn=its_loss),
    )
    with torch.inference_mode():
        torch.testing.assert_close(pipe.evaluate(batch(), None), expected)
        assert peak_bytes(CPU, lambda: pipe.evaluate(batch(), None)) < 0.6 * WHOLE


def test_a_metric_that_loss_fn_takes_from_the_logits_is_right_and_leaves_them_in_chunks():
    def ranked(logits):
        with torch.no_grad():
            best, (tops, places) = torch.max(logits, dim=-1), logits.topk(3)
        return (logits[:, 1:].argmax(-1).sum() + best.indices.sum() + places.sum()) / 1e6 + tops.mean()

    def loss_fn(output, _):
        log_metric("ranks", ranked(output["logits"]))
        return output["loss"]

    model = Model(plain)
    pipe = check_model(model, batch(2), None, loss_fn, microbatches=1)
    assert pipe.metrics["ranks"] == pytest.approx(ranked(model(**batch(2))["logits"]).item(), rel=1e-4)
    assert step_peak(pipe, batch(2), None) < 0.6 * WHOLE
