"""What a captured step returns."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, final

from treadle.backends.base import Backend
from treadle.core.tensor import Tensor, wrap


@final
class StepResult(Mapping[str, Any]):
    """The loss, the gradient norm and whatever else the function returned, by key or attribute.

    All are from before the update, and belong to the caller.
    """

    __slots__ = ("_backend", "_grad_norm", "_loss", "_others")
    _read_when_called = ("_others",)

    def __init__(
        self, loss: Any, grad_norm: Any, others: dict[str, Any], backend: Backend | None
    ) -> None:
        # Either may still be an array: a tensor costs a tenth of a small step, so it waits.
        # Without a back end, both are given out as they are.
        self._loss = loss
        self._grad_norm = grad_norm
        self._others = others
        self._backend = backend

    @property
    def loss(self) -> Tensor:
        """The loss before the update."""
        loss = self._loss
        if type(loss) is not Tensor and self._backend is not None:
            loss = self._loss = wrap(loss, self._backend)
        return loss

    @property
    def grad_norm(self) -> Tensor | None:
        """The norm of all gradients before clipping; None after `accumulate`."""
        norm = self._grad_norm
        if norm is not None and type(norm) is not Tensor and self._backend is not None:
            norm = self._grad_norm = wrap(norm, self._backend)
        return norm

    def __getitem__(self, key: str) -> Any:
        if key == "loss" or (key == "grad_norm" and self._grad_norm is not None):
            return getattr(self, key)
        return self._others[key]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._others:
            raise AttributeError(
                f"The step returned no {name!r}. Its loss is `.loss`, which needs no backward().",
                name=name,
            )
        return self._others[name]

    def __iter__(self) -> Iterator[str]:
        yield from ["loss"] if self._grad_norm is None else ["loss", "grad_norm"]
        yield from self._others

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (self.loss, self.grad_norm, self._others)

    def __repr__(self) -> str:
        return f"StepResult({', '.join(f'{key}={value!r}' for key, value in self.items())})"


def _restored(loss: Tensor, grad_norm: Tensor | None, others: dict[str, Any]) -> StepResult:
    return StepResult(loss, grad_norm, others, None)
