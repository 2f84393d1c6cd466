"""ReversibleSequence as an ordinary module in one process."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from reference import (
    POLICIES,
    WIDTH,
    assert_same_bits,
    batch,
    branch,
    classifier,
    gradients,
    reference,
    sequence,
)
from revpipe import ConfigError, DriftWarning, ReversibleBlock, ReversibleSequence, StreamError


def backward(model, mode, x, autocast=False, seed=3):
    twin = copy.deepcopy(model)
    for module in twin.modules():
        if isinstance(module, ReversibleSequence):
            module.activations = mode
    torch.manual_seed(seed)
    with torch.autocast("cpu", torch.bfloat16, autocast):
        loss = twin(x).float().square().mean()
    loss.backward()
    return twin


@pytest.mark.parametrize("mode", POLICIES)
@pytest.mark.parametrize("stream", ["exact", "fp64", "fp32"])
@pytest.mark.parametrize("chunks", [1, (2, 3)])
def test_gradients_are_plain_autograds(mode, stream, chunks):
    model, (x, y) = classifier(stream=stream, activations=mode, chunks=chunks), batch(8)
    _, expected = reference(model, x, y)
    F.cross_entropy(model(x), y).backward()
    torch.testing.assert_close(gradients(model), expected, rtol=1e-3, atol=1e-4)


def test_a_sequence_works_inside_a_compiled_model():
    model, (x, y) = classifier(), batch(8)
    _, expected = reference(model, x, y)
    F.cross_entropy(torch.compile(model, backend="aot_eager")(x), y).backward()
    torch.testing.assert_close(gradients(model), expected, rtol=1e-3, atol=1e-4)


def test_dropout_draws_what_the_plain_model_draws():
    model, (x, y) = classifier(dropout=0.5), batch(8)
    torch.manual_seed(5)
    _, expected = reference(model, x, y)
    after = torch.rand(1)
    torch.manual_seed(5)
    F.cross_entropy(model(x), y).backward()
    torch.testing.assert_close(gradients(model), expected, rtol=1e-3, atol=1e-4)
    assert torch.rand(1) == after


@pytest.mark.parametrize("mode", ["checkpoint", "reverse"])
def test_exact_stream_gives_stores_bits_at_48_blocks_under_autocast_with_dropout(mode):
    model, x = classifier(48, dropout=0.2), batch(8)[0]
    assert_same_bits(gradients(backward(model, mode, x, True)), gradients(backward(model, "store", x, True)))


def test_a_module_with_a_no_grad_fast_path_is_rebuilt_exactly():
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(WIDTH, 2, 16, batch_first=True) for _ in range(4)]
    model = ReversibleSequence([ReversibleBlock(*layers[:2]), ReversibleBlock(*layers[2:])]).eval()
    x = torch.randn(2, 5, WIDTH)
    assert_same_bits(gradients(backward(model, "reverse", x)), gradients(backward(model, "store", x)))


@pytest.mark.parametrize("mode", ["checkpoint", "reverse"])
def test_stateful_and_in_place_branches_move_their_buffers_once(mode):
    torch.manual_seed(0)
    f = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH))
    g = nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH), n_power_iterations=1)
    model, x = ReversibleSequence([ReversibleBlock(f, g)]), torch.randn(6, WIDTH)
    rerun, stored = backward(model, mode, x), backward(model, "store", x)
    assert_same_bits(gradients(rerun), gradients(stored))
    assert_same_bits(dict(rerun.named_buffers()), dict(stored.named_buffers()))
    assert rerun[0].f[2].num_batches_tracked == 1


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.register_buffer("calls", None)

    def forward(self, x):
        self.calls = torch.ones(()) if self.calls is None else self.calls + 1
        return super().forward(x)


@pytest.mark.parametrize("mode", ["checkpoint", "reverse"])
def test_a_buffer_that_forward_makes_moves_once(mode):
    model = ReversibleSequence([ReversibleBlock(Counting(), branch())])
    assert backward(model, mode, torch.randn(4, WIDTH))[0].f.calls == 1


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_branch_is_checkpointed_on_a_float_stream():
    model, (x, y) = classifier(stream="fp32", activations="checkpoint"), batch(8)
    model[1][0].f = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())
    _, expected = reference(model, x, y)
    model[1][0].f = torch.jit.script(model[1][0].f)
    with torch.jit.optimized_execution(False):  # which would change the graph between the two runs
        F.cross_entropy(model(x), y).backward()
    torch.testing.assert_close(gradients(model), expected)


def test_autograd_grad_retain_graph_and_two_calls_work():
    model, x = sequence(3), torch.randn(4, WIDTH, requires_grad=True)
    loss = model(x).square().sum() + model(2 * x).sum()
    first, second = (torch.autograd.grad(loss, x, retain_graph=True)[0] for _ in range(2))
    model.activations = "store"
    (expected,) = torch.autograd.grad(model(x).square().sum() + model(2 * x).sum(), x)
    assert torch.equal(first, second)
    torch.testing.assert_close(first, expected)
    assert all(p.grad is None for p in model.parameters())


def test_a_block_inverts():
    block, x1, x2 = ReversibleBlock(branch(), branch()), torch.randn(3, WIDTH), torch.randn(3, WIDTH)
    torch.testing.assert_close(block.inverse(*block(x1, x2)), (x1, x2))


def test_float_streams_report_and_warn_of_drift():
    x = batch(8)[0]
    assert 0 < backward(classifier(12, stream="fp32"), "reverse", x)[1].drift < 1e-4
    with pytest.warns(DriftWarning):
        assert backward(classifier(48, stream="bf16"), "reverse", x)[1].drift > 0.01


class Times(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return x * self.factor()


@pytest.mark.parametrize(
    ("factor", "message"),
    [
        (float("nan"), "blocks.1.f gave NaN"),
        (float("inf"), "blocks.1.f gave NaN"),
        (1e6, "blocks.1.f overflows"),
    ],
)
def test_what_int32_would_hide_is_an_error(factor, message):
    model = sequence(3, fraction_bits=16)
    model[1].f = Times(lambda: factor)
    with pytest.raises(StreamError, match=message):
        model(torch.randn(4, WIDTH))


def test_fraction_bits_set_the_range():
    x = torch.full((2, WIDTH), 40_000.0)
    assert sequence(1)(x * 0.8).min() > 31_000
    assert sequence(1, fraction_bits=8)(x).min() > 39_000
    with pytest.raises(StreamError, match=r"input .* overflows"):
        sequence(1, fraction_bits=16)(x)


@pytest.mark.parametrize("mode", ["checkpoint", "reverse"])
def test_a_branch_that_differs_when_rerun_is_named(mode):
    model, generator = sequence(3, activations=mode), torch.Generator()
    model[1].g = Times(lambda: torch.rand(WIDTH, generator=generator))
    loss = model(torch.randn(4, WIDTH)).sum()
    with pytest.raises(StreamError, match=r"blocks\.1\.g gave other bits"):
        loss.backward()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sequence(1, stream="exat"), "did you mean 'exact'"),
        (lambda: sequence(0), "at least one block"),
        (lambda: ReversibleSequence([nn.Linear(1, 1)]), "not a ReversibleBlock"),
        (
            lambda: ReversibleSequence([ReversibleBlock(nn.Linear(2, 1), nn.ReLU())])(torch.ones(2)),
            "keep its input",
        ),
        (lambda: sequence(1)(torch.ones(WIDTH, dtype=torch.long)), "floating-point"),
        (lambda: sequence(1)(torch.ones(WIDTH), mask=1), "side input 'mask'"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(ConfigError, match=message):
        make()


class SelfAttending(nn.Linear):
    def forward(self, x):
        heads = super().forward(x)[:, None]
        return nn.functional.scaled_dot_product_attention(heads, heads, heads)[:, 0]


def test_a_rerun_keeps_the_order_of_attentions_that_torch_chose_in_the_first_run():
    """On an H100, torch moves cuDNN to the front when the process first uses attention."""
    before, seen = torch._C._get_sdp_priority_order(), []

    def first_use(*_):
        if not seen:
            torch._C._set_sdp_priority_order(before[::-1])
        seen.append(torch._C._get_sdp_priority_order())

    model = ReversibleSequence([ReversibleBlock(SelfAttending(8, 8), SelfAttending(8, 8))])
    model[0].f.register_forward_pre_hook(first_use)
    try:
        model(torch.randn(4, 32, 8)).sum().backward()
    finally:
        torch._C._set_sdp_priority_order(before)
    assert seen == [before[::-1]] * 2


@pytest.mark.parametrize("mode", ["reverse", "checkpoint"])
def test_a_rerun_takes_the_attention_kernel_that_was_chosen_around_forward_alone(mode):
    from torch.nn.attention import SDPBackend, sdpa_kernel

    found = []
    for activations in ("store", mode):
        torch.manual_seed(0)
        blocks = [ReversibleBlock(SelfAttending(8, 8), SelfAttending(8, 8)) for _ in range(4)]
        model = ReversibleSequence(blocks, activations=activations)
        with sdpa_kernel(SDPBackend.MATH):
            output = model(torch.randn(4, 32, 8))
        output.square().mean().backward()
        found.append(gradients(model))
    assert_same_bits(*found)
    assert torch.backends.cuda.flash_sdp_enabled()
