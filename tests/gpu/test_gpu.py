"""`pytest -m gpu`: all but the two experiments need only torch and pytest. Ranks share one GPU over gloo.

`make test-mock-gpu` runs them on the device in mock_cuda/, with Triton's interpreter.
"""

import json
import warnings
from functools import cache
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import oracle
import parts
from gpus import MOCK, NEEDS_A_GPU, device, needs_two, synchronisations
from launching import TINY, summary
from ranks import Ranks
from reference import (
    POLICIES,
    SCHEDULES,
    assert_matches,
    assert_same_bits,
    batch,
    check_step,
    classifier,
    gradients,
    pipeline,
    reference,
)
from revpipe import ConfigError, LossScaler, load_checkpoint, save_checkpoint
from revpipe.distributed.mesh import Mesh
from revpipe.experiments.parsing import settings_from
from revpipe.measure.memory import peak_bytes

pytestmark = NEEDS_A_GPU


@pytest.mark.parametrize("dtype", oracle.FORMATS, ids=str)
def test_the_triton_kernels_are_chosen_and_do_what_integers_do(dtype):
    from revpipe.streams.kernels import gpu, kernels_for

    assert kernels_for(*torch.ones(2, 3, device="cuda")) is gpu
    for size, bits in ((1, 16), (7, 0), (64, 30), (2 * gpu.BLOCK + 3, 16)):
        oracle.check_couple(gpu, "cuda", dtype, size, bits)
    if dtype.itemsize == 2:
        oracle.check_add_and_cast(gpu, "cuda", dtype, 2 * gpu.BLOCK + 3)


@pytest.mark.parametrize("mode", POLICIES)
def test_a_sequence_alone_matches_autograd(mode):
    model, (x, y) = classifier(activations=mode), batch(8)
    expected = reference(model, x, y)[1]
    torch.nn.functional.cross_entropy(model.cuda()(x.cuda()), y.cuda()).backward()
    torch.testing.assert_close(gradients(model), expected, rtol=2e-3, atol=1e-4, check_device=False)


@pytest.mark.parametrize("mode", POLICIES)
def test_the_host_waits_for_the_gpu_once_a_step(mode):
    pipe, (x, y) = pipeline(classifier(), activations=mode, device="cuda"), batch(8)
    pipe.step(x, y)
    x = x.cuda()
    assert synchronisations(lambda: pipe.step(x, y)) == 1
    y = y.cuda()  # they have to be counted before the step
    assert synchronisations(lambda: pipe.step(x, y)) == 2


@pytest.mark.parametrize("mode", ["checkpoint", "reverse"])
def test_nor_do_the_checks_on_state_chunks_and_an_uneven_loss_make_it_wait(mode):
    def build():
        model = classifier(chunks=(2, 1))
        model.insert(1, parts.Parallel(parts.FrozenStatistic(rows=200)))
        model[2][0].g = parts.Counter()
        return model

    def loss_fn(output, target):
        return torch.nn.functional.cross_entropy(output, target, ignore_index=1)

    pipe, (x, y) = pipeline(build(), 1, loss_fn=loss_fn, activations=mode, device="cuda"), batch(8)
    pipe.step(x, y)
    assert_matches(pipe, reference(build(), x, y, loss_fn)[1], tolerance=2e-3)
    x, y = x.cuda(), y.cuda()
    assert synchronisations(lambda: pipe.step(x, y)) == 1


def ignored_output():
    torch.manual_seed(0)
    layers = [torch.nn.Linear(6, 8), parts.Pair(), parts.First(), torch.nn.Linear(8, 5)]
    check_step(torch.nn.Sequential(*layers), *batch(8), partition=[2, 2], device=device())


def against_autograd(schedule, replicas=1):
    x, y = batch(12)
    for mode in POLICIES:
        pipe = pipeline(classifier(), 3, schedule, activations=mode, device=device(), data_parallel=replicas)
        pipe.step(x.chunk(replicas)[pipe.replica], y.chunk(replicas)[pipe.replica])
        assert_matches(pipe, reference(classifier(), x, y)[1], tolerance=2e-3)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("world", [1, 3])
def test_gradients_over_gloo(ranks, world, schedule):
    ranks(world).run(against_autograd, schedule)


@needs_two
def test_gradients_over_nccl(ranks):
    pool = ranks(2, "nccl")
    for schedule in SCHEDULES:
        pool.run(against_autograd, schedule)
    pool.run(against_autograd, ("1f1b", 1), replicas=2)
    pool.run(ignored_output)


