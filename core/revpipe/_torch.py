"""torch's private names. No other module uses one, so this is where a new release of torch can break revpipe.

`tests/test_torch_internals.py` tests what they are relied on for, except those that need several ranks.
Unless its comment says otherwise, torch has no public way to do what each does.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter, methodcaller
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._dynamo.decorators import skip
from torch.autograd import forward_ad
from torch.autograd.graph import GradientEdge, Node
from torch.nn.utils import clip_grad
from torch.utils import _python_dispatch

from revpipe.shards import is_sharded

# Tensors


def version(tensor: Tensor) -> int:
    """Return its count of writes in place, which misses those through `.data` and by a few kernels."""
    return 0 if tensor.is_inference() else tensor._version


tracked_version: Callable[[Tensor], int] = attrgetter("_version")  # quicker, for what is no inference tensor
base_of: Callable[[Tensor], Tensor | None] = attrgetter("_base")  # the tensor that a view is of
subclasses_ignored = torch._C.DisableTorchFunctionSubclass
no_torch_function = torch._C._disabled_torch_function_impl
without_storage = Tensor._make_wrapper_subclass  # a tensor of a subclass, with a shape but no memory
TorchDispatchMode = _python_dispatch.TorchDispatchMode
dispatch_mode = _python_dispatch._get_current_dispatch_mode  # the innermost
dispatch_modes_off = _python_dispatch._disable_current_modes
ATTENTIONS = [
    getattr(torch.ops.aten, f"_scaled_dot_product_{name}").default
    for name in ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")
]
UNDECLARED_VIEW = torch.ops.aten._unsafe_view.default
# A loop over the tensors would launch a kernel for each.
norm_each, multiply_each, divide_each = torch._foreach_norm, torch._foreach_mul_, torch._foreach_div_
# They join tensors, of which there must be several for it to be a copy, and split the result into views.
flatten_all, unflatten_all = torch._C._nn.flatten_dense_tensors, torch._C._nn.unflatten_dense_tensors


def schema_of(operator: Any) -> Any:
    """Return the description of an operator's arguments, or None for one that takes functions."""
    return getattr(operator, "_schema", None)


def arguments_of(operator: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return those that were given, by their names."""
    return {own.name: value for own, value in zip(operator._schema.arguments, args, strict=False)} | kwargs


def _users_of_memory(tensor: Tensor) -> int:
    storage = tensor.untyped_storage()  # which counts as one more user
    return torch._C._storage_Use_Count(storage._cdata) - 1


def is_only_user_of_memory(tensor: Tensor) -> bool:
    """To clone the tensor in any case would raise the peak of memory by its size."""
    return _users_of_memory(tensor) == 1


def shares_memory(tensor: Tensor) -> bool:
    """Say whether another tensor uses its memory, besides the one that it is a view of."""
    return _users_of_memory(tensor) > 1 + (tensor._base is not None)


def sparse_entries(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Return the indices and values. The public methods add up duplicates first, which rounds otherwise."""
    return tensor._indices(), tensor._values()


def gradient_hooks(tensor: Tensor) -> list[dict[int, Any]]:
    """Return the tables of those that it has, before and after accumulation."""
    return [table for table in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks) if table]


def have_gradient_hooks(tensors: list[Tensor]) -> bool:
    return any(
        any(map(attrgetter(table), tensors)) for table in ("_backward_hooks", "_post_accumulate_grad_hooks")
    )


def swap_contents(tensor: Any, other: Tensor) -> None:
    """Act like `swap_tensors`, but keep the hooks, and accept a tensor with a view or a weak reference."""
    hooks = {name: getattr(tensor, name) for name in ("_backward_hooks", "_post_accumulate_grad_hooks")}
    if not is_sharded(tensor):
        torch._C._swap_tensor_impl(tensor, other)
    else:  # a DTensor keeps its shard in a slot
        vars(other).update(vars(tensor))
        torch.utils.swap_tensors(tensor, other)
    for name, table in hooks.items():
        if table:
            setattr(tensor, name, table)


def swap_objects(tensor: Tensor, other: Tensor) -> None:
    """Make each become the other, with its class and attributes, whoever holds them."""
    torch._C._swap_tensor_impl(tensor, other)
    tensor.__class__, other.__class__ = other.__class__, tensor.__class__
    tensor.__dict__, other.__dict__ = other.__dict__, tensor.__dict__


# Autograd

next_node_number: Callable[[], int] = torch.autograd._get_sequence_nr  # it numbers its nodes as it makes them
node_number: Callable[[Node], int] = methodcaller("_sequence_nr")
set_grad_enabled = torch._C._set_grad_enabled  # what `no_grad` calls
is_profiling = torch.autograd._profiler_enabled  # `record_function` costs as much as a small operator
profile_operators = torch.autograd._enable_record_function  # they are most of a profile's events
attention_order = torch._C._get_sdp_priority_order, torch._C._set_sdp_priority_order  # set by `sdpa_kernel`
_run_engine = torch.autograd.Variable._execution_engine.run_backward
hidden_from_compile = skip  # `torch.compiler.disable` would add a wrapper to each call


def fast_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Return `function.apply` without its wrapper, which serves torch.func and costs as much as the call."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def backward(edges: list[GradientEdge], grads: list[Tensor]) -> None:
    """Do what `torch.autograd.backward` does, without its checks in Python, which the engine repeats.

    Nor does it pass context variables to the engine's threads: see `graph.in_this_thread`.
    """
    _run_engine(tuple(edges), tuple(grads), False, False, (), True, True)


