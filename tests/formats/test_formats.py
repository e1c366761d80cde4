"""What any release stored opens whole in this one."""

import gzip
import json
import shutil
from pathlib import Path

import pytest

import rlvitals as rv
from tests.formats.compare import as_far_as
from tests.formats.make import record
from tests.support.alertmanager import Inbox
from tests.support.configs import recorded
from tests.support.needs import eventually
from tests.support.prometheus import samples
from tests.support.responses import response, upload_body

SAMPLES = sorted(path.parent for path in Path(__file__).parent.glob("*/answers.json"))


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.name)
def test_an_old_database_and_spool_carry_on(new_sidecar, tmp_path, sample):
    with Inbox() as inbox:
        sidecar = new_sidecar("--webhook-url", inbox.url, "--stale-after", 1e10)
        sidecar.data_dir.mkdir()
        database = gzip.decompress((sample / "rlvitals.db.gz").read_bytes())
        (sidecar.data_dir / "rlvitals.db").write_bytes(database)
        sidecar.start()
        for query, answer in json.loads((sample / "answers.json").read_text()).items():
            assert as_far_as(sidecar.get(query), answer) == answer, query
        upload = upload_body("old", 299, [response()], world_size=2, attempt=2, started=2)
        assert sidecar.request("POST", "/v1/rollouts", body=upload).json()["accepted"] == 1
        counters = samples(sidecar.get("/metrics"), run="old", role="trainer")
        assert counters["rlvitals_rejection_fraction_count_total"] == 303 * 2 * 100

        for rank in (0, 1):
            records = [record(step, 2) for step in range(299, 305)]
            reply = sidecar.push("old", *records, rank=rank, world_size=2, attempt=2, started=2)
            assert (reply["accepted"], reply["duplicates"]) == (5, 1)
        eventually(lambda: [body["state"] for body in inbox.bodies] == ["firing", "resolved"])

    spool = shutil.copytree(sample / "spool", tmp_path / "spool")
    with rv.Reporter("spooled", sidecar.url, spool_dir=spool) as reporter:
        assert reporter.flush(30)
    assert sidecar.points("spooled", "rejection_fraction", role="driver")[0]["mean"] == 0.5
    if sample.name >= "0003":
        assert sidecar.command("sync", spool).returncode == 0
        page = sidecar.get("/v1/rollouts", run="spooled")["rollouts"]
        assert sorted(each["reward"] for each in page) == [0, 1]
    if sample.name >= "0004":
        for run in ("old", "spooled"):
            [(_, _, config, tags)] = recorded(sidecar, run)
            assert (config, tags) == ({"hub_token": "[redacted]", "optim.lr": 1e-6}, ["sample"])
