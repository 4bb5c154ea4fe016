"""A progress bar with the latest metrics and the throughput."""

from __future__ import annotations

import operator
import sys
import time
from collections.abc import Iterable, Iterator, Mapping

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

#: The seconds between two drawings. The loop itself draws, so no thread competes with a step.
_INTERVAL = 0.1


def shown[T](items: Iterable[T], description: str, metrics: Mapping[str, float]) -> Iterator[T]:
    """`items`, under a bar on standard error that shows what `metrics` holds at the time."""
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[status]}", markup=False),
    )
    console = Console(stderr=True, force_terminal=True)
    # Prints to a terminal go above the bar, and those to a pipe stay in their pipe.
    redirect = sys.stdout.isatty()
    with Progress(*columns, console=console, auto_refresh=False, redirect_stdout=redirect) as bar:
        task = bar.add_task(description, total=operator.length_hint(items) or None, status="")
        count, start = 0, time.monotonic()
        drawn = start

        def draw() -> None:
            parts = [f"{name} {value:.4g}" for name, value in metrics.items()]
            parts.append(f"{count / (time.monotonic() - start):,.1f} it/s")
            bar.update(task, completed=count, status="  ".join(parts), refresh=True)

        for item in items:
            yield item
            count += 1
            if time.monotonic() - drawn > _INTERVAL:
                draw()
                drawn = time.monotonic()
        draw()
