import numpy as np
import pytest

import treadle as td
import treadle.nn.functional as F
from treadle import nn, static
from treadle.backends.base import totals
from treadle.testing import assert_close

X = np.arange(12, dtype=np.float32).reshape(4, 3) / 10
Y = X.sum(1, keepdims=True)


@pytest.fixture
def main():
    program = static.Program()
    with static.program_guard(program):
        yield program


def variable(name, *shape):
    x = static.data(name, shape, "float64")
    x.stop_gradient = False
    return x


def values(program, feed, *fetch):
    return [array.tolist() for array in static.Executor("cpu").run(program, feed, fetch)]


def test_results_are_fetched_by_tensor_or_by_name(main):
    x = static.data("x", [2], td.float32)
    y, z = x * 2, x.sum()
    z.name = "total"
    results = static.Executor().run(main, {"x": np.array([1.0, 2.0])}, [y, y.name, "total", "x"])
    assert all(type(a) is np.ndarray and a.dtype == np.float32 for a in results)
    assert [a.tolist() for a in results] == [[2, 4], [2, 4], 3, [1, 2]]
    with pytest.raises(ValueError, match="no tensor 'nothing'"):
        values(main, {"x": [1, 2]}, "nothing")


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({}, "'labels' is missing"),
        ({"labels": [1, 2], "extra": [1]}, "'extra' is unknown"),
        ({"labels": [1, 2, 3]}, r"'labels' to have shape \[2\], but got shape \[3\]"),
        ({"labels": [1.5, 2]}, "'labels' to be int64, but got float64"),
    ],
)
def test_a_bad_feed_is_named(main, feed, message):
    y = static.data("labels", [2], np.int64) + 1
    with pytest.raises((ValueError, TypeError), match=message):
        values(main, feed, y)


def test_data_needs_a_program_a_concrete_shape_and_a_new_name():
    with pytest.raises(RuntimeError, match="program_guard"):
        static.data("x", [1])
    with static.program_guard(static.Program()):
        static.data("x", [1])
        with pytest.raises(ValueError, match="already has a tensor 'x'"):
            static.data("x", [1])
        for size in -1, None:
            with pytest.raises(ValueError, match="concrete sizes for 'y'"):
                static.data("y", [size, 2])


def test_a_run_leaves_its_feed_and_earlier_results_alone(main):
    x = static.data("x", [3, 4]).mul_(2)
    executor, fed = static.Executor(), X.copy().T
    first = executor.run(main, {"x": fed}, x)[0]
    executor.run(main, {"x": fed + 1}, x)
    assert np.array_equal(fed, X.T) and np.array_equal(first, X.T * 2)


def test_a_program_is_compiled_again_only_once_it_has_grown(main):
    x, executor, count = static.data("x", [2]), static.Executor(), td.zeros(())
    y = x[1:]
    executor.run(main, {"x": [1, 2]}, [y])
    compiles = totals.compiles
    executor.run(main, {"x": [1, 2]}, [y])
    assert totals.compiles == compiles
    x.add_(count + 1)
    assert executor.run(main, {"x": [1, 2]}, [y])[0].tolist() == [3]


def test_gradients_of_any_order_are_named_after_their_inputs(main):
    x = variable("x", 1)
    (first,) = static.gradients(x**3, x)
    (second,) = static.gradients(first, [x])
    assert (first.name, second.name) == ("x@GRAD", "x@GRAD@RENAME@1")
    assert values(main, {"x": [2]}, "x@GRAD", second) == [[12], [12]]


def test_unreachable_inputs_get_none_and_no_inputs_get_nothing(main):
    x, other, stopped = variable("x", 1), variable("other", 1), static.data("s", [1], "float64")
    y = x * stopped
    assert [g is None for g in static.gradients(y, [x, other, stopped])] == [False, True, True]
    assert static.gradients(y, []) == []
    assert static.gradients(stopped * 2, x) == [None]


