"""Compare tensors in tests."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle.core.missing import lacking
from treadle.core.tensor import Tensor
from treadle.ir import dtypes
from treadle.ops.creation import tensor

#: (rtol, atol). Other dtypes must be equal.
_TOLERANCES = {
    dtypes.float16: (1e-3, 1e-5),
    dtypes.bfloat16: (1.6e-2, 1e-5),
    dtypes.float32: (1.3e-6, 1e-5),
    dtypes.float64: (1e-7, 1e-7),
}


def assert_close(
    actual: Any,
    expected: Any,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    check_device: bool = True,
    check_dtype: bool = True,
    msg: str | Callable[[str], str] | None = None,
) -> None:
    """Raise `AssertionError` unless `|actual - expected| <= atol + rtol * |expected|` throughout.

    Both may be tensors, arrays, numbers or None, or sequences or mappings of them. The default
    tolerances follow the dtype.
    """
    if (rtol is None) != (atol is None):
        raise ValueError("assert_close: expected both rtol and atol, or neither.")

    def fail(problem: str, path: str) -> None:
        text = f"{problem}\nThe failure is at {path}." if path else problem
        raise AssertionError(text if msg is None else msg if isinstance(msg, str) else msg(text))

    def compare(x: Any, y: Any, path: str) -> None:
        if isinstance(x, Mapping) and isinstance(y, Mapping):
            if x.keys() != y.keys():
                fail(f"The keys differ: {list(x)} and {list(y)}.", path)
            for key in x:
                compare(x[key], y[key], f"{path}[{key!r}]")
        elif _is_sequence(x) and _is_sequence(y):
            if len(x) != len(y):
                fail(f"The lengths differ: {len(x)} and {len(y)}.", path)
            for i, pair in enumerate(zip(x, y, strict=True)):
                compare(*pair, f"{path}[{i}]")
        elif x is None or y is None:
            if x is not y:
                fail(f"Only one is None: {x!r} and {y!r}.", path)
        else:
            x, y = _as_tensor(x), _as_tensor(y)
            names = ["shape"] + ["dtype"] * check_dtype + ["device"] * check_device
            for name in names:
                if getattr(x, name) != getattr(y, name):
                    fail(f"The {name}s differ: {getattr(x, name)} and {getattr(y, name)}.", path)
            if problem := _mismatch(x, y, rtol, atol, equal_nan):
                fail(problem, path)

    compare(actual, expected, "")


def _is_sequence(x: Any) -> bool:
    return isinstance(x, Sequence) and not isinstance(x, str)


def _as_tensor(x: Any) -> Tensor:
    if isinstance(x, Tensor):
        return x
    return tensor(x, dtype=type(x) if type(x) in (float, complex) else None)


def _mismatch(x: Tensor, y: Tensor, rtol: Any, atol: Any, equal_nan: bool) -> str | None:
    if rtol is None:
        rtol, atol = max(_TOLERANCES.get(v.dtype.to_real(), (0.0, 0.0)) for v in (x, y))
    x, y = x.detach().cpu(), y.detach().cpu()
    wide = dtypes.complex128 if x.dtype.is_complex or y.dtype.is_complex else dtypes.float64
    got, wanted = x.to(wide), y.to(wide)
    close = got.isclose(wanted, rtol, atol, equal_nan)
    if not (rtol or atol or x.dtype.is_inexact or y.dtype.is_inexact):
        close = x == y  # float64 cannot tell large integers apart
    if close.all():
        return None
    worst = int((got - wanted).abs().masked_fill(close, -1).argmax())
    index = tuple(map(int, np.unravel_index(int(worst), x.shape)))
    return (
        f"{(~close).sum().item()} of {close.numel()} elements are not close (rtol={rtol}, "
        f"atol={atol}). The worst is at index {index}: got {x.numpy()[index]}, expected "
        f"{y.numpy()[index]}."
    )


if not TYPE_CHECKING:
    __getattr__ = lacking(__name__)
