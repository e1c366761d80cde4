"""The commands that read and manage runs, against a real sidecar."""

import csv
import gzip
import json
import subprocess
import sys

from tests.support.needs import free_port


def _spiky(sidecar, run):
    rates = [0.9 if step == 500 else 0.02 for step in range(1000)]
    records = [
        {"step": step, "last": True, "stats": {"rejection_fraction": rate, "lr": 1e-6}}
        for step, rate in enumerate(rates)
    ]
    sidecar.push(run, *records, {"step": 1000, "stats": {"rejection_fraction": 0.5}})


def test_runs_and_show_keep_a_name_as_text_and_a_spike_in_sight(sidecar, run):
    run = f"[red]{run}\x1b[2J"
    _spiky(sidecar, run)
    listed = json.loads(sidecar.command("runs", "--json").stdout)["runs"]
    assert [(each["state"], each["step"]) for each in listed if each["run"] == run] == [
        ("running", 1000)
    ]
    assert sidecar.alerts(run=run)
    shown = sidecar.command("show", run).stdout
    assert run[:17] in sidecar.command("runs").stdout
    assert (run[:17] in shown, "\x1b" in shown) == (True, False)
    [row] = [line.split() for line in shown.splitlines() if line.startswith("rejection_fraction")]
    assert (row[1:3], row[3].count("█"), row[4:]) == (["2%", "999"], 1, ["2%", "to", "90%"])
    assert "Mask rate 90% at step 500" in shown
    assert "It has lr, rejection_fraction" in sidecar.command("show", run, "-m", "k3").stderr


def test_show_keeps_the_newest_spike_in_a_narrow_column_and_marks_doubtful_values(sidecar, run):
    name = "a_name_that_leaves_little_room_for_bars"
    records = [
        {"step": step, "last": True, "stats": {name: 9 if step == 63 else 1}} for step in range(64)
    ]
    records[-1]["stats"] |= {"b": "NaN", "c": 1}
    sidecar.push(run, *records, unpooled=["c"])
    shown = sidecar.command("show", run).stdout
    assert ("▁█ " in shown, "…" in shown) == (True, False)
    assert "c (not pooled)" in shown
    assert "none (1 non-finite)" in shown


def test_alerts_refuses_a_mistyped_run_and_options_that_it_would_ignore(sidecar, run):
    assert "no run named" in sidecar.command("alerts", "--run", run).stderr
    done = sidecar.command("alerts", "--url", sidecar.url, "ack", 1)
    assert (done.returncode, "after `alerts ack`" in done.stderr) == (2, True)


def test_follow_prints_each_change_and_ends_with_the_run(sidecar, run):
    sidecar.step(run, 1, {"loss": 4})
    command = [sys.executable, "-m", "rlvitals_service", "show", run, "--follow", "--json"]
    with subprocess.Popen([*command, "--url", sidecar.url], stdout=subprocess.PIPE) as process:
        lines = [process.stdout.readline()]
        sidecar.step(run, 2, {"loss": 3}, closed=True)
        lines += process.stdout.readlines()
    assert process.returncode == 0
    latest = [json.loads(line)["metrics"][0]["latest"]["mean"] for line in lines]
    assert (latest[0], latest[-1]) == (4, 3)


def test_export_then_delete(sidecar, run, tmp_path):
    _spiky(sidecar, run)
    rows = list(
        csv.DictReader(
            sidecar.command("export", run, "--from", 500, "--to", 500).stdout.splitlines()
        )
    )
    assert [(row["metric"], float(row["mean"])) for row in rows] == [
        ("lr", 1e-6),
        ("rejection_fraction", 0.9),
    ]
    target = tmp_path / "run.jsonl"
    sidecar.command("export", run, "-o", target)
    assert sidecar.command("delete", run).returncode == 1  # Nobody answered its question.
    assert sidecar.command("delete", run, "--yes").returncode == 0
    assert "no run named" in sidecar.command("export", run, "-o", target).stderr
    assert len(target.read_text().splitlines()) == 1001


def test_an_export_goes_where_and_how_its_name_says(sidecar, run, tmp_path):
    sidecar.step(run, 1, {"a": 5})
    link, target = tmp_path / "link.json.gz", tmp_path / "target"
    link.symlink_to(target)
    assert sidecar.command("export", run, "-o", link).returncode == 0
    assert link.is_symlink()
    assert json.loads(gzip.decompress(target.read_bytes()))["records"][0]["stats"]["a"]["sum"] == 5
    assert sidecar.command("export", run, "-o", "/dev/stdout").stdout.startswith("run,role,")
    assert "Is a directory" in sidecar.command("export", run, "-o", ".").stderr


def test_doctor_passes_a_healthy_setup_and_stores_nothing(new_sidecar, tmp_path):
    sidecar = new_sidecar().start()
    done = sidecar.command("doctor", "--json", "--spool-dir", tmp_path / "spool")
    found = {check["check"]: check["status"] for check in json.loads(done.stdout)["checks"]}
    assert (done.returncode, list(found)) == (0, ["connection", "token", "database", "spool"])
    assert sidecar.get("/v1/runs") == {"runs": []}


def test_doctor_says_what_to_do(sidecar, tmp_path):
    nowhere = f"http://127.0.0.1:{free_port()}"
    log = "import sys, rlvitals as rv; a = sys.argv\n"
    log += "rv.Reporter('r', a[1], spool_dir=a[2]).end_step(1)"
    subprocess.run([sys.executable, "-c", log, nowhere, tmp_path], check=True, capture_output=True)
    done = sidecar.command("doctor", "--url", nowhere, "--spool-dir", tmp_path)
    assert done.returncode == 1
    assert "rlvitals serve" in done.stdout
    assert "undelivered records" in done.stdout
    (tmp_path / "file").touch()
    assert (
        "RLVITALS_SPOOL_DIR" in sidecar.command("doctor", "--spool-dir", tmp_path / "file/x").stdout
    )


def test_runs_and_show_quote_an_exception_and_a_name_as_plain_text(sidecar, run):
    sidecar.step(run, 0, {"a\x1b[2Jb": 1}, started=1)
    sidecar.push(run, started=1, error="KeyError: [red]x\x1b[2J")
    for words in (["runs"], ["show", run, "--follow"]):
        shown = sidecar.command(*words).stdout
        assert ("raised KeyError: [red]x [2J" in shown, "\x1b" in shown) == (True, False)
    assert "It has a [2Jb." in sidecar.command("show", run, "-m", "typo").stderr
