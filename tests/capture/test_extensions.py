"""State inside a C extension is followed, or the function is refused before it gets there."""

import ctypes
import functools
import io
import multiprocessing
import os
import sqlite3
import sys
import time

import numpy as np
import pytest
import scipy.linalg
import scipy.special
import torch

import treadle as td
from tests.capture.support import assert_same, refused

LIBC = ctypes.CDLL("msvcrt" if sys.platform == "win32" else None)
RAND, GENERATOR, TENSOR, TEXT = LIBC.rand, torch.Generator(), torch.ones(2), io.StringIO("ab")

CASES = {
    "initial_seed": ("C extension torch", lambda x: x * GENERATOR.initial_seed()),
    "get_num_threads": ("C extension torch", lambda x: x * torch.get_num_threads()),
    "TENSOR[0]": ("C extension torch", lambda x: x * int(TENSOR[0])),
    "TENSOR.data": ("C extension torch", lambda x: x * len(TENSOR.data)),
    "RAND()": ("C extension ctypes", lambda x: x * RAND()),
    "LIBC.random": ("C extension ctypes", lambda x: x * LIBC.random()),
    "os.path.exists": ("operating system", lambda x: x * os.path.exists(__file__)),
    "localtime": ("clock", lambda x: x * time.localtime().tm_sec),
    "getvalue": ("reads input", lambda x: x * len(TEXT.getvalue())),
}


@pytest.mark.parametrize("line", CASES)
def test_it_is_refused_at_its_line(line):
    words, function = CASES[line]
    with refused(words, line):
        td.capture(function)(td.ones(2))


def test_a_refused_call_has_not_entered_the_extension():
    database = sqlite3.connect(":memory:")
    with refused("reads input", "create table"):
        td.capture(lambda: database.execute("create table t (n)") and None)()
    assert not database.execute("select * from sqlite_master").fetchall()
    database.close()


def test_a_plain_attribute_of_an_object_in_an_extension_is_followed():
    theirs = torch.ones(2)
    captured = td.capture(lambda x: x * theirs.shape[0] + theirs.requires_grad)
    assert captured(td.ones(())).item() == 2
    theirs.resize_(5).requires_grad_()
    assert captured(td.ones(())).item() == 6


def test_an_object_in_an_extension_may_be_compared_with_none():
    held = [torch.ones(2)]
    captured = td.capture(lambda x: x * (held[0] is not None))
    assert captured(td.ones(())).item() == 1
    held[0] = None
    assert captured(td.ones(())).item() == 0


def test_a_lock_between_processes_may_be_taken_and_a_value_behind_it_is_followed():
    shared = multiprocessing.Value("i", 2)
    captured = td.capture(lambda x: x * shared.value)
    assert captured(td.ones(())).item() == 2
    shared.value = 3
    assert captured(td.ones(())).item() == 3


def test_an_event_between_processes_is_refused():
    event = multiprocessing.Event()
    with refused("operating system", "is_set"):
        td.capture(lambda x: x * event.is_set())(td.ones(()))


def test_a_result_that_is_cached_beforehand_is_a_constant():
    threads = functools.cache(torch.get_num_threads)
    expected = threads()
    assert td.capture(lambda x: x * threads())(td.ones(())).item() == expected


def test_numpy_scipy_and_the_pure_standard_library_are_fine():
    def function(x):
        drawn = np.random.default_rng(0).random()
        length = len(os.path.join("a", "b").upper())
        return x * float(scipy.special.gamma(3) * scipy.linalg.det(np.eye(2)) * drawn * length)

    assert_same(td.capture(function)(td.ones(2)), function(td.ones(2)))
