"""From a graph to a plan that a back end can turn into machine code."""

from __future__ import annotations

# Importing a module sets its name here, so a lazy import of a function by that name would be lost.
from treadle.compiler import fuse, lower, precompute, recompute, simplify
from treadle.compiler.memory import assign_memory
from treadle.compiler.pitch import pad_rows
from treadle.compiler.plan import Plan
from treadle.compiler.stretch import Stretching
from treadle.compiler.tables import keep_rows
from treadle.compiler.tasks import Target, form_kernels
from treadle.ir.graph import Graph

#: Whether to validate the result of each pass. The tests turn it on.
VALIDATE = False


def make_plan(graph: Graph, target: Target) -> Plan:
    if graph.symbols:
        target = Stretching(target)
    graph = simplify.simplify(graph, target.lowerings, use_winograd=target.takes_winograd)
    graph = keep_rows(graph)
    precompute.precompute(graph)
    recompute.recompute(graph)
    simplify.remove_dead_nodes(graph)
    if VALIDATE:
        graph.validate()
    plan = lower.lower(
        graph, lambda body: make_plan(body, target.inside_a_loop()), target.fixes_sums
    )
    for run_pass in (fuse.fuse, pad_rows, lambda plan: form_kernels(plan, target), assign_memory):
        if VALIDATE:
            plan.validate()
        run_pass(plan)
    if VALIDATE:
        plan.validate()
    return plan
