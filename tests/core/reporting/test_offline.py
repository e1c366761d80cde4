"""A job that only spools, and the commands that deliver and find its spool."""

import json
import os
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from rlvitals.errors import SetupError
from rlvitals.reporting import files
from rlvitals.reporting import spool as spooling
from rlvitals_service import cli
from tests.core.reporting.stub import each_once, log_steps, means, trainer, until_spooled


@pytest.fixture
def offline(new_reporter, stub, monkeypatch):
    """Makes offline reporters, whose segments hold four records."""
    monkeypatch.setattr(spooling, "SEGMENT_RECORDS", 4)
    monkeypatch.setenv("RLVITALS_OFFLINE", "1")
    yield lambda **options: new_reporter(stub.url, **options)
    assert stub.requests == []


def command(*words):
    return CliRunner().invoke(cli.app, list(map(str, words)), catch_exceptions=False)


def sync(folder, server):
    done = command("sync", folder, "--url", server.url, "--json")
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)["runs"]


def described(sidecar, run):
    return next(each for each in sidecar.get("/v1/runs")["runs"] if each["run"] == run)


def test_syncing_during_the_job_and_twice_counts_each_record_once(
    offline, sidecar, spool, run, warned, tmp_path
):
    ranks = [offline(rank=rank, world_size=2, attempt=1) for rank in range(2)]
    for start in (0, 9):
        for reporter in ranks:
            log_steps(reporter, range(start, start + 9))
            assert reporter.flush(30)
        assert sync(spool, sidecar)[0]["running"] == 2
        assert sync(spool, sidecar)[0]["accepted"] == 0
        assert described(sidecar, run)["state"] == "running"
        assert len(list(spool.rglob("*.records"))) == 2
    for reporter in ranks:
        log_steps(reporter, [18])
        reporter.close()
    shutil.copytree(spool, tmp_path / "copy")
    assert sync(spool, sidecar)[0]["running"] == 0
    assert sync(tmp_path / "copy", sidecar)[0]["accepted"] == 0
    assert means(sidecar, run) == [(step, step, 2) for step in range(19)]
    assert {point["state"] for point in sidecar.points(run, "a")} == {"complete"}
    assert (described(sidecar, run)["state"], warned()) == ("finished", [])
    assert sync(spool, sidecar) == []


def test_ranks_are_synced_together_and_without_heartbeats(offline, new_stub, spool):
    ranks = [offline(rank=rank, world_size=2, attempt=1) for rank in range(2)]
    for step in range(20):
        for reporter in ranks:
            reporter.end_step(step)
            reporter.flush(30)
    sync(spool, server := new_stub())
    assert [push["rank"] for push in server.accepted] == [0, 1] * 5
    assert all(push["records"] and "sent_at" not in push for push in server.accepted)


def test_an_exception_is_synced(sidecar, nowhere, spool, run):
    code = "reporter = make(); reporter.log(0, {'a': 0}); reporter.end_step(0); 1 / 0"
    done = trainer(code, nowhere, run, spool, env={"RLVITALS_OFFLINE": "1"})
    assert "rlvitals (run" not in done.stderr
    sync(files.run_folder(spool, run), sidecar)
    assert means(sidecar, run) == each_once([0])
    assert described(sidecar, run)["error"].startswith("ZeroDivisionError")


def test_a_running_job_keeps_its_last_segment_where_locks_dont_reach(
    offline, new_stub, spool, tmp_path
):
    reporter = offline()
    for step in range(6):
        reporter.end_step(step)
    assert reporter.flush(30)
    seen_from_afar = shutil.copytree(spool, tmp_path / "other machine")
    last = max(seen_from_afar.rglob("*.records"))
    files.write(last, files.frame(b'{"step":6}')[:-4])  # It is being written just now.
    assert sync(seen_from_afar, new_stub())[0]["accepted"] == 6
    assert list(seen_from_afar.rglob("*.records")) == [last]

    os.utime(last.with_name("owner"), (0, 0))  # It was killed long ago.
    done = command("sync", seen_from_afar, "--url", new_stub().url)
    assert (done.exit_code, "torn or corrupt" in done.stderr) == (1, True)
    assert "1 of its reporters stopped without closing" in done.stdout
    assert not last.parent.exists()


def test_syncing_takes_nothing_from_a_reporter_that_sends(
    new_reporter, new_stub, spool, monkeypatch
):
    monkeypatch.setattr(spooling, "SEGMENT_RECORDS", 4)
    reporter = new_reporter(new_stub(lambda push: (500, b"")).url)
    log_steps(reporter, range(10))
    until_spooled(reporter)
    before = sorted(spool.rglob("*"))
    sync(spool, server := new_stub())
    assert (server.steps, sorted(spool.rglob("*"))) == (list(range(10)), before)


def test_synced_records_make_room_without_a_warning(offline, new_stub, spool, warned, monkeypatch):
    monkeypatch.setattr(spooling, "MAX_DISK_BYTES", 3_000)
    reporter, server = offline(), new_stub()
    for start in range(0, 100, 10):
        log_steps(reporter, range(start, start + 10))
        assert reporter.flush(30)
        sync(spool, server)
    assert (set(server.steps), warned()) == (set(range(100)), [])


def test_the_first_format_is_synced(new_stub, tmp_path):
    shutil.copytree(Path(__file__).parents[2] / "formats/0001/spool", tmp_path / "old")
    sync(tmp_path / "old", server := new_stub())
    assert server.records and server.said_closed
    assert not any("default_attempt" in push for push in server.accepted)
    assert not list(tmp_path.rglob("owner"))


def test_a_failed_sync_keeps_the_spool_and_doctor_finds_it(offline, nowhere, spool, run):
    with offline() as reporter:
        log_steps(reporter, [0])
    with pytest.raises(SetupError, match="stays in the spool"):
        command("sync", spool, "--url", nowhere)
    with pytest.raises(SetupError, match="RLVITALS_SPOOL_DIR"):
        command("sync", spool / "mistyped", "--url", nowhere)
    found = command("doctor", "--spool-dir", spool, "--url", nowhere).stdout
    assert f"Run `rlvitals sync {files.run_folder(spool, run)}`" in found
