"""What a user's type checker must see. tools/check_install.py gives this file to mypy."""

from typing import assert_type

import treadle as td
import treadle.nn.functional as F
from treadle import Tensor, nn


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layer = td.nn.Linear(3, 3)

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x).relu()


x, model = td.randn(3, 3), Net()
assert_type(x.sum(dim=0, keepdim=True).float(), Tensor)
assert_type((x @ x).relu().add_(1, alpha=2).T, Tensor)
assert_type(x.max(), Tensor)
assert_type(x.max(0).values, Tensor)
assert_type(td.min(x, dim=0).indices, Tensor)
assert_type(td.where(x == 0, 1 - x, F.gelu(x)), Tensor)
assert_type(x.size(0) + x.ndim, int)
assert_type(model(x), Tensor)

train = td.capture_step(lambda x: model(x).sum(), td.optim.AdamW(model.parameters()))
assert_type(train(x).loss, Tensor)
assert_type(td.static.Program().var("x"), Tensor)
assert_type(td.Fabric().world_size, int)

# Strict mypy reports each of these comments if the line has no error.
x.no_such_method()  # type: ignore[attr-defined]
x.add_(1, beta=2)  # type: ignore[call-arg]
td.check_tensors("a helper of the operations")  # type: ignore[attr-defined]
