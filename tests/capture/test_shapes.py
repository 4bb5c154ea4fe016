"""A captured function serves many sizes with few recordings, and gives what eager code gives."""

import contextlib
import functools
import math

import numpy as np
import pytest

import treadle as td
import treadle.nn.functional as F
from tests.capture.support import assert_same, eager_step, follows_eager, refused
from treadle import nn
from treadle.capturing.replay import audits
from treadle.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

SIZES = (5, 7, 6, 11, 13, 7, 5)


def over_sizes(function, traces=2, sizes=SIZES, make=lambda n: [td.randn(n, 4)]):
    def program(capture):
        captured = capture(function)
        for size in sizes:
            yield captured(*make(size))

    follows_eager(program, traces)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sum() / x.shape[0],
        lambda x: x.sum(0) * (1 / x.size(0)) + x.shape[0] ** -0.5,
        lambda x: x.sum() / x.numel(),
        lambda x: x / len(x) + x[: len(x) - 1].sum() * float(len(x)),
        lambda x: x + td.arange(x.shape[0]).unsqueeze(1),
        lambda x: x[1:] - x[:-1],
        lambda x: x[: x.shape[0] // 2].sum(0),
        lambda x: x[x.shape[0] - 1],
        lambda x: x.view(x.shape[0] * 2, -1),
        lambda x: x.new_zeros(x.shape[0] + 1, x.size(-1)),
        lambda x: (x @ x.T).masked_fill(td.ones(x.shape[0], x.shape[0]).tril() == 0, 0),
        lambda x: x * (2 if type(x.shape[0]) is int else 3),
        lambda x: x / math.sqrt(len(x)) + math.log(x.numel()),
        lambda x: x * max(x.shape[0], 1),
        lambda x: F.pad(x, (0, 0, 0, math.ceil(len(x) / 4) * 4 - len(x))).view(-1, 16),
        lambda x: (math.floor(len(x) / -2.0), int(-len(x) / 3), int(40 / len(x)), x),
        lambda x: x * 2 if isinstance(x.shape[0], int) and x.shape[0] < 100 else x,
        lambda x: (x.shape, x.shape[0] // 2, x.shape[0] / 4),
    ],
)
def test_a_size_works_as_an_int_and_needs_no_further_recording(function):
    over_sizes(function)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: sum(x[i] * i for i in range(x.shape[0])),
        lambda x: x * {5: 1.0, 7: 2.0, 11: 3.0}.get(x.shape[0], 4.0),
        lambda x: x * (x.shape[0] in {6, 13}),
        lambda x: (f"{x.shape[0]} rows", str(x.shape), x),
        lambda x: x * [1, 2, 3][x.shape[0] % 3],
        lambda x: x * (2 if set(map(type, x.shape)) == {int} else 3),
        lambda x: x * math.log(x.shape[0] * 0.5),
        lambda x: (int(len(x) * 0.3), math.ceil(len(x) / 2 / 3), math.floor(len(x) / 1.5), x),
        lambda x: x * float(np.sqrt(x.shape[0])),
        lambda x: {x.shape[0]: x},
        lambda x: x * (len(x) is x.shape[1] + 2),
    ],
)
def test_code_that_needs_the_number_gets_it(function):
    over_sizes(function, traces=None, sizes=(5, 7, 6, 7))


@pytest.mark.parametrize(
    "read",
    [
        lambda table, x: table[len(x)],
        lambda table, x: table.get(len(x) + 1, 0.5),
        lambda table, x: len(x) + 1 in table,
        lambda table, x: table.get(x.shape, 0.5),
        lambda table, x: {(7, 4): 2.0}.get(x.shape, 0.5),
    ],
)
def test_what_is_looked_up_by_a_size_is_guarded(read):
    def program(capture):
        table = {5: 1.0, 7: 2.0, (7, 4): 3.0}
        scaled = capture(lambda x: x * read(table, x))
        yield from (scaled(td.ones(size, 4)) for size in (5, 7, 7))
        table.update({7: 4.0, 8: 5.0, (7, 4): 6.0})
        yield scaled(td.ones(7, 4))

    follows_eager(program)


def test_a_cache_is_asked_with_the_number_behind_a_size():
    causal = functools.cache(lambda size: td.ones(size, size).tril())
    for size in SIZES:
        causal(size)
    over_sizes(lambda x: causal(len(x)) @ x, traces=len(set(SIZES)))
    assert causal.cache_info().currsize == len(set(SIZES))


