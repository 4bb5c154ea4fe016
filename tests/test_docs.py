"""The Python blocks of the README and the manual run as they stand, each page as one script."""

import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import treadle as td

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```", re.MULTILINE | re.DOTALL)

#: The only two pages that are no scripts for every machine.
NEEDS_A_GPU = ROOT / "docs" / "gpu.md"
GUIDE = ROOT / "docs" / "adding-an-op.md"

PAGES = [
    page
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if page != GUIDE and "```python" in page.read_text()
]


def script_of(page):
    """The code of a page, with each line where it stands there, for the sake of tracebacks."""
    text, script = page.read_text(), ""
    for block in BLOCK.finditer(text):
        script += "\n" * (text.count("\n", 0, block.start(2)) - script.count("\n"))
        script += textwrap.dedent(block[2])
    return script


def python(*arguments, folder, **environment):
    command = [sys.executable, *arguments]
    done = subprocess.run(
        command, cwd=folder, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_runs_without_errors_or_warnings(page, tmp_path):
    if page == NEEDS_A_GPU and not td.cuda.is_available():
        pytest.skip("it needs a GPU")
    script = tmp_path / f"{page.stem}_page.py"
    script.write_text(script_of(page))
    python("-W", "error::UserWarning", "-W", "error::RuntimeWarning", script, folder=tmp_path)


def test_the_guide_adds_an_operation_in_one_source_file_and_one_record(tmp_path):
    for part in "src", "tests/ops":
        shutil.copytree(ROOT / part, tmp_path / part)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)

    def follow(block, landmark, replacement):
        """A block's first line is a comment that names its file."""
        comment, code = block.split("\n", 1)
        path = tmp_path / comment.removeprefix("# ")
        path.write_text(path.read_text().replace(landmark, replacement.format(code)))

    source, record = (block[2] for block in BLOCK.finditer(GUIDE.read_text()))
    follow(source, "def _erfinv_slope", "{}\n\ndef _erfinv_slope")
    follow(record, "CASES = [", "CASES = [{},")

    assert not hasattr(td, "log_odds"), "The guide needs an operation that Treadle lacks."
    tests = ["-m", "pytest", "-v", "tests/ops/test_records.py", "-k", "log_odds"]
    report = python(*tests, folder=tmp_path, PYTHONPATH=str(tmp_path / "src"))
    for name in "values_and_gradients_match_pytorch", "compiled_equals_eager":
        assert re.search(rf"test_{name}\[.*log_odds.*PASSED", report)
