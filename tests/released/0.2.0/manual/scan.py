# ruff: noqa
import treadle as td

w = td.randn(16, 16, requires_grad=True)


def step(h, x):
    h = (h @ w + x).tanh()
    return h, h.sum(-1)  # the next carry, and this step's output


last, sums = td.scan(step, td.zeros(4, 16), td.randn(1000, 4, 16))  # [4, 16] and [1000, 4]
sums.mean().backward()  # sets w.grad

from treadle import nn
from treadle.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

lstm = nn.LSTM(8, 16, batch_first=True, bidirectional=True)


@td.capture
def encode(x, lengths):
    packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    hidden, (last, _) = lstm(packed)
    return pad_packed_sequence(hidden, batch_first=True, total_length=x.size(1))[0], last


hidden, last = encode(td.randn(3, 20, 8), td.tensor([5, 20, 11]))  # [3, 20, 32] and [2, 3, 16]
