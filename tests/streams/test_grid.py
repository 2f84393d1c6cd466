"""The exact stream's grid follows the size of its values."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from reference import (
    CLASSES,
    WIDTH,
    Apply,
    assert_matches,
    assert_same_bits,
    batch,
    check_step,
    classifier,
    gradients,
    pipeline,
    plain_forward,
    reference,
    sequence,
)
from revpipe import ReversibleBlock, ReversibleSequence, StreamError, load_checkpoint, save_checkpoint


def normed(**options):
    torch.manual_seed(0)
    layers = [nn.Linear(6, WIDTH, bias=False), sequence(3, **options), nn.LayerNorm(2 * WIDTH)]
    return nn.Sequential(*layers, nn.Linear(2 * WIDTH, CLASSES))


def tiny_inputs():
    x, y = batch(8)
    model = normed()
    for module in model.modules():
        module.eps = 1e-12
    expected, pipe = reference(model, x * 1e-4, y)[1], pipeline(model)
    pipe.step(x * 1e-4, y)
    assert_matches(pipe, expected, 1e-3)


def test_a_first_step_on_too_coarse_a_grid_is_repeated(ranks):
    ranks(2).run(tiny_inputs)


def test_so_is_the_first_pass_of_a_sequence_on_its_own():
    x, y = batch(8)
    for scale in (1e-4, 1e5):
        expected = reference(model := normed(), x * scale, y)[1]
        F.cross_entropy(model(x * scale), y).backward()
        torch.testing.assert_close(
            gradients(model), expected, rtol=2e-3, atol=2e-3 * expected["3.bias"].norm()
        )


def cancelled():
    torch.manual_seed(0)
    blocks = [
        ReversibleBlock(Apply(lambda x, shift=shift: x.tanh() + shift), Apply(lambda x: (x / 1e4).sin()))
        for shift in (17000, -17000)
    ]
    model = nn.Sequential(nn.Linear(6, WIDTH), ReversibleSequence(blocks), nn.Linear(2 * WIDTH, CLASSES))
    check_step(model.double(), batch(8)[0].double(), batch(8)[1])


def test_a_large_value_that_a_later_branch_cancels_trains(ranks):
    ranks(2).run(cancelled)


SCALES = [1, 1e2, 5e3, 1e6, 1e6, 1e3, 1, 1e-3, 1]


def swelling(folder, first, last, partition=None):
    pipe, found = pipeline(normed(), partition=partition), []
    if first:
        load_checkpoint(folder, pipe)
    for step in range(first, last):
        x, y = batch(8, step)
        pipe.zero_grad()
        loss = pipe.step(x * SCALES[step], y)
        assert_matches(pipe, reference(normed(), x * SCALES[step], y)[1], 2e-3)
        found.append((loss.item(), *pipe.fraction_bits.values()))
        pipe.evaluate(x * 1e7, y)  # which must not move the grid
    if last < len(SCALES):
        save_checkpoint(folder, pipe)
    return found


def test_it_moves_both_ways_alike_on_any_cut_and_a_resume_repeats_it(ranks, tmp_path):
    whole = swelling(None, 0, len(SCALES))
    bits = [own for _, own in whole]
    assert min(bits) < 10 and max(bits) > 20 and bits[0] == bits[6] == bits[-1] == 16
    before = ranks(2).run(swelling, tmp_path / "saved", 0, 4, [2, 7])[1]
    assert before + ranks(3).run(swelling, tmp_path / "saved", 4, len(SCALES))[0] == whole


def accumulated():
    twin, pipe = normed(), pipeline(normed())
    for step, scale in enumerate((1, 1e-4, 1)):
        x, y = batch(8, step)
        F.cross_entropy(plain_forward(twin, x * scale), y).backward()
        pipe.step(x * scale, y)
    assert_matches(pipe, gradients(twin), 2e-3)
    with pytest.raises(StreamError, match=r"grid has been moved.*make those steps again"):
        pipe.step(x * 1e6, y)
    assert all(parameter.grad is None for parameter in pipe.parameters())
    pipe.step(x * 1e6, y)
    assert_matches(pipe, reference(normed(), x * 1e6, y)[1], 2e-3)


def test_a_repeated_step_spares_earlier_gradients_or_says_that_they_are_lost(ranks):
    ranks(2).run(accumulated)


def test_a_run_that_nears_no_limit_has_the_bits_of_the_fixed_grid():
    pipes = [pipeline(classifier(fraction_bits=bits)) for bits in ("auto", 16)]
    assert pipes[0].step(*batch(8)) == pipes[1].step(*batch(8))
    assert_same_bits(*map(gradients, pipes))


def test_a_number_stays_fixed():
    x, y = batch(8)
    with pytest.raises(StreamError, match="fraction_bits='auto'"):
        pipeline(normed(fraction_bits=16)).step(x * 1e6, y)


def with_a_temperature(model):
    temperature = nn.Parameter(torch.tensor(2.0))
    return pipeline(model, loss_fn=lambda output, y: F.cross_entropy(output / temperature, y)), temperature


def test_a_first_step_that_overflows_is_repeated_for_a_parameter_outside_the_model_too():
    x, y = batch(8)
    plain = torch.tensor(2.0, requires_grad=True)
    F.cross_entropy(normed(stream="fp64", activations="store")(x * 1e6) / plain, y).backward()
    pipe, temperature = with_a_temperature(normed())
    pipe.step(x * 1e6, y)
    torch.testing.assert_close(temperature.grad, plain.grad, rtol=1e-3, atol=0)


def test_a_refused_step_leaves_no_gradient_on_a_parameter_outside_the_model():
    x, y = batch(8)
    pipe, temperature = with_a_temperature(normed(fraction_bits=16))
    with pytest.raises(StreamError):
        pipe.step(x * 1e6, y)
    assert temperature.grad is None


def a_loss_of_ones_own(scale):
    x, y = batch(8)
    y[:3] = -100
    losses = [F.cross_entropy, lambda output, y: F.cross_entropy(output, y)]
    declared, proved = (pipeline(normed(), loss_fn=loss_fn) for loss_fn in losses)
    torch.testing.assert_close(proved.step(x * scale, y), declared.step(x * scale, y))
    torch.testing.assert_close(gradients(proved), gradients(declared), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("scale", [1e-4, 1e6])
def test_a_first_step_is_repeated_on_a_better_grid_under_a_loss_whose_weighting_has_to_be_found(ranks, scale):
    ranks(2).run(a_loss_of_ones_own, scale)
