"""Models drawn from awkward parts, with drawn losses and padding, train and resume as under plain autograd.

Only the few parts that the manual rules out may be refused. No draw may give a warning.

REVPIPE_DRAWS=500 tries more seeds than the default, and REVPIPE_FIRST_DRAW says where they begin.
"""

import os
import random
import warnings
from functools import partial
from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import drawn_losses
import parts
from reference import POLICIES, SCHEDULES, WIDTH, Apply, plain_forward
from revpipe import (
    ConfigError,
    Pipeline,
    Plan,
    ReversibleBlock,
    ReversibleSequence,
    RevpipeWarning,
    StreamError,
    load_checkpoint,
    save_checkpoint,
)

VOCABULARY, STEPS = drawn_losses.CLASSES, 4
STATELESS = [
    *(parts.Part, parts.InPlace, parts.LazyCache, parts.Unused, parts.Hooked, parts.PartlyWithoutGradient),
    *(parts.Gated, parts.pruned, parts.old_weight_norm, parts.Clipping, nn.Tanh),
    lambda: parts.Part().requires_grad_(False),
    lambda: parts.Checkpointed(reentrant=True),
    lambda: parts.Checkpointed(reentrant=False),
    lambda: nn.Sequential(nn.LayerNorm(WIDTH), parts.Gated()),
    lambda: nn.utils.parametrizations.weight_norm(parts.Part()),
    lambda: built(nn.Sequential(nn.LazyLinear(WIDTH), nn.Tanh())),
]
STATEFUL = [
    *(
        parts.Counter,
        parts.ExtraState,
        parts.Helped,
        parts.OwnGenerator,
        parts.GrowingTable,
        parts.LateWriter,
    ),
    lambda: nn.BatchNorm1d(WIDTH, eps=0.1),
    lambda: nn.utils.parametrizations.spectral_norm(parts.Part()),
    lambda: nn.utils.spectral_norm(parts.Part()),
]
STATISTICS = [parts.FrozenStatistic, partial(parts.FrozenStatistic, rows=200)]
DOUBTFUL = [parts.HiddenGenerator, parts.LazyParameter, parts.Decaying, parts.Overwriting]


def built(lazy):
    lazy(torch.zeros(1, WIDTH))
    return lazy


