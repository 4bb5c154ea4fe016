import weakref

import pytest
import torch

import treadle as td
from treadle import autograd
from treadle.autograd import Function
from treadle.autograd.function import once_differentiable


def leaf(*values):
    return td.tensor(values, dtype=td.float64, requires_grad=True)


class Exp(Function):
    @staticmethod
    def forward(ctx, x):
        result = x.exp()
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


class Power(Function):
    @staticmethod
    def forward(x, n=3):
        return x**n

    @staticmethod
    def setup_context(ctx, inputs, output):
        x, ctx.n = inputs
        ctx.save_for_backward(x, None)

    @staticmethod
    def backward(ctx, grad):
        x, _ = ctx.saved_tensors
        return grad * ctx.n * x ** (ctx.n - 1), None


def function(forward, backward):
    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Custom", (Function,), members).apply


def test_saved_inputs_and_results_are_differentiated_twice(run):
    x = leaf(0.5, 1)

    def second(y):
        return autograd.grad(autograd.grad(y, x, create_graph=True), x)[0]

    ours, plain = run(lambda: [second(Exp.apply(Power.apply(x * 1))), second((x**3).exp())])
    assert ours.tolist() == pytest.approx(plain.tolist())


def test_the_rule_replaces_the_true_gradient(run):
    reverse = function(lambda ctx, x: x, lambda ctx, grad: -grad)
    x = leaf(1, 2)

    def step():
        y = reverse(x).mul_(3)
        return [y, *autograd.grad(y, x), x]

    assert [t.tolist() for t in run(step)] == [[3, 6], [-3, -3], [1, 2]]


def test_forward_knows_who_needs_a_gradient():
    seen = []
    first = function(lambda ctx, x, *rest: seen.append(ctx.needs_input_grad) or x + 1, None)
    assert repr(first(leaf(1), td.ones(1), "text").grad_fn) == "<Custom backward>"
    with td.no_grad():
        assert not first(leaf(1)).requires_grad
    assert seen == [(True, False, False), (False,)]


@pytest.mark.parametrize("materialize", [True, False])
def test_backward_gets_one_gradient_for_each_result(materialize):
    seen = []

    def forward(ctx, x):
        constant = x * 3
        ctx.mark_non_differentiable(constant)
        ctx.set_materialize_grads(materialize)
        return x + 1, "text", constant, x * 2

    x = leaf(1)
    _, text, constant, used = function(forward, lambda ctx, *g: seen.extend(g) or g[3] * 2)(x)
    used.backward()
    assert text == "text" and not constant.requires_grad and x.grad.item() == 2
    unused = 0 if materialize else None
    assert [g if g is None else g.item() for g in seen] == [unused, None, unused, 1]


def test_a_dirty_view_passes_its_history_to_its_base(run):
    def forward(ctx, x):
        ctx.mark_dirty(x.exp_())
        ctx.save_for_backward(x)
        return x

    exp_ = function(forward, Exp.backward)
    x = leaf(0, 1)

    def step():
        y = x * 2
        part = y[:1]
        assert exp_(part) is part
        (slope,) = autograd.grad(y, x, create_graph=True)
        return [y, slope, *autograd.grad(slope, x)]

    assert [t.tolist() for t in run(step)] == [[1, 2], [2, 2], [4, 0]]


def test_saved_tensors_are_guarded_and_freed(no_collector):
    y = Exp.apply(leaf(1))
    y.backward()
    with pytest.raises(RuntimeError, match=r"Exp a second time"):
        y.backward()
    with pytest.raises(RuntimeError, match=r"Exp saved.*inplace"):
        Exp.apply(leaf(1)).add_(1).backward()
    dropped = weakref.ref(Exp.apply(leaf(1))._storage)
    assert dropped() is None


@pytest.mark.parametrize(
    ("backward", "message"),
    [
        (lambda ctx, g: g, "expected 2, one for each argument of forward, but got 1"),
        (lambda ctx, g: (g[:1], None), r"shape \[2\] for argument 0, but got shape \[1\]"),
        (lambda ctx, g: (g, g), "argument 1 is no tensor"),
        (lambda ctx, g: (1.0, None), "but got float"),
    ],
)
def test_wrong_gradients_are_refused(backward, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        function(lambda ctx, x, n: x * n, backward)(leaf(1, 2), 2).backward()


def test_a_once_differentiable_rule_refuses_a_second_order():
    x = leaf(1)
    y = function(Exp.forward, once_differentiable(Exp.backward))(x)
    (slope,) = autograd.grad(y, x, create_graph=True)
    assert slope.item() == y.item()
    with pytest.raises(RuntimeError, match="once_differentiable"):
        slope.backward()


def test_gradcheck_accepts_right_rules_and_leaves_its_inputs_alone():
    x, w = leaf(0.5, 1), leaf(2)

    def f(x, scale, w):
        return Exp.apply(x) * w * scale, Power.apply(x, n=2), x.argmax()

    assert autograd.gradcheck(f, (x, 2, w))
    assert autograd.gradgradcheck(f, (x, 2, w))
    assert x.tolist() == [0.5, 1] and x.grad is None


def test_gradcheck_refuses_wrong_rules_and_missing_ones():
    wrong = function(lambda ctx, x: x * 2, lambda ctx, grad: grad)
    with pytest.raises(autograd.GradcheckError, match="output 0 with respect to input 0"):
        autograd.gradcheck(wrong, leaf(1, 2))
    assert not autograd.gradcheck(lambda x: x.detach() * 2, leaf(1), raise_exception=False)
    flat = function(Exp.forward, lambda ctx, grad: grad * ctx.saved_tensors[0].detach())
    assert autograd.gradcheck(flat, leaf(1))
    assert not autograd.gradgradcheck(flat, leaf(1), raise_exception=False)


def nested(value):
    return (
        [nested(x) for x in value] if isinstance(value, tuple) else value.numpy().round(9).tolist()
    )


@pytest.mark.parametrize(
    ("name", "f", "count"),
    [
        ("jacobian", lambda x: x.exp().sum(0), 1),
        ("jacobian", lambda x, y: (x * y, y.sum()), 2),
        ("hessian", lambda x: (x**3).sum(), 1),
        ("hessian", lambda x: x.sum().reshape(1), 1),
        ("hessian", lambda x, y: (x * y.sin()).sum(), 2),
    ],
)
def test_jacobians_and_hessians_are_those_of_pytorch(name, f, count):
    def of(library):
        x = library.arange(4, dtype=library.float64).reshape(2, 2)
        return nested(getattr(library.autograd.functional, name)(f, (x, x[1]) if count > 1 else x))

    assert of(td) == of(torch)


def test_a_jacobian_is_differentiable_on_request(run):
    x = leaf(1, 2)

    def step():
        assert not autograd.functional.jacobian(lambda x: x**3, x).requires_grad
        return autograd.grad(autograd.functional.jacobian(lambda x: x**3, x, create_graph=True), x)

    assert run(step)[0].tolist() == [6, 12]


def test_a_strict_jacobian_and_a_hessian_of_many_values_are_refused():
    with pytest.raises(RuntimeError, match="output 0 ignores input 1"):
        autograd.functional.jacobian(lambda x, y: x * 2, (leaf(1), leaf(1)), strict=True)
    with pytest.raises(RuntimeError, match=r"one element, but got shape \[2\]"):
        autograd.functional.hessian(td.exp, leaf(1, 2))
