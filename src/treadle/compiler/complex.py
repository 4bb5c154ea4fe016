"""Rewrite a graph in real numbers, so that no other pass and no back end meets a complex one.

Arithmetic becomes formulas in the real and the imaginary part, which fuse like any others. Where
memory is shared with NumPy, a complex value is a real one with a last dimension of two. Functions
with branch cuts, and primitives that have no kernel anyway, run on the host.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from treadle.compiler.windows import in_order
from treadle.ir.dtypes import DType, bool_
from treadle.ir.graph import Graph, Node, Value
from treadle.ir.interpreter import run_reference
from treadle.ir.op import Params, Primitive
from treadle.ir.primitives import complex as primitives
from treadle.ir.primitives import creation, indexing, pointwise, reductions, views
from treadle.ir.primitives.complex import numbers_of, pairs_of
from treadle.ir.primitives.control import opaque, region
from treadle.ir.primitives.pointwise import as_dtype, eq, ne, where
from treadle.ir.primitives.products import matmul, terms
from treadle.ir.primitives.scan import scan
from treadle.ir.spans import whole
from treadle.ir.types import Array, TensorType, Typed, type_of


class _Complex:
    """A complex value as two parts, or as pairs, or both: each form is made when it is needed."""

    def __init__(self, *parts: Value, pairs: Value | None = None) -> None:
        self._parts, self.known_pairs = parts, pairs

    def __iter__(self) -> Any:
        if not self._parts:
            rows = tuple(map(whole, self.pairs.shape[:-1]))
            self._parts = tuple(views.subscript(self.pairs, key=(*rows, i)) for i in (0, 1))
        return iter(self._parts)

    @property
    def pairs(self) -> Value:
        if self.known_pairs is None:
            self.known_pairs = views.stack(*self._parts, axis=len(self._parts[0].shape))
        return self.known_pairs


def has_complex(graph: Graph) -> bool:
    if any(x.dtype.is_complex for x in graph.inputs):
        return True
    return any(map(_touches_complex, graph.nodes))


def _touches_complex(node: Node) -> bool:
    values = (*node.inputs, *node.outputs)
    return any(x.dtype.is_complex for x in values) or any(map(has_complex, node.regions))


def in_real_numbers(graph: Graph, *, split_scalars: bool) -> Graph:
    """`graph` with pairs for its complex inputs and outputs.

    With `split_scalars`, an input without dimensions becomes two such inputs, which a GPU takes
    from the host as it does other numbers.
    """
    result = Graph()
    result.symbols = graph.symbols

    def add_input(x: Value) -> Any:
        strides = graph.strides.get(x)
        if not x.dtype.is_complex:
            return result.add_input(x, strides)
        if split_scalars and not x.shape:
            return _Complex(*[result.add_input(TensorType((), x.dtype.to_real())) for _ in "ri"])
        strides = strides and (*(2 * step for step in strides), 1)
        return _Complex(pairs=result.add_input(_real_type(x), strides))

    values = _translated(result, graph, list(map(add_input, graph.inputs)), keep_sources=True)
    result.outputs = [_stored(values[x]) for x in graph.outputs]
    for target, new in graph.writes.items():
        if split_scalars and target.dtype.is_complex and not target.shape:
            result.writes.update(zip(values[target], values[new], strict=True))
        else:
            result.writes[_stored(values[target])] = _stored(values[new])
    return result


def _real_type(x: Typed) -> TensorType:
    return TensorType((*x.shape, 2), x.dtype.to_real()) if x.dtype.is_complex else type_of(x)


def _stored(x: Any) -> Value:
    return x.pairs if isinstance(x, _Complex) else x


def _loaded(values: Sequence[Value], like: Sequence[Value]) -> list[Any]:
    both = zip(values, like, strict=True)
    return [_Complex(pairs=x) if old.dtype.is_complex else x for x, old in both]


def _translated(
    into: Graph, graph: Graph, inputs: Sequence[Any], *, keep_sources: bool = False
) -> dict[Value, Any]:
    def add(node: Node, operands: list[Any]) -> Sequence[Any]:
        if keep_sources:
            into.source = node.source
        return _add(into, node, operands)

    return graph.evaluate(inputs, add)


def _add(into: Graph, node: Node, operands: list[Any]) -> Sequence[Any]:
    op, params = node.op, node.params
    if not _touches_complex(node):
        return into.add(op, operands, params)
    if op is scan:
        params = {**params, "body": in_real_numbers(params["body"], split_scalars=False)}
        return _loaded(into.add(op, list(map(_stored, operands)), params), node.outputs)
    if op is region:
        return _inlined(into, params["body"], operands)
    if not isinstance(op, views.View):
        op.check_complex(node.inputs)
    if op in _MAKERS:
        return [_MAKERS[op](into, **params)]
    if op in _RULES:
        return [_RULES[op](*operands, **params)]
    if op in _LINEAR:
        return [_linear(op, operands, params)]
    if op.expand is not None:
        body = Graph()
        results = op.expand(*map(body.add_input, node.inputs), **params)
        body.outputs = list(results) if op.returns_tuple else [results]
        return _inlined(into, body, operands)
    types = {"taken": tuple(map(type_of, node.inputs)), "made": tuple(map(type_of, node.outputs))}
    results = into.add(_on_host(op), list(map(_stored, operands)), {**params, **types})
    return _loaded(results, node.outputs)


def _inlined(into: Graph, body: Graph, operands: Sequence[Any]) -> list[Any]:
    values = _translated(into, body, operands)
    return [values[x] for x in body.outputs]


@functools.cache
def _on_host(op: Primitive) -> Primitive:
    """A host call of `op` on pairs."""

    def reference(xp: Any, *arrays: Array, taken: Any, made: Any, **params: Any) -> list[Array]:
        def numbers(x: Array) -> Array:
            return numbers_of(x if x.strides[-1] == x.itemsize else x.copy())

        both = zip(arrays, taken, strict=True)
        operands = [numbers(x) if like.dtype.is_complex else x for x, like in both]
        results = run_reference(xp, op, operands, params, made)
        return [pairs_of(x) if x.dtype.kind == "c" else x for x in results]

    return Primitive(
        op.name,
        reference=reference,
        infer=lambda *operands, made, **params: list(map(_real_type, made)),
        results=(),
        effect=op.effect,
    )


#: What treats both parts alike, and each on its own.
_LINEAR = {
    *(pointwise.copy, pointwise.add, pointwise.sub, pointwise.neg, where, opaque),
    *(views.reshape, views.permute, views.expand, views.subscript, views.overwrite, views.concat),
    *(indexing.gather, indexing.scatter, indexing.scatter_add),
    *(reductions.reduce_sum, reductions.cumsum),
}


def _linear(op: Primitive, operands: list[Any], params: Params) -> _Complex:
    # Cutting and padding between two transforms need not take the pairs apart.
    if op in (views.subscript, views.overwrite, pointwise.copy) and operands[0].known_pairs:
        return _Complex(pairs=op(*map(_stored, operands), **params))
    parts = [x if isinstance(x, _Complex) else (x, x) for x in operands]
    return _Complex(*(op(*alike, **params) for alike in zip(*parts, strict=True)))


def _full(into: Graph, *, shape: Any, dtype: DType, value: Any) -> _Complex:
    def filled(shape: Any, value: Any) -> Value:
        params = {"shape": shape, "dtype": dtype.to_real(), "value": value}
        return into.add(creation.full, (), params)[0]

    pairs = filled((*shape, 2), 0) if value == 0 else None
    return _Complex(filled(shape, value.real), filled(shape, value.imag), pairs=pairs)


def _constant(into: Graph, *, array: Array) -> _Complex:
    return _Complex(pairs=into.add(creation.constant, (), {"array": pairs_of(array)})[0])


_MAKERS: dict[Primitive, Callable[..., _Complex]] = {
    creation.full: _full,
    creation.constant: _constant,
}


def _cast(x: Any, *, dtype: DType) -> Any:
    real, imag = x if isinstance(x, _Complex) else (x, creation.zeros(x, x))
    if dtype.is_complex:
        return _Complex(as_dtype(real, dtype.to_real()), as_dtype(imag, dtype.to_real()))
    return ne(real, 0) | ne(imag, 0) if dtype is bool_ else as_dtype(real, dtype)


def _compose(real: Value, imag: Value, *, dtype: DType) -> _Complex:
    shape = primitives.compose.infer(real, imag).shape
    return _Complex(views.expand(real, shape=shape), views.expand(imag, shape=shape))


def _multiply(z: Any, w: Any, times: Callable[..., Value] = pointwise.mul) -> _Complex:
    (a, b), (c, d) = z, w
    return _Complex(times(a, c) - times(b, d), times(a, d) + times(b, c))


def _matmul(z: _Complex, w: _Complex, *, spec: str) -> _Complex:
    """Each part is read twice, so it is first copied into whole matrices, with batches in front."""
    old = terms(spec)
    new = ["".join(sorted(term, key=lambda i: not all(i in t for t in old))) for term in old]

    def reordered(x: Value, labels: str, wanted: str) -> Value:
        return views.permute(x, axes=tuple(map(labels.index, wanted)))

    factors = [[in_order(reordered(x, old[i], new[i])) for x in (z, w)[i]] for i in (0, 1)]
    times = functools.partial(matmul, spec="{},{}->{}".format(*new))
    return _Complex(
        *[reordered(x, new[2], old[2]) for x in _multiply(factors[0], factors[1], times)]
    )


def _divide(z: _Complex, w: _Complex) -> _Complex:
    """Smith's method, in which no square overflows."""
    (a, b), (c, d) = z, w
    is_flat = pointwise.absolute(c) >= pointwise.absolute(d)
    larger, smaller = where(is_flat, c, d), where(is_flat, d, c)
    ratio = where(eq(smaller, 0), 0, smaller / larger)
    size = larger + smaller * ratio
    real = where(is_flat, a + b * ratio, a * ratio + b)
    imag = where(is_flat, b - a * ratio, b * ratio - a)
    return _Complex(real / size, imag / size)


def _exp(z: _Complex) -> _Complex:
    real, imag = z
    size = pointwise.exp(real)
    return _Complex(
        size * pointwise.cos(imag), where(eq(imag, 0), imag, size * pointwise.sin(imag))
    )


def _equal(z: _Complex, w: _Complex) -> Value:
    (a, b), (c, d) = z, w
    return eq(a, c) & eq(b, d)


def _conj(z: _Complex) -> _Complex:
    real, imag = z
    return _Complex(real, -imag)


_RULES: dict[Primitive, Callable[..., Any]] = {
    primitives.compose: _compose,
    primitives.conj: _conj,
    primitives.part: lambda z, *, index: tuple(z)[index],
    primitives.as_real: lambda z: z.pairs,
    primitives.as_complex: lambda pairs: _Complex(pairs=pairs),
    pointwise.cast: _cast,
    pointwise.mul: _multiply,
    pointwise.div: _divide,
    pointwise.exp: _exp,
    eq: _equal,
    ne: lambda z, w: ~_equal(z, w),
    matmul: _matmul,
}
