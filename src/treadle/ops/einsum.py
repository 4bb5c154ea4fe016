"""Sums of products in Einstein's notation, as a sequence of matrix products."""

from __future__ import annotations

import functools
import itertools
import math
import re
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

from treadle.core.dispatch import apply
from treadle.core.tensor import Tensor
from treadle.ir.dtypes import bool_
from treadle.ir.primitives.products import matmul
from treadle.ir.types import DTypeError, Shape, ShapeError
from treadle.ops.arguments import as_int, check_tensors
from treadle.ops.autocast import cast_for
from treadle.ops.declaration import function

_LETTERS = string.ascii_uppercase + string.ascii_lowercase
_TERM = re.compile(r"[A-Za-z]*(\.\.\.)?[A-Za-z]*")


class _Operand(NamedTuple):
    """How an operand becomes a term whose labels are distinct, of full size, and needed."""

    #: The pairs of dimensions to take the diagonal of, in turn; each goes last.
    diagonals: tuple[tuple[int, int], ...]
    #: The dimensions to sum over after that.
    summed: Shape


class _Pairing(NamedTuple):
    """Take two terms out of the list, and append their product."""

    left: int
    right: int
    #: The labels of the two, and of the product.
    labels: tuple[str, str, str]


class _Plan(NamedTuple):
    operands: tuple[_Operand, ...]
    steps: tuple[_Pairing, ...]
    #: The permutation from the last term to the result.
    order: Shape


@function
def einsum(equation: Any, *operands: Any) -> Tensor:
    """Multiply `operands` and sum over the labels that the result lacks, as in "bij,bjk->bik".

    "..." stands for further dimensions, a label twice in one term takes a diagonal, and sizes of
    one broadcast. Without "->" the result has, in alphabetical order, the labels that occur once.
    Several operands are multiplied in pairs, first the pair that shrinks the most.
    """
    if isinstance(equation, Tensor):
        equation, operands = _from_sublists((equation, *operands))
    elif not isinstance(equation, str):
        raise TypeError(f"einsum: expected an equation, but got {type(equation).__name__}.")
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        operands = tuple(operands[0])
    check_tensors("einsum", *operands)
    operands = cast_for("narrow on cuda", operands)
    plan = _plan(equation, tuple([x._shape for x in operands]))
    terms = [_prepared(x, how) for x, how in zip(operands, plan.operands, strict=True)]
    for left, right, labels in plan.steps:
        y, x = terms.pop(right), terms.pop(left)
        terms.append(_product(x, y, *labels))
    return terms[0] if plan.steps else terms[0].permute(plan.order)


def _prepared(x: Tensor, how: _Operand) -> Tensor:
    for first, second in how.diagonals:
        x = x.diagonal(0, first, second)
    return x.sum(how.summed) if how.summed else x


def _product(x: Tensor, y: Tensor, left: str, right: str, result: str) -> Tensor:
    if not set(left) & set(right) - set(result):
        return _aligned(x, left, result) * _aligned(y, right, result)
    if x.dtype is bool_:
        raise DTypeError("einsum: expected numbers, but got bool.")
    return apply(matmul, cast_for("narrow", (x, y)), {"spec": f"{left},{right}->{result}"})


def _aligned(x: Tensor, labels: str, result: str) -> Tensor:
    """`x` with its dimensions where `result` has them, and ones for those that it lacks."""
    if labels == result:
        return x
    sizes = dict(zip(labels, x._shape, strict=True))
    ordered = x.permute([labels.index(label) for label in result if label in sizes])
    return ordered.reshape([sizes.get(label, 1) for label in result])


def _from_sublists(arguments: Sequence[Any]) -> tuple[str, tuple[Any, ...]]:
    """The form `einsum(x, [0, 1], y, [1, 2], [0, 2])` as an equation and its operands."""

    def letter(label: Any) -> str:
        if label is not ... and not 0 <= as_int("einsum", label) < len(_LETTERS):
            raise ValueError(f"einsum: expected labels in [0, {len(_LETTERS)}), but got {label}.")
        return "..." if label is ... else _LETTERS[label]

    terms = ["".join(map(letter, sublist)) for sublist in arguments[1::2]]
    result = "->" + "".join(map(letter, arguments[-1])) if len(arguments) % 2 else ""
    return ",".join(terms) + result, tuple(arguments[: 2 * len(terms) : 2])


