"""The records of operations and the random programs under `vmap` and `jvp`, beside PyTorch.

    python -m tests.transforms.tables records [PATTERN ...]
    python -m tests.transforms.tables programs FIRST_SEED COUNT

prints each on which they disagree. The tests run all records and a few programs. PyTorch is itself
wrong on some programs: the tangent of its `x % 3` shares the memory of that of `x`.
"""

import contextlib
import fnmatch
import sys
import traceback
import warnings

import numpy as np
import torch

import treadle as td
from tests.ops.harness import Call, X, all_cases, assert_same, dtype_name, run_compiled
from tests.ops.programs import Program
from treadle.core.mode import using
from treadle.core.tensor import wrap
from treadle.core.trace import Trace
from treadle.ir.batching import NoBatchingRuleError
from treadle.ir.interpreter import interpret

SIZE = 3
#: Here PyTorch's forward rule is not the transpose of its backward rule, which Treadle's always is.
BY_THE_BACKWARD_RULE = {
    "linalg.cholesky": "a tangent that is not symmetric",
    "linalg.eigh": "a tangent that is not symmetric",
    "logsumexp": "NaN for no elements",
    "median:all": "NaN for a median that is NaN",
    "nn.functional.embedding": "a tangent for the row of padding_idx",
    "scatter_reduce:prod": "zeros",
}
#: Neither library maps counts of repeats.
WITHOUT_A_RULE = {"repeat_interleave"}


def run_interpreted(program):
    """As `run_compiled`, by the references of the primitives, which takes a tenth of the time."""
    trace = Trace("the test")
    with using(trace=trace):
        outputs = program()
        graph = trace.finish(outputs)
    graph.validate()
    arrays = interpret(np, graph, [storage.array for storage in trace.inputs])
    return [wrap(array, x._storage.backend) for array, x in zip(arrays, outputs, strict=True)]


def _direction(library, x):
    steps = library.arange(x.numel()) * 7 % 5 - 1.5
    return (steps / 2).reshape(x.shape).to(x.dtype)


def _with_gradients(library, outputs, inputs):
    inputs = [x for x in inputs if x.requires_grad]
    terms = [(y * _direction(library, y)).sum().real for y in outputs if y.requires_grad]
    if not (terms and inputs):
        return [*outputs, *map(library.zeros_like, inputs)]
    return [*outputs, *library.autograd.grad(sum(terms), inputs, materialize_grads=True)]


def _real(library, tensors):
    is_torch = library is torch
    resolved = (x.resolve_conj() if is_torch else x for x in tensors)
    return [library.view_as_real(x) if x.is_complex() else x for x in resolved]


def check_vmap(functions, inputs, in_dims, run, note, like=None):
    """`functions` and `inputs` are by library. Treadle's `vmap` must be PyTorch's loop."""
    pairs = list(zip(inputs[torch], in_dims, strict=True))
    samples = [[x if dim is None else x[i] for x, dim in pairs] for i in range(SIZE)]
    stacks = map(torch.stack, zip(*(functions[torch](*xs) for xs in samples), strict=True))
    expected = _with_gradients(torch, list(stacks), inputs[torch])

    def program():
        outputs = td.vmap(functions[td], tuple(in_dims))(*inputs[td])
        return _with_gradients(td, outputs, inputs[td])

    got = run(program)
    assert_same(
        _real(td, got), _real(torch, expected), f"vmap {in_dims} {note}", like=like, summed=True
    )


def _by_rows(function, primals, tangents):
    """`jvp` from PyTorch's backward passes."""
    values = function(*primals)
    if not all(y.numel() for y in values[:-1]) or not all(x.numel() for x in primals):
        return values, [*map(torch.zeros_like, values[:-1]), tangents[0]]
    rows = torch.autograd.functional.jacobian(function, primals)
    products = [
        sum(
            (block * v).reshape(*y.shape, v.numel()).sum(-1)
            for block, v in zip(row, tangents, strict=True)
        )
        for y, row in zip(values, rows, strict=True)
    ]
    return values, products


