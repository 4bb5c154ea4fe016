"""Trade the precision of products for speed."""

from __future__ import annotations

from treadle.backends.precision import matmul
from treadle.core import epoch

__all__ = ["get_float32_matmul_precision", "set_float32_matmul_precision"]


def set_float32_matmul_precision(precision: str) -> None:
    """Allow less exact products with "high" or "medium". The default is "highest".

    A GPU then rounds the float32 factors of products and convolutions to TF32's 11 bits. A CPU
    takes Winograd's form of 3 x 3 convolutions, whose error follows the largest inputs and weights
    nearby, even those that a plain sum would multiply by zero.
    """
    if precision not in ("highest", "high", "medium"):
        raise ValueError(
            "set_float32_matmul_precision: expected 'highest', 'high' or 'medium', but got "
            f"{precision!r}."
        )
    matmul.precision = precision
    epoch.bump()


def get_float32_matmul_precision() -> str:
    """What `set_float32_matmul_precision` has set."""
    return matmul.precision
