"""A model with a forward of its own is cut with that forward's meaning, or refused by name."""

import copy
import re
import warnings
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import forwards
from forwards import KEPT, REFUSED, EarlierValue, Plain
from reference import (
    CLASSES,
    POLICIES,
    SCHEDULES,
    WIDTH,
    assert_matches,
    assert_same_bits,
    batch,
    gradients,
    pipeline,
    rotated,
    slow,
)
from revpipe import ConfigError, load_checkpoint, save_checkpoint

pytestmark = pytest.mark.filterwarnings("error::revpipe.RevpipeWarning")


def made(kind, seed=0):
    torch.manual_seed(seed)
    return kind()


def own_forward(model, inputs, targets, **side):
    twin = copy.deepcopy(model)
    loss = F.cross_entropy(twin(inputs, **side), targets)
    loss.backward()
    return loss.detach(), gradients(twin)


def check(kind, side=None, **options):
    """Returns the gradients. The second step sends only what the first has shown to be needed."""
    model, (x, y), side = made(kind), batch(7), side or {}
    loss, expected = own_forward(model, x, y, **side)
    with warnings.catch_warnings(action="error"):
        pipe = pipeline(model, 3, blocks=getattr(kind, "paths", None), **options)
        for _ in range(2):
            pipe.zero_grad()
            torch.testing.assert_close(pipe.step(x, y, **side), loss, rtol=1e-4, atol=1e-4)
            assert_matches(pipe, expected)
        torch.testing.assert_close(pipe.evaluate(x, y, **side), loss, rtol=1e-4, atol=1e-4)
    return gradients(pipe)


