"""How exactly float32 matrices are multiplied."""

from __future__ import annotations

from types import SimpleNamespace

matmul = SimpleNamespace(precision="highest")


def set_float32_matmul_precision(precision: str) -> None:
    """Let products and convolutions on a GPU round their float32 factors to TF32's 11 bits.

    "highest", the default, keeps all 24; "high" and "medium" allow TF32. The CPU is not affected.
    """
    if precision not in ("highest", "high", "medium"):
        raise ValueError(
            "set_float32_matmul_precision: expected 'highest', 'high' or 'medium', but got "
            f"{precision!r}."
        )
    matmul.precision = precision


def get_float32_matmul_precision() -> str:
    """What `set_float32_matmul_precision` has set."""
    return matmul.precision
