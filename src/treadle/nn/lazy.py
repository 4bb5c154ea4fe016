"""Layers that take the size of their input from their first call, and are ordinary from then on."""

from __future__ import annotations

from typing import Any, ClassVar

from treadle.core.errors import CaptureError
from treadle.core.mode import mode, using
from treadle.core.tensor import Tensor
from treadle.ir.types import Shape, ShapeError
from treadle.nn import convolution, normalization
from treadle.nn.buffers import Uninitialized, UninitializedBuffer, UninitializedParameter
from treadle.nn.functional.common import require_rank, require_tensors
from treadle.nn.linear import Linear
from treadle.nn.module import Module


class LazyModuleMixin(Module):
    """List it before the other base, and define `initialize_parameters` with `forward`'s arguments.

    That runs before the first call, and must `materialize` every uninitialised tensor.
    """

    #: The class that the module has after its first call.
    cls_to_become: ClassVar[type[Module] | None] = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._initialize_hook = self.register_forward_pre_hook(_initialize, with_kwargs=True)

    def initialize_parameters(self, *args: Any, **kwargs: Any) -> None:
        """Give the uninitialised tensors their shapes and values."""
        raise NotImplementedError(f"{type(self).__name__} defines no initialize_parameters.")

    def has_uninitialized_params(self) -> bool:
        """Whether one of its own parameters or buffers has no shape yet."""
        tensors = (*self._parameters.values(), *self._buffers.values())
        return any(isinstance(x, Uninitialized) for x in tensors)


