"""Discrete Fourier transforms. 16-bit floats are transformed in float32.

`n` or `s` cuts the signal to that size or pads it with zeros. `norm` says which direction divides
by the size: "backward", which is the default, or "forward"; with "ortho" both divide by its root.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from treadle.core.dispatch import apply
from treadle.core.missing import lacking as _lacking
from treadle.core.mode import mode
from treadle.core.tensor import Tensor
from treadle.fft import primitives
from treadle.ir.dtypes import int64
from treadle.ir.lengths import smaller
from treadle.ir.primitives.views import embed, subscript
from treadle.ir.spans import whole
from treadle.ir.types import DTypeError, Shape, ShapeError
from treadle.ops.arguments import DeviceLike, Dims, DTypeLike, as_axis, as_dtype, as_ints
from treadle.ops.creation import arange
from treadle.ops.declaration import function, named
from treadle.ops.promotion import get_default_dtype, to_dtype, to_floating, widened

__all__ = [
    *("fft", "fft2", "fftn", "ifft", "ifft2", "ifftn"),
    *("rfft", "rfft2", "rfftn", "irfft", "irfft2", "irfftn"),
    *("hfft", "hfft2", "hfftn", "ihfft", "ihfft2", "ihfftn"),
    *("fftfreq", "rfftfreq", "fftshift", "ifftshift"),
]


def _plan(
    name: str, shape: Shape, given: Shape | None, dims: Shape | None, to_real: bool
) -> tuple[Shape, Shape, int]:
    """The axes, the shape that the operand is cut or padded to, and the last signal's size."""
    rank = len(shape)
    if dims is None:
        dims = tuple(range(-(rank if given is None else len(given)), 0))
    axes = tuple([as_axis(name, dim, rank) for dim in dims])
    if len(set(axes)) < len(axes) or len(axes) > rank or len(given or axes) != len(axes):
        raise ShapeError(
            f"{name}: cannot transform dimensions {list(axes)} of shape {list(shape)}"
            f"{'' if given is None else f' to sizes {list(given)}'}."
        )
    found = [shape[axis] for axis in axes]
    if to_real and axes:
        found[-1] = 2 * (found[-1] - 1)
    if given:
        found = [usual if size == -1 else size for size, usual in zip(given, found, strict=True)]
    if min(found, default=1) < 1:
        raise ShapeError(f"{name}: expected at least one point, but got sizes {found}.")
    wanted = list(shape)
    for axis, size in zip(axes, found, strict=True):
        wanted[axis] = size // 2 + 1 if to_real and axis == axes[-1] else size
    return axes, tuple(wanted), found[-1] if found else 0


_remembered_plan = functools.lru_cache(256)(_plan)


def _resized(x: Tensor, wanted: Shape) -> Tensor:
    if wanted == x._shape:
        return x
    kept = tuple(map(smaller, wanted, x._shape))
    key = tuple(map(whole, kept))
    x = x if kept == x._shape else subscript(x, key=key)
    return x if kept == wanted else embed(x, shape=wanted, key=key)


def _transform(kind: str, name: str, x: Tensor, sizes: Any, dims: Any, norm: str | None) -> Tensor:
    if (norm := "backward" if norm is None else norm) not in primitives.OPPOSITE:
        raise RuntimeError(
            f"{name}: expected norm 'backward', 'forward' or 'ortho', but got {norm!r}."
        )
    x = widened(to_floating(x))
    sizes = None if sizes is None else as_ints(name, (sizes,))
    dims = None if dims is None else as_ints(name, (dims,))
    plan = _remembered_plan if mode.trace is None else _plan  # traced sizes may be symbols
    axes, shape, size = plan(name, x._shape, sizes, dims, kind in ("irfft", "hfft"))
    x = _resized(x, shape)
    if kind in ("fft", "ifft"):
        if not axes:
            return x.to(x.dtype.to_complex(), copy=True)
        return apply(
            primitives.whole, (x,), {"axes": axes, "norm": norm, "inverse": kind == "ifft"}
        )
    if not axes:
        raise ShapeError(f"{name}: expected at least one dimension to transform.")
    if is_hermitian := kind in ("hfft", "ihfft"):  # the conjugates of the opposite direction
        norm = primitives.OPPOSITE[norm]
    if kind in ("rfft", "ihfft"):
        if x.dtype.is_complex:
            raise DTypeError(f"{name}: expected real numbers, but got {x.dtype.name}.")
        half = apply(primitives.from_real, (x,), {"axes": axes, "norm": norm})
        return half.conj() if is_hermitian else half
    half = to_dtype(x.conj() if is_hermitian else x, x.dtype.to_complex())
    return apply(primitives.to_real, (half,), {"axes": axes, "norm": norm, "size": size})


