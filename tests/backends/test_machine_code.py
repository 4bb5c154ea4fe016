import os
import re
import subprocess
import sys
import threading
import weakref

import ml_dtypes
import numpy as np
import pytest

from tests.graphs import arrays, graph_of
from tools import tile_throughput
from treadle import system
from treadle.backends.cpu import CPU, codegen, driver, isa, jit
from treadle.backends.cpu.linker import Linker
from treadle.backends.cpu.target import CpuTarget
from treadle.compiler import make_plan
from treadle.ir import dtypes
from treadle.ir.primitives.indexing import gather
from treadle.ir.primitives.pointwise import cast, erf, exp, log, sin, tanh
from treadle.ir.primitives.products import matmul
from treadle.ir.primitives.reductions import reduce_sum

ELF_MACHINES = {isa.NEON: 183, isa.AVX2: 62}
C_LIBRARY = {"sin", "sinf", system.YIELD}


def layer(x, weight, index):
    y = cast(matmul(x, weight, spec="mk,nk->mn"), dtype=x.dtype.compute)
    y = erf(log(exp(tanh(y)))) + sin(y)
    picked = gather(y, index, axis=0)
    return cast(picked, dtype=dtypes.float16), reduce_sum(y, axes=(1,)) < 0


@pytest.mark.parametrize("target", ELF_MACHINES, ids=lambda target: target.name)
@pytest.mark.parametrize("dtype", [np.float32, np.float64, ml_dtypes.bfloat16])
def test_kernels_emit_for_other_processors_and_call_only_the_c_library(target, dtype):
    modules = [emit(target) for emit in (driver.run_kernels, driver.work, driver.stop)]

    class Collector(Linker):
        def address(self, emit, *arguments):
            modules.append(emit(*arguments))
            return 1

    graph = graph_of(layer, *arrays((30, 21), (50, 21), np.zeros((9, 1), np.int64), dtype=dtype))
    plan = make_plan(graph, CpuTarget(target))
    Collector(plan, len(graph.inputs), target).link([plan.steps])
    assert len(modules) > 6
    for module in modules:
        (image,) = jit.object_codes(target, [module])
        assert int.from_bytes(image[18:20], "little") == ELF_MACHINES[target]
        assert not re.search(rb"__(trunc|extend|gnu)\w+", image), "a helper of the C compiler"
        assert set(re.findall(r"declare \S+ @(\w+)\(", module)) <= C_LIBRARY


@pytest.mark.parametrize("cpu", tile_throughput.PROCESSORS)
def test_no_neon_tile_spills_its_sums(cpu):
    for vectors in range(1, 6):
        loop = tile_throughput.inner_loop(isa.NEON._replace(cpu=cpu), vectors)
        assert loop.count("fmla") == isa.NEON.tile_rows(vectors) * vectors
        assert "[sp" not in loop


def test_new_sizes_reuse_machine_code():
    def compile_for(rows):
        CPU.compile(graph_of(lambda x, y: tanh(x) + y, *arrays((rows, 48), (48,))))
        return len(jit._loaded)

    compile_for(5)  # The loaded functions may be dropped in the middle of this one.
    assert compile_for(5) == compile_for(6) == compile_for(23)


def link_another():
    jit._link(*jit.object_codes(isa.host(), [driver.point()]))


def compiled_beside_a_helper(monkeypatch):
    """The modules that this process compiles, if it goes on only when the helper has finished."""
    modules = [driver.point(), driver.repeat(), driver.run_blocks(), driver.choose()]
    alone = [jit.object_codes(isa.host(), [module])[0] for module in modules]
    own, object_code = [], codegen.object_code

    def after_the_helper(machine, module):
        for thread in threading.enumerate():
            if thread.name == "treadle-compile":
                thread.join(60)
        own.append(module)
        return object_code(machine, module)

    monkeypatch.setattr(codegen, "object_code", after_the_helper)
    monkeypatch.setattr(codegen, "_TIME_FOR_A_HELPER", 1)
    monkeypatch.setattr(jit, "get_num_threads", lambda: 2)
    assert jit.object_codes(isa.host(), modules) == alone
    return own


def test_a_helper_process_makes_the_same_machine_code(monkeypatch):
    assert len(compiled_beside_a_helper(monkeypatch)) <= 1


@pytest.mark.parametrize(
    "broken", [(sys, "executable"), (codegen, "__file__")], ids=["start", "run"]
)
def test_a_helper_that_fails_leaves_its_work_to_the_caller(broken, monkeypatch, tmp_path):
    monkeypatch.setattr(*broken, str(tmp_path / "python"))
    assert len(compiled_beside_a_helper(monkeypatch)) == 4


def test_linkers_are_retired_and_their_code_runs_on():
    (x,) = arrays((5, 48))
    program = CPU.compile(graph_of(lambda x: sin(tanh(x)), x))
    first = weakref.ref(jit._linker(next(jit._numbers) // jit._LIBRARIES_PER_LINKER))
    for _ in range(2 * jit._LIBRARIES_PER_LINKER):
        link_another()
    assert first() is None
    np.testing.assert_allclose(program.run((x,))[0][0], np.sin(np.tanh(x)), rtol=1e-5)


def test_a_popular_function_moves_on_to_a_new_linker(monkeypatch):
    monkeypatch.setattr(jit, "_LOADED_FUNCTIONS", 4)
    first = jit.load(isa.host(), driver.stop, isa.host())
    for _ in range(4):
        link_another()
    assert jit.load(isa.host(), driver.stop, isa.host()) is not first


PROGRAM = """
import treadle as td
x = td.arange(40_000.0).reshape(200, 200) / 40_000
print((x @ x).tanh().sum().item())
"""


def run_with_cache(folder):
    environment = {**os.environ, "TREADLE_CACHE_DIR": str(folder)}
    return subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment, timeout=120)


def test_a_damaged_cache_costs_only_a_recompile(tmp_path):
    expected = run_with_cache(tmp_path)
    files = {path: path.read_bytes() for path in sorted(tmp_path.rglob("*.kernel"))}
    assert len(files) > 4
    rng = np.random.default_rng(0)
    for number, (path, content) in enumerate(files.items()):
        flipped = bytearray(content)
        flipped[rng.integers(len(content))] ^= 0x10
        another = list(files.values())[number - 1]
        path.write_bytes([flipped, content[: len(content) // 2], b"", another][number % 4])
    assert run_with_cache(tmp_path) == expected
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.kernel")} == files


def test_a_cache_that_cannot_be_written_costs_only_a_recompile(tmp_path):
    (tmp_path / "file").touch()  # permissions would not stop root
    assert run_with_cache(tmp_path / "file" / "cache") == run_with_cache(tmp_path / "cache")
