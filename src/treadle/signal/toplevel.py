"""The short-time Fourier transform, and the windows that PyTorch offers beside it."""

from __future__ import annotations

from typing import Any

from treadle import fft
from treadle.core.dispatch import apply
from treadle.core.tensor import Tensor
from treadle.ir.primitives.control import check
from treadle.ir.types import DTypeError, ShapeError
from treadle.nn.functional import pad
from treadle.ops.arguments import as_int, check_tensors
from treadle.ops.complex import view_as_real
from treadle.ops.creation import arange
from treadle.ops.declaration import function, operation
from treadle.signal import windows

#: A smaller sum of squared windows counts as a gap between them.
_LEAST_OVERLAP = 1e-11


@function
def hann_window(window_length: int, periodic: bool = True, **options: Any) -> Tensor:
    """`signal.windows.hann`"""
    return windows.hann(window_length, sym=not periodic, **options)


@function
def hamming_window(
    window_length: int,
    periodic: bool = True,
    alpha: float = 0.54,
    beta: float = 0.46,
    **options: Any,
) -> Tensor:
    """`signal.windows.general_cosine` of `alpha` and `beta`."""
    return windows.general_cosine(window_length, a=(alpha, beta), sym=not periodic, **options)


@function
def blackman_window(window_length: int, periodic: bool = True, **options: Any) -> Tensor:
    """`signal.windows.blackman`"""
    return windows.blackman(window_length, sym=not periodic, **options)


@function
def bartlett_window(window_length: int, periodic: bool = True, **options: Any) -> Tensor:
    """`signal.windows.bartlett`"""
    return windows.bartlett(window_length, sym=not periodic, **options)


@function
def kaiser_window(
    window_length: int, periodic: bool = True, beta: float = 12.0, **options: Any
) -> Tensor:
    """`signal.windows.kaiser`"""
    return windows.kaiser(window_length, beta=abs(beta), sym=not periodic, **options)


def _framing(
    name: str, x: Tensor, n_fft: int, hop: int | None, size: int | None, window: Tensor | None
) -> tuple[int, int, Tensor]:
    """The hop, the zeros in front of the window, and the window in the middle of `n_fft` points."""
    hop = as_int(name, n_fft) // 4 if hop is None else as_int(name, hop)
    size = n_fft if size is None else as_int(name, size)
    if hop < 1 or not 0 < size <= n_fft:
        raise ShapeError(
            f"{name}: expected hop_length > 0 and 0 < win_length <= n_fft, but got "
            f"hop_length={hop}, win_length={size} and n_fft={n_fft}."
        )
    window = x.real.new_ones(size) if window is None else window
    check_tensors(name, window)
    if window._shape != (size,):
        raise ShapeError(
            f"{name}: expected a window of shape [{size}], but got {list(window._shape)}."
        )
    before = (n_fft - size) // 2
    return hop, before, pad(window, (before, n_fft - size - before)) if size < n_fft else window


@operation
def stft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Tensor:
    """The spectra `[B, frequencies, frames]` of windowed frames of a signal `[B, L]` or `[L]`.

    With `center`, the signal is padded so that frame `t` is centred on `t * hop_length`. A real
    signal has only the frequencies of `rfft`, unless `onesided` is false. If `return_complex` is
    false, the result is its `view_as_real`.
    """
    if not input.dtype.is_inexact:
        raise DTypeError(f"stft: expected floating or complex values, but got {input.dtype.name}.")
    if input.ndim not in (1, 2):
        raise ShapeError(f"stft: expected a shape [L] or [B, L], but got {list(input._shape)}.")
    if center and align_to_window is not None:
        raise RuntimeError("stft: align_to_window needs center=False.")
    hop, before, window = _framing("stft", input, n_fft, hop_length, win_length, window)
    signal = input
    if center:
        signal = pad(signal.unsqueeze(-2), (n_fft // 2,) * 2, pad_mode).squeeze(-2)
    elif align_to_window:
        signal = pad(signal, (before, n_fft - (win_length or n_fft) - before))
    if signal.size(-1) < n_fft:
        raise ShapeError(f"stft: {signal.size(-1)} points do not fill a frame of n_fft={n_fft}.")
    frames = signal.unfold(-1, n_fft, hop) * window
    is_onesided = not frames.dtype.is_complex if onesided is None else onesided
    spectra = (fft.rfft if is_onesided else fft.fft)(frames, norm="ortho" if normalized else None)
    return view_as_real(spectra.mT) if return_complex is False else spectra.mT


@operation
def istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    """The inverse of `stft` with the same arguments, cut or padded to `length` if that is given."""
    if not input.dtype.is_complex:
        raise DTypeError(f"istft: expected complex spectra, but got {input.dtype.name}.")
    hop, _, window = _framing("istft", input, n_fft, hop_length, win_length, window)
    is_onesided = input._shape[-2:-1] != (n_fft,) if onesided is None else onesided
    frequencies = n_fft // 2 + 1 if is_onesided else n_fft
    if input.ndim not in (2, 3) or input.size(-2) != frequencies or not input.size(-1):
        raise ShapeError(
            f"istft: expected a shape [B, {frequencies}, frames], with or without B, but got "
            f"{list(input._shape)}."
        )
    if (not return_complex and window.dtype.is_complex) or (return_complex and is_onesided):
        raise DTypeError("istft: a complex signal needs return_complex=True and onesided=False.")
    inverse = fft.ifft if return_complex else fft.irfft
    frames = inverse(input.mT, n_fft, norm="ortho" if normalized else None) * window
    count = input.size(-1)
    total = n_fft + hop * (count - 1)
    places = arange(total, device=input.device).unfold(0, n_fft, hop).flatten()
    start = n_fft // 2 if center else 0
    kept = slice(start, total - start if length is None else start + length)

    def overlapped(x: Tensor) -> Tensor:
        return x.new_zeros(*x._shape[:-2], total).index_add(-1, places, x.flatten(-2))[..., kept]

    overlap = overlapped(window.square().expand(count, -1))
    message = "istft: the windows leave a gap, so the signal cannot be restored. Lower hop_length."
    has_gap = (overlap.abs() < _LEAST_OVERLAP).any()
    apply(check, (has_gap,), {"error": RuntimeError, "message": message})
    signal = overlapped(frames) / overlap
    return signal if length is None else pad(signal, (0, length - signal.size(-1)))
