"""Signal handlers, other threads and child processes are not the captured function."""

import contextlib
import os
import signal
import sys
import threading
import time
import types

import pytest

import treadle as td
from tests.capture.support import mlp, refused

STOP = False
needs_posix = pytest.mark.skipif(sys.platform == "win32", reason="it has no timers and no fork")


@contextlib.contextmanager
def during_the_trace(action):
    """Gives a function that waits, the first time, until another thread has done `action`."""
    waiting, busy = threading.Lock(), threading.Lock()

    def other():
        while not waiting.locked():
            time.sleep(0.001)
        action()
        busy.release()

    def pause():
        with waiting, busy:
            pass

    busy.acquire()
    (thread := threading.Thread(target=other, daemon=True)).start()
    yield pause
    thread.join()


@needs_posix
def test_a_signal_handler_that_fires_during_a_trace_does_its_work(tmp_path):
    global STOP
    model, STOP = mlp(), False

    def handler(*_):
        global STOP
        STOP = True
        td.save(model.state_dict(), tmp_path / "last.safetensors")

    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with during_the_trace(lambda: os.kill(os.getpid(), signal.SIGUSR1)) as pause:
            captured = td.capture(lambda x: (STOP, pause(), model(x))[0])
            captured(td.ones(3))
            assert captured(td.ones(3)) is STOP is True
        assert signal.getsignal(signal.SIGUSR1) is handler
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert td.load(tmp_path / "last.safetensors").keys() == model.state_dict().keys()


def test_what_another_thread_writes_during_a_trace_stays_and_takes_effect():
    config, model = types.SimpleNamespace(n=1, items=[1]), mlp()
    optimizer = td.optim.SGD(model.parameters(), lr=0.5)
    group = optimizer.param_groups[0]

    def change():
        config.n, group["lr"] = 2, 0.25
        config.items.append(1)
        model.eval().requires_grad_(False)

    def function(x):
        total = config.n + sum(config.items) + model.training + group["lr"]
        pause()
        return x * total

    with during_the_trace(change) as pause:
        captured = td.capture(function)
        captured(td.ones(()))
        assert captured(td.ones(())).item() == 4.25
    assert not (model.training or model[0].weight.requires_grad)


def test_another_thread_sees_real_values_where_the_function_gets_stand_ins():
    state, seen = types.SimpleNamespace(scale=1.0, shift=td.zeros(()), waits=False), []

    def function(x):
        y = x * state.scale + state.shift
        return (state.waits and pause()) or y

    def use():
        seen.extend([type(state.scale), state.shift.add_(1).item()])

    captured = td.capture(function)
    captured(td.ones(()))
    vars(state).update(scale=2.0, shift=td.ones(()), waits=True)
    with during_the_trace(use) as pause, td.profiler.counters() as counts:
        assert captured(td.ones(())).item() == 4
        state.scale, state.shift = 3.0, td.ones(())
        assert captured(td.ones(())).item() == 4
    assert (seen, counts.traces) == ([float, 2], 1)


def test_a_refusal_undoes_only_the_functions_own_writes():
    log, config = ["old"], types.SimpleNamespace(mine=0, theirs=0)

    def change():
        log.append("theirs")
        config.theirs = 1

    def function():
        log.append("mine")
        config.mine = config.theirs + 1
        pause()

    with during_the_trace(change) as pause, refused("side effect"):
        td.capture(function)()
    assert (log, vars(config)) == (["old", "theirs"], {"mine": 0, "theirs": 1})


@needs_posix
@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_a_child_that_is_forked_while_another_thread_traces_can_capture():
    config, statuses = types.SimpleNamespace(scale=1.0), []

    def fork():
        if child := os.fork():
            statuses.append(os.waitpid(child, 0)[1])
            return
        signal.alarm(30)
        try:
            is_right = td.capture(lambda x: x * config.scale + 7)(td.ones(())).item() == 9
            os._exit(0 if is_right and type(config.scale) is float else 1)
        finally:
            os._exit(2)

    captured = td.capture(lambda x: (x * config.scale, config.scale > 1 and pause()))
    captured(td.ones(()))
    config.scale = 2.0
    with during_the_trace(fork) as pause:
        captured(td.ones(()))
    assert statuses == [0]


def test_a_new_thread_replays():
    model = mlp()
    captured, x = td.capture(lambda x: model(x) * len(repr(model.training))), td.ones(3)
    with td.profiler.counters() as counts:
        for _ in range(4):
            (thread := threading.Thread(target=captured, args=(x,))).start()
            thread.join()
    assert counts.traces == 1
