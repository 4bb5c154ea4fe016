# Written by tools/write_stubs.py, which `make format` runs.
# fmt: off
# ruff: noqa
# mypy: disable-error-code="misc, override"

from collections.abc import Sequence
from numpy import ndarray
from treadle.core.tensor import Size
from treadle.core.tensor import Tensor
from treadle.ir.dtypes import DType
from treadle.ops.arguments import DTypeLike
from treadle.ops.arguments import DeviceLike
from treadle.ops.arguments import Dims
from treadle.ops.constructors import BFloat16Tensor as BFloat16Tensor
from treadle.ops.constructors import BoolTensor as BoolTensor
from treadle.ops.constructors import ByteTensor as ByteTensor
from treadle.ops.constructors import CharTensor as CharTensor
from treadle.ops.constructors import DoubleTensor as DoubleTensor
from treadle.ops.constructors import FloatTensor as FloatTensor
from treadle.ops.constructors import HalfTensor as HalfTensor
from treadle.ops.constructors import IntTensor as IntTensor
from treadle.ops.constructors import LongTensor as LongTensor
from treadle.ops.constructors import ShortTensor as ShortTensor
from treadle.ops.elementary import Frexp
from treadle.ops.generator import Generator
from treadle.ops.generator import Generator as Generator
from treadle.ops.generator import default_generator as default_generator
from treadle.ops.generator import get_rng_state as get_rng_state
from treadle.ops.generator import initial_seed as initial_seed
from treadle.ops.generator import manual_seed as manual_seed
from treadle.ops.generator import seed as seed
from treadle.ops.generator import set_rng_state as set_rng_state
from treadle.ops.histograms import Histogram
from treadle.ops.memory_formats import channels_last as channels_last
from treadle.ops.memory_formats import channels_last_3d as channels_last_3d
from treadle.ops.memory_formats import contiguous_format as contiguous_format
from treadle.ops.memory_formats import layout as layout
from treadle.ops.memory_formats import memory_format
from treadle.ops.memory_formats import memory_format as memory_format
from treadle.ops.memory_formats import preserve_format as preserve_format
from treadle.ops.memory_formats import strided as strided
from treadle.ops.precision import get_float32_matmul_precision as get_float32_matmul_precision
from treadle.ops.precision import set_float32_matmul_precision as set_float32_matmul_precision
from treadle.ops.promotion import TensorOrNumber
from treadle.ops.sorting import Ranked
from treadle.ops.statistics import MinMax
from typing import Any
from typing import Literal
from typing import overload
import builtins

def abs(input: Tensor, *, out: Any = None) -> Tensor:
    """`abs`, element by element."""
def absolute(input: Tensor, *, out: Any = None) -> Tensor:
    """`abs`, element by element."""
def acos(input: Tensor, *, out: Any = None) -> Tensor:
    """`acos`, element by element."""
def acosh(input: Tensor, *, out: Any = None) -> Tensor:
    """The inverse of `cosh`."""
def add(input: TensorOrNumber, other: TensorOrNumber, *, alpha: TensorOrNumber = 1, out: Any = None) -> Tensor:
    """`input + alpha * other`."""
def addbmm(input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: float = 1, alpha: float = 1, out: Any = None) -> Tensor:
    """As `addmm`, with the sum of the products of two batches."""
def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: TensorOrNumber = 1, out: Any = None) -> Tensor:
    """`input + value * tensor1 / tensor2`."""
def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: TensorOrNumber = 1, out: Any = None) -> Tensor:
    """`input + value * tensor1 * tensor2`."""
def addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float = 1, alpha: float = 1, out: Any = None) -> Tensor:
    """`beta * input + alpha * mat1 @ mat2`. With `beta` zero, `input` is not read."""
def addmv(input: Tensor, mat: Tensor, vec: Tensor, *, beta: float = 1, alpha: float = 1, out: Any = None) -> Tensor:
    """As `addmm`, with the product of a matrix and a vector."""
def addr(input: Tensor, vec1: Tensor, vec2: Tensor, *, beta: float = 1, alpha: float = 1, out: Any = None) -> Tensor:
    """As `addmm`, with the outer product of two vectors."""
def adjoint(input: Tensor) -> Tensor:
    """The conjugate, with the last two dimensions swapped."""
def alias_copy(input: Tensor, *args: Any, out: Any = None, **kwargs: Any) -> Any:
    """A contiguous copy of what `positive` gives."""
def all(input: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Any = None) -> Tensor:
    """Whether all elements along `dim` are true."""
def allclose(input: Tensor, other: Tensor, rtol: float = 1e-05, atol: float = 1e-08, equal_nan: bool = False) -> bool:
    """Whether `isclose` holds for all elements."""
def amax(input: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Any = None) -> Tensor:
    """The largest values. Ties share the gradient evenly."""
def amin(input: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Any = None) -> Tensor:
    """The smallest values. Ties share the gradient evenly."""
def aminmax(input: Tensor, *, dim: int | None = None, keepdim: bool = False, out: Any = None) -> MinMax:
    """`amin` and `amax`."""
def angle(input: Tensor, *, out: Any = None) -> Tensor:
    """The phase in radians: of a real number 0, or pi if it is negative."""
def any(input: Tensor, dim: Dims = None, keepdim: bool = False, *, out: Any = None) -> Tensor:
    """Whether some element along `dim` is true."""
def arange(start: Any = 0, end: Any = None, step: Any = 1, *, dtype: DTypeLike = None, device: DeviceLike = None, requires_grad: bool = False, out: Any = None) -> Tensor:
    """`start, start + step, ...` up to but without `end`. One argument is `end`."""
def arccos(input: Tensor, *, out: Any = None) -> Tensor:
    """`acos`, element by element."""
def arccosh(input: Tensor, *, out: Any = None) -> Tensor:
    """The inverse of `cosh`."""
def arcsin(input: Tensor, *, out: Any = None) -> Tensor:
    """`asin`, element by element."""
def arcsinh(input: Tensor, *, out: Any = None) -> Tensor:
    """The inverse of `sinh`."""
def arctan(input: Tensor, *, out: Any = None) -> Tensor:
    """`atan`, element by element."""
def arctan2(input: TensorOrNumber, other: TensorOrNumber, *, out: Any = None) -> Tensor:
    """`atan2`, element by element."""
def arctanh(input: Tensor, *, out: Any = None) -> Tensor:
    """`atanh`, element by element."""
def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False, *, out: Any = None) -> Tensor:
    """The position of the first maximum along `dim`, or in the flattened tensor."""
def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False, *, out: Any = None) -> Tensor:
    """The position of the first minimum along `dim`, or in the flattened tensor."""
def argsort(input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = True, out: Any = None) -> Tensor:
    """The positions that sort `dim`. NaN is the greatest value. The order is always stable."""
def argwhere(input: Tensor, *, out: Any = None) -> Tensor:
    """`nonzero`, under NumPy's name."""
def as_strided(input: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None) -> Tensor:
    """A view of the memory of `input`, which by default begins where `input` does."""
def as_strided_copy(input: Tensor, *args: Any, out: Any = None, **kwargs: Any) -> Any:
    """A contiguous copy of what `as_strided` gives."""
def as_strided_scatter(input: Tensor, src: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None, *, out: Any = None) -> Tensor:
    """A copy of `input` in whose memory the view `as_strided` has been set to `src`."""
def as_tensor(data: Any, dtype: DTypeLike = None, device: DeviceLike = None) -> Tensor:
    """As `tensor`, but it keeps the history of a tensor, and shares memory where it can."""
def asarray(obj: Any, *, dtype: DTypeLike = None, device: DeviceLike = None, copy: bool | None = None, requires_grad: bool = False) -> Tensor:
    """`as_tensor`. With `copy` it never shares memory, and with `copy=False` it must."""
def asin(input: Tensor, *, out: Any = None) -> Tensor:
    """`asin`, element by element."""
def asinh(input: Tensor, *, out: Any = None) -> Tensor:
    """The inverse of `sinh`."""
