"""Distributions of covariance matrices, and of the factors of correlation matrices."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from treadle import linalg
from treadle.core.tensor import Tensor
from treadle.distributions import constraints
from treadle.distributions.constraints import Constraint
from treadle.distributions.distribution import Distribution, broadcast_all, one_of
from treadle.distributions.gamma import Beta, Chi2
from treadle.distributions.multivariate import MATRICES, WithCovariance
from treadle.distributions.transforms.structured import correlation_factor
from treadle.ir.types import ShapeError, broadcast_shapes
from treadle.ops.arguments import check_tensors
from treadle.ops.creation import arange
from treadle.ops.elementwise import where
from treadle.ops.random import randn


class Wishart(WithCovariance):
    """The sum of `df` outer products of normal vectors, whose covariance is given in any form."""

    support = constraints.positive_definite
    has_rsample = True

    def __init__(
        self,
        df: Tensor | float,
        covariance_matrix: Tensor | None = None,
        precision_matrix: Tensor | None = None,
        scale_tril: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        given = covariance_matrix, precision_matrix, scale_tril
        name, matrix = one_of("Wishart", **dict(zip(MATRICES, given, strict=True)))
        check_tensors("Wishart", matrix)
        if matrix.ndim < 2 or matrix.shape[-1] != matrix.shape[-2]:
            raise ShapeError(f"Wishart: expected a square {name}, but got {list(matrix.shape)}.")
        df = df.to(matrix.dtype) if isinstance(df, Tensor) else matrix.new_full((), df)
        batch = broadcast_shapes("Wishart", df.shape, matrix.shape[:-2])
        self.df, self._size = df.expand(batch), matrix.shape[-1]
        super().__init__(name, matrix, batch, matrix.shape[-2:], validate_args)

    @property
    def arg_constraints(self) -> Mapping[str, Constraint]:
        return {**MATRICES, "df": constraints.greater_than(self._size - 1)}

    @property
    def mean(self) -> Tensor:
        return self.df[..., None, None] * self.covariance_matrix

    @property
    def mode(self) -> Tensor:
        factor = self.df[..., None, None] - self._size - 1
        return where(factor > 0, factor, math.nan) * self.covariance_matrix

    @property
    def variance(self) -> Tensor:
        matrix = self.covariance_matrix
        diagonal = matrix.diagonal(0, -2, -1)
        return self.df[..., None, None] * (
            matrix.square() + diagonal[..., None] * diagonal[..., None, :]
        )

    def _row_dfs(self) -> Tensor:
        return self.df[..., None] - arange(self._size, dtype=self.df.dtype, device=self.df.device)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """By Bartlett's decomposition."""
        noise = randn(
            self._extended_shape(sample_shape), dtype=self.df.dtype, device=self.df.device
        )
        diagonal = Chi2(self._row_dfs(), validate_args=False).rsample(sample_shape).sqrt()
        factor = self._factor @ (noise.tril(-1) + diagonal.diag_embed())
        return factor @ factor.mT

    def _log_density(self, log_det: Tensor, trace: Tensor) -> Tensor:
        """At a matrix `x` with this determinant, and this trace of `precision_matrix @ x`."""
        n = self._size
        gammas = (self._row_dfs() / 2).lgamma().sum(-1) + n * (n - 1) / 4 * math.log(math.pi)
        scale = self.df * (n / 2 * math.log(2) + self._log_volume())
        return ((self.df - n - 1) * log_det - trace) / 2 - scale - gammas

    def _mean_log_det(self) -> Tensor:
        return ((self._row_dfs() / 2).digamma() + math.log(2)).sum(-1) + 2 * self._log_volume()

    def log_prob(self, value: Tensor) -> Tensor:
        self._validate_sample(value)
        trace = (self.precision_matrix * value).sum((-2, -1))
        return self._log_density(linalg.slogdet(value)[1], trace)

    def entropy(self) -> Tensor:
        return -self._log_density(self._mean_log_det(), self.df * self._size)


class LKJCholesky(Distribution):
    """The lower factor of a correlation matrix `R`, of a density `~ det(R)^(concentration - 1)`."""

    arg_constraints: Mapping[str, Constraint] = {"concentration": constraints.positive}
    support = constraints.corr_cholesky

    def __init__(
        self, dim: int, concentration: Tensor | float = 1.0, validate_args: bool | None = None
    ) -> None:
        if dim < 2:
            raise ValueError(f"LKJCholesky: expected a dim of 2 or more, but got {dim}.")
        self.dim, (self.concentration,) = dim, broadcast_all(concentration)
        super().__init__(self.concentration.shape, (dim, dim), validate_args)

    def _shapes(self) -> Tensor:
        """For each column, the parameter of the symmetric Beta of its partial correlations."""
        eta = self.concentration[..., None]
        columns = arange(self.dim, dtype=eta.dtype, device=eta.device).clamp(max=self.dim - 2)
        return eta + (self.dim - 2 - columns) / 2

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shapes = self._shapes().double()[..., None, :].expand(self._extended_shape())
        share = Beta(shapes, shapes, validate_args=False).sample(sample_shape)
        factor = correlation_factor(2 * share - 1, (4 * share * (1 - share)).log())
        return factor.to(self.concentration.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        self._validate_sample(value)
        shapes, n = self._shapes()[..., :-1], self.dim
        rows = arange(1, n, dtype=shapes.dtype, device=shapes.device)
        powers = 2 * self.concentration[..., None] + (n - 3 - rows)
        gammas = shapes.lgamma().sum(-1) - (n - 1) * (self.concentration + (n - 1) / 2).lgamma()
        logs = value.diagonal(0, -2, -1)[..., 1:].log()
        return (powers * logs).sum(-1) - gammas - n * (n - 1) / 4 * math.log(math.pi)
