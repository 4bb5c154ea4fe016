"""A plan: the commands that carry out a graph, and the memory that they use."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

from treadle.compiler.kernel import Buffer, Index, Kernel, Stage
from treadle.ir.dtypes import DType
from treadle.ir.graph import Node
from treadle.ir.lengths import at_hand, is_counted, same, text
from treadle.ir.primitives.views import View, inverse, permute
from treadle.ir.rounding import ceil_div
from treadle.ir.types import Array, Layout, TensorType, Typed


class Home(NamedTuple):
    """Where a value lies."""

    buffer: Buffer
    layout: Layout

    @staticmethod
    def new(shape: tuple[int, ...], dtype: DType) -> Home:
        return Home(Buffer(dtype, math.prod(shape)), Layout.contiguous(shape))

    @staticmethod
    def in_order(like: Typed, order: Sequence[int]) -> Home:
        """A new home in which the dimensions lie in `order`, from the outermost in."""
        home = Home.new(tuple(like.shape[axis] for axis in order), like.dtype)
        return home.seen(permute, axes=inverse(order))

    def seen(self, view: View, **params: Any) -> Home:
        layout = view.layout(self.layout, **params)
        assert layout is not None, "only a reshape can need a copy"
        return Home(self.buffer, layout)


@dataclass(eq=False)
class HostCall:
    """A primitive without a kernel: Python runs its reference between two native segments."""

    node: Node
    operands: list[Home]
    results: list[Home]

    @property
    def reads(self) -> list[Buffer]:
        return [home.buffer for home in self.operands]

    @property
    def writes(self) -> list[Buffer]:
        return [home.buffer for home in self.results]


@dataclass(eq=False)
class Gate:
    """The point of no return. If `failed` is set, no later step runs.

    All outputs and all host calls come before it, and all writes to inputs after it.
    """

    #: One boolean in the arena: whether any check failed.
    failed: Home
    #: Each check, to be run on the host for its error once the gate has closed.
    checks: list[HostCall]

    @property
    def reads(self) -> list[Buffer]:
        return [self.failed.buffer, *(buffer for check in self.checks for buffer in check.reads)]

    @property
    def writes(self) -> list[Buffer]:
        return []


class Slice(NamedTuple):
    """A part of `buffer` that starts at element `start + turn * step` in each turn of a loop."""

    buffer: Buffer
    start: int = 0
    step: int = 0


@dataclass(eq=False)
class Loop:
    """Run the plan `body`, which has only kernels and loops, `turns` times."""

    body: Plan
    turns: int
    #: What the body's own inputs and outputs are. It updates the first `carries` inputs in place.
    inputs: list[Slice]
    outputs: list[Slice]
    carries: int
    arena: Buffer

    @property
    def reads(self) -> list[Buffer]:
        return [part.buffer for part in self.inputs]

    @property
    def writes(self) -> list[Buffer]:
        return [
            self.arena,
            *(part.buffer for part in (*self.inputs[: self.carries], *self.outputs)),
        ]


#: Stages stand alone until kernels are formed.
type Command = Stage | Kernel | HostCall | Gate | Loop


@dataclass
class Plan:
    steps: list[Command] = field(default_factory=list)
    outputs: list[TensorType] = field(default_factory=list)
    #: Arrays, or the parameters of a `table` that depends on lengths.
    constants: list[Array] = field(default_factory=list)
    arena_bytes: int = 0

    def rewrite_runs(self, rewrite: Callable[[list[Stage]], Iterable[Command]]) -> None:
        """Replace each run of stages; nothing moves across a step of another kind."""
        steps: list[Command] = []
        for are_stages, run in itertools.groupby(self.steps, lambda step: isinstance(step, Stage)):
            members = list(run)
            steps += rewrite(cast(list[Stage], members)) if are_stages else members
        self.steps = steps

    def validate(self) -> None:
        """Raise `AssertionError` if a step could read what is not written, or leave its buffer."""
        written: set[Buffer] = set()
        gate_ahead = any(isinstance(step, Gate) for step in self.steps)
        for step in self.steps:
            gate_ahead &= not isinstance(step, Gate)
            for part in step.stages if isinstance(step, Kernel) else [step]:
                for buffer in part.reads:
                    given = buffer.space in ("input", "constant") or same(buffer.size, 0)
                    assert given or buffer in written, "a buffer is read before it is written"
                written.update(part.writes)
                early_commit = gate_ahead and any(b.space == "input" for b in part.writes)
                assert not early_commit, "an input is written before the gate"
                # A counted extent may be zero, as the difference of two counts is at hand.
                if isinstance(part, Stage) and all(map(at_hand, filter(is_counted, part.extents))):
                    _validate_stage(part.sized(at_hand))

    def summary(self) -> str:
        """A line for each kernel and each of its stages."""
        return "\n".join(self._lines(lambda stage: iter([stage.title])))

    def __str__(self) -> str:
        names: dict[Buffer, str] = {}

        def name(buffer: Buffer) -> str:
            numbered = buffer.space in ("input", "output", "constant")
            return names.setdefault(
                buffer, f"{buffer.space}{buffer.place if numbered else len(names)}"
            )

        return "\n".join(self._lines(lambda stage: stage.lines(name)))

    def _lines(self, describe: Callable[[Stage], Iterator[str]]) -> Iterator[str]:
        kernels = sum(isinstance(step, Kernel) for step in self.steps)
        yield f"{kernels} kernels, arena of {self.arena_bytes:,} bytes"
        for step in self.steps:
            if isinstance(step, Stage):
                yield from describe(step)
            elif isinstance(step, Kernel):
                each = step.blocks_per_task
                blocks = "" if same(each, 1) else f", each of {text(each)} blocks"
                tasks = " x ".join(map(text, step.grid))
                yield f"kernel of {tasks} tasks{blocks}" if step.grid else "kernel"
                yield from (f"  {line}" for stage in step.stages for line in describe(stage))
            elif isinstance(step, Loop):
                lines = step.body._lines(describe)
                yield f"loop of {text(step.turns)} turns: {next(lines)}"
                yield from (f"  {line}" for line in lines)
            elif isinstance(step, HostCall):
                yield f"host call {step.node.op}"
            else:
                yield f"stop here if any of {len(step.checks)} checks failed"


def _validate_stage(stage: Stage) -> None:
    assert all(stage.extents), "a stage has no elements"
    for position, instr in enumerate(stage.body):
        assert all(arg < position for arg in instr.args), "an instruction uses a later one"
    for buffer, index, _ in stage.accesses:
        if buffer.space == "input":  # a strided one reaches further than its size
            continue
        low, high = _reach(stage, index)
        assert low >= 0 and high < at_hand(buffer.size), f"{stage.title} leaves its buffer"


def _reach(stage: Stage, index: Index) -> tuple[int, int]:
    """An affine position is extreme in the first block or in the last."""
    first = list(map(min, stage.block, stage.extents))
    last, corner = list(stage.extents), 0
    cuts = list(zip(stage.cuts, index.steps, strict=False))
    if stage.parts and len(index.steps) > len(stage.cuts):
        cuts.insert(0, (stage.parts, index.steps[1]))
    for (axis, block), step in cuts:
        earlier = ceil_div(last[axis], block) - 1
        last[axis] -= earlier * block
        corner += earlier * step
    ends = [*index.reach(first), *(corner + end for end in index.reach(last))]
    return min(ends), max(ends)