def _parse(equation: str, shapes: Sequence[Shape]) -> tuple[list[str], str]:
    """One label for each dimension of each operand, and of the result."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    for term in (*terms, result):
        if not _TERM.fullmatch(term):
            raise ShapeError(f"einsum: expected letters and at most one '...', but got {term!r}.")
    if len(terms) != len(shapes):
        raise ShapeError(f"einsum: {equation!r} has {len(terms)} terms for {len(shapes)} operands.")

    hidden = [
        len(shape) - len(term.replace("...", "")) for term, shape in zip(terms, shapes, strict=True)
    ]
    spare = "".join(label for label in _LETTERS if label not in equation)[: max(*hidden, 0)]
    if len(spare) < max(hidden):
        raise ShapeError(f"einsum: {equation!r} needs over {len(_LETTERS)} labels for its '...'.")
    for i, (term, count) in enumerate(zip(terms, hidden, strict=True)):
        if count < 0 or (count and "..." not in term):
            raise ShapeError(
                f"einsum: {term!r} does not fit operand {i}, of shape {list(shapes[i])}."
            )
        terms[i] = term.replace("...", spare[len(spare) - count :])
    if not arrow:
        result = "..." + "".join(label for label in _LETTERS if left.count(label) == 1)
    for label in result.replace("...", ""):
        if result.count(label) > 1 or label not in left:
            raise ShapeError(
                f"einsum: the label {label!r} of the result must occur there once, and in an "
                f"operand, but the equation is {equation!r}."
            )
    return terms, result.replace("...", spare)


def _sizes(equation: str, terms: Sequence[str], shapes: Sequence[Shape]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for i, (term, shape) in enumerate(zip(terms, shapes, strict=True)):
        for label, size in zip(term, shape, strict=True):
            own, others = shape[term.index(label)], sizes.get(label, 1)
            if size != own or (size != others and 1 not in (size, others)):
                shown = label if label in equation else "..."
                raise ShapeError(
                    f"einsum: {shown!r} has size {size} in operand {i}, of shape {list(shape)}, "
                    f"but size {others if size == own else own} before."
                )
            sizes[label] = others if size == 1 else size
    return sizes


@functools.lru_cache(1024)
def _plan(equation: str, shapes: tuple[Shape, ...]) -> _Plan:
    terms, result = _parse(equation, shapes)
    sizes = _sizes(equation, terms, shapes)
    # Where a label broadcasts the operand does not depend on it, so the operand can do without it.
    full = [
        {label for label, size in zip(term, shape, strict=True) if size == sizes[label]}
        for term, shape in zip(terms, shapes, strict=True)
    ]
    operands = []
    for i, term in enumerate(terms):
        needed = full[i] & set(result).union(*full[:i], *full[i + 1 :])
        diagonals, term = _diagonals(term)
        summed = tuple(axis for axis, label in enumerate(term) if label not in needed)
        operands.append(_Operand(diagonals, summed))
        terms[i] = "".join(label for label in term if label in needed)
    order = tuple(map(terms[0].index, result)) if len(terms) == 1 else ()
    return _Plan(tuple(operands), _steps(terms, result, sizes), order)


def _diagonals(term: str) -> tuple[tuple[tuple[int, int], ...], str]:
    pairs = []
    while label := next((label for label in term if term.count(label) > 1), None):
        first = term.index(label)
        pairs.append((first, term.index(label, first + 1)))
        term = term.replace(label, "", 2) + label
    return tuple(pairs), term


def _steps(terms: Sequence[str], result: str, sizes: dict[str, int]) -> tuple[_Pairing, ...]:
    remaining, steps = list(terms), []

    def step(left: int, right: int) -> _Pairing:
        x, y = remaining[left], remaining[right]
        others = result + "".join(t for i, t in enumerate(remaining) if i not in (left, right))
        # Batch labels go first, as a matrix product likes them.
        labels = sorted(dict.fromkeys(x + y), key=lambda label: label not in x or label not in y)
        product = "".join(label for label in labels if label in others)
        return _Pairing(left, right, (x, y, product if len(remaining) > 2 else result))

    def growth(step: _Pairing) -> int:
        x, y, product = (math.prod(sizes[label] for label in term) for term in step.labels)
        return product - x - y

    while len(remaining) > 1:
        best = min(
            itertools.starmap(step, itertools.combinations(range(len(remaining)), 2)), key=growth
        )
        steps.append(best)
        del remaining[best.right], remaining[best.left]
        remaining.append(best.labels[2])
    return tuple(steps)
