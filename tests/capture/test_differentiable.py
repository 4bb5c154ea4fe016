"""The results of a captured call can be differentiated like those of the eager one."""

import pytest

import treadle as td
from tests.capture.support import follows_eager, mlp, refused
from treadle import nn
from treadle.utils.checkpoint import checkpoint


def grads(model):
    return [p.grad for p in model.parameters()]


def test_many_calls_may_be_outstanding():
    def program(capture):
        model = mlp(nn.BatchNorm1d(4), nn.Dropout())
        function = capture(model)
        inputs = [td.randn(5, 3, requires_grad=True) for _ in range(3)]
        results = [function(x) for x in inputs]
        for result in reversed(results):
            result.square().sum().backward()
            yield grads(model), [x.grad for x in inputs]

    follows_eager(program, traces=1)


def test_results_that_are_fed_back_are_differentiated_through_time():
    def program(capture):
        layer = nn.Linear(2, 2)
        cell = capture(lambda h, gain: (layer(h) * gain).tanh())
        h = td.ones(1, 2)
        for step in range(20):
            h = cell(h, 2 + step / 10)
        h.sum().backward()
        yield grads(layer)

    follows_eager(program, traces=2)


def test_a_parameter_that_only_an_unused_result_reaches_gets_no_gradient():
    def program(capture):
        a, b = td.ones(2, requires_grad=True), td.zeros(2, requires_grad=True)
        function = capture(lambda: (a * 2, b.log() * a, a.argmax(), (a * 3).detach()))
        results = function()
        results[0].sum().backward()
        yield a.grad, b.grad, [x.requires_grad for x in results]

    follows_eager(program)


def test_higher_orders():
    def program(capture):
        model = mlp(nn.Dropout(0.3))
        function = capture(lambda x, gain: model(x * gain) ** 2)
        for gain in (0.5, 1.5):
            x = td.randn(4, 3, requires_grad=True)
            (first,) = td.autograd.grad(function(x, gain).sin().sum(), x, create_graph=True)
            (second,) = td.autograd.grad(first.square().sum(), x, create_graph=True)
            second.square().sum().backward()
            yield first, second, x.grad, grads(model)

    follows_eager(program, traces=1)


def test_hooks_run_once_and_are_guarded():
    def program(capture):
        w, gain = td.ones(2, requires_grad=True), [2]

        @capture
        def function(x):
            hidden = w * x
            hidden.register_hook(lambda grad: grad * gain[0])
            return hidden.exp()

        inside = capture(lambda x: (w * x).sum().backward())
        for change in (
            int,
            lambda: w.register_hook(lambda grad: grad + 1),
            lambda: gain.insert(0, 3),
        ):
            change()
            function(td.ones(2)).sum().backward()
            yield w.grad
            inside(td.ones(2))
            yield w.grad

    follows_eager(program)


def test_a_change_that_only_the_backward_pass_would_see_is_refused():
    config = {"gain": 2.0}

    @td.capture
    def function(x):
        hidden = x * 1
        hidden.register_hook(lambda grad: grad * config["gain"])
        return hidden.sum()

    x = td.ones(1, requires_grad=True)
    for config["gain"] in (2.0, 3.0, 4.0):
        assert td.autograd.grad(function(x), x)[0].item() == config["gain"]
    result = function(x)
    config["gain"] = 5.0
    with refused("from 4.0 to 5.0", "register_hook"):
        result.backward()


def test_a_checkpointed_segment_inside_and_around():
    def program(capture):
        model, x = mlp(nn.BatchNorm1d(4), nn.Dropout()), td.randn(5, 3, requires_grad=True)
        inside, around = capture(lambda x: checkpoint(model, x)), capture(model)
        for _ in range(2):
            td.autograd.grad(inside(x).square().sum(), x)
            (inside(x).square().sum() + checkpoint(around, x).square().sum()).backward()
            yield grads(model), model.state_dict()

    follows_eager(program)


def test_the_errors_are_those_of_eager_code():
    w = td.ones(2, requires_grad=True)
    function, x = td.capture(lambda x: (w * x).sum()), td.ones(2)
    result = function(x)
    result.backward(retain_graph=True)
    result.backward()
    with pytest.raises(RuntimeError, match="retain_graph"):
        result.backward()
    result = function(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        result.backward()

    @td.capture
    def used_up(x):
        loss = (w * x).sum()
        loss.backward()
        return loss, w.exp()

    loss, fresh = used_up(x)
    w.grad = None
    fresh.sum().backward()
    assert td.allclose(w.grad, fresh)
    with pytest.raises(RuntimeError, match="retain_graph"):
        loss.backward()
