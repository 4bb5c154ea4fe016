"""The tests that every operation's record generates."""

import pytest
import torch

import treadle as td
from tests.ops.harness import DEVICES, Call, all_cases, assert_same, dtype_name

CASES = all_cases()
#: Just above the size up to which NumPy does the work, and no multiple of a vector width.
LARGE = 131

pytestmark = [
    pytest.mark.parametrize("device", DEVICES),
    pytest.mark.filterwarnings("ignore::UserWarning"),
]


def each(condition=lambda case: True):
    return pytest.mark.parametrize("case", list(filter(condition, CASES)), ids=lambda c: c.name)


def precise(case):
    return "float64" if "float64" in case.dtypes else case.dtypes[0]


def from_pytorch(case, sample, dtype, order=0):
    """PyTorch's results, or None if it refuses the call."""
    try:
        return Call(case, sample, torch, dtype, grad=order > 0).derivatives(order)
    except (RuntimeError, TypeError, IndexError):
        return None


def check(case, sample, dtype, device, order=0, *, strided=False, summed=False):
    expected = Call(case, sample, torch, dtype, grad=order > 0).derivatives(order)
    call = Call(case, sample, td, dtype, device, grad=order > 0, strided=strided)
    before = [x.detach().clone() for x in call.tensors]
    assert_same(call.derivatives(order), expected, f"{sample} in {dtype}", summed=summed)
    if not case.name.split(":")[0].endswith("_"):
        assert_same(call.tensors, before, "the operands afterwards")


@each()
def test_values_and_gradients_match_pytorch(case, device):
    for sample in case.samples:
        check(case, sample, case.dtypes[0], device, min(case.order, 1))
        check(case, sample, precise(case), device, case.order)


@each()
def test_takes_every_dtype_that_pytorch_takes(case, device):
    sample = case.samples[0]
    for dtype in case.dtypes:
        if from_pytorch(case, sample, dtype) is not None:
            check(case, sample, dtype, device)


@each(lambda case: case.order and "bfloat16" in case.dtypes)
def test_gradients_have_the_dtype_of_their_operands(case, device):
    sample = case.samples[0]
    if (expected := from_pytorch(case, sample, "bfloat16", 1)) is not None:
        got = Call(case, sample, td, "bfloat16", device, grad=True).derivatives(1)
        assert_same(got, expected, sample, summed=True)


@each()
def test_strided_operands_give_the_same(case, device):
    check(case, case.samples[0], case.dtypes[0], device, min(case.order, 1), strided=True)


@each(lambda case: case.empty)
def test_empty_operands_give_what_pytorch_gives(case, device):
    sample, dtype = case.empty_sample(), case.dtypes[0]
    if from_pytorch(case, sample, dtype) is not None:
        check(case, sample, dtype, device, min(case.order, 1))
    else:
        with pytest.raises((RuntimeError, IndexError, ValueError)):
            Call(case, sample, td, dtype, device).outputs()


@each(lambda case: case.sized is not False)
def test_large_operands_match_pytorch(case, device):
    sample = case.sample_of_size(LARGE)
    check(case, sample, case.dtypes[0], device, min(case.order, 1), summed=True)


@each(lambda case: case.compiles)
def test_compiled_equals_eager(case, device):
    if case.name == "tensor" and device != "cpu":
        pytest.skip("it moves its operands to the CPU, which a recording refuses")
    order = min(case.order, 1)
    for sample in case.samples:
        eager, traced = (
            Call(case, sample, td, case.dtypes[0], device, grad=order > 0) for _ in "ab"
        )
        assert_same(traced.compiled(order), eager.derivatives(order), sample)


@each(lambda case: case.in_place())
def test_in_place_form_matches_pytorch(case, device):
    case, sample, dtype = case.in_place(), case.samples[0], case.dtypes[0]
    check(case, sample, dtype, device)
    if case.sized is not False:
        check(case, case.sample_of_size(LARGE), dtype, device, summed=True)
    if case.order and (expected := from_pytorch(case, sample, dtype, 1)) is not None:
        assert_same(Call(case, sample, td, dtype, device, grad=True).derivatives(1), expected)
        assert dtype_name(expected[0]) == dtype


@each(lambda case: case.bad)
def test_bad_arguments_are_refused(case, device):
    for bad in case.bad:
        with pytest.raises(bad.error, match=bad.match):
            Call(case, bad.sample, td, bad.dtype, device).outputs()
