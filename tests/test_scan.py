"""`scan` against the Python loop that it stands for."""

import gc
import io
import weakref

import pytest

import treadle as td
import treadle.nn.functional as F
from tests.ops.harness import assert_same
from treadle import nn
from treadle.backends.base import totals
from treadle.core.mode import using
from treadle.core.trace import Trace
from treadle.ir.primitives import scan as primitives
from treadle.utils.checkpoint import checkpoint


def loop(fn, init, xs, reverse=False):
    """For one tensor as `xs` and one as the output."""
    carry, outputs = init, [None] * len(xs)
    for time in reversed(range(len(xs))) if reverse else range(len(xs)):
        carry, outputs[time] = fn(carry, xs[time])
    return carry, td.stack(outputs)


def leaves(*shapes):
    td.manual_seed(0)
    return [td.randn(shape, dtype=td.float64, requires_grad=True) for shape in shapes]


def derivatives(model, scan, inputs, order):
    results = outputs = list(model(scan, *inputs))
    for remaining in reversed(range(order)):
        loss = sum(y.sin().sum() for y in outputs)
        outputs = list(td.autograd.grad(loss, inputs, create_graph=remaining > 0))
        results = results + outputs
    return results


def recurrent(scan, h, xs, w):
    def step(h, x):
        h = (h @ w.T + x).tanh()
        return h, h * w[0]

    return scan(step, h, xs)


def backward_in_time(scan, h, xs, w):
    return scan(lambda h, x: (F.linear(h * x, w, w[1]).sin(), h.sum()), h, xs, reverse=True)


def closing_over_a_tensor_and_its_source(scan, h, xs, w):
    doubled, first = (2 * w).cos(), xs[0]
    return scan(lambda h, x: ((h @ doubled @ w + x * first).tanh(), doubled), h, xs)


def nested(scan, h, xs, w):
    def outer(h, x):
        last, states = scan(lambda c, row: ((c @ w + row * h[0]).tanh(), c), h[1], x)
        return states + last, last

    return scan(outer, h, xs)


def taking_gradients_inside(scan, h, xs, w):
    def step(h, x):
        (force,) = td.autograd.grad((h @ w).cos().sum(), h, create_graph=True)
        return h + 0.1 * force * x, force

    return scan(step, h, xs)


def detaching(scan, h, xs, w):
    return scan(lambda h, x: (F.layer_norm(h.detach() * x + h @ w, (3,)), h), h, xs)


def looking_up_rows(scan, h, xs, w):
    def step(h, x):
        h = h * F.embedding(x.argmax(1), w) + x
        return h, h

    return scan(step, h, xs)


def normalising_its_weight(scan, h, xs, w):
    def step(h, x):
        weight = (w / w.norm(dim=0)).tril() + w @ w.T
        return (h @ weight + x).tanh(), h + w[2]

    return scan(step, h, xs)


def recomputing(scan, h, xs, w):
    def step(h, x):
        return checkpoint(lambda h: (h @ w).tanh() * x, h), h

    return checkpoint(scan, step, h, xs)


MODELS = [
    recurrent,
    backward_in_time,
    closing_over_a_tensor_and_its_source,
    nested,
    taking_gradients_inside,
    detaching,
    looking_up_rows,
    normalising_its_weight,
    recomputing,
]


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("model", MODELS)
def test_values_and_gradients_are_those_of_the_loop(model, order):
    inputs = leaves((2, 3), (4, 2, 3), (3, 3))
    expected = derivatives(model, loop, inputs, order)
    assert_same(derivatives(model, td.scan, inputs, order), expected, "eager")
    captured = td.capture(lambda *xs: [y.detach() for y in derivatives(model, td.scan, xs, order)])
    assert_same(captured(*inputs), expected, "captured")


def test_third_derivatives_are_those_of_the_loop():
    inputs = leaves((2, 3), (3, 2, 3), (3, 3))
    assert_same(*(derivatives(recurrent, scan, inputs, 3) for scan in (td.scan, loop)))


def test_a_captured_scan_is_differentiated_from_outside():
    *inputs, w = leaves((2, 3), (4, 2, 3), (3, 3))
    captured = td.capture(lambda h, xs: recurrent(td.scan, h, xs, w))
    got = derivatives(lambda _, h, xs, w: captured(h, xs), None, [*inputs, w], 2)
    assert_same(got, derivatives(recurrent, loop, [*inputs, w], 2))


