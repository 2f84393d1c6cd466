"""A checkpoint holds all that each rank passed, and touches nothing else."""

import copy
import json
import pickle
import warnings
from collections import defaultdict, deque

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, OneCycleLR
from torch.optim.swa_utils import AveragedModel

import parts
from launching import TINY, rows, run_here
from reference import WIDTH, assert_same_bits, batch, classifier, pipeline
from revpipe import ConfigError, RevpipeWarning, load_checkpoint, save_checkpoint
from revpipe.checkpoint.load import read_model
from revpipe.cli.main import main
from revpipe.errors import Stopped
from revpipe.experiments import weights
from revpipe.experiments.folder import checkpoints, discard


class Loader:
    """It has a place in the data, and state that NumPy made."""

    def __init__(self, place=0):
        self.place, self.random = place, np.random.RandomState(place)

    def state_dict(self):
        return {"place": np.int64(self.place), "random": self.random.get_state()}

    def load_state_dict(self, state):
        self.place = int(state["place"])
        self.random.set_state(state["random"])


def start(partition, by_rank=False, seed=0):
    model = classifier(seed=seed)
    pipe, rank = pipeline(model, partition=partition), dist.get_rank() * by_rank
    matrices, vectors = ([p for p in pipe.parameters() if p.dim() == dims] for dims in (2, 1))
    optimizer, second = torch.optim.Adam(matrices, 0.1 if rank else 0.001), torch.optim.SGD(vectors, 0.1)
    objects = {
        "optimizer": optimizer,
        "second": second,
        "scheduler": LambdaLR(optimizer, lambda step: 0.9**step),
        "cycle": OneCycleLR(second, 0.1, 10),
        "ema": AveragedModel(model),
        "loader": Loader(seed + rank),
    }
    return model, pipe, objects


def train(model, pipe, objects, steps):
    record = []
    for _ in range(steps):
        record.append(pipe.step(*batch(8, pipe.steps)).item())
        objects["loader"].random.rand()
        for name in ("optimizer", "second", "scheduler", "cycle"):
            objects[name].step()
        pipe.zero_grad()
        objects["ema"].update_parameters(model)
    averaged = {name: objects["ema"].module.get_parameter(name) for name, _ in pipe.named_parameters()}
    whole = {name: tensor for part in pipe.mesh.gather(averaged) for name, tensor in part.items()}
    return record, objects["loader"].random.rand(), whole


def resumed(path, by_rank, partition):
    model, pipe, objects = start([5, 5], by_rank)
    train(model, pipe, objects, 2)
    with warnings.catch_warnings(action="error", category=RevpipeWarning):
        save_checkpoint(path, pipe, **objects, extra={"rank": dist.get_rank() * by_rank})
    expected = train(model, pipe, objects, 2)
    model, pipe, objects = start(partition, seed=7)
    assert load_checkpoint(path, pipe, **objects) == {"rank": dist.get_rank() * by_rank}
    found = train(model, pipe, objects, 2)
    assert found[:2] == expected[:2]
    assert_same_bits(found[2], expected[2])


@pytest.mark.parametrize(("by_rank", "partition"), [(True, [5, 5]), (False, [2, 8])])
def test_every_ranks_objects_come_back(ranks, tmp_path, by_rank, partition):
    ranks(2).run(resumed, tmp_path / "saved", by_rank, partition)


def refused_on_another_cut(path):
    _, pipe, objects = start([5, 5], by_rank=True)
    save_checkpoint(path, pipe, **objects)
    _, pipe, objects = start([2, 8], seed=7)
    before = copy.deepcopy(pipe.state_dict())
    for name, message in (
        ("optimizer", r"lr 0\.001 for .* and 0\.1 for .* in one group here"),
        ("scheduler", r"different scheduler\['base_lrs'\].*the cut that saved it"),
        ("loader", r"different loader\['place'\]"),
    ):
        with pytest.raises(ConfigError, match=message):
            load_checkpoint(path, pipe, **{name: objects[name]})
    assert_same_bits(pipe.state_dict(), before)


