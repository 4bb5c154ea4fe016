"""The DataLoader: batches, workers and resuming."""

import io
import itertools
import multiprocessing
import os
import random
import subprocess
import sys
import time

import numpy as np
import pytest
import torch

import treadle as td
from treadle.utils import data
from treadle.utils.data import DataLoader, TensorDataset


def rows(loader):
    return [[part.tolist() for part in batch] for batch in loader]


def numbered(lib=td, count=10):
    return lib.utils.data.TensorDataset(lib.arange(2.0 * count).view(count, 2), lib.arange(count))


class Calling(data.Dataset):
    def __init__(self, function, count=6):
        self.function, self.count = function, count

    def __getitem__(self, index):
        return self.function(index)

    def __len__(self):
        return self.count


def noisy(index):
    return index, td.rand(()), np.random.rand(), random.random()


def uneven_stream(lib):
    class Stream(lib.utils.data.IterableDataset):
        def __iter__(self):
            info = lib.utils.data.get_worker_info()
            worker = 0 if info is None else info.id
            return ((100 * worker + i,) for i in range(5 + 6 * worker))

    return Stream()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_size": 4},
        {"batch_size": 4, "drop_last": True},
        {"batch_size": 40},
        {"batch_size": None},
        {"batch_size": 2, "sampler": [9, -1, 3]},
        {"batch_sampler": [[0, 5], [7]]},
        {"batch_size": 3, "num_workers": 2},
        {"batch_size": 3, "in_order": True},
        {"batch_size": 3, "collate_fn": lambda samples: samples[-1]},
    ],
)
def test_batches_match_pytorch(options):
    ours, theirs = (lib.utils.data.DataLoader(numbered(lib), **options) for lib in (td, torch))
    assert (rows(ours), len(ours), len(iter(ours))) == (rows(theirs), len(theirs), len(theirs))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("drop_last", [False, True])
def test_streams_interleave_as_in_pytorch(workers, drop_last):
    options = {"num_workers": workers, "drop_last": drop_last}
    ours = td.utils.data.DataLoader(uneven_stream(td), 2, **options)
    theirs = torch.utils.data.DataLoader(
        uneven_stream(torch), 2, **options, multiprocessing_context="fork" if workers else None
    )
    assert rows(ours) == rows(theirs)


@pytest.mark.parametrize("kind", [list, np.array, td.tensor])
def test_a_tensor_dataset_is_gathered_even_through_subsets(monkeypatch, kind):
    dataset = data.Subset(data.Subset(numbered(), kind([9, 7, 5, 3])), range(3, 0, -1))
    monkeypatch.setattr(TensorDataset, "__getitem__", lambda *_: pytest.fail("took one sample"))
    assert [y for _, y in rows(DataLoader(dataset, 2))] == [[3, 5], [7]]


def test_a_subclass_that_changes_samples_is_asked_for_each():
    class Doubled(TensorDataset):
        def __getitem__(self, index):
            return (2 * self.tensors[0][index],)

    assert rows(DataLoader(data.Subset(Doubled(td.arange(4)), [3, 1]), 2)) == [[[6, 2]]]


def test_a_batch_sampler_may_yield_iterators():
    loader = DataLoader(range(4), batch_sampler=[iter([0, 1]), iter([2, 3])])
    assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3]]


def test_getitems_is_asked_for_whole_batches():
    class Bulk(Calling):
        def __getitems__(self, indices):
            return [(len(indices),) for _ in indices]

    assert rows(DataLoader(Bulk(None), 4)) == [[[4] * 4], [[2] * 2]]


def test_batches_own_their_memory_and_carry_gradients():
    x = td.zeros(4, 2, requires_grad=True)
    batch, labels = next(iter(DataLoader(TensorDataset(x, y := td.arange(4)), 3)))
    labels += 1
    batch.sum().backward()
    assert y.tolist() == [0, 1, 2, 3]
    assert x.grad[:, 0].tolist() == [1, 1, 1, 0]