def test_a_branch_on_a_size_is_guarded():
    over_sizes(lambda x: x * 2 if x.shape[0] > 10 else x + 1, traces=3)
    over_sizes(lambda x: x * 2 if x.shape[0] == 6 else x + 1, traces=3)


def test_sizes_of_zero_and_one_have_recordings_of_their_own():
    over_sizes(lambda x: (x.squeeze() + 1, x.sum(0)), traces=4, sizes=(3, 4, 1, 0, 2, 1, 0, 5))


def test_one_dimension_may_be_one_while_another_has_its_first_size():
    sizes = [(2, 5), (3, 4), (2, 1), (2, 5), (4, 1)]
    over_sizes(lambda x: x.sum(1), traces=3, sizes=sizes, make=lambda shape: [td.randn(shape)])


def test_dimensions_that_were_equal_part_ways():
    def make(sizes):
        return [td.randn(size, 4) for size in sizes]

    sizes = [(3, 3), (5, 5), (6, 6), (6, 7), (9, 2), (8, 8)]
    over_sizes(lambda x, y: x @ y.T, traces=3, sizes=sizes, make=make)


def test_dimensions_may_depend_on_each_other():
    def make(n):
        return [td.randn(n + 1, 3), td.randn(n, 3), td.randn(3 * n)]

    over_sizes(lambda x, y, z: (x[1:] + y).flatten() * z, make=make)


@pytest.mark.parametrize(
    "view",
    [
        lambda n: td.randn(3, n).T,
        lambda n: td.randn(3, n + 1)[:, 1:],
        lambda n: td.randn(3, 13)[:, :n],
        lambda n: td.randn(3, 2 * n)[:, :n],
        lambda n: td.randn(2 * n, 3)[::2],
        lambda n: td.randn(3).expand(n, 3),
        lambda n: td.randn(1, n),
        lambda n: td.randn(3, n + 2).numpy()[:, :n],
    ],
)
def test_arguments_may_be_views(view, monkeypatch):
    monkeypatch.setattr(audits, "is_due", lambda: True)
    captured = td.capture(lambda x: x.exp() + x.sum(-1, keepdim=True))
    with td.profiler.counters() as counts:
        for size in SIZES * 5:
            x = view(size)
            assert_same(captured(x), captured.__wrapped__(td.as_tensor(x)))
    assert counts.traces <= 3 and counts.audits


def test_the_gap_between_elements_may_shrink_to_one():
    table = td.randn(60)
    over_sizes(lambda x: x * 2, sizes=(4, 3, 2, 5), make=lambda step: [table[: 9 * step : step]])


def test_state_is_viewed_and_written_by_a_size():
    def program(capture):
        table, first, seen = nn.Embedding(20, 4).weight, td.randn(1, 4), td.zeros(20, 20)

        @capture
        def gradient(x):
            n = len(x)
            seen[:n, n - 2 : n] += 1
            y = (x + table[:n] + table[n]) * first.expand(n, -1) + table.T[:, -n:].T
            return td.autograd.grad(y.square().sum(), table)

        for size in SIZES:
            yield gradient(td.randn(size, 4)), seen

    follows_eager(program, traces=2)


def test_an_int_that_keeps_changing_is_a_size():
    def make(n):
        return [td.randn(2 * n), td.randint(n, (2 * n,)), n]

    def pooled(x, index, count):
        return td.zeros(count).index_add(0, index, x) / count

    over_sizes(pooled, sizes=(10, 12, 15, 11), make=make)


def test_an_int_that_outgrows_sizes_passes_its_audit(monkeypatch):
    monkeypatch.setattr(audits, "CALLS_BETWEEN_CHECKS", 1)
    monkeypatch.setattr(audits, "is_due", lambda: True)
    scaled = td.capture(lambda x, tokens: x * tokens)
    for tokens in 10, 20, 30, 1 << 31, 1 << 31:
        assert scaled(td.ones(()), tokens).item() == tokens


def test_an_argument_is_written_in_place():
    def program(capture):
        double = capture(lambda x: x[1:].mul_(2).sum())
        for size in SIZES:
            yield double(x := td.randn(size, 2)), x

    follows_eager(program, traces=2)


