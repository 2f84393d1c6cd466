"""Models with a forward of their own. Each does something that a cut has to keep, or to refuse."""

import random
from contextvars import ContextVar
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from reference import CLASSES, WIDTH, branch, sequence

DEPTH = 4


class Block(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.body = branch(width=width)

    def forward(self, x, gate=1.0, shift=0.0):
        return x + self.body(x + shift) * gate


class Plain(nn.Module):
    """Its head is made first and its stem last, so only forward says where they belong."""

    block = Block

    def __init__(self, depth=DEPTH):
        super().__init__()
        self.head = nn.Linear(WIDTH, CLASSES)
        self.blocks = nn.ModuleList(self.block() for _ in range(depth))
        self.stem = nn.Linear(6, WIDTH)

    def forward(self, x):
        return self.head(self.body(self.stem(x)))

    def body(self, x):
        for block in self.blocks:
            x = block(x)
        return x


class EarlierValue(Plain):
    """Every block takes a trained gate and one of the parent's own parameters, and the head a long skip."""

    def __init__(self, depth=DEPTH):
        super().__init__(depth)
        self.gate, self.shift = nn.Linear(WIDTH, WIDTH), nn.Parameter(torch.randn(WIDTH))
        self.scale = nn.Parameter(torch.tensor(0.7))
        self.register_buffer("table", torch.randn(WIDTH))

    def forward(self, x, mask=None):
        first = x = self.stem(x) + self.table
        gate, shift = self.gate(x).sigmoid(), self.shift
        if mask is not None and not mask.all():
            gate = gate * mask
        for block in self.blocks:
            x = block(x, gate, shift=shift)
        return self.head(x * self.scale + first[:, : x.shape[-1]])


class ParentsResiduals(Plain):
    """The skips are the parent's, with a weight each, and the blocks come in pairs."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.ModuleList([branch(), branch()]) for _ in range(2))
        self.weights, self.norm = nn.Parameter(torch.rand(2)), nn.LayerNorm(WIDTH)

    def body(self, x):
        for index, (attend, mix) in enumerate(self.blocks):
            x = attend(x) * self.weights[index] + x
            x = self.norm(x + mix(x))
        return x


class Tanh(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, x):
        return super().forward(x.tanh())


class AddsInPlace(Plain):
    block = Tanh

    def body(self, x):
        for block in self.blocks:
            x += block(x)
        return x


class Overwrites(Tanh):
    def forward(self, x):
        return super().forward(x.mul_(0.5))


class BlocksOverwrite(Plain):
    block = Overwrites

    def body(self, x):
        for block in self.blocks:
            x = block(x) + x
        return x


class WithPenalty(Block):
    def forward(self, x):
        x = super().forward(x)
        return x, {"penalty": x.square().mean(-1, keepdim=True), "note": "text"}


class SumsPenalties(Plain):
    block = WithPenalty

    def forward(self, x):
        x, total = self.stem(x), 0
        for block in self.blocks:
            x, more = block(x)
            total = total + more["penalty"] * len(more["note"])
        return self.head(x) * total.sigmoid()


@dataclass
class Memory:
    states: list
    last: torch.Tensor | None = None


class Remembers(Block):
    def forward(self, x, memory):
        x = super().forward(x, shift=0 if memory.last is None else memory.last)
        memory.states.append(x.sin())
        memory.last = sum(memory.states) / len(memory.states)
        return x


class SharesMemory(Plain):
    block = Remembers

    def body(self, x):
        memory = Memory([])
        for block in self.blocks:
            x = block(x, memory)
        return x + memory.states[0]


class TwoLists(Plain):
    paths = ("blocks", "wide")

    def __init__(self):
        super().__init__(2)
        self.wide = nn.Sequential(Block(2 * WIDTH), Block(2 * WIDTH))
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        skip = self.body(self.stem(x))
        return self.head(self.down(self.wide(self.up(skip))) + skip)


class FrozenFirst(Plain):
    def body(self, x):
        for index, block in enumerate(self.blocks):
            with torch.set_grad_enabled(index > 1):
                x = block(x)
        return x


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad


class ChangesGradients(Plain):
    def forward(self, x):
        x = Reversed.apply(self.stem(x))
        for block in self.blocks:
            x = block(x)
            if x.requires_grad:
                x.register_hook(lambda grad: grad * 0.9)
        return self.head(Reversed.apply(x))


class OneBlockOften(Plain):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block()] * DEPTH)


class CachesATable(Plain):
    table = None

    def body(self, x):
        if self.table is None:
            self.table = torch.arange(WIDTH).cos()
        for block in self.blocks:
            x = block(x, self.table)
        return x


class Grouped(nn.Module):
    """As nanoGPT is laid out, with the head tied to the stem."""

    def __init__(self):
        super().__init__()
        blocks = nn.ModuleList(Block() for _ in range(DEPTH))
        self.net = nn.ModuleDict({"stem": nn.Linear(6, WIDTH), "h": blocks, "norm": nn.LayerNorm(WIDTH)})

    def forward(self, x):
        x = self.net.stem(x)
        for index in range(len(self.net.h)):
            x = self.net["h"][index](x)
        return F.linear(self.net.norm(x), self.net.stem.weight.T)


class ByName(Plain):
    """Its source does not say which modules it uses."""

    def forward(self, x):
        stem, head = (getattr(self, name) for name in ("stem", "head"))
        return head(self.body(stem(x)))


class Subclassed(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(6, WIDTH), Block(), Block(), nn.Linear(WIDTH, CLASSES))
        self.register_forward_hook(lambda _, given, output: output + given[0][:, :CLASSES])

    def forward(self, x):
        return super().forward(x * 2)


class TorchsEncoder(Plain):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True, norm_first=True)
        self.blocks = nn.TransformerEncoder(layer, DEPTH, nn.LayerNorm(4), enable_nested_tensor=False)

    def body(self, x):
        mask = nn.Transformer.generate_square_subsequent_mask(2)
        return self.blocks(x.view(len(x), 2, 4), mask).flatten(1)


class Gated(nn.Linear):
    def forward(self, x, gate):
        return super().forward(x).tanh() * gate


class AroundASequence(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.body, self.head = nn.Linear(6, WIDTH), sequence(2), nn.Linear(2 * WIDTH, CLASSES)
        self.body[0].g, self.body[1].f = Gated(WIDTH, WIDTH), Gated(WIDTH, WIDTH)

    def forward(self, x):
        x = self.stem(x)
        return self.head(self.body(x, gate=x.sigmoid())) + x[:, :CLASSES]


class InAnyOrder(Plain):
    """As a loop over a set of strings runs in another order in each process."""

    def body(self, x):
        makers = {"gate": torch.cos, "shift": torch.sin}
        order = sorted(makers, reverse=dist.is_initialized() and dist.get_rank() == 1)
        tables = {name: makers[name](torch.arange(WIDTH) * x) for name in order}
        for block in self.blocks:
            x = block(x, tables["gate"], tables["shift"])
        return x


class RoundsItsData(Plain):
    def body(self, x):
        for block in self.blocks:
            x = block(x)
            x.data = (4 * x.data).round() / 4
        return x


class BlockSetsAVariable(Plain):
    """As torch.compile does when it first runs, and decimal."""

    def __init__(self):
        super().__init__()
        self.blocks[0].register_forward_hook(set_a_variable)


def set_a_variable(*call):
    VARIABLE.set(object())


VARIABLE = ContextVar("variable")
KEPT = [
    RoundsItsData,
    BlockSetsAVariable,
    InAnyOrder,
    Plain,
    EarlierValue,
    ParentsResiduals,
    AddsInPlace,
    BlocksOverwrite,
    SumsPenalties,
    SharesMemory,
    TwoLists,
    FrozenFirst,
    ChangesGradients,
    OneBlockOften,
    CachesATable,
    Grouped,
    ByName,
    Subclassed,
    TorchsEncoder,
    AroundASequence,
]


class SkipsOne(Plain):
    def body(self, x):
        return self.blocks[3](self.blocks[2](self.blocks[0](x)))


class StopsEarly(Plain):
    def forward(self, x):
        return self.blocks[0](self.stem(x))


class Loops(Plain):
    def body(self, x):
        return super().body(super().body(x))


class Checkpoints(Plain):
    reentrant = False

    def body(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=self.reentrant)
        return x


class CheckpointsReentrant(Checkpoints):
    reentrant = True


class Draws(Plain):
    def body(self, x):
        return super().body(x * random.SystemRandom().random())


class Halves(Block):
    def forward(self, x, gate):
        return super().forward(x, gate.mul_(0.5).clone())


class ArgumentOverwritten(Plain):
    block = Halves

    def body(self, x):
        gate = torch.ones(WIDTH)
        for block in self.blocks:
            x = block(x, gate)
        return x


class CallsBack(Block):
    def forward(self, x, more):
        return super().forward(x, more())


class HidesATensor(Plain):
    block = CallsBack

    def body(self, x):
        gate = x.sigmoid()
        for block in self.blocks:
            x = block(x, lambda: gate)
        return x


class KeepsALoss(Block):
    def forward(self, x):
        self.penalty = x.square().mean()
        return super().forward(x)


class ReadsAttributes(Plain):
    block = KeepsALoss

    def body(self, x):
        return super().body(x) + sum(getattr(block, "penalty", 0) for block in self.blocks)


class KeepsANumber(Block):
    spread = 0.0

    def forward(self, x):
        self.spread = float(x.detach().std())
        return super().forward(x)


class ReadsANumber(Plain):
    block = KeepsANumber

    def body(self, x):
        return super().body(x) * self.blocks[0].spread


class WritesUnderAView(Plain):
    block = Tanh

    def body(self, x):
        view = x[:, :1]
        for block in self.blocks:
            x += block(x)
        return x * view


class WritesABufferLater(Plain):
    def __init__(self):
        super().__init__()
        self.register_buffer("totals", torch.zeros(2))

    def body(self, x):
        total = self.totals[0]
        x = super().body(x)
        total += x.detach().mean()
        return x


class WritesUnderAViewAtTheEnd(Plain):
    def body(self, x):
        kept = x * 2
        view = kept[:]
        x = super().body(x)
        kept += x
        return x * view


class CollectsByHooks(Plain):
    def body(self, x):
        seen = []
        hooks = [
            block.register_forward_hook(lambda *call: seen.append(call[2].detach())) for block in self.blocks
        ]
        try:
            return super().body(x) + sum(seen)
        finally:
            for hook in hooks:
                hook.remove()


class FillsADictByHook(Plain):
    def __init__(self):
        super().__init__()
        self.seen = {"first": 0.0}
        self.blocks[0].register_forward_hook(lambda *call: self.seen.update(first=call[2].detach()))

    def body(self, x):
        return super().body(x) + self.seen["first"]


class TakesAGradient(Plain):
    def body(self, x):
        y = super().body(x)
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True, allow_unused=True)
        return y if slope is None else y + slope


REFUSED = {
    CollectsByHooks: r"puts a hook on blocks\.\d and removes it",
    FillsADictByHook: "uses seen, which was set",
    TakesAGradient: "calls grad itself",
    WritesUnderAViewAtTheEnd: "changed in place",
    WritesABufferLater: "changed in place",
    SkipsOne: r"calls blocks\.2 where blocks\.1 is due",
    StopsEarly: r"returns where blocks\.1 is due",
    Loops: r"calls blocks\.0 again",
    Checkpoints: r"wraps blocks\.0 in torch's checkpoint",
    CheckpointsReentrant: r"wraps blocks\.0 in torch's checkpoint",
    Draws: "at mul, the model's forward does something else",
    ArgumentOverwritten: r"blocks\.0 changes a further argument",
    HidesATensor: "cannot follow it",
    ReadsAttributes: r"uses blocks\.0\.penalty",
    ReadsANumber: r"uses blocks\.0\.spread",
    WritesUnderAView: "changed in place",
}
