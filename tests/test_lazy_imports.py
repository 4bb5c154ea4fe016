"""Under `-X lazy_imports=all`, an import that is there for its side effects never runs."""

import subprocess
import sys

import pytest

PROGRAM = """
import treadle as td
from treadle import nn
from treadle.utils.data import DataLoader, TensorDataset

fabric = td.Fabric("cpu", loggers=td.fabric.TensorBoardLogger("runs"))
fabric.seed_everything(0)
x = td.randn(32, 1, 4)
model = nn.Sequential(nn.Conv1d(1, 2, 3), nn.GELU(), nn.Dropout(0.1), nn.Flatten(), nn.Linear(4, 1))
model, optimizer = fabric.setup(model, td.optim.AdamW(model.parameters(), lr=0.05))
schedule = td.optim.lr_scheduler.StepLR(optimizer, 5)
loader = DataLoader(TensorDataset(x, x.sum(2)), 16, shuffle=True, num_workers=1)

def loss(x, y):
    return -td.distributions.Normal(model(x), 1.0).log_prob(y).mean()

loss(x, x.sum(2)).backward()
optimizer.step()
train = td.capture_step(loss, optimizer, max_grad_norm=1.0)
for _ in range(4):
    for batch in loader:
        print(train(*batch).loss.item())
    schedule.step()
    fabric.log("rate", schedule.get_last_lr()[0])
fabric.save("last", state := {"model": model, "optimizer": optimizer, "schedule": schedule})
fabric.load("last", state)
print(td.load("last")["model"])
"""


@pytest.mark.skipif(sys.version_info < (3, 15), reason="it has no lazy imports")
def test_training_gives_the_same_results_when_all_imports_are_lazy(tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM)
    usual, lazy = (
        subprocess.check_output([sys.executable, *options, "train.py"], cwd=tmp_path, text=True)
        for options in ([], ["-X", "lazy_imports=all"])
    )
    losses = [float(line) for line in lazy.splitlines()[:8]]
    assert lazy == usual and sum(losses[-2:]) < sum(losses[:2])
