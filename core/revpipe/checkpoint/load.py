"""Loads a checkpoint into a pipeline of any cut, or reads its model in one process.

On the cut that saved it, each rank gets back its own objects. On another, they are put together by name.
"""

from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from revpipe import tree
from revpipe.checkpoint import zero
from revpipe.checkpoint.manifest import PLAN, listed, verify
from revpipe.checkpoint.merging import Differs, RankState, joined_groups, merged, misplaced, regrouped
from revpipe.checkpoint.optimizer import Packed, group_names, has_groups, unpacked
from revpipe.checkpoint.protocols import Stateful, Trained, given_objects
from revpipe.checkpoint.reader import Reader, blank, read_into
from revpipe.checkpoint.rollback import undone_on_error
from revpipe.checkpoint.shares import CONTAINERS, Share, Shares
from revpipe.cutting import absent
from revpipe.errors import ConfigError
from revpipe.plan.plan import Plan
from revpipe.shards import is_sharded


def load_checkpoint(
    path: str | Path, pipe: Trained, optimizer: Optimizer | None = None, **stateful: Stateful | None
) -> Any:
    """Restore what `save_checkpoint` wrote, on any number of ranks, and return its `extra`.

    Every rank must call this. On the same ranks and cut, each rank gets back what it saved. On others:

    - The model, optimizers and their schedulers are matched by parameter name. Parameters that had different
      options cannot share a group.
    - An entry that is named after a parameter or buffer, as in an `AveragedModel`, comes from a rank that
      held that tensor.
    - Anything that all ranks saved alike is restored, except a list that might hold one item for each of a
      rank's parameters.
    - Anything else is refused. That includes an `extra` that differs between the ranks.

    If the planner chose the number of microbatches, the pipeline goes back to the checkpoint's microbatches,
    chunks and tiles. If those no longer fit the budget, it warns and keeps the new plan. So if you split
    batches yourself, read `pipe.num_microbatches` after loading.

    Args:
        path: The checkpoint's folder.
        pipe: A Pipeline of the same model, on any cut and any number of replicas.
        optimizer: This rank's optimizer. A sharded optimizer's state also loads into a plain one.
        stateful: The further objects to restore, under the keywords with which they were saved.

    Raises:
        ConfigError: If the checkpoint is broken, or does not suit the model or the objects. Nothing has then
            been changed.
    """
    control = pipe.mesh.control
    with control.together("load_checkpoint"):
        path = verify(Path(path), control)
    with control.together():
        objects, source = given_objects(optimizer, stateful), _Source(path, pipe)
    source.same_cut = all(control.gather(source.same_cut))
    with control.together():  # all is read before anything is changed
        pipe.model_state.check_kind(source.nearest.made_reversible, path)
        (model, versions), grids = source.model(), source.grids()
        states = {keyword: source.state_for(keyword, item) for keyword, item in objects.items()}
        added, extra, share = source.added_by_containers(), source.extra(), source.nearest
        read_into(path, source.tensors)
        plan = Plan.load(path / PLAN) if PLAN in listed(path) else None
    with undone_on_error(pipe, objects.values()), control.together():
        # The model comes last, in case that another object holds it too.
        for keyword, item in objects.items():
            item.load_state_dict(states[keyword])
        pipe.model_state.load(model, versions, path, added)
    for item in (optimizer, *stateful.values()):
        zero.follow_own_part(item)
    if plan:
        pipe.repeat_microbatches(plan, share.replicas or 1)
    pipe.steps, pipe.fraction_bits = share.steps, grids
    torch.set_rng_state(share.random.clone())
    if share.gpu_random is not None and pipe.mesh.device.type == "cuda":
        torch.cuda.set_rng_state(share.gpu_random.clone(), pipe.mesh.device)
    return extra


