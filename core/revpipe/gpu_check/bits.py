"""Does reversal give the gradients of storing, bit for bit, and are those the right ones?"""

import math
from copy import deepcopy
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from revpipe.distributed.mesh import Mesh
from revpipe.gpu_check import models
from revpipe.gpu_check.cases import FAILED, PASSED, SKIPPED, Result, Sizes
from revpipe.reversible.modules import ReversibleBlock, ReversibleSequence
from revpipe.reversing import make_reversible

Gradients = dict[str, Tensor]
_ROUNDING = {"fp32": 2e-3, "bf16": 5e-2}  # the relative error that another order of sums may explain
_NO_TRANSFORMERS = Result(SKIPPED, "transformers is not installed")


def _gradients(owner: Any) -> Gradients:
    return {name: parameter.grad for name, parameter in owner.named_parameters()}


def _step(mesh: Mesh, model: nn.Module, policy: str, precision: str, batch: tuple[Any, Tensor]) -> Gradients:
    """Return this rank's gradients, and the loss, from a copy of the model."""
    pipe = models.pipeline(mesh, deepcopy(model), policy)
    with models.autocast(precision):
        loss = pipe.step(*batch)
    return _gradients(pipe) | {"the loss": loss}


def _error(mesh: Mesh, found: Gradients, expected: Gradients) -> float:
    """Return the largest relative error of any tensor on any rank. It is 0 only if all values are equal."""
    errors = []
    for name, tensor in found.items():
        own, true = tensor.cpu().double(), expected[name].cpu().double()
        errors.append((torch.dist(own, true) / true.norm().clamp(min=1e-300)).nan_to_num(math.inf).item())
    return max(mesh.gather(max(errors)))


def _deterministic() -> None:
    """By default, the backward pass of fused attention adds in any order."""
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.use_deterministic_algorithms(True)


def _compared_with_store(mesh: Mesh, model: nn.Module, precision: str, batch: tuple[Any, Tensor]) -> Result:
    _deterministic()
    stored = _step(mesh, model, "store", precision, batch)
    policies = ("reverse", "checkpoint", "selective", "nested", "offload", "store")
    errors = {name: _error(mesh, _step(mesh, model, name, precision, batch), stored) for name in policies}
    if not any(errors.values()):
        return Result(PASSED, f"{', '.join(policies[:-1])} all give the same loss and gradients")
    listed = ", ".join(f"{name} {error:.1e}" for name, error in errors.items())
    return Result(FAILED, f"relative errors against a first step under store: {listed}")


def _depth(mesh: Mesh, sizes: Sizes) -> int:
    return sizes.blocks * max(mesh.world, 2)


def same_bits(mesh: Mesh, sizes: Sizes, precision: str) -> Result:
    model = models.transformer(sizes, _depth(mesh, sizes), dropout=True)
    return _compared_with_store(mesh, model, precision, models.batch(mesh, sizes))


def default_kernels(mesh: Mesh, sizes: Sizes) -> Result:
    """Two stored steps may differ here. A rebuilt stream may not, or the step would have raised."""
    model, batch = models.transformer(sizes, _depth(mesh, sizes), dropout=True), models.batch(mesh, sizes)
    stored, *others = (_step(mesh, model, name, "bf16", batch) for name in ("store", "store", "reverse"))
    noise, error = (_error(mesh, other, stored) for other in others)
    return Result(
        PASSED if error <= _ROUNDING["bf16"] else FAILED,
        f"the rebuild is exact; reverse is {error:.1e} from store, and store {noise:.1e} from itself",
    )


def _against(mesh: Mesh, found: Gradients, twin: nn.Module, output: Any, targets: Tensor) -> Result:
    loss = models.next_token_loss(output, targets)
    loss.backward()
    error = _error(mesh, found, _gradients(twin) | {"the loss": loss.detach()})
    finding = f"the loss and every gradient are within a relative error of {error:.1e}"
    return Result(PASSED if error <= _ROUNDING["fp32"] else FAILED, finding)


def against_autograd(mesh: Mesh, sizes: Sizes) -> Result:
    model: Any = models.transformer(sizes, _depth(mesh, sizes), dropout=False)
    inputs, targets = (tensor[: models.microbatches(mesh)] for tensor in models.batch(mesh, sizes))
    found = _step(mesh, model, "reverse", "fp32", (inputs, targets))
    first = second = model.to(mesh.device).embedding(inputs)
    for block in model.body:
        first = first + block.f(second)
        second = second + block.g(first)
    return _against(mesh, found, model, model.head(torch.cat([first, second], -1)), targets)


def _padded(mesh: Mesh, sizes: Sizes) -> tuple[dict[str, Tensor], Tensor]:
    """Return a batch with one sample for each microbatch, so that the uncut model has room for all."""
    tokens, targets = (tensor[: models.microbatches(mesh)] for tensor in models.batch(mesh, sizes))
    mask = torch.ones_like(tokens)
    mask[::2, -3:] = 0
    return {"input_ids": tokens, "attention_mask": mask}, targets


def against_transformers(mesh: Mesh, sizes: Sizes, words: int, policy: str) -> Result:
    """With many `words`, the head runs in chunks, and the table gets only its rows' gradients."""
    if not find_spec("transformers"):
        return _NO_TRANSFORMERS
    model, (inputs, targets) = models.llama(sizes, 2 * mesh.world, words), _padded(mesh, sizes)
    found = _step(mesh, model, policy, "fp32", (inputs, targets))
    return _against(mesh, found, model, model.to(mesh.device)(**inputs), targets)


def reversible_llama(mesh: Mesh, sizes: Sizes) -> Result:
    if not find_spec("transformers"):
        return _NO_TRANSFORMERS
    model = make_reversible(models.llama(sizes, _depth(mesh, sizes)))
    return _compared_with_store(mesh, model, "bf16", _padded(mesh, sizes))


def lone_transformer(mesh: Mesh, sizes: Sizes) -> Result:
    """Run it with torch's default kernels. A rerun that took another attention would raise."""
    (inputs, targets), found = models.batch(mesh, sizes), []
    for policy in ("reverse", "store"):
        model: Any = models.transformer(sizes, _depth(mesh, sizes), dropout=True).to(mesh.device)
        model.body.activations = policy
        with models.autocast("bf16"):
            loss = models.next_token_loss(model(inputs), targets)
        loss.backward()
        found.append(_gradients(model))
    error = _error(mesh, *found)
    finding = f"the rebuild is exact, and reverse is {error:.1e} from store"
    return Result(PASSED if error <= _ROUNDING["bf16"] else FAILED, finding)


def lone_sequence(mesh: Mesh, sizes: Sizes) -> Result:
    """Its reruns are on autograd's thread, where cuDNN would time its convolutions anew."""
    channels, side, found = sizes.width // 8, min(sizes.context, 56), []
    _deterministic()
    for policy in ("store", "reverse"):
        torch.manual_seed(0)
        pairs = [[nn.Conv2d(channels, channels, 3, padding=1) for _ in "fg"] for _ in range(2 * sizes.blocks)]
        model = ReversibleSequence([ReversibleBlock(*pair) for pair in pairs], activations=policy, dim=1)
        images = torch.randn(8 * sizes.microbatch, channels, side, side).to(mesh.device)
        with torch.backends.cudnn.flags(enabled=True, benchmark=True):
            model.to(mesh.device)(images).square().mean().backward()
        found.append(_gradients(model))
    if error := _error(mesh, *found):
        return Result(FAILED, f"the gradients are up to {error:.1e} from those of store")
    return Result(PASSED, "reverse gives the same gradients")
