"""The base class, and helpers for shapes."""

from __future__ import annotations

import copy
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, final

from treadle.core.mode import using
from treadle.core.tensor import Size, Tensor
from treadle.distributions.constraints import Constraint, require
from treadle.ir.dtypes import float64
from treadle.ir.types import ShapeError, broadcast_shapes
from treadle.ops.arguments import check_tensors
from treadle.ops.creation import full
from treadle.ops.promotion import get_default_dtype
from treadle.ops.random import rand
from treadle.ops.shaping import broadcast_tensors


def broadcast_all(*values: Tensor | float) -> tuple[Tensor, ...]:
    """Tensors of one shape. Numbers take the device and the floating dtype of the first tensor."""
    if not all(isinstance(value, Tensor | numbers.Real) for value in values):
        got = " and ".join(type(value).__name__ for value in values)
        raise ValueError(f"Distributions expect tensors or numbers as parameters, but got {got}.")
    like = next((value for value in values if isinstance(value, Tensor)), None)
    is_floating = like is not None and like.dtype.is_floating_point
    dtype = like.dtype if like is not None and is_floating else get_default_dtype()
    device = None if like is None else like.device
    return broadcast_tensors(
        *(x if isinstance(x, Tensor) else full((), x, dtype=dtype, device=device) for x in values)
    )


def sum_last(x: Tensor, count: int) -> Tensor:
    """The sum over the last `count` dimensions, which may be none."""
    return x.sum(tuple(range(-count, 0))) if count else x


def one_of(owner: str, **choices: Any) -> tuple[str, Any]:
    """The name and the value of the only choice that is not None."""
    given = [(name, value) for name, value in choices.items() if value is not None]
    if len(given) != 1:
        raise ValueError(
            f"{owner}: expected exactly one of {', '.join(choices)}, but got {len(given)}."
        )
    return given[0]


def require_vectors(owner: str, name: str, x: Tensor) -> Tensor:
    check_tensors(owner, x)
    if not x.ndim or not x.shape[-1]:
        raise ShapeError(
            f"{owner}: expected {name} whose last dimension holds the classes, but got the shape "
            f"{list(x.shape)}."
        )
    return x


def open_uniform(shape: Sequence[int], like: Tensor) -> Tensor:
    """Uniform on (0, 1), in float64: float32 would cut the tails of what is made from it."""
    return rand(shape, dtype=float64, device=like.device).clamp(2.0**-53, 1 - 2.0**-52)


@final
class unless_given:
    """A property that an attribute of the same name hides: one parameter in terms of another."""

    def __init__(self, compute: Callable[[Any], Tensor]) -> None:
        self.compute = compute

    def __get__(self, instance: Any, owner: type | None = None) -> Tensor:
        return self if instance is None else self.compute(instance)  # type: ignore[return-value]


