"""Any function of the outputs has the value and the gradient that it has on the whole batch."""

import re
import runpy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import families
import parts
from launching import ROOT, torchrun
from reference import (
    CLASSES,
    SCHEDULES,
    WIDTH,
    Apply,
    assert_matches,
    batch,
    check_step,
    classifier,
    gradients,
    pipeline,
    plain_forward,
    reference,
    sequence,
    slow,
)
from revpipe import ChunkedCrossEntropy, ConfigError, Pipeline, add_loss
from revpipe.measure.memory import peak_bytes

CPU, LENGTHS = torch.device("cpu"), (6, 6, 5, 4, 2, 1, 1, 1)


def tagger(blocks=2):
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(CLASSES, WIDTH), sequence(blocks), nn.Linear(2 * WIDTH, CLASSES))


def padded(lengths=LENGTHS, seed=0, longest=6):
    shape, generator = (2, len(lengths), longest), torch.Generator().manual_seed(seed)
    tokens, targets = torch.randint(CLASSES, shape, generator=generator)
    return tokens, targets.where(torch.arange(longest) < torch.tensor(lengths)[:, None], -100)


def each(logits, targets):
    return F.cross_entropy(logits.transpose(1, 2), targets, reduction="none")


def token_loss(logits: torch.Tensor, targets: torch.Tensor):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def vae(out, targets):
    mean, log_variance = out[..., :2], out[..., 2:4]
    return (out[..., 4] - (targets > 0).float()).square().sum() - 0.5 * (
        1 + log_variance - mean.square() - log_variance.exp()
    ).sum()


def contrastive(out, _):
    first, second = F.normalize(out.flatten(1), dim=1).chunk(2, dim=1)
    return F.cross_entropy(first @ second.T / 0.2, torch.arange(len(out)))


def dpo(out, targets):
    chosen, rejected = (-each(out, targets).sum(1)).chunk(2)
    return -F.logsigmoid(0.5 * (chosen - rejected)).mean()


def dpo_in_pairs(out, targets):
    scores = -each(out, targets).sum(1)
    return -F.logsigmoid(0.5 * (scores[0::2] - scores[1::2])).mean()


ADD_UP = {
    "a sum": lambda out, t: (out - (t > 0)[..., None].float()).square().sum(),
    "two sums": vae,
    "by an int": lambda out, t: each(out, t).sum() / sum(LENGTHS),
    "by a tensor": lambda out, t: each(out, t).sum() / torch.tensor(sum(LENGTHS)),
    "masked mean": lambda out, t: each(out, t)[t >= 0].mean(),
    "by the mask's sum": lambda out, t: each(out, t).sum() / (t >= 0).sum(),
    "by its item": lambda out, t: each(out, t).sum() / (t >= 0).sum().item(),
    "a mean times its count": lambda out, t: token_loss(out, t) * (t >= 0).sum().item(),
    "wrapped": token_loss,
    "masked z-loss": lambda out, t: token_loss(out, t) + 0.1 * out.logsumexp(-1)[t >= 0].square().mean(),
}
WAIT = {
    "z-loss": lambda out, t: token_loss(out, t) + 0.1 * out.logsumexp(-1).square().mean(),
    "scripted": torch.jit.script(token_loss),
    "root": lambda out, t: token_loss(out, t).sqrt(),
    "threshold": lambda out, t: (token_loss(out, t) - 1).abs(),
    "hardest": lambda out, t: each(out, t).flatten().topk(5).values.mean(),
    "contrastive": contrastive,
    "dpo": dpo,
    "dpo in pairs": dpo_in_pairs,
}
LOSSES = ADD_UP | WAIT


def counted(loss_fn, rows):
    def counting(out, targets):
        rows.append(len(out))
        return loss_fn(out, targets)

    return counting


