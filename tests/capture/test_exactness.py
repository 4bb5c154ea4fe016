"""What can be guarded is, and no more than was read. All else is traced again at every call."""

import contextlib
import dataclasses
import functools
import gc
import logging
import math
import sys
import threading
import types
import weakref

import numpy as np
import pytest

import treadle as td
import treadle.nn.functional as F
from tests.capture.support import assert_same, follows_eager, mlp, refused
from treadle import nn
from treadle.capturing.guards import instructions

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def traces_of(function, changes=(None,) * 4):
    captured, x = td.capture(function), td.ones(2)
    with td.profiler.counters() as counts:
        for change in changes:
            if change:
                change()
            assert_same(captured(x), function(x))
    return counts.traces


def test_what_no_guard_can_check_is_traced_at_every_call_with_one_warning():
    lock = threading.Lock()
    captured, x = td.capture(lambda x: x * 2 + lock.locked()), td.ones(())
    with pytest.warns(RuntimeWarning, match="lock.locked.*as an argument") as caught:
        assert captured(x).item() == 2
        with lock:
            assert captured(x).item() == 3
        with td.profiler.counters() as counts:
            assert [captured(x).item() for _ in range(20)] == [2] * 20
    assert (len(caught), counts.traces, counts.compiles) == (1, 20, 0)
    assert caught[0].filename == __file__ and f"py:{caught[0].lineno}" in captured.explain()
    assert "traced again at every call" in captured.explain()


def test_a_function_that_is_traced_at_every_call_still_takes_a_changing_float_as_an_input():
    lock, config = threading.Lock(), types.SimpleNamespace(scale=0.0)
    captured, x = td.capture(lambda x: x * config.scale + lock.locked()), td.ones(())
    with pytest.warns(RuntimeWarning), td.profiler.counters() as counts:
        for config.scale in np.linspace(0.11, 0.19, 9).tolist():
            assert captured(x).item() == pytest.approx(config.scale)
    assert counts.compiles <= 2


def test_an_instruction_that_is_not_classified_is_opaque(monkeypatch):
    monkeypatch.delitem(instructions.HANDLERS, "LOAD_ATTR")
    config = types.SimpleNamespace(n=1)
    with pytest.warns(RuntimeWarning, match="LOAD_ATTR"):
        assert traces_of(lambda x: x * config.n, [None, lambda: setattr(config, "n", 2), None]) == 3


def test_only_the_element_or_attribute_that_is_read_is_guarded():
    big, config = list(range(100_000)), types.SimpleNamespace(a=1, b=0)
    table, array = dict.fromkeys(big, 1), np.arange(1000)

    def function(x):
        return x * (big[-1] + getattr(config, "a", None) + table.get(5) + int(array[3]))

    others = [lambda: big.__setitem__(0, 7), lambda: setattr(config, "b", 1)]
    others += [lambda: table.update({-1: 0}), lambda: array.put(0, 9)]
    assert traces_of(function, [None, *others]) == 1
    assert traces_of(function, [None, lambda: big.append(3), lambda: array.put(3, 0)]) == 3


def test_a_getter_under_a_cache_is_followed():
    model = functools.cache(lambda: mlp(nn.Dropout(1.0)))
    changes = [model, lambda: model().eval(), None, lambda: (model.cache_clear(), model())]
    assert traces_of(lambda x: model()(x.sum().expand(3)), changes) == 3


def test_a_cache_that_is_empty_at_first_costs_no_second_recording():
    size = functools.cache(lambda name: len(name))
    assert traces_of(lambda x: x * size("abc")) == 1


def test_an_attribute_on_a_later_tensor_is_seen():
    captured, tagged = td.capture(lambda x: x * getattr(x, "weight", 1)), td.ones(())
    tagged.weight = 3
    assert [captured(x).item() for x in (td.ones(()), tagged, td.ones(()))] == [1, 3, 1]


def test_the_type_of_a_float_is_float_and_it_stays_an_input():
    def program(capture):
        function = capture(lambda x, t: x * t if type(t) in (int, float) else -x)
        for t in (0.5, 1.5, 2.5):
            yield function(td.ones(2), t)

    follows_eager(program, traces=1)
    assert td.capture(lambda t: list(map(type, [t])) == [float])(0.5)


@pytest.mark.parametrize("handler", ["except", "suppress"])
def test_a_handler_gets_an_error_that_depends_on_values(handler):
    def retried(x):
        try:
            return td.linalg.cholesky(x)
        except td.linalg.LinAlgError:
            return td.linalg.cholesky(x + 2 * td.eye(2))

    def suppressed(x):
        with contextlib.suppress(RuntimeError):
            return td.linalg.cholesky(x)
        return x

    function = retried if handler == "except" else suppressed
    captured = td.capture(function)
    for x in (td.eye(2), -td.eye(2), 4 * td.eye(2)):
        assert_same(captured(x), function(x))


