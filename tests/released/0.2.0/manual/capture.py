# ruff: noqa
import treadle as td
import treadle.nn.functional as F
from treadle import nn

model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
opt = td.optim.AdamW(model.parameters(), lr=1e-3)


def loss_fn(x, y):
    logits = model(x)
    return {"loss": F.cross_entropy(logits, y), "hits": (logits.argmax(1) == y).sum()}


train = td.capture_step(loss_fn, opt, max_grad_norm=1.0)
x, y = td.randn(32, 8), td.randint(4, (32,))
out = train(x, y)
print(out.loss, out.grad_norm, out["hits"])

average = [p.detach().clone() for p in model.parameters()]


@td.capture
def step(x, y, decay):
    opt.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    opt.step()
    with td.no_grad():
        for mean, p in zip(average, model.parameters()):
            mean.lerp_(p, 1 - decay)
    td.print("loss", loss)  # prints on every replay
    return loss


step(x, y, 0.99)

with td.profiler.counters() as counts:
    train(x, y)
assert (counts.launches, counts.traces, counts.compiles) == (1, 0, 0)

with td.profiler.profile() as profile:
    train(x, y)
print(profile.table())  # time per kernel, with your source lines
