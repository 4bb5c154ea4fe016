"""A first program, which tools/check_install.py runs where nothing but Treadle is installed."""

import importlib
import shutil
import sys

import treadle as td
import treadle.nn.functional as F
from treadle import nn

assert td.__file__.startswith(sys.prefix)
assert not any(map(shutil.which, ["cc", "gcc", "clang", "ld", "as"]))

td.manual_seed(0)
x = td.randn(256, 8)
y = (x[:, 0] * x[:, 1] > 0).long()


def make_model():
    return nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 2))


def loss_fn(x, y):
    return F.cross_entropy(model(x), y)


model = make_model()
optimizer = td.optim.AdamW(model.parameters(), lr=0.01)
first = loss_fn(x, y).item()
for _ in range(20):
    optimizer.zero_grad()
    loss_fn(x, y).backward()
    optimizer.step()
eager = loss_fn(x, y).item()

train = td.capture_step(loss_fn, optimizer, max_grad_norm=1.0)
loader = td.utils.data.DataLoader(td.utils.data.TensorDataset(x, y), batch_size=64, shuffle=True)
for _ in range(30):
    for batch in loader:
        train(*batch)
assert first > eager > 0.1 > loss_fn(x, y).item()

td.save(model.state_dict(), "model.safetensors")
restored = make_model()
restored.load_state_dict(td.load("model.safetensors"))
assert td.equal(restored(x), model(x))

for name in ("distributions", "fabric", "flow", "func", "linalg", "profiler", "static", "testing"):
    importlib.import_module(f"treadle.{name}")

needing_extras = {
    "cupy": lambda: x.cuda(),
    "mpi4py": lambda: td.Fabric(devices=2).launch(),
    "tensorboardX": lambda: td.utils.tensorboard,
}
for package, feature in needing_extras.items():
    try:
        feature()
    except (ImportError, RuntimeError) as error:
        advice = " ".join([str(error), *getattr(error, "__notes__", [])])
        assert package in advice.partition("pip install")[2], advice
    else:
        raise AssertionError(f"{package} was not missed.")
