"""The normal distribution of a vector."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from treadle import linalg
from treadle.core.tensor import Tensor
from treadle.distributions import constraints
from treadle.distributions.constraints import Constraint
from treadle.distributions.continuous import LOG_TWO_PI
from treadle.distributions.distribution import Distribution, one_of, unless_given
from treadle.ir.types import ShapeError, broadcast_shapes
from treadle.ops.arguments import check_tensors
from treadle.ops.random import randn


def _times(matrix: Tensor, vectors: Tensor) -> Tensor:
    """`matrix @ v` for each vector `v` in the last dimension."""
    if matrix.ndim == 2:
        return vectors @ matrix.mT  # one product, and not a batch of thin ones
    return (matrix @ vectors.unsqueeze(-1)).squeeze(-1)


def _factor_of_inverse(precision: Tensor) -> Tensor:
    """The lower `L` with `L L^T = precision^-1`.

    Factoring with rows and columns reversed gives an upper `U` with `U U^T = precision`.
    """
    upper = linalg.cholesky(precision.flip(-2, -1)).flip(-2, -1)
    return linalg.inv(upper).mT.tril()


class MultivariateNormal(Distribution):
    """`loc + L z` for a standard normal `z`, where `L = scale_tril` and `L L^T` is the covariance.

    Give one of the three matrices, of shape `[..., n, n]`. `loc` has the shape `[..., n]`.
    """

    has_rsample = True

    def __init__(
        self,
        loc: Tensor,
        covariance_matrix: Tensor | None = None,
        precision_matrix: Tensor | None = None,
        scale_tril: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        name, matrix = one_of(
            "MultivariateNormal",
            covariance_matrix=covariance_matrix,
            precision_matrix=precision_matrix,
            scale_tril=scale_tril,
        )
        check_tensors("MultivariateNormal", loc, matrix)
        if not loc.ndim or matrix.shape[-2:] != loc.shape[-1:] * 2:
            raise ShapeError(
                f"MultivariateNormal: expected loc of shape [..., n] and {name} of shape "
                f"[..., n, n], but got {list(loc.shape)} and {list(matrix.shape)}."
            )
        batch = broadcast_shapes("MultivariateNormal", loc.shape[:-1], matrix.shape[:-2])
        self.loc = loc.expand(*batch, -1)
        # A matrix that the whole batch shares is checked and factored once, before it is expanded.
        setattr(self, name, matrix)
        super().__init__(batch, loc.shape[-1:], validate_args)
        setattr(self, name, self._for_each(matrix))
        if scale_tril is not None:
            self._factor = matrix.tril()
        elif covariance_matrix is not None:
            self._factor = linalg.cholesky(matrix)
        else:
            self._factor = _factor_of_inverse(matrix)

    def _for_each(self, matrix: Tensor) -> Tensor:
        return matrix.expand(*self.batch_shape, -1, -1)

    @unless_given
    def scale_tril(self) -> Tensor:
        return self._for_each(self._factor)

    @unless_given
    def covariance_matrix(self) -> Tensor:
        return self._for_each(self._factor @ self._factor.mT)

    @unless_given
    def precision_matrix(self) -> Tensor:
        whitening = self._whitening()
        return self._for_each(whitening.mT @ whitening)

    @property
    def arg_constraints(self) -> Mapping[str, Constraint]:
        return {
            "loc": constraints.real_vector,
            "covariance_matrix": constraints.positive_definite,
            "precision_matrix": constraints.positive_definite,
            "scale_tril": constraints.lower_cholesky,
        }

    @property
    def support(self) -> Constraint:
        return constraints.real_vector

    @property
    def mean(self) -> Tensor:
        return self.loc

    mode = mean

    @property
    def variance(self) -> Tensor:
        return self._factor.square().sum(-1).expand(self._extended_shape())

    def _whitening(self) -> Tensor:
        """`L^-1`."""
        return linalg.inv(self._factor)

    def _log_volume(self) -> Tensor:
        """`log det L`."""
        return self._factor.diagonal(0, -2, -1).log().sum(-1)

    def _squared_distance(self, value: Tensor) -> Tensor:
        """`|L^-1 (value - loc)|^2`."""
        return _times(self._whitening(), value - self.loc).square().sum(-1)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape = self._extended_shape(sample_shape)
        noise = randn(shape, dtype=self.loc.dtype, device=self.loc.device)
        return self.loc + _times(self._factor, noise)

    def log_prob(self, value: Tensor) -> Tensor:
        self._validate_sample(value)
        constant = self.event_shape[0] * LOG_TWO_PI
        return -0.5 * (self._squared_distance(value) + constant) - self._log_volume()

    def entropy(self) -> Tensor:
        constant = 0.5 * self.event_shape[0] * (1 + LOG_TWO_PI)
        return (self._log_volume() + constant).expand(self.batch_shape)