def _family(kind: str, doc: str) -> list[Callable[..., Tensor]]:
    """The transform along one dimension, along two, and along any."""
    names = f"fft.{kind}", f"fft.{kind}2", f"fft.{kind}n"

    def one(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
        if n is not None and n < 1:
            raise ShapeError(f"{names[0]}: expected at least one point, but got n={n}.")
        return _transform(kind, names[0], input, n, dim, norm)

    def two(input: Tensor, s: Dims = None, dim: Dims = (-2, -1), norm: str | None = None) -> Tensor:
        return _transform(kind, names[1], input, s, dim, norm)

    def many(input: Tensor, s: Dims = None, dim: Dims = None, norm: str | None = None) -> Tensor:
        return _transform(kind, names[2], input, s, dim, norm)

    named(one, kind, doc)
    named(two, f"{kind}2", f"`{kind}` along two dimensions.")
    named(many, f"{kind}n", f"`{kind}` along `dim`, by default the last `len(s)` or all of them.")
    return [function(one), function(two), function(many)]


fft, fft2, fftn = _family("fft", "`out[k] = sum(input[j] * exp(-2j * pi * j * k / n))`")
ifft, ifft2, ifftn = _family("ifft", "The inverse of `fft`.")
rfft, rfft2, rfftn = _family("rfft", "`fft` of real values, without the negative frequencies.")
irfft, irfft2, irfftn = _family("irfft", "The inverse of `rfft`. An odd size must be given as `n`.")
hfft, hfft2, hfftn = _family("hfft", "The real `fft` of a Hermitian signal, from half of it.")
ihfft, ihfft2, ihfftn = _family("ihfft", "The inverse of `hfft`.")


def _frequencies(cycles: Tensor, span: float, dtype: DTypeLike, requires_grad: bool) -> Tensor:
    wanted = as_dtype("fft.fftfreq", dtype, get_default_dtype())
    return (cycles.double() / span).to(wanted).requires_grad_(requires_grad)


@function
def fftfreq(
    n: int,
    d: float = 1.0,
    *,
    dtype: DTypeLike = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """The frequencies of the results of `fft`, for `n` samples that are `d` apart."""
    places = arange(n, dtype=int64, device=device)
    return _frequencies(places.where(2 * places < n, places - n), n * d, dtype, requires_grad)


@function
def rfftfreq(
    n: int,
    d: float = 1.0,
    *,
    dtype: DTypeLike = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """The frequencies of the results of `rfft`."""
    return _frequencies(arange(n // 2 + 1, device=device), n * d, dtype, requires_grad)


def _shifted(name: str, x: Tensor, dim: Dims, direction: int) -> Tensor:
    dims = tuple(range(x.ndim)) if dim is None else as_ints(name, (dim,))
    return x.roll([direction * (x.size(dim) // 2) for dim in dims], dims) if dims else x.clone()


@function
def fftshift(input: Tensor, dim: Dims = None) -> Tensor:
    """Move the frequency zero to the middle of `dim`, by default of all dimensions."""
    return _shifted("fft.fftshift", input, dim, 1)


@function
def ifftshift(input: Tensor, dim: Dims = None) -> Tensor:
    """The inverse of `fftshift`."""
    return _shifted("fft.ifftshift", input, dim, -1)


if not TYPE_CHECKING:
    __getattr__ = _lacking(__name__)
