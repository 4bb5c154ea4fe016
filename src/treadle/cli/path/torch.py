"""What `import torch` finds under `treadle run --as-torch`. It replaces itself with Treadle."""

from treadle.cli.as_torch import install

install()
