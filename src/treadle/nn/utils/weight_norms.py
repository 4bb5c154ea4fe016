"""Weights that are computed from other parameters: weight and spectral normalisation.

The weight is worked out each time that it is read, and never stored. So a call leaves no tensor on
the module, and can be captured.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, final

from treadle.core.mode import using
from treadle.core.tensor import Tensor
from treadle.nn import functional as F
from treadle.nn.module import Module
from treadle.nn.parameter import Parameter, settled
from treadle.ops.random import randn


def _parameter(operation: str, module: Module, name: str) -> Parameter:
    if not isinstance(module, Module):
        raise TypeError(f"{operation}: expected a module, but got {type(module).__name__}.")
    if name in module._derived:
        raise RuntimeError(f"{operation}: {name!r} of {type(module).__name__} has a norm already.")
    return module.get_parameter(name)


def _axis(operation: str, weight: Tensor, dim: int) -> int:
    if not -weight.ndim <= dim < weight.ndim:
        raise IndexError(f"{operation}: {dim=} is out of range for shape {list(weight.shape)}.")
    return dim % weight.ndim


def norm_axis(weight: Tensor, dim: int | None) -> int | None:
    return None if dim is None or dim == -1 else _axis("weight_norm", weight, dim)


def lengths(v: Tensor, axis: int | None) -> Tensor:
    """The length of each slice along `axis`, or of the whole."""
    if axis is None:
        return v.norm()
    others = [other for other in range(v.ndim) if other != axis]
    return v.norm(2, others, keepdim=True) if others else v.abs()


def spectral_axis(module: Module, weight: Tensor, dim: int | None, iterations: int) -> int:
    if iterations < 1:
        raise ValueError(
            f"spectral_norm: expected at least one power iteration, but got {iterations}."
        )
    if dim is None:
        dim = 1 if getattr(module, "transposed", False) else 0
    return _axis("spectral_norm", weight, dim)


def as_rows(weight: Tensor, axis: int) -> Tensor:
    return weight.movedim(axis, 0).reshape(weight.shape[axis], -1)


def derive(module: Module, name: str, rule: Callable[[Module], Tensor]) -> None:
    delattr(module, name)
    module._derived = {**module._derived, name: rule}


def _fix(operation: str, module: Module, name: str, kind: type, *suffixes: str) -> None:
    """Make the derived weight a parameter again, and delete what it came from."""
    if not isinstance(module._derived.get(name), kind):
        raise ValueError(f"{operation}: {name!r} of {type(module).__name__} has no such norm.")
    weight = getattr(module, name).detach()
    module._derived = {key: rule for key, rule in module._derived.items() if key != name}
    for suffix in suffixes:
        delattr(module, name + suffix)
    module.register_parameter(name, Parameter(weight))


@final
class _WeightNorm:
    def __init__(self, name: str, axis: int | None) -> None:
        self.name = name
        self.axis = axis

    def __call__(self, module: Module) -> Tensor:
        g, v = getattr(module, f"{self.name}_g"), getattr(module, f"{self.name}_v")
        return (v * (g / lengths(v, self.axis))).to(v.dtype)


def weight_norm[M: Module](module: M, name: str = "weight", dim: int | None = 0) -> M:
    """Learn a weight as `g * v / |v|`, through the parameters `<name>_g` and `<name>_v`.

    Each slice along `dim` has a length of its own. With None or -1, the whole weight has one.
    """
    weight = _parameter("weight_norm", module, name).detach()
    rule = _WeightNorm(name, norm_axis(weight, dim))
    module.register_parameter(f"{name}_g", Parameter(lengths(weight, rule.axis)))
    module.register_parameter(f"{name}_v", Parameter(weight))
    derive(module, name, rule)
    return module


def remove_weight_norm[M: Module](module: M, name: str = "weight") -> M:
    """Undo `weight_norm`. The weight keeps the value that it has."""
    _fix("remove_weight_norm", module, name, _WeightNorm, "_g", "_v")
    return module


#: The norms whose module has been called. As an attribute, that would be a capture's side effect.
_in_use: weakref.WeakSet[_SpectralNorm] = weakref.WeakSet()


@final
class _SpectralNorm:
    def __init__(self, module: Module, name: str, axis: int, iterations: int, eps: float) -> None:
        self.name = name
        self.axis = axis
        self.iterations = iterations
        self.eps = eps
        self.hook = module.register_forward_pre_hook(self.iterate)

    def unit(self, vector: Tensor) -> Tensor:
        return F.normalize(vector, dim=0, eps=self.eps)

    def parts(self, module: Module) -> list[Tensor]:
        return [getattr(module, self.name + suffix) for suffix in ("_orig", "_u", "_v")]

    def iterate(self, module: Module, args: Any) -> None:
        """Bring `u` and `v` nearer to the first singular vectors, by the power method."""
        _in_use.add(self)
        if module.training:
            weight, u, v = self.parts(module)
            with using(grad=False, autocast=()):
                matrix = as_rows(weight, self.axis)
                for _ in range(self.iterations):
                    v.copy_(self.unit(u @ matrix))
                    u.copy_(self.unit(matrix @ v))

    def __call__(self, module: Module) -> Tensor:
        weight, u, v = self.parts(module)
        if self not in _in_use:
            return weight  # so that initialising `module.weight` reaches the parameter
        # Copies, since another call may move them before the backward pass.
        with using(autocast=()):
            return weight / (u.clone() @ (as_rows(weight, self.axis) @ v.clone()))


def spectral_norm[M: Module](
    module: M,
    name: str = "weight",
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    dim: int | None = None,
) -> M:
    """Learn a weight as the parameter `<name>_orig`, divided by its largest singular value.

    Each call in training mode refines the estimate of that value. The rows of the matrix lie along
    `dim`, which is by default that of the outputs.
    """
    weight = _parameter("spectral_norm", module, name)
    axis = spectral_axis(module, weight, dim, n_power_iterations)
    rule = _SpectralNorm(module, name, axis, n_power_iterations, eps)
    module.register_parameter(f"{name}_orig", weight)
    for suffix, size in zip(("_u", "_v"), as_rows(weight, axis).shape, strict=True):
        start = randn(size, dtype=weight.dtype, device=weight.device)
        module.register_buffer(name + suffix, settled(rule.unit(start)))
    derive(module, name, rule)
    return module


def remove_spectral_norm[M: Module](module: M, name: str = "weight") -> M:
    """Undo `spectral_norm`. The weight keeps its normalised value."""
    if isinstance(rule := module._derived.get(name), _SpectralNorm):
        _in_use.add(rule)
        rule.hook.remove()
    _fix("remove_spectral_norm", module, name, _SpectralNorm, "_orig", "_u", "_v")
    return module
