"""Generators: where random draws keep their seed and their count.

The state is a tensor and is only ever changed by writing to it. So a captured function advances
it, or seeds it, together with its other writes, and draws what eager code would have drawn.
"""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, final

import numpy as np

from treadle import system
from treadle.backends.base import Backend, Device, Executable
from treadle.backends.cpu import CPU
from treadle.core.errors import CaptureError
from treadle.core.fused import Fused
from treadle.core.mode import mode, using
from treadle.core.mutation import write
from treadle.core.programs import launch
from treadle.core.storage import Storage
from treadle.core.tensor import Tensor, wrap
from treadle.ir.dtypes import BY_NUMPY, int64
from treadle.ir.op import ALL, FIXED, Params
from treadle.ir.primitives.creation import iota
from treadle.ir.primitives.pointwise import add
from treadle.ir.primitives.views import stack
from treadle.ir.types import Array
from treadle.ops.arguments import DeviceLike, as_backend, as_int, check_tensors
from treadle.ops.conversion import clone, converted
from treadle.ops.creation import tensor
from treadle.ops.promotion import number_as

__all__ = [
    "Generator",
    "default_generator",
    "get_rng_state",
    "initial_seed",
    "manual_seed",
    "seed",
    "set_rng_state",
]

#: The seed that a new generator has in PyTorch too.
_FIRST_SEED = 67280421310721


@final
class Generator:
    """A stream of random numbers on one device. Its state is (seed, number of draws so far)."""

    def __init__(self, device: DeviceLike = "cpu") -> None:
        self._state = tensor([_FIRST_SEED, 0], device=device)

    @property
    def device(self) -> Device:
        """Where the memory is."""
        return self._state.device

    def manual_seed(self, seed: int) -> Generator:
        """Start the stream that `seed` names. A negative seed counts from 2**64."""
        seed = as_int("manual_seed", seed)
        if not -(1 << 63) <= seed < 1 << 64:
            raise ValueError(f"manual_seed: expected a seed that fits 64 bits, but got {seed}.")
        write(self._state, tensor([number_as(seed, int64), 0], device=self.device))
        return self

    def seed(self) -> int:
        """Take a seed from the operating system, and return it."""
        seed = _entropy()
        self.manual_seed(seed)
        return seed

    def initial_seed(self) -> int:
        """The seed that was last set."""
        return int(self._state._values("initial_seed()")[0]) % (1 << 64)

    def get_state(self) -> Tensor:
        """The seed and the number of draws so far."""
        return clone(self._state)

    def set_state(self, new_state: Tensor) -> Generator:
        """Go back to a `get_state`."""
        check_tensors("set_state", new_state)
        if new_state._shape != (2,) or new_state.dtype is not int64:
            raise RuntimeError(
                "set_state: expected what get_state() returns, int64 of shape [2], but got "
                f"{new_state.dtype.name} of shape {list(new_state._shape)}."
            )
        write(self._state, converted(new_state, int64, self._state._storage.backend))
        return self


def _entropy() -> int:
    if mode.trace is not None:
        raise CaptureError.at(
            f"seed() asks the system for a new seed, but {mode.trace.name} is being recorded.",
            "Seed before the call: draws inside it go on from there.",
        )
    return int.from_bytes(os.urandom(8))


default_generator = Generator().manual_seed(_entropy())
_defaults: dict[Backend, Generator] = {CPU: default_generator}


def default_for(backend: Backend) -> Generator:
    """The generator of the draws on `backend` that are given none."""
    if backend not in _defaults:
        with using(trace=None):
            _defaults[backend] = Generator(backend.device).manual_seed(initial_seed())
    return _defaults[backend]


def manual_seed(seed: int) -> Generator:
    """Seed the default generators of all devices."""
    for generator in _defaults.values():
        generator.manual_seed(seed)
    return default_generator


def seed() -> int:
    """Seed the default generators from the operating system, and return the seed."""
    return manual_seed(_entropy()).initial_seed()


def initial_seed() -> int:
    """The seed that was last set."""
    return default_generator.initial_seed()


def get_rng_state(device: DeviceLike = None) -> Tensor:
    """The seed and the number of draws of the default generator."""
    return default_for(as_backend(device)).get_state()


def set_rng_state(new_state: Tensor, device: DeviceLike = None) -> None:
    """Put the default generator back to a `get_rng_state`."""
    default_for(as_backend(device)).set_state(new_state)


