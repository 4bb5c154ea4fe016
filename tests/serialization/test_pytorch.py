"""Files from `torch.save`, and checkpoints that Hugging Face has cut into shards."""

import argparse
import io
import json
import os
import pickle
import zipfile
from collections import Counter, OrderedDict

import numpy as np
import pytest
import safetensors.torch
import torch

import treadle as td
from treadle.serialization import LoadError

DTYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64".split()  # noqa: SIM905


@pytest.fixture(params=[True, False], ids=["zip", "older"])
def written(request):
    def write(value, **options):
        file = io.BytesIO()
        torch.save(value, file, _use_new_zipfile_serialization=request.param, **options)
        return io.BytesIO(file.getvalue())

    return write


def described(x):
    kind = type(x).__name__, str(x.dtype).rpartition(".")[2]
    return *kind, tuple(x.shape), x.requires_grad, x.tolist()


def test_tensors_of_every_dtype_and_layout_keep_their_values(written):
    x = torch.arange(24.0).view(2, 3, 4)
    tensors = [
        *(x.to(getattr(torch, name)) for name in DTYPES),
        *(x[1], x, x.permute(2, 0, 1), x[:, 1:, ::2], x[0, 1].expand(2, 4), x.unfold(2, 3, 1)),
        *(x[1, 2, 3], x[:0], torch.zeros(0, 3, dtype=torch.int8), x[:1, None], x._neg_view()),
        *(x.clone().requires_grad_(), torch.nn.Parameter(x.mT), torch.nn.Parameter(x, False)),
        x.view(1, 2, 3, 4).contiguous(memory_format=torch.channels_last),
    ]
    assert list(map(described, td.load(written(tensors)))) == list(map(described, tensors))


def test_unsigned_integers_are_widened():
    torch.save(torch.tensor([1, 2**32 - 1], dtype=torch.uint32), file := io.BytesIO())
    assert td.load(io.BytesIO(file.getvalue())).tolist() == [1, 2**32 - 1]


def test_views_share_their_memory_and_attributes_come_along(written):
    weight, buffer = torch.nn.Parameter(torch.zeros(2, 3)), torch.nn.Buffer(torch.ones(1))
    weight.group, weight.sum = "head", "not a method"
    first, second, turned, row, buffer = td.load(
        written([weight, weight, weight.detach().T, weight.detach()[1], buffer])
    )
    row[0] = 7
    assert first is second and first[1, 0] == turned[0, 1] == first.sum() == 7
    assert (first.group, buffer.tolist()) == ("head", [1])


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_plain_values_and_arrays_come_back(written, protocol):
    values = {
        "plain": [None, True, -(2**100), 0.1, 1j, "ü", b"\0\xff", b"", bytearray(b"x"), ((), (1,))],
        (1, "key"): [OrderedDict(b=1, a=[]), Counter({30: 2}), {7}, frozenset({"x"})],
        "scalars": [np.float64(0.1), np.uint64(2**63), np.True_, np.str_("é")],
        "arrays": [np.array([[1, 2], [3, 4]], kind).T for kind in ("u2", "f4", "U1", "M8[D]")],
    }
    kinds = [torch.Size([2, 3]), torch.bfloat16, torch.device("cuda:1"), np.arange(2, dtype=">i4")]
    found, (*ours, swapped) = td.load(written((values, kinds), pickle_protocol=protocol))
    assert repr(found) == repr(values)
    assert (ours, swapped.tolist()) == ([td.Size([2, 3]), td.bfloat16, td.device("cuda:1")], [0, 1])


def test_training_goes_on_from_a_checkpoint_of_pytorch(written):
    def start(lib):
        model = lib.nn.Sequential(lib.nn.Linear(2, 2, bias=False), lib.nn.BatchNorm1d(2))
        optimizer = lib.optim.AdamW(model.parameters(), 0.1)
        return model, optimizer, lib.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])

    def train(lib, model, optimizer, schedule):
        for _ in range(2):
            optimizer.zero_grad()
            model(lib.arange(8.0).view(4, 2).sin()).exp().sum().backward()
            optimizer.step(), schedule.step()
        return [x.tolist() for x in model.state_dict().values()]

    ours, theirs = start(td), start(torch)
    train(torch, *theirs)
    states = td.load(written([part.state_dict() for part in theirs]))
    td.save(states, file := io.BytesIO())
    states = td.load(io.BytesIO(file.getvalue()))
    assert states[0]._metadata == theirs[0].state_dict()._metadata
    for part, state in zip(ours, states, strict=True):
        part.load_state_dict(state)
    for found, expected in zip(train(td, *ours), train(torch, *theirs), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_tensors_from_another_device_go_where_they_are_sent(written, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "xpu:0")
    with pytest.raises(LoadError, match=r"saved from xpu:0.*map_location='cpu'"):
        td.load(written(torch.ones(1)))
    assert td.load(written(torch.ones(1)), "cpu").item() == 1


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: torch.nn.Linear(1, 1), "torch.nn.modules.linear.Linear"),
        (lambda: argparse.Namespace(lr=1), "argparse.Namespace"),
        (lambda: torch.eye(2).to_sparse(), "_rebuild_sparse_tensor"),
        (lambda: np.array([None]), "array of objects"),
        (lambda: torch.ones(1).untyped_storage(), "storage outside of a tensor"),
    ],
)
def test_anything_else_is_refused_by_name(written, make, name):
    with pytest.raises(LoadError, match=name):
        td.load(written({"x": make()}), weights_only=False)


