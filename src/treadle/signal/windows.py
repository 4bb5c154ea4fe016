"""Window functions of `M` points.

A window is symmetric, as filters want it, or without `sym` periodic, as spectra do: the symmetric
one of one more point, less its last. Other options: dtype, device, requires_grad.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from treadle.core.missing import lacking as _lacking
from treadle.core.tensor import Tensor
from treadle.ir.dtypes import float64
from treadle.ir.primitives.scipy_special import scaled_bessel_i
from treadle.ir.types import DTypeError
from treadle.ops.arguments import DeviceLike, DTypeLike, as_dtype, as_shape
from treadle.ops.creation import arange
from treadle.ops.promotion import get_default_dtype

__all__ = [
    *("bartlett", "blackman", "cosine", "exponential", "gaussian", "general_cosine"),
    *("general_hamming", "hamming", "hann", "kaiser", "nuttall"),
]


def _window(
    name: str,
    M: int,
    sym: bool,
    formula: Callable[[Tensor, float], Tensor],
    dtype: DTypeLike = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """`formula(distance from the middle, distance from there to an end)`, in float64."""
    (size,), wanted = as_shape(name, (M,)), as_dtype(name, dtype, get_default_dtype())
    if not wanted.is_floating_point:
        raise DTypeError(f"{name}: expected a floating dtype, but got {wanted.name}.")
    middle = (size - 1 if sym or size < 2 else size) / 2
    values = formula(arange(size, dtype=float64, device=device) - middle, middle)
    return values.to(wanted).requires_grad_(requires_grad)


def _require_positive(name: str, **numbers: float) -> None:
    for label, number in numbers.items():
        if not number > 0:
            raise ValueError(f"{name}: expected a positive {label}, but got {number}.")


def general_cosine(M: int, *, a: Iterable[float], sym: bool = True, **options: Any) -> Tensor:
    """`sum(a[k] * cos(k * pi * x))`, where `x` runs from -1 to 1."""
    if not (weights := list(a)):
        raise ValueError("general_cosine: expected at least one coefficient.")

    def formula(x: Tensor, end: float) -> Any:
        terms = (weight * (x * (k * math.pi / end)).cos() for k, weight in enumerate(weights))
        return sum(terms) if end else x + 1

    return _window("general_cosine", M, sym, formula, **options)


def general_hamming(M: int, *, alpha: float = 0.54, sym: bool = True, **options: Any) -> Tensor:
    """`general_cosine` of `alpha` and `1 - alpha`."""
    return general_cosine(M, a=(alpha, 1 - alpha), sym=sym, **options)


def hamming(M: int, *, sym: bool = True, **options: Any) -> Tensor:
    """`general_hamming` of 0.54."""
    return general_hamming(M, sym=sym, **options)


def hann(M: int, *, sym: bool = True, **options: Any) -> Tensor:
    """`general_hamming` of 0.5, which is zero at its ends."""
    return general_hamming(M, alpha=0.5, sym=sym, **options)


def blackman(M: int, *, sym: bool = True, **options: Any) -> Tensor:
    """`general_cosine` of 0.42, 0.5 and 0.08."""
    return general_cosine(M, a=(0.42, 0.5, 0.08), sym=sym, **options)


def nuttall(M: int, *, sym: bool = True, **options: Any) -> Tensor:
    """The `general_cosine` of four terms that has the lowest side lobes."""
    return general_cosine(M, a=(0.3635819, 0.4891775, 0.1365995, 0.0106411), sym=sym, **options)


def bartlett(M: int, *, sym: bool = True, **options: Any) -> Tensor:
    """A triangle that is zero at its ends."""
    return _window("bartlett", M, sym, lambda x, end: 1 - x.abs() / (end or 1), **options)


def cosine(M: int, *, sym: bool = True, **options: Any) -> Tensor:
    """Half a period of the cosine, which reaches zero half a point beyond the ends."""
    return _window("cosine", M, sym, lambda x, end: (x * math.pi / (2 * end + 1)).cos(), **options)


def gaussian(M: int, *, std: float = 1.0, sym: bool = True, **options: Any) -> Tensor:
    """`exp(-(x / std) ** 2 / 2)`, at `x` points from the middle."""
    _require_positive("gaussian", std=std)
    return _window("gaussian", M, sym, lambda x, _: (-0.5 * (x / std).square()).exp(), **options)


def exponential(
    M: int, *, center: float | None = None, tau: float = 1.0, sym: bool = True, **options: Any
) -> Tensor:
    """`exp(-|x| / tau)`, at `x` points from `center`, by default the middle."""
    _require_positive("exponential", tau=tau)
    if sym and center is not None:
        raise ValueError("exponential: a symmetric window takes no center. Pass sym=False.")

    def formula(x: Tensor, middle: float) -> Tensor:
        return (-(x if center is None else x + (middle - center)).abs() / tau).exp()

    return _window("exponential", M, sym, formula, **options)


def kaiser(M: int, *, beta: float = 12.0, sym: bool = True, **options: Any) -> Tensor:
    """`i0(beta * sqrt(1 - x ** 2)) / i0(beta)`, where `x` runs from -1 to 1."""
    if beta < 0:
        raise ValueError(f"kaiser: beta cannot be negative, but got {beta}.")

    def formula(x: Tensor, end: float) -> Tensor:
        y = beta * (1 - (x / (end or 1)).square()).sqrt()
        return (
            scaled_bessel_i(y, order=0)
            / scaled_bessel_i(x.new_full((), beta), order=0)
            * (y - beta).exp()
        )

    return _window("kaiser", M, sym, formula, **options)


if not TYPE_CHECKING:
    __getattr__ = _lacking(__name__)
