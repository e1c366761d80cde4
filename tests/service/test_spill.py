import random
import resource
import shutil
import tempfile
import tracemalloc
from collections import defaultdict

import pytest

from rlvitals_service.spill import SpillBuffers, spilled


def fill(buffers):
    rng, expected = random.Random(0), defaultdict(bytes)
    for _ in range(500):
        key, data = rng.choice("abc"), rng.randbytes(rng.randrange(40))
        buffers.append(key, data)
        expected[key] += data
    return expected


def check(buffers, expected):
    assert list(buffers) == list(expected)
    assert b"".join(buffers.pieces("ca")) == expected["c"] + expected["a"]
    for key, data in expected.items():
        for start in range(0, len(data) + 100, 37):
            assert buffers.read(key, start, start + 150) == data[start : start + 150]


@pytest.mark.parametrize("bytes_in_memory", [0, 700, 10**6])
def test_any_stretch_of_any_buffer_reads_back(bytes_in_memory):
    buffers = SpillBuffers(bytes_in_memory)
    check(buffers, fill(buffers))


def test_nothing_is_lost_when_the_temporary_file_cannot_grow(caplog):
    buffers, limits = SpillBuffers(700), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        expected = fill(buffers)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    check(buffers, expected)
    assert caplog.text.count("stays in memory") == 1


def test_a_read_leaves_the_last_of_a_disk_to_the_database(monkeypatch):
    files, usage = [], shutil.disk_usage(".")
    make = tempfile.TemporaryFile
    monkeypatch.setattr(
        tempfile, "TemporaryFile", lambda **given: files.append(make(**given)) or files[-1]
    )

    def written():
        return sum(file.seek(0, 2) for file in files)

    room = 256 * 2**20 + 3000
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=room - written()))
    buffers = SpillBuffers(700)
    check(buffers, fill(buffers))
    assert 2000 < written() <= 3000


def test_a_large_reply_is_not_held_in_memory():
    tracemalloc.start()
    try:
        size = sum(map(len, spilled(bytes(100_000) for _ in range(300))))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert size == 30_000_000
    assert peak < 4_000_000
