from math import nan

from tests.ops.harness import Bad, OpCase, Sample, X

CASES = [
    OpCase(
        "erfinv",
        [
            Sample(X(3, 4, low=-0.9, high=0.9)),
            Sample(X(values=[-0.9999, 1e-9, 0.999])),
            Sample(X(values=[0.0, 1, -1, 1e-30, 2.5, nan], grad=False)),
        ],
        bad=[Bad(Sample([0.5]), TypeError, "erfinv: expected a tensor")],
    ),
]
