import json
import re

import pytest

import treadle as td
from treadle import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(96, 128), nn.Linear(128, 64)])

    def forward(self, x):
        x = self.layers[0](x).tanh()
        return self.layers[1](x)


FIRST, SECOND = (f"test_profiler.py:{Net.forward.__code__.co_firstlineno + i}" for i in (1, 2))


def training(captured):
    td.manual_seed(0)
    net, x = Net(), td.randn(512, 96)
    optimizer = td.optim.AdamW(net.parameters())

    def loss_of(x):
        return net(x).square().mean()

    def eager(x):
        optimizer.zero_grad()
        loss_of(x).backward()
        optimizer.step()

    step = td.capture_step(loss_of, optimizer) if captured else eager
    return net, lambda: step(x)


def profiled(step, times=3):
    step()
    with td.profiler.profile() as profile:
        for _ in range(times):
            step()
    step()
    return profile


@pytest.mark.parametrize("captured", [True, False])
def test_time_goes_to_modules_lines_and_phases(captured):
    profile = profiled(training(captured)[1])
    rows = {(row.phase, row.module, row.line): row for row in profile.totals()}
    for phase in ("forward", "backward"):
        assert {(phase, "net.layers.0", FIRST), (phase, "net.layers.1", SECOND)} <= set(rows)
    assert any(key[:2] == ("update", "AdamW") for key in rows)
    assert {row.calls % 3 for row in rows.values()} == {0}
    product = 3 * 2 * 512 * 128 * 64
    assert product <= rows["forward", "net.layers.1", SECOND].operations < 1.1 * product
    assert 2 * product <= rows["backward", "net.layers.1", SECOND].operations < 2.1 * product


@pytest.mark.parametrize("by", ["phase", "module", "line", "kernel"])
def test_the_rows_add_up_to_the_block(by):
    profile = profiled(training(True)[1])
    assert sum(row.seconds for row in profile.totals(by)) == pytest.approx(profile.seconds)
    *shown, total = re.findall(r"(?m)^ *([\d.]+)%", profile.table(2, by))
    assert total == "100.0" and sum(map(float, shown)) == pytest.approx(100, abs=0.2)


def test_profiling_changes_no_result_and_adds_no_launch():
    (plain, plain_step), (timed, timed_step) = training(True), training(True)
    for _ in range(3):
        plain_step()
    timed_step()
    with td.profiler.profile(), td.profiler.counters() as counts:
        timed_step()
    timed_step()
    assert (counts.launches, counts.traces, counts.compiles) == (1, 0, 0)
    assert all(map(td.equal, plain.parameters(), timed.parameters()))


def test_host_calls_are_rows():
    factorise = td.capture(lambda x: td.linalg.cholesky(x @ x.T + td.eye(64)).sum())
    x = td.randn(64, 64)
    names = [row.kernel for row in profiled(lambda: factorise(x)).totals("kernel")]
    assert any(name.startswith("host call") and "cholesky" in name for name in names)


def test_loops_and_changing_lengths_count_the_work_that_was_done():
    layer = nn.RNN(32, 32)
    run = td.capture(lambda x: layer(x)[0].sum())
    with td.no_grad():
        for length in (20, 21):
            run(td.randn(length, 16, 32))
        x = td.randn(30, 16, 32)
        rows = profiled(lambda: run(x), times=1).totals("module")
    products = 2 * 2 * 30 * 16 * 32 * 32
    assert products <= sum(row.operations for row in rows if row.module == "layer") < 1.2 * products


def test_a_failed_check_raises_and_leaves_out_what_did_not_run():
    table = nn.Embedding(10, 8)
    step = td.capture_step(lambda i: table(i).sum(), td.optim.SGD(table.parameters(), lr=1.0))
    step(td.tensor([1, 2]))
    with td.profiler.profile() as profile, pytest.raises(IndexError):
        step(td.tensor([1, 12]))
    modules = {row.module for row in profile.totals()}
    assert "table" in modules and "SGD" not in modules


def test_a_chrome_trace_has_each_event(tmp_path):
    profile = profiled(training(True)[1])
    profile.export_chrome_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert len(events) == len(profile.events)
    assert all(0 <= x["ts"] <= x["ts"] + x["dur"] <= profile.seconds * 1e6 for x in events)


def test_an_unknown_grouping_is_refused():
    with td.profiler.profile() as profile:
        pass
    assert "(total)" in profile.table()
    with pytest.raises(ValueError, match="expected one of"):
        profile.table(by="layer")
