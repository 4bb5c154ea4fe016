import pytest

import treadle as td
from tests.transforms.twins import agree
from treadle import func, nn
from treadle.testing import assert_close

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.filterwarnings("error:.*traced again:RuntimeWarning"),
]


def test_grad_takes_nests_and_gives_aux():
    def program(T, x, y, w):
        def f(pair, unused, *, power):
            return (pair["x"] @ w * pair["y"]).pow(power).sum(), [pair["x"].exp()]

        nest = {"x": x, "y": y}
        return T.func.grad_and_value(f, (0, -1), has_aux=True)(nest, x, power=3)

    agree(program, (3,), (2,), (3, 2))


def test_an_inner_derivative_does_not_see_the_variable_of_an_outer_one():
    def program(T, x):
        return T.func.grad(lambda a: a * T.func.grad(lambda b: (a + b) * a * b)(a))(x)

    agree(program, ())


TRANSFORMS = {
    "vmap": lambda T, f: lambda x: T.vmap(f)(T.stack([x, x * 2])),
    "grad": lambda T, f: T.func.grad(lambda x: f(x).sin().sum()),
    "jvp": lambda T, f: lambda x: T.func.jvp(f, (x,), (x.cos(),))[1],
    "jacrev": lambda T, f: T.func.jacrev(f),
    "jacfwd": lambda T, f: T.func.jacfwd(f),
}


@pytest.mark.parametrize("inner", TRANSFORMS)
@pytest.mark.parametrize("outer", TRANSFORMS)
def test_transforms_nest_in_any_order_over_a_weight_from_outside(outer, inner):
    def program(T, x, w):
        return TRANSFORMS[outer](T, TRANSFORMS[inner](T, lambda x: (w @ x).tanh()))(x)

    agree(program, (2,), (3, 2))


@pytest.mark.parametrize("name", ["jacrev", "jacfwd", "hessian"])
def test_jacobians_are_nested_as_results_and_then_as_arguments(name):
    def program(T, x, y):
        def f(x, rest):
            return {"a": x.outer(rest[0]).sin(), "b": (x * x).sum()}

        return getattr(T.func, name)(f, (0, 1))(x, [y])

    agree(program, (2,), (3,), order=0)


def test_a_pullback_serves_many_cotangents():
    def program(T, x, v):
        y, pullback, aux = T.func.vjp(lambda x: (x.sin() * x, x + 1), x, has_aux=True)
        return y, aux, pullback(v[0]), T.vmap(pullback)(v)

    agree(program, (3,), (2, 3))


def test_jvp_follows_writes_to_what_a_gradient_would_need():
    def program(T, x, v):
        def f(x):
            return x.exp().add_(x).tanh().mul_(2)

        def slope(x):
            return T.func.jvp(f, (x,), (v,))[0].add_(1)

        return [T.func.jvp(g, (x,), (v,)) for g in (f, T.vmap(f), slope)]

    agree(program, (3,), (3,), order=0)


def test_jvp_goes_through_a_scan():
    def f(xs):
        return td.scan(lambda h, x: ((h * x).sin(), None), xs[0], xs)[0]

    def unrolled(xs):
        return (((xs[0] * xs[0]).sin() * xs[1]).sin() * xs[2]).sin()

    x = td.randn(3, 2)
    assert_close(func.jacfwd(f)(x), func.jacrev(unrolled)(x))


@pytest.mark.parametrize("strategy", ["reverse-mode", "forward-mode"])
def test_vectorized_jacobians_and_hessians_are_pytorchs(strategy):
    def program(T, x, y):
        functional = T.autograd.functional
        return (
            functional.jacobian(
                lambda x, y: (x * y.sum(), y.exp()), (x, y), vectorize=True, strategy=strategy
            ),
            functional.hessian(
                lambda x: x.prod(), x, vectorize=True, outer_jacobian_strategy=strategy
            ),
        )

    agree(program, (3,), (2,), order=0)


def test_gradients_are_taken_for_a_batch_of_seeds():
    def program(T, x, seeds):
        grads = T.autograd.grad(
            x.cumsum(0).sin(),
            (x, seeds),
            seeds,
            create_graph=True,
            allow_unused=True,
            is_grads_batched=True,
        )
        assert grads[1] is None
        return grads[0]

    agree(program, (3,), (4, 3))