def test_what_has_no_parameters_name_is_refused_on_another_cut(ranks, tmp_path):
    ranks(2).run(refused_on_another_cut, tmp_path / "saved")


def head_only(path):
    losses = []
    for resumes in (False, True):
        model = classifier(seed=int(resumes)).requires_grad_(False)
        pipe, outside = pipeline(model), nn.Parameter(torch.ones(()))
        optimizer = (
            torch.optim.Adam([*model[2].requires_grad_().parameters(), outside]) if pipe.is_last else None
        )
        if resumes:
            load_checkpoint(path, pipe, optimizer)
        for step in range(2 * resumes, 5):
            losses.append(pipe.step(*batch(8)).item())
            if optimizer:
                outside.grad = torch.tensor(losses[-1])
                optimizer.step(), optimizer.zero_grad()
            if step == 1:
                save_checkpoint(path, pipe, optimizer)
        losses.append(optimizer and optimizer.state[outside]["exp_avg"].item())
    assert losses[2:6] == losses[6:]


def test_a_rank_may_have_no_optimizer_and_an_optimizer_other_parameters(ranks, tmp_path):
    ranks(2).run(head_only, tmp_path / "saved")


def test_groups_with_different_options_are_not_loaded_into_one(tmp_path):
    pipe = pipeline(model := classifier())
    groups = [{"params": model[:2].parameters(), "lr": 1e-5}, {"params": model[2].parameters(), "lr": 1e-2}]
    save_checkpoint(tmp_path / "saved", pipe, torch.optim.AdamW(groups))
    with pytest.raises(ConfigError, match=r"lr 1e-05 for 0\.weight and 0\.01 for 2\.weight"):
        load_checkpoint(tmp_path / "saved", pipe, torch.optim.AdamW(pipe.parameters()))


class Resizing(parts.Part):
    """It saves its table under another name, and takes one of any length."""

    def __init__(self, length):
        super().__init__()
        self.register_buffer("table", torch.rand(length))
        self.register_state_dict_post_hook(rename)

    def _load_from_state_dict(self, state, prefix, *rest):
        self.table = state[f"{prefix}table"] = state.pop(f"{prefix}renamed")
        super()._load_from_state_dict(state, prefix, *rest)


def rename(module, state, prefix, metadata):
    state[f"{prefix}renamed"] = state.pop(f"{prefix}table")


def with_logic(seed):
    torch.manual_seed(seed)
    layers = [
        nn.Linear(6, WIDTH),
        parts.ExtraState(),
        Resizing(3 + seed),
        nn.utils.spectral_norm(parts.Part()),
    ]
    model = nn.Sequential(*layers)
    model.register_buffer("seen", torch.tensor(seed))
    model[1].calls = seed
    return model


def own_logic(path):
    expected = copy.deepcopy(with_logic(1).state_dict())
    save_checkpoint(path, pipeline(with_logic(1), partition=[1, 3]))
    load_checkpoint(path, pipe := pipeline(with_logic(2), partition=[3, 1]))
    whole = pipe.full_state_dict()
    assert (whole is None) == (dist.get_rank() > 0)
    for state in filter(None, (whole, read_model(path))):
        assert state.pop("1._extra_state") == expected["1._extra_state"]
        assert_same_bits(state, {key: value for key, value in expected.items() if torch.is_tensor(value)})


def test_modules_are_saved_and_loaded_by_their_own_logic(ranks, tmp_path, capsys):
    ranks(2).run(own_logic, tmp_path / "saved")
    main(["export", str(tmp_path / "saved")])
    assert "1 entries are left out, such as 1._extra_state" in capsys.readouterr().err


