"""What the sidecar is told of lost records, new senders and endings, and what it says back."""

import signal
import time

import msgspec

from rlvitals.reporting import pipeline
from rlvitals.reporting import spool as spooling
from rlvitals.reporting.identity import Identity
from rlvitals.reporting.pipeline import SIDECAR_PATIENCE_SECONDS, Pipeline
from rlvitals.reporting.records import END_OF_STEP, to_records
from rlvitals.reporting.transport import Transport
from rlvitals.warn_once import WarnOnce
from tests.core.reporting.stub import accept, each_once, log_steps, means, until_spooled
from tests.support.needs import eventually


def relay(push, sidecar):
    return 200, sidecar.request("POST", "/v1/push", json=push).json()


def partial_steps(sidecar, run):
    return [point["step"] for point in sidecar.points(run, "a") if point["state"] == "partial"]


def two_logs_a_step(reporter, steps):
    """Each step has two records, so that one can be lost."""
    for step in steps:
        reporter.log(step, {"a": 1}, slice={"env": "first"})
        reporter.log(step, {"a": 3}, slice={"env": "second"})
        reporter.end_step(step)


def test_a_deleted_spool_file_makes_its_steps_partial(
    new_reporter, stub, sidecar, run, spool, warned, monkeypatch
):
    monkeypatch.setattr(spooling, "SEGMENT_RECORDS", 4)
    stub.answer = lambda push: stub.released.wait() and relay(push, sidecar)
    lossy = new_reporter(stub.url, rank=1, world_size=2, attempt=1)
    two_logs_a_step(lossy, range(8))
    until_spooled(lossy)
    [path] = spool.rglob("0000000000000004.records")  # Steps 2 and 3.
    path.unlink()
    whole = new_reporter(sidecar.url, rank=0, world_size=2, attempt=1)
    two_logs_a_step(whole, range(8))
    stub.released.set()
    assert whole.flush(30) and not lossy.flush(30)
    assert {2, 3} <= set(partial_steps(sidecar, run)) <= {1, 2, 3, 4}
    assert any("skipped part of the spool" in warning for warning in warned())


def test_a_refused_record_makes_its_step_partial(new_reporter, new_stub, sidecar, run):
    def refuse_seq_6(push):
        if any(record["seq"] == 6 for record in push["records"]):
            return 422, {"error": "no", "field": "records"}
        return relay(push, sidecar)

    reporter = new_reporter(new_stub(refuse_seq_6).url)
    two_logs_a_step(reporter, range(6))
    assert not reporter.flush(30)
    assert {3} <= set(partial_steps(sidecar, run)) <= {2, 3}


def test_a_record_that_is_too_large_loses_only_its_largest_label(new_reporter, new_stub):
    stub = new_stub(lambda push: (413, b"") if "sample" in str(push["records"]) else accept(push))
    reporter = new_reporter(stub.url)
    by = {"sample": {name: {"count": 1, "sum": 1} for name in "xyz"}}
    reporter.log(0, {"a": {"count": 3, "sum": 3, "by": by}}, slice={"env": "math"})
    assert not reporter.flush(30)
    assert [(r["slice"], r["stats"]["a"]["count"]) for r in stub.records] == [({"env": "math"}, 3)]


def test_calls_dropped_from_a_full_queue_make_their_step_partial(
    new_reporter, sidecar, run, monkeypatch
):
    reporter = new_reporter(sidecar.url)
    log_steps(reporter, range(3))
    reporter.log(3, {"a": 1})
    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "MAX_QUEUE_BYTES", -1)
        reporter.log(3, {"a": 5})
    reporter.end_step(3)
    log_steps(reporter, [4])
    assert not reporter.flush(30)
    assert {3} <= set(partial_steps(sidecar, run)) <= {2, 3}


def test_closing_drops_what_it_has_no_time_to_spool(new_reporter, stub, warned, monkeypatch):
    monkeypatch.setattr(pipeline, "LONGEST_SPOOLING_SECONDS", -1)
    reporter = new_reporter(stub.url)
    log_steps(reporter, [0])
    assert reporter.flush(30)
    reporter.log(1, {"a": 1})
    reporter.close()
    assert stub.accepted[-1]["closed"]
    assert stub.accepted[-1]["next_seq"] == len(stub.records) + 1
    [warning] = warned()
    assert "ran out of time" in warning


