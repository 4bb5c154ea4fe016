"""What a replay could not do again is refused at its line, and leaves nothing changed."""

import contextlib
import itertools
import logging
import random
import sys
import threading
import time
import warnings

import numpy as np
import pytest

import treadle as td
from tests.capture.support import assert_same, follows_eager, mlp, refused
from treadle import nn

CALLS = 0
GENERATOR = np.random.default_rng(0)
ARRAY = np.ones(2, np.float32)
COUNTER, BATCHES, STREAM = itertools.count(), iter([1, 2, 3]), (n for n in range(9))
LOADERS = [iter(td.utils.data.DataLoader(td.utils.data.TensorDataset(td.ones(9))))]

CASES = {
    "item": ("needs the value", lambda x: x.sum().item()),
    "if x": ("needs the value", lambda x: x if x.sum() > 0 else -x),
    "tolist": ("needs the value", lambda x: x.tolist()),
    "random.random": ("random numbers", lambda x: x * random.random()),
    "random.randint": ("random numbers", lambda x: x * random.randint(0, 9)),
    "np.random.rand": ("random numbers", lambda x: x * np.random.rand()),
    "GENERATOR": ("random numbers", lambda x: x * GENERATOR.normal()),
    "default_rng": ("random numbers", lambda x: x * np.random.default_rng().normal()),
    "time.time": ("clock", lambda x: x * time.time()),
    "print": ("td.print", lambda x: print(x)),
    "write": ("td.print", lambda x: sys.stdout.write("step")),
    "open": ("file", lambda x: open(__file__).close()),
    "COUNTER": ("iterator", lambda x: x * next(COUNTER)),
    "BATCHES": ("iterator", lambda x: x * sum(BATCHES)),
    "STREAM": ("iterator", lambda x: x * STREAM.send(None)),
    "LOADERS": ("iterator", lambda x: x * next(LOADERS[x.ndim - 1])[0]),
    "Thread": ("another thread", lambda x: threading.Thread(target=x.exp).start()),
    "ARRAY.fill": ("side effect", lambda x: ARRAY.fill(2)),
    "from_numpy": ("outside the graph", lambda x: x + td.from_numpy(ARRAY)),
    "td.tensor": ("outside the graph", lambda x: x + td.tensor(np.zeros(2))),
    "x * ARRAY": ("outside the graph", lambda x: x * ARRAY),
}


@pytest.mark.parametrize("line", CASES)
def test_it_is_refused_at_its_line(line):
    words, function = CASES[line]
    with refused(words, line):
        td.capture(function)(td.ones(2))


def test_literals_and_factories_are_fine():
    def function(x):
        return x + td.tensor([1.0, 2.0]) + td.ones(2) * np.sqrt(2) + td.arange(2)

    assert_same(td.capture(function)(td.ones(2)), function(td.ones(2)))


def test_a_global_counter_is_refused_and_put_back():
    def function(x):
        global CALLS
        CALLS += 1
        return x

    with refused("CALLS changed from 0 to 1", "CALLS += 1"):
        td.capture(function)(td.ones(1))
    assert CALLS == 0


def test_a_counter_in_a_closure_is_refused_and_put_back():
    calls = 0

    def function(x):
        nonlocal calls
        calls += 1

    with refused("side effect", "calls += 1"):
        td.capture(function)(td.ones(1))
    assert calls == 0


@pytest.mark.parametrize("base", [object, nn.Module])
def test_a_counter_or_a_cached_mask_on_self_is_refused_and_put_back(base):
    class Net(base):
        def count(self, x):
            self.calls += 1

        def mask(self, x):
            if not hasattr(self, "cached"):
                self.cached = td.ones_like(x).tril()
            return x * self.cached

    net, x = Net(), td.ones(2, 2)
    net.calls = 0
    with refused("side effect", "self.calls += 1"):
        td.capture(net.count)(x)
    with refused("keeps a value", "self.cached = "):
        td.capture(net.mask)(x)
    assert vars(net).keys().isdisjoint(["cached"]) and net.calls == 0
    expected = net.mask(x)
    assert_same(td.capture(net.mask)(x), expected)


