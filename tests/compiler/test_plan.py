import numpy as np
import pytest

from tests.graphs import arrays, checked, graph_of, kernels, kinds
from treadle.backends.cpu import CPU
from treadle.compiler.plan import Loop
from treadle.ir.primitives.control import check
from treadle.ir.primitives.creation import zeros
from treadle.ir.primitives.indexing import gather, scatter_add
from treadle.ir.primitives.pointwise import exp, relu, tanh
from treadle.ir.primitives.products import matmul
from treadle.ir.primitives.reductions import reduce_max, reduce_sum
from treadle.ir.primitives.scan import scan
from treadle.ir.primitives.views import concat, expand, overwrite, permute, reshape, subscript


def softmax(x):
    powers = exp(x - reduce_max(x, axes=(len(x.shape) - 1,)))
    return powers / reduce_sum(powers, axes=(len(x.shape) - 1,))


def test_an_elementwise_chain_with_several_results_is_one_stage():
    def function(x, y):
        shared = tanh(x + y)
        return shared * x, shared - y

    plan = checked(function, (9, 20), (20,))
    assert kinds(plan) == ["map"]
    assert plan.arena_bytes == 0


def test_bias_and_activation_are_the_epilogue_of_their_product():
    plan = checked(
        lambda x, w, b: relu(matmul(x, w, spec="mk,nk->mn") + b), (33, 20), (50, 20), (50,)
    )
    assert kinds(plan) == ["contract"]
    assert plan.arena_bytes == 0


def test_sibling_reductions_share_a_pass():
    plan = checked(lambda x: (reduce_sum(x, axes=(1,)), reduce_sum(x * x, axes=(1,))), (8, 40))
    assert kinds(plan) == ["reduce"]


def test_attention_is_one_kernel_whose_scores_never_leave_their_task():
    def attention(q, k, v):
        weights = softmax(matmul(q, k, spec="bhqe,bhke->bhqk"))
        heads = matmul(weights, v, spec="bhqk,bhke->bhqe")
        return reshape(permute(heads, axes=(0, 2, 1, 3)), shape=(11, 40, 72))

    plan = checked(attention, *[(11, 3, 40, 24)] * 3)
    (kernel,) = kernels(plan)
    assert kernel.grid
    assert plan.arena_bytes == 0


def test_the_arena_does_not_grow_with_depth():
    def tower(depth):
        def function(x, w):
            for _ in range(depth):
                x = tanh(matmul(x, w, spec="mk,kn->mn") * 0.1)
            return x

        return checked(function, (16, 32), (32, 32)).arena_bytes

    assert tower(12) == tower(4) == 2 * 16 * 32 * 4


def test_a_loop_of_row_updates_copies_the_whole_only_once():
    def function(x):
        for row in range(1, 20):
            x = overwrite(x, tanh(subscript(x, key=(row - 1,))), key=(row,))
        return x

    stages = [stage for kernel in kernels(checked(function, (20, 16))) for stage in kernel.stages]
    assert sum(np.prod(stage.extents) > 16 for stage in stages) == 1


def test_a_value_that_is_still_needed_is_not_updated_in_place():
    def function(x):
        shared = exp(x)
        return overwrite(shared, subscript(x, key=(0,)), key=(1,)), shared * 2

    checked(function, (3, 4))


def test_writing_a_part_of_an_input_touches_only_that_part():
    def function(ring, row, index):
        moved = overwrite(ring, subscript(ring, key=(range(5, 8),)), key=(range(4, 7),))
        ring.graph.writes = {ring: scatter_add(moved, index, row, axis=0)}
        return row

    plan = checked(function, (5000, 8), (1, 8), np.array([[6]]))
    assert max(np.prod(stage.extents) for kernel in kernels(plan) for stage in kernel.stages) == 24


def test_writes_that_swap_two_inputs_read_the_old_values():
    def function(x, y):
        x.graph.writes = {x: permute(y, axes=(1, 0)), y: x + y}
        return x

    checked(function, (20, 20), (20, 20))


@pytest.mark.parametrize("rows", [5, 3000])
def test_gathers_and_scatters_stay_inside_their_memory(rows):
    index = np.random.default_rng(1).integers(-5, 60, (rows, 1))

    def function(table, index):
        picked = gather(table, index, axis=0)
        return concat(picked, picked * 2, axis=1), scatter_add(
            zeros(table, table), index, picked, axis=0
        )

    checked(function, (50, 37), index)


def test_a_failed_check_gives_the_outputs_but_stores_nothing():
    def function(x, limit):
        total = reshape(reduce_sum(x, axes=(0,)), shape=())
        x.graph.writes = {x: x + 1}
        check(total > limit, total, error=OverflowError, message="the total is {0}")
        return total

    x, limit = np.zeros(40, np.float32), np.array(50, np.float32)
    program = CPU.compile(graph_of(function, x, limit))
    results = [program.run((x, limit)) for _ in range(4)]
    assert [outputs[0] for outputs, _ in results] == [0, 40, 80, 80]
    assert [str(failure) for _, failure in results] == ["None"] * 2 + ["the total is 80.0"] * 2
    assert (x == 2).all()


@pytest.mark.parametrize(("batch", "width"), [(3, 5), (37, 96), (4, 700)])
@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_is_a_native_loop(batch, width, reverse):
    def step(a, b, x, w):
        new = tanh(matmul(a, w, spec="mk,nk->mn") * (0.5 / width) + x)
        return b, new, new * a

    body = graph_of(step, *arrays(*[(batch, width)] * 3, (width, width)))

    def function(a, b, xs, w):
        steps = permute(xs, axes=(1, 0, 2))
        return scan(a, b, steps, w, body=body, carries=2, sequences=1, reverse=reverse)

    plan = checked(function, (batch, width), (batch, width), (batch, 7, width), (width, width))
    assert any(isinstance(step, Loop) for step in plan.steps)


def test_rows_of_a_temporary_start_on_cache_lines():
    def function(x, w):
        hidden = tanh(matmul(x, w, spec="mk,kn->mn") * 0.1)
        return matmul(subscript(hidden, key=(range(8, 0, -1), range(3, 53))), x, spec="mk,nk->mn")

    assert checked(function, (10, 50), (50, 60)).arena_bytes == 10 * 64 * 4


def test_the_slope_of_an_activation_is_kept_in_place_of_its_argument():
    def function(x, w):
        z = matmul(x, w, spec="mk,kn->mn") * 0.1
        gate = tanh(z)
        grad = matmul(matmul(z * gate, w, spec="mk,kn->mn"), w, spec="mk,nk->mn")
        return grad * (gate + z * (1 - gate * gate))

    *_, last = (s for k in kernels(checked(function, (40, 32), (32, 32))) for s in k.stages)
    assert [instr.op for instr in last.body] == ["product", "load", "mul"]


def test_a_scatter_of_repeated_rows_makes_no_copy_of_them():
    def function(table, rows, index):
        repeated = reshape(expand(rows, shape=(30, 7, 40)), shape=(210, 40))
        return scatter_add(table, index, repeated, axis=0)

    index = np.random.default_rng(0).integers(9, size=(210, 1))
    assert checked(function, (9, 40), (30, 1, 40), index).arena_bytes == 0


def test_a_plan_prints_its_accesses():
    text = str(checked(lambda x, y: x + y, (4, 5), (5,)))
    assert "input0[5*i0 + 1*i1]" in text
    assert "output0[5*i0 + 1*i1] = v2" in text
