"""A mask reaches the branch that names it, whatever stands around that branch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from reference import (
    CLASSES,
    POLICIES,
    WIDTH,
    assert_matches,
    batch,
    classifier,
    gradients,
    pipeline,
    reference,
)
from revpipe import ChunkedCrossEntropy


class Masked(nn.Linear):
    def forward(self, x, mask=1):
        return super().forward(x) * mask


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *arguments, **options):
        return self.inner(*arguments, **options)


def hooked(module):
    sequential = nn.Sequential(module)
    sequential.register_forward_pre_hook(lambda _, inputs: inputs[0] * 2)
    sequential.register_forward_hook(lambda _, inputs, output: output + 1)
    return sequential


class Doubled(Masked):
    """What `hooked` does to a Masked, written out."""

    def forward(self, x, mask):
        return super().forward(x * 2, mask) + 1


@pytest.mark.parametrize("mode", POLICIES)
@pytest.mark.parametrize(("wrap", "same"), [(Wrapper, Masked), (hooked, Doubled)])
def test_a_wrapped_branch_gets_its_mask(wrap, same, mode):
    (x, y), mask = batch(8), torch.eye(8, WIDTH)
    plain, wrapped = classifier(), classifier()
    for model, kind in ((plain, same), (wrapped, Masked)):
        torch.manual_seed(1)
        model[1][0].f, model[1][1].f = Masked(WIDTH, WIDTH), kind(WIDTH, WIDTH)
    wrapped[1][1].f = wrap(wrapped[1][1].f)
    pipe = pipeline(wrapped, activations=mode)
    pipe.step(x, y, mask=mask)
    expected = reference(plain, x, y, mask=mask)[1]
    torch.testing.assert_close([*gradients(pipe).values()], [*expected.values()], rtol=1e-3, atol=1e-4)


def test_the_chunked_loss_counts_its_own_targets():
    model, (x, y) = classifier(), batch(7)
    y[:4] = -100
    expected = reference(model, x, y, F.cross_entropy)[1]
    pipe = pipeline(model, 3, loss_fn=ChunkedCrossEntropy())
    pipe.step(x, y)
    assert_matches(pipe, expected)


class Column(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return y, y[:, 0]


class Scaled(nn.Linear):
    def forward(self, pair):
        return super().forward(pair[0]) * pair[1][:, None]


def single_elements():
    torch.manual_seed(0)
    model, (x, y) = nn.Sequential(Column(6, WIDTH), Scaled(WIDTH, CLASSES)), batch(2)
    expected = reference(model, x, y)[1]
    pipe = pipeline(model, 2)
    pipe.step(x, y)
    assert_matches(pipe, expected)


def test_a_strided_tensor_of_one_element_crosses_a_cut(ranks):
    ranks(2).run(single_elements)
