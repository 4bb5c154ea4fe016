import threading

import pytest

import treadle as td


def test_modes_nest_and_are_restored_after_an_error():
    x = td.ones(2, requires_grad=True)
    with pytest.raises(KeyError), td.no_grad():
        assert not (x * 2).requires_grad
        with td.enable_grad():
            assert (x * 2).requires_grad
        assert not td.is_grad_enabled()
        raise KeyError
    assert td.is_grad_enabled()


@pytest.mark.parametrize(
    "decorate",
    [
        td.no_grad,
        td.inference_mode,
        lambda f: td.no_grad()(f),
        lambda f: td.inference_mode()(f),
        lambda f: td.set_grad_enabled(False)(f),
    ],
)
def test_a_decorator_changes_the_mode_only_during_calls(decorate):
    @decorate
    def depth(n):
        return depth(n - 1) if n else td.is_grad_enabled()

    assert td.is_grad_enabled()
    assert depth(2) is False
    assert td.is_grad_enabled()
    assert depth.__name__ == "depth"


def test_a_decorated_generator_keeps_its_mode_to_itself():
    @td.no_grad()
    def modes():
        sent = yield td.is_grad_enabled()
        try:
            yield sent
        except KeyError:
            yield td.is_grad_enabled()

    generator = modes()
    assert next(generator) is False
    assert td.is_grad_enabled()
    assert generator.send(7) == 7
    assert generator.throw(KeyError()) is False
    generator.close()


def test_set_grad_enabled_is_a_call_and_a_context():
    td.set_grad_enabled(False)
    try:
        with td.set_grad_enabled(True):
            assert td.is_grad_enabled()
        assert not td.is_grad_enabled()
    finally:
        td.set_grad_enabled(True)
    with pytest.raises(TypeError, match="expected a bool"):
        td.set_grad_enabled("no")


def test_each_thread_has_its_own_mode():
    seen = []
    with td.no_grad():
        thread = threading.Thread(target=lambda: seen.append(td.is_grad_enabled()))
        thread.start()
        thread.join()
    assert seen == [True]
