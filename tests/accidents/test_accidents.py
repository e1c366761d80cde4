"""A short campaign of accidents, on each database."""

import json

import pytest

from tests.accidents.campaign import run_sequences
from tests.support.store import Store

ONCE_FAILED = [103, 137, 141, 191, 376, 478, 494, 524, 918, 2065, 2242]


@pytest.mark.parametrize(
    ("database", "seeds"), [("sqlite", [*range(60), *ONCE_FAILED]), ("postgres", range(60, 80))]
)
def test_complete_steps_are_true_and_no_healthy_launch_alerts(request, tmp_path, database, seeds):
    url = request.getfixturevalue("postgres").new_database() if database == "postgres" else None
    store = Store(tmp_path, url)
    failures, _ = run_sequences(store, seeds)
    store.database.close()
    assert not failures, json.dumps(failures, indent=1)
