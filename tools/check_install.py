"""Install Treadle as a user would, and use it outside the checkout, with no compiler on the PATH.

The Python that runs this needs mypy, to read the installed types, and PyTorch, to compare with.
"""

from __future__ import annotations

import resource
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MOST_MEGABYTES = 500
LARGEST_SHARE_OF_TORCH_IMPORT = 0.25


def run(*command: str | Path, cwd: Path, env: dict[str, str] | None = None) -> None:
    subprocess.run(command, cwd=cwd, env=env, check=True)


def use(home: Path) -> None:
    """Train through the `treadle` command, which finds only what is in its environment."""
    scripts = home / "venv" / "bin"
    bare = {"HOME": str(home), "PATH": str(scripts)}
    run(scripts / "treadle", "run", "train.py", cwd=home, env=bare)
    run(scripts / "treadle", "info", cwd=home, env=bare)
    run(scripts / "treadle", "cache", "clear", cwd=home, env=bare)


def megabytes(folder: Path) -> float:
    return sum(path.lstat().st_blocks for path in folder.rglob("*")) * 512 / 1e6


def import_seconds(python: str | Path, module: str, cwd: Path) -> float:
    """The least processor time of a few runs, which other work on the machine hardly changes."""

    def spent() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    def once() -> float:
        before = spent()
        # The idle threads of a BLAS would count too.
        run(python, "-c", f"import {module}", cwd=cwd, env={"OMP_NUM_THREADS": "1"})
        return spent() - before

    return min(once() for _ in range(3))


def check(home: Path) -> None:
    shutil.copytree(ROOT / "tests" / "installed", home, dirs_exist_ok=True)
    venv.create(home / "venv", with_pip=True, symlinks=True)
    python = home / "venv" / "bin" / "python"
    pip = (python, "-m", "pip", "--quiet")

    run(*pip, "wheel", "--no-deps", ROOT, cwd=home)
    run(*pip, "install", *home.glob("treadle-*.whl"), cwd=home)
    use(home)
    run(
        sys.executable,
        "-m",
        "mypy",
        "--strict",
        "--python-executable",
        python,
        "typed.py",
        cwd=home,
    )

    size = megabytes(home / "venv")
    own, torch = (
        import_seconds(python, "treadle", home),
        import_seconds(sys.executable, "torch", home),
    )
    print(f"The environment takes {size:.0f} MB.")
    print(f"Importing takes {own:.2f} s, and {torch:.2f} s for PyTorch.", flush=True)
    if size >= MOST_MEGABYTES or own >= LARGEST_SHARE_OF_TORCH_IMPORT * torch:
        sys.exit(f"Expected under {MOST_MEGABYTES} MB and a quarter of PyTorch's time.")

    # This is the last commit, so it also shows a file that git was never given.
    run(*pip, "install", "--force-reinstall", "--no-deps", f"git+{ROOT.as_uri()}", cwd=home)
    use(home)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="treadle-install-") as folder:
        check(Path(folder))
