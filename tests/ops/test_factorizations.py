"""What PyTorch's samples do not show: large and singular matrices, higher derivatives."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import treadle as td
from treadle import fft, linalg, special
from treadle.autograd import gradcheck, gradgradcheck


@pytest.fixture(autouse=True)
def _seeded():
    td.manual_seed(0)


def positive(a):
    return a @ a.mH + td.eye(a.size(-1))


def projection(vectors):
    """It depends on each vector, but not on its phase."""
    return vectors * vectors[..., :1, :].conj()


FUNCTIONS = {
    "cholesky_inverse": lambda a: linalg.cholesky(positive(a)).cholesky_inverse(),
    "det": lambda a: linalg.det(a) + linalg.slogdet(a).sign,
    "eig": lambda a: projection(linalg.eig(a).eigenvectors),
    "eigh": lambda a: projection(linalg.eigh(positive(a)).eigenvectors),
    "householder_product": lambda a: linalg.householder_product(a, a[0]),
    "lu": lambda a: linalg.lu(a).L + linalg.lu(a[:1]).U,
    "matrix_exp": linalg.matrix_exp,
    "matrix_sqrth": lambda a: linalg.matrix_sqrth(positive(a)),
    "pinv": lambda a: linalg.pinv(a[:1]),
    "polar": lambda a: linalg.polar(a).U,
    "qr": lambda a: linalg.qr(a).Q,
    "svd": lambda a: projection(linalg.svd(a).U),
    "fft": lambda a: fft.rfft2(fft.hfft(fft.ifft(a, 3), 5)),
}


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_two_derivatives_of_complex_matrices_agree_with_differences(function):
    a = td.randn(2, 2, dtype=td.cdouble, requires_grad=True)
    assert gradcheck(function, a) and gradgradcheck(function, a)


def test_two_derivatives_of_special_functions_agree_with_differences():
    names = "erfcx log_ndtr i0e i1 i1e bessel_j1 airy_ai sinc"

    def functions(x):
        positive = x.abs() + 0.5
        others = special.scaled_modified_bessel_k0(positive), special.zeta(2.5, positive)
        return *(getattr(special, name)(x) for name in names.split()), *others

    x = td.tensor([-3.0, 1e-3, 0.7], dtype=td.float64, requires_grad=True)
    assert gradcheck(functions, x) and gradgradcheck(functions, x)


def test_a_singular_matrix_has_the_gradient_of_its_determinant():
    a = td.tensor([[1.0, 2.0], [2.0, 4.0]], requires_grad=True)
    td.testing.assert_close(td.autograd.grad(a.det(), a)[0], td.tensor([[4.0, -2], [-2, 1]]))


@pytest.mark.parametrize("dtype", [td.float32, td.cfloat])
def test_large_matrices_are_factored_in_their_own_precision(dtype):
    a = td.randn(260, 260, dtype=dtype) / 32 + td.eye(260).roll(1, 0)
    (u, s, vh), (values, vectors) = linalg.svd(a), linalg.eigh(square := a @ a.mH)
    pairs = [
        (u * s @ vh, a),
        (vectors * values @ vectors.mH, square),
        (linalg.solve(a, square), a.mH),
    ]
    pairs += zip(linalg.slogdet(a), linalg.slogdet(a.to(td.cdouble)), strict=True)
    for got, wanted in pairs:
        td.testing.assert_close(got, wanted, rtol=0, atol=1e-4, check_dtype=False)


@pytest.mark.parametrize("wrap", [lambda function: function, td.capture], ids=["eager", "captured"])
def test_a_stack_says_which_of_its_matrices_failed(wrap):
    a = td.tensor([[1.0, 1], [1, 0], [0, 1]]).diag_embed()
    infos = wrap(lambda a: [f(a).info for f in (linalg.cholesky_ex, linalg.inv_ex)])(a)
    assert [info.tolist() for info in infos] == [[0, 2, 1]] * 2
    with pytest.raises(linalg.LinAlgError, match=r"Batch element 1.*order 2"):
        wrap(linalg.cholesky)(a)


@pytest.mark.parametrize("solve", [linalg.lu_solve, linalg.ldl_solve])
@pytest.mark.parametrize("pivots", [[1, 3], [0, 1], [1, -2]])
def test_pivots_that_would_leave_the_matrix_are_refused(solve, pivots):
    with pytest.raises(RuntimeError, match="expected pivots"):
        solve(td.eye(2), td.tensor(pivots, dtype=td.int32), td.ones(2, 1))


def test_a_large_transform_does_not_depend_on_the_threads():
    z, before, results = td.randn(3, 175, 1000, dtype=td.cfloat), td.get_num_threads(), []
    try:
        for threads in (1, 3):
            td.set_num_threads(threads)
            results.append(fft.irfft2(fft.fft(z), (175, 1001)))
    finally:
        td.set_num_threads(before)
    assert results[0].equal(results[1])
    expected = np.fft.irfft2(np.fft.fft(z.numpy()), (175, 1001))
    np.testing.assert_allclose(results[0].numpy(), expected, atol=1e-5)


@pytest.mark.parametrize("name", ["hann", "hamming", "blackman", "bartlett", "kaiser"])
def test_windows_follow_pytorch(name):
    for arguments in ((0,), (1,), (8,), (7, False)):
        ours, theirs = (getattr(T, f"{name}_window")(*arguments) for T in (td, torch))
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=1e-6, strict=True)


def test_windows_with_gaps_cannot_be_inverted():
    options = {"n_fft": 8, "hop_length": 8, "window": td.hann_window(8)}
    with pytest.raises(RuntimeError, match="leave a gap"):
        td.randn(32).stft(**options).istft(**options)


def test_importing_treadle_loads_neither_scipy_nor_linear_algebra():
    program = """
import sys, treadle
assert not {"scipy", "treadle.linalg", "treadle.fft"} & sys.modules.keys()
assert treadle.eye(2).det() == treadle.det(treadle.eye(2)) == 1
"""
    subprocess.run([sys.executable, "-c", program], check=True)