def atan(input: Tensor, *, out: Any = None) -> Tensor:
    """`atan`, element by element."""
def atan2(input: TensorOrNumber, other: TensorOrNumber, *, out: Any = None) -> Tensor:
    """`atan2`, element by element."""
def atanh(input: Tensor, *, out: Any = None) -> Tensor:
    """`atanh`, element by element."""
def atleast_1d(*tensors: Any) -> Any:
    """A view of the tensor, or of each, that has at least 1 dimensions."""
def atleast_2d(*tensors: Any) -> Any:
    """A view of the tensor, or of each, that has at least 2 dimensions."""
def atleast_3d(*tensors: Any) -> Any:
    """A view of the tensor, or of each, that has at least 3 dimensions."""
def baddbmm(input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: float = 1, alpha: float = 1, out: Any = None) -> Tensor:
    """As `addmm`, for batches of matrices."""
def bernoulli(input: Tensor, p: float | None = None, *, generator: Generator | None = None, out: Any = None) -> Tensor:
    """Ones with the probabilities in `input`, or with the probability `p`, and otherwise zeros."""
def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0, *, out: Any = None) -> Tensor:
    """How often each of `0, 1, ...` is in the vector `input`, or the sum of its `weights` there."""
def bitwise_and(input: TensorOrNumber, other: TensorOrNumber, *, out: Any = None) -> Tensor:
    """`bitwise_and`, element by element."""
def bitwise_left_shift(input: TensorOrNumber, other: TensorOrNumber, *, out: Any = None) -> Tensor:
    """`bitwise_left_shift`, element by element."""
def bitwise_not(input: Tensor, *, out: Any = None) -> Tensor:
    """`bitwise_not`, element by element."""
def bitwise_or(input: TensorOrNumber, other: TensorOrNumber, *, out: Any = None) -> Tensor:
    """`bitwise_or`, element by element."""
def bitwise_right_shift(input: TensorOrNumber, other: TensorOrNumber, *, out: Any = None) -> Tensor:
    """`bitwise_right_shift`, element by element."""
def bitwise_xor(input: TensorOrNumber, other: TensorOrNumber, *, out: Any = None) -> Tensor:
    """`bitwise_xor`, element by element."""
def block_diag(*tensors: Tensor, out: Any = None) -> Tensor:
    """The matrix that has these matrices along its diagonal, and zeros elsewhere."""
def bmm(input: Tensor, mat2: Tensor, *, out: Any = None) -> Tensor:
    """The products of matrices (B, n, k) and (B, k, m)."""
def broadcast_shapes(*shapes: Any) -> Size:
    """The shape that tensors of these shapes broadcast to."""
def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Views of the tensors, all of one shape."""
def broadcast_to(input: Tensor, size: Sequence[int]) -> Tensor:
    """A view that repeats dimensions of size one."""
def bucketize(input: TensorOrNumber, boundaries: Tensor, *, out_int32: bool = False, right: bool = False, out: Any = None) -> Tensor:
    """For each of `input`, how many ascending `boundaries` lie below it; or at it, if `right`."""
def cartesian_prod(*tensors: Tensor, out: Any = None) -> Tensor:
    """A row for each way to choose one element from every vector."""
def cat(tensors: Sequence[Tensor], dim: int = 0, *, out: Any = None) -> Tensor:
    """Join along an existing dimension. Empty vectors are passed over, whatever the others are."""
def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = 'use_mm_for_euclid_dist_if_necessary', *, out: Any = None) -> Tensor:
    """`[..., n, d], [..., m, d] -> [..., n, m]`: the `p`-norm of each row less each row.

    For `p=2` and over 25 points it goes through a matrix product, which is faster but less exact
    for close points; "donot_use_mm_for_euclid_dist" forbids that. At zero the gradient is zero."""
def ceil(input: Tensor, *, out: Any = None) -> Tensor:
    """`ceil`, element by element."""
def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """At most `chunks` views of equal size along `dim`, but for a shorter last one."""
def clamp(input: Tensor, min: TensorOrNumber | None = None, max: TensorOrNumber | None = None, *, out: Any = None) -> Tensor:
    """`minimum(maximum(input, min), max)`."""
def clamp_max(input: Tensor, max: TensorOrNumber, *, out: Any = None) -> Tensor:
    """`min(input, max)`"""
def clamp_min(input: Tensor, min: TensorOrNumber, *, out: Any = None) -> Tensor:
    """`max(input, min)`"""
def clip(input: Tensor, min: TensorOrNumber | None = None, max: TensorOrNumber | None = None, *, out: Any = None) -> Tensor:
    """`minimum(maximum(input, min), max)`."""
def clone(input: Tensor, *, out: Any = None, memory_format: memory_format | None = None) -> Tensor:
    """A contiguous copy, through which gradients flow."""
def column_stack(tensors: Sequence[Tensor], *, out: Any = None) -> Tensor:
    """Join along dimension 1, with vectors as columns."""
def combinations(input: Tensor, r: int = 2, with_replacement: bool = False, *, out: Any = None) -> Tensor:
    """A row for each way to choose `r` elements of a vector, in the order of `itertools`."""
def complex(real: Tensor, imag: Tensor, *, out: Any = None) -> Tensor:
    """`real + 1j * imag`"""
def concat(tensors: Sequence[Tensor], dim: int = 0, *, out: Any = None) -> Tensor:
    """Join along an existing dimension. Empty vectors are passed over, whatever the others are."""
def concatenate(tensors: Sequence[Tensor], dim: int = 0, *, out: Any = None) -> Tensor:
    """Join along an existing dimension. Empty vectors are passed over, whatever the others are."""
def conj(input: Tensor, *, out: Any = None) -> Tensor:
    """The conjugate, which is a copy; a real tensor itself."""
def conj_physical(input: Tensor, *, out: Any = None) -> Tensor:
    """The conjugate, which is a copy; a real tensor itself."""
def copysign(input: Tensor, other: TensorOrNumber, *, out: Any = None) -> Tensor:
    """The magnitude of `input` with the sign of `other`."""
def corrcoef(input: Tensor, *, out: Any = None) -> Tensor:
    """Pearson's correlations of the rows."""
def cos(input: Tensor, *, out: Any = None) -> Tensor:
    """`cos`, element by element."""
def cosh(input: Tensor, *, out: Any = None) -> Tensor:
    """`cosh`, element by element."""
def count_nonzero(input: Tensor, dim: Dims = None, *, out: Any = None) -> Tensor:
    """How many elements along `dim` are not zero."""
def cov(input: Tensor, *, correction: int = 1, fweights: Tensor | None = None, aweights: Tensor | None = None, out: Any = None) -> Tensor:
    """The covariances of the rows. A column counts `fweights` times, and weighs `aweights`."""
def cross(input: Tensor, other: Tensor, dim: int | None = None, *, out: Any = None) -> Tensor:
    """The cross product of vectors along `dim`, by default the first dimension of size 3."""
def cummax(input: Tensor, dim: int, *, out: Any = None) -> Ranked:
    """`(values, indices)` of the running maximum along `dim`. Of equal values the last counts."""
def cummin(input: Tensor, dim: int, *, out: Any = None) -> Ranked:
    """`(values, indices)` of the running minimum along `dim`. Of equal values the last counts."""
def cumprod(input: Tensor, dim: int, *, dtype: DTypeLike = None, out: Any = None) -> Tensor:
    """The running product along `dim`."""
def cumsum(input: Tensor, dim: int, *, dtype: DTypeLike = None, out: Any = None) -> Tensor:
    """The running sum along `dim`."""
def cumulative_trapezoid(y: Tensor, x: Tensor | None = None, *, dx: float | None = None, dim: int = -1, out: Any = None) -> Tensor:
    """As `trapezoid`, up to each sample after the first."""
def deg2rad(input: Tensor, *, out: Any = None) -> Tensor:
    """From degrees to radians."""
def detach(input: Tensor) -> Tensor:
    """A tensor on the same memory, without history."""
