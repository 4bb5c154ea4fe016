"""Complex numbers: PyTorch's values and gradients, eagerly and captured."""

import copy
import io

import numpy as np
import pytest
import safetensors.torch
import torch

import treadle as td
from treadle.fabric.collectives import flat_block, parts_of


def written_through_parts(T, z, w, x):
    z = z * 1
    z.real = x
    z.imag.mul_(2)
    T.view_as_real(z)[0, :, 1] = x[1]
    return z * w


PROGRAMS = {
    "arithmetic": lambda T, z, w, x: (z * w - x / w + (2 - 1j) * z.conj()) / (z + 3) ** 2,
    "functions": lambda T, z, w, x: z.exp() + w.log() * z.sqrt() + z.tanh() + z**w + w.log10(),
    "inverses": lambda T, z, w, x: z.asinh() + w.acosh() + (x * 3).to(z.dtype).acosh(),
    "parts": lambda T, z, w, x: z.abs() * w.angle() + z.real * w.imag + (z.sgn() * x).real,
    "made": lambda T, z, w, x: T.polar(x.abs(), x) + T.complex(x, x[0]) + x * 1j + x.to(z.dtype),
    "pairs": lambda T, z, w, x: T.view_as_complex(T.view_as_real(z.mT) * T.view_as_real(w).exp()),
    "products": lambda T, z, w, x: T.einsum("ij,kj->ik", z, w.mH) @ w + z[0] @ w[1],
    "reductions": lambda T, z, w, x: z.sum(0) * w.mean() + z.prod(1) + w.cumsum(0).cumprod(1),
    "spread": lambda T, z, w, x: z.norm(dim=0) + w.var(1) + z.norm(3),
    "moves": lambda T, z, w, x: T.cat([z[:1], w.flip(0)[[2, 2]]]).tril() + T.where(x > 0, z, 1j),
    "equality": lambda T, z, w, x: z * (z == z.mT) + w * (w != 0) * z.isfinite(),
    "writes": written_through_parts,
}


def differentiated(T, program, *operands):
    """The value, the gradients of a real loss, and those of a function of the gradients."""
    leaves = [x.clone().requires_grad_() for x in operands]
    out = program(T, *leaves)
    zero = sum((x * x).sum() for x in leaves).real * 0
    loss = (out * (1 + 2j)).real.sin().sum() + zero
    first = T.autograd.grad(loss, leaves, create_graph=True)
    second = T.autograd.grad(sum((g * g * (2 - 1j)).real.sum() for g in first), leaves)
    return [x.detach() for x in (out, *first, *second)]


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_values_and_two_derivatives_follow_pytorch(program):
    a, b, c, d, x = np.random.default_rng(0).normal(size=(5, 3, 3))
    arrays = a + 1j * b, c + 1j * d, x
    expected = differentiated(torch, program, *map(torch.tensor, arrays))

    def ours(*operands):
        return differentiated(td, program, *operands)

    for run in (ours, td.capture(ours)):
        for got, wanted in zip(run(*map(td.tensor, arrays)), expected, strict=True):
            wanted = wanted.resolve_conj().numpy()
            np.testing.assert_allclose(got.numpy(), wanted, rtol=1e-8, atol=1e-10, strict=True)


def test_large_strided_operands_run_as_kernels():
    z = td.randn(200, 300, dtype=td.cfloat).t()[::2]
    array = z.numpy()
    np.testing.assert_allclose((z * z.conj() / z).numpy(), array.conj(), rtol=1e-5)
    np.testing.assert_allclose(z.abs().numpy(), abs(array), rtol=1e-5)
    assert z.var().item() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("other", ["bool", "int64", "float32", "float64", "complex128"])
def test_promotion_follows_pytorch(other):
    def dtypes(T):
        x, z = T.ones(2, dtype=getattr(T, other)), T.ones(2, dtype=T.cfloat)
        results = x * z, x[0] * z, x * z[0], x * 1j, z * 2.0, T.tensor([1, 1j]), z.abs()
        return [str(y.dtype).partition(".")[2] for y in results]

    assert dtypes(td) == dtypes(torch)


