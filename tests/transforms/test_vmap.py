import numpy as np
import pytest
import torch

import treadle as td
from tests.transforms.twins import agree
from treadle import func, nn
from treadle.backends.base import totals
from treadle.testing import assert_close
from treadle.utils.checkpoint import checkpoint

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.filterwarnings("error:.*traced again:RuntimeWarning"),
]


def looped(function, in_dims):
    """What `vmap(function, in_dims)` means, for what PyTorch's own cannot map."""

    def run(*xs):
        pairs = list(zip(xs, in_dims, strict=True))
        size = next(len(x) for x, dim in pairs if dim is not None)
        samples = ([x if dim is None else x[i] for x, dim in pairs] for i in range(size))
        return torch.stack([function(*sample) for sample in samples])

    return run


def mapped_shapes(in_dims, *shapes):
    return [shape if dim is None else (3, *shape) for shape, dim in zip(shapes, in_dims)]  # noqa: B905


def test_dimensions_are_nested_as_arguments_and_results():
    def program(T, x, y, z):
        def f(pair, scale, *, shift):
            return {"sum": pair["x"] @ pair["y"] * scale + shift, "same": (shift.exp(), shift * 2)}

        mapped = T.vmap(f, ({"x": 1, "y": -1}, None), {"sum": 1, "same": (0, None)})
        return mapped({"x": x, "y": y}, 2.0, shift=z)

    agree(program, (2, 5, 3), (3, 5), (2,), order=2)


def test_gradients_of_any_order_reach_tensors_from_outside():
    def program(T, x, w, b):
        hidden = w.tanh()
        return T.vmap(lambda row: T.vmap(lambda v: (hidden @ v + b).sin() * row.sum())(row))(x)

    agree(program, (3, 2, 4), (5, 4), (5,), order=3)


def test_what_stops_gradients_and_rules_of_the_user_hold_inside():
    def program(T, x, w):
        class Through(T.autograd.Function):
            generate_vmap_rule = True
            forward = staticmethod(lambda x: x.round())
            setup_context = staticmethod(lambda ctx, inputs, output: None)
            backward = staticmethod(lambda ctx, grad: grad * 2)

        def f(x):
            with T.no_grad():
                scale = (x * w).sum()
            return Through.apply(x * w) * scale + x.detach() * x

        return T.vmap(f)(x)

    agree(program, (3, 4), (4,))


@pytest.mark.parametrize("in_dims", [(0, None), (None, 0), (0, 0)])
def test_grouped_convolutions_and_their_gradients_take_a_batch_in_either_operand(in_dims):
    def program(T, x, w):
        def f(x, w):
            return T.nn.functional.conv1d(x, w, stride=2, padding=1, groups=2).square().sum()

        return T.vmap(T.func.grad_and_value(f, (0, 1)), in_dims)(x, w)

    agree(program, *mapped_shapes(in_dims, (2, 4, 5), (6, 2, 3)))


