# Written by tools/write_stubs.py, which `make format` runs.
# fmt: off
# ruff: noqa
# mypy: disable-error-code="misc, override"

from collections.abc import Callable
from collections.abc import Iterator
from collections.abc import Sequence
from numpy import ndarray
from treadle.autograd.differentiate import Tensors
from treadle.autograd.handles import RemovableHandle
from treadle.core.tensor import Size
from treadle.core.tensor import Tensor
from treadle.ir.dtypes import DType
from treadle.ir.types import Scalar
from treadle.linalg.factorizations import QR
from treadle.linalg.functions import LogDeterminant
from treadle.linalg.toplevel import Reflections
from treadle.linalg.toplevel import SVD
from treadle.linalg.toplevel import TriangularSolution
from treadle.ops.arguments import DTypeLike
from treadle.ops.arguments import DeviceLike
from treadle.ops.arguments import Dims
from treadle.ops.elementary import Frexp
from treadle.ops.generator import Generator
from treadle.ops.histograms import Histogram
from treadle.ops.memory_formats import layout
from treadle.ops.memory_formats import memory_format
from treadle.ops.promotion import TensorOrNumber
from treadle.ops.sorting import Ranked
from treadle.ops.statistics import MinMax
from typing import Any
from typing import Literal
from typing import overload
import builtins