def same_bits(compiled):
    found = []
    for mode in ("store", "reverse"):
        pipe = pipeline(
            classifier(6 if MOCK else 48, dropout=0.2),
            activations=mode,
            device=device(),
            compile=compiled,
            timeout=200,
        )
        with torch.autocast("cuda", torch.bfloat16):
            pipe.step(*batch(8))
        found.append(gradients(pipe))
    assert_same_bits(*found)


@pytest.mark.parametrize("compiled", [False, True])
def test_reverse_gives_stores_bits_under_bf16_with_dropout(ranks, compiled):
    if MOCK and compiled:
        pytest.skip("the mock device has no torch.compile")
    ranks(2).run(same_bits, compiled)


def experiment(**settings):
    from revpipe.experiments.launch import run_all

    try:
        run_all([settings_from(settings).resolved(dist.get_world_size())], Mesh(1, device(), 60))
    finally:
        torch.use_deterministic_algorithms(False)


def checked_site(out):
    from revpipe.experiments.check import log_nccl

    with log_nccl():
        experiment(exp_mode="check", out=out)


@needs_two
def test_the_check_measures_nccls_link_and_names_its_transport(tmp_path):
    pool = Ranks(2, "nccl")
    try:
        pool.run(checked_site, tmp_path)
    finally:
        pool.close()
    assert min(summary(tmp_path)["bytes_per_second"]) > 0
    assert bool(summary(tmp_path)["transports"]) != MOCK  # the mock writes no log
    assert json.loads((tmp_path / "run.json").read_text())["kernels"] == "triton"


def checked_without_triton(out):
    from revpipe.streams import kernels
    from revpipe.streams.kernels import gpu

    failure = OSError(30, "Read-only file system", "/home/me/.triton") if dist.get_rank() else None
    with (
        mock.patch.object(gpu, "couple", wraps=gpu.couple, side_effect=failure),
        mock.patch.multiple(
            kernels, **{n: cache(getattr(kernels, n).__wrapped__) for n in ("fault", "backend")}
        ),
        warnings.catch_warnings(action="ignore"),
    ):
        with pytest.raises(ConfigError, match=r"fused kernels do not run on cuda .*Read-only"):
            experiment(exp_mode="check", out=out / "check")
        experiment(out=out / "training", steps=1, **TINY)


def test_eager_kernels_on_any_rank_fail_the_check_and_are_recorded_by_a_run(ranks, tmp_path):
    ranks(2).run(checked_without_triton, tmp_path)
    assert not (tmp_path / "check/summary.json").exists()
    assert json.loads((tmp_path / "training/run.json").read_text())["kernels"] == "eager"


def with_attention(out):
    from revpipe.models.blocks import Attention

    forward, strict = Attention.forward, set()

    def noting(*arguments):
        strict.add(torch.get_deterministic_debug_mode() == 2)
        return forward(*arguments)

    # On a real GPU, a sequence this long makes several blocks of threads add into one gradient.
    sizes = {"model": "revgpt-tiny", "depth": 2, "context": 8 if MOCK else 2048, "precision": "bf16"}
    with mock.patch.object(Attention, "forward", noting):
        experiment(exp_mode="actv_err", out=out, batch_size=4, **sizes)
    return strict


def test_the_error_experiment_finds_none_in_a_model_with_attention(ranks, tmp_path):
    assert ranks(1).run(with_attention, tmp_path) == [{True}]
    assert summary(tmp_path)["gradient_error"] == 0


def scaled_and_saved(path):
    pipes = [pipeline(classifier(seed=seed), device=device()) for seed in (0, 1)]
    optimizer, scaler = torch.optim.AdamW(pipes[0].parameters()), LossScaler(pipes[0], 128.0)
    with torch.autocast("cuda", torch.float16):
        pipes[0].step(*batch(8))
    assert scaler.step(optimizer, max_norm=1.0)
    save_checkpoint(path, pipes[0], optimizer)
    load_checkpoint(path, pipes[1], torch.optim.AdamW(pipes[1].parameters()))
    assert_same_bits(pipes[0].state_dict(), pipes[1].state_dict())


def test_fp16_and_checkpoints(ranks, tmp_path):
    ranks(2).run(scaled_and_saved, tmp_path / "saved")


def peak(blocks):
    pipe, (x, y) = pipeline(classifier(blocks), device=device()), batch(2**10 if MOCK else 2**18)
    pipe.step(x, y)
    return peak_bytes(device(), lambda: pipe.step(x, y))


def test_memory_is_flat_in_depth(ranks):
    assert ranks(3).run(peak, 18 if MOCK else 60) == pytest.approx(ranks(3).run(peak, 6), rel=0.1)
