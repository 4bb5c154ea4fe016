"""Run the tests as on another system: `arm` is Linux on AArch64 in qemu, `windows` is Wine.

    python tools/emulate.py SYSTEM [--short] [pytest's arguments]

It runs on Debian for x86-64. It installs the emulator if that is missing, which needs root, and
puts the other system's Python and libraries into .venv/systems.
"""

from __future__ import annotations

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
#: The newest that conda-forge has for both systems.
PYTHON = "3.14"
#: The tests that need no PyTorch, and take about a minute.
SHORT = ["tests/systems"]
_KERNELS_TO_MODELS = ["backends", "compiler", "ops", "capture", "nn", "models", "test_scan.py"]
_AROUND_THEM = [
    *("serialization", "data", "flow", "fabric", "optim", "released"),
    *("cli/test_compile.py", "cli/test_info.py", "cli/test_run.py"),
]
#: PyTorch's own tables of tests take minutes to load in an emulator.
_TOO_SLOW = ["ops/test_opinfo.py", "nn/test_moduleinfo.py", "optim/test_table.py"]
_FOR_SHORT_TESTS = ["pytest"]
_FOR_ALL_TESTS = [
    *("attrs", "easydict", "expecttest", "hypothesis", "ml_collections", "mpmath", "onnx"),
    *("pillow", "pytest-xdist", "python-box", "scikit-learn", "tensorboard", "tensorboardX"),
    *("torch==2.16.0", "transformers", "yacs"),
]
_NEOVERSE = """\
Features\t: fp asimd atomics fphp asimdhp asimdrdm asimddp
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x4
CPU part\t: 0xd0c
CPU revision\t: 1
"""


class System(NamedTuple):
    emulator: str
    debian_packages: list[str]
    conda_platform: str
    wheel_platform: str
    site_packages: str
    tests: list[str]
    #: Emulation is slow, so of so many tests one runs, unless `--one-in` says otherwise.
    one_in: int


SYSTEMS = {
    "arm": System(
        "qemu-aarch64-static",
        ["qemu-user-static", "libc6-arm64-cross", "libstdc++6-arm64-cross"],
        "linux-aarch64",
        "aarch64-manylinux_2_36",
        f"lib/python{PYTHON}/site-packages",
        _KERNELS_TO_MODELS,
        one_in=10,
    ),
    "windows": System(
        "wine",
        ["wine", "wine64", "binutils-mingw-w64-x86-64"],
        "win-64",
        "x86_64-pc-windows-msvc",
        "Lib/site-packages",
        _KERNELS_TO_MODELS + _AROUND_THEM,
        one_in=3,
    ),
}


def run(*command: str | Path, **environment: str) -> None:
    subprocess.run(command, check=True, env=os.environ | environment)


def make_up_for_wine(home: Path) -> None:
    """Wine 8 lacks two things that Windows has."""
    (home / "DLLs" / "_wmi.pyd").unlink(missing_ok=True)  # `platform` would abort in it
    # Extensions in Rust take their random bytes from this library.
    exports = home / "bcryptprimitives.def"
    exports.write_text("EXPORTS\nProcessPrng = advapi32.SystemFunction036\n")
    run("x86_64-w64-mingw32-ld", "--shared", "-e", "0", "-o", exports.with_suffix(".dll"), exports)


