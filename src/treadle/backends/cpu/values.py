"""Values of an LLVM function in the making, with Python's operators."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from treadle.ir.dtypes import DType, bool_, float32, float64, int32, int64, uint8

if TYPE_CHECKING:
    from treadle.backends.cpu.builder import Function

#: An int64 that may be known while emitting, in which case no code is spent on it.
type Int = "int | Vec"
type Number = "float | Vec"


def type_name(dtype: DType, lanes: int = 1) -> str:
    """16-bit floats are held as their bits."""
    if dtype is float32 or dtype is float64:
        element = "float" if dtype is float32 else "double"
    else:
        element = "i1" if dtype is bool_ else f"i{8 * dtype.itemsize}"
    return element if lanes == 1 else f"<{lanes} x {element}>"


def overload(dtype: DType, lanes: int) -> str:
    """How the name of an intrinsic spells a type."""
    letter = "f" if dtype is float32 or dtype is float64 else "i"
    return f"{'' if lanes == 1 else f'v{lanes}'}{letter}{8 * dtype.itemsize}"


def literal(value: float, dtype: DType) -> str:
    if dtype is float32 or dtype is float64:
        return "0x" + struct.pack(">d", dtype.numpy.type(value)).hex()
    return str(int(value))


def _arithmetic(
    on_floats: str, on_signed: str, on_unsigned: str | None = None, *, reflected: bool = False
) -> Callable[[Vec, Number], Vec]:
    def emit(self: Vec, other: Number) -> Vec:
        x, y = self.beside(other)[:: -1 if reflected else 1]
        opcode = x.by_kind(on_floats, on_signed, on_unsigned or on_signed)
        dtype = bool_ if "cmp" in opcode else x.dtype
        return x.code.value(dtype, x.lanes, f"{opcode} {x}, {y.name}")

    return emit


class Vec:
    """A scalar, or a vector of `lanes` elements. Scalars and Python numbers stretch to vectors."""

    __slots__ = ("code", "dtype", "lanes", "name", "type")

    def __init__(self, code: Function, dtype: DType, lanes: int, name: str) -> None:
        self.code = code
        self.dtype = dtype
        self.lanes = lanes
        self.name = name
        self.type = type_name(dtype, lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def renamed(self, name: str) -> Vec:
        return Vec(self.code, self.dtype, self.lanes, name)

    def by_kind(self, floats: str, signed: str, unsigned: str) -> str:
        return {"float": floats, "signed": signed}.get(self.dtype.kind, unsigned)

    def splat(self, lanes: int) -> Vec:
        if self.lanes >= lanes:
            return self
        if not self.name.startswith("%"):
            return Vec(self.code, self.dtype, lanes, f"splat ({self})")
        vector = type_name(self.dtype, lanes)
        first = self.code.value(self.dtype, lanes, f"insertelement {vector} poison, {self}, i32 0")
        spread = f"shufflevector {first}, {vector} poison, <{lanes} x i32> zeroinitializer"
        return self.code.value(self.dtype, lanes, spread)

    def beside(self, *others: Number) -> list[Vec]:
        """Itself and `others`, all with the same number of lanes."""
        values = [self, *(self.code.const(other, self.dtype) for other in others)]
        lanes = max(value.lanes for value in values)
        return [value.splat(lanes) for value in values]

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", reflected=True)
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __truediv__, __rtruediv__ = _arithmetic("fdiv", ""), _arithmetic("fdiv", "", reflected=True)
    #: These two round toward zero, as the processor does.
    __floordiv__, __mod__ = _arithmetic("", "sdiv", "udiv"), _arithmetic("frem", "srem", "urem")
    __and__, __or__, __xor__ = _arithmetic("", "and"), _arithmetic("", "or"), _arithmetic("", "xor")
    __lshift__, __rshift__ = _arithmetic("", "shl"), _arithmetic("", "ashr", "lshr")
    __lt__ = _arithmetic("fcmp olt", "icmp slt", "icmp ult")
    __le__ = _arithmetic("fcmp ole", "icmp sle", "icmp ule")
    __gt__ = _arithmetic("fcmp ogt", "icmp sgt", "icmp ugt")
    __ge__ = _arithmetic("fcmp oge", "icmp sge", "icmp uge")
    eq, ne = _arithmetic("fcmp oeq", "icmp eq"), _arithmetic("fcmp une", "icmp ne")

    def __bool__(self) -> bool:
        raise TypeError("The value is not known while emitting: use `select` or `Function.when`.")

    def __neg__(self) -> Vec:
        if self.dtype.is_floating_point:
            return self.code.value(self.dtype, self.lanes, f"fneg {self}")
        return 0 - self

    def __invert__(self) -> Vec:
        return self ^ -1

    def select(self, if_true: Number, if_false: Number, dtype: DType = int64) -> Vec:
        """For a boolean. `dtype` counts only if both choices are Python numbers."""
        like = next((x for x in (if_true, if_false) if isinstance(x, Vec)), None)
        x, y = self.code.const(if_true, like.dtype if like is not None else dtype).beside(if_false)
        lanes = max(self.lanes, x.lanes)
        choice = f"select {self.splat(lanes)}, {x.splat(lanes)}, {y.splat(lanes)}"
        return self.code.value(x.dtype, lanes, choice)

    def intrinsic(self, name: str, *others: Number) -> Vec:
        """Call `llvm.name`, whose operands and result all have one type."""
        operands = self.beside(*others)
        lanes = operands[0].lanes
        call = self.code.declared(
            f"llvm.{name}.{overload(self.dtype, lanes)}", operands[0].type, operands
        )
        return self.code.value(self.dtype, lanes, call)

    def fma(self, factor: Number, addend: Number) -> Vec:
        return self.intrinsic("fmuladd", factor, addend)

    def convert(self, opcode: str, dtype: DType) -> Vec:
        """Apply one of LLVM's conversions, such as "zext" or "bitcast"."""
        target = type_name(dtype, self.lanes)
        return self.code.value(dtype, self.lanes, f"{opcode} {self} to {target}")

    def as_type(self, type: str, opcode: str = "bitcast") -> Vec:
        """Convert to an LLVM type that has no dtype here, for an instruction that needs it."""
        converted = self.renamed(self.code.assign(f"{opcode} {self} to {type}"))
        converted.type = type
        return converted

    def shuffle(self, other: Vec, picks: Sequence[int]) -> Vec:
        """The lanes at `picks` of itself followed by `other`."""
        if len(picks) == 1:
            return self.code.value(self.dtype, 1, f"extractelement {self}, i32 {picks[0]}")
        order = self.code.vector(picks, int32)
        return self.code.value(self.dtype, len(picks), f"shufflevector {self}, {other}, {order}")


