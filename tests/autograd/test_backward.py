import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import treadle as td
from treadle import autograd
from treadle.core.mode import using
from treadle.core.trace import Trace


def leaf(*values):
    return td.tensor(values, dtype=td.float64, requires_grad=True)


def test_an_output_of_any_shape_is_seeded_with_ones(run):
    x = leaf(1, 2, 3)

    def step():
        (x * x).backward()
        return [x.grad]

    assert run(step)[0].tolist() == [2, 4, 6]


def test_a_seed_is_given_under_either_name_but_not_both():
    x, seed = leaf(1, 2), td.tensor([1.0, 10.0])
    (x * 2).backward(seed)
    (x * 2).backward(grad_tensor=seed)
    assert x.grad.tolist() == [4, 40]
    with pytest.raises(ValueError, match="both"):
        (x * 2).backward(seed, grad_tensor=seed)
    with pytest.raises(RuntimeError, match=r"shape \[2\].*shape \[3\]"):
        (x * 2).backward(td.ones(3))


def test_several_outputs_add_up():
    x = leaf(1, 2)
    y = x * 3
    autograd.backward([y, y.sum(), x], [td.tensor([1.0, 0.0]), None, None])
    assert x.grad.tolist() == [7, 4]
    with pytest.raises(RuntimeError, match="2 outputs, but 1 gradients"):
        autograd.backward([x, x], [None])


def test_an_output_without_history_is_refused():
    with pytest.raises(RuntimeError, match="does not require grad"):
        td.ones(2).backward()


def test_gradients_add_onto_grad_across_orders(run):
    x = leaf(1)

    def step():
        ((x**3) ** 2).backward(create_graph=True)
        first = x.grad.clone()
        x.grad.sum().backward()
        return [first, x.grad]

    assert [g.item() for g in run(step)] == [6, 36]


def test_accumulating_keeps_the_memory_of_grad():
    x = leaf(1, 2)
    x.sum().backward()
    first = x.grad
    x.sum().backward()
    assert x.grad is first
    assert first.tolist() == [2, 2]


def test_a_freed_graph_says_what_to_pass(run):
    x = leaf(1, 2)

    def step():
        y = x.exp()
        y.backward(retain_graph=True)
        y.backward()
        y.backward()

    with pytest.raises(RuntimeError, match=r"second time.*retain_graph=True"):
        run(step)


def test_a_failed_pass_leaves_every_grad_as_it_was():
    x, w = leaf(1), leaf(2)
    y = x.exp()
    loss = y * w
    y.detach().zero_()
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
    assert x.grad is None and w.grad is None


def test_retain_graph_defaults_to_create_graph():
    x = leaf(0)
    y = x.exp()
    autograd.grad(y, x, create_graph=True)
    assert autograd.grad(y, x)[0].item() == 1


def test_inputs_limit_who_gets_a_grad():
    x, w = leaf(2), leaf(3)
    y = x * w
    (y * y).backward(inputs=[w, y])
    assert (x.grad, w.grad.item(), y.grad.item()) == (None, 24, 12)


def test_each_grad_owns_its_memory(run):
    x, y, z = leaf(1, 2), leaf(3, 4), leaf(5, 6)
    seed = td.ones(2, dtype=td.float64)

    def step():
        (x + y).backward(seed)
        z.sum().backward()
        x.grad.mul_(5)
        z.grad[0] = 0
        return [x.grad, y.grad, z.grad, seed]

    assert [g.tolist() for g in run(step)] == [[5, 5], [1, 1], [0, 1], [1, 1]]


def test_a_grad_is_contiguous_and_holds_no_more_than_its_own_elements():
    x, y = td.ones(2, 3, requires_grad=True), td.ones(100, 2, requires_grad=True)
    z = td.ones(2, requires_grad=True)
    (td.cat([x.t(), y, z[None]]) * 2).backward()
    for tensor in x, y, z:
        assert tensor.grad.is_contiguous()
        assert tensor.grad._storage.array.size == tensor.numel()


