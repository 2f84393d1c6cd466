"""torch's private names do what `_torch.py` relies on. After an upgrade of torch, look here first."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks
from torch.nn.attention import SDPBackend, sdpa_kernel

from revpipe import _torch


def test_a_version_counts_writes_in_place_and_a_view_knows_its_base():
    tensor = torch.zeros(4)
    (view := tensor[1:]).add_(1)
    assert (_torch.version(tensor), _torch.tracked_version(view)) == (1, 1)
    assert _torch.base_of(view) is tensor
    with torch.inference_mode():
        assert _torch.version(torch.zeros(1).add_(1)) == 0


def test_a_view_is_another_user_of_the_memory():
    tensor = torch.zeros(4)
    assert _torch.is_only_user_of_memory(tensor)
    view = tensor[1:]
    assert not _torch.is_only_user_of_memory(view) and not _torch.is_only_user_of_memory(tensor)
    assert _torch.shares_memory(tensor) and not _torch.shares_memory(view)
    other = view.detach()
    assert _torch.shares_memory(view) and _torch.shares_memory(other)


def test_flattened_tensors_are_copied_and_come_back_as_views():
    tensors = [torch.arange(6.0).view(2, 3).T, torch.tensor(6.0)]
    flat = _torch.flatten_all(tensors)
    views = _torch.unflatten_all(flat.neg_(), tensors)
    assert all(_torch.base_of(view) is flat for view in views)
    assert [view.tolist() for view in views] == [[[0, -3], [-1, -4], [-2, -5]], -6] and tensors[1] == 6


def test_sparse_entries_keep_their_duplicates():
    sparse = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (4,), check_invariants=True)
    assert [part.tolist() for part in _torch.sparse_entries(sparse)] == [[[1, 1]], [2.0, 3.0]]


def test_swapped_contents_keep_the_object_and_its_hooks():
    parameter, seen = nn.Parameter(torch.empty(2, device="meta")), []
    parameter.register_hook(seen.append)
    _torch.swap_contents(parameter, nn.Parameter(torch.ones(2)))
    (parameter * 3).sum().backward()
    assert (seen[0].tolist(), len(_torch.gradient_hooks(parameter))) == ([3, 3], 1)


def test_the_operations_on_lists_are_those_on_each_tensor():
    tensors = [torch.tensor([3.0, 4.0]), torch.tensor([2.0])]
    _torch.multiply_each(tensors, torch.tensor(4.0))
    _torch.divide_each(tensors, 2)
    assert [norm.item() for norm in _torch.norm_each(tensors, 2, torch.float32)] == [10, 4]


def test_a_dispatch_mode_sees_attention_and_which_operators_write():
    class Seeing(_torch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(operator)
            return operator(*args, **kwargs or {})

    seen, x = [], torch.ones(1, 1, 2, 8)
    with Seeing():
        nn.functional.scaled_dot_product_attention(x, x, x)
        torch.matmul(x[0], x[0, 0].T)
        x.add_(1)
    assert {*seen} & {*_torch.ATTENTIONS} and _torch.UNDECLARED_VIEW in seen
    assert [operator for operator in seen if _torch.schema_of(operator).is_mutable] == seen[-1:]


def test_nodes_are_numbered_in_turn_and_lead_to_their_leaves():
    leaf, first = torch.ones(1, requires_grad=True), _torch.next_node_number()
    result = leaf.sin()
    assert (_torch.node_number(result.grad_fn), _torch.next_node_number()) == (first, first + 1)
    assert _torch.leaf_of(result.grad_fn.next_functions[0][0]) is leaf
    assert _torch.leaf_of(result.grad_fn) is None


def test_code_can_tell_that_it_is_within_a_function_or_a_backward_pass():
    seen = []

    class Doubling(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            seen.append((_torch.within_custom_function(), _torch.within_backward()))
            return 2 * x

        @staticmethod
        def backward(ctx, grad):
            seen.append(_torch.within_backward())
            return 2 * grad

    leaf = torch.ones(1, requires_grad=True)
    _torch.backward([get_gradient_edge(_torch.fast_apply(Doubling)(leaf).sin())], [torch.ones(1)])
    assert seen == [(True, False), True]
    assert leaf.grad.item() == pytest.approx(2 * torch.tensor(2.0).cos().item())
    with torch.no_grad():
        assert not _torch.within_custom_function()


def test_code_can_tell_that_it_is_within_a_transform_a_profiler_or_saving_hooks():
    def state():
        return _torch.within_transform(), _torch.is_profiling(), bool(_torch.saved_tensors_hooks_in_force())

    assert state() == (False, False, False)
    with forward_ad.dual_level(), torch.profiler.profile(), saved_tensors_hooks(int, int):
        assert state() == (True, True, True)
    assert torch.vmap(lambda x: x + _torch.within_transform())(torch.zeros(1)).item() == 1


def test_the_order_of_attentions_is_what_sdpa_kernel_sets():
    with sdpa_kernel([SDPBackend.MATH, SDPBackend.FLASH_ATTENTION], set_priority=True):
        assert _torch.attention_order[0]()[0] == int(SDPBackend.MATH)


def test_a_modules_tables_are_its_own_and_have_empty_entries():
    module = nn.Sequential(nn.Linear(1, 1, bias=False))
    module.register_buffer("scratch", torch.ones(1), persistent=False)
    assert _torch.parameters_of(module[0]) == {"weight": module[0].weight, "bias": None}
    assert (list(_torch.children_of(module)), list(_torch.buffers_of(module))) == (["0"], ["scratch"])
    assert _torch.unsaved_buffers(module) == {"scratch"}


@pytest.mark.parametrize("key", [_torch.OUTER_CALL, _torch.INNER_CALL])
def test_a_modules_call_can_be_taken_over_and_still_be_made(key):
    module = nn.Identity()
    module.register_forward_hook(lambda module, args, output: output + 1)
    vars(module)[key] = lambda x: -x
    assert (module(5), _torch.call_of(module)(5), _torch.hooks_and_forward(module, 5)) == (-5, -5, 6)


@pytest.mark.parametrize(
    ("register", "has"),
    [
        ("forward_pre_hook", _torch.forward_hooks),
        ("forward_hook", _torch.has_call_hooks),
        ("full_backward_hook", _torch.has_call_hooks),
        ("state_dict_post_hook", _torch.has_saving_hooks),
        ("load_state_dict_pre_hook", _torch.has_loading_hooks),
    ],
)
def test_a_modules_hooks_are_seen(register, has):
    module = nn.Identity()
    assert not has(module)
    getattr(module, f"register_{register}")(lambda *_: None)
    assert has(module)


def test_a_module_saves_and_loads_its_own_state_without_its_childrens():
    module, state = nn.Sequential(nn.BatchNorm1d(1)), {}
    module.register_buffer("count", torch.zeros(1))
    _torch.save_own_state(module, state, "top.")
    _torch.load_own_state(module, {"count": torch.ones(1)})
    assert (list(state), module.count.item()) == (["top.count"], 1)
    assert _torch.versions_in(module.state_dict())["0"] == {"version": 2}


def test_wrapped_modules_attention_and_schedulers_have_their_usual_names():
    assert _torch.uncompiled(torch.compile(module := nn.Identity(), backend="eager")) is module
    assert _torch.reset_of(nn.MultiheadAttention(2, 1))
    scheduler = torch.optim.lr_scheduler.StepLR(torch.optim.SGD(nn.Linear(1, 1).parameters(), 0.5), 1)
    assert scheduler.state_dict()[_torch.LAST_RATES] == [0.5]