class Box:
    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def by_position(path):
    pipe = pipeline(model := classifier())
    for shadow in ([], [p.detach() for p in pipe.parameters()]):
        with pytest.raises(ConfigError, match=r"ema\['shadow'\] is a list .* key it by parameter name"):
            load_checkpoint(path, pipe, ema=Box(shadow=shadow))
    whole, log = Box(shadow=[torch.zeros_like(p) for p in model.parameters()]), Box(losses=[])
    load_checkpoint(path, pipe, torch.optim.Adagrad(model.parameters()), ema=whole, log=log)
    torch.testing.assert_close(whole.state["shadow"], list(classifier(seed=1).parameters()))
    assert log.state == {"losses": [3.0, 2.0]}
    save_checkpoint(path, pipe, torch.optim.Adagrad(model.parameters(), initial_accumulator_value=3))
    optimizer = torch.optim.Adagrad((model := classifier()).parameters())
    load_checkpoint(path, pipe := pipeline(model, partition=[2, 8]), optimizer)
    assert {optimizer.state[p]["sum"].mean().item() for p in pipe.parameters()} == {3}


@pytest.mark.parametrize("container", [deque([2.0], 4), defaultdict(list, {1: [5]})])
def test_state_that_torch_would_not_load_is_refused_when_it_is_saved(tmp_path, container):
    with pytest.raises(ConfigError, match=r"cannot save log: .* lists, sets, plain dicts"):
        save_checkpoint(tmp_path / "saved", pipeline(classifier()), log=Box(recent=container))
    assert not list(tmp_path.iterdir())


def test_a_list_in_the_order_of_another_ranks_parameters_is_refused(ranks, tmp_path):
    pipe = pipeline(classifier(seed=1))
    log = Box(losses=[3.0, 2.0])
    ema = Box(shadow=[p.detach() for p in pipe.parameters()])
    save_checkpoint(tmp_path / "saved", pipe, torch.optim.Adagrad(pipe.parameters()), ema=ema, log=log)
    ranks(2).run(by_position, tmp_path / "saved")


def own_buffers(path):
    pipe, table = pipeline(model := with_logic(1), data_parallel=2), torch.arange(2.0 + dist.get_rank())
    model[2].table = table.clone()
    save_checkpoint(path, pipe)
    load_checkpoint(path, pipeline(model := with_logic(5), data_parallel=2))
    assert model[2].table.equal(table)


def test_each_replica_gets_its_own_buffers_back(ranks, tmp_path):
    ranks(2).run(own_buffers, tmp_path / "saved")


class Counted(nn.Sequential):
    epoch = 0

    def state_dict(self, *args, **kwargs):
        state = {f"net.{key}": value for key, value in super().state_dict(*args, **kwargs).items()}
        return {**state, "epoch": torch.tensor(self.epoch)}

    def load_state_dict(self, state):
        self.epoch = int(state.pop("epoch"))
        return super().load_state_dict({key.removeprefix("net."): value for key, value in state.items()})


def root_logic(path):
    (saved := Counted(*classifier(seed=1))).epoch = 7
    expected = copy.deepcopy(saved.state_dict())
    save_checkpoint(path, pipeline(saved))
    load_checkpoint(path, pipe := pipeline(model := Counted(*classifier()), partition=[2, 8]))
    assert model.epoch == 7
    assert_same_bits(pipe.mesh.gather(pipe.full_state_dict())[0], expected)


def test_the_sequentials_own_state_dict_methods_are_used(ranks, tmp_path):
    ranks(2).run(root_logic, tmp_path / "saved")


def refused_half_way(path):
    pipe = pipeline(model := with_logic(1), partition=[1, 3])
    save_checkpoint(path, pipe, torch.optim.SGD(pipe.parameters(), 0.5), box=Box(n=1))
    (model := with_logic(2))[2].register_buffer("more", torch.ones(1))
    pipe, box = pipeline(model, partition=[1, 3]), Box(n=2)
    optimizer, before = torch.optim.SGD(pipe.parameters(), 0.1), copy.deepcopy(pipe.state_dict())
    with pytest.raises(ConfigError, match=r"another model.*more"):
        load_checkpoint(path, pipe, optimizer, box=box)
    after = pipe.state_dict()
    assert after.pop("1._extra_state", None) == before.pop("1._extra_state", None)
    assert_same_bits(after, before)
    assert (box.state, optimizer.param_groups[0]["lr"]) == ({"n": 2}, 0.1)


