"""State dicts that come from another kind of optimizer."""

from itertools import permutations

import pytest

import treadle as td
from treadle.optim import SGD, Adadelta, Adagrad, Adam, Adamax, RMSprop


@pytest.mark.parametrize(
    ("saver", "loader"), list(permutations([SGD, Adam, Adamax, RMSprop, Adagrad, Adadelta], 2))
)
def test_the_state_of_another_kind_of_optimizer_is_refused(saver, loader):
    p = td.ones(2, requires_grad=True)
    source, optimizer = saver([p], lr=0.5), loader([p])
    source.step(grads={p: td.ones(2)})
    before = optimizer.state_dict()
    with pytest.raises(ValueError, match="another kind of optimizer"):
        optimizer.load_state_dict(source.state_dict())
    assert optimizer.state_dict() == before
