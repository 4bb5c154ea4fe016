"""More ways to cut a tensor, copies of views, and copies in which a part is replaced."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from treadle.core.dispatch import apply
from treadle.core.tensor import Tensor
from treadle.ir.primitives.views import overwrite
from treadle.ir.types import ShapeError
from treadle.ops.arguments import as_axis, as_int, as_ints, check_tensors
from treadle.ops.declaration import function, named, operation
from treadle.ops.promotion import to_dtype


@operation(view=True, aliases=("unsafe_split_with_sizes",))
def split_with_sizes(input: Tensor, split_sizes: Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    """Views of consecutive parts along `dim`, of the given sizes."""
    return input.split(list(split_sizes), dim)


@operation(view=True)
def tensor_split(
    input: Tensor,
    indices_or_sections: Any = None,
    dim: int = 0,
    *,
    sections: int | None = None,
    indices: Sequence[int] | None = None,
) -> tuple[Tensor, ...]:
    """Views along `dim`: so many of nearly equal size, or those between the given positions."""
    cuts = next((x for x in (indices_or_sections, sections) if x is not None), indices)
    total, axis = input.size(dim), as_axis("tensor_split", dim, len(input._shape))
    if isinstance(cuts, tuple | list) or getattr(cuts, "shape", None):
        bounds = itertools.pairwise((None, *as_ints("tensor_split", (cuts,)), None))
        return tuple([input[_along(axis, slice(*pair))] for pair in bounds])
    if (count := as_int("tensor_split", cuts)) < 1:
        raise ShapeError(f"tensor_split: expected at least one section, but got {count}.")
    size, longer = divmod(total, count)
    return input.split([size + 1] * longer + [size] * (count - longer), axis)


def _along(axis: int, part: slice | int) -> tuple[slice | int, ...]:
    return (*[slice(None)] * axis, part)


def _split_evenly(name: str, x: Tensor, cuts: Any, axis: int, rank: int) -> tuple[Tensor, ...]:
    if len(x._shape) < rank:
        raise ShapeError(f"{name}: expected at least {rank} dimensions, but got {list(x._shape)}.")
    if isinstance(cuts, int) and (cuts < 1 or x._shape[axis] % cuts):
        raise ShapeError(f"{name}: {x._shape[axis]} elements do not make {cuts} equal sections.")
    return tensor_split(x, cuts, axis)


@operation(view=True)
def hsplit(input: Tensor, indices_or_sections: int | Sequence[int]) -> tuple[Tensor, ...]:
    """`tensor_split` along dimension 1, or along a vector. Sections must be equal."""
    return _split_evenly("hsplit", input, indices_or_sections, int(len(input._shape) > 1), 1)


@operation(view=True)
def vsplit(input: Tensor, indices_or_sections: int | Sequence[int]) -> tuple[Tensor, ...]:
    """`tensor_split` along dimension 0. Sections must be equal."""
    return _split_evenly("vsplit", input, indices_or_sections, 0, 2)


@operation(view=True)
def dsplit(input: Tensor, indices_or_sections: int | Sequence[int]) -> tuple[Tensor, ...]:
    """`tensor_split` along dimension 2. Sections must be equal."""
    return _split_evenly("dsplit", input, indices_or_sections, 2, 3)


# Copies of views.


def _declare_copy(name: str, view: str) -> None:
    def body(input: Tensor, *args: Any, **kwargs: Any) -> Any:
        seen = getattr(input, view)(*args, **kwargs)
        return tuple([x.clone() for x in seen]) if isinstance(seen, tuple) else seen.clone()

    declare = operation if name == "narrow" else function
    declare(named(body, f"{name}_copy", f"A contiguous copy of what `{view}` gives."))


for _view in (
    *("as_strided", "diagonal", "expand", "narrow", "permute", "select", "split", "squeeze", "t"),
    *("split_with_sizes", "transpose", "unbind", "unfold", "unsqueeze", "view", "detach"),
):
    _declare_copy(_view, _view)
_declare_copy("alias", "positive")


# Copies in which a part is replaced.


def _check_part(name: str, part: Tensor, src: Tensor) -> None:
    check_tensors(name, src)
    if src._shape != part._shape:
        raise ShapeError(
            f"{name}: expected a source of shape {list(part._shape)}, but got {list(src._shape)}."
        )


def _with_part(name: str, x: Tensor, src: Tensor, dim: int, part: slice | int) -> Tensor:
    key = _along(as_axis(name, dim, len(x._shape)), part)
    seen = x._alias()[key]
    _check_part(name, seen, src)
    _, where = seen._chain[-1]  # the subscript, which is remembered
    return apply(overwrite, (x, to_dtype(src, x.dtype)), where)


@operation
def slice_scatter(
    input: Tensor,
    src: Tensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Tensor:
    """A copy that holds `src` at `start:end:step` along `dim`."""
    return _with_part("slice_scatter", input, src, dim, slice(start, end, step))


@operation
def select_scatter(input: Tensor, src: Tensor, dim: int, index: int) -> Tensor:
    """A copy that holds `src` at position `index` along `dim`."""
    return _with_part("select_scatter", input, src, dim, as_int("select_scatter", index))


@operation
def diagonal_scatter(
    input: Tensor, src: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Tensor:
    """A copy that holds `src` on its `diagonal`."""
    result = input.clone()
    _check_part("diagonal_scatter", diagonal := result.diagonal(offset, dim1, dim2), src)
    diagonal.copy_(src)
    return result