class Drawn:
    """A seed's model and data, which are the same each time. `doubtful` says that it may be refused."""

    def __init__(self, seed, world):
        torch.manual_seed(seed)
        self.rng = rng = random.Random(seed)
        self.replicas = rng.choice([1, 1, 2]) if world % 2 == 0 else 1
        self.doubtful, self._plain, self._uses_global = False, [], False
        self.sparse = rng.random() < 0.25
        self.embedding = nn.Embedding(VOCABULARY, WIDTH, sparse=self.sparse).requires_grad_(
            rng.random() < 0.85
        )
        layers = [self.embedding]
        while count_layers(nn.Sequential(*layers)) < 2 * world // self.replicas + rng.randrange(2):
            layers += self.segment()
        layers += [parts.Gated(), nn.Linear(WIDTH, VOCABULARY)]
        if rng.random() < 0.3:
            layers[-1].weight = self.embedding.weight
        self.model, self.loss = nn.Sequential(*layers).double(), drawn_losses.drawn(random.Random(seed))
        self.first_padded = random.Random(-seed).choice([0, 0, 1, 2, 3])  # the number of a batch
        self.masked = any(isinstance(module, parts.Overwriting) for module in self.model.modules())
        self.microbatches, self.accumulate = rng.randint(1, 4), rng.choice([1, 1, 2])
        self.size = 3 * self.microbatches + rng.randrange(self.microbatches)
        self.adam = not self.sparse and rng.random() < 0.5

    def part(self, kinds=STATELESS + STATEFUL):
        rng, draw = self.rng, self.rng.random()
        if draw < 0.025:
            self.doubtful = True
            return rng.choice([*DOUBTFUL, partial(parts.Borrowing, lambda: self.embedding.weight)])()
        if draw < 0.2 and self._plain:  # used again, or tied
            if rng.random() < 0.5:
                return rng.choice(self._plain)
            tied = parts.Part()
            tied.weight = rng.choice(self._plain).weight
            return tied
        if draw < 0.3:
            self._plain.append(parts.Part())
            return self._plain[-1]
        if draw < 0.38:
            return parts.Parallel(rng.choice([kind for kind in kinds[:4] + STATEFUL if kind in kinds])())
        if draw < 0.42 and kinds is not STATELESS and not self._uses_global:
            self._uses_global = True
            return parts.GlobalGenerators()
        if draw < 0.47 and kinds is not STATELESS:
            self.doubtful |= self.replicas > 1
            return rng.choice(STATISTICS)()
        return rng.choice(kinds)()

    def block(self):
        if self.rng.random() < 0.2:
            return ReversibleBlock(self.part(STATELESS), self.part(STATELESS), chunks=(2, 1))
        return ReversibleBlock(self.part(), self.part())

    def segment(self):
        rng, draw = self.rng, self.rng.random()
        if draw < 0.35:
            blocks = [self.block() for _ in range(rng.randint(1, 2))]
            body = ReversibleSequence(blocks, stream=rng.choice(["exact", "fp64"]), fraction_bits=25)
            return [Wrapper(body) if rng.random() < 0.2 else body, nn.Linear(2 * WIDTH, WIDTH)]
        if draw < 0.42:
            return [parts.Pair(), parts.First()]
        if draw < 0.45:
            return [Apply(torch.Tensor.detach)]
        # Plain autograd too refuses a layer that overwrites what the one before it has saved.
        return [nn.Linear(WIDTH, WIDTH), part] if isinstance(part := self.part(), parts.InPlace) else [part]

    def batch(self, number, replica):
        generator = torch.Generator().manual_seed(1000 * number + replica)
        random.seed(number), np.random.seed(number)
        tokens, targets = torch.randint(VOCABULARY, (2, self.size), generator=generator)
        if number >= self.first_padded:  # the later rows more, so that some microbatches have no real one
            targets[torch.rand(self.size, generator=generator) < torch.linspace(0, 0.9, self.size)] = -100
        targets[0] = 5  # which every loss counts
        gate = 1 + torch.rand(self.size, WIDTH, generator=generator, dtype=torch.float64)
        return (
            tokens,
            targets,
            {"gate": gate.requires_grad_(), **({"mask": gate.detach() + 0} if self.masked else {})},
        )

    def optimizer(self, named):
        groups = {}
        for name, parameter in named:
            groups.setdefault(name.endswith("bias"), []).append(parameter)
        groups = [{"params": own, "lr": 0.02 if bias else 0.01} for bias, own in groups.items()]
        if not groups:
            return {}
        decay = 0 if self.sparse else 0.1
        make = partial(torch.optim.AdamW, eps=1e-2) if self.adam else partial(torch.optim.SGD, momentum=0.5)
        optimizer = make(groups, weight_decay=decay)
        return {"optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)}


class Wrapper(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, x, **side):
        return self.body(x, **side)


def count_layers(model):
    if isinstance(model, ReversibleSequence):
        return 2 * len(model)
    return sum(map(count_layers, model)) if type(model) is nn.Sequential else 1


def forward(model, x, side):
    for layer in model:
        x = plain_forward(
            layer.body if isinstance(layer, Wrapper) else layer,
            x.clone() if torch.is_tensor(x) else x,
            **side,
        )
    return x


def plain_run(seed, world):
    """Each call's loss and gradients, and the last state. Each replica has a model of its own."""
    calls, saved = [], None
    for half in (range(STEPS // 2), range(STEPS // 2, STEPS)):
        twins = [Drawn(seed, world) for _ in range(Drawn(seed, world).replicas)]
        objects = [{"model": twin.model, **twin.optimizer(twin.model.named_parameters())} for twin in twins]
        for own, states in zip(objects, saved or (), strict=False):
            for name, item in own.items():
                # A parameter that forward has made is not in a new model.
                item.load_state_dict(states[name], **({"strict": False} if name == "model" else {}))
        for step in half:
            for number in range(step * twins[0].accumulate, (step + 1) * twins[0].accumulate):
                calls.append(plain_call(twins, number))
            for twin, own in zip(twins, objects, strict=True):
                for name, parameter in twin.model.named_parameters():
                    parameter.grad = None if (grad := calls[-1][1][name]) is None else grad.clone()
                own["optimizer"].step(), own["scheduler"].step(), twin.model.zero_grad()
        saved = [{name: item.state_dict() for name, item in own.items()} for own in objects]
    return calls, saved[0]["model"]


def plain_call(twins, number):
    outputs, labels, gates = [], [], []
    for replica, twin in enumerate(twins):
        tokens, targets, side = twin.batch(number, replica)
        for rows in torch.arange(twin.size).tensor_split(twin.microbatches):
            outputs.append(
                forward(twin.model, tokens[rows], {name: value[rows] for name, value in side.items()})
            )
        labels.append(targets), gates.append(side["gate"])
    parts = 1 if twins[0].loss.adds_up else len(twins)  # any other loss is each replica's own
    loss = sum(map(twins[0].loss.function, torch.cat(outputs).chunk(parts), torch.cat(labels).chunk(parts)))
    loss = loss / parts
    loss.backward()
    grads = {}
    for name, _ in twins[0].model.named_parameters():
        found = [grad for twin in twins if (grad := twin.model.get_parameter(name).grad) is not None]
        grads[name] = sum(found[1:], found[0].clone()) if found else None
    for twin in twins[1:]:
        for name, buffer in twin.model.named_buffers():
            buffer.copy_(twins[0].model.get_buffer(name))
    return loss.detach(), grads, [gate.grad for gate in gates]


def drawn_plan(rng, layers, ranks):
    schedule, chunks = rng.choice(SCHEDULES)
    bounds = (0, *sorted(rng.sample(range(1, layers), ranks * chunks - 1)), layers)
    modes = rng.choice([POLICIES, *([mode] for mode in POLICIES)])
    assert all(start < end for start, end in pairwise(bounds))
    return Plan(schedule, chunks, bounds, tuple(rng.choice(modes) for _ in range(layers)))


def assert_close(found, expected, what):
    if not torch.is_tensor(expected):
        assert found == expected if expected is not None else found is None, what
        return
    assert found is not None and found.layout == expected.layout, what
    torch.testing.assert_close(
        found.to_dense().double(),
        expected.to_dense().double(),
        rtol=1e-4,
        atol=2e-5,
        msg=lambda text: f"{what}: {text}",
    )


def piped_run(seed, world, folder, calls, state):
    rng, plan = random.Random(-seed), None
    for half in (range(STEPS // 2), range(STEPS // 2, STEPS)):
        drawn = Drawn(seed, world)
        if plan is None or rng.random() < 0.6:
            plan = drawn_plan(rng, count_layers(drawn.model), world // drawn.replicas)
        options = {"num_microbatches": drawn.microbatches, "data_parallel": drawn.replicas, "timeout": 60}
        pipe = Pipeline(drawn.model, loss_fn=drawn.loss.function, plan=plan, **options)
        objects = drawn.optimizer(pipe.named_parameters())
        if half.start:
            load_checkpoint(folder, pipe, **objects)
        for step in half:
            for number in range(step * drawn.accumulate, (step + 1) * drawn.accumulate):
                tokens, targets, side = drawn.batch(number, pipe.replica)
                found = {"loss": pipe.step(tokens, targets, **side), "gate": side["gate"].grad}
                loss, grads, gates = calls[number]
                found |= {name: parameter.grad for name, parameter in pipe.named_parameters()}
                when = f"call {number} of {plan}, with the loss {drawn.loss.text}"
                yield found, {"loss": loss, "gate": gates[pipe.replica], **grads}, when
            for item in objects.values():
                item.step()
            pipe.zero_grad()
        if not half.start:
            save_checkpoint(folder, pipe, **objects)
    whole = pipe.full_state_dict()
    assert whole is None or list(whole) == list(state)
    yield whole or {}, state, "the last state"


def outcome(seed, folder):
    world, difference = dist.get_world_size(), None
    with warnings.catch_warnings(action="ignore"):
        doubtful, expected = Drawn(seed, world).doubtful, plain_run(seed, world)
        warnings.simplefilter("error", RevpipeWarning)
        try:
            # A rank that finds a difference goes on, since the others would wait for it.
            for found, wanted, when in piped_run(seed, world, folder, *expected):
                try:
                    for name, value in found.items():
                        assert_close(value, wanted[name], f"{name} in {when}")
                except AssertionError as error:
                    difference = difference or error
        except (ConfigError, StreamError) as error:
            if not doubtful or difference:
                raise difference or error from None
            return f"refused: {error}"
    if difference:
        raise difference
    return "same"


FIRST = int(os.environ.get("REVPIPE_FIRST_DRAW", "0"))
SEEDS = range(FIRST, FIRST + int(os.environ.get("REVPIPE_DRAWS", "32")))


# In draw 82 a checkpointed layer's graph outlives the step.
@pytest.mark.parametrize("seed", sorted({*SEEDS, 82}))
def test_a_drawn_model_gives_plain_autograds_results_or_is_refused_on_all_ranks(
    ranks, seed, tmp_path, record_property
):
    outcomes = ranks((1, 2, 2, 3, 2, 4)[seed % 6]).run(outcome, seed, tmp_path / "saved")
    assert len({found == "same" for found in outcomes}) == 1
    record_property("outcome", outcomes[0])
