"""The loss scale follows the steps as torch's GradScaler does."""

import pytest
import torch
import torch.nn.functional as F

from reference import batch, classifier, pipeline
from revpipe import ConfigError, LossScaler, StreamError


def test_the_scale_grows_and_falls_as_torchs_does():
    pipe, plain = pipeline(classifier()), classifier(activations="store")
    ours, torchs = LossScaler(pipe, 8.0, 2), torch.amp.GradScaler("cpu", 8.0, growth_interval=2)
    optimizer, plain_optimizer = (torch.optim.SGD(model.parameters(), 0.1) for model in (pipe, plain))
    for step in range(8):
        x, y = batch(8, seed=step)
        pipe.step(x, y)
        torchs.scale(F.cross_entropy(plain(x), y)).backward()
        if step == 3:
            for model in (pipe, plain):
                next(iter(model.parameters())).grad.fill_(torch.inf)
        assert ours.step(optimizer) == (step != 3)
        torchs.step(plain_optimizer)
        torchs.update()
        assert ours.scale == torchs.get_scale()
        optimizer.zero_grad()
        plain_optimizer.zero_grad()
    torch.testing.assert_close(list(pipe.parameters()), list(plain.parameters()), rtol=1e-3, atol=1e-4)


def test_steps_that_are_never_finite_end_the_run():
    pipe, (x, y) = pipeline(classifier()), batch(8)
    scaler, optimizer = LossScaler(pipe, 1.0), torch.optim.SGD(pipe.parameters(), 0.1)

    def train():
        for _ in range(100):
            pipe.step(x * torch.nan, y)
            scaler.step(optimizer)

    with pytest.raises(StreamError, match="not finite at any loss scale"):
        train()


@pytest.mark.parametrize("scale", [0, torch.inf])
def test_a_scale_must_be_positive_and_finite(scale):
    with pytest.raises(ConfigError, match="loss scale must be positive"):
        LossScaler(pipeline(classifier()), scale)
