"""The peer that reverses, in one process."""

import torch
from torch import Tensor, nn

from revpipe.experiments import setup
from revpipe.experiments.peers.contestant import Contestant, checked_model, imported, prepare
from revpipe.experiments.run import Run


def revlib_sequence(run: Run, network: nn.Module) -> Contestant:
    settings, loss_fn = run.settings, run.task.spec.loss_fn
    model = checked_model(run, network, ("reverse",), "none")
    layers = model.layers
    prepare(run, model, layers)
    embedding, *branches, head = (layer.module for layer in layers)
    body = imported("revlib").ReversibleSequential(*branches, split_dim=-1)
    optimizer = setup.optimizer(run.task, network.named_parameters())

    def step(inputs: list[Tensor], targets: list[Tensor]) -> Tensor | None:
        total = torch.zeros((), device=run.device)
        for x, y in zip(inputs, targets, strict=True):
            with setup.autocast(settings, run.device):
                loss = loss_fn(
                    head(body(embedding(x.to(run.device)).repeat(1, 1, 2))), y.to(run.device)
                ) / len(inputs)
            loss.backward()
            total += loss.detach()
        optimizer.step()
        optimizer.zero_grad()
        return total

    return Contestant(step, optimizer)
