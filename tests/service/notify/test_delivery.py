"""Delivery from a real sidecar process."""

import os
import subprocess
import sys

from tests.support.alertmanager import Alertmanager, Inbox
from tests.support.needs import PATIENCE, eventually, free_port
from tests.support.patience import WANDB
from tests.support.prometheus import lint, samples
from tests.support.wandb import read_runs

PENDING = "rlvitals_sidecar_outbox_pending"
DELIVERIES = "rlvitals_sidecar_deliveries_total"
FAILURES = "rlvitals_sidecar_delivery_failures_total"


def spike(sidecar, run="r"):
    """A mask rate of 31% at step 30 alone."""
    rates = [20, 22, 18, 25, 19] * 6 + [310] + [20, 22, 18, 25, 19] * 4
    stats = [{"rejection_fraction": {"sum": rate, "count": 1000}} for rate in rates]
    sidecar.push(run, *({"step": n, "last": True, "stats": s} for n, s in enumerate(stats)))


def counts(sidecar, receiver):
    return samples(sidecar.get("/metrics"), receiver=receiver)


def alerts_test(*flags):
    command = [sys.executable, "-m", "rlvitals_service", "alerts", "test", *map(str, flags)]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)


def test_a_real_alertmanager_passes_on_a_one_step_spike(new_sidecar, tmp_path):
    with Inbox() as inbox, Inbox() as hung, Alertmanager(tmp_path, inbox.url) as alertmanager:
        hung.answering.clear()
        config = tmp_path / "rlvitals.toml"
        config.write_text(
            f'[[receivers]]\ntype = "webhook"\nurl = "{hung.url}"\n'
            f'[[receivers]]\ntype = "alertmanager"\nurl = "{alertmanager.url}"\n'
            "hold_seconds = 15\nresend_seconds = 0.5\n"
        )
        sidecar = new_sidecar("--config", config).start()
        spike(sidecar, "a b/é")
        eventually(lambda: len(inbox.posts) >= 2)
        assert counts(sidecar, "webhook")[PENDING] == 2
    assert [body["status"] for body in inbox.bodies] == ["firing", "resolved"]
    [began], [ended] = (body["alerts"] for body in inbox.bodies)
    [alert] = sidecar.alerts()
    assert began["fingerprint"] == ended["fingerprint"]
    assert (began["labels"]["run"], began["labels"]["metric"]) == ("a b/é", "rejection_fraction")
    assert (began["annotations"]["step"], began["annotations"]["value"]) == ("30", "0.31")
    story = f"{sidecar.url}/?run=a%20b%2F%C3%A9&alert={alert['id']}&incident=1"
    assert began["generatorURL"] == story


def test_a_receiver_that_was_down_gets_its_alert_after_a_restart(new_sidecar):
    port = free_port()
    url = f"http://me:hush-1@127.0.0.1:{port}/hush-2?key=hush-3"
    sidecar = new_sidecar(env=os.environ | {"RLVITALS_WEBHOOK_URL": url}).start()
    assert counts(sidecar, "webhook") == {PENDING: 0, DELIVERIES: 0, FAILURES: 0}
    spike(sidecar)
    eventually(lambda: (now := counts(sidecar, "webhook"))[FAILURES] and now[PENDING] == 2)
    health, metrics = sidecar.get("/healthz"), sidecar.get("/metrics")
    assert health["status"] == "degraded"
    assert "ConnectionRefusedError" in health["checks"]["receiver:webhook"]
    assert not lint(metrics)
    tried = alerts_test("--url", sidecar.url)
    assert (tried.returncode, tried.stdout.split(" (")[0]) == (1, "webhook: can't be reached")
    sidecar.kill()

    with Inbox(port=port) as inbox:
        sidecar.start()
        eventually(lambda: counts(sidecar, "webhook") == {PENDING: 0, DELIVERIES: 2, FAILURES: 0})
    began, ended = inbox.bodies
    assert (began["state"], ended["state"]) == ("firing", "resolved")
    assert began["incident"] == ended["incident"]
    assert began["id"] != ended["id"]
    assert inbox.posts[0].path == "/hush-2?key=hush-3"
    assert inbox.posts[0].headers["Authorization"] == "Basic bWU6aHVzaC0x"
    assert sidecar.get("/healthz")["status"] == "ok"
    assert "hush" not in f"{sidecar.log} {health} {metrics} {tried.stdout} {tried.stderr}"
    assert not any(b"hush" in path.read_bytes() for path in sidecar.data_dir.iterdir())


def test_the_exported_wandb_run_records_the_alert(new_sidecar):
    sidecar = new_sidecar("--wandb-project", "p", constants=WANDB).start()
    spike(sidecar, "r" * 80)
    eventually(lambda: counts(sidecar, "wandb")[DELIVERIES] == 2)
    sidecar.stop()
    [run] = read_runs(sidecar.data_dir)
    began, ended = run.of_type("alert")
    assert len(run.rows) == 51
    assert began["title"] != ended["title"]
    assert max(len(began["title"]), len(ended["title"])) < 64
    assert (began["level"] in ("WARN", "ERROR"), ended["level"]) == (True, "INFO")
    assert f"{sidecar.url}/?run={'r' * 80}&alert=" in began["text"]


def test_a_sample_goes_to_a_files_receivers_with_no_sidecar(tmp_path):
    config = tmp_path / "rlvitals.toml"
    with Inbox() as inbox:
        config.write_text(f'slack_url = "{inbox.url}"\nwandb_project = "p"\n')
        config.write_text(f'{config.read_text()}data_dir = "{tmp_path}"\n')
        tried = alerts_test("--config", config)
    assert (tried.returncode, tried.stdout) == (0, "slack: ok\nwandb: ok\n"), tried.stderr
    assert "sample" in inbox.bodies[0]["text"]
    assert "sample" in read_runs(tmp_path)[0].of_type("alert")[0]["text"]