def test_a_call_is_refused_and_never_made(written, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(LoadError, match=r"names '\w+.mkdir'"):
        td.load(written([MakesFolder()]))
    assert not (tmp_path / "ran").exists()


def archive(pickled, **members):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as opened:
        for name, content in ({"data.pkl": pickled} | members).items():
            opened.writestr(f"archive/{name}", content)
    return io.BytesIO(file.getvalue())


@pytest.mark.parametrize(
    ("pickled", "message"),
    [
        (b"})" + b"\x85" * 10**5 + b"Ns.", "nest more than 100"),
        (b")" + b"\x85" * 101 + b".", "nest more than 100"),
        (b"]q\0h\0a.", "holds itself"),
        (b"})" + b"q\0h\0\x86" * 90 + b"Ns.", "unfolds"),
        (b")" + b"q\0h\0\x86" * 90 + b".", "unfolds"),
        (b"\x8e" + (2**50).to_bytes(8, "little"), "memory|truncated"),
        (b"ccollections\nOrderedDict\n}b.", "damaged"),
    ],
    ids=range(7),
)
def test_a_small_pickle_cannot_ask_for_much(pickled, message):
    with pytest.raises(LoadError, match=message):
        td.load(archive(pickled))


def test_other_archives_and_pickles_are_named():
    for file, message in [
        (archive(b"N.", **{"constants.pkl": b""}), "TorchScript"),
        (io.BytesIO(archive(b"N.").getvalue()[:-30]), "truncated"),
        (io.BytesIO(pickle.dumps({"x": 1})), "not one that torch.save wrote"),
    ]:
        with pytest.raises(LoadError, match=message):
            td.load(file)


def test_checksums_are_compared_where_there_are_any():
    def changed(has_checksums):
        torch.serialization.set_crc32_options(has_checksums)
        torch.save(torch.tensor(list(b"weights"), dtype=torch.uint8), file := io.BytesIO())
        return io.BytesIO(file.getvalue().replace(b"weights", b"Weights"))

    unchecked, checked = changed(False), changed(True)
    assert bytes(td.load(unchecked).tolist()) == b"Weights"
    with pytest.raises(LoadError, match="checksum"):
        td.load(checked)


@pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file])
def test_an_index_opens_its_shards(tmp_path, save):
    save({"b": torch.ones(1), "c": torch.zeros(1)}, tmp_path / "one")
    save({"a": torch.full((2,), 2)}, tmp_path / "two")

    def load(**places):
        text = json.dumps({"metadata": {}, "weight_map": places}, indent=2)
        (tmp_path / "index.json").write_text(text)
        return td.load(tmp_path / "index.json")

    found = load(b="one", a="two", c="one")
    assert [(name, x.tolist()) for name, x in found.items()] == [
        ("a", [2, 2]),
        ("b", [1]),
        ("c", [0]),
    ]
    (tmp_path / "short").write_bytes((tmp_path / "two").read_bytes()[:-3])
    for shard, message in {
        "one": "shard 'one' lacks 'a'",
        "three": "needs its shard 'three'",
        "short": "short is truncated",
        "index.json": "index.json is damaged",
        f"../{tmp_path.name}/two": "outside of its folder",
    }.items():
        with pytest.raises(LoadError, match=message):
            load(a=shard)


def test_the_version_of_pytorch_loads_as_text(written):
    assert td.load(written({"version": torch.__version__})) == {"version": str(torch.__version__)}


def test_a_device_that_treadle_lacks_is_not_called_damage(written):
    with pytest.raises(LoadError, match="file holds the device 'mps'"):
        td.load(written({"device": torch.device("mps")}))
