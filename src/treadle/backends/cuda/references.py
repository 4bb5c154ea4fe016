"""Which primitives run without a kernel of ours, and where."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from treadle.backends.cuda.gpu import Gpu
from treadle.ir.dtypes import BY_NUMPY
from treadle.ir.interpreter import run_reference
from treadle.ir.op import Params, Primitive
from treadle.ir.primitives import (
    creation,
    derived,
    indexing,
    ordering,
    pointwise,
    products,
    selection,
    views,
)
from treadle.ir.primitives.reductions import Reduction, Running
from treadle.ir.types import Array, Typed

#: Here CuPy adds in no fixed order, lets any of several writes win, lacks something or differs.
_NEVER_IN_CUPY = {
    *(indexing.gather, pointwise.erf, derived.floored_quotient),
    *indexing.COMBINING,
    *(indexing.scatter, selection.put, selection.put_add, products.matmul),
    *(pointwise.floor_divide, pointwise.remainder, pointwise.shift_left, pointwise.shift_right),
}
_IN_CUPY = {
    *(creation.full, creation.iota, creation.constant, views.concat, views.overwrite),
    *(selection.take, ordering.ranked, ordering.sort_keys),
}


def run_on_device(*ops: Primitive) -> None:
    """Declare that the references of these primitives of a higher layer take CuPy's arrays."""
    _IN_CUPY.update(ops)


def is_in_cupy(op: Primitive) -> bool:
    kinds = pointwise.Elementwise | Reduction | Running | views.View
    return op not in _NEVER_IN_CUPY and (op in _IN_CUPY or isinstance(op, kinds))


def needs_kernel(op: Primitive) -> bool:
    return op in _NEVER_IN_CUPY or (op.expand is not None and not is_in_cupy(op))


def evaluate(
    gpu: Gpu, op: Primitive, arrays: Sequence[Array], params: Params, types: Sequence[Typed]
) -> list[Array]:
    """The results of `op` on the device. What CuPy lacks, such as LAPACK's errors, NumPy does."""
    if is_in_cupy(op):
        if op.expand is not None:  # its formula may hand a number to what takes only arrays
            dtype = next(BY_NUMPY[x.dtype] for x in arrays if not np.isscalar(x)).compute
            arrays = [np.array(x, dtype.numpy) if np.isscalar(x) else x for x in arrays]
        arrays = [gpu.from_host(x) if type(x) is np.ndarray else x for x in arrays]
        return run_reference(gpu.xp, op, arrays, params, types)
    arrays = [x if type(x) is np.ndarray or np.isscalar(x) else gpu.download(x) for x in arrays]
    return list(map(gpu.from_host, run_reference(np, op, arrays, params, types)))
