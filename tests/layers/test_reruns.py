"""A rerun is the same run, or every rank is told that it is not."""

import copy
import threading
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call

import parts
from reference import (
    CLASSES,
    POLICIES,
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
)
from revpipe import ConfigError, PrecisionWarning, ReversibleBlock, ReversibleSequence, StreamError

GPIPE = ("gpipe", 1)
PLACES = [("layer", "exact"), ("branch", "exact"), ("branch", "fp32")]


def holding(part, place, stream="exact"):
    model = classifier(2, stream=stream)
    if place == "layer":
        model.insert(1, part())
    else:
        model[1][0].g = part()
    return model


def by_microbatch(model, x, y, microbatches=4):
    for rows, labels in zip(x.chunk(microbatches), y.chunk(microbatches), strict=True):
        (F.cross_entropy(plain_forward(model, rows), labels) / microbatches).backward()


def stateful(part):
    for place, stream in PLACES:
        for mode in ("checkpoint", "reverse"):
            twin = holding(part, place, stream)
            pipe = pipeline(holding(part, place, stream), 4, GPIPE, activations=mode)
            for seed in range(2):
                by_microbatch(twin, *batch(8, seed))
                pipe.step(*batch(8, seed))
            assert_matches(pipe, gradients(twin), tolerance=1e-3)
            for name, value in pipe.state_dict().items():
                torch.testing.assert_close(value, twin.state_dict()[name], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    "part", [parts.OwnGenerator, parts.FrozenStatistic, parts.GrowingTable, parts.LateWriter, parts.Helped]
)
def test_a_rerun_finds_the_state_that_the_first_run_found(ranks, part):
    ranks(2).run(stateful, part)


@pytest.mark.parametrize("mode", ["checkpoint", "reverse"])
@pytest.mark.parametrize(
    "part", [parts.OwnGenerator, parts.FrozenStatistic, parts.GrowingTable, parts.Counter]
)
def test_so_it_does_in_a_sequence_alone_whatever_is_switched_before_backward(part, mode):
    model, twin, (x, y) = holding(part, "branch"), holding(part, "branch"), batch(8)
    model[1].activations = mode
    model[1][1].f[-1].p = twin[1][1].f[-1].p = 0.5
    for network, forward in ((model, nn.Module.__call__), (twin, plain_forward)):
        torch.manual_seed(0)
        loss = sum(F.cross_entropy(forward(network, x * scale), y) for scale in (1, 2))
        network.eval()[1][1].f[-1].p = 0.1
        loss.backward()
    torch.testing.assert_close(gradients(model), gradients(twin), rtol=1e-3, atol=1e-4)


class Turning(parts.Part):
    """Faithful until it is told otherwise."""

    def __init__(self):
        super().__init__()
        self.change = lambda x: x

    def forward(self, x):
        return F.linear(self.mix(self.change(x)), self.weight)


def unfaithful(place, stream, mode, threads):
    torch.set_num_threads(threads)  # with more than one, results may differ by a little
    generator = torch.Generator().manual_seed(0)
    changes = [
        lambda x: x + 0.01 * torch.rand(x.shape, generator=generator),
        lambda x: x.T[torch.randperm(WIDTH, generator=generator)].T,
    ]
    for make in (Turning, lambda: parts.Parallel(Turning())):
        model = holding(make, place, stream)
        pipe, turning = (
            pipeline(model, activations=mode),
            next(m for m in model.modules() if type(m) is Turning),
        )
        for change in changes:
            turning.change = lambda x, change=change: x
            pipe.step(*batch(8)), pipe.step(*batch(8))
            turning.change = change
            name = "1" if place == "layer" else r"1\.blocks\.0\.g"
            with pytest.raises(
                StreamError, match=f"{name} (gave other bits|took another path).*activations='store'"
            ):
                pipe.step(*batch(8))
            if change is changes[0]:
                assert all(parameter.grad is None for parameter in pipe.parameters())
    torch.set_num_threads(1)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(
    ("place", "stream", "mode"),
    [*((*place, "checkpoint") for place in PLACES), *((*place, "reverse") for place in PLACES[:2])],
)
def test_a_rerun_that_differs_is_named_in_any_step(ranks, place, stream, mode, threads):
    ranks(2).run(unfaithful, place, stream, mode, threads)


def test_a_checkpoint_stops_before_the_last_product_only_where_that_hides_nothing():
    for make, reaches_the_end in ((Turning, False), (lambda: parts.Parallel(Turning()), True)):
        model, ends = holding(make, "layer"), []
        pipe = pipeline(model, 4, activations="checkpoint")
        pipe.step(*batch(8))
        model[1].register_forward_hook(lambda *_, ends=ends: ends.append(True))
        pipe.step(*batch(8))
        assert len(ends) == (8 if reaches_the_end else 4)