def on_padded_rows(name, counts):
    for microbatches in counts:
        rows = []
        pipe = check_step(tagger(), *padded(), microbatches, loss_fn=counted(LOSSES[name], rows))
        other, rows[:] = padded(LENGTHS[::-1], seed=1), []
        expected = reference(tagger(), *other, LOSSES[name])
        pipe.zero_grad()
        torch.testing.assert_close(pipe.step(*other), expected[0], rtol=1e-4, atol=1e-4)
        assert_matches(pipe, expected[1])
        # Once it is known, the loss is called once a microbatch, or else once.
        assert not pipe.is_last or len(rows) == (microbatches if name in ADD_UP else 1), rows
        torch.testing.assert_close(pipe.evaluate(*other), expected[0], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("microbatches", [(3, 4), *slow((2, 8))], ids=str)
def test_a_loss_on_padded_rows_is_the_references(ranks, name, microbatches):
    ranks(2).run(on_padded_rows, name, microbatches)


def padded_late(name, zeroed):
    twin, pipe = tagger(), pipeline(tagger(), loss_fn=LOSSES[name])
    for parameter in pipe.parameters() if zeroed else ():
        parameter.grad = torch.zeros_like(parameter)
    empty_rows = (6, 3, 0, 0, 2, 1, 0, 6)
    for seed, lengths in enumerate([(6,) * 8, LENGTHS, empty_rows][zeroed:]):
        tokens, targets = padded(lengths, seed)
        (expected := LOSSES[name](plain_forward(twin, tokens), targets)).backward()
        torch.testing.assert_close(pipe.step(tokens, targets), expected.detach(), rtol=1e-4, atol=1e-4)
        assert_matches(pipe, gradients(twin))


@pytest.mark.parametrize("zeroed", [False, True])
@pytest.mark.parametrize(
    "name", ["wrapped", "masked mean", "by its item", "a mean times its count", "z-loss"]
)
def test_padding_may_first_come_when_gradients_have_accumulated(ranks, name, zeroed):
    ranks(2).run(padded_late, name, zeroed)


def by_position(out, t):
    return (each(out, t).sum(0) / (t >= 0).sum(0).clamp(min=1)).mean()


def warming_up(out, t):
    rows = F.normalize(out.flatten(1), dim=1)
    mixed = F.cross_entropy(rows @ rows.T.roll(1, 1), torch.arange(len(out)), reduction="none")
    return (each(out, t).mean(1) + (t < 0).any().item() * mixed).mean()


HIDDEN_AT_FIRST = {
    "counts by position": by_position,
    "nanmean": lambda out, t: each(out, t).where(t >= 0, torch.nan).nanmean(),
    "divided before the sum": lambda out, t: (each(out, t).sum(1) / len(t[t >= 0])).sum(),
    "normalised weights": lambda out, t: (each(out, t).mean(1) * (t >= 0).float().sum(1).softmax(0)).sum(),
    "a factor of 0": warming_up,
    "the easiest": lambda out, t: each(out, t).flatten().topk(int((t >= 0).sum()), largest=False)[0].mean(),
}


class OwnLoss(nn.Module):
    def __init__(self, loss_fn):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(CLASSES, WIDTH), nn.Linear(WIDTH, CLASSES)
        self.blocks, self.loss_fn = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4)), loss_fn

    def forward(self, tokens, labels):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x)
        return {"loss": self.loss_fn(self.head(x).float(), labels)}


def hidden_at_first(name):
    loss_fn = (HIDDEN_AT_FIRST | WAIT)[name]
    pipes = [
        pipeline(tagger(), loss_fn=loss_fn),
        pipeline(OwnLoss(loss_fn), loss_fn=lambda out, _: out["loss"]),
    ]
    for seed, lengths in enumerate([(6,) * 8, LENGTHS]):
        (tokens, labels), twin = padded(lengths, seed), OwnLoss(loss_fn)
        twin(tokens, labels)["loss"].backward()
        pipes[0].step(tokens, labels)
        pipes[1].step(tokens, None, labels=labels)
        assert_matches(pipes[0], reference(tagger(), tokens, labels, loss_fn)[1])
        assert_matches(pipes[1], gradients(twin))
        for pipe in pipes:
            pipe.zero_grad()


@pytest.mark.parametrize("name", [*HIDDEN_AT_FIRST, "root", "threshold", "z-loss"])
def test_what_the_first_batch_hides_does_not_pass_for_proved_in_loss_fn_or_in_the_model(ranks, name):
    ranks(2).run(hidden_at_first, name)


