"""Recurrent layers and cells against PyTorch's."""

import pytest
import torch

import treadle as td
from tests.nn.twins import layer, randn, to_treadle, twins
from tests.ops.harness import assert_same, run_compiled
from treadle import nn
from treadle.backends.base import totals
from treadle.core.mode import using
from treadle.core.trace import Trace
from treadle.ir.primitives.products import matmul
from treadle.ir.primitives.scan import scan
from treadle.scanning.body import BodyTrace

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


def flat(x):
    return [y for part in x for y in flat(part)] if isinstance(x, tuple) else [x]


def derivatives(library, module, x, state, order):
    """The outputs, and the gradients of each order for the input, the state and the weights."""
    hx = tuple(state) if len(state) > 1 else state[0] if state else None
    results = outputs = flat(module(x, hx))
    for remaining in reversed(range(order)):
        loss = sum(y.sin().sum() for y in outputs)
        inputs = [x, *state, *module.parameters()]
        outputs = list(library.autograd.grad(loss, inputs, create_graph=remaining > 0))
        results = results + outputs
    return results


STACKED = {"num_layers": 2, "bidirectional": True, "batch_first": True}
#: The name, its options, the shapes of the input and the state, and the order of derivatives.
LAYERS = [
    ("RNN", {}, (5, 2, 3), [(1, 2, 4)], 2),
    ("RNN", {"nonlinearity": "relu", "bias": False, **STACKED}, (2, 5, 3), [], 1),
    ("LSTM", {}, (5, 2, 3), [(1, 2, 4)] * 2, 2),
    ("LSTM", STACKED, (2, 5, 3), [(4, 2, 4)] * 2, 1),
    ("LSTM", {"proj_size": 2, "batch_first": True}, (1, 3), [(1, 2), (1, 4)], 1),
    ("GRU", {}, (5, 2, 3), [(1, 2, 4)], 2),
    ("GRU", STACKED, (1, 5, 3), [], 1),
    ("RNNCell", {"nonlinearity": "relu"}, (2, 3), [(2, 4)], 1),
    ("LSTMCell", {}, (2, 3), [(2, 4)] * 2, 2),
    ("LSTMCell", {"bias": False}, (3,), [], 1),
    ("GRUCell", {}, (2, 3), [(2, 4)], 1),
]


@pytest.mark.parametrize(
    ("name", "options", "shape", "states", "order"), LAYERS, ids=[c[0] for c in LAYERS]
)
def test_values_and_gradients_match_pytorch(name, options, shape, states, order):
    ours, theirs = twins(layer(name, 3, 4, **options))
    x, state = randn(*shape), [randn(*size) + i for i, size in enumerate(states)]
    expected = derivatives(torch, theirs, x, state, order)
    x, state = to_treadle((x, state))
    assert_same(derivatives(td, ours, x, state, order), expected, "eager")
    assert_same(run_compiled(lambda: derivatives(td, ours, x, state, order)), expected, "compiled")
    assert repr(ours) == repr(theirs)


def test_a_captured_lstm_is_differentiated_from_its_last_state_alone():
    ours, theirs = twins(layer("LSTM", 17, 33))
    x = randn(20, 9, 17).detach()
    theirs(x)[1][1].sum().backward()
    td.capture(ours)(to_treadle(x))[1][1].sum().backward()
    assert_same(*([p.grad for p in module.parameters()] for module in (ours, theirs)))


def test_dropout_applies_between_layers_and_only_in_training():
    td.manual_seed(0)
    gru, x = nn.GRU(3, 8, 2, dropout=0.5), td.randn(4, 2, 3)
    (out, last), (_, again), (_, plain) = gru(x), gru(x), gru.eval()(x)
    assert out.all()
    assert td.equal(last[0], plain[0])
    assert not td.equal(last[1], plain[1])
    assert not td.equal(last[1], again[1])
    assert td.equal(gru(x)[1], plain)


