"""The cache on disk is bounded and private, and whatever befalls it costs only a build."""

import multiprocessing
import os
import signal
import stat

import pytest

from treadle.backends import cache
from treadle.system import NotPrivateError

#: Ten of them fit into a megabyte, and seven stay after an eviction.
SIZE = 24 * 4096 - 32


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TREADLE_CACHE_MB", "1")
    return cache.directory()


def is_built(number):
    """Ask for a kernel, check it, and say whether it had to be built."""
    image, builds = bytes([number]) * SIZE, []
    assert cache.cached(str(number), lambda: builds.append(number) or image) == image
    return bool(builds)


def in_processes(function, arguments):
    with multiprocessing.get_context("fork").Pool(len(arguments)) as pool:
        return pool.map_async(function, arguments, chunksize=1).get(timeout=120)


def test_the_least_recently_used_kernels_make_room(folder):
    assert all(map(is_built, range(10)))
    for path in folder.glob("*.kernel"):  # The clock may not have ticked between them.
        os.utime(path, (0, path.read_bytes()[-1]))
    assert not is_built(0)
    assert is_built(10)
    assert {path.read_bytes()[-1] for path in folder.glob("*.kernel")} == {0, 5, 6, 7, 8, 9, 10}


def test_the_limit_holds_with_few_looks_at_the_whole_folder(monkeypatch):
    listings, listdir = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: listings.append(path) or listdir(path))
    for number in range(1000):
        cache.cached(str(number), lambda: b"code")
    assert len(listings) <= 13
    assert 0.7e6 < cache.usage().nbytes <= 1e6


def test_a_lower_limit_applies_at_the_next_store(monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE_MB", "5")
    assert all(map(is_built, range(30)))
    assert cache.usage().kernels == 30
    monkeypatch.setenv("TREADLE_CACHE_MB", "1")
    assert is_built(30)
    assert cache.usage().kernels == 7


def churn(seed):
    for step in range(150):
        is_built((seed * 7 + step * step) % 40)
        if step == 50 + seed:
            cache.clear()


def test_processes_store_evict_and_clear_at_once():
    in_processes(churn, range(4))
    assert is_built(99)
    assert 0 < cache.usage().nbytes <= 1e6


def test_only_its_user_can_reach_it_whatever_the_umask(folder):
    umask = os.umask(0)
    try:
        is_built(0)
    finally:
        os.umask(umask)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (folder, folder.parent)} == {0o700}
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == {0o600}


def test_the_folder_around_it_may_be_shared(folder):
    folder.parent.mkdir()
    folder.parent.chmod(0o1777)
    assert [is_built(0), is_built(0)] == [True, False]
    assert stat.S_IMODE(folder.parent.stat().st_mode) == 0o1777


@pytest.mark.parametrize("flaw", ["writable", "foreign", "link"])
def test_a_folder_that_others_could_have_filled_is_left_alone(folder, monkeypatch, flaw):
    is_built(0)
    if flaw == "writable":
        folder.chmod(0o770)
    elif flaw == "link":
        folder.symlink_to(folder.rename(folder.with_name("elsewhere")))
    else:
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        folder = folder.rename(cache.directory())
    before = sorted(folder.iterdir())
    with pytest.warns(RuntimeWarning, match="not cached.*set TREADLE_CACHE_DIR"):
        assert [is_built(0), is_built(1)] == [True, True]
    with pytest.raises(NotPrivateError):
        cache.clear()
    assert sorted(folder.iterdir()) == before


def build_without_room(number):
    import resource

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    return [is_built(number), is_built(number)]


def test_a_disk_that_fills_up_costs_only_a_build():
    assert in_processes(build_without_room, [0]) == [[True, True]]
    assert [is_built(0), is_built(0)] == [True, False]


def test_clearing_deletes_kernels_alone(folder):
    is_built(0)
    own = [folder / "notes.txt", folder / "linux.kernel", folder.parent / f"{'0' * 64}.kernel"]
    for path in own:
        path.write_text("mine")
    cache.clear()
    assert cache.usage() == (0, 0)
    assert [path.read_text() for path in own] == ["mine"] * 3
    assert is_built(0)


def test_a_limit_of_zero_turns_it_off(folder, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE_MB", "0")
    assert [is_built(0), is_built(0)] == [True, True]
    assert not folder.parent.exists()


@pytest.mark.parametrize("setting", ["-1", "1.5", "2GB"])
def test_a_limit_that_is_no_number_is_refused(monkeypatch, setting):
    monkeypatch.setenv("TREADLE_CACHE_MB", setting)
    with pytest.raises(ValueError, match=f"TREADLE_CACHE_MB must be .* not '{setting}'"):
        is_built(0)
