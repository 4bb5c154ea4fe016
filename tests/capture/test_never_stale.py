"""No way of reading any holder of state gives a stale value."""

import decimal
import dis
import re
import warnings

import pytest

import treadle as td
from tests.capture.holders import HOLDERS, WAYS, inner
from treadle.capturing.guards import instructions

#: No guard can check these, so their functions are traced at every call. All others are guarded.
OPAQUE_WAYS = {"mapped getattr", "mapped call", "call until", "pickle", "eval"}
OPAQUE_HOLDERS = {"lock", "XML", "interpolation"}
OPAQUE_PAIRS = {
    "ctypes structure": {"copy"},
    "structured ndarray": {"format item", "format_map"},
    "record": {"format item", "format_map"},
    "masked array": {"addition"},
    "omegaconf": {"copy", "deepcopy"},
    "box": {"items", "addition", "repr", "f-string", "pformat", "NumPy", "copy", "deepcopy"},
}
REFUSED = {"ctypes pointer": {"call", "mapped call", "call until"}, "parameter": {"pickle"}}


def outcome(function):
    try:
        return re.sub("0x[0-9a-fA-F]+", "", function())
    except td.CaptureError:
        raise
    except Exception:
        return None


def check(holder, write, way):
    """Whether the captured function is guarded. It has to be right either way."""

    def read():
        return repr(inner(way(holder)))

    captured = td.capture(read)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for n in (1, 2, 3):
            write(n)
            expected = outcome(read)
            assert [outcome(captured), outcome(captured)] == [expected] * 2
    return not any("at every call" in str(warning.message) for warning in caught)


def shows_the_number(holder, write, way):
    seen = set()
    with warnings.catch_warnings(action="ignore"):
        for n in (1, 2, 3):
            write(n)
            seen.add(outcome(lambda: repr(inner(way(holder)))))
    return len(seen) > 1


@pytest.mark.parametrize("name", HOLDERS)
def test_a_change_is_seen_however_it_is_read(name, monkeypatch):
    monkeypatch.setenv("k", "0")
    with decimal.localcontext():
        ways = [x for x, way in WAYS.items() if shows_the_number(*HOLDERS[name](), way)]
        ways = ways[:3] if name == "interpolation" else ways  # its parser is slow
        assert ways
        faults = {}
        for way in ways:
            may_be_opaque = way in (*OPAQUE_WAYS, *OPAQUE_PAIRS.get(name, ()))
            try:
                is_guarded = check(*HOLDERS[name](), WAYS[way])
            except td.CaptureError as error:
                if way not in REFUSED.get(name, ()):
                    faults[way] = str(error)
            except AssertionError:
                faults[way] = "stale"
            else:
                if not (is_guarded or may_be_opaque or name in OPAQUE_HOLDERS):
                    faults[way] = "traced at every call"
    assert not faults


def test_every_instruction_of_this_python_is_classified():
    real = {name for name, number in dis.opmap.items() if number < 256}
    known = {*instructions.INERT, *instructions.HANDLERS, *instructions.RETURNS}
    assert {name for name in real - known if not name.startswith("INSTRUMENTED_")} == set()
