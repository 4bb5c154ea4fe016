"""Random tensors. Each call is one draw of its generator, whatever its size."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from treadle.backends.base import Backend
from treadle.backends.cpu import CPU
from treadle.core.fused import shared_backend
from treadle.core.tensor import Tensor
from treadle.ir.dtypes import DType, bool_, float32, float64, int64
from treadle.ir.lengths import bit_length
from treadle.ir.primitives import random
from treadle.ir.primitives.control import check
from treadle.ir.primitives.creation import iota
from treadle.ir.primitives.ordering import count_before, is_short, order, sort_keys
from treadle.ir.primitives.pointwise import where
from treadle.ir.spans import whole
from treadle.ir.types import DTypeError, Scalar, Shape, ShapeError, broadcast_shapes
from treadle.ops.arguments import (
    DeviceLike,
    DTypeLike,
    as_backend,
    as_dtype,
    as_int,
    as_number,
    as_shape,
    check_floating,
    one_shape,
)
from treadle.ops.complex import view_as_complex, view_as_real
from treadle.ops.declaration import function, method, operation
from treadle.ops.generator import Draw, Generator
from treadle.ops.limits import LARGEST
from treadle.ops.promotion import get_default_dtype, number_as, result_type, to_dtype


def _require(valid: Tensor, values: Tensor, message: str) -> None:
    """Raise `message`, with one of the offending `values` for its `{}`, unless all are `valid`."""
    if 0 not in values._shape:
        culprit = where(valid, -math.inf, to_dtype(values, float64)).amax()
        check(~valid.all(), culprit, error=RuntimeError, message=message)


# Floats.


@Draw
def _rand(state: Tensor, *, shape: Shape, dtype: DType) -> Tensor:
    return to_dtype(random.uniform(state, shape, dtype), dtype)


@Draw
def _randn(state: Tensor, *, shape: Shape, dtype: DType) -> Tensor:
    return to_dtype(random.normal(state, shape, dtype), dtype)


_HALF_VARIANCE = 0.5**0.5


def _floats(
    name: str,
    draw: Draw,
    usual: DType,
    backend: Backend,
    sizes: Sequence[Any],
    size: Sequence[int] | None = None,
    generator: Generator | None = None,
    dtype: DTypeLike = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    shape, wanted = one_shape(name, sizes, size), as_dtype(name, dtype, usual)
    if not wanted.is_inexact:
        raise DTypeError(f"{name}: expected a floating dtype, but got {wanted.name}.")
    params = {"shape": (*shape, 2) if wanted.is_complex else shape, "dtype": wanted.to_real()}
    result = draw.new(generator, as_backend(device, backend), (), params)
    if wanted.is_complex:  # each part has half of a normal number's variance
        result = view_as_complex(result) * (_HALF_VARIANCE if draw is _randn else 1)
    return result.requires_grad_() if requires_grad else result


@function
def rand(*sizes: Any, **options: Any) -> Tensor:
    """Uniform on [0, 1). Options: generator, dtype, device, requires_grad."""
    return _floats("rand", _rand, get_default_dtype(), CPU, sizes, **options)


@function
def randn(*sizes: Any, **options: Any) -> Tensor:
    """Standard normal. Options: generator, dtype, device, requires_grad."""
    return _floats("randn", _randn, get_default_dtype(), CPU, sizes, **options)


@function(memory_format=True)
def rand_like(input: Tensor, **options: Any) -> Tensor:
    """`rand`, with the shape, dtype and device of `input`."""
    backend = input._storage.backend
    return _floats("rand_like", _rand, input.dtype, backend, (input._shape,), **options)


@function(memory_format=True)
def randn_like(input: Tensor, **options: Any) -> Tensor:
    """`randn`, with the shape, dtype and device of `input`."""
    backend = input._storage.backend
    return _floats("randn_like", _randn, input.dtype, backend, (input._shape,), **options)


@Draw
def _uniform(state: Tensor, low: Tensor, high: Tensor, *, shape: Shape, dtype: DType) -> Tensor:
    start, width = to_dtype(low, dtype.compute), to_dtype(high - low, dtype.compute)
    result = to_dtype(start + random.uniform(state, shape, dtype) * width, dtype)
    # Rounding can reach the open end.
    return where(result < to_dtype(high, dtype), result, to_dtype(low, dtype))


@method
def _uniform_(
    self: Tensor, a: float = 0, to: float = 1, *, generator: Generator | None = None
) -> Tensor:
    """Fill with values that are uniform on [a, to)."""
    if self.dtype.is_complex:
        view_as_real(self).uniform_(a, to, generator=generator)
        return self
    check_floating("uniform_", self)
    low, high = float(as_number("uniform_", a)), float(as_number("uniform_", to))
    limit = LARGEST[self.dtype]
    if not (-limit <= low <= high <= limit and high - low <= limit):
        raise RuntimeError(
            f"uniform_: expected an ascending range that fits {self.dtype.name}, but got "
            f"[{low}, {high})."
        )
    return _uniform.fill(generator, self, (low, high))


@Draw
def _normal(state: Tensor, mean: Tensor, std: Tensor, *, shape: Shape, dtype: DType) -> Tensor:
    _require(std >= 0, std, "normal: expected std >= 0, but got {}.")
    noise = random.normal(state, shape, dtype)
    return to_dtype(to_dtype(mean, noise.dtype) + to_dtype(std, noise.dtype) * noise, dtype)


def _parameter(name: str, value: Any) -> Tensor | float:
    return value if isinstance(value, Tensor) else float(as_number(name, value))


@function
def normal(
    mean: Tensor | float = 0.0,
    std: Tensor | float = 1.0,
    size: Sequence[int] | None = None,
    *,
    generator: Generator | None = None,
    dtype: DTypeLike = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """Normal with the given `mean` and `std`: tensors that broadcast, or two numbers and a `size`.

    No gradient flows through a draw. For one that does, write `mean + std * randn_like(mean)`.
    """
    mean, std = _parameter("normal", mean), _parameter("normal", std)
    tensors = [x for x in (mean, std) if isinstance(x, Tensor)]
    if size is not None:
        shape, usual = as_shape("normal", (size,)), get_default_dtype()
    elif tensors:
        shape, usual = (
            broadcast_shapes("normal", *(x._shape for x in tensors)),
            result_type(*tensors),
        )
    else:
        raise TypeError("normal: expected a size, since neither mean nor std is a tensor.")
    if size is not None and any(x._shape for x in tensors):
        raise TypeError("normal: expected numbers for mean and std, since a size is given.")
    wanted = as_dtype("normal", dtype, usual)
    if not wanted.is_floating_point:
        raise DTypeError(f"normal: expected a floating dtype, but got {wanted.name}.")
    backend = as_backend(device, shared_backend("normal", tensors))
    result = _normal.new(generator, backend, (mean, std), {"shape": shape, "dtype": wanted})
    return result.requires_grad_() if requires_grad else result


@method
def _normal_(
    self: Tensor, mean: float = 0, std: float = 1, *, generator: Generator | None = None
) -> Tensor:
    """Fill with draws from N(mean, std^2)."""
    if self.dtype.is_complex:
        view_as_real(self).normal_(mean, std * _HALF_VARIANCE, generator=generator)
        return self
    check_floating("normal_", self)
    mean, std = float(as_number("normal_", mean)), float(as_number("normal_", std))
    return _normal.fill(generator, self, (mean, std))


@Draw
def _exponential(state: Tensor, rate: Tensor, *, shape: Shape, dtype: DType) -> Tensor:
    _require(rate > 0, rate, "exponential_: expected lambd > 0, but got {}.")
    return to_dtype(random.exponential(state, shape, dtype) / to_dtype(rate, dtype.compute), dtype)


@method
def _exponential_(self: Tensor, lambd: float = 1, *, generator: Generator | None = None) -> Tensor:
    """Fill with values of the density `lambd * exp(-lambd * x)`."""
    check_floating("exponential_", self)
    return _exponential.fill(generator, self, (float(as_number("exponential_", lambd)),))


@Draw
def _log_normal(state: Tensor, mean: Tensor, std: Tensor, *, shape: Shape, dtype: DType) -> Tensor:
    _require(std > 0, std, "log_normal_: expected std > 0, but got {}.")
    noise = random.normal(state, shape, dtype)
    return to_dtype((to_dtype(mean, noise.dtype) + to_dtype(std, noise.dtype) * noise).exp(), dtype)


@method
def _log_normal_(
    self: Tensor, mean: float = 1, std: float = 2, *, generator: Generator | None = None
) -> Tensor:
    """Fill with values whose logarithms are drawn from N(mean, std^2)."""
    check_floating("log_normal_", self)
    mean, std = float(as_number("log_normal_", mean)), float(as_number("log_normal_", std))
    return _log_normal.fill(generator, self, (mean, std))


@Draw
def _cauchy(state: Tensor, median: Tensor, sigma: Tensor, *, shape: Shape, dtype: DType) -> Tensor:
    _require(sigma > 0, sigma, "cauchy_: expected sigma > 0, but got {}.")
    angle = (random.uniform(state, shape, float64) - 0.5) * math.pi
    return to_dtype(median + sigma * angle.tan(), dtype)


@method
def _cauchy_(
    self: Tensor, median: float = 0, sigma: float = 1, *, generator: Generator | None = None
) -> Tensor:
    """Fill with draws from the Cauchy distribution, whose quartiles are `median ± sigma`."""
    check_floating("cauchy_", self)
    median, sigma = float(as_number("cauchy_", median)), float(as_number("cauchy_", sigma))
    return _cauchy.fill(generator, self, (median, sigma))


@Draw
def _geometric(state: Tensor, p: Tensor, *, shape: Shape, dtype: DType) -> Tensor:
    _require((p > 0) & (p < 1), p, "geometric_: expected p in (0, 1), but got {}.")
    return to_dtype((random.exponential(state, shape, float64) / -(-p).log1p()).ceil(), dtype)


@method
def _geometric_(self: Tensor, p: float, *, generator: Generator | None = None) -> Tensor:
    """Fill with the number of trials, each of probability `p`, up to the first success."""
    return _geometric.fill(generator, self, (float(as_number("geometric_", p)),))


# Integers.


def _whole_numbers(dtype: DType) -> range:
    """The run of consecutive integers that `dtype` holds exactly."""
    if dtype is bool_:
        return range(2)
    if dtype.is_floating_point:
        limit = 1 << random.DIGITS[dtype]
        return range(-limit, limit + 1)
    return range(np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max + 1)


@functools.lru_cache(256)
def _span(name: str, low: int, high: int, dtype: DType) -> Scalar:
    """`high - low` as an int64, if `dtype` holds all of the integers between them."""
    exact = _whole_numbers(dtype)
    if low < exact.start or high > exact.stop or high - low >= 1 << 64:
        raise RuntimeError(f"{name}: the integers [{low}, {high}) do not fit into {dtype.name}.")
    return number_as(high - low, int64)


@Draw
def _randint(state: Tensor, low: Tensor, span: Tensor, *, shape: Shape, dtype: DType) -> Tensor:
    return to_dtype(random.below(state, shape, span) + low, dtype)


@function
def randint(
    low: Any = 0,
    high: Any = None,
    size: Any = None,
    *,
    generator: Generator | None = None,
    dtype: DTypeLike = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """`randint(high, size)` or `randint(low, high, size)`: uniform on [low, high)."""
    if size is None:
        low, high, size = 0, low, high
    elif high is None:
        low, high = 0, low
    if not isinstance(size, (tuple, list)):
        raise TypeError(f"randint: expected a size such as (3,), but got {size!r}.")
    low, high = as_int("randint", low), as_int("randint", high)
    if low >= high:
        raise RuntimeError(f"randint: expected low < high, but got {low} and {high}.")
    shape, wanted = as_shape("randint", (size,)), as_dtype("randint", dtype, int64)
    span, constants = _span("randint", low, high, wanted), {"shape": shape, "dtype": wanted}
    result = _randint.new(generator, as_backend(device), (low, span), constants)
    return result.requires_grad_() if requires_grad else result


@function(memory_format=True)
def randint_like(
    input: Tensor,
    low: int = 0,
    high: int | None = None,
    *,
    dtype: DTypeLike = None,
    device: DeviceLike = None,
    **options: Any,
) -> Tensor:
    """`randint`, with the shape, dtype and device of `input`."""
    dtype, device = dtype or input.dtype, input.device if device is None else device
    return randint(low, high, input._shape, dtype=dtype, device=device, **options)


@method
def _random_(
    self: Tensor,
    low: int | None = None,
    to: int | None = None,
    *,
    generator: Generator | None = None,
) -> Tensor:
    """Fill with integers: `random_(to)`, `random_(low, to)`, or from zero to the limit."""
    if to is None:
        low, to = 0, low
    high = _whole_numbers(self.dtype).stop if to is None else as_int("random_", to)
    if (low := as_int("random_", low or 0)) >= high:
        raise RuntimeError(f"random_: expected low < to, but got {low} and {high}.")
    return _randint.fill(generator, self, (low, _span("random_", low, high, self.dtype)))


@Draw
def _randperm(state: Tensor, *, size: int, dtype: DType) -> Tensor:
    """Sort random keys that carry their own position in their low bits."""
    width = bit_length(size - 1)
    keys = random.bits(random.words(state, (size,))[:2], 63) >> width << width
    if is_short((size,), 0):
        return to_dtype(order(keys, axis=0, descending=False, ranks=whole(size)), dtype)
    return to_dtype(sort_keys(keys | iota.beside(state, size=size)) & ((1 << width) - 1), dtype)


@function
def randperm(
    n: int,
    *,
    generator: Generator | None = None,
    dtype: DTypeLike = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """The integers [0, n) in a random order."""
    (n,), wanted = as_shape("randperm", (n,)), as_dtype("randperm", dtype, int64)
    _span("randperm", 0, n, wanted)
    result = _randperm.new(generator, as_backend(device), (), {"size": n, "dtype": wanted})
    return result.requires_grad_() if requires_grad else result


# Choices.


@Draw
def _bernoulli(state: Tensor, p: Tensor, *, shape: Shape, dtype: DType) -> Tensor:
    _require((p >= 0) & (p <= 1), p, "bernoulli: expected probabilities in [0, 1], but got {}.")
    precision = float64 if dtype is float64 else float32
    return to_dtype(random.uniform(state, shape, precision) < to_dtype(p, precision), dtype)


def _probabilities(name: str, like: Tensor, p: Any) -> Tensor | float:
    p = _parameter(name, p)
    if isinstance(p, Tensor):
        check_floating(name, p)
        if broadcast_shapes(name, like._shape, p._shape) != like._shape:
            raise ShapeError(
                f"{name}: shape {list(p._shape)} does not stretch to {list(like._shape)}."
            )
    return p


@operation
def bernoulli(
    input: Tensor, p: float | None = None, *, generator: Generator | None = None
) -> Tensor:
    """Ones with the probabilities in `input`, or with the probability `p`, and otherwise zeros."""
    chances = _probabilities("bernoulli", input, input if p is None else p)
    constants = {"shape": input._shape, "dtype": input.dtype}
    return _bernoulli.new(generator, input._storage.backend, (chances,), constants)


@method
def _bernoulli_(
    self: Tensor, p: Tensor | float = 0.5, *, generator: Generator | None = None
) -> Tensor:
    """Fill with ones at the probability `p`, and otherwise with zeros."""
    return _bernoulli.fill(generator, self, (_probabilities("bernoulli_", self, p),))


@Draw
def _multinomial(state: Tensor, weights: Tensor, *, count: int, replacement: bool) -> Tensor:
    valid = (weights >= 0) & (weights < math.inf)
    _require(valid, weights, "multinomial: expected finite weights that are >= 0, but got {}.")
    top = weights.amax(-1, keepdim=True)
    _require(
        top > 0, top, "multinomial: each row needs a weight above zero, but its largest is {}."
    )
    weights = to_dtype(weights, float64) / to_dtype(top, float64)
    if replacement or count == 1:
        totals = weights.cumsum(-1)
        fractions = random.uniform(state, (*weights._shape[:-1], count), float64)
        limits = fractions * totals.narrow(-1, -1, 1)
        return count_before(totals[..., :-1], limits, with_ties=True)
    # In a race of exponential clocks with the weights for rates, they ring in the order of draws.
    speeds = weights / random.exponential(state, weights._shape, float32)
    return order(speeds, axis=len(weights._shape) - 1, descending=True, ranks=whole(count))


@operation
def multinomial(
    input: Tensor,
    num_samples: int,
    replacement: bool = False,
    *,
    generator: Generator | None = None,
) -> Tensor:
    """`[..., categories] -> [..., num_samples]`: positions, drawn in proportion to the weights."""
    check_floating("multinomial", input)
    shape, count = input._shape, as_int("multinomial", num_samples)
    if len(shape) not in (1, 2) or shape[-1] == 0:
        raise ShapeError(
            f"multinomial: expected one or more rows of weights, but got shape {list(shape)}."
        )
    if count < 1:
        raise RuntimeError(f"multinomial: expected at least one sample, but got {count}.")
    if count > shape[-1] and not replacement:
        raise RuntimeError(
            f"multinomial: cannot draw {count} of {shape[-1]} categories without replacement."
        )
    constants = {"count": count, "replacement": bool(replacement)}
    return _multinomial.new(generator, input._storage.backend, (input,), constants)
