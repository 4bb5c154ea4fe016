"""Values at the edge of a dtype or of a function's domain, eagerly and captured."""

import math
import operator

import numpy as np
import pytest
import safetensors.numpy
import torch

import treadle as td
import treadle.nn.functional as F

INTEGERS = [td.uint8, td.int8, td.int16, td.int32, td.int64]
COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]


@pytest.fixture(params=["eager", "captured"])
def run(request):
    """Calls a function with arguments."""
    wrap = td.capture if request.param == "captured" else lambda function: function
    return lambda function, *arguments: wrap(function)(*arguments)


def gradients(function):
    def differentiated(*operands):
        leaves = [x.detach().requires_grad_() if td.is_tensor(x) else x for x in operands]
        return td.autograd.grad(function(*leaves).sum(), list(filter(td.is_tensor, leaves)))

    return differentiated


NORMS = {
    "layer": lambda x: F.layer_norm(x, x.shape[-1:]),
    "group": lambda x: F.group_norm(x, 2),
    "instance": F.instance_norm,
    "batch": lambda x: F.batch_norm(x, None, None, training=True),
    "var": lambda x: x.var(-1),
    "std": lambda x: x.std((0, 2)),
    "cov": lambda x: x[1].cov(),
}


@pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)
def test_a_large_mean_does_not_count_as_spread(run, norm):
    for value in (40000.3, -1234567.8, 1e30):
        assert not run(norm, td.full((3, 6, 768), value)).any()
    x = 40000.3 + 0.01 * td.randn(3, 6, 768, generator=td.Generator().manual_seed(0))
    x[0, 0, 0] = 0
    td.testing.assert_close(run(norm, x), norm(x.double()).float(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [*INTEGERS, td.float16, td.bfloat16, td.float32])
def test_integers_compare_exactly(run, dtype):
    limits = (td.finfo if dtype.is_floating_point else td.iinfo)(dtype)
    top = int(limits.max)
    values = [limits.min, 0, 1, top, *([2**24, math.inf, math.nan] * dtype.is_floating_point)]
    x = td.tensor(values, dtype=td.float64 if dtype.is_floating_point else dtype).to(dtype)
    numbers = [int(limits.min) - 1, -1, top, top + 1, 2**24 + 1, 2**1100]
    cases = [(compare, n) for compare in COMPARISONS for n in numbers]
    found = run(lambda x: td.stack([compare(x, n) for compare, n in cases]), x)
    assert found.tolist() == [[compare(v, n) for v in x.tolist()] for compare, n in cases]


def test_an_integer_without_dimensions_compares_exactly(run):
    assert run(operator.lt, td.tensor([0, 255], dtype=td.uint8), td.tensor(256)).all()


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize(
    "operation",
    [
        *(operator.add, operator.mul, operator.floordiv, operator.mod, operator.pow),
        *(operator.or_, operator.rshift, operator.iadd),
        lambda x, n: n - x,
        lambda x, n: x.add(x, alpha=n),
        lambda x, n: x.addcmul(x, x, value=n),
        lambda x, n: td.where(x > 0, x, n),
        lambda x, n: x.clamp(min=n),
        lambda x, n: x.fill_(n),
        lambda x, n: td.arange(n - 1, n + 1, dtype=x.dtype),
    ],
)
def test_an_integer_that_does_not_fit_is_refused(run, operation, dtype):
    with pytest.raises(OverflowError, match=dtype.name):
        run(operation, td.ones(2, dtype=dtype), td.iinfo(dtype).max + 1)


def test_masks_and_bounds_beyond_a_dtype_are_exact(run):
    x = td.tensor([1, 255], dtype=td.uint8)
    found = run(lambda x: (x & ~1, x.clamp(-1, 256)), x)
    assert [y.tolist() for y in found] == [[0, 254], [1, 255]]


@pytest.mark.parametrize(
    ("function", "operands", "expected"),
    [
        (td.atan2, (0, 0), (0, 0)),
        (td.atan2, (0, 2.0**-100), (2.0**100, 0)),
        (td.atan2, (1, -math.inf), (0, 0)),
        (td.logit, (0,), (math.inf,)),
        (lambda x: td.logit(x, 0.1), (0,), (0,)),
        (lambda *x: td.stack(x).prod(), (0, math.inf, 2), (math.inf, 0, 0)),
        (lambda *x: td.stack(x).prod(), (2, 0, math.inf, 0), (0, 0, 0, 0)),
        (lambda *x: td.stack(x).prod(0), (1e30, 1e30, 0), (0, 0, math.inf)),
        (lambda *x: td.stack(x).cumprod(0), (0, math.inf, 2), (math.inf, 0, 0)),
        (lambda *x: td.stack(x).cumprod(0), (0, 0, math.inf), (1, 0, 0)),
        (lambda *x: td.stack(x).cumprod(0), (2, 0, math.inf, 0), (1, math.inf, 0, 0)),
        (td.logaddexp, (-math.inf, -math.inf), (0, 0)),
        (td.logaddexp, (math.inf, math.inf), (0.5, 0.5)),
        (lambda *terms: td.stack(terms).logsumexp(0), (-math.inf, -math.inf), (0, 0)),
        (F.huber_loss, (0, math.inf), (-1, 1)),
        (F.smooth_l1_loss, (math.inf, 0), (1, -1)),
        (td.remainder, (1, 0.1), (1, -9)),
    ],
)
def test_gradients_at_singular_points(run, function, operands, expected):
    found = run(gradients(function), *[td.tensor(float(x)) for x in operands])
    assert tuple(x.item() for x in found) == expected


@pytest.mark.parametrize(
    "function",
    [
        lambda lib, x, bound: x.clamp(bound, 1),
        lambda lib, x, bound: x.clamp(min=bound),
        lambda lib, x, bound: x.clamp_max(bound),
        lambda lib, x, bound: x.clamp(bound, bound),
        lambda lib, x, bound: x.clamp(lib.full((), bound), lib.ones(())),
        lambda lib, x, bound: lib.nn.functional.hardtanh(x, bound, 1.0),
    ],
)
def test_gradients_on_a_bound_follow_pytorch(function):
    ours = gradients(lambda x, bound: function(td, x, bound))
    captured, values = td.capture(ours), [-1.0, -0.5, 0.0, 0.5, 1.0]
    for bound in (-0.5, 0.0, 0.5):
        x = torch.tensor(values, requires_grad=True)
        function(torch, x, bound).sum().backward()
        for way in (ours, captured):
            assert way(td.tensor(values), bound)[0].tolist() == x.grad.tolist()


def test_squeezing_no_dimensions_keeps_all():
    assert td.ones(1, 2).squeeze(()).shape == (1, 2)


@pytest.mark.parametrize("dtype", [np.uint16, np.uint32, np.uint64])
def test_wide_unsigned_integers_keep_their_values(dtype, tmp_path):
    top = min(np.iinfo(dtype).max, 2**63 - 2)
    array = np.array([top], dtype)
    safetensors.numpy.save_file({"x": array}, tmp_path / "file")
    collated = td.utils.data.default_collate([array])[0]
    for x in (td.load(tmp_path / "file")["x"], td.tensor(array), td.as_tensor(array), collated):
        assert (x + td.ones(1, dtype=td.int32)).tolist() == [top + 1]
    with pytest.raises(RuntimeError, match=r"treadle.tensor\(\) copies it"):
        td.from_numpy(array)


def test_unsigned_integers_beyond_int64_are_refused(tmp_path):
    array = np.array([2**63], np.uint64)
    safetensors.numpy.save_file({"x": array}, tmp_path / "file")
    with pytest.raises(OverflowError, match="does not fit"):
        td.tensor(array)
    with pytest.raises(td.serialization.LoadError, match="does not fit"):
        td.load(tmp_path / "file")


@pytest.mark.parametrize(
    "convert",
    [
        *(td.tensor, td.as_tensor, td.from_numpy, td.from_dlpack, td.ones(2).__add__),
        lambda array: td.tensor([array]),
        lambda array: td.utils.data.default_collate([array]),
    ],
)
def test_a_mask_is_never_dropped(convert):
    assert convert(np.ma.array([1.0, 2.0], mask=False)).numel() == 2
    with pytest.raises(TypeError, match="filled"):
        convert(np.ma.array([1.0, 2.0], mask=[False, True]))


def test_bfloat16_is_shared_through_dlpack():
    ours, theirs = td.zeros(2, dtype=td.bfloat16), torch.zeros(2, dtype=torch.bfloat16)
    torch.from_dlpack(ours).add_(1)
    td.from_dlpack(theirs).add_(1)
    assert ours.tolist() == theirs.tolist() == [1, 1]


@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("optimizer", ["SGD", "Adam"])
def test_a_parameter_of_a_view_stays_tied(captured, optimizer):
    def trained(lib):
        base = lib.arange(6.0).view(2, 3) / 10
        early = base.t()
        weights = [lib.nn.Parameter(base), lib.nn.Parameter(early)]
        update = getattr(lib.optim, optimizer)(weights, lr=0.1)

        def loss():
            return (weights[0] @ weights[1]).sin().sum()

        def step():
            update.zero_grad()
            loss().backward()
            update.step()

        train = td.capture_step(loss, update) if captured and lib is td else step
        for _ in range(3):
            train()
        return np.array([weights[0].tolist(), weights[1].t().tolist()])

    np.testing.assert_allclose(trained(td), trained(torch), atol=1e-6)


def test_a_parameter_shares_the_memory_of_numpy():
    array = np.zeros(2)
    td.nn.Parameter(td.from_numpy(array)).data.add_(1)
    assert array.tolist() == [1, 1]


def test_sampling_in_bfloat16_keeps_time_in_float32():
    times = td.zeros(2)

    def model(x, t):
        times.copy_(t)
        return x

    td.flow.sample(model, td.zeros(2, 1, dtype=td.bfloat16), steps=1000)
    assert times.tolist() == pytest.approx([0.999] * 2)


def test_an_integer_beyond_the_dtype_is_sorted_in_at_an_end(run):
    def places(x):
        return td.stack([td.searchsorted(x, 256), td.bucketize(-1, x), td.bucketize(300, x)])

    assert run(places, td.tensor([0, 1, 200, 255], dtype=td.uint8)).tolist() == [4, 0, 4]


@pytest.mark.parametrize("size", [1e-30, 1e-12, 1e12, 1e20, 1e37])
def test_std_is_right_where_its_square_is_out_of_range(run, size):
    rows = np.random.default_rng(0).uniform(-1, 3, (2, 300)) * [[size], [1]]
    x, exact = td.tensor(rows).float(), torch.tensor(rows, requires_grad=True)
    exact.std(1).sum().backward()
    np.testing.assert_allclose(run(lambda x: x.std(1), x), rows.std(1, ddof=1), rtol=1e-5)
    np.testing.assert_allclose(run(gradients(lambda x: x.std(1)), x)[0], exact.grad, atol=1e-7)


def test_equal_values_have_no_spread_even_if_their_sum_overflows(run):
    x = td.tensor([[3e38], [-1e-35]]).repeat(1, 7)
    assert run(lambda x: td.stack([x.var(1), x.std(1)]), x).tolist() == [[0, 0], [0, 0]]


@pytest.mark.parametrize("name", ["fmax", "fmin"])
def test_a_tie_shares_the_gradient_and_nan_gets_none(run, name):
    x, y = td.tensor([1, 2, math.nan, math.nan]), td.tensor([1, math.nan, 1, math.nan])
    found = run(gradients(getattr(td, name)), x, y)
    assert [grad.tolist() for grad in found] == [[0.5, 1, 0, 1], [0.5, 0, 1, 0]]


def test_nansum_passes_over_a_complex_nan(run):
    z = td.tensor([1 + 2j, complex(math.nan, 1), complex(1, math.nan)])
    assert run(td.nansum, z).item() == 1 + 2j


def test_quantiles_and_gradients_of_samples_are_contiguous():
    x = td.rand(4, 3)
    assert all(y.is_contiguous() for y in (x.quantile(td.tensor([0.2, 0.5]), 0), *td.gradient(x)))
