"""All that `treadle.ops` offers as `treadle.name`: its declared functions, and each `__all__`.

Loading the modules also gives `Tensor` its methods, so they load here and now, lazy imports or not.
"""

import importlib
import os

from treadle.ops.declaration import functions_of


def _offered() -> dict[str, object]:
    offered: dict[str, object] = {}
    for stem, suffix in sorted(map(os.path.splitext, os.listdir(os.path.dirname(__file__)))):
        if suffix == ".py" and stem.isidentifier() and stem not in ("__init__", "functions"):
            module = importlib.import_module(f"treadle.ops.{stem}")
            offered |= {name: getattr(module, name) for name in getattr(module, "__all__", ())}
    return offered | functions_of("treadle.ops")


_OFFERED = _offered()
globals().update(_OFFERED)
__all__ = sorted(_OFFERED)
