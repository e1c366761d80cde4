"""The W&B export and the Alertmanager receiver go on from what any release stored."""

import gzip
import json
import sqlite3
from contextlib import closing
from pathlib import Path

import msgspec
import pytest

from rlvitals_service.exporters.wandb.progress import ExportProgress
from rlvitals_service.notify.receivers.alertmanager import PostedIncident
from tests.formats.compare import as_far_as
from tests.formats.make import record
from tests.support.alertmanager import Inbox
from tests.support.needs import eventually
from tests.support.patience import WANDB
from tests.support.wandb import read_runs

SAMPLES = sorted(path.parent for path in Path(__file__).parent.glob("*/exports.json"))
pytestmark = pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.name)


def unpack(sample, folder):
    folder.mkdir(exist_ok=True)
    database = folder / "rlvitals.db"
    database.write_bytes(gzip.decompress((sample / "exports.db.gz").read_bytes()))
    return database


def test_wandb_goes_on_in_the_same_run_and_the_incident_resolves(new_sidecar, sample):
    sent = json.loads((sample / "exports.json").read_text())
    with Inbox() as inbox:
        flags = ["--wandb-project", "p", "--alertmanager-url", inbox.url, "--stale-after", 1e10]
        sidecar = new_sidecar(*flags, constants=WANDB)
        unpack(sample, sidecar.data_dir)
        sidecar.start()
        sidecar.push("late", record(0, 30), rank=1, world_size=2, started=1)
        sidecar.push("old", *(record(step, 2) for step in range(40, 50)), attempt=2, started=2)
        [ended] = eventually(lambda: [a for body in inbox.bodies for a in body if "endsAt" in a])
        sidecar.stop()

    assert as_far_as(ended, sent["alertmanager"]) == sent["alertmanager"]
    assert ended["labels"] == sent["alertmanager"]["labels"]  # One more would make another alert.
    late, old = read_runs(sidecar.data_dir)
    assert late.rows == [{"step": 0, "partial": 0, "trainer/rejection_fraction": 0.2}]
    assert old.id == sent["wandb_run_id"]
    assert [row["step"] for row in old.rows] == list(range(40, 50))


@pytest.mark.parametrize(
    ("follower", "struct"),
    [("wandb:p", ExportProgress), ("alertmanager:alertmanager", PostedIncident)],
)
def test_every_stored_field_is_still_read(tmp_path, sample, follower, struct):
    """msgspec skips a key that it doesn't know, so a renamed field would silently be lost."""
    with closing(sqlite3.connect(unpack(sample, tmp_path))) as database:
        query = "SELECT data FROM follower_state WHERE follower = ?"
        stored = [data for (data,) in database.execute(query, [follower])]
    assert stored
    for data in stored:
        old = msgspec.msgpack.decode(data)
        written_again = msgspec.msgpack.encode(msgspec.msgpack.decode(data, type=struct))
        assert as_far_as(msgspec.msgpack.decode(written_again), old) == old
