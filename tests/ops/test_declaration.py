"""The forms that come from the one declaration of an operation."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import treadle as td
from treadle.ops.declaration import operation


def test_an_alias_has_every_form():
    x = td.tensor([-0.5, 0.25])
    assert td.arcsin(x).tolist() == x.arcsin().tolist() == x.clone().arcsin_().tolist()
    assert td.arcsin(x).tolist() == td.asin(x).tolist()


def test_a_misspelt_option_is_refused():
    with pytest.raises(TypeError, match="no option 'inplace'"):
        operation(lambda input: input, inplace=True)


@pytest.mark.parametrize("wrap", [lambda f: f, td.capture])
def test_out_gets_the_result(wrap):
    def work(x, out):
        grown = td.empty(0)
        assert td.add(x, 1, out=out) is out
        td.exp(x, out=grown)
        best = td.max(x, 0, out=(td.empty(()), td.empty((), dtype=td.long)))
        return grown, best.indices

    x, out = td.tensor([0.0, 2.0]), td.zeros(2, dtype=td.float64)
    grown, index = wrap(work)(x, out)
    assert (out.tolist(), index.item()) == ([1, 3], 1)
    td.testing.assert_close(grown, x.exp())


def test_out_gives_its_dtype_to_a_factory():
    assert td.arange(0.0, 0.2, 0.1, out=td.empty(0).double()).tolist() == [0.0, 0.1]


@pytest.mark.parametrize(
    ("out", "message"),
    [(td.zeros(3), "does not fit"), (td.zeros(2).long(), "cannot be stored"), ([], "a tensor")],
)
def test_an_out_that_cannot_hold_the_result_is_refused(out, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        td.exp(td.ones(2), out=out)


def test_an_in_place_form_and_out_are_not_autocast():
    x = td.full((2, 2), 1.001)
    with td.autocast("cpu"):
        assert td.mm(x, x, out=td.empty(2, 2))[0, 0].item() == pytest.approx(2 * 1.001**2)


@pytest.mark.parametrize(
    "call",
    [
        lambda lib, x, order: x.contiguous(memory_format=order),
        lambda lib, x, order: x.to(memory_format=order),
        lambda lib, x, order: x.clone(memory_format=order),
        lambda lib, x, order: x.double(memory_format=order),
        lambda lib, x, order: lib.ones_like(x, memory_format=order, requires_grad=True),
    ],
)
def test_memory_format_gives_the_strides_of_pytorch(call):
    def facts(lib):
        x = lib.arange(120.0).view(2, 3, 4, 5).requires_grad_()
        y = call(lib, x, lib.channels_last)
        assert y.contiguous(memory_format=lib.channels_last) is y
        y.square().sum().backward()
        grad = (y if y.is_leaf else x).grad
        return y.stride(), y.is_contiguous(), y.is_leaf, y.tolist(), grad.tolist()

    assert facts(td) == facts(torch)


def test_a_tensor_has_all_of_its_members_from_the_start():
    program = """
import treadle
before = set(dir(treadle.Tensor))
assert {"backward", "name", "sum"} <= before
import importlib, pkgutil
optional = "__main__", ".cli.", ".cuda.", "tensorboard", "bridge"
for found in pkgutil.walk_packages(treadle.__path__, "treadle."):
    if not any(part in found.name for part in optional):
        importlib.import_module(found.name)
assert set(dir(treadle.Tensor)) == before
"""
    lazy = ["-X", "lazy_imports=all"] if sys.version_info >= (3, 15) else []
    subprocess.run([sys.executable, *lazy, "-c", program], check=True)


def imports(statements):
    """What running these statements may import, at once or later."""
    for node in statements:
        if isinstance(node, ast.ImportFrom):
            yield from (node.module, *(f"{node.module}.{name.name}" for name in node.names))
        elif isinstance(node, ast.Import):
            yield from (name.name for name in node.names)
        elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
            yield from imports(ast.iter_child_nodes(node))


@pytest.mark.parametrize("package", ["core", "ops"])
def test_no_imports_form_a_circle(package):
    graph = {}
    for path in (Path(td.__file__).parent / package).glob("*.py"):
        name = f"treadle.{package}.{path.stem}".removesuffix(".__init__")
        graph[name] = set(imports(ast.parse(path.read_text()).body))
    assert not graph[f"treadle.{package}"], "every module of a package imports its __init__"
    graphlib.TopologicalSorter(graph).prepare()
