"""Settings for the whole test run."""

import os
import signal
import sys
import tempfile
import zlib

import pytest

import treadle.compiler
from tests.systems.skips import ON_WINDOWS


def pytest_configure(config):
    # A shell starts a job in the background with Ctrl-C ignored, and some tests send it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # The workers of pytest-xdist inherit the directory, and so share compiled kernels.
    if not hasattr(config, "workerinput"):
        cache = tempfile.TemporaryDirectory(prefix="treadle-tests-")
        config.add_cleanup(cache.cleanup)
        os.environ["TREADLE_CACHE_DIR"] = cache.name


def pytest_addoption(parser):
    parser.addoption("--one-in", type=int, default=1, help="run a fixed sample of one in so many")


def pytest_collection_modifyitems(config, items):
    def is_sampled(item):
        in_sample = zlib.crc32(item.nodeid.encode()) % config.getoption("--one-in") == 0
        return in_sample or item.nodeid.startswith(("tests/systems", "tests/models"))

    items[:] = filter(is_sampled, items)
    for reason, names in ON_WINDOWS.items() if sys.platform == "win32" else ():
        for item in items:
            if any(name in item.nodeid for name in names):
                item.add_marker(pytest.mark.skip(reason))


@pytest.fixture(scope="session", autouse=True)
def _validate_after_each_compiler_pass():
    treadle.compiler.VALIDATE = True


@pytest.fixture(scope="session", autouse=True)
def _oracle_on_one_thread():
    """PyTorch's idle threads spin, which would take the cores from Treadle's."""
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
