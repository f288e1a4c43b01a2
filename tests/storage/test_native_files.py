"""The C routines that read, examine and gather many files in a call, beside what Python gives."""

import itertools
import mmap
import os
import signal
import sys

import numpy as np
import psutil
import pytest

from loaders import native
from loaders.cache.checksum import checksum as checksum_of
from loaders.storage import files
from tests.helpers import run_python, using_routines, write_files


@pytest.fixture
def paths(tmp_path):
    """More large files than are opened at once, among small ones and things that cannot be read."""
    sizes = [0, 1, 4096, 4097, 70_000] * 7
    name = "caf\udce9" if sys.platform == "linux" else "café 写"  # The others take only Unicode.
    contents = {f"{name} {n}": os.urandom(size) for n, size in enumerate(sizes)}
    found = [str(write_files(tmp_path, contents) / name) for name in contents]
    return [*found[:9], "", str(tmp_path), str(tmp_path / "absent"), *found[9:]]


@pytest.mark.parametrize("limit", [4096, 1 << 20])
def test_files_are_read_whole_or_left_to_python(paths, limit):
    count_open = getattr(psutil.Process(), "num_handles" if psutil.WINDOWS else "num_fds")
    descriptors = count_open()
    wanted = [os.path.isfile(path) and os.path.getsize(path) <= limit for path in paths]
    assert files.try_reading(paths, limit) == [
        files.read_file(path, limit) if ok else None for path, ok in zip(paths, wanted)
    ]
    assert count_open() <= descriptors


def test_statuses_are_pythons(paths, routines):
    os.utime(paths[0], ns=(0, -(10**18)))
    assert files.statuses(paths) == [files._try_stat(path) for path in paths]


def defined_checksum(entry, salt):
    words = entry.view("<u8").tolist()
    moved = [(word + salt + place * 0x9E3779B97F4A7C15) % 2**64 for place, word in enumerate(words)]
    total = sum(each + each % 2**32 * (each >> 32) for each in moved) if salt else sum(words)
    return (total + 2**63) % 2**64 - 2**63


@pytest.mark.parametrize("salt", [0, 1, -(2**63) + 12345])
@pytest.mark.parametrize("alignment", [0, 16, 3])  # Each has a loop of its own.
@pytest.mark.parametrize("widths", [(64,), (1, 8), (203, 4096, 7)])
def test_entries_are_gathered_only_if_whole_and_in_bounds(widths, alignment, salt):
    parts = [np.random.RandomState(width).randint(0, 256, width, np.uint8) for width in widths]
    entry = np.concatenate([np.pad(part, (0, -part.size % 8)) for part in parts])
    memory = bytes(24) + entry.tobytes()
    length = entry.size
    checksum = defined_checksum(entry, salt)
    for routines in ("auto", "off"):
        with using_routines(routines):
            assert checksum_of(entry, salt) == checksum
    good = [24, length, checksum, 0, 0, salt]
    bad = [[24, length, checksum ^ 1], [24, length + 8, checksum], [0, 0, 0]]
    bad += [[offset, length, checksum] for offset in (32, -8, 2**63 - 1)]
    records = np.array([good, *[[*each, 0, 0, salt] for each in bad], [*good[:5], salt + 2], good])
    blocks = [np.zeros(len(records) * width + 64, np.uint8) for width in widths]
    targets = tuple(
        block[(alignment - block.ctypes.data) % 64 :][: block.size - 64].reshape(len(records), -1) for block in blocks
    )
    assert list(native.files.gather(memory, records, targets)) == [1, *[0] * len(bad), 0, 1]
    assert all(np.array_equal(target[[0, -1]], [part, part]) for target, part in zip(targets, parts))


def test_the_checksum_sees_where_each_word_is():
    """Even one bit in an otherwise blank entry, as of a mask, and rows of a picture in any order."""
    lone_bits = np.concatenate([np.eye(512, dtype="<u8") << np.uint64(bit) for bit in (0, 31, 32, 63)])
    picture = np.random.RandomState(0).randint(0, 256, (5, 64), np.uint8)
    for entries in (lone_bits, [picture[list(order)].ravel() for order in itertools.permutations(range(5))]):
        assert len({checksum_of(entry, 77) for entry in entries}) == len(entries)


@pytest.mark.posix
def test_a_map_of_a_file_that_is_cut_is_only_damage(tmp_path):
    with (write_files(tmp_path, {"data": bytes(1 << 16)}) / "data").open("r+b") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        file.truncate(8192)
    records = np.array([[offset, 8192, 0, 0, 0, 0] for offset in (32768, 4096, 0)])
    assert list(native.files.gather(memory, records, (np.empty((3, 8192), np.uint8),))) == [0, 0, 1]


@pytest.mark.posix
def test_any_other_bus_error_still_ends_the_process():
    script = """
import faulthandler, os, signal, numpy
from loaders import native
for _ in range(2):
    native.files.gather(b"", numpy.zeros((1, 6), "i8"), ())
    faulthandler.enable()
os.kill(os.getpid(), signal.SIGBUS)
"""
    done = run_python("-c", script)
    assert done.returncode == -signal.SIGBUS
    assert done.stderr.count("Bus error") == 1
