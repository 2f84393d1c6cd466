"""The Pipeline that users train with."""

import hashlib
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from revpipe.checkpoint.gather import gathered_state
from revpipe.checkpoint.pretrained import save_pretrained
from revpipe.cutting import huggingface, kinds
from revpipe.cutting.layers import layers_of
from revpipe.cutting.materialize import materialize
from revpipe.cutting.pretrained import Pretrained
from revpipe.cutting.state_dicts import ModelState, containers_of
from revpipe.cutting.weights import Weights, usages
from revpipe.distributed.launch import default_device
from revpipe.distributed.mesh import Mesh
from revpipe.distributed.norm import grad_norm, multiply_gradients
from revpipe.errors import ConfigError
from revpipe.layers.layer import Layer
from revpipe.layers.modules import sequences_within
from revpipe.plan.choice import Choice, mixing_refusal
from revpipe.plan.losses import Unplanned
from revpipe.plan.plan import Plan
from revpipe.plan.planning import Planner
from revpipe.plan.request import Request
from revpipe.plan.sample import checked_sample
from revpipe.runtime import optimizers
from revpipe.runtime.call import Call
from revpipe.runtime.loss.criteria import Weighting
from revpipe.runtime.loss.mixing import mixes_samples
from revpipe.runtime.loss.objective import LossFn, Objective
from revpipe.runtime.step import Outcome, Step
from revpipe.runtime.worker import Worker
from revpipe.schedule.actions import Schedule
from revpipe.schedule.table import to_csv
from revpipe.spans import span
from revpipe.streams.checks import warn_of_drift


