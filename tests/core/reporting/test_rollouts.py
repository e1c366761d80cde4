import base64
import json
import re
import sqlite3
import time
import weakref
import zlib
from collections import Counter
from contextlib import closing, suppress

import msgspec
import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from rlvitals import Rollouts
from rlvitals.reporting import rollout_pipeline, rollout_spool, rollout_uploader
from rlvitals.rollouts import packing
from rlvitals.rollouts.batch import nbytes
from rlvitals_service.cli import app
from rlvitals_service.store.database import SQLITE_FILE
from tests.core.reporting.stub import accept, each_once, means, trainer
from tests.support.needs import eventually
from tests.support.patience import ROLLOUTS, stretch

SECRET_TOKEN = 1_234_567_891


@pytest.fixture(autouse=True)
def _patient_with_rollouts(monkeypatch):
    stretch(monkeypatch, ROLLOUTS)


def answering(rollouts=None):
    def answer(body):
        if "responses" not in body:
            return accept(body)
        taken = 200, {"accepted": len(body["responses"]), "duplicates": 0}
        return rollouts(body) if rollouts else taken

    return answer


@pytest.fixture
def stub(new_stub):
    return new_stub(answering())


def uploads(stub):
    bodies = [each.body for each in stub.requests if each.path == "/v1/rollouts"]
    return [msgspec.json.decode(body, type=packing.RolloutUpload) for body in bodies]


def responses(stub):
    return [packing.unpack(each) for upload in uploads(stub) for each in upload.responses]


def stat(stub, name):
    records = [record for push in stub.accepted for record in push.get("records", [])]
    return [record["stats"][name] for record in records if name in record.get("stats", {})]


def batch(sequences=8, length=48, **options):
    logp = np.full((sequences, length), -1.0)
    return Rollouts(logp, logp - 0.5, np.ones_like(logp), **options)


def secret_batch():
    tokens = np.full((2, 48), SECRET_TOKEN)
    prompts = ["planted prompt", [SECRET_TOKEN, 7]]
    return batch(2, tokens=tokens, prompts=prompts, groups=prompts, rewards=[0, 1])


def planted(data):
    """The secrets in `data`, also inside base64."""
    for text in re.findall(rb'"([A-Za-z0-9+/]{8,}={0,2})"', data):
        data += base64.b64decode(text + b"==") if len(text) % 4 == 0 else b""
    secrets = b"planted prompt", b"planted word", b"%d" % SECRET_TOKEN
    return [each for each in (*secrets, np.int32(SECRET_TOKEN).tobytes()) if each in data]


@pytest.mark.parametrize(
    ("variable", "text", "opted_in"),
    [("", None, False), ("1", False, False), ("1", None, True), ("", True, True)],
)
def test_text_leaves_only_with_the_opt_in(
    new_reporter, stub, spool, monkeypatch, variable, text, opted_in
):
    monkeypatch.setenv("RLVITALS_TEXT", variable)
    monkeypatch.setenv("RLVITALS_OFFLINE", "1")
    with new_reporter(None, text=text, decode=lambda ids: ["planted word"] * len(ids)) as reporter:
        reporter.log(0, secret_batch())
    spooled = b"".join(path.read_bytes() for path in spool.rglob("*") if path.is_file())
    result = CliRunner().invoke(app, ["sync", str(spool), "--url", stub.url, "--json"])

    assert json.loads(result.stdout)["runs"][0]["rollouts"] == 2
    assert not rollout_spool.find(spool)
    assert [each.group for each in responses(stub)] == [0, 1]
    assert responses(stub)[0].repeated.sum() == 47
    for data in spooled, b"".join(each.body for each in stub.requests):
        assert len(planted(data)) == (3 if opted_in else 0)


def stored(sidecar):
    """Every value in the sidecar's database, decompressed."""
    with closing(sqlite3.connect(sidecar.data_dir / SQLITE_FILE)) as database:
        tables = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        rows = [row for (name,) in tables for row in database.execute(f'SELECT * FROM "{name}"')]
    values = [each if isinstance(each, bytes) else str(each).encode() for r in rows for each in r]
    for value in values.copy():
        with suppress(zlib.error):
            values.append(zlib.decompress(value))
    return b" ".join(values)


