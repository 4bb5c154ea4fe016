# ruff: noqa
import treadle as td
from treadle import autograd, nn

model = nn.Linear(3, 1)
optimizer = td.optim.SGD(model.parameters(), lr=0.1)

grads = td.gradients(model(td.randn(8, 3)).square().mean())
grads[model.bias] = td.zeros(1)  # also: in, get, pop, items
nn.utils.clip_grad_norm_(model.parameters(), 1.0, grads=grads)
optimizer.step(grads=grads)


class Cube(autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * 3 * x**2


x = td.randn(4, dtype=td.float64, requires_grad=True)
assert autograd.gradcheck(Cube.apply, x) and autograd.gradgradcheck(Cube.apply, x)

from treadle.utils.checkpoint import checkpoint

block = nn.Sequential(nn.Linear(3, 3), nn.GELU(), nn.Dropout(0.1), nn.Linear(3, 3))
y = checkpoint(block, td.randn(8, 3))

with autograd.checkpointing("balanced"):
    y = block(y)
y.backward()

import numpy as np
from treadle import static

main, startup = static.Program(), static.Program()
with static.program_guard(main, startup):
    x, y = static.data("x", [16, 3], "float32"), static.data("y", [16, 1], "float32")
    model = nn.Linear(3, 1)
    loss = nn.functional.mse_loss(model(x), y)
    static.minimize(td.optim.Adam(model.parameters(), lr=0.1), loss)

executor = static.Executor("cpu")
executor.run(startup)
feed = {"x": np.ones((16, 3)), "y": np.zeros((16, 1))}
for _ in range(10):
    value, grad = executor.run(main, feed, [loss, model.weight.name + "@GRAD"])
print(main)