def test_tensors_with_gaps_give_contiguous_batches():
    x = td.arange(24).view(2, 3, 4).permute(2, 1, 0)
    ((batch,),) = DataLoader(TensorDataset(x), batch_sampler=[[3, 0]])
    assert batch.is_contiguous() and batch.tolist() == [x[3].tolist(), x[0].tolist()]


@pytest.mark.parametrize("width", [2, 100_000])
def test_small_and_large_batches_wrap_and_check_their_indices(width):
    x = np.random.default_rng(0).random((10, width), np.float32)
    batches = iter(DataLoader(TensorDataset(td.from_numpy(x)), 2, sampler=[-1, 3, 0, 10]))
    np.testing.assert_array_equal(next(batches)[0].numpy(), x[[9, 3]])
    with pytest.raises(IndexError, match="index 10 is out of bounds"):
        next(batches)


def test_shuffles_differ_between_epochs_and_repeat_with_the_seed():
    def two_epochs():
        td.manual_seed(3)
        loader = DataLoader(numbered(count=20), 20, shuffle=True)
        return [rows(loader)[0][1] for _ in range(2)]

    first, second = two_epochs()
    assert first != second
    assert sorted(first) == sorted(second) == list(range(20))
    assert two_epochs() == [first, second]


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 0},
        {"batch_size": 2.5},
        {"num_workers": -1},
        {"shuffle": True, "sampler": [0]},
        {"batch_sampler": [[0]], "batch_size": 2},
        {"batch_size": None, "drop_last": True},
        {"persistent_workers": True},
        {"prefetch_factor": 2},
        {"num_workers": 1, "timeout": -1},
    ],
)
def test_arguments_that_make_no_sense_are_refused(options):
    with pytest.raises(ValueError, match=list(options)[-1]):
        DataLoader(numbered(), **options)


def test_what_the_batch_sampler_was_built_from_cannot_change():
    with pytest.raises(ValueError, match="Make a new DataLoader"):
        DataLoader(numbered()).batch_size = 2


# Workers.


def test_workers_draw_fresh_numbers_that_do_not_depend_on_their_count():
    def epochs(workers):
        td.manual_seed(0)
        loader = DataLoader(Calling(noisy), num_workers=workers)
        return rows(loader) + rows(loader)

    drawn = epochs(2)
    assert len({value for batch in drawn for (value,) in batch[1:]}) == 2 * 6 * 3
    assert epochs(1) == drawn


def test_worker_init_fn_has_the_last_word_on_seeds():
    loader = DataLoader(Calling(noisy, 2), num_workers=1, worker_init_fn=np.random.seed)
    assert [batch[2][0] for batch in rows(loader)] == np.random.RandomState(0).rand(2).tolist()


def test_spawned_workers_give_the_same_batches():
    loader = DataLoader(numbered(), 4, num_workers=1, multiprocessing_context="spawn")
    assert rows(loader) == rows(DataLoader(numbered(), 4))


