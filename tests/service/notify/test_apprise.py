"""Apprise's services as mocks of their documented replies, and a real SMTP server."""

import email
import email.policy
import json
import logging
import math
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
import requests
from aiosmtpd.controller import Controller
from typer.testing import CliRunner

from rlvitals.errors import SetupError
from rlvitals_service.alerts.model import Alert, Notification
from rlvitals_service.cli import app
from rlvitals_service.notify.receiver import DeliveryError, ReceiverContext
from rlvitals_service.notify.receivers.apprise import AppriseConfig
from tests.support.needs import free_port

FEISHU = "feishu://hush-1234"
DISCORD = f"discord://{'1' * 18}/hush{'a' * 60}"
TEAMS = "workflows://teams.invalid:443/flow1/hush-signature"
FEISHU_OK = 200, {"code": 0, "data": {}, "msg": "success"}
ACCEPTED = {FEISHU: FEISHU_OK, DISCORD: (204, None), TEAMS: (202, None)}
HOSTILE = '*a*_b_ @everyone <at user_id="all">x</at> <at>y</at> <@1> [c](d) é'


@pytest.fixture
def service(monkeypatch):
    """A loopback server that answers with `reply`, and gets all that `requests` would send."""
    seen = SimpleNamespace(reply=None, hosts=[], bodies=[])

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            seen.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            status, body = seen.reply
            self.send_response(status)
            self.end_headers()
            self.wfile.write(b"" if body is None else json.dumps(body).encode())

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    seen.url = f"http://127.0.0.1:{server.server_port}"
    request = requests.Session.request

    def to_loopback(session, method, url, **options):
        session.trust_env = False
        seen.hosts.append(urlsplit(url).hostname)
        return request(session, method, seen.url + urlsplit(url).path, **options)

    monkeypatch.setattr(requests.Session, "request", to_loopback)
    monkeypatch.setattr("apprise.url.URLBase.throttle", lambda *_, **__: None)
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    yield seen
    server.shutdown()
    server.server_close()


@pytest.fixture(autouse=True)
def no_secret_is_logged(caplog):
    caplog.set_level(logging.DEBUG)
    caplog.set_level(logging.ERROR, "mail.log")  # The SMTP server's own.
    caplog.handler.setLevel(logging.DEBUG)
    yield
    # Some versions of pytest also listen to loggers that don't propagate.
    records = [each for each in caplog.get_records("call") if each.name != "apprise"]
    assert not [each for each in records if "hush" in each.getMessage()]
    assert not logging.getLogger("apprise").propagate


def receiver(url):
    return AppriseConfig(url=url).build(ReceiverContext("http://sidecar"))


def notification(run="r", message="Mask rate 31%."):
    about = {"role": "trainer", "rule": "mask", "metric": "m", "severity": "critical"}
    about |= {"attempt": 0, "step": 3, "first_step": 3, "value": 1.0, "baseline": 0.0}
    alert = Alert(id=7, incident=7, run=run, message=message, fired_at=1.0, **about)
    return Notification(7, run, "firing", "critical", 1.0, [alert])


def text_of(body):
    if "attachments" in body:
        return "\n".join(block["text"] for block in body["attachments"][0]["content"]["body"])
    return body["content"]["text"] if "msg_type" in body else body["content"]


@pytest.mark.parametrize(
    ("url", "host"),
    [(FEISHU, "open.feishu.cn"), (DISCORD, "discord.com"), (TEAMS, "teams.invalid")],
)
def test_each_notification_is_one_message_with_its_link(service, url, host):
    service.reply = ACCEPTED[url]
    chat = receiver(url)
    chat.send(notification())
    chat.send(notification(message="* " * 5000))
    assert service.hosts == [host, host]
    short, long = map(text_of, service.bodies)
    assert "Critical: mask on r (trainer)" in short and "Mask rate 31%." in short
    assert "http://sidecar/?run=r&alert=7" in short and "http://sidecar/?run=r&alert=7" in long
    assert url != DISCORD or len(long) <= 2000


@pytest.mark.parametrize("url", ACCEPTED)
def test_a_name_is_neither_markup_nor_a_mention(service, url):
    service.reply = ACCEPTED[url]
    receiver(url).send(notification(HOSTILE, HOSTILE))
    text = text_of(service.bodies[0])
    assert not any(active in text for active in ("@everyone", "<at", "<@", "[c](d)"))
    assert url == FEISHU or text.count(r"\*a\*\_b\_") == 2
    assert text.replace("\u200b", "").replace("\\", "").count(HOSTILE) == 2


