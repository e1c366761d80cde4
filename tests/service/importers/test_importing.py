"""`rlvitals import`, against a real sidecar."""

import json
from pathlib import Path

import msgspec
import pytest
from typer.testing import CliRunner

from rlvitals.client.connection import RefusedError, SidecarConnection
from rlvitals.errors import SetupError
from rlvitals_service.cli import app
from rlvitals_service.cli.importing import import_file
from rlvitals_service.importers import comparing, contents, upload
from tests.support.needs import eventually

SAMPLES = Path(__file__).parent / "samples"


@pytest.fixture
def load(sidecar, run, tmp_path, capsys):
    """Import text, and return how many records were new."""

    def load(text, name=run):
        path = tmp_path / "file"
        path.write_text(text)
        import_file(path, name, as_json=True, url=sidecar.url)
        return json.loads(capsys.readouterr().out)["runs"][0]["added"]

    return load


def sums(sidecar, run, metric):
    return {p["step"]: (p["sum"], p["count"]) for p in sidecar.points(run, metric)}


def test_the_command_imports_a_finished_unpooled_run(sidecar, run, capsys):
    words = ("import", SAMPLES / "verl.txt", "--run", run)
    import_file(SAMPLES / "verl.txt", run, dry_run=True, url=sidecar.url)
    assert "5 records, none sent" in capsys.readouterr().out
    assert sidecar.points(run, "clipfrac") == []
    assert "5 records, 5 new" in sidecar.command(*words).stdout
    [found] = sidecar.get("/v1/runs", run=run)["runs"]
    states = [(role["role"], role["state"]) for role in found["roles"]]
    assert states == [("trainer", "finished"), ("eval", "finished")]
    assert sidecar.get("/v1/series", run=run, metric="clipfrac")["pooled"] is False
    points = [(p["mean"], p["variance"], p["state"]) for p in sidecar.points(run, "clipfrac")]
    assert points == [(mean, None, "complete") for mean in (0.01, 0.02, 0.03)]


def test_a_repeated_or_grown_log_never_counts_twice(sidecar, run, load):
    log = "step:1 - a:1 - b:5\nstep:2 - a:2"
    assert [load(log), load(log + "\n"), load(log + "\n")] == [1, 1, 0]
    grown = log + " - b:6\nstep:3 - a:3\nstep:4 - a:4\nstep:3 - a:7\n"
    assert [load(grown), load(grown), load(log)] == [4, 0, 0]
    assert sums(sidecar, run, "verl/a") == {1: (1, 1), 2: (2, 1), 3: (7, 1)}
    assert sums(sidecar, run, "verl/b") == {1: (5, 1), 2: (6, 1)}


def test_pushes_without_seq_never_count_twice(sidecar, run, load):
    text = (SAMPLES / "pushes.jsonl").read_text()
    assert [load(text), load(text), load(text + text)] == [2, 0, 2]
    assert sums(sidecar, run, "k3") == {1: (20, 12)}


@pytest.mark.parametrize("other", ["step,a\n1,-2\n", "step,a\n2,5\n", "step,b\n1,-1\n"])
def test_another_run_of_the_same_name_is_refused(sidecar, run, load, other):
    load("step,a\n1,-1\n")
    with pytest.raises(SetupError, match="a different run named"):
        load(other)
    assert (sums(sidecar, run, "a"), sums(sidecar, run, "b")) == ({1: (-1, 1)}, {})


def test_a_late_fault_stores_nothing(sidecar, run, load):
    with pytest.raises(SetupError, match="line 3002"):
        load("step,a\n" + "".join(f"{step},1\n" for step in range(3000)) + "3000,oops\n")
    assert sidecar.request("GET", "/v1/runs", fields={"run": run}).status == 404


def test_our_exports_round_trip(sidecar, run, load):
    for attempt, steps in enumerate([(1, 2, 3), (2,)]):
        for rank in range(2):
            stat = {"sum": 0.1 + rank + attempt, "count": 3 + rank, "m2": 0.7, "min": 0, "max": 2}
            stats = {"is_weight": stat, "bad": "NaN", "theirs": 0.3}
            fields = {"last": True, "slice": {"env": f"e{rank}"}, "stats": stats}
            records = [{"step": step, **fields} for step in steps]
            sidecar.push(
                run, *records, rank=rank, world_size=2, attempt=attempt, unpooled=["theirs"]
            )
    export = sidecar.request("GET", f"/v1/export?run={run}&format=jsonl").data.decode()
    assert [load(export), load(export, f"{run}-2"), load(export, f"{run}-2")] == [0, 8, 0]
    assert sidecar.get("/v1/runs", run=run)["runs"][0]["state"] == "running"
    load(sidecar.get("/v1/export", run=run), f"{run}-3")
    for metric in ("is_weight", "effective_sample_size", "bad", "theirs"):
        for query in ({}, {"by": "env"}, {"by": "rank"}, {"attempt": 0}):
            before, after = (
                sidecar.get("/v1/series", run=name, metric=metric, **query)
                for name in (run, f"{run}-2")
            )
            assert before == after
            assert before["series"]
        expected = [pytest.approx(point) for point in sidecar.points(run, metric)]
        assert sidecar.points(f"{run}-3", metric) == expected


