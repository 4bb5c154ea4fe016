# ruff: noqa
import treadle as td
from treadle import nn

x = td.randn(4096, 32)
data = td.utils.data.TensorDataset(x, x[:, :10].argmax(1))
model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10))
optimizer = td.optim.AdamW(model.parameters(), lr=0.01)

train = td.capture_step(lambda x, y: nn.functional.cross_entropy(model(x), y), optimizer)
for epoch in range(5):
    for x, y in td.utils.data.DataLoader(data, batch_size=128, shuffle=True):
        loss = train(x, y).loss  # forward, backward and update
    print(epoch, loss.item())