def test_a_mistake_in_shapes_is_reported_in_numbers():
    add = td.capture(lambda x, y: x + y)
    add(td.ones(2), td.ones(2)), add(td.ones(3), td.ones(3))
    with pytest.raises(RuntimeError, match=r"\[4\] and \[5\]"):
        add(td.ones(4), td.ones(5))
    with td.profiler.counters() as counts:
        assert add(td.ones(6), td.ones(6)).shape == (6,)
    assert not counts.traces


def test_results_are_differentiable_twice_with_calls_outstanding():
    def program(capture):
        weight = td.randn(4, 3, requires_grad=True)
        function = capture(lambda x: (x @ weight).tanh().mean(0) * x.shape[0])
        xs = [td.randn(size, 4, requires_grad=True) for size in (5, 7, 3, 4, 9)]
        grads = td.autograd.grad(sum(function(x).sum() for x in xs), xs, create_graph=True)
        yield grads, td.autograd.grad(sum(g.square().sum() for g in grads), [weight, *xs])

    follows_eager(program, traces=2)


def test_the_first_shape_keeps_its_exact_recording():
    double = td.capture(lambda x: x * 2)
    for size in (8, 3, 8):
        double(td.ones(size))
    exact, symbolic = (line for line in double.explain().splitlines() if "(x: " in line)
    assert exact.endswith("(x: float32[8])") and symbolic.endswith("(x: float32[n0])")


def test_a_new_recording_of_the_same_graph_needs_no_new_plan():
    settings = {"unused": 0}
    double = td.capture(lambda x: x * (2 if settings["unused"] < 9 else 3))
    double(td.ones(3)), double(td.ones(4))
    with td.profiler.counters() as counts:
        settings["unused"] = 1
        assert double(td.ones(5)).tolist() == [2] * 5
    assert (counts.traces, counts.compiles) == (1, 0)


def test_sizes_are_printed_by_each_replay(capsys):
    show = td.capture(lambda x: td.print(len(x), len(x) / 2))
    with td.profiler.counters() as counts:
        for size in (2, 3, 4):
            show(td.ones(size))
    assert counts.traces == 2 and capsys.readouterr().out == "2 1.0\n3 1.5\n4 2.0\n"


def test_explain_names_the_line_that_needs_a_size():
    rows = td.capture(lambda x: [x[i] for i in range(x.shape[0])])
    for size in (2, 3, 4):
        rows(td.ones(size))
    assert "test_shapes.py" in rows.explain() and "needs a size as a number" in rows.explain()


def test_a_scan_takes_any_number_of_steps():
    def program(capture):
        weight = td.randn(4, 4, requires_grad=True)

        def gradient(xs):
            last, all_ = td.scan(lambda h, x: ((h @ weight + x).tanh(),) * 2, xs[0] * 0, xs)
            return td.autograd.grad(last.sum() + all_.mean(), weight)

        gradient = capture(gradient)
        for steps, batch in (5, 2), (7, 3), (6, 5), (9, 9):
            yield gradient(td.randn(steps, batch, 4))

    follows_eager(program, traces=2)


# Whole steps


def text():
    words, places, head = nn.Embedding(20, 16), nn.Embedding(300, 16), nn.Linear(16, 20)
    layer = nn.TransformerEncoderLayer(16, 2, 32, 0.1, batch_first=True)

    def loss(tokens):
        x = words(tokens) + places(td.arange(tokens.size(1)))
        scores = head(layer(x, src_key_padding_mask=tokens == 0))[:, :-1]
        return F.cross_entropy(scores.flatten(0, 1), tokens[:, 1:].flatten())

    return [words, places, layer, head], loss, lambda n: [td.randint(20, (n % 2 + 7, n))]


def graphs():
    layer, norm = nn.Linear(8, 8), nn.BatchNorm1d(8)

    def loss(x, edges):
        return norm(layer(x).index_add(0, edges[1], x[edges[0]])).relu().mean()

    return [layer, norm], loss, lambda n: [td.randn(9 * n, 8), td.randint(9 * n, (2, n * n))]


def images():
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 4, 3, 2)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten()),
    )
    return [model], lambda x: model(x).square().mean(), lambda n: [td.randn(2, 3, n, 80 - n)]


