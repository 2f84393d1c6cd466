"""Awkward but ordinary modules. Each takes and gives rows of WIDTH values."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

from reference import WIDTH


class Part(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def mix(self, x):
        return F.linear(x, self.weight, self.bias).tanh()

    def forward(self, x):
        return self.mix(x)


class InPlace(Part):
    def forward(self, x):
        return self.mix(x.mul_(0.5).clamp_(min=-0.4))


class Counter(Part):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return self.mix(x * (1 + self.calls % 3))


class ExtraState(Counter):
    def get_extra_state(self):
        return {"calls": self.calls, "note": "saved"}

    def set_extra_state(self, state):
        self.calls = state["calls"]


class Clock:
    ticks = 0


class Helped(Part):
    """Its state is in a helper object and in a dict."""

    def __init__(self):
        super().__init__()
        self.clock, self.cache = Clock(), {}

    def forward(self, x):
        self.clock.ticks += 1
        gain = self.cache.setdefault(len(x), 1 + len(self.cache) + self.clock.ticks % 2)
        return self.mix(x * gain + self.clock.ticks % 3)


class OwnGenerator(Part):
    def __init__(self):
        super().__init__()
        self.generator, self.numpy = torch.Generator().manual_seed(1), np.random.default_rng(1)

    def forward(self, x):
        return self.mix(x * torch.rand(x.shape, generator=self.generator) + self.numpy.random())


class GlobalGenerators(Part):
    def forward(self, x):
        return self.mix(x * random.random() + np.random.rand())


class HiddenGenerator(Part):
    """Nothing can put its generator back."""

    def __init__(self):
        super().__init__()
        generator = torch.Generator().manual_seed(1)
        self.draw = lambda: torch.rand(WIDTH, generator=generator)

    def forward(self, x):
        return self.mix(x * self.draw())


class FrozenStatistic(Part):
    def __init__(self, rows=1):
        super().__init__()
        self.mean = nn.Parameter(torch.ones(rows, WIDTH), requires_grad=False)

    def forward(self, x):
        y = self.mix(x * self.mean.mean(0))
        self.mean.data.mul_(0.5).add_(x.detach().abs().mean(0))
        return y


class GrowingTable(Part):
    """As in dynamic rotary embeddings, a longer table has other values."""

    def __init__(self):
        super().__init__()
        self.length, self.calls = 0, 0
        self.register_buffer("table", torch.zeros(0), persistent=False)

    def forward(self, x):
        self.calls += 1
        if (wanted := WIDTH + self.calls // 2) > self.length:
            self.length, self.table = wanted, torch.linspace(0, 9, wanted, dtype=x.dtype).cos()
        return self.mix(x * self.table[:WIDTH])


class LateWriter(Part):
    """Only every third run writes its large buffer."""

    def __init__(self):
        super().__init__()
        self.calls = 0
        self.register_buffer("queue", torch.ones(200, WIDTH))

    def forward(self, x):
        self.calls += 1
        if self.calls % 3 == 0:
            self.queue.mul_(0.7)
        return self.mix(x * self.queue.mean(0))


class LazyCache(Part):
    mask = None

    def forward(self, x):
        if self.mask is None:
            self.mask = torch.arange(WIDTH) % 3 > 0
        return self.mix(x * self.mask)


class LazyParameter(Part):
    def forward(self, x):
        if not hasattr(self, "gain"):
            self.gain = nn.Parameter(torch.ones(WIDTH, dtype=x.dtype))
        return self.mix(x * self.gain)


class Clipping(Part):
    def forward(self, x):
        self.weight.data.clamp_(-0.3, 0.3)
        return self.mix(x)


class Decaying(Part):
    def forward(self, x):
        self.bias.data.mul_(0.9)
        return self.mix(x)


class Unused(Part):
    def __init__(self):
        super().__init__()
        self.spare = nn.Linear(2, 2)


class Hooked(Part):
    def forward(self, x):
        y = F.linear(x, self.weight, self.bias)
        if y.requires_grad:
            y.register_hook(lambda grad: None if grad is None else 2 * grad)
        return y.tanh()


class PartlyWithoutGradient(Part):
    def forward(self, x):
        with torch.no_grad():
            gate = self.mix(x).sigmoid()
        return self.mix(x) * gate


class Parallel(Part):
    """No one saved tensor depends on all the others."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x.clone()) + F.linear(x.sin(), self.weight, self.bias)


class Checkpointed(Part):
    def __init__(self, reentrant):
        super().__init__()
        self.inner, self.reentrant = Part(), reentrant

    def forward(self, x):
        return checkpoint(self.inner, self.mix(x), use_reentrant=self.reentrant)


class Gated(Part):
    def forward(self, x, gate):
        return self.mix(x) * gate


class Overwriting(Part):
    def forward(self, x, mask):
        return self.mix(x * mask.mul_(0.5).clone())


class Borrowing(Part):
    """It reaches another layer's tensor through a closure."""

    def __init__(self, reach):
        super().__init__()
        self.reach = reach

    def forward(self, x):
        return self.mix(x) * self.reach().flatten()[:WIDTH].cos()


class Pair(Part):
    def __init__(self):
        super().__init__()
        self.second = Part()

    def forward(self, x):
        return self.mix(x), self.second(x)


class First(Part):
    def forward(self, pair):
        return self.mix(pair[0])


class Balancing(Part):
    """It leaves an extra loss in an attribute."""

    extra = 0.0

    def forward(self, x):
        y = self.mix(x)
        self.extra = y.square().mean()
        return y


def pruned():
    return prune.l1_unstructured(Part(), "weight", 0.3)


def old_weight_norm():
    return nn.utils.weight_norm(Part())
