"""Padding as layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from treadle.core.tensor import Tensor
from treadle.nn import functional as F
from treadle.nn.module import Module


class _Pad(Module):
    """Pads the last dimensions as `functional.pad` does. One number serves for all sides."""

    _mode: ClassVar[str]
    _dimensions: ClassVar[int]

    def __init__(self, padding: int | Sequence[int]) -> None:
        super().__init__()
        sides = 2 * self._dimensions
        self.padding = tuple(padding) if isinstance(padding, Sequence) else (padding,) * sides
        if len(self.padding) != sides:
            name = type(self).__name__
            raise ValueError(f"{name}: expected one amount or {sides}, but got {padding}.")

    def forward(self, input: Tensor) -> Tensor:
        return F.pad(input, self.padding, self._mode)

    def extra_repr(self) -> str:
        return str(self.padding)


class _ConstantPad(_Pad):
    def __init__(self, padding: int | Sequence[int], value: float) -> None:
        super().__init__(padding)
        self.value = value

    def forward(self, input: Tensor) -> Tensor:
        return F.pad(input, self.padding, value=self.value)

    def extra_repr(self) -> str:
        return self._settings("padding", "value")


class ReflectionPad1d(_Pad):
    """Pads the last dimension with a mirror image."""

    _mode, _dimensions = "reflect", 1


class ReflectionPad2d(_Pad):
    """Pads the last two dimensions with a mirror image."""

    _mode, _dimensions = "reflect", 2


class ReflectionPad3d(_Pad):
    """Pads the last three dimensions with a mirror image."""

    _mode, _dimensions = "reflect", 3


class ReplicationPad1d(_Pad):
    """Pads the last dimension with copies of the edge."""

    _mode, _dimensions = "replicate", 1


class ReplicationPad2d(_Pad):
    """Pads the last two dimensions with copies of the edge."""

    _mode, _dimensions = "replicate", 2


class ReplicationPad3d(_Pad):
    """Pads the last three dimensions with copies of the edge."""

    _mode, _dimensions = "replicate", 3


class CircularPad1d(_Pad):
    """Pads the last dimension with what lies at the other end."""

    _mode, _dimensions = "circular", 1


class CircularPad2d(_Pad):
    """Pads the last two dimensions with what lies at the other end."""

    _mode, _dimensions = "circular", 2


class CircularPad3d(_Pad):
    """Pads the last three dimensions with what lies at the other end."""

    _mode, _dimensions = "circular", 3


class ZeroPad1d(_Pad):
    """Pads the last dimension with zeros."""

    _mode, _dimensions = "constant", 1


class ZeroPad2d(_Pad):
    """Pads the last two dimensions with zeros."""

    _mode, _dimensions = "constant", 2


class ZeroPad3d(_Pad):
    """Pads the last three dimensions with zeros."""

    _mode, _dimensions = "constant", 3


class ConstantPad1d(_ConstantPad):
    """Pads the last dimension with `value`."""

    _dimensions = 1


class ConstantPad2d(_ConstantPad):
    """Pads the last two dimensions with `value`."""

    _dimensions = 2


class ConstantPad3d(_ConstantPad):
    """Pads the last three dimensions with `value`."""

    _dimensions = 3
