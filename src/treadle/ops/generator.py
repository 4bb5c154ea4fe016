"""Generators: where random draws keep their seed and their count.

The state is a tensor and is only ever changed by writing to it. So a captured function advances
it, or seeds it, together with its other writes, and draws what eager code would have drawn.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any, final

from treadle.backends.base import Backend, Device
from treadle.backends.cpu import CPU
from treadle.core.errors import CaptureError
from treadle.core.fused import Fused
from treadle.core.mode import mode, using
from treadle.core.mutation import write
from treadle.core.tensor import Tensor
from treadle.ir.dtypes import int64
from treadle.ir.primitives.creation import iota
from treadle.ir.primitives.pointwise import add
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
        return int(self._state._values("initial_seed()")[0]) % (1 << 64)

    def get_state(self) -> Tensor:
        return clone(self._state)

    def set_state(self, new_state: Tensor) -> Generator:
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
    return default_generator.initial_seed()


def get_rng_state(device: DeviceLike = None) -> Tensor:
    return default_for(as_backend(device)).get_state()


def set_rng_state(new_state: Tensor, device: DeviceLike = None) -> None:
    default_for(as_backend(device)).set_state(new_state)


#: A kernel lets go of the interpreter, so two threads could otherwise read the same count.
_drawing = threading.RLock()


def _forget_other_threads() -> None:
    global _drawing
    _drawing = threading.RLock()


os.register_at_fork(after_in_child=_forget_other_threads)


@final
class Draw:
    """Decorates `sample(state, *operands, **constants)`, a function as `Fused` takes them.

    Calling the result with a generator, or None, and a back end in place of `state` runs `sample`
    and advances the generator, in one program. The tape does not see it.
    """

    def __init__(self, sample: Callable[..., Tensor]) -> None:
        def sample_and_advance(state: Tensor, *operands: Any, **constants: Any) -> Tensor:
            result = sample(state, *operands, **constants)
            write(state, add(state, iota.beside(state, size=2)))
            return result

        self._program = Fused(sample_and_advance, sample.__name__.lstrip("_"))

    def __call__(
        self, generator: Generator | None, backend: Backend, *operands: Any, **constants: Any
    ) -> Tensor:
        name = self._program.name
        if generator is None:
            generator = default_for(backend)
        elif not isinstance(generator, Generator):
            raise TypeError(f"{name}: expected a Generator, but got {type(generator).__name__}.")
        elif generator._state._storage.backend is not backend:
            raise RuntimeError(
                f"{name}: expected a generator on {backend.device}, but got one on "
                f"{generator.device}."
            )
        with _drawing:
            return self._program.call((generator._state, *operands), constants)
