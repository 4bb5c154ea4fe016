"""How tensors print."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle.backends.cpu import CPU
from treadle.core.mode import mode
from treadle.core.tensor import Tensor
from treadle.ir import dtypes
from treadle.ir.types import Array, TensorType
from treadle.ops.conversion import converted
from treadle.ops.declaration import function, method
from treadle.ops.joining import cat
from treadle.ops.promotion import get_default_dtype

_PREFIX = "tensor("


@dataclasses.dataclass(frozen=True)
class _Options:
    precision: int = 4
    threshold: float = 1000
    edgeitems: int = 3
    linewidth: int = 80
    sci_mode: bool | None = None


_PROFILES = {
    "default": _Options(),
    "short": _Options(precision=2, edgeitems=2),
    "full": _Options(threshold=sys.maxsize),
}
_options = _Options()


@function
def set_printoptions(
    precision: int | None = None,
    threshold: float | None = None,
    edgeitems: int | None = None,
    linewidth: int | None = None,
    profile: str | None = None,
    sci_mode: bool | None = None,
) -> None:
    """A tensor of more than `threshold` elements shows `edgeitems` at each end of a dimension."""
    global _options
    if profile is not None and profile not in _PROFILES:
        raise ValueError(f"set_printoptions: expected one of {list(_PROFILES)}, got {profile!r}.")
    given: dict[str, Any] = {
        "precision": precision,
        "threshold": threshold,
        "edgeitems": edgeitems,
        "linewidth": linewidth,
    }
    changes = {name: value for name, value in given.items() if value is not None}
    if any(value < 0 for value in changes.values()):
        raise ValueError(f"set_printoptions: options cannot be negative, but got {changes}.")
    start = _options if profile is None else _PROFILES[profile]
    _options = dataclasses.replace(start, sci_mode=sci_mode, **changes)


def _abridged(x: Tensor) -> Tensor:
    """The ends of each long dimension, around one element that stands for the rest."""
    edge = _options.edgeitems
    for dim, size in enumerate(x._shape):
        if size > 2 * edge + 1:
            x = cat([x.narrow(dim, 0, edge), x.narrow(dim, size - edge - 1, edge + 1)], dim)
    return x


def _ends(array: Array) -> Array:
    edge = _options.edgeitems
    kept = (np.r_[:edge, n - edge : n] if n > 2 * edge else np.arange(n) for n in array.shape)
    return array[np.ix_(*kept)]


def _float_format(values: Array) -> Callable[[float], str]:
    """One notation for all of `values`: whole, fixed or scientific."""
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    whole = bool((sizes == np.ceil(sizes)).all())
    scientific = _options.sci_mode
    if scientific is None and sizes.size:
        low, high = float(sizes.min()), float(sizes.max())
        scientific = high > 1000 * low or high > 1e8 or low < 1e-4
    spec = (
        f".{_options.precision}e" if scientific else "#.0f" if whole else f".{_options.precision}f"
    )
    return lambda value: format(value, spec)


def _complex_format(values: Array) -> Callable[[complex], str]:
    real, imag = _float_format(values.real), _float_format(values.imag)
    return lambda z: f"{real(z.real)}+{imag(z.imag)}j".replace("+-", "-")


_FORMATS: dict[str, Callable[[Array], Any]] = {"float": _float_format, "complex": _complex_format}


def _body(x: Tensor) -> str:
    is_long = bool(x._shape) and x.numel() > _options.threshold
    x = _abridged(x._alias()) if is_long else x._alias()
    array = converted(x, x.dtype.compute, CPU)._values("Printing")
    shown = _ends(array) if is_long else array
    text = _FORMATS[x.dtype.kind](shown) if x.dtype.is_inexact else str
    width = max((len(text(value)) for value in shown.ravel().tolist()), default=0)
    formatter: Any = {"all": lambda value: text(value.item()).rjust(width)}
    body = np.array2string(
        array,
        max_line_width=_options.linewidth + 1,
        separator=", ",
        prefix=_PREFIX,
        formatter=formatter,
        threshold=0 if is_long else sys.maxsize,
        edgeitems=_options.edgeitems,
    )
    return _PREFIX + body.replace(", ...", ",  ...")


def _with_notes(text: str, notes: list[str]) -> str:
    """Each note goes on the last line if it fits there."""
    for note in notes:
        line = text.rpartition("\n")[2]
        fits = len(f"{line}, {note})") <= _options.linewidth
        text += f", {note}" if fits else f",\n{' ' * len(_PREFIX)}{note}"
    return f"{text})"


@method
def __repr__(self: Tensor) -> str:
    if self._array is None or mode.trace is not None:
        return f"tensor(<recorded {TensorType(self._shape, self.dtype)}>)"
    notes, is_empty = [], 0 in self._shape
    if self._storage.backend is not CPU:
        notes.append(f"device='{self.device}'")
    if is_empty and len(self._shape) > 1:
        notes.append(f"size={self._shape}")
    plain_to_see = () if is_empty else (dtypes.int64, dtypes.bool_)
    if self.dtype not in (get_default_dtype(), get_default_dtype().to_complex(), *plain_to_see):
        notes.append(f"dtype={self.dtype}")
    if self.requires_grad:
        notes.append("requires_grad=True" if self.is_leaf else f"grad_fn={self.grad_fn}")
    return _with_notes(_body(self), notes)


@method
def __format__(self: Tensor, spec: str) -> str:
    if self._shape:
        return object.__format__(self, spec)
    return format(self._values("Formatting").item(), spec)
