"""The Pipeline that users train with."""

import hashlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from revpipe.checkpoint.gather import gathered_state
from revpipe.checkpoint.pretrained import save_pretrained
from revpipe.cutting.foreign import take_over
from revpipe.cutting.layers import layers_of
from revpipe.cutting.materialize import materialize
from revpipe.cutting.pretrained import Pretrained
from revpipe.cutting.state_dicts import ModelState
from revpipe.cutting.weights import Weights, usages
from revpipe.distributed.launch import default_device
from revpipe.distributed.mesh import Mesh
from revpipe.distributed.norm import grad_norm, multiply_gradients
from revpipe.errors import ConfigError, RevpipeWarning
from revpipe.layers.layer import Layer
from revpipe.layers.modules import sequences_within
from revpipe.loss import ChunkedCrossEntropy
from revpipe.plan.choice import Choice
from revpipe.plan.plan import Plan
from revpipe.plan.planning import Planner
from revpipe.plan.request import Request
from revpipe.plan.sample import checked_sample
from revpipe.runtime.objective import LossFn, Objective
from revpipe.runtime.step import Outcome, Step
from revpipe.runtime.worker import Worker
from revpipe.schedule.actions import Schedule
from revpipe.schedule.table import to_csv
from revpipe.spans import span
from revpipe.streams.checks import warn_of_coarse_grid, warn_of_drift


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
        loss_fn: `loss_fn(output, target)` gives a microbatch's mean loss, or is one of torch's sums.
        num_microbatches: Into how many a replica's batch is split, or `auto`, which needs `sample` or `plan`.
            Use `auto` only if neither the loss nor a layer mixes the samples of a microbatch.
        schedule: A schedule's name, the path of a CSV file, or `auto`.
        chunks_per_rank: The number of stages on each rank, for `interleaved` and `looped-bfs`.
        activations: What layers keep for backward: `store`, `selective`, `checkpoint`, `reverse`, `restart`,
            `reverse-stage`, or `auto`.
        data_parallel: The number of replicas of the whole pipeline.
        loss_weight: `loss_weight(target)` gives a microbatch's weight in the mean. By default it is what
            torch's own loss divided by, or else the microbatch's size.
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
    ) -> None:
        self._model, layers = model, layers_of(model, blocks)
        tensors, stale = usages(layers), take_over(layers)
        if isinstance(loss_fn, type):
            raise ConfigError(f"loss_fn is a class; pass {loss_fn.__name__}()")
        if not callable(loss_fn):
            raise ConfigError(f"loss_fn must be callable, not a {type(loss_fn).__name__}")
        if isinstance(loss_fn, nn.Module) and any(p.requires_grad for p in loss_fn.parameters()):
            raise ConfigError(
                "loss_fn has parameters, which no rank would train; move them into the last layer"
            )
        if isinstance(loss_fn, ChunkedCrossEntropy) and layers[0].host:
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

        if isinstance(loss_fn, ChunkedCrossEntropy):
            loss_weight = loss_weight or loss_fn.weight
        objective = Objective(loss_fn, loss_weight)
        with mesh.control.together():
            self._choice = Choice(
                Planner(mesh, layers, request, objective, compile), plan, sample is not None
            )
            given = None if sample is None else checked_sample(sample)
            pretrained = None if weights is None else Pretrained(weights, model, layers, tensors)
        identity = _identity(layers, request, self.plan, self.schedule, mesh.replicas)
        mesh.control.agree({**identity, "sample": sample is not None, "weights": weights is not None})
        seed = mesh.control.gather(torch.initial_seed())[0]
        if isinstance(loss_fn, nn.Module):
            loss_fn.to(self.device)  # class weights, say
        objective.warn_if_doubtful()
        if plan is None and request.activations != "auto":
            for sequence in (sequence for layer in layers for sequence in sequences_within(layer.module)):
                sequence.activations = request.activations

        # Without a sample the layers are placed now, and the first batch decides the rest of the plan.
        if self._choice.is_open and given:
            self._choice.measure(given, placed=False)

        owners = self.plan.owners(self.schedule)
        self._layers = {layer.index: layer for layer in layers if owners[layer.index] == mesh.pp_rank}
        if not pretrained and (left := self._layers.keys() & stale):
            warnings.warn(
                f"another rank trained layer {layers[min(left)].name} in an earlier Pipeline, or loaded it, "
                "and this rank's is as it was built; load a checkpoint, or pipe.full_state_dict() of the "
                "earlier one",
                RevpipeWarning,
                stacklevel=2,
            )
        self.layer_names = [layer.name for layer in layers]
        with mesh.control.together():
            materialize(list(self._layers.values()), self.device, seed, pretrained, model)
        if compile:
            self._layers = {index: layer.compiled() for index, layer in self._layers.items()}
        self.weights = Weights(tensors, self._layers, owners)
        self._worker = Worker(mesh, layers, self._layers, self.weights, objective)
        self._follow_plan()
        self.model_state = ModelState(model, layers, self._layers, self._worker.foreign)
        if pretrained or stale:
            self._worker.foreign.outdate()

    def _follow_plan(self) -> None:
        self._worker.follow(self.schedule, self.plan.bounds, self.plan.activations)

    def repeat_microbatches(self, earlier: Plan, replicas: int) -> None:
        """If the planner chose them, take those of an earlier run instead. `load_checkpoint` calls this."""
        if self._choice.repeat(earlier, replicas):
            self._follow_plan()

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
        with span("step"):
            outcome = self._run("step", inputs, targets, side)
        self.steps += 1
        self._worker.foreign.outdate()
        self.drift = outcome.drift
        warn_of_drift(self.drift)
        return outcome.loss

    def evaluate(self, inputs: Any, targets: Any, **side: Any) -> Tensor:
        """The batch's loss in eval mode, on every rank."""
        with self._in_eval_mode():
            return self._run("evaluate", inputs, targets, side).loss

    def predict(self, inputs: Any, **side: Any) -> Any:
        """The model's outputs in eval mode on the rank with the last stage, and None on the others."""
        with self._in_eval_mode():
            return self._run("predict", inputs, None, side).predictions

    @torch.compiler.disable  # within a training step that the caller has compiled
    def _run(self, call: str, inputs: Any, targets: Any, side: dict[str, Any]) -> Outcome:
        with torch.inference_mode(False) if call == "step" else nullcontext():
            outcome = Step(self._worker, call, self.steps, self.loss_scale).run(inputs, targets, side)
        self.metrics = outcome.metrics
        for doubt in outcome.doubts:
            if doubt not in self._worker.warned:
                self._worker.warned.add(doubt)
                warnings.warn(doubt, RevpipeWarning, stacklevel=4)
        warn_of_coarse_grid(outcome.extents)
        return outcome

    @contextmanager
    def _in_eval_mode(self) -> Iterator[None]:
        flags = [(module, module.training) for module in self._model.modules()]
        for layer in self._layers.values():
            layer.whole().eval()
        for module, _ in flags:  # a model's own forward may ask, on any rank
            module.training = False
        try:
            yield
        finally:
            for module, training in flags:
                module.training = training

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
