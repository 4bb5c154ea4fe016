from tests.ops.harness import Bad, OpCase, Sample, X

WIDE = ("float32", "float64")


def as_pairs(name):
    """A transform between real tensors: complex operands and results are pairs of parts."""

    def call(library, x, *args, **kwargs):
        takes_real = name.startswith(("rfft", "ihfft"))
        y = getattr(library.fft, name)(
            x if takes_real else library.view_as_complex(x.contiguous()), *args, **kwargs
        )
        return library.view_as_real(y.resolve_conj()) if y.is_complex() else y

    return call


def transform(name, *samples, **options):
    return OpCase(f"fft.{name}", samples, as_pairs(name), dtypes=WIDE, empty=False, **options)


def spectrogram(library, x, n_fft, **options):
    window = library.hann_window(n_fft, dtype=x.dtype, device=x.device)
    return library.stft(x, n_fft, window=window, return_complex=True, **options)


CASES = [
    transform(
        "rfft",
        Sample(X(3, 8)),
        Sample(X(7, 2), 5, 0, "ortho"),
        bad=[
            Bad(Sample(X(4), 0), RuntimeError, "at least one point"),
            Bad(Sample(X(4), norm="none"), RuntimeError, "'none'"),
        ],
    ),
    transform(
        "irfft",
        Sample(X(3, 5, 2)),
        Sample(X(3, 2), 9, norm="forward"),
        sized=lambda n: Sample(X(n, n // 2 + 1, 2)),
    ),
    transform("fft", Sample(X(3, 6, 2)), Sample(X(3, 2), 5), sized=lambda n: Sample(X(n, n, 2))),
    transform("rfft2", Sample(X(2, 4, 5)), Sample(X(4, 6), (5, 4), (1, 0))),
    OpCase(
        "stft",
        [Sample(X(2, 30), 8), Sample(X(20), 6, hop_length=4, center=False, onesided=False)],
        call=lambda library, *args, **options: library.view_as_real(
            spectrogram(library, *args, **options)
        ),
        dtypes=WIDE,
        sized=lambda n: Sample(X(2, n * n // 8), min(n, 512)),
        empty=False,
    ),
    OpCase(
        "istft",
        [Sample(X(2, 30), 8)],
        call=lambda library, x, n_fft: library.istft(
            spectrogram(library, x, n_fft).square(),
            n_fft,
            window=library.hann_window(n_fft, dtype=x.dtype, device=x.device),
        ),
        dtypes=WIDE,
        sized=False,
        empty=False,
    ),
]
