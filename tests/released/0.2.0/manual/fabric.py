# ruff: noqa
import os

import treadle as td
import treadle.nn.functional as F
from treadle import nn
from treadle.utils.data import DataLoader, TensorDataset

fabric = td.Fabric(precision="bf16-mixed", loggers=td.fabric.CSVLogger("runs"))
fabric.seed_everything(0)

x = td.randn(4096, 8)
model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 1))
model, opt = fabric.setup(model, td.optim.AdamW(model.parameters()))
loader = fabric.setup_dataloaders(DataLoader(TensorDataset(x, x[:, :1].sin()), 64, shuffle=True))
train = td.capture_step(lambda x, y: F.mse_loss(model(x), y), opt, max_grad_norm=1.0)

state = {"model": model, "opt": opt, "loader": loader, "epoch": 0}
if os.path.exists("last.safetensors"):
    fabric.load("last.safetensors", state)
while state["epoch"] < 3:
    for x, y in fabric.progress(loader, f"epoch {state['epoch']}"):
        fabric.log("loss", train(x, y).loss)
    state["epoch"] += 1
    fabric.save("last.safetensors", state)

for i, (x, y) in enumerate(loader):
    with fabric.no_backward_sync(model, enabled=i % 2 == 0):  # accumulate over two batches
        fabric.backward(F.mse_loss(model(x), y) / 2)
    if i % 2:
        fabric.clip_gradients(model, opt, max_norm=1.0)
        opt.step()
        opt.zero_grad()