def detach_copy(input: Tensor, *args: Any, out: Any = None, **kwargs: Any) -> Any:
    """A contiguous copy of what `detach` gives."""
def diag(input: Tensor, diagonal: int = 0, *, out: Any = None) -> Tensor:
    """The matrix with a vector on its diagonal, or a copy of the diagonal of a matrix."""
def diag_embed(input: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1, *, out: Any = None) -> Tensor:
    """Square matrices, in `dim1` and `dim2`, with the last dimension on a diagonal."""
def diagflat(input: Tensor, offset: int = 0, *, out: Any = None) -> Tensor:
    """The square matrix with all elements on its `offset`-th diagonal."""
def diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """A view, as its last dimension, of the elements at `dim2 == dim1 + offset`."""
def diagonal_copy(input: Tensor, *args: Any, out: Any = None, **kwargs: Any) -> Any:
    """A contiguous copy of what `diagonal` gives."""
def diagonal_scatter(input: Tensor, src: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1, *, out: Any = None) -> Tensor:
    """A copy that holds `src` on its `diagonal`."""
def diff(input: Tensor, n: int = 1, dim: int = -1, prepend: Tensor | None = None, append: Tensor | None = None, *, out: Any = None) -> Tensor:
    """Each element minus the one before it along `dim`, `n` times over, after joining the ends."""
def digamma(input: Tensor, *, out: Any = None) -> Tensor:
    """The derivative of `lgamma`."""
def dist(input: Tensor, other: Tensor, p: float = 2, *, out: Any = None) -> Tensor:
    """The `p`-norm of `input - other`."""
def div(input: TensorOrNumber, other: TensorOrNumber, *, rounding_mode: str | None = None, out: Any = None) -> Tensor:
    """`input / other`, which `rounding_mode` may round by "floor" or "trunc"."""
def divide(input: TensorOrNumber, other: TensorOrNumber, *, rounding_mode: str | None = None, out: Any = None) -> Tensor:
    """`input / other`, which `rounding_mode` may round by "floor" or "trunc"."""
def dot(input: Tensor, tensor: Tensor, *, out: Any = None) -> Tensor:
    """`sum(input * other)` of two vectors."""
def dsplit(input: Tensor, indices_or_sections: int | Sequence[int]) -> tuple[Tensor, ...]:
    """`tensor_split` along dimension 2. Sections must be equal."""
def dstack(tensors: Sequence[Tensor], *, out: Any = None) -> Tensor:
    """Join along dimension 2, with matrices as layers."""
def einsum(equation: Any, *operands: Any, out: Any = None) -> Tensor:
    """Multiply `operands` and sum over the labels that the result lacks, as in "bij,bjk->bik".

    "..." stands for further dimensions, a label twice in one term takes a diagonal, and sizes of
    one broadcast. Without "->" the result has, in alphabetical order, the labels that occur once.
    Several operands are multiplied in pairs, first the pair that shrinks the most."""
def empty(*sizes: Any, size: Sequence[int] | None = None, dtype: DTypeLike = None, device: DeviceLike = None, requires_grad: bool = False, pin_memory: bool = False, out: Any = None, memory_format: memory_format | None = None) -> Tensor:
    """A tensor of unset values."""
def empty_like(input: Tensor, *, dtype: DTypeLike = None, device: DeviceLike = None, requires_grad: bool = False, pin_memory: bool = False, out: Any = None, memory_format: memory_format | None = None) -> Tensor:
    """`empty`, with the shape, dtype and device of `input`."""
def empty_permuted(size: Sequence[int], physical_layout: Sequence[int], *, dtype: DTypeLike = None, device: DeviceLike = None, requires_grad: bool = False, out: Any = None) -> Tensor:
    """A tensor of unset values, whose dimensions lie in memory in the order `physical_layout`."""
def empty_strided(size: Sequence[int], stride: Sequence[int], *, dtype: DTypeLike = None, device: DeviceLike = None, requires_grad: bool = False, pin_memory: bool = False, out: Any = None) -> Tensor:
    """A tensor of unset values, with these strides."""
def eq(input: TensorOrNumber, other: TensorOrNumber, *, out: Any = None) -> Tensor:
    """`eq`, element by element."""
def equal(input: Tensor, other: Tensor) -> bool:
    """Whether both have the same shape and the same values."""
def erf(input: Tensor, *, out: Any = None) -> Tensor:
    """`erf`, element by element."""
def erfc(input: Tensor, *, out: Any = None) -> Tensor:
    """`1 - erf(x)`, which stays exact where that is tiny."""
def erfinv(input: Tensor, *, out: Any = None) -> Tensor:
    """The inverse of `erf`: infinite at -1 and 1, and NaN beyond."""
def exp(input: Tensor, *, out: Any = None) -> Tensor:
    """`exp`, element by element."""
def exp2(input: Tensor, *, out: Any = None) -> Tensor:
    """`2 ** x`"""
def expand_copy(input: Tensor, *args: Any, out: Any = None, **kwargs: Any) -> Any:
    """A contiguous copy of what `expand` gives."""
def expm1(input: Tensor, *, out: Any = None) -> Tensor:
    """`expm1`, element by element."""
def eye(n: int, m: int | None = None, *, dtype: DTypeLike = None, device: DeviceLike = None, requires_grad: bool = False, out: Any = None) -> Tensor:
    """A matrix with ones on its diagonal."""
def fill(input: Tensor, value: TensorOrNumber, *, out: Any = None) -> Tensor:
    """A tensor like `input` that holds one value."""
def fill_(self: Tensor, value: Any) -> Tensor:
    """Set all elements to `value`."""
def fix(input: Tensor, *, out: Any = None) -> Tensor:
    """`trunc`, element by element."""
def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Join the dimensions from `start_dim` to `end_dim` into one."""
def flip(input: Tensor, *axes: Any, dims: Sequence[int] | None = None, out: Any = None) -> Tensor:
    """A copy in reverse order along `dims`."""
def fliplr(input: Tensor, *, out: Any = None) -> Tensor:
    """A copy with the columns in reverse order."""
def flipud(input: Tensor, *, out: Any = None) -> Tensor:
    """A copy with the rows in reverse order."""
def float_power(input: TensorOrNumber, exponent: TensorOrNumber, *, out: Any = None) -> Tensor:
    """`input ** exponent` in double precision."""
def floor(input: Tensor, *, out: Any = None) -> Tensor:
    """`floor`, element by element."""
def floor_divide(input: TensorOrNumber, other: TensorOrNumber, *, out: Any = None) -> Tensor:
    """`floor(input / other)`"""
def fmax(input: TensorOrNumber, other: TensorOrNumber, *, out: Any = None) -> Tensor:
    """`fmax`, element by element."""
def fmin(input: TensorOrNumber, other: TensorOrNumber, *, out: Any = None) -> Tensor:
    """`fmin`, element by element."""
def fmod(input: TensorOrNumber, other: TensorOrNumber, *, out: Any = None) -> Tensor:
    """What truncating division leaves: it has the sign of `input`."""
def frac(input: Tensor, *, out: Any = None) -> Tensor:
    """`frac`, element by element."""
def frexp(input: Tensor, *, out: Any = None) -> Frexp:
    """`(mantissa, exponent)`, the inverse of `ldexp`. The mantissa's magnitude is in [0.5, 1)."""
def from_dlpack(source: Any) -> Tensor:
    """A tensor on the memory of any object that has `__dlpack__`."""
def from_numpy(array: ndarray[Any, Any]) -> Tensor:
    """A tensor on the memory of `array`."""
def frombuffer(buffer: Any, *, dtype: DType, count: int = -1, offset: int = 0, requires_grad: bool = False) -> Tensor:
    """A vector of `count` elements on the memory of `buffer`, from the byte `offset` on."""
def full(size: Sequence[int], fill_value: Any, *, dtype: DTypeLike = None, device: DeviceLike = None, requires_grad: bool = False, pin_memory: bool = False, out: Any = None) -> Tensor:
    """A tensor of `size` that is filled with one value."""
