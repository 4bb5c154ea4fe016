# ruff: noqa
import treadle as td
import treadle.nn.functional as F
from treadle import nn


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


model = nn.Sequential(nn.Embedding(100, 32), Block(32), nn.Linear(32, 100))
logits = model(td.randint(100, (4, 16)))  # [4, 16, 100]
