"""Data parallelism in which each rank keeps, and updates with, a part of the optimizer's state.

A parameter of n elements is flattened, padded with zeros and cut into one piece of ceil(n / ranks)
for each rank. So the shares are equal however unequal the parameters are.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from treadle.core.fused import Fused
from treadle.core.mode import using
from treadle.core.tensor import Tensor
from treadle.fabric.collectives import all_gather, flat_block, parts_of
from treadle.fabric.strategies import DDPStrategy, parameters_of
from treadle.fabric.world import World
from treadle.ir.rounding import ceil_div
from treadle.nn.parameter import settled
from treadle.ops.joining import cat
from treadle.optim import Optimizer
from treadle.optim.groups import ParamGroup
from treadle.optim.rule import RuleOptimizer


class ShardedStrategy(DDPStrategy):
    """As `DDPStrategy`, but each rank updates a piece of each weight, and they swap the pieces."""

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        is_elementwise = isinstance(optimizer, RuleOptimizer) and optimizer.is_elementwise
        if not is_elementwise or type(optimizer).step is not RuleOptimizer.step:
            raise TypeError(
                "Fabric: strategy='sharded' expected an optimizer that updates each element on its "
                f"own, such as AdamW or SGD, but got {type(optimizer).__name__}. Use 'ddp'."
            )
        self._keep_own_pieces(optimizer)
        return super().setup_optimizer(optimizer)

    def _keep_own_pieces(self, optimizer: Optimizer) -> None:
        for state in optimizer.state.values() if self.world.size > 1 else ():
            for name in _elementwise(optimizer, state):
                state[name] = settled(_piece(state[name], world=self.world))

    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        if self.world.size == 1:
            return super().optimizer_step(optimizer, **kwargs)
        return optimizer._with_hooks(self._step)(optimizer, **kwargs)

    def _step(
        self,
        optimizer: RuleOptimizer,
        closure: Callable[[], Any] | None = None,
        grads: Mapping[Tensor, Tensor] | None = None,
    ) -> Any:
        with using(grad=True):
            loss = None if closure is None else closure()
        for group in optimizer.param_groups:
            group.read_tensors()
        with using(grad=False):
            pieces = {
                p: self._updated_piece(optimizer, group, p, grad)
                for group in optimizer.param_groups
                for p in group["params"]
                if (grad := p.grad if grads is None else grads.get(p)) is not None
            }
            if pieces:
                _assemble(*pieces, *pieces.values(), world=self.world)
        return loss

    def _updated_piece(
        self, optimizer: RuleOptimizer, group: ParamGroup, p: Tensor, grad: Tensor
    ) -> Tensor:
        piece = _piece(p, world=self.world)
        grad = _piece(optimizer._fitting(p, "gradient", grad), world=self.world)
        for name, fill in optimizer._first_state(group, optimizer.state.get(p, {})).items():
            if name not in optimizer.state.get(p, {}):
                with using(trace=None):
                    optimizer.state[p][name] = optimizer._filled_state(piece, name, fill)
        optimizer._update_parts(group, piece, grad, optimizer._state_for(group, p))
        return piece

    def get_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """All ranks must call it, since it gathers their pieces."""
        whole, parameters = optimizer.state_dict(), parameters_of(optimizer)
        for number, state in whole["state"].items() if self.world.size > 1 else ():
            for name in _elementwise(optimizer, state):
                purpose = "the state_dict() of a sharded optimizer"
                block = all_gather(flat_block([state[name]]), world=self.world, purpose=purpose)
                (pieces,) = parts_of(block, [state[name]])
                state[name] = _joined(pieces, parameters[number]).clone()
        return whole

    def set_optimizer_state(self, optimizer: Optimizer, state: Mapping[str, Any]) -> None:
        optimizer.load_state_dict(state)
        self._keep_own_pieces(optimizer)


def _elementwise(optimizer: Any, state: Mapping[str, Any]) -> list[str]:
    """The names of the state that has a number for each element of its parameter."""
    return [
        name
        for name, x in state.items()
        if isinstance(x, Tensor) and name not in optimizer._scalars
    ]


@Fused
def _piece(x: Tensor, *, world: World) -> Tensor:
    length = ceil_div(x.numel(), world.size)
    own = x.reshape(-1)[world.rank * length : (world.rank + 1) * length]
    return cat([own, x.new_zeros(length - len(own))]) if len(own) < length else own.clone()


def _joined(pieces: Tensor, like: Tensor) -> Tensor:
    """The whole of `pieces`, [ranks, length], without the padding."""
    return pieces.reshape(-1)[: like.numel()].reshape(like.shape)


@Fused
def _assemble(*tensors: Tensor, world: World) -> None:
    """Given parameters and then this rank's piece of each, fill them with all ranks' pieces."""
    parameters, pieces = tensors[: len(tensors) // 2], tensors[len(tensors) // 2 :]
    block = all_gather(flat_block(pieces), world=world, purpose="a sharded update")
    for p, columns in zip(parameters, parts_of(block, pieces), strict=True):
        p.copy_(_joined(columns, p))