def full_like(input: Tensor, fill_value: Any, *, dtype: DTypeLike = None, device: DeviceLike = None, requires_grad: bool = False, out: Any = None, memory_format: memory_format | None = None) -> Tensor:
    """`full`, with the shape, dtype and device of `input`."""
def gather(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False, out: Any = None) -> Tensor:
    """For `dim=0`, `out[i, j] = input[index[i, j], j]`. The gradient is always dense."""
def gcd(input: Tensor, other: Tensor, *, out: Any = None) -> Tensor:
    """The greatest common divisor."""
def ge(input: TensorOrNumber, other: TensorOrNumber, *, out: Any = None) -> Tensor:
    """`ge`, element by element."""
def ger(input: Tensor, vec2: Tensor, *, out: Any = None) -> Tensor:
    """`out[i, j] = input[i] * vec2[j]`"""
def get_device(input: Tensor) -> int:
    """The number of its GPU, or -1."""
def gradient(input: Tensor, *, spacing: Any = None, dim: int | Sequence[int] | None = None, edge_order: int = 1) -> tuple[Tensor, ...]:
    """The derivative of samples along each of `dim`, by central differences.

    Args:
        spacing: a distance, or for each dimension a distance or a vector of coordinates.
        edge_order: 1 or 2, the order of accuracy at the ends."""
def greater(input: TensorOrNumber, other: TensorOrNumber, *, out: Any = None) -> Tensor:
    """`gt`, element by element."""
def greater_equal(input: TensorOrNumber, other: TensorOrNumber, *, out: Any = None) -> Tensor:
    """`ge`, element by element."""
def gt(input: TensorOrNumber, other: TensorOrNumber, *, out: Any = None) -> Tensor:
    """`gt`, element by element."""
def heaviside(input: Tensor, values: Tensor, *, out: Any = None) -> Tensor:
    """Zero below zero, one above it, and `values` at it."""
def histc(input: Tensor, bins: int = 100, min: float = 0, max: float = 0, *, out: Any = None) -> Tensor:
    """The counts in equal bins from `min` to `max`; if those are equal, over all values."""
def histogram(input: Tensor, bins: int | Tensor = 100, *, range: Sequence[float] | None = None, weight: Tensor | None = None, density: bool = False, out: Any = None) -> Histogram:
    """`(hist, bin_edges)`. `bins` is their number or their edges; the last holds its right edge."""
def histogramdd(input: Tensor, bins: Any, range: Sequence[float] | None = None, weight: Tensor | None = None, density: bool = False) -> Histogram:
    """`histogram` of points `[..., d]`, with `bins` and a pair in `range` for each coordinate."""
def hsplit(input: Tensor, indices_or_sections: int | Sequence[int]) -> tuple[Tensor, ...]:
    """`tensor_split` along dimension 1, or along a vector. Sections must be equal."""
def hstack(tensors: Sequence[Tensor], *, out: Any = None) -> Tensor:
    """Join along dimension 1, or vectors end to end."""
def hypot(input: TensorOrNumber, other: TensorOrNumber, *, out: Any = None) -> Tensor:
    """`hypot`, element by element."""
def i0(input: Tensor, *, out: Any = None) -> Tensor:
    """The modified Bessel function of the first kind and order zero."""
def igamma(input: Tensor, other: Tensor, *, out: Any = None) -> Tensor:
    """The regularised lower incomplete gamma function of the shape `input`, up to `other`."""
def igammac(input: Tensor, other: Tensor, *, out: Any = None) -> Tensor:
    """`1 - igamma(input, other)`, which stays exact where that is tiny."""
def imag(input: Tensor) -> Tensor:
    """A view of the imaginary parts."""
def index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1, out: Any = None) -> Tensor:
    """A copy of `input` in which, for `dim=0`, `out[index[i]] += alpha * source[i]`."""
def index_copy(input: Tensor, dim: int, index: Tensor, source: Tensor, *, out: Any = None) -> Tensor:
    """A copy of `input` in which, for `dim=0`, `out[index[i]] = source[i]`."""
def index_fill(input: Tensor, dim: int, index: Tensor, value: TensorOrNumber, *, out: Any = None) -> Tensor:
    """A copy in which, for `dim=0`, `out[index[i]] = value`."""
def index_put(input: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False, *, out: Any = None) -> Tensor:
    """A copy with `out[indices] = values`. With `accumulate` they are added, repeats too."""
def index_reduce(input: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True, out: Any = None) -> Tensor:
    """As `scatter_reduce`, for whole slices: for `dim=0`, `out[index[i]]` takes in `source[i]`."""
def index_select(input: Tensor, dim: int, index: Tensor, *, out: Any = None) -> Tensor:
    """For `dim=0`, `out[i] = input[index[i]]`."""
def inner(input: Tensor, other: Tensor, *, out: Any = None) -> Tensor:
    """Multiply, and sum over the last dimension of both."""
def is_complex(input: Tensor) -> bool:
    """Whether the dtype is complex."""
def is_conj(input: Tensor) -> bool:
    """False, since no tensor is conjugated or negated lazily."""
def is_floating_point(input: Tensor) -> bool:
    """Whether the dtype is a float."""
def is_neg(input: Tensor) -> bool:
    """False, since no tensor is conjugated or negated lazily."""
def is_nonzero(input: Tensor) -> bool:
    """Whether the only element is not zero."""
def is_same_size(input: Tensor, other: Tensor) -> bool:
    """Whether both have one shape."""
def is_signed(input: Tensor) -> bool:
    """Whether the dtype has negative numbers."""
def is_tensor(obj: object) -> bool:
    """Whether it is a `Tensor`."""
def isclose(input: Tensor, other: Tensor, rtol: float = 1e-05, atol: float = 1e-08, equal_nan: bool = False, *, out: Any = None) -> Tensor:
    """Whether `|input - other| <= atol + rtol * |other|`."""
def isfinite(input: Tensor, *, out: Any = None) -> Tensor:
    """`isfinite`, element by element."""
def isin(elements: TensorOrNumber, test_elements: TensorOrNumber, *, assume_unique: bool = False, invert: bool = False, out: Any = None) -> Tensor:
    """Whether each of `elements` is among `test_elements`; with `invert`, whether it is not."""
def isinf(input: Tensor, *, out: Any = None) -> Tensor:
    """`isinf`, element by element."""
def isnan(input: Tensor, *, out: Any = None) -> Tensor:
    """`isnan`, element by element."""
def isneginf(input: Tensor, *, out: Any = None) -> Tensor:
    """Whether each element is minus infinity."""
def isposinf(input: Tensor, *, out: Any = None) -> Tensor:
    """Whether each element is infinity."""
def isreal(input: Tensor, *, out: Any = None) -> Tensor:
    """Whether the imaginary part of each element is zero."""
def kron(input: Tensor, other: Tensor, *, out: Any = None) -> Tensor:
    """The Kronecker product: a block `input[i, j] * other` for each element of `input`."""
def kthvalue(input: Tensor, k: int, dim: int = -1, keepdim: bool = False, *, out: Any = None) -> Ranked:
    """`(values, indices)` of the `k`-th smallest along `dim`, counted from one."""
def lcm(input: Tensor, other: Tensor, *, out: Any = None) -> Tensor:
    """The least common multiple."""
def ldexp(input: Tensor, other: Tensor, *, out: Any = None) -> Tensor:
    """`input * 2 ** other`"""
def le(input: TensorOrNumber, other: TensorOrNumber, *, out: Any = None) -> Tensor:
    """`le`, element by element."""
def lerp(input: Tensor, end: Tensor, weight: TensorOrNumber, *, out: Any = None) -> Tensor:
    """`input + weight * (end - input)`, exact at both ends."""
def less(input: TensorOrNumber, other: TensorOrNumber, *, out: Any = None) -> Tensor:
    """`lt`, element by element."""
def less_equal(input: TensorOrNumber, other: TensorOrNumber, *, out: Any = None) -> Tensor:
    """`le`, element by element."""