def leaf_of(node: Node | None) -> Tensor | None:
    """Return the tensor in whose `.grad` that node accumulates, if it is such a node."""
    return getattr(node, "variable", None)


def is_accumulating(node: Node) -> bool:
    """Say whether the running backward pass adds to the `.grad` of that node's leaf, as `grad()` does not."""
    try:
        return torch._C._will_engine_execute_node(node)  # type: ignore[attr-defined, no-any-return]
    except RuntimeError:  # `grad()` is to return that leaf's gradient
        return False


def within_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def within_custom_function() -> bool:
    """Unlike `no_grad`, the forward of an autograd.Function also switches forward-mode AD off."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def within_transform() -> bool:
    """Say whether torch.func or forward-mode AD is at work."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def saved_tensors_hooks_in_force() -> Any:
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


# Modules. The public iterators skip entries that are None, and give no way to replace one.

parameters_of: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
buffers_of: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")
children_of: Callable[[nn.Module], dict[str, Any]] = attrgetter("_modules")
unsaved_buffers: Callable[[nn.Module], set[str]] = attrgetter("_non_persistent_buffers_set")
# Keys in a module's `__dict__`. torch calls the first, or else the second, in place of its hooks and forward.
OUTER_CALL, INNER_CALL = "_compiled_call_impl", "_call_impl"
EXTRA_STATE = "_extra_state"  # the end of such a key in a state dict
VERSIONS = "_metadata"  # the attribute in which a state dict has its modules' versions, by their paths
LAST_RATES = "_last_lr"  # a key in a scheduler's state


def share_tables(module: nn.Module, parent: nn.Module, view: Callable[[dict[str, Any]], Any]) -> None:
    """Make `module`'s parameters and buffers a view of `parent`'s."""
    vars(module).update(
        _parameters=view(parent._parameters),
        _buffers=view(parent._buffers),
        _non_persistent_buffers_set=parent._non_persistent_buffers_set,
    )


def call_of(module: nn.Module) -> Callable[..., Any]:
    """Return what torch's `__call__` would call, without any `__call__` of the module's own class."""
    return module._compiled_call_impl or module._call_impl


@contextmanager
def called_as(module: nn.Module, function: Callable[..., Any]) -> Iterator[None]:
    """Let each call of the module go to `function`, which takes the place of its hooks and its forward."""
    earlier = getattr(module, OUTER_CALL)
    setattr(module, OUTER_CALL, function)
    try:
        yield
    finally:
        setattr(module, OUTER_CALL, earlier)


def hooks_and_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Call the module as its class would, whatever has been put in the place of that."""
    return type(module)._call_impl(module, *args, **kwargs)


def uncompiled(module: Any) -> Any:
    """Return the module that `torch.compile` has wrapped, or else the argument."""
    return getattr(module, "_orig_mod", module)


def reset_of(module: Any) -> Any:
    """Return the method that initialises it. nn.MultiheadAttention has only the second spelling."""
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def forward_hooks(module: nn.Module) -> set[int]:
    return {*module._forward_pre_hooks, *module._forward_hooks}


def has_call_hooks(module: nn.Module) -> bool:
    before = module._forward_pre_hooks or module._backward_pre_hooks
    return bool(before or module._forward_hooks or module._backward_hooks)


def has_saving_hooks(module: nn.Module) -> bool:
    return bool(module._state_dict_hooks or module._state_dict_pre_hooks)


def has_loading_hooks(module: nn.Module) -> bool:
    return bool(module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks)


def own_state_loader(kind: type[nn.Module]) -> Callable[..., None]:
    """Return the method that loads a module's own entries, and not its children's."""
    return kind._load_from_state_dict


def load_own_state(module: nn.Module, state: dict[str, Any]) -> None:
    module._load_from_state_dict(state, "", {}, False, [], [], [])


def save_own_state(module: nn.Module, state: dict[str, Any], prefix: str) -> None:
    """Add its own entries. `state_dict` would also ask its children, which may be another rank's."""
    module._save_to_state_dict(state, prefix, keep_vars=False)


def versions_in(state: Any) -> dict[str, Any]:
    return getattr(state, VERSIONS, {})


def wrap_clipping_norm(wrap: Callable[[Callable[..., Tensor]], Callable[..., Tensor]]) -> None:
    """Replace the function by which `clip_grad_norm_` takes its norm, since clipping has no hook."""
    clip_grad._get_total_norm = wrap(clip_grad._get_total_norm)


# Distributed

GLOO_THREAD = "pt_gloo_runloop"  # the name of the threads that run its collectives
# Besides public records, the index of a distributed checkpoint has these.
INDEX_RECORDS = (
    ("torch.distributed.checkpoint.metadata", "_MEM_FORMAT_ENCODING"),
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    ("torch.serialization", "_get_layout"),
)
_made: Counter[tuple[int, ...]] = Counter()


@contextmanager
def group_named_apart(ranks: list[int]) -> Iterator[None]:
    """Let the next group be made by those ranks alone, while the rest of the job does something else.

    torch names a group by a count of earlier ones, which ranks outside a mesh would get wrong.

    Its `use_local_synchronization` counts too: the groups that a process has, and those differ among the
    members. So the name comes from the members, and from how often they alone have made such a group.
    """
    world, default = dist.distributed_c10d._world, dist.group.WORLD
    assert default is not None
    before = world.group_count, default.bound_device_id
    _made[tuple(ranks)] += dist.get_rank() in ranks
    # With a bound device, NCCL would split the default group, and wait for all of it.
    world.group_count, default.bound_device_id = abs(hash((*ranks, -1, _made[tuple(ranks)]))), None
    try:
        yield
    finally:
        world.group_count, default.bound_device_id = before
