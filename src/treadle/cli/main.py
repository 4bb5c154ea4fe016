"""The commands and their options."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from treadle import system
from treadle.backends import cache
from treadle.cli import facts
from treadle.fabric.launcher import exec_script

#: A folder whose only module is a `torch` that turns into Treadle.
TORCH_PATH = Path(__file__).parent / "path"

#: What a machine or a setting that is not in order raises. Each says what to do.
_PROBLEMS = (OSError, RuntimeError, ValueError)

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
cache_app = typer.Typer()
app.add_typer(cache_app, name="cache")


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
        with _without_traceback():
            exec_script(devices, argv, environment)
    # A fresh interpreter takes this one's place, so `__main__`, signals, tracebacks and the exit
    # status are Python's own, and the script's worker processes find the same `torch`.
    system.replace_process([sys.executable, "--", *argv], environment)


@app.command()
def info() -> None:
    """Show what Treadle finds on this machine."""
    for label, describe in facts.ALL.items():
        try:
            text = describe()
        except _PROBLEMS as problem:
            text = f"none. {problem}"
        typer.echo(f"{label:<11}{text}")


@cache_app.callback(invoke_without_command=True)
def show_cache(context: typer.Context) -> None:
    """Show the cache of compiled kernels, or clear it."""
    if context.invoked_subcommand is None:
        with _without_traceback():
            typer.echo(facts.kernel_cache())


@cache_app.command()
def clear() -> None:
    """Delete the compiled kernels. Programs that are running are not disturbed."""
    with _without_traceback():
        kernels = cache.usage().kernels
        cache.clear()
    typer.echo(f"Deleted {kernels:,} kernels from {cache.directory().absolute()}")


@contextlib.contextmanager
def _without_traceback() -> Iterator[None]:
    try:
        yield
    except _PROBLEMS as problem:
        typer.echo(f"Error: {problem}", err=True)
        raise typer.Exit(1) from None
