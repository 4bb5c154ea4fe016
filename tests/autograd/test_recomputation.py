import contextlib
import copy
import weakref

import pytest

import treadle as td
import treadle.nn.functional as F
from treadle import autograd, nn
from treadle.core.mode import using
from treadle.core.trace import Trace
from treadle.testing import assert_close
from treadle.utils.checkpoint import CheckpointError, checkpoint, checkpoint_sequential


def plainly(function, *args, **kwargs):
    return function(*args, **kwargs)


def balanced(function, *args, **kwargs):
    with autograd.checkpointing("balanced"):
        return function(*args, **kwargs)


def twice(outer, inner):
    return lambda function, *args, **kwargs: outer(inner, function, *args, **kwargs)


every_way = pytest.mark.parametrize(
    "call",
    [
        checkpoint,
        balanced,
        twice(checkpoint, checkpoint),
        twice(checkpoint, balanced),
        twice(balanced, checkpoint),
    ],
    ids=["checkpoint", "balanced", "nested", "balanced inside", "balanced outside"],
)


@every_way
def test_dropout_and_batch_norm_end_as_without_recomputation(run, call):
    layers = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.GELU(), nn.Dropout(0.5), nn.Linear(4, 4)
    original, x = nn.Sequential(*layers), td.randn(8, 4)

    def outcome(call):
        model = copy.deepcopy(original)

        def step():
            loss = call(model, call(model, x)).square().sum() * td.rand(())
            return [loss, *autograd.grad(loss, model.parameters())]

        td.manual_seed(1)
        return [*run(step), *model.buffers(), td.rand(3)]

    assert_close(outcome(call), outcome(plainly))


def spread(inputs, *, scale):
    x, w = inputs["x"], inputs["rest"][0]
    return {"y": (x @ w).tanh().t()[1:].sin() * scale, "count": 3, "unused": x.exp()}


def with_inner_gradient(inputs, *, scale):
    x = inputs["x"]
    (slope,) = autograd.grad(spread(inputs, scale=scale)["y"], x, create_graph=True)
    return {"y": (slope * x).sin()}


def with_writes(inputs, *, scale):
    x = inputs["x"].mul_(scale)
    shifted = x + 1
    x[0].relu_()
    return {"y": (shifted * shifted + x.sin()).tanh_()}


@every_way
@pytest.mark.parametrize("function", [spread, with_inner_gradient, with_writes])
def test_gradients_are_the_same_to_second_order(run, call, function):
    x, w = (td.randn(3, 3, dtype=td.float64, requires_grad=True) for _ in range(2))

    def orders(call):
        y = call(function, {"x": x @ w, "rest": [w]}, scale=2)["y"]
        first = autograd.grad(y, [x, w], create_graph=True)
        return [*first, *autograd.grad(first[0] * first[1], [x, w])]

    assert_close(run(lambda: orders(call)), [g.detach() for g in orders(plainly)])


def test_the_second_run_sees_the_buffers_that_the_first_saw(run):
    count, x = td.ones(()), td.ones(2, requires_grad=True)

    def scaled(x):
        return x * count.add_(1).clone()

    (grad,) = run(lambda: autograd.grad(checkpoint(scaled, checkpoint(scaled, x)), x))
    assert (grad.tolist(), count.item()) == ([6, 6], 3)


def test_a_generator_of_ones_own_is_rewound_too():
    generator, x = td.Generator().manual_seed(3), td.ones(5, requires_grad=True)
    y = checkpoint(lambda x: x * td.rand(5, generator=generator), x)
    state = generator.get_state()
    y.backward()
    assert td.equal(x.grad, y) and td.equal(generator.get_state(), state)


def test_a_checkpoint_keeps_only_its_arguments_and_runs_once_more(no_collector):
    inner = []

    def segment(x):
        hidden = x.exp()
        inner.append(weakref.ref(hidden._storage))
        return hidden.sin().sin()

    y = checkpoint(segment, td.ones(2, requires_grad=True), use_reentrant=False)
    assert [ref() for ref in inner] == [None]
    y.backward()
    assert [ref() for ref in inner] == [None, None]
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        y.backward()


@every_way
def test_a_dropped_graph_is_freed_by_reference_counts(no_collector, call):
    x = td.ones(2, requires_grad=True) * 2
    y = call(lambda x: F.gelu(x).exp().sin(), x)
    alive = [weakref.ref(thing) for thing in (x._storage, y._storage, y.grad_fn)]
    del x, y
    assert [ref() for ref in alive] == [None] * 3