def test_changes_to_containers_are_refused_and_put_back():
    losses, table, layer = [1], {"a": 1}, nn.Identity()
    layer.register_buffer("total", total := td.zeros(1))
    with refused("keeps a value", "losses.append"):
        td.capture(lambda x: losses.append(x * 2))(td.ones(1))
    with refused("side effect", "table.update"):
        td.capture(lambda: table.update(a=2, b=3))()
    with refused("keeps a value", "setattr"):
        td.capture(lambda x: setattr(layer, "total", layer.total + x))(td.ones(1))
    with refused("changes its argument batch"):
        td.capture(lambda batch: batch.pop("y"))({"y": td.ones(1)})
    assert (losses, table) == ([1], {"a": 1}) and layer.total is total


def test_changes_to_modules_and_optimizers_are_refused_and_put_back():
    model = mlp(nn.Dropout())
    optimizer = td.optim.SGD(model.parameters(), lr=0.5)
    group = optimizer.param_groups[0]
    with refused("training changed from True to False", "model.eval()"):
        td.capture(lambda: model.eval() and None)()
    with refused("requires_grad changed"):
        td.capture(lambda: model.requires_grad_(False) and None)()
    with refused("lr", "update"):
        td.capture(lambda: group.update(lr=0.1))()
    with refused("grad mode"):
        td.capture(lambda: td.set_grad_enabled(False) and None)()
    assert model[1].training and model[0].weight.requires_grad and td.is_grad_enabled()
    assert group["lr"] == group.numbers[0].item() == 0.5


def test_a_change_that_is_restored_is_fine():
    def program(capture):
        model, x = mlp(nn.Dropout()), td.randn(4, 3)
        optimizer = td.optim.SGD(model.parameters(), lr=0.5)

        @capture
        def both(x):
            model.eval()
            clean = model(x)
            model.train()
            optimizer.zero_grad()
            nn.MSELoss()(model(x), clean.detach()).backward()
            group = optimizer.param_groups[0]
            rate, group["lr"] = group["lr"], 0.01
            optimizer.step()
            group["lr"] = rate
            optimizer.step()

        for optimizer.param_groups[0]["lr"] in (0.5, 0.5, 0.1, 0.2):
            yield both(x), model.state_dict(), optimizer.param_groups[0].numbers

    follows_eager(program)


def test_catching_the_error_does_not_make_a_recording():
    def function(x):
        with contextlib.suppress(Exception):
            x = x * random.random()
        return x

    with refused("random numbers"):
        td.capture(function)(td.ones(1))


def test_a_swallowed_read_of_a_value_does_not_make_a_recording():
    def function(x):
        try:
            return x * x.item()
        except RuntimeError:
            return x

    with refused("needs the value"):
        td.capture(function)(td.ones(1))


def test_warnings_and_silent_loggers_are_fine_but_logging_is_refused():
    logger = logging.getLogger("treadle.test")

    def function(x):
        logger.debug("quiet")
        warnings.warn("once", stacklevel=1)
        return x + 1

    with pytest.warns(UserWarning, match="once"):
        assert td.capture(function)(td.ones(())).item() == 2
    with refused("replay would not", "logger.error"):
        td.capture(lambda: logger.error("loud"))()


def test_an_object_that_was_made_inside_cannot_be_returned():
    with refused("returns a Normal"):
        td.capture(lambda x: td.distributions.Normal(x, 1.0))(td.ones(1))


def test_a_history_from_outside_is_refused_where_it_would_be_lost():
    w = td.ones(2, requires_grad=True)
    hidden = w * 2
    with refused("computed outside", "x * hidden"):
        td.capture(lambda x: x * hidden)(td.ones(2))
    with refused("takes gradients, and h was", "h.sum()"):
        td.capture(lambda h: h.sum().backward())(hidden)
    with refused("leave their history"):
        td.capture(lambda x: x.mul_(w))(td.ones(2))
    assert td.capture(lambda h: (h.detach() * w).sum().backward())(hidden) is None
    assert_same(w.grad, hidden)


def test_an_installed_package_may_fill_its_cache():
    source = "cache = {}\ndef size(name):\n    return cache.setdefault(name, len(name))\n"
    package = {}
    exec(compile(source, "/lib/site-packages/sizes.py", "exec"), package)
    captured = td.capture(lambda x: x * package["size"]("abc"))
    with td.profiler.counters() as counts:
        assert [captured(td.ones(())).item() for _ in range(4)] == [3] * 4
    assert counts.traces == 2
