"""The cache is whole, current and undamaged, or says that it is not."""

import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import treadle as td
from treadle import flow
from treadle.flow.geometry import Geometry
from treadle.serialization import LoadError

DATA = np.random.default_rng(0).standard_normal((10, 3, 4))
KEYS = [f"é/{i}.png" for i in range(10)]


def preprocessor(data=DATA, keys=KEYS, **settings):
    made = flow.CDCPreprocessor(**settings)
    made.add_latents(data, keys)
    return made


@pytest.fixture
def path(tmp_path):
    preprocessor().compute_all(tmp_path / "cache.safetensors", progress=False)
    return tmp_path / "cache.safetensors"


def test_any_safetensors_reader_sees_the_same_eigenpairs(path):
    arrays = safetensors.numpy.load_file(path)
    V, L = flow.GammaBDataset(path, "cpu").eigenpairs([KEYS[7], KEYS[2], KEYS[7]])
    assert (V.shape, L.shape) == ((3, 8, 12), (3, 8))
    np.testing.assert_array_equal(V.numpy(), arrays["0.V"][[7, 2, 7]])
    np.testing.assert_array_equal(L.numpy(), arrays["0.L"][[7, 2, 7]])


def test_the_order_of_arrival_does_not_change_the_file(path, tmp_path):
    backwards = flow.CDCPreprocessor()
    for i in reversed(range(10)):
        backwards.add_latent(DATA[i], i, DATA[i].shape, {"image_key": KEYS[i]})
    backwards.compute_all(tmp_path / "other", progress=False)
    assert (tmp_path / "other").read_bytes() == path.read_bytes()


def test_a_stale_cache_is_noticed(path):
    changed = DATA.copy()
    changed[9, 2, 3] += 1e-9
    assert preprocessor().is_current(path)
    assert not preprocessor().is_current(path.with_name("missing"))
    assert not preprocessor(changed).is_current(path)
    assert not preprocessor(DATA.reshape(10, 4, 3)).is_current(path)
    assert not preprocessor(DATA[:9], KEYS[:9]).is_current(path)
    assert not preprocessor(keys=KEYS[::-1]).is_current(path)
    assert not preprocessor(gamma=2).is_current(path)


def test_an_interrupted_run_leaves_the_old_cache_and_can_be_repeated(path, monkeypatch):
    def interrupted(self, eigenpairs=Geometry.eigenpairs):
        yield next(eigenpairs(self))
        raise KeyboardInterrupt

    old, newer = path.read_bytes(), preprocessor(gamma=2)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Geometry, "eigenpairs", interrupted)
        newer.compute_all(path, progress=False)
    assert path.read_bytes() == old
    assert list(path.parent.iterdir()) == [path]
    newer.compute_all(path, progress=False)
    assert newer.is_current(path)


def test_an_open_cache_outlives_its_replacement(path):
    cache = flow.GammaBDataset(path)
    preprocessor(gamma=2).compute_all(path, progress=False)
    assert td.equal(2 * cache.eigenpairs(KEYS).L, flow.GammaBDataset(path).eigenpairs(KEYS).L)


def test_a_pickled_cache_opens_the_file_again(path):
    with flow.GammaBDataset(path) as cache:
        copy, expected = pickle.loads(pickle.dumps(cache)), cache.eigenpairs(KEYS).V
    assert td.equal(copy.eigenpairs(KEYS).V, expected)


@pytest.mark.parametrize("change", [{"data": DATA + 1}, {"gamma": 0.25}])
def test_a_pickled_cache_refuses_one_that_was_computed_since(path, change):
    pickled = pickle.dumps(flow.GammaBDataset(path))
    preprocessor(**change).compute_all(path, progress=False)
    with pytest.raises(td.serialization.LoadError, match="computed again"):
        pickle.loads(pickled)


def test_every_changed_byte_is_noticed(estimate):
    path = Path(estimate(DATA[:5, 0, :2], d_cdc=1)[0].path)
    content = path.read_bytes()
    for position in range(len(content)):
        path.write_bytes(
            content[:position] + bytes([content[position] ^ 1]) + content[position + 1 :]
        )
        with pytest.raises(LoadError, match=path.name):
            flow.GammaBDataset(path).eigenpairs(range(5))


def test_only_the_samples_that_are_asked_for_are_read(path):
    content = path.read_bytes()
    path.write_bytes(content[:-4] + bytes(4))
    cache = flow.GammaBDataset(path)
    assert cache.eigenpairs(KEYS[:9]).L.any()
    with pytest.raises(LoadError, match=f"damaged.*{KEYS[9]}"):
        cache.eigenpairs(KEYS[9:])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: os.truncate(path, 0), "truncated"),
        (lambda path: os.truncate(path, path.stat().st_size - 1), "truncated"),
        (lambda path: td.save({"a": td.ones(2)}, path), "not a cache"),
        (lambda p: p.write_bytes(p.read_bytes().replace(b'n":"2"', b'n":"3"')), "version '3'"),
    ],
)
def test_a_bad_file_is_named(path, spoil, message):
    spoil(path)
    with pytest.raises(LoadError, match=f"{path.name}.*{message}"):
        flow.GammaBDataset(path)


def test_samples_under_the_header_of_another_cache_are_noticed(path, tmp_path):
    preprocessor(gamma=2).compute_all(tmp_path / "other", progress=False)
    content, other = path.read_bytes(), (tmp_path / "other").read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    path.write_bytes(content[:end] + other[end:])
    with pytest.raises(LoadError, match="do not match their checksum"):
        flow.GammaBDataset(path).eigenpairs(KEYS)


def test_a_cache_that_is_overwritten_while_open_is_noticed(path, tmp_path):
    preprocessor(gamma=2).compute_all(tmp_path / "other", progress=False)
    os.utime(path, (0, 0))  # The clock of files is too coarse for a test this quick.
    cache = flow.GammaBDataset(path)
    cache.eigenpairs(KEYS)
    path.write_bytes((tmp_path / "other").read_bytes())
    with pytest.raises(LoadError, match="do not match their checksum"):
        cache.eigenpairs(KEYS)


def test_truncation_while_open_is_an_error(path):
    cache = flow.GammaBDataset(path)
    os.truncate(path, 100)
    with pytest.raises(LoadError, match="truncated"):
        cache.eigenpairs(KEYS)


def test_unknown_keys_and_mixed_shapes_are_named(estimate):
    cache, _ = estimate(DATA, DATA[:, 0])
    assert 3 in cache
    assert "cat" not in cache
    with pytest.raises(KeyError, match="'cat'"):
        cache.get_shape("cat")
    with pytest.raises(KeyError, match="'20'"):
        cache.eigenpairs(td.tensor([0, 20]))
    with pytest.raises(RuntimeError, match=r"'0' has \[3, 4\] and '10' has \[4\]"):
        cache.eigenpairs([0, 10])


def test_loader_workers_share_one_open_cache(path):
    cache = flow.GammaBDataset(path)
    loader = td.utils.data.DataLoader(KEYS, 2, num_workers=2, collate_fn=cache.eigenpairs)
    assert td.equal(td.cat([batch.V for batch in loader]), cache.eigenpairs(KEYS).V)
