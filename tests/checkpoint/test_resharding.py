"""Models on the meta device, and checkpoints that do not depend on the cut."""

import enum
import hashlib
import json
import pickle

import pytest
import safetensors.torch
import torch
from torch import nn

from reference import (
    SCHEDULES,
    assert_matches,
    assert_same_bits,
    batch,
    classifier,
    pipeline,
    plain_forward,
    reference,
)
from revpipe import ChunkedCrossEntropy, ConfigError, load_checkpoint, models, save_checkpoint
from revpipe.checkpoint.load import read_model
from revpipe.cli.main import main

ARCH = models.architecture("revgpt-tiny", width=8, heads=2, dropout=0.1, drop_path=0.1)
TOKENS = torch.randint(13, (6, 5), generator=torch.Generator().manual_seed(0))


def start(schedule, seed=0, arch=ARCH):
    torch.manual_seed(seed)
    with torch.device("meta"):
        model = models.build(arch, (5,), 13)
    pipe = pipeline(model, 3, schedule, ChunkedCrossEntropy())
    optimizer = torch.optim.AdamW(pipe.parameters(), 0.01)
    return model, pipe, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)


def train(pipe, optimizer, scheduler, steps):
    losses = []
    for _ in range(steps):
        losses.append(pipe.step(TOKENS, TOKENS.roll(1)).item())
        pipe.clip_grad_norm_(0.5)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return losses


def whole(pipe):
    merged = {}
    for part in pipe.mesh.gather(pipe.state_dict()):
        merged |= part
    return merged


def initial_weights(schedule):
    model, pipe, *_ = start(schedule)
    assert {id(p) for p in model.parameters() if not p.is_meta} == set(map(id, pipe.parameters()))
    return whole(pipe)


def test_a_rank_allocates_only_its_layers_and_weights_do_not_depend_on_the_cut(ranks):
    expected = initial_weights(("1f1b", 1))
    assert_same_bits(ranks(3).run(initial_weights, ("interleaved", 2))[0], expected)


def tied_gradient(schedule):
    arch = models.architecture("revgpt-tiny", width=8, heads=2)
    pipe, plain = start(schedule, arch=arch)[1], models.build(arch, (5,), 13)
    plain.load_state_dict(whole(pipe))
    pipe.step(TOKENS, TOKENS)
    assert_matches(pipe, reference(plain, TOKENS, TOKENS, ChunkedCrossEntropy())[1])


def saving(schedule, path):
    _, pipe, optimizer, scheduler = start(schedule)
    train(pipe, optimizer, scheduler, 2)
    save_checkpoint(path, pipe, optimizer, scheduler=scheduler, extra={"batch": 2})
    weights, logits, draw = whole(pipe), pipe.predict(TOKENS), torch.rand(1)
    assert torch.equal(weights["embedding.tokens.weight"], weights["head.logits.weight"])
    logits = next(found for found in pipe.mesh.gather(logits) if found is not None)
    return logits, draw, train(pipe, optimizer, scheduler, 2)


def resuming(schedule, path):
    _, pipe, optimizer, scheduler = start(schedule, seed=99)
    assert load_checkpoint(path, pipe, optimizer, scheduler=scheduler) == {"batch": 2}
    return torch.rand(1), train(pipe, optimizer, scheduler, 2)


@pytest.mark.parametrize("schedule", SCHEDULES, ids=lambda schedule: schedule[0])
def test_tied_weights_train_save_and_reshard(ranks, schedule, tmp_path):
    ranks(2).run(tied_gradient, schedule)
    logits, draw, losses = ranks(4).run(saving, schedule, tmp_path / "saved")[0]
    assert ranks(2).run(resuming, schedule, tmp_path / "saved") == [(draw, losses)] * 2

    main(["export", str(tmp_path / "saved"), str(tmp_path / "model.safetensors")])
    plain = models.build(ARCH, (5,), 13).eval()
    plain.load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"))
    torch.testing.assert_close(plain(TOKENS), logits)
    torch.testing.assert_close(plain_forward(plain, TOKENS), logits, rtol=1e-3, atol=1e-3)