def test_a_block_that_catches_nothing_keeps_the_call_a_transaction():
    total = td.zeros(())

    @td.capture
    def function(x, i):
        try:
            with td.no_grad():
                total.add_(1)
                return x[i]
        finally:
            math.sqrt(2)

    with pytest.raises(IndexError):
        function(td.ones(2), td.tensor([5]))
    assert total.item() == 0


def test_treadles_own_caches_are_no_side_effect():
    p = nn.Parameter(td.ones(3, 5, 7))

    def function(x):
        return td.transpose(p, 0, 1).sum() + td.flatten(p).reshape(15, 7).sum() + x

    assert traces_of(function) == 1


def test_first_uses_are_no_side_effects(tmp_path, monkeypatch):
    (tmp_path / "late_settings.py").write_text("import treadle\nscale = treadle.full((), 3.0)\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "late_settings", raising=False)
    config, logger = dataclasses.make_dataclass("Config", ["n"])(1), logging.Logger("quiet", 30)
    names = {"__name__": "script"}
    prefix = "lazy " if sys.version_info >= (3, 15) else ""
    exec(f"{prefix}import late_settings\ndef scale(): return late_settings.scale", names)

    def function(x):
        logger.debug("%s", config)
        return x * names["scale"]() * len(repr(config)) * ("jax.nothing" not in sys.modules)

    assert traces_of(function, [None, None, lambda: sys.modules.setdefault("a_new", math)]) == 1
    del sys.modules["a_new"], sys.modules["late_settings"]


def test_a_logger_that_is_switched_on_later_is_noticed():
    logger = logging.getLogger("treadle.test.later")
    captured = td.capture(lambda: logger.info("now"))
    captured(), captured()
    logger.setLevel(logging.INFO)
    with refused("replay would not", "logger.info"):
        captured()


def test_a_second_derivative_through_views_of_a_leaf_argument():
    def program(capture):
        @capture
        def curvature(xt):
            (slope,) = td.autograd.grad((xt[:, 0] * xt[:, 1]).sin().sum(), xt, create_graph=True)
            return td.autograd.grad(slope[:, 0].sum(), xt)

        for _ in range(2):
            yield curvature(td.randn(4, 2).requires_grad_())

    follows_eager(program, traces=1)


def test_an_attribute_that_treadle_read_from_the_class_is_guarded():
    class Leaky(nn.LeakyReLU):
        negative_slope = 0.5

    layer = Leaky()
    del layer.negative_slope
    changes = [None, lambda: setattr(Leaky, "negative_slope", 2)]
    changes.append(lambda: setattr(layer, "negative_slope", 3))
    assert traces_of(lambda x: layer(-x), changes) == 3


class Owner:
    def __init__(self, model):
        self.model = model

    def __call__(self, x):
        return self.model(x)


PASSED = {
    "itself": lambda model: model,
    "owner": Owner,
    "method": lambda model: model.forward,
    "lambda": lambda model: lambda x: model(x),
    "partial": functools.partial,
}


@pytest.mark.parametrize("way", PASSED)
def test_a_recording_keeps_no_dropped_model_alive_but_its_program_is_reused(way):
    captured, weights = td.capture(lambda model, x: model(x)), []
    for compiles in (1, 0, 0):
        model = mlp()
        weights.append(weakref.ref(model[0].weight))
        with td.profiler.counters() as counts:
            captured(PASSED[way](model), td.ones(3))
        assert counts.compiles <= compiles
        del model
        gc.collect()
    assert [weight() for weight in weights] == [None] * 3


def test_what_treadle_reads_for_the_function_is_guarded(monkeypatch):
    rnn, layer, linear = nn.GRU(2, 2), nn.Linear(2, 2), F.linear
    weight = rnn.weight_hh_l0.detach()
    del rnn.weight_hh_l0
    rnn.weight_hh_l0 = weight
    optimizer = td.optim.SGD(layer.parameters(), lr=0.5)
    scheduler = td.optim.lr_scheduler.StepLR(optimizer, 1)
    changes = [
        None,
        lambda: setattr(rnn, "weight_hh_l0", td.ones(6, 2)),
        lambda: monkeypatch.setattr(F, "linear", lambda *args: 2 * linear(*args)),
        lambda: optimizer.param_groups[0].update(lr=0.25),
    ]
    traces_of(lambda x: rnn(layer(x)[None])[0] * scheduler.get_lr()[0], changes)


def test_equal_values_are_told_apart_where_the_function_asks_for_their_identity():
    pair = types.SimpleNamespace(a=(size := (1, 2)), b=size)
    changes = [None, lambda: setattr(pair, "b", (*size,)[:1] + size[1:])]
    assert traces_of(lambda x: x * (pair.a is pair.b), changes) == 2