def packed():
    lstm = nn.LSTM(3, 8, batch_first=True, bidirectional=True)

    def loss(x, lengths):
        out = lstm(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))[0]
        return pad_packed_sequence(out, total_length=x.size(1))[0].square().mean()

    return [lstm], loss, lambda n: [td.randn(4, n, 3), td.randint(1, n, (4,))]


def losses(make, sizes, *, captured=True, restart_at=None):
    td.manual_seed(0)
    modules, loss, draw = make()
    optimizer = td.optim.SGD(nn.ModuleList(modules).parameters(), 0.1)
    step, found = td.capture_step(loss, optimizer), []
    for i, size in enumerate(sizes):
        if i == restart_at:
            step = td.capture_step(loss, optimizer)
        batch = draw(size)
        found.append(step(*batch).loss if captured else eager_step(loss(*batch), optimizer)[0])
    return [*found, *optimizer.param_groups[0]["params"]]


@pytest.mark.parametrize("make", [text, graphs, images, packed])
def test_a_step_follows_eager_code_and_gives_the_same_bits_after_a_restart(make):
    sizes = (34, 37, 43, 38)
    with td.profiler.counters() as counts:
        unbroken = losses(make, sizes)
    assert counts.traces == 2
    assert_same(unbroken, losses(make, sizes, captured=False), 2e-4)
    assert_same(unbroken, losses(make, sizes, restart_at=3), 0)


# Lengths that depend on values


def test_a_masked_loss_captures_and_is_a_transaction():
    def run(captured):
        td.manual_seed(0)
        model = nn.Linear(4, 3)
        optimizer = td.optim.SGD(model.parameters(), 0.1)

        def loss(x, y, mask):
            return F.cross_entropy(model(x)[mask], y[mask])

        step = td.capture_step(loss, optimizer)
        step = step if captured else lambda *batch: eager_step(loss(*batch), optimizer)
        for size, count in (9, 4), (9, 7), (9, 1), (12, 12), (7, 2):
            x, y, mask = td.randn(size, 4), td.randint(3, (size,)), td.randperm(size) < count
            step(x, y, mask)
            with pytest.raises(IndexError):
                step(x, y + 3, mask)
        return list(model.parameters())

    with td.profiler.counters() as counts:
        got = run(captured=True)
    assert_same(got, run(captured=False))
    assert counts.traces == 2


def test_experts_run_on_their_own_tokens_even_if_some_get_none():
    def program(capture):
        router, experts = nn.Linear(4, 4), [nn.Linear(4, 4) for _ in range(4)]
        weights = [router.weight, *(expert.weight for expert in experts)]

        def gradients(x):
            weight, chosen = router(x).softmax(-1).topk(2, -1)
            out = td.zeros_like(x)
            for i, expert in enumerate(experts):
                token, slot = td.where(chosen == i)
                out.index_add_(0, token, F.gelu(expert(x[token])) * weight[token, slot, None])
            return td.autograd.grad(out.square().mean(), weights)

        gradients = capture(gradients)
        for x in td.randn(12, 4), td.randn(12, 4), td.ones(12, 4):
            yield gradients(x)

    follows_eager(program, traces=1)


def test_a_selection_is_returned_and_differentiated_outside():
    def program(capture):
        select = capture(lambda x: ((x * x)[x > 0].sin(), x[x > 0].shape[0]))
        for count in 3, 5, 0, 1, 3:
            x = (td.randperm(6) - 5.5 + count).requires_grad_()
            selected, found = select(x)
            yield selected, found, td.autograd.grad(selected.sum(), x)

    follows_eager(program, traces=1)


def test_a_selection_is_differentiated_twice():
    def program(capture):
        energy = capture(lambda x: (x[x > 0].sin() * x[x > 0]).mean())
        for size, count in (6, 3), (6, 1), (8, 5), (9, 2):
            x = (td.randperm(size) - size + 0.5 + count).requires_grad_()
            (force,) = td.autograd.grad(energy(x), x, create_graph=True)
            yield force, td.autograd.grad(force.square().sum(), x)

    follows_eager(program, traces=2)


def test_a_test_for_emptiness_is_right_either_way():
    def program(capture):
        @capture
        def mean(x):
            positive = x[x > 0]
            return positive.mean() if positive.numel() > 0 else x.sum()

        for shift in 1, -9, 2:
            yield mean(td.randn(8) + shift)

    follows_eager(program)