def test_a_gradient_that_nobody_else_holds_is_not_copied():
    x, arrays = leaf(1, 2), []
    x.register_hook(lambda grad: arrays.append(grad._array))
    (x * 2).backward()
    assert x.grad._array is arrays[0]


def test_grad_touches_no_grad_and_reaches_inner_tensors():
    x = leaf(2)
    y = x * x
    y.retain_grad()
    assert [g.item() for g in autograd.grad(y * y, [x, y, x])] == [32, 8, 32]
    assert x.grad is None and y.grad is None


def test_an_unused_input_is_an_error_none_or_zeros():
    x, unused = leaf(1), leaf(1, 2)
    with pytest.raises(RuntimeError, match=r"input 1 .*allow_unused=True"):
        autograd.grad(x + 1, [x, unused])
    assert autograd.grad(x + 1, [x, unused], allow_unused=True)[1] is None
    assert autograd.grad(x + 1, unused, materialize_grads=True)[0].tolist() == [0, 0]
    with pytest.raises(RuntimeError, match="input 0 does not require grad"):
        autograd.grad(x + 1, td.ones(1))


def test_grad_leaves_the_rest_of_the_graph_usable():
    x = leaf(0)
    y = x.exp()
    autograd.grad(y.sin(), y)
    assert autograd.grad(y, x)[0].item() == 1


def test_every_order_is_tracked_even_once_it_is_constant(run):
    x = leaf(2)

    def orders():
        found = [x * x * x]
        for _ in range(5):
            found += autograd.grad(found[-1], x, create_graph=True)
            assert found[-1].requires_grad
        return found

    assert [g.item() for g in run(orders)] == [8, 12, 12, 6, 0, 0]


def test_tracking_a_constant_gradient_leaves_its_seed_alone():
    x, seed = leaf(1), td.ones(1, dtype=td.float64)
    (x + 1).backward(seed, create_graph=True)
    assert x.grad.requires_grad and not seed.requires_grad


def test_stop_gradient_is_the_inverse_of_requires_grad():
    x = td.ones(2)
    assert x.stop_gradient
    x.stop_gradient = False
    y = x * 2
    assert x.requires_grad and not y.stop_gradient
    with pytest.raises(RuntimeError, match="only on a leaf"):
        y.stop_gradient = True
    y.backward()
    x.clear_grad()
    assert x.grad is None


def test_gradients_are_a_mapping_and_touch_no_grad():
    x, y, unused = leaf(1, 2), leaf(1, 2), leaf(0)
    grads = td.gradients((x + y).sum())
    assert isinstance(grads, td.Gradients) and len(grads) == 2
    assert x.grad is None and unused not in grads and grads.get(unused) is None
    grads[x].mul_(3)
    assert grads[y].tolist() == [1, 1]
    assert grads.pop(x).tolist() == [3, 3] and x not in grads
    grads[unused] = leaf(4)
    assert grads[unused].item() == 4
    with pytest.raises(KeyError, match="none for this"):
        grads[x]
    with pytest.raises(ValueError, match=r"float64\[2\].*float64\[1\]"):
        grads[x] = leaf(4)


def test_clipping_and_optimizers_take_gradients():
    w = td.nn.Parameter(td.tensor([3.0, 4.0]))
    grads = td.gradients((w * w).sum() / 2)
    assert td.nn.utils.clip_grad_norm_([w], 1.0, grads=grads).item() == 5
    td.optim.SGD([w], lr=1).step(grads=grads)
    assert w.tolist() == pytest.approx([2.4, 3.2]) and w.grad is None


@pytest.mark.parametrize(
    "spoil",
    [
        lambda x, y: x.mul_(2),
        lambda x, y: x[1:].zero_(),
        lambda x, y: x.detach().view(-1, 1).add_(1),
        lambda x, y: y.add_(1),
    ],
    ids=["operand", "view", "detached view", "result"],
)
def test_a_write_to_a_saved_tensor_is_an_error(run, spoil):
    w = leaf(1, 2)

    def step():
        x = w + 1
        y = x.sin().exp()
        spoil(x, y)
        y.backward()

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        run(step)