@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda out, t: F.cross_entropy(out, t) + 0.01 * contrastive(out[:, :4], t),
        lambda out, t: (out - t[:, None]).square().mean().sqrt(),
    ],
)
def test_sixteen_bits_do_not_hide_that_a_models_own_loss_mixes_rows(loss_fn):
    (tokens, labels), twin = (own[:, 0] for own in padded()), OwnLoss(loss_fn)
    with torch.autocast("cpu", torch.bfloat16):
        loss = pipeline(OwnLoss(loss_fn), loss_fn=lambda out, _: out["loss"]).step(
            tokens, None, labels=labels
        )
        assert loss.item() == pytest.approx(twin(tokens, labels)["loss"].item(), rel=1e-4)


def annealed():
    schedule = {"beta": 0.0}

    def loss_fn(out, t):
        loss = each(out, t).sum() + schedule["beta"] * out.square().sum()
        assert torch.isfinite(loss)
        return loss

    (tokens, targets), pipe = padded(), pipeline(tagger(), 2, loss_fn=loss_fn, data_parallel=2)
    for schedule["beta"] in (0.0, 0.5):
        pipe.zero_grad()
        pipe.step(tokens.chunk(2)[pipe.replica], targets.chunk(2)[pipe.replica])
        assert_matches(pipe, reference(tagger(), tokens, targets, loss_fn)[1])


def test_a_sum_with_a_factor_that_starts_at_0_stays_a_sum_over_replicas(ranks):
    ranks(2).run(annealed)


def test_a_step_that_is_repeated_moves_the_losss_own_state_once():
    calls = []
    pipe = pipeline(tagger(), loss_fn=counted(LOSSES["masked mean"], calls))
    pipe.step(*padded((6,) * 8))
    pipe.step(*padded())
    assert calls == [2] * 8


def naming_the_model():
    model = families.build("llama")
    model.model.layers[:3].requires_grad_(False)

    def loss_fn(output, labels):
        return F.cross_entropy(output.logits.view(-1, model.config.vocab_size), labels.view(-1))

    families.check_model(model, *families.padded(), loss_fn)


def test_a_loss_may_name_the_model_of_which_its_rank_has_only_a_part(ranks):
    ranks(2).run(naming_the_model)


def test_a_layer_that_a_trial_would_change_is_refused():
    model = nn.Sequential(nn.Embedding(CLASSES, WIDTH), parts.Decaying())
    with pytest.raises(ConfigError, match=r"changes 1\.bias each time.*loss_weight"):
        pipeline(model, loss_fn=token_loss, activations="store").step(*padded())


class Balancing(nn.Linear):
    def forward(self, x):
        add_loss("balance", self.penalty(x := super().forward(x)))
        return x

    @staticmethod
    def penalty(x):
        return 0.3 * x.square().mean()


def with_an_extra_loss(name, schedule):
    def model():
        torch.manual_seed(0)
        layers = [nn.Embedding(CLASSES, WIDTH), Balancing(WIDTH, WIDTH), sequence(2)]
        return nn.Sequential(*layers, nn.Linear(2 * WIDTH, CLASSES))

    twin, pipe = model(), pipeline(model(), 3, schedule, LOSSES[name])
    for seed in range(2):  # accumulated
        tokens, targets = padded(seed=seed)
        hidden = nn.Linear.forward(twin[1], twin[0](tokens))
        expected = LOSSES[name](twin[3](plain_forward(twin[2], hidden)), targets) + Balancing.penalty(hidden)
        expected.backward()
        torch.testing.assert_close(pipe.step(tokens, targets), expected.detach(), rtol=1e-4, atol=1e-4)
    assert_matches(pipe, gradients(twin))


@pytest.mark.parametrize("schedule", SCHEDULES, ids=lambda schedule: schedule[0])
def test_under_every_schedule_with_extra_losses_and_accumulation(ranks, schedule):
    for name in ("contrastive", "masked mean", "a sum"):
        ranks(2).run(with_an_extra_loss, name, schedule)