@pytest.mark.parametrize(
    ("url", "reply", "problem", "retried_for"),
    [
        (FEISHU, (200, {"code": 19024, "msg": "Key Words Not Found"}), "code 19024", 3600),
        (FEISHU, (200, {"code": 19001, "msg": "token invalid: hush-1234"}), "code 19001", 3600),
        (FEISHU, (503, None), "HTTP 503", math.inf),
        (DISCORD, (404, {"code": 10015, "message": "Unknown Webhook"}), "HTTP 404", 3600),
        (DISCORD, (429, {"retry_after": 0.1, "global": False}), "HTTP 429", math.inf),
        (DISCORD, (400, {"code": 50035, "message": "Invalid Form Body"}), "HTTP 400", 0),
        (TEAMS, (401, {"error": {"code": "AuthorizationFailed"}}), "HTTP 401", 3600),
        (TEAMS, (429, None), "HTTP 429", math.inf),
    ],
)
def test_a_refusal_is_a_failure(service, url, reply, problem, retried_for):
    service.reply = reply
    with pytest.raises(DeliveryError, match=problem) as raised:
        receiver(url).send(notification())
    assert raised.value.give_up_after == retried_for
    assert "hush" not in str(raised.value)


def test_mail_reaches_a_real_server_once_it_is_up():
    mails, port = [], free_port()

    class Mailbox:
        async def handle_DATA(self, server, session, envelope):
            if b"spam" in envelope.content:
                return "554 Refused"
            mails.append(envelope)
            return "250 OK"

    address = f"mailto://127.0.0.1:{port}?from=hush@example.com&to=oncall@example.com"
    mail = receiver(address)
    with pytest.raises(DeliveryError, match="can't be reached"):
        mail.send(notification())
    server = Controller(Mailbox(), hostname="127.0.0.1", port=port, server_hostname="localhost")
    server.start()
    try:
        mail.send(notification(f"{HOSTILE}\nBcc: other@example.com", HOSTILE))
        with pytest.raises(DeliveryError, match="refused"):
            mail.send(notification("spam"))
    finally:
        server.stop()
    [envelope] = mails
    message = email.message_from_bytes(envelope.content, policy=email.policy.default)
    assert envelope.rcpt_tos == ["oncall@example.com"]
    assert message["Subject"].startswith(f"Critical: mask on {HOSTILE}")
    assert message.get_content_type() == "text/plain"
    assert message.get_content().startswith(HOSTILE)


@pytest.mark.parametrize(("key", "retried_for"), [("to=oncall@example.com,", 60), ("cc=", 0)])
def test_a_refused_recipient_brings_the_others_no_repeats_and_no_long_wait(key, retried_for):
    mails, port = [], free_port()

    class Mailbox:
        async def handle_RCPT(self, server, session, envelope, address, options):
            if address.startswith("hush"):
                return "550 No such user"
            envelope.rcpt_tos.append(address)
            return "250 OK"

        async def handle_DATA(self, server, session, envelope):
            mails.extend(envelope.rcpt_tos)
            return "250 OK"

    to = "" if key.startswith("to") else "to=oncall@example.com&"
    mail = receiver(f"mailto://127.0.0.1:{port}?from=a@example.com&{to}{key}hush@example.com")
    server = Controller(Mailbox(), hostname="127.0.0.1", port=port, server_hostname="localhost")
    server.start()
    try:
        for run in ["first"] * (3 if retried_for else 1) + ["second"]:
            with pytest.raises(DeliveryError, match="only some") as raised:
                mail.send(notification(run))
            assert raised.value.give_up_after == retried_for
            assert "hush" not in str(raised.value)
    finally:
        server.stop()
    assert mails == ["oncall@example.com"] * 2


def test_a_bad_address_and_a_missing_extra_are_named(monkeypatch):
    with pytest.raises(SetupError, match="can't use the url") as raised:
        receiver("nonesuch://hush")
    assert "hush" not in str(raised.value)
    monkeypatch.setitem(sys.modules, "apprise", None)
    with pytest.raises(SetupError, match="`apprise` extra"):
        receiver(FEISHU)


@pytest.mark.parametrize(
    ("kind", "body", "status"),
    [
        ("webhook", {"code": 19002, "msg": "params error, msg_type need"}, 1),
        ("slack", {"errcode": 40008, "errmsg": "invalid message type"}, 1),
        ("webhook", {"code": 0}, 0),
        ("webhook", {"code": 200}, 0),
        ("webhook", {"code": 20000, "msg": "Success"}, 0),
        ("webhook", [1], 0),
        ("apprise", FEISHU_OK[1], 0),
        ("apprise", {"code": 19021, "msg": "sign match fail"}, 1),
    ],
)
def test_alerts_test_fails_on_an_error_code_in_a_200(service, tmp_path, kind, body, status):
    service.reply = 200, body
    url = FEISHU if kind == "apprise" else f"{service.url}/hush"
    config = tmp_path / "rlvitals.toml"
    config.write_text(f'[[receivers]]\ntype = "{kind}"\nurl = "{url}"\n')
    result = CliRunner().invoke(app, ["alerts", "test", "--config", str(config)])
    assert (result.exit_code, "error code" in result.output) == (status, bool(status))
    assert len(service.bodies) == 1 and "hush" not in result.output
