"""All that `treadle.ops` offers as `treadle.name`: its declared functions, and each `__all__`.

Loading the modules also gives `Tensor` its methods, so they load here and now, lazy imports or not.
"""

import importlib
import pkgutil

import treadle.ops
from treadle.ops.declaration import functions_of


def _offered() -> dict[str, object]:
    offered: dict[str, object] = {}
    for found in pkgutil.iter_modules(treadle.ops.__path__, "treadle.ops."):
        if found.name != __name__:
            module = importlib.import_module(found.name)
            offered |= {name: getattr(module, name) for name in getattr(module, "__all__", ())}
    return offered | functions_of("treadle.ops")


_OFFERED = _offered()
globals().update(_OFFERED)
__all__ = sorted(_OFFERED)
