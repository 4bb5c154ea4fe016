# ruff: noqa
import treadle as torch
import treadle.nn.functional as F
from treadle import nn

model = nn.Linear(8, 1)
optimizer = torch.optim.AdamW(model.parameters())
batches = [(torch.randn(32, 8), torch.randn(32, 1)) for _ in range(10)]

for x, y in batches:
    optimizer.zero_grad()
    loss = F.mse_loss(model(x), y)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()

train = torch.capture_step(lambda x, y: F.mse_loss(model(x), y), optimizer, max_grad_norm=1.0)
for x, y in batches:
    loss = train(x, y).loss