def refused(part, message, mode):
    side = {"mask": torch.ones(8, WIDTH)} if part is parts.Overwriting else {}
    for place in ("layer", "branch"):
        with pytest.raises((ConfigError, StreamError), match=message):
            pipeline(holding(part, place), activations=mode).step(*batch(8), **side)


@pytest.mark.parametrize("mode", ["checkpoint", "reverse"])
@pytest.mark.parametrize(
    ("part", "message"),
    [
        (parts.Overwriting, "changes the side input 'mask' in place.*clone"),
        (parts.Decaying, "changes a trained parameter in forward.*after the optimizer's step"),
        (parts.LazyParameter, r"gain was made after the Pipeline.*run it once"),
    ],
)
def test_what_cannot_be_rerun_is_refused_on_every_rank(ranks, part, message, mode):
    ranks(2).run(refused, part, message, mode)


def test_a_stored_layer_may_change_a_side_input_that_stays_on_its_rank():
    model, mask = holding(parts.Overwriting, "layer"), torch.ones(8, WIDTH)
    expected = reference(model, *batch(8), mask=mask.clone())[1]
    (pipe := pipeline(model, activations="store")).step(*batch(8), mask=mask)
    assert_matches(pipe, expected)


def test_a_parameter_that_is_thawed_between_steps_gets_its_gradient():
    model = holding(parts.Part, "branch")
    pipe, expected = pipeline(model), reference(model, *batch(8))[1]
    model[1][0].g.requires_grad_(False)
    pipe.step(*batch(8))
    model.requires_grad_().zero_grad()
    pipe.step(*batch(8))
    assert_matches(pipe, expected)


def loss_once(mode, planned):
    seen, calls, (x, y) = [], 0, batch(8)

    def loss_fn(output, target):
        nonlocal calls
        calls += 1
        seen.extend(target.tolist())
        target -= 1
        return F.cross_entropy(output, target)

    options = {"memory_budget": 1e9} if planned else {}
    pipe = pipeline(classifier(), 4, GPIPE, loss_fn, activations=mode, **options)
    pipe.step(x, y + 1)
    assert_matches(pipe, reference(classifier(), x, y)[1])
    assert (seen, calls) == (((y + 1).tolist(), 4) if pipe.is_last else ([], 0))


@pytest.mark.parametrize(("mode", "planned"), [*((mode, False) for mode in POLICIES), ("auto", True)])
def test_the_loss_runs_once_a_microbatch(ranks, mode, planned):
    ranks(2).run(loss_once, mode, planned)


@pytest.mark.parametrize("mode", POLICIES)
@pytest.mark.parametrize("stream", ["exact", "fp32"])
def test_weights_that_change_before_backward_are_an_error_and_functional_call_works(stream, mode):
    model, (x, y) = classifier(stream=stream, activations=mode), batch(8)
    loss = F.cross_entropy(model(x), y)
    with torch.no_grad():
        model[1][2].f[3].weight.add_(1e-3)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()

    other = classifier(seed=5)
    expected = reference(other, x, y)[1]
    F.cross_entropy(functional_call(model, dict(other.named_parameters()), x), y).backward()
    torch.testing.assert_close(gradients(other), expected, rtol=1e-3, atol=1e-4)


def bias_free(**options):
    torch.manual_seed(0)
    blocks = [ReversibleBlock(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in "fg")) for _ in range(2)]
    return nn.Sequential(
        nn.Linear(6, WIDTH, bias=False), ReversibleSequence(blocks, **options), nn.Linear(2 * WIDTH, CLASSES)
    )


def small_values(scale):
    x, y = batch(8)
    for run in (lambda model: model(x * scale), lambda model: pipeline(model).step(x * scale, y)):
        with pytest.warns(PrecisionWarning, match="use fraction_bits='auto'"):
            run(bias_free(fraction_bits=16))
    model = bias_free()
    pipe, expected = pipeline(model), reference(model, x * scale, y)[1]
    pipe.step(x * scale, y)
    for name, grad in gradients(pipe).items():
        assert (grad - expected[name]).norm() < 2e-3 * expected[name].norm(), name


@pytest.mark.parametrize("scale", [1e-3, 1e-4, 1e-6])
def test_a_fixed_grid_that_is_too_coarse_gets_a_warning_whose_advice_helps(ranks, scale):
    ranks(2).run(small_values, scale)


class Positional(nn.Module):
    def forward(self, x):
        return x * torch.arange(len(x))[:, None].cos()


def mixing():
    branches = [
        nn.BatchNorm1d(WIDTH),
        nn.Sequential(nn.BatchNorm1d(WIDTH), nn.Dropout()),
        nn.Sequential(Apply(lambda x: x.cumsum(0)), nn.Dropout()),
        nn.Sequential(Positional(), nn.Dropout()),
        parts.Counter(),
    ]
    for branch in branches:
        model = classifier(chunks=2)
        model[1][0].g = branch
        for run in (
            lambda model=model: model(batch(8)[0]),
            lambda model=model: pipeline(model, 1).step(*batch(8)),
        ):
            with pytest.raises(ConfigError, match=r"blocks\.0\.g gives another result in 2 chunks.*chunks=1"):
                run()


