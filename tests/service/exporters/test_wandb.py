"""The real SDK, offline. An outage is simulated by making its calls fail or hang."""

import importlib.metadata
import itertools
import logging
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import wandb

from rlvitals.errors import SetupError
from rlvitals_service.exporters.wandb import run as wandb_run
from rlvitals_service.exporters.wandb import sdk
from rlvitals_service.exporters.wandb.exporter import WandbExporter
from rlvitals_service.notify import outbox
from rlvitals_service.notify.receiver import ReceiverContext, RunDeliveryError, WandbAlert
from rlvitals_service.notify.receivers.wandb import WandbConfig
from rlvitals_service.settings import Settings
from rlvitals_service.sidecar import Sidecar
from rlvitals_service.store import lease, log
from tests.support.alertmanager import Inbox
from tests.support.needs import PATIENCE, eventually
from tests.support.outbox import notify
from tests.support.patience import WANDB, stretch
from tests.support.store import Store
from tests.support.wandb import files, read_runs


@pytest.fixture(autouse=True)
def _patient(tmp_path, monkeypatch):
    stretch(monkeypatch, WANDB)
    monkeypatch.setenv("WANDB_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def new_exporter(store):
    made = []

    def make(project="p", stale_after=900, **options):
        made.append(WandbExporter(store.database, project, store.folder, stale_after, **options))
        return made[-1]

    yield make
    for exporter in made:
        exporter.finish()


def turn_until(exporter, check):
    def turn():
        exporter.turn()
        return check()

    eventually(turn)


def is_saved(store, run):
    """Whether the run's position is stored, which it is once its W&B run has been finished."""
    with store.database.read() as tx:
        return log.Follower("wandb:p").load(tx, run, "plan", dict[str, object]) is not None


def test_sidecar_carries_on_across_a_restart_and_a_rollback(new_sidecar):
    sidecar = new_sidecar("--wandb-project", "p", constants=WANDB).start()
    sidecar.step("r", 1, {"k3": {"mean": 1, "count": 4}, "step": 9}, rank=0, world_size=2)
    sidecar.step("r", 1, {"k3": {"mean": 3, "count": 2}, "g": "NaN"}, rank=1, world_size=2)
    sidecar.step("r", 7, {"reward": -0.5}, role="eval")
    sidecar.stop()
    sidecar.start()
    sidecar.step("r", 2, {"k3": 2})
    sidecar.step("r", 2, {"k3": 5}, attempt=1)
    sidecar.stop()

    first, second = read_runs(sidecar.data_dir)
    assert first.rows == [
        {"step": 1, "partial": 0, "trainer/k3": 5 / 3, "trainer/step": 9},
        {"step": 7, "partial": 0, "eval/reward": -0.5},
        {"step": 2, "partial": 0, "trainer/k3": 2},
    ]
    assert second.rows == [{"step": 2, "partial": 0, "trainer/k3": 5}]
    assert [(run.project, run.group, run.name) for run in (first, second)] == [
        ("p", "r", "r"),
        ("p", "r", "r (2)"),
    ]
    assert {"glob_name": "*", "step_metric": "step"}.items() <= first.of_type("metric")[0].items()


def test_killed_sidecar_writes_again_what_was_not_acknowledged(new_sidecar):
    sidecar = new_sidecar("--wandb-project", "p", constants=WANDB).start()
    sidecar.step("r", 1, {"k3": 1})
    [unfinished] = eventually(lambda: files(sidecar.data_dir))
    sidecar.step("r", 2, {"k3": 2})
    sidecar.kill()
    sidecar.start()
    sidecar.step("r", 3, {"k3": 3})
    sidecar.stop()

    [run] = read_runs(sidecar.data_dir, skip=[unfinished])
    assert run.series("trainer/k3") == [(1, 1), (2, 2), (3, 3)]
    assert unfinished.name == f"run-{run.id}.wandb"


def test_a_second_sidecar_carries_on_the_wandb_run_of_one_that_stops(new_sidecar, postgres):
    flags = ["--wandb-project", "p", "--database-url", postgres.new_database()]
    deadlines = WANDB | {"rlvitals_service.store.lease._TAKEOVER_SECONDS": 10 * PATIENCE}
    first, second = (new_sidecar(*flags, constants=deadlines) for _ in range(2))
    second.data_dir = first.data_dir.with_name("second")
    first.start()
    eventually(lambda: "now exports" in first.log)
    second.start().step("r", 1, {"a": 1})
    eventually(lambda: files(first.data_dir))
    first.stop()
    second.step("r", 2, {"a": 2}, closed=True)
    eventually(lambda: files(second.data_dir))
    second.stop()

    [before], [after] = read_runs(first.data_dir), read_runs(second.data_dir)
    assert before.id == after.id
    assert (before.series("trainer/a"), after.series("trainer/a")) == ([(1, 1)], [(2, 2)])


def test_the_lead_can_pass_back_and_forth_and_each_row_is_written_once(
    tmp_path, postgres, monkeypatch
):
    monkeypatch.setattr(lease, "_HELD_SECONDS", 10 * PATIENCE)
    logged, real = [], wandb.Run.log
    monkeypatch.setattr(wandb.Run, "log", lambda run, row: logged.append(real(run, row)))
    url = postgres.new_database()
    store = Store(tmp_path, url)
    store.now = time.time()
    # Their workers are not started, so that the test can turn them in order.
    a, b = (
        Sidecar(Settings(data_dir=tmp_path / n, database_url=url, wandb_project="p")) for n in "ab"
    )

    def turn(sidecar):
        sidecar.statuses["wandb"]._turn()

    store.step(1, {"a": 1})
    for step, leader in enumerate([a, b, a], 1):
        leader.lease.renew()
        eventually(lambda step=step: turn(a) or turn(b) or len(logged) == step)
        leader.lease.release()
        store.step(step + 1, {"a": step + 1})  # It is for the next leader to write.
        turn(leader)
    for each in (a, b, store):
        each.database.close()

    [first], [second] = read_runs(tmp_path / "a"), read_runs(tmp_path / "b")
    assert first.id == second.id
    assert (first.series("trainer/a"), second.series("trainer/a")) == ([(1, 1), (3, 3)], [(2, 2)])
    assert (len(first.of_type("exit")), len(second.of_type("exit"))) == (2, 1)


def test_partial_step_waits_across_restarts_and_is_marked(store, new_exporter):
    for step in (1, 2):
        store.step(step, {"a": 1}, rank=0, world_size=2)
    store.wait(0, timeout=0)
    new_exporter().finish()
    assert not files(store.folder)

    store.step(1, {"a": 3}, rank=1, world_size=2)
    new_exporter().finish()
    new_exporter(stale_after=0.001).finish()
    new_exporter(stale_after=0.001).finish()
    [run] = read_runs(store.folder)
    assert run.rows == [
        {"step": 1, "partial": 0, "trainer/a": 2},
        {"step": 2, "partial": 1, "trainer/a": 1},
    ]


def exit_codes(run):
    return [record.get("exit_code", 0) for record in run.of_type("exit")]


def test_a_wandb_run_ends_as_its_training_run_did(store, new_exporter):
    store.step(1, {"a": 1}, run="alive")
    store.step(1, {"a": 1}, run="closed", closed=True)
    store.step(1, {"a": 1}, run="crashed", error="RuntimeError: CUDA out of memory")
    store.now -= 1000
    store.step(1, {"a": 1}, run="silent " + "x" * 249)
    ended = ("closed", "crashed", "silent " + "x" * 249)
    exporter = new_exporter()
    turn_until(exporter, lambda: all(is_saved(store, run) for run in ended))
    assert not is_saved(store, "alive")
    exporter.finish()
    runs = read_runs(store.folder)
    assert [run.series("trainer/a") for run in runs] == [[(1, 1)]] * 4
    assert [exit_codes(run) for run in runs] == [[0], [0], [1], [1]]


def test_a_run_that_dies_after_its_wandb_run_was_finished_still_fails_there(store, new_exporter):
    store.step(1, {"a": 1})
    new_exporter().finish()
    # Not while the silence may be the sidecar's own outage.
    new_exporter(stale_after=0.001, silent_before=lambda: store.now - 1).finish()
    assert len(files(store.folder)) == 1
    for _ in range(2):
        new_exporter(stale_after=0.001).finish()
    [run] = read_runs(store.folder)
    assert (exit_codes(run), run.series("trainer/a")) == ([0, 1], [(1, 1)])


def test_stop_run_interrupts_nothing(store, new_exporter, monkeypatch, caplog):
    async def pressed(_):
        return True

    interrupts = []
    monkeypatch.setattr("wandb.sdk.lib.interrupt.interrupt_main", lambda: interrupts.append(1))
    monkeypatch.setattr(
        "wandb.sdk.lib.run_stopping._RunStopCheckerImpl._check_should_stop", pressed
    )
    # The SDK polls for the button only online, so the test starts its poller.
    real = wandb.init

    def init(**options):
        run = real(**options)
        arguments = run.id, wandb.setup().asyncer, run._interface, run._settings
        wandb.sdk.wandb_run.RunStatusChecker(*arguments)._stop_checker.start()
        return run

    monkeypatch.setattr(wandb, "init", init)
    exporter = new_exporter()
    store.step(1, {"a": 1})
    turn_until(exporter, lambda: interrupts or "pressed Stop" in caplog.text or exporter.error)
    store.step(2, {"a": 2})
    exporter.finish()
    assert (interrupts, exporter.error) == ([], None)
    assert read_runs(store.folder)[0].series("trainer/a") == [(1, 1), (2, 2)]


def test_the_trainers_variables_are_ignored(store, new_exporter, monkeypatch):
    inherited = {"SWEEP_ID": "s", "RUN_ID": "theirs", "PROJECT": "theirs", "NAME": "theirs"}
    inherited |= {"RUN_GROUP": "theirs", "RESUME": "must", "LAUNCH": "true"}
    inherited |= {"FORK_FROM": "theirs?_step=1", "SERVICE": "a token", "ENTITY": "team"}
    inherited |= {"SWEEP_PARAM_PATH": str(store.folder / "gone.yaml")}
    for name, value in inherited.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for run in "ab":
        store.step(1, {"k3": 1}, run=run)
    new_exporter().finish()
    runs = read_runs(store.folder)
    assert [(run.project, run.group, run.name) for run in runs] == [
        ("p", "a", "a"),
        ("p", "b", "b"),
    ]
    for run in runs:
        about = run.of_type("run")[0]
        assert (about["entity"], about.get("sweep_id", "")) == ("team", "")


def test_no_api_key_is_an_error_and_no_prompt(store, new_exporter, monkeypatch, tmp_path):
    # The SDK stays offline. With these two, it still looks for a key as it would online.
    monkeypatch.setattr(sdk, "_needs_key", lambda _: True)
    monkeypatch.setenv("WANDB__CLI_ONLY_MODE", "true")
    monkeypatch.setenv("NETRC", os.devnull)
    monkeypatch.setenv("WANDB_CONFIG_DIR", str(tmp_path))
    prompts = []
    prompt = "wandb.sdk.lib.wbauth.authenticate._use_prompted_auth"
    monkeypatch.setattr(prompt, lambda **_: prompts.append(1))
    store.step(1, {"a": 1}, closed=True)
    with Inbox() as server:
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        exporter = new_exporter()
        turn_until(exporter, lambda: exporter.error)
        assert "There is no W&B API key" in exporter.error
        monkeypatch.setenv("WANDB_API_KEY", "k" * 40)
        turn_until(exporter, lambda: is_saved(store, "r"))
    assert (prompts, server.posts) == ([], [])


def test_an_alert_that_wandb_rejects_fails_and_repeats_no_row(store, new_exporter, monkeypatch):
    log_at_finish(monkeypatch, b"sendAlert: failed to notify")
    exporter = new_exporter()
    store.step(1, {"a": 1})
    with ThreadPoolExecutor() as pool:
        sent = pool.submit(exporter.alert, WandbAlert("r", "title", "text", "WARN"))
        turn_until(exporter, sent.done)
    with pytest.raises(RunDeliveryError, match="rejected by W&B"):
        sent.result()
    exporter.finish()
    assert exporter.error is None
    assert read_runs(store.folder)[0].series("trainer/a") == [(1, 1)]


def test_a_deleted_wandb_run_holds_up_only_its_own_alerts(store, new_exporter, monkeypatch):
    refused, real = {"deleted"}, wandb.init

    def init(**options):
        if options["group"] in refused:
            raise wandb.errors.CommError("run was previously created and deleted")
        return real(**options)

    def pending():
        with store.database.read() as tx:
            return outbox.pending(tx).get("wandb", 0)

    def deliver_until(left):
        while pending() > left:
            assert time.monotonic() < deadline
            courier.turn()
            time.sleep(0.02)

    monkeypatch.setattr(wandb, "init", init)
    exporter, deadline = new_exporter(), time.monotonic() + PATIENCE
    receiver = WandbConfig().build(ReceiverContext("http://v", exporter.alert))
    courier = outbox.Courier(store.database, receiver)
    for number, run in enumerate(["deleted", "deleted", "other"], 1):
        store.step(number, {"a": 1}, run=run)
        notify(store, courier, number, run=run)
    with ThreadPoolExecutor() as pool:
        turn_until(exporter, pool.submit(deliver_until, 2).done)
        assert pending() == 2
        assert [len(run.of_type("alert")) for run in read_runs(store.folder)] == [1]
        assert courier.error
        refused.clear()
        turn_until(exporter, pool.submit(deliver_until, 0).done)
    assert courier.error is None
    titles = [alert["title"] for alert in read_runs(store.folder)[0].of_type("alert")]
    assert [title.split()[0] for title in titles] == ["#1", "#2"]


def test_long_backlog_is_written_in_order_and_acknowledged_in_parts(
    store, new_exporter, monkeypatch
):
    monkeypatch.setattr(wandb_run, "_BATCH", 4)
    monkeypatch.setattr(wandb_run, "_SESSION_ROWS", 8)
    for step in range(7):
        store.step(step, {"a": step})
        store.step(step, {"a": -step}, role="driver")
    new_exporter().finish()
    [run] = read_runs(store.folder)
    assert [row["step"] for row in run.rows] == sorted([*range(7)] * 2)
    assert len(files(store.folder)) == 2


@pytest.mark.parametrize(
    ("owner", "call", "written"),
    [(wandb, "init", [1, 2]), (wandb.Run, "log", [1, 2]), (wandb.Run, "finish", [1, 1, 2])],
)
def test_outage_is_caught_up(store, new_exporter, monkeypatch, caplog, owner, call, written):
    real = getattr(owner, call)

    def fail(*arguments, **options):
        if call == "finish":  # As when its time runs out: the run is over, but not acknowledged.
            real(*arguments, **options)
        raise TimeoutError("W&B is down")

    exporter = new_exporter()
    store.step(1, {"a": 1}, closed=True)
    with monkeypatch.context() as patch:
        patch.setattr(owner, call, fail)
        turn_until(exporter, lambda: exporter.error)
    assert "TimeoutError" in exporter.error
    store.step(2, {"a": 2})
    turn_until(exporter, lambda: not exporter.error)
    exporter.finish()

    [run] = read_runs(store.folder)
    assert [row["step"] for row in run.rows] == written
    assert exporter.failures == 1
    assert sum(record.levelno == logging.ERROR for record in caplog.records) == 1


def log_at_finish(monkeypatch, words):
    """Nothing is uploaded offline, so the test writes the line, which the SDK must still have."""
    real = wandb.Run.finish
    assert words in Path(wandb.util.get_core_path()).read_bytes()

    def finish(run, **options):
        internal_log = Path(run.settings.log_internal)
        real(run, **options)
        assert internal_log.stat().st_size  # It is where the SDK's own process logs.
        with internal_log.open("ab") as file:
            file.write(b'{"level":"ERROR+4","msg":"%s: 400 Bad Request"}\n' % words)

    monkeypatch.setattr(wandb.Run, "finish", finish)


def test_rows_are_written_again_after_an_upload_error_that_the_sdk_only_logs(
    store, new_exporter, monkeypatch
):
    exporter = new_exporter()
    store.step(1, {"a": 1}, closed=True)
    with monkeypatch.context() as patch:
        log_at_finish(patch, b"filestream: fatal error")
        turn_until(exporter, lambda: exporter.error or is_saved(store, "r"))
    assert ("OSError" in str(exporter.error), is_saved(store, "r")) == (True, False)
    turn_until(exporter, lambda: is_saved(store, "r"))
    assert read_runs(store.folder)[0].series("trainer/a") == [(1, 1), (1, 1)]


def test_hanging_run_delays_neither_pushes_nor_other_runs(store, new_exporter, monkeypatch):
    hanging, released, real = threading.Event(), threading.Event(), wandb.init

    def init(**options):
        if options["group"] == "hung":
            hanging.set()
            released.wait()
        return real(**options)

    monkeypatch.setattr(wandb, "init", init)
    exporter = new_exporter()
    store.step(1, {"a": 1}, run="hung")
    try:
        turn_until(exporter, hanging.is_set)
        store.step(2, {"a": 2}, run="hung")
        store.step(1, {"a": 3}, run="other", closed=True)
        turn_until(exporter, lambda: is_saved(store, "other"))
    finally:
        released.set()
    exporter.finish()
    series = [run.series("trainer/a") for run in read_runs(store.folder)]
    assert series == [[(1, 1), (2, 2)], [(1, 3)]]


def test_dead_sdk_process_is_replaced_though_another_run_is_idle(store, new_exporter, monkeypatch):
    logged, real = [], wandb.Run.log
    monkeypatch.setattr(wandb.Run, "log", lambda run, row: logged.append(real(run, row)))
    exporter = new_exporter()
    for run in ("busy", "idle"):
        store.step(1, {"a": 1}, run=run)
    turn_until(exporter, lambda: len(logged) == 2)
    process = wandb.setup()._connection._proc._process
    process.kill()
    process.wait()
    lost = files(store.folder)

    steps = itertools.count(2)
    turn_until(exporter, lambda: store.step(next(steps), {"a": 1}, run="busy") or exporter.error)
    turn_until(exporter, lambda: len(files(store.folder)) >= 4)
    exporter.finish()
    written = [[row["step"] for row in run.rows] for run in read_runs(store.folder, skip=lost)]
    assert written == [list(range(1, next(steps))), [1]]


def test_disabled_sdk_is_not_taken_for_an_export(store, new_exporter, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    store.step(1, {"a": 1})
    exporter = new_exporter()
    turn_until(exporter, lambda: exporter.error)
    exporter.finish()
    monkeypatch.setenv("WANDB_MODE", "offline")
    new_exporter().finish()
    assert read_runs(store.folder)[0].series("trainer/a") == [(1, 1)]


def test_missing_sdk_names_the_extra(new_exporter, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(SetupError, match="`wandb` extra"):
        new_exporter()


def test_a_trainers_older_sdk_is_refused_at_start(new_exporter, monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "0.26.1")
    with pytest.raises(SetupError, match=r"0\.32 or later, but 0\.26\.1 .* of its own"):
        new_exporter()


def test_project_with_a_team_in_it_is_refused_at_start(new_exporter):
    with pytest.raises(SetupError, match="WANDB_ENTITY"):
        new_exporter("team/project")


def test_sdk_is_not_imported_until_there_is_a_row(tmp_path):
    script = """
import sys
from pathlib import Path
from rlvitals_service.exporters.wandb.exporter import WandbExporter
from rlvitals_service.store.database import Database

data_dir = Path(sys.argv[1])
exporter = WandbExporter(Database(data_dir), "p", data_dir, stale_after=900)
exporter.turn()
exporter.finish()
assert "wandb" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
