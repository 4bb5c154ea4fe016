"""The estimator gives what its definition gives, by every route."""

import tracemalloc

import numpy as np
import pytest

import treadle as td
from treadle import flow
from treadle.flow import cloud


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape)


def directly(samples, k_neighbors=256, k_bandwidth=8, d_cdc=8, gamma=1.0):
    """The definition in float64, with one SVD for each sample."""
    x = samples.reshape(len(samples), -1).astype(np.float64)
    squares = ((x[:, None] - x) ** 2).sum(-1) + np.diag(np.full(len(x), np.inf))
    k = min(k_neighbors, len(x) - 1)
    order = squares.argsort(1, kind="stable")[:, :k]
    ranked = np.take_along_axis(squares, order, 1)
    e, s = np.sqrt(ranked[:, min(k_bandwidth, k) - 1]), ranked[:, 0] / 9
    V, L = np.zeros((len(x), d_cdc, x.shape[1])), np.zeros((len(x), d_cdc))
    for i in np.flatnonzero(s):
        near = order[i]
        with np.errstate(divide="ignore"):
            exponents = ranked[i] / (e[i] * e[near])
        w = np.exp(exponents.min() - exponents)
        w /= w.sum()
        offsets = x[near] - x[near[w.argmax()]]
        _, roots, vectors = np.linalg.svd(np.sqrt(w)[:, None] * (offsets - w @ offsets), False)
        r = min(d_cdc, len(roots))
        V[i, :r] = vectors[:r]
        L[i, :r] = gamma * min(s[i], np.percentile(s, 90)) * (roots[:r] / roots[0]) ** 2
    return V, L


def read(cache, keys=None):
    return [x.numpy().astype(np.float64) for x in cache.eigenpairs(keys or range(len(cache)))]


def assert_same_geometry(found, expected):
    """Signs are arbitrary, so compare `V^T diag(L) V`, relative to each largest eigenvalue."""
    scale = np.where(expected[1][:, :1] > 0, expected[1][:, :1], 1)
    np.testing.assert_allclose(found[1] / scale, expected[1] / scale, atol=1e-6)
    ours, theirs = (V.mT * (L / scale)[:, None] @ V for V, L in (found, expected))
    np.testing.assert_allclose(ours, theirs, atol=1e-6)


def with_near_copies(x):
    x[1], x[3] = x[0] + 1e-9 * x[5], x[2] - 1e-7 * x[6]
    return x


def with_copies(x):
    x[:20], x[21] = x[0], x[20]
    return x


DATA = {
    "plain": lambda x: x,
    "float32": lambda x: x.astype(np.float32),
    "float32 far from the origin": lambda x: (x + 1e4).astype(np.float32),
    "far from the origin": lambda x: x + 1e9,
    "clusters far apart": lambda x: x + 1e8 * (np.arange(len(x)) % 2)[:, None],
    "tiny": lambda x: x * 1e-12,
    "an outlier": lambda x: np.vstack([x[:1] + 1e4, x[1:]]),
    "near copies": with_near_copies,
    "copies": with_copies,
}


@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("size", [3, 40])
@pytest.mark.parametrize("block", [cloud.BLOCK, 3600, 1000])
def test_the_estimate_matches_the_definition(estimate, monkeypatch, data, size, block):
    monkeypatch.setattr(cloud, "BLOCK", block)
    x = DATA[data](normal(60, size))
    settings = {"k_neighbors": 25, "k_bandwidth": 5, "d_cdc": 4, "gamma": 0.7}
    assert_same_geometry(read(estimate(x, **settings)[0]), directly(x, **settings))


def test_samples_of_any_rank_group_by_exact_shape(estimate):
    groups = [
        normal(6, 2, 6),
        normal(12, 6, 2) * 2,
        normal(7, 12),
        normal(9),
        normal(5, 1, 2, 2, 3),
    ]
    cache, summary = estimate(*groups)
    assert (summary.samples, summary.groups, summary.without_geometry) == (39, 5, 0)
    first = 0
    for x in groups:
        assert cache.get_shape(first) == x.shape[1:]
        assert_same_geometry(read(cache, range(first, first + len(x))), directly(x))
        first += len(x)


def test_directions_are_orthonormal_and_padded_with_zeros(estimate):
    V, L = read(estimate(normal(6, 30))[0])
    assert (L[:, :4] > 0).all()  # five neighbours span four directions
    assert not L[:, 4:].any()
    np.testing.assert_allclose(V @ V.mT, np.tile(np.diag([1] * 4 + [0] * 4), (6, 1, 1)), atol=1e-6)


def test_ties_go_to_the_lower_index(estimate):
    x = np.indices((7, 7)).reshape(2, -1).T + 1000
    settings = {"k_neighbors": 6, "k_bandwidth": 3}
    assert_same_geometry(read(estimate(x, **settings)[0]), directly(x, **settings))


def test_the_tangents_of_a_circle_are_found(estimate):
    angles = np.random.default_rng(0).uniform(0, 2 * np.pi, 400)
    x = np.stack([np.cos(angles), np.sin(angles)], 1)
    V, L = read(estimate(x)[0])
    assert np.abs((V[:, 0] * x).sum(1)).max() < 0.15  # the sine of the angle to the tangent
    assert (L[:, 1] / L[:, 0]).max() < 0.01


