"""A compiled function has the effects, views and gradients that it has in PyTorch."""

import copy
import math
import threading
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import treadle as td
from treadle.bridge import FallbackWarning


def compiled(function, **options):
    return torch.compile(function, backend="treadle", **options)


def writes_through_views(x):
    y = x.t() * 2
    flat = y.t().view(-1)
    flat[::2] *= 3
    y[0] = 1.5
    return y, flat


def writes_to_its_argument(x):
    x.mul_(3)[1:].relu_()
    return x, x[0]


def writes_to_a_copy(x):
    y = x.t().reshape(-1)
    y += 1
    return y, x.contiguous().tanh()


def overwrites_what_only_treadle_would_save(x):
    y = x + 1
    z = y.softmax(0) + y.log_softmax(1) + nn.functional.pad(y, (1, -1))
    y.zero_()
    return y, z


def reshapes_in_place(x):
    y = x.exp().clone()
    y.unsqueeze_(0).transpose_(0, 2)
    return (y * 2,)


def stops_gradients(x):
    with torch.no_grad():
        scale = x.abs().max()
    y = x * scale + x.data.sin() * x
    with torch.no_grad():
        y += x
    return y, y.detach(), scale


def masks_and_indexes(x):
    y = x.clone()
    y[y < 0] = 0.5
    y[torch.tensor([0, 2]), 1:] += x[:2, :3]
    return (y.masked_fill(x > 1, -1) * torch.tensor([1.0, 2, 3, 4]),)


def recomputes(x):
    return (checkpoint(lambda y: y.sin() @ y.t(), x, use_reentrant=False),)


@pytest.mark.parametrize(
    "function",
    [
        writes_through_views,
        writes_to_its_argument,
        writes_to_a_copy,
        overwrites_what_only_treadle_would_save,
        reshapes_in_place,
        stops_gradients,
        masks_and_indexes,
        recomputes,
    ],
)
def test_values_strides_shared_memory_and_gradients_are_pytorchs(function):
    def observed(function):
        leaf = torch.linspace(-2, 2, 12).view(3, 4).requires_grad_()
        tensors = [x := leaf * 1, *function(x)]
        addresses = [y.untyped_storage().data_ptr() for y in tensors]
        layout = [(y.stride(), y.storage_offset(), y.requires_grad) for y in tensors]
        (grad,) = torch.autograd.grad(sum(y.cos().sum() for y in tensors), leaf)
        return tensors, grad, layout, list(map(addresses.index, addresses))

    with td.profiler.counters() as counts:
        torch.testing.assert_close(observed(compiled(function)), observed(function))
    assert counts.launches >= 2


def test_a_write_is_seen_through_an_argument_that_overlaps():
    def function(x, y):
        x += 1
        return y * 2

    function, memory = compiled(function), torch.zeros(4)
    assert function(torch.zeros(3), torch.zeros(3)).tolist() == [0, 0, 0]
    with pytest.warns(FallbackWarning, match="overlap"):
        assert function(memory[:3], memory[1:]).tolist() == [2, 2, 0]


def test_gradients_of_gradients_are_pytorchs():
    def penalty(model):
        x = torch.linspace(0, 1, 6).view(3, 2).requires_grad_()
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        (curve,) = torch.autograd.grad(slope.sin().sum(), x, create_graph=True)
        return torch.autograd.grad((slope * curve).sum(), list(model.parameters()))

    model = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1))
    torch.testing.assert_close(penalty(compiled(model)), penalty(model))


def test_the_gradient_at_a_result_includes_its_uses_inside_the_function():
    def function(x):
        hidden = x.exp().t()
        return hidden, hidden.sin().sum()

    def gradients(function):
        hidden, total = function(x := torch.ones(2, 3, requires_grad=True))
        hidden.register_hook(lambda grad: 3 * grad)
        return torch.autograd.grad(total + hidden.sum(), (hidden, x))

    torch.testing.assert_close(gradients(compiled(function)), gradients(function))


