import operator
from math import inf, nan

from tests.ops.harness import INTEGERS, Bad, OpCase, Sample, X

BITS = (*INTEGERS, "bool")
EXTREMES = X(
    values=[0.0, -0.0, 1, -1, 0.5, -2.5, 8, 1000, -1000, 1e-30, inf, -inf, nan], grad=False
)
MASK = X(3, 4, dtype="bool")
NOT_A_TENSOR = Bad(Sample([1.0]), TypeError, "expected a tensor, but got list")
MISMATCH = Bad(
    Sample(X(3, 4), X(2, 4)), RuntimeError, r"\[[23], 4\] and \[[23], 4\] do not broadcast"
)


def unary(name, low=-4, high=4, more=(), **options):
    samples = [Sample(X(3, 4, low=low, high=high)), Sample(EXTREMES), *more]
    return OpCase(name, samples, bad=[NOT_A_TENSOR], **options)


def binary(name, left=(-4, 4), right=(-4, 4), number=2, more=(), bad=(), **options):
    def pair(first, second):
        x, y = X(*first, low=left[0], high=left[1]), X(*second, low=right[0], high=right[1])
        return Sample(x, y)

    samples = [pair((3, 4), (3, 4)), pair((3, 1), (4,)), pair((3, 4), ()), *more]
    if number is not None:
        samples.append(Sample(samples[0].args[0], number))
    return OpCase(name, samples, bad=[MISMATCH, *bad], **options)


def reflected(function, right=(1, 4), **options):
    """The operator with a number on its left."""
    return OpCase(
        f"{function.__name__}:reflected",
        [Sample(X(3, 4, low=right[0], high=right[1]))],
        call=lambda library, x: function(3, x),
        **options,
    )


_values = [0.0, 1, -1.5, inf, -inf, nan]
ALL_PAIRS = Sample(X(values=[[v] for v in _values], grad=False), X(values=_values, grad=False))
TIES = Sample(X(values=[1.0, 2, 3]), X(values=[3.0, 2, 1]))
ZERO = Sample(X(values=[-1.0, 0, 1]))
BY_ZERO = Bad(Sample(X(3), X(values=[1, 0, 1])), RuntimeError, "division by zero", "int64")
POSITIVE = (1, 4)