def check_jvp(functions, inputs, run, note, like=None, oracle=torch.func.jvp):
    def pushed(library, jvp):
        xs = inputs[library]
        chosen = [i for i, x in enumerate(xs) if x.requires_grad]

        def function(*variables):
            given = dict(zip(chosen, variables, strict=True))
            outputs = functions[library](*[given.get(i, x.detach()) for i, x in enumerate(xs)])
            return (
                *(y for y in _real(library, outputs) if y.is_floating_point()),
                variables[0] * 1,
            )

        primals = tuple(xs[i].detach() for i in chosen)
        values, tangents = jvp(function, primals, tuple(_direction(library, x) for x in primals))
        # PyTorch's tangents do not always have the dtype of their values.
        return [*values, *(t.to(y.dtype) for t, y in zip(tangents, values, strict=True))]

    if any(x.requires_grad for x in inputs[torch]):
        try:
            expected = pushed(torch, oracle)
        except (NotImplementedError, RuntimeError):  # it has no forward rule
            expected = pushed(torch, _by_rows)
        got = run(lambda: pushed(td, td.func.jvp))
        assert_same(got, expected, f"jvp {note}", like=like, summed=True)


def _as_function(call):
    def function(*tensors):
        given = {id(old): new for old, new in zip(call.tensors, tensors, strict=True)}
        sample = call.sample.map(call.library.Tensor, lambda x: given[id(x)].clone())
        result = call.function(*sample.args, **sample.kwargs)
        results = result if isinstance(result, tuple | list) else [result]
        return [y for y in results if isinstance(y, call.library.Tensor)]

    return function


def check_record(case, run=run_compiled):
    """Each sample with all of its tensors mapped, and the first with each one alone."""
    dtype = "float64" if "float64" in case.dtypes else case.dtypes[0]
    run = run if case.compiles else lambda program: program()
    for sample in case.samples:
        calls = {T: Call(case, sample, T, dtype, grad=case.order > 0) for T in (torch, td)}
        functions = {T: _as_function(call) for T, call in calls.items()}
        count = len(calls[td].tensors)
        if not count:
            continue
        oracle = _by_rows if case.name in BY_THE_BACKWARD_RULE else torch.func.jvp
        tensors = {T: call.tensors for T, call in calls.items()}
        check_jvp(functions, tensors, run, sample, oracle=oracle)
        alone = range(count) if sample is case.samples[0] and count > 1 else ()
        for in_dims in [
            [0] * count,
            *([0 if i == j else None for j in range(count)] for i in alone),
        ]:
            inputs = {T: _batch(case, sample, T, dtype, in_dims) for T in calls}
            if case.compiles:
                with contextlib.suppress(*[NoBatchingRuleError] * (case.name in WITHOUT_A_RULE)):
                    check_vmap(functions, inputs, in_dims, run, sample)


def _batch(case, sample, library, dtype, in_dims):
    call = Call(case, sample, library, dtype, grad=case.order > 0)
    specs = []
    sample.map(X, specs.append)
    return [
        library.stack([call.make(spec, dtype_name(x)) for _ in range(SIZE)]).requires_grad_(
            x.requires_grad
        )
        if dim == 0
        else x
        for spec, x, dim in zip(specs, call.tensors, in_dims, strict=True)
    ]


def check_program(seed, run=run_compiled):
    program = Program(seed)
    names = list(program.inputs)
    functions = {
        T: lambda *xs, T=T: program.results(T, dict(zip(names, xs, strict=True)), False)
        for T in (torch, td)
    }
    try:
        program.results(torch, program._leaves(torch), True)
        tracked = True
    except RuntimeError:  # it wrote to something that a gradient needs
        tracked = False
    like = (
        "float32" if "float32" in map(dtype_name, map(program.scope.get, program.owners)) else None
    )
    inputs = {T: list(program._leaves(T).values()) for T in functions}
    check_jvp(functions, inputs, run, f"of\n{program}", like)

    in_dims = [0, *(program.random.choice((0, None)) for _ in names[1:])]
    arrays = [
        x if dim is None else np.stack([x, np.flip(x), np.roll(x, 1)])
        for x, dim in zip(program.inputs.values(), in_dims, strict=True)
    ]
    inputs = {
        T: [T.tensor(x, requires_grad=tracked and x.dtype.kind == "f") for x in arrays]
        for T in functions
    }
    check_vmap(functions, inputs, in_dims, run, f"of\n{program}", like)


def main(kind, *arguments):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    if kind == "records":
        pattern = arguments or ["*"]
        named = (c for c in all_cases() if any(fnmatch.fnmatch(c.name, p) for p in pattern))
        jobs = [
            (case.name, lambda case=case: check_record(case, run_interpreted)) for case in named
        ]
    else:
        first, count = map(int, arguments)
        jobs = [
            (seed, lambda seed=seed: check_program(seed)) for seed in range(first, first + count)
        ]
    failed = 0
    for name, job in jobs:
        try:
            job()
        except Exception:
            failed += 1
            print(f"{name}: {traceback.format_exc(-1)[:900]}", flush=True)
    print(f"{failed} of {len(jobs)} failed.")
    return failed > 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
