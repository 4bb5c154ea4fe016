"""Write one tile of a sweep of attention. What a block owns runs down the rows of each tile."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

from treadle.backends.cuda.attention import Sweep
from treadle.backends.cuda.operations import cast, constant, dot, operate
from treadle.backends.cuda.source import Tile
from treadle.backends.cuda.tiling import Tiling, head_side
from treadle.compiler.kernel import Instr
from treadle.ir.dtypes import bool_


def write_sweep(batch: Tile, stage: Sweep, tiling: Tiling, row: str, precision: str) -> None:
    writer = _Writer(batch, stage, tiling, row, precision)
    {"forward": _forward, "query_grad": _query_grad, "key_grads": _key_grads}[stage.name](writer)


def _forward(w: _Writer) -> None:
    """The sums so far are relative to the peak so far, and shrink whenever that rises."""
    code, query = w.code, w.load("query", "qe")
    peak, total, out = w.filled("q", -math.inf), w.filled("q"), w.filled("qv")
    with w.sweeping():
        scores = w.scores(query, w.load("key", "ek"))
        higher = code.let("v", f"tl.maximum({peak}, tl.max({scores}, 1)[:, None])")
        shift = w.finite(higher)
        powers, shrink = w.exp(f"{scores} - {shift}"), w.exp(f"{peak} - {shift}")
        code(f"{peak} = {higher}")
        code(f"{total} = {total} * {shrink} + tl.sum({powers}, 1)[:, None]")
        code(f"{out} = {out} * {shrink}")
        w.add_product(out, w.thinned(powers), w.load("value", "kv"))
    total = code.let("v", f"tl.where({total} == 0, 1.0, {total})")
    w.store("out", "qv", f"{out} * ({operate('div', w.dtype, w.filled('q', 1), total)})")
    w.store("peak", "q", w.finite(peak))
    w.store("log_sum_exp", "q", operate("log", w.dtype, total))


def _query_grad(w: _Writer) -> None:
    query, grad, total = w.load("query", "qe"), w.load("grad", "qv"), w.filled("qe")
    peak, log_sum_exp, level = (w.load(name, "q") for name in ("peak", "log_sum_exp", "level"))
    with w.sweeping():
        key = w.load("key", "ek")
        weights = w.exp(f"{w.scores(query, key)} - {peak} - {log_sum_exp}")
        grad_weights = w.thinned(w.product(grad, w.load("value", "vk")))
        w.add_product(total, f"{weights} * ({grad_weights} - {level})", f"tl.trans({key})")
    w.store("grad_query", "qe", f"{total} * {w.scale}")


def _key_grads(w: _Writer) -> None:
    key, value = w.load("key", "ke"), w.load("value", "kv")
    grad_key, grad_value = w.filled("ke"), w.filled("kv")
    with w.sweeping():
        query, grad = w.load("query", "eq"), w.load("grad", "qv")
        peak, log_sum_exp, level = (w.load(name, "-q") for name in ("peak", "log_sum_exp", "level"))
        weights = w.exp(f"{w.scores(key, query)} - {peak} - {log_sum_exp}")
        w.add_product(grad_value, w.thinned(weights), grad)
        grad_weights = w.thinned(w.product(value, f"tl.trans({grad})"))
        w.add_product(grad_key, f"{weights} * ({grad_weights} - {level})", f"tl.trans({query})")
    w.store("grad_key", "ke", f"{grad_key} * {w.scale}")
    w.store("grad_value", "kv", grad_value)


class _Writer:
    """Tiles go by the letters of their rows and columns; "-" is a single row."""

    def __init__(self, batch: Tile, stage: Sweep, tiling: Tiling, row: str, precision: str) -> None:
        self.batch, self.code, self.stage, self.precision = batch, batch.code, stage, precision
        self.dtype = stage.dtype.compute
        self.scale = self.code.let("v", self._constant(stage.scale))
        self.owned, self.swept = stage.owned, stage.swept
        self.sides = {self.owned: tiling.rows, self.swept: tiling.depth}
        self.sides |= {letter: head_side(stage, letter) for letter in "ev"}
        if stage.causal and self.owned == "q":  # the last queries have most to do, so start first
            row = self.code.let("i", f"{tiling.rows.count - 1} - {row}")
        #: Which tile of each side is meant.
        self.numbers = {self.owned: row, "e": "0", "v": "0"}
        #: The factor of dropout, in this turn of the sweep.
        self.kept: str | None = None

    def _tile(self, letters: str) -> Tile:
        tile = self.batch
        for dimension, letter in enumerate(letters):
            if letter != "-":
                tile = tile.at(self.sides[letter], self.numbers[letter], dimension)
        return tile

    def _constant(self, value: float, shape: str = "[]") -> str:
        return constant(Instr.const(value, self.dtype), shape)

    def filled(self, letters: str, value: float = 0) -> str:
        shape = [*(self.sides[letter].size for letter in letters), 1][:2]
        return self.code.let("total", self._constant(value, str(shape)))

    def load(self, name: str, letters: str) -> str:
        return self._tile(letters).load(self.stage.access(name), whole=True)

    def store(self, name: str, letters: str, x: str) -> None:
        self._tile(letters).store(self.stage.access(name), self.code.let("v", x), self.dtype)

    @contextlib.contextmanager
    def sweeping(self) -> Iterator[None]:
        """A loop over the tiles of the other side, but for those that are causally masked."""
        own, other, row = self.sides[self.owned], self.sides[self.swept], self.numbers[self.owned]
        first, end = "0", str(other.count)
        if self.stage.causal and self.owned == "q":
            reached = f"({row} * {own.size} + {own.size + other.size - 1}) // {other.size}"
            end = f"tl.minimum({reached}, {end})"
        elif self.stage.causal:
            first = f"{row} * {own.size} // {other.size}"
        self.numbers[self.swept] = turn = self.code.name("n")
        with self.code.block(f"for {turn} in range({first}, {end})"):
            if last := len(self.stage.body):
                self.kept = self._tile(self.owned + self.swept).values([last - 1])[last - 1]
            yield

    def scores(self, rows: str, columns: str) -> str:
        """Scaled and masked, and minus infinity beyond the last query and the last key."""
        stage, tile = self.stage, self._tile(self.owned + self.swept)
        scores, conditions = f"{self.product(rows, columns)} * {self.scale}", [tile.mask()]
        if "mask" in stage.names:
            access = stage.access("mask")
            if access.buffer.dtype is bool_:
                conditions.append(tile.load(access))
            else:
                scores += f" + {cast(tile.load(access), access.buffer.dtype, self.dtype)}"
        if stage.causal:
            key, query = (tile.indices[stage.axis(letter)] for letter in "kq")
            conditions.append(f"({key} <= {query})")
        if visible := " & ".join(filter(None, conditions)):
            scores = f"tl.where({visible}, {scores}, {self._constant(-math.inf)})"
        return self.code.let("v", scores)

    def finite(self, peak: str) -> str:
        """Zero for a query that has seen nothing."""
        return self.code.let("v", f"tl.where({peak} == {self._constant(-math.inf)}, 0.0, {peak})")

    def exp(self, x: str) -> str:
        """The hardware's approximation is far more exact than 16-bit weights are."""
        exact = self.stage.dtype is self.dtype
        return self.code.let("v", operate("exp", self.dtype, x) if exact else f"tl.exp({x})")

    def thinned(self, x: str) -> str:
        return self.code.let("v", f"{x} * {self.kept}") if self.kept else x

    def product(self, rows: str, columns: str) -> str:
        """For each query and key, a sum along the head."""
        return self._accumulate(self.filled(self.owned + self.swept), rows, columns)

    def add_product(self, total: str, weights: str, x: str) -> None:
        narrow = cast(f"({weights})", self.dtype, self.stage.dtype)
        self._accumulate(total, self.code.let("v", narrow), x)

    def _accumulate(self, total: str, left: str, right: str) -> str:
        self.code(f"{total} = {dot(self.stage.dtype, self.precision).format(left, right, total)}")
        return total
