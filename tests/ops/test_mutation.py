import numpy as np
import pytest

import treadle as td
from tests.ops.harness import run_compiled
from treadle.backends.base import totals

SIZES = pytest.mark.parametrize("n", [3, 150])


def test_a_write_through_a_view_reaches_the_base_and_the_reverse():
    base = td.zeros(2, 3)
    column = base.t().select(0, 1)
    column += 1
    base.diagonal().sub_(5)
    assert base.tolist() == [[-5, 1, 0], [0, -4, 0]]
    assert column.tolist() == [1, -4]


def test_reshape_copies_only_where_view_refuses():
    base = td.zeros(2, 3)
    with pytest.raises(RuntimeError, match=r"Use \.reshape"):
        base.t().view(6)
    base.t().reshape(6).fill_(1)
    assert base.sum() == 0
    base.reshape(6).fill_(1)
    assert base.sum() == 6


@SIZES
def test_an_operand_may_overlap_the_tensor_that_is_written(n):
    x = td.arange(n * n * 1.0).view(n, n)
    expected = x + x.t()
    assert td.equal(x.add_(x.t()), expected)


@SIZES
def test_two_tensors_on_one_array_may_overlap_too(n):
    array = np.arange(n * n * 1.0).reshape(n, n)
    expected = array + array.T
    td.from_numpy(array).add_(td.from_numpy(array.T))
    np.testing.assert_array_equal(array, expected)


def test_a_copy_on_all_threads_converts_broadcasts_and_may_overlap():
    x = td.ones(800, 800).copy_(td.arange(800))
    assert td.equal(x.copy_(x.t()), td.arange(800.0).view(800, 1).expand(800, 800))
    assert x.fill_(-2).amax() == -2


def test_a_large_update_is_one_program_whatever_its_numbers():
    x, y = td.zeros(200, 200), td.ones(200, 200)
    x.add_(y, alpha=0.5)
    compiles, launches = totals.compiles, totals.launches
    x.add_(y, alpha=0.25)
    assert (totals.compiles - compiles, totals.launches - launches) == (0, 1)
    assert x.min() == x.max() == 0.75


@SIZES
def test_a_refused_update_changes_nothing(n):
    x = td.ones(n, n, dtype=td.int64)
    with pytest.raises(RuntimeError, match="cannot be stored in place"):
        x /= 2
    with pytest.raises(RuntimeError, match="does not fit"):
        x += td.ones(2, n, n, dtype=td.int64)
    with pytest.raises(ZeroDivisionError):
        x %= td.eye(n, dtype=td.int64)
    assert (x == 1).all()


@SIZES
def test_elements_that_share_memory_cannot_be_written(n):
    with pytest.raises(RuntimeError, match="share one place"):
        td.zeros(n).expand(n, n).add_(1)


def test_an_expansion_that_repeats_nothing_can_be_written():
    x = td.zeros(3)
    x.expand(1, 3).add_(1)
    assert x.tolist() == [1, 1, 1]


@SIZES
def test_a_read_only_array_is_not_written(n):
    array = np.zeros((n, n))
    array.flags.writeable = False
    with pytest.raises(RuntimeError, match="read-only"):
        td.from_numpy(array).add_(1)


def test_a_leaf_that_needs_a_gradient_is_written_only_without_the_tape():
    x = td.ones(2, requires_grad=True)
    for target in (x, x.view(1, 2)):
        with pytest.raises(RuntimeError, match="leaf"):
            target.mul_(2)
    with td.no_grad():
        x -= 0.5
    x.data *= 4
    assert (x.tolist(), x.is_leaf, x.requires_grad) == ([2, 2], True, True)


def test_an_in_place_operation_keeps_the_operands_that_its_gradient_needs():
    x = td.tensor([3.0], requires_grad=True)
    y = x.clone()
    y.mul_(y).mul_(x).backward()
    assert x.grad.item() == 27


def test_an_older_view_takes_on_the_history_of_a_write_to_its_base():
    x, base = td.ones(2, requires_grad=True), td.zeros(2)
    view = base.view(2, 1)
    base.add_(x, alpha=3)
    view.sum().backward()
    assert x.grad.tolist() == [3, 3]


@SIZES
@pytest.mark.parametrize("run", [lambda program: program(), run_compiled], ids=["eager", "traced"])
@pytest.mark.parametrize("part", [td.detach, td.t, lambda y: y], ids=["alias", "view", "itself"])
def test_editing_a_tensor_that_was_saved_for_backward_is_an_error(n, run, part):
    x = td.ones(n, n, requires_grad=True)

    def program():
        y = x * 2
        loss = y.sin().sum()
        part(y).add_(1)
        return td.autograd.grad(loss, x)

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        run(program)


def test_views_and_gradients_survive_a_change_of_shape_in_place():
    x = td.ones(2, 3, requires_grad=True)
    y = x * 2
    older = y.select(1, 0)
    assert y.t_().unsqueeze_(0) is y
    y.mul_(td.tensor([1.0, 10.0]))
    assert (y.shape, older.tolist()) == ((1, 3, 2), [2, 20])
    older.sum().backward()
    assert x.grad.tolist() == [[2, 0, 0], [20, 0, 0]]


def test_assigning_data_changes_the_memory_and_keeps_the_leaf():
    x, other = td.zeros(2, requires_grad=True), td.ones(3, dtype=td.float64)
    x.data = other
    other += 1
    assert (x.tolist(), x.dtype, x.requires_grad) == ([2, 2, 2], td.float64, True)
    with pytest.raises(RuntimeError, match="int64"):
        x.data = td.arange(2)


def test_a_large_write_is_on_the_tape_and_may_overlap_its_source():
    leaf = td.arange(800 * 800.0).view(800, 800).clone().requires_grad_()
    x = leaf * 1
    saving = x * x
    x[1:] = x[:-1]
    x[:, 1:].fill_(2)
    assert x[:, 0].tolist() == [0, *leaf[:-1, 0].tolist()] and (x[:, 1:] == 2).all()
    x.sum().backward()
    assert leaf.grad.sum() == leaf.grad[:, 0].sum() == 800
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saving.sum().backward()
