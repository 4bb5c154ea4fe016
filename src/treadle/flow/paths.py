"""Paths from noise at t = 0 to data at t = 1."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from treadle.core.composite import composite
from treadle.core.tensor import Tensor
from treadle.flow.arguments import as_keys, check_batch
from treadle.flow.cache import GammaBDataset
from treadle.ir.types import ShapeError
from treadle.ops.arguments import DeviceLike, as_number, check_tensors
from treadle.ops.elementwise import where
from treadle.ops.promotion import promote_types, widened


def _along_data(z: Tensor, V: Tensor, L: Tensor) -> Tensor:
    """`G(z) = V^T (sqrt(L) * V z)` for each sample of `z [B, ...]`."""
    V, L = V.to(z.dtype), L.to(z.dtype)
    # The root has no finite slope at the zeros that pad L.
    roots = where(L == 0, 0, where(L == 0, 1, L).sqrt())
    coordinates = (V * z.reshape(len(V), 1, V.shape[2])).sum(2)
    return ((roots * coordinates).unsqueeze(1) @ V).reshape(z.shape)


def _per_sample(values: Tensor, like: Tensor) -> Tensor:
    return values.reshape(values.numel(), *[1] * (like.ndim - 1))


@composite(results=("x_t", "velocity"))
def _conditional_path(
    x1: Tensor, x0: Tensor, t: Tensor, V: Tensor | None, L: Tensor | None
) -> tuple[Tensor, Tensor]:
    dtype = promote_types(x1.dtype, x0.dtype)
    end, start = widened(x1.to(dtype)), widened(x0.to(dtype))
    if V is not None and L is not None:
        end = end + _along_data(start, V, L)
    t = _per_sample(t.to(start.dtype), start)
    return (t * end + (1 - t) * start).to(dtype), (end - start).to(dtype)


@composite()
def _noise_term(noise: Tensor, timesteps: Tensor, count: Tensor, V: Tensor, L: Tensor) -> Tensor:
    z = widened(noise)
    t = _per_sample(timesteps.to(z.dtype) / count.to(z.dtype), z)
    has_geometry = _per_sample((L > 0).any(1), z)
    return where(has_geometry, (1 - t) * z + t * _along_data(z, V, L), z).to(noise.dtype)


def _checked_times(operation: str, t: Tensor | float, batch: int) -> Tensor | float:
    if not isinstance(t, Tensor):
        return as_number(operation, t)
    if t.numel() != 1 and not t.numel() == len(t) == batch:
        raise ShapeError(
            f"{operation}: expected one time, or one for each of {batch} samples, but got the "
            f"shape {list(t.shape)}."
        )
    return t


def _checked_eigenpairs(operation: str, pair: Sequence[Tensor], x: Tensor) -> Sequence[Tensor]:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"{operation}: expected eigenpairs (V, L), but got {type(pair).__name__}.")
    check_tensors(operation, *pair)
    (V, L), batch, size = pair, x.shape[0], math.prod(x.shape[1:])
    if L.ndim != 2 or len(L) != batch or V.shape != (*L.shape, size):
        raise ShapeError(
            f"{operation}: expected V [{batch}, r, {size}] and L [{batch}, r] for samples "
            f"{list(x.shape)}, but got {list(V.shape)} and {list(L.shape)}."
        )
    return pair


def conditional_path(
    x1: Tensor, x0: Tensor, t: Tensor | float, eigenpairs: Sequence[Tensor] | None = None
) -> tuple[Tensor, Tensor]:
    """`x_t = t x1 + (1 - t) x0 + t G(x0)`, and its derivative by t, `x1 + G(x0) - x0`.

    Args:
        x1: data, `[B, ...]`.
        x0: Gaussian noise of the same shape.
        t: one time in [0, 1], or one for each sample.
        eigenpairs: `V [B, r, d]` and `L [B, r]`, which give `G(z) = V^T (sqrt(L) * V z)`. Without
            them `G` is zero, which is plain flow matching.
    """
    name = "conditional_path"
    check_batch(name, x1)
    check_batch(name, x0)
    if x1.shape != x0.shape:
        raise ShapeError(
            f"{name}: expected x1 and x0 of one shape, but got {list(x1.shape)} and "
            f"{list(x0.shape)}."
        )
    pair = (None, None) if eigenpairs is None else _checked_eigenpairs(name, eigenpairs, x1)
    return _conditional_path(x1, x0, _checked_times(name, t, len(x1)), *pair)


def apply_cdc_noise_transformation(
    noise: Tensor,
    timesteps: Tensor | float,
    num_timesteps: float,
    gamma_b_dataset: GammaBDataset,
    image_keys: Iterable[str | int] | Tensor,
    device: DeviceLike = None,
) -> Tensor:
    """`(1 - t) noise + t G(noise)` with `t = timesteps / num_timesteps`, where t = 1 is DATA.

    A sample that has no geometry, or that was cached with another shape, keeps its `noise`. The
    result is on `device`, which is by default that of `noise`.
    """
    name = "apply_cdc_noise_transformation"
    check_batch(name, noise)
    if not isinstance(gamma_b_dataset, GammaBDataset):
        raise TypeError(f"{name}: expected a GammaBDataset, but got {gamma_b_dataset!r}.")
    if not 0 < (count := as_number(name, num_timesteps)) < math.inf:
        raise ValueError(f"{name}: expected a finite num_timesteps > 0, but got {count}.")
    keys = as_keys(name, image_keys)
    if len(keys) != len(noise):
        raise ValueError(f"{name}: expected {len(noise)} image_keys, but got {len(keys)}.")
    if device is not None:
        noise = noise.to(device)
    timesteps = _checked_times(name, timesteps, len(noise))
    if isinstance(timesteps, Tensor):
        timesteps = timesteps.to(noise.device)
    pair = gamma_b_dataset._eigenpairs_for(keys, tuple(noise.shape[1:]), noise.device)
    return _noise_term(noise, timesteps, count, *pair)
