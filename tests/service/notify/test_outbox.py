"""Couriers turned by hand, against recording servers."""

import logging
import time
from datetime import datetime

import pytest

from rlvitals.errors import SetupError
from rlvitals_service import settings
from rlvitals_service.alerts import storage
from rlvitals_service.notify import outbox, receivers
from tests.support.alertmanager import Alertmanager, Inbox
from tests.support.needs import eventually, free_port
from tests.support.outbox import notify


def courier_for(store, kind, url, **options):
    loaded = settings.load(
        receivers=[{"type": kind, "url": url, **options}], public_url="http://v/"
    )
    return outbox.Courier(store.database, *receivers.build(loaded.all_receivers, loaded.link_base))


def drain(store, courier):
    def turn():
        courier.turn()
        with store.database.read() as tx:
            return not outbox.pending(tx)

    eventually(turn)


def test_slack_gets_text_as_text_a_second_apart(store):
    with Inbox() as inbox:
        courier = courier_for(store, "slack", inbox.url)
        notify(store, courier, run="<!channel>\n*a*", message="`b` & _c_\n<d|e>")
        notify(store, courier, 2)
        drain(store, courier)
    body, run = inbox.bodies[0], "%3C%21channel%3E%0A%2Aa%2A"
    bold = {"bold": True}
    [block] = body["blocks"]
    assert block["type"] == "rich_text"
    assert block["elements"][0]["elements"] == [
        {"type": "text", "text": "Warning: mask on <!channel> *a* (trainer)", "style": bold},
        {"type": "text", "text": "\n`b` & _c_ <d|e>\n"},
        {"type": "link", "url": f"http://v/?run={run}&alert=1&incident=1", "text": "Open the run"},
    ]
    assert body["mrkdwn"] is False
    assert body["text"] == (
        "Warning: mask on &lt;!channel&gt; *a* (trainer)\n`b` &amp; _c_ &lt;d|e&gt;\n"
        f"http://v/?run={run}&amp;alert=1&amp;incident=1"
    )
    assert inbox.posts[1].at - inbox.posts[0].at >= 1


def test_a_refusal_blocks_nothing_and_a_retry_waits_as_asked(store):
    with Inbox((400, {}), (429, {"Retry-After": "2"})) as inbox:
        courier = courier_for(store, "webhook", inbox.url)
        for incident in (1, 2, 3):
            notify(store, courier, incident)
        drain(store, courier)
    assert [body["incident"] for body in inbox.bodies] == [1, 2, 2, 3]
    assert inbox.bodies[1] == inbox.bodies[2]
    assert inbox.posts[2].at - inbox.posts[1].at >= 2
    assert (courier.deliveries, courier.failures, courier.error) == (2, 2, None)


def test_no_redirect_or_proxy_is_used_and_urllib3_logs_no_secret(store, caplog, monkeypatch):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("no_proxy", "")
    with Inbox() as other, Inbox((307, {"Location": other.url, "not a name": "x"})) as inbox:
        courier = courier_for(store, "webhook", f"{inbox.url}/hush", headers={"X-Key": "hush"})
        notify(store, courier)
        courier.turn()
    assert (inbox.posts[0].headers["X-Key"], other.posts) == ("hush", [])
    assert "HTTP 307" in caplog.text
    assert "hush" not in caplog.text


def test_an_end_goes_only_where_the_beginning_went(store):
    with Inbox() as inbox:
        courier = courier_for(store, "webhook", inbox.url, min_severity="critical")
        notify(store, courier, 1)
        notify(store, courier, 2, severity="critical")
        notify(store, courier, 1, "resolved", severity="critical")
        notify(store, courier, 2, "resolved", severity="critical")
        drain(store, courier)
    assert [(b["incident"], b["state"]) for b in inbox.bodies] == [(2, "firing"), (2, "resolved")]


