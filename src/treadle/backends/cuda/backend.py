"""The GPU as the layers above see it."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Sequence

import numpy as np

from treadle.backends.base import Backend, Device, Executable, totals
from treadle.backends.cuda import references
from treadle.backends.cuda.gpu import Gpu
from treadle.backends.cuda.program import Program
from treadle.ir.dtypes import DType
from treadle.ir.graph import Graph
from treadle.ir.op import Params, Primitive
from treadle.ir.types import Array, Scalar, Shape, Typed


class CudaBackend(Backend):
    device = Device("cuda", 0)

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.xp = gpu.xp

    def empty(self, shape: Shape, dtype: DType) -> Array:
        return self.gpu.empty(shape, dtype.numpy)

    def assign(self, target: Array, source: Array) -> None:
        self.gpu.reported = []
        if isinstance(source, np.ndarray):
            source = self.gpu.from_host(source)
        elif isinstance(target, np.ndarray):
            source = self.gpu.download(source)
        elif self.xp.may_share_memory(target, source):
            source = source.copy()
        target[...] = source

    def item(self, array: Array, *, unchanged: bool) -> Scalar:
        for output, value in self.gpu.reported if unchanged else ():
            if output is array:
                return value
        return self.gpu.download(array).item()

    def interprets(self, op: Primitive, size: int) -> bool:
        return size <= op.direct and not references.needs_kernel(op)

    def run_reference(
        self, op: Primitive, arrays: Sequence[Array], params: Params, types: Sequence[Typed]
    ) -> list[Array]:
        return references.evaluate(self.gpu, op, arrays, params, types)

    def compile(self, graph: Graph) -> Executable:
        totals.compiles += 1
        return Program(graph, self.gpu)


@functools.cache
def open_gpu() -> CudaBackend:
    """The back end of the first GPU, or a `RuntimeError` that says what is missing."""
    if missing := [name for name in ("cupy", "triton") if importlib.util.find_spec(name) is None]:
        raise RuntimeError(
            f"The device 'cuda' needs {' and '.join(missing)}, which Python cannot find. Install "
            "the extra, in Treadle's folder: pip install '.[cuda]'."
        )
    try:
        import cupy

        return CudaBackend(Gpu(cupy))
    except (ImportError, OSError, RuntimeError) as error:
        raise RuntimeError(
            f"The device 'cuda' needs an NVIDIA GPU and a driver for CUDA 13. CuPy says: {error}"
        ) from error
