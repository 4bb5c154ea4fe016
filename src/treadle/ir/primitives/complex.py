"""The primitives that take complex numbers apart and put them together, and those that accept them.

As in PyTorch, the gradient of a complex `z = x + iy` is `dL/dx + i dL/dy`. So the rule of an
analytic function is its real one, with all that it saved conjugated, which the tape sees to.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from treadle.ir.dtypes import DType, complex64, complex128, float32, float64
from treadle.ir.op import Operand, Primitive
from treadle.ir.primitives import (
    control,
    derived,
    indexing,
    pointwise,
    reductions,
    selection,
    views,
)
from treadle.ir.primitives.pointwise import Elementwise
from treadle.ir.primitives.products import matmul
from treadle.ir.primitives.scan import scan
from treadle.ir.primitives.views import View
from treadle.ir.types import Array, Layout, TensorType


def _compose(xp: Any, real: Array, imag: Array, *, dtype: DType) -> Array:
    result = xp.empty(xp.broadcast(real, imag).shape, dtype.numpy)
    result.real, result.imag = real, imag
    return result


#: `real + i imag`, of the complex `dtype` that goes with theirs.
compose: Elementwise = Elementwise(
    "complex", _compose, (lambda grad: part(grad, index=0), lambda grad: part(grad, index=1))
)
conj: Elementwise = Elementwise(
    "conj", lambda xp, z: xp.conjugate(z), lambda grad: conj(grad), kinds=()
)

#: The views that change the dtype, each with the dtype of its result as a function of the old one.
RETYPING: dict[View, Callable[[DType], DType]] = {}


def _retyping(name: str, retype: Callable[[DType], DType], **rules: Any) -> View:
    view = View(name, **rules)
    infer = view.infer
    view.infer = lambda x, **params: TensorType(infer(x, **params).shape, retype(x.dtype))
    RETYPING[view] = retype
    return view


def _with_part(new: Operand, other: Operand, index: int) -> Operand:
    return compose(*((other, new) if index else (new, other)), dtype=new.dtype.to_complex())


def _part_layout(z: Layout, *, index: int) -> Layout:
    return Layout(z.shape, tuple([2 * step for step in z.strides]), 2 * z.offset + index)


#: The real part, or for an `index` of one the imaginary part.
part: View = _retyping(
    "part",
    DType.to_real,
    reference=lambda xp, z, *, index: z.imag if index else z.real,
    layout=_part_layout,
    write_back=lambda z, new, *, index: _with_part(new, part(z, index=1 - index), index),
    vjp=lambda grad, index: _with_part(grad, 0, index),
)


#: By the size of the other dtype.
_PARTS = {8: float32.numpy, 16: float64.numpy}
_NUMBERS = {4: complex64.numpy, 8: complex128.numpy}


def pairs_of(z: Array) -> Array:
    return z[..., None].view(_PARTS[z.itemsize])


def numbers_of(pairs: Array) -> Array:
    return pairs.view(_NUMBERS[pairs.itemsize])[..., 0]


def _complex_layout(x: Layout) -> Layout | None:
    *steps, last = [step if size > 1 else 0 for size, step in zip(x.shape, x.strides, strict=True)]
    if 0 not in x.shape and (last != 1 or any(n % 2 for n in (*steps, x.offset))):
        return None
    return Layout(x.shape[:-1], tuple([step // 2 for step in x.strides[:-1]]), x.offset // 2)


#: Both parts, along a new last dimension.
as_real: View = _retyping(
    "view_as_real",
    DType.to_real,
    reference=lambda xp, z: pairs_of(z),
    layout=lambda z: Layout((*z.shape, 2), (*_part_layout(z, index=0).strides, 1), 2 * z.offset),
    write_back=lambda z, new: as_complex(new),
    vjp=lambda grad: as_complex(grad),
)
as_complex: View = _retyping(
    "view_as_complex",
    DType.to_complex,
    reference=lambda xp, x: numbers_of(x),
    layout=_complex_layout,
    write_back=lambda x, new: as_real(new),
    vjp=lambda grad: as_real(grad),
)


def allow_complex(*ops: Primitive, analytic: bool) -> None:
    """Let `ops` take complex operands. Unless `analytic`, their rules conjugate for themselves."""
    for op in ops:
        op.takes_complex, op.analytic = True, analytic


def _named(module: Any, names: str) -> list[Primitive]:
    return [getattr(module, name) for name in names.split()]


# Primitives that only move elements take any dtype without being listed.
allow_complex(conj, control.opaque, control.callback, scan, views.split, analytic=False)
allow_complex(
    *_named(pointwise, "copy cast where eq ne add sub mul div neg power sqrt exp expm1 log log1p"),
    *_named(pointwise, "sin cos tan asin acos atan sinh cosh tanh atanh"),
    *_named(derived, "square reciprocal rsqrt sigmoid whole_power isnan addcmul addcdiv"),
    *_named(derived, "logical_and logical_or logical_xor"),
    *_named(reductions, "reduce_sum reduce_prod total mean product trace cumsum cumprod"),
    *(matmul, indexing.scatter_add, selection.put_add),
    analytic=True,
)
