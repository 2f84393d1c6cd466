"""The exact stream's kernels against plain Python integers. Those for GPUs are in test_gpu.py."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import oracle
from launching import ROOT, environment
from reference import (
    POLICIES,
    WIDTH,
    Apply,
    assert_same_bits,
    batch,
    classifier,
    gradients,
    pipeline,
    sequence,
)
from revpipe import ReversibleBlock, ReversibleSequence, RevpipeWarning
from revpipe.streams import kernels
from revpipe.streams.kernels import cpu, eager

BACKENDS = pytest.mark.parametrize("backend", [cpu, eager], ids=["fused", "eager"])


@BACKENDS
@pytest.mark.parametrize("dtype", oracle.FORMATS, ids=str)
def test_the_coupling_kernel_does_what_integers_do(backend, dtype):
    for size, bits in ((1, 16), (7, 0), (64, 30), (1003, 16)):
        oracle.check_couple(backend, "cpu", dtype, size, bits)


@BACKENDS
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_gradient_kernel_rounds_to_nearest_even(backend, dtype):
    oracle.check_add_and_cast(backend, "cpu", dtype, 1003)


def test_threads_share_a_tensor(monkeypatch):
    monkeypatch.setattr(cpu, "_ELEMENTS_A_THREAD", 100)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    oracle.check_couple(cpu, "cpu", torch.float32, 1003, 16)
    oracle.check_add_and_cast(cpu, "cpu", torch.bfloat16, 1003)


class Scale(nn.Module):
    """Keeps what it is called with."""

    def __init__(self, factor):
        super().__init__()
        self.factor, seen = nn.Parameter(torch.tensor(factor)), []
        # A rerun's changes to the module are thrown away, so the list is not one of its attributes.
        self.seen = lambda: seen
        self.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0].flatten().tolist()))

    def forward(self, x):
        return x * self.factor


@pytest.mark.parametrize("pipelined", [False, True])
def test_a_sequence_takes_and_retraces_the_steps_that_integers_take(pipelined):
    torch.manual_seed(0)
    branches, x = [Scale(factor) for factor in torch.randn(12).tolist()], 30 * torch.randn(1, 37)
    model = ReversibleSequence(map(ReversibleBlock, branches[::2], branches[1::2]), fraction_bits=18)
    outputs = []

    def loss_fn(output, target):
        outputs.extend(output[0].tolist())
        return output.sum()

    pipeline(model, 1, loss_fn=loss_fn).step(x, x) if pipelined else loss_fn(model(x), x).backward()

    a = b = [oracle.encoded(value, 18) for value in x[0].tolist()]
    for branch in branches:
        inputs = [oracle.decoded(state, 18, torch.float32) for state in b]
        assert branch.seen() == [inputs, inputs]  # in the first run and in the rerun
        updates = (oracle.nearest(value * branch.factor.item(), torch.float32) for value in inputs)
        a, b = b, [state + oracle.encoded(update, 18) for state, update in zip(a, updates, strict=True)]
    assert outputs == [oracle.decoded(state, 18, torch.float32) for state in a + b]


def test_a_default_run_is_fused_on_a_machine_with_no_compiler():
    script = (
        "import torch, reference; from revpipe.streams.kernels import eager, backend; backend('cpu')\n"
        "del eager.couple, eager.add_and_cast\n"
        "with torch.autocast('cpu'):\n"
        "    reference.pipeline(reference.classifier()).step(*reference.batch(8))\n"
        "    reference.classifier()(reference.batch(8)[0]).sum().backward()"
    )
    options = {"env": {**environment(), "PATH": ""}, "cwd": ROOT / "tests/support"}
    subprocess.run([sys.executable, "-W", "error:the stream", "-c", script], check=True, **options)


def test_kernels_that_fail_their_trial_give_way_to_torchs_operators(monkeypatch):
    def step():
        pipe = pipeline(classifier(dropout=0.1))
        with torch.autocast("cpu"):
            pipe.step(*batch(8))
        return gradients(pipe)

    fused = step()
    monkeypatch.setattr(cpu, "couple", lambda *arguments: None)
    for name in ("fault", "backend"):
        monkeypatch.setattr(kernels, name, kernels.cache(getattr(kernels, name).__wrapped__))
    with pytest.warns(RevpipeWarning, match="fused kernels do not run on cpu .*other bits"):
        assert_same_bits(step(), fused)
    assert kernels.name("cpu") == "eager"


ODD_UPDATES = {
    "transposed": lambda x: x.T.contiguous().T,
    "expanded": lambda x: x[:1].expand_as(x),
    "lazily negated": lambda x: x._neg_view(),
    "int64": lambda x: (3 * x).long(),
    "int32": lambda x: (3 * x).int(),
    "whose gradient is a lazy zero": torch.sgn,
}


@pytest.mark.parametrize("kind", ODD_UPDATES)
def test_updates_that_are_not_plain_arrays_are_read_as_torch_reads_them(kind):
    def step(function, mode):
        model = classifier()
        model[1][1].f = Apply(function)
        model[1][1].g = Apply(lambda x: function(x).bfloat16())
        pipe = pipeline(model, 2, activations=mode)
        return {"loss": pipe.step(*batch(8)), **gradients(pipe)}

    expected = step(lambda x: ODD_UPDATES[kind](x) + torch.zeros(x.shape), "store")
    for mode in POLICIES:
        torch.testing.assert_close(step(ODD_UPDATES[kind], mode), expected)


def test_strided_chunks_take_an_fp16_update_under_bf16_autocast():
    def step(chunks):
        torch.manual_seed(0)
        blocks = [ReversibleBlock(Apply(torch.Tensor.half), nn.Tanh(), chunks=chunks, chunk_dim=1)]
        pipe = pipeline(nn.Sequential(nn.Linear(6, WIDTH), ReversibleSequence(blocks)))
        with torch.autocast("cpu"):
            return {"loss": pipe.step(*batch(8)), **gradients(pipe)}

    assert_same_bits(step(2), step(1))


def test_tracers_and_vmap_see_the_streams_arithmetic():
    model, (x, other) = sequence(2, activations="store"), torch.randn(2, 3, WIDTH)
    assert torch.equal(make_fx(model)(x)(other), model(other))
    with torch.autocast("cpu"):
        plain, batched = (torch.autograd.functional.jacobian(model, x, vectorize=v) for v in (False, True))
    torch.testing.assert_close(batched, plain, rtol=0.05, atol=0.02)
