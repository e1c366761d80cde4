import json

from tests.support.needs import eventually
from tests.support.prometheus import samples


def test_a_mask_rate_spike_shows_in_the_api_the_log_and_prometheus(sidecar, run):
    for step, rejected in enumerate([20, 22, 18, 25, 19] * 6 + [310]):
        sidecar.step(run, step, {"rejection_fraction": {"sum": rejected, "count": 1000}})
    [alert] = eventually(lambda: sidecar.get("/v1/alerts", run=run)["alerts"])
    assert (alert["metric"], alert["step"], alert["value"]) == ("rejection_fraction", 30, 0.31)
    assert (alert["state"], alert["severity"] != "info") == ("firing", True)
    eventually(lambda: alert["message"] in sidecar.log)
    lines = sidecar.get("/metrics").splitlines()
    [line] = [each for each in lines if each.startswith("rlvitals_alert_firing") and run in each]
    assert line.endswith(" 1.0")


def test_silence_alerts_only_on_a_sender_of_heartbeats_that_did_not_close(new_sidecar):
    sidecar = new_sidecar("--step-timeout", 1).start()
    for run in ("closed", "plain", "killed"):
        sidecar.step(run, 7, {"a": 1}, closed=run == "closed")
        if run != "plain":  # Last, so that no pause before the step can count as silence.
            sidecar.push(run)
    [alert] = eventually(lambda: sidecar.get("/v1/alerts")["alerts"])
    assert (alert["run"], alert["rule"], alert["step"]) == ("killed", "silent", 7)
    sidecar.push("killed", closed=True)
    eventually(lambda: sidecar.get("/v1/alerts")["alerts"][0]["state"] == "resolved")


def test_a_backtest_tries_a_changed_config_and_stores_nothing(sidecar, run, tmp_path):
    for step in range(5):
        sidecar.step(run, step, {"loss": step, "grad_norm": 1})  # A rule must watch something.
    config = tmp_path / "stricter.toml"
    config.write_text('[alerts.rules.high]\nmetric = "loss"\nabove = 2.5\n')
    assert sidecar.command("backtest", run).returncode == 0
    done = sidecar.command("backtest", run, "--config", config, "--json")
    [result] = json.loads(done.stdout)["runs"]
    assert (done.returncode, [alert["step"] for alert in result["alerts"]]) == (1, [3])
    assert sidecar.alerts(run=run) == []
    assert sidecar.command("backtest", "no-such-run").returncode == 2


def test_a_backtest_reads_a_file_of_pushes(sidecar, tmp_path):
    push = '{"run": "r", "records": [{"step": %d, "stats": {"rejection_fraction": 0.8}}]}\r\n'
    path = tmp_path / "pushes.jsonl"
    path.write_text("".join(push % step for step in range(3)) + push[:30], encoding="utf-8-sig")
    done = sidecar.command("backtest", path)
    assert (done.returncode, "Mask rate 80% at step 2" in done.stdout) == (1, True)
    assert "line 4 is cut off" in done.stderr
    path.write_text(push % 0 + push % -1)
    assert "line 2: records[0].step" in sidecar.command("backtest", path).stderr


def test_the_command_acknowledges_and_mutes(sidecar, run):
    sidecar.step(run, 1, {"loss": "NaN"})
    [alert] = sidecar.alerts(run=run)
    for action in ("ack", "mute"):
        assert sidecar.command("alerts", action, alert["id"]).returncode == 0
    assert "firing, acknowledged, muted" in sidecar.command("alerts", "--run", run).stdout


def test_the_counter_does_not_go_back_when_an_alert_turns_critical(sidecar, run):
    for step, rate in enumerate([0.02] * 10 + [0.2, 0.9]):
        sidecar.step(run, step, {"rejection_fraction": rate})
    [alert] = sidecar.alerts(run=run)
    assert alert["message"].startswith("Mask rate 90% at step 11")
    who = {"run": run, "role": "trainer", "rule": "mask_rate", "metric": "rejection_fraction"}
    found = samples(sidecar.get("/metrics"), severity="warning", **who)
    assert found == {"rlvitals_alerts_total": 1, "rlvitals_alert_firing": 0}
