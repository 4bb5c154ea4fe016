"""One number that changes whenever Treadle's own state does in a way that a recording may miss.

Modules, optimizers and tensors push their changes here, so that a captured call has one comparison
to make and not one for each attribute. A new epoch means "look again", not "trace again".
"""

from __future__ import annotations

import itertools

_numbers = itertools.count(1)
current = 0


def bump() -> None:
    """Call this after the change."""
    global current
    current = next(_numbers)