def pushes_of(sidecar, run):
    return sidecar.request("GET", "/v1/export", fields={"run": run, "format": "jsonl"}).data


def import_into(sidecar, run, data, path):
    path.write_bytes(data)
    done = sidecar.command("import", path, "--run", run, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["runs"][0]["added"]


def test_a_compacted_run_round_trips_and_can_be_imported_again(new_sidecar, tmp_path):
    sidecar, path = new_sidecar("--keep-rank-steps", "5").start(), tmp_path / "file"

    def send(attempt, steps):
        for rank in range(2):
            records = [{"step": s, "last": True, "stats": {"a": s / 7 + rank}} for s in steps]
            sidecar.push("r", *records, rank=rank, world_size=2, attempt=attempt)

    def unranked(run):
        found = sidecar.get("/v1/series", run=run, metric="a", by="rank")["series"]
        return sum(len(each["points"]) for each in found if not each["labels"])

    send(1, range(40))
    assert import_into(sidecar, "early", pushes_of(sidecar, "r"), path) == 80
    send(2, range(40, 80))
    eventually(lambda: unranked("r") == 75)
    export = pushes_of(sidecar, "r")
    for copy in ("copy", "early"):
        assert import_into(sidecar, copy, export, path) > 0
        assert sidecar.points(copy, "a") == sidecar.points("r", "a")
        assert {point["state"] for point in sidecar.points(copy, "a")} == {"complete"}
        eventually(lambda copy=copy: unranked(copy) == 75)
        assert import_into(sidecar, copy, export, path) == 0


def test_a_run_that_went_on_in_another_sidecar_loses_no_record(new_sidecar, tmp_path):
    first, second = (new_sidecar(folder=tmp_path / name).start() for name in "ab")
    path = tmp_path / "file"
    # The second sidecar gives the new records the ids that the first gave the old ones.
    first.push("other", *[{"step": 0} for _ in range(15)])
    first.push("r", *[{"step": s, "last": True, "stats": {"a": s}} for s in range(10)])
    import_into(second, "r", pushes_of(first, "r"), path)
    second.push("r", *[{"step": s, "last": True, "stats": {"a": s}} for s in range(10, 20)])
    import_into(second, "copy", pushes_of(second, "r"), path)
    assert sums(second, "copy", "a") == {step: (step, 1) for step in range(20)}


@pytest.mark.parametrize(("closed", "state"), [(False, "open"), (True, "complete")])
def test_an_unfinished_step_is_not_imported_as_whole(sidecar, run, load, closed, state):
    sidecar.push(run, {"step": 1, "stats": {"a": 1}}, closed=closed)
    load(pushes_of(sidecar, run).decode(), f"{run}-2")
    assert [point["state"] for point in sidecar.points(f"{run}-2", "a")] == [state]


def test_a_large_run_goes_in_small_pushes_of_which_the_last_closes(tmp_path):
    path = tmp_path / "wide.csv"
    header = ",".join(f"m{index}" for index in range(200))
    path.write_text(f"step,{header}\n" + "".join(f"{s}{',1' * 200}\n" for s in range(200)))
    [run] = contents.read_runs(path)
    pushes = list(upload.batches(run, comparing.missing(run, [])))
    assert [push.closed for push in pushes] == [False, False, True]
    assert max(len(msgspec.json.encode(push)) for push in pushes) < 2**20
    assert [record.step for push in pushes for record in push.records] == list(range(200))


def test_a_busy_sidecar_is_waited_for(sidecar, run, load, monkeypatch):
    call, pauses = SidecarConnection.call, []

    def busy_twice(*arguments):
        reply = call(*arguments)
        if len(pauses) < 2:
            raise RefusedError(503, {"error": "busy"})
        return reply

    monkeypatch.setattr(SidecarConnection, "call", busy_twice)
    monkeypatch.setattr(upload, "sleep", pauses.append)
    load("step,a\n1,5\n")
    assert (pauses, sums(sidecar, run, "a")) == ([2, 4], {1: (5, 1)})


def test_a_backtest_reads_a_verl_log(tmp_path):
    path = tmp_path / "collapse.log"
    line = "step:{} - rollout_corr/rollout_rs_masked_fraction:np.float64(0.8)\n"
    path.write_text("".join(map(line.format, range(3))))
    done = CliRunner().invoke(app, ["backtest", str(path)])
    assert (done.exit_code, "Mask rate 80% at step 2" in done.stdout) == (1, True)
