"""The inner parts of every matrix product: the register tile and the packing of its operands."""

from __future__ import annotations

from enum import IntEnum
from typing import Literal

from treadle.backends.cpu.builder import Carried, Function, VectorLoop
from treadle.backends.cpu.operations import cast
from treadle.backends.cpu.values import Int, Vec, smaller, times, type_name
from treadle.ir.dtypes import DType, float32, int32, int64

#: Along which of its axes a panel's elements are neighbours in memory.
Grain = Literal["across", "along", "neither"]


class Earlier(IntEnum):
    """What a tile does with the sums that it finds in `c`."""

    IGNORE = 0
    #: Add its own to them in the end, which loses fewer digits.
    ADD = 1
    #: Go on from them, so that it makes no difference where the depth was divided.
    CONTINUE = 2


def tile(dtype: DType, lanes: int, rows: int, vectors: int, paired: bool, ragged: bool) -> str:
    """`c[i, j] (+)= sum over s, k of a[i, s, k] * b[s, k, j]`, with the sums held in registers.

    Rows beyond the `valid` ones repeat the last, and if it is `ragged`, the last vector ends at
    `width`. So one tile serves edges too. If `paired`, each element of `a` and `b` is two bfloat16
    numbers that follow each other along `k`. Its argument `earlier` is an `Earlier`.
    """
    code = Function()
    a, b, c = (code.pointer_parameter(dtype) for _ in range(3))
    valid, width, earlier, depth, sweeps, c_row, a_row, a_k, a_sweep, b_k, b_sweep = (
        code.integer_parameter() for _ in range(11)
    )
    numbers = [i and smaller(i, valid - 1) for i in range(rows)]
    starts = [a + times(i, a_row) for i in numbers]
    masks: list[Vec | None] = [None] * vectors
    if ragged:
        rest = (width - (vectors - 1) * lanes).convert("trunc", int32)
        masks[-1] = code.vector(range(lanes), int32) < rest
    multiply_add = _add_two_products if paired else Vec.fma
    zero = code.const(0, dtype).splat(lanes)
    sums = {(i, j): Carried(zero) for i in range(rows) for j in range(vectors)}
    with code.when(earlier.eq(Earlier.CONTINUE), list(sums.values())):
        lines = [c + times(i, c_row) for i in numbers]
        for (i, j), total in sums.items():
            total.value = (lines[i] + j * lanes).load(lanes, masks[j])

    with code.loop(sweeps, 1, list(sums.values())) as sweep:
        offset, line = Carried(sweep * a_sweep), Carried(b + sweep * b_sweep)
        with code.loop(depth, 1, [offset, line, *sums.values()]):
            right = [(line.value + j * lanes).load(lanes, masks[j]) for j in range(vectors)]
            for i, start in enumerate(starts):
                left = start[offset.value].splat(lanes)
                for j in range(vectors):
                    sums[i, j].value = multiply_add(left, right[j], sums[i, j].value)
            offset.value += a_k
            line.value += b_k

    lines = [c + times(i, c_row) for i in numbers]
    with code.when(earlier.eq(Earlier.ADD), list(sums.values())):
        for (i, j), total in sums.items():
            total.value += (lines[i] + j * lanes).load(lanes, masks[j])
    for (i, j), total in sums.items():
        (lines[i] + j * lanes).store(total.value, masks[j])
    return code.finish()


def _add_two_products(x: Vec, y: Vec, total: Vec) -> Vec:
    code, pairs = x.code, [z.as_type(f"<{2 * z.lanes} x bfloat>") for z in (x, y)]
    call = code.declared("llvm.x86.avx512bf16.dpbf16ps.512", total.type, [total, *pairs])
    return code.value(total.dtype, total.lanes, call)


def pack(dtype: DType, lanes: int, grain: Grain, paired: bool) -> str:
    """`panel[k * pitch + j] = source[k * k_stride + j * j_stride]`, in the dtype for computing.

    It writes whole vectors, and up to `lanes` lines beyond `depth`, with values of no meaning. If
    `paired`, nothing is converted: each line of the panel holds two values of `k`.
    """
    code = Function()
    source, panel = code.pointer_parameter(dtype), code.pointer_parameter(dtype.compute)
    depth, width, k_stride, j_stride, pitch = (code.integer_parameter() for _ in range(5))

    if grain == "along":
        along = VectorLoop(code, depth, lanes << paired)
        with code.loop(width, lanes) as j:
            lines = [source + smaller(j + i, width - 1) * j_stride for i in range(lanes)]

            def turn(k: Int, mask: Vec | None) -> None:
                loaded = [(line + k).load(along.lanes, mask) for line in lines]
                square = [_as_words(x) if paired else cast(x, dtype.compute) for x in loaded]
                target = panel + (pitch * (k >> paired) + j)
                for line in _transposed(square):
                    target.store(line)
                    target += pitch

            along.run(turn)
        return code.finish()

    across = VectorLoop(code, width, lanes)
    offsets = None if grain == "across" else code.vector(range(lanes), int64) * j_stride
    with code.loop(depth, 1 << paired) as k:
        target = panel + (k >> paired) * pitch

        def move(j: Int, mask: Vec | None) -> None:
            def line(k: Int) -> Vec:
                start = source + (k_stride * k + (j if offsets is None else j_stride * j))
                return start.load(lanes, mask, offsets)

            if paired:
                second = (k + 1 < depth).select(line(smaller(k + 1, depth - 1)), 0)
                in_turn = [i // 2 + i % 2 * lanes for i in range(2 * lanes)]
                (target + j).store(_as_words(line(k).shuffle(second, in_turn)))
            else:
                (target + j).store(cast(line(k), dtype.compute))

        across.run(move)
    return code.finish()


def _as_words(halves: Vec) -> Vec:
    words = type_name(float32, halves.lanes // 2)
    return halves.code.value(float32, halves.lanes // 2, f"bitcast {halves} to {words}")


def _transposed(square: list[Vec]) -> list[Vec]:
    """Swap the off-diagonal blocks of size 1, then of size 2, 4, and so on."""
    size, lines = len(square), list(square)
    for block in (1 << level for level in range(size.bit_length() - 1)):
        upper = [size + j - block if j & block else j for j in range(size)]
        lower = [size + j if j & block else j + block for j in range(size)]
        for i in (i for i in range(size) if not i & block):
            x, y = lines[i], lines[i + block]
            lines[i], lines[i + block] = x.shuffle(y, upper), x.shuffle(y, lower)
    return lines
