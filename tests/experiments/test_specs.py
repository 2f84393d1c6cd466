"""A user's spec in the three experiments, against plain PyTorch."""

import doctest
import inspect
import json
import math
import random
import re
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import own_specs
from launching import ROOT, rows, run_here, summary
from revpipe import ConfigError
from revpipe.cli.main import main
from revpipe.errors import Stopped
from revpipe.experiments import sources, specs, weights
from revpipe.experiments.data.batches import Batches
from revpipe.experiments.data.pairs import Pairs
from revpipe.experiments.settings import Settings
from revpipe.models.spec import ModelSpec

SMALL = {"batch_size": 8, "num_microbatches": 2, "steps": 4}


def plain_tagger(seed):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed([0, seed])
    return own_specs.tagger()


def plain_logits(model, inputs):
    """The blocks as plain float modules."""
    x1 = x2 = model[0](inputs)
    for block in model[1]:
        x1, x2 = block(x1, x2)
    return model[2](torch.cat([x1, x2], -1))


def plain_losses(model, loss_of):
    """Four steps from a learning rate of 0.05, with no warm-up."""
    groups = [{"params": [p], "weight_decay": 0.05 * (p.dim() > 1)} for p in model.parameters()]
    optimizer, losses = torch.optim.AdamW(groups, 0.05), []
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4)
    for _ in range(4):
        (loss := loss_of()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step(), optimizer.zero_grad(), scheduler.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize(
    ("world", "mode", "factory"), [(1, "pp", "Tagger"), (3, "pp", "scored_by_accuracy"), (2, "dp", "Tagger")]
)
def test_training_on_padded_dicts_follows_a_plain_loop(ranks, tmp_path, world, mode, factory):
    settings = {**SMALL, "seed": 5, "lr": 0.05, "warmup": 0, "stream": "fp64", "par_mode": mode}
    ranks(world).run(run_here, out=tmp_path, model=f"own_specs:{factory}", **settings)

    model = plain_tagger(5)
    inputs, target = own_specs.padded(own_specs.sentences(8, 0))  # a batch is the whole data set
    losses = plain_losses(model, lambda: own_specs.token_loss(plain_logits(model, inputs), target))
    assert [row["loss"] for row in rows(tmp_path)] == pytest.approx(losses, rel=1e-4)

    inputs, target = own_specs.padded(own_specs.sentences(21, 1))
    logits, found = plain_logits(model, inputs), summary(tmp_path)
    assert found["test_loss"] == pytest.approx(own_specs.token_loss(logits, target).item(), rel=1e-4)
    if factory == "Tagger":
        assert found["test_perplexity"] == pytest.approx(math.exp(found["test_loss"]))
    else:
        right = (logits.argmax(-1) == target)[target != -100]
        assert found["test_accuracy"] == pytest.approx(right.double().mean().item())


def test_profiling_and_errors_take_dicts_and_see_the_swept_settings(ranks, tmp_path):
    options = {"model": "own_specs:Tagger", "batch_size": 8, "num_microbatches": 2, "depth": 5}
    for mode in ("store", "reverse"):
        profile = {"exp_mode": "profiling", "measure": "memory", "activations": mode}
        ranks(2).run(run_here, out=tmp_path / mode, **profile, **options)
    stored, reverse = (summary(tmp_path / mode)["peak_activation_bytes"] for mode in ("store", "reverse"))
    assert reverse[0] < stored[0]
    for stream in ("exact", "bf16"):
        ranks(3).run(run_here, out=tmp_path / stream, exp_mode="actv_err", stream=stream, **options)
    exact, rounded = summary(tmp_path / "exact"), summary(tmp_path / "bf16")
    assert exact["gradient_error"] == exact["activation_error"] == 0 < rounded["activation_error"]
    assert len(exact["layers"]) == 12
    record = json.loads((tmp_path / "bf16/run.json").read_text())["architecture"]
    assert (record["depth"], record["stream"], record["reversible"]) == (5, "bf16", True)


def stopping(**settings):
    with pytest.raises(Stopped):
        run_here(**settings)


def test_a_pretrained_llama_follows_a_plain_loop_and_logs_its_metrics(ranks, tmp_path):
    pytest.importorskip("transformers")
    import llama_specs

    (model := llama_specs.llama()).save_pretrained(tmp_path / "weights")
    options = {"model": "llama_specs:pretrained", "data_dir": tmp_path / "weights", "out": tmp_path / "run"}
    options |= {**SMALL, "lr": 0.05, "warmup": 0, "resume": True}
    ranks(3).run(stopping, stop_after=2, **options)
    ranks(2).run(run_here, **options)

    train, test = own_specs.sentences(8, 0), own_specs.sentences(21, 1)
    inputs, target = llama_specs.tokenised(train)
    losses = plain_losses(model, lambda: own_specs.token_loss(model(**inputs).logits, target))
    assert [row["loss"] for row in rows(tmp_path / "run")] == pytest.approx(losses, rel=1e-3)
    inputs, target = llama_specs.tokenised(test)
    expected = own_specs.token_loss(model(**inputs).logits, target).item()
    assert summary(tmp_path / "run")["test_loss"] == pytest.approx(expected, rel=1e-3)
    assert rows(tmp_path / "run")[0]["metric/length"] == pytest.approx(np.mean(list(map(len, train))))
    assert summary(tmp_path / "run")["test_metric/length"] == pytest.approx(np.mean(list(map(len, test))))

    model.save_pretrained(tmp_path / "weights")
    refused("weights or spec-files have changed", **options)


def test_a_reversible_llama_is_profiled_beside_its_twin_and_has_no_error(ranks, tmp_path):
    pytest.importorskip("transformers")
    options = {"model": "llama_specs:from_scratch", "batch_size": 8, "num_microbatches": 2}
    profile = {"exp_mode": "profiling", "measure": "memory", "depth": 6, **options}
    ranks(2).run(run_here, out=tmp_path / "twin", ordinary=True, activations="store", **profile)
    ranks(2).run(run_here, out=tmp_path / "ours", **profile)
    twin, ours = (summary(tmp_path / name)["peak_activation_bytes"][0] for name in ("twin", "ours"))
    assert ours < twin
    for stream in ("exact", "bf16"):
        ranks(2).run(run_here, out=tmp_path / stream, exp_mode="actv_err", stream=stream, **options)
    exact, rounded = summary(tmp_path / "exact"), summary(tmp_path / "bf16")
    assert exact["gradient_error"] == exact["activation_error"] == 0 < rounded["activation_error"]
    records = [json.loads((tmp_path / name / "run.json").read_text()) for name in ("twin", "exact")]
    assert [(r["architecture"]["depth"], r["architecture"]["reversible"]) for r in records] == [
        (6, False),
        (3, True),
    ]


def test_random_samples_agree_between_ranks_workers_and_a_resumed_run(ranks, tmp_path):
    options = {"model": "own_specs:noisy", **SMALL, "steps": 6}
    run_here(out=tmp_path / "whole", workers=1, **options)
    ranks(3).run(stopping, out=tmp_path / "parts", stop_after=3, **options)
    run_here(out=tmp_path / "parts", resume=True, **options)
    assert rows(tmp_path / "parts") == rows(tmp_path / "whole")


def test_a_tenth_is_held_out_and_never_trained_on():
    batches = Batches(Pairs([(number, number) for number in range(50)]), 45, 3)
    trained, held = (torch.cat(next(own)[1]).tolist() for own in (batches.training(range(1)), batches.test()))
    assert len(held) == 5
    assert sorted(trained + held) == list(range(50))


def test_any_change_to_a_tensor_data_set_changes_its_digest():
    points = torch.zeros(1000, 2)
    before = Pairs(torch.utils.data.TensorDataset(points, points)).digest
    points[3, 1] = 1
    assert Pairs(torch.utils.data.TensorDataset(points, points)).digest != before


def test_a_rank_whose_layers_are_all_frozen_trains_resumes_and_keeps_them(ranks, tmp_path):
    options = {"model": "own_specs:frozen_start", "out": tmp_path, **SMALL}
    ranks(2).run(stopping, stop_after=2, **options)
    ranks(2).run(run_here, resume=True, **options)
    torch.manual_seed(0)
    first, trained = own_specs.frozen_start().model().state_dict(), weights.read(tmp_path)[0]
    assert torch.equal(trained["0.weight"], first["0.weight"])
    assert not torch.equal(trained["1.weight"], first["1.weight"])


def test_a_spec_may_name_a_built_in_data_set(tmp_path):
    from sklearn.datasets import load_digits

    run_here(out=tmp_path, model="own_specs:on_digits", steps=20, lr=0.02)
    images, labels = (torch.tensor(array[::5]) for array in load_digits(return_X_y=True))
    trained = weights.read(tmp_path)[0]
    logits = F.linear((images.float() - 4.9) / 6, trained["1.weight"], trained["1.bias"])
    assert summary(tmp_path)["test_loss"] == pytest.approx(F.cross_entropy(logits, labels).item(), rel=1e-5)


def refused(message, **settings):
    with pytest.raises(ConfigError, match=message):
        run_here(**settings)


def test_bad_specs_are_refused_on_all_ranks(ranks, tmp_path):
    ranks(2).run(refused, "KeyError", model="own_specs:bad.raising", out=tmp_path)
    ranks(2).run(refused, "shares 0.weight", model="own_specs:bad.shared", exp_mode="profiling", out=tmp_path)
    options = {"model": "own_specs:breaking_later", "batch_size": 1000, "steps": 1, "out": tmp_path}
    ranks(2).run(refused, r"sample 7 .* ZeroDivisionError.*own_specs.py, line", **options)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A user's working directory. Calling it forgets its modules, as a new process would."""

    def forget():
        specs._imported.cache_clear()
        for name in [name for name in sys.modules if name.startswith(("Mine", "helper"))]:
            del sys.modules[name]

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield forget
    forget()


SPEC = """
import json, own_specs
from torch import nn
from .parts import activation

def make():
    slope = json.load(open("sizes.json"))
    return own_specs.small(model=lambda: nn.Sequential(nn.Linear(3, 4), activation(slope), nn.Linear(4, 1)))
"""


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("Mine/spec.py", SPEC.replace("(slope)", "(2 * slope)"), "spec's file, or one that it imports"),
        ("helper.py", "from torch.nn import ELU as activation", "spec's file, or one that it imports"),
        ("sizes.json", "0.2", "spec-files have changed"),
    ],
)
def test_a_run_of_another_model_is_never_resumed(project, tmp_path, file, text, message):
    (tmp_path / "Mine").mkdir()
    files = {
        "Mine/spec.py": SPEC,
        "Mine/parts.py": "from helper import activation",
        "helper.py": "from torch.nn import LeakyReLU as activation",
        "sizes.json": "0.1",
    }
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    options = {"model": "Mine/spec.py:make", "spec_files": "sizes.json", "resume": True, **SMALL}
    stopping(out="run", stop_after=1, **options)
    (tmp_path / "Mine/spec.py").write_bytes(SPEC.replace("\n", "\r\n").encode())  # the same model
    project()
    stopping(out="run", stop_after=2, **options)

    (tmp_path / file).write_text(text)
    project()
    refused(message, out="run", **options)
    run_here(out="run", overwrite=True, **options)
    run_here(out="fresh", **options)
    assert rows("run") == rows("fresh")
    assert rows("run")[0] != rows("run/superseded")[0]