@pytest.mark.parametrize("wrap", [lambda function: function, td.capture], ids=["eager", "captured"])
@pytest.mark.parametrize(
    "misuse",
    [
        *(td.relu, td.floor, td.max, td.argmax, td.sort, td.sign, td.erf, td.Tensor.float),
        lambda z: z < z,
        lambda z: z // z,
        lambda z: z.softmax(0),
        lambda z: z.real.fill_(1j),
        lambda z: z.real.copy_(z),
        lambda z: td.tensor([1j], dtype=td.float32),
    ],
)
def test_what_would_order_or_truncate_them_is_refused(wrap, misuse):
    with pytest.raises(RuntimeError, match="complex"):
        wrap(misuse)(td.tensor([1j, 2]))


def test_a_captured_function_writes_and_returns_views_of_parts():
    state, scalar = td.zeros(2, dtype=td.cfloat), td.tensor(1j)
    imag = state.imag

    @td.capture
    def advance(x):
        imag.add_(x)
        scalar.mul_(1j)
        return state.real

    advance(td.ones(2))
    assert advance(td.ones(2)).tolist() == [0, 0]
    assert (state.tolist(), complex(scalar)) == ([2j, 2j], -1j)


def test_a_scan_carries_complex_state():
    rate = td.tensor([0.5 + 0.5j], dtype=td.cdouble, requires_grad=True)
    xs = td.tensor([[1], [1j], [2]], dtype=td.cdouble)

    def final(rate):
        return td.scan(lambda h, x: (h * rate + x, h), td.zeros_like(xs[0]), xs)[0]

    td.testing.assert_close(final(rate), xs[0] * rate**2 + xs[1] * rate + xs[2])
    assert td.autograd.gradcheck(final, (rate,))


@pytest.mark.parametrize("dtype", [td.cfloat, td.cdouble])
def test_copies_and_files_keep_both_parts(dtype):
    z, file = td.tensor([1 + 2j, -3.5j], dtype=dtype), io.BytesIO()
    td.save({"z": z, "imag": z.imag, "dtype": dtype}, file)
    file.seek(0)
    for copied in (td.load(file), copy.deepcopy({"z": z, "imag": z.imag, "dtype": dtype})):
        assert copied["z"].dtype is copied["dtype"] is dtype
        assert (copied["z"].tolist(), copied["imag"].tolist()) == ([1 + 2j, -3.5j], [2, -3.5])


def test_safetensors_of_pytorch_open():
    file = io.BytesIO(safetensors.torch.save({"z": torch.tensor([1 + 2j])}))
    assert repr(td.load(file)["z"]) == "tensor([1.+2.j])"


def test_converting_a_module_keeps_the_imaginary_parts():
    module = td.nn.ParameterList([td.tensor([1j])])
    assert module.to("cpu")[0].dtype is td.cfloat
    assert (module.to(td.float64)[0].dtype, module[0].item()) == (td.cdouble, 1j)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"momentum": 0.9}),
        ("AdamW", {"amsgrad": True}),
        ("Adagrad", {"initial_accumulator_value": 0.5}),
        ("Rprop", {}),
        ("LBFGS", {"max_iter": 3, "line_search_fn": "strong_wolfe"}),
    ],
)
def test_optimizers_take_the_parts_for_two_parameters(name, options):
    def trained(T, wrap=lambda function: function):
        z = T.nn.Parameter(T.tensor([1 + 2j, -0.5j], dtype=T.cdouble))
        optimizer = getattr(T.optim, name)([z], lr=0.1, **options)

        def closure():
            optimizer.zero_grad()
            loss = (z * z - 1j).abs().square().sum()
            loss.backward()
            T.nn.utils.clip_grad_norm_([z], 20.0)
            return loss.detach()

        def step():
            return optimizer.step(closure)

        run = step if name == "LBFGS" else wrap(step)  # LBFGS branches on values
        for _ in range(3):
            run()
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        step()
        return z.tolist()

    expected = pytest.approx(trained(torch))
    assert trained(td) == expected
    assert trained(td, td.capture) == expected


@pytest.mark.parametrize("wrap", [lambda function: function, td.capture], ids=["eager", "captured"])
def test_a_checkpoint_takes_a_view_of_parts(wrap):
    def gradient(z):
        z = z.clone().requires_grad_()
        y = td.utils.checkpoint.checkpoint(td.square, (z * 1).imag)
        return td.autograd.grad(y.sum(), z)[0]

    assert wrap(gradient)(td.tensor([1 + 2j])).tolist() == [4j]


def test_the_block_that_ranks_exchange_holds_both_parts():
    tensors = [td.ones(3), td.tensor([[1 + 2j, 3j]]), td.tensor(4j, dtype=td.cdouble)]
    td.testing.assert_close(parts_of(flat_block(tensors), tensors), tensors)