class _Source:
    """A checkpoint as one rank reads it. What it returns has blank tensors, which it lists in `tensors`."""

    def __init__(self, path: Path, pipe: Trained) -> None:
        self._path, self._pipe, self._shares, mesh = path, pipe, Shares(path), pipe.mesh
        self._index: dict[str, Any] = Reader(path).read_metadata().state_dict_metadata
        self._own = [name for usage in pipe.weights.own for name in usage.names]
        self.tensors: dict[str, Tensor] = {}
        self.nearest = self._shares.of(mesh.position if self._shares.world == mesh.world else 0)
        layout = (self._shares.world, self.nearest.replicas, self.nearest.tensors)
        self.same_cut = layout == (mesh.world, mesh.replicas, self._own)

    def _blank(self, key: str, owner: Tensor | None = None) -> Tensor:
        """An optimizer's state is spread over ranks as its `owner` is."""
        entry = self._index[key]
        if owner is not None and is_sharded(owner) and owner.shape == entry.size:
            return self.tensors.setdefault(key, torch.empty_like(owner, dtype=entry.properties.dtype))
        return self.tensors.setdefault(key, blank(entry))

    def _others(self) -> list[Share]:
        """Return the shares of this rank's replica, or all if the replicas were others."""
        everyone, mesh = self._shares.all(), self._pipe.mesh
        if everyone[0].replicas != mesh.replicas or everyone[0].tensors is None:
            return everyone
        ranks = len(everyone) // mesh.replicas
        return everyone[mesh.replica * ranks :][:ranks]

    def model(self) -> tuple[dict[str, Any], dict[str, Any] | None]:
        """Return this rank's state dict, and its modules' versions."""
        state, shares = self._pipe.model_state, [self.nearest] if self.same_cut else self._others()
        rest = {key: value for share in reversed(shares) for key, value in share.model.items()}
        named = {key.removeprefix("model/"): key for key in self._index if key.startswith("model/")}
        shapes = {
            key: tuple(value.shape) if isinstance(value, Tensor) else None for key, value in rest.items()
        }
        state.check(
            {**shapes, **{name: tuple(self._index[key].size) for name, key in named.items()}}, self._path
        )
        own = {name: self._blank(key) for name, key in named.items() if state.is_own(name)}
        own |= deepcopy({key: value for key, value in rest.items() if state.is_own(key)})
        return own, {path: v for share in shares for path, v in (share.versions or {}).items()} or None

    def grids(self) -> dict[str, int]:
        shares = [self.nearest] if self.same_cut else self._others()
        return {name: bits for share in shares for name, bits in share.grids.items()}

    def state_for(self, keyword: str, item: Any) -> Any:
        own = self.nearest if self.same_cut else None
        # A copy of the model has blanks for other ranks' layers, which are found by name.
        if (
            own
            and keyword in own.objects
            and not any(t.is_meta for t in tree.tensors_in(own.objects[keyword]))
        ):
            return deepcopy(own.objects[keyword])  # out of the mapped file
        mine = own.optimizers.get(keyword) if own else None
        shares = [own] if own and mine else self._others()
        if has_groups(item) and (saved := self._optimizers(keyword, item, mine)):
            state = unpacked(self._path, self._pipe, keyword, item, saved, mine, self._blank)
            return deepcopy(state, {id(tensor): tensor for tensor in self.tensors.values()})
        if not (shares := [share for share in shares if keyword in share.objects]):
            raise ConfigError(f"{self._path} holds no {keyword}")
        with absent.as_blanks():
            present = item.state_dict()
        try:
            if all(keyword in s.groups for s in shares) and isinstance(
                getattr(item, "optimizer", None), Optimizer
            ):
                state = self._scheduler(keyword, item.optimizer, shares)
            else:
                state = self._merged([share.objects[keyword] for share in shares], shares, present)
        except Differs as entry:
            raise ConfigError(
                f"{self._path}: the ranks saved different {keyword}{entry}, which is not named after a "
                f"parameter; load it on the {self._shares.world} ranks and the cut that saved it, or leave "
                "it out"
            ) from None
        if self._is_recut() and (entry_name := misplaced(state, present, keyword)):
            raise ConfigError(
                f"{self._path}: {entry_name} is a list that does not fit this rank's; key it by parameter "
                f"name, load it on the {self._shares.world} ranks and the cut that saved it, or leave it out"
            )
        return deepcopy(state)

    def _optimizers(self, keyword: str, optimizer: Optimizer, mine: Packed | None) -> list[Packed]:
        """Return the saved optimizers, the nearest first. A sharded one has left its state in any replica."""
        if mine and mine["names"] == [name for group in group_names(self._pipe, optimizer) for name in group]:
            return [mine]
        shares = (*self._others(), *self._shares.all())
        found = [mine, *(share.optimizers.get(keyword) for share in shares)]
        return list({id(packed): packed for packed in found if packed}.values())

    def _is_recut(self) -> bool:
        """Say whether this rank's tensors were divided otherwise. Version 1 saved rank 0's objects alone."""
        if self.nearest.tensors is None:
            return self._pipe.mesh.pp_rank > 0
        return all(share.tensors != self._own for share in self._others())

    def added_by_containers(self) -> Any:
        logic = self._pipe.model_state.container_logic
        return self.state_for(CONTAINERS, logic) if logic and CONTAINERS in self.nearest.objects else None

    def _merged(self, states: Sequence[Any], shares: Sequence[Share], present: Any) -> Any:
        names = {name for usage in self._pipe.weights.usages for name in usage.names}
        saved = [
            RankState(state, set(share.tensors or ())) for state, share in zip(states, shares, strict=True)
        ]
        return merged(saved, present, names, set(self._own))

    def _scheduler(self, keyword: str, optimizer: Optimizer, shares: Sequence[Share]) -> Any:
        """Return a scheduler's state in which each group has the schedule that all its parameters had."""
        states = []
        for names in group_names(self._pipe, optimizer):
            places = [(s, number, own) for s in shares for number, own in enumerate(s.groups[keyword])]
            had = [place for place in places if set(names).intersection(place[2]) - {None}] or places[:1]
            own = [regrouped(share.objects[keyword], [number]) for share, number, _ in had]
            states.append(self._merged(own, [share for share, _, _ in had], None))
        return joined_groups(states)

    def extra(self) -> Any:
        if self.same_cut and self.nearest.extra is not None:
            return deepcopy(self.nearest.extra)
        shares = [share for share in self._others() if share.extra is not None] or [self._shares.of(0)]
        try:
            return deepcopy(self._merged([share.extra for share in shares], shares, shares[0].extra))
        except Differs as entry:
            raise ConfigError(
                f"{self._path}: the ranks saved different extra{entry}, so it loads only on the "
                f"{self._shares.world} ranks and the cut that saved it; load it there, and save it again "
                "with the same extra on every rank"
            ) from None


def was_made_reversible(path: Path) -> bool | None:
    """Return None if the checkpoint is too old to say."""
    return Shares(path).of(0).made_reversible


def read_model(path: str | Path) -> dict[str, Any]:
    """Return the uncut model's state dict, in one process."""
    path = verify(Path(path))
    saved = Reader(path).read_metadata().state_dict_metadata
    tensors = {key: blank(entry) for key, entry in saved.items() if key.startswith("model/")}
    read_into(path, tensors)
    rest = {key: value for share in reversed(Shares(path).all()) for key, value in share.model.items()}
    return {**{key.removeprefix("model/"): tensor for key, tensor in tensors.items()}, **deepcopy(rest)}