def test_only_the_users_own_files_stand_behind_a_spec():
    assert set(sources.modules("own_specs:noisy")) == {"own_specs"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--model=nowhere.spec:make", "module nowhere.spec is not in"),
        ("--model=mine:make", "case-sensitive, and there is Mine.py"),
        ("--model=Mine:make", "importing Mine raised ZeroDivisionError: division by zero ("),
        ("--model=Mine_typo:make", "raised SyntaxError"),
        ("--model=Mine_needs:make", "No module named 'not_installed'"),
        ("--model=Mine_script:make", "raised SystemExit"),
        ("--model=random:make", "already has another module called random"),
        ("--model=Mine", "package.module:factory"),
        ("--model=/some/file.py:make", "is not package.module:factory"),
        ("--model=own_specs:", "is not package.module:factory"),
        ("--model=own_specs:tager", "has no 'tager'; did you mean 'tagger'"),
        ("--model=own_specs:bad.number", "is a int; it must return a revpipe.models.ModelSpec"),
        ("--model=own_specs:bad.a_module", "returned a Linear"),
        ("--model=own_specs:bad.raising", "raised KeyError: 'width' ("),
        ("--model=own_specs:bad.misspelt", "unexpected keyword argument 'loss'"),
        ("--model=own_specs:bad.an_instance", "pass model=lambda: Linear(...)"),
        ("--model=own_specs:bad.no_module", "not an nn.Module"),
        ("--model=own_specs:bad.empty", "data is empty"),
        ("--model=own_specs:bad.no_data", "names no data"),
        ("--model=own_specs:bad.a_loader", "map-style data set"),
        ("--model=own_specs:bad.no_pairs", "is a dict, not a pair"),
        ("--model=own_specs:bad.strings", "hold no tensors"),
        ("--model=own_specs:bad.own_generator", "another sample each time"),
        ("--model=own_specs:noisy --depth=3", "--depth=3 would have no effect"),
        ("--model=own_specs:noisy --dataset=digits", "--dataset=digits would have no effect"),
        ("--model=own_specs:noisy --spec-files=gone.json", "gone.json does not exist"),
        ("--model=own_specs:noisy --exp-mode=actv_err", "needs a reversible model"),
        ("--model=own_specs:noisy --exp-mode=profiling --engine=torch", "only built-in models"),
    ],
)
def test_a_bad_spec_gives_one_line_and_no_folder(project, tmp_path, capsys, arguments, message):
    files = {"Mine": "1 / 0", "Mine_typo": "def (", "Mine_needs": "import not_installed", "random": ""}
    for name, content in {**files, "Mine_script": "raise SystemExit(3)"}.items():
        (tmp_path / f"{name}.py").write_text(content)
    with pytest.raises(SystemExit) as stop:
        main(arguments.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert (stop.value.code, message in line) == (2, True), line
    assert not (tmp_path / "runs").exists()


def test_the_example_learns_and_the_planner_takes_it(project, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    sizes = {"model": "examples.own_spec:sorter", "context": 3, "depth": 1, "width": 32}
    run_here(out=tmp_path, steps=100, lr=0.02, num_microbatches=1, eval_samples=200, **sizes)
    assert summary(tmp_path)["test_accuracy"] > 0.8
    capsys.readouterr()
    main(["plan", "--ranks=2", "--json", *(f"--{key}={value}" for key, value in sizes.items())])
    assert json.loads(capsys.readouterr().out)["bounds"][-1] == 4


def test_the_spec_documents_its_arguments_and_its_example_runs():
    text, names = inspect.getdoc(ModelSpec), {"ModelSpec": ModelSpec, "torch": torch, "nn": torch.nn}
    arguments = text.partition("Args:")[2].partition("Raises:")[0]
    assert re.findall(r"^    (\w+):", arguments, re.M) == list(inspect.signature(ModelSpec).parameters)
    example = doctest.DocTestParser().get_doctest(text, names, "ModelSpec", "", 0)
    assert not doctest.DocTestRunner().run(example, clear_globs=False).failed
    assert len(example.globs["factory"](Settings()).data) == 100
