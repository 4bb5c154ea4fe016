"""One rank: join the job, then run `SCRIPT`, `-m MODULE` or `-c CODE` as Python would.

The launcher overlooks a process that ends before it has joined, and the others would wait for ever.
"""

import runpy
import sys
from pathlib import Path
from types import ModuleType

from treadle.fabric.world import current_world


def _run_program() -> None:
    if sys.argv[0] == "-m":
        runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
    elif sys.argv[0] == "-c":
        main = sys.modules["__main__"] = ModuleType("__main__")
        exec(sys.argv.pop(1), vars(main))
    else:
        if not sys.flags.safe_path:
            sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    current_world()
    del sys.argv[0]
    try:
        _run_program()
    except SystemExit as request:
        if request.code:
            sys.exit(request.code)  # The world learns a status only from this function.
