"""This release beside the first one, which is taken from the git history and really run."""

import os
import subprocess
import sys

import pytest

import rlvitals as rv
from rlvitals.reporting import rollout_spool
from tests.formats.compare import as_far_as
from tests.formats.make import record
from tests.support.needs import PATIENCE, ROOT, eventually, free_port, program
from tests.support.prometheus import samples
from tests.support.responses import response, upload_body
from tests.support.rollout_job import run_keeping_every_statistic

RELEASE = "c3d261f"
PACKAGES = ["metrics_core", "service"]

# Rank 1 logs three times as many values as rank 0, so a mean of the ranks' means would be wrong.
JOB = """
import sys
import rlvitals as rv

run, url, spool, attempt, first, last = *sys.argv[1:4], *map(int, sys.argv[4:])
who = {"world_size": 2, "attempt": attempt, "spool_dir": spool}
with rv.Reporter(run, url, rank=0, **who) as zero, rv.Reporter(run, url, rank=1, **who) as one:
    for step in range(first, last + 1):
        zero.log(step, {"a": 100 * attempt + step})
        for _ in range(3):
            one.log(step, {"a": 1})
        zero.end_step(step)
        one.end_step(step)
    if run != "spooled":
        assert zero.flush(120) and one.flush(120)
"""
RESUMED = [(1, 0, 5), (2, 3, 4)]
RESUMED_SUMS = [103, 104, 105, 206, 207]


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """The environment of a process that imports the earlier release."""
    command = [program("git"), "archive", RELEASE, *PACKAGES]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs the commit {RELEASE}, which this checkout's git history lacks")
    folder = tmp_path_factory.mktemp("release")
    subprocess.run([program("tar"), "-x"], cwd=folder, input=archive.stdout, check=True)
    env = os.environ | {"PYTHONPATH": os.pathsep.join(str(folder / each) for each in PACKAGES)}
    where = "import rlvitals, rlvitals_service; print(rlvitals.__file__, rlvitals_service.__file__)"
    imported = subprocess.check_output([sys.executable, "-c", where], env=env, text=True)
    assert imported.count(str(folder)) == 2
    return env


def run_resumed_job(run, url, spool, env=None):
    for launch in RESUMED:
        command = [sys.executable, "-c", JOB, *map(str, [run, url, spool, *launch])]
        subprocess.run(command, env=env, check=True, timeout=PATIENCE)


def assert_resumed_job_is_whole(sidecar, run):
    shown = [(p["state"], p["count"], p["sum"]) for p in sidecar.points(run, "a")]
    assert shown == [("complete", 4, total) for total in RESUMED_SUMS]


def state(sidecar, run):
    return next(each["state"] for each in sidecar.get("/v1/runs")["runs"] if each["run"] == run)


def test_the_old_reporter_works_with_this_sidecar(old, sidecar, run, tmp_path):
    run_resumed_job(run, sidecar.url, tmp_path, old)
    assert_resumed_job_is_whole(sidecar, run)
    eventually(lambda: state(sidecar, run) == "finished")


def test_this_reporter_works_with_the_old_sidecar(old, new_sidecar, run, tmp_path):
    sidecar = new_sidecar(env=old).start()
    run_resumed_job(run, sidecar.url, tmp_path / "spool")
    assert_resumed_job_is_whole(sidecar, run)
    eventually(lambda: state(sidecar, run) == "finished")

    warnings = run_keeping_every_statistic(sidecar, "with-rollouts", tmp_path / "spool")
    assert warnings.count("takes no rollouts") == len(warnings.splitlines()) == 1
    assert not rollout_spool.find(tmp_path / "spool")

    config = {f"key{index}": "x " * 99 for index in range(100_000)}
    with rv.Reporter("with-config", sidecar.url, config=config, tags=["a"]) as reporter:
        reporter.log(0, {"a": 1})
        reporter.end_step(0)
        assert reporter.flush(60)
    assert [(p["state"], p["sum"]) for p in sidecar.points("with-config", "a")] == [("complete", 1)]


def test_the_old_reporter_s_spool_is_synced_whole(old, sidecar, tmp_path):
    run_resumed_job("spooled", f"http://127.0.0.1:{free_port()}", tmp_path, old)
    synced = sidecar.command("sync", tmp_path)
    assert synced.returncode == 0, synced.stderr
    assert_resumed_job_is_whole(sidecar, "spooled")
    assert state(sidecar, "spooled") == "finished"


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_the_old_sidecar_s_database_carries_on_in_mid_step(request, old, new_sidecar, database):
    flags = ["--step-timeout", 1e6, "--stale-after", 1e10]
    if database == "postgres":
        flags += ["--database-url", request.getfixturevalue("postgres").new_database()]

    def push(sidecar, run, rank, steps, rejected=2, **who):
        records = [record(step, rejected) for step in steps]
        return sidecar.push(run, *records, rank=rank, world_size=2, **who)

    # Both runs have resumed, one with a new attempt and one without, and rank 1 is a step behind.
    resumed = {"attempts": {"attempt": 2, "started": 20}, "processes": {"started": 20}}
    before = new_sidecar(*flags, env=old).start()
    for run, who in resumed.items():
        for rank in (0, 1):
            push(before, run, rank, range(300), attempt=int(run == "attempts"), started=10)
        for rank in (0, 1):
            push(before, run, rank, range(297, 302 - rank), 90, **who)
    queries = [
        f"{route}run={run}"
        for run in resumed
        for route in ("/v1/alerts?", "/v1/series?metric=rejection_fraction&by=rank&")
    ]
    assert len(before.alerts()) >= 2
    answers = {query: before.get(query) for query in queries}
    counters = {run: samples(before.get("/metrics"), run=run, role="trainer") for run in resumed}
    before.stop()

    after = new_sidecar(*flags).start()
    for query, answer in answers.items():
        assert as_far_as(after.get(query), answer) == answer, query
    for run, who in resumed.items():
        name = "rlvitals_rejection_fraction_count_total"
        assert samples(after.get("/metrics"), run=run, role="trainer")[name] == counters[run][name]
        reply = push(after, run, 1, [300, 301], 90, **who)
        assert (reply["accepted"], reply["duplicates"]) == (1, 1)
        shown = [(p["state"], p["sum"]) for p in after.points(run, "rejection_fraction", to=301)]
        assert shown == [("complete", 4)] * 297 + [("complete", 180)] * 5
        upload = upload_body(run, 301, [response(id="new")], world_size=2, **who)
        assert after.request("POST", "/v1/rollouts", body=upload).status == 200
        assert [each["id"] for each in after.get("/v1/rollouts", run=run)["rollouts"]] == ["new"]