def test_a_seed_that_is_set_inside_holds_for_the_draws_after_it():
    def function(x):
        y = x.sin().cos().exp() + torch.rand(3)
        torch.manual_seed(3)
        return y, x.sin().cos().exp() + torch.rand(3)

    function, draws = compiled(function), []
    with warnings.catch_warnings(action="ignore", category=FallbackWarning):
        for seed in 1, 2:
            torch.manual_seed(seed)
            draws.append(function(torch.ones(3)))
    assert not draws[0][0].equal(draws[1][0]) and draws[0][1].equal(draws[1][1])


def test_the_backward_pass_uses_the_mask_of_its_own_call():
    function = compiled(lambda x: nn.functional.dropout(x, 0.5))
    x = torch.ones(64, requires_grad=True)
    first, second = function(x), function(x)
    assert not first.equal(second)
    assert all(torch.autograd.grad(y.sum(), x)[0].equal(y) for y in (first, second))


def test_a_checkpoint_around_a_compiled_function_draws_the_same_masks_again():
    def block(x):
        hidden = nn.functional.dropout(x, 0.5)
        return nn.functional.dropout(hidden, 0.5), hidden

    x = torch.ones(64, requires_grad=True)
    y, _ = checkpoint(compiled(block), x, use_reentrant=True)
    y.sum().backward()
    assert y.any() and x.grad.equal(y)


def test_a_size_that_changes_may_go_through_math():
    function = compiled(lambda x: x.view(x.size()) / math.sqrt(x.shape[0]))
    assert [function(torch.ones(n))[0] for n in (4, 16, 64)] == [1 / 2, 1 / 4, 1 / 8]


def test_a_number_out_of_range_compares_as_in_pytorch():
    x = torch.tensor([0, 255], dtype=torch.uint8)
    with pytest.warns(FallbackWarning, match="cannot hold"):
        assert compiled(lambda x: x == -1)(x).equal(x == -1)


def test_calls_may_be_outstanding_and_a_graph_is_freed_unless_it_is_retained():
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Tanh())
    twin, data = copy.deepcopy(model), torch.randn(2, 4, 2)
    for function in twin, compiled(model):
        loss = (function(data[0]) * function(data[1])).sum()
        loss.backward(retain_graph=True)
        loss.backward()
    torch.testing.assert_close(*([p.grad for p in x.parameters()] for x in (model, twin)))
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_a_gradient_from_an_overwritten_argument_is_refused():
    x = torch.ones(3, requires_grad=True) * 1
    y = compiled(torch.square)(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_inference_keeps_no_history(context):
    model, x = nn.Sequential(nn.Linear(4, 2), nn.Dropout()).eval(), torch.randn(3, 4)
    with context(), td.profiler.counters() as counts:
        y = compiled(model, mode="reduce-overhead")(x.clone())
    assert counts.launches == 1 and not y.requires_grad
    torch.testing.assert_close(y, model(x))


def test_a_model_in_channels_last_and_bfloat16_runs_on_its_own_memory():
    model = nn.Conv2d(3, 4, 3).to(torch.bfloat16, memory_format=torch.channels_last)
    x = torch.randn(2, 3, 5, 5).to(torch.bfloat16)
    found, expected = compiled(model)(x), model(x)
    torch.testing.assert_close(found, expected, check_stride=True, atol=0.02, rtol=0.02)


def test_treadle_takes_pytorchs_number_of_threads_and_sends_its_idle_ones_away():
    psutil = pytest.importorskip("psutil")
    function, x, counts = compiled(torch.sin), torch.ones(1 << 20), []

    def run():  # OpenMP has a team for each thread that starts one
        torch.set_num_threads(2)
        function(x)
        x.cos()
        counts.append(psutil.Process().num_threads())
        function(x)
        counts.append(psutil.Process().num_threads())

    before = td.get_num_threads()
    try:
        (thread := threading.Thread(target=run)).start()
        thread.join()
        torch.set_num_threads(1)
        function(x)
        assert td.get_num_threads() == 1
    finally:
        torch.set_num_threads(1)
        td.set_num_threads(before)
    assert counts[1] < counts[0] or td.system.available_cores() == 1


def test_a_gradient_from_memory_that_has_moved_is_refused():
    x = torch.randn(5, 4)
    loss = torch.compile(nn.Linear(4, 2), backend="treadle")(x).sum()
    x.share_memory_()
    with pytest.raises(RuntimeError, match="has moved since the forward pass"):
        loss.backward()
