"""A GPU runs behind its host, has memory and random numbers of its own, and is slow to talk to."""

import gc
import subprocess
import sys
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn

from gpus import MOCK, NEEDS_A_GPU, counted, device, needs_the_mock, needs_two, synchronisations
from launching import ROOT
from ranks import Ranks
from reference import CLASSES, WIDTH, assert_matches, batch, classifier, gradients, pipeline, reference
from revpipe import (
    ConfigError,
    RankError,
    ReversibleBlock,
    ReversibleSequence,
    load_checkpoint,
    save_checkpoint,
)
from revpipe.experiments.data.augment import Recipe
from revpipe.experiments.data.batches import Batches
from revpipe.experiments.data.folder import ImageFolder
from revpipe.experiments.data.stand_in import write as write_images
from revpipe.measure.memory import peak_bytes
from revpipe.measure.timing import Stopwatch

pytestmark = NEEDS_A_GPU
GPU = torch.device("cuda")

README = """
from reference import *
from revpipe import init_distributed
assert pipeline(classifier()).device.type == "cpu"
assert init_distributed() == pipeline(classifier()).device == torch.device("cuda", 0)
assert init_distributed("cpu") == pipeline(classifier()).device
"""


def test_a_lone_process_trains_on_the_device_of_init_distributed():
    script = f"import sys; sys.path.append({str(ROOT / 'tests/support')!r}){README}"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_pipeline_on_the_cpu_waits_for_a_batch_from_the_gpu():
    pipe, (x, y) = pipeline(classifier(), device="cpu"), batch(8)
    pipe.step(x.cuda(), y.cuda())
    assert_matches(pipe, reference(classifier(), x, y)[1])


class Measuring(nn.Linear):
    """Hands on a tensor that it keeps on the host, as a model with packed sequences does their lengths."""

    def forward(self, x):
        y = super().forward(x)
        return y, y.square().mean(1, keepdim=True).cpu()


class Scaling(nn.Linear):
    def forward(self, pair):
        assert pair[1].is_cpu
        return super().forward(pair[0]) * pair[1].to(pair[0].device)


def across_a_cut():
    torch.manual_seed(0)
    model, (x, y) = nn.Sequential(Measuring(6, WIDTH), Scaling(WIDTH, CLASSES)), batch(8)
    expected, pipe = reference(model, x, y)[1], pipeline(model, partition=[1, 1], device=device())
    pipe.step(x, y)
    assert_matches(pipe, expected, tolerance=2e-3)


@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=needs_two)])
def test_a_tensor_on_the_host_and_its_gradient_cross_a_cut_and_stay_there(ranks, backend):
    ranks(2, backend).run(across_a_cut)


def test_a_checkpoint_brings_back_the_gpus_random_numbers(tmp_path):
    pipe = pipeline(classifier(), device=GPU)
    save_checkpoint(tmp_path, pipe)
    expected = torch.rand(5, device=GPU).tolist()
    load_checkpoint(tmp_path, pipe)
    assert torch.rand(5, device=GPU).tolist() == expected


class Attending(nn.Linear):
    def forward(self, x, mask):
        heads = super().forward(x).unflatten(-1, (-1, 8)).transpose(1, 2).contiguous()
        expanded = mask.expand(*heads.shape[:3], -1)  # as scaled_dot_product_attention hands it on
        mixed = torch.ops.aten._scaled_dot_product_efficient_attention(heads, heads, heads, expanded, True)
        return mixed[0].transpose(1, 2).flatten(2).tanh()


def test_selective_does_not_build_attentions_mask_for_every_head():
    samples, heads, length, found = 2, 8, 512, []
    x, mask = torch.randn(samples, length, 8 * heads).cuda(), torch.randn(samples, 1, 1, length).cuda()
    for policy in ("checkpoint", "selective"):
        torch.manual_seed(0)
        model = nn.Sequential(Attending(8 * heads, 8 * heads), nn.Linear(8 * heads, 8 * heads))
        pipe = pipeline(model, 1, loss_fn=nn.MSELoss(), activations=policy, device=GPU)
        peak = peak_bytes(GPU, lambda pipe=pipe: pipe.step(x, x, mask=mask))
        assert peak < samples * heads * length**2 * 4 / 2
        found.append(gradients(pipe))
    torch.testing.assert_close(*found)


class TimedPerThread(nn.Linear):
    """As cuDNN: each thread remembers its algorithm, and when it times them, it may pick another."""

    picked = threading.local()

    def forward(self, x):
        cudnn, own = torch.backends.cudnn, vars(self.picked)
        on_autograds = threading.current_thread() is not threading.main_thread()
        return super().forward(x) + 1e-3 * own.setdefault(
            cudnn.deterministic, cudnn.benchmark and on_autograds
        )


