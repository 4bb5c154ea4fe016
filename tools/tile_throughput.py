"""What llvm-mca predicts for the inner loop of each NEON register tile.

python tools/tile_throughput.py [the name of llvm-mca]
"""

import re
import subprocess
import sys

import llvmlite.binding as llvm

from treadle.backends.cpu import codegen, isa, jit, microkernels
from treadle.ir.dtypes import float32

PROCESSORS = ("apple-m1", "neoverse-n1", "neoverse-v2")


def inner_loop(target: isa.Isa, vectors: int) -> str:
    """The assembly of the loop over the depth."""
    rows, lanes = target.tile_rows(vectors), target.lanes(float32)
    module = llvm.parse_assembly(microkernels.tile(float32, lanes, rows, vectors, False, False))
    module.triple = target.triple
    assembly = codegen.target_machine(jit.machine_of(target)).emit_assembly(module)
    blocks = re.split(r"\n\.LBB\w+:", assembly)
    return re.split(r"\n\s+(?:b\.\w+|cbnz)\s", max(blocks, key=lambda x: x.count("fmla")))[0]


def main(mca: str = "llvm-mca") -> None:
    for cpu in PROCESSORS:
        target = isa.NEON._replace(cpu=cpu)
        for vectors in range(1, 6):
            loop = inner_loop(target, vectors)
            command = [mca, "-mtriple=aarch64", f"-mcpu={cpu}", "-iterations=100"]
            report = subprocess.check_output(command, input=loop, text=True)
            (cycles,) = re.findall(r"Total Cycles:\s+(\d+)", report)
            rate = 100 * loop.count("fmla") / int(cycles)
            print(f"{cpu} {target.tile_rows(vectors)}x{vectors}: {rate:.1f} multiply-adds a cycle")


if __name__ == "__main__":
    main(*sys.argv[1:])