def every_cut(kind):
    layers = len(pipeline(made(kind), blocks=getattr(kind, "paths", None)).layer_names)
    turn, schedules = list(KEPT).index(kind), [("1f1b", 1), ("zb-h1", 1)]
    return [
        check(kind, partition=[first, layers - first], activations=policy, schedule=schedule)
        for first in range(1, layers)
        for policy in rotated(POLICIES[:3], turn + first, 1)
        for schedule in rotated(schedules, first + turn // 3, 1)
    ]


@pytest.mark.parametrize("kind", KEPT)
def test_forwards_meaning_is_kept_on_every_cut_and_with_the_same_bits(ranks, kind):
    alone = [check(kind, activations=mode) for mode in POLICIES]
    for other in alone[1:]:
        assert_same_bits(alone[0], other)
    for first, second in zip(*ranks(2).run(every_cut, kind), strict=True):
        if kind not in (forwards.ParentsResiduals, forwards.OneBlockOften):  # more than four layers share
            assert_same_bits(first | second, alone[0])


def every_schedule_and_policy():
    mask = (torch.arange(7) > 1).float()[:, None]  # the first microbatch alone takes the branch that masks
    for turn, schedule in enumerate(SCHEDULES, dist.get_world_size()):  # the two worlds cover all pairs
        for mode in rotated(POLICIES, turn, 3):
            check(lambda: EarlierValue(6), {"mask": mask}, schedule=schedule, activations=mode)
    for schedule in SCHEDULES:
        check(forwards.AroundASequence, schedule=schedule)


@pytest.mark.parametrize("world", [2, *slow(3)])
def test_every_schedule_and_policy_works(ranks, world):
    ranks(world).run(every_schedule_and_policy)


def refusal(kind):
    with pytest.raises(ConfigError, match=REFUSED[kind]):
        pipe = pipeline(made(kind))
        pipe.step(*batch(8))
    assert not any(grad is not None for grad in gradients(pipe).values())


@pytest.mark.parametrize("kind", REFUSED)
def test_what_a_cut_cannot_keep_is_refused_by_name(ranks, kind):
    ranks(2).run(refusal, kind)


def test_the_blocks_are_found_or_asked_for():
    assert pipeline(Plain(2)).layer_names == ["(before blocks)", "blocks.0", "blocks.1", "(after blocks)"]
    for model, blocks, message in (
        (forwards.TwoLists(), "wid", "did you mean 'wide'"),
        (nn.Transformer(8, 2, 2, 2, 8, batch_first=True), None, "['encoder.layers', 'decoder.layers']"),
        (nn.Linear(2, 2), None, "no list of blocks"),
        (Plain(), ["blocks", "blocks"], "twice"),
        (Plain(), Plain().blocks, "dotted path"),
        (Plain(0), "blocks", "empty"),
    ):
        with pytest.raises(ConfigError, match=re.escape(message)):
            pipeline(model, blocks=blocks)
    with pytest.raises(ConfigError, match="did you mean 'mask'"):
        pipeline(EarlierValue()).step(*batch(4), mak=torch.ones(4, 1))


def what_a_rank_holds_and_sends():
    pipe, (x, y), sent = pipeline(made(Plain), partition=["blocks.2"]), batch(8), []
    for _ in range(2):
        before = pipe.bytes_sent
        pipe.step(x, y)
        sent.append(pipe.bytes_sent - before)
    return {name.split(".")[0] for name, _ in pipe.named_parameters()}, sent[1]


def test_a_rank_holds_what_forward_uses_there_and_sends_what_it_uses_later(ranks):
    hidden = 8 * WIDTH * 4
    expected = [({"stem", "blocks"}, hidden), ({"blocks", "head"}, hidden)]
    assert ranks(2).run(what_a_rank_holds_and_sends) == expected


class Switched(Plain):
    skips = False

    def forward(self, x):
        first = self.stem(x)
        x = self.body(first)
        return self.head(x + first if self.skips else x)


class Branching(Plain):
    def forward(self, x):
        first = self.stem(x)
        last = self.body(first)
        return self.head(last + first if last.abs().max() > 20 else last)


def changes_of_mind():
    for model in (made(Switched), made(Branching)):
        pipe, (x, y) = pipeline(model, 1), batch(8)
        twin = made(type(model))
        for scale in (1, 1, 100):
            model.skips = twin.skips = scale > 1
            pipe.zero_grad()
            pipe.step(scale * x, y)
            assert_matches(pipe, own_forward(twin, scale * x, y)[1])


def test_a_tensor_still_travels_if_a_flag_or_the_data_make_forward_use_it_later(ranks):
    ranks(2).run(changes_of_mind)


def changes_its_mind_while_accumulating():
    model, twin, (x, y) = made(Branching), made(Branching), batch(8)
    pipe = pipeline(model, 2, loss_weight=len)
    for scale in (1, 1, 100):
        pipe.step(scale * x, y)
        for own in zip((scale * x).chunk(2), y.chunk(2), strict=True):
            (F.cross_entropy(twin(own[0]), own[1]) / 2).backward()
    assert_matches(pipe, gradients(twin))
    other = pipeline(made(Branching), 1)
    other.predict(x)
    if (found := other.predict(100 * x)) is not None:
        torch.testing.assert_close(found, twin(100 * x))


def test_an_attempt_that_lacked_a_tensor_leaves_nothing_behind(ranks):
    ranks(2).run(changes_its_mind_while_accumulating)


def gradients_of_the_arguments():
    model, (x, y), mask = made(EarlierValue), batch(8), torch.rand(8, 1).round().requires_grad_()
    expected = torch.autograd.grad(F.cross_entropy(model(x.requires_grad_(), mask=mask), y), (x, mask))
    pipe = pipeline(model, 1)
    pipe.step(x, y, mask=mask)
    torch.testing.assert_close(mask.grad, expected[1])
    if pipe.is_first:
        torch.testing.assert_close(x.grad, expected[0])


def test_inputs_and_side_inputs_get_their_gradients(ranks):
    ranks(2).run(gradients_of_the_arguments)


@dataclass
class Scores:
    logits: torch.Tensor


class TakesADict(Plain):
    def forward(self, batch):
        return Scores(super().forward(F.dropout(batch["features"], 0.5, self.training)))


def predictions():
    model, x = made(TakesADict), batch(7)[0]
    expected, found = copy.deepcopy(model).eval()({"features": x}), pipeline(model).predict({"features": x})
    assert model.training
    if found is not None:
        torch.testing.assert_close(found.logits, expected.logits)
    return found is not None


def test_a_dict_may_be_the_first_argument_and_predictions_are_what_forward_returns(ranks):
    assert ranks(2).run(predictions) == [False, True]


class Noisy(Plain):
    def __init__(self):
        super().__init__()
        for block in self.blocks:
            block.body[-1].p = 0.3

    def body(self, x):
        x = F.dropout(x, 0.2)
        for block in self.blocks:
            x = F.dropout(block(x), 0.1)
        return x


def with_dropout(**options):
    pipe = pipeline(made(Noisy), **options)
    with torch.autocast("cpu", torch.bfloat16):
        pipe.step(*batch(8))
    return gradients(pipe)


def test_dropout_under_autocast_depends_on_neither_cut_nor_policy(ranks):
    parts = ranks(3).run(with_dropout, activations="checkpoint")
    assert_same_bits(parts[0] | parts[1] | parts[2], with_dropout(activations="store"))


def planned():
    for kind in (EarlierValue, forwards.AroundASequence, forwards.SharesMemory):
        check(kind, activations="auto", schedule=("auto", 1), memory_budget=1e8, sample=batch(7))
    check(forwards.CachesATable, activations="auto", memory_budget=1e8)


def test_the_planner_measures_it_and_leaves_it_as_it_was(ranks):
    ranks(2).run(planned)


class Initialised(EarlierValue):
    def reset_parameters(self):
        for tensor in (self.shift, self.scale, self.table):
            nn.init.uniform_(tensor)
        nn.init.constant_(self.blocks[1].body[1].bias, 3.0)


def trained(folder, steps, load):
    torch.manual_seed(0)
    with torch.device("meta"):
        model = Initialised()
    pipe = pipeline(model)
    optimizer, first = torch.optim.AdamW(pipe.parameters(), 1e-2), pipe.full_state_dict()
    if load:
        load_checkpoint(folder, pipe, optimizer)
    for step in steps:
        pipe.step(*batch(8, step))
        optimizer.step()
        optimizer.zero_grad()
    if not load:
        save_checkpoint(folder, pipe, optimizer)
    return first, pipe.full_state_dict()


def test_it_starts_on_the_meta_device_and_resumes_on_another_cut(ranks, tmp_path):
    first, _ = ranks(2).run(trained, tmp_path / "saved", range(2), load=False)[0]
    again, last = ranks(3).run(trained, tmp_path / "saved", range(2, 4), load=True)[0]
    assert_same_bits(first, again)
    assert first["blocks.1.body.1.bias"].eq(3).all()
    model = Initialised()
    model.load_state_dict(first)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    for x, y in (batch(8, step) for step in range(4)):
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(dict(last), dict(model.state_dict()), rtol=1e-3, atol=1e-4)


def test_frozen_blocks_before_the_first_trained_one_run_once():
    model, runs = made(Plain), []
    for module in (model.stem, *model.blocks[:2]):
        module.requires_grad_(False)
    for index, block in enumerate(model.blocks):
        block.register_forward_pre_hook(lambda *_, index=index: runs.append(index))
    pipeline(model, 1, activations="checkpoint").step(*batch(4))
    assert runs == [0, 1, 2, 3, 3, 2]
    assert model.head.weight.grad.shape == (CLASSES, WIDTH)