@pytest.mark.parametrize("size", [3, 50])
def test_the_tangent_planes_of_a_torus_are_found(estimate, size):
    u, v = np.random.default_rng(0).uniform(0, 2 * np.pi, (2, 2000))
    normals = np.stack([np.cos(v) * np.cos(u), np.cos(v) * np.sin(u), np.sin(v)], 1)
    x = 2 * np.stack([np.cos(u), np.sin(u), 0 * u], 1) + normals
    embedding = np.linalg.qr(normal(size, 3))[0].T
    V, L = read(estimate(x @ embedding, k_neighbors=32, d_cdc=3)[0])
    sines = np.linalg.norm(V[:, :2] @ (normals @ embedding)[:, :, None], axis=(1, 2))
    assert np.median(sines) < 0.1
    assert sines.max() < 0.4
    assert np.median(L[:, 2] / L[:, 1]) < 0.05


def test_the_summary_counts_samples_without_geometry(estimate):
    repeated = normal(10, 12)
    repeated[7] = repeated[2]
    crowded = np.vstack([np.zeros((9, 3)), np.ones((1, 3))])
    cache, summary = estimate(normal(4, 5), repeated, crowded)
    assert summary == flow.Summary(24, 3, in_small_groups=4, duplicates=11, degenerate=1)
    having = [key for key in range(24) if cache.eigenpairs([key]).L.any()]
    assert having == [4, 5, 7, 8, 9, 10, 12, 13]


def test_progress_and_the_summary_are_shown(tmp_path, capsys):
    preprocessor = flow.CDCPreprocessor()
    preprocessor.add_latents(normal(6, 3))
    preprocessor.add_latents(normal(2, 4))
    preprocessor.compute_all(tmp_path / "cache")
    shown = capsys.readouterr().err
    assert "100%" in shown
    assert "Without geometry: 2 (2 in groups under 5" in shown
    preprocessor.compute_all(tmp_path / "cache", progress=False)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("dtype", [td.float16, td.bfloat16, td.float32])
def test_tensors_are_copied_when_they_are_added(tmp_path, dtype):
    x = td.tensor(normal(8, 2, 5)).to(dtype)
    expected = directly(x.double().numpy())
    preprocessor = flow.CDCPreprocessor()
    for i in (3, 1, 7, 0, 2, 6, 5, 4):
        preprocessor.add_latent(x[i].flatten(), i, shape=(2, 5))
    x.zero_()
    preprocessor.compute_all(tmp_path / "cache", progress=False)
    assert_same_geometry(read(flow.GammaBDataset(tmp_path / "cache")), expected)


@pytest.mark.parametrize(("count", "size", "d_cdc"), [(2000, 4, 2), (300, 500, 32)])
def test_memory_holds_neither_all_distances_nor_all_vectors(
    estimate, monkeypatch, count, size, d_cdc
):
    monkeypatch.setattr(cloud, "BLOCK", 1 << 16)
    x = normal(count, size)
    estimate(x, k_neighbors=8, d_cdc=d_cdc)  # compiles
    tracemalloc.start()
    try:
        estimate(x, k_neighbors=8, d_cdc=d_cdc)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < max(8 * count**2, 4 * count * size * d_cdc) / 4


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("k_neighbors", 1), ("k_neighbors", 2.5), ("k_bandwidth", 0), ("d_cdc", -1)],
        *[("d_cdc", True), ("gamma", -1), ("gamma", np.nan), ("gamma", np.inf), ("gamma", "1")],
        ("device", "tpu"),
    ],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=name):
        flow.CDCPreprocessor(**{name: value})


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda p: p.add_latent([1.0], 1, metadata={"image_key": "a"}), "key 'a' is repeated"),
        (lambda p: p.add_latents([1.0, 2.0], ["b", "b"]), "key 'b' is repeated"),
        (lambda p: p.add_latent([1.0], 0), "global_idx 0 of '0' is repeated"),
        (lambda p: p.add_latents([1.0, np.nan], ["b", "c"]), "'c' is not finite"),
        (lambda p: p.add_latent([-np.inf], 4), "'4' is not finite"),
        (lambda p: p.add_latent([1e30], 4), "'4' reaches 1e"),
        (lambda p: p.add_latent(np.ones((2, 3)), 4, (3, 2)), r"shape \[3, 2\].*got \[2, 3\]"),
        (lambda p: p.add_latent([], 4), "no elements"),
        (lambda p: p.add_latent([1j], 4), "real numbers"),
        (lambda p: p.add_latent([1.0], 4, metadata={"key": "b"}), "image_key"),
        (lambda p: p.add_latents([1.0, 2.0], ["b"]), "expected 2 keys"),
        (lambda p: p.add_latents([1.0, 2.0], "bc"), "list of keys"),
        (lambda p: flow.CDCPreprocessor().compute_all("unwritten"), "no samples"),
    ],
)
def test_bad_samples_are_named_and_nothing_is_added(misuse, message):
    preprocessor = flow.CDCPreprocessor()
    preprocessor.add_latent([0.0], 0, metadata={"image_key": "a"})
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        misuse(preprocessor)
    assert len(preprocessor) == 1
