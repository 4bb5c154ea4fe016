"""Normal distributions of a vector."""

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
from treadle.ops.creation import eye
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


MATRICES: Mapping[str, Constraint] = {
    "covariance_matrix": constraints.positive_definite,
    "precision_matrix": constraints.positive_definite,
    "scale_tril": constraints.lower_cholesky,
}


class WithCovariance(Distribution):
    """Has a covariance `L L^T`, which was given as one of `MATRICES`."""

    def __init__(
        self,
        name: str,
        matrix: Tensor,
        batch_shape: Sequence[int],
        event_shape: Sequence[int],
        validate_args: bool | None,
    ) -> None:
        # A matrix that the whole batch shares is checked and factored once, before it is expanded.
        setattr(self, name, matrix)
        super().__init__(batch_shape, event_shape, validate_args)
        setattr(self, name, self._for_each(matrix))
        if name == "scale_tril":
            self._factor = matrix.tril()
        elif name == "covariance_matrix":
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

    def _whitening(self) -> Tensor:
        """`L^-1`."""
        return linalg.inv(self._factor)

    def _log_volume(self) -> Tensor:
        """`log det L`."""
        return self._factor.diagonal(0, -2, -1).log().sum(-1)

    def _spread(self, columns: Tensor) -> Tensor:
        """The sum of `c^T precision_matrix c` over the `columns`."""
        return (self._whitening() @ columns).square().sum((-2, -1))

    def _precisions(self) -> Tensor:
        """The diagonal of `precision_matrix`."""
        return self._whitening().square().sum(-2)


class Gaussian(Distribution):
    """What follows from `loc`, the distance from it and the volume of the covariance."""

    support = constraints.real_vector
    has_rsample = True
    loc: Tensor

    mean = mode = property(lambda self: self.loc)

    def _log_volume(self) -> Tensor:
        raise NotImplementedError

    def _squared_distance(self, value: Tensor) -> Tensor:
        raise NotImplementedError

    def log_prob(self, value: Tensor) -> Tensor:
        self._validate_sample(value)
        constant = self.event_shape[0] * LOG_TWO_PI
        return -0.5 * (self._squared_distance(value) + constant) - self._log_volume()

    def entropy(self) -> Tensor:
        constant = 0.5 * self.event_shape[0] * (1 + LOG_TWO_PI)
        return (self._log_volume() + constant).expand(self.batch_shape)


class MultivariateNormal(WithCovariance, Gaussian):
    """`loc + L z` for a standard normal `z`, where `L = scale_tril` and `L L^T` is the covariance.

    Give one of the three matrices, of shape `[..., n, n]`. `loc` has the shape `[..., n]`.
    """

    arg_constraints: Mapping[str, Constraint] = {"loc": constraints.real_vector, **MATRICES}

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
        super().__init__(name, matrix, batch, loc.shape[-1:], validate_args)

    @property
    def variance(self) -> Tensor:
        return self._factor.square().sum(-1).expand(self._extended_shape())

    def _squared_distance(self, value: Tensor) -> Tensor:
        """`|L^-1 (value - loc)|^2`."""
        return _times(self._whitening(), value - self.loc).square().sum(-1)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape = self._extended_shape(sample_shape)
        noise = randn(shape, dtype=self.loc.dtype, device=self.loc.device)
        return self.loc + _times(self._factor, noise)


class LowRankMultivariateNormal(Gaussian):
    """Its covariance is `W W^T + diag(cov_diag)`, for `W = cov_factor` of shape `[..., n, r]`.

    Densities and divergences take only `r` by `r` systems, by Woodbury's identity.
    """

    arg_constraints: Mapping[str, Constraint] = {
        "loc": constraints.real_vector,
        "cov_factor": constraints.independent(constraints.real, 2),
        "cov_diag": constraints.independent(constraints.positive, 1),
    }

    def __init__(
        self, loc: Tensor, cov_factor: Tensor, cov_diag: Tensor, validate_args: bool | None = None
    ) -> None:
        name, size = "LowRankMultivariateNormal", loc.shape[-1:]
        check_tensors(name, loc, cov_factor, cov_diag)
        if not size or not cov_factor.shape[-2:-1] == cov_diag.shape[-1:] == size:
            shapes = [list(x.shape) for x in (loc, cov_factor, cov_diag)]
            raise ShapeError(
                f"{name}: expected [..., n], [..., n, r] and [..., n], but got {shapes}."
            )
        batch = broadcast_shapes(name, loc.shape[:-1], cov_factor.shape[:-2], cov_diag.shape[:-1])
        self.loc, self.cov_diag = loc.expand(*batch, -1), cov_diag.expand(*batch, -1)
        self.cov_factor = cov_factor.expand(*batch, -1, -1)
        super().__init__(batch, size, validate_args)
        self._factor, self._diagonal = cov_factor, cov_diag
        scaled = cov_factor.mT / cov_diag.unsqueeze(-2)
        ones = eye(cov_factor.shape[-1], dtype=loc.dtype, device=loc.device)
        self._capacitance = linalg.cholesky(scaled @ cov_factor + ones)
        #: `C` in `precision_matrix = diag(1 / cov_diag) - C^T C`.
        self._correction = linalg.solve_triangular(self._capacitance, scaled, upper=False)

    @property
    def variance(self) -> Tensor:
        return self.cov_factor.square().sum(-1) + self.cov_diag

    @unless_given
    def covariance_matrix(self) -> Tensor:
        return self._factor @ self._factor.mT + self.cov_diag.diag_embed()

    @unless_given
    def precision_matrix(self) -> Tensor:
        return (1 / self.cov_diag).diag_embed() - self._correction.mT @ self._correction

    @unless_given
    def scale_tril(self) -> Tensor:
        return linalg.cholesky(self.covariance_matrix)

    def _log_volume(self) -> Tensor:
        return (
            self._capacitance.diagonal(0, -2, -1).log().sum(-1) + self._diagonal.log().sum(-1) / 2
        )

    def _squared_distance(self, value: Tensor) -> Tensor:
        gap = value - self.loc
        return (gap.square() / self._diagonal).sum(-1) - _times(self._correction, gap).square().sum(
            -1
        )

    def _spread(self, columns: Tensor) -> Tensor:
        plain = (columns.square().sum(-1) / self._diagonal).sum(-1)
        return plain - (self._correction @ columns).square().sum((-2, -1))

    def _precisions(self) -> Tensor:
        return 1 / self._diagonal - self._correction.square().sum(-2)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        *batch, size = self._extended_shape(sample_shape)
        rank = self._factor.shape[-1]
        noise = randn(*batch, rank + size, dtype=self.loc.dtype, device=self.loc.device)
        shared, own = noise.split([rank, size], -1)
        return self.loc + _times(self._factor, shared) + self._diagonal.sqrt() * own
