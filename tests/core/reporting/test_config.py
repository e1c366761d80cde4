"""A config's way from a reporter to the database, and out again."""

import json

from rlvitals import Reporter
from tests.core.reporting.stub import accept, each_once, log_steps, means, until_spooled
from tests.support.configs import recorded

SECRET = "s3cr3t-Va1ue"


def test_each_attempt_keeps_its_own_through_export_and_import(
    new_reporter, sidecar, run, tmp_path, monkeypatch
):
    monkeypatch.setenv("RLVITALS_TAGS", " sweep, ,a ")
    for attempt, lr in ((1, 0.1), (2, 0.2)):
        config = {"optim": {"lr": lr}}
        with new_reporter(sidecar.url, attempt=attempt, config=config, tags=["a"]) as reporter:
            config["optim"]["lr"] = "changed later"
            log_steps(reporter, [attempt, attempt + 1])
    new_reporter(sidecar.url, role="driver", attempt=2, config={"nodes": 4}).close()
    expected = [
        ("driver", 2, {"nodes": 4}, ["sweep", "a"]),
        ("trainer", 1, {"optim.lr": 0.1}, ["a", "sweep"]),
        ("trainer", 2, {"optim.lr": 0.2}, ["a", "sweep"]),
    ]
    assert recorded(sidecar, run) == expected

    file, copy = tmp_path / "run.jsonl", f"{run}-copy"
    file.write_bytes(sidecar.request("GET", f"/v1/export?format=jsonl&run={run}").data)
    assert sidecar.command("import", file, "--run", copy).returncode == 0
    assert recorded(sidecar, copy) == expected
    assert means(sidecar, copy) == each_once([1, 2, 3])


def test_a_spool_holds_no_secret_and_is_replayed_or_synced(
    new_reporter, abandon, nowhere, sidecar, run, spool
):
    config = {"lr": 0.1, "api_key": SECRET, "note": "the-push-token"}
    for name in (run, f"{run}-synced"):
        reporter = new_reporter(nowhere, name, attempt=1, token="the-push-token", config=config)
        log_steps(reporter, [0])
        until_spooled(reporter)
        abandon(reporter)
    on_disk = b"".join(path.read_bytes() for path in spool.rglob("*") if path.is_file())
    assert b'"lr"' in on_disk and SECRET.encode() not in on_disk and b"push-token" not in on_disk

    new_reporter(sidecar.url, attempt=2).close()
    expected = [("trainer", 1, {"api_key": "[redacted]", "lr": 0.1, "note": "[redacted]"}, [])]
    assert recorded(sidecar, run) == expected
    assert sidecar.command("sync", spool).returncode == 0
    assert recorded(sidecar, f"{run}-synced") == expected
    assert not list(spool.rglob("config"))


def test_a_refused_or_failing_config_costs_no_record(new_reporter, new_stub):
    for status in (413, 500):
        stub = new_stub(lambda push, s=status: (s, {}) if "config" in push else accept(push))
        reporter = new_reporter(stub.url, config={"lr": 1})
        log_steps(reporter, range(3))
        assert reporter.flush(60) and stub.steps == [0, 1, 2]
        assert [record["seq"] for record in stub.records] == list(range(len(stub.records)))


def test_an_oversized_config_is_cut_with_one_warning(new_reporter, sidecar, run, warned):
    with new_reporter(sidecar.url, config={f"k{i}": "x " * 99 for i in range(10**5)}) as reporter:
        log_steps(reporter, range(3))
        assert reporter.flush(60)
    assert len(warned()) == 1 and "the config was cut" in warned()[0]
    assert recorded(sidecar, run)[0][2]["(cut)"] and means(sidecar, run) == each_once(range(3))


def test_only_the_first_and_last_rank_send_it(new_reporter, stub):
    for rank in range(4):
        new_reporter(stub.url, rank=rank, world_size=4, config={"lr": 1}).close()
    assert [push["rank"] for push in stub.accepted if "config" in push] == [0, 3]


def test_a_notebook_s_rerun_leaves_the_earlier_config_alone(sidecar, run, spool):
    for lr in (0.1, 0.2):
        reporter = Reporter(run, sidecar.url, spool_dir=spool, config={"lr": lr, str(lr): 1})
        log_steps(reporter, range(2))
    reporter.close()
    found = [json.dumps(config) for _, _, config, _ in recorded(sidecar, run)]
    assert found == ['{"0.1": 1, "lr": 0.1}', '{"0.2": 1, "lr": 0.2}']
