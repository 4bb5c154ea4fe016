"""What goes into a file comes out again, for Treadle and for other readers."""

import argparse
import gzip
import io
import math
from collections import Counter, OrderedDict

import numpy as np
import pytest
import safetensors.torch
import torch

import treadle as td
from treadle import nn

DTYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64".split()  # noqa: SIM905


def again(value, **options):
    file = io.BytesIO()
    td.save(value, file)
    file.seek(0)
    return td.load(file, **options)


def described(tensor):
    return str(tensor.dtype).split(".")[1], tuple(tensor.shape), tensor.tolist()


def state_of(lib):
    state = {name: lib.arange(6).view(2, 3).to(getattr(lib, name)) for name in DTYPES}
    return state | {"a.number": lib.tensor(1.5), "a.empty": lib.zeros(0, 3)}


def test_plain_values_keep_their_types_and_order():
    value = {
        "z": [None, True, 2**100, -0.0, 0.1, math.inf, math.nan, "ü\ud800", b"\0\xff", b""],
        3: (OrderedDict(b=1, a=()), Counter({30: 1}), {7}, frozenset({"x"})),
        (1, "k"): {"tensor": "is only a key", None: td.Size([2, 3])},
        "kinds": [td.bfloat16, td.device("cuda:1"), np.float32(0.1), np.uint64(2**63), np.True_],
    }
    assert repr(again(value)) == repr(value)


@pytest.mark.parametrize(
    "array",
    [
        np.arange(12, dtype=np.uint16).reshape(3, 4).T,
        np.arange(9.0)[::-2],
        np.array(2.5),
        np.zeros((0, 2)),
        np.array([["ab", "c"]]),
        np.array(1 + 2j),
        np.array(["2020-01-01"], "datetime64[D]"),
    ],
    ids=repr,
)
def test_numpy_arrays_come_back_as_writable_arrays(array):
    loaded = again(array)
    assert type(loaded) is np.ndarray and loaded.flags.writeable
    np.testing.assert_array_equal(loaded, array, strict=True)


def test_big_endian_arrays_keep_their_values():
    assert again(np.arange(3, dtype=">i4")).tolist() == [0, 1, 2]


def test_a_flat_state_dict_opens_in_safetensors_under_its_own_keys(tmp_path):
    state = state_of(td)
    state["tied"] = state["float32"]
    td.save(state, tmp_path / "model")
    expected = {name: described(x) for name, x in state.items()}
    for loaded in (safetensors.torch.load_file(tmp_path / "model"), td.load(tmp_path / "model")):
        assert {name: described(x) for name, x in loaded.items()} == expected
    assert list(loaded) == list(state)


def test_files_of_other_writers_load_as_dicts(tmp_path):
    safetensors.torch.save_file(state_of(torch), tmp_path / "theirs", {"format": "pt"})
    loaded = {name: described(x) for name, x in td.load(tmp_path / "theirs").items()}
    assert loaded == {name: described(x) for name, x in state_of(torch).items()}


def test_a_large_tensor_replaces_a_larger_one(tmp_path):
    for count in (500_000, 300_000):
        td.save(td.arange(count), tmp_path / "file")
        np.testing.assert_array_equal(td.load(tmp_path / "file").numpy(), np.arange(count))


def test_views_round_trip_exactly():
    x = td.arange(24.0).view(2, 3, 4)
    views = [x.permute(2, 0, 1), x, x.mT, x[1, ::2, 1:], x[0, 0, 0], x[0, :, :1].expand(5, 3, 2)]
    assert list(map(described, again(views))) == list(map(described, views))


@pytest.mark.parametrize("nest", [False, True])
def test_tied_tensors_stay_tied_and_others_stay_apart(nest):
    w = td.zeros(2, 3)
    state = {"a": w, "b": w.detach(), "transposed": w.T, "equal": w.clone()}
    loaded = again([state])[0] if nest else again(state)
    loaded["a"][0, 1] = 7
    assert (loaded["b"][0, 1], loaded["transposed"][1, 0], loaded["equal"][0, 1]) == (7, 7, 0)


def test_parameters_and_requires_grad_survive():
    weight = nn.Parameter(td.ones(2))
    first, second, frozen, computed = again([weight, weight, weight.detach(), weight * 2])
    assert type(first) is nn.Parameter and first.requires_grad and first is second
    assert type(frozen) is td.Tensor and not frozen.requires_grad
    assert computed.requires_grad and computed.is_leaf


def test_names_that_collide_or_are_reserved_stay_distinct(tmp_path):
    one, two, three, four, five = (td.tensor(i) for i in range(5))
    value = {"a.b": one, "a": {"b": two}, "__metadata__": three, "a.b~1": four, "\ud800": five}
    td.save(value, tmp_path / "file")
    assert repr(td.load(tmp_path / "file")) == repr(value)
    assert len(safetensors.torch.load_file(tmp_path / "file")) == 5


def test_training_goes_on_exactly_from_a_checkpoint():
    def build():
        model = nn.Linear(3, 2)
        return model, td.optim.AdamW(model.parameters(), lr=0.1)

    def step(model, optimizer):
        optimizer.zero_grad()
        model(td.ones(4, 3)).square().sum().backward()
        optimizer.step()
        return model.weight.tolist()

    td.manual_seed(0)
    original, restored = build(), build()
    step(*original)
    for part, state in zip(restored, again([x.state_dict() for x in original]), strict=True):
        part.load_state_dict(state)
    assert step(*restored) == step(*original)


def test_one_stream_holds_several_objects_in_a_row(tmp_path):
    with gzip.open(tmp_path / "log.gz", "wb") as file:
        td.save(td.ones(2), file)
        td.save("second", file)
    with gzip.open(tmp_path / "log.gz") as file:
        assert (td.load(file).tolist(), td.load(file)) == ([1, 1], "second")


@pytest.mark.parametrize("where", ["cpu", td.device("cpu"), {"cuda:0": "cpu"}, lambda x, _: x])
def test_map_location_takes_the_forms_of_pytorch(where):
    assert again(td.ones(1), map_location=where, weights_only=True).device.type == "cpu"


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (nn.Linear(1, 1), r"obj is of type Linear.*\.state_dict\(\)"),
        ({"run": [argparse.Namespace()]}, r"obj\['run'\]\[0\] is of type Namespace.*vars"),
        (np.array([None]), "ndarray of object"),
        (np.ma.masked_array([1]), "MaskedArray"),
    ],
)
def test_what_would_need_code_is_refused_and_the_old_file_stays(tmp_path, value, message):
    td.save("old", tmp_path / "file")
    with pytest.raises(TypeError, match=message):
        td.save(value, tmp_path / "file")
    assert td.load(tmp_path / "file") == "old"


@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: (x,), lambda x: {"k": x}])
def test_nesting_works_up_to_its_limit_and_is_refused_beyond(wrap):
    value = b"leaf"
    for _ in range(100):
        value = wrap(value)
    assert again(value) == value
    with pytest.raises(ValueError, match="100 deep"):
        again(wrap(value))


def test_a_header_that_no_reader_would_open_is_refused():
    with pytest.raises(ValueError, match="100,000,000 bytes"):
        again("x" * 100_000_000)


def test_files_in_text_mode_and_swapped_arguments_are_refused():
    with pytest.raises(TypeError, match="binary mode"):
        td.load(io.StringIO())
    with pytest.raises(TypeError, match="got dict"):
        td.save("model.safetensors", {})