def lgamma(input: Tensor, *, out: Any = None) -> Tensor:
    """`lgamma`, element by element."""
def linspace(start: Any, end: Any, steps: int, *, dtype: DTypeLike = None, device: DeviceLike = None, requires_grad: bool = False, out: Any = None) -> Tensor:
    """`steps` evenly spaced values, of which the first is `start` and the last is `end`."""
def log(input: Tensor, *, out: Any = None) -> Tensor:
    """`log`, element by element."""
def log10(input: Tensor, *, out: Any = None) -> Tensor:
    """`log10`, element by element."""
def log1p(input: Tensor, *, out: Any = None) -> Tensor:
    """`log1p`, element by element."""
def log2(input: Tensor, *, out: Any = None) -> Tensor:
    """`log2`, element by element."""
def log_softmax(input: Tensor, dim: int, dtype: DTypeLike = None, *, out: Any = None) -> Tensor:
    """`x - logsumexp(x)` along `dim`."""
def logaddexp(input: TensorOrNumber, other: TensorOrNumber, *, out: Any = None) -> Tensor:
    """`logaddexp`, element by element."""
def logaddexp2(input: Tensor, other: Tensor, *, out: Any = None) -> Tensor:
    """`log2(2 ** input + 2 ** other)`"""
def logcumsumexp(input: Tensor, dim: int, *, out: Any = None) -> Tensor:
    """`log(cumsum(exp(x)))` along `dim`, without overflow."""
def logical_and(input: TensorOrNumber, other: TensorOrNumber, *, out: Any = None) -> Tensor:
    """`logical_and`, element by element."""
def logical_not(input: Tensor, *, out: Any = None) -> Tensor:
    """Whether each element is zero."""
def logical_or(input: TensorOrNumber, other: TensorOrNumber, *, out: Any = None) -> Tensor:
    """`logical_or`, element by element."""
def logical_xor(input: TensorOrNumber, other: TensorOrNumber, *, out: Any = None) -> Tensor:
    """`logical_xor`, element by element."""
def logit(input: Tensor, eps: float | None = None, *, out: Any = None) -> Tensor:
    """`log(x / (1 - x))`, the inverse of `sigmoid`, of `x` clamped to `[eps, 1 - eps]`."""
def logspace(start: Any, end: Any, steps: int, base: float = 10.0, *, dtype: DTypeLike = None, device: DeviceLike = None, requires_grad: bool = False, out: Any = None) -> Tensor:
    """`base ** linspace(start, end, steps)`"""
def logsumexp(input: Tensor, dim: Dims, keepdim: bool = False, *, out: Any = None) -> Tensor:
    """`log(sum(exp(x)))`."""
def lt(input: TensorOrNumber, other: TensorOrNumber, *, out: Any = None) -> Tensor:
    """`lt`, element by element."""
def masked_fill(input: Tensor, mask: Tensor, value: TensorOrNumber, *, out: Any = None) -> Tensor:
    """A copy with `value` where `mask` is true."""
def masked_scatter(input: Tensor, mask: Tensor, source: Tensor, *, out: Any = None) -> Tensor:
    """A copy that holds the elements of `source`, one after another, where `mask` is true."""
def masked_select(input: Tensor, mask: Tensor, *, out: Any = None) -> Tensor:
    """The elements of `input` where `mask`, which broadcasts against it, is true."""
def matmul(input: Tensor, other: Tensor, *, out: Any = None) -> Tensor:
    """`[..., m, k] @ [..., k, n] -> [..., m, n]`. Batches broadcast; a vector has no `m` or `n`."""
@overload
def max(input: Tensor, dim: int, keepdim: bool = False, *, out: Any = None) -> Ranked:
    """The largest value; with `dim`, `(values, indices)`; with another tensor, `maximum`.

    Along `dim` the first of equal values is chosen, and gets the whole gradient."""
@overload
def max(input: Tensor, other: Tensor = ..., /, *, out: Any = None) -> Tensor:
    """The largest value; with `dim`, `(values, indices)`; with another tensor, `maximum`.

    Along `dim` the first of equal values is chosen, and gets the whole gradient."""
@overload
def max(input: Tensor, *, other: Tensor, out: Any = None) -> Tensor:
    """The largest value; with `dim`, `(values, indices)`; with another tensor, `maximum`.

    Along `dim` the first of equal values is chosen, and gets the whole gradient."""
def maximum(input: TensorOrNumber, other: TensorOrNumber, *, out: Any = None) -> Tensor:
    """`maximum`, element by element."""
def mean(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DTypeLike = None, out: Any = None) -> Tensor:
    """The mean along `dim`, or of all elements."""
@overload
def median(input: Tensor, dim: None = None, *, out: Any = None) -> Tensor:
    """The lower of the middle values, or NaN if there is one; with `dim`, `(values, indices)`.

    Without `dim`, equal values share the gradient."""
@overload
def median(input: Tensor, dim: int, keepdim: bool = False, *, out: Any = None) -> Ranked:
    """The lower of the middle values, or NaN if there is one; with `dim`, `(values, indices)`.

    Without `dim`, equal values share the gradient."""
def meshgrid(*tensors: Any, indexing: str | None = None) -> tuple[Tensor, ...]:
    """Each vector stretched over the grid that all of them span. "xy" swaps the first two axes."""
@overload
def min(input: Tensor, dim: int, keepdim: bool = False, *, out: Any = None) -> Ranked:
    """The smallest value; with `dim`, `(values, indices)`; with another tensor, `minimum`."""
@overload
def min(input: Tensor, other: Tensor = ..., /, *, out: Any = None) -> Tensor:
    """The smallest value; with `dim`, `(values, indices)`; with another tensor, `minimum`."""
@overload
def min(input: Tensor, *, other: Tensor, out: Any = None) -> Tensor:
    """The smallest value; with `dim`, `(values, indices)`; with another tensor, `minimum`."""
def minimum(input: TensorOrNumber, other: TensorOrNumber, *, out: Any = None) -> Tensor:
    """`minimum`, element by element."""
def mm(input: Tensor, mat2: Tensor, *, out: Any = None) -> Tensor:
    """The product of matrices (n, k) and (k, m)."""
def mode(input: Tensor, dim: int = -1, keepdim: bool = False, *, out: Any = None) -> Ranked:
    """`(values, indices)`: the smallest of the most frequent values, and its last position."""
def moveaxis(input: Tensor, source: int | Sequence[int], destination: int | Sequence[int]) -> Tensor:
    """A view with the dimensions `source` at `destination`."""
def movedim(input: Tensor, source: int | Sequence[int], destination: int | Sequence[int]) -> Tensor:
    """A view with the dimensions `source` at `destination`."""
def msort(input: Tensor, *, out: Any = None) -> Tensor:
    """The values sorted along the first dimension."""
def mul(input: TensorOrNumber, other: TensorOrNumber, *, out: Any = None) -> Tensor:
    """`mul`, element by element."""
def multinomial(input: Tensor, num_samples: int, replacement: bool = False, *, generator: Generator | None = None, out: Any = None) -> Tensor:
    """`[..., categories] -> [..., num_samples]`: positions, drawn in proportion to the weights."""
def multiply(input: TensorOrNumber, other: TensorOrNumber, *, out: Any = None) -> Tensor:
    """`mul`, element by element."""
def mv(input: Tensor, vec: Tensor, *, out: Any = None) -> Tensor:
    """The product of a matrix (n, k) and a vector (k,)."""
def mvlgamma(input: Tensor, p: int, *, out: Any = None) -> Tensor:
    """The logarithm of the gamma function of `p` dimensions."""
def nan_to_num(input: Tensor, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None, *, out: Any = None) -> Tensor:
    """Replace NaN and the infinities, the latter by default with the dtype's finite limits."""
def nanmean(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DTypeLike = None, out: Any = None) -> Tensor:
    """The mean of the elements that are not NaN."""
@overload
def nanmedian(input: Tensor, dim: None = None, *, out: Any = None) -> Tensor:
    """`median` of the elements that are not NaN."""
