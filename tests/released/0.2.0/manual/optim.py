# ruff: noqa
import treadle as td
from treadle import nn

model = nn.Linear(8, 1)
loader = [(td.randn(32, 8), td.randn(32, 1)) for _ in range(10)]


def loss_fn(x, y):
    return nn.functional.mse_loss(model(x), y)


optimizer = td.optim.AdamW(model.parameters(), lr=1e-3)
schedule = td.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=len(loader))
train = td.capture_step(loss_fn, optimizer, max_grad_norm=1.0)
for x, y in loader:
    train(x, y)
    schedule.step()

grads = td.gradients(loss_fn(x, y))
nn.utils.clip_grad_norm_(model.parameters(), 1.0, grads=grads)
optimizer.step(grads=grads)

optimizer = td.optim.LBFGS(model.parameters(), line_search_fn="strong_wolfe")


@td.capture
def closure():
    optimizer.zero_grad()
    loss = loss_fn(x, y)
    loss.backward()
    return loss.detach()


optimizer.step(closure)