def test_target_gradients_and_no_grad_set(main):
    x, seed = variable("x", 2), static.data("seed", [2], "float64")
    blocked = x * 100
    y = x * x + blocked
    grads = static.gradients([y, x.sum()], [x, blocked], [seed, None], no_grad_set={blocked})
    assert grads[1] is None and static.gradients(y, x, no_grad_set=["x"]) == [None]
    assert values(main, {"x": [1, 2], "seed": [1, 10]}, grads[0]) == [[3, 41]]


def test_gradients_can_be_added_after_the_guard_and_after_a_run():
    main, w = static.Program(), nn.Parameter(td.ones(1))
    with static.program_guard(main):
        loss = w * w
    with td.no_grad():
        w.fill_(3)
    assert values(main, {}, loss) == [[9]]
    ((parameter, grad),) = static.append_backward(loss)
    assert parameter is w and w.grad is None and values(main, {}, grad) == [[6]]


def test_a_stopped_input_that_is_reshaped_and_sliced_adds_no_gradient_nodes(main):
    w, x = nn.Parameter(td.ones(3)), static.data("x", [6])
    rows = x.reshape(2, 3)
    loss = (rows[0] * w).sum() + (rows[1] * w).sum()
    forward = len(main.trace.graph.nodes)
    ((_, grad),) = static.append_backward(loss)
    added = main.trace.graph.nodes[forward:]
    assert not any(n.op.name == "overwrite" or n.outputs[0].shape == (6,) for n in added)
    assert "x@GRAD" not in str(main)
    assert values(main, {"x": np.arange(6)}, grad) == [[3, 5, 7]]


def test_an_unused_piece_of_a_split_has_a_zero_gradient(main):
    x = variable("x", 3)
    first, _, last = x.split(1)
    assert values(main, {"x": [1, 2, 3]}, *static.gradients(first + last * 2, x)) == [[1, 0, 2]]


@pytest.mark.parametrize(
    ("name", "stripped"),
    [
        ("x", "x"),
        ("x@GRAD", "x"),
        ("x@GRAD@GRAD", "x"),
        ("x@GRAD@RENAME@1", "x"),
        ("x@GRAD_slice_0@GRAD", "x@GRAD_slice_0"),
        ("grad/grad/x@GRAD@RENAME@block0@1@GRAD", "x"),
        ("a/grad/b/x", "b/x"),
    ],
)
def test_strip_grad_suffix(name, stripped):
    assert static.strip_grad_suffix(name) == stripped


def test_a_program_prints_its_feeds_operations_and_updates(main):
    x, w = static.data("x", [2]), nn.Parameter(td.ones(2))
    static.append_backward((x * w + 1).sum())
    lines = [line.strip() for line in str(main).splitlines()]
    assert lines[:4] == [
        "program:",
        "feed x: float32[2]",
        "state param_0: float32[2]",
        "%0: float32[2] = mul(x, param_0)",
    ]
    assert lines[-1].startswith("param_0@GRAD: float32[2] = ")


def network():
    td.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.BatchNorm1d(5), nn.Dropout(0.2))
    model.append(nn.Linear(5, 1))
    with td.no_grad():
        model[0].weight.mul_(2)
    nn.init.normal_(model[4].bias)
    return model, td.optim.AdamW(model.parameters(), lr=0.1, eps=1e-3)


def training():
    main, startup = static.Program(), static.Program()
    with static.program_guard(main, startup):
        model, optimizer = network()
        loss = F.mse_loss(model(static.data("x", [4, 3])), static.data("y", [4, 1]))
        static.minimize(optimizer, loss)
    return main, startup, model, optimizer, loss