@overload
def nanmedian(input: Tensor, dim: int, keepdim: bool = False, *, out: Any = None) -> Ranked:
    """`median` of the elements that are not NaN."""
def nanquantile(input: Tensor, q: float | Tensor, dim: int | None = None, keepdim: bool = False, *, interpolation: str = 'linear', out: Any = None) -> Tensor:
    """`quantile` of the elements that are not NaN."""
def nansum(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DTypeLike = None, out: Any = None) -> Tensor:
    """`sum`, in which NaN counts as zero."""
def narrow(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    """A view of `length` elements from `start` along `dim`."""
def narrow_copy(input: Tensor, *args: Any, out: Any = None, **kwargs: Any) -> Any:
    """A contiguous copy of what `narrow` gives."""
def ne(input: TensorOrNumber, other: TensorOrNumber, *, out: Any = None) -> Tensor:
    """`ne`, element by element."""
def neg(input: Tensor, *, out: Any = None) -> Tensor:
    """`neg`, element by element."""
def negative(input: Tensor, *, out: Any = None) -> Tensor:
    """`neg`, element by element."""
def nelement(input: Tensor) -> int:
    """The number of elements."""
def nextafter(input: Tensor, other: Tensor, *, out: Any = None) -> Tensor:
    """The float next to `input` in the direction of `other`."""
@overload
def nonzero(input: Tensor, *, as_tuple: Literal[False] = False, out: Any = None) -> Tensor:
    """`[count, ndim]`, the positions of the elements that are not zero; or a tuple of columns."""
@overload
def nonzero(input: Tensor, *, as_tuple: Literal[True], out: Any = None) -> tuple[Tensor, ...]:
    """`[count, ndim]`, the positions of the elements that are not zero; or a tuple of columns."""
def nonzero_static(input: Tensor, *, size: int, fill_value: int = -1, out: Any = None) -> Tensor:
    """The first `size` rows of `nonzero`, and rows of `fill_value` if there are fewer."""
def norm(input: Tensor, p: float | str | None = 'fro', dim: Dims = None, keepdim: bool = False, dtype: DTypeLike = None, *, out: Any = None) -> Tensor:
    """`sum(|x| ** p) ** (1 / p)`. Its gradient at zero is zero. "nuc" sums singular values."""
def normal(mean: Tensor | float = 0.0, std: Tensor | float = 1.0, size: Sequence[int] | None = None, *, generator: Generator | None = None, dtype: DTypeLike = None, device: DeviceLike = None, requires_grad: bool = False, pin_memory: bool = False, out: Any = None) -> Tensor:
    """Normal with the given `mean` and `std`: tensors that broadcast, or two numbers and a `size`.

    No gradient flows through a draw. For one that does, write `mean + std * randn_like(mean)`."""
def not_equal(input: TensorOrNumber, other: TensorOrNumber, *, out: Any = None) -> Tensor:
    """`ne`, element by element."""
def numel(input: Tensor) -> int:
    """The number of elements."""
def ones(*sizes: Any, size: Sequence[int] | None = None, dtype: DTypeLike = None, device: DeviceLike = None, requires_grad: bool = False, pin_memory: bool = False, out: Any = None, memory_format: memory_format | None = None) -> Tensor:
    """A tensor of ones."""
def ones_like(input: Tensor, *, dtype: DTypeLike = None, device: DeviceLike = None, requires_grad: bool = False, pin_memory: bool = False, out: Any = None, memory_format: memory_format | None = None) -> Tensor:
    """`ones`, with the shape, dtype and device of `input`."""
def outer(input: Tensor, vec2: Tensor, *, out: Any = None) -> Tensor:
    """`out[i, j] = input[i] * vec2[j]`"""
def permute(input: Tensor, *order: Any, dims: Sequence[int] | None = None) -> Tensor:
    """A view with the dimensions in this order."""
def permute_copy(input: Tensor, *args: Any, out: Any = None, **kwargs: Any) -> Any:
    """A contiguous copy of what `permute` gives."""
def polar(abs: Tensor, angle: Tensor, *, out: Any = None) -> Tensor:
    """`abs * exp(1j * angle)`"""
def polygamma(n: int, input: Tensor, *, out: Any = None) -> Tensor:
    """The derivative of `digamma` of order `n`."""
def positive(input: Tensor) -> Tensor:
    """The tensor itself."""
def pow(input: TensorOrNumber, exponent: TensorOrNumber, *, out: Any = None) -> Tensor:
    """`input ** exponent`"""
def prod(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DTypeLike = None, out: Any = None) -> Tensor:
    """The product along `dim`, or of all elements."""
def put(input: Tensor, index: Tensor, source: Tensor, accumulate: bool = False, *, out: Any = None) -> Tensor:
    """A copy with `source` set, or added, at the positions `index` of the flattened tensor."""
def quantile(input: Tensor, q: float | Tensor, dim: int | None = None, keepdim: bool = False, *, interpolation: str = 'linear', out: Any = None) -> Tensor:
    """The values at the fractions `q` of the sorted `dim`. A vector `q` adds a first dimension.

    Args:
        interpolation: "linear", "lower", "higher", "midpoint" or "nearest"."""
def rad2deg(input: Tensor, *, out: Any = None) -> Tensor:
    """From radians to degrees."""
def rand(*sizes: Any, out: Any = None, **options: Any) -> Tensor:
    """Uniform on [0, 1). Options: generator, dtype, device, requires_grad."""
def rand_like(input: Tensor, *, out: Any = None, memory_format: memory_format | None = None, **options: Any) -> Tensor:
    """`rand`, with the shape, dtype and device of `input`."""
def randint(low: Any = 0, high: Any = None, size: Any = None, *, generator: Generator | None = None, dtype: DTypeLike = None, device: DeviceLike = None, requires_grad: bool = False, pin_memory: bool = False, out: Any = None) -> Tensor:
    """`randint(high, size)` or `randint(low, high, size)`: uniform on [low, high)."""
def randint_like(input: Tensor, low: int = 0, high: int | None = None, *, dtype: DTypeLike = None, device: DeviceLike = None, out: Any = None, memory_format: memory_format | None = None, **options: Any) -> Tensor:
    """`randint`, with the shape, dtype and device of `input`."""
def randn(*sizes: Any, out: Any = None, **options: Any) -> Tensor:
    """Standard normal. Options: generator, dtype, device, requires_grad."""
def randn_like(input: Tensor, *, out: Any = None, memory_format: memory_format | None = None, **options: Any) -> Tensor:
    """`randn`, with the shape, dtype and device of `input`."""
def randperm(n: int, *, generator: Generator | None = None, dtype: DTypeLike = None, device: DeviceLike = None, requires_grad: bool = False, pin_memory: bool = False, out: Any = None) -> Tensor:
    """The integers [0, n) in a random order."""
def ravel(input: Tensor) -> Tensor:
    """All elements in one dimension."""
def real(input: Tensor) -> Tensor:
    """A view of the real parts; a real tensor itself."""
def reciprocal(input: Tensor, *, out: Any = None) -> Tensor:
    """`reciprocal`, element by element."""
def relu(input: Tensor, *, out: Any = None) -> Tensor:
    """`relu`, element by element."""
def remainder(input: TensorOrNumber, other: TensorOrNumber, *, out: Any = None) -> Tensor:
    """What flooring division leaves: it has the sign of `other`."""
def renorm(input: Tensor, p: float, dim: int, maxnorm: float, *, out: Any = None) -> Tensor:
    """Scale down each slice along `dim` whose `p`-norm exceeds `maxnorm`."""
def repeat_interleave(input: Tensor, repeats: Any = None, dim: int | None = None, *, output_size: int | None = None, out: Any = None) -> Tensor:
    """Repeat each element along `dim`, by default of the flattened tensor, `repeats` times.

    `repeats` is an int, or a tensor with a count for each element. The total of those is the size
    of the result, which a trace has to count unless it is given as `output_size`. Given only
    counts, it repeats `0, 1, ...`."""
def reshape(input: Tensor, *sizes: Any, shape: Sequence[int] | None = None) -> Tensor:
    """A view if strides can express it, or else a copy. One size may be -1."""
def resize_as_(input: Tensor, other: Tensor) -> Tensor:
    """`input.resize_(other.shape)`"""
def resolve_conj(input: Tensor) -> Tensor:
    """The tensor itself, since none is conjugated or negated lazily."""
def resolve_neg(input: Tensor) -> Tensor:
    """The tensor itself, since none is conjugated or negated lazily."""
def roll(input: Tensor, shifts: int | Sequence[int], dims: Any = None, *, out: Any = None) -> Tensor:
    """Move elements up by `shifts`, around the ends. Without `dims`, in the flattened tensor."""
def rot90(input: Tensor, k: int = 1, dims: Sequence[int] = ..., *, out: Any = None) -> Tensor:
    """A copy after `k` quarter turns from the first of `dims` towards the second."""
def round(input: Tensor, *, decimals: int = 0, out: Any = None) -> Tensor:
    """The nearest value with `decimals` places. Halves go to the even one."""
def row_stack(tensors: Sequence[Tensor], *, out: Any = None) -> Tensor:
    """Join along dimension 0, with vectors as rows."""
def rsqrt(input: Tensor, *, out: Any = None) -> Tensor:
    """`rsqrt`, element by element."""
def rsub(input: Tensor, other: TensorOrNumber, *, alpha: float = 1, out: Any = None) -> Tensor:
    """`other - alpha * input`"""
def scalar_tensor(s: Any, *, dtype: DTypeLike = None, device: DeviceLike = None, requires_grad: bool = False, out: Any = None) -> Tensor:
    """A number as a tensor without dimensions, by default of the default dtype."""
def scatter(input: Tensor, dim: int, index: Tensor, src: Any = None, *, value: Any = None, reduce: str | None = None, out: Any = None) -> Tensor:
    """A copy in which, for `dim=0`, `out[index[i, j], j] = src[i, j]`; or "add", or "multiply"."""
def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor, *, out: Any = None) -> Tensor:
    """A copy of `input` in which, for `dim=0`, `out[index[i, j], j] += src[i, j]`."""