def test_a_load_that_is_refused_half_way_is_undone(ranks, tmp_path):
    ranks(2).run(refused_half_way, tmp_path / "saved")


def not_together(folder):
    pipe = pipeline(classifier())
    with pytest.raises(ConfigError, match="rank 0 called full_state_dict and rank 1 did not"):
        pipe.step(*batch(8)) if dist.get_rank() else pipe.full_state_dict()
    with pytest.raises(ConfigError, match="their paths differ"):
        save_checkpoint(folder / f"rank{dist.get_rank()}", pipeline(classifier()))


def test_ranks_that_make_different_calls_are_told(ranks, tmp_path, monkeypatch):
    ranks(2).run(not_together, tmp_path)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match="working directory"):
        save_checkpoint(".", pipeline(classifier()))
    assert not list(tmp_path.iterdir())


def half_stale():
    model, twin = classifier(), classifier()
    pipe = pipeline(model)
    with warnings.catch_warnings(action="error"):
        model.state_dict()
    twin(batch(8)[0]).log_softmax(1)[range(8), batch(8)[1]].mean().neg().backward()
    pipe.step(*batch(8))
    for owner in (pipe, twin):
        torch.optim.SGD(owner.parameters(), 0.1).step()
    for take in (nn.Module.state_dict, lambda model: model[1].state_dict(), pickle.dumps):
        with pytest.raises(ConfigError, match=r"pipe\.full_state_dict\(\)"):
            take(model)
    whole = pipe.mesh.gather(pipe.full_state_dict())[0]
    assert list(whole) == list(twin.state_dict())
    torch.testing.assert_close(whole, twin.state_dict(), rtol=1e-4, atol=1e-4)
    with warnings.catch_warnings(action="error"):
        model.load_state_dict(whole)
        pickle.loads(pickle.dumps(model)).state_dict()
    pipe.step(*batch(8))
    with pytest.raises(ConfigError, match="in an earlier Pipeline"):
        pipeline(model, data_parallel=2)


def test_taking_the_state_of_a_half_trained_model_is_refused_and_the_whole_can_be_had(ranks):
    ranks(2).run(half_stale)


