"""Training on "cuda", simulated and real. The operations themselves are tested in tests/ops."""

import copy
import itertools
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import treadle as td
import treadle.nn.functional as F
from tests.capture.support import bytes_kept_by
from treadle import nn

pytestmark = pytest.mark.usefixtures("cuda")
#: What takes too long in Triton's interpreter, or says nothing there.
only_real = pytest.mark.parametrize("cuda", ["real"], indirect=True)
#: What needs two GPUs, of which the process has used none.
only_simulated = pytest.mark.parametrize("cuda", ["simulated"], indirect=True)


def host(x):
    return x.detach().cpu().numpy()


def tiny(device, seed=0):
    td.manual_seed(seed)
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)).to(device)
    batches = [(td.randn(32, 8).to(device), td.randn(32, 4).to(device)) for _ in range(12)]
    return model, td.optim.AdamW(model.parameters(), 1e-2), batches


def step_of(model, optimizer, limit=1.0, **options):
    return td.capture_step(lambda x, y: F.mse_loss(model(x), y), optimizer, limit, **options)


def weights(model):
    return np.concatenate([host(p).ravel() for p in model.parameters()])


def train(device, seed, limits, *, captured):
    model, optimizer, batches = tiny(device, seed)
    step, history = step_of(model, optimizer), []
    for i, ((x, y), limit) in enumerate(zip(batches, limits, strict=True)):
        optimizer.param_groups[0]["lr"] = 1e-2 if i < 6 else 3e-3
        if captured:
            step.max_grad_norm = limit
            out = step(x, y)
            history += [out.loss.item(), out.grad_norm.item()]
            continue
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), y)
        loss.backward()
        history += [loss.item(), nn.utils.clip_grad_norm_(model.parameters(), limit).item()]
        optimizer.step()
    return np.concatenate([history, weights(model)])


@only_real
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "limits",
    [[0.05] * 12, [100.0] * 12, np.geomspace(5, 0.01, 12).tolist()],
    ids=["active", "inactive", "scheduled"],
)
def test_a_captured_run_follows_the_eager_run_and_the_cpu(seed, limits):
    got = train("cuda", seed, limits, captured=True)
    np.testing.assert_allclose(got, train("cuda", seed, limits, captured=False), 1e-5, 1e-6)
    np.testing.assert_allclose(got, train("cpu", seed, limits, captured=True), 1e-4, 1e-5)


def test_a_step_is_one_launch_one_upload_and_one_download():
    model, optimizer, batches = tiny("cuda")
    step = step_of(model, optimizer)
    step(*batches[0])
    with td.profiler.counters() as counts:
        for i, batch in enumerate(batches[1:6]):
            optimizer.param_groups[0]["lr"] = 1e-3 * i
            out = step(*batch)
            assert out.loss.item() > 0 and out.grad_norm.item() > 0
    assert (counts.launches, counts.uploads, counts.downloads, counts.traces) == (5, 5, 5, 0)


@only_real
def test_numpy_batches_travel_in_the_same_upload():
    (model, optimizer, batches), (twin, its_optimizer, _) = tiny("cuda"), tiny("cuda")
    step, its_step = step_of(model, optimizer), step_of(twin, its_optimizer)
    expected = [its_step(*batch).loss.item() for batch in batches]
    first, *others = [tuple(map(host, batch)) for batch in batches]
    losses = [step(*first).loss.item()]
    with td.profiler.counters() as counts:
        losses += [step(*batch).loss.item() for batch in others]
    assert losses == expected
    assert counts.launches == counts.uploads == counts.downloads == len(others)


def test_replays_keep_no_memory(cuda, monkeypatch):
    model, optimizer, batches = tiny("cuda")
    step = step_of(model, optimizer)
    step(*batches[0])
    if cuda == "simulated":  # only the host's part is wanted
        monkeypatch.setattr("tests.cuda.simulator._Graph.launch", lambda graph: None)
        monkeypatch.setattr("treadle.backends.cuda.runners._LOOKS", ())
    for _ in range(1300):  # until Python's free lists are full
        step(*batches[0])
    held = td.cuda.memory_allocated() if cuda == "real" else None
    assert bytes_kept_by(lambda: step(*batches[0]).loss.item(), 2000) < 2000
    assert held is None or td.cuda.memory_allocated() <= held


def interrupt_at(line_count):
    """A trace function that sends Ctrl-C before one of Treadle's lines."""
    lines, ours = iter(range(line_count, -1, -1)), td.__path__[0]

    def trace(frame, event, argument):
        if event == "line" and next(lines, None) == 0:
            signal.raise_signal(signal.SIGINT)
        return trace if frame.f_code.co_filename.startswith(ours) else None

    return trace