def test_large_requests_and_batches_do_not_block_each_other():
    dataset = TensorDataset(td.from_numpy(np.arange(600_000)))
    batches = [x.numpy() for (x,) in DataLoader(dataset, 150_000, num_workers=1)]
    np.testing.assert_array_equal(np.concatenate(batches), np.arange(600_000))


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_in_a_sample_keeps_its_type_and_the_epoch_goes_on(workers):
    batches = iter(DataLoader(Calling(lambda i: 6 // (i - 1), 4), num_workers=workers))
    assert next(batches).item() == -6
    with pytest.raises(ZeroDivisionError, match="DataLoader worker 1" if workers else None):
        next(batches)
    assert [batch.item() for batch in batches] == [6, 3]


def test_an_error_that_cannot_be_pickled_still_arrives():
    class Local(Exception):
        pass

    def fail(index):
        raise Local("no such image")

    with pytest.raises(RuntimeError, match="Local: no such image"):
        list(DataLoader(Calling(fail), num_workers=1))


def test_a_worker_that_dies_or_stalls_is_reported():
    with pytest.raises(RuntimeError, match="exit code 3"):
        list(DataLoader(Calling(lambda i: os._exit(3)), num_workers=1))
    with pytest.raises(RuntimeError, match="no batch came"):
        list(DataLoader(Calling(lambda i: time.sleep(60)), num_workers=1, timeout=0.05))
    assert not multiprocessing.active_children()


def test_workers_last_as_long_as_they_are_wanted():
    for _ in DataLoader(numbered(), num_workers=2):
        break
    assert not multiprocessing.active_children()
    loader = DataLoader(Calling(lambda i: (os.getpid(),)), num_workers=2, persistent_workers=True)
    assert rows(loader) == rows(loader)
    del loader
    assert not multiprocessing.active_children()


def test_workers_end_when_the_main_process_dies():
    script = """
import os
from treadle.utils.data import DataLoader
batches = iter(DataLoader(range(10**6), 10**5, num_workers=2))
print(len(next(batches)), flush=True)
os._exit(0)
"""
    # The workers inherit the pipe of standard output, so this returns only once they have ended.
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert (done.stdout, done.stderr) == (b"100000\n", b"")


UNPICKLABLE = """
from treadle.utils.data import DataLoader, Dataset

def loaders(method):
    class Local(Dataset):
        def __len__(self): return 2
        def __getitem__(self, index): return index
    options = {"num_workers": 1, "multiprocessing_context": method}
    yield DataLoader(range(2), collate_fn=lambda x: x[0], **options)
    yield DataLoader(Local(), **options)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="other systems spawn their workers")
def test_lambdas_local_classes_and_a_script_without_a_main_guard_run(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(UNPICKLABLE + "print([int(x) for loader in loaders(None) for x in loader])")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr) == ("[0, 1, 0, 1]\n", "")


@pytest.mark.parametrize("method", sorted({*multiprocessing.get_all_start_methods()} - {"fork"}))
def test_workers_that_are_not_forked_name_what_keeps_them_from_starting(method, tmp_path):
    exec(UNPICKLABLE, names := {"__name__": __name__})
    for loader, cause in zip(names["loaders"](method), ("<lambda>", "Local"), strict=True):
        with pytest.raises(TypeError, match=f"'{method}'.*{cause}.*top level of a module"):
            list(loader)
    script = tmp_path / "script.py"
    loader = f"DataLoader(range(2), num_workers=1, multiprocessing_context={method!r})"
    script.write_text(f"from treadle.utils.data import DataLoader\nlist({loader})")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=60)
    assert "needs a main guard" in done.stderr.splitlines()[-1]


# Resuming.


class OwnShuffle(data.Sampler):
    def __iter__(self):
        yield from td.randperm(10).tolist()


class Lazy(data.Sampler):
    def __iter__(self):
        for _ in range(10):
            yield (td.randint(10, ()).item() + random.randrange(10)) % 10


class Shuffled(data.IterableDataset):
    """It shuffles its files at the start, and its samples in a buffer."""

    def __iter__(self):
        buffer = []
        for item in np.random.permutation(14).tolist():
            buffer.append(item)
            if len(buffer) > 4:
                yield (buffer.pop(td.randint(5, ()).item()),)


def augmented():
    return Calling(lambda index: (index, td.rand(())), 10)


LOADERS = {
    "shuffle": lambda: DataLoader(numbered(), 3, shuffle=True),
    "own generator": lambda: DataLoader(numbered(), 3, True, generator=td.Generator()),
    "weighted": lambda: DataLoader(
        numbered(), 3, sampler=data.WeightedRandomSampler(range(10), 12, generator=td.Generator())
    ),
    "distributed": lambda: DataLoader(
        numbered(count=20), 3, sampler=data.DistributedSampler(range(20), 2, 1)
    ),
    "user's sampler": lambda: DataLoader(numbered(), 3, sampler=OwnShuffle()),
    "augmented": lambda: DataLoader(augmented(), 3, shuffle=True),
    "workers": lambda: DataLoader(Calling(noisy, 10), 3, shuffle=True, num_workers=2),
    "seeded workers": lambda: DataLoader(
        Calling(noisy, 10), 3, shuffle=True, num_workers=2, worker_init_fn=np.random.seed
    ),
    "persistent seeded workers": lambda: DataLoader(
        Calling(noisy, 10), 3, num_workers=1, worker_init_fn=np.random.seed, persistent_workers=True
    ),
    "sampler that draws as it goes": lambda: DataLoader(numbered(), 3, sampler=Lazy()),
    "and with workers": lambda: DataLoader(numbered(), 2, sampler=Lazy(), num_workers=1),
    "shuffled stream": lambda: DataLoader(Shuffled(), 3),
    "stream": lambda: DataLoader(uneven_stream(td), 2, num_workers=2),
}


@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
def test_a_run_resumes_exactly_from_any_point(make):
    def run(loader, first_epoch):
        """Yield what each step saw, with a checkpoint; then one more between the epochs."""
        for epoch in range(first_epoch, 3):
            for batch in loader:
                yield (rows([batch]), td.rand(()).item()), checkpoint(loader, epoch)
            yield None, checkpoint(loader, epoch + 1)

    def checkpoint(loader, epoch):
        file = io.BytesIO()
        host = random.getstate(), np.random.get_state()
        td.save((loader.state_dict(), td.get_rng_state(), host, epoch), file)
        return file.getvalue()

    td.manual_seed(0)
    seen, checkpoints = zip(*run(make(), 0), strict=True)
    between = seen.index(None)
    for stop in (1, between - 1, between, between + 2):
        state, rng, host, epoch = td.load(io.BytesIO(checkpoints[stop]))
        loader = make()
        loader.load_state_dict(state)
        td.set_rng_state(rng), random.setstate(host[0]), np.random.set_state(host[1])
        assert list(run(loader, epoch)) == list(zip(seen, checkpoints, strict=True))[stop + 1 :]


def until_break(loader, count):
    for number, batch in enumerate(loader, 1):
        yield batch
        if number == count:
            break


@pytest.mark.parametrize("name", ["shuffle", "distributed", "workers", "shuffled stream"])
@pytest.mark.parametrize(
    "take",
    [lambda x, n: (b for _, b in zip(range(n), x, strict=False)), itertools.islice, until_break],
)
@pytest.mark.parametrize(("count", "epochs"), [(4, 1), (2, 2)], ids=["whole", "cut short"])
def test_a_pass_that_the_loop_has_ended_is_followed_by_a_new_one(name, take, count, epochs):
    fabric = td.Fabric("cpu")
    first, second = (fabric.setup_dataloaders(LOADERS[name]()) for _ in range(2))
    for _ in range(epochs):
        assert len(rows(take(first, count))) == count
    state, rng, host = first.state_dict(), td.get_rng_state(), np.random.get_state()
    expected = rows(take(first, count))
    second.load_state_dict(state)
    td.set_rng_state(rng), np.random.set_state(host)
    assert rows(take(second, count)) == expected


def test_resuming_does_not_fetch_the_batches_that_it_skips():
    fetched = []
    loader = DataLoader(Calling(lambda index: fetched.append(index) or index), 2)
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    list(loader)
    assert fetched == list(range(6))


def test_a_state_that_does_not_fit_the_loader_is_refused():
    loader = DataLoader(numbered(), 2)
    next(iter(loader))
    other = DataLoader(numbered(), 3)
    other.load_state_dict(loader.state_dict())
    with pytest.raises(RuntimeError, match="cannot resume"):
        iter(other)
    with pytest.raises(ValueError, match="other generators"):
        DataLoader(numbered(), generator=td.Generator()).load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="expected the keys"):
        loader.load_state_dict({})
