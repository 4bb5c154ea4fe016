"""Gathers and scatters of whole rows: messages along edges, and the gradients of tables."""

import numpy as np
import pytest
import torch

import treadle as td
from tests.graphs import checked, kernels, kinds
from treadle.compiler import tables
from treadle.ir.primitives.creation import zeros
from treadle.ir.primitives.indexing import gather, scatter_add
from treadle.ir.primitives.reductions import reduce_max, reduce_sum
from treadle.ir.primitives.views import expand, permute


def positions(count, limit, seed=0):
    return np.random.default_rng(seed).integers(limit, size=(count, 1))


def test_gather_scale_and_scatter_are_one_stage_that_stores_no_edge():
    def function(x, weight, source, target):
        source, target = (expand(index, shape=(900, 24)) for index in (source, target))
        return scatter_add(zeros(x, x), target, gather(x, source, axis=0) * weight, axis=0)

    plan = checked(function, (50, 24), (900, 1), positions(900, 50), positions(900, 50, 1))
    assert kinds(plan) == ["map", "map"]
    assert plan.arena_bytes == 0


def test_the_largest_of_an_expanded_index_is_searched_without_its_repeats():
    plan = checked(lambda i: reduce_max(expand(i, shape=(90, 24)), axes=(0, 1)), positions(90, 50))
    assert [stage.extents for kernel in kernels(plan) for stage in kernel.stages] == [(90,)]


def test_rows_are_gathered_before_their_table_is_written():
    def function(x, index):
        rows = gather(x, index, axis=0)
        x.graph.writes[x] = rows * 2 + x
        return scatter_add(doubled := x * 2, index, gather(doubled, index, axis=0) + rows, axis=0)

    checked(function, (40, 16), positions(40, 40))


def test_gathered_rows_meet_a_transposed_operand():
    def function(x, y, index):
        return reduce_sum(gather(x, index, axis=0) * permute(y, axes=(1, 0)), axes=(1,))

    checked(function, (30, 40), (40, 70), positions(70, 30))


def test_a_graph_attention_layer_has_the_gradients_of_pytorch():
    def loss_of(lib, x, left, source, target):
        def total(messages):
            index = target.view(-1, *[1] * (messages.dim() - 1)).expand_as(messages)
            return messages.new_zeros(len(x), *messages.shape[1:]).scatter_add_(0, index, messages)

        scores = ((x * left).sum(-1)[source] - x.sum(-1)[target]).tanh().exp()
        weights = scores / total(scores)[target]
        rows = x.gather(0, source.view(-1, 1, 1).expand(-1, 8, 8))
        return total(weights.unsqueeze(-1) * rows).square().sum()

    def gradients(lib, x, left, source, target):
        return lib.autograd.grad(loss_of(lib, x, left, source, target), (x, left))

    rng = np.random.default_rng(0)
    data = (
        rng.standard_normal((60, 8, 8)),
        rng.standard_normal((8, 8)),
        *rng.integers(60, size=(2, 700)),
    )

    def tensors(lib):
        return [lib.tensor(x, requires_grad=x.dtype.kind == "f") for x in data]

    expected = gradients(torch, *tensors(torch))
    captured = td.capture(lambda *operands: gradients(td, *operands))
    for found in (gradients(td, *tensors(td)), captured(*tensors(td))):
        for got, want in zip(found, expected, strict=True):
            np.testing.assert_allclose(got.numpy(), want.numpy(), rtol=1e-9, atol=1e-10)


def test_the_gradient_of_a_large_table_is_never_stored():
    def function(table, first, second, index, other):
        grad = scatter_add(zeros(table, table), index, first, axis=0)
        grad = grad + scatter_add(zeros(table, table), other, second, axis=0)
        table.graph.writes[table] = table - grad / (grad * grad + 1)
        return reduce_sum(grad * grad, axes=(0, 1))

    lookups = positions(300, 100), positions(200, 200, 1)  # with repeats, in each and between them
    plan = checked(function, (5000, 40), (300, 40), (200, 40), *lookups)
    assert plan.arena_bytes < 5000 * 40 * 4 / 4


@pytest.mark.parametrize("dtype", [td.float32, td.bfloat16])
def test_adamw_gives_the_same_bits_from_rows_as_from_a_dense_gradient(dtype, monkeypatch):
    def trained():
        td.manual_seed(0)
        table = td.nn.Embedding(6000, 24, padding_idx=3).to(dtype)
        optimizer = td.optim.AdamW(table.parameters(), lr=0.1)
        step = td.capture_step(lambda i, j: (table(i) * table(j)).sum(), optimizer, 1.0)
        batches = ((td.randint(80, (n,)), td.randint(6000, (n,))) for n in (100, 100, 110, 90))
        norms = [step(*batch).grad_norm.item() for batch in batches]
        step.free()
        return table.weight.detach(), norms

    from_rows, norms = trained()
    monkeypatch.setattr(tables, "_FEWEST_ELEMENTS", 1 << 40)
    with td.profiler.counters() as counts:
        dense, dense_norms = trained()
    assert counts.compiles >= 2, "the programs of the first run were used again"
    assert td.equal(from_rows, dense) and norms == dense_norms


def test_a_symbolic_recording_of_rows_gives_the_bits_of_an_exact_one():
    td.manual_seed(0)
    table = td.randn(6000, 24, requires_grad=True)

    def gradient_step(source, target, weight):
        rows = table[source] * weight.T
        totals = rows.new_zeros(50, 24).index_add(0, target, rows)
        (grad,) = td.autograd.grad((totals[target] * rows).sum(1).tanh().sum(), table)
        return table.detach() - grad, (grad * grad).sum()

    batches = [
        (td.randint(6000, (n,)), td.randint(50, (n,)), td.randn(24, n)) for n in (90, 300, 77)
    ]
    symbolic = td.capture(gradient_step)
    for batch in batches:
        assert all(map(td.equal, symbolic(*batch), td.capture(gradient_step)(*batch)))