def test_a_write_to_a_tensor_that_is_not_saved_is_differentiated(run):
    w = leaf(1, 2)

    def step():
        x = w + 1
        before = x + 1
        x[0] *= x[1].clone()
        return autograd.grad(before + x, w)

    assert run(step)[0].tolist() == [4, 4]


def test_a_long_chain_is_differentiated_and_dropped_without_recursion():
    x = leaf(1)
    y = x
    for _ in range(200_000):
        y = y * 1.0
    y.backward(retain_graph=True, inputs=[x])
    assert x.grad.item() == 1
    node = weakref.ref(y.grad_fn)
    del y
    assert node() is None


def through_a_view(y):
    y[:1].mul_(y[1:].clone())


def with_its_own_sine(y):
    y.add_(y.sin())


def retained_and_hooked(y):
    y.retain_grad()
    y.register_hook(lambda grad: grad)


@pytest.mark.parametrize(
    "use", [td.exp, td.Tensor.exp_, through_a_view, with_its_own_sine, retained_and_hooked]
)
def test_reference_counts_alone_free_a_dropped_graph(no_collector, use):
    x = leaf(1, 2)
    y = x.sin()
    use(y)
    (slope,) = autograd.grad(y.tanh(), y, create_graph=True)
    alive = [weakref.ref(thing) for thing in (x._storage, y._storage, y.grad_fn, slope.grad_fn)]
    del x, y, slope
    assert [ref() for ref in alive] == [None] * 4


def test_saved_values_and_gradients_are_freed_as_backward_passes_them(no_collector):
    passed, alive = [], []
    first = leaf(1, 2) * 1
    first.register_hook(lambda grad: alive.extend(ref() is not None for ref in passed))
    y = first.sin()
    for _ in range(3):
        y = y.tanh()
        passed.append(weakref.ref(y._storage))
        y.register_hook(lambda grad: passed.append(weakref.ref(grad._storage)))
    y = y * 2
    y.backward()
    assert alive == [False] * 6


def test_graphs_run_on_many_threads_and_may_share_a_leaf():
    shared = td.zeros(20_000, requires_grad=True)

    def work(scale):
        own = leaf(scale)
        for _ in range(50):
            ((own * own).sum() + shared.sum()).backward()
        return own.grad.item()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, [1, 2, 3, 4])) == [100, 200, 300, 400]
    assert np.all(shared.grad.numpy() == 200)


def test_a_traced_backward_touches_no_real_grad_and_keeps_the_forward_lines():
    x, trace = leaf(1, 2), Trace("test")
    with using(trace=trace):
        y = x.sin()
        z = y.exp()
        lines = {node.op.name: node.source for node in trace.graph.nodes}
        z.backward()
    assert x.grad is None
    sources = [(node.op.name, node.source) for node in trace.graph.nodes]
    for name, forward in [("cos", "sin"), ("mul", "exp")]:
        assert (name, lines[forward]._replace(phase="backward")) in sources
    assert trace.source is None


def test_anomaly_detection_names_the_forward_line(run):
    x = leaf(0)

    def step():
        y = x.sqrt()
        return autograd.grad(y * 0, x)

    line = step.__code__.co_firstlineno + 1
    assert run(step)[0].isnan().all()
    message = rf"nan values.*sqrt.*test_backward.py:{line}\b"
    with autograd.set_detect_anomaly(True), pytest.raises(RuntimeError, match=message):
        run(step)
    assert not autograd.is_anomaly_enabled()


def test_anomaly_detection_adds_the_forward_line_to_other_errors():
    with autograd.detect_anomaly(check_nan=False), pytest.raises(RuntimeError) as caught:
        leaf(1).exp().add_(1).backward()
    assert "test_backward.py" in caught.value.__notes__[0]


def test_anomaly_detection_leaves_no_checks_in_cached_kernels():
    x = td.full((7, 1, 3), td.nan, requires_grad=True)
    with autograd.detect_anomaly(), pytest.raises(RuntimeError, match=r"nan values.*silu"):
        td.nn.functional.silu(x).backward()
    td.nn.functional.silu(x).backward()
    assert x.grad.isnan().all()
