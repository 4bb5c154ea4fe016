"""An ONNX graph in the making: its nodes, its constants, and the sizes that it computes."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, final

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from treadle.ir.dtypes import DType
from treadle.ir.graph import Source
from treadle.ir.lengths import same, varies
from treadle.ir.symbolic import Symbolic
from treadle.ir.types import Array, Shape, Typed

_SIZE_OPERATORS: dict[Any, str] = {min: "Min", max: "Max"}


class Unsupported(Exception):
    """ONNX has no way to say this. The argument says what."""


class Wire(NamedTuple):
    """A value of the ONNX graph."""

    name: str
    shape: Shape
    dtype: DType
    #: The number that all of its elements are, if that is known.
    fill: Any = None


#: What an operator takes: a value, its name, a constant, or None to leave an input out.
type Input = Wire | str | Array | None


def element_type(dtype: DType) -> int:
    if dtype.is_complex:
        raise Unsupported("complex numbers")
    return helper.np_dtype_to_tensor_dtype(dtype.numpy)


@final
class Builder:
    def __init__(self, opset: int, taken: Iterable[str]) -> None:
        """`taken` are the names that the inputs and outputs have."""
        self.opset = opset
        self.nodes: list[NodeProto] = []
        #: They become tensors of the file only if a node reads them.
        self.constants: dict[str, Array] = {}
        #: The line that the next nodes come from, and that of each node by its name.
        self.source: Source | None = None
        self.sources: dict[str, Source | None] = {}
        #: Zeros, each of which can be computed only if something that the model requires holds.
        self.requirements: list[str] = []
        self._top = self.nodes
        self._taken = set(taken)
        self._numbers = itertools.count()
        self._small: dict[Any, str] = {}
        self._sizes: dict[float, str] = {}

    def name(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            name = f"{wanted}_{next(self._numbers)}"
        self._taken.add(name)
        return name

    def op(self, kind: str, *inputs: Input, **attributes: Any) -> str:
        return self.ops(kind, 1, *inputs, **attributes)[0]

    def ops(self, kind: str, count: int, *inputs: Input, **attributes: Any) -> list[str]:
        """Add an operator that has `count` results."""
        names = list(map(self.name_of, inputs))
        results = [self.name(kind.lower()) for _ in range(count)]
        self.nodes.append(helper.make_node(kind, names, results, results[0], **attributes))
        self.sources[results[0]] = self.source
        return results

    def name_of(self, x: Input) -> str:
        if x is None or isinstance(x, str):
            return x or ""
        return x.name if isinstance(x, Wire) else self.constant(x)

    def constant(self, array: Array, name: str = "constant") -> str:
        key = (array.dtype, array.shape, array.tobytes()) if array.size <= 64 else object()
        if name != "constant" or key not in self._small:
            self.constants[unique := self.name(name)] = array
            if name != "constant":
                return unique
            self._small[key] = unique
        return self._small[key]

    def cast(self, x: Input, dtype: DType) -> Input:
        is_done = isinstance(x, Wire) and x.dtype is dtype
        return x if is_done else self.op("Cast", x, to=element_type(dtype))

    def full(self, shape: Shape, value: float, dtype: DType) -> str:
        number = self.constant(scalar(value, dtype))
        return self.op("Expand", number, self.sizes(shape)) if shape else number

    def reshape(self, x: Input, shape: Shape) -> str:
        if isinstance(x, Wire) and same(x.shape, tuple(shape)):
            return x.name
        moving = [size for size in shape if varies(size)]
        if len(moving) == 1 and not any(same(size, 0) for size in shape):
            return self.op("Reshape", x, ints(-1 if varies(size) else size for size in shape))
        return self.op("Reshape", x, self.sizes(shape), allowzero=1)

    def expand(self, x: Wire, shape: Shape) -> str:
        return x.name if same(x.shape, tuple(shape)) else self.op("Expand", x, self.sizes(shape))

    def transpose(self, x: Input, axes: Sequence[int]) -> Input:
        return x if list(axes) == sorted(axes) else self.op("Transpose", x, perm=list(axes))

    # Sizes

    def learn(self, symbol: Any, x: Input, axis: int) -> None:
        """`symbol` is the size of `x` along `axis`."""
        if symbol.token not in self._sizes:
            self._sizes[symbol.token] = self.op("Shape", x, start=axis, end=axis + 1)

    def sizes(self, sizes: Sequence[Any]) -> str:
        """An int64 vector."""
        if not varies(*sizes):
            return self.constant(ints(sizes))
        parts = list(map(self._size, sizes))
        return self.op("Concat", *parts, axis=0) if len(parts) > 1 else parts[0]

    def size(self, size: Any) -> str:
        """An int64 without dimensions."""
        if not varies(size):
            return self.constant(np.array(size, np.int64))
        return self.op("Squeeze", self._size(size))

    def _size(self, size: Any) -> str:
        if not varies(size):
            return self.constant(ints([size]))
        if size.token not in self._sizes:
            with self.adding_to(self._top):  # where the bodies of loops can read it too
                self._sizes[size.token] = self._computed(size)
        return self._sizes[size.token]

    def _computed(self, size: Symbolic) -> str:
        atom, fold = size.atom, functools.partial
        if atom is None:
            terms = []
            for monomial, coefficient in size.terms.items():
                factors = [size.symbols.polynomial({(n,): 1}) for n in monomial]
                factors += [coefficient] * (coefficient != 1 or not factors)
                terms.append(functools.reduce(fold(self.op, "Mul"), map(self._size, factors)))
            return functools.reduce(fold(self.op, "Add"), terms)
        operands = list(map(self._size, atom.operands))
        if atom.function is operator.floordiv:  # Div rounds towards zero
            multiple = self.op("Sub", operands[0], self.op("Mod", *operands))
            return self.op("Div", multiple, operands[1])
        if atom.function not in _SIZE_OPERATORS:
            raise Unsupported("a size that Python computes from a dynamic axis")
        return self.op(_SIZE_OPERATORS[atom.function], *operands)

    # Requirements

    def require(self, failed: Input, complaint: str) -> None:
        """Have a run fail if `failed`. ONNX cannot assert, but a runtime checks an index."""
        index = self.op("Cast", failed, to=TensorProto.INT64)
        self.requirements.append(self.op("Gather", ints([0]), index))
        self.nodes[-1].name = self.name(complaint)

    def after_requirements(self, x: Wire) -> str:
        """`x`, which no runtime can compute without testing the requirements."""
        if not self.requirements:
            return x.name
        shape = functools.reduce(
            functools.partial(self.op, "Add"), self.requirements, self.sizes(x.shape or (1,))
        )
        result = self.op("Reshape", x, shape, allowzero=1)
        return result if x.shape else self.op("Squeeze", result)

    # Graphs

    @contextlib.contextmanager
    def adding_to(self, nodes: list[NodeProto]) -> Iterator[None]:
        before, self.nodes = self.nodes, nodes
        try:
            yield
        finally:
            self.nodes = before

    def graph(self, name: str, inputs: list[ValueInfoProto], outputs: list[ValueInfoProto]) -> Any:
        """The present nodes, as far as `outputs` need them. The outermost has the constants."""
        needed, kept = {x.name for x in outputs}, []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.output):
                kept.append(node)
                needed.update(_read_by(node))
        graph = helper.make_graph(kept[::-1], name, inputs, outputs)
        for key, array in self.constants.items() if self.nodes is self._top else ():
            if key in needed:
                graph.initializer.append(numpy_helper.from_array(array, key))
        return graph


def _read_by(node: NodeProto) -> Iterator[str]:
    yield from node.input
    bodies: list[GraphProto] = [x.g for x in node.attribute if x.HasField("g")]
    for inner in (inner for body in bodies for inner in body.node):
        yield from _read_by(inner)


def described(name: str, like: Typed, labels: Sequence[str | None] = ()) -> ValueInfoProto:
    """`labels` name the axes that are dynamic."""
    pairs = itertools.zip_longest(like.shape, labels)
    shape = [label if varies(size) else size for size, label in pairs]
    return helper.make_tensor_value_info(name, element_type(like.dtype), shape)


def ints(values: Iterable[int]) -> Array:
    return np.array(list(values), np.int64)


def scalar(value: float, dtype: DType) -> Array:
    with np.errstate(all="ignore"):
        return np.array(value).astype(dtype.numpy)
