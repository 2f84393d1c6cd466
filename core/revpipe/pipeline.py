"""The Pipeline that users train with."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from revpipe.checkpoint.gather import gathered_state
from revpipe.checks import optimizers
from revpipe.cutting.materialize import materialize
from revpipe.cutting.state_dicts import ModelState
from revpipe.cutting.weights import Weights, usages
from revpipe.distributed.launch import select_device
from revpipe.distributed.mesh import Mesh
from revpipe.distributed.norm import grad_norm, multiply_gradients
from revpipe.errors import ConfigError
from revpipe.huggingface import adapters
from revpipe.huggingface.generation import generate
from revpipe.huggingface.loading import Pretrained
from revpipe.huggingface.models import initialisers
from revpipe.huggingface.reversible import refuse_unreversed
from revpipe.huggingface.saving import save_pretrained
from revpipe.layers.layer import Layer
from revpipe.own_forward.model import layered
from revpipe.own_forward.reversed_list import is_made_reversible
from revpipe.plan.current import CurrentPlan, ReplanNeeded
from revpipe.plan.overview import overview
from revpipe.plan.plan import Plan
from revpipe.plan.planning import Planner
from revpipe.plan.request import Request
from revpipe.plan.sample import checked_sample
from revpipe.reversible.modules import sequences_within
from revpipe.runtime.agreement import EVALUATE, LOSS_SHARES, PREDICT, STEP, Purpose
from revpipe.runtime.attempt import Result
from revpipe.runtime.call import Call
from revpipe.runtime.inference import infer
from revpipe.runtime.loss.objective import LossFn, Objective
from revpipe.runtime.training import train_step
from revpipe.runtime.worker import Worker
from revpipe.schedule.actions import Schedule
from revpipe.schedule.pace import Pace
from revpipe.schedule.table import to_csv
from revpipe.shards import sharded_like
from revpipe.spans import span
from revpipe.streams.checks import warn_of_drift


class Pipeline:
    """Cuts a model over the default process group (one rank if there is none) and trains it.

    Every rank builds the same Pipeline and makes the same calls on it. A *layer* is an ordinary module or
    one branch of a reversible block, and a *stage* is consecutive layers on one rank. Nested `nn.Sequential`s
    are opened up. `print(pipe)` shows the schedule, the cut, the policies and each rank's parameters, and one
    rank can do that alone.

    A parameter has several copies if there are replicas, or if it is tied across stages. All copies start
    from the first rank's values, and every step checks that they are still equal. After each step, every
    replica takes over the first replica's buffers, except those that differ in shape.

    Dropout's masks depend only on the seed of `torch.manual_seed`, the step, the replica, the microbatch and
    the layer. So with the same seed, kind of device and number of threads, a run gives the same bits on any
    cut, schedule and policy. Sums change their order only with another number of replicas or microbatches,
    with other chunks or tiles, or for a parameter that more than four layers share. On a GPU the same bits
    also need `torch.use_deterministic_algorithms(True)`, since fused attention's backward otherwise adds in
    any order. Activations are rebuilt exactly without it.

    Example:
        >>> blocks = [ReversibleBlock(nn.Linear(8, 8), nn.Linear(8, 8)) for _ in range(4)]
        >>> model = nn.Sequential(nn.Linear(3, 8), ReversibleSequence(blocks), nn.Linear(16, 2))
        >>> pipe = Pipeline(model, loss_fn=nn.CrossEntropyLoss(), num_microbatches=4)
        >>> optimizer = torch.optim.AdamW(pipe.parameters())
        >>> loss = pipe.step(torch.randn(16, 3), torch.randint(2, (16,)))
        >>> optimizer.step()

    Args:
        model: An `nn.Sequential`, or any module whose `forward` runs a list of blocks in turn. On the meta
            device, each rank gives memory only to its own layers. It initialises them by their modules'
            `reset_parameters()`, children first, from a seed that depends on the layer alone. A shared tensor
            is initialised by the first layer that uses it, and one that nothing initialises is an error.
        loss_fn: `loss_fn(output, target)` gives the loss of a batch. A step has its value and gradient on
            the whole batch, whatever the function. Its trained parameters belong in the model's last layer.
        num_microbatches: Into how many a replica's batch is split, or `auto`, which needs `sample` or `plan`.
            A batch with fewer samples is split into fewer.
        schedule: A schedule's name, the path of a CSV file, or `auto`.
        chunks_per_rank: The number of stages on each rank, for `interleaved`, `looped-bfs` and `tapered-v`.
            The last has at least 2, and `zb-v` always has 2.
        activations: What layers keep for backward: `store`, `selective`, `checkpoint`, `nested`, `offload`,
            `reverse`, `restart`, `reverse-stage`, or `auto`. It overrides the policy of each
            ReversibleSequence, except that `auto` leaves those inside your own modules alone. Under
            `reverse`, layers that cannot be reversed are recomputed. Under `nested`, reversible branches are
            checkpointed. A compiled layer hides its products, so under `selective` it keeps only its input.
        data_parallel: The number of replicas of the whole pipeline. If each has P ranks, rank r belongs to
            replica r // P.
        loss_weight: `loss_weight(target)` declares that the loss is the mean of the microbatches' losses
            with those weights, over all replicas. By default the pipeline finds out how they add up.
        memory_budget: The activation memory that the planner may use on each rank: bytes, or such as `8GiB`.
        timeout: The seconds to wait for another rank.
        partition: Where to cut. Give each stage's number of layers, or the names from `layer_names` at which
            the second and later stages begin, or what the stages should have about equally:

            - `cost`, the default, is arithmetic, as estimated from the sizes of the weight matrices.
              Embedding tables count as free. The head counts if it has an output for each row of such a
              table, or has the class of the layer before it. The estimate would be wrong for a model with
              convolutions or with blocks of several widths, so that is cut as by `even`.
            - `even` is the number of layers. Layers without parameters, and a first or last layer unlike
              its neighbour, are not counted.
            - `parameters` is the number of parameters.
            - `time` is measured on `sample`. Use it for convolutions, for blocks of several widths, and for
              a mixture of experts.

            Under `tapered-v`, `cost` and `time` make the ranks equal and the stages unequal. No other cut
            is tapered.
        sample: `(inputs, targets)` or `(inputs, targets, side inputs)`, for the planner to measure.
        plan: A Plan or its file, in place of `schedule`, `partition` and `activations`.
        device: By default the model's GPU, or else the device of `init_distributed`, or else this rank's
            GPU if the process group is NCCL, or else the CPU.
        compile: Whether to `torch.compile` each layer.
        blocks: The dotted path of the model's list of blocks, or several. It is found if there is no doubt.
        weights: A safetensors file or a folder of them, from which each rank reads its own tensors, in the
            type that the model has. A Hugging Face model gets what `from_pretrained` would give it: converted
            names and layouts, the folder's own head even if the config ties it, the modules that stay in
            fp32, and the generation config. For any other model the files need its state dict's keys. What
            they lack after the last block, such as a new head, is initialised with a warning. Any other
            missing weight is an error.
        device_mesh: A torch DeviceMesh with the dimension `pp`, and optionally `dp` and `tp`, in any order.
            It takes the place of the default process group and `data_parallel`. Ranks that it leaves out
            build no Pipeline on it. "Rank 0" is then its lowest rank, and errors number the ranks within it.
        loss_over: `batch` calls the loss once on all of a replica's outputs. `auto` does so only if the
            microbatches' losses do not add up.
        total_memory: A budget for all that a rank holds: weights, gradients, AdamW's state and activations.
            On a GPU, `auto` with neither budget takes 90% of what is free, or if nothing fits into that,
            the plan that needs least.

    Raises:
        ConfigError: On all ranks, for a bad argument or batch, or if the ranks were given different ones.
        StreamError: From a step whose gradient would have been wrong. It leaves no gradient behind.
        RankError: If another rank failed or stopped answering. The pipeline is then closed.

    Attributes:
        device: This rank's device.
        layer_names: The names of all the model's layers, in their order.
        metrics: The last call's values from `log_metric` and `add_loss`, by name, on every rank.
        is_loss_unsplit: Whether the last call's loss took all of a replica's outputs at once.
        drift: The largest relative error of a rebuilt float stream in the last step.
        steps: The number of steps taken so far.
        mesh: The ranks. `mesh.gather(item)` returns every rank's `item`, on every rank.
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
        memory_budget: float | str | None = None,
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
        total_memory: float | str | None = None,
    ) -> None:
        self._model = layered(model, blocks)
        optimizers.refuse_wrappers(model)
        refuse_unreversed(model)
        usages(self._model)  # refuses lazy modules
        objective = Objective.checked(loss_fn, loss_weight, loss_over)
        request = Request.checked(
            schedule, num_microbatches, chunks_per_rank, activations, partition, memory_budget, total_memory
        )
        self.device = select_device(model, device)
        self.mesh = mesh = Mesh(data_parallel, self.device, timeout, device_mesh)
        self.layer_names = [layer.name for layer in self._model.layers]
        self.steps = 0  # calls of `step` so far; part of the key to the random numbers
        self.drift = 0.0  # the last step's largest relative error of a rebuilt float stream
        self.metrics: dict[str, float] = {}  # of the last call, from `add_loss` and `log_metric`
        self.is_loss_unsplit = False  # in the last call, it took all of a replica's outputs at once
        self.loss_scale: float | None = None  # set by a LossScaler

        with mesh.control.together():
            planner = Planner(mesh, self._model, request, objective, compile, initialisers)
            self._current = CurrentPlan(planner, plan, has_sample=sample is not None)
            given = None if sample is None else checked_sample(sample)
            pretrained = None if weights is None else Pretrained(weights, self._model)
        identity = _identity(self._model.layers, request, self.plan, self.schedule, mesh.replicas)
        given_too = {"sample": sample is not None, "weights": weights is not None, "loss_over": loss_over}
        mesh.control.agree({**identity, **given_too, "kind of loss": objective.is_declared})
        seed = mesh.control.gather(torch.initial_seed())[0]
        if isinstance(loss_fn, nn.Module):
            loss_fn.to(self.device)  # class weights, say
        # A sequence inside a layer is not planned. It takes a policy that the user names, or keeps its own.
        if plan is None and request.activations != "auto":
            for layer in self._model.layers:
                for sequence in sequences_within(layer.module):
                    sequence.activations = request.activations

        # Without a sample the layers are placed now, and the first batch decides the rest of the plan.
        if self._current.needs_planning and given:
            self._current.measure(given, placed=False)
        self._place_layers(objective, seed, pretrained, compile)
        self._guard = optimizers.Guard(mesh, self.weights)

    def _place_layers(
        self, objective: Objective, seed: int, pretrained: Pretrained | None, compile: bool
    ) -> None:
        """Give this rank's layers their memory, and make its stages of them."""
        model, mesh, owners = self._model, self.mesh, self.plan.owners(self.schedule)
        own = [layer for layer in model.layers if owners[layer.index] == mesh.pp_rank]
        lost_adapter = adapters.lost_adapter(model.module)
        with mesh.control.together():
            materialize(model, own, self.device, seed, initialisers, pretrained)
        layers = {layer.index: layer.compiled() if compile else layer for layer in own}
        self.weights = Weights(model, layers, owners)
        self._worker = worker = Worker(mesh, model, layers, self.weights, objective)
        worker.await_load(lost_adapter, adapters.LOST_ADAPTER)
        self._follow_plan()
        self.model_state = ModelState(model, layers, worker.other_ranks, is_made_reversible(model.module))
        if pretrained:
            worker.other_ranks.give_up(with_meta=False)

    def __repr__(self) -> str:
        return overview(self.mesh, self._model.layers, self.weights, self.plan, self.schedule)

    def _follow_plan(self) -> None:
        self._worker.build_stages(self.schedule, self.plan.bounds, self.plan.activations, self.pace)

    def repeat_microbatches(self, earlier: Plan, replicas: int) -> None:
        """If the planner chose them, take those of an earlier run instead. `load_checkpoint` calls this."""
        if self._current.repeat(earlier, replicas):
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
        """The plan in force."""
        return self._current.plan

    @property
    def schedule(self) -> Schedule:
        return self._current.schedule

    @property
    def pace(self) -> Pace:
        """The lengths of passes by which the transfers are placed: the plan's, or else estimated ones."""
        return self._current.pace

    @property
    def num_microbatches(self) -> int:
        """The number of microbatches into which a replica's batch is split."""
        return self.schedule.microbatches

    @property
    def replica(self) -> int:
        """The number of this rank's replica, which says whose batch it passes."""
        return self.mesh.replica

    @property
    def replica_group(self) -> Any:
        """The process group of the ranks that hold copies of this one's layers.

        It is None if no process group was started.
        """
        return self.mesh.replica_group() or self.mesh.group_of_one()

    @property
    def is_first(self) -> bool:
        """It is true if this rank uses the inputs."""
        return self.schedule.placement[0] == self.mesh.pp_rank

    @property
    def is_last(self) -> bool:
        """It is true if this rank uses the targets, and gets the outputs of `predict`."""
        return self.schedule.placement[-1] == self.mesh.pp_rank

    @property
    def bytes_sent(self) -> int:
        """The bytes of activations and gradients that this rank has sent to other stages so far."""
        return self._worker.transport.bytes_sent

    def step(self, inputs: Any, targets: Any, **side: Any) -> Tensor:
        """Add the batch's gradient to `.grad`, and return its loss (a CPU scalar) on every rank.

        It honours an enclosing `torch.autocast`, and also works under `no_grad` and `inference_mode`. Call it
        several times to accumulate gradients. If every target is ignored, the loss is NaN and no gradient is
        added. Ranks that pass the same argument must pass the same values, and they compare a sample of them.

        Args:
            inputs: The batch, or a list of microbatches, each of which may have another shape. For a model
                with a forward of its own, a batch is that forward's first argument or a mapping of its
                keywords. A rank that does not use it may pass None.
            targets: The second argument of `loss_fn`, in the same form. Only the last rank needs it.
            side: Side inputs, such as a mask. Each goes to the layers whose `forward` names it, also inside
                an `nn.Sequential` or a wrapper that takes `**kwargs`, and a name that no layer takes is an
                error. A tensor has a row for every sample. A list or NumPy array with an item for each sample
                is split likewise, also inside a dict, but a tuple is not. One that needs a gradient gets the
                sum over all stages, on every rank that passed it. If it comes from a module outside the
                pipeline, that module's gradients are averaged over the replicas.
        """
        if self._current.needs_planning:
            self._current.measure((inputs, targets, side), placed=True)
            self._follow_plan()
        try:
            with span("step"):
                result = self._train(inputs, targets, side)
        except ReplanNeeded as found:
            self._current.replan((inputs, targets, side), found.weighting, has_begun=self.steps > 0)
            self._follow_plan()
            return self.step(inputs, targets, **side)
        self.steps += 1
        self.drift, self.metrics, self.is_loss_unsplit = result.drift, result.metrics, result.is_unsplit
        warn_of_drift(self.drift)
        return result.loss

    @torch.compiler.disable  # within a training step that the caller has compiled
    def _train(self, inputs: Any, targets: Any, side: dict[str, Any]) -> Result:
        with torch.inference_mode(False), self._worker.other_ranks.absent(for_good=True):
            call = Call(self._worker, STEP, self.steps, inputs, targets, side)
            self._current.refuse_mixing(call)
            return train_step(call, self.loss_scale, self._current.check_weighting)

    def evaluate(self, inputs: Any, targets: Any, **side: Any) -> Tensor:
        """Return the batch's loss in eval mode, on every rank. The arguments are those of `step`."""
        return self._infer(EVALUATE, inputs, targets, side)[0]

    def predict(self, inputs: Any, **side: Any) -> Any:
        """Return the model's outputs in eval mode on the rank with the last stage, and None on the others.

        The arguments are those of `step`, and a list of microbatches gives a list. An output without rows,
        such as a model's own loss, has an entry for each microbatch.
        """
        return self._infer(PREDICT, inputs, None, side)[1]

    @torch.compiler.disable
    def generate(self, inputs: Any = None, **options: Any) -> Any:
        """Run the model's own `generate` with those options, and return its tokens on every rank.

        Each stage keeps the cache of its layers. The first rank's prompts, options, streamer and random
        numbers count, and each replica has its own prompts. A list of batches as `inputs` gives a list of
        results. It changes neither gradients nor dropout, so it may be called between steps. A model of your
        own needs a `generate` that calls `self(...)`, and one with a cache of its own kind needs
        `use_cache=False`.

        Raises:
            ConfigError: For an encoder-decoder model, tensor parallelism, peft's prompt learning and
                `adapter_names`, `guidance_scale`, `custom_generate`, and a cache or `cache_implementation`
                of your own.
            StreamError: If a later token overflows the exact stream's grid.
        """
        return generate(self._worker, self.steps, inputs, options)

    @torch.compiler.disable
    def _infer(self, purpose: Purpose, inputs: Any, targets: Any, side: dict[str, Any]) -> tuple[Tensor, Any]:
        with self._worker.in_eval_mode(), self._worker.other_ranks.absent(for_good=False):
            result, outputs = infer(Call(self._worker, purpose, self.steps, inputs, targets, side))
        self.metrics, self.is_loss_unsplit = result.metrics, result.is_unsplit
        return result.loss, outputs

    def loss_shares(self, batches: Sequence[tuple[Any, Any]], training: bool = True) -> list[float]:
        """Return the weight of each batch's loss in the loss of all of them. The weights add up to 1.

        They serve to accumulate over padded batches. A batch is `(inputs, targets)`, each a list of
        microbatches or None. Without `training`, the model is in eval mode. Every rank must call this.
        """
        worker = self._worker
        inputs, targets = (
            None if own[0] is None else [item for items in own for item in items]
            for own in zip(*batches, strict=True)
        )
        with nullcontext() if training else worker.in_eval_mode(), worker.other_ranks.absent(for_good=False):
            call = Call(worker, LOSS_SHARES if training else EVALUATE, self.steps, inputs, targets, {})
            return call.shares_by_batch([len(own[0] or own[1] or ()) for own in batches])

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """Return this rank's parameters, under their names in the uncut model."""
        return self.weights.named(parameters=True)  # type: ignore[return-value]

    def parameters(self) -> Iterator[nn.Parameter]:
        """Return this rank's parameters, for its optimizer."""
        return (parameter for _, parameter in self.named_parameters())

    def named_buffers(self) -> Iterator[tuple[str, Tensor]]:
        """Return this rank's buffers, under their names in the uncut model."""
        return self.weights.named(parameters=False)

    def state_dict(self) -> dict[str, Any]:
        """Return this rank's part of the uncut model's state dict."""
        return self.model_state.state_dict()

    def full_state_dict(self) -> dict[str, Any] | None:
        """Return a copy of the uncut model's state dict on the CPU of rank 0, and None on the other ranks.

        Every rank must call this.
        """
        return gathered_state(self.mesh, self.model_state)

    def save_pretrained(self, folder: str | Path) -> None:
        """Write a Hugging Face or peft model for `from_pretrained`. Every rank must call this.

        Each rank writes its own tensors, so `folder` has to be on a file system that all share. Of a peft
        model only the adapters are saved, and a whole model is not saved into an adapter's folder. An earlier
        model in the folder is replaced in one move, even if the job is killed, and other files stay.
        """
        save_pretrained(Path(folder), self._model.module, self)

    def load_weights(self, folder: str | Path) -> None:
        """Read this rank's tensors from a folder, as `weights` does. Every rank must call this."""
        with self.mesh.control.together("load_weights"):
            pretrained = Pretrained(folder, self._model)
        with self.mesh.control.together(), torch.no_grad():
            for tensor in (self.weights[usage] for usage in self.weights.own):
                if tensor in pretrained:
                    tensor.copy_(sharded_like(tensor, pretrained.read(tensor, self.device)))
        self._worker.other_ranks.give_up(with_meta=False)

    def zero_grad(self) -> None:
        """Set the gradients of this rank's parameters to None."""
        for parameter in self.parameters():
            parameter.grad = None

    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Clip the whole model's gradient norm to `max_norm`, and return the norm that it had."""
        if not max_norm > 0:
            raise ConfigError(f"max_norm must be positive, not {max_norm}")
        norm = grad_norm(self.mesh, self.weights)
        multiply_gradients(self.parameters(), (max_norm / (norm + 1e-6)).clamp(max=1.0))
        return norm.to(torch.get_default_dtype())


def _identity(
    layers: list[Layer], request: Request, plan: Plan, schedule: Schedule, replicas: int
) -> dict[str, Any]:
    """Return all that the ranks must have in common, lest they wait for each other for ever."""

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
        "plan": digest(
            (plan.bounds, plan.activations, plan.branch_chunks, plan.tiled, plan.pace, to_csv(schedule))
        ),
    }
