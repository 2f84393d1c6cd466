"""Puts back the model and the caller's objects if one of them refuses its state half-way through a load."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

from torch.optim import Optimizer

from revpipe import tree
from revpipe.checkpoint.protocols import Stateful, Trained
from revpipe.cutting import absent


@contextmanager
def undone_on_error(pipe: Trained, objects: Iterable[Stateful]) -> Iterator[None]:
    logic = pipe.model_state.container_logic
    with pipe.mesh.control.together(), absent.as_blanks():
        # An optimizer takes new tensors when it loads, so its old ones need no copy.
        before = [
            (item, item.state_dict() if isinstance(item, Optimizer) else copy_on_host(item.state_dict()))
            for item in objects
        ]
        model, added = copy_on_host((pipe.model_state.state_dict(), logic and logic.state_dict()))
    try:
        yield
    except Exception:
        for item, state in before:
            item.load_state_dict(state)
        pipe.model_state.load(model, None, "the model's earlier state", added)
        raise


def copy_on_host(state: Any) -> Any:
    copies = {id(t): t if t.is_meta else t.detach().to("cpu", copy=True) for t in tree.tensors_in(state)}
    return deepcopy(state, copies)
