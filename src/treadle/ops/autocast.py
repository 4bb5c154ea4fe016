"""Which operations change the dtype of their operands under `autocast`, and the hook that does it.

The lists are PyTorch's, by the name of the function. Casts are ordinary operations on the tape and
are never cached, so nothing that one call does can affect the next. A function is decorated with
`autocasting`, or calls `cast_for` itself where a wrapper would cost too much of a small operation.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from treadle.core.mode import mode, using
from treadle.core.tensor import Tensor
from treadle.ir.dtypes import float32, float64
from treadle.ops.promotion import to_dtype

_PRODUCTS = {
    *("matmul", "mm", "bmm", "addmm", "baddbmm", "linear", "scaled_dot_product_attention"),
    *("conv", "conv_transpose", "recurrence", "prelu"),
}
_LOSSES = {
    *("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div", "nll_loss", "cross_entropy"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits", "ctc_loss"),
}

#: For each type of device, the operations that run in the 16-bit dtype.
_NARROWED = {"cpu": _PRODUCTS, "cuda": {*_PRODUCTS, "mv", "einsum"}}
#: For each type of device, the operations that run in float32.
_WIDENED = {
    "cpu": {*_LOSSES, "prod", "cdist", "trace", "inv", "solve", "cholesky", "qr", "eigh", "svd"},
    "cuda": {
        *_LOSSES,
        *("exp", "expm1", "log", "log1p", "log2", "log10", "pow", "reciprocal", "rsqrt"),
        *("acos", "asin", "cosh", "sinh", "tan", "softplus", "softmax", "log_softmax"),
        *("sum", "prod", "cumsum", "cumprod", "logsumexp", "norm", "cdist", "cosine_similarity"),
        *("layer_norm", "group_norm", "rms_norm", "interpolate", "dot"),
    },
}


def cast_for(operation: str, x: Any) -> Any:
    """An argument as `operation` takes it. Only tensors of up to 32-bit floats are ever changed."""
    if not mode.autocast:
        return x
    if type(x) in (tuple, list):
        return type(x)([cast_for(operation, item) for item in x])
    if not isinstance(x, Tensor) or not x.dtype.is_floating_point or x.dtype is float64:
        return x
    for device, dtype in mode.autocast:
        if device == x.device.type:
            if operation in _NARROWED[device]:
                return to_dtype(x, dtype)
            if operation in _WIDENED[device]:
                return to_dtype(x, float32)
    return x


def autocasting[Function: Callable[..., Any]](function: Function) -> Function:
    """Under autocast, cast the arguments as the lists say, and run `function` with autocast off."""
    name = function.__name__

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not mode.autocast:
            return function(*args, **kwargs)
        args = cast_for(name, args)
        kwargs = {key: cast_for(name, x) for key, x in kwargs.items()}
        with using(autocast=()):
            return function(*args, **kwargs)

    return wrapper  # type: ignore[return-value]