@pytest.mark.parametrize("kind", ["on the device", "with a count on the host"])
def test_ctrl_c_at_any_line_leaves_a_whole_call_or_none(kind, monkeypatch):
    monkeypatch.setattr("treadle.capturing.replay.audits.CALLS_BETWEEN_CHECKS", 10**6)
    monkeypatch.setattr("treadle.backends.cuda.runners._LOOKS", range(2))
    totals = [td.zeros(1, device="cuda")]
    if kind == "with a count on the host":
        totals.append(td.zeros(()))
    index = td.zeros(1, dtype=td.int64, device="cuda")

    @td.capture
    def count():
        one = totals[0][index] * 0 + 1  # the check of the index gives the call a gate
        for total in totals:
            total.add_(one if total.is_cuda else 1)

    count()
    outcomes, tracer = set(), sys.gettrace()
    for line in itertools.count():
        before = totals[0].item()
        try:
            sys.settrace(interrupt_at(line))
            count()
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(tracer)
        count()
        (after,) = {total.item() for total in totals}
        outcomes.add(after - before - 1)
    assert outcomes == {0, 1}


def test_a_loss_that_was_written_to_is_read_afresh():
    model, optimizer, batches = tiny("cuda")
    loss = step_of(model, optimizer)(*batches[0]).loss
    before = loss.item()
    assert loss.mul_(2).item() == 2 * before


@pytest.mark.parametrize("policy", ["raise", "skip"])
def test_a_refused_step_changes_nothing(policy):
    model, optimizer, batches = tiny("cuda")
    step = step_of(model, optimizer, on_nonfinite=policy)
    step(*batches[0])

    def state():
        moments = [host(x).ravel() for state in optimizer.state.values() for x in state.values()]
        return np.concatenate([weights(model), *moments])

    before, (x, y) = state(), batches[1]
    if policy == "raise":
        with pytest.raises(td.NonFiniteError, match="gradient norm is nan"):
            step(x, y * np.nan)
    else:
        step(x, y * np.nan)
    np.testing.assert_array_equal(state(), before)
    step(x, y)
    assert np.isfinite(state()).all() and (state() != before).any()


@only_real
def test_accumulated_batches_train_as_on_the_cpu():
    results = []
    for device in ("cuda", "cpu"):
        model, optimizer, batches = tiny(device)
        step = step_of(model, optimizer)
        for i, batch in enumerate(batches):
            (step if i % 3 == 2 else step.accumulate)(*batch)
        results.append(weights(model))
    np.testing.assert_allclose(*results, 1e-4, 1e-5)


@only_real
def test_calls_that_nobody_waits_for_keep_their_own_arguments():
    weight = td.randn(512, 512, device="cuda") / 32

    def function(x, scale):
        for _ in range(5):
            x = (x @ weight).tanh()
        return x * scale

    captured, inputs = td.capture(function), td.randn(30, 512, 512, device="cuda")
    outputs = [captured(x, float(i)) for i, x in enumerate(inputs)]
    for i, (x, output) in enumerate(zip(inputs, outputs, strict=True)):
        np.testing.assert_allclose(host(output), host(function(x, float(i))), 1e-4, 1e-5)


