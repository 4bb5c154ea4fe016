"""Put kernels that never store the scores in the place of attention and of its first derivative.

Each is a sweep: a block of threads owns some queries and runs over the keys, or the other way
round. So every result has one owner, and nothing is added atomically.

    sweep        owns      gives
    forward      queries   the output, and the peak and the log-sum-exp of each query's scores
    query_grad   queries   the gradient of the queries
    key_grads    keys      those of the keys and the values
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NoReturn

from treadle.compiler.expression import Expression
from treadle.compiler.kernel import Access, Index, Kernel, Stage, Store
from treadle.compiler.plan import Home, HostCall, Plan
from treadle.compiler.simplify import Lowerings, simplify
from treadle.ir.dtypes import DType, float64
from treadle.ir.graph import Graph, Node, Value
from treadle.ir.op import Primitive
from treadle.ir.primitives.attention import attention, attention_backward
from treadle.ir.primitives.pointwise import cast
from treadle.ir.primitives.random import dropout_factors
from treadle.ir.primitives.reductions import reduce_sum
from treadle.ir.primitives.views import inverse, permute
from treadle.ir.types import Shape, TensorType, contiguous_strides

#: With no more queries or keys than this, stored scores too take memory linear in the length.
SHORT = 128
#: The tiles of a longer row of a query or a value would not fit into a block's registers.
_MOST_ROW_BYTES = 512

_OPERANDS = ("query", "key", "value", "mask", "state", "p")
_RESULTS = ("out", "peak", "log_sum_exp")
_GIVES = {
    "forward": _RESULTS,
    "query_grad": ("grad_query",),
    "key_grads": ("grad_key", "grad_value"),
}
#: The last two dimensions of each: queries, keys, their width, that of the values, or just one.
_DIMENSIONS = {
    **dict.fromkeys(("query", "grad_query"), "qe"),
    **dict.fromkeys(("key", "grad_key"), "ke"),
    **dict.fromkeys(("value", "grad_value"), "kv"),
    **dict.fromkeys(("out", "grad"), "qv"),
    **dict.fromkeys(("peak", "log_sum_exp", "level"), "q1"),
    "mask": "qk",
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Sweep(Stage):
    """Its axes are those of the batch, then "qkev". Its body is the factor of dropout, if any."""

    name: str
    #: The names of its factors and then of its stores.
    names: tuple[str, ...]
    causal: bool
    scale: float

    @property
    def title(self) -> str:
        return f"attention {self.name}{list(self.extents)}"

    @property
    def dtype(self) -> DType:
        return self.factors[0].buffer.dtype

    @property
    def owned(self) -> str:
        return "k" if self.name == "key_grads" else "q"

    @property
    def swept(self) -> str:
        return "q" if self.name == "key_grads" else "k"

    def access(self, name: str) -> Access:
        return [*self.factors, *(store.access for store in self.stores)][self.names.index(name)]

    def axis(self, letter: str) -> int:
        return len(self.extents) - 4 + "qkev".index(letter)


# In the graph


def _no_reference(xp: Any, *operands: Any, **params: Any) -> NoReturn:
    raise AssertionError("a sweep exists only on its way into a kernel")


def _infer(query: Value, key: Value, value: Value, *_: Value, **params: Any) -> list[TensorType]:
    sizes = {**_sizes(query.shape, key.shape, value.shape), "1": 1}
    types = []
    for name in _GIVES[params["name"]]:
        shape = (*query.shape[:-2], *(sizes[letter] for letter in _DIMENSIONS[name]))
        dtype = query.dtype.compute if _DIMENSIONS[name] == "q1" else query.dtype
        types.append(TensorType(tuple(shape[axis] for axis in inverse(params["axes"])), dtype))
    return types


def _sizes(query: Shape, key: Shape, value: Shape) -> dict[str, int]:
    return {"q": query[-2], "k": key[-2], "e": query[-1], "v": value[-1]}


#: Its results are to be permuted by `axes`. Having no kernel, it is lowered to a host call.
_sweep = Primitive("sweep", reference=_no_reference, infer=_infer, results=())


def _suits_sweeps(given: dict[str, Value]) -> bool:
    query, value = given["query"], given["value"]
    # Triton 3.6 cannot compile a product of float64 whose factor comes from a narrower load.
    if query.dtype is float64 and given.get("mask", query).dtype is not float64:
        return False
    fits = max(query.shape[-1], value.shape[-1]) * query.dtype.itemsize <= _MOST_ROW_BYTES
    return fits and min(query.shape[-2], value.shape[-2]) > SHORT and query.size * value.size > 0


def _lower(node: Node) -> list[Value] | None:
    given = dict(zip(node.params["names"], node.inputs, strict=True))
    if not _suits_sweeps(given):
        return None
    inputs = {name: given[name] for name in _OPERANDS if name in given}
    if node.op is attention:
        return _run("forward", inputs, node.params)
    dtype = given["query"].dtype.compute
    products = cast(given["grad"], dtype=dtype) * cast(given["out"], dtype=dtype)
    inputs["level"] = reduce_sum(products, axes=(len(products.shape) - 1,))
    inputs |= {name: given[name] for name in ("grad", "peak", "log_sum_exp")}
    return [*_run("query_grad", inputs, node.params), *_run("key_grads", inputs, node.params)]


SWEEPS: Lowerings = {attention: _lower, attention_backward: _lower}


def _run(name: str, inputs: dict[str, Value], params: dict[str, Any]) -> list[Value]:
    """Heads cut out of a projection will be joined again, so results lie as the queries do."""
    node, axes = inputs["query"].node, tuple(range(len(inputs["query"].shape)))
    if node and node.op is permute and node.params["axes"][-1] == axes[-1]:
        axes = node.params["axes"]
    settings = {"causal": params["causal"], "scale": params["scale"]}
    results = _sweep(*inputs.values(), name=name, names=tuple(inputs), axes=axes, **settings)
    return [permute(x, axes=axes) for x in results]


# In the plan


def place_sweeps(plan: Plan) -> None:
    """Turn the host calls of sweeps into kernels."""
    plan.steps = [
        Kernel((), [_stage(step)])
        if isinstance(step, HostCall) and step.node.op is _sweep
        else step
        for step in plan.steps
    ]


def _stage(call: HostCall) -> Sweep:
    params, source = call.node.params, call.node.source
    given = dict(zip(params["names"], call.operands, strict=True))
    results = {
        name: home.seen(permute, axes=params["axes"])
        for name, home in zip(_GIVES[params["name"]], call.results, strict=True)
    }
    query, key, value = (given[name].layout.shape for name in _OPERANDS[:3])
    extents = (*query[:-2], *_sizes(query, key, value).values())
    homes: dict[Value, Home] = {}
    body = Expression(extents, homes.get, homes.__getitem__)
    if "state" in given:
        _add_dropout(body, homes, given.pop("state"), given.pop("p"), given["query"].buffer.dtype)
    axes = dict(zip("qkev1", (*body.axes[-4:], body.origin), strict=True))

    def access(name: str, home: Home) -> Access:
        point = (*body.axes[:-4], *(axes[letter] for letter in _DIMENSIONS[name]))
        return body.access(home, point[len(point) - len(home.layout.shape) :])

    return Sweep(
        extents,
        tuple(body.instructions),
        tuple(Store(access(*result), 0) for result in results.items()),
        factors=tuple(access(*operand) for operand in given.items()),
        sources=(source,) if source else (),
        name=params["name"],
        names=(*given, *results),
        causal=params["causal"],
        scale=params["scale"],
    )


def _add_dropout(
    body: Expression, homes: dict[Value, Home], state: Home, p: Home, dtype: DType
) -> None:
    """Let the last instruction be what dropout multiplies a weight by: 0 or `1 / (1 - p)`."""
    shape, graph = body.extents[:-2], Graph()
    seed, rate = (graph.add_input(TensorType(x.layout.shape, x.buffer.dtype)) for x in (state, p))
    graph.outputs = [dropout_factors(seed, rate, (math.prod(shape),), dtype.compute)]
    graph = simplify(graph)
    homes.update(zip(graph.inputs, (state, p), strict=True))
    body.value(graph.outputs[0], (Index((*contiguous_strides(shape), 0, 0)),))
