"""Bad files get an error that says what is wrong, and a failed save loses nothing."""

import errno
import io
import json
import os
import pickle
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy

import treadle as td
from treadle.serialization import LoadError
from treadle.serialization.files import _checksum


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "checkpoint"
    td.save({"w": td.arange(1.0, 5.0), "step": 17}, path)
    return path


def test_a_file_cut_anywhere_is_called_truncated(path):
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        for source in (path, io.BytesIO(whole[:length])):
            with pytest.raises(LoadError, match="is truncated"):
                td.load(source)


def test_no_flipped_bit_loads(path):
    whole = path.read_bytes()
    for bit in range(8 * len(whole)):
        broken = bytearray(whole)
        broken[bit // 8] ^= 1 << bit % 8
        with pytest.raises(LoadError, match=r"damaged|newer"):
            td.load(io.BytesIO(broken))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda content: content[:-8] + bytes(8), "damaged.*checksum"),
        (lambda content: content + b"more", "damaged: 4 stray bytes"),
        (lambda content: content.replace(b'version":"2', b'version":"3'), "newer Treadle"),
        (lambda content: b"<!DOCTYPE html>", "not a safetensors file.*<!DOCTYPE"),
    ],
)
def test_the_error_names_the_file_and_the_fault(path, spoil, message):
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(LoadError, match=f"checkpoint .*{message}"):
        td.load(path)


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_pickles_are_named_and_never_run(tmp_path, protocol):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(LoadError, match="is a pickle"):
        td.load(io.BytesIO(pickle.dumps({"x": MakesFolder()}, protocol)), weights_only=False)
    assert not (tmp_path / "ran").exists()


def test_a_header_whose_length_looks_like_a_pickle_loads():
    header = b"{}".ljust(0x0280)
    assert td.load(io.BytesIO(len(header).to_bytes(8, "little") + header)) == {}


@pytest.mark.parametrize(
    "entry",
    [
        {"dtype": "F32", "shape": [2**40], "data_offsets": [0, 2**42]},
        {"dtype": "F32", "shape": [-1, -1], "data_offsets": [0, 4]},
        {"dtype": "F32", "shape": [1] * 99, "data_offsets": [0, 4]},
        {"dtype": "F32", "shape": [2], "data_offsets": [0, 4]},
        {"dtype": "F8_E4M3", "shape": [4], "data_offsets": [0, 4]},
        [],
    ],
)
def test_headers_that_do_not_describe_tensors_are_refused(path, entry):
    header = json.dumps({"w": entry}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + bytes(4))
    for source in (path, io.BytesIO(path.read_bytes())):
        with pytest.raises(LoadError):
            td.load(source)


def test_any_byte_but_zero_is_true():
    flags = np.array([0, 1, 2, 255], np.uint8).view(bool)
    loaded = td.load(io.BytesIO(safetensors.numpy.save({"flags": flags})))["flags"]
    assert loaded.numpy().tobytes() == bytes([0, 1, 1, 1])


@pytest.mark.parametrize(
    "structure",
    [
        "[" * 5000 + "]" * 5000,
        '{"import": "os"}',
        '{"array": "missing"}',
        '{"raw_array": ["w", "O", [1]]}',
        '{"tensor": {"name": "w", "axes": [3]}}',
        '{"tensor": {"name": "w", "requires_grad": true}}',
        '{"dict": [[[], 1]]}',
        '{"device": "moon"}',
        '{"tensor": {"name": "w", "device": "moon"}}',
        '{"tuple": {"tensor": {"name": "w"}}}',
        '{"scalar": ["F32", null]}',
        '[{"bytes": "w"}, {"bytes": "w"}]',
    ],
    ids=lambda structure: structure[:30],
)
def test_a_bad_structure_is_refused_even_with_a_good_checksum(path, structure):
    write_structure(path, structure)
    with pytest.raises(LoadError, match="structure is not valid"):
        td.load(path)


def test_tensors_from_a_device_that_is_absent_load_with_map_location(path):
    write_structure(path, '{"tensor": {"name": "w", "device": "cuda:99"}}')
    with pytest.raises(LoadError, match=r"saved from cuda:99.*map_location"):
        td.load(path)
    for where in ("cpu", {"cuda:99": "cpu"}, lambda tensor, saved: tensor):
        assert td.load(path, where).tolist() == [1] * 8


def write_structure(path, structure):
    arrays = {"w": np.ones(8, np.uint8)}
    metadata = {"version": "1", "structure": structure, "checksum": _checksum(structure, arrays)}
    safetensors.numpy.save_file(arrays, path, {f"treadle.{k}": v for k, v in metadata.items()})


def save_with_little_room(path, on_overflow):
    """Save in a process whose files may not grow past 4 kB."""
    script = f"""
import resource, signal, sys, numpy, treadle.serialization
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
signal.signal(signal.SIGXFSZ, signal.{on_overflow})
treadle.save(numpy.ones(10_000), sys.argv[1])
"""
    return subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)


def test_a_full_disk_leaves_the_old_file_and_nothing_else(path):
    assert "OSError" in save_with_little_room(path, "SIG_IGN").stderr
    assert td.load(path)["step"] == 17
    assert list(path.parent.iterdir()) == [path]


def test_a_killed_save_leaves_the_old_file_and_the_next_one_tidies_up(path):
    assert save_with_little_room(path, "SIG_DFL").returncode == -signal.SIGXFSZ
    assert td.load(path)["step"] == 17
    td.save("new", path)
    assert td.load(path) == "new"
    assert list(path.parent.iterdir()) == [path]


def test_saves_and_loads_at_once_only_see_whole_files(path):
    def save_and_load(number):
        td.save(np.full(1000 + number, number), path)
        loaded = td.load(path)
        return (loaded == len(loaded) - 1000).all()

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(save_and_load, range(24)))
    assert list(path.parent.iterdir()) == [path]


def test_saving_keeps_permissions_and_links(path):
    ordinary, link = path.with_name("ordinary"), path.with_name("latest")
    ordinary.touch()
    assert path.stat().st_mode == ordinary.stat().st_mode
    path.chmod(0o640)
    link.symlink_to(path)
    td.save("new", link)
    assert link.is_symlink() and td.load(path) == "new"
    assert path.stat().st_mode & 0o777 == 0o640


def test_a_pipe_is_written_through_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(td.load, pipe)
        td.save(np.arange(100_000), pipe)
        assert loading.result().tolist() == list(range(100_000))
    assert pipe.is_fifo()


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        td.save(1, tmp_path / "nowhere" / "file")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows syncs no folders")
def test_a_folder_that_cannot_be_synced_takes_a_save(tmp_path, monkeypatch):
    def only_files(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", only_files)
    td.save({"step": 1}, tmp_path / "run")
    assert td.load(tmp_path / "run") == {"step": 1}


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fcntl")
def test_the_disk_is_flushed_before_and_after_the_rename_as_on_macos(tmp_path, monkeypatch):
    path, existed = tmp_path / "run", []
    monkeypatch.setattr("fcntl.F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr("fcntl.fcntl", lambda *_: existed.append(path.exists()))
    td.save({"step": 1}, path)
    assert existed == [False, True]