@pytest.mark.parametrize("groups", [1, 2])
def test_a_convolution_gives_a_gradient_for_each_image(groups):
    def program(T, x, w):
        def f(w, image):
            y = T.nn.functional.conv2d(image, w, None, (2, 1), (1, 0), (1, 2), groups)
            return y.square().sum()

        return T.vmap(T.func.grad(f), (None, 0))(w, x)

    agree(program, (3, 4, 5, 6), (6, 4 // groups, 3, 2), order=0)


@pytest.mark.parametrize("in_dims", [(0, 0, None), (0, None, 0)])
def test_attention_takes_a_batch_of_queries_keys_and_masks(in_dims):
    def attend(T):
        return lambda q, k, m: T.nn.functional.scaled_dot_product_attention(q, k, k, m > -1)

    agree(
        lambda T, *xs: T.vmap(attend(T), in_dims)(*xs),
        *mapped_shapes(in_dims, (2, 4, 8), (2, 5, 8), (4, 5)),
        oracle=lambda T, *xs: looped(attend(T), in_dims)(*xs),
    )


@pytest.mark.parametrize("in_dims", [(0, None, None), (None, None, 0)])
def test_a_scan_takes_a_batch_that_reaches_its_carry_late(in_dims):
    def f(T):
        def run(xs, h, w):
            def step(carry, x):
                return ((carry[0] @ w + x).tanh(), carry[0] + carry[1]), carry[1]

            if T is td:
                return td.scan(step, (h, h), xs)[1]
            carry, ys = (h, h), []
            for x in xs:
                carry, y = step(carry, x)
                ys.append(y)
            return T.stack(ys)

        return run

    agree(lambda T, *xs: T.vmap(f(T), in_dims)(*xs), *mapped_shapes(in_dims, (5, 2), (2,), (2, 2)))


def test_a_vmap_runs_inside_a_scan():
    w, xs = td.randn(3, requires_grad=True), td.randn(4, 2, 3)
    last, _ = td.scan(lambda h, x: (td.vmap(lambda a, b: (a + b * w).sin())(h, x), None), xs[0], xs)
    h = xs[0]
    for x in xs:
        h = (h + x * w).sin()
    assert_close([last, *td.autograd.grad(last.sum(), w)], [h, *td.autograd.grad(h.sum(), w)])


def test_indices_may_differ_among_samples():
    def program(T, table, x):
        def f(x):
            return table[x.argsort()[:2]].sum(0) + T.nn.functional.embedding(x.argmax(), table)

        return T.vmap(f)(x)

    agree(program, (4, 3), (5, 4))
    with pytest.raises(IndexError, match="index 7 is out of bounds"):
        td.vmap(lambda i: td.ones(3)[i])(td.tensor([[0], [7], [9]]))


def test_one_factorization_solves_for_all_samples():
    agree(lambda T, a, b: T.vmap(lambda b: T.linalg.solve(a, b))(b), (3, 3), (4, 3, 2))


def test_writes_reach_mapped_arguments_and_keep_their_history():
    def program(T, x, w):
        y = x * 1
        return T.vmap(lambda column: column.mul_(3).add_(w).sum(), 1)(y), y

    agree(program, (3, 4), (3,))


def test_a_batch_of_float32_numbers_goes_with_16_bit_floats():
    x, scales = td.randn(3, 4).bfloat16(), td.randn(3)
    assert_close(td.vmap(td.mul)(x, scales), td.stack([a * b for a, b in zip(x, scales)]))  # noqa: B905


def test_an_empty_batch_gives_empty_results_and_zero_gradients():
    w = td.ones(3, requires_grad=True)
    y = td.vmap(lambda x: (x * w).amax())(td.ones(0, 3))
    assert y.shape == (0,)
    assert td.autograd.grad(y.sum(), w)[0].tolist() == [0, 0, 0]


def test_an_ensemble_trains_as_its_members_do_alone():
    def make():
        return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1))

    models, x = [make() for _ in range(3)], td.randn(8, 3)
    params, buffers = func.stack_module_state(models)
    base = make()

    def loss(x):
        predict = td.vmap(lambda *state: func.functional_call(base, state, x))
        return predict(params, buffers).square().mean((1, 2)).sum()

    step = td.capture_step(loss, td.optim.SGD(params.values(), lr=0.1))
    for _ in range(3):
        step(x)
        for model in models:
            model.zero_grad()
            model(x).square().mean().backward()
            td.optim.SGD(model.parameters(), lr=0.1).step()
    assert_close((params, buffers), func.stack_module_state(models))


def test_recurrent_layers_give_gradients_for_each_sample():
    lstm, xs = nn.LSTM(3, 4), td.randn(2, 5, 3)
    params = {name: x.detach() for name, x in lstm.named_parameters()}
    gradient = func.grad(lambda params, x: func.functional_call(lstm, params, x)[0].sum())
    got = td.vmap(gradient, (None, 0))(params, xs)
    expected = td.autograd.grad(lstm(xs[1])[0].sum(), list(lstm.parameters()))
    assert_close([x[1] for x in got.values()], list(expected))


def test_unlike_models_are_not_stacked():
    with pytest.raises(RuntimeError, match="one class and in one mode"):
        func.stack_module_state([nn.Linear(1, 1), nn.Linear(1, 1).eval()])
    with pytest.raises(RuntimeError, match="'bias' in all 2 models"):
        func.stack_module_state([nn.Linear(1, 1), nn.Linear(1, 1, bias=False)])


def test_each_eager_call_reads_python_values_anew():
    settings, x = {"scale": 2.0, "table": np.ones(2, "float32")}, td.ones(3, 2)
    f = td.vmap(lambda x: x * settings["scale"] + td.tensor(settings["table"]))
    assert f(x)[0].tolist() == [3, 3]
    settings["scale"], settings["table"][0] = 5.0, 0
    assert f(x)[0].tolist() == [5, 6]


