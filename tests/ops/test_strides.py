"""Views with chosen strides, where PyTorch is no oracle or its table has no sample."""

import pytest

import treadle as td


def ramp(*shape):
    return td.arange(td.Size(shape).numel(), dtype=td.float64).view(shape).clone()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[4:].as_strided((2, 3), (2, 1), 1),  # it reaches before its operand
        lambda x: x.as_strided_scatter(x[:4].view(2, 2).sin(), (2, 2), (1, 4), 1),
    ],
)
def test_gradients_are_the_true_ones(function):
    assert td.autograd.gradcheck(function, (ramp(9).requires_grad_(),))


def test_a_write_through_the_view_reaches_the_base():
    x = ramp(6)
    x.as_strided((2,), (3,), 1).zero_()
    x.unfold(0, 1, 5).add_(10)
    assert x.tolist() == [10, 0, 2, 3, 0, 15]


def test_memory_with_gaps_is_refused():
    with pytest.raises(RuntimeError, match="no plain row"):
        td.from_numpy(ramp(6).numpy()[::2]).as_strided((3,), (1,))


def test_an_offset_is_never_counted_from_another_start_in_a_recording():
    first_two = td.capture(lambda x: x.as_strided((2,), (1,), 0) + 0)
    assert first_two(ramp(4)).tolist() == [0, 1]
    with pytest.raises(td.CaptureError, match="start of the memory of x"):
        first_two(ramp(6)[2:])


def test_resizing_keeps_the_values_and_the_memory_that_suffices():
    x = ramp(6)
    smaller = x[1:].resize_(2, 2)
    assert (smaller.tolist(), smaller.data_ptr()) == ([[1, 2], [3, 4]], x[1:].data_ptr())
    assert x.resize_(8)[:6].tolist() == [0, 1, 2, 3, 4, 5]
