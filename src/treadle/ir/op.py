"""How an operation is declared: its operands, its results and its derivative rule.

A derivative rule is a function whose argument names say what it needs. Only that is saved:

    grad          the gradient of the first result
    grads         the gradients of all results, None where one got none
    an operand    by the name that the operation's own function gives it
    a result      `out`, or a name from `results`
    a parameter   by its keyword
    operands      all operands
    params        all parameters
    types         the `TensorType` of each operand, which keeps no values alive
    needs         for each operand, whether its gradient is wanted

`vjp` is one rule for each operand (None for an operand without a gradient), or a `Joint` rule for
all of them. Rules are written in operations, so they can be differentiated in turn. A rule may
return a gradient that is still broadcast, or of a wider dtype: the caller sums and casts it.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from treadle.ir.dtypes import DType
from treadle.ir.types import DTypeError, TensorType

#: A tensor or a graph value: anything with `shape`, `dtype`, arithmetic operators and `_apply`.
type Operand = Any
type Params = dict[str, Any]
type Needs = tuple[bool, ...]
#: For each operand, which dimensions may be lengths, so that one program serves a range of them: by
#: default all. The last entry also stands for all further operands, and for results. Kernels are a
#: little quicker where they know the sizes of weights.
type Lengths = tuple[slice, ...]
ALL, LEADING, FIXED = slice(None), slice(-1), slice(0)


@dataclass(frozen=True)
class Joint:
    """A rule that returns the gradients of all operands at once, because they share work."""

    rule: Callable[..., Sequence[Operand | None]]


type Rule = Callable[..., Operand]
type Vjp = Rule | tuple[Rule | None, ...] | Joint | None


class Batch(NamedTuple):
    """The samples of a `vmap`: how many, and for each operand whether it has one for each."""

    size: int
    has: tuple[bool, ...]


#: How a primitive takes a batch, which is a new first dimension of its results and some operands:
#:
#:     "broadcasts"   its operands broadcast against each other
#:     "stacks"       it treats the entries of a leading dimension of all operands alike, once its
#:                    `axis`, `axes`, `shape`, `key` and `walk` allow for that dimension
#:     a rule         `(batch, *operands, **params)` gives the results, or one of the other answers.
#:                    A result that is the same for all samples may lack the batch.
#:     None           as all of its kind do (elementwise, reduction), or else by its expansion
type Batching = Literal["broadcasts", "stacks"] | Callable[..., Any] | None


class Saves(NamedTuple):
    """What the rules in play have asked for; operands and results by position."""

    operands: tuple[int, ...]
    results: tuple[int, ...]
    types: bool


def positional_names(function: Callable[..., Any]) -> tuple[str, ...]:
    if inspect.isfunction(function) and not hasattr(function, "__wrapped__"):
        # Each rule comes here at import, and a signature takes twenty times as long.
        code = function.__code__
        return code.co_varnames[code.co_posonlyargcount : code.co_argcount]
    parameters = inspect.signature(function).parameters.values()
    return tuple(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)


_GENERAL = ("grad", "grads", "operands", "types", "needs", "params")


class Op:
    """A differentiable operation. Calling it hands the call to its first tensor or graph value.

    `results` names the results of an operation that returns a tuple; `()` leaves them unnamed.
    """

    lengths: Lengths = (ALL,)
    #: Whether its rules, written for real numbers, hold for complex ones once all that they saved
    #: is conjugated.
    analytic = False

    def __init__(
        self, name: str, operands: tuple[str, ...], vjp: Vjp, results: tuple[str, ...] | None
    ) -> None:
        self.name = name
        self.operands = operands
        self.returns_tuple = results is not None
        self.results = ("out",) if results is None else results
        self.differentiable = vjp is not None
        self._joint = isinstance(vjp, Joint)
        rules = (vjp.rule,) if isinstance(vjp, Joint) else vjp if isinstance(vjp, tuple) else (vjp,)
        self._rules = [rule and (rule, positional_names(rule)) for rule in rules]
        self._calls = [
            (i, rule[0], [self._place(name) for name in rule[1]])
            for i, rule in enumerate(self._rules)
            if rule
        ]
        self._saves: dict[Needs, Saves] = {}

    def _place(self, name: str) -> tuple[int, int | str]:
        """Where `pullback` finds an argument of a rule: in which of its sources, at which key."""
        for source, names in (2, self.results), (1, self.operands), (0, _GENERAL):
            if name in names:
                return source, names.index(name)
        return 3, name

    def __repr__(self) -> str:
        return self.name

    def __call__(self, *operands: Operand, **params: Any) -> Any:
        for operand in operands:
            if hasattr(operand, "_apply"):
                return operand._apply(self, operands, params)
        raise TypeError(f"{self.name}: expected at least one tensor, but got {operands}.")

    def beside(self, neighbour: Operand, **params: Any) -> Any:
        """Call an operation that has no operands, on the device or in the graph of `neighbour`."""
        return neighbour._apply(self, (), params)

    def saves(self, needs: Needs) -> Saves:
        if needs not in self._saves:
            rules = self._rules
            if not self._joint:
                rules = [rule for rule, need in zip(rules, needs, strict=False) if need]
            names = {name for rule in rules if rule for name in rule[1]}
            named = (i for i, name in enumerate(self.operands) if name in names)
            self._saves[needs] = Saves(
                tuple(range(len(needs)) if "operands" in names else named),
                tuple(i for i, name in enumerate(self.results) if name in names),
                "types" in names,
            )
        return self._saves[needs]

    def pullback(
        self,
        grads: Sequence[Operand | None],
        operands: Sequence[Operand | None],
        results: Sequence[Operand | None],
        types: Sequence[TensorType | None],
        params: Params,
        needs: Needs,
    ) -> Sequence[Operand | None]:
        """Run the rules. `operands` and `results` hold None wherever `saves` asked for nothing."""
        sources: Any = (grads[0], grads, operands, types, needs, params), operands, results, params
        found: list[Any] = [None] * len(needs)
        for i, rule, places in self._calls:
            if self._joint or needs[i]:
                arguments = []
                for source, key in places:
                    arguments.append(sources[source][key])
                found[i] = rule(*arguments)
        return found[0] if self._joint else found


#: Up to this many elements, NumPy finishes before a compiled kernel could be looked up and called.
SMALL = 16384
#: Beyond this many, merely copying them on all threads repays planning a kernel for their shape.
THREADED_COPY = 1 << 19
ALWAYS = 1 << 62


class Primitive(Op):
    """An operation that graphs are made of.

    Args:
        reference: `(xp, *arrays, **params)`, its meaning in the NumPy or CuPy namespace `xp`. It
            returns new arrays, and its positional names are the names of the operands.
        infer: `(*operands, **params)`, which gives the result types or refuses the operands.
        expand: `(*operands, **params)`, the same operation in simpler primitives. The compiler
            uses it in place of a kernel of its own; with neither, it calls `reference` on the host.
        batch: how it takes a batch of samples.
        direct: eager calls use `reference` while their `work` is no more than this.
        moves_only: whether it does no arithmetic, so that 16-bit floats need no widening.
        effect: whether it must run, in order, even though nothing uses its results.
    """

    #: For these dtypes of its operands, `reference` raises whenever `infer` does, and so eager
    #: calls need not ask `infer`. The result then has their dtype, unless `returns` or a
    #: `dtype` parameter gives another.
    native: frozenset[DType] = frozenset()
    returns: DType | None = None
    #: Set by `treadle.ir.primitives.complex.allow_complex`.
    takes_complex = False

    def __init__(
        self,
        name: str,
        *,
        reference: Callable[..., Any],
        infer: Callable[..., Any],
        vjp: Vjp = None,
        results: tuple[str, ...] | None = None,
        expand: Callable[..., Any] | None = None,
        batch: Batching = None,
        direct: int = SMALL,
        moves_only: bool = False,
        effect: bool = False,
    ) -> None:
        super().__init__(name, positional_names(reference)[1:], vjp, results)
        self.reference = reference
        self.infer = infer
        self.expand = expand
        self.batch = batch
        self.direct = direct
        self.moves_only = moves_only
        self.effect = effect

    def check_complex(self, operands: Sequence[Any]) -> None:
        """Refuse complex operands, unless it takes them. NumPy would order or truncate them."""
        if not (self.takes_complex or self.moves_only):
            for x in operands:
                if hasattr(x, "dtype") and x.dtype.is_complex:
                    raise DTypeError(f"{self.name}: expected real numbers, but got {x.dtype.name}.")

    def work(self, sizes: Sequence[int], results: Sequence[TensorType]) -> int:
        """The size of a call on operands of `sizes`: that of the largest, or else of its result."""
        return max(sizes or [math.prod(result.shape) for result in results], default=0)
