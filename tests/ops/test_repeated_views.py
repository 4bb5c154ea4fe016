"""A view that is asked for again is looked up, and must be what it was the first time."""

import numpy as np
import pytest

import treadle as td

VIEWS = {
    "reshape": lambda x: x.reshape((3, -1)),
    "ravel": lambda x: x.ravel(),
    "permute": lambda x: x.permute([1, 0]),
    "expand": lambda x: x.expand(2, -1, -1)[1],
    "unsqueeze": lambda x: x.unsqueeze(dim=1),
    "diagonal": lambda x: x.diagonal(),
    "offset diagonal": lambda x: x.diagonal(1),
    "index": lambda x: x[1:, None, ::2],
    "chunk": lambda x: x.chunk(2, 1)[1],
    "unbind": lambda x: x.unbind()[2],
}


def layouts(requires_grad=False):
    """Tensors of one shape and the same values, whose strides or dtypes differ."""
    x = td.arange(36.0).view(6, 6).clone().requires_grad_(requires_grad)
    spaced = td.stack([x, x], -1)[..., 0]
    return x, [x, x.T.contiguous().T, spaced, x.double(), td.cat([x, x], 1)[:, 6:]]


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_repeated_view_has_the_same_values_memory_and_gradient(view):
    def facts(requires_grad):
        leaf, tensors = layouts(requires_grad)
        for x in tensors:
            y = view(x)
            shares = np.shares_memory(y.detach().numpy(), x.detach().numpy())
            yield y.tolist(), y.stride(), shares, y.requires_grad
            if requires_grad:
                yield td.autograd.grad(y.square().sum(), leaf, retain_graph=True)[0].tolist()

    plain, tracked = list(facts(False)), list(facts(True))
    assert len({str(values) for values, *_ in plain}) == 1
    assert (list(facts(False)), list(facts(True))) == (plain, tracked)


def test_a_repeated_view_follows_a_later_write_to_its_base():
    for _ in range(2):
        base, source = td.zeros(2, 2), td.ones(2, 2, requires_grad=True)
        first, _ = base.unbind()
        flat = base.flatten()
        base += source
        (first.sum() + flat.sum()).backward()
        assert source.grad.tolist() == [[2, 2], [1, 1]]


def test_an_argument_that_only_equals_an_earlier_one_is_not_taken_for_it():
    x = td.zeros(2, 3)
    assert x.view(3, 2).shape == x.view((3, 2)).shape == x.view(size=[3, 2]).shape
    for call in (lambda: x.view(3.0, 2), lambda: x.view((3.0, 2)), lambda: x.view(size=[3.0, 2])):
        with pytest.raises(TypeError, match="expected an integer"):
            call()
    assert (x[1, :].shape, x[True, :].shape) == ((3,), (1, 2, 3))
    assert (x[(0, 1)].shape, x[[0, 1]].shape) == ((), (2, 3))


def test_a_tensor_that_stands_for_an_integer_is_read_each_time():
    x, position = td.arange(3), td.tensor(0)
    assert [x.select(0, position.add_(1)).item() for _ in range(2)] == [1, 2]


def test_the_diagonal_of_read_only_memory_cannot_be_written():
    array = np.zeros((2, 2), np.float32)
    td.from_numpy(array).diagonal().fill_(1)
    array.setflags(write=False)
    with pytest.raises(RuntimeError, match="read-only"):
        td.from_numpy(array).diagonal().fill_(2)
    assert array.tolist() == [[1, 0], [0, 1]]
