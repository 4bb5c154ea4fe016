"""Ready-made parametrizations: weight norm, spectral norm and orthogonal matrices."""

from __future__ import annotations

from typing import Any, final

from treadle import linalg
from treadle.core.mode import using
from treadle.core.tensor import Tensor
from treadle.nn import functional as F
from treadle.nn.functional.common import require_choice
from treadle.nn.module import Module
from treadle.nn.parameter import settled
from treadle.nn.utils.parametrize import register_parametrization
from treadle.nn.utils.weight_norms import as_rows, lengths, norm_axis, spectral_axis
from treadle.ops.creation import eye
from treadle.ops.joining import cat
from treadle.ops.random import randn


def _weight(operation: str, module: Module, name: str) -> Tensor:
    weight = getattr(module, name, None)
    if not isinstance(weight, Tensor):
        raise ValueError(f"{operation}: {type(module).__name__} has no tensor {name!r}.")
    return weight.detach()


@final
class _WeightNorm(Module):
    def __init__(self, axis: int | None) -> None:
        super().__init__()
        self.axis = axis

    def forward(self, g: Tensor, v: Tensor) -> Tensor:
        return (v * (g / lengths(v, self.axis))).to(v.dtype)

    def right_inverse(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        return lengths(weight, self.axis), weight


@final
class _RenameKeys:
    """Lets a state dict of `nn.utils.weight_norm` load."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self, module: Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        for number, suffix in enumerate("gv"):
            if (key := f"{prefix}{self.name}_{suffix}") in state:
                state[f"{prefix}parametrizations.{self.name}.original{number}"] = state.pop(key)


def weight_norm[M: Module](module: M, name: str = "weight", dim: int | None = 0) -> M:
    """Learn a weight as `g * v / |v|`, with a length `g` for each slice along `dim`."""
    axis = norm_axis(_weight("weight_norm", module, name), dim)
    register_parametrization(module, name, _WeightNorm(axis), unsafe=True)
    module.register_load_state_dict_pre_hook(_RenameKeys(name))
    return module


@final
class _SpectralNorm(Module):
    #: Power iterations at the start, so that the estimate is good before any training.
    _FIRST_ITERATIONS = 15

    def __init__(self, weight: Tensor, axis: int, iterations: int, eps: float) -> None:
        super().__init__()
        self.dim = axis
        self.n_power_iterations = iterations
        self.eps = eps
        if weight.ndim > 1:
            matrix = as_rows(weight, axis)
            for name, size in zip(("_u", "_v"), matrix.shape, strict=True):
                start = randn(size, dtype=weight.dtype, device=weight.device)
                self.register_buffer(name, settled(self._unit(start)))
            self._iterate(matrix, self._FIRST_ITERATIONS)

    def _unit(self, vector: Tensor) -> Tensor:
        return F.normalize(vector, dim=0, eps=self.eps)

    def _iterate(self, matrix: Tensor, times: int) -> None:
        with using(grad=False, autocast=()):
            for _ in range(times):
                self._u.copy_(self._unit(matrix @ self._v))
                self._v.copy_(self._unit(self._u @ matrix))

    def forward(self, weight: Tensor) -> Tensor:
        if weight.ndim == 1:
            return self._unit(weight)
        matrix = as_rows(weight, self.dim)
        if self.training:
            self._iterate(matrix, self.n_power_iterations)
        # Copies, since another call may move them before the backward pass.
        with using(autocast=()):
            return weight / (self._u.clone() @ (matrix @ self._v.clone()))

    def right_inverse(self, weight: Tensor) -> Tensor:
        return weight


def spectral_norm[M: Module](
    module: M,
    name: str = "weight",
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    dim: int | None = None,
) -> M:
    """Divide a weight by its largest singular value. Each read in training refines the estimate."""
    weight = _weight("spectral_norm", module, name)
    axis = spectral_axis(module, weight, dim, n_power_iterations)
    norm = _SpectralNorm(weight, axis, n_power_iterations, eps)
    return register_parametrization(module, name, norm)


@final
class _Orthogonal(Module):
    """Maps the lower triangle of a tall matrix to orthonormal columns, and turns them by `base`."""

    def __init__(self, orthogonal_map: str, use_trivialization: bool) -> None:
        super().__init__()
        self.orthogonal_map = orthogonal_map
        if use_trivialization:
            self.register_buffer("base", None)

    def forward(self, x: Tensor) -> Tensor:
        rows, columns = x.shape[-2:]
        if rows < columns:
            return self.forward(x.mT).mT
        if self.orthogonal_map == "householder":
            reflectors = x.tril(-1)
            q = linalg.householder_product(reflectors, 2 / (1 + reflectors.square().sum(-2)))
            # The diagonal holds signs, which are not learned.
            q = q * x.diagonal(0, -2, -1).int().unsqueeze(-2)
        else:
            lower = F.pad(x.tril(), (0, rows - columns))
            skew = lower - lower.mT
            if self.orthogonal_map == "matrix_exp":
                q = linalg.matrix_exp(skew)[..., :columns]
            else:
                identity = eye(rows, dtype=x.dtype, device=x.device)
                q = linalg.solve(identity - skew / 2, identity + skew / 2)[..., :columns]
        return self.base @ q if "base" in self._buffers else q

    def right_inverse(self, q: Tensor) -> Tensor:
        rows, columns = q.shape[-2:]
        if rows < columns:
            return self.right_inverse(q.mT).mT
        if "base" in self._buffers:
            more = randn(*q.shape[:-1], rows - columns, dtype=q.dtype, device=q.device)
            base, r = linalg.qr(cat([q, more], -1))
            self.base = settled(base * _signs(r).unsqueeze(-2))
            # Every map takes this to the identity.
            return -eye(rows, columns, dtype=q.dtype, device=q.device).expand(q.shape)
        if self.orthogonal_map != "householder":
            raise NotImplementedError(
                f"orthogonal: to assign with {self.orthogonal_map!r}, pass use_trivialization=True."
            )
        return _reflectors(q)


def _signs(r: Tensor) -> Tensor:
    return 1 - 2 * (r.diagonal(0, -2, -1) < 0).to(r.dtype)


def _reflectors(q: Tensor) -> Tensor:
    """Householder's QR: the reflectors below the diagonal, and on it the signs of that of R."""
    rest, found = q.clone(), q.new_zeros(q.shape)
    for k in range(q.shape[-1]):
        column = rest[..., k:, k : k + 1]
        sign = -_signs(column).unsqueeze(-1)
        pivot = column[..., :1, :] - sign * column.norm(dim=-2, keepdim=True)
        v = column / pivot.where(pivot != 0, 1)
        v[..., 0, :] = 1
        rest[..., k:, :] -= v @ (2 / (v.mT @ v) * (v.mT @ rest[..., k:, :]))
        found[..., k:, k : k + 1] = cat([sign, v[..., 1:, :]], -2)
    return found


def orthogonal[M: Module](
    module: M,
    name: str = "weight",
    orthogonal_map: str | None = None,
    *,
    use_trivialization: bool = True,
) -> M:
    """Keep the rows or the columns of a matrix, whichever are fewer, orthonormal.

    Args:
        orthogonal_map: "matrix_exp", the default for a square matrix, "householder" or "cayley".
        use_trivialization: learn a rotation of the starting point, which converges faster.
    """
    weight = _weight("orthogonal", module, name)
    if weight.ndim < 2:
        raise ValueError(f"orthogonal: expected a matrix, but got shape {list(weight.shape)}.")
    if orthogonal_map is None:
        orthogonal_map = "matrix_exp" if weight.size(-1) == weight.size(-2) else "householder"
    maps = ("matrix_exp", "cayley", "householder")
    require_choice("orthogonal", "orthogonal_map", orthogonal_map, maps)
    rule = _Orthogonal(orthogonal_map, use_trivialization)
    return register_parametrization(module, name, rule, unsafe=True)
