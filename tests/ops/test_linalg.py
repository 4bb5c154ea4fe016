"""What the records cannot say about einsum, distances and decompositions."""

import tracemalloc

import pytest
import torch

import treadle as td
from tests.ops.harness import assert_same, run_compiled

MODES = ["use_mm_for_euclid_dist", "donot_use_mm_for_euclid_dist"]


@pytest.fixture(autouse=True)
def _seeded():
    td.manual_seed(0)


def test_einsum_multiplies_in_the_order_that_keeps_products_small():
    u, v, w = td.ones(3, 3000, 2)
    td.einsum("ia,ja,jb->ib", u, v, w)
    tracemalloc.start()
    result = td.einsum("ia,ja,jb->ib", u, v, w)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 3000 * 3000
    assert result.unique().tolist() == [6000]


@pytest.mark.parametrize("mode", MODES)
def test_cdist_has_second_derivatives(mode):
    x, y = (td.randn(n, 3, dtype=td.float64, requires_grad=True) for n in (4, 5))

    def second_derivatives(distances):
        (grad,) = td.autograd.grad(distances.sin().sum(), x, create_graph=True)
        return td.autograd.grad(grad.square().sum(), (x, y))

    plain = (x[:, None] - y).square().sum(-1).sqrt()
    assert_same(second_derivatives(td.cdist(x, y, compute_mode=mode)), second_derivatives(plain))


@pytest.mark.parametrize("mode", MODES)
def test_cdist_has_no_gradient_where_points_coincide(mode):
    x = td.tensor([[0.0, 0.0], [3.0, 4.0]], requires_grad=True)
    td.cdist(x, x, compute_mode=mode).sum().backward()
    assert_same([x.grad], [td.tensor([[-1.2, -1.6], [1.2, 1.6]])])


def test_cdist_is_accurate_far_from_the_origin():
    x, y = td.randn(2, 40, 8) + 10_000
    assert_same([td.cdist(x, y)], [(x[:, None] - y).norm(dim=-1)])


def test_a_norm_of_zero_has_no_gradient():
    x = td.zeros(2, 2, requires_grad=True)
    td.linalg.norm(x).backward()
    assert not x.grad.any()


def test_the_full_decompositions_are_square():
    a = td.randn(5, 3, dtype=td.float64, requires_grad=True)
    (q, r), (u, _, vh) = td.linalg.qr(a, "complete"), td.linalg.svd(a)
    identity = td.eye(5, dtype=td.float64)
    assert_same([q @ r, q.T @ q, u.T @ u, vh @ vh.T], [a, identity, identity, identity[:3, :3]])
    assert_same(td.linalg.qr(a, "r"), [a.new_empty(0), r[:3]])
    with pytest.raises(RuntimeError, match="mode='reduced'"):
        q.sum().backward()


@pytest.mark.parametrize("shape", [(2, 150, 100), (100, 130)])
def test_large_qr_is_orthonormal_even_without_full_rank(shape):
    a = td.randn(shape)
    a[..., 3] = 0
    a[..., 7] = a[..., 5]
    q, r = td.linalg.qr(a)
    td.testing.assert_close(q.mT @ q, td.eye(100).expand(*shape[:-2], -1, -1), rtol=0, atol=3e-6)
    td.testing.assert_close(q @ r, a, rtol=0, atol=2e-5)
    assert not r.tril(-1).any()


def test_large_stacks_of_factorisations_have_the_second_derivatives_of_pytorch():
    values = td.randn(2, 110, 110, dtype=td.float64).numpy()

    def derivatives(library):
        a = library.tensor(values, requires_grad=True)
        lower = library.linalg.cholesky(a @ a.mT + 50 * library.eye(110))
        loss = library.linalg.qr(lower + 0.01 * a).R.square().sin().sum()
        (grad,) = library.autograd.grad(loss, a, create_graph=True)
        return [grad, *library.autograd.grad(grad.square().sum(), a)]

    assert_same(derivatives(td), derivatives(torch), summed=True)


def test_repeated_eigenvalues_have_finite_gradients():
    a = td.eye(3, requires_grad=True)
    (td.linalg.eigh(a).eigenvalues.sum() + td.linalg.svd(a).S.sum()).backward()
    assert_same([a.grad], [2 * td.eye(3)])


@pytest.mark.parametrize(
    "operation",
    [td.linalg.inv, td.linalg.cholesky, lambda a: td.linalg.solve(a, a)],
    ids=["inv", "cholesky", "solve"],
)
def test_a_singular_matrix_stops_a_compiled_program_from_writing(operation):
    a, total = td.stack([td.eye(2), td.ones(2, 2)]), td.zeros(())
    with pytest.raises(td.linalg.LinAlgError, match=r"\(Batch element 1\)"):
        run_compiled(lambda: [total.add_(operation(a).sum())])
    assert total == 0