def test_a_job_that_ends_while_the_sidecar_is_paused_is_finished(
    new_reporter, new_sidecar, run, monkeypatch
):
    sidecar = new_sidecar().start()
    reporter = new_reporter(sidecar.url)
    log_steps(reporter, range(3))
    assert reporter.flush(30)
    monkeypatch.setattr(pipeline, "SIDECAR_PATIENCE_SECONDS", SIDECAR_PATIENCE_SECONDS)
    monkeypatch.setattr(pipeline, "_LAST_PUSH_SECONDS", 30)
    sidecar.process.send_signal(signal.SIGSTOP)
    try:
        for step in range(3, 6):
            log_steps(reporter, [step])
            until_spooled(reporter)
        reporter.close()
    finally:
        sidecar.process.send_signal(signal.SIGCONT)
    eventually(lambda: sidecar.get("/v1/runs")["runs"][0]["state"] == "finished")
    assert means(sidecar, run) == each_once(range(6))
    assert partial_steps(sidecar, run) == []


def test_spools_are_sent_when_ranks_relaunch_on_each_others_nodes(
    new_reporter, nowhere, abandon, sidecar, run, tmp_path
):
    launch = {"world_size": 3, "attempt": 7}
    for rank in range(3):
        reporter = new_reporter(nowhere, rank=rank, spool_dir=tmp_path / f"node{rank}", **launch)
        log_steps(reporter, range(3))
        abandon(reporter)
    for rank in range(3):
        node = tmp_path / f"node{(rank + 1) % 3}"
        assert new_reporter(sidecar.url, rank=rank, spool_dir=node, **launch).flush(30)
    assert means(sidecar, run) == [(step, step, 3) for step in range(3)]


def test_a_new_sender_counts_from_zero_and_only_the_last_ends(stub, spool, run):
    first = Identity(run, "trainer", 0, 1, 5, started=1.0)
    warnings = WarnOnce(run)

    def translate(entries):
        for record in to_records(entries, warnings):
            if record.step == 0:
                yield msgspec.structs.replace(first, started=2.0)
            yield record

    path = Pipeline(first, spool, Transport(stub.url, None), warnings, translate)
    for step in (7, 8, 0, 1):
        path.put((step, END_OF_STEP, None, time.time()), 1)
    path.begin_close(clean=False, error="ValueError: no")
    path.wait_closed()
    sent = [(p["started"], r["seq"], r["step"]) for p in stub.accepted for r in p["records"]]
    assert sent == [(1.0, 0, 7), (1.0, 1, 8), (2.0, 0, 0), (2.0, 1, 1)]
    endings = [(p["started"], p["error"], p["next_seq"]) for p in stub.accepted if "error" in p]
    assert (endings, stub.said_closed) == ([(2.0, "ValueError: no", 2)], False)
    assert not list(spool.rglob("owner"))


def test_only_the_process_that_made_records_gives_its_clock(new_reporter, nowhere, abandon, stub):
    earlier = new_reporter(nowhere, attempt=1)
    log_steps(earlier, [0])
    abandon(earlier)
    reporter = new_reporter(stub.url, attempt=2)
    log_steps(reporter, [1])
    assert reporter.flush(30)
    told = {(push["attempt"], "sent_at" in push, push["gapless"]) for push in stub.accepted}
    assert told == {(1, False, True), (2, True, True)}


def test_the_sidecars_warnings_and_a_new_database_are_logged_once(new_reporter, stub, warned):
    reporter = new_reporter(stub.url)
    for step, database in enumerate("aabb"):
        extra = {"database": database, "warnings": ["A name\nis reused."]}
        stub.answer = lambda push, extra=extra: accept(push, **extra)
        log_steps(reporter, [step])
        reporter.flush(30)
        assert len(warned()) == (1 if database == "a" else 2)
    assert "A name is reused." in warned()[0]
    assert "another database" in warned()[1]


def test_flush_is_true_again_once_records_count(new_reporter, stub):
    reporter = new_reporter(stub.url)
    stub.answer = lambda push: accept(push, superseded=len(push["records"]))
    log_steps(reporter, [0])
    assert not reporter.flush(30) and not reporter.flush(30)
    stub.answer = accept
    log_steps(reporter, [1])
    assert reporter.flush(30)
