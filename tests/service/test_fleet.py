"""Several sidecars on one PostgreSQL database, backups, and moving a store."""

import itertools
import threading

import pytest

from tests.support.alertmanager import Inbox
from tests.support.needs import eventually
from tests.support.prometheus import samples
from tests.support.store import Store


@pytest.fixture
def receiver():
    with Inbox() as inbox:
        yield inbox


def _exposed(sidecar):
    return samples(sidecar.get("/metrics"), run="r", role="trainer")


def test_any_sidecar_takes_any_push_and_one_exports_until_it_dies(new_sidecar, postgres, receiver):
    flags = ["--database-url", postgres.new_database(), "--webhook-url", receiver.url]
    first = new_sidecar(*flags).start()
    eventually(lambda: "now exports" in first.log)
    second = new_sidecar(*flags).start()

    def send(rank):
        for step in range(40):
            record = {"seq": step, "step": step, "last": True, "stats": {"k3": rank}}
            for sidecar in (first, second)[:: 1 if rank else -1]:  # Each gets it, in a race.
                sidecar.push("r", record, rank=rank, world_size=2, started=1)

    threads = [threading.Thread(target=send, args=[rank]) for rank in (0, 1, 0, 1)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    points = second.points("r", "k3")
    assert [(p["count"], p["mean"], p["state"]) for p in points] == [(2, 0.5, "complete")] * 40
    assert len(second.alerts()) == len(first.alerts()) == 1
    assert eventually(lambda: _exposed(first))["rlvitals_k3_count_total"] == 80
    assert _exposed(second) == {}
    eventually(
        lambda: 'rlvitals_sidecar_deliveries_total{receiver="webhook"} 1' in first.get("/metrics")
    )

    first.kill()
    second.step("other", 1, {"loss": "NaN"})
    assert eventually(lambda: _exposed(second))["rlvitals_k3_count_total"] == 80
    eventually(lambda: len(receiver.bodies) > 1)
    assert [body["run"] for body in receiver.bodies] == ["r", "other"]


def test_a_backup_is_consistent_while_pushes_go_on_and_moves_to_postgres(
    new_sidecar, postgres, tmp_path
):
    sidecar, done, url = new_sidecar().start(), threading.Event(), postgres.new_database()

    def send():
        for step in itertools.takewhile(lambda _: not done.is_set(), itertools.count(1200)):
            sidecar.step("r", step, {"a": step})

    history = [{"seq": s, "step": s, "last": True, "stats": {"a": s}} for s in range(1200)]
    sidecar.push("r", *history, started=1)
    (thread := threading.Thread(target=send)).start()
    try:
        eventually(lambda: sidecar.points("r", "a", **{"from": 1200}))
        backup = sidecar.command("backup", tmp_path / "copy", "--data-dir", sidecar.data_dir)
        served = sidecar.command("migrate", "--to", url, "--data-dir", sidecar.data_dir)
    finally:
        done.set()
        thread.join()
    assert (backup.returncode, "Another sidecar" in served.stderr) == (0, True)
    move = ("migrate", "--to", url, "--data-dir", tmp_path / "copy")
    assert "Moved 1 run" in sidecar.command(*move).stdout
    assert "already holds" in sidecar.command(*move).stderr
    assert sidecar.command("backup", tmp_path / "back", "--database-url", url).returncode == 0

    for store in (Store(tmp_path, url), Store(tmp_path / "back")):
        points = store.points("a")
        assert points == sidecar.points("r", "a")[: max(1201, len(points))]
        assert store.totals().tallies["a"].count == len(points)
        assert store.push(*history, started=1).duplicates == 1200
        assert store.step(10**6, {"a": 1}).accepted == 1
        store.database.close()


@pytest.mark.parametrize("command", [("backup", "copy"), ("migrate", "--to", "sqlite:///copy")])
def test_copying_a_folder_with_no_database_is_an_error(sidecar, tmp_path, command):
    done = sidecar.command(*command, "--data-dir", tmp_path / "misspelt")
    assert (done.returncode, "no database at" in done.stderr) == (2, True)
