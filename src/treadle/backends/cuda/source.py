"""Write lines of Triton, and the values of a stage on a tile of its axes."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from treadle.backends.cuda.operations import cast, constant, operate, stored_as
from treadle.backends.cuda.tiling import Side, needed_for
from treadle.compiler.kernel import Access, Buffer, Index, Stage
from treadle.ir.dtypes import DType


class Lines:
    """The body of a function. No name is used twice, since Triton gives each a single type."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._depth = 1
        self._numbers = itertools.count()

    def __call__(self, line: str) -> None:
        self.lines.append("    " * self._depth + line)

    def name(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def let(self, prefix: str, expression: str) -> str:
        name = self.name(prefix)
        self(f"{name} = {expression}")
        return name

    @contextlib.contextmanager
    def block(self, header: str | None) -> Iterator[None]:
        if header:
            self(f"{header}:")
        self._depth += bool(header)
        yield
        self._depth -= bool(header)

    @contextlib.contextmanager
    def loop(self, count: int) -> Iterator[str]:
        counter = self.name("n") if count > 1 else "0"
        with self.block(f"for {counter} in range({count})" if count > 1 else None):
            yield counter

    def digits(self, number: str, bases: Sequence[int]) -> list[str]:
        """`number` as one index for each of `bases`, the last one fastest."""
        digits = []
        for place, base in enumerate(bases):
            below = math.prod(bases[place + 1 :])
            digit = f"{number} // {below}" if below > 1 else number
            digit += f" % {base}" if math.prod(bases[:place]) > 1 else ""
            digits.append("0" if base == 1 else digit if digit == number else self.let("i", digit))
        return digits

    def barrier(self) -> None:
        """What the threads of the block have stored so far, all of them see from here on."""
        self("tl.debug_barrier()")


def _times(x: str, factor: int) -> str:
    return "0" if x == "0" or not factor else x if factor == 1 else f"{x} * {factor}"


def _sum(terms: Iterable[str]) -> str:
    return " + ".join(term for term in terms if term != "0") or "0"


class Tile:
    """Some indices of a stage's axes, within one task: for each axis one, a column or a row."""

    def __init__(
        self, code: Lines, stage: Stage, task: Sequence[str], pointers: Mapping[Buffer, str]
    ) -> None:
        self.code, self.stage, self.task, self.pointers = code, stage, task, pointers
        self.indices: dict[int, str] = {}
        self.shape = [1, 1]
        #: The conditions under which an element exists, each with the axes that it is about.
        self.bounds: list[tuple[Sequence[int], str]] = []
        #: Whether a position may not fit into 32 bits.
        self.is_vast = max(math.prod(stage.extents) * (not stage.factors), _reach(stage)) >= 1 << 30

    def at(self, side: Side, number: str, dimension: int | None = None) -> Tile:
        """This and the tile `number` of `side` along `dimension`; or with None, that one index."""
        code, stage = self.code, self.stage
        tile = Tile(code, stage, self.task, self.pointers)
        tile.indices, tile.shape, tile.bounds = dict(self.indices), [*self.shape], [*self.bounds]
        flat = self._widened(number)
        if dimension is not None:
            tile.shape[dimension] = size = side.size // side.slices
            terms = [
                _times(flat, side.size),
                self._lanes(size, ("[:, None]", "[None, :]")[dimension]),
            ]
            if side.slices > 1:
                tile.shape.insert(0, side.slices)
                terms.append(_times(self._lanes(side.slices, "[:, None, None]"), size))
            flat = code.let("i", _sum(terms))
            if side.total % side.size:
                tile.bounds.append((side.axes, code.let("m", f"{flat} < {side.total}")))
        extents = [stage.block[axis] for axis in side.axes]
        tile.indices.update(zip(side.axes, code.digits(flat, extents), strict=True))
        for (axis, block), task in zip(stage.cuts, self.task, strict=True):
            if axis in side.axes and stage.extents[axis] % block:
                whole = _sum([_times(self._widened(task), block), tile.indices[axis]])
                tile.bounds.append(([axis], code.let("m", f"{whole} < {stage.extents[axis]}")))
        return tile

    def _lanes(self, count: int, direction: str) -> str:
        return self._widened(f"tl.arange(0, {count})") + direction

    def _widened(self, number: str) -> str:
        return f"tl.cast({number}, tl.int64)" if self.is_vast and number != "0" else number

    def mask(self, axes: Iterable[int] | None = None) -> str | None:
        """Which elements exist, as far as `axes` go."""
        wanted = None if axes is None else set(axes)
        bounds = [name for of, name in self.bounds if wanted is None or wanted.intersection(of)]
        return " & ".join(bounds) or None

    def position(self, index: Index) -> str:
        tasks = map(_times, map(self._widened, self.task), index.steps)
        axes = (_times(self.indices[axis], n) for axis, n in enumerate(index.strides) if n)
        return _sum([str(index.offset), *tasks, *axes])

    def address(self, access: Access, offset: str = "0") -> str:
        position = _sum([self.position(access.at), offset])
        return self.pointers[access.buffer] + ("" if position == "0" else f" + ({position})")

    def whole(self, x: str) -> str:
        return f"tl.broadcast_to({x}, {self.shape})"

    def load(self, access: Access, offset: str = "0", *, whole: bool = False) -> str:
        """With `whole` it fills the tile, with zeros where that has no elements."""
        address = self.address(access, offset)
        moving = (a for a, n in enumerate(access.at.strides) if n and self.indices[a] != "0")
        mask = self.mask(None if whole else moving)
        address = self.whole(address) if whole or (mask and " & " in mask) else address
        loaded = f"tl.load({address}, {mask}, 0)" if mask else f"tl.load({address})"
        return self.code.let("v", cast(loaded, stored_as(access.buffer.dtype), access.buffer.dtype))

    def store(self, access: Access, x: str, dtype: DType, offset: str = "0") -> None:
        wanted = access.buffer.dtype
        x = cast(cast(x, dtype, wanted), wanted, stored_as(wanted))
        self.code(f"tl.store({self.whole(self.address(access, offset))}, {x}, {self.mask()})")

    def values(self, results: Iterable[int], product: str = "") -> dict[int, str]:
        """The names of the stage's instructions at `results`, and of all that lead to them."""
        body, names = self.stage.body, dict[int, str]()
        for position in needed_for(self.stage, results):
            instr = body[position]
            operands = [names[arg] for arg in instr.args]
            if instr.op == "load":
                names[position] = self.load(instr.attr, *operands)
                continue
            if instr.op == "product":
                expression = product
            elif instr.op == "const":
                expression = constant(instr)
            elif instr.op == "index":
                expression = f"tl.cast({self.position(instr.attr)}, tl.int64)"
            elif instr.op == "cast":
                expression = cast(operands[0], body[instr.args[0]].dtype, instr.dtype)
            else:
                expression = operate(instr.op, body[instr.args[-1]].dtype, *operands)
            names[position] = self.code.let("v", expression)
        return names


def _reach(stage: Stage) -> int:
    indices = [a.at for a in stage.accesses] + [i.attr for i in stage.body if i.op == "index"]
    ends = [abs(end) for index in indices for end in index.reach(stage.extents)]
    return max(*ends, *(access.buffer.size for access in stage.accesses))