class Distribution:
    """A batch of distributions. A sample has the shape `sample_shape + batch_shape + event_shape`.

    Nothing is computed lazily and kept, so one that was made outside a captured function can be
    used inside it.
    """

    has_rsample = False
    has_enumerate_support = False
    _validate_args = True

    def __init__(
        self,
        batch_shape: Sequence[int] = (),
        event_shape: Sequence[int] = (),
        validate_args: bool | None = None,
    ) -> None:
        self._batch_shape, self._event_shape = Size(batch_shape), Size(event_shape)
        if validate_args is not None:
            self._validate_args = validate_args
        if self._validate_args:
            constraints = self.arg_constraints
            for name, value in self._parameters().items():
                require(constraints[name], value, type(self).__name__, name)

    @staticmethod
    def set_default_validate_args(value: bool) -> None:
        """Turn the checks on or off for all that are not given `validate_args`."""
        if not isinstance(value, bool):
            raise ValueError(f"set_default_validate_args: expected a bool, but got {value!r}.")
        Distribution._validate_args = value

    @property
    def arg_constraints(self) -> Mapping[str, Constraint]:
        """The set that each parameter must lie in, by its name."""
        return {}

    def _parameters(self) -> dict[str, Tensor]:
        """The parameters that it was given, out of those that `arg_constraints` names."""
        return {name: vars(self)[name] for name in self.arg_constraints if name in vars(self)}

    @property
    def _like(self) -> Tensor:
        """A parameter, for its dtype and device."""
        return next(iter(self._parameters().values()))

    def _filled(self, number: float) -> Tensor:
        return self._like.new_full(self._batch_shape, number)

    @property
    def batch_shape(self) -> Size:
        """The shape of the batch of distributions, which may differ from each other."""
        return self._batch_shape

    @property
    def event_shape(self) -> Size:
        """The shape of one draw from one distribution."""
        return self._event_shape

    def _lacks(self, name: str) -> NotImplementedError:
        return NotImplementedError(f"{type(self).__name__} has no {name}.")

    @property
    def support(self) -> Constraint:
        """The set of possible values."""
        raise self._lacks("support")

    @property
    def mean(self) -> Tensor:
        """`E[x]`"""
        raise self._lacks("mean")

    @property
    def mode(self) -> Tensor:
        """The most likely value."""
        raise self._lacks("mode")

    @property
    def variance(self) -> Tensor:
        """`E[(x - mean)^2]`"""
        raise self._lacks("variance")

    @property
    def stddev(self) -> Tensor:
        """`sqrt(variance)`"""
        return self.variance.sqrt()

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """A draw without history."""
        with using(grad=False):
            return self.rsample(sample_shape)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """A draw that is a differentiable function of the parameters."""
        raise self._lacks("rsample")

    def log_prob(self, value: Tensor) -> Tensor:
        """The logarithm of the density or the probability of each event in `value`."""
        raise self._lacks("log_prob")

    def cdf(self, value: Tensor) -> Tensor:
        """`P(x <= value)`"""
        raise self._lacks("cdf")

    def icdf(self, value: Tensor) -> Tensor:
        """The inverse of `cdf`."""
        raise self._lacks("icdf")

    def entropy(self) -> Tensor:
        """`-E[log p(x)]`"""
        raise self._lacks("entropy")

    def perplexity(self) -> Tensor:
        """`exp(entropy())`"""
        return self.entropy().exp()

    def enumerate_support(self, expand: bool = True) -> Tensor:
        """Every possible value, along a new first dimension."""
        raise self._lacks("enumerate_support")

    def expand(self, batch_shape: Sequence[int]) -> Self:
        """The same distribution over a larger batch, on the same memory."""
        expanded = copy.copy(self)
        expanded._batch_shape = Size(batch_shape)
        for name, value in self._parameters().items():
            own = value.ndim - getattr(self.arg_constraints[name], "event_dim", 0)
            vars(expanded)[name] = value.expand(*batch_shape, *value.shape[own:])
        return expanded

    def _extended_shape(self, sample_shape: Sequence[int] = ()) -> Size:
        if not isinstance(sample_shape, Sequence):
            raise TypeError(
                f"{type(self).__name__}: expected a shape such as (10,), but got {sample_shape!r}."
            )
        return Size((*sample_shape, *self._batch_shape, *self._event_shape))

    def _get_checked_instance(self, cls: type, _instance: Any = None) -> Any:
        """An empty instance, for the `expand` of a subclass that follows PyTorch."""
        return object.__new__(type(self)) if _instance is None else _instance

    def _validate_sample(self, value: Tensor) -> None:
        if not self._validate_args:
            return
        owner, event = type(self).__name__, self._event_shape
        if not isinstance(value, Tensor):
            raise ValueError(f"{owner}: expected a tensor as value, got {type(value).__name__}.")
        if event and value.shape[-len(event) :] != event:
            raise ShapeError(
                f"{owner}: expected a value whose shape ends in {list(event)}, but got "
                f"{list(value.shape)}."
            )
        broadcast_shapes(owner, value.shape, self._extended_shape())
        try:
            support = self.support
        except NotImplementedError:
            return
        require(support, value, owner, "value")

    def __repr__(self) -> str:
        shown = (
            f"{name}: {value if value.numel() == 1 else value.shape}"
            for name, value in self._parameters().items()
        )
        return f"{type(self).__name__}({', '.join(shown)})"


class Univariate(Distribution):
    """A distribution of one number, whose parameters broadcast."""

    def _take(self, validate_args: bool | None, **parameters: Any) -> tuple[Tensor, ...]:
        """Initialise with these `parameters`, and return them as floating tensors of one shape."""
        given = parameters.values()
        floats = [x for x in given if isinstance(x, Tensor) and x.dtype.is_floating_point]
        dtype = floats[0].dtype if floats else get_default_dtype()
        whole = [isinstance(x, Tensor) and not x.dtype.is_floating_point for x in given]
        tensors = broadcast_all(
            *(x.to(dtype) if cast else x for x, cast in zip(given, whole, strict=True))
        )
        vars(self).update(zip(parameters, tensors, strict=True))
        Distribution.__init__(self, tensors[0].shape, validate_args=validate_args)
        return tensors

    def _checked(self, value: Tensor | float) -> Tensor:
        """`value` as a floating tensor, if it is in the support."""
        tensor = self._like.new_full((), value) if isinstance(value, int | float) else value
        self._validate_sample(tensor)
        return tensor if tensor.dtype.is_floating_point else tensor.to(self._like.dtype)


class ByQuantile(Univariate):
    """A draw is the quantile of a uniform number."""

    has_rsample = True

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        like = self._like
        return self.icdf(open_uniform(self._extended_shape(sample_shape), like)).to(like.dtype)
