"""The methods that give a module another device or dtype."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

from treadle.core.tensor import Tensor
from treadle.ir import dtypes
from treadle.ir.types import DTypeError
from treadle.ops.creation import empty

#: The kinds of dtype that `to` leaves alone.
_EXACT = ("bool", "signed", "unsigned")


class Conversions:
    def _apply(self, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        raise NotImplementedError

    def to(self, *args: Any, memory_format: Any = None, **kwargs: Any) -> Self:
        """Move to a device, or give the floating tensors a dtype. Arguments as for `Tensor.to`.

        Parameters stay contiguous whatever `memory_format` says: the compiler chooses layouts.
        """

        def convert(x: Tensor) -> Tensor:
            target = empty(0, device=x.device, dtype=dtypes.float32).to(*args, **kwargs)
            if target.dtype.kind in _EXACT:
                raise DTypeError(f"Module.to: expected a floating dtype, but got {target.dtype}.")
            if x.dtype.is_complex:  # it takes on the precision, and keeps both of its parts
                wide = empty(0, device=x.device, dtype=dtypes.float64).to(*args, **kwargs).dtype
                is_given = wide is target.dtype
                return x.to(target.device, wide.to_complex() if is_given else x.dtype)
            return x.to(target.device) if x.dtype.kind in _EXACT else x.to(*args, **kwargs)

        return self._apply(convert)

    # These do not call `to`, since subclasses override that with arguments of their own.

    def cpu(self) -> Self:
        """Move to the CPU."""
        return self._apply(lambda x: x.cpu())

    def cuda(self, device: Any = None) -> Self:
        """Move to the GPU."""
        return self._apply(lambda x: x.cuda(device))

    def _cast(self, dtype: dtypes.DType) -> Self:
        return self._apply(lambda x: x.to(dtype) if x.dtype.is_floating_point else x)

    def half(self) -> Self:
        """Make the floating tensors float16."""
        return self._cast(dtypes.float16)

    def bfloat16(self) -> Self:
        """Make the floating tensors bfloat16."""
        return self._cast(dtypes.bfloat16)

    def float(self) -> Self:
        """Make the floating tensors float32."""
        return self._cast(dtypes.float32)

    def double(self) -> Self:
        """Make the floating tensors float64."""
        return self._cast(dtypes.float64)

    def type(self, dst_type: Any) -> Self:
        """Convert all tensors, integers too, as `Tensor.type` does."""
        return self._apply(lambda x: x.type(dst_type))

    def to_empty(self, *, device: Any, recurse: bool = True) -> Self:
        """Move to a device, and leave the values behind."""
        return self._apply(lambda x: x.new_empty(x.shape, device=device), recurse)