def test_flattening_leaves_the_parameters_where_an_optimizer_holds_them():
    lstm = nn.LSTM(3, 4)
    before = [(id(p), p.data_ptr(), p.tolist()) for p in lstm.parameters()]
    lstm.flatten_parameters()
    assert [(id(p), p.data_ptr(), p.tolist()) for p in lstm.all_weights[0]] == before


def traced_gradients(module, length):
    trace = Trace("the test")
    x = td.zeros(length, 2, 3)
    with using(trace=trace):
        return trace.finish(td.autograd.grad(module(x)[0].sum(), list(module.parameters())))


@pytest.mark.parametrize("name", ["RNN", "LSTM", "GRU"])
def test_each_step_has_one_product_and_the_graph_does_not_grow_with_length(name):
    module = getattr(nn, name)(3, 4)
    short, long = traced_gradients(module, 2), traced_gradients(module, 500)
    assert len(str(short).splitlines()) == len(str(long).splitlines())
    loops = [node for node in long.nodes if node.op is scan]
    assert [sum(n.op is matmul for n in loop.params["body"].nodes) for loop in loops] == [1, 1]
    # No gradient of a weight is added up inside the loop.
    assert loops[0].params["carries"] == loops[1].params["carries"]


def test_an_eager_call_on_a_new_length_and_batch_neither_traces_nor_compiles(monkeypatch):
    def gradient(length, batch):
        return td.autograd.grad(gru(td.ones(length, batch, 3))[0].sum(), gru.weight_hh_l0)[0]

    gru = nn.GRU(3, 4)
    first, compiles = gradient(6, 5), totals.compiles
    monkeypatch.delattr(BodyTrace, "active")
    assert td.allclose(gradient(6, 10), 2 * first, atol=1e-5)
    assert not td.allclose(gradient(9, 5), first)
    assert totals.compiles == compiles


def test_a_second_eager_call_neither_traces_nor_compiles(monkeypatch):
    lstm, x = nn.LSTM(3, 4), td.ones(5, 2, 3)
    lstm(x)[0].sum().backward()
    first, compiles = lstm.weight_hh_l0.grad.clone(), totals.compiles
    monkeypatch.delattr(BodyTrace, "active")
    lstm(x)[0].sum().backward()
    assert totals.compiles == compiles
    assert td.equal(lstm.weight_hh_l0.grad, 2 * first)


def test_a_weight_that_changes_before_the_backward_pass_is_an_error():
    rnn = nn.RNN(3, 4)
    out, _ = rnn(td.ones(5, 2, 3))
    with td.no_grad():
        rnn.weight_hh_l0.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        out.sum().backward()


@pytest.mark.parametrize(
    ("x", "state", "error", "message"),
    [
        (td.zeros(5, 2, 7), None, RuntimeError, r"last dimension is 3.*\[5, 2, 7\]"),
        (td.zeros(3), None, ValueError, "2 or 3 dimensions"),
        (td.zeros(0, 2, 3), None, RuntimeError, "at least one step"),
        (td.zeros(5, 2, 3), td.zeros(1, 2, 4), TypeError, "a pair of tensors"),
        (td.zeros(5, 2, 3), (td.zeros(1, 3, 4),) * 2, RuntimeError, r"\[1, 2, 4\].*\[1, 3, 4\]"),
        (td.zeros(5, 2, 3).double(), None, RuntimeError, "float64 and float32"),
    ],
)
def test_bad_inputs_are_refused(x, state, error, message):
    with pytest.raises(error, match=f"LSTM.*{message}"):
        nn.LSTM(3, 4)(x, state)


def test_a_static_program_trains_a_recurrent_layer():
    with td.static.program_guard(program := td.static.Program()):
        gru = nn.GRU(3, 4)
        loss = (gru(td.static.data("x", [5, 2, 3], td.float32))[0] - 0.5).square().mean()
        loss.backward()
        td.optim.SGD(gru.parameters(), lr=1.0).step()
    feed = {"x": td.ones(5, 2, 3).numpy()}
    losses = [td.static.Executor().run(program, feed, [loss])[0] for _ in range(10)]
    assert losses[-1] < losses[0] / 4
