"""The CPU's vector functions against references that are computed with more digits."""

import itertools

import mpmath
import numpy as np
import pytest

from treadle.backends.cpu import isa
from treadle.backends.cpu.program import CpuExecutable
from treadle.ir.dtypes import BY_NUMPY
from treadle.ir.graph import Graph
from treadle.ir.primitives import pointwise
from treadle.ir.types import TensorType

COUNT = 10_000
DTYPES = [np.float32, np.float64]
ISAS = [isa.host(), *([isa.AVX2] if isa.host().name == "AVX-512" else [])]

pytestmark = [
    pytest.mark.parametrize("dtype", DTYPES),
    pytest.mark.parametrize("target", ISAS, ids=lambda target: target.name),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]


def erf(x):
    with mpmath.workprec(80):
        exact = [mpmath.erf(float(np.clip(value, -9, 9))) if value else value for value in x]
        return np.array([np.longdouble(str(value)) for value in exact])


#: For each primitive, its reference and the most units in the last place that it may be off.
UNARY = {
    "exp": (np.exp, 1.5),
    "expm1": (np.expm1, 2.5),
    "log": (np.log, 1.5),
    "log1p": (np.log1p, 2),
    "sin": (np.sin, 2),
    "cos": (np.cos, 2),
    "tan": (np.tan, 4),
    "asin": (np.arcsin, 3),
    "acos": (np.arccos, 2),
    "atan": (np.arctan, 2),
    "sinh": (np.sinh, 3.5),
    "cosh": (np.cosh, 3.5),
    "tanh": (np.tanh, 3),
    "atanh": (np.arctanh, 2.5),
    "erf": (erf, 1.5),
}


def compiled(name, target, *arrays):
    graph = Graph()
    inputs = [graph.add_input(TensorType(x.shape, BY_NUMPY[x.dtype])) for x in arrays]
    graph.outputs = [getattr(pointwise, name)(*inputs)]
    (result,), _ = CpuExecutable(graph, target).run(arrays)
    return result


def specials(dtype):
    limits = np.finfo(dtype)
    tiny = [0, limits.smallest_subnormal, limits.smallest_normal]
    sizes = [*tiny, 0.5, 1 - limits.epsneg, 1, 1 + limits.eps, 2, 2.5, 3, 2**24 - 1, limits.max]
    return np.array([*sizes, np.inf, *(-size for size in sizes), -np.inf, -0.0, np.nan], dtype)


def any_bits(rng, dtype, count):
    """Every exponent is as likely as any other."""
    return np.frombuffer(rng.bytes(count * np.dtype(dtype).itemsize), dtype)


def arguments(dtype, count):
    """The whole range, and more of where the functions change their ways."""
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    signs = rng.choice([-1, 1], count)
    parts = [
        specials(dtype),
        any_bits(rng, dtype, count),
        *(rng.uniform(-end, end, count) for end in (1, 7, 30, 1.2 * np.log(limits.max))),
        signs * 2 ** rng.uniform(-60, 60, count),
        signs * (1 + rng.normal(size=count) * 2 ** rng.uniform(-limits.nmant, 0, count)),
        np.rint(2 ** rng.uniform(0, limits.nmant, count)) * np.arccos(np.longdouble(0)),
    ]
    return np.concatenate([part.astype(dtype) for part in parts])


def ulps(got, exact):
    """The errors in units in the last place. Any difference in a special value is infinite."""
    rounded = exact.astype(got.dtype)
    spacing = np.spacing(np.minimum(np.abs(rounded), np.finfo(got.dtype).max * 0.75))
    errors = np.nan_to_num(np.abs(got - exact) / spacing, nan=np.inf)
    errors[(got == rounded) & np.isinf(got)] = 0
    errors[(np.signbit(got) != np.signbit(exact)) | ((exact == 0) & (got != 0))] = np.inf
    errors[np.isnan(got) & np.isnan(exact)] = 0
    return errors


def assert_within(limit, name, reference, target, *arrays):
    if np.finfo(arrays[0].dtype).eps == np.finfo(np.longdouble).eps:
        pytest.skip("this system has no wider float to compute the exact values in")
    exact = reference(*(x.astype(np.longdouble) for x in arrays))
    errors = ulps(compiled(name, target, *arrays), exact)
    worst = errors.argmax()
    assert errors[worst] <= limit, f"{name}{[x[worst] for x in arrays]} is {errors[worst]} ulp off"


@pytest.mark.parametrize("name", UNARY)
def test_is_accurate_over_the_whole_range(name, target, dtype):
    reference, limit = UNARY[name]
    x = arguments(dtype, COUNT // 10 if name == "erf" else COUNT)
    assert_within(limit, name, reference, target, x)


def pairs(dtype):
    """All pairs of special values, and random pairs of all sizes."""
    x, y = np.array(list(itertools.product(specials(dtype), repeat=2))).T
    more = arguments(dtype, COUNT)
    return np.concatenate([x, more]), np.concatenate(
        [y, np.random.default_rng(1).permutation(more)]
    )


def test_atan2_is_accurate_in_every_quadrant(target, dtype):
    assert_within(2, "atan2", np.arctan2, target, *pairs(dtype))


def test_remainder_is_rounded_once(target, dtype):
    assert_within(0.501, "remainder", np.remainder, target, *pairs(dtype))


def test_pow_is_accurate_up_to_overflow_and_underflow(target, dtype):
    assert_within(2.5, "power", np.power, target, *pairs(dtype))
    x, reach = arguments(dtype, COUNT), 1.2 * np.log(np.finfo(dtype).max)
    y = np.random.default_rng(1).uniform(-reach, reach, len(x)) / np.log(np.abs(x))
    assert_within(2.5, "power", np.power, target, x, np.where(x < 0, np.rint(y), y).astype(dtype))


def test_a_huge_angle_changes_nothing_in_the_lanes_beside_it(target, dtype):
    x = np.linspace(-9, 9, 101, dtype=dtype)
    mixed = np.where(np.arange(101) % 2, 1e30, x).astype(dtype)
    assert (compiled("sin", target, mixed)[::2] == compiled("sin", target, x)[::2]).all()


@pytest.mark.parametrize("angle", [0.5, 1e30])
def test_a_single_angle_is_as_accurate(angle, target, dtype):
    assert_within(2, "sin", np.sin, target, np.array([angle], dtype))