def test_containers_nest_and_may_hold_none_and_integers():
    def step(carry, x):
        total, (count, nothing) = carry["total"] + x[0] * x[1], carry["rest"]
        return {"rest": (count + 1, nothing), "total": total}, [count, None]

    init = {"total": td.zeros(()), "rest": (td.tensor(0), None)}
    last, (counts, nothing) = td.scan(step, init, (td.arange(3.0), td.ones(3)), reverse=True)
    assert (last["total"].item(), last["rest"][0].item(), last["rest"][1]) == (3, 3, None)
    assert (counts.tolist(), nothing) == ([2, 1, 0], None)


@pytest.mark.parametrize("length", [0, 1, 5])
def test_a_length_stands_in_for_sequences(length):
    start, rate = td.ones((), requires_grad=True), td.tensor(2.0, requires_grad=True)
    last, powers = td.scan(lambda c, _: (c * rate, c), start, None, length=length)
    last.backward()
    assert powers.tolist() == [2**i for i in range(length)]
    assert (start.grad.item(), rate.grad.item()) == (2**length, length * 2 ** (length - 1))


def test_the_step_may_write_to_its_arguments():
    def step(total, x):
        total += x.mul_(2)
        return total, None

    init, xs = td.zeros(2, requires_grad=True), td.ones(3, 2)
    assert td.scan(step, init, xs)[0].tolist() == [6, 6]
    assert not init.any()
    assert xs.sum() == 6


def test_results_that_the_loss_does_not_use_send_no_nan_back():
    def step(carry, x):
        return (carry[0] + x, (carry[1] * x).sqrt()), (x - x).sqrt()

    xs = td.ones(3, requires_grad=True)
    (total, _), _ = td.scan(step, (td.zeros(()), td.zeros(())), xs)
    total.backward()
    assert xs.grad.tolist() == [1, 1, 1]


def test_hooks_outside_see_the_whole_gradient_once():
    w, seen = td.tensor(2.0, requires_grad=True), []
    scaled = w * 3
    for x in (w, scaled):
        x.register_hook(lambda grad: seen.append(grad.item()))
    td.scan(lambda c, x: (c + scaled * x + w, None), td.zeros(()), td.ones(4))[0].backward()
    assert seen == [4, 16]


@pytest.mark.parametrize("wrap", [lambda function: function, td.capture])
def test_random_numbers_and_buffers_advance_at_each_step(wrap):
    def run(scan, wrap):
        td.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(0.5)).double()
        xs = td.randn(4, 5, 3, dtype=td.float64)

        def forward(xs):
            return scan(lambda h, x: (model(h + x), td.rand(2)), td.zeros_like(xs[0]), xs)

        last, draws = wrap(forward)(xs)
        grads = td.autograd.grad(last.sin().sum(), list(model.parameters()))
        return [last, draws, *grads, *model.buffers(), td.rand(1)]

    assert_same(run(td.scan, wrap), run(loop, lambda function: function))


@pytest.mark.parametrize(("reverse", "index"), [(False, 7), (True, 9)])
def test_the_first_failed_check_is_raised_and_nothing_is_stored(reverse, index):
    table, steps = td.ones(3, 2), td.zeros(())

    def step(total, i):
        steps.add_(1)
        return total + F.embedding(i, table), None

    with pytest.raises(IndexError, match=str(index)):
        td.scan(step, td.zeros(2), td.tensor([0, 7, 9, 1]), reverse)
    assert steps == 0


def test_printing_happens_for_each_step_in_order():
    file = io.StringIO()
    td.scan(lambda _, x: (td.print(x, file=file), None), None, td.arange(3), reverse=True)
    assert file.getvalue().split() == ["tensor(2)", "tensor(1)", "tensor(0)"]


def test_a_float_argument_of_a_captured_call_reaches_the_step():
    @td.capture
    def decayed(start, rate):
        return td.scan(lambda c, _: (c * rate, None), start, None, length=2)[0]

    start, traces = td.ones((), requires_grad=True), totals.traces
    assert [decayed(start, rate).item() for rate in (2.0, 3.0, 4.0)] == [4, 9, 16]
    assert td.autograd.grad(decayed(start, 5.0), start)[0] == 25
    assert totals.traces == traces + 1


