# ruff: noqa
import treadle as td
import treadle.nn.functional as F
from treadle import nn

device = "cuda" if td.cuda.is_available() else "cpu"
model = nn.Linear(8, 4, device=device)
optimizer = td.optim.AdamW(model.parameters())
x, y = td.randn(32, 8, device=device), td.randint(4, (32,), device=device)


def loss_fn(x, y):
    with td.autocast(device, dtype=td.bfloat16):
        return F.cross_entropy(model(x), y)


train = td.capture_step(loss_fn, optimizer)
train(x, y)

scaler = td.amp.GradScaler(device)


@td.capture
def train(x, y):
    optimizer.zero_grad()
    with td.autocast(device, dtype=td.float16):
        loss = F.cross_entropy(model(x), y)
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)  # needed only before clipping
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    return loss.detach()


train(x, y)
