"""Limited-memory BFGS."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import MappingProxyType
from typing import Any, final

from treadle.core.fused import Fused
from treadle.core.mode import using
from treadle.core.tensor import Tensor
from treadle.core.watched import WatchedDict
from treadle.nn.functional.common import require_choice
from treadle.nn.utils.vectors import parameters_to_vector, vector_to_parameters
from treadle.ops.complex import as_pairs
from treadle.ops.creation import zeros_like
from treadle.optim.groups import Number
from treadle.optim.line_search import Point, strong_wolfe
from treadle.optim.optimizer import Optimizer, Params

#: How many pairs of the history one program takes. Calls cost more than their arithmetic, but each
#: different count is another program.
_PAIRS_PER_CALL = 8
_STATE_KEYS = (
    *("func_evals", "n_iter", "d", "t", "prev_flat_grad", "prev_loss"),
    *("old_dirs", "old_stps", "ro", "H_diag"),
)


def _rows(columns: Sequence[Tensor], count: int) -> list[tuple[Tensor, ...]]:
    """Undo `(*a, *b, ...)` of `count` lists, and zip them."""
    size = len(columns) // count
    return [tuple(columns[row::size]) for row in range(size)]


@Fused
def _first_loop(q: Tensor, *history: Tensor) -> tuple[Tensor, ...]:
    alphas: list[Tensor] = []
    for s, y, rho in reversed(_rows(history, 3)):
        alphas.insert(0, rho * (s * q).sum())
        q = q - alphas[0] * y
    return q, *alphas


@Fused
def _second_loop(r: Tensor, *history: Tensor) -> Tensor:
    for s, y, rho, alpha in _rows(history, 4):
        r = r + (alpha - rho * (y * r).sum()) * s
    return r


def _direction(grad: Tensor, state: dict[str, Any]) -> Tensor:
    """`-H grad`, for the inverse Hessian `H` that the history implies: the two-loop recursion."""
    columns = state["old_stps"], state["old_dirs"], state["ro"]
    blocks = [
        [x for column in columns for x in column[first : first + _PAIRS_PER_CALL]]
        for first in range(0, len(state["ro"]), _PAIRS_PER_CALL)
    ]
    direction = -grad
    for block in reversed(blocks):
        direction, *alphas = _first_loop(direction, *block)
        block += alphas
    direction = direction * state["H_diag"]
    for block in blocks:
        direction = _second_loop(direction, *block)
    return direction


def _remember(grad: Tensor, state: dict[str, Any], history_size: int) -> None:
    """Add the last step and the change of the gradient, if they show positive curvature."""
    s, y = state["d"] * float(state["t"]), grad - state["prev_flat_grad"]
    curvature = (y * s).sum()
    if float(curvature) > 1e-10:
        for name, entry in ("old_stps", s), ("old_dirs", y), ("ro", 1 / curvature):
            state[name] = [*state[name], entry][-history_size:]
        state["H_diag"] = curvature / (y * y).sum()


def _largest(x: Tensor) -> float:
    return float(x.abs().amax())


@final
class _Memory(WatchedDict[str, Any]):
    """The state. It is live, since a captured closure that calls `zero_grad` does not read it."""

    live = MappingProxyType({key: Number(key) for key in _STATE_KEYS})


class _Objective:
    """The closure as a function of all parameters in one vector."""

    def __init__(self, closure: Callable[[], Any], parameters: Sequence[Tensor], sign: int) -> None:
        self.closure = closure
        #: -1 to maximize.
        self.sign = sign
        self.parameters = parameters
        #: Their values, with a complex number as two real ones.
        self.values = [as_pairs(p.detach()) for p in parameters]
        self.calls = 0

    def evaluate(self) -> tuple[Any, float, Tensor]:
        """What the closure returns, and the value and the gradient of what is minimized."""
        with using(grad=True):
            loss = self.closure()
        self.calls += 1
        grads = [zeros_like(p) if p.grad is None else p.grad for p in self.parameters]
        grad = parameters_to_vector(map(as_pairs, grads))
        return loss, self.sign * float(loss), grad if self.sign > 0 else -grad

    def move(self, origin: Tensor, direction: Tensor, length: float) -> None:
        vector_to_parameters(origin + direction * length, self.values)

    def search(self, start: Point, direction: Tensor, length: float, budget: int) -> Point:
        """Move to a good point on the line. If the closure raises, move back to where it starts."""
        origin = parameters_to_vector(self.values)

        def probe(length: float) -> Point:
            self.move(origin, direction, length)
            _, loss, grad = self.evaluate()
            return Point(length, loss, float((grad * direction).sum()), grad)

        try:
            point = strong_wolfe(probe, start, length, _largest(direction), budget)
        except BaseException:
            vector_to_parameters(origin, self.values)
            raise
        self.move(origin, direction, point.length)
        return point


class LBFGS(Optimizer):
    """Quasi-Newton steps from the last `history_size` changes of parameters and gradients.

    One `step(closure)` makes up to `max_iter` of them. The closure clears the gradients, calls
    `backward` and returns the loss. It may be captured; `step` itself branches on values.
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
        *,
        maximize: bool = False,
    ) -> None:
        require_choice("LBFGS", "line_search_fn", line_search_fn, (None, "strong_wolfe"))
        if not (lr >= 0 and history_size > 0):
            raise ValueError(
                f"LBFGS: expected lr >= 0 and history_size > 0, but got {lr} and {history_size}."
            )
        defaults = {
            "lr": lr,
            "max_iter": max_iter,
            "max_eval": max_iter * 5 // 4 if max_eval is None else max_eval,
            "tolerance_grad": tolerance_grad,
            "tolerance_change": tolerance_change,
            "history_size": history_size,
            "line_search_fn": line_search_fn,
            "maximize": maximize,
        }
        super().__init__(params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.param_groups:
            raise ValueError("LBFGS treats all parameters as one vector, so it takes one group.")
        super().add_param_group(param_group)

    def step(self, closure: Callable[[], Any]) -> Any:  # type: ignore[override]
        """Returns what the first call of `closure` did."""
        (group,) = self.param_groups
        objective = _Objective(closure, group["params"], -1 if group["maximize"] else 1)
        first = group["params"][0]
        if not isinstance(self.state[first], _Memory):
            self.state[first] = _Memory(self.state[first])
        kept = self.state[first]
        # A plain copy, or each iteration would make a captured closure check its guards again.
        state = {"func_evals": 0, "n_iter": 0, **kept}
        with using(grad=False):
            loss, value, grad = objective.evaluate()
            try:
                _iterate(objective, value, grad, state, group)
            finally:
                kept.update(state, func_evals=state["func_evals"] + objective.calls)
        return loss


def _propose(
    loss: float, grad: Tensor, state: dict[str, Any], group: dict[str, Any]
) -> dict[str, Any]:
    """The state after one more iteration, with its direction "d" and the length "t" to try."""
    state, length = dict(state), float(group["lr"])
    if state["n_iter"]:
        _remember(grad, state, group["history_size"])
    else:
        state.update(old_dirs=[], old_stps=[], ro=[], H_diag=1)
        length *= min(1.0, 1 / float(grad.abs().sum()))
    state.update(d=_direction(grad, state), t=length, prev_flat_grad=grad, prev_loss=loss)
    state["n_iter"] += 1
    return state


def _iterate(
    objective: _Objective, loss: float, grad: Tensor, state: dict[str, Any], group: dict[str, Any]
) -> None:
    """`state` and the parameters change together, so that an interrupted run can go on."""
    tolerance = group["tolerance_change"]
    for remaining in reversed(range(group["max_iter"])):
        if _largest(grad) <= group["tolerance_grad"]:
            return
        proposal = _propose(loss, grad, state, group)
        direction, length = proposal["d"], proposal["t"]
        slope = float((grad * direction).sum())
        if slope > -tolerance:
            state.update(proposal)
            return

        if group["line_search_fn"]:
            start, budget = Point(0, loss, slope, grad), group["max_eval"] - objective.calls
            length, loss, _, grad = objective.search(start, direction, length, budget)
            state.update(proposal, t=length)
        else:
            objective.move(parameters_to_vector(objective.values), direction, length)
            state.update(proposal)
            if remaining:
                _, loss, grad = objective.evaluate()
        if (
            objective.calls >= group["max_eval"]
            or _largest(direction) * abs(length) <= tolerance
            or abs(loss - state["prev_loss"]) < tolerance
        ):
            return
