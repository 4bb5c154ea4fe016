"""Where `Fabric.log` writes numbers. Only rank 0 calls a logger."""

from __future__ import annotations

import atexit
import csv
import functools
import io
import itertools
import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, Any, final

from treadle.fabric.world import World, current_world
from treadle.serialization.atomic import replacing

#: A spreadsheet would run a cell that starts so, unless an apostrophe stands before it. A name that
#: has apostrophes there already gets one more, so that it stays apart from the one without.
_FORMULA = re.compile(r"'*(\s*[=+\-@]|[\t\r\n])")

#: The numbered folders that this process has taken, and the kinds of logger that write to each.
_taken: dict[str, set[type]] = {}


class Logger(ABC):
    """Anything with `log_metrics` serves as a logger; this class names the usual methods."""

    @abstractmethod
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        """Record the numbers of one step."""

    @abstractmethod
    def log_hyperparams(self, params: Any) -> None:
        """Record the settings of a run: a dict, or an object such as `argparse` returns."""

    @abstractmethod
    def finalize(self, status: str = "success") -> None:
        """Write out what is pending. Logging may go on afterwards."""


class _FolderLogger(Logger):
    """Writes into `root_dir/name/version_N`, by default with the first N that is not taken."""

    def __init__(
        self,
        root_dir: str | os.PathLike[str],
        name: str = "logs",
        version: int | str | None = None,
    ) -> None:
        self.root_dir, self.name = os.fspath(root_dir), name
        if version is not None:
            self.version = version
        found = Path(self.root_dir, name).glob("version_*")
        numbers = (re.fullmatch(r"version_(\d+)", x.name) for x in found)
        self._first_free = max((int(match[1]) for match in numbers if match), default=-1) + 1
        #: The step of a call that names none.
        self._next_step = 0

    @functools.cached_property
    def version(self) -> int | str:
        """Rank 0 takes a number by making its folder, which only one process can do.

        Loggers of different kinds that were made together share theirs.
        """
        number = self._first_free
        while not self._takes(os.path.abspath(self._folder(number))):
            number += 1
        return number

    def _takes(self, folder: str) -> bool:
        is_first = current_world().rank == 0
        if folder not in _taken or (is_first and not os.path.isdir(folder)):
            try:
                if is_first:
                    os.makedirs(folder)
            except FileExistsError:
                return False
            _taken[folder] = set()
        is_free = type(self) not in _taken[folder]
        _taken[folder].add(type(self))
        return is_free

    def _folder(self, version: int | str) -> str:
        leaf = version if isinstance(version, str) else f"version_{version}"
        return os.path.join(self.root_dir, self.name, leaf)

    @functools.cached_property
    def log_dir(self) -> str:
        """The folder that it writes to."""
        return self._folder(self.version)

    def _file(self, name: str) -> Path:
        os.makedirs(self.log_dir, exist_ok=True)
        return Path(self.log_dir, name)

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if current_world().rank == 0:
            step = self._next_step if step is None else step
            self._next_step = step + 1
            self._write({str(name): float(value) for name, value in metrics.items()}, step)

    @abstractmethod
    def _write(self, metrics: dict[str, float], step: int) -> None: ...

    def log_hyperparams(self, params: Any) -> None:
        if current_world().rank == 0:
            settings = dict(params) if isinstance(params, Mapping) else vars(params)
            self._file("hparams.json").write_text(json.dumps(settings, indent=2, default=str))


def agree_on_folders(loggers: Iterable[Any], world: World) -> None:
    """Give all ranks the folders of rank 0's loggers, which another job may have pushed on."""
    if world.size > 1:
        own = [logger for logger in loggers if isinstance(logger, _FolderLogger)]
        places = [(x.version, x.log_dir) for x in own] if world.rank == 0 else []
        for logger, place in zip(own, world.broadcast("setup of loggers", places), strict=False):
            logger.version, logger.log_dir = place


@final
class CSVLogger(_FolderLogger):
    """A row of `metrics.csv` for each call, written at once. An existing file is continued."""

    @functools.cached_property
    def _path(self) -> Path:
        return self._file("metrics.csv")

    @functools.cached_property
    def _columns(self) -> list[str]:
        """Writing the file again ends a row that a kill has cut short, and escapes every name."""
        self._path.touch()
        with self._open("r") as file:
            columns = [_unescaped(cell) for cell in next(csv.reader(file), ["step"])]
        if "step" not in columns:
            raise ValueError(
                f"CSVLogger: cannot continue {self._path}: expected a column 'step' among names "
                f"that commas separate, but its first line has {columns}. Use a new version."
            )
        return self._rewrite(columns)

    def _open(self, mode: str) -> IO[str]:
        # A spreadsheet that saves the file may put a byte order mark before it.
        return self._path.open(mode, newline="", encoding="utf-8-sig" if mode == "r" else "utf-8")

    def _write(self, metrics: dict[str, float], step: int) -> None:
        row = {"step": step, **metrics}
        if new := [name for name in row if name not in self._columns]:
            self._columns = self._rewrite([*self._columns, *new])
        with self._open("a") as file:
            csv.DictWriter(file, self._columns).writerow(row)

    def _rewrite(self, columns: list[str]) -> list[str]:
        """Put the rows under the heading `columns`, which begins as theirs did. Return it."""
        writer = csv.writer(text := io.StringIO())
        writer.writerow(map(_escaped, columns))
        with self._open("r") as file:
            for row in filter(None, itertools.islice(csv.reader(file), 1, None)):
                writer.writerow(row + [""] * (len(columns) - len(row)))
        content = text.getvalue().encode()
        with replacing(self._path, len(content)) as replacement:
            replacement.write(content)
        return columns

    def finalize(self, status: str = "success") -> None:
        """No row is ever pending."""


def _escaped(name: str) -> str:
    return f"'{name}" if _FORMULA.match(name) else name


def _unescaped(cell: str) -> str:
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell


@final
class TensorBoardLogger(_FolderLogger):
    """Event files for TensorBoard. This needs the `tensorboard` extra."""

    @functools.cached_property
    def experiment(self) -> Any:
        """The `SummaryWriter`, for images, histograms and the like. Use it on rank 0."""
        from treadle.utils.tensorboard import SummaryWriter  # an optional dependency

        atexit.register(self.finalize)
        return SummaryWriter(self.log_dir)

    def _write(self, metrics: dict[str, float], step: int) -> None:
        for name, value in metrics.items():
            self.experiment.add_scalar(name, value, step)

    def finalize(self, status: str = "success") -> None:
        if writer := vars(self).pop("experiment", None):
            atexit.unregister(self.finalize)
            writer.close()