def test_eager_derivatives_may_branch_on_values_and_call_captured_functions():
    cube = td.capture(lambda x: x**3)

    def f(x):
        return cube(x[x > 0]).sum() if x.sum().item() > 0 else x.sum()

    x = td.tensor([2.0, -1.0])
    assert func.grad(f)(x).tolist() == [12, 0]
    assert func.hessian(f)(x).tolist() == [[12, 0], [0, 0]]


def test_results_have_a_history_only_if_something_outside_needs_it():
    model, x = nn.Linear(2, 2), td.ones(2)
    assert not any(y.requires_grad for y in func.jvp(td.sin, (x,), (x,)))
    assert not func.jacrev(td.sin)(x).requires_grad
    assert all(y.requires_grad for y in func.jvp(model, (x,), (x,)))
    with td.no_grad():
        assert not any(y.requires_grad for y in func.jvp(model, (x,), (x,)))
        assert_close(func.jacfwd(model)(x), model.weight)
    assert model.weight.grad is None


def test_jacfwd_draws_once_or_for_each_column():
    def f(x):
        return x.sum() * td.rand(())

    x = td.ones(4)
    assert len(set(func.jacfwd(f, randomness="same")(x).tolist())) == 1
    assert len(set(func.jacfwd(f, randomness="different")(x).tolist())) == 4
    with pytest.raises(RuntimeError, match="randomness='error'"):
        func.jacfwd(f)(x)


def test_jvp_lets_no_grad_pass_where_no_tangent_is():
    w, x = td.ones(2, requires_grad=True), td.ones(2)

    def f(x):
        fixed = x.detach()
        with td.no_grad():
            scale = w + fixed
        return x * scale

    assert func.jvp(f, (x,), (x,))[1].tolist() == [2, 2]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: func.grad(td.sin)(x), r"without dimensions, but got float32 of shape \[2\]"),
        (lambda x: func.grad(td.sum, 1)(x), "argnums"),
        (lambda x: func.grad(td.sum, has_aux=True)(x), r"tuple \(output, aux\)"),
        (lambda x: func.grad(td.sum)(x.long()), "floating arguments"),
        (lambda x: func.grad(td.sum)([x, 1.0]), "only tensors"),
        (lambda x: func.jvp(td.sin, x, x), "tuple of primals"),
        (lambda x: func.jvp(td.sin, (x,), (x[:1],)), "expected tangents like"),
        (lambda x: func.jvp(td.ones_like, (x,), (x,), strict=True), "does not depend"),
        (lambda x: func.jvp(td.no_grad()(td.sin), (x,), (x,)), "under no_grad"),
        (lambda x: func.jvp(td.vmap(td.no_grad()(td.sin)), (x,), (x,)), "under no_grad"),
        (lambda x: func.vjp(td.sin, x)[1]((x, x)), "expected cotangents like"),
        (lambda x: func.jacrev(td.fft.fft)(x), "real arguments and results"),
    ],
)
def test_mistakes_raise(call, message):
    with pytest.raises(RuntimeError, match=message):
        call(td.ones(2))


def test_a_captured_derivative_takes_an_argument_that_has_a_history():
    w, f = td.randn(3, requires_grad=True), func.jacrev(lambda x: x.sin() * x.sum())
    assert_close(*(td.autograd.grad(g(w * 2).square().sum(), w) for g in (f, td.capture(f))))


def test_jvp_transposes_the_rule_of_a_function_and_refuses_one_that_leaves_the_tape():
    class Square(td.autograd.Function):
        @staticmethod
        def forward(ctx, x, cut):
            ctx.save_for_backward(x)
            ctx.cut = cut
            with td.no_grad():
                return x * x

        @staticmethod
        def backward(ctx, grad):
            return 2 * ctx.saved_tensors[0] * (grad.detach() if ctx.cut else grad), None

    x = td.tensor([1.0, 3.0])
    for wrap in (lambda f: f, td.vmap):
        assert func.jvp(wrap(lambda x: Square.apply(x, False)), (x,), (x,))[1].tolist() == [2, 18]
        with pytest.raises(RuntimeError, match="forward derivative of Square"):
            func.jvp(wrap(lambda x: Square.apply(x, True)), (x,), (x,))
