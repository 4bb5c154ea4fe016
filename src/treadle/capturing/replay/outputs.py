"""Write the lines that turn the arrays of a program into what the function returned and left."""

from __future__ import annotations

from typing import Any, final

from treadle.capturing import trees
from treadle.capturing.guards.values import is_plain, is_traced
from treadle.capturing.step.result import StepResult
from treadle.capturing.tracing.floats import Number
from treadle.capturing.tracing.recorder import Recorder
from treadle.core.errors import CaptureError
from treadle.core.tensor import Size, Tensor, wrap
from treadle.ir.dtypes import int64
from treadle.ir.graph import Value
from treadle.ir.lengths import varies
from treadle.ir.symbolic import Symbolic


@final
class Outputs:
    """The outputs of a recording. In its replay their arrays are in the list `arrays`."""

    def __init__(self, recorder: Recorder, result: Any) -> None:
        self.recorder = recorder
        self.values: list[Value] = []
        #: The tensors that the replay makes, each with its variable.
        self.tensors: dict[Tensor, str] = {}
        #: The lines that make them.
        self.lines: list[str] = []
        #: The plain values among the results, as text.
        self.constants: list[str] = []
        self.result = self._expression(result)
        #: The lines that leave Python's state as the function would have.
        self.effects = self._effects()

    def array(self, value: Value) -> str:
        self.values.append(value)
        return f"arrays[{len(self.values) - 1}]"

    def _tensor(self, x: Tensor) -> str:
        code = self.recorder.code
        if x not in self.tensors:
            array = self.array(self.recorder.read(x))
            self.tensors[x] = variable = code.variable()
            self.lines.append(f"{variable} = {code(wrap)}({array}, backend)")
        return self.tensors[x]

    def size(self, size: Any) -> str:
        """How the replay finds a size that is symbolic."""
        if size.is_counted:
            return f"{self.array(self.recorder.graph.scalar(size, int64))}.item()"
        self.constants.append(size.text)
        return self.recorder.shapes.spelled(size)

    def _expression(self, value: Any) -> str:
        recorder, code = self.recorder, self.recorder.code
        if type(value) is Number:
            return f"{self.array(value.computed)}.item()" if value.computed else value.variable
        if type(value) is Symbolic:
            return self.size(value)
        if type(value) is Size and varies(*value):
            return f"{code(Size)}({code.tuple(map(self._expression, value))})"
        if type(value) is slice and varies(*(ends := (value.start, value.stop, value.step))):
            return f"slice{code.tuple(map(self._expression, ends))}"
        if isinstance(value, Tensor):
            return self._tensor(value)
        if type(value) is StepResult:
            pair = (value._loss, value._grad_norm)
            loss, norm = ("None" if x is None else self.array(recorder.read(x)) for x in pair)
            return f"{code(StepResult)}({loss}, {norm}, {self._expression(value._others)}, backend)"
        if is_plain(value):
            self.constants.append(repr(value))
            return code(value)
        parts = trees.split(value)
        if parts is not None and varies(*parts[0].keys):
            recorder.shapes.give_up()
        if parts is not None and not any(map(is_traced, parts[0].keys)):
            return parts[0].expression(code, [self._expression(child) for child in parts[1]])
        if value in recorder.dependencies:
            return code(value)
        raise CaptureError.at(
            f"{recorder.name} returns a {type(value).__name__}, which a replay cannot make again.",
            "Return tensors and plain values, nested in tuples, lists, dicts or dataclasses, and "
            "build the object from them after the call.",
        )

    def _effects(self) -> list[str]:
        recorder, lines = self.recorder, []
        for found in recorder.given.found.values():
            if found.is_tensor and found.stand_in._requires_grad != found.requires_grad:
                lines.append(f"{found.variable}.requires_grad = {not found.requires_grad}")
        for variable, grad in recorder.changed_grads():
            value = "None" if grad is None else recorder.variable_of(grad) or self._tensor(grad)
            lines.append(f"{variable}._grad = {value}")
        return [*lines, *(f"{recorder.code(action)}()" for action in recorder.afterwards)]