def scatter_reduce(input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True, out: Any = None) -> Tensor:
    """A copy in which, for `dim=0`, `out[index[i, j], j]` takes in `src[i, j]`.

    Args:
        reduce: "sum", "prod", "mean", "amax" or "amin". Ties share the gradient evenly.
        include_self: whether the old value counts, at the places that the index reaches."""
def searchsorted(sorted_sequence: Tensor, input: TensorOrNumber, *, out_int32: bool = False, right: bool = False, side: str | None = None, sorter: Tensor | None = None, out: Any = None) -> Tensor:
    """Where each of `input` would go in its row of `sorted_sequence`, to keep that ascending.

    It goes before elements that equal it, or after them if `right`, or if `side` is "right".
    `sorter` holds the positions that sort rows which are not ascending themselves."""
def select(input: Tensor, dim: int, index: int) -> Tensor:
    """A view of position `index` along `dim`, without that dimension."""
def select_copy(input: Tensor, *args: Any, out: Any = None, **kwargs: Any) -> Any:
    """A contiguous copy of what `select` gives."""
def select_scatter(input: Tensor, src: Tensor, dim: int, index: int, *, out: Any = None) -> Tensor:
    """A copy that holds `src` at position `index` along `dim`."""
def set_printoptions(precision: int | None = None, threshold: float | None = None, edgeitems: int | None = None, linewidth: int | None = None, profile: str | None = None, sci_mode: bool | None = None) -> None:
    """A tensor of more than `threshold` elements shows `edgeitems` at each end of a dimension."""
def sgn(input: Tensor, *, out: Any = None) -> Tensor:
    """`z / abs(z)`, and zero at zero. Of real numbers, `sign`."""
def sigmoid(input: Tensor, *, out: Any = None) -> Tensor:
    """`sigmoid`, element by element."""
def sign(input: Tensor, *, out: Any = None) -> Tensor:
    """-1, 0 or 1 for each element."""
def signbit(input: Tensor, *, out: Any = None) -> Tensor:
    """Whether each element is negative, or minus zero. NaN counts as positive."""
def sin(input: Tensor, *, out: Any = None) -> Tensor:
    """`sin`, element by element."""
def sinc(input: Tensor, *, out: Any = None) -> Tensor:
    """`sin(pi * x) / (pi * x)`, and one at zero."""
def sinh(input: Tensor, *, out: Any = None) -> Tensor:
    """`sinh`, element by element."""
def slice_scatter(input: Tensor, src: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1, *, out: Any = None) -> Tensor:
    """A copy that holds `src` at `start:end:step` along `dim`."""
def softmax(input: Tensor, dim: int, dtype: DTypeLike = None, *, out: Any = None) -> Tensor:
    """`exp(x) / sum(exp(x))` along `dim`."""
def sort(input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = True, out: Any = None) -> Ranked:
    """`(values, indices)`, sorted along `dim` as `argsort` does."""
def split(tensor: Tensor, split_size_or_sections: Any, dim: int = 0) -> tuple[Tensor, ...]:
    """Views of the given sizes along `dim`; or all of one size, but for a shorter last one."""
def split_copy(input: Tensor, *args: Any, out: Any = None, **kwargs: Any) -> Any:
    """A contiguous copy of what `split` gives."""
def split_with_sizes(input: Tensor, split_sizes: Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    """Views of consecutive parts along `dim`, of the given sizes."""
def split_with_sizes_copy(input: Tensor, *args: Any, out: Any = None, **kwargs: Any) -> Any:
    """A contiguous copy of what `split_with_sizes` gives."""
def sqrt(input: Tensor, *, out: Any = None) -> Tensor:
    """`sqrt`, element by element."""
def square(input: Tensor, *, out: Any = None) -> Tensor:
    """`square`, element by element."""
def squeeze(input: Tensor, dim: Dims = None, *more: int) -> Tensor:
    """Drop those of the dimensions `dim`, by default of all, that have size one."""
def squeeze_copy(input: Tensor, *args: Any, out: Any = None, **kwargs: Any) -> Any:
    """A contiguous copy of what `squeeze` gives."""
def stack(tensors: Sequence[Tensor], dim: int = 0, *, out: Any = None) -> Tensor:
    """Join tensors of one shape along a new dimension."""
def std(input: Tensor, dim: Dims = None, unbiased: bool | None = None, keepdim: bool = False, *, correction: float | None = None, out: Any = None) -> Tensor:
    """The square root of `var`."""
def std_mean(input: Tensor, dim: Dims = None, unbiased: bool | None = None, keepdim: bool = False, *, correction: float | None = None, out: Any = None) -> tuple[Tensor, Tensor]:
    """`std` and `mean`."""
def sub(input: TensorOrNumber, other: TensorOrNumber, *, alpha: TensorOrNumber = 1, out: Any = None) -> Tensor:
    """`input - alpha * other`."""
def subtract(input: TensorOrNumber, other: TensorOrNumber, *, alpha: TensorOrNumber = 1, out: Any = None) -> Tensor:
    """`input - alpha * other`."""
def sum(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DTypeLike = None, out: Any = None) -> Tensor:
    """The sum along `dim`, or of all elements."""
def swapaxes(input: Tensor, axis0: int, axis1: int) -> Tensor:
    """`transpose`, under NumPy's name."""
def swapdims(input: Tensor, dim0: int, dim1: int) -> Tensor:
    """A view with two dimensions swapped."""
def t(input: Tensor) -> Tensor:
    """A view of a matrix with rows and columns swapped."""
def t_copy(input: Tensor, *args: Any, out: Any = None, **kwargs: Any) -> Any:
    """A contiguous copy of what `t` gives."""
def take(input: Tensor, index: Tensor, *, out: Any = None) -> Tensor:
    """The elements at the positions `index` of the flattened tensor."""
def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None, *, out: Any = None) -> Tensor:
    """As `gather`, but outside `dim` the two broadcast. Without `dim`, both are flattened."""
