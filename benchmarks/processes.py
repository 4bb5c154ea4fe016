"""Start workers, each with the same cores and settings, and compare what they computed."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np


class WorkerError(Exception):
    """A worker failed. The message is the end of what it printed."""


def keep_to_cores(count):
    if hasattr(os, "sched_setaffinity"):
        # Workers inherit this, and it is the only limit that XLA's thread pool follows.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:count])


def empty_cache():
    return tempfile.TemporaryDirectory(prefix="treadle-benchmark-")


def in_worker(job, threads, cache):
    """The result of `job` from a new process, with all caches of compiled code under `cache`."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS_")}
    env |= dict.fromkeys(["TREADLE_NUM_THREADS", "OMP_NUM_THREADS"], str(threads))
    env |= {
        "TREADLE_CACHE_DIR": f"{cache}/treadle",
        "TORCHINDUCTOR_CACHE_DIR": f"{cache}/torch",
        "JAX_COMPILATION_CACHE_DIR": f"{cache}/jax",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_PLATFORMS": "cpu",
    }
    command = [sys.executable, "-m", "benchmarks.worker", json.dumps(job)]
    root = Path(__file__).parent.parent
    done = subprocess.run(command, env=env, cwd=root, capture_output=True, text=True)
    if done.returncode:
        ending = "\n".join(done.stderr.strip().splitlines()[-6:])
        raise WorkerError(ending or f"exit status {done.returncode}")
    return json.loads(done.stdout.splitlines()[-1])


def disagreements(results, tolerance, key="losses"):
    """A complaint about each runner whose numbers under `key` are not those of the first."""
    for runner, result in results.items():
        first = next(iter(results))
        got, expected = result[key], results[first][key]
        if not np.allclose(got, expected, rtol=0, atol=tolerance * np.abs(expected).max()):
            yield f"{runner} has the {key} {got}, but {first} has {expected}"
