# ruff: noqa
import treadle as td
from treadle.utils.data import DataLoader, TensorDataset, random_split

images, labels = td.rand(1000, 28, 28), td.randint(10, (1000,))
training, validation = random_split(TensorDataset(images, labels), [0.9, 0.1])
loader = DataLoader(training, batch_size=128, shuffle=True)
x, y = next(iter(loader))  # [128, 28, 28] and [128]

td.save({"epoch": 0, "loader": loader.state_dict(), "rng": td.get_rng_state()}, "run.safetensors")

state = td.load("run.safetensors")  # later, with a loader that was built the same way
loader.load_state_dict(state["loader"])
td.set_rng_state(state["rng"])
for epoch in range(state["epoch"], 3):
    for x, y in loader:  # the first pass yields the batches that were left
        ...
