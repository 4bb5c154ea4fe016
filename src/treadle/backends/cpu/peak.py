"""Measure how fast this machine can multiply and add: the floor under every matrix product."""

from __future__ import annotations

import ctypes
import math
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from treadle.backends.cpu import CPU, jit
from treadle.backends.cpu.builder import Carried, Function
from treadle.backends.cpu.isa import host
from treadle.backends.cpu.threads import get_num_threads
from treadle.ir.dtypes import DType, float32

#: Enough independent sums to fill the pipelines, and few enough for sixteen registers.
_CHAINS = 12
_TRIAL_ROUNDS = 1_000_000


def _multiply_and_add(dtype: DType, lanes: int) -> str:
    code = Function()
    memory, rounds = code.pointer_parameter(dtype), code.integer_parameter()
    factor = memory.load(lanes)
    sums = [Carried((memory + i * lanes).load(lanes)) for i in range(_CHAINS)]
    with code.loop(rounds, 1, sums):
        for total in sums:
            total.value = factor.fma(factor, total.value)
    for i, total in enumerate(sums):
        (memory + i * lanes).store(total.value)
    return code.finish()


def fma_peak(dtype: DType = float32, seconds: float = 0.8) -> float:
    """Floating-point operations a second, on all threads: the best of twenty runs in `seconds`."""
    isa, threads = CPU.isa or host(), get_num_threads()
    lanes = isa.lanes(dtype)
    code = jit.load(isa, _multiply_and_add, dtype, lanes)
    spin = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(code.address)
    memories = [np.full(_CHAINS * lanes, 1e-3, dtype.numpy) for _ in range(threads)]

    def rate(executor: ThreadPoolExecutor, rounds: int) -> float:
        start = time.perf_counter()
        list(executor.map(lambda memory: spin(memory.ctypes.data, rounds), memories))
        return rounds / (time.perf_counter() - start)

    with ThreadPoolExecutor(threads) as executor:
        rounds = math.ceil(rate(executor, _TRIAL_ROUNDS) * seconds / 20)
        return 2 * lanes * _CHAINS * threads * max(rate(executor, rounds) for _ in range(20))
