"""Counter-based random numbers, written in integer primitives so that they fuse like any others.

A `state` is the int64 pair (seed, number of draws so far). Element `i` of draw `n` is made from
the Philox block with the counter (i, n) and the seed as its key, so it is the same whichever
thread, device or program computes it. Nothing here advances the state.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from treadle.ir.dtypes import DType, bfloat16, float16, float32, float64, int32, int64, uint32
from treadle.ir.lengths import is_counted, most
from treadle.ir.op import Operand
from treadle.ir.primitives.creation import iota
from treadle.ir.primitives.pointwise import (
    add,
    as_dtype,
    bit_and,
    bit_xor,
    cast,
    cos,
    log,
    minimum,
    mul,
    mul_high,
    neg,
    shift_left,
    shift_right,
    sqrt,
    where,
)
from treadle.ir.primitives.views import reshape, subscript
from treadle.ir.types import Shape

_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_ROUNDS = 10
#: The bits of precision of each floating dtype.
DIGITS = {bfloat16: 8, float16: 11, float32: 24, float64: 53}


def philox(counter: Sequence[Operand], key: Sequence[Operand]) -> list[Operand]:
    """Philox4x32-10 (Salmon et al., 2011): four uint32 words from four of counter, two of key."""
    a, b, c, d = counter
    for _ in range(_ROUNDS):
        a, b, c, d = (
            bit_xor(mul_high(c, _MULTIPLIERS[1]), bit_xor(b, key[0])),
            mul(c, _MULTIPLIERS[1]),
            bit_xor(mul_high(a, _MULTIPLIERS[0]), bit_xor(d, key[1])),
            mul(a, _MULTIPLIERS[0]),
        )
        key = [add(word, step) for word, step in zip(key, _KEY_STEPS, strict=True)]
    return [a, b, c, d]


def _low(x: Operand) -> Operand:
    return bit_and(x, 0xFFFFFFFF)


def _high(x: Operand) -> Operand:
    return _low(shift_right(x, 32))


def _halves(x: Operand) -> list[Operand]:
    """The low and the high word of an int64."""
    return [cast(x, dtype=uint32), cast(shift_right(x, 32), dtype=uint32)]


def words(state: Operand, shape: Shape) -> list[Operand]:
    """Four independent uint32 words for each element of `shape`."""
    seed, draw = subscript(state, key=(0,)), subscript(state, key=(1,))
    size = math.prod(shape)
    low, high = _halves(reshape(iota.beside(state, size=size), shape=shape))
    if (most(size) if is_counted(size) else size) <= 1 << 32:
        high = cast(mul(draw, 0), dtype=uint32)  # one zero for all takes work out of the loop
    return philox([low, high, *_halves(draw)], _halves(seed))


def bits(pair: Sequence[Operand], count: int) -> Operand:
    """An integer of `count` random bits, fewer than 64, from a pair of words."""
    if count < 32:
        return cast(shift_right(pair[0], 32 - count), dtype=int32)
    first, second = (cast(word, dtype=int64) for word in pair)
    return add(shift_left(first, count - 32), shift_right(second, 64 - count))


def _fraction(pair: Sequence[Operand], count: int, dtype: DType) -> Operand:
    return mul(cast(bits(pair, count), dtype=dtype), 2.0**-count)


def uniform(state: Operand, shape: Shape, dtype: DType) -> Operand:
    """Uniform on [0, 1), in `dtype.compute`, on a grid that `dtype` holds without rounding to 1."""
    return _fraction(words(state, shape)[:2], DIGITS[dtype], dtype.compute)


def dropout_factors(state: Operand, p: Operand, shape: Shape, dtype: DType) -> Operand:
    """Zero with probability `p`, and otherwise `1 / (1 - p)`."""
    scale = as_dtype(where(p < 1, 1 / (1 - p), 0), dtype)
    return where(uniform(state, shape, float32) < as_dtype(p, float32), 0, scale)


def _minus_log(pair: Sequence[Operand], dtype: DType) -> Operand:
    """`-log(u)` for a `u` that is uniform on (0, 1), so that it is finite and above zero."""
    # Small values of `u` make the tail, and there a float has room for more bits than its digits.
    count = 63 if dtype is float64 else 31
    u = add(_fraction(pair, count, dtype), 2.0 ** -(count + 1))
    return neg(log(minimum(u, 1 - 2.0 ** -DIGITS[dtype])))


def exponential(state: Operand, shape: Shape, dtype: DType) -> Operand:
    """Exponential with mean one, in `dtype.compute`. It is never zero."""
    return _minus_log(words(state, shape)[:2], dtype.compute)


def normal(state: Operand, shape: Shape, dtype: DType) -> Operand:
    """Standard normal, in `dtype.compute`: `sqrt(-2 log u) cos(2 pi v)` (Box and Muller)."""
    block, dtype = words(state, shape), dtype.compute
    radius = sqrt(mul(_minus_log(block[:2], dtype), 2.0))
    return mul(radius, cos(mul(_fraction(block[2:], DIGITS[dtype], dtype), 2 * math.pi)))


def below(state: Operand, shape: Shape, bound: Operand) -> Operand:
    """Uniform on the integers [0, bound), with `bound` and the result read as unsigned int64.

    It multiplies `bound` by a fraction of 96 random bits, word by word, and keeps the whole part.
    That needs no division, and no value is more likely than another by over 2**-32 of its share.
    """
    carry = mul(bound, 0)
    for word in words(state, shape)[:3]:
        word = cast(word, dtype=int64)
        lower = add(mul(word, _low(bound)), _low(carry))
        carry = add(mul(word, _high(bound)), add(_high(lower), _high(carry)))
    return carry