def install(system: System, home: Path, libraries: list[str]) -> None:
    if not shutil.which(system.emulator):
        run("apt-get", "update", "-qq")
        run("apt-get", "install", "-qqy", "--no-install-recommends", *system.debian_packages)
    if not (home / "conda-meta").exists():
        if not shutil.which("micromamba"):
            sys.exit("The other system's Python comes from conda-forge. Install micromamba.")
        where = ("--platform", system.conda_platform, "--prefix", home, "--channel", "conda-forge")
        run("micromamba", "create", "-qy", *where, f"python={PYTHON}", CONDA_OVERRIDE_GLIBC="2.36")
        if system.emulator == "wine":
            make_up_for_wine(home)
    # Unlike pip, uv chooses the dependencies of a wheel for the system that it is meant for.
    run(
        *(sys.executable, "-m", "uv", "pip", "install", "--quiet", "--system-certs"),
        *("--only-binary", ":all:", "--target", home / system.site_packages),
        *("--python-version", PYTHON, "--python-platform", system.wheel_platform),
        *("--requirements", ROOT / "pyproject.toml", *libraries),
    )
    # The source is used where it lies, but asks for its own version.
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    record = home / system.site_packages / "treadle-0.dist-info" / "METADATA"
    record.parent.mkdir(exist_ok=True)
    record.write_text(f"Metadata-Version: 2.1\nName: treadle\nVersion: {project['version']}\n")


def python_of(name: str, home: Path) -> tuple[list[str], dict[str, str]]:
    """The command that starts Python there, and its environment."""
    # These would name kernels for the machine that emulates.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # each process would parse PyTorch again
    if name == "windows":
        return ["wine", str(home / "python.exe")], environment | {
            "HF_HUB_DISABLE_SYMLINKS": "1",  # Wine 8 only pretends to make them
            "HF_HUB_ETAG_TIMEOUT": "600",  # Windows cannot wait as long as Linux may be told to
            "KMP_AFFINITY": "disabled",  # PyTorch's OpenMP would ask for what Wine 8 lacks
            "PYTHONPATH": f"Z:{ROOT / 'src'}",
            "WINEDEBUG": "-all",
            "WINEDLLOVERRIDES": "ucrtbase,msvcp140,vcruntime140=n,b;mscoree,mshtml=",
            "WINEPATH": f"Z:{home};Z:{home / 'Library' / 'bin'}",
            "WINEPREFIX": str(home / "wine"),
        }
    # qemu looks here first for each file. PyTorch would crash on this machine's /proc/cpuinfo.
    root = home / "root"
    (root / "proc").mkdir(parents=True, exist_ok=True)
    cores = (f"processor\t: {core}\n{_NEOVERSE}\n" for core in range(os.cpu_count() or 1))
    (root / "proc" / "cpuinfo").write_text("".join(cores))
    if not (root / "lib").exists():
        (root / "lib").symlink_to("/usr/aarch64-linux-gnu/lib")
    # Python takes this script for itself, so the processes that tests start are emulated too.
    script = home / "bin" / "emulated"
    qemu = f'qemu-aarch64-static -cpu neoverse-n1 -L {shlex.quote(str(root))} -0 "$0"'
    script.write_text(f'#!/bin/sh\nexec {qemu} "$(dirname "$0")/python{PYTHON}" "$@"\n')
    script.chmod(0o755)
    return [str(script)], environment | {"PYTHONPATH": str(ROOT / "src")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("system", choices=SYSTEMS)
    parser.add_argument("--short", action="store_true", help="only the part that CI runs")
    options, arguments = parser.parse_known_args()
    system, home = SYSTEMS[options.system], (ROOT / ".venv/systems" / options.system).resolve()
    install(system, home, _FOR_SHORT_TESTS if options.short else _FOR_ALL_TESTS)
    tests = SHORT + ([] if options.short else [f"tests/{name}" for name in system.tests])
    python, environment = python_of(options.system, home)
    command = [*python, "-m", "pytest", "-q", "-rsf", "-o", f"testpaths={' '.join(tests)}"]
    command += [f"--ignore=tests/{name}" for name in _TOO_SLOW]
    # Python on Wine refuses a standard stream that is closed or an ordinary file.
    with subprocess.Popen(
        [*command, f"--one-in={system.one_in}", *arguments],
        cwd=ROOT,
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as tested:
        assert tested.stdout is not None
        while output := os.read(tested.stdout.fileno(), 4096):
            os.write(sys.stdout.fileno(), output)
    sys.exit(tested.returncode)


if __name__ == "__main__":
    main()
