"""Names that PyTorch scripts use around their training, and that Treadle itself has no need of."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, final

from treadle import amp, cuda
from treadle.backends.base import Device
from treadle.capturing import trees
from treadle.core.tensor import Tensor
from treadle.ir.dtypes import DType, float16
from treadle.nn import Module


def answering[T](answer: T) -> Callable[..., T]:
    """A question that has only one answer here, or a switch between things that are the same."""
    return lambda *args, **kwargs: answer


def absent(module: str, *names: str, advice: str = "") -> dict[str, type]:
    """Names that can be imported, subclassed and given to `isinstance`, and raise when called."""

    def refusing(name: str) -> type:
        def refuse(*args: Any, **kwargs: Any) -> NoReturn:
            raise NotImplementedError(f"Treadle lacks {module}.{name}. {advice}".strip())

        return type(name, (), {"__new__": refuse, "__module__": module})

    return {name: refusing(name) for name in names}


def current_accelerator(check_available: bool = False) -> Device | None:
    return Device("cuda") if cuda.is_available() else None


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return cuda.is_available()


def cuda_autocast(
    enabled: bool = True, dtype: DType = float16, cache_enabled: bool = True
) -> amp.autocast:
    return amp.autocast("cuda", dtype, enabled, cache_enabled)


def unchanged(obj: Any = None, /, *options: Any, **named: Any) -> Any:
    """A decorator for PyTorch's compilers. They compute what the Python does, so that is run."""
    return unchanged if obj is None else obj


class _AnyTensor(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Tensor)

    def __call__(cls, data: Tensor, requires_grad: bool = False) -> Tensor:
        return data.detach().requires_grad_(requires_grad)


@final
class Variable(metaclass=_AnyTensor):
    """The old way to make a leaf on the memory of a tensor. Every tensor counts as one."""


@final
class DataParallel(Module):
    """Runs `module` on the first device alone, and puts "module." before its state-dict keys."""

    def __init__(
        self, module: Module, device_ids: Sequence[int | str | Device] | None = None
    ) -> None:
        super().__init__()
        if cuda.is_available():
            if device_ids:
                cuda.set_device(device_ids[0])
            module.cuda()
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if cuda.is_available():
            args, kwargs = trees.mapped(_on_gpu, (args, kwargs))
        return self.module(*args, **kwargs)


def _on_gpu(x: Any) -> Any:
    return x.cuda() if isinstance(x, Tensor) else x
