"""Run the samples of PyTorch's own table of operators, OpInfo, in both libraries.

    python -m tests.ops.opinfo [--samples N] [--captured N] [NAME ...]

A name may be a pattern, such as 'linalg.*'. Values and gradients are compared in float32, eagerly
and captured. An operator passes if each sample does that PyTorch itself accepts.
"""

import argparse
import collections
import fnmatch
import functools
import re
import sys
import traceback
import types
import warnings

import numpy as np
import torch

import treadle as td

#: The operators that do not pass, each with the reason.
LEFT_OUT = {
    "max_pool2d_with_indices_backward": "a kernel behind torch.ops, not a public function",
    "native_dropout_backward": "a kernel behind torch.ops, not a public function",
    "slice": "a kernel behind torch.ops; `x[a:b]` is the public form",
    "narrow": "a start that is a tensor gives a view at a place that a recording cannot know",
    "tensor_split": "cuts in a tensor give views of sizes that a recording cannot know",
    "nn.functional.batch_norm": "one sample is an empty vector, which has no channels",
    "chalf": "there is no complex32",
    "hash_tensor": "its hash is PyTorch's own, and may change",
    "as_strided.partial_views": "a recording refuses to reach outside an argument that is a view",
}
#: Their results have a sign or a basis that is free. Each sample says what is unique in them.
UP_TO_SIGN = ("svd", "linalg.svd", "linalg.eig", "linalg.eigh")
#: PyTorch's gradient is not the true one, so tests/ops/test_strides.py checks it by differences.
VALUES_ONLY = ("as_strided_scatter",)
#: Their results hold whatever was in the memory.
UNSET = ("empty*", "new_empty*", "resize_*")

RTOL, ATOL = 1e-4, 1e-5
#: What comes of a sample that PyTorch itself refuses.
SKIPPED = object()


class MismatchError(AssertionError):
    """Treadle gave a result, and it is not PyTorch's."""


def is_among(name, patterns):
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


@functools.cache
def operators():
    """The public operators that take float32 on a CPU, but for sparse and masked ones."""
    from torch.testing._internal.common_methods_invocations import op_db

    others = ("_*", "torch.ops.*", "jiterator*", "masked.*", "*sparse*")
    found = [op for op in op_db if torch.float32 in op.supported_dtypes("cpu")]
    return {op.full_name: op for op in found if not is_among(op.name, others)}


# The same call in either library.


def _in(library, function):
    """A function of the table's own, which then finds `library` under the name `torch`."""
    code = getattr(function, "__code__", None)
    if code is None or "testing" not in code.co_filename:
        return function
    scope = {name: x for name, x in function.__globals__.items() if name in code.co_names} | {
        "torch": library,
        "wrapper_set_seed": lambda call, *args, **kwargs: call(*args, **kwargs),
    }
    return types.FunctionType(code, scope, None, function.__defaults__, function.__closure__)


def function_of(op, library):
    function = _in(library, op.op)
    if library is torch or function is not op.op:
        return function
    path = op.name.split(".")
    is_method = isinstance(getattr(torch, path[0], torch.long), torch.dtype)
    return functools.reduce(getattr, path, td.Tensor if is_method else td)


