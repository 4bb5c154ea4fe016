"""Each reader of files, and what it must make of a damaged one.

A case returns a word for its outcome, and raises if that is not acceptable.
"""

import io
import json
import os
import shutil
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np
import safetensors
import safetensors.numpy

import treadle as td
from tests.fuzz.damage import spoil_bytes, spoil_json, spoil_pickle, spoil_structure
from tests.released import programs
from treadle.fabric.world import World
from treadle.serialization import LoadError


def saved(value):
    td.save(value, file := io.BytesIO())
    return file.getvalue()


class Reader:
    """Damaged bytes are refused or change nothing. A changed structure may still be valid."""

    cases_per_process = 1000

    def __init__(self, folder):
        self.path = folder / "file"
        self.originals = [self.write(seed) for seed in (0, 1)]
        self.expected = [self.read(content) for content in self.originals]

    spoil = staticmethod(spoil_structure)

    def case(self, rng):
        is_structural = rng.random() < 0.6
        content, other = self.originals
        content = self.spoil(rng, content) if is_structural else spoil_bytes(rng, content, other)
        try:
            found = self.read(content, as_stream=rng.random() < 0.3)
        except LoadError as error:
            assert "file" in str(error) and len(str(error)) < 1000, "the error is not clear"
            return "refused"
        if found in self.expected:
            return "intact"
        assert is_structural, "wrong numbers"
        return "valid"

    def source(self, content, as_stream=False):
        self.path.write_bytes(content)
        return io.BytesIO(content) if as_stream else self.path


class Load(Reader):
    def write(self, seed):
        return saved(programs.values() | {"numbers": td.arange(2000) + seed})

    def read(self, content, as_stream=False):
        return saved(td.load(self.source(content, as_stream)))


class Foreign(Reader):
    """Such a file has no checksum, so the safetensors package says what it holds."""

    def write(self, seed):
        arrays = {kind: np.arange(seed, seed + 6).astype(kind).reshape(2, 3) for kind in "?Bhqefd"}
        return safetensors.numpy.save(arrays | {"empty": np.zeros((0, 3))}, {"format": "np"})

    def read(self, content, as_stream=False):
        found = td.load(self.source(content, as_stream))
        try:
            expected = dict(safetensors.deserialize(content))
        except safetensors.SafetensorError:
            # It is stricter about JSON, and a stream may go on after its last tensor.
            expected = None
        if expected is not None:
            self.compare(found, expected)
        return "nothing wrong"

    def compare(self, found, expected):
        assert found.keys() == expected.keys()
        for name, x in found.items():
            data = bytes(expected[name]["data"])
            assert list(x.shape) == expected[name]["shape"]
            if x.dtype is td.bool:
                assert x.sum() == len(data) - data.count(0)
            elif x.dtype is not td.bfloat16:
                assert x.numpy().tobytes() == data


class Torch(Reader):
    """The zip format of `torch.save`. What loads must be safe to compute with."""

    options = ()

    def write(self, seed):
        import torch

        x = torch.arange(24.0).view(2, 3, 4) + seed
        tensors = [x, x.mT, x[1], x[..., ::2], x[0, 0].expand(2, 4), x > 5, x.bfloat16(), x[:0]]
        others = [np.arange(3), np.float32(1), {1}, b"\xff", torch.Size([1]), torch.int8, 2**70]
        state = torch.nn.Linear(1, 1).state_dict(keep_vars=True)
        state["weight"].data[:], state["bias"].data[:] = 1, 2
        torch.save([tensors, others, state], file := io.BytesIO(), **dict(self.options))
        return file.getvalue()

    def spoil(self, rng, content):
        with (
            zipfile.ZipFile(io.BytesIO(content)) as old,
            zipfile.ZipFile(file := io.BytesIO(), "w") as new,
        ):
            for name in old.namelist():
                data = old.read(name)
                new.writestr(name, spoil_pickle(rng, data) if name.endswith(".pkl") else data)
        return file.getvalue()

    def read(self, content, as_stream=False):
        found = td.load(self.source(content, as_stream))
        try:
            return saved(found)
        except (TypeError, ValueError, MemoryError):  # such as a tensor that is expanded
            return "unlike a checkpoint"


class OldTorch(Torch):
    """The older format has no checksum."""

    options = (("_use_new_zipfile_serialization", False),)

    def spoil(self, rng, content):
        return spoil_pickle(rng, content, skipping=3)

    def read(self, content, as_stream=False):
        super().read(content, as_stream)
        return "nothing wrong"