CASES = [
    *(unary(name) for name in ("neg", "square", "exp", "expm1", "sigmoid", "erf")),
    *(unary(name) for name in ("sin", "cos", "atan", "sinh", "cosh", "tanh")),
    *(unary(name, more=[ZERO]) for name in ("abs", "relu", "sign")),
    *(unary(name) for name in ("floor", "ceil", "trunc")),
    *(unary(name, 0.2, 4) for name in ("sqrt", "rsqrt", "reciprocal", "log", "log2", "log10")),
    *(unary(name, -0.9, 0.9) for name in ("log1p", "tan", "asin", "acos", "atanh")),
    *(unary(name, order=0) for name in ("isnan", "isinf", "isfinite", "logical_not")),
    unary("round", more=[Sample(X(5), decimals=2), Sample(X(5, high=400), decimals=-1)]),
    unary("lgamma", 0.1, 30, more=[Sample(X(values=[-3.5, -0.25, 1, 2, 1e4]))]),
    unary("digamma", 2, 30, more=[Sample(X(values=[-3.25, -0.25, 0.01]))], order=1),
    unary("nan_to_num", more=[Sample(X(values=[1.0, nan, inf, -inf]), 2.0, 3.0, -4.0)]),
    OpCase("bitwise_not", [Sample(X(3, 4))], dtypes=BITS, order=0),
    binary("add", more=[Sample(X(3, 4), X(4), alpha=-0.5), ALL_PAIRS]),
    binary(
        "sub", more=[Sample(X(3, 4), X(4), alpha=3)], bad=[Bad(Sample(1, MASK), RuntimeError, "~")]
    ),
    binary("mul", number=0.1),
    binary(
        "div",
        right=POSITIVE,
        more=[ALL_PAIRS, *(Sample(X(5), X(5), rounding_mode=m) for m in ("floor", "trunc"))],
        bad=[Bad(Sample(X(3), X(3), rounding_mode="up"), RuntimeError, "rounding_mode")],
    ),
    OpCase(
        "div:trunc",
        [Sample(X(3, 4, low=-9, high=9), X(3, 4, low=1), rounding_mode="trunc")],
        dtypes=INTEGERS,
        order=0,
    ),
    binary(
        "floor_divide",
        right=POSITIVE,
        more=[Sample(X(values=[1.0, -1, 7]), X(values=[0.1, 0.1, -2])), ALL_PAIRS],
        order=0,
        bad=[BY_ZERO],
    ),
    binary("remainder", right=POSITIVE, number=-1.5, bad=[BY_ZERO]),
    binary("fmod", right=POSITIVE, number=-1.5, bad=[BY_ZERO]),
    binary(
        "pow",
        left=(0.5, 3),
        right=(0, 3),
        number=1.7,
        more=[
            *(Sample(X(values=[-2.0, 0, 3]), n) for n in (0, 1, 2, 3, 5)),
            *(Sample(X(5, low=0.5), p) for p in (-1, -2, 0.5, -0.5)),
            Sample(2.5, X(5)),
            ALL_PAIRS,
        ],
        bad=[Bad(Sample(X(3), -1), RuntimeError, "no negative powers", "int64")],
    ),
    OpCase(
        "pow:integers",
        [Sample(X(3, 4), X(3, 4, low=-2, high=9)), Sample(X(3, 4), 11), Sample(2, X(5, low=0))],
        dtypes=("int32", "int64"),
        order=0,
    ),
    binary("atan2", number=None, more=[ALL_PAIRS]),
    binary("logaddexp", number=None, more=[ALL_PAIRS]),
    *(binary(name, number=None, more=[TIES, ALL_PAIRS]) for name in ("maximum", "minimum")),
    *(binary(name, more=[ALL_PAIRS], order=0) for name in ("eq", "ne", "lt", "le", "gt", "ge")),
    *(binary(f"logical_{name}", number=None, order=0) for name in ("and", "or", "xor")),
    *(binary(f"bitwise_{name}", dtypes=BITS, order=0) for name in ("and", "or", "xor")),
    *(
        binary(f"bitwise_{name}_shift", right=(0, 5), dtypes=INTEGERS, order=0)
        for name in ("left", "right")
    ),
    *(reflected(f) for f in (operator.sub, operator.truediv, operator.pow)),
    *(reflected(f, order=0) for f in (operator.floordiv, operator.mod, operator.lt)),
    OpCase(
        "where",
        [
            Sample(MASK, X(3, 4), X(3, 4)),
            Sample(X(3, 1, dtype="bool"), X(4), X()),
            Sample(MASK, X(3, 4), 0.5),
            Sample(MASK, 1, 0.5),
        ],
        bad=[Bad(Sample(X(3), X(3), X(3)), RuntimeError, "bool condition, but got float32")],
    ),
    OpCase(
        "masked_fill",
        [Sample(X(3, 4), MASK, 2), Sample(X(3, 4), MASK, -inf), Sample(X(2, 3, 4), MASK, X())],
        bad=[Bad(Sample(X(3, 4), MASK, -1e9), RuntimeError, "without overflow", "float16")],
    ),
    OpCase(
        "clamp",
        [
            Sample(X(3, 4), 1, 2),
            Sample(X(values=[-1.0, 0, 1, 2]), min=0),
            Sample(X(3, 4), max=0.5),
            Sample(X(3, 4), X(4), X(3, 1)),
            Sample(EXTREMES, -1, 1),
        ],
        bad=[
            Bad(Sample(X(3)), RuntimeError, "at least one of min and max"),
        ],
    ),
    OpCase("clip", [Sample(X(3, 4), None, 1)]),
    OpCase("clamp_min", [Sample(X(3, 4), 0.5)]),
    OpCase("clamp_max", [Sample(X(3, 4), 1)]),
    OpCase("lerp", [Sample(X(3, 4), X(3, 4), 0.3), Sample(X(3, 4), X(4), X(3, 1))]),
    OpCase("addcmul", [Sample(X(3, 4), X(3, 4), X(3, 4), value=2), Sample(X(4), X(3, 1), X())]),
    OpCase("addcdiv", [Sample(X(3, 4), X(3, 4), X(3, 4, low=1), value=-0.5)]),
    OpCase(
        "isclose",
        [Sample(X(3, 4), X(3, 4), 0.5, 0.25), Sample(*ALL_PAIRS.args, equal_nan=True)],
        bad=[Bad(Sample(X(3), X(3), -1), RuntimeError, "cannot be negative")],
        order=0,
    ),
]