def test_chunks_on_a_branch_that_mixes_samples_are_refused(ranks):
    ranks(2).run(mixing)


def test_a_branch_that_starts_at_zero_is_tried_again():
    model = classifier(chunks=2)
    model[1][0].g = norm = nn.BatchNorm1d(WIDTH)
    nn.init.zeros_(norm.weight)
    model(batch(8)[0])
    nn.init.ones_(norm.weight)
    with pytest.raises(ConfigError, match="another result in 2 chunks"):
        model(batch(8)[0])


def test_autocast_does_not_hide_that_chunks_are_mixed():
    model = classifier(chunks=2)
    model[1][0].g = nn.BatchNorm1d(WIDTH)
    with torch.autocast("cpu"), pytest.raises(ConfigError, match="another result in 2 chunks"):
        model(batch(2**15)[0])


class Merging(nn.Dropout):
    def train(self, mode=True):
        raise AssertionError("a LoRA layer would change its weight here")


def test_the_trial_of_chunks_leaves_a_branch_as_it_was():
    model = classifier(chunks=2)
    model[1][0].g = nn.Sequential(nn.RReLU(), Merging(), nn.RReLU(), torch.jit.script(nn.Dropout()))
    pipeline(model).step(*batch(8))
    assert all(module.training for module in model.modules())


class Gate(nn.Linear):
    """One layer leaves a mask in the box, and a later one reads it."""

    def __init__(self, box, writes):
        super().__init__(WIDTH, WIDTH)
        self.box, self.writes = box, writes

    def forward(self, x):
        if self.writes:
            self.box.mask = x.detach() > 0
        return super().forward(x).tanh() * self.box.mask


@pytest.mark.parametrize("mode", POLICIES)
def test_scripted_modules_and_a_helper_that_layers_share(mode):
    def model():
        model, box = classifier(), SimpleNamespace()
        model[1][0].f, model[1][1].g = Gate(box, writes=True), Gate(box, writes=False)
        model[1][0].g = torch.jit.script(nn.Sequential(nn.Tanh(), nn.Linear(WIDTH, WIDTH)))
        return model

    twin, pipe = model(), pipeline(model(), 4, ("gpipe", 1), activations=mode)
    F.cross_entropy(plain_forward(twin, batch(8)[0]), batch(8)[1]).backward()
    pipe.step(*batch(8))
    assert_matches(pipe, gradients(twin))


def locked():
    part = parts.Part()
    part.lock = threading.Lock()
    return part


def reentrant():
    return parts.Checkpointed(reentrant=True)


def awkward(part, options):
    twin, (x, y) = holding(part, "branch"), batch(8)
    by_microbatch(twin, x, y)
    (pipe := pipeline(holding(part, "branch"), **options)).step(x, y)
    assert_matches(pipe, gradients(twin))


@pytest.mark.parametrize(
    ("part", "options"),
    [
        *(
            (part, {"activations": "auto"})
            for part in (parts.old_weight_norm, parts.pruned, locked, reentrant)
        ),
        *((reentrant, {"schedule": ("zb-h1", 1), "activations": mode}) for mode in POLICIES),
    ],
)
def test_the_planner_and_a_split_backward_take_any_module(ranks, part, options):
    ranks(2).run(awkward, part, options)


@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.inference_mode])
def test_any_grad_mode_works_or_is_refused(grad_mode):
    model, (x, y) = holding(parts.LazyCache, "branch"), batch(8)
    loss, expected = reference(model, x, y)
    with grad_mode():
        torch.testing.assert_close(F.cross_entropy(copy.deepcopy(model)(x), y), loss, rtol=1e-4, atol=1e-4)
        pipe = pipeline(model)
        pipe.step(x, y)
        torch.testing.assert_close(pipe.evaluate(x, y), loss, rtol=1e-4, atol=1e-4)
    assert_matches(pipe, expected)
    with pytest.raises(ConfigError, match=r"torch\.func"):
        torch.func.grad(lambda x: model(x).sum())(x)


def test_a_lazy_branch_of_a_sequence_alone_is_built_once():
    model, x = sequence(1), torch.randn(4, WIDTH)
    model[0].f = nn.Sequential(nn.LazyLinear(WIDTH), nn.LazyBatchNorm1d(), nn.Dropout())
    model(x).sum().backward()
    assert model[0].f[1].num_batches_tracked == 1
    model.zero_grad()
    check_step(nn.Sequential(model.eval(), nn.Linear(2 * WIDTH, CLASSES)), x, batch(4)[1])
