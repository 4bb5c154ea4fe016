"""A softmax over very many classes, which spends less on the rare ones."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from treadle.core.tensor import Tensor
from treadle.ir.dtypes import DType
from treadle.ir.primitives.selection import Sites, check_range
from treadle.nn.containers import ModuleList, Sequential
from treadle.nn.functional.common import require_integers, require_rank, require_shape
from treadle.nn.linear import Linear
from treadle.nn.module import Module
from treadle.ops.elementwise import where
from treadle.ops.joining import cat


class Likelihood(NamedTuple):
    #: The log-probability of each target.
    output: Tensor
    #: Minus their mean.
    loss: Tensor


class AdaptiveLogSoftmaxWithLoss(Module):
    """The adaptive softmax of Grave et al. Classes must be numbered by falling frequency.

    A head chooses among the classes below `cutoffs[0]` and a cluster for each further stretch.
    Each cluster's classes are scored through `div_value` times fewer features than the last one's.
    """

    def __init__(
        self,
        in_features: int,
        n_classes: int,
        cutoffs: Sequence[int],
        div_value: float = 4.0,
        head_bias: bool = False,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        if not cutoffs or any(a >= b for a, b in itertools.pairwise([0, *cutoffs, n_classes])):
            raise ValueError(
                f"AdaptiveLogSoftmaxWithLoss: expected cutoffs that rise from 1 to at most "
                f"{n_classes - 1}, but got {cutoffs}."
            )
        self.in_features = in_features
        self.n_classes = n_classes
        self.cutoffs = [*cutoffs, n_classes]
        self.head = Linear(in_features, cutoffs[0] + len(cutoffs), head_bias, device, dtype)
        self.tail = ModuleList()
        for number, (low, high) in enumerate(itertools.pairwise(self.cutoffs), 1):
            width = int(in_features // div_value**number)
            sizes = itertools.pairwise((in_features, width, high - low))
            self.tail.append(Sequential(*(Linear(a, b, False, device, dtype) for a, b in sizes)))

    def forward(self, input_: Tensor, target_: Tensor) -> Likelihood:
        name = type(self).__name__
        require_rank(name, input_, 1, 2)
        require_integers(name, "class indices", target_)
        require_shape(name, input_.shape[:-1], target=target_)
        x, target = input_.reshape(-1, input_.size(-1)), target_.long().reshape(-1)
        check_range((self.n_classes,), [target], Sites((0,), name, wraps=False))
        head = self.head(x).log_softmax(1)
        choice, output = target, head.new_zeros(target.shape)
        for number, (low, high) in enumerate(itertools.pairwise(self.cutoffs)):
            inside = (target >= low) & (target < high)
            rows, choice = inside.nonzero()[:, 0], where(inside, self.cutoffs[0] + number, choice)
            within = self.tail[number](x[rows]).log_softmax(1).gather(1, target[rows, None] - low)
            output = output.index_add(0, rows, within[:, 0])
        output = output + head.gather(1, choice[:, None])[:, 0]
        return Likelihood(output.reshape(target_.shape), -output.mean())

    def log_prob(self, input: Tensor) -> Tensor:
        """The log-probabilities of all classes."""
        head, first = self.head(input).log_softmax(-1), self.cutoffs[0]
        clusters = (
            tail(input).log_softmax(-1) + head[..., first + number, None]
            for number, tail in enumerate(self.tail)
        )
        return cat([head[..., :first], *clusters], -1)

    def predict(self, input: Tensor) -> Tensor:
        """The most likely class."""
        return self.log_prob(input).argmax(-1)
