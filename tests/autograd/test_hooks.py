import pytest

import treadle as td
from treadle.core.mode import using
from treadle.core.trace import Trace


def test_hooks_run_in_order_and_may_replace_the_gradient(run):
    x = td.ones(2, requires_grad=True)

    def step():
        y = x * 3
        y.register_hook(lambda grad: grad + 1)
        y.register_hook(lambda grad: None)
        y.register_hook(lambda grad: grad * 10)
        y.retain_grad()
        (y + y).backward()
        return [x.grad, y.grad]

    assert [g.tolist() for g in run(step)] == [[90, 90], [30, 30]]


def test_a_leaf_hook_sees_each_pass_whole_and_before_it_is_added(run):
    x, calls = td.ones(1, requires_grad=True), []
    x.register_hook(lambda grad: calls.append(grad) or grad.clamp(max=4))

    def step():
        (x * 2 + x * 3).backward()
        x.backward()
        return [x.grad, *calls]

    assert [g.item() for g in run(step)] == [5, 5, 1]


def test_a_removed_hook_does_not_run():
    x = td.ones(1, requires_grad=True)
    with x.register_hook(lambda grad: grad * 2):
        assert td.autograd.grad(x * 1, x)[0].item() == 2
    handle = x.register_hook(lambda grad: handle.remove() or grad * 3)
    assert [td.gradients(x * 1)[x].item() for _ in range(2)] == [3, 1]


def test_a_gradient_that_a_hook_keeps_is_not_changed_later():
    x, kept = td.ones(1, requires_grad=True), []
    x.register_hook(kept.append)
    for _ in range(2):
        (x * 2).backward()
    assert [g.item() for g in kept] == [2, 2]


def test_a_hook_may_run_a_backward_pass_of_its_own():
    x, other = td.ones(1, requires_grad=True), td.ones(1, requires_grad=True)
    x.register_hook(td.enable_grad()(lambda grad: (other * grad).backward()))
    (x * 2).backward()
    assert (x.grad.item(), other.grad.item()) == (2, 2)


def test_a_hook_is_differentiated_under_create_graph():
    x = td.tensor([3.0], requires_grad=True)
    y = x * 1
    with y.register_hook(lambda grad: grad * grad):
        (slope,) = td.autograd.grad(y * y, x, create_graph=True)
    assert td.autograd.grad(slope, x)[0].item() == 24


def test_bad_hooks_are_refused():
    with pytest.raises(RuntimeError, match="does not require grad"):
        td.ones(1).register_hook(print)
    with pytest.raises(RuntimeError, match="does not require grad"):
        td.ones(1).retain_grad()
    x = td.ones(2, requires_grad=True)
    x.register_hook(lambda grad: grad.sum())
    with pytest.raises(RuntimeError, match=r"float32\[2\].*float32\[\]"):
        x.backward()


def test_a_trace_leaves_no_hook_on_a_real_tensor():
    x = td.ones(1, requires_grad=True)
    with using(trace=Trace("step")), pytest.raises(td.CaptureError, match="before the call"):
        x.register_hook(print)


def test_after_a_write_hooks_see_the_old_values_and_retain_grad_the_new():
    y, seen = td.ones(1, requires_grad=True) * 1, []
    y.register_hook(seen.append)
    y.retain_grad()
    y.mul_(5)
    y.backward(retain_graph=True)
    y.backward()
    assert y.retains_grad and (seen[0].item(), y.grad.item()) == (5, 2)


@pytest.mark.parametrize("wrap", [lambda step: step, td.capture], ids=["eager", "captured"])
def test_a_hook_after_accumulating_can_update_its_leaf(wrap):
    p, rate = td.ones(1, requires_grad=True), [1]

    def descend(leaf):
        leaf.sub_(rate[0] * leaf.grad)
        leaf.grad = None

    step = wrap(lambda: (p * 2).sum().backward())
    with p.register_post_accumulate_grad_hook(descend):
        for rate[0] in (1, 1, 1, 3):
            step()
        td.autograd.grad(p.sum(), p)
        assert (p.item(), p.grad) == (-11, None)
    step()
    assert (p.item(), p.grad.item()) == (-11, 2)


def test_a_hook_after_accumulating_is_refused_where_it_would_not_run():
    p = td.ones(1, requires_grad=True)
    with pytest.raises(RuntimeError, match="expected a leaf"):
        (p * 2).register_post_accumulate_grad_hook(print)
    train = td.capture_step(lambda: p.sum(), td.optim.SGD([p]))
    train()
    p.register_post_accumulate_grad_hook(lambda leaf: leaf)
    with pytest.raises(td.CaptureError, match="would never run"):
        train()
    with pytest.raises(RuntimeError, match="return None"):
        p.sum().backward()
