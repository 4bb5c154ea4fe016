"""Hooks around an optimizer's steps and state dicts."""

import copy

import pytest
import torch

import treadle as td


def clip_and_project(optimizer, p):
    def clip(optimizer, args, kwargs):
        assert args[0] is optimizer
        p.grad.clamp_(max=1)

    def project(optimizer, args, kwargs):
        p.data.mul_(0.5)

    return optimizer.register_step_pre_hook(clip), optimizer.register_step_post_hook(project)


def weights_as_hooks_come_and_go(T, route):
    p = T.nn.Parameter(T.tensor([4.0, 0.25]))
    optimizer = T.optim.SGD([p], lr=0.25)
    if "fabric" in route:
        optimizer = td.Fabric("cpu").setup_optimizers(optimizer)

    def step():
        optimizer.zero_grad()
        p.square().sum().backward()
        optimizer.step()

    if "capture_step" in route:
        step = td.capture_step(lambda: p.square().sum(), optimizer)
    elif route == "capture":
        step = td.capture(step)
    seen, handles = [], []
    for turn in range(9):
        if turn == 3:
            handles = clip_and_project(optimizer, p)
        for handle in handles if turn == 6 else ():
            handle.remove()
        step()
        seen.append(p.tolist())
    return seen


@pytest.mark.parametrize("route", ["eager", "capture", "capture_step", "fabric capture_step"])
def test_step_hooks_see_the_gradients_and_change_the_weights(route):
    assert weights_as_hooks_come_and_go(td, route) == weights_as_hooks_come_and_go(torch, "eager")


def test_a_step_that_calls_its_parents_runs_the_hooks_once():
    class Own(td.optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    optimizer, calls = Own([td.nn.Parameter(td.ones(1))]), []
    optimizer.register_step_pre_hook(lambda _, args, kwargs: (args, {"closure": lambda: 7}))
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    assert (optimizer.step(), calls) == (7, [1])
    optimizer.register_step_pre_hook(lambda *_: 3)
    with pytest.raises(RuntimeError, match=r"None or \(args, kwargs\), but got int"):
        optimizer.step()
    assert copy.deepcopy(optimizer).step() is None


@pytest.mark.parametrize("T", [td, torch])
def test_hooks_add_to_a_state_dict_and_take_from_it(T):
    optimizer, calls = T.optim.SGD([T.nn.Parameter(T.ones(1))]), []
    optimizer.register_state_dict_pre_hook(lambda _: calls.append("second"))
    optimizer.register_state_dict_pre_hook(lambda _: calls.append("first"), prepend=True)
    optimizer.register_state_dict_post_hook(lambda _, state: {"inner": state, "tag": "mine"})
    optimizer.register_load_state_dict_pre_hook(lambda _, state: calls.append(state.pop("tag")))
    optimizer.register_load_state_dict_pre_hook(lambda _, state: state["inner"])
    optimizer.register_load_state_dict_post_hook(lambda _: calls.append("loaded"))
    optimizer.load_state_dict(saved := optimizer.state_dict())
    assert calls == ["first", "second", "mine", "loaded"]
    assert "tag" in saved
