"""Reads that are too large to hold at once give what small ones give."""

import json
from itertools import chain

import msgspec
import numpy as np
import pytest

from rlvitals_service.alerts import feed
from rlvitals_service.exporters import files
from rlvitals_service.store import columns, points, series, streams
from rlvitals_service.store.series import Window


def window_of(store, first=0):
    with store.database.read() as tx:
        return Window(streams.find(tx, "r", "trainer").id, first)


def test_series_are_the_same_from_a_temporary_file_and_in_short_stretches(store, monkeypatch):
    rng = np.random.default_rng(0)
    for rank, steps in enumerate([range(60), [*range(20), *range(45, 58)]]):
        records = [{"step": s, "last": s < 57, "stats": {"a": rng.normal()}} for s in steps]
        store.push(*records, rank=rank, world_size=2)
    window = window_of(store, first=9)

    def read(by, limit, **options):
        with store.database.read() as tx:
            found = points.read_lazily(tx, window, "a", by, limit, **options)
        return msgspec.json.encode([each.whole() for each in found])

    def read_all():
        return [
            [read(by, None), read(by, None, smooth=12), read(by, 1), read(by, 20, smooth=3)]
            + [read(by, None, bucket=width) for width in (2, 25)]
            for by in (None, "rank")
        ]

    at_once = read_all()
    monkeypatch.setattr(series, "_TABLE_BYTES_IN_MEMORY", 1000)
    for module in (columns, points):
        monkeypatch.setattr(module, "ROWS_AT_ONCE", 7)
    assert read_all() == at_once


@pytest.mark.parametrize("world_size", [1, 2], ids=["closed", "open"])
def test_heavy_steps_among_light_ones_are_read_and_exported_whole(store, monkeypatch, world_size):
    monkeypatch.setattr(files, "_STORED_BYTES_PER_PAGE", 50_000)
    rng = np.random.default_rng(0)
    sums = rng.random((4, 2000))
    sent = [{"m0": {"count": 1, "sum": 0.5}}] * 3
    sent[1] = {
        f"m{n}": {
            "count": 2000,
            "sum": row.sum(),
            "by": {"task": {str(v): {"count": 1, "sum": x} for v, x in enumerate(row)}},
        }
        for n, row in enumerate(sums)
    }
    records = [{"step": step, "last": True, "stats": each} for step, each in enumerate(sent)]
    store.push(*records, world_size=world_size)
    for by in (None, "rank"):
        assert store.column("sum", "m0", by=by) == {0: 0.5, 1: sums[0].sum(), 2: 0.5}
    window = window_of(store)
    with store.database.read() as tx:
        stream, by_task = streams.get(tx, window.stream), series.read(tx, window, "m3", "task")
        logged = [change.readings().stats["m0"].sum for change in feed.of_run(tx, "r")]
    assert logged == ([0.5, sums[0].sum(), 0.5] if world_size == 1 else [])
    assert [by_task[str(v)][0, columns.Column.SUM] for v in range(2000)] == sums[3].tolist()

    pages = [b"".join(page) for page in files.pushes(store.database, stream, window)]
    assert [page.count(b"\n") for page in pages if page] == [2, 1]
    lines = chain(*map(bytes.splitlines, pages))
    assert [json.loads(line)["records"][0]["stats"] for line in lines] == sent
