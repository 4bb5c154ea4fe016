"""Backward and state-dict hooks, and the methods of a module that subclasses override."""

import copy

import pytest
import torch

import treadle as td
from tests.nn.twins import randn, to_treadle, twins
from tests.ops.harness import assert_same
from treadle import nn


def two_layers(nn):
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))


@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_backward_hooks_see_and_change_what_they_do_in_pytorch():
    def run(model, x):
        seen = []

        def after(module, grad_input, grad_output):
            seen.extend([*grad_output, *(g for g in grad_input if g is not None)])
            return None if grad_input[0] is None else (3 * grad_input[0],)

        for layer in model:
            layer.register_full_backward_hook(after)
        model[2].register_full_backward_pre_hook(lambda module, grads: (grads[0] + 1,))
        model(x).sin().sum().backward()
        return [*seen, *(p.grad for p in model.parameters())]

    (ours, theirs), x = twins(two_layers), randn(5, 3).detach()
    assert_same(run(ours, to_treadle(x)), run(theirs, x), "hooks")


def test_a_captured_step_follows_a_backward_hook_that_comes_and_goes():
    model, x = two_layers(nn), td.ones(5, 3)
    slope = td.capture(lambda: td.autograd.grad(model(x).sum(), [model[0].bias])[0])
    plain = slope()
    with model[1].register_full_backward_hook(lambda module, inputs, outputs: (2 * inputs[0],)):
        td.testing.assert_close(slope(), 2 * plain)
    td.testing.assert_close(slope(), plain)


def test_a_backward_hook_must_return_a_gradient_for_each_input():
    layer = nn.Tanh()
    layer.register_full_backward_hook(lambda module, inputs, outputs: inputs[0])
    with pytest.raises(RuntimeError, match="hook of Tanh must return None or a tuple of 1"):
        layer(td.ones(1, requires_grad=True)).backward()


def test_a_hook_with_always_call_runs_after_a_failure():
    layer, seen = nn.Linear(2, 2), []
    layer.register_forward_hook(lambda module, args, out: seen.append("usual"))
    layer.register_forward_hook(lambda module, args, out: seen.append(out), always_call=True)
    with pytest.raises(RuntimeError):
        layer(td.ones(3))
    assert seen == [None]


def renamed(nn):
    """Version 1 of this layer called its weight "w". It keeps a sum of what it has loaded."""

    class Renamed(nn.Linear):
        _version = 2

        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            if metadata.get("version", 1) < 2:
                state[prefix + "weight"] = state.pop(prefix + "w")
            super()._load_from_state_dict(state, prefix, metadata, *rest)
            self.total = self.weight.sum().item()

    return nn.Sequential(Renamed(2, 2), nn.Linear(2, 2))


def test_a_module_reads_its_own_old_state_dicts():
    source, target = renamed(nn), renamed(nn)
    old = {key.replace("0.weight", "0.w"): x for key, x in source.state_dict().items()}
    for state in (old, source.state_dict()):
        nn.init.zeros_(target[0].weight)
        target.load_state_dict(state)
        assert target[0].total == source[0].weight.sum().item()
    assert "0.w" in old


@pytest.mark.parametrize("assign", [False, True])
def test_a_failed_load_through_hooks_changes_nothing(assign):
    model, state = renamed(nn), renamed(nn).state_dict()
    before, parameters = copy.deepcopy(model.state_dict()), list(model.parameters())
    state["1.bias"] = td.ones(3)
    with pytest.raises(RuntimeError, match=r"size mismatch for 1\.bias"):
        model.load_state_dict(state, assign=assign)
    td.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert not hasattr(model[0], "total")


def test_state_dict_hooks_run_as_in_pytorch():
    def run(nn):
        model, calls = two_layers(nn), []

        def drop(module, state, prefix, metadata):
            calls.append(("saved", prefix, dict(metadata)))
            del state[prefix + "bias"]

        def forgive(module, keys):
            calls.append(("loaded", list(keys.missing_keys)))
            keys.missing_keys.clear()

        model[0].register_state_dict_pre_hook(lambda module, *args: calls.append(args))
        model[0].register_state_dict_post_hook(drop)
        model[2].register_load_state_dict_pre_hook(lambda m, s, *rest: calls.append(list(s)))
        model[2]._register_load_state_dict_pre_hook(lambda s, prefix, *rest: calls.append(prefix))
        model.register_load_state_dict_post_hook(forgive)
        state = model.state_dict()
        return list(state), tuple(model.load_state_dict(state)), calls

    assert run(nn) == run(torch.nn)


def test_an_assigned_buffer_is_registered():
    module = nn.Module()
    module.kept = nn.Buffer(td.zeros(2))
    module.passing = nn.Buffer(td.zeros(1), persistent=False)
    count = td.capture(lambda: module.kept.add_(1).sum())
    assert [count().item(), count().item()] == [2, 4]
    assert [name for name, _ in module.named_buffers()] == ["kept", "passing"]
    assert list(copy.deepcopy(module).double().state_dict()) == ["kept"]


def test_methods_that_a_subclass_gives_another_meaning_are_not_called():
    class Metrics(nn.ModuleDict):
        def update(self, predictions, targets): ...

        def to(self, device, precision): ...

    metrics = Metrics()
    metrics["head"] = nn.Linear(1, 1)
    assert metrics.cpu().double()["head"].weight.dtype is td.float64


def test_a_backward_rule_can_differentiate_by_what_was_saved():
    weight = td.tensor(3.0, requires_grad=True)

    class Adjoint(td.autograd.Function):
        @staticmethod
        def forward(ctx, w):
            ctx.save_for_backward(w)
            return w * w

        @staticmethod
        def backward(ctx, grad):
            with td.enable_grad():
                return td.autograd.grad(weight * weight, ctx.saved_tensors, grad)

    Adjoint.apply(weight).backward()
    assert weight.grad.item() == 6
