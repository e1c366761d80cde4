"""A short run of the fault harness, on each database."""

import sys

import pytest

from tests.faults.harness import Harness


@pytest.mark.skipif(sys.platform != "linux", reason="fills a disk with prlimit, which is Linux's")
@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_nothing_acknowledged_is_lost_or_counted_twice(request, tmp_path, database):
    postgres = request.getfixturevalue("postgres") if database == "postgres" else None
    report = Harness(tmp_path, seed=1, postgres=postgres).run(kills=2)
    assert min(report["lost replies"], report["repeats recognised"]) > 0