def test_text_reaches_a_real_database_only_with_the_opt_in(new_reporter, new_sidecar, run):
    sidecar = new_sidecar().start()
    for step, (text, secrets) in enumerate([(None, 0), (True, 3)]):
        with new_reporter(
            sidecar.url, text=text, decode=lambda ids: ["planted word"] * len(ids)
        ) as reporter:
            reporter.log(step, secret_batch())
            reporter.end_step(step)
        assert sidecar.get("/v1/rollouts", run=run)["total"] == 2 * (step + 1)
        assert len(planted(stored(sidecar))) == secrets


def test_a_flood_into_a_real_sidecar_costs_no_statistic(
    new_reporter, sidecar, run, monkeypatch, warned
):
    monkeypatch.setattr(rollout_pipeline, "MAX_QUEUE_BYTES", 2**20)
    flood = batch(8, 2000, tokens=np.full((8, 2000), 5))
    with new_reporter(sidecar.url) as reporter:
        for step in range(20):
            for _ in range(500):
                reporter.log(step, flood)
            reporter.log(step, {"a": step})
            reporter.end_step(step)
        assert reporter.flush(None)
    assert means(sidecar, run) == each_once(range(20))
    assert {point["state"] for point in sidecar.points(run, "a")} == {"complete"}
    assert sidecar.get("/v1/rollouts", run=run, limit=0)["total"]
    assert ["rollouts are coming faster" in each for each in warned()] == [True]


def test_repetition_fraction_pools_the_ranks_responses(new_reporter, sidecar, run):
    fresh, loop = list(range(100, 160)), [1, 2, 3] * 20
    counted, ignored = [1] * 60, [0] * 60
    responses_by_rank = [
        [(fresh + loop, counted * 2, "a")],
        [
            (loop + fresh, counted * 2, "a"),  # It has left its loop.
            (fresh + loop + [9], counted + ignored + [1], "a"),  # The loop is a tool's output.
            (fresh + [0] * 60, counted + ignored, "b"),  # Padding.
            (loop + fresh, counted + ignored, "b"),  # It loops until its mask ends.
            (loop, ignored, "b"),  # No response.
        ],
    ]
    for rank, rows in enumerate(responses_by_rank):
        tokens, mask, tasks = zip(*rows, strict=True)
        with new_reporter(sidecar.url, rank=rank, world_size=2) as reporter:
            reporter.log(0, Rollouts(mask, None, mask, tokens=tokens, labels={"task": tasks}))
            reporter.end_step(0)
    assert means(sidecar, run, "repetition_fraction") == [(0, 2 / 5, 5)]
    series = sidecar.get("/v1/series", run=run, metric="repetition_fraction", by="task")["series"]
    by_task = {each["labels"]["task"]: each["points"][0]["mean"] for each in series}
    assert by_task == pytest.approx({"a": 1 / 3, "b": 1 / 2})


@pytest.mark.parametrize("name", ["prompts", "groups"])
@pytest.mark.parametrize("layout", [np.array, list, lambda rows: [row.tolist() for row in rows]])
def test_long_prompts_count_towards_the_queue_s_limit(name, layout):
    prompts = np.zeros((8, 10_000), np.int64)
    assert nbytes(batch(8, 1, **{name: layout(prompts)})) >= prompts.nbytes


def test_a_batch_that_cannot_be_read_costs_no_statistic(new_reporter, sidecar, run, warned):
    """Offsets on a device are only checked on the reporter's thread, as a meta tensor's are."""
    ones = torch.ones(8, device="meta")
    with new_reporter(sidecar.url) as reporter:
        reporter.log(0, Rollouts(ones, ones, ones, tokens=ones))
        reporter.log(0, {"a": 0})
        reporter.end_step(0)
        assert reporter.flush(None)
    assert [(p["state"], p["count"]) for p in sidecar.points(run, "a")] == [("complete", 1)]
    assert ["dropped rollouts" in each for each in warned()] == [True]


def test_a_reporter_without_the_opt_in_sends_no_text_beside_one_with_it(new_reporter, stub):
    new_reporter(stub.url, text=True)
    private = new_reporter(stub.url)
    private.log(0, secret_batch())
    assert private.flush(None)
    assert len(responses(stub)) == 2
    assert not planted(b"".join(each.body for each in stub.requests))


