"""What the records cannot say about indexing: views, mixtures of keys, traces and costs."""

import tracemalloc

import numpy as np
import pytest
import torch

import treadle as td
from tests.ops.harness import assert_same, run_compiled
from treadle.backends.base import totals


def random_key(rng, shape, masks):
    """Any mixture of the kinds of index, with arrays where tensors are to stand."""
    key, axis, has_ellipsis = [], 0, False
    while axis < len(shape) and rng.random() < 0.85:
        size, covered = shape[axis], 1
        match rng.integers(9 if masks else 7):
            case 0:
                key.append(int(rng.integers(-size, size)))
            case 1:
                key.append(slice(*rng.integers(-4, 5, 2).tolist(), int(rng.integers(1, 3))))
            case 2:
                key.append(slice(None))
            case 3:
                key.append(None)
                covered = 0
            case 4 if not has_ellipsis:
                key += [..., rng.integers(shape[-1], size=2)]
                break
            case 7:
                covered = int(rng.integers(1, 3))
                key.append(rng.random(shape[axis : axis + covered]) < 0.5)
            case 8:
                key.append(bool(rng.random() < 0.8))
                covered = 0
            case _:
                index_shape = [(), (1,), (2,), (3, 1)][rng.integers(4)]
                key.append(np.array(rng.integers(-size, size, index_shape)))
        axis += covered
    return key


def read_and_write(library, values, key):
    """`x[key]`, `x` after assignments through `key`, and a gradient through them all."""
    x = library.tensor(values, requires_grad=True)
    key = tuple(library.tensor(part) if isinstance(part, np.ndarray) else part for part in key)

    def program():
        read, filled, doubled = x[key], x * 1, x.detach().clone()
        filled[key] = 7
        doubled[key] = read.detach() * 2
        loss = (read * read).sum() + (filled * filled).sum()
        return [read, filled, doubled, *library.autograd.grad(loss, x)]

    return program


@pytest.mark.parametrize(("compiled", "count"), [(False, 600), (True, 60)])
def test_any_mixture_of_indices_acts_as_in_pytorch(compiled, count):
    rng = np.random.default_rng(0)
    for _ in range(count):
        values = rng.normal(size=rng.integers(1, 5, rng.integers(1, 5)))
        key = random_key(rng, values.shape, masks=not compiled)
        program = read_and_write(td, values, key)
        try:
            expected = read_and_write(torch, values, key)()
        except IndexError:
            with pytest.raises(IndexError):
                program()
        else:
            got = run_compiled(program) if compiled else program()
            assert_same(got, expected, f"{key} of {values.shape}")


def test_repeated_positions_add_their_gradients():
    x = td.ones(3, requires_grad=True)
    x[[2, 2, 2, 0]].sum().backward()
    assert x.grad.tolist() == [1, 0, 3]


def test_a_row_that_is_used_many_times_gets_every_contribution():
    table = td.zeros(300, 64, requires_grad=True)
    table[td.arange(40_000) % 2 * 7].sum().backward()
    assert table.grad[[0, 7]].unique().tolist() == [20_000]
    assert table.grad.sum() == 40_000 * 64


def test_bfloat16_contributions_add_up_in_float32():
    table = td.zeros(2, 8, dtype=td.bfloat16, requires_grad=True)
    table[td.zeros(4096, dtype=td.int64)].sum().backward()
    assert table.grad[0].tolist() == [4096] * 8


def test_basic_indexing_gives_views_and_tensor_indexing_gives_copies():
    x = td.zeros(3, 2)
    x[1][0] = 1
    x[td.tensor(2)][1:].add_(2)
    x[[0]].add_(5)
    assert x.tolist() == [[0, 0], [1, 0], [0, 2]]


def test_bounds_may_be_numpy_integers_and_tensors():
    x = td.arange(6)
    assert x[td.tensor(1) : np.int32(5) : td.tensor(2)].tolist() == [1, 3]
    assert x[np.array([4, 1], np.int16)].tolist() == [4, 1]
    assert x[np.arange(6) > 3].tolist() == x[range(4, 6)].tolist() == [4, 5]