class Pipeline:
    """Cuts a model over the default process group (one rank if there is none) and trains it.

    Every rank builds the same Pipeline and makes the same calls on it. A *layer* is an ordinary module or
    one branch of a reversible block, and a *stage* is consecutive layers on one rank.

    Example:
        >>> blocks = [ReversibleBlock(nn.Linear(8, 8), nn.Linear(8, 8)) for _ in range(4)]
        >>> model = nn.Sequential(nn.Linear(3, 8), ReversibleSequence(blocks), nn.Linear(16, 2))
        >>> pipe = Pipeline(model, loss_fn=nn.CrossEntropyLoss(), num_microbatches=4)
        >>> optimizer = torch.optim.AdamW(pipe.parameters())
        >>> loss = pipe.step(torch.randn(16, 3), torch.randint(2, (16,)))
        >>> optimizer.step()

    Args:
        model: An `nn.Sequential`, or any module whose `forward` runs a list of blocks in turn. On the meta
            device, each rank gives memory only to its own layers.
        loss_fn: `loss_fn(output, target)` gives the loss of a batch. A step has its value and gradient on
            the whole batch, whatever the function.
        num_microbatches: Into how many a replica's batch is split, or `auto`, which needs `sample` or `plan`.
        schedule: A schedule's name, the path of a CSV file, or `auto`.
        chunks_per_rank: The number of stages on each rank, for `interleaved` and `looped-bfs`.
        activations: What layers keep for backward: `store`, `selective`, `checkpoint`, `reverse`, `restart`,
            `reverse-stage`, or `auto`.
        data_parallel: The number of replicas of the whole pipeline.
        loss_weight: `loss_weight(target)` declares that the loss is the mean of the microbatches' losses
            with those weights. By default the pipeline finds out how they add up.
        memory_budget: The bytes of activation memory that the planner may use on each rank.
        timeout: The seconds to wait for another rank.
        partition: Where to cut: `cost` (the default), `even`, `parameters`, `time`, each stage's number of
            layers, or the names of the layers that begin the second and later stages.
        sample: `(inputs, targets)` or `(inputs, targets, side inputs)`, for the planner to measure.
        plan: A Plan or its file, in place of `schedule`, `partition` and `activations`.
        device: By default the model's GPU, or else the device of `init_distributed`, or else this rank's
            GPU if the process group is NCCL.
        compile: Whether to `torch.compile` each layer.
        blocks: The dotted path of the model's list of blocks, or several. It is found if there is no doubt.
        weights: A folder of safetensors files, from which each rank reads its own tensors.
        device_mesh: A torch DeviceMesh with the dimension `pp`, and optionally `dp` and `tp`, in place of the
            default process group and `data_parallel`.
        loss_over: `batch` calls the loss once on all of a replica's outputs. `auto` does so only if the
            microbatches' losses do not add up.

    Raises:
        ConfigError: On all ranks, for a bad argument or batch, or if the ranks were given different ones.
        StreamError: From a step whose gradient would have been wrong. It leaves no gradient behind.
        RankError: If another rank failed or stopped answering. The pipeline is then closed.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        loss_fn: LossFn,
        num_microbatches: int | str,
        schedule: str | Path = "1f1b",
        chunks_per_rank: int = 1,
        activations: str = "reverse",
        data_parallel: int = 1,
        loss_weight: Callable[[Any], Any] | None = None,
        memory_budget: int | None = None,
        timeout: float = 600.0,
        partition: str | Sequence[int] | Sequence[str] | None = None,
        sample: tuple[Any, ...] | None = None,
        plan: Plan | str | Path | None = None,
        device: torch.device | str | None = None,
        compile: bool = False,
        blocks: str | Sequence[str] | None = None,
        weights: str | Path | None = None,
        device_mesh: Any = None,
        loss_over: str = "auto",
    ) -> None:
        self._model, layers = model, layers_of(model, blocks)
        optimizers.refuse_wrappers(model)
        kinds.refuse_unreversed(model)
        tensors, objective = usages(layers), Objective.checked(loss_fn, loss_weight, loss_over)
        if objective.runs_head and layers[0].host:
            raise ConfigError(
                "ChunkedCrossEntropy runs the last layer of an nn.Sequential, but this model's own forward "
                "makes the logits; use torch's cross_entropy on them"
            )
        request = Request.checked(
            schedule, num_microbatches, chunks_per_rank, activations, partition, memory_budget
        )
        self.device = default_device(model) if device is None else torch.device(device)
        if self.device.type == "cuda":
            torch.cuda.set_device(torch.cuda.current_device() if self.device.index is None else self.device)
            self.device = torch.device("cuda", torch.cuda.current_device())
        self.mesh = mesh = Mesh(data_parallel, self.device, timeout, device_mesh)
        self.steps = 0  # calls of `step` so far; part of the key to the random numbers
        self.drift = 0.0  # the last step's largest relative error of a rebuilt float stream
        self.metrics: dict[str, float] = {}  # of the last call, from `add_loss` and `log_metric`
        self.loss_scale: float | None = None  # set by a LossScaler

        with mesh.control.together():
            self._choice = Choice(
                Planner(mesh, layers, request, objective, compile), plan, sample is not None
            )
            given = None if sample is None else checked_sample(sample)
            pretrained = None if weights is None else Pretrained(weights, model, layers)
            tensors = pretrained.usages if pretrained else tensors
        identity = _identity(layers, request, self.plan, self.schedule, mesh.replicas)
        given_too = {"sample": sample is not None, "weights": weights is not None, "loss_over": loss_over}
        mesh.control.agree({**identity, **given_too, "kind of loss": objective.is_declared})
        seed = mesh.control.gather(torch.initial_seed())[0]
        if isinstance(loss_fn, nn.Module):
            loss_fn.to(self.device)  # class weights, say
        if plan is None and request.activations != "auto":
            for sequence in (sequence for layer in layers for sequence in sequences_within(layer.module)):
                sequence.activations = request.activations

        # Without a sample the layers are placed now, and the first batch decides the rest of the plan.
        if self._choice.is_open and given:
            self._choice.measure(given, placed=False)

        owners = self.plan.owners(self.schedule)
        self._layers = {layer.index: layer for layer in layers if owners[layer.index] == mesh.pp_rank}
        self.layer_names = [layer.name for layer in layers]
        lost_adapter = huggingface.lost_adapter(model)
        with mesh.control.together():
            materialize(list(self._layers.values()), self.device, seed, pretrained, model)
        if compile:
            self._layers = {index: layer.compiled() for index, layer in self._layers.items()}
        self.weights = Weights(tensors, self._layers, owners, containers_of(model, layers))
        self._worker = Worker(mesh, layers, self._layers, self.weights, objective)
        self._worker.await_load(lost_adapter, huggingface.LOST_ADAPTER)
        self._follow_plan()
        self.model_state = ModelState(model, layers, self._layers, self._worker.other_ranks)
        self._guard = optimizers.Guard(mesh, self.weights)
        self._may_mix, self._has_told = self._choice.chooses_microbatches, objective.over_batch
        if pretrained:
            self._worker.other_ranks.give_up(with_meta=False)

    def _follow_plan(self) -> None:
        self._worker.follow(self.schedule, self.plan.bounds, self.plan.activations)

    def repeat_microbatches(self, earlier: Plan, replicas: int) -> None:
        """If the planner chose them, take those of an earlier run instead. `load_checkpoint` calls this."""
        if self._choice.repeat(earlier, replicas):
            self._follow_plan()

    @property
    def fraction_bits(self) -> dict[str, int]:
        """The present grid of each exact stream that follows its values, by the name of its first branch."""
        return self._worker.grids.everywhere()

    @fraction_bits.setter
    def fraction_bits(self, bits: dict[str, int]) -> None:
        self._worker.grids.restore(bits)

    @property
    def plan(self) -> Plan:
        """The one in force."""
        return self._choice.plan

    @property
    def schedule(self) -> Schedule:
        return self._choice.schedule

    @property
    def num_microbatches(self) -> int:
        """Into how many a replica's batch is split."""
        return self.schedule.microbatches

    @property
    def replica(self) -> int:
        """Which of the `data_parallel` replicas this rank belongs to, and so whose batch it passes."""
        return self.mesh.replica

    @property
    def replica_group(self) -> Any:
        """The process group of the ranks that hold copies of this one's layers."""
        return self.mesh.replica_group() or self.mesh.group_of_one()

    @property
    def is_first(self) -> bool:
        """Whether this rank uses the inputs."""
        return self.schedule.placement[0] == self.mesh.pp_rank

    @property
    def is_last(self) -> bool:
        """Whether this rank uses the targets, and gets the outputs of `predict`."""
        return self.schedule.placement[-1] == self.mesh.pp_rank

    @property
    def bytes_sent(self) -> int:
        """Activations and gradients that this rank has sent to other stages so far."""
        return self._worker.transport.bytes_sent

    def step(self, inputs: Any, targets: Any, **side: Any) -> Tensor:
        """Add the batch's gradient to `.grad`, and return its loss (a CPU scalar) on every rank."""
        if self._choice.is_open:
            self._choice.measure((inputs, targets, side), placed=True)
            self._follow_plan()
        try:
            with span("step"):
                outcome = self._run("step", inputs, targets, side)
        except Unplanned as found:
            self._choice.replan((inputs, targets, side), found.weighting, has_begun=self.steps > 0)
            self._follow_plan()
            return self.step(inputs, targets, **side)
        self.steps += 1
        self.drift = outcome.drift
        warn_of_drift(self.drift)
        return outcome.loss

    def evaluate(self, inputs: Any, targets: Any, **side: Any) -> Tensor:
        """The batch's loss in eval mode, on every rank."""
        with self._worker.in_eval_mode():
            return self._run("evaluate", inputs, targets, side).loss

    def predict(self, inputs: Any, **side: Any) -> Any:
        """The model's outputs in eval mode on the rank with the last stage, and None on the others."""
        with self._worker.in_eval_mode():
            return self._run("predict", inputs, None, side).predictions

    def loss_shares(self, batches: Sequence[tuple[Any, Any]], training: bool = True) -> list[float]:
        """Return the weight of each batch's loss in the loss of all of them. The weights add up to 1.

        A batch is `(inputs, targets)`, each a list of microbatches or None. Every rank must call this.
        """
        worker = self._worker
        inputs, targets = (
            None if own[0] is None else [item for items in own for item in items]
            for own in zip(*batches, strict=True)
        )
        with nullcontext() if training else worker.in_eval_mode(), worker.other_ranks.absent(for_good=False):
            call = Call(worker, "weigh" if training else "evaluate", self.steps, inputs, targets, {})
            return call.shares_by_batch([len(own[0] or own[1] or ()) for own in batches])

    @torch.compiler.disable  # within a training step that the caller has compiled
    def _run(self, name: str, inputs: Any, targets: Any, side: dict[str, Any]) -> Outcome:
        worker, trains = self._worker, name == "step"
        with torch.inference_mode(False) if trains else nullcontext(), worker.other_ranks.absent(trains):
            call = Call(worker, name, self.steps, inputs, targets, side)
            if trains and self._may_mix and not call.is_listed:
                if mixes_samples(call):
                    raise mixing_refusal("a layer")
                self._may_mix = False
            outcome = Step(call, self.loss_scale, self._prepare).run()
        self.metrics = outcome.metrics
        return outcome

    def _prepare(self, weighting: Weighting) -> None:
        self._choice.prepare(weighting)
        if (weighting.waits or weighting.merges) and not self._has_told:
            self._has_told = True
            if self.mesh.rank == 0:
                how = (
                    "it is called once, on all outputs"
                    if weighting.waits
                    else "a batch runs as one microbatch"
                )
                how += ", in each replica by itself" * (self.mesh.replicas > 1)
                print(
                    f"revpipe: the microbatches' losses do not add up to the batch's, so {how}",
                    file=sys.stderr,
                )

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """This rank's parameters, under their names in the uncut model."""
        return self.weights.named(parameters=True)  # type: ignore[return-value]

    def parameters(self) -> Iterator[nn.Parameter]:
        return (parameter for _, parameter in self.named_parameters())

    def named_buffers(self) -> Iterator[tuple[str, Tensor]]:
        return self.weights.named(parameters=False)

    def state_dict(self) -> dict[str, Any]:
        """This rank's part of the uncut model's state dict."""
        return self.model_state.state_dict()

    def full_state_dict(self) -> dict[str, Any] | None:
        """A copy of the uncut model's state dict on the CPU of rank 0, and None on the other ranks."""
        return gathered_state(self.mesh, self.model_state)

    def save_pretrained(self, folder: str | Path) -> None:
        """Write a Hugging Face or peft model for `from_pretrained`. Every rank must call this."""
        save_pretrained(Path(folder), self._model, self)

    def zero_grad(self) -> None:
        for parameter in self.parameters():
            parameter.grad = None

    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Clip by the whole model's gradient norm, and return that norm."""
        if not max_norm > 0:
            raise ConfigError(f"max_norm must be positive, not {max_norm}")
        norm = grad_norm(self.mesh, self.weights)
        multiply_gradients(self.parameters(), (max_norm / (norm + 1e-6)).clamp(max=1.0))
        return norm.to(torch.get_default_dtype())


def _identity(
    layers: list[Layer], request: Request, plan: Plan, schedule: Schedule, replicas: int
) -> dict[str, Any]:
    """All that ranks must have in common, lest they wait for each other for ever."""

    def digest(value: object) -> str:
        return hashlib.sha256(repr(value).encode()).hexdigest()[:8]

    shapes = [
        (layer.name, layer.settings(), [(name, t.shape, t.dtype) for name, t in layer.named_tensors()])
        for layer in layers
    ]
    return {
        **vars(request),
        "data_parallel": replicas,
        "model": f"{len(layers)} layers with digest {digest(shapes)}",
        "plan": digest((plan.bounds, plan.activations, plan.branch_chunks, to_csv(schedule))),
    }