def test_a_lone_sequence_is_rerun_with_the_same_convolutions_under_cudnn_benchmark():
    blocks = [ReversibleBlock(TimedPerThread(6, 6), TimedPerThread(6, 6)) for _ in range(2)]
    model, x = ReversibleSequence(blocks), batch(8)[0]
    expected = reference(model, x, None, lambda output, _: output.square().mean())[1]
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        model.cuda()(x.cuda()).square().mean().backward()
        assert (torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic) == (True, False)
    torch.testing.assert_close(gradients(model), expected, rtol=2e-3, atol=1e-4, check_device=False)


class Gated(nn.Linear):
    def forward(self, x, gate):
        return super().forward(x) * gate


@needs_the_mock
def test_a_side_input_is_uploaded_once_for_each_pass_and_gets_its_gradient():
    torch.manual_seed(0)
    blocks = [ReversibleBlock(Gated(6, 6), Gated(6, 6)) for _ in range(3)]
    model, (x, y) = nn.Sequential(ReversibleSequence(blocks), nn.Linear(12, CLASSES)), batch(8)
    gate, twin = (torch.full((8, 6), 0.5, requires_grad=True) for _ in range(2))
    expected, pipe = reference(model, x, y, gate=twin)[1], pipeline(model, 2, device=GPU)
    x, y = x.cuda(), y.cuda()
    pipe.step(x, y, gate=gate)
    assert_matches(pipe, expected, tolerance=2e-3)
    torch.testing.assert_close(gate.grad, twin.grad, rtol=2e-3, atol=1e-4)
    assert counted("uploaded_bytes", lambda: pipe.step(x, y, gate=gate.detach())) == 2 * gate.nbytes


@needs_the_mock
def test_clipping_takes_as_many_launches_for_a_deep_model_as_for_a_shallow_one():
    launches = []
    for blocks in (1, 4):
        pipe, twin, (x, y) = pipeline(classifier(blocks), device=GPU), classifier(blocks), batch(8)
        pipe.step(x, y)
        launches.append(counted("launches", lambda pipe=pipe: pipe.clip_grad_norm_(0.01)))
        for name, grad in reference(twin, x, y)[1].items():
            twin.get_parameter(name).grad = grad
        nn.utils.clip_grad_norm_(twin.parameters(), 0.01)
        torch.testing.assert_close(gradients(pipe), gradients(twin), rtol=2e-3, atol=1e-6, check_device=False)
    assert launches[0] == launches[1]


@pytest.mark.parametrize("blend", [{"mixup": 0.8}, {"cutmix": 1.0}])
def test_images_travel_as_bytes_and_end_as_they_do_on_the_cpu(tmp_path, blend):
    write_images(tmp_path)
    data, found = ImageFolder(tmp_path, 32, Recipe(erasing=0.25)), []
    on_gpu = Batches(data, 16, 2, augment=True, workers=1, device=GPU, **blend)
    if MOCK:
        assert (
            counted("uploaded_bytes", lambda: found.extend(on_gpu.training(range(1)))) < 1.5 * 16 * 3 * 32**2
        )
    (inputs, _), expected = next(on_gpu.training(range(1))), Batches(data, 16, 2, augment=True, **blend)
    assert all(own.is_cuda for own in inputs)
    torch.testing.assert_close(inputs, next(expected.training(range(1)))[0], check_device=False)


class Collecting:
    """A data set whose workers collect garbage, as any of them may at any moment."""

    def __init__(self, data):
        self.size, self.targets, self._data = data.size, data.targets, data

    def inputs(self, *arguments):
        gc.collect()
        return self._data.inputs(*arguments)


def test_a_forked_worker_frees_none_of_the_ranks_pinned_memory():
    from revpipe.experiments.data.digits import digits

    gc.disable()
    try:
        cycle = [torch.ones(3).pin_memory()]
        cycle.append(cycle)
        del cycle
        shares = list(Batches(Collecting(digits()), 4, 1, workers=1, device=GPU).test(8))
    finally:
        gc.enable()
    assert [targets[0].is_pinned() for _, targets in shares] == [True, True]


def test_a_stopwatch_waits_for_the_gpu_only_when_it_is_read():
    stopwatch = Stopwatch(GPU)
    assert synchronisations(lambda: [stopwatch.mark() for _ in range(4)]) == 0
    assert [lap >= 0 for lap in stopwatch.laps()] == [True] * 3


