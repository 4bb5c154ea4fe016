"""What lies within the limits of docs/formats.md loads, and save refuses what load would."""

import io
import subprocess
import sys
from collections import UserDict

import pytest

import treadle as td
from treadle.serialization import LoadError, container, structure
from treadle.serialization.parsing import parse_json


def saved(value):
    td.save(value, file := io.BytesIO())
    file.seek(0)
    return file


def nested(wrap, depth, value):
    for _ in range(depth):
        value = wrap(value)
    return value


@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: (x,), lambda x: {"[": x}])
@pytest.mark.parametrize("innermost", [{1: 2}, td.ones(1), b"x"], ids=repr)
def test_save_and_load_allow_the_same_depth(wrap, innermost, monkeypatch):
    deepest = nested(wrap, 100, innermost)
    assert repr(td.load(saved(deepest))) == repr(deepest)
    with pytest.raises(ValueError, match="may nest 100 deep"):
        saved(wrap(deepest))
    with monkeypatch.context() as patch:
        patch.setattr(structure, "MAX_DEPTH", 101)
        too_deep = saved(wrap(deepest))
    with pytest.raises(LoadError, match=r"more than \d+ deep"):
        td.load(too_deep)


def test_save_and_load_allow_the_same_length(monkeypatch):
    file = saved("x" * 1000)
    monkeypatch.setattr(container, "MAX_HEADER_BYTES", len(file.getvalue()) - 8)
    assert td.load(saved("x" * 1000)) == "x" * 1000
    monkeypatch.setattr(container, "MAX_HEADER_BYTES", container.MAX_HEADER_BYTES - 1)
    with pytest.raises(ValueError, match="plain values may take"):
        saved("x" * 1000)
    with pytest.raises(LoadError, match="damaged"):
        td.load(file)


def test_a_value_that_unfolds_without_end_is_refused():
    with pytest.raises(ValueError, match="plain values may take"):
        saved(nested(lambda x: [x, x], 90, "x" * 100_000))


def test_a_key_that_would_come_back_unhashable_is_refused():
    class Frozen(UserDict):
        __hash__ = object.__hash__

    for value in ({Frozen(): 1}, {(1, Frozen())}, {frozenset([Frozen()]): 1}):
        with pytest.raises(TypeError, match="Frozen as a key"):
            saved(value)


def test_brackets_in_strings_are_no_nesting():
    assert parse_json(r'["\\", "\"[[", "\\\"{{"]', max_depth=1) == ["\\", '"[[', '\\"{{']
    with pytest.raises(ValueError, match="more than 1 deep"):
        parse_json(r'["]]\\", []]', max_depth=1)


def test_deep_nesting_is_refused_under_any_recursion_limit(tmp_path):
    header = b'{"a":' + b"[" * 10**6
    (tmp_path / "deep").write_bytes(len(header).to_bytes(8, "little") + header)
    script = "import sys, treadle; sys.setrecursionlimit(10**7); treadle.load(sys.argv[1])"
    result = subprocess.run([sys.executable, "-c", script, tmp_path / "deep"], capture_output=True)
    assert result.returncode == 1 and b"deep is damaged" in result.stderr