@pytest.mark.parametrize(
    "weight",
    [
        lambda n, x, k: 1 / (n + 1e-6),
        lambda n, x, k: n / len(x),
        lambda n, x, k: k * n**0.5 - math.sqrt(n) / k,
        lambda n, x, k: abs(-float(n) + 2.5),
    ],
)
def test_a_length_that_depends_on_values_goes_into_floats(weight):
    def program(capture):
        @capture
        def weighted(x, k):
            w = weight(len(x[x > 0]), x, k)
            return x.square().sum() * w, w

        for size, count in (6, 3), (6, 0), (8, 1), (9, 9):
            x = (td.randperm(size) - size + 0.5 + count).requires_grad_()
            loss, w = weighted(x, size / 4)
            yield loss, td.tensor(w), td.autograd.grad(loss, x)

    follows_eager(program, traces=2)


def test_dividing_by_a_length_of_zero_raises_as_python_does():
    share = td.capture(lambda x: x * (1 / len(x[x > 0])))
    assert share(td.ones(4)).sum().item() == 1
    with pytest.raises(ZeroDivisionError):
        share(-td.ones(4))


@pytest.mark.parametrize("failure", ["an error", "a skipped step"])
def test_a_call_that_falls_back_to_eager_code_is_still_a_transaction(failure):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
    optimizer = td.optim.Adam(model.parameters())

    def loss(x, mask):
        out = model(x)
        if len(out[mask]) > 0:
            return out[mask].mean()
        return out[mask].max() if failure == "an error" else out.sum() * math.inf

    def state():
        tensors = [*model.state_dict().values(), td.get_rng_state()]
        return [x.tolist() for x in tensors], len(optimizer.state)

    step = td.capture_step(loss, optimizer, on_nonfinite="skip")
    x, everything = td.randn(6, 4), td.ones(6, dtype=td.bool)
    for _ in range(2):  # as the first step, and as a later one
        before = state()
        with pytest.raises(RuntimeError) if failure == "an error" else contextlib.nullcontext():
            step(x, ~everything)
        assert state() == before
        step(x, everything)
        assert state() != before
    assert step.skipped == (0 if failure == "an error" else 2)


def test_a_handler_for_other_errors_leaves_the_call_a_transaction():
    weight, calls = td.ones(3, requires_grad=True), td.zeros(())

    @td.capture
    def step(index):
        try:
            calls.add_(1)
            weight.sum().backward()
            return weight.detach()[index]
        except MemoryError:
            return None

    with pytest.raises(IndexError):
        step(td.tensor([3]))
    assert calls.item() == 0
    assert weight.grad is None


def test_python_cannot_have_a_length_that_depends_on_values():
    with refused("depends on the values", "range"):
        td.capture(lambda x: [x * i for i in range(x[x > 0].shape[0])])(td.ones(3))


@pytest.mark.parametrize("differentiated", ["inside", "outside"])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, mask: x[:, : len(x[mask])] * 2,
        lambda x, mask: x[:, :2][:, : len(x[mask])].sin(),
        lambda x, mask: x[len(x[mask]) // 2 :] * 2,
        lambda x, mask: x[len(x[mask]) : len(x[~mask])] * 2,
        lambda x, mask: x[mask].cumprod(0),
    ],
)
def test_sizes_made_from_a_count_are_right_at_every_count(function, differentiated):
    def with_gradient(forward, x, mask):
        out = forward(x := x.detach().requires_grad_(), mask)
        return out.detach(), *td.autograd.grad(out.square().sum(), x)

    if differentiated == "inside":
        captured = td.capture(lambda x, mask: with_gradient(function, x, mask))
    else:
        captured = functools.partial(with_gradient, td.capture(function))
    for rows in 16, 13:
        for count in rows, 0, 1, 2, rows - 1:
            x, mask = td.randn(rows, 4), td.arange(rows) < count
            for got, want in zip(captured(x, mask), with_gradient(function, x, mask), strict=True):
                np.testing.assert_allclose(got.numpy(), want.numpy(), 1e-4, 1e-6, strict=True)


def test_an_error_on_the_path_for_two_elements_says_what_was_assumed():
    def checked(x):
        if len(x[x < 0]):
            raise ValueError("negative")
        return x

    with pytest.raises(ValueError, match="at least 2"):
        td.capture(checked)(td.ones(3))
