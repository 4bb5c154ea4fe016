"""The report of a race shows what was measured, and nothing that cannot be trusted."""

import json
from xml.etree import ElementTree

import pytest

from benchmarks import report, soak


def race_file(path, medians, flops=1.0, sound=True):
    runners = {runner: {"median": median, "peak_bytes": 1e8} for runner, median in medians.items()}
    runners["torch-compile"] = {"error": "it failed"}
    workloads = {"mlp": {"flops": flops, "runners": runners, "sound": sound}}
    settings = {"dtype": "float32", "threads": 2, "seed": None, "peak": 10.0}
    path.write_text(json.dumps(settings | {"workloads": workloads}))
    return str(path)


@pytest.mark.parametrize(
    ("jax", "flops", "expected"),
    [
        (2.5, 1, "**2.50x** | 2x, met | 10%"),
        (1.5, 1, "**1.50x** | 2x, missed | 10%"),
        (1.5, 9, "**1.50x** | 2x, met | 90%"),
    ],
)
def test_a_target_is_met_by_the_ratio_or_by_the_peak(tmp_path, capsys, jax, flops, expected):
    report.main([race_file(tmp_path / "race.json", {"treadle": 1, "torch": 4, "jax": jax}, flops)])
    assert expected in capsys.readouterr().out


def test_the_chart_is_an_svg_of_the_latest_race(tmp_path):
    old = race_file(tmp_path / "old.json", {"treadle": 2, "jax": 3})
    new = race_file(tmp_path / "new.json", {"treadle": 1, "jax": 3})
    report.main([old, new, "--chart", str(tmp_path / "speed.svg")])
    chart = (tmp_path / "speed.svg").read_text()
    assert ElementTree.fromstring(chart).tag.endswith("svg")
    assert "3.00x" in chart
    assert "1.50x" not in chart


@pytest.mark.parametrize(
    ("medians", "sound", "complaint"),
    [
        ({"treadle": 1}, True, "not treadle and a peer"),
        ({"treadle": 1, "jax": 2}, False, "disagree"),
    ],
)
def test_a_race_without_a_fair_comparison_is_refused(tmp_path, capsys, medians, sound, complaint):
    with pytest.raises(SystemExit):
        report.main([race_file(tmp_path / "race.json", medians, sound=sound)])
    assert complaint in capsys.readouterr().err


@pytest.mark.parametrize("period", [7, 40, 67, 90])
def test_the_soak_tells_a_leak_from_a_cache_that_swings(period):
    allowed = soak.ALLOWED["mappings"]
    for phase in range(period):
        swing = [4000 + 2800 * ((i + phase) % period) / period for i in range(soak.SAMPLES)]
        assert soak.rise(swing) <= allowed
        assert soak.rise([x + 4 * i for i, x in enumerate(swing)]) > allowed
