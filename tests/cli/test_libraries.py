"""Libraries that are written for PyTorch give its results under `--as-torch`.

Each script in libraries/ prints lines of a name and numbers. It runs once on each.
"""

import json
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parent / "libraries"
AS_TORCH = [sys.executable, "-m", "treadle", "run", "--as-torch"]


def reported(command, folder):
    folder.mkdir()
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return dict(json.loads(line) for line in result.stdout.splitlines() if line.startswith("["))


@pytest.mark.parametrize("script", sorted(SCRIPTS.glob("use_*.py")), ids=lambda path: path.stem)
def test_a_library_trains_as_on_pytorch(script, tmp_path):
    got = reported([*AS_TORCH, script], tmp_path / "treadle")
    expected = reported([sys.executable, script], tmp_path / "pytorch")
    assert expected
    assert got == {name: pytest.approx(x, rel=1e-3, abs=1e-5) for name, x in expected.items()}


@pytest.mark.parametrize("imports", ["torch, transformers", "lightning"])
def test_a_library_for_the_bridge_says_so(imports, tmp_path):
    (tmp_path / "transformers.py").write_text("")
    (tmp_path / "lightning.py").write_text("import torch")
    (tmp_path / "main.py").write_text(f"import {imports}")
    result = subprocess.run([*AS_TORCH, tmp_path / "main.py"], capture_output=True, text=True)
    assert "belongs to Treadle's bridge" in result.stderr
    assert 'torch.compile(model, backend="treadle")' in result.stderr