def test_a_meta_tensor_that_nothing_initialises_is_named():
    with torch.device("meta"):
        model = classifier()
        model[0].gain = nn.Parameter(torch.ones(3))
    with pytest.raises(ConfigError, match=r"0\.gain is on the meta device"):
        pipeline(model)


@pytest.fixture
def saved(tmp_path):
    pipe = pipeline(classifier())
    save_checkpoint(tmp_path / "saved", pipe)
    return tmp_path / "saved", pipe


def test_another_optimizers_state_is_refused(tmp_path):
    pipe = pipeline(classifier())
    save_checkpoint(tmp_path / "saved", pipe, torch.optim.SGD(pipe.parameters()))
    with pytest.raises(ConfigError, match="state of SGD, not of AdamW"):
        load_checkpoint(tmp_path / "saved", pipe, torch.optim.AdamW(pipe.parameters()))


def saved_apart(folder):
    pipe = pipeline(classifier())
    with pytest.raises(ConfigError, match="not on a file system that all ranks share"):
        save_checkpoint(folder / str(pipe.mesh.rank) / "saved", pipe)


def test_a_save_to_each_nodes_own_disk_is_refused(ranks, tmp_path):
    ranks(2).run(saved_apart, tmp_path)
    assert not list(tmp_path.rglob("saved"))


def test_an_index_from_a_python_that_pickles_enums_by_name_loads(tmp_path, monkeypatch):
    monkeypatch.setattr(enum.Enum, "__reduce_ex__", lambda self, _: (getattr, (type(self), self.name)))
    pipe = pipeline(classifier())
    save_checkpoint(tmp_path / "saved", pipe, extra=7)
    assert b"getattr" in (tmp_path / "saved/.metadata").read_bytes()
    assert load_checkpoint(tmp_path / "saved", pipe) == 7


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("name", [".metadata", "rank-0.pt"])
def test_loading_runs_no_code(saved, tmp_path, name):
    path, pipe = saved
    if name == "rank-0.pt":
        torch.save(Trap(tmp_path / "sprung"), path / name)
    else:
        (path / name).write_bytes(pickle.dumps(Trap(tmp_path / "sprung")))
    manifest = json.loads((path / "checkpoint.json").read_text())
    manifest["sha256"][name] = hashlib.sha256((path / name).read_bytes()).hexdigest()
    (path / "checkpoint.json").write_text(json.dumps(manifest))
    with pytest.raises(ConfigError, match="not data"):
        load_checkpoint(path, pipe)
    assert not (tmp_path / "sprung").exists()


def test_a_cut_file_and_another_model_are_named(saved):
    path, pipe = saved
    for blocks, message in ((5, r"blocks\.4.* lacks it"), (3, r"blocks\.3.* this one lacks")):
        with pytest.raises(ConfigError, match=message):
            load_checkpoint(path, pipeline(classifier(blocks)))
    file = next(path.glob("*.distcp"))
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(ConfigError, match=f"{file.name} is missing, damaged or cut short"):
        load_checkpoint(path, pipe)


def test_a_failed_save_leaves_the_earlier_checkpoint_and_other_folders_alone(saved, tmp_path):
    path, pipe = saved
    before = read_model(path)
    pipe.step(*batch(4))
    torch.optim.SGD(pipe.parameters(), 1.0).step()
    with pytest.raises(ConfigError, match=r"cannot save extra: .* only tensors"):
        save_checkpoint(path, pipe, extra=Trap(tmp_path / "sprung"))
    with pytest.raises(ConfigError, match="is not a checkpoint"):
        save_checkpoint(tmp_path, pipe)
    assert_same_bits(read_model(path), before)
    assert [entry.name for entry in tmp_path.iterdir()] == ["saved"]