def test_training_follows_the_eager_loop_and_startup_begins_it_anew():
    eager, optimizer = network()
    expected = []
    for lr in 0.1, 0.1, 0.01:
        optimizer.param_groups[0]["lr"] = lr
        loss = F.mse_loss(eager(td.tensor(X)), td.tensor(Y))
        optimizer.step(grads=td.gradients(loss))
        expected.append(loss.item())

    main, startup, model, optimizer, loss = training()
    executor = static.Executor("cpu")
    for _ in range(2):
        assert executor.run(startup) == []
        losses = []
        for lr in 0.1, 0.1, 0.01:
            optimizer.param_groups[0]["lr"] = lr
            losses += executor.run(main, {"x": X, "y": Y}, [loss])
        assert losses == pytest.approx(expected, rel=1e-4)
        assert_close(model.state_dict(), eager.state_dict(), rtol=1e-4, atol=1e-5)


def test_parameters_need_the_startup_program_or_loaded_values():
    main, _, model, _, loss = training()
    with pytest.raises(RuntimeError, match=r"param_0 is not initialised.*startup"):
        values(main, {"x": X, "y": Y}, loss)
    model.load_state_dict(network()[0].state_dict())
    assert values(main, {"x": X, "y": Y}, loss)[0] > 0


@pytest.mark.parametrize("draw", [F.dropout, td.normal])
def test_layers_made_between_draws_get_values_of_their_own(main, draw):
    first = nn.Linear(3, 3)
    hidden = draw(first(static.data("x", [4, 3])), 0.5)
    second = nn.Linear(3, 3)
    runs = [values(main, {"x": X}, hidden, first.weight, second.weight) for _ in range(2)]
    assert runs[0][0] != runs[1][0] and runs[0][1:] == runs[1][1:]
    assert runs[0][1] != runs[0][2]


def test_a_loss_without_feeds_is_minimized_and_a_second_program_sees_it():
    main, startup, test = static.Program(), static.Program(), static.Program()
    with static.program_guard(main, startup):
        w = nn.Parameter(td.from_numpy(np.array([8.0])))
        static.minimize(td.optim.SGD([w], lr=0.25), w * w)
    with static.program_guard(test):
        doubled = w * 2
    values(startup, {})
    assert [values(main, {}, w) for _ in range(2)] == [[[4]], [[2]]]
    assert values(test, {}, doubled) == [[4]] and w.item() == 2


def test_minimize_clips_the_step_but_not_the_fetched_gradient(main):
    w = nn.Parameter(td.zeros(2))
    loss = (w * static.data("x", [2])).sum()
    with pytest.raises(ValueError, match="max_grad_norm: expected one positive"):
        static.minimize(td.optim.SGD([w], lr=1), loss, max_grad_norm=0)
    ((_, grad),) = static.minimize(td.optim.SGD([w], lr=1), loss, max_grad_norm=1)
    np.testing.assert_allclose(values(main, {"x": [3, 4]}, grad, w), [[3, 4], [-0.6, -0.8]], 1e-5)


def test_a_failed_run_updates_nothing(main):
    table = nn.Embedding(3, 2)
    static.minimize(td.optim.SGD(table.parameters(), lr=1), table(static.data("i", [1], "int64")))
    (before,) = values(main, {"i": [0]}, table.weight)
    with pytest.raises(IndexError):
        values(main, {"i": [3]})
    assert table.weight._array.tolist() == before


@pytest.mark.parametrize(
    "replace",
    [
        lambda model, optimizer: optimizer.load_state_dict(optimizer.state_dict()),
        lambda model, optimizer: optimizer.param_groups[0].update(maximize=True),
        lambda model, optimizer: model.double(),
    ],
)
def test_state_that_was_replaced_is_not_used_stale(replace):
    main, startup, model, optimizer, _ = training()
    values(startup, {})
    replace(model, optimizer)
    with pytest.raises(RuntimeError, match="build the program again"):
        values(main, {"x": X, "y": Y})


def test_minimize_refuses_what_would_not_train(main):
    w, passing = nn.Parameter(td.ones(1)), td.ones(1, requires_grad=True)
    with pytest.raises(ValueError, match="none of the optimizer's parameters"):
        static.minimize(td.optim.SGD([w], lr=1), passing * 2)
    with pytest.raises(ValueError, match=r"nn\.Parameter"):
        static.minimize(td.optim.SGD([passing], lr=1), passing * 2)
