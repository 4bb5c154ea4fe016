"""Ways to fill a tensor with its first values. Each writes in place, unseen by the tape."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from treadle.core.missing import lacking as _lacking
from treadle.core.tensor import Tensor
from treadle.ir import dtypes
from treadle.ir.types import ShapeError
from treadle.linalg import qr
from treadle.ops.creation import eye
from treadle.ops.special import erfinv

_LINEAR = ("linear", "sigmoid", *(f"conv{t}{n}d" for t in ("", "_transpose") for n in (1, 2, 3)))
_GAINS = {**dict.fromkeys(_LINEAR, 1.0), "tanh": 5 / 3, "relu": math.sqrt(2), "selu": 3 / 4}
#: A share of the normal distribution that float64 still divides into a million parts.
_RESOLUTION = 1e-10


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor on a weight's spread that makes up for what `nonlinearity` takes from it."""
    if nonlinearity == "leaky_relu":
        slope = 0.01 if param is None else param
        return math.sqrt(2 / (1 + slope**2))
    if nonlinearity not in _GAINS:
        known = ", ".join([*_GAINS, "leaky_relu"])
        raise ValueError(f"calculate_gain: expected one of {known}, but got {nonlinearity!r}.")
    return _GAINS[nonlinearity]


def _calculate_fan_in_and_fan_out(tensor: Tensor) -> tuple[int, int]:
    """For a weight of shape (outputs, inputs, *kernel). Layers written for PyTorch call it too."""
    _require_matrix(tensor)
    outputs, inputs, *kernel = tensor.shape
    return inputs * math.prod(kernel), outputs * math.prod(kernel)


def _require_matrix(tensor: Tensor) -> None:
    if tensor.ndim < 2:
        raise ShapeError(
            f"init: expected a weight with 2 or more dimensions, but got {list(tensor.shape)}."
        )


def constant_(tensor: Tensor, val: float) -> Tensor:
    """Fill with `val`."""
    tensor.detach().fill_(val)
    return tensor


def zeros_(tensor: Tensor) -> Tensor:
    """Fill with zeros."""
    return constant_(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    """Fill with ones."""
    return constant_(tensor, 1)


def eye_(tensor: Tensor) -> Tensor:
    """Fill a matrix with the identity."""
    if tensor.ndim != 2:
        raise ShapeError(f"eye_: expected a matrix, but got shape {list(tensor.shape)}.")
    tensor.detach().copy_(eye(*tensor.shape, device=tensor.device))
    return tensor


def dirac_(tensor: Tensor, groups: int = 1) -> Tensor:
    """Fill the weight of a convolution so that it passes on as many channels as it can."""
    if tensor.ndim not in (3, 4, 5) or len(tensor) % groups:
        raise ShapeError(
            f"dirac_: expected the weight of a convolution with {groups} groups, but got shape "
            f"{list(tensor.shape)}."
        )
    outputs, inputs, *kernel = tensor.shape
    centres = zeros_(tensor).detach()[(..., *(k // 2 for k in kernel))]
    centres.copy_(eye(outputs // groups, inputs, device=tensor.device).repeat(groups, 1))
    return tensor


def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0, generator: Any = None) -> Tensor:
    """Draw uniformly from `[a, b)`."""
    tensor.detach().uniform_(a, b, generator=generator)
    return tensor


def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0, generator: Any = None) -> Tensor:
    """Draw from N(mean, std^2)."""
    tensor.detach().normal_(mean, std, generator=generator)
    return tensor


def trunc_normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Any = None,
) -> Tensor:
    """Draw from the part of N(mean, std^2) that lies between `a` and `b`."""
    if not (a < b and std > 0):
        raise ValueError(f"trunc_normal_: expected a < b and std > 0, but got {a=}, {b=}, {std=}.")
    low, high = (math.erf((bound - mean) / (std * math.sqrt(2))) for bound in (a, b))
    if high - low <= _RESOLUTION * max(abs(low), abs(high)):
        raise ValueError(
            f"trunc_normal_: too little of the normal distribution with {mean=} and {std=} lies "
            f"between {a=} and {b=} to draw from. The bounds are values, not multiples of std."
        )
    draws = tensor.new_empty(tensor.shape, dtype=dtypes.float64)
    draws = erfinv(uniform_(draws, low, high, generator)) * (std * math.sqrt(2)) + mean
    tensor.detach().copy_(draws.clamp(a, b))
    return tensor


def _xavier_std(tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / max(sum(_calculate_fan_in_and_fan_out(tensor)), 1))


def xavier_uniform_(tensor: Tensor, gain: float = 1.0, generator: Any = None) -> Tensor:
    """Uniform, with variance gain^2 * 2 / (fan_in + fan_out)."""
    bound = math.sqrt(3) * _xavier_std(tensor, gain)
    return uniform_(tensor, -bound, bound, generator)


def xavier_normal_(tensor: Tensor, gain: float = 1.0, generator: Any = None) -> Tensor:
    """Normal, with variance gain^2 * 2 / (fan_in + fan_out)."""
    return normal_(tensor, 0.0, _xavier_std(tensor, gain), generator)


def _kaiming_std(tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    if mode not in ("fan_in", "fan_out"):
        raise ValueError(f"init: expected the mode 'fan_in' or 'fan_out', but got {mode!r}.")
    fan = _calculate_fan_in_and_fan_out(tensor)[mode == "fan_out"]
    return calculate_gain(nonlinearity, a) / math.sqrt(max(fan, 1))


def kaiming_uniform_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Any = None,
) -> Tensor:
    """Uniform, with variance gain^2 / fan. `a` is the slope of a leaky ReLU."""
    bound = math.sqrt(3) * _kaiming_std(tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound, generator)


def kaiming_normal_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Any = None,
) -> Tensor:
    """Normal, with variance gain^2 / fan. `a` is the slope of a leaky ReLU."""
    return normal_(tensor, 0.0, _kaiming_std(tensor, a, mode, nonlinearity), generator)


def orthogonal_(tensor: Tensor, gain: float = 1, generator: Any = None) -> Tensor:
    """A random matrix with orthonormal rows or columns, whichever are fewer, times `gain`.

    All dimensions after the first count as one.
    """
    _require_matrix(tensor)
    rows, columns = tensor.shape[0], math.prod(tensor.shape[1:])
    tall = tensor.new_empty((max(rows, columns), min(rows, columns)), dtype=tensor.dtype.compute)
    q, r = qr(normal_(tall, generator=generator))
    # QR leaves the signs of the columns to the algorithm, which would bias the draw.
    q = q * r.diag().sign() * gain
    tensor.detach().copy_((q.T if rows < columns else q).reshape(tensor.shape))
    return tensor


def sparse_(tensor: Tensor, sparsity: float, std: float = 0.01, generator: Any = None) -> Tensor:
    """Draw a matrix from N(0, std^2), and zero the share `sparsity` of each column at random."""
    if tensor.ndim != 2:
        raise ShapeError(f"sparse_: expected a matrix, but got shape {list(tensor.shape)}.")
    keys = uniform_(tensor.new_empty(tensor.shape, dtype=dtypes.float64), generator=generator)
    dropped = keys.argsort(0) < math.ceil(sparsity * len(tensor))
    normal_(tensor, 0.0, std, generator).detach().masked_fill_(dropped, 0)
    return tensor


if not TYPE_CHECKING:
    __getattr__ = _lacking(__name__)
