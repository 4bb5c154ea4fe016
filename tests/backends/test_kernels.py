import ml_dtypes
import numpy as np
import pytest

from tests.graphs import arrays, checked, graph_of
from treadle.backends.cpu import CPU
from treadle.compiler.plan import HostCall
from treadle.ir import dtypes
from treadle.ir.primitives import pointwise as ops
from treadle.ir.primitives.convolution import conv, conv_input_grad, conv_weight_grad
from treadle.ir.primitives.products import matmul, terms
from treadle.ir.primitives.reductions import cumsum, reduce_max, reduce_sum

pytestmark = pytest.mark.usefixtures("each_isa")

TRANSPOSES = ["mk,kn->mn", "mk,nk->mn", "km,kn->mn", "km,nk->mn", "mk,kn->nm"]
SIZES = [
    (2, 2, 2),
    (33, 10, 7),
    (7, 64, 48),
    (130, 300, 1100),
    (20, 32, 9000),
    (1030, 67, 33),
    (50, 3, 2000),
]


def product(spec, sizes, **options):
    left, right, _ = terms(spec)
    shapes = (tuple(sizes[label] for label in term) for term in (left, right))
    checked(lambda x, y: matmul(x, y, spec=spec), *shapes, **options)


@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize("spec", TRANSPOSES)
def test_products_of_every_transpose_and_edge(spec, sizes):
    product(spec, dict(zip("mnk", sizes, strict=True)))


@pytest.mark.parametrize("spec", ["bmk,bkn->bmn", "mbk,nkb->nbm", "bmk,bmn->kn", "kbm,mkn->bn"])
def test_products_over_several_batch_and_summed_axes(spec):
    product(spec, {"b": 5, "m": 70, "n": 41, "k": 66})


@pytest.mark.parametrize("spec", TRANSPOSES[:4])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(np.float64, 1e-13), (ml_dtypes.bfloat16, 2**-7), (np.float16, 2**-10)]
)
@pytest.mark.parametrize("depth", [33, 2600])
def test_products_of_other_dtypes(spec, dtype, tolerance, depth):
    product(spec, {"m": 61, "n": 45, "k": depth}, dtype=dtype, tolerance=tolerance)


def test_products_of_strided_and_reversed_operands():
    x, y = arrays((80, 120), (90, 150))
    checked(lambda x, y: matmul(x, y, spec="mk,kn->mn"), x[::-2, ::3], y[:80:2, ::-3])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("rows", "columns"), [(9, 8), (70, 300), (513, 257)])
def test_maps_over_transposed_operands(rows, columns, dtype):
    x, y = arrays((3, rows, columns), (3, columns, rows), dtype=dtype)
    turned = y.transpose(0, 2, 1)
    checked(lambda x, y, z: (x - y, x * z), x, turned, turned[:, ::-1], tolerance=0)


@pytest.mark.parametrize("width", [5, 32, 37])
def test_maps_over_reversed_rows(width):
    (x,) = arrays((6, width))
    checked(lambda x, y: x - y, x, x[:, ::-1], tolerance=0)


@pytest.mark.parametrize("seed", range(12))
def test_convolutions_and_their_gradients(seed):
    rng = np.random.default_rng(seed)
    rank, groups = rng.integers(1, 4).item(), rng.integers(1, 3).item()

    def each(low, high):
        return tuple(rng.integers(low, high, rank).tolist())

    size, kernel = each(7, 12), each(1, 4)
    padding = tuple(zip(each(0, 4), each(0, 4), strict=True))
    params = {"stride": each(1, 4), "padding": padding, "dilation": each(1, 3), "groups": groups}
    channels, filters = (
        130 if seed == 0 else rng.choice([1, 3, 20]).item(),
        rng.choice([1, 3, 20]).item(),
    )

    def function(x, weight):
        y = conv(x, weight, **params)
        grads = (
            conv_input_grad(y, weight, size=size, **params),
            conv_weight_grad(x, y, kernel=kernel, **params),
        )
        return y, *grads

    plan = checked(function, (3, groups * channels, *size), (groups * filters, channels, *kernel))
    assert not any(isinstance(step, HostCall) for step in plan.steps)


@pytest.mark.parametrize("shape", [(1, 1), (3, 17), (700, 130), (2, 70001), (70001, 2)], ids=str)
def test_folds_along_each_axis(shape):
    def function(x):
        sums = [reduce_sum(x * x, axes=axes) for axes in [(0,), (1,), (0, 1)]]
        return (
            *sums,
            reduce_max(x, axes=(0,)),
            reduce_max(x, axes=(1,)),
            cumsum(x, axis=0),
            cumsum(x, axis=1),
        )

    checked(function, shape, dtype=np.float64, tolerance=1e-12)


@pytest.mark.parametrize("shape", [(4_000_000, 1), (2_000_000, 2), (20_000, 200)], ids=str)
def test_long_float32_sums_do_not_drift(shape):
    x = np.full(shape, 0.1, np.float32)
    (total,), _ = CPU.compile(graph_of(lambda x: reduce_sum(x, axes=(0,)), x)).run((x,))
    np.testing.assert_allclose(total, shape[0] * 0.1, rtol=1e-5)


def test_nan_passes_through_maxima_and_relu():
    x = np.arange(40, dtype=np.float32)
    x[37] = np.nan
    graph = graph_of(lambda x: (reduce_max(x, axes=(0,)), ops.relu(x), ops.minimum(1.0, x)), x)
    (peak, *others), _ = CPU.compile(graph).run((x,))
    assert np.isnan(peak).all()
    assert all((np.isnan(y) == np.isnan(x)).all() for y in others)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.int64])
def test_integer_division_never_traps(dtype):
    limits = np.iinfo(dtype)
    values = np.array([limits.min, limits.max, 0, 1, 7, 3]).astype(dtype)
    values = np.concatenate([values, -values])

    def function(x, y):
        return (
            ops.floor_divide(x, y),
            ops.remainder(x, y),
            ops.shift_left(x, y),
            ops.shift_right(x, y),
        )

    checked(function, values[:, None].copy(), values, tolerance=0)


@pytest.mark.parametrize("dtype", [dtypes.bfloat16, dtypes.float16], ids=str)
def test_16_bit_floats_round_as_numpy_does(dtype):
    x = np.random.default_rng(0).integers(2**32, size=50_001, dtype=np.uint32).view(np.float32)
    graph = graph_of(lambda x: ops.cast(ops.cast(x, dtype=dtype), dtype=dtypes.float32), x)
    (got,), _ = CPU.compile(graph).run((x,))
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(got, x.astype(dtype.numpy).astype(np.float32))