def test_an_augmented_assignment_is_differentiable():
    x = td.tensor([1.0, 2.0, 3.0], requires_grad=True)
    y = x * 1
    y[[0, 2]] *= x[:2]
    y[y > 5] += 1
    y.sum().backward()
    assert (y.tolist(), x.grad.tolist()) == ([1, 2, 7], [2, 4, 2])


def test_a_write_reads_its_source_and_its_index_before_they_change():
    x = td.tensor([1, 2, 0])
    x[x] = x
    assert x.tolist() == [0, 1, 2]
    x.index_add_(0, td.tensor([1, 2, 0]), x)
    assert x.tolist() == [2, 1, 3]


def test_an_indexed_write_spoils_what_was_saved_and_spares_leaves():
    w, x = td.ones(3, requires_grad=True), td.ones(3)
    y = (w * x).sum()
    x[[0]] = 2
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()
    with pytest.raises(RuntimeError, match="leaf"):
        w[[0]] = 2
    with pytest.raises(RuntimeError, match="share one place"):
        x.expand(2, 3)[[0]] = 2


WRITES = {
    "setitem": lambda x, index: x.__setitem__(index, 1),
    "index_add_": lambda x, index: x.index_add_(0, index, td.ones(2, 8)),
    "scatter_": lambda x, index: x.scatter_(0, index[:, None], 1),
    "scatter_add_": lambda x, index: x.scatter_add_(0, index[:, None], td.ones(2, 1)),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("run", [lambda program: program(), run_compiled])
def test_a_position_out_of_range_raises_and_nothing_is_written(write, run):
    x, index = td.zeros(5, 8), td.tensor([0, 9])

    def program():
        write(x, index)
        return [x.sum()]

    with pytest.raises(IndexError, match="index 9 is out of bounds for dimension 0 with size 5"):
        run(program)
    assert not x.any()


@pytest.mark.parametrize("position", [3, -4, 2**62, -(2**63)])
def test_a_compiled_read_out_of_range_names_the_position(position):
    x, index = td.zeros(2, 3), td.tensor([0, position])
    with pytest.raises(IndexError, match=f"index {position} .* dimension 1 with size 3"):
        run_compiled(lambda: [x[:, index]])


@pytest.mark.parametrize("access", [*WRITES.values(), lambda x, index: x.T[:, index]])
def test_a_few_rows_of_a_large_tensor_take_little_memory(access):
    x, index = td.zeros(100_000, 8), td.tensor([3, 70_000])
    tracemalloc.start()
    access(x, index)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 100_000


@pytest.mark.parametrize(
    ("use", "rewrite"),
    [
        (lambda x: x[x > 0], r"td.where\(mask, x, 0\).sum\(\) / mask.sum\(\)"),
        (lambda x: x.__setitem__(x > 0, x[:2]), r"td.where\(mask, y, x\)"),
        (lambda x: x.nonzero(), "td.where"),
        (lambda x: x.unique(), "sort"),
        (lambda x: x.repeat_interleave(x.long()), "output_size"),
    ],
)
def test_a_shape_that_depends_on_values_cannot_be_traced(use, rewrite):
    x = td.tensor([1.0, 0.0, 2.0])
    with pytest.raises(td.CaptureError, match=rewrite):
        run_compiled(lambda: [use(x)])


def test_a_trace_refuses_what_only_a_view_would_get_right():
    x, i = td.zeros(2, 2), td.tensor(1)
    with pytest.raises(td.CaptureError, match=r"x\[i, j\] = y"):
        run_compiled(lambda: [x[i][0].add_(1)])

    def program(rereads):
        old = x[i]
        x[i] = old + 1
        return [old + 0 if rereads else x.sum()]

    with pytest.raises(td.CaptureError, match=r"x\[i\].clone"):
        run_compiled(lambda: program(rereads=True))
    run_compiled(lambda: program(rereads=False))
    assert x.tolist() == [[0, 0], [1, 1]]


def test_many_long_rows_are_taken_by_one_plan_that_checks_their_positions():
    x = td.arange(50 * 2000.0).view(50, 2000)
    x[td.zeros(300, dtype=int)]
    compiles = totals.compiles
    for count in (301, 470):
        positions = td.arange(count) % 100 - 50
        assert np.array_equal(x[positions].numpy(), x.numpy()[positions.numpy()])
    with pytest.raises(IndexError, match="index 50 is out of bounds"):
        x[positions + 1]
    assert totals.compiles == compiles