@every_way
@pytest.mark.parametrize("spoiled", ["argument", "weight"])
def test_a_later_write_to_what_is_needed_is_an_error(run, call, spoiled):
    layer, x = nn.Linear(2, 2), td.ones(1, 2, requires_grad=True)

    def step():
        y = call(layer, x)
        (x if spoiled == "argument" else layer.weight).detach().add_(1)
        y.backward()

    with pytest.raises(RuntimeError, match="inplace"):
        run(step)


@pytest.mark.parametrize("inner", [plainly, balanced])
def test_a_later_write_to_what_is_read_but_not_saved_is_an_error_too(run, inner):
    x, shift = td.ones(2, requires_grad=True), td.ones(2)

    def step():
        y = checkpoint(inner, lambda x: (x + shift).sin(), x)
        shift.add_(1)
        y.backward()

    with pytest.raises(RuntimeError, match="inplace"):
        run(step)


@pytest.mark.parametrize("read", [td.neg, lambda x: x > 1, lambda x: x.softmax(0), td.sum])
def test_a_later_write_to_what_needs_no_gradient_is_an_error_too(run, read):
    x, outside = td.ones(2, requires_grad=True), td.ones(2)

    def step():
        y = checkpoint(lambda x: (x * read(outside)).sin(), x)
        outside[0] += 1
        y.backward()

    with pytest.raises(RuntimeError, match="inplace"):
        run(step)


def test_arguments_that_share_memory_do_so_in_the_second_run(run):
    x = td.tensor([1.0, 2.0], requires_grad=True)

    def segment(whole, part):
        whole.mul_(3)
        return part * part

    def step():
        y = x * 1
        return autograd.grad(checkpoint(segment, y, y[1:]), x)

    assert run(step)[0].tolist() == [0, 36]


def test_a_function_that_changes_between_its_runs_is_refused():
    model = nn.Sequential(nn.Tanh(), nn.Dropout())
    y = checkpoint(model, td.ones(2, requires_grad=True))
    model.eval()
    with pytest.raises(CheckpointError, match=r"checkpoint\(Sequential\)"):
        y.backward()


def test_checkpoint_sequential_gives_the_plain_gradients():
    model = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(3, 3), nn.Tanh())))
    x = td.randn(2, 3)
    ours, plain = (
        autograd.grad(y, model.parameters()) for y in (checkpoint_sequential(model, 3, x), model(x))
    )
    assert_close(ours, plain)


@pytest.mark.parametrize("call", [checkpoint, balanced])
def test_a_trace_recomputes_each_value_once_and_from_an_opaque_copy(call):
    x, trace = td.ones(2, requires_grad=True), Trace("test")
    with using(trace=trace):
        y = call(lambda x: (lambda h: (h * h * h).sum())(x.tanh().exp()), x)
        y.backward()
    runs = [node for node in trace.graph.nodes if node.op.name in ("tanh", "exp")]
    assert [node.op.name for node in runs] == ["tanh", "exp"] * 2
    assert runs[2].inputs[0].node.op.name == "opaque"


def kept(function, x, strategy):
    """Whether each of the values that `function` yields is still in memory once it has run."""
    with autograd.checkpointing(strategy) if strategy else contextlib.nullcontext():
        *values, result = function(x)
    storages = [weakref.ref(value._storage) for value in values]
    del values
    alive = [ref() is not None for ref in storages]
    result.backward()
    return alive


def test_balanced_keeps_products_and_drops_cheap_results(no_collector):
    layer = nn.Linear(4, 4)

    def block(x):
        yield (x := layer(x))
        yield (x := F.layer_norm(x, (4,)))
        yield (x := F.gelu(x))
        yield (x := (x @ layer.weight).t())
        yield (x := x.sin() * 2)
        yield layer(x)

    assert kept(block, td.ones(4, 4), "balanced") == [True, False, False, True, False]
    assert kept(block, td.ones(4, 4), "none") == [True] * 5


def test_balanced_keeps_a_sum_in_place_of_its_many_terms(no_collector):
    def block(x):
        terms = [x @ x, x @ x, x @ x]
        yield from terms
        yield (terms[0] + terms[1] + terms[2]).sin()

    assert sum(kept(block, td.ones(2, 2, requires_grad=True), "balanced")) == 0


def test_balanced_recomputes_a_long_chain_without_recursion():
    x = td.ones(1, requires_grad=True)
    with autograd.checkpointing("balanced"):
        y = x
        for _ in range(3000):
            y = y + 1
        y = y * y
    y.backward()
    assert x.grad.item() == 6002


def test_an_unknown_strategy_is_refused():
    with pytest.raises(ValueError, match="'fast'"), autograd.checkpointing("fast"):
        pass
