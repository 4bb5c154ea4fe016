"""Say where each buffer of a plan lies, and give each launch its code and its arguments.

A place is an offset from one of these addresses, which are numbered in this order:

    the scratch memory    the arena, then the table, then copies of the inputs from the host
    the inputs and the outputs, whose addresses the table holds
    the constants, and whatever else stays where it is
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from treadle.backends.cuda.driver import Function, Invocation
from treadle.backends.cuda.emit import Module, Setting, emit
from treadle.backends.cuda.gpu import Gpu, reach
from treadle.backends.cuda.launches import Launch
from treadle.compiler.kernel import Buffer
from treadle.compiler.memory import aligned
from treadle.compiler.plan import Gate, HostCall, Loop, Plan
from treadle.ir.dtypes import uint8
from treadle.ir.types import Array, Layout

#: The widest load, in bytes.
VECTOR = 16
WORD = 8
#: Without tensor cores, a product with longer sides than this takes minutes to compile.
_PLAIN_TILE = 32


class Place(NamedTuple):
    entry: int
    offset: int = 0

    def plus(self, nbytes: int) -> Place:
        return Place(self.entry, self.offset + nbytes)


Locate = Callable[[Buffer], Place]


class Site(NamedTuple):
    """One launch, in one turn of the loops around it."""

    launch: Launch
    locate: Locate
    setting: Setting


class Linked(NamedTuple):
    launch: Launch
    call: Invocation
    places: list[Place]
    overlaps: bool

    def aim(self, addresses: Sequence[int]) -> None:
        self.call.arguments[:-2] = [addresses[entry] + offset for entry, offset in self.places]


class Linker:
    """For inputs that are like `inputs` in where they lie and how they are aligned."""

    def __init__(self, gpu: Gpu, plan: Plan, inputs: Sequence[Array], *, tabled: bool) -> None:
        self.gpu, self.plan, self.input_count = gpu, plan, len(inputs)
        self.changing = len(inputs) + len(plan.outputs)
        self.tabled = range(1, 1 + self.changing if tabled else 0)
        #: The addresses that follow those of the outputs.
        self.fixed: list[int] = []
        self._constants: dict[int, tuple[Place, Array]] = {}
        #: What is sent to the device: the table, and the first element of each input from the host.
        self.upload_bytes = aligned(WORD * len(self.tabled))
        self.hosted: dict[int, int] = {}
        #: The entries of the inputs that do not start at a multiple of `VECTOR`.
        self._skewed: set[int] = set()
        for i, x in enumerate(inputs):
            if type(x) is not np.ndarray:
                if gpu.addresses([x])[0] % VECTOR:
                    self._skewed.add(1 + i)
            elif x.size:
                low, high = (end * x.itemsize for end in reach(Layout.of(x)))
                self.hosted[i] = first = self.upload_bytes + aligned(-low)
                self.upload_bytes = aligned(first + high + x.itemsize)
        self.scratch_bytes = plan.arena_bytes + self.upload_bytes
        self._declared: dict[Buffer, Place] = {}
        self._zero = self.fix(0)

    def staged(self, memory: Array, inputs: Sequence[Array]) -> list[tuple[int, Array]]:
        """Each input from the host, by its number, as it lies in `memory` before the upload."""
        return [
            (i, np.ndarray(inputs[i].shape, inputs[i].dtype, memory, first, inputs[i].strides))
            for i, first in self.hosted.items()
        ]

    def fix(self, address: int) -> Place:
        self.fixed.append(address)
        return Place(self.changing + len(self.fixed))

    def declare(self, buffer: Buffer, place: Place) -> Buffer:
        """Make known a buffer that is not one of the plan's."""
        self._declared[buffer] = place
        return buffer

    def locate(self, buffer: Buffer) -> Place:
        if buffer in self._declared:
            return self._declared[buffer]
        if buffer.space == "constant":
            return self._constant(self.plan.constants[buffer.place])
        if buffer.space == "output":
            return Place(1 + self.input_count + buffer.place)
        if buffer.space != "input":
            return Place(0, buffer.place)
        if buffer.place in self.hosted:
            return Place(0, self.plan.arena_bytes + self.hosted[buffer.place])
        return Place(1 + buffer.place)

    def _constant(self, array: Array) -> Place:
        if id(array) not in self._constants:
            copy = self.gpu.empty((array.nbytes,), uint8.numpy)
            (address,) = self.gpu.addresses([copy])
            self.gpu.upload(address, array)
            self._constants[id(array)] = self.fix(address), copy
        return self._constants[id(array)][0]

    def unroll(self, setting: Setting) -> Iterator[Site | HostCall | Gate]:
        """The steps of the plan, with each turn of each loop written out."""
        for step, locate in self._unrolled(self.plan.steps, self.locate):
            yield Site(step, locate, setting) if isinstance(step, Launch) else step
            if isinstance(step, Gate):
                flag = step.failed.buffer
                setting = setting._replace(gate=self.declare(flag, self.locate(flag)))

    def _unrolled(self, steps: Sequence[Any], locate: Locate) -> Iterator[tuple[Any, Locate]]:
        for step in steps:
            if not isinstance(step, Loop):
                yield step, locate
                continue
            for turn in range(step.turns):
                yield from self._unrolled(step.body.steps, self._within(step, turn, locate))

    def _within(self, loop: Loop, turn: int, outside: Locate) -> Locate:
        def locate(buffer: Buffer) -> Place:
            if buffer in self._declared:
                return self._declared[buffer]
            if buffer.space == "constant":
                return self._constant(loop.body.constants[buffer.place])
            if buffer.space == "arena":
                return outside(loop.arena).plus(buffer.place)
            slices = loop.inputs if buffer.space == "input" else loop.outputs
            whole, start, step = slices[buffer.place]
            return outside(whole).plus((start + turn * step) * whole.dtype.itemsize)

        return locate

    def link(self, sites: Sequence[Site]) -> list[Linked]:
        """All at once, so that what is not in the cache is compiled side by side."""
        emitted: dict[tuple[Launch, Setting], tuple[Module, list[Buffer]]] = {}
        modules, arguments = [], []
        for launch, locate, setting in sites:
            while not self.gpu.chip.has_tensor_cores and launch.shrink(_PLAIN_TILE):
                pass
            places = {buffer: locate(buffer) for buffer in (*launch.reads, *launch.writes)}
            setting = setting._replace(
                tabled=frozenset(b for b, place in places.items() if place.entry in self.tabled),
                unaligned=frozenset(b for b, place in places.items() if self._is_skewed(place)),
            )
            if (launch, setting) not in emitted:
                emitted[launch, setting] = emit(launch, setting)
            module, buffers = emitted[launch, setting]
            modules.append(module)
            arguments.append([p for buffer in buffers for p in self._arguments(locate(buffer))])
        functions = self.gpu.load(modules)
        too_large = {site.launch for site, x in zip(sites, functions, strict=True) if x is None}
        for launch in too_large:
            if not launch.shrink():
                titles = ", ".join(stage.title for stage in launch.stages)
                raise MemoryError(f"This GPU has too little shared memory for {titles}.")
        if too_large:
            return self.link(sites)
        return list(map(self._linked, sites, filter(None, functions), arguments))

    def _linked(self, site: Site, function: Function, places: list[Place]) -> Linked:
        call = self.gpu.Invocation(function, site.launch.blocks, len(places))
        return Linked(site.launch, call, places, site.setting.overlaps)

    def _is_skewed(self, place: Place) -> bool:
        return place.entry in self._skewed or place.offset % VECTOR != 0

    def _arguments(self, place: Place) -> list[Place]:
        if place.entry not in self.tabled:
            return [place]
        slot = Place(0, self.plan.arena_bytes + WORD * (place.entry - 1))
        return [slot, self._zero.plus(place.offset)]