def test_eager_scans_of_other_lengths_share_their_program():
    def total(length):
        return td.scan(lambda c, x: (c + x, None), td.zeros(()), td.ones(length))[0].item()

    assert total(6) == 6
    compiles = totals.compiles
    assert [total(length) for length in (7, 12)] == [7, 12]
    assert totals.compiles == compiles


def test_eager_calls_share_their_program_and_follow_their_closure():
    def total(w, offset):
        return td.scan(lambda c, x: (c + x * w + offset, None), td.zeros(()), td.ones(3))[0].item()

    assert total(td.tensor(1.0), 1) == 6
    compiles = totals.compiles
    assert total(td.tensor(2.0), 1) == 9
    assert totals.compiles == compiles
    assert total(td.tensor(2.0), 2) == 12


def test_only_the_recurrence_is_left_in_the_loops():
    h, xs, w = leaves((2, 3), (4, 2, 3), (3, 3))
    trace = Trace("the test")
    with using(trace=trace):
        last, _ = td.scan(lambda h, x: (h @ w.exp() + w[x.argmax(1)], None), h, xs.detach())
        graph = trace.finish(td.autograd.grad(last.sum(), w))
    bodies = [node.params["body"] for node in graph.nodes if node.op is primitives.scan]
    names = [[node.op.name for node in body.nodes] for body in bodies]
    assert [body.count("matmul") for body in names] == [1, 1]
    assert not {"exp", "scatter_add"} & {*names[0], *names[1]}


def test_a_sum_of_16_bit_gradients_is_kept_in_float32():
    w = td.ones(2, dtype=td.bfloat16, requires_grad=True)
    td.scan(lambda _, x: (None, x * w), None, td.ones(1024, 2).bfloat16())[1].sum().backward()
    assert w.grad.tolist() == [1024, 1024]


def test_a_second_backward_pass_needs_retain_graph():
    (xs,) = leaves((3,))
    last, _ = td.scan(lambda c, x: (c * x, None), xs[0], xs)
    last.backward(retain_graph=True)
    last.backward()
    with pytest.raises(RuntimeError, match="scan a second time"):
        last.backward()


OUTSIDE = td.zeros((), requires_grad=True)


@pytest.mark.parametrize(
    ("step", "xs", "error", "message"),
    [
        (lambda c, x: c, td.ones(3), TypeError, "a pair"),
        (lambda c, x: (c + x, None), td.ones(3, 2), ValueError, r"stay float32\[\].*float32\[2\]"),
        (lambda c, x: (c.double(), None), td.ones(3), TypeError, "float64"),
        (lambda c, x: ((c, c), None), td.ones(3), TypeError, "a tuple of 2"),
        (lambda c, x: (c, 1.0), td.ones(3), TypeError, "output.*float"),
        (lambda c, x: (c, None), (td.ones(3), td.ones(2)), ValueError, "one number of steps"),
        (lambda c, x: (c, None), td.ones(()), ValueError, "one number of steps"),
        (lambda c, x: (c, None), None, ValueError, "length=None"),
        (lambda c, x: (c if x else -c, None), td.ones(3), td.CaptureError, "body of a scan"),
        (lambda c, x: (c, (OUTSIDE * x).backward()), td.ones(3), td.CaptureError, r"\.grad"),
    ],
)
def test_mistakes_are_named(step, xs, error, message):
    with pytest.raises(error, match=message):
        td.scan(step, td.zeros(()), xs)


@pytest.mark.parametrize("wrap", [lambda function: function, td.capture])
def test_history_cannot_be_written_to_a_tensor_outside(wrap):
    def function(xs):
        total = xs.new_zeros(())
        return td.scan(lambda _, x: (None, total.add_(x)), None, xs)

    with pytest.raises(td.CaptureError, match="values that need a gradient"):
        wrap(function)(*leaves((3,)))


def test_a_graph_that_is_dropped_is_freed_by_reference_counts():
    gc.disable()
    try:
        h, xs, w = leaves((2, 3), (4, 2, 3), (3, 3))
        memory = [weakref.ref(x._storage) for x in (h, xs, w)]
        td.autograd.grad(recurrent(td.scan, h, xs, w)[0].sum(), w, create_graph=True)
        del h, xs, w
        assert [storage() for storage in memory] == [None] * 3
    finally:
        gc.enable()
