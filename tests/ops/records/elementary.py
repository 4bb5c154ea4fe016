from math import inf, nan

from tests.ops.harness import FLOATS, INTEGERS, Bad, OpCase, Sample, X

EDGES = X(values=[0.0, -0.0, 1, -1, 1e-30, 1e30, -1e30, inf, -inf, nan], grad=False)
COLUMN = X(values=[[0.0], [-0.0], [-2], [1e30], [inf], [nan]], grad=False)
PAIR = Sample(X(3, 4), X(3, 4))

CASES = [
    OpCase("asinh", [Sample(X(3, 4)), Sample(EDGES)]),
    OpCase("acosh", [Sample(X(3, 4, low=1.1)), Sample(EDGES)]),
    OpCase("frac", [Sample(X(3, 4)), Sample(EDGES)]),
    *(OpCase(name, [PAIR, Sample(COLUMN, EDGES)]) for name in ("hypot", "fmax", "fmin")),
    OpCase("copysign", [PAIR, Sample(EDGES, COLUMN), Sample(X(3), -0.0)]),
    OpCase(
        "ldexp",
        [Sample(X(3, 4), X(3, 4, dtype="int32")), Sample(X(3), X(3))],
        dtypes=FLOATS,
        sized=False,
    ),
    *(
        OpCase(
            name,
            [Sample(X(3, 4, low=-50, high=50), X(4, low=-9, high=9))],
            dtypes=INTEGERS[:3],
            order=0,
            sized=False,
            bad=[Bad(PAIR, TypeError, f"{name}: expected integers")],
        )
        for name in ("gcd", "lcm")
    ),
]
