"""Ready-made parametrizations: weight norm, spectral norm and orthogonal matrices."""

from __future__ import annotations

from typing import Any, final

from treadle.core.mode import using
from treadle.core.tensor import Tensor
from treadle.nn import functional as F
from treadle.nn.module import Module
from treadle.nn.parameter import settled
from treadle.nn.utils.parametrize import register_parametrization
from treadle.nn.utils.weight_norms import as_rows, lengths, norm_axis, spectral_axis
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
