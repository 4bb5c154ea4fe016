"""The GPU as the layers above see it."""

from __future__ import annotations

import importlib.util
import threading
from collections.abc import Sequence
from types import ModuleType

import numpy as np

from treadle.backends.base import Backend, Device, Executable
from treadle.backends.cuda import references
from treadle.backends.cuda.gpu import Gpu
from treadle.backends.cuda.program import CudaExecutable
from treadle.ir.dtypes import DType
from treadle.ir.graph import Graph
from treadle.ir.op import Params, Primitive
from treadle.ir.types import Array, Scalar, Shape, Typed


class CudaBackend(Backend):
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.device = Device("cuda", gpu.index)

    @property
    def xp(self) -> ModuleType:  # type: ignore[override]
        """CuPy, at work on this GPU. In a new thread it would take the first one."""
        self.gpu.enter()
        return self.gpu.xp

    def empty(self, shape: Shape, dtype: DType) -> Array:
        self.gpu.enter()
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
        self.gpu.enter()
        return references.evaluate(self.gpu, op, arrays, params, types)

    def compile_real(self, graph: Graph) -> Executable:
        return CudaExecutable(graph, self.gpu)


#: The one GPU of this process, once it has been used.
_opened: list[CudaBackend] = []
_opening = threading.Lock()


def open_gpu(index: int | None = None) -> CudaBackend:
    """The back end of this process's GPU. The first call chooses it, and by default takes GPU 0."""
    if not _opened:
        with _opening:
            if not _opened:
                _opened.append(_open(index or 0))
    (backend,) = _opened
    if index is not None and index != backend.gpu.index:
        raise RuntimeError(
            f"A process uses one GPU, and this one has used '{backend.device}', but got "
            f"'cuda:{index}'. Call td.cuda.set_device({index}) before any other use of a GPU, or "
            "train on several with Fabric."
        )
    return backend


def opened_gpu() -> CudaBackend | None:
    return _opened[0] if _opened else None


def count_gpus() -> int:
    """How many GPUs are visible, or a `RuntimeError` that says what is missing. It chooses none."""
    if missing := [name for name in ("cupy", "triton") if importlib.util.find_spec(name) is None]:
        raise RuntimeError(
            f"The device 'cuda' needs {' and '.join(missing)}, which Python cannot find. Both "
            "come with Treadle's cuda extra: pip install 'cupy-cuda13x[ctk]' triton"
        )
    try:
        import cupy

        return cupy.cuda.runtime.getDeviceCount()
    except (ImportError, OSError, RuntimeError) as error:
        raise RuntimeError(
            f"The device 'cuda' needs an NVIDIA GPU and a driver for CUDA 13. CuPy says: {error}"
        ) from error


def _open(index: int) -> CudaBackend:
    count = count_gpus()
    if not 0 <= index < count:
        raise RuntimeError(
            f"device: expected one of the {count} visible GPUs, but got 'cuda:{index}'. The "
            "environment variable CUDA_VISIBLE_DEVICES may hide others."
        )
    import cupy

    return CudaBackend(Gpu(cupy, index))
