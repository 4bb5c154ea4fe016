import re
import runpy
from pathlib import Path


def test_the_example_learns_the_circle_both_ways(tmp_path, capsys):
    main = runpy.run_path(Path(__file__).parents[2] / "examples" / "flow_matching.py")["main"]
    main(["--steps", "600", "--seeds", "1", "--plot", str(tmp_path / "plot.png")])
    true, plain, cdc = map(float, re.findall(r"distance ([\d.]+)", capsys.readouterr().out))
    assert true == 0
    assert max(plain, cdc) < 0.15  # Gaussian noise lies at 0.55
    assert (tmp_path / "plot.png").stat().st_size > 0
