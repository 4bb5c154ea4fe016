# ruff: noqa
import treadle as td

model = td.nn.Linear(3, 1)
opt = td.optim.AdamW(model.parameters())
td.save({"model": model.state_dict(), "opt": opt.state_dict(), "step": 7}, "run.safetensors")

checkpoint = td.load("run.safetensors")
model.load_state_dict(checkpoint["model"])
