"""The three transforms that SciPy computes on the host. Each one's adjoint is among them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from treadle import system
from treadle.backends.cpu.threads import get_num_threads
from treadle.core.composite import composite
from treadle.core.tensor import Tensor
from treadle.ir.op import ALWAYS, Primitive
from treadle.ir.primitives.complex import allow_complex, as_complex, as_real
from treadle.ir.primitives.creation import iota
from treadle.ir.primitives.pointwise import where
from treadle.ir.types import Array, Shape, TensorType, Typed

#: The `norm` with which the opposite direction scales as this one does.
OPPOSITE = {"backward": "forward", "ortho": "ortho", "forward": "backward"}

#: Elements that one task transforms: they stay in the cache until they are copied to the result.
_BLOCK = 1 << 16
#: Fewer blocks do not repay waking Python's threads.
_FEWEST_BLOCKS = 8


@functools.cache
def _scipy(name: str) -> Callable[..., Array]:
    from scipy import fft

    return getattr(fft, name)


@functools.lru_cache(1)
def _threads(count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, "treadle-fft")


system.register_at_fork(after_in_child=_threads.cache_clear)


def _along(name: str, x: Array, size: int, axis: int, norm: str) -> Array:
    """One transform along `axis`, on all threads.

    SciPy's own threads would make the last bits depend on their number. These blocks follow from
    the shape alone.
    """
    transform, wanted = _scipy(name), x.size // _BLOCK
    if wanted < _FEWEST_BLOCKS or x.size == x.shape[axis]:
        return transform(x, size, axis, norm)
    # The outermost axis that has enough rows, since its blocks lie together in memory.
    cut = max(range(x.ndim), key=lambda i: (i != axis) * min(x.shape[i], wanted))
    shape = list(x.shape)
    shape[axis] = size // 2 + 1 if name == "rfft" else size
    result = np.empty(shape, x.real.dtype if name == "irfft" else np.result_type(x, 1j))
    rows = -(-x.shape[cut] // wanted)

    def run(start: int) -> None:
        block = (*[slice(None)] * cut, slice(start, start + rows))
        result[block] = transform(x[block], size, axis, norm)

    count = get_num_threads()
    list((_threads(count).map if count > 1 else map)(run, range(0, x.shape[cut], rows)))
    return result


def _is_one_call(x: Array, axes: Shape) -> bool:
    return len(axes) > 1 and x.size < _FEWEST_BLOCKS * _BLOCK


def _complex(xp: Any, x: Array, *, axes: Shape, norm: str, inverse: bool) -> Array:
    if _is_one_call(x, axes):
        return _scipy("ifftn" if inverse else "fftn")(x, None, axes, norm)
    for axis in reversed(axes):
        x = _along("ifft" if inverse else "fft", x, x.shape[axis], axis, norm)
    return x


def _from_real(xp: Any, x: Array, *, axes: Shape, norm: str) -> Array:
    if _is_one_call(x, axes):
        return _scipy("rfftn")(x, None, axes, norm)
    half = _along("rfft", x, x.shape[axes[-1]], axes[-1], norm)
    return _complex(xp, half, axes=axes[:-1], norm=norm, inverse=False)


def _to_real(xp: Any, x: Array, *, axes: Shape, norm: str, size: int) -> Array:
    half = _complex(xp, x, axes=axes[:-1], norm=norm, inverse=True)
    return _along("irfft", half, size, axes[-1], norm)


def _resized(x: Typed, axis: int, size: int) -> Shape:
    return (*x.shape[:axis], size, *x.shape[axis + 1 :])


@composite()
def _weighted(half: Tensor, *, axis: int, size: int, factor: float) -> Tensor:
    """`half` of a spectrum of `size`, with `factor` on the frequencies that have a mirror image."""
    flat = as_real(half).flatten(axis)  # long rows fill vectors, as pairs would not
    places, each = iota.beside(half, size=flat._shape[-1]), 2 * math.prod(half._shape[axis + 1 :])
    is_mirrored = (places >= each) & (places < each * ((size + 1) // 2))
    return as_complex(where(is_mirrored, flat * factor, flat).reshape(*half._shape, 2))


def _from_real_vjp(grad: Tensor, types: tuple[TensorType], axes: Shape, norm: str) -> Tensor:
    size = types[0].shape[axes[-1]]
    shared = _weighted(grad, axis=axes[-1], size=size, factor=0.5)
    return to_real(shared, axes=axes, norm=OPPOSITE[norm], size=size)


def _to_real_vjp(grad: Tensor, axes: Shape, norm: str, size: int) -> Tensor:
    half = from_real(grad, axes=axes, norm=OPPOSITE[norm])
    return _weighted(half, axis=axes[-1], size=size, factor=2.0)


#: The whole spectrum, of real or complex values, or its `inverse`.
whole: Primitive = Primitive(
    "fft",
    reference=_complex,
    infer=lambda x, **params: TensorType(tuple(x.shape), x.dtype.to_complex()),
    vjp=lambda grad, axes, norm, inverse: whole(
        grad, axes=axes, norm=OPPOSITE[norm], inverse=not inverse
    ),
    batch="stacks",
    direct=ALWAYS,
)
#: Of real values, without the negative frequencies along the last of `axes`.
from_real: Primitive = Primitive(
    "rfft",
    reference=_from_real,
    infer=lambda x, *, axes, norm: TensorType(
        _resized(x, axes[-1], x.shape[axes[-1]] // 2 + 1), x.dtype.to_complex()
    ),
    vjp=_from_real_vjp,
    batch="stacks",
    direct=ALWAYS,
)
#: The inverse of `from_real` for an operand of `size`.
to_real: Primitive = Primitive(
    "irfft",
    reference=_to_real,
    infer=lambda x, *, axes, norm, size: TensorType(_resized(x, axes[-1], size), x.dtype.to_real()),
    vjp=_to_real_vjp,
    batch="stacks",
    direct=ALWAYS,
)
allow_complex(whole, to_real, analytic=False)