def smaller(x: Int, y: Int) -> Int:
    if isinstance(x, Vec):
        return x.intrinsic("smin", y)
    return y.intrinsic("smin", x) if isinstance(y, Vec) else min(x, y)


def times(x: Int, y: Int) -> Int:
    for a, b in ((x, y), (y, x)):
        if isinstance(a, int) and a in (0, 1):
            return a and b
    return x * y


class Pointer:
    """The address of an element. Booleans take a byte each in memory."""

    __slots__ = ("code", "dtype", "name")
    type = "ptr"

    def __init__(self, code: Function, dtype: DType, name: str) -> None:
        self.code = code
        self.dtype = dtype
        self.name = name

    def __str__(self) -> str:
        return f"ptr {self.name}"

    def renamed(self, name: str) -> Pointer:
        return Pointer(self.code, self.dtype, name)

    def to(self, dtype: DType) -> Pointer:
        return Pointer(self.code, dtype, self.name)

    @property
    def _stored(self) -> DType:
        return uint8 if self.dtype is bool_ else self.dtype

    def __add__(self, elements: Int) -> Pointer:
        if isinstance(elements, int) and not elements:
            return self
        return self.renamed(self._offset(self.code.const(elements, int64)))

    def _offset(self, elements: Vec) -> str:
        return self.code.assign(f"getelementptr {type_name(self._stored)}, {self}, {elements}")

    def __getitem__(self, index: Int) -> Vec:
        return (self + index).load()

    def __setitem__(self, index: Int, value: Number) -> None:
        (self + index).store(self.code.const(value, self.dtype))

    def follow(self, index: Int, dtype: DType) -> Pointer:
        """The pointer that is stored at `index` of these int64 words."""
        return Pointer(self.code, dtype, self.code.assign(f"load ptr, {self + index}"))

    def load(self, lanes: int = 1, mask: Vec | None = None, offsets: Vec | None = None) -> Vec:
        """Consecutive elements, or those at `offsets`. Lanes outside `mask` read nothing: zero."""
        dtype, vector = self._stored, type_name(self._stored, lanes)
        if mask is None and offsets is None:
            text = f"load {vector}, {self}, align {dtype.itemsize}"
        else:
            name, operands = self._masked("load", "gather", lanes, mask, offsets)
            text = self.code.declared(
                name, vector, [*operands, self.code.const(0, dtype).splat(lanes)]
            )
        value = self.code.value(dtype, lanes, text)
        return value.ne(0) if self.dtype is bool_ else value

    def store(self, value: Vec, mask: Vec | None = None, offsets: Vec | None = None) -> None:
        value = value.convert("zext", uint8) if self.dtype is bool_ else value
        if mask is None and offsets is None:
            self.code.emit(f"store {value}, {self}, align {value.dtype.itemsize}")
        else:
            name, operands = self._masked("store", "scatter", value.lanes, mask, offsets)
            self.code.emit(self.code.declared(name, "void", [value, *operands]))

    def prefetch(self) -> None:
        read, second_level, data = (self.code.const(n, int32) for n in (0, 2, 1))
        self.code.emit(
            self.code.declared("llvm.prefetch.p0", "void", [self, read, second_level, data])
        )

    def _masked(
        self, in_a_row: str, apart: str, lanes: int, mask: Vec | None, offsets: Vec | None
    ) -> tuple[str, list[Vec | Pointer]]:
        place: Vec | Pointer = self
        name = f"llvm.masked.{in_a_row}.{overload(self._stored, lanes)}.p0"
        if offsets is not None:
            place = offsets.renamed(self._offset(offsets))
            place.type = f"<{lanes} x ptr>"
            name = f"llvm.masked.{apart}.{overload(self._stored, lanes)}.v{lanes}p0"
        mask = self.code.const(1, bool_).splat(lanes) if mask is None else mask
        return name, [place, self.code.const(self.dtype.itemsize, int32), mask]