def _initialize(module: LazyModuleMixin, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    name = type(module).__name__
    if mode.trace is not None:
        raise CaptureError.at(
            f"{name} makes its parameters in its first call, and a replay would not.",
            f"Call the model once before {mode.trace.name}.",
        )
    with using(grad=False):
        module.initialize_parameters(*args, **kwargs)
    if module.has_uninitialized_params():
        raise RuntimeError(f"{name}.initialize_parameters has left a tensor uninitialised.")
    module._initialize_hook.remove()
    del module._initialize_hook
    if module.cls_to_become is not None:
        module.__class__ = module.cls_to_become  # type: ignore[assignment]


class _Lazy(LazyModuleMixin):
    """The layer `cls_to_become`, whose first argument is left out."""

    #: The attribute that holds that argument.
    _width: ClassVar[str]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(0, *args, **kwargs)
        for name, x in [*self.named_parameters(), *self.named_buffers()]:
            if x.ndim:
                kind = UninitializedParameter if name in self._parameters else UninitializedBuffer
                setattr(self, name, kind(x.requires_grad, x.device, x.dtype))

    def _shapes(self, input: Tensor) -> tuple[int, Shape, Shape]:
        """The width of `input`, and for it the shapes of the weight and of the other tensors."""
        raise NotImplementedError

    def reset_parameters(self) -> None:
        """Draw the weights anew, if they have a shape yet."""
        if not self.has_uninitialized_params():
            super().reset_parameters()  # type: ignore[misc]

    def initialize_parameters(self, input: Tensor, *args: Any, **kwargs: Any) -> None:
        """Size the layer for `input`. What `load_state_dict` has filled keeps its values."""
        require_tensors(type(self).__name__, input=input)
        width, weight, others = self._shapes(input)
        shapes = {
            x: weight if name == "weight" else others
            for name, x in [*self.named_parameters(), *self.named_buffers()]
            if x.ndim
        }
        loaded = {x: x.clone() for x in shapes if not isinstance(x, Uninitialized)}
        if any(x.shape != shapes[x] for x in loaded):
            raise ShapeError(
                f"{type(self).__name__}: the weights that were loaded do not fit an input of "
                f"shape {list(input.shape)}."
            )
        setattr(self, self._width, width)
        if self.has_uninitialized_params():
            for x, shape in shapes.items():
                if isinstance(x, Uninitialized):
                    x.materialize(shape)
            self.reset_parameters()
            for x, values in loaded.items():
                x.copy_(values)


class LazyLinear(_Lazy, Linear):
    """`Linear` without the argument `in_features`."""

    cls_to_become, _width = Linear, "in_features"

    def _shapes(self, input: Tensor) -> tuple[int, Shape, Shape]:
        return input.size(-1), (self.out_features, input.size(-1)), (self.out_features,)


class _LazyConv(_Lazy):
    _width = "in_channels"

    def _shapes(self, input: Tensor) -> tuple[int, Shape, Shape]:
        name, spatial = type(self).__name__, len(self.kernel_size)
        require_rank(name, input, spatial + 1, spatial + 2)
        width = input.shape[-1 - spatial]
        if width % self.groups:
            raise ValueError(f"{name}: {width} channels do not split into {self.groups} groups.")
        first, second = (width, self.out_channels)[:: 1 if self.transposed else -1]
        return width, (first, second // self.groups, *self.kernel_size), (self.out_channels,)


class _LazyBatchNorm(_Lazy):
    _width = "num_features"

    def _shapes(self, input: Tensor) -> tuple[int, Shape, Shape]:
        require_rank(type(self).__name__, input, *self._ranks)
        width = self._channels(input)
        return width, (width,), (width,)

    def _channels(self, input: Tensor) -> int:
        return input.shape[1]


class _LazyInstanceNorm(_LazyBatchNorm):
    def __init__(
        self,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(eps, momentum, affine, track_running_stats, *args, **kwargs)

    def _channels(self, input: Tensor) -> int:
        return input.shape[-self._ranks[0]]


class LazyConv1d(_LazyConv, convolution.Conv1d):
    """`Conv1d` without the argument `in_channels`."""

    cls_to_become = convolution.Conv1d


class LazyConv2d(_LazyConv, convolution.Conv2d):
    """`Conv2d` without the argument `in_channels`."""

    cls_to_become = convolution.Conv2d


class LazyConv3d(_LazyConv, convolution.Conv3d):
    """`Conv3d` without the argument `in_channels`."""

    cls_to_become = convolution.Conv3d


class LazyConvTranspose1d(_LazyConv, convolution.ConvTranspose1d):
    """`ConvTranspose1d` without the argument `in_channels`."""

    cls_to_become = convolution.ConvTranspose1d


class LazyConvTranspose2d(_LazyConv, convolution.ConvTranspose2d):
    """`ConvTranspose2d` without the argument `in_channels`."""

    cls_to_become = convolution.ConvTranspose2d


class LazyConvTranspose3d(_LazyConv, convolution.ConvTranspose3d):
    """`ConvTranspose3d` without the argument `in_channels`."""

    cls_to_become = convolution.ConvTranspose3d


class LazyBatchNorm1d(_LazyBatchNorm, normalization.BatchNorm1d):
    """`BatchNorm1d` without the argument `num_features`."""

    cls_to_become = normalization.BatchNorm1d


class LazyBatchNorm2d(_LazyBatchNorm, normalization.BatchNorm2d):
    """`BatchNorm2d` without the argument `num_features`."""

    cls_to_become = normalization.BatchNorm2d


class LazyBatchNorm3d(_LazyBatchNorm, normalization.BatchNorm3d):
    """`BatchNorm3d` without the argument `num_features`."""

    cls_to_become = normalization.BatchNorm3d


class LazyInstanceNorm1d(_LazyInstanceNorm, normalization.InstanceNorm1d):
    """`InstanceNorm1d` without the argument `num_features`."""

    cls_to_become = normalization.InstanceNorm1d


class LazyInstanceNorm2d(_LazyInstanceNorm, normalization.InstanceNorm2d):
    """`InstanceNorm2d` without the argument `num_features`."""

    cls_to_become = normalization.InstanceNorm2d


class LazyInstanceNorm3d(_LazyInstanceNorm, normalization.InstanceNorm3d):
    """`InstanceNorm3d` without the argument `num_features`."""

    cls_to_become = normalization.InstanceNorm3d