#: A kernel lets go of the interpreter, so two threads could otherwise read the same count.
_drawing = threading.RLock()


def _forget_other_threads() -> None:
    global _drawing
    _drawing = threading.RLock()


system.register_at_fork(after_in_child=_forget_other_threads)


@functools.lru_cache(256)
def _prepared(
    draw: Fused, backend: Backend, numbers: tuple[Any, ...], constants: Any, *target: Any
) -> tuple[Executable, list[Array]]:
    """A draw whose operands are all numbers, set up once: that is half of a small one."""
    arrays = [np.array(x + 0) for x in numbers]  # zeros of either sign share an entry
    tensors = [(*like, backend, None) for like in (((2,), int64), *target)]
    return draw.program(constants, *tensors, *(BY_NUMPY[x.dtype] for x in arrays)), arrays


def _is_plain(operands: Sequence[Any]) -> bool:
    for x in operands:
        if type(x) is not float and type(x) is not int:
            return False
    return mode.trace is None and mode.keeper is None


def _run(program: Executable, written: Sequence[Storage], *arrays: Array) -> list[Array]:
    with _drawing:
        return launch(program, arrays, written)


#: Odd, with bits that look random: 2**64 over the golden ratio, as an int64.
_MIXER = 0x9E3779B97F4A7C15 - (1 << 64)


@Fused
def _for_a_sample(state: Tensor, *samples: Tensor) -> Tensor:
    """The state of one draw, with a seed of its own for each sample. `state` moves past it."""
    seed, count = state.unbind()
    for number in samples:
        seed = (seed ^ _MIXER) * _MIXER + number
    own = stack(seed, count, axis=0)
    write(state, add(state, iota.beside(state, size=2)))
    return own


@final
class Draw:
    """Decorates `sample(state, *operands, **constants)`, a function as `Fused` takes them.

    Each call runs `sample` and advances a generator, in one program. The tape does not see it.
    """

    def __init__(self, sample: Callable[..., Tensor]) -> None:
        def draw(state: Tensor, *operands: Any, **constants: Any) -> Tensor:
            result = sample(state, *operands, **constants)
            write(state, add(state, iota.beside(state, size=2)))
            return result

        def fill(state: Tensor, target: Tensor, *operands: Any) -> None:
            write(target, draw(state, *operands, shape=target._shape, dtype=target.dtype))

        self._name = sample.__name__.lstrip("_")
        self._draw, self._fill = (Fused(f, self._name, (FIXED, ALL)) for f in (draw, fill))

    def new(
        self,
        generator: Generator | None,
        backend: Backend,
        operands: tuple[Any, ...],
        constants: Params,
    ) -> Tensor:
        state = self._state(generator, backend)
        if _is_plain(operands):
            program, arrays = _prepared(self._draw, backend, operands, (*constants.items(),))
            return wrap(_run(program, (state._storage,), state._array, *arrays)[0], backend)
        if mode.keeper is not None:
            mode.keeper.before_draw(self._name)
        if mode.trace is not None and (samples := mode.trace.samples(self._name)):
            state = _for_a_sample(state, *samples)
        with _drawing:
            return self._draw.call((state, *operands), constants)

    def fill(
        self, generator: Generator | None, target: Tensor, operands: tuple[Any, ...]
    ) -> Tensor:
        """Draw into `target`, whose `shape` and `dtype` are the constants."""
        storage = target._storage
        is_whole = not (target._chain or storage.lent or target._array is None)
        # Neither a graph nor a history may tie the draw to the values that it replaces.
        if is_whole and _is_plain(operands) and not (target._requires_grad and mode.grad):
            like, state = (target._shape, target.dtype), self._state(generator, storage.backend)
            program, arrays = _prepared(self._fill, storage.backend, operands, (), like)
            _run(program, (state._storage, storage), state._array, target._array, *arrays)
        else:
            constants = {"shape": target._shape, "dtype": target.dtype}
            write(target, self.new(generator, storage.backend, operands, constants))
        return target

    def _state(self, generator: Generator | None, backend: Backend) -> Tensor:
        if generator is None:
            return (_defaults.get(backend) or default_for(backend))._state
        if not isinstance(generator, Generator):
            got = type(generator).__name__
            raise TypeError(f"{self._name}: expected a Generator, but got {got}.")
        if generator._state._storage.backend is not backend:
            raise RuntimeError(
                f"{self._name}: expected a generator on {backend.device}, but got one on "
                f"{generator.device}."
            )
        return generator._state