def files_in(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("manifest", ['{"epoch": 3}', '{"format_version": 1}', "not JSON"])
def test_a_folder_with_the_users_own_checkpoint_json_is_left_alone(tmp_path, manifest):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/a.txt").write_text("mine")
    (tmp_path / "checkpoint.json").write_text(manifest)
    before = files_in(tmp_path)
    with pytest.raises(ConfigError, match="is not a checkpoint"):
        save_checkpoint(tmp_path, pipeline(classifier()))
    assert files_in(tmp_path) == before


def test_a_save_through_a_link_keeps_the_link_and_all_that_it_did_not_write(tmp_path):
    link, target = tmp_path / "link", tmp_path / "disk/saved"
    target.mkdir(parents=True)
    link.symlink_to(target)
    save_checkpoint(link, pipeline(classifier()))
    main(["export", str(link)])
    (target / "notes").mkdir()
    (target / "notes/a.txt").write_text("mine")
    mine = {
        name: content
        for name, content in files_in(target).items()
        if "notes" in name or "safetensors" in name
    }
    save_checkpoint(link, pipeline(classifier(seed=1)))
    assert link.is_symlink() and len(mine) == 2 and mine.items() <= files_in(target).items()
    assert_same_bits(read_model(link), classifier(seed=1).state_dict())

    target.rename(
        target.with_name(".saved.replaced")
    )  # as a save leaves it that is killed between its renames
    assert_same_bits(read_model(link), classifier(seed=1).state_dict())
    (target.with_name(".saved.replaced") / "checkpoint.json").write_text('{"format_version": 2}')
    with pytest.raises(ConfigError, match="does not list the checkpoint's files"):
        read_model(link)
    save_checkpoint(link, pipeline(classifier(seed=2)))
    assert_same_bits(read_model(link), classifier(seed=2).state_dict())
    assert mine.items() <= files_in(target).items() and (target / "set-aside-1/rank-0.pt").exists()
    assert [entry.name for entry in target.parent.iterdir()] == ["saved"]


RUN = {**TINY, "steps": 8, "resume": True}


def stopped(out, step, **settings):
    with pytest.raises(Stopped):
        run_here(out=out, stop_after=step, **RUN, **settings)


@pytest.mark.parametrize("damage", ["no manifest", "no digests", "cut"])
def test_a_run_goes_on_past_a_broken_checkpoint_and_keeps_a_good_one(tmp_path, damage):
    run_here(out=tmp_path / "whole", **RUN)
    stopped(out := tmp_path / "run", 4, checkpoint_every=2)
    newest = checkpoints(out)[4]
    if damage == "no manifest":
        (newest / "checkpoint.json").unlink()
    else:
        (newest / ("checkpoint.json" if damage == "no digests" else "rank-0.pt")).write_text(
            '{"format_version": 1}'
        )
    stopped(out, 3)
    stopped(out, 5, checkpoint_every=5)
    assert {3, 5} <= checkpoints(out).keys()
    (checkpoints(out)[5] / "rank-0.pt").write_text("")
    (checkpoints(out)[3] / "notes.txt").write_text("mine")
    run_here(out=out, checkpoint_every=2, **RUN)
    assert rows(out) == rows(tmp_path / "whole")
    assert list(checkpoints(out)) == [6, 8]
    assert (out / "checkpoints/step-00000003/notes.txt").exists()


def test_a_resumed_run_keeps_its_own_settings_and_an_export_moves_with_its_run(tmp_path):
    stopped(tmp_path, 3, checkpoint_every=1, keep_checkpoints=6)
    stopped(tmp_path, 4)
    run_here(out=tmp_path, **RUN)
    assert list(checkpoints(tmp_path)) == [3, 4, 5, 6, 7, 8]
    assert json.loads((tmp_path / "run.json").read_text())["settings"]["keep_checkpoints"] == 6
    main(["export", str(tmp_path)])
    (tmp_path / "mine.safetensors").write_text("not an export")
    run_here(out=tmp_path, overwrite=True, steps=1, **TINY)
    assert [file.relative_to(tmp_path).as_posix() for file in sorted(tmp_path.rglob("*.safetensors"))] == [
        "mine.safetensors",
        "superseded/model.safetensors",
    ]


def test_pruning_and_starting_again_spare_the_users_files(tmp_path):
    stopped(out := tmp_path / "run", 2, checkpoint_every=1)
    (first := checkpoints(out)[1]).rename(tmp_path / "archive")
    first.symlink_to(tmp_path / "archive")
    stopped(out, 4)
    (checkpoints(out)[4] / "rank-0.pt").write_text("")
    main(["export", str(checkpoints(out)[3]), str(out / "model.safetensors")])
    assert_same_bits(weights.read(out / "model.safetensors")[0], read_model(checkpoints(out)[3]))
    run_here(out=tmp_path / "errors", exp_mode="actv_err", weights=out, **TINY)
    assert [row["step"] for row in rows(tmp_path / "errors")] == [0, 1, 3]

    for folder in (out, tmp_path / "errors"):
        (folder / "traces").mkdir()
        (folder / "traces/analysis.ipynb").write_text("mine")
        for _ in range(2):
            run_here(out=folder, overwrite=True, steps=1, **TINY)
        assert [file.read_text() for file in folder.rglob("*.ipynb")] == ["mine"]
    assert list(files_in(out / "superseded-1")) == ["traces/analysis.ipynb"]
    assert read_model(tmp_path / "archive").keys() == read_model(checkpoints(out)[1]).keys()


def test_discarding_a_run_deletes_nothing_behind_a_link(tmp_path):
    save_checkpoint(tmp_path / "disk/step-00000001", pipeline(classifier()))
    (tmp_path / "run").mkdir()
    (tmp_path / "run/checkpoints").symlink_to(tmp_path / "disk")
    before = files_in(tmp_path / "disk")
    discard(tmp_path / "run")
    assert files_in(tmp_path / "disk") == before
