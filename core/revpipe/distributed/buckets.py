"""Averages dense gradients over the replicas, many in one transfer, while the backward pass goes on.

Which gradients exist is known only from the ranks' reports, after the program. A mean that all replicas
lacked is dropped then.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from revpipe import _torch, shards
from revpipe.distributed.collectives import Reduction
from revpipe.distributed.gradients import added
from revpipe.distributed.mesh import Mesh

_LEAST_BYTES, _MOST_BYTES = 2**20, 25 * 2**20
_BUCKETS = 8  # that a rank fills, if their size is within those limits


def bucket_bytes(all_gradients: int) -> int:
    """Return the size of a rank's buckets. A larger gradient has one to itself."""
    return min(max(all_gradients // _BUCKETS, _LEAST_BYTES), _MOST_BYTES, all_gradients)


class Member(NamedTuple):
    name: str
    parameter: Tensor
    layer: int  # the first that uses it


class Bucket:
    """Some parameters of one type. Their gradients lie side by side in its tensor, in this order."""

    def __init__(self, members: Sequence[Member]) -> None:
        self.members, self.layer = members, min(member.layer for member in members)
        self.parameters = [member.parameter for member in members]
        self.shapes = [shards.local(parameter).shape for parameter in self.parameters]
        self.sizes = [shape.numel() for shape in self.shapes]
        # A view of the bucket can be the gradient only of a parameter that is laid out as the view is.
        self.is_plain = all(own.is_contiguous() and not shards.is_sharded(own) for own in self.parameters)

    def views_of(self, flat: Tensor) -> list[Tensor]:
        return [part.view(shape) for part, shape in zip(flat.split(self.sizes), self.shapes, strict=True)]

    def tensor_under(self, grads: Sequence[Tensor], are_new: bool) -> Tensor | None:
        """Return the bucket's tensor if those gradients lie in one already, which may be overwritten."""
        if not (self.is_plain and all(grad.is_contiguous() for grad in grads)):
            return None
        if len(grads) == 1 and _torch.is_only_user_of_memory(grads[0]):
            return grads[0].view(-1)
        flat = _torch.base_of(grads[0])
        if are_new or flat is None or flat.shape != (sum(self.sizes),) or flat.dtype != grads[0].dtype:
            return None
        addresses = accumulate((size * flat.itemsize for size in self.sizes[:-1]), initial=flat.data_ptr())
        return flat if [grad.data_ptr() for grad in grads] == list(addresses) else None


def buckets_of(members: Iterable[Member]) -> list[Bucket]:
    """Return buckets for parameters that are given in the layers' order. The last layer's come first."""
    sized = [(member, shards.local(member.parameter).nbytes) for member in members]
    capacity = bucket_bytes(sum(size for _, size in sized))
    groups: list[list[Member]] = []
    filling: dict[torch.dtype, tuple[list[Member], int]] = {}
    for member, size in reversed(sized):
        group, used = filling.get(member.parameter.dtype, ([], 0))
        if not group or used + size > capacity:
            group, used = [], 0
            groups.append(group)
        group.append(member)
        filling[member.parameter.dtype] = group, used + size
    return sorted(map(Bucket, groups), key=lambda bucket: -bucket.layer)


class _Started(NamedTuple):
    work: Reduction
    copies: list[tuple[Tensor, Tensor]]  # of the means, from the bucket to the gradients


class Averaging:
    """It takes the dense gradients out of `.grad`, bucket by bucket, and `put_back` returns their means.

    Every replica must have the same buckets. A replica that lacks a gradient gives zeros. Whatever comes into
    `.grad` after its bucket has started is not lost, and is left for the caller to average.

    A gradient that was made after this object is replaced by a view of its bucket, which saves a copy. Any
    other keeps its memory, since that may be an optimizer's own buffer. A new one is never overwritten while
    another tensor uses its memory: autograd takes over views, even of a gradient that is still on its way.
    """

    def __init__(self, mesh: Mesh, group: Any, buckets: Sequence[Bucket]) -> None:
        self._mesh, self._group, self._waiting = mesh, group, list(buckets[::-1])
        self._are_new = {bucket: [own.grad is None for own in bucket.parameters] for bucket in buckets}
        self._started: list[_Started] = []
        self._means: list[tuple[Bucket, list[Tensor]]] = []
        self.lacking: set[str] = set()  # the parameters for which this rank gave zeros
        self.returned: set[str] = set()  # those whose means it has put back

    def start_from(self, layer: int) -> None:
        """Start the buckets that hold nothing of the layers before that one."""
        while self._waiting and self._waiting[-1].layer >= layer:
            if self._started and self._started[-1].copies:  # so that only one bucket is a second copy
                self._wait()
            self._start(self._waiting.pop())

    def finish(self) -> None:
        self.start_from(0)
        self._wait()

    def _start(self, bucket: Bucket) -> None:
        grads, are_new, copies = list(self._taken(bucket)), self._are_new[bucket], []
        if (flat := bucket.tensor_under(grads, any(are_new))) is None:
            device = self._mesh.device
            if all(are_new) and bucket.is_plain and all(own.device == device for own in grads):
                flat = _torch.flatten_all(grads) if len(grads) > 1 else grads[0].flatten().clone()
                grads = _torch.unflatten_all(flat, grads)
            else:
                flat = torch.cat([shards.local(grad).reshape(-1).to(device) for grad in grads])
                grads = [
                    grad.clone() if is_new else grad for grad, is_new in zip(grads, are_new, strict=True)
                ]
                copies = list(zip(map(shards.local, grads), bucket.views_of(flat), strict=True))
        self._means.append((bucket, grads))
        work = self._mesh.start_all_reduce(flat.div_(self._mesh.replicas), self._group)
        self._started.append(_Started(work, copies))

    def _taken(self, bucket: Bucket) -> Iterator[Tensor]:
        for name, parameter, _ in bucket.members:
            if (grad := parameter.grad) is None or grad.is_sparse:
                self.lacking.add(name)
                yield torch.zeros_like(parameter)
            else:
                parameter.grad = None
                yield grad

    def _wait(self) -> None:
        while self._started:
            work, copies = self._started.pop(0)
            with self._mesh.watchdog.waiting_for(kind="transfer"):
                work.wait()
            for grad, mean in copies:
                grad.copy_(mean)

    def put_back(self, unused: Collection[str] = ()) -> None:
        """Add the means to `.grad`, except for the parameters that all replicas lacked."""
        for bucket, means in self._means:
            for (name, parameter, _), mean in zip(bucket.members, means, strict=True):
                if name not in unused:
                    self.returned.add(name)
                    parameter.grad = mean if parameter.grad is None else added(mean, parameter.grad)
        self._means = []
