"""Events, export and delete, over real HTTP."""

import asyncio
import csv
import io
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from fastapi import Request

from rlvitals_service import settings
from rlvitals_service.api import manage
from rlvitals_service.api.context import StepRange
from rlvitals_service.intake.parse import parse_push
from rlvitals_service.sidecar import Sidecar
from rlvitals_service.store.ingest import ingest
from tests.support.needs import eventually


def test_events_name_the_steps_that_changed_and_do_not_hold_up_a_stop(new_sidecar):
    sidecar = new_sidecar().start()
    stream = sidecar.request("GET", "/v1/events?run=r", preload_content=False)
    chunks = stream.read_chunked()
    next(chunks)
    sidecar.step("other", 1, {"a": 1})
    sidecar.push("r", {"step": 3}, {"step": 5, "last": True, "stats": {"a": "NaN"}})
    text = ""
    while "event: alerts" not in text:
        text += next(chunks).decode()
    [span] = [json.loads(line[5:]) for line in text.splitlines() if '"run"' in line]
    assert span == {"run": "r", "role": "trainer", "first": 3, "last": 5}
    assert sidecar.stop() == 0
    assert "Cancel" not in sidecar.log


def test_csv_holds_pooled_values_and_no_formula(sidecar, run):
    names = ["=1+1", "+a", "-a", "@a", 'a,"b"']
    for rank, (mean, count) in enumerate([(1, 4), (-3, 2)]):
        stats = {name: {"mean": mean, "count": count} for name in names}
        records = [{"step": step, "last": True, "stats": stats} for step in range(1200)]
        sidecar.push(run, *records, rank=rank, world_size=2)
    rows = list(csv.DictReader(io.StringIO(sidecar.get("/v1/export", run=run))))
    assert [int(row["step"]) for row in rows] == sorted([*range(1200)] * 5)
    assert {row["metric"] for row in rows} == {"'=1+1", "'+a", "'-a", "'@a", 'a,"b"'}
    assert {(float(row["mean"]), row["count"], row["variance"]) for row in rows} == {
        (-1 / 3, "6", "")
    }


@pytest.mark.parametrize("times", [1, 2])
def test_exported_pushes_give_the_same_series_again(sidecar, run, times):
    for attempt, steps in [(1, range(600)), (2, range(590, 595))]:
        for rank in range(2):
            records = [
                {"step": s, "last": True, "slice": {"env": s % 2}, "stats": {"a": s / 7 + rank}}
                for s in steps
            ]
            sidecar.push(run, *records, rank=rank, world_size=2, attempt=attempt, closed=True)
    lines = sidecar.request("GET", "/v1/export", fields={"run": run, "format": "jsonl"}).data
    merged = {}
    for push in map(json.loads, lines.splitlines()):
        key = (push.get("closed", False), push.get("rank"), push["attempt"])
        merged.setdefault(key, push | {"records": []})["records"] += push["records"]
    for push in [*merged.values()] * times:
        sidecar.push(
            f"{run}-copy",
            *push["records"],
            **{k: push[k] for k in push.keys() - {"run", "records"}},
        )
    for query in ({}, {"by": "env"}, {"by": "rank"}, {"attempt": 1}):
        original = sidecar.get("/v1/series", run=run, metric="a", **query)
        assert sidecar.get("/v1/series", run=f"{run}-copy", metric="a", **query) == original


def test_a_deleted_run_is_gone_and_its_name_is_free(sidecar, run):
    record = {"step": 1, "seq": 0, "last": True, "stats": {"a": "NaN"}}
    sidecar.push(run, record, started=1)
    eventually(lambda: sidecar.get("/v1/alerts", run=run)["alerts"])
    assert sidecar.request("DELETE", f"/v1/runs?run={run}").json() == {"deleted": run}
    assert sidecar.request("DELETE", f"/v1/runs?run={run}").status == 404
    assert run not in sidecar.get("/metrics") + json.dumps(sidecar.get("/v1/alerts"))
    sidecar.push(run, record | {"stats": {"a": 2}}, started=1)
    assert [(p["mean"], p["nonfinite"]) for p in sidecar.points(run, "a")] == [(2, 0)]


def test_a_deleted_runs_reporter_brings_it_back_only_with_values(sidecar, run):
    def exists():
        return sidecar.request("GET", f"/v1/runs?run={run}").status == 200

    sidecar.step(run, 1, {"a": 1}, started=1)
    sidecar.request("DELETE", f"/v1/runs?run={run}")
    sidecar.push(run, started=1)
    sidecar.push(run, {"step": 2, "last": True}, started=1, closed=True)
    assert not exists()
    sidecar.push(run, started=2)
    assert exists()


@pytest.mark.parametrize("kind", ["csv", "jsonl"])
def test_deleting_a_run_during_its_export_fails_the_download(tmp_path, kind):
    sidecar = Sidecar(settings.load(None, data_dir=tmp_path))
    records = [{"step": s, "last": True, "stats": dict.fromkeys("abcde", s)} for s in range(2500)]
    with sidecar.database.write() as tx:
        ingest(tx, [parse_push(json.dumps({"run": "r", "records": records}).encode())], 0)
    sent = []

    async def send(message):
        sent.append(message)
        if message.get("body"):
            sidecar.space.delete("r")

    request = Request({"type": "http", "state": {"queues": {"long": asyncio.Semaphore()}}})
    download = manage.export(sidecar, request, "r", StepRange(), format=kind)
    with ThreadPoolExecutor(1) as thread:  # Playwright may be running a loop on this one.
        thread.submit(asyncio.run, download.stream_response(send)).result()
    sidecar.space.close()
    sidecar.database.close()
    # Without a last part, the server closes the connection and clients report an incomplete read.
    assert sent[0]["status"] == 200 and sent[-1]["more_body"]
