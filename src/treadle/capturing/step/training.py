"""`capture_step`: forward, backward, clipping and the update as one captured call."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol, cast, final

import numpy as np

from treadle.backends.base import Backend
from treadle.backends.cpu import CPU
from treadle.capturing import trees
from treadle.capturing.function import Captured
from treadle.capturing.guards.places import Attribute
from treadle.capturing.replay.fallback import undo_fallback
from treadle.capturing.report import Report
from treadle.capturing.step.accumulation import Accumulator
from treadle.capturing.step.clipping import as_limit, clipped
from treadle.capturing.step.epochs import run_epoch
from treadle.capturing.step.result import StepResult
from treadle.capturing.step.rules import StepRules
from treadle.capturing.tracing.recorder import Recorder, guard
from treadle.core.errors import CaptureError, NonFiniteError
from treadle.core.mode import mode, using
from treadle.core.tensor import Tensor, wrap
from treadle.ir.primitives.control import check
from treadle.ir.types import Array, Shape, ShapeError
from treadle.ops.clipping import total_norm
from treadle.ops.generator import Generator

NON_FINITE = "The gradient norm is {}, so the update was not applied. The loss was {}."
NOT_GATHERED = "The gradient norm is {}, so the batch was not accumulated. The loss was {}."
_ONLY_FORWARD = (
    "capture_step makes the backward pass and the update itself. If {} calls backward() or "
    "optimizer.step(), leave those out, or use treadle.capture in place of capture_step."
)


class Optimizer(Protocol):
    @property
    def param_groups(self) -> Sequence[Mapping[str, Any]]: ...
    def step(self, *, grads: Mapping[Tensor, Tensor]) -> Any: ...


class TorchOptimizer(Protocol):
    def register_step_pre_hook(self, hook: Any) -> Any: ...


@final
class CapturedStep(Captured):
    """A training step. Call it with a batch; see `capture_step`.

    Attributes:
        accumulate: takes a batch like a call, but only gathers its gradients. The next call
            averages them with its own, then clips and updates.
        skipped: how many batches `on_nonfinite="skip"` has left out.
    """

    _read_when_called = ("__wrapped__", "_optimizer")

    def __init__(
        self,
        function: Callable[..., Any],
        optimizer: Optimizer,
        max_grad_norm: float | None,
        on_nonfinite: str,
        fixed_shapes: bool,
    ) -> None:
        if not hasattr(optimizer, "param_groups"):
            raise TypeError(f"capture_step: expected an optimizer, but got {optimizer!r}.")
        if needs_closure(optimizer):
            raise TypeError(
                f"capture_step: {type(optimizer).__name__} evaluates the loss itself, through a "
                "closure. Pass it a captured one: optimizer.step(treadle.capture(closure))."
            )
        if on_nonfinite not in ("raise", "skip"):
            raise ValueError(
                f"capture_step: expected on_nonfinite 'raise' or 'skip', but got {on_nonfinite!r}."
            )
        super().__init__(function, self._update, {"optimizer": optimizer})
        self._optimizer = optimizer
        self._rules: StepRules = getattr(optimizer, "step_rules", StepRules())
        self.skipped = 0
        self.accumulate = Captured(function, self._gather, {"optimizer": optimizer})
        shapes: dict[str, Shape] | None = {} if fixed_shapes else None
        for subject in (self._subject, self.accumulate._subject):
            subject.shapes, subject.array_backend = shapes, self._backend
        self._on_failure = self.accumulate._on_failure = self._failed
        self._skips = on_nonfinite == "skip"
        #: That of the optimizer, so that its state dict holds what has been gathered.
        self._accumulator: Accumulator = getattr(optimizer, "_gathered", None) or Accumulator()
        self._max_grad_norm = limit = None if max_grad_norm is None else as_limit(max_grad_norm)
        #: The same number, where a replay reads it.
        self._limit = None if limit is None else wrap(np.array(limit), CPU)

    if TYPE_CHECKING:

        def __call__(self, /, *args: Any, **kwargs: Any) -> StepResult: ...

    @property
    def optimizer(self) -> Optimizer:
        """The optimizer that it steps."""
        return self._optimizer

    @property
    def max_grad_norm(self) -> float | None:
        """The clip limit. Setting it needs no new recording."""
        guard(Attribute(self, "_max_grad_norm"), "max_grad_norm")
        return self._max_grad_norm

    @max_grad_norm.setter
    def max_grad_norm(self, limit: float) -> None:
        if self._limit is None:
            raise ValueError(
                "This step was made without max_grad_norm, so it has no clipping to adjust. Pass "
                "a limit to capture_step."
            )
        if mode.trace is not None:
            raise CaptureError.at(
                f"max_grad_norm is set while {mode.trace.name} is being recorded.",
                "Set it outside.",
            )
        self._limit._array[...] = self._max_grad_norm = as_limit(limit)

    def epoch(
        self,
        *tensors: Tensor | Array,
        batch_size: int,
        shuffle: bool = True,
        drop_last: bool = False,
        scheduler: Any = None,
        generator: Generator | None = None,
    ) -> StepResult:
        """The results of this loop, stacked, with its very bits but no Python between steps:

            order = randperm(count, generator=generator) if shuffle else arange(count)
            for rows in order.split(batch_size):        # but for a short one if `drop_last`
                step(*(x[rows] for x in tensors))
                scheduler.step()

        A result whose shape differs between steps comes as a list. A bad batch or Ctrl-C keeps the
        steps before it.
        """
        return run_epoch(self, tensors, batch_size, shuffle, drop_last, scheduler, generator)

    def _parameters(self) -> list[Tensor]:
        return [p for group in self._optimizer.param_groups for p in group["params"]]

    def _backend(self) -> Backend:
        return next((p._storage.backend for p in self._parameters()), CPU)

    def _differentiate(self, args: Any, kwargs: Any) -> tuple[StepResult, dict[Tensor, Tensor]]:
        with using(grad=True):
            loss, others = loss_and_others(self.__name__, self._subject.function(*args, **kwargs))
        parameters = [p for p in self._parameters() if p.requires_grad]
        grads = {}
        if parameters and loss.requires_grad:
            try:
                grads = self._rules.gradients(loss, parameters)
            except RuntimeError as error:
                if type(error) is RuntimeError:  # what the pass needs was freed or overwritten
                    error.add_note(_ONLY_FORWARD.format(self.__name__))
                raise
        if not grads:
            raise reaches_nothing(self.__name__)
        return StepResult(_snapshot(loss), None, trees.mapped(_snapshot, others), CPU), grads

    def _gather(self, /, *args: Any, **kwargs: Any) -> StepResult:
        self._refuse_nesting(self.accumulate, "accumulate()")
        result, grads = self._differentiate(args, kwargs)
        with using(grad=False):
            sums = self._accumulator.with_batch(grads)
            if self._accepts(total_norm(list(sums.values())), result.loss, NOT_GATHERED):
                self._accumulator.keep(sums)
        return result

    def _update(self, /, *args: Any, **kwargs: Any) -> StepResult:
        if self._skips:
            self._refuse_nesting(self, 'A step with on_nonfinite="skip"')
        result, found = self._differentiate(args, kwargs)
        with using(grad=False):
            grads, loss = self._rules.combine(self._accumulator.average(found), result.loss)
            result._grad_norm = norm = total_norm(list(grads.values()))
            if not self._accepts(norm, loss, NON_FINITE):
                return result
            self._accumulator.clear()
            if self._limit is not None:
                grads = clipped(grads, norm, self._limit)
            self._rules.update(self._optimizer, grads, norm)
        return result

    def _accepts(self, norm: Tensor, loss: Tensor, message: str) -> bool:
        loss = loss.reshape(())
        try:
            check(
                self._rules.refuses(norm, loss), norm, loss, error=NonFiniteError, message=message
            )
        except NonFiniteError as error:  # only when it runs eagerly
            self._failed(error)
            undo_fallback()
            return False
        return True

    def _refuse_nesting(self, part: Captured, what: str) -> None:
        trace = mode.trace
        if trace is not None and not (
            isinstance(trace, Recorder) and trace.run == part._subject.run
        ):
            raise CaptureError.at(
                f"{what} cannot be part of another recording, here that of {trace.name}.",
                "Call it outside the captured function.",
            )

    def _failed(self, error: Exception) -> None:
        if not (self._skips and isinstance(error, NonFiniteError)):
            raise error
        self.skipped += 1

    def explain(self) -> str:
        parts = [super().explain()]
        if self.accumulate._reasons.count:
            parts.append(f"To accumulate, {self.accumulate.explain()}")
        return Report("\n\n".join(parts))

    def free(self) -> None:
        super().free()
        self.accumulate.free()
        self._accumulator.free()

    def __get__(self, instance: object, owner: type | None = None) -> CapturedStep:
        return self

    def __reduce__(self) -> Any:
        raise TypeError(
            "A captured step cannot be copied or pickled. Save the model and the optimizer, and "
            "call capture_step again."
        )


def needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def reaches_nothing(name: str) -> RuntimeError:
    return RuntimeError(
        f"capture_step: the loss of {name} reaches no parameter of the optimizer. "
        "Look for .detach(), no_grad(), frozen parameters, or the wrong optimizer."
    )


def loss_and_others(name: str, result: Any, kind: Any = Tensor) -> tuple[Any, dict[str, Any]]:
    """`kind` is the class of tensors."""
    others = dict(result) if isinstance(result, Mapping) else {"loss": result}
    loss = others.pop("loss", None)
    if not isinstance(loss, kind):
        got = f"the keys {list(result)}" if isinstance(result, Mapping) and loss is None else None
        raise TypeError(
            f'capture_step: expected {name} to return a tensor, or a dict with one under "loss", '
            f"but got {got or type(loss).__name__}."
        )
    if loss.numel() != 1:
        raise ShapeError(
            f"capture_step: expected a loss of one element, but got shape {list(loss.shape)}. "
            "Reduce it with .mean() or .sum()."
        )
    if "grad_norm" in others:
        raise ValueError(f'capture_step: {name} returns "grad_norm", which the step itself gives.')
    return loss, others


def _snapshot(x: Any) -> Any:
    """A tensor that the update will not change, even if `x` is a parameter."""
    return x.detach().clone() if isinstance(x, Tensor) else x


def capture_step(
    fn: Callable[..., Any],
    optimizer: Optimizer | TorchOptimizer,
    max_grad_norm: float | None = None,
    on_nonfinite: Literal["raise", "skip"] = "raise",
    fixed_shapes: bool = False,
) -> CapturedStep:
    """Compile one training step: `fn`, its gradients, clipping and `optimizer.step()`.

    Args:
        fn: takes a batch, and returns the loss or a dict with "loss" and more.
        max_grad_norm: gradients are multiplied by `min(1, max_grad_norm / (norm + 1e-6))`.
        on_nonfinite: what a gradient norm of infinity or NaN does, besides changing nothing:
            raise `NonFiniteError`, or count in `.skipped`.
        fixed_shapes: raise at a new input shape, and make no recording for it.

    With a `torch.optim` optimizer, `fn` is PyTorch code, and takes and gives PyTorch's tensors.
    """
    if any(kind.__module__ == "torch.optim.optimizer" for kind in type(optimizer).__mro__):
        from treadle.bridge.step import TorchStep

        step: Any = TorchStep
        return step(fn, optimizer, max_grad_norm, on_nonfinite, fixed_shapes)
    return CapturedStep(fn, cast("Optimizer", optimizer), max_grad_norm, on_nonfinite, fixed_shapes)