@needs_the_mock
def test_the_planner_hands_back_the_memory_that_it_measured_with():
    x, y = batch(2**10)
    pipe = pipeline(classifier(1), 1, memory_budget=2**30, sample=(x, y), device=GPU)
    assert torch.cuda.memory_reserved() - torch.cuda.memory_allocated() < pipe.plan.predicted_bytes[0] / 10


def peaks_over_nccl(microbatches):
    pipe, size = pipeline(classifier(2), microbatches, device=device()), 2**8 if MOCK else 2**18
    x, y = (tensor.to(device()) for tensor in batch(size * microbatches))
    pipe.step(x, y)
    return peak_bytes(device(), lambda: pipe.step(x, y))


def held_by_nccl():
    from revpipe.distributed.mesh import Mesh
    from revpipe.distributed.transport import Transport
    from revpipe.layers.activation import Buffer

    transport = Transport(Mesh(1, torch.device("cuda", torch.cuda.current_device()), 60))
    transport.connect([(0, 1)])

    def three_messages():
        for _ in range(3):
            if dist.get_rank():
                transport.arrived(transport.receive([Buffer((1000,), torch.uint8)], 0))
            else:
                transport.wait(transport.send([torch.zeros(1000, dtype=torch.uint8, device=device())], 1))

    return peak_bytes(device(), three_messages)


@needs_the_mock
def test_a_freed_message_counts_until_nccl_is_done_with_it(ranks):
    assert ranks(2, "nccl").run(held_by_nccl) == [3000, 3000]


@needs_two
def test_memory_over_nccl_is_flat_in_microbatches(ranks):
    few, many = (ranks(2, "nccl").run(peaks_over_nccl, microbatches) for microbatches in (4, 16))
    assert many == pytest.approx(few, rel=0.1)


def planned_over_nccl(policy):
    x, y = (tensor.to(device()) for tensor in batch(2**11 if MOCK else 2**20))
    pipe = pipeline(classifier(2), 4, activations=policy, memory_budget=2**40, sample=(x, y), device=device())
    pipe.step(x, y)
    return peak_bytes(device(), lambda: pipe.step(x, y)) / pipe.plan.predicted_bytes[pipe.mesh.rank]


@needs_two
def test_the_planner_counts_the_messages_that_nccl_still_holds(ranks):
    """The count is an upper bound. It is loose for this narrow model, whose messages are most of its peak."""
    for share in ranks(2, "nccl").run(planned_over_nccl, "reverse"):
        assert 0.5 < share <= 1


def on_different_devices():
    with pytest.raises(ConfigError, match="ranks differ in use of NCCL"):
        pipeline(classifier(), device=device() if dist.get_rank() else "cpu")


@needs_two
def test_a_rank_without_its_gpu_is_refused_on_all_ranks(ranks):
    ranks(2, "nccl").run(on_different_devices)


def communicators_made():
    def stepped(schedule, **options):
        pipe = pipeline(classifier(), 4, schedule, device=device(), timeout=61, **options)
        pipe.step(*batch(8))
        assert_matches(pipe, reference(classifier(), *batch(8))[1], tolerance=2e-3)
        return pipe

    made = dist.mock_communicators
    del made[:]
    first, neighbours = stepped(("1f1b", 1)), sorted(made)
    stepped(("gpipe", 1))
    assert sorted(made) == neighbours
    broken = stepped(("interleaved", 2))
    ring = sorted(made)

    # A failure may leave messages behind, so the groups are not used again.
    with pytest.raises((RankError, RuntimeError)):
        broken.step(torch.zeros(8, 7), batch(8)[1])
    with pytest.raises(RankError, match="closed after an earlier failure"):
        first.step(*batch(8))
    stepped(("1f1b", 1))
    assert sorted(made) == sorted(ring + neighbours)
    return neighbours, ring


@needs_the_mock
def test_each_link_has_one_communicator_which_serves_every_pipeline_until_one_fails():
    pool = Ranks(3, "nccl")
    try:
        neighbours, ring = zip(*pool.run(communicators_made), strict=True)
    finally:
        pool.close()
    whole = (0, 1, 2)  # for the gradient's norm
    assert neighbours == ([(0, 1), whole], [(0, 1), whole, (1, 2)], [whole, (1, 2)])
    assert ring == ([(0, 1), whole, (0, 2)], [(0, 1), whole, (1, 2)], [whole, (0, 2), (1, 2)])


def test_old_garbage_does_not_hide_a_peak():
    def work():
        [[] for _ in range(10**5)]  # enough new objects to start the collector
        torch.empty(2**20, dtype=torch.uint8, device=GPU)

    peak_bytes(GPU, work)
    cycle = [torch.empty(2**21, dtype=torch.uint8, device=GPU)]
    cycle.append(cycle)
    del cycle
    assert peak_bytes(GPU, work) == 2**20