def tan(input: Tensor, *, out: Any = None) -> Tensor:
    """`tan`, element by element."""
def tanh(input: Tensor, *, out: Any = None) -> Tensor:
    """`tanh`, element by element."""
def tensor(data: Any, *, dtype: DTypeLike = None, device: DeviceLike = None, requires_grad: bool = False, pin_memory: bool = False) -> Tensor:
    """A copy of a number, an array, a tensor or nested sequences of them, without history."""
def tensor_split(input: Tensor, indices_or_sections: Any = None, dim: int = 0, *, sections: int | None = None, indices: Sequence[int] | None = None) -> tuple[Tensor, ...]:
    """Views along `dim`: so many of nearly equal size, or those between the given positions."""
def tensordot(a: Tensor, b: Tensor, dims: Any = 2, *, out: Any = None) -> Tensor:
    """Multiply, and sum over pairs of dimensions. The others of `a` come before those of `b`.

    `dims` is two lists of dimensions, or a number: of the last of `a` and the first of `b`."""
def tile(input: Tensor, *dims: Any, out: Any = None) -> Tensor:
    """Repeat the whole tensor along each dimension."""
def topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True, *, out: Any = None) -> Ranked:
    """`(values, indices)` of the `k` largest, or smallest, along `dim`. They are always sorted."""
def trace(input: Tensor, *, out: Any = None) -> Tensor:
    """The sum of the diagonal of a matrix."""
def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    """A view with two dimensions swapped."""
def transpose_copy(input: Tensor, *args: Any, out: Any = None, **kwargs: Any) -> Any:
    """A contiguous copy of what `transpose` gives."""
def trapezoid(y: Tensor, x: Tensor | None = None, *, dx: float | None = None, dim: int = -1, out: Any = None) -> Tensor:
    """The integral along `dim` by the trapezoidal rule, of samples at `x`, or `dx` apart."""
def trapz(y: Tensor, x: Tensor | None = None, *, dx: float | None = None, dim: int = -1, out: Any = None) -> Tensor:
    """The integral along `dim` by the trapezoidal rule, of samples at `x`, or `dx` apart."""
def tril(input: Tensor, diagonal: int = 0, *, out: Any = None) -> Tensor:
    """Zero the elements above the `diagonal`-th diagonal."""
def tril_indices(row: int, col: int, offset: int = 0, *, dtype: DTypeLike = None, device: DeviceLike = None, out: Any = None) -> Tensor:
    """`[2, count]`: the rows and columns of what `tril` keeps of a `row` by `col` matrix."""
def triu(input: Tensor, diagonal: int = 0, *, out: Any = None) -> Tensor:
    """Zero the elements below the `diagonal`-th diagonal."""
def triu_indices(row: int, col: int, offset: int = 0, *, dtype: DTypeLike = None, device: DeviceLike = None, out: Any = None) -> Tensor:
    """`[2, count]`: the rows and columns of what `triu` keeps of a `row` by `col` matrix."""
def true_divide(input: TensorOrNumber, other: TensorOrNumber, *, rounding_mode: str | None = None, out: Any = None) -> Tensor:
    """`input / other`, which `rounding_mode` may round by "floor" or "trunc"."""
def trunc(input: Tensor, *, out: Any = None) -> Tensor:
    """`trunc`, element by element."""
def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    """The views at each position of `dim`, without that dimension."""
def unbind_copy(input: Tensor, *args: Any, out: Any = None, **kwargs: Any) -> Any:
    """A contiguous copy of what `unbind` gives."""
def unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    """Split the dimension `dim` into `sizes`."""
def unfold_copy(input: Tensor, *args: Any, out: Any = None, **kwargs: Any) -> Any:
    """A contiguous copy of what `unfold` gives."""
def unique(input: Tensor, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None, *, out: Any = None) -> Any:
    """The distinct elements, or slices along `dim`, always in ascending order; without history.

    Args:
        return_inverse: also where each element or slice of `input` is found among them.
        return_counts: also how often each occurs."""
def unique_consecutive(input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None, *, out: Any = None) -> Any:
    """As `unique`, but only neighbours that are equal are merged, and the order stays."""
def unravel_index(indices: Tensor, shape: int | Sequence[int]) -> tuple[Tensor, ...]:
    """For each dimension of `shape`, the positions that the flat `indices` stand for."""
def unsafe_chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """At most `chunks` views of equal size along `dim`, but for a shorter last one."""
def unsafe_split(tensor: Tensor, split_size_or_sections: Any, dim: int = 0) -> tuple[Tensor, ...]:
    """Views of the given sizes along `dim`; or all of one size, but for a shorter last one."""
def unsafe_split_with_sizes(input: Tensor, split_sizes: Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    """Views of consecutive parts along `dim`, of the given sizes."""
def unsqueeze(input: Tensor, dim: int) -> Tensor:
    """A view with a new dimension of size one at `dim`."""
def unsqueeze_copy(input: Tensor, *args: Any, out: Any = None, **kwargs: Any) -> Any:
    """A contiguous copy of what `unsqueeze` gives."""
def vander(x: Tensor, N: int | None = None, increasing: bool = False, *, out: Any = None) -> Tensor:
    """A row of the powers `N - 1` down to 0, or up if `increasing`, for each element of `x`."""
def var(input: Tensor, dim: Dims = None, unbiased: bool | None = None, keepdim: bool = False, *, correction: float | None = None, out: Any = None) -> Tensor:
    """`sum((x - mean(x)) ** 2) / (n - correction)`, where `correction` is one by default."""
def var_mean(input: Tensor, dim: Dims = None, unbiased: bool | None = None, keepdim: bool = False, *, correction: float | None = None, out: Any = None) -> tuple[Tensor, Tensor]:
    """`var` and `mean`."""
def vdot(input: Tensor, other: Tensor, *, out: Any = None) -> Tensor:
    """`dot`, with the conjugate of `input`."""
def view_as_complex(input: Tensor) -> Tensor:
    """The inverse of `view_as_real`. It is a copy unless the two parts are neighbours in memory."""
def view_as_real(input: Tensor) -> Tensor:
    """A view that has the real and the imaginary part along a new last dimension."""
def view_copy(input: Tensor, *args: Any, out: Any = None, **kwargs: Any) -> Any:
    """A contiguous copy of what `view` gives."""
def vsplit(input: Tensor, indices_or_sections: int | Sequence[int]) -> tuple[Tensor, ...]:
    """`tensor_split` along dimension 0. Sections must be equal."""
def vstack(tensors: Sequence[Tensor], *, out: Any = None) -> Tensor:
    """Join along dimension 0, with vectors as rows."""
@overload
def where(condition: Tensor, *, out: Any = None) -> tuple[Tensor, ...]:
    """`input` where `condition` holds and `other` elsewhere; alone, the positions where it does."""
@overload
def where(condition: Tensor, input: TensorOrNumber, other: TensorOrNumber, *, out: Any = None) -> Tensor:
    """`input` where `condition` holds and `other` elsewhere; alone, the positions where it does."""
def xlogy(input: TensorOrNumber, other: TensorOrNumber, *, out: Any = None) -> Tensor:
    """`input * log(other)`, and zero where `input` is zero."""
def zero_(self: Tensor) -> Tensor:
    """Set all elements to zero."""
def zeros(*sizes: Any, size: Sequence[int] | None = None, dtype: DTypeLike = None, device: DeviceLike = None, requires_grad: bool = False, pin_memory: bool = False, out: Any = None, memory_format: memory_format | None = None) -> Tensor:
    """A tensor of zeros."""
def zeros_like(input: Tensor, *, dtype: DTypeLike = None, device: DeviceLike = None, requires_grad: bool = False, pin_memory: bool = False, out: Any = None, memory_format: memory_format | None = None) -> Tensor:
    """`zeros`, with the shape, dtype and device of `input`."""