def _memory(x):
    x = x.detach().resolve_conj().resolve_neg()
    return x.as_strided((x.untyped_storage().nbytes() // x.element_size(),), (1,), 0)


def _leaf_on(memory, like):
    leaf = memory.as_strided(like.shape, like.stride(), like.storage_offset()).detach()
    return leaf.requires_grad_(like.requires_grad)


def to_treadle(x):
    if isinstance(x, torch.Tensor):
        memory = td.tensor(_array(_memory(x)), dtype=to_treadle(x.dtype))
        if x.is_contiguous() and x.numel() == len(memory):
            return td.tensor(_array(x), dtype=memory.dtype, requires_grad=x.requires_grad)
        return _leaf_on(memory, x)
    if isinstance(x, torch.dtype | torch.memory_format | torch.layout):
        return getattr(td, str(x).removeprefix("torch."))
    if isinstance(x, torch.nn.Module):
        return getattr(td.nn, type(x).__name__)()
    return str(x) if isinstance(x, torch.device) else x


def fresh(x, dtype=torch.float32):
    """A leaf with the same values and strides, since some operators write to their operands."""
    if not isinstance(x, torch.Tensor):
        return x
    return _leaf_on(_memory(x).to(dtype if x.dtype is torch.float32 else x.dtype, copy=True), x)


def _is_tensor(x):
    return hasattr(x, "requires_grad") and not isinstance(x, type)


def flat(tree):
    if isinstance(tree, dict):
        tree = list(tree.values())
    return [x for part in tree for x in flat(part)] if isinstance(tree, tuple | list) else [tree]


def mapped(function, tree):
    if isinstance(tree, dict):
        return {key: mapped(function, x) for key, x in tree.items()}
    if isinstance(tree, tuple | list):
        return (list if isinstance(tree, list) else tuple)([mapped(function, x) for x in tree])
    return function(tree)


def _direction(library, y, position):
    """Fixed weights for the elements of a result, that differ from each other."""
    steps = library.arange(y.numel(), dtype=library.float64).reshape(y.shape)
    weights = (steps * 1.7 + position + 0.4).cos()
    return (weights + 1j * steps.sin() if "complex" in str(y.dtype) else weights).to(y.dtype)


def through_log_softmax(loss, scores, *args, **kwargs):
    """PyTorch's gradient of the CTC loss is the true one only behind a `log_softmax`."""
    return loss(scores.log_softmax(-1), *args, **kwargs)


def _caller(library, op, sample):
    """`results` for this sample. Treadle's refers to nothing of PyTorch's, so it captures."""
    function, process = function_of(op, library), _in(library, sample.output_process_fn_grad)
    if op.name == "nn.functional.ctc_loss":
        function = functools.partial(through_log_softmax, function)
    return functools.partial(results, library, function, process, op.name in UP_TO_SIGN)


def gradients(library, outputs, leaves):
    """Those of a fixed weighted sum of the outputs, with zeros for the leaves that none reaches."""
    pairs = [(y, _direction(library, y, i)) for i, y in enumerate(outputs) if y.requires_grad]
    grads = [None] * len(leaves)
    if pairs and leaves:
        outputs, seeds = zip(*pairs, strict=True)
        grads = library.autograd.grad(outputs, leaves, seeds, allow_unused=True)
    return [library.zeros_like(x) if g is None else g for x, g in zip(leaves, grads, strict=True)]


def results(library, function, process, up_to_sign, arguments, differentiated=None):
    """The results of a call, then the gradients of its operands; and which results have any."""
    args, kwargs = arguments
    result = function(*args, **kwargs)
    unique = flat(process(result))
    found = unique if up_to_sign else flat(result)
    if differentiated is None:
        differentiated = [i for i, y in enumerate(unique) if _is_tensor(y) and y.requires_grad]
    leaves = [x for x in flat(arguments) if _is_tensor(x) and x.requires_grad]
    if not (differentiated and leaves):
        return found, differentiated
    return found + gradients(library, [unique[i] for i in differentiated], leaves), differentiated


def _captured(call, arguments, differentiated):
    blank = mapped(lambda x: td.Tensor if _is_tensor(x) else x, arguments)

    def program(*tensors):
        given = iter(tensors)
        filled = mapped(lambda x: next(given) if x is td.Tensor else x, blank)
        found, _ = call(filled, differentiated)
        return [y.detach() if _is_tensor(y) else y for y in found]

    return td.capture(program)(*filter(_is_tensor, flat(arguments)))


# Comparing.


def _array(x):
    if not _is_tensor(x):
        return np.asarray(x)
    x = x.to_dense() if x.is_sparse else x
    return (x.float() if "bfloat16" in str(x.dtype) else x).numpy(force=True)


def _kind(x):
    return (tuple(x.shape), str(x.dtype).split(".")[1]) if _is_tensor(x) else type(x)


def _is_close(got, expected, slack=0):
    if expected.dtype.kind not in "fc":
        return np.array_equal(got, expected)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    return np.allclose(got, expected, RTOL, ATOL * float(scale) + slack, equal_nan=True)


def compare(got, expected, exact):
    """`exact()` gives the results in float64, or is None where values cannot be compared.

    Where float32 cannot meet the tolerance, Treadle may be four times as far off as PyTorch is.
    """
    if (ours := list(map(_kind, got))) != (theirs := list(map(_kind, expected))):
        raise MismatchError(f"got {ours}, expected {theirs}")
    for i, (x, y) in enumerate(zip(map(_array, got), map(_array, expected), strict=True)):
        if exact is None or _is_close(x, y):
            continue
        if y.dtype.kind in "fc" and (precise := exact()) is not None:
            true = _array(precise[i])
            errors = np.abs(y - true)
            if _is_close(x, true, 4 * errors[np.isfinite(errors)].max(initial=0)):
                continue
        at = np.unravel_index(np.argmin(np.isclose(x, y, RTOL, ATOL, equal_nan=True)), x.shape)
        place = [int(position) for position in at]
        raise MismatchError(f"result {i} of {len(got)} at {place} is {x[at]}, expected {y[at]}")


def check_sample(op, sample, captured):
    given = ((sample.input, *sample.args), sample.kwargs)

    def from_pytorch(dtype):
        try:
            return _caller(torch, op, sample)(mapped(lambda x: fresh(x, dtype), given))
        except (RuntimeError, TypeError, ValueError, IndexError):
            return None, None

    state = torch.get_rng_state()
    expected, differentiated = from_pytorch(torch.float32)
    if expected is None:
        return SKIPPED
    is_fixed = torch.equal(state, torch.get_rng_state()) and not is_among(op.name, UNSET)
    exact = (lambda: from_pytorch(torch.float64)[0]) if is_fixed else None
    call = _caller(td, op, sample)
    compare(call(mapped(to_treadle, given), differentiated)[0], expected, exact)
    if captured and any(map(_is_tensor, expected)):
        compare(_captured(call, mapped(to_treadle, given), differentiated), expected, exact)
    return None


def _spread(items, count):
    """`count` of the `items`, from the middles of equal stretches."""
    count = min(count, len(items))
    return [items[(2 * i + 1) * len(items) // (2 * count)] for i in range(count)]


def check(op, samples, captured, verbose=False, run=check_sample):
    """The verdict, and an example of a failure."""
    failures, skipped = {}, 0
    with warnings.catch_warnings(action="ignore"):
        torch.manual_seed(0)
        has_gradients = op.supports_autograd and op.name not in VALUES_ONLY
        found = op.sample_inputs("cpu", torch.float32, requires_grad=has_gradients)
        chosen = _spread(list(found), samples)
        also_captured = set(map(id, _spread(chosen, captured)))
        for sample in chosen:
            try:
                skipped += run(op, sample, id(sample) in also_captured) is SKIPPED
            except Exception as error:
                if (verdict := _verdict(error)) not in failures:
                    problem = f"{type(error).__name__}: {error}".splitlines()[0]
                    failures[verdict] = f"{problem[:200]}\n    {sample.summary()[:300]}"
                    if verbose:
                        traceback.print_exc()
                if verdict == "missing":
                    break
    if skipped == len(chosen):
        return "untested", "PyTorch refuses every sample"
    worst = (x for x in ("wrong", "missing", "refuses", "eager only") if x in failures)
    return (verdict := next(worst, "pass")), failures.get(verdict, "")


def _verdict(error):
    if isinstance(error, MismatchError):
        return "wrong"
    if isinstance(error, AttributeError) and re.search("Treadle lacks|type object", str(error)):
        return "missing"
    return "eager only" if isinstance(error, td.CaptureError) else "refuses"


def main(table=operators, run=check_sample, left_out=LEFT_OUT, usage=__doc__):
    parser = argparse.ArgumentParser(description=usage)
    parser.add_argument("names", nargs="*", help="operators or patterns; all by default")
    parser.add_argument("--samples", type=int, default=sys.maxsize, help="the most for each")
    parser.add_argument("--captured", type=int, default=3, help="how many of those to capture too")
    parser.add_argument("--skip", nargs="*", default=[], help="operators or patterns not to run")
    parser.add_argument("-v", "--verbose", action="store_true", help="print tracebacks")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    tally = collections.defaultdict(list)
    for name, op in table().items():
        names = (name, op.name)
        if not any(is_among(x, arguments.names or ["*"]) for x in names):
            continue
        if any(is_among(x, arguments.skip) for x in names):
            continue
        verdict, example = check(op, arguments.samples, arguments.captured, arguments.verbose, run)
        tally[verdict].append(name)
        if verdict not in ("pass", "missing"):
            print(f"{name}: {verdict}: {left_out.get(name, example)}", flush=True)
    passed = tally.pop("pass", [])
    for verdict, names in tally.items():
        print(f"{verdict} ({len(names)}): {' '.join(names)}")
    failed = [name for names in tally.values() for name in names]
    total = len(passed) + len(failed)
    if not total:
        parser.error(f"no operator is named {arguments.names}")
    print(f"{len(passed)} of {total} pass ({len(passed) / total:.1%})")
    sys.exit(any(name not in left_out for name in failed))


if __name__ == "__main__":
    main()