def test_a_step_of_many_micro_batches_sends_one_sample_and_counts_every_loop(new_reporter, stub):
    reporter = new_reporter(stub.url)
    tokens = np.arange(8 * 48).reshape(8, 48)
    tokens[0] = 5
    for _ in range(25):
        labels = {"task": ["a"] + 7 * ["b"]}
        reporter.log(3, batch(tokens=tokens, labels=labels), slice={"env": "math"})
    reporter.end_step(3)
    assert reporter.flush(None)

    (upload,) = uploads(stub)
    assert (upload.step, upload.logged) == (3, 200)
    assert upload.started == stub.accepted[0]["started"]
    assert upload.sent_at
    assert 28 <= len(upload.responses) <= 32
    assert {each.labels["env"] for each in upload.responses} == {"math"}
    parts = stat(stub, "repetition_fraction")
    assert (sum(p["sum"] for p in parts), sum(p["count"] for p in parts)) == (25, 200)
    assert sum(p["by"]["task"]["a"]["sum"] for p in parts) == 25


def test_batches_that_are_searched_together_keep_their_own_loops(new_reporter, stub, warned):
    reporter, unreadable = new_reporter(stub.url), torch.ones(2, 48, device="meta")
    for step, looping in enumerate([[0], [], [1, 2], None, [3]]):
        tokens = np.arange((step + 1) * 48).reshape(-1, 48)
        tokens[looping or []] = 5
        logged = batch(2, tokens=unreadable) if looping is None else batch(step + 1, tokens=tokens)
        reporter.log(0, logged, {"batch": step})
    reporter.end_step(0)
    assert reporter.flush(None)
    loops = [(each.labels["batch"], each.index) for each in responses(stub) if each.loops]
    assert loops == [("0", 0), ("2", 1 + 2 + 1), ("2", 1 + 2 + 2), ("4", 1 + 2 + 3 + 3)]
    assert len(stat(stub, "repetition_fraction")) == 4
    assert ["dropped rollouts" in each for each in warned()] == [True]


@pytest.mark.parametrize("odd", [[5, None], ["Be brief.", {"role": "user", "content": "Hi"}]])
def test_an_odd_prompt_does_not_cost_a_step_its_sample(new_reporter, stub, warned, odd):
    reporter = new_reporter(stub.url)
    reporter.log(0, batch(2))
    reporter.log(0, batch(2, prompts=["plain", odd]))
    assert reporter.flush(None)
    assert ([each.index for each in responses(stub)], warned()) == ([0, 1, 2, 3], [])


def test_large_batches_are_let_go_before_their_step_ends(new_reporter, stub, monkeypatch):
    monkeypatch.setattr(rollout_pipeline, "MAX_QUEUE_BYTES", 2**20)
    reporter = new_reporter(stub.url)
    for _ in range(20):  # Together they are twice the limit.
        logged = batch(8, 1000)
        reporter.log(0, logged)
        alive = weakref.ref(logged)
        del logged
        assert eventually(lambda alive=alive: alive() is None)
    assert reporter.flush(None)
    assert [(each.logged, len(each.responses) > 16) for each in uploads(stub)] == [(160, True)]


def test_rollouts_do_not_split_a_step_into_records(new_reporter, stub):
    reporter = new_reporter(stub.url)
    for _ in range(3):
        reporter.log(0, {"a": 1.0})
        reporter.log(0, batch())
        time.sleep(0.02)  # Time for a spooler that was woken to write a record.
    reporter.end_step(0)
    assert reporter.flush(None)
    assert [each["count"] for each in stat(stub, "a")] == [3]


def test_flushing_within_a_step_does_not_renew_its_budget(new_reporter, stub):
    reporter = new_reporter(stub.url)
    for _ in range(5):
        reporter.log(0, batch(12))
        reporter.flush(None)
    assert len(responses(stub)) == 32


def test_rollouts_after_a_rollback_belong_to_the_new_sender(new_reporter, stub):
    with new_reporter(stub.url) as reporter:
        for step in 0, 1, 2, 3, 1, 2, 3:
            reporter.log(step, {"a": 1.0})
            reporter.log(step, batch(1))
            reporter.end_step(step)
    assert [each.rollbacks for each in uploads(stub) if each.step == 3] == [0, 1]