def test_alertmanager_holds_a_late_spike_and_repeats_its_end_for_a_while(store, monkeypatch):
    with Inbox() as inbox:
        courier = courier_for(store, "alertmanager", inbox.url, resend_seconds=1e-9)
        notify(store, courier, ago=5000)
        notify(store, courier, state="resolved", ago=4999, severity="critical")
        now = time.time()
        drain(store, courier)
        [began], [ended] = inbox.bodies
        assert began["labels"] == ended["labels"]
        assert datetime.fromisoformat(ended["endsAt"]).timestamp() >= now + 359
        for later, repeated in ((600, True), (800, True), (801, False)):
            monkeypatch.setattr(time, "time", lambda later=later: now + later)
            assert courier.receiver.resend(courier._incidents) == repeated


def test_a_real_alertmanager_passes_on_each_time_that_an_incident_is_told(store, tmp_path):
    def statuses():
        alerts = [alert for body in inbox.bodies for alert in body["alerts"]]
        return {(a["labels"]["severity"], a["labels"].get("sequence")): a["status"] for a in alerts}

    with Inbox() as inbox, Alertmanager(tmp_path, inbox.url) as alertmanager:
        courier = courier_for(store, "alertmanager", alertmanager.url, hold_seconds=0)
        told = [("warning", None), ("critical", "critical"), ("critical", "suspect")]
        expected = {}
        for sequence, (severity, reason) in enumerate(told):
            notify(store, courier, severity=severity, reason=reason, sequence=sequence)
            drain(store, courier)
            expected = dict.fromkeys(expected, "resolved")
            expected[severity, str(sequence) if sequence else None] = "firing"
            eventually(lambda expected=expected: statuses() == expected)
        notify(store, courier, state="resolved", sequence=3)
        drain(store, courier)
        eventually(lambda: statuses() == dict.fromkeys(expected, "resolved"))


def test_alertmanager_is_not_reminded_of_a_muted_alert_or_a_run_long_gone(store):
    for run, ago in (("r", 0), ("gone", 90_000)):
        store.now = time.time() - ago
        store.step(1, {"m": 1}, run=run)
    with Inbox() as inbox:
        courier = courier_for(store, "alertmanager", inbox.url, resend_seconds=1e-9)
        notify(store, courier, 1)
        notify(store, courier, 2, run="gone")
        muted = notify(store, courier, 3)
        drain(store, courier)
        muted.muted_until = time.time() + 600
        with store.database.write() as tx:
            storage.save(tx, muted)
        inbox.posts.clear()
        courier.turn()
    [post] = inbox.posts
    assert post.path == "/api/v2/alerts"
    assert [alert["labels"]["incident"] for alert in post.body] == ["1"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('slack_url = "hush"', "starting with http"),
        ('public_url = "http://me:hush@v"', "no query or password"),
        ('[[receivers]]\ntype = "slack"\nurll = "hush"', "Did you mean url?"),
        ('[[receivers]]\ntype = "slak"\nurl = "hush"', "'slack'"),
        ('[[receivers]]\ntype = "wandb"', "needs wandb_project"),
        ('[[receivers]]\ntype = "slack"\nurl = "http://v"\nheaders = {a = "hush\\nb"}', "one line"),
        ('slack_url = "http://hush"\n[[receivers]]\ntype = "slack"\nurl = "http://v"', "Two"),
    ],
)
def test_a_bad_receiver_stops_start_up_without_showing_a_secret(tmp_path, text, message):
    (tmp_path / "c.toml").write_text(text)
    with pytest.raises(SetupError) as error:
        settings.load(tmp_path / "c.toml")
    assert message in str(error.value)
    assert "hush" not in str(error.value)


@pytest.mark.parametrize(("rule", "named"), [("k3", "shift"), ("grad_norm", None)])
def test_receivers_get_the_cause_when_an_alert_on_the_sampler_leads(store, rule, named):
    bodies = {}
    for incident, kind in enumerate(("webhook", "alertmanager", "slack"), 1):
        with Inbox() as inbox:
            courier = courier_for(store, kind, inbox.url)
            notify(store, courier, incident, rule=rule, cause="shift")
            drain(store, courier)
        bodies[kind] = inbox.bodies[0]
    assert bodies["webhook"]["cause"] == named
    assert bodies["alertmanager"][0]["annotations"].get("cause") == named
    assert ("cause: shift" in bodies["slack"]["text"]) == bool(named)
