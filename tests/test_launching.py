"""`revpipe.launch`, from a function, a plain script and a notebook."""

import os
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch.distributed as dist

import revpipe
from launching import environment
from reference import classifier, pipeline
from revpipe import ConfigError, RankError

CELL = """
from dataclasses import dataclass
import torch, revpipe
from torch import nn

@dataclass
class State:
    x: torch.Tensor

class Block(nn.Linear):
    def forward(self, state):
        return State(super().forward(state.x).tanh())

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.ModuleList(Block(4, 4) for _ in range(4)), nn.Linear(4, 1)

    def forward(self, x):
        state = State(x)
        for block in self.blocks:
            state = block(state)
        return self.head(state.x)

model, x, y = Model(), torch.randn(6, 4), torch.randn(6, 1)

def train():
    pipe = revpipe.Pipeline(model, loss_fn=nn.MSELoss(), num_microbatches=2)
    print("rank", torch.distributed.get_rank(), "has the head:", "head.bias" in dict(pipe.named_parameters()))
    return pipe.step(x, y)

print("once")
torch.testing.assert_close(revpipe.launch(train, 2), nn.MSELoss()(model(x), y))
"""


def assert_printed(text):
    assert text.count("once") == 1
    assert "has the head: False" in text  # so the source of forward was found
    assert "has the head: True" in text


def test_a_script_needs_no_guard_and_keeps_its_own_model(tmp_path):
    (script := tmp_path / "script.py").write_text(CELL)
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, env=environment())
    assert done.returncode == 0, done.stderr
    assert_printed(done.stdout)


@pytest.mark.slow
def test_a_notebook_shows_what_its_ranks_print(tmp_path):
    import nbclient
    import nbformat

    cells = [nbformat.v4.new_code_cell(text) for text in (CELL, "import time; time.sleep(1)")]
    variables = {key: value for key, value in environment().items() if key != "PYTEST_CURRENT_TEST"}
    notebook = nbclient.NotebookClient(nbformat.v4.new_notebook(cells=cells)).execute(
        env=variables, cwd=tmp_path
    )
    assert_printed("".join(output.get("text", "") for cell in notebook.cells for output in cell.outputs))


def test_a_ranks_error_is_raised_with_its_traceback_and_ends_the_others():
    def failing():
        if dist.get_rank() == 1:
            return {}["missing"]
        time.sleep(500)

    with pytest.raises(KeyError, match="missing") as caught:
        revpipe.launch(failing, 2)
    assert "on rank 1" in str(caught.value.__cause__) and "in failing" in str(caught.value.__cause__)
    assert not [child for child in psutil.Process().children() if "revpipe.launching" in child.cmdline()]


@pytest.mark.slow
def test_a_rank_may_exit_early_with_status_0():
    assert revpipe.launch(lambda: sys.exit(0) if dist.get_rank() else time.sleep(1) or "done", 2) == "done"


@pytest.mark.slow
def test_a_rank_that_dies_is_named():
    with pytest.raises(RankError, match="rank 1 ended with status 3"):
        revpipe.launch(lambda: os._exit(3) if dist.get_rank() else time.sleep(500), 2)


@pytest.mark.slow
def test_the_ranks_end_when_the_caller_is_killed():
    script = "import revpipe, time; revpipe.launch(lambda: [print('here'), time.sleep(500)], 2)"
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as caller:
        caller.stdout.readline()
        assert len(psutil.Process(caller.pid).children()) == 2
        caller.kill()
        caller.communicate(timeout=60)  # it returns when no rank holds the pipe any more


def test_bad_arguments_are_refused_before_any_rank_starts(monkeypatch):
    lock, pipe = threading.Lock(), pipeline(classifier())
    for function, ranks, cause in (
        (print, 0, "ranks"),
        (None, 2, "the function itself"),
        (lambda: lock, 2, "cannot be copied"),
        (lambda: pipe, 2, "belongs to the process that built it"),
    ):
        with pytest.raises(ConfigError, match=cause):
            revpipe.launch(function, ranks)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ConfigError, match="one of several ranks already"):
        revpipe.launch(print, 2)