class Index(Reader):
    """The index of a sharded checkpoint has no checksum either."""

    def write(self, seed):
        for name in "ab":
            td.save({name: td.ones(2), name * 2: td.ones(1)}, self.path.with_name(name))
        places = {name: name[0] for name in ["a", "aa", "b", "bb"][seed:]}
        return json.dumps({"metadata": {"total_size": 24}, "weight_map": places}).encode()

    def spoil(self, rng, content):
        return spoil_json(rng, json.loads(content)).encode()

    def read(self, content, as_stream=False):
        found = td.load(self.source(content, as_stream))
        assert all(x.sum() == 3 - len(name) for name, x in found.items())
        return "nothing wrong"


class Geometry(Reader):
    def write(self, seed):
        preprocessor = td.flow.CDCPreprocessor(k_neighbors=4, d_cdc=2, gamma=1.0 + seed)
        preprocessor.add_latents(np.arange(400.0).reshape(10, 5, 8) ** 3 % 17)
        preprocessor.add_latents(np.eye(6))
        preprocessor.compute_all(self.path, progress=False)
        return self.path.read_bytes()

    def read(self, content, as_stream=False):
        with td.flow.GammaBDataset(self.source(content)) as found:
            pairs = [tuple(found.eigenpairs([key])) for key in range(16) if key in found]
            return saved([tuple(found.settings), found.fingerprint, len(found), pairs])


class Checkpoint(Reader):
    """What loads is trained on, since a kernel would take a misshapen tensor on trust."""

    cases_per_process = 300

    def fabric(self):
        return td.Fabric("cpu", precision="16-mixed")

    def write(self, seed):
        training = programs.Training(seed, fabric := self.fabric())
        training.train(2)
        fabric.save(self.path, training.state)
        return self.path.read_bytes()

    def read(self, content, as_stream=False):
        training = programs.Training(2, fabric := self.fabric())
        try:
            fabric.load(self.source(content), training.state)
        except (LoadError, MemoryError):
            raise
        except Exception as error:
            words = " ".join([str(error), *getattr(error, "__notes__", [])])
            assert "Fabric.load" in words, "the error is not clear"
            return "unfit"
        try:
            return repr([programs.host_draws(), training.train(1)])
        except MemoryError:
            raise
        except Exception:  # As in PyTorch, a scheduler finds a bad setting only when it steps.
            return "unfit for training"


class _SecondOfTwins(World):
    """A rank whose one neighbour has what it has."""

    rank = local_rank = 1
    size = local_size = 2

    def stack(self, purpose, array):
        return np.stack([array, array])

    def gather(self, purpose, value):
        return [value, value]


class Sharded(Checkpoint):
    def fabric(self):
        with mock.patch("treadle.fabric.fabric.current_world", _SecondOfTwins):
            return td.Fabric("cpu", strategy="sharded")

    def write(self, seed):
        name = ["sharded", "ddp"][seed]
        return (Path(programs.__file__).parent / "0.2.0" / f"{name}.safetensors").read_bytes()


class Kernels:
    """Damaged machine code is built again. A process reads a kernel only once."""

    cases_per_process = 1

    def __init__(self, folder):
        self.whole, self.damaged = folder / "whole", folder / "damaged"
        if not self.whole.exists():
            if (child := os.fork()) == 0:
                self.compute(self.whole)
                os._exit(0)
            os.waitpid(child, 0)

    def compute(self, folder):
        os.environ["TREADLE_CACHE_DIR"] = str(folder)
        x = np.arange(64, dtype=np.float32).reshape(8, 8)
        found = td.capture(lambda x: (x @ x + 1).sum(0))(td.from_numpy(x))
        assert found.tolist() == (x @ x + 1).sum(0).tolist(), "wrong numbers"

    def case(self, rng):
        shutil.rmtree(self.damaged, ignore_errors=True)
        shutil.copytree(self.whole, self.damaged)
        files = sorted(path for path in self.damaged.rglob("*") if path.is_file())
        contents = {path: path.read_bytes() for path in files}
        assert len(files) > 2
        for path in rng.sample(files, rng.choice([1, 2, len(files)])):
            self.spoil(rng, path, contents[rng.choice(files)])
        self.compute(self.damaged)
        for path in files:
            if path.suffix == ".kernel" and not path.is_dir():
                assert path.read_bytes() == contents[path], "a kernel was not stored again"
        return "rebuilt"

    def spoil(self, rng, path, other):
        content, chance = path.read_bytes(), rng.random()
        if chance < 0.7:
            path.write_bytes(spoil_bytes(rng, content, other))
        elif chance < 0.8:
            path.write_bytes(other)
        elif chance < 0.85:
            os.truncate(path, 10**11)
        else:
            path.unlink()
            rng.choice([os.mkfifo, os.mkdir, lambda path: path.symlink_to(path)])(path)


READERS = {
    kind.__name__.lower(): kind
    for kind in (Load, Foreign, Torch, OldTorch, Index, Geometry, Checkpoint, Sharded, Kernels)
}