def over_replicas():
    tokens, targets = padded()
    for name, count in (("contrastive", 2), ("masked mean", 1), ("a sum", 1)):
        twin, pipe = tagger(), pipeline(tagger(), 2, loss_fn=LOSSES[name], data_parallel=2)
        losses = map(LOSSES[name], plain_forward(twin, tokens).chunk(count), targets.chunk(count))
        (expected := sum(losses) / count).backward()
        loss = pipe.step(tokens.chunk(2)[pipe.replica], targets.chunk(2)[pipe.replica])
        torch.testing.assert_close(loss, expected.detach(), rtol=1e-4, atol=1e-4)
        assert_matches(pipe, gradients(twin))


def test_a_loss_that_waits_is_each_replicas_own_and_any_other_is_all_replicas(ranks):
    ranks(2).run(over_replicas)


def planned(name):
    auto = {"microbatches": "auto", "schedule": ("auto", 1), "activations": "auto"}
    check_step(tagger(), *padded(), **auto, loss_fn=LOSSES[name], sample=padded(), memory_budget=2**18)


@pytest.mark.parametrize("name", ["contrastive", "dpo"])
def test_the_planner_may_choose_the_microbatches_of_a_loss_that_waits(ranks, name):
    ranks(2).run(planned, name)


def test_outputs_that_do_not_fit_the_budget_are_refused_with_what_to_pass():
    model, (x, y) = nn.Sequential(nn.Linear(6, 4), nn.Linear(4, 2048)), batch(256)
    with pytest.raises(ConfigError, match=r"whole batch's outputs.*smaller batch, or loss_weight"):
        options = {"activations": "auto", "memory_budget": 2**20, "sample": (x, y)}
        pipeline(model, 64, loss_fn=contrastive, **options).step(x, y)


def test_a_schedule_from_a_file_is_followed_if_it_can_wait_and_else_replaced(tmp_path):
    for row in ("0F0,0F1,0B1,0B0", "0F0,0B0,0F1,0B1"):
        (tmp_path / "own.csv").write_text(row)
        check_step(tagger(), *padded(), 2, (tmp_path / "own.csv", 1), loss_fn=contrastive)


def test_loss_over_batch_calls_the_loss_once_from_the_first_step_on():
    rows = []
    pipeline(tagger(), loss_fn=counted(token_loss, rows), loss_over="batch").step(*padded())
    assert rows == [8]


def test_loss_weight_declares_a_weighted_mean_of_the_microbatches_losses():
    (tokens, targets), twin = padded(), tagger()
    first, second = map(contrastive, plain_forward(twin, tokens).chunk(2), targets.chunk(2))
    (expected := (21 * first + 5 * second) / 26).backward()
    pipe = pipeline(tagger(), 2, loss_fn=contrastive, loss_weight=lambda target: (target >= 0).sum())
    torch.testing.assert_close(pipe.step(tokens, targets), expected.detach(), rtol=1e-4, atol=1e-4)
    assert_matches(pipe, gradients(twin))


def test_trials_leave_no_trace_in_the_loss_or_the_random_numbers():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.rows, self.seen = 0, []
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, out, targets):
            self.rows += len(out)
            self.seen.append(len(out))
            self.calls += 1
            return token_loss(out, targets)

    loss_fn, (tokens, targets) = Counting(), padded()
    pipe, state = pipeline(tagger(), loss_fn=loss_fn), torch.get_rng_state()
    pipe.step(tokens, targets)
    assert (loss_fn.rows, loss_fn.seen, loss_fn.calls) == (8, [2] * 4, 4)
    assert torch.equal(torch.get_rng_state(), state) and torch.equal(targets, padded()[1])


def refused_losses():
    x, y = batch(8)
    with pytest.raises(ConfigError, match="loss_fn is a sum; leave out loss_weight"):
        pipeline(classifier(), loss_fn=nn.MSELoss(reduction="sum"), loss_weight=len)
    centred = Apply(lambda x: x - x.mean(0))
    for layer, what in ((nn.BatchNorm1d(6), "the BatchNorm 0"), (centred, "a layer")):
        with pytest.raises(ConfigError, match=f"{what} mixes the samples.*give a number"):
            pipeline(nn.Sequential(layer, *classifier()), "auto", sample=(x, y)).step(x, y)
    model = tagger()
    model[-1] = CentringHead(2 * WIDTH, CLASSES)
    with pytest.raises(ConfigError, match=r"last layer mixes positions.*torch's cross_entropy"):
        pipeline(model, loss_fn=ChunkedCrossEntropy(tokens=4)).step(*padded())