@pytest.mark.parametrize("trouble", ["old sidecar", "refused", "busy", "hung", "flood", "disk"])
def test_trouble_with_rollouts_costs_no_statistic(
    new_reporter, new_stub, monkeypatch, warned, spool, trouble
):
    answers = {
        "old sidecar": lambda body: (404, {"error": "Not Found", "field": None}),
        "refused": lambda body: (413, {"error": "Too large.", "field": None}),
        "busy": lambda body: (503, {}, {"Retry-After": 300}),
        "hung": lambda body: stub.hang(body),
    }
    stub = new_stub(answering(answers.get(trouble)))
    if trouble == "hung":
        monkeypatch.setattr(rollout_uploader, "PATIENCE_SECONDS", 0.1)
    elif trouble == "flood":
        monkeypatch.setattr(rollout_pipeline, "MAX_QUEUE_BYTES", -1)
    elif trouble == "disk":
        monkeypatch.setattr(rollout_spool, "RESERVED_DISK_BYTES", 2**62)
    began = time.monotonic()
    with new_reporter(stub.url) as reporter:
        for step in range(5):
            reporter.log(step, batch())
            reporter.log(step, {"a": float(step)})
            reporter.end_step(step)
        assert reporter.flush(None)

    assert time.monotonic() - began < rollout_pipeline.LONGEST_WAIT_SECONDS
    assert stat(stub, "a") == [0, 1, 2, 3, 4]
    numbers = [record["seq"] for push in stub.accepted for record in push.get("records", [])]
    assert numbers == list(range(len(numbers)))
    assert len(warned()) == (trouble not in ("busy", "hung"))
    assert len(rollout_spool.find(spool)) == (5 if trouble in ("busy", "hung") else 0)
    if trouble == "disk":
        assert len(responses(stub)) == 40


def test_a_full_spool_keeps_the_first_and_latest_for_the_next_launch(
    new_reporter, stub, monkeypatch
):
    monkeypatch.setattr(rollout_spool, "MAX_FILES", 10)
    with monkeypatch.context() as patch:
        patch.setenv("RLVITALS_OFFLINE", "1")
        with new_reporter(None) as reporter:
            for step in range(30):
                reporter.log(step, batch(1))
    monkeypatch.setattr(rollout_spool, "MAX_FILES", 11)
    with new_reporter(stub.url) as reporter:
        reporter.log(30, batch(1))
    assert [each.step for each in uploads(stub)] == [*range(8), 28, 29, 30]
    assert Counter(each.sent_at is None for each in uploads(stub)) == {True: 10, False: 1}


def test_long_responses_are_split_and_cut_to_fit(new_reporter, stub):
    with new_reporter(stub.url) as reporter:
        reporter.log(0, batch(2, packing.MAX_RESPONSE_TOKENS + 5))
    assert len(uploads(stub)) == 2
    assert [each.omitted_tokens for each in responses(stub)] == [5, 5]


def test_a_decoder_that_fails_costs_only_the_text(new_reporter, stub, warned):
    with new_reporter(stub.url, text=True, decode=lambda ids: ["one"]) as reporter:
        reporter.log(0, secret_batch())
    assert [each.pieces for each in responses(stub)] == [None, None]
    assert "gave 1 pieces for 48 ids" in warned()[0]


def test_the_threads_import_nothing_and_torch_is_not_needed(stub, run, spool):
    code = """
        import threading
        sys.modules["torch"] = None
        def note(event, arguments):
            if event == "import" and threading.current_thread() is not threading.main_thread():
                print(arguments[0])
        sys.addaudithook(note)
        reporter = make(text=True, decode=lambda ids: [str(each) for each in ids])
        import rlvitals.reporting.rollout_pipeline as path
        path.LONGEST_WAIT_SECONDS = 60
        x, tokens = [[-1.0] * 50] * 2, [[3] * 50] * 2
        reporter.log(0, rlvitals.Rollouts(
            x, x, tokens, tokens=tokens, prompts=tokens, groups=tokens, rewards=[1, 0], lag=1
        ))
    """
    result = trainer(code, stub.url, run, spool)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
    assert len(responses(stub)) == 2