def test_a_captured_vmap_follows_its_module_and_takes_any_batch_size():
    model = nn.Sequential(nn.Linear(3, 2), nn.LeakyReLU(0.5))
    f = td.capture(td.vmap(model))
    for size in (10, 11, 12):
        before, x = totals.traces, td.randn(size, 3)
        assert_close(
            td.autograd.grad(f(x).sum(), model[0].weight),
            td.autograd.grad(model(x).sum(), model[0].weight),
        )
    assert totals.traces == before
    model[1].negative_slope = 0.1
    assert_close(f(x), model(x))


def test_a_shared_weight_gets_one_gradient_and_not_one_for_each_sample():
    w, x = td.randn(7, 5, requires_grad=True), td.randn(11, 5)
    trace = td.core.trace.Trace("the test")
    with td.core.mode.using(trace=trace):
        graph = trace.finish(td.autograd.grad(td.vmap(lambda x: (w @ x).tanh())(x).sum(), w))
    assert (
        max(y.size for node in td.compiler.simplify.simplify(graph).nodes for y in node.outputs)
        < 11 * 35
    )


def distinct_rows(x):
    return len({tuple(row) for row in x.reshape(-1, x.shape[-1]).tolist()})


@pytest.mark.parametrize(
    ("outer", "inner", "count"),
    [
        ("same", "same", 1),
        ("different", "same", 3),
        ("same", "different", 4),
        ("different", "different", 12),
    ],
)
def test_draws_are_the_same_or_different_at_each_level(outer, inner, count):
    f = td.vmap(td.vmap(td.randn_like, randomness=inner), randomness=outer)
    x = td.ones(3, 4, 5)
    td.manual_seed(0)
    first, second = f(x), f(x)
    assert (distinct_rows(first), distinct_rows(td.cat([first, second]))) == (count, 2 * count)
    td.manual_seed(0)
    assert_close(td.capture(f)(x), first)


@pytest.mark.parametrize("wrap", [lambda f, x: f(x), checkpoint])
def test_dropout_differs_among_samples_and_its_gradient_follows_in_chunks_too(wrap):
    x, results = td.ones(5, 64, requires_grad=True), []
    for chunk_size in (None, 2):
        td.manual_seed(0)
        y = td.vmap(
            lambda x: wrap(nn.functional.dropout, x), randomness="different", chunk_size=chunk_size
        )(x)
        td.rand(1)
        assert_close(td.autograd.grad(y.sum(), x)[0], y)
        results.append(y)
    assert distinct_rows(y) == 5
    assert_close(*results)


def test_draws_differ_inside_a_scan_and_on_the_host():
    def walk(x):
        return td.scan(lambda h, _: (h + td.randn(2), None), x, None, length=3)[0]

    def gamma(x):
        return td.distributions.Gamma(x, x).sample()

    for f in (walk, gamma):
        assert distinct_rows(td.vmap(f, randomness="different")(td.ones(4, 2))) == 4


SHARED = td.zeros(2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: td.vmap(td.rand_like)(x), RuntimeError, "randomness='error'"),
        (lambda x: td.vmap(td.add)(x, x.T), ValueError, r"one size .* \[3, 2\]"),
        (lambda x: td.vmap(td.add)(x, 1), ValueError, "only tensors can be mapped"),
        (lambda x: td.vmap(td.sin, (0, 0))(x), ValueError, "in_dims to be nested"),
        (lambda x: td.vmap(td.sin, 2)(x), ValueError, "in_dims has 2"),
        (lambda x: td.vmap(td.sin, None)(x), ValueError, "at least one tensor"),
        (lambda x: td.vmap(td.sin, 0, None)(x), ValueError, "which has a batch"),
        (lambda x: td.vmap(td.sin, chunk_size=0), ValueError, "chunk_size"),
        (lambda x: td.vmap(SHARED.add_)(x), RuntimeError, "that all samples share"),
        (lambda x: td.vmap(td.Tensor.add_)(x, x), RuntimeError, "in two ways"),
        (lambda x: td.vmap(lambda x: x * x.sum().item())(x), td.CaptureError, "under vmap"),
        (lambda x: td.vmap(lambda x: x[x > 0])(x), td.CaptureError, "depends on values"),
        (
            lambda x: td.vmap(lambda n: n.repeat_interleave(n, output_size=2))(x.long()),
            NotImplementedError,
            "repeated_positions has no rule for a batch",
        ),
    ],
)
def test_mistakes_raise_and_change_nothing(call, error, message):
    x = td.ones(3, 2)
    with pytest.raises(error, match=message):
        call(x)
    assert (x.sum().item(), SHARED.sum().item()) == (6, 0)
