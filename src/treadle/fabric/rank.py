"""One rank of `treadle run --devices N`: join the job, then run the script.

The launcher overlooks a process that ends before it has joined, and the others would wait for ever.
"""

import runpy
import sys
from pathlib import Path

from treadle.fabric.world import current_world

if __name__ == "__main__":
    current_world()
    del sys.argv[0]
    sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
    runpy.run_path(sys.argv[0], run_name="__main__")
