"""Maps into vectors that sum to 1, and into triangular and positive definite matrices."""

from __future__ import annotations

import math
from collections.abc import Sequence

from treadle import linalg
from treadle.core.tensor import Tensor
from treadle.distributions import constraints
from treadle.distributions.transforms.base import Fixed
from treadle.distributions.utils import triangle_side, tril_matrix_to_vec, vec_to_tril_matrix
from treadle.nn.functional import logsigmoid, pad
from treadle.ops.creation import arange, eye
from treadle.ops.limits import finfo


def _sums_before(x: Tensor) -> Tensor:
    return pad(x[..., :-1].cumsum(-1), (1, 0))


def _sums_after(x: Tensor) -> Tensor:
    return _sums_before(x.flip(-1)).flip(-1)


class SoftmaxTransform(Fixed):
    """`y = softmax(x)`. Many `x` give one `y`, so it has no Jacobian determinant."""

    domain, codomain = constraints.real_vector, constraints.simplex

    def _call(self, x: Tensor) -> Tensor:
        return x.softmax(-1)

    def _inverse(self, y: Tensor) -> Tensor:
        return y.log()


class StickBreakingTransform(Fixed):
    """From `n` numbers to `n + 1` that sum to 1: each takes a share of what is left."""

    bijective = True
    domain, codomain = constraints.real_vector, constraints.simplex

    @staticmethod
    def _offsets(x: Tensor) -> Tensor:
        """With these, zeros give equal parts."""
        return arange(x.shape[-1], 0, -1, dtype=x.dtype, device=x.device).log()

    def _logs(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The logarithms of the parts, and of the share that each leaves."""
        odds = x - self._offsets(x)
        left = logsigmoid(-odds)
        return pad(logsigmoid(odds), (0, 1)) + pad(left.cumsum(-1), (1, 0)), left

    def _call(self, x: Tensor) -> Tensor:
        return self._logs(x)[0].softmax(-1)

    def _inverse(self, y: Tensor) -> Tensor:
        y = y.clamp(min=finfo(y.dtype).tiny)
        odds = y[..., :-1].log() - _sums_after(y)[..., :-1].log()
        return odds + self._offsets(odds)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        parts, left = self._logs(x)
        return (parts[..., :-1] + left).sum(-1)

    def forward_shape(self, shape: Sequence[int]) -> Sequence[int]:
        return (*shape[:-1], shape[-1] + 1)

    def inverse_shape(self, shape: Sequence[int]) -> Sequence[int]:
        return (*shape[:-1], shape[-1] - 1)


class LowerCholeskyTransform(Fixed):
    """Keeps what is below the diagonal, and takes the exponential of what is on it."""

    domain, codomain = constraints.independent(constraints.real, 2), constraints.lower_cholesky

    def _call(self, x: Tensor) -> Tensor:
        return x.tril(-1) + x.diagonal(0, -2, -1).exp().diag_embed()

    def _inverse(self, y: Tensor) -> Tensor:
        return y.tril(-1) + y.diagonal(0, -2, -1).log().diag_embed()


class PositiveDefiniteTransform(Fixed):
    """`y = L L^T`, where `L` comes from `LowerCholeskyTransform`."""

    domain, codomain = constraints.independent(constraints.real, 2), constraints.positive_definite

    def _call(self, x: Tensor) -> Tensor:
        factor = LowerCholeskyTransform()(x)
        return factor @ factor.mT

    def _inverse(self, y: Tensor) -> Tensor:
        return LowerCholeskyTransform().inv(linalg.cholesky(y))


def correlation_factor(partial: Tensor, log_rest: Tensor) -> Tensor:
    """The factor for the partial correlations `r` below a diagonal, given `log(1 - r^2)` too."""
    ones = eye(partial.shape[-1], dtype=partial.dtype, device=partial.device)
    return (partial.tril(-1) + ones) * (_sums_before(log_rest.tril(-1)) / 2).exp()


class CorrCholeskyTransform(Fixed):
    """From `n (n - 1) / 2` numbers to the lower factor of a correlation matrix, by their `tanh`."""

    bijective = True
    domain, codomain = constraints.real_vector, constraints.corr_cholesky

    @staticmethod
    def _log_rest(x: Tensor) -> Tensor:
        return vec_to_tril_matrix(2 * (math.log(2) + logsigmoid(2 * x) - x), -1)

    def _call(self, x: Tensor) -> Tensor:
        return correlation_factor(vec_to_tril_matrix(x.tanh(), -1), self._log_rest(x))

    def _inverse(self, y: Tensor) -> Tensor:
        after = tril_matrix_to_vec(_sums_after(y.square()), -1)
        return (tril_matrix_to_vec(y, -1) * after.rsqrt()).asinh()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        logs = self._log_rest(x)
        return (logs + _sums_before(logs) / 2).tril(-1).sum((-2, -1))

    def forward_shape(self, shape: Sequence[int]) -> Sequence[int]:
        return (*shape[:-1], *[triangle_side(shape[-1], -1)] * 2)

    def inverse_shape(self, shape: Sequence[int]) -> Sequence[int]:
        return (*shape[:-2], shape[-1] * (shape[-1] - 1) // 2)
