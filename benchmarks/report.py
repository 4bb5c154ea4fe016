"""Turn the files of `python -m benchmarks --json` into Markdown tables and a chart."""

import argparse
import json
from pathlib import Path
from typing import NamedTuple

import matplotlib
from matplotlib.figure import Figure

from benchmarks.runners import PEERS
from benchmarks.timing import duration, markdown_head, markdown_row

#: For each dtype and workload, how many times as fast as the best peer the captured step should be.
TARGETS = {
    "float32": {
        "tiny": 5,
        "mlp": 2,
        "wide": 1.3,
        "cnn": 3.5,
        "gpt": 2.3,
        "lstm": 1.3,
        "pinn": 4,
        "resnet18": 1.5,
        "distilgpt2": 1.5,
    },
    "bfloat16": {"wide": 1.5, "cnn": 2.5, "gpt": 2.5},
    "float64": {"pinn": 2},
}
#: A step at this share of the FMA peak meets its target, whatever the ratio.
ENOUGH_OF_PEAK = 0.8

PEER_NAMES = {"torch": "PyTorch", "torch-compile": "torch.compile", "jax": "JAX"}
BAR, INK, FAINT = "#5b9bd5", "#1f2328", "#6e7781"


class Race(NamedTuple):
    """One workload of one file, with the runners that finished."""

    name: str
    dtype: str
    flops: float
    peak: float
    runners: dict[str, dict]

    def best_peer(self, key="median"):
        peers = [peer for peer in PEERS if peer in self.runners]
        return min(peers, key=lambda peer: self.runners[peer][key])

    @property
    def ratio(self):
        return self.runners[self.best_peer()]["median"] / self.runners["treadle"]["median"]

    @property
    def target(self):
        return TARGETS[self.dtype].get(self.name)

    @property
    def share_of_peak(self):
        """None in bfloat16, whose own peak is not measured."""
        if self.dtype == "bfloat16":
            return None
        return self.flops / self.runners["treadle"]["median"] / self.peak

    @property
    def met(self):
        return self.ratio >= self.target or (self.share_of_peak or 0) >= ENOUGH_OF_PEAK

    def shown(self, runner, key, form=duration):
        value = self.runners.get(runner, {}).get(key)
        return "" if value is None else form(value)


def read(paths):
    """The races by title. Where two files hold the same race, the later one counts."""
    groups = {}
    for path in paths:
        report = json.loads(path.read_text())
        title = report["dtype"]
        if report["seed"] is not None:
            title += f", sizes from seed {report['seed']}"
        if report["threads"] != 2:
            title += f", --threads {report['threads']}"
        for name, results in report["workloads"].items():
            runners = {runner: r for runner, r in results["runners"].items() if "error" not in r}
            if "treadle" not in runners or not runners.keys() & PEERS:
                raise ValueError(f"{path} has {list(runners)} for {name}, not treadle and a peer")
            if not results["sound"]:
                raise ValueError(f"in {path}, the runners of {name} failed or disagree")
            race = Race(name, report["dtype"], results["flops"], report["peak"], runners)
            groups.setdefault(title, {})[name] = race
    return {title: list(races.values()) for title, races in groups.items()}


def speed_row(race):
    share = race.share_of_peak
    return {
        "Workload": race.name,
        "Treadle": race.shown("treadle", "median"),
        **{label: race.shown(peer, "median") for peer, label in PEER_NAMES.items()},
        "vs best peer": f"**{race.ratio:.2f}x**",
        "Target": f"{race.target}x, {'met' if race.met else 'missed'}" if race.target else "",
        "Of peak": f"{share:.0%}" if share else "",
    }


def costs_row(race):
    def megabytes(runner):
        return race.shown(runner, "peak_bytes", lambda count: f"{count / 1e6:.0f} MB")

    eager, torch = (race.runners.get(runner) for runner in ("treadle-eager", "torch"))
    speedup = f"{torch['median'] / eager['median']:.2f}x" if eager and torch else ""
    return {
        "Workload": race.name,
        "Eager step": race.shown("treadle-eager", "median"),
        "vs PyTorch eager": speedup,
        "Cold start": race.shown("treadle", "first_call"),
        "Warm start": race.shown("treadle", "warm_first_call"),
        "JAX cold start": race.shown("jax", "first_call"),
        "Memory": megabytes("treadle"),
        "Leanest peer": megabytes(race.best_peer("peak_bytes")),
    }


def table(rows):
    """Markdown for dicts of cells by column, without the columns that are empty."""
    columns = [column for column in rows[0] if any(row[column] for row in rows)]
    lines = [markdown_row([row[column] for column in columns]) for row in rows]
    return "\n".join([markdown_head(columns), *lines])


def _draw_group(axes, title, races):
    for place, race in enumerate(races):
        axes.barh(place, race.ratio, 0.62, color=BAR)
        if race.target:
            axes.vlines(race.target, place - 0.42, place + 0.42, INK, linewidth=1.8)
        for x, text, style in (
            (1.02, f"{race.ratio:.2f}x", {"weight": "bold", "color": INK}),
            (1.15, PEER_NAMES[race.best_peer()], {"color": FAINT}),
        ):
            axes.text(x, place, text, transform=axes.get_yaxis_transform(), va="center", **style)
    axes.axvline(1, color=FAINT, linewidth=0.9, linestyle=(0, (3, 2)))
    axes.set_yticks(range(len(races)), [race.name for race in races])
    axes.set_ylim(len(races) - 0.5, -0.5)
    axes.set_title(title, loc="left", fontsize=10, weight="bold", pad=4)
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
    axes.grid(axis="x", color="#e6e8eb")
    axes.set_axisbelow(True)


def draw(groups, path):
    """One bar for each race, with a mark at its target."""
    counts = [len(races) for races in groups.values()]
    figure = Figure((7.5, 1 + 0.26 * sum(counts) + 0.3 * len(counts)), layout="constrained")
    panels = figure.subplots(len(counts), sharex=True, squeeze=False, height_ratios=counts)[:, 0]
    for axes, (title, races) in zip(panels, groups.items(), strict=True):
        _draw_group(axes, title, races)
    last = panels[-1]
    last.xaxis.set_major_formatter("{x:g}x")
    last.locator_params(axis="x", integer=True)
    last.set_xlabel("Dashed line: the best peer, named on the right. Black mark: the target.")
    last.xaxis.label.set_color(FAINT)
    figure.suptitle("Speed of a captured training step, relative to the best peer", weight="bold")
    # With no date and no random ids, the same measurements give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "treadle"}):
        figure.savefig(path, metadata={"Date": None})


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="file")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw here, as .svg or .png")
    args = parser.parse_args(arguments)
    try:
        groups = read(args.files)
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"expected the results of a race, but got {type(error).__name__}: {error}")
    for title, races in groups.items():
        print(f"### {title}\n")
        for row_of in speed_row, costs_row:
            print(table([row_of(race) for race in races]), end="\n\n")
    if args.chart:
        draw(groups, args.chart)


if __name__ == "__main__":
    main()