class CentringHead(nn.Linear):
    def forward(self, x):
        return super().forward(x - x.mean(-2, keepdim=True))


def test_what_no_weighting_could_make_right_is_refused(ranks):
    ranks(2).run(refused_losses)


def own_losses():
    tokens, labels = padded()
    inputs = {"input_ids": tokens + 3, "attention_mask": (labels >= 0).long(), "labels": labels}
    count = (labels[:, 1:] >= 0).sum()
    for side in ({}, {"num_items_in_batch": int(count) * 2}, {"num_items_in_batch": count * 2}):
        families.check_model(families.build("llama"), inputs, None, families.own_loss, 4, side)

    twin, model = (families.build("mixtral", output_router_logits=True) for _ in range(2))
    expected = twin(**inputs, output_router_logits=False).loss
    for rows in torch.arange(8).chunk(4):  # the balancing term is each microbatch's own
        own = twin(**{key: value[rows] for key, value in inputs.items()})
        expected = expected + twin.config.router_aux_loss_coef * own.aux_loss / 4
    expected.backward()
    pipe = pipeline(model, loss_fn=families.own_loss)
    torch.testing.assert_close(pipe.step(inputs, None), expected.detach(), rtol=1e-5, atol=1e-5)
    assert_matches(pipe, gradients(twin))


def test_a_hugging_face_models_own_loss_counts_its_labels(ranks):
    with warnings.catch_warnings(action="error"):
        ranks(2).run(own_losses)


def peak_with_padding(kind, microbatches):
    lengths = [(7 * row) % 64 + 1 for row in range(4 * microbatches)]
    tokens, targets = padded(lengths, longest=64)
    if kind == "function":
        model = tagger()
        model[-1] = nn.Linear(2 * WIDTH, 1000)
        pipe, arguments = pipeline(model, microbatches, loss_fn=token_loss), (tokens, targets)
    else:
        pipe = pipeline(families.build("llama"), microbatches, loss_fn=families.own_loss)
        arguments = {"input_ids": tokens + 3, "labels": targets}, None
    for parameter in pipe.parameters():
        parameter.grad = torch.zeros_like(parameter)
    return [peak_bytes(CPU, lambda: pipe.step(*arguments)) for _ in range(2)]


@pytest.mark.parametrize("kind", ["function", "own loss"])
def test_with_a_padded_cross_entropy_memory_is_flat_in_microbatches_from_the_first_step(ranks, kind):
    for few, many in zip(*(ranks(2).run(peak_with_padding, kind, count) for count in (4, 16)), strict=True):
        assert many == pytest.approx(few, rel=0.1)


EXAMPLE = ROOT / "examples/contrastive.py"


def contrastive_example(depth):
    example = runpy.run_path(EXAMPLE)
    torch.manual_seed(0)
    model, (x, y), loss_fn = example["encoder"](depth), example["views"](0), example["info_nce"]
    loss, expected = reference(model, x, y, loss_fn)
    pipe = Pipeline(model, loss_fn=loss_fn, num_microbatches=8)
    torch.testing.assert_close(pipe.step(x, y), loss, rtol=1e-5, atol=1e-5)
    assert_matches(pipe, expected)
    assert len(x) == 512
    return peak_bytes(CPU, lambda: pipe.step(x, y))


def test_a_contrastive_loss_over_512_has_the_references_gradient_in_memory_flat_in_depth(ranks):
    shallow, deep = (ranks(3).run(contrastive_example, depth) for depth in (6, 30))
    assert deep == pytest.approx(shallow, rel=0.1)


@pytest.mark.slow
def test_the_contrastive_example_learns():
    assert float(re.search(r"partners found (\S+)", torchrun(3, EXAMPLE).stdout)[1]) > 0.9
