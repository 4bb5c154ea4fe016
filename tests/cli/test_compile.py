"""`torch.compile` captures what it can, and runs the rest eagerly with each effect once."""

import copy
import functools
import logging
import warnings

import numpy as np
import pytest

import treadle as td
from treadle import nn
from treadle.cli.compiling import compile

pytestmark = pytest.mark.filterwarnings("error")


def results_with_one_warning(function, reason):
    compiled = compile(function)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [compiled(td.tensor(1.0)).item() for _ in range(4)]
    (warning,) = caught
    assert "runs eagerly" in str(warning.message) and reason in str(warning.message)
    assert warning.filename == __file__
    return results


def test_later_calls_replay_and_give_the_eager_gradients():
    model, x = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1)), td.randn(4, 3)
    expected = td.autograd.grad(model(x).sum(), list(model.parameters()))
    compiled = compile(model, mode="reduce-overhead")
    for _ in range(3):
        with td.profiler.counters() as counts:
            y = compiled(x)
        td.testing.assert_close(td.autograd.grad(y.sum(), list(compiled.parameters())), expected)
    assert (counts.launches, counts.traces) == (1, 0)


def test_a_compiled_module_stands_for_the_original():
    model = nn.Sequential(nn.Linear(2, 2), nn.Dropout(0.5))
    compiled, x = compile(model), td.ones(8, 2)
    assert list(compiled.state_dict()) == ["_orig_mod.0.weight", "_orig_mod.0.bias"]
    compiled.note = "kept"
    assert (model.note, compiled.note) == ("kept", "kept")
    assert not td.equal(compiled(x), compiled(x))
    compiled.eval()
    assert not (model.training or compiled.training)
    td.testing.assert_close(compiled(x), model(x))

    twin = copy.deepcopy(compiled)
    nn.init.zeros_(twin._orig_mod[0].weight)
    td.testing.assert_close(twin(x), model[0].bias.expand(8, 2))


def test_methods_and_nested_functions_are_compiled():
    double = compile(lambda x: 2 * x)

    class Scaled(nn.Linear):
        @compile(dynamic=False)
        def forward(self, x):
            return double(super().forward(x))

    x = td.ones(2)
    for layer in [Scaled(2, 2), Scaled(2, 2)] * 3:
        td.testing.assert_close(layer(x), 2 * (layer.weight @ x + layer.bias))


def test_writes_before_a_branch_on_a_value_happen_once():
    total, log = td.zeros(()), []

    def function(x):
        total.add_(x)
        log.append(len(log))
        return total * 10 if total > 2 else total

    assert results_with_one_warning(function, "value of a tensor") == [1, 2, 30, 40]
    assert log == [0, 1, 2, 3]


def test_output_appears_once(capsys):
    logger = logging.Logger("script")
    logger.addHandler(logging.StreamHandler())

    def function(x):
        try:
            logger.warning("logged")
            return x
        finally:
            print("printed")

    results_with_one_warning(function, "a replay would not do again")
    assert capsys.readouterr() == ("printed\n" * 4, "logged\n" * 4)


def test_host_random_numbers_are_drawn_once():
    rng = np.random.default_rng(0)
    results = results_with_one_warning(lambda x: x * int(rng.integers(1000)), "random numbers")
    twin = np.random.default_rng(0)
    assert results == [twin.integers(1000) for _ in range(4)]


def test_an_iterator_loses_no_item():
    items = (n for n in range(10))

    def function(x):
        for n in items:
            x = x * n
            break
        return x

    assert results_with_one_warning(function, "iterator") == [0, 1, 2, 3]


def test_an_effect_that_begins_later_happens_once(capsys):
    loud = False

    @compile
    def function(x):
        if loud:
            print("now")
        return x + 1

    function(td.ones(()))
    function(td.ones(()))
    loud = True
    with pytest.warns(RuntimeWarning, match="prints or writes"):
        assert function(td.ones(())) == 2
    assert capsys.readouterr().out == "now\n"


@pytest.mark.parametrize("source", [np.random.default_rng, np.random.RandomState, iter])
def test_a_draw_or_an_item_that_is_first_taken_later_is_taken_once(source):
    def outputs(wrap):
        sources, calls = [source(range(1, 9))], []

        def take(x):
            for chosen in sources:
                if hasattr(chosen, "normal"):
                    return x * chosen.normal()
                for n in chosen:
                    return x * n
            return None

        function = wrap(lambda x: helpers[len(calls) > 1](x))
        helpers = [abs, take]
        for _ in range(5):
            yield function(td.ones(())).item()
            calls.append(None)

    with pytest.warns(RuntimeWarning, match="runs eagerly"):
        assert list(outputs(compile)) == list(outputs(lambda function: function))


def test_caches_are_filled_with_real_tensors():
    ramp = functools.cache(td.arange)
    function = compile(lambda x: x + ramp(2))
    assert [function(td.ones(2)).tolist() for _ in range(3)] == [[1, 2]] * 3
    assert ramp(2).tolist() == [0, 1]


def test_arrays_stay_arrays():
    function = compile(lambda x: x.astype(np.int8))
    with pytest.warns(RuntimeWarning, match="NumPy array"):
        assert [function(np.ones(1)).dtype for _ in range(3)] == [np.int8] * 3


def test_options():
    with pytest.raises(td.CaptureError):
        compile(lambda x: x.item(), fullgraph=True)(td.ones(()))
    disabled = compile(lambda x: x.item(), disable=True)
    assert [disabled(td.ones(())) for _ in range(2)] == [1, 1]
    with pytest.raises(TypeError, match="'fulgraph'"):
        compile(abs, fulgraph=True)
