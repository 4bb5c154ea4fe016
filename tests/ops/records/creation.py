from tests.ops.harness import Bad, DType, OpCase, Sample, X

M = X(3, 4)


def factory(name, samples, sized, bad=()):
    return OpCase(name, samples, dtypes=("float32",), order=0, sized=sized, empty=False, bad=bad)


CASES = [
    *(
        factory(
            name,
            [Sample(2, 3), Sample(()), Sample([0, 2]), Sample(size=(2,), dtype=bool)],
            lambda n: Sample(n, n),
            [
                Bad(Sample(2, -1), RuntimeError, "cannot be negative"),
                Bad(Sample(2.0), TypeError, "expected an integer, but got 2.0"),
                Bad(Sample(2, dtype="float32"), TypeError, "expected a dtype"),
            ],
        )
        for name in ("zeros", "ones")
    ),
    factory(
        "full",
        [Sample((2, 3), 1.5), Sample([2], 7), Sample((), True), Sample((2,), 2.7, dtype=int)],
        lambda n: Sample((n, n), 1.5),
        [Bad(Sample((2,), 300, dtype=DType("uint8")), RuntimeError, "without overflow")],
    ),
    factory(
        "arange",
        [Sample(5), Sample(7, 1, -2), Sample(0, 1, 0.1), Sample(3, dtype=float), Sample(2, 2)],
        lambda n: Sample(n * n),
        [Bad(Sample(0, 5, step), RuntimeError, "do not lead from 0 to 5") for step in (0, -1)],
    ),
    factory(
        "linspace",
        [Sample(-1, 2, 7), Sample(1, 2, 1), Sample(1, 2, 0), Sample(0, 9, 4, dtype=int)],
        lambda n: Sample(0, 1, n * n),
        [Bad(Sample(X(3), 1, 3), RuntimeError, "single values")],
    ),
    factory("eye", [Sample(3), Sample(2, 4, dtype=DType("int32"))], lambda n: Sample(n)),
    factory(
        "tensor",
        [
            Sample([[1, 2.5], [True, 4]]),
            Sample(3),
            Sample(2.5),
            Sample([True, False]),
            Sample([[], []]),
            Sample(range(3), dtype=DType("bfloat16")),
            Sample([X(), 2.0]),
        ],
        lambda n: Sample([[0.5] * n] * n),
        [
            Bad(Sample([[1, 2], [3]]), ValueError, "rectangular"),
            Bad(Sample(["1"]), TypeError, "expected numbers, but got str"),
            Bad(Sample(None), TypeError, "NoneType"),
            Bad(Sample([1], requires_grad=True), RuntimeError, "Only floating"),
        ],
    ),
    *(
        OpCase(f"{name}_like", [Sample(M), Sample(M, dtype=DType("int8"))], order=0)
        for name in ("zeros", "ones")
    ),
    OpCase("full_like", [Sample(M, 2.5)], order=0),
    *(OpCase(f"new_{name}", [Sample(M, 2, 3)], order=0, sized=False) for name in ("zeros", "ones")),
    OpCase("new_full", [Sample(M, (2,), 3)], order=0, sized=False),
    OpCase("new_tensor", [Sample(M, [1, 0])], order=0, sized=False),
    OpCase(
        "copy_",
        [Sample(M, M), Sample(M, X(4, dtype="int32")), Sample(M, X())],
        call=lambda library, x, y: x.clone().copy_(y),
        bad=[Bad(Sample(X(4), M), RuntimeError, r"\[3, 4\] does not stretch to \[4\]")],
    ),
    OpCase("fill_", [Sample(M, 2), Sample(M, X())], call=lambda _, x, v: x.clone().fill_(v)),
    OpCase("zero_", [Sample(M)], call=lambda library, x: x.clone().zero_()),
]
