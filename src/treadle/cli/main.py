"""The commands and their options."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from treadle.fabric.launcher import exec_script

#: A folder whose only module is a `torch` that turns into Treadle.
TORCH_PATH = Path(__file__).parent / "path"

app = typer.Typer(add_completion=False, no_args_is_help=True)


@app.callback()
def main() -> None:
    """PyTorch-shaped training, compiled into one native program per step."""


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    script: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="A Python file.")],
    args: Annotated[list[str] | None, typer.Argument(help="Passed on to the script.")] = None,
    as_torch: Annotated[
        bool, typer.Option("--as-torch", help="Make `import torch` give Treadle.")
    ] = False,
    devices: Annotated[int, typer.Option(min=1, help="Run as this many ranks.")] = 1,
) -> None:
    """Run a script. Everything after its name is passed on to it."""
    environment = dict(os.environ)
    if as_torch:
        folders = [str(TORCH_PATH), environment.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    argv = [str(script), *(args or [])]
    if devices > 1:
        exec_script(devices, argv, environment)
    # A fresh interpreter takes this one's place, so `__main__`, signals, tracebacks and the exit
    # status are Python's own, and the script's worker processes find the same `torch`.
    os.execve(sys.executable, [sys.executable, "--", *argv], environment)