class Methods:
    @property
    def H(self) -> Tensor:
        """The conjugate transpose of a matrix."""
    @property
    def T(self) -> Tensor:
        """A view with the dimensions in reverse order."""
    def __abs__(self) -> Tensor:
        """`abs`, element by element."""
    def __add__(self, other: Any) -> Tensor: ...
    def __and__(self, other: Any) -> Tensor: ...
    def __array__(self, dtype: Any = None, copy: builtins.bool | None = None) -> ndarray[Any, Any]: ...
    def __bool__(self) -> builtins.bool: ...
    def __complex__(self) -> complex: ...
    def __contains__(self, element: Any) -> builtins.bool: ...
    def __copy__(self) -> Tensor: ...
    def __deepcopy__(self, memo: dict[Any, Any]) -> Tensor:
        """Tensors that share a storage have copies that share one too."""
    def __dlpack__(self, **options: Any) -> Any: ...
    def __dlpack_device__(self) -> tuple[builtins.int, builtins.int]: ...
    def __eq__(self, other: Any) -> Tensor: ...
    def __float__(self) -> builtins.float: ...
    def __floordiv__(self, other: Any) -> Tensor: ...
    def __format__(self, spec: str) -> str: ...
    def __ge__(self, other: Any) -> Tensor: ...
    def __getitem__(self, key: Any) -> Tensor: ...
    def __gt__(self, other: Any) -> Tensor: ...
    def __iadd__(self, other: Any) -> Tensor: ...
    def __iand__(self, other: Any) -> Tensor: ...
    def __ifloordiv__(self, other: Any) -> Tensor: ...
    def __ilshift__(self, other: Any) -> Tensor: ...
    def __imod__(self, other: Any) -> Tensor: ...
    def __imul__(self, other: Any) -> Tensor: ...
    def __index__(self) -> builtins.int: ...
    def __init__(self, *args: Any, device: DeviceLike = None, **others: Any) -> None: ...
    def __int__(self) -> builtins.int: ...
    def __invert__(self) -> Tensor:
        """`bitwise_not`, element by element."""
    def __ior__(self, other: Any) -> Tensor: ...
    def __ipow__(self, other: Any) -> Tensor: ...
    def __irshift__(self, other: Any) -> Tensor: ...
    def __isub__(self, other: Any) -> Tensor: ...
    def __iter__(self) -> Iterator[Tensor]: ...
    def __itruediv__(self, other: Any) -> Tensor: ...
    def __ixor__(self, other: Any) -> Tensor: ...
    def __le__(self, other: Any) -> Tensor: ...
    def __len__(self) -> builtins.int: ...
    def __lshift__(self, other: Any) -> Tensor: ...
    def __lt__(self, other: Any) -> Tensor: ...
    def __matmul__(self, other: Any) -> Tensor: ...
    def __mod__(self, other: Any) -> Tensor: ...
    def __mul__(self, other: Any) -> Tensor: ...
    def __ne__(self, other: Any) -> Tensor: ...
    def __neg__(self) -> Tensor:
        """`neg`, element by element."""
    def __or__(self, other: Any) -> Tensor: ...
    def __pos__(self) -> Tensor: ...
    def __pow__(self, other: Any) -> Tensor: ...
    def __radd__(self, other: Any) -> Tensor: ...
    def __rand__(self, other: Any) -> Tensor: ...
    def __reduce_ex__(self, protocol: builtins.int) -> tuple[Any, ...]: ...
    def __repr__(self) -> str: ...
    def __rfloordiv__(self, other: Any) -> Tensor: ...
    def __rlshift__(self, other: Any) -> Tensor: ...
    def __rmod__(self, other: Any) -> Tensor: ...
    def __rmul__(self, other: Any) -> Tensor: ...
    def __ror__(self, other: Any) -> Tensor: ...
    def __rpow__(self, other: Any) -> Tensor: ...
    def __rrshift__(self, other: Any) -> Tensor: ...
    def __rshift__(self, other: Any) -> Tensor: ...
    def __rsub__(self, other: Any) -> Tensor: ...
    def __rtruediv__(self, other: Any) -> Tensor: ...
    def __rxor__(self, other: Any) -> Tensor: ...
    def __setitem__(self, key: Any, value: Any, *, accumulate: builtins.bool = False) -> None:
        """`self[key] = value`; or `+=`, where repeated positions add up."""
    def __sub__(self, other: Any) -> Tensor: ...
    def __truediv__(self, other: Any) -> Tensor: ...
    def __xor__(self, other: Any) -> Tensor: ...
    def abs(self) -> Tensor:
        """`abs`, element by element."""
    def abs_(self) -> Tensor:
        """The in-place form of `abs`."""
    def absolute(self) -> Tensor:
        """`abs`, element by element."""
    def absolute_(self) -> Tensor:
        """The in-place form of `abs`."""
    def acos(self) -> Tensor:
        """`acos`, element by element."""
    def acos_(self) -> Tensor:
        """The in-place form of `acos`."""
    def acosh(self) -> Tensor:
        """The inverse of `cosh`."""
    def acosh_(self) -> Tensor:
        """The in-place form of `acosh`."""
    def add(self, other: TensorOrNumber, *, alpha: TensorOrNumber = 1) -> Tensor:
        """`input + alpha * other`."""
    def add_(self, other: TensorOrNumber, *, alpha: TensorOrNumber = 1) -> Tensor:
        """The in-place form of `add`."""
    def addbmm(self, batch1: Tensor, batch2: Tensor, *, beta: builtins.float = 1, alpha: builtins.float = 1) -> Tensor:
        """As `addmm`, with the sum of the products of two batches."""
    def addbmm_(self, batch1: Tensor, batch2: Tensor, *, beta: builtins.float = 1, alpha: builtins.float = 1) -> Tensor:
        """The in-place form of `addbmm`."""
    def addcdiv(self, tensor1: Tensor, tensor2: Tensor, *, value: TensorOrNumber = 1) -> Tensor:
        """`input + value * tensor1 / tensor2`."""
    def addcdiv_(self, tensor1: Tensor, tensor2: Tensor, *, value: TensorOrNumber = 1) -> Tensor:
        """The in-place form of `addcdiv`."""
    def addcmul(self, tensor1: Tensor, tensor2: Tensor, *, value: TensorOrNumber = 1) -> Tensor:
        """`input + value * tensor1 * tensor2`."""
    def addcmul_(self, tensor1: Tensor, tensor2: Tensor, *, value: TensorOrNumber = 1) -> Tensor:
        """The in-place form of `addcmul`."""
    def addmm(self, mat1: Tensor, mat2: Tensor, *, beta: builtins.float = 1, alpha: builtins.float = 1) -> Tensor:
        """`beta * input + alpha * mat1 @ mat2`. With `beta` zero, `input` is not read."""
    def addmm_(self, mat1: Tensor, mat2: Tensor, *, beta: builtins.float = 1, alpha: builtins.float = 1) -> Tensor:
        """The in-place form of `addmm`."""
    def addmv(self, mat: Tensor, vec: Tensor, *, beta: builtins.float = 1, alpha: builtins.float = 1) -> Tensor:
        """As `addmm`, with the product of a matrix and a vector."""
    def addmv_(self, mat: Tensor, vec: Tensor, *, beta: builtins.float = 1, alpha: builtins.float = 1) -> Tensor:
        """The in-place form of `addmv`."""
    def addr(self, vec1: Tensor, vec2: Tensor, *, beta: builtins.float = 1, alpha: builtins.float = 1) -> Tensor:
        """As `addmm`, with the outer product of two vectors."""
    def addr_(self, vec1: Tensor, vec2: Tensor, *, beta: builtins.float = 1, alpha: builtins.float = 1) -> Tensor:
        """The in-place form of `addr`."""
    def adjoint(self) -> Tensor:
        """The conjugate, with the last two dimensions swapped."""
    def all(self, dim: Dims = None, keepdim: builtins.bool = False) -> Tensor:
        """Whether all elements along `dim` are true."""
    def allclose(self, other: Tensor, rtol: builtins.float = 1e-05, atol: builtins.float = 1e-08, equal_nan: builtins.bool = False) -> builtins.bool:
        """Whether `isclose` holds for all elements."""
    def amax(self, dim: Dims = None, keepdim: builtins.bool = False) -> Tensor:
        """The largest values. Ties share the gradient evenly."""
    def amin(self, dim: Dims = None, keepdim: builtins.bool = False) -> Tensor:
        """The smallest values. Ties share the gradient evenly."""
    def aminmax(self, *, dim: builtins.int | None = None, keepdim: builtins.bool = False) -> MinMax:
        """`amin` and `amax`."""
    def angle(self) -> Tensor:
        """The phase in radians: of a real number 0, or pi if it is negative."""
    def any(self, dim: Dims = None, keepdim: builtins.bool = False) -> Tensor:
        """Whether some element along `dim` is true."""
    def arccos(self) -> Tensor:
        """`acos`, element by element."""
    def arccos_(self) -> Tensor:
        """The in-place form of `acos`."""
    def arccosh(self) -> Tensor:
        """The inverse of `cosh`."""
    def arccosh_(self) -> Tensor:
        """The in-place form of `acosh`."""
    def arcsin(self) -> Tensor:
        """`asin`, element by element."""
    def arcsin_(self) -> Tensor:
        """The in-place form of `asin`."""
    def arcsinh(self) -> Tensor:
        """The inverse of `sinh`."""
    def arcsinh_(self) -> Tensor:
        """The in-place form of `asinh`."""
    def arctan(self) -> Tensor:
        """`atan`, element by element."""
    def arctan2(self, other: TensorOrNumber) -> Tensor:
        """`atan2`, element by element."""
    def arctan2_(self, other: TensorOrNumber) -> Tensor:
        """The in-place form of `atan2`."""
    def arctan_(self) -> Tensor:
        """The in-place form of `atan`."""
    def arctanh(self) -> Tensor:
        """`atanh`, element by element."""
    def arctanh_(self) -> Tensor:
        """The in-place form of `atanh`."""
    def argmax(self, dim: builtins.int | None = None, keepdim: builtins.bool = False) -> Tensor:
        """The position of the first maximum along `dim`, or in the flattened tensor."""
    def argmin(self, dim: builtins.int | None = None, keepdim: builtins.bool = False) -> Tensor:
        """The position of the first minimum along `dim`, or in the flattened tensor."""
    def argsort(self, dim: builtins.int = -1, descending: builtins.bool = False, *, stable: builtins.bool = True) -> Tensor:
        """The positions that sort `dim`. NaN is the greatest value. The order is always stable."""
    def argwhere(self) -> Tensor:
        """`nonzero`, under NumPy's name."""
    def as_strided(self, size: Sequence[builtins.int], stride: Sequence[builtins.int], storage_offset: builtins.int | None = None) -> Tensor:
        """A view of the memory of `input`, which by default begins where `input` does."""
    def as_strided_(self, size: Sequence[builtins.int], stride: Sequence[builtins.int], storage_offset: builtins.int | None = None) -> Tensor:
        """The in-place form of `as_strided`."""
    def as_strided_scatter(self, src: Tensor, size: Sequence[builtins.int], stride: Sequence[builtins.int], storage_offset: builtins.int | None = None) -> Tensor:
        """A copy of `input` in whose memory the view `as_strided` has been set to `src`."""
    def asin(self) -> Tensor:
        """`asin`, element by element."""
    def asin_(self) -> Tensor:
        """The in-place form of `asin`."""
    def asinh(self) -> Tensor:
        """The inverse of `sinh`."""
    def asinh_(self) -> Tensor:
        """The in-place form of `asinh`."""
    def atan(self) -> Tensor:
        """`atan`, element by element."""
    def atan2(self, other: TensorOrNumber) -> Tensor:
        """`atan2`, element by element."""
    def atan2_(self, other: TensorOrNumber) -> Tensor:
        """The in-place form of `atan2`."""
    def atan_(self) -> Tensor:
        """The in-place form of `atan`."""
    def atanh(self) -> Tensor:
        """`atanh`, element by element."""
    def atanh_(self) -> Tensor:
        """The in-place form of `atanh`."""
    def backward(self, gradient: Tensor | None = None, retain_graph: builtins.bool | None = None, create_graph: builtins.bool = False, inputs: Tensors | None = None, *, grad_tensor: Tensor | None = None) -> None:
        """`autograd.backward` from this tensor. `grad_tensor` is another name for `gradient`."""
    def baddbmm(self, batch1: Tensor, batch2: Tensor, *, beta: builtins.float = 1, alpha: builtins.float = 1) -> Tensor:
        """As `addmm`, for batches of matrices."""
    def baddbmm_(self, batch1: Tensor, batch2: Tensor, *, beta: builtins.float = 1, alpha: builtins.float = 1) -> Tensor:
        """The in-place form of `baddbmm`."""
    def bernoulli(self, p: builtins.float | None = None, *, generator: Generator | None = None) -> Tensor:
        """Ones with the probabilities in `input`, or with the probability `p`, and otherwise zeros."""
    def bernoulli_(self, p: Tensor | builtins.float = 0.5, *, generator: Generator | None = None) -> Tensor:
        """Fill with ones at the probability `p`, and otherwise with zeros."""
    def bfloat16(self, memory_format: memory_format | None = None) -> Tensor:
        """The tensor as bfloat16."""
    def bincount(self, weights: Tensor | None = None, minlength: builtins.int = 0) -> Tensor:
        """How often each of `0, 1, ...` is in the vector `input`, or the sum of its `weights` there."""
    def bitwise_and(self, other: TensorOrNumber) -> Tensor:
        """`bitwise_and`, element by element."""
    def bitwise_and_(self, other: TensorOrNumber) -> Tensor:
        """The in-place form of `bitwise_and`."""
    def bitwise_left_shift(self, other: TensorOrNumber) -> Tensor:
        """`bitwise_left_shift`, element by element."""
    def bitwise_left_shift_(self, other: TensorOrNumber) -> Tensor:
        """The in-place form of `bitwise_left_shift`."""
    def bitwise_not(self) -> Tensor:
        """`bitwise_not`, element by element."""
    def bitwise_not_(self) -> Tensor:
        """The in-place form of `bitwise_not`."""
    def bitwise_or(self, other: TensorOrNumber) -> Tensor:
        """`bitwise_or`, element by element."""
    def bitwise_or_(self, other: TensorOrNumber) -> Tensor:
        """The in-place form of `bitwise_or`."""
    def bitwise_right_shift(self, other: TensorOrNumber) -> Tensor:
        """`bitwise_right_shift`, element by element."""
    def bitwise_right_shift_(self, other: TensorOrNumber) -> Tensor:
        """The in-place form of `bitwise_right_shift`."""
    def bitwise_xor(self, other: TensorOrNumber) -> Tensor:
        """`bitwise_xor`, element by element."""
    def bitwise_xor_(self, other: TensorOrNumber) -> Tensor:
        """The in-place form of `bitwise_xor`."""
    def bmm(self, mat2: Tensor) -> Tensor:
        """The products of matrices (B, n, k) and (B, k, m)."""
    def bool(self, memory_format: memory_format | None = None) -> Tensor:
        """The tensor as bool."""
    def broadcast_to(self, size: Sequence[builtins.int]) -> Tensor:
        """A view that repeats dimensions of size one."""
    def byte(self, memory_format: memory_format | None = None) -> Tensor:
        """The tensor as uint8."""
    def cauchy_(self, median: builtins.float = 0, sigma: builtins.float = 1, *, generator: Generator | None = None) -> Tensor:
        """Fill with draws from the Cauchy distribution, whose quartiles are `median ± sigma`."""
    def cdouble(self, memory_format: memory_format | None = None) -> Tensor:
        """The tensor as complex128."""
    def ceil(self) -> Tensor:
        """`ceil`, element by element."""
    def ceil_(self) -> Tensor:
        """The in-place form of `ceil`."""
    def cfloat(self, memory_format: memory_format | None = None) -> Tensor:
        """The tensor as complex64."""
    def char(self, memory_format: memory_format | None = None) -> Tensor:
        """The tensor as int8."""
    def cholesky(self, upper: builtins.bool = False) -> Tensor:
        """`linalg.cholesky`"""
    def cholesky_inverse(self, upper: builtins.bool = False) -> Tensor:
        """The inverse of `A`, where `input` is `cholesky(A, upper)`."""
    def cholesky_solve(self, input2: Tensor, upper: builtins.bool = False) -> Tensor:
        """`linalg.solve(A, input)`, where `input2` is `cholesky(A, upper)`."""
    def chunk(self, chunks: builtins.int, dim: builtins.int = 0) -> tuple[Tensor, ...]:
        """At most `chunks` views of equal size along `dim`, but for a shorter last one."""
    def clamp(self, min: TensorOrNumber | None = None, max: TensorOrNumber | None = None) -> Tensor:
        """`minimum(maximum(input, min), max)`."""
    def clamp_(self, min: TensorOrNumber | None = None, max: TensorOrNumber | None = None) -> Tensor:
        """The in-place form of `clamp`."""
    def clamp_max(self, max: TensorOrNumber) -> Tensor:
        """`min(input, max)`"""
    def clamp_max_(self, max: TensorOrNumber) -> Tensor:
        """The in-place form of `clamp_max`."""
    def clamp_min(self, min: TensorOrNumber) -> Tensor:
        """`max(input, min)`"""
    def clamp_min_(self, min: TensorOrNumber) -> Tensor:
        """The in-place form of `clamp_min`."""
    def clear_grad(self) -> None:
        """Drop `.grad`."""
    def clip(self, min: TensorOrNumber | None = None, max: TensorOrNumber | None = None) -> Tensor:
        """`minimum(maximum(input, min), max)`."""
    def clip_(self, min: TensorOrNumber | None = None, max: TensorOrNumber | None = None) -> Tensor:
        """The in-place form of `clamp`."""
    def clone(self, *, memory_format: memory_format | None = None) -> Tensor:
        """A contiguous copy, through which gradients flow."""
    def conj(self) -> Tensor:
        """The conjugate, which is a copy; a real tensor itself."""
    def conj_(self) -> Tensor:
        """The in-place form of `conj`."""
    def conj_physical(self) -> Tensor:
        """The conjugate, which is a copy; a real tensor itself."""
    def conj_physical_(self) -> Tensor:
        """The in-place form of `conj`."""
    def contiguous(self, memory_format: memory_format | None = None) -> Tensor:
        """The tensor itself if it is contiguous, or else a copy that is."""
    def copy_(self, src: Any, non_blocking: builtins.bool = False) -> Tensor:
        """Take the values of `src`, broadcast and converted."""
    def copysign(self, other: TensorOrNumber) -> Tensor:
        """The magnitude of `input` with the sign of `other`."""
    def copysign_(self, other: TensorOrNumber) -> Tensor:
        """The in-place form of `copysign`."""
    def corrcoef(self) -> Tensor:
        """Pearson's correlations of the rows."""
    def cos(self) -> Tensor:
        """`cos`, element by element."""
    def cos_(self) -> Tensor:
        """The in-place form of `cos`."""
    def cosh(self) -> Tensor:
        """`cosh`, element by element."""
    def cosh_(self) -> Tensor:
        """The in-place form of `cosh`."""
    def count_nonzero(self, dim: Dims = None) -> Tensor:
        """How many elements along `dim` are not zero."""
    def cov(self, *, correction: builtins.int = 1, fweights: Tensor | None = None, aweights: Tensor | None = None) -> Tensor:
        """The covariances of the rows. A column counts `fweights` times, and weighs `aweights`."""
    def cpu(self, *, memory_format: memory_format | None = None) -> Tensor:
        """`to("cpu")`"""
    def cross(self, other: Tensor, dim: builtins.int | None = None) -> Tensor:
        """The cross product of vectors along `dim`, by default the first dimension of size 3."""
    def cuda(self, device: DeviceLike = None, non_blocking: builtins.bool = False, *, memory_format: memory_format | None = None) -> Tensor:
        """`to("cuda")`"""
    def cummax(self, dim: builtins.int) -> Ranked:
        """`(values, indices)` of the running maximum along `dim`. Of equal values the last counts."""
    def cummin(self, dim: builtins.int) -> Ranked:
        """`(values, indices)` of the running minimum along `dim`. Of equal values the last counts."""
    def cumprod(self, dim: builtins.int, *, dtype: DTypeLike = None) -> Tensor:
        """The running product along `dim`."""
    def cumprod_(self, dim: builtins.int, *, dtype: DTypeLike = None) -> Tensor:
        """The in-place form of `cumprod`."""
    def cumsum(self, dim: builtins.int, *, dtype: DTypeLike = None) -> Tensor:
        """The running sum along `dim`."""
    def cumsum_(self, dim: builtins.int, *, dtype: DTypeLike = None) -> Tensor:
        """The in-place form of `cumsum`."""
    @property
    def data(self) -> Tensor:
        """The values, without history."""
    @data.setter
    def data(self, value: Tensor) -> None: ...
    def data_ptr(self) -> builtins.int:
        """The address of the first element."""
    def deg2rad(self) -> Tensor:
        """From degrees to radians."""
    def deg2rad_(self) -> Tensor:
        """The in-place form of `deg2rad`."""
    def det(self) -> Tensor:
        """`linalg.det`"""
    def detach(self) -> Tensor:
        """A tensor on the same memory, without history."""
    def detach_(self) -> Tensor:
        """Drop the history, in place."""
    def diag(self, diagonal: builtins.int = 0) -> Tensor:
        """The matrix with a vector on its diagonal, or a copy of the diagonal of a matrix."""
    def diag_embed(self, offset: builtins.int = 0, dim1: builtins.int = -2, dim2: builtins.int = -1) -> Tensor:
        """Square matrices, in `dim1` and `dim2`, with the last dimension on a diagonal."""
    def diagflat(self, offset: builtins.int = 0) -> Tensor:
        """The square matrix with all elements on its `offset`-th diagonal."""
    def diagonal(self, offset: builtins.int = 0, dim1: builtins.int = 0, dim2: builtins.int = 1) -> Tensor:
        """A view, as its last dimension, of the elements at `dim2 == dim1 + offset`."""
    def diagonal_scatter(self, src: Tensor, offset: builtins.int = 0, dim1: builtins.int = 0, dim2: builtins.int = 1) -> Tensor:
        """A copy that holds `src` on its `diagonal`."""
    def diff(self, n: builtins.int = 1, dim: builtins.int = -1, prepend: Tensor | None = None, append: Tensor | None = None) -> Tensor:
        """Each element minus the one before it along `dim`, `n` times over, after joining the ends."""
    def digamma(self) -> Tensor:
        """The derivative of `lgamma`."""
    def digamma_(self) -> Tensor:
        """The in-place form of `digamma`."""
    def dim(self) -> builtins.int:
        """The number of dimensions."""
    def dim_order(self) -> tuple[builtins.int, ...]:
        """The dimensions from the outermost in memory to the innermost."""
    def dist(self, other: Tensor, p: builtins.float = 2) -> Tensor:
        """The `p`-norm of `input - other`."""
    def div(self, other: TensorOrNumber, *, rounding_mode: str | None = None) -> Tensor:
        """`input / other`, which `rounding_mode` may round by "floor" or "trunc"."""
    def div_(self, other: TensorOrNumber, *, rounding_mode: str | None = None) -> Tensor:
        """The in-place form of `div`."""
    def divide(self, other: TensorOrNumber, *, rounding_mode: str | None = None) -> Tensor:
        """`input / other`, which `rounding_mode` may round by "floor" or "trunc"."""
    def divide_(self, other: TensorOrNumber, *, rounding_mode: str | None = None) -> Tensor:
        """The in-place form of `div`."""
    def dot(self, tensor: Tensor) -> Tensor:
        """`sum(input * other)` of two vectors."""
    def double(self, memory_format: memory_format | None = None) -> Tensor:
        """The tensor as float64."""
    def dsplit(self, indices_or_sections: builtins.int | Sequence[builtins.int]) -> tuple[Tensor, ...]:
        """`tensor_split` along dimension 2. Sections must be equal."""
    def element_size(self) -> builtins.int:
        """The bytes of one element."""
    def eq(self, other: TensorOrNumber) -> Tensor:
        """`eq`, element by element."""
    def eq_(self, other: TensorOrNumber) -> Tensor:
        """The in-place form of `eq`."""
    def equal(self, other: Tensor) -> builtins.bool:
        """Whether both have the same shape and the same values."""
    def erf(self) -> Tensor:
        """`erf`, element by element."""
    def erf_(self) -> Tensor:
        """The in-place form of `erf`."""
    def erfc(self) -> Tensor:
        """`1 - erf(x)`, which stays exact where that is tiny."""
    def erfc_(self) -> Tensor:
        """The in-place form of `erfc`."""
    def erfinv(self) -> Tensor:
        """The inverse of `erf`: infinite at -1 and 1, and NaN beyond."""
    def erfinv_(self) -> Tensor:
        """The in-place form of `erfinv`."""
    def exp(self) -> Tensor:
        """`exp`, element by element."""
    def exp2(self) -> Tensor:
        """`2 ** x`"""
    def exp2_(self) -> Tensor:
        """The in-place form of `exp2`."""
    def exp_(self) -> Tensor:
        """The in-place form of `exp`."""
    def expand(self, *sizes: Any, size: Sequence[builtins.int] | None = None) -> Tensor:
        """Repeat dimensions of size one, and add leading ones, without a copy. -1 keeps a size."""
    def expand_as(self, other: Tensor) -> Tensor:
        """`expand(other.shape)`"""
    def expm1(self) -> Tensor:
        """`expm1`, element by element."""
    def expm1_(self) -> Tensor:
        """The in-place form of `expm1`."""
    def exponential_(self, lambd: builtins.float = 1, *, generator: Generator | None = None) -> Tensor:
        """Fill with values of the density `lambd * exp(-lambd * x)`."""
    def fill_(self, value: Any) -> Tensor:
        """Set all elements to `value`."""
    def fill_diagonal_(self, fill_value: builtins.float, wrap: builtins.bool = False) -> Tensor:
        """Set the elements whose positions are all equal. `wrap` goes on down a tall matrix."""
    def fix(self) -> Tensor:
        """`trunc`, element by element."""
    def fix_(self) -> Tensor:
        """The in-place form of `trunc`."""
    def flatten(self, start_dim: builtins.int = 0, end_dim: builtins.int = -1) -> Tensor:
        """Join the dimensions from `start_dim` to `end_dim` into one."""
    def flip(self, *axes: Any, dims: Sequence[builtins.int] | None = None) -> Tensor:
        """A copy in reverse order along `dims`."""
    def fliplr(self) -> Tensor:
        """A copy with the columns in reverse order."""
    def flipud(self) -> Tensor:
        """A copy with the rows in reverse order."""
    def float(self, memory_format: memory_format | None = None) -> Tensor:
        """The tensor as float32."""
    def float_power(self, exponent: TensorOrNumber) -> Tensor:
        """`input ** exponent` in double precision."""
    def float_power_(self, exponent: TensorOrNumber) -> Tensor:
        """The in-place form of `float_power`."""
    def floor(self) -> Tensor:
        """`floor`, element by element."""
    def floor_(self) -> Tensor:
        """The in-place form of `floor`."""
    def floor_divide(self, other: TensorOrNumber) -> Tensor:
        """`floor(input / other)`"""
    def floor_divide_(self, other: TensorOrNumber) -> Tensor:
        """The in-place form of `floor_divide`."""
    def fmax(self, other: TensorOrNumber) -> Tensor:
        """`fmax`, element by element."""
    def fmax_(self, other: TensorOrNumber) -> Tensor:
        """The in-place form of `fmax`."""
    def fmin(self, other: TensorOrNumber) -> Tensor:
        """`fmin`, element by element."""
    def fmin_(self, other: TensorOrNumber) -> Tensor:
        """The in-place form of `fmin`."""
    def fmod(self, other: TensorOrNumber) -> Tensor:
        """What truncating division leaves: it has the sign of `input`."""
    def fmod_(self, other: TensorOrNumber) -> Tensor:
        """The in-place form of `fmod`."""
    def frac(self) -> Tensor:
        """`frac`, element by element."""
    def frac_(self) -> Tensor:
        """The in-place form of `frac`."""
    def frexp(self) -> Frexp:
        """`(mantissa, exponent)`, the inverse of `ldexp`. The mantissa's magnitude is in [0.5, 1)."""
    def gather(self, dim: builtins.int, index: Tensor, *, sparse_grad: builtins.bool = False) -> Tensor:
        """For `dim=0`, `out[i, j] = input[index[i, j], j]`. The gradient is always dense."""
    def gcd(self, other: Tensor) -> Tensor:
        """The greatest common divisor."""
    def gcd_(self, other: Tensor) -> Tensor:
        """The in-place form of `gcd`."""
    def ge(self, other: TensorOrNumber) -> Tensor:
        """`ge`, element by element."""
    def ge_(self, other: TensorOrNumber) -> Tensor:
        """The in-place form of `ge`."""
    def geometric_(self, p: builtins.float, *, generator: Generator | None = None) -> Tensor:
        """Fill with the number of trials, each of probability `p`, up to the first success."""
    def geqrf(self) -> Reflections:
        """LAPACK's form of `qr`: `R` with Householder vectors below it, and their scales."""
    def ger(self, vec2: Tensor) -> Tensor:
        """`out[i, j] = input[i] * vec2[j]`"""
    def get_device(self) -> builtins.int:
        """The number of its GPU, or -1."""
    def greater(self, other: TensorOrNumber) -> Tensor:
        """`gt`, element by element."""
    def greater_(self, other: TensorOrNumber) -> Tensor:
        """The in-place form of `gt`."""
    def greater_equal(self, other: TensorOrNumber) -> Tensor:
        """`ge`, element by element."""
    def greater_equal_(self, other: TensorOrNumber) -> Tensor:
        """The in-place form of `ge`."""
    def gt(self, other: TensorOrNumber) -> Tensor:
        """`gt`, element by element."""
    def gt_(self, other: TensorOrNumber) -> Tensor:
        """The in-place form of `gt`."""
    def half(self, memory_format: memory_format | None = None) -> Tensor:
        """The tensor as float16."""
    def heaviside(self, values: Tensor) -> Tensor:
        """Zero below zero, one above it, and `values` at it."""
    def heaviside_(self, values: Tensor) -> Tensor:
        """The in-place form of `heaviside`."""
    def histc(self, bins: builtins.int = 100, min: builtins.float = 0, max: builtins.float = 0) -> Tensor:
        """The counts in equal bins from `min` to `max`; if those are equal, over all values."""
    def histogram(self, bins: builtins.int | Tensor = 100, *, range: Sequence[builtins.float] | None = None, weight: Tensor | None = None, density: builtins.bool = False) -> Histogram:
        """`(hist, bin_edges)`. `bins` is their number or their edges; the last holds its right edge."""
    def hsplit(self, indices_or_sections: builtins.int | Sequence[builtins.int]) -> tuple[Tensor, ...]:
        """`tensor_split` along dimension 1, or along a vector. Sections must be equal."""
    def hypot(self, other: TensorOrNumber) -> Tensor:
        """`hypot`, element by element."""
    def hypot_(self, other: TensorOrNumber) -> Tensor:
        """The in-place form of `hypot`."""
    def i0(self) -> Tensor:
        """The modified Bessel function of the first kind and order zero."""
    def i0_(self) -> Tensor:
        """The in-place form of `i0`."""
    def igamma(self, other: Tensor) -> Tensor:
        """The regularised lower incomplete gamma function of the shape `input`, up to `other`."""
    def igamma_(self, other: Tensor) -> Tensor:
        """The in-place form of `igamma`."""
    def igammac(self, other: Tensor) -> Tensor:
        """`1 - igamma(input, other)`, which stays exact where that is tiny."""
    def igammac_(self, other: Tensor) -> Tensor:
        """The in-place form of `igammac`."""
    @property
    def imag(self) -> Tensor:
        """A view of the imaginary parts."""
    @imag.setter
    def imag(self, value: Tensor) -> None: ...
    def index_add(self, dim: builtins.int, index: Tensor, source: Tensor, *, alpha: builtins.float = 1) -> Tensor:
        """A copy of `input` in which, for `dim=0`, `out[index[i]] += alpha * source[i]`."""
    def index_add_(self, dim: builtins.int, index: Tensor, source: Tensor, *, alpha: builtins.float = 1) -> Tensor:
        """The in-place form of `index_add`."""
    def index_copy(self, dim: builtins.int, index: Tensor, source: Tensor) -> Tensor:
        """A copy of `input` in which, for `dim=0`, `out[index[i]] = source[i]`."""
    def index_copy_(self, dim: builtins.int, index: Tensor, source: Tensor) -> Tensor:
        """The in-place form of `index_copy`."""
    def index_fill(self, dim: builtins.int, index: Tensor, value: TensorOrNumber) -> Tensor:
        """A copy in which, for `dim=0`, `out[index[i]] = value`."""
    def index_fill_(self, dim: builtins.int, index: Tensor, value: TensorOrNumber) -> Tensor:
        """The in-place form of `index_fill`."""
    def index_put(self, indices: Sequence[Tensor | None], values: Tensor, accumulate: builtins.bool = False) -> Tensor:
        """A copy with `out[indices] = values`. With `accumulate` they are added, repeats too."""
    def index_put_(self, indices: Sequence[Tensor | None], values: Tensor, accumulate: builtins.bool = False) -> Tensor:
        """The in-place form of `index_put`."""
    def index_reduce(self, dim: builtins.int, index: Tensor, source: Tensor, reduce: str, *, include_self: builtins.bool = True) -> Tensor:
        """As `scatter_reduce`, for whole slices: for `dim=0`, `out[index[i]]` takes in `source[i]`."""
    def index_reduce_(self, dim: builtins.int, index: Tensor, source: Tensor, reduce: str, *, include_self: builtins.bool = True) -> Tensor:
        """The in-place form of `index_reduce`."""
    def index_select(self, dim: builtins.int, index: Tensor) -> Tensor:
        """For `dim=0`, `out[i] = input[index[i]]`."""
    def inner(self, other: Tensor) -> Tensor:
        """Multiply, and sum over the last dimension of both."""
    def int(self, memory_format: memory_format | None = None) -> Tensor:
        """The tensor as int32."""
    def inverse(self) -> Tensor:
        """`linalg.inv`"""
    def is_complex(self) -> builtins.bool:
        """Whether the dtype is complex."""
    def is_conj(self) -> builtins.bool:
        """False, since no tensor is conjugated or negated lazily."""
    def is_contiguous(self, memory_format: memory_format | None = None) -> builtins.bool:
        """Whether the elements lie in memory row by row, or in `memory_format`, without gaps."""
    @property
    def is_cpu(self) -> builtins.bool:
        """Whether it lies on the CPU."""
    @property
    def is_cuda(self) -> builtins.bool:
        """Whether it lies on a GPU."""
    def is_floating_point(self) -> builtins.bool:
        """Whether the dtype is a float."""
    def is_inference(self) -> builtins.bool:
        """False: Treadle has no such tensors."""
    is_meta: builtins.bool
    is_mps: builtins.bool
    def is_neg(self) -> builtins.bool:
        """False, since no tensor is conjugated or negated lazily."""
    is_nested: builtins.bool
    def is_nonzero(self) -> builtins.bool:
        """Whether the only element is not zero."""
    def is_pinned(self) -> builtins.bool:
        """False: Treadle has no such tensors."""
    is_quantized: builtins.bool
    def is_same_size(self, other: Tensor) -> builtins.bool:
        """Whether both have one shape."""
    def is_shared(self) -> builtins.bool:
        """False: Treadle has no such tensors."""
    def is_signed(self) -> builtins.bool:
        """Whether the dtype has negative numbers."""
    is_sparse: builtins.bool
    is_sparse_csr: builtins.bool
    is_xla: builtins.bool
    is_xpu: builtins.bool
    def isclose(self, other: Tensor, rtol: builtins.float = 1e-05, atol: builtins.float = 1e-08, equal_nan: builtins.bool = False) -> Tensor:
        """Whether `|input - other| <= atol + rtol * |other|`."""
    def isfinite(self) -> Tensor:
        """`isfinite`, element by element."""
    def isfinite_(self) -> Tensor:
        """The in-place form of `isfinite`."""
    def isinf(self) -> Tensor:
        """`isinf`, element by element."""
    def isinf_(self) -> Tensor:
        """The in-place form of `isinf`."""
    def isnan(self) -> Tensor:
        """`isnan`, element by element."""
    def isnan_(self) -> Tensor:
        """The in-place form of `isnan`."""
    def isneginf(self) -> Tensor:
        """Whether each element is minus infinity."""
    def isposinf(self) -> Tensor:
        """Whether each element is infinity."""
    def isreal(self) -> Tensor:
        """Whether the imaginary part of each element is zero."""
    def istft(self, n_fft: builtins.int, hop_length: builtins.int | None = None, win_length: builtins.int | None = None, window: Tensor | None = None, center: builtins.bool = True, normalized: builtins.bool = False, onesided: builtins.bool | None = None, length: builtins.int | None = None, return_complex: builtins.bool = False) -> Tensor:
        """The inverse of `stft` with the same arguments, cut or padded to `length` if that is given."""
    def item(self) -> Scalar:
        """The only element, as a Python number."""
    @property
    def itemsize(self) -> builtins.int:
        """The bytes of one element."""
    def kron(self, other: Tensor) -> Tensor:
        """The Kronecker product: a block `input[i, j] * other` for each element of `input`."""
    def kthvalue(self, k: builtins.int, dim: builtins.int = -1, keepdim: builtins.bool = False) -> Ranked:
        """`(values, indices)` of the `k`-th smallest along `dim`, counted from one."""
    layout: layout
    def lcm(self, other: Tensor) -> Tensor:
        """The least common multiple."""
    def lcm_(self, other: Tensor) -> Tensor:
        """The in-place form of `lcm`."""
    def ldexp(self, other: Tensor) -> Tensor:
        """`input * 2 ** other`"""
    def ldexp_(self, other: Tensor) -> Tensor:
        """The in-place form of `ldexp`."""
    def le(self, other: TensorOrNumber) -> Tensor:
        """`le`, element by element."""
    def le_(self, other: TensorOrNumber) -> Tensor:
        """The in-place form of `le`."""
    def lerp(self, end: Tensor, weight: TensorOrNumber) -> Tensor:
        """`input + weight * (end - input)`, exact at both ends."""
    def lerp_(self, end: Tensor, weight: TensorOrNumber) -> Tensor:
        """The in-place form of `lerp`."""
    def less(self, other: TensorOrNumber) -> Tensor:
        """`lt`, element by element."""
    def less_(self, other: TensorOrNumber) -> Tensor:
        """The in-place form of `lt`."""
    def less_equal(self, other: TensorOrNumber) -> Tensor:
        """`le`, element by element."""
    def less_equal_(self, other: TensorOrNumber) -> Tensor:
        """The in-place form of `le`."""
    def lgamma(self) -> Tensor:
        """`lgamma`, element by element."""
    def lgamma_(self) -> Tensor:
        """The in-place form of `lgamma`."""
    def log(self) -> Tensor:
        """`log`, element by element."""
    def log10(self) -> Tensor:
        """`log10`, element by element."""
    def log10_(self) -> Tensor:
        """The in-place form of `log10`."""
    def log1p(self) -> Tensor:
        """`log1p`, element by element."""
    def log1p_(self) -> Tensor:
        """The in-place form of `log1p`."""
    def log2(self) -> Tensor:
        """`log2`, element by element."""
    def log2_(self) -> Tensor:
        """The in-place form of `log2`."""
    def log_(self) -> Tensor:
        """The in-place form of `log`."""
    def log_normal_(self, mean: builtins.float = 1, std: builtins.float = 2, *, generator: Generator | None = None) -> Tensor:
        """Fill with values whose logarithms are drawn from N(mean, std^2)."""
    def log_softmax(self, dim: builtins.int, dtype: DTypeLike = None) -> Tensor:
        """`x - logsumexp(x)` along `dim`."""
    def logaddexp(self, other: TensorOrNumber) -> Tensor:
        """`logaddexp`, element by element."""
    def logaddexp2(self, other: Tensor) -> Tensor:
        """`log2(2 ** input + 2 ** other)`"""
    def logaddexp_(self, other: TensorOrNumber) -> Tensor:
        """The in-place form of `logaddexp`."""
    def logcumsumexp(self, dim: builtins.int) -> Tensor:
        """`log(cumsum(exp(x)))` along `dim`, without overflow."""
    def logdet(self) -> Tensor:
        """The logarithm of the determinant: NaN if that is real and negative."""
    def logical_and(self, other: TensorOrNumber) -> Tensor:
        """`logical_and`, element by element."""
    def logical_and_(self, other: TensorOrNumber) -> Tensor:
        """The in-place form of `logical_and`."""
    def logical_not(self) -> Tensor:
        """Whether each element is zero."""
    def logical_not_(self) -> Tensor:
        """The in-place form of `logical_not`."""
    def logical_or(self, other: TensorOrNumber) -> Tensor:
        """`logical_or`, element by element."""
    def logical_or_(self, other: TensorOrNumber) -> Tensor:
        """The in-place form of `logical_or`."""
    def logical_xor(self, other: TensorOrNumber) -> Tensor:
        """`logical_xor`, element by element."""
    def logical_xor_(self, other: TensorOrNumber) -> Tensor:
        """The in-place form of `logical_xor`."""
    def logit(self, eps: builtins.float | None = None) -> Tensor:
        """`log(x / (1 - x))`, the inverse of `sigmoid`, of `x` clamped to `[eps, 1 - eps]`."""
    def logit_(self, eps: builtins.float | None = None) -> Tensor:
        """The in-place form of `logit`."""
    def logsumexp(self, dim: Dims, keepdim: builtins.bool = False) -> Tensor:
        """`log(sum(exp(x)))`."""
    def long(self, memory_format: memory_format | None = None) -> Tensor:
        """The tensor as int64."""
    def lt(self, other: TensorOrNumber) -> Tensor:
        """`lt`, element by element."""
    def lt_(self, other: TensorOrNumber) -> Tensor:
        """The in-place form of `lt`."""
    def lu(self, pivot: builtins.bool = True, get_infos: builtins.bool = False) -> tuple[Tensor, ...]:
        """`linalg.lu_factor_ex`, without its last result unless `get_infos`."""
    def lu_solve(self, LU_data: Tensor, LU_pivots: Tensor) -> Tensor:
        """`linalg.lu_solve(LU_data, LU_pivots, input)`"""
    @property
    def mH(self) -> Tensor:
        """The conjugate, with the last two dimensions swapped."""
    @property
    def mT(self) -> Tensor:
        """A view with the last two dimensions swapped."""
    def masked_fill(self, mask: Tensor, value: TensorOrNumber) -> Tensor:
        """A copy with `value` where `mask` is true."""
    def masked_fill_(self, mask: Tensor, value: TensorOrNumber) -> Tensor:
        """The in-place form of `masked_fill`."""
    def masked_scatter(self, mask: Tensor, source: Tensor) -> Tensor:
        """A copy that holds the elements of `source`, one after another, where `mask` is true."""
    def masked_scatter_(self, mask: Tensor, source: Tensor) -> Tensor:
        """The in-place form of `masked_scatter`."""
    def masked_select(self, mask: Tensor) -> Tensor:
        """The elements of `input` where `mask`, which broadcasts against it, is true."""
    def matmul(self, other: Tensor) -> Tensor:
        """`[..., m, k] @ [..., k, n] -> [..., m, n]`. Batches broadcast; a vector has no `m` or `n`."""
    def matrix_exp(self) -> Tensor:
        """`linalg.matrix_exp`"""
    def matrix_power(self, n: builtins.int) -> Tensor:
        """`linalg.matrix_power`"""
    @overload
    def max(self, dim: builtins.int, keepdim: builtins.bool = False) -> Ranked:
        """The largest value; with `dim`, `(values, indices)`; with another tensor, `maximum`.

        Along `dim` the first of equal values is chosen, and gets the whole gradient."""
    @overload
    def max(self, other: Tensor = ..., /) -> Tensor:
        """The largest value; with `dim`, `(values, indices)`; with another tensor, `maximum`.

        Along `dim` the first of equal values is chosen, and gets the whole gradient."""
    @overload
    def max(self, *, other: Tensor) -> Tensor:
        """The largest value; with `dim`, `(values, indices)`; with another tensor, `maximum`.

        Along `dim` the first of equal values is chosen, and gets the whole gradient."""
    def maximum(self, other: TensorOrNumber) -> Tensor:
        """`maximum`, element by element."""
    def maximum_(self, other: TensorOrNumber) -> Tensor:
        """The in-place form of `maximum`."""
    def mean(self, dim: Dims = None, keepdim: builtins.bool = False, *, dtype: DTypeLike = None) -> Tensor:
        """The mean along `dim`, or of all elements."""
    @overload
    def median(self, dim: None = None) -> Tensor:
        """The lower of the middle values, or NaN if there is one; with `dim`, `(values, indices)`.

        Without `dim`, equal values share the gradient."""
    @overload
    def median(self, dim: builtins.int, keepdim: builtins.bool = False) -> Ranked:
        """The lower of the middle values, or NaN if there is one; with `dim`, `(values, indices)`.

        Without `dim`, equal values share the gradient."""
    @overload
    def min(self, dim: builtins.int, keepdim: builtins.bool = False) -> Ranked:
        """The smallest value; with `dim`, `(values, indices)`; with another tensor, `minimum`."""
    @overload
    def min(self, other: Tensor = ..., /) -> Tensor:
        """The smallest value; with `dim`, `(values, indices)`; with another tensor, `minimum`."""
    @overload
    def min(self, *, other: Tensor) -> Tensor:
        """The smallest value; with `dim`, `(values, indices)`; with another tensor, `minimum`."""
    def minimum(self, other: TensorOrNumber) -> Tensor:
        """`minimum`, element by element."""
    def minimum_(self, other: TensorOrNumber) -> Tensor:
        """The in-place form of `minimum`."""
    def mm(self, mat2: Tensor) -> Tensor:
        """The product of matrices (n, k) and (k, m)."""
    def mode(self, dim: builtins.int = -1, keepdim: builtins.bool = False) -> Ranked:
        """`(values, indices)`: the smallest of the most frequent values, and its last position."""
    def moveaxis(self, source: builtins.int | Sequence[builtins.int], destination: builtins.int | Sequence[builtins.int]) -> Tensor:
        """A view with the dimensions `source` at `destination`."""
    def movedim(self, source: builtins.int | Sequence[builtins.int], destination: builtins.int | Sequence[builtins.int]) -> Tensor:
        """A view with the dimensions `source` at `destination`."""
    def msort(self) -> Tensor:
        """The values sorted along the first dimension."""
    def mul(self, other: TensorOrNumber) -> Tensor:
        """`mul`, element by element."""
    def mul_(self, other: TensorOrNumber) -> Tensor:
        """The in-place form of `mul`."""
    def multinomial(self, num_samples: builtins.int, replacement: builtins.bool = False, *, generator: Generator | None = None) -> Tensor:
        """`[..., categories] -> [..., num_samples]`: positions, drawn in proportion to the weights."""
    def multiply(self, other: TensorOrNumber) -> Tensor:
        """`mul`, element by element."""
    def multiply_(self, other: TensorOrNumber) -> Tensor:
        """The in-place form of `mul`."""
    def mv(self, vec: Tensor) -> Tensor:
        """The product of a matrix (n, k) and a vector (k,)."""
    def mvlgamma(self, p: builtins.int) -> Tensor:
        """The logarithm of the gamma function of `p` dimensions."""
    def mvlgamma_(self, p: builtins.int) -> Tensor:
        """The in-place form of `mvlgamma`."""
    @property
    def name(self) -> str | None:
        """Its name in a static program."""
    @name.setter
    def name(self, value: str | None) -> None: ...
    def nan_to_num(self, nan: builtins.float | None = 0.0, posinf: builtins.float | None = None, neginf: builtins.float | None = None) -> Tensor:
        """Replace NaN and the infinities, the latter by default with the dtype's finite limits."""
    def nan_to_num_(self, nan: builtins.float | None = 0.0, posinf: builtins.float | None = None, neginf: builtins.float | None = None) -> Tensor:
        """The in-place form of `nan_to_num`."""
    def nanmean(self, dim: Dims = None, keepdim: builtins.bool = False, *, dtype: DTypeLike = None) -> Tensor:
        """The mean of the elements that are not NaN."""
    @overload
    def nanmedian(self, dim: None = None) -> Tensor:
        """`median` of the elements that are not NaN."""
    @overload
    def nanmedian(self, dim: builtins.int, keepdim: builtins.bool = False) -> Ranked:
        """`median` of the elements that are not NaN."""
    def nanquantile(self, q: builtins.float | Tensor, dim: builtins.int | None = None, keepdim: builtins.bool = False, *, interpolation: str = 'linear') -> Tensor:
        """`quantile` of the elements that are not NaN."""
    def nansum(self, dim: Dims = None, keepdim: builtins.bool = False, *, dtype: DTypeLike = None) -> Tensor:
        """`sum`, in which NaN counts as zero."""
    def narrow(self, dim: builtins.int, start: builtins.int, length: builtins.int) -> Tensor:
        """A view of `length` elements from `start` along `dim`."""
    def narrow_copy(self, *args: Any, **kwargs: Any) -> Any:
        """A contiguous copy of what `narrow` gives."""
    @property
    def nbytes(self) -> builtins.int:
        """The size of its elements."""
    @property
    def ndim(self) -> builtins.int:
        """The number of dimensions."""
    def ndimension(self) -> builtins.int:
        """The number of dimensions."""
    def ne(self, other: TensorOrNumber) -> Tensor:
        """`ne`, element by element."""
    def ne_(self, other: TensorOrNumber) -> Tensor:
        """The in-place form of `ne`."""
    def neg(self) -> Tensor:
        """`neg`, element by element."""
    def neg_(self) -> Tensor:
        """The in-place form of `neg`."""
    def negative(self) -> Tensor:
        """`neg`, element by element."""
    def negative_(self) -> Tensor:
        """The in-place form of `neg`."""
    def nelement(self) -> builtins.int:
        """The number of elements."""
    def new(self, *args: Any) -> Tensor:
        """A new tensor with this dtype and device, from sizes or from data."""
    def new_empty(self, *sizes: Any, size: Sequence[builtins.int] | None = None, dtype: DTypeLike = None, device: DeviceLike = None, requires_grad: builtins.bool = False, pin_memory: builtins.bool = False) -> Tensor:
        """`empty`, by default with this dtype and device."""
    def new_empty_strided(self, size: Sequence[builtins.int], stride: Sequence[builtins.int], *, dtype: DTypeLike = None, device: DeviceLike = None, requires_grad: builtins.bool = False) -> Tensor:
        """`empty_strided`, by default with this dtype and device."""
    def new_full(self, size: Sequence[builtins.int], fill_value: Any, *, dtype: DTypeLike = None, device: DeviceLike = None, requires_grad: builtins.bool = False) -> Tensor:
        """`full`, by default with this dtype and device."""
    def new_ones(self, *sizes: Any, size: Sequence[builtins.int] | None = None, dtype: DTypeLike = None, device: DeviceLike = None, requires_grad: builtins.bool = False, pin_memory: builtins.bool = False) -> Tensor:
        """`ones`, by default with this dtype and device."""
    def new_tensor(self, data: Any, *, dtype: DTypeLike = None, device: DeviceLike = None, requires_grad: builtins.bool = False) -> Tensor:
        """`tensor`, by default with this dtype and device."""
    def new_zeros(self, *sizes: Any, size: Sequence[builtins.int] | None = None, dtype: DTypeLike = None, device: DeviceLike = None, requires_grad: builtins.bool = False, pin_memory: builtins.bool = False) -> Tensor:
        """`zeros`, by default with this dtype and device."""
    def nextafter(self, other: Tensor) -> Tensor:
        """The float next to `input` in the direction of `other`."""
    def nextafter_(self, other: Tensor) -> Tensor:
        """The in-place form of `nextafter`."""
    @overload
    def nonzero(self, *, as_tuple: Literal[False] = False) -> Tensor:
        """`[count, ndim]`, the positions of the elements that are not zero; or a tuple of columns."""
    @overload
    def nonzero(self, *, as_tuple: Literal[True]) -> tuple[Tensor, ...]:
        """`[count, ndim]`, the positions of the elements that are not zero; or a tuple of columns."""
    def nonzero_static(self, *, size: builtins.int, fill_value: builtins.int = -1) -> Tensor:
        """The first `size` rows of `nonzero`, and rows of `fill_value` if there are fewer."""
    def norm(self, p: builtins.float | str | None = 'fro', dim: Dims = None, keepdim: builtins.bool = False, dtype: DTypeLike = None) -> Tensor:
        """`sum(|x| ** p) ** (1 / p)`. Its gradient at zero is zero. "nuc" sums singular values."""
    def normal_(self, mean: builtins.float = 0, std: builtins.float = 1, *, generator: Generator | None = None) -> Tensor:
        """Fill with draws from N(mean, std^2)."""
    def not_equal(self, other: TensorOrNumber) -> Tensor:
        """`ne`, element by element."""
    def not_equal_(self, other: TensorOrNumber) -> Tensor:
        """The in-place form of `ne`."""
    def numel(self) -> builtins.int:
        """The number of elements."""
    def numpy(self, *, force: builtins.bool = False) -> ndarray[Any, Any]:
        """An array on the same memory. `force` detaches the tensor and moves it to the CPU first."""
    def orgqr(self, input2: Tensor) -> Tensor:
        """`linalg.householder_product`"""
    def ormqr(self, input2: Tensor, input3: Tensor, left: builtins.bool = True, transpose: builtins.bool = False) -> Tensor:
        """`Q @ input3`, or `input3 @ Q`, where `geqrf` gave the others. `transpose` takes `Q.mH`."""
    def outer(self, vec2: Tensor) -> Tensor:
        """`out[i, j] = input[i] * vec2[j]`"""
    def permute(self, *order: Any, dims: Sequence[builtins.int] | None = None) -> Tensor:
        """A view with the dimensions in this order."""
    def pin_memory(self) -> Tensor:
        """A speed hint, without effect."""
    def pinverse(self, rcond: builtins.float = 1e-15) -> Tensor:
        """`linalg.pinv`"""
    def polygamma(self, n: builtins.int) -> Tensor:
        """The derivative of `digamma` of order `n`."""
    def polygamma_(self, n: builtins.int) -> Tensor:
        """The in-place form of `polygamma`."""
    def positive(self) -> Tensor:
        """The tensor itself."""
    def pow(self, exponent: TensorOrNumber) -> Tensor:
        """`input ** exponent`"""
    def pow_(self, exponent: TensorOrNumber) -> Tensor:
        """The in-place form of `pow`."""
    def prod(self, dim: Dims = None, keepdim: builtins.bool = False, *, dtype: DTypeLike = None) -> Tensor:
        """The product along `dim`, or of all elements."""
    def put(self, index: Tensor, source: Tensor, accumulate: builtins.bool = False) -> Tensor:
        """A copy with `source` set, or added, at the positions `index` of the flattened tensor."""
    def put_(self, index: Tensor, source: Tensor, accumulate: builtins.bool = False) -> Tensor:
        """The in-place form of `put`."""
    def qr(self, some: builtins.bool = True) -> QR:
        """`linalg.qr`, reduced if `some`."""
    def quantile(self, q: builtins.float | Tensor, dim: builtins.int | None = None, keepdim: builtins.bool = False, *, interpolation: str = 'linear') -> Tensor:
        """The values at the fractions `q` of the sorted `dim`. A vector `q` adds a first dimension.

        Args:
            interpolation: "linear", "lower", "higher", "midpoint" or "nearest"."""
    def rad2deg(self) -> Tensor:
        """From radians to degrees."""
    def rad2deg_(self) -> Tensor:
        """The in-place form of `rad2deg`."""
    def random_(self, low: builtins.int | None = None, to: builtins.int | None = None, *, generator: Generator | None = None) -> Tensor:
        """Fill with integers: `random_(to)`, `random_(low, to)`, or from zero to the limit."""
    def ravel(self) -> Tensor:
        """All elements in one dimension."""
    @property
    def real(self) -> Tensor:
        """A view of the real parts; a real tensor itself."""
    @real.setter
    def real(self, value: Tensor) -> None: ...
    def reciprocal(self) -> Tensor:
        """`reciprocal`, element by element."""
    def reciprocal_(self) -> Tensor:
        """The in-place form of `reciprocal`."""
    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
        """Call `hook` with this tensor's gradient in each backward pass. It may return another."""
    def register_post_accumulate_grad_hook(self, hook: Callable[[Tensor], None]) -> RemovableHandle:
        """Call `hook` with this leaf each time that `backward` has added to its `.grad`."""
    def relu(self) -> Tensor:
        """`relu`, element by element."""
    def relu_(self) -> Tensor:
        """The in-place form of `relu`."""
    def remainder(self, other: TensorOrNumber) -> Tensor:
        """What flooring division leaves: it has the sign of `other`."""
    def remainder_(self, other: TensorOrNumber) -> Tensor:
        """The in-place form of `remainder`."""
    def renorm(self, p: builtins.float, dim: builtins.int, maxnorm: builtins.float) -> Tensor:
        """Scale down each slice along `dim` whose `p`-norm exceeds `maxnorm`."""
    def renorm_(self, p: builtins.float, dim: builtins.int, maxnorm: builtins.float) -> Tensor:
        """The in-place form of `renorm`."""
    def repeat(self, *times: Any, repeats: Sequence[builtins.int] | None = None) -> Tensor:
        """Copies of the whole tensor, so many along each dimension."""
    def repeat_interleave(self, repeats: Any = None, dim: builtins.int | None = None, *, output_size: builtins.int | None = None) -> Tensor:
        """Repeat each element along `dim`, by default of the flattened tensor, `repeats` times.

        `repeats` is an int, or a tensor with a count for each element. The total of those is the size
        of the result, which a trace has to count unless it is given as `output_size`. Given only
        counts, it repeats `0, 1, ...`."""
    def requires_grad_(self, requires_grad: builtins.bool = True) -> Tensor:
        """Set `requires_grad`, and return the tensor."""
    def reshape(self, *sizes: Any, shape: Sequence[builtins.int] | None = None) -> Tensor:
        """A view if strides can express it, or else a copy. One size may be -1."""
    def reshape_as(self, other: Tensor) -> Tensor:
        """`reshape(other.shape)`"""
    def resize_(self, *sizes: Any) -> Tensor:
        """Take this shape, contiguous from its first element on. Memory that is added is unset."""
    def resize_as_(self, other: Tensor) -> Tensor:
        """`input.resize_(other.shape)`"""
    def resolve_conj(self) -> Tensor:
        """The tensor itself, since none is conjugated or negated lazily."""
    def resolve_neg(self) -> Tensor:
        """The tensor itself, since none is conjugated or negated lazily."""
    def retain_grad(self) -> None:
        """Have `backward` fill in `.grad` of this tensor, as it does for leaves."""
    @property
    def retains_grad(self) -> builtins.bool:
        """Whether `retain_grad` took effect on it."""
    def roll(self, shifts: builtins.int | Sequence[builtins.int], dims: Any = None) -> Tensor:
        """Move elements up by `shifts`, around the ends. Without `dims`, in the flattened tensor."""
    def rot90(self, k: builtins.int = 1, dims: Sequence[builtins.int] = ...) -> Tensor:
        """A copy after `k` quarter turns from the first of `dims` towards the second."""
    def round(self, *, decimals: builtins.int = 0) -> Tensor:
        """The nearest value with `decimals` places. Halves go to the even one."""
    def round_(self, *, decimals: builtins.int = 0) -> Tensor:
        """The in-place form of `round`."""
    def rsqrt(self) -> Tensor:
        """`rsqrt`, element by element."""
    def rsqrt_(self) -> Tensor:
        """The in-place form of `rsqrt`."""
    def scatter(self, dim: builtins.int, index: Tensor, src: Any = None, *, value: Any = None, reduce: str | None = None) -> Tensor:
        """A copy in which, for `dim=0`, `out[index[i, j], j] = src[i, j]`; or "add", or "multiply"."""
    def scatter_(self, dim: builtins.int, index: Tensor, src: Any = None, *, value: Any = None, reduce: str | None = None) -> Tensor:
        """The in-place form of `scatter`."""
    def scatter_add(self, dim: builtins.int, index: Tensor, src: Tensor) -> Tensor:
        """A copy of `input` in which, for `dim=0`, `out[index[i, j], j] += src[i, j]`."""
    def scatter_add_(self, dim: builtins.int, index: Tensor, src: Tensor) -> Tensor:
        """The in-place form of `scatter_add`."""
    def scatter_reduce(self, dim: builtins.int, index: Tensor, src: Tensor, reduce: str, *, include_self: builtins.bool = True) -> Tensor:
        """A copy in which, for `dim=0`, `out[index[i, j], j]` takes in `src[i, j]`.

        Args:
            reduce: "sum", "prod", "mean", "amax" or "amin". Ties share the gradient evenly.
            include_self: whether the old value counts, at the places that the index reaches."""
    def scatter_reduce_(self, dim: builtins.int, index: Tensor, src: Tensor, reduce: str, *, include_self: builtins.bool = True) -> Tensor:
        """The in-place form of `scatter_reduce`."""
    def select(self, dim: builtins.int, index: builtins.int) -> Tensor:
        """A view of position `index` along `dim`, without that dimension."""
    def select_scatter(self, src: Tensor, dim: builtins.int, index: builtins.int) -> Tensor:
        """A copy that holds `src` at position `index` along `dim`."""
    def sgn(self) -> Tensor:
        """`z / abs(z)`, and zero at zero. Of real numbers, `sign`."""
    def sgn_(self) -> Tensor:
        """The in-place form of `sgn`."""
    def short(self, memory_format: memory_format | None = None) -> Tensor:
        """The tensor as int16."""
    def sigmoid(self) -> Tensor:
        """`sigmoid`, element by element."""
    def sigmoid_(self) -> Tensor:
        """The in-place form of `sigmoid`."""
    def sign(self) -> Tensor:
        """-1, 0 or 1 for each element."""
    def sign_(self) -> Tensor:
        """The in-place form of `sign`."""
    def signbit(self) -> Tensor:
        """Whether each element is negative, or minus zero. NaN counts as positive."""
    def sin(self) -> Tensor:
        """`sin`, element by element."""
    def sin_(self) -> Tensor:
        """The in-place form of `sin`."""
    def sinc(self) -> Tensor:
        """`sin(pi * x) / (pi * x)`, and one at zero."""
    def sinc_(self) -> Tensor:
        """The in-place form of `sinc`."""
    def sinh(self) -> Tensor:
        """`sinh`, element by element."""
    def sinh_(self) -> Tensor:
        """The in-place form of `sinh`."""
    @overload
    def size(self, dim: None = None) -> Size:
        """The shape, or the size of `dim`."""
    @overload
    def size(self, dim: builtins.int) -> builtins.int:
        """The shape, or the size of `dim`."""
    def slice_scatter(self, src: Tensor, dim: builtins.int = 0, start: builtins.int | None = None, end: builtins.int | None = None, step: builtins.int = 1) -> Tensor:
        """A copy that holds `src` at `start:end:step` along `dim`."""
    def slogdet(self) -> LogDeterminant:
        """`linalg.slogdet`"""
    def softmax(self, dim: builtins.int, dtype: DTypeLike = None) -> Tensor:
        """`exp(x) / sum(exp(x))` along `dim`."""
    def sort(self, dim: builtins.int = -1, descending: builtins.bool = False, *, stable: builtins.bool = True) -> Ranked:
        """`(values, indices)`, sorted along `dim` as `argsort` does."""
    def split(self, split_size: Any, dim: builtins.int = 0) -> tuple[Tensor, ...]:
        """Views of consecutive parts along `dim`, of one size or of the given sizes."""
    def split_with_sizes(self, split_sizes: Sequence[builtins.int], dim: builtins.int = 0) -> tuple[Tensor, ...]:
        """Views of consecutive parts along `dim`, of the given sizes."""
    def sqrt(self) -> Tensor:
        """`sqrt`, element by element."""
    def sqrt_(self) -> Tensor:
        """The in-place form of `sqrt`."""
    def square(self) -> Tensor:
        """`square`, element by element."""
    def square_(self) -> Tensor:
        """The in-place form of `square`."""
    def squeeze(self, dim: Dims = None, *more: builtins.int) -> Tensor:
        """Drop those of the dimensions `dim`, by default of all, that have size one."""
    def squeeze_(self, dim: Dims = None, *more: builtins.int) -> Tensor:
        """The in-place form of `squeeze`."""
    def std(self, dim: Dims = None, unbiased: builtins.bool | None = None, keepdim: builtins.bool = False, *, correction: builtins.float | None = None) -> Tensor:
        """The square root of `var`."""
    def stft(self, n_fft: builtins.int, hop_length: builtins.int | None = None, win_length: builtins.int | None = None, window: Tensor | None = None, center: builtins.bool = True, pad_mode: str = 'reflect', normalized: builtins.bool = False, onesided: builtins.bool | None = None, return_complex: builtins.bool | None = None, align_to_window: builtins.bool | None = None) -> Tensor:
        """The spectra `[B, frequencies, frames]` of windowed frames of a signal `[B, L]` or `[L]`.

        With `center`, the signal is padded so that frame `t` is centred on `t * hop_length`. A real
        signal has only the frequencies of `rfft`, unless `onesided` is false. If `return_complex` is
        false, the result is its `view_as_real`."""
    @property
    def stop_gradient(self) -> builtins.bool:
        """`not requires_grad`."""
    @stop_gradient.setter
    def stop_gradient(self, value: builtins.bool) -> None: ...
    def storage_offset(self) -> builtins.int:
        """How many elements of its memory lie before its first."""
    def stride(self, dim: builtins.int | None = None) -> Any:
        """How many elements apart the neighbours along each dimension are."""
    def sub(self, other: TensorOrNumber, *, alpha: TensorOrNumber = 1) -> Tensor:
        """`input - alpha * other`."""
    def sub_(self, other: TensorOrNumber, *, alpha: TensorOrNumber = 1) -> Tensor:
        """The in-place form of `sub`."""
    def subtract(self, other: TensorOrNumber, *, alpha: TensorOrNumber = 1) -> Tensor:
        """`input - alpha * other`."""
    def subtract_(self, other: TensorOrNumber, *, alpha: TensorOrNumber = 1) -> Tensor:
        """The in-place form of `sub`."""
    def sum(self, dim: Dims = None, keepdim: builtins.bool = False, *, dtype: DTypeLike = None) -> Tensor:
        """The sum along `dim`, or of all elements."""
    def sum_to_size(self, *size: Any) -> Tensor:
        """Undo broadcasting: add up the copies that stretching `size` to this shape would make."""
    def svd(self, some: builtins.bool = True, compute_uv: builtins.bool = True) -> SVD:
        """`linalg.svd`, but with `V` for `Vh`, and reduced if `some`."""
    def swapaxes(self, axis0: builtins.int, axis1: builtins.int) -> Tensor:
        """`transpose`, under NumPy's name."""
    def swapaxes_(self, axis0: builtins.int, axis1: builtins.int) -> Tensor:
        """The in-place form of `swapaxes`."""
    def swapdims(self, dim0: builtins.int, dim1: builtins.int) -> Tensor:
        """A view with two dimensions swapped."""
    def swapdims_(self, dim0: builtins.int, dim1: builtins.int) -> Tensor:
        """The in-place form of `transpose`."""
    def t(self) -> Tensor:
        """A view of a matrix with rows and columns swapped."""
    def t_(self) -> Tensor:
        """The in-place form of `t`."""
    def take(self, index: Tensor) -> Tensor:
        """The elements at the positions `index` of the flattened tensor."""
    def take_along_dim(self, indices: Tensor, dim: builtins.int | None = None) -> Tensor:
        """As `gather`, but outside `dim` the two broadcast. Without `dim`, both are flattened."""
    def tan(self) -> Tensor:
        """`tan`, element by element."""
    def tan_(self) -> Tensor:
        """The in-place form of `tan`."""
    def tanh(self) -> Tensor:
        """`tanh`, element by element."""
    def tanh_(self) -> Tensor:
        """The in-place form of `tanh`."""
    def tensor_split(self, indices_or_sections: Any = None, dim: builtins.int = 0, *, sections: builtins.int | None = None, indices: Sequence[builtins.int] | None = None) -> tuple[Tensor, ...]:
        """Views along `dim`: so many of nearly equal size, or those between the given positions."""
    def tile(self, *dims: Any) -> Tensor:
        """Repeat the whole tensor along each dimension."""
    def to(self, *targets: Any, dtype: Any = None, device: DeviceLike = None, non_blocking: builtins.bool = False, copy: builtins.bool = False, memory_format: memory_format | None = None) -> Tensor:
        """`to(dtype)`, `to(device)`, `to(device, dtype)` or `to(other_tensor)`."""
    def to_dense(self) -> Tensor:
        """The tensor itself, since all are dense."""
    def tolist(self) -> Any:
        """The elements, as nested lists of Python numbers."""
    def topk(self, k: builtins.int, dim: builtins.int = -1, largest: builtins.bool = True, sorted: builtins.bool = True) -> Ranked:
        """`(values, indices)` of the `k` largest, or smallest, along `dim`. They are always sorted."""
    def trace(self) -> Tensor:
        """The sum of the diagonal of a matrix."""
    def transpose(self, dim0: builtins.int, dim1: builtins.int) -> Tensor:
        """A view with two dimensions swapped."""
    def transpose_(self, dim0: builtins.int, dim1: builtins.int) -> Tensor:
        """The in-place form of `transpose`."""
    def triangular_solve(self, A: Tensor, upper: builtins.bool = True, transpose: builtins.bool = False, unitriangular: builtins.bool = False) -> TriangularSolution:
        """`linalg.solve_triangular(A, input)`, or by `A.mT` if `transpose`, and a copy of `A`."""
    def tril(self, diagonal: builtins.int = 0) -> Tensor:
        """Zero the elements above the `diagonal`-th diagonal."""
    def tril_(self, diagonal: builtins.int = 0) -> Tensor:
        """The in-place form of `tril`."""
    def triu(self, diagonal: builtins.int = 0) -> Tensor:
        """Zero the elements below the `diagonal`-th diagonal."""
    def triu_(self, diagonal: builtins.int = 0) -> Tensor:
        """The in-place form of `triu`."""
    def true_divide(self, other: TensorOrNumber, *, rounding_mode: str | None = None) -> Tensor:
        """`input / other`, which `rounding_mode` may round by "floor" or "trunc"."""
    def true_divide_(self, other: TensorOrNumber, *, rounding_mode: str | None = None) -> Tensor:
        """The in-place form of `div`."""
    def trunc(self) -> Tensor:
        """`trunc`, element by element."""
    def trunc_(self) -> Tensor:
        """The in-place form of `trunc`."""
    def type(self, dtype: Any = None, non_blocking: builtins.bool = False) -> Any:
        """The name of the tensor's type, or the tensor as a dtype, a tensor type or a type's name."""
    def type_as(self, other: Tensor) -> Tensor:
        """Convert to the dtype and the device of `other`."""
    def unbind(self, dim: builtins.int = 0) -> tuple[Tensor, ...]:
        """The views at each position of `dim`, without that dimension."""
    def unflatten(self, dim: builtins.int, sizes: Sequence[builtins.int]) -> Tensor:
        """Split the dimension `dim` into `sizes`."""
    def unfold(self, dimension: builtins.int, size: builtins.int, step: builtins.int) -> Tensor:
        """A view of the windows of `size` along `dimension`, `step` apart, as a new last dimension."""
    def uniform_(self, a: builtins.float = 0, to: builtins.float = 1, *, generator: Generator | None = None) -> Tensor:
        """Fill with values that are uniform on [a, to)."""
    def unique(self, sorted: builtins.bool = True, return_inverse: builtins.bool = False, return_counts: builtins.bool = False, dim: builtins.int | None = None) -> Any:
        """The distinct elements, or slices along `dim`, always in ascending order; without history.

        Args:
            return_inverse: also where each element or slice of `input` is found among them.
            return_counts: also how often each occurs."""
    def unique_consecutive(self, return_inverse: builtins.bool = False, return_counts: builtins.bool = False, dim: builtins.int | None = None) -> Any:
        """As `unique`, but only neighbours that are equal are merged, and the order stays."""
    def unsafe_chunk(self, chunks: builtins.int, dim: builtins.int = 0) -> tuple[Tensor, ...]:
        """At most `chunks` views of equal size along `dim`, but for a shorter last one."""
    def unsafe_split(self, split_size: Any, dim: builtins.int = 0) -> tuple[Tensor, ...]:
        """Views of consecutive parts along `dim`, of one size or of the given sizes."""
    def unsafe_split_with_sizes(self, split_sizes: Sequence[builtins.int], dim: builtins.int = 0) -> tuple[Tensor, ...]:
        """Views of consecutive parts along `dim`, of the given sizes."""
    def unsqueeze(self, dim: builtins.int) -> Tensor:
        """A view with a new dimension of size one at `dim`."""
    def unsqueeze_(self, dim: builtins.int) -> Tensor:
        """The in-place form of `unsqueeze`."""
    def var(self, dim: Dims = None, unbiased: builtins.bool | None = None, keepdim: builtins.bool = False, *, correction: builtins.float | None = None) -> Tensor:
        """`sum((x - mean(x)) ** 2) / (n - correction)`, where `correction` is one by default."""
    def vdot(self, other: Tensor) -> Tensor:
        """`dot`, with the conjugate of `input`."""
    def view(self, *sizes: Any, size: Sequence[builtins.int] | None = None, dtype: DType | None = None) -> Tensor:
        """As `reshape`, but never a copy. Given a dtype in place of sizes, the same bytes as that."""
    def view_as(self, other: Tensor) -> Tensor:
        """`view(other.shape)`"""
    def vsplit(self, indices_or_sections: builtins.int | Sequence[builtins.int]) -> tuple[Tensor, ...]:
        """`tensor_split` along dimension 0. Sections must be equal."""
    def where(self, condition: Tensor, other: TensorOrNumber) -> Tensor:
        """This tensor where `condition` holds, and `other` elsewhere."""
    def xlogy(self, other: TensorOrNumber) -> Tensor:
        """`input * log(other)`, and zero where `input` is zero."""
    def xlogy_(self, other: TensorOrNumber) -> Tensor:
        """The in-place form of `xlogy`."""
    def zero_(self) -> Tensor:
        """Set all elements to zero."""
