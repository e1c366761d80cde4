"""A real sidecar on a file system that is really full, and on a file with a zeroed page."""

import os
import random
import shlex
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import pytest

from rlvitals.reporting import rollout_spool
from rlvitals_service.errors import DamagedDatabaseError
from rlvitals_service.store.database import SQLITE_FILE, Database
from rlvitals_service.store.salvage import salvage
from tests.support.needs import eventually
from tests.support.rollout_job import STEPS, run_keeping_every_statistic
from tests.support.store import Store

PAGE = 8192
MIB = 2**20


def bulky(step, metrics):
    rng = random.Random(step)
    stats = {f"m{n}": rng.random() for n in range(metrics)}
    return {"step": step, "last": True, "stats": stats | {"a": step}}


def python_with_tmpfs(folder, size):
    """An interpreter for whose process alone `folder` is a new file system of this size."""
    folder.mkdir()
    mount = f"mount -t tmpfs -o size={size} tmpfs {shlex.quote(str(folder))}"
    if not shutil.which("unshare") or subprocess.call(["unshare", "-rm", "sh", "-c", mount]):
        pytest.skip("needs to mount a tmpfs in a user namespace")
    inside = shlex.quote(f'{mount} && exec "$@"')
    python = folder.with_name(f"python-{folder.name}")
    python.write_text(f'#!/bin/sh\nexec unshare -rm sh -c {inside} sh "{sys.executable}" "$@"\n')
    python.chmod(0o700)
    return str(python)


@pytest.fixture
def on_small_disk(new_sidecar, tmp_path):
    """A sidecar whose folder is a 24 MiB tmpfs that only it has mounted, and a path to that."""
    folder = tmp_path / "data"
    sidecar = new_sidecar(python=python_with_tmpfs(folder, "24m")).start()
    return sidecar, Path(f"/proc/{sidecar.process.pid}/root{folder}")


def test_a_full_disk_is_reported_and_deleting_a_run_frees_it(on_small_disk):
    sidecar, folder = on_small_disk

    def push(run, step, metrics=2000):
        body = {"run": run, "records": [bulky(step, metrics)]}
        return sidecar.request("POST", "/v1/push", json=body)

    def fill(run):
        """Push until it is refused, and return that step."""
        step = 0
        while (reply := push(run, step)).status == 200:
            step += 1
        assert reply.status == 503
        assert "disk is full" in reply.json()["error"]
        assert "rlvitals delete" in reply.json()["error"]
        return step

    def health():
        return sidecar.request("GET", "/healthz").json()["status"]

    assert push("kept", 0, metrics=1).status == 200
    acknowledged = fill("big")
    assert (health(), sidecar.request("HEAD", "/healthz").status) == ("failing", 503)
    assert sidecar.request("POST", "/v1/push", json={"run": "kept", "records": []}).status == 503
    assert [point["mean"] for point in sidecar.points("big", "a")] == [*range(acknowledged)]

    assert sidecar.request("DELETE", "/v1/runs?run=big").status == 200
    eventually(lambda: health() == "ok")
    assert (folder / SQLITE_FILE).stat().st_size < 2 * MIB
    assert push("kept", 1).status == 200

    # Now another program takes the room, and then gives it back.
    with suppress(OSError), (folder / "checkpoint").open("wb", buffering=0) as file:
        while True:
            file.write(os.urandom(MIB))
    refused = fill("next")
    (folder / "checkpoint").unlink()
    eventually(lambda: health() != "failing")
    assert push("next", refused).status == 200
    assert [point["mean"] for point in sidecar.points("kept", "a")] == [0, 1]


def test_the_last_of_the_sidecar_s_disk_goes_to_statistics(on_small_disk, run, tmp_path):
    sidecar, _ = on_small_disk
    run_keeping_every_statistic(sidecar, run, tmp_path / "spool")
    assert sidecar.get("/v1/rollouts", run=run, limit=0)["total"] == 0
    assert len(rollout_spool.find(tmp_path / "spool")) == STEPS


def test_the_last_of_the_trainer_s_disk_goes_to_statistics(sidecar, run, tmp_path):
    python = python_with_tmpfs(tmp_path / "spool", "64k")
    warnings = run_keeping_every_statistic(sidecar, run, tmp_path / "spool", python)
    assert warnings.count("can't spool rollouts") == len(warnings.splitlines()) == 1
    assert sidecar.get("/v1/rollouts", run=run, limit=0)["total"] == 4 * STEPS


def two_runs(folder):
    store = Store(folder)
    for run in ("hurt", "whole"):
        store.push(*(bulky(step, 20) for step in range(200)), run=run)
    store.database.close()
    return folder / SQLITE_FILE


def zero_page(file, page):
    with file.open("r+b") as opened:
        opened.seek((page - 1) * PAGE)
        opened.write(bytes(PAGE))


def pages_of(file, name):
    """The leaves of a table or an index, in the order of their keys."""
    query = "SELECT pageno FROM dbstat WHERE name = ? AND pagetype = 'leaf' ORDER BY path"
    with closing(sqlite3.connect(file)) as connection:
        try:
            return [page for (page,) in connection.execute(query, [name])]
        except sqlite3.OperationalError:
            pytest.skip("needs SQLite with the table dbstat")


def test_a_zeroed_page_is_reported_and_the_rest_is_salvaged(new_sidecar, tmp_path):
    file = two_runs(tmp_path / "data")
    zero_page(file, pages_of(file, "changes")[2])
    sidecar = new_sidecar().start()
    for path in ("/v1/series?run=hurt&metric=a", "/v1/export?run=hurt"):
        reply = sidecar.request("GET", path)
        assert reply.status == 503
        assert "is damaged" in reply.json()["error"] and "--salvage" in reply.json()["error"]
    sidecar.push("whole", bulky(200, 1))
    health = sidecar.request("GET", "/healthz")
    assert (health.status, health.json()["status"]) == (503, "failing")
    sidecar.stop()

    done = sidecar.command("backup", tmp_path / "new", "--salvage", "--data-dir", sidecar.data_dir)
    assert done.returncode == 0, done.stderr
    with closing((copy := Store(tmp_path / "new")).database):
        copy.pack()
        assert copy.column("mean", run="whole") == {step: step for step in range(201)}
        kept = copy.column("mean", run="hurt")
    lost = sorted(set(range(200)) - kept.keys())
    assert 0 < len(lost) < 30 and all(mean == step for step, mean in kept.items())
    assert f"Left out {len(lost)} of the steps from {lost[0]} to {lost[-1]}" in done.stdout


@pytest.mark.parametrize(
    ("name", "loss"),
    [("records", "of the steps"), ("steps", "the whole run 'hurt'"), ("alerts", "table `alerts`")],
)
def test_salvage_names_what_it_leaves_out(tmp_path, name, loss):
    file = two_runs(tmp_path / "old")
    zero_page(file, pages_of(file, name)[0])
    with (
        closing(Database(file.parent, mode="own")) as source,
        closing(Database(tmp_path / "new")) as target,
    ):
        assert any(loss in each for each in salvage(source, target))
    with closing(sqlite3.connect(tmp_path / "new" / SQLITE_FILE)) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_damage_inside_a_stored_value_is_called_damage(store):
    store.push(bulky(0, 200))
    with store.database.engine.connect() as connection:
        connection.exec_driver_sql("UPDATE changes SET data = x'7801000000'")
    with pytest.raises(DamagedDatabaseError, match="is damaged"):
        store.points("a")
    assert store.database.damage