@only_real
def test_threads_get_what_they_would_get_alone():
    runs, results = [tiny("cuda", seed) for seed in range(3)], {}

    def work(key, model, optimizer, batches):
        step = step_of(model, optimizer)
        results[key] = [step(*batch).loss.item() for batch in batches * 5]

    for i, run in enumerate(copy.deepcopy(runs)):
        work(("alone", i), *run)
    threads = [threading.Thread(target=work, args=(i, *run)) for i, run in enumerate(runs)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert all(results[i] == results["alone", i] for i in range(3))


def test_an_index_out_of_range_is_an_error_that_the_process_survives():
    table, lookup = td.randn(5, 3, device="cuda"), td.capture(F.embedding)
    with pytest.raises(IndexError, match="index 7"):
        lookup(td.tensor([1, 7], device="cuda"), table)
    assert td.equal(lookup(td.tensor([1, 4], device="cuda"), table), table[1::3])


@only_real
def test_repeated_positions_add_up_in_order():
    index, source = td.randint(0, 50, (20_000,)), td.randn(20_000, 33)
    expected = np.zeros((50, 33), np.float32)
    np.add.at(expected, host(index), host(source))
    got = td.zeros(50, 33, device="cuda").index_add(0, index.cuda(), source.cuda())
    np.testing.assert_array_equal(host(got), expected)


def test_the_cpu_and_the_gpu_draw_the_same_numbers():
    draws = []
    for device in ("cpu", "cuda"):
        td.manual_seed(3)
        draws.append(host(td.rand(1001, device=device)))
    np.testing.assert_array_equal(*draws)


@only_real
def test_float32_means_float32_unless_tf32_is_asked_for():
    x, y = td.randn(512, 2048), td.randn(2048, 512)
    exact = host(x.double() @ y.double())

    def error():
        return np.linalg.norm(host(x.cuda() @ y.cuda()) - exact) / np.linalg.norm(exact)

    assert error() < 1e-6
    td.set_float32_matmul_precision("high")
    try:
        assert 1e-5 < error() < 2e-3
    finally:
        td.set_float32_matmul_precision("highest")


def test_mixing_devices_is_an_error_that_names_both():
    with pytest.raises(RuntimeError, match="cuda:0 and cpu"):
        td.ones(3, device="cuda") + td.ones(3)
    assert (td.ones(3, device="cuda") * td.tensor(2.0)).tolist() == [2, 2, 2]


@pytest.mark.parametrize(("first", "second"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_model_that_has_moved_away_from_its_optimizer_is_refused(first, second):
    model, optimizer, batches = tiny(first)
    step = step_of(model, optimizer)
    step(*batches[0])
    model.to(second)
    with pytest.raises(RuntimeError, match="not on the device"):
        step(*(x.to(second) for x in batches[1]))


@only_real
def test_running_out_of_memory_is_an_error_that_the_process_survives():
    x = td.ones(1 << 20, device="cuda")
    for greedy in (lambda: td.empty(1 << 40, device="cuda"), lambda: x[:, None] + x):
        with pytest.raises(td.cuda.OutOfMemoryError, match="Out of memory"):
            greedy()
    assert x.sum().item() == 1 << 20


@only_real
def test_tensors_beyond_two_billion_elements():
    x = td.ones((1 << 31) + 5, dtype=td.int8, device="cuda")
    x[-1] = 3
    assert (x + x).sum().item() == 2 * (x.numel() + 2)


def test_checkpoints_move_between_devices(tmp_path):
    model, optimizer, batches = tiny("cuda")
    step = step_of(model, optimizer)
    step(*batches[0])
    td.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "c")
    twin, its_optimizer, _ = tiny("cpu", seed=1)
    saved = td.load(tmp_path / "c", map_location="cpu")
    twin.load_state_dict(saved["model"])
    its_optimizer.load_state_dict(saved["optimizer"])
    step(*batches[1])
    step_of(twin, its_optimizer)(*(x.cpu() for x in batches[1]))
    np.testing.assert_allclose(weights(twin), weights(model), 1e-4, 1e-5)


def test_the_profile_shows_each_launch():
    model, optimizer, batches = tiny("cuda")
    step = step_of(model, optimizer)
    step(*batches[0])
    with td.profiler.profile() as profile:
        step(*batches[1])
    assert "contract" in profile.table()


@only_simulated
def test_the_first_use_chooses_the_gpu_of_the_process():
    assert (td.cuda.device_count(), td.cuda.current_device(), td.cuda.memory_allocated()) == (
        2,
        0,
        0,
    )
    td.manual_seed(0)
    with pytest.raises(RuntimeError, match="one of the 2 visible GPUs, but got 'cuda:2'"):
        td.cuda.set_device(2)
    with pytest.raises(ValueError, match="set_device: expected a CUDA device"):
        td.cuda.set_device("cpu")
    x = td.ones(3, device="cuda:1")
    assert x.device == td.zeros(1).cuda().device == td.device("cuda", td.cuda.current_device())
    with pytest.raises(RuntimeError, match="has used 'cuda:1', but got 'cuda:0'"):
        x.to("cuda:0")


@only_simulated
@pytest.mark.parametrize(
    "work",
    [
        lambda x: x + x,
        lambda x: x.clone().add_(1),
        lambda x: x[1:].T.contiguous(),
        lambda x: x[x > 2],
        lambda x: x.unique(),
        lambda x: x @ x.T,
        lambda x: copy.deepcopy(x),
        lambda x: td.zeros_like(x).copy_(x),
        lambda x: td.arange(3, device=x.device),
    ],
)
def test_a_new_thread_works_on_the_gpu_of_the_process(work):
    x = td.arange(6.0).reshape(3, 2)
    on_gpu = x.to("cuda:1")
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(work, on_gpu).result().tolist() == work(x).tolist()
