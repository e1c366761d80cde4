"""A sidecar that is down, slow, refusing or not a sidecar at all."""

import json
import logging
import random
import time

import pytest

from rlvitals.http import in_ranges, is_local
from rlvitals.reporting import pipeline, transport
from rlvitals.reporting.pipeline import LINGER_SECONDS, SIDECAR_PATIENCE_SECONDS
from tests.core.reporting.stub import accept, each_once, log_steps, means, until_spooled
from tests.support.needs import eventually


def spooled(spool):
    return b"".join(path.read_bytes() for path in spool.rglob("*") if path.is_file())


def test_a_server_that_never_answers_stalls_nothing(new_reporter, stub, spool, warned, monkeypatch):
    monkeypatch.setattr(pipeline, "SIDECAR_PATIENCE_SECONDS", SIDECAR_PATIENCE_SECONDS)
    stub.answer = stub.hang
    reporter = new_reporter(stub.url)
    eventually(lambda: stub.requests)
    log_steps(reporter, range(1000))
    began = time.monotonic()
    assert not reporter.flush(1)
    assert time.monotonic() - began >= 1
    until_spooled(reporter)
    assert b'{"a":999.0}' in spooled(spool)
    reporter.close()
    # All of that happened during the first request, so none of it waited for the network.
    eventually(lambda: len(stub.requests) == 2)
    assert stub.requests[1].push["closed"]
    assert time.monotonic() - began < transport.TIMEOUT.read_timeout
    [warning] = warned()
    assert "next reporter sends them" in warning


def test_a_log_is_sent_though_its_step_never_ends(new_reporter, stub, monkeypatch):
    monkeypatch.setattr(pipeline, "LINGER_SECONDS", LINGER_SECONDS)
    new_reporter(stub.url).log(3, {"a": 1})
    assert eventually(lambda: stub.steps) == [3]


def test_an_outage_is_caught_up(new_reporter, new_sidecar, run, spool, warned):
    sidecar = new_sidecar().start()
    reporter = new_reporter(sidecar.url)
    log_steps(reporter, range(10))
    assert reporter.flush(30)
    log_steps(reporter, range(10, 500))
    sidecar.kill()
    log_steps(reporter, range(500, 1500))
    assert not reporter.flush(0.5)
    eventually(warned)
    sidecar.start()
    assert reporter.flush(60)
    assert means(sidecar, run) == each_once(range(1500))
    [warning] = warned()
    assert "rlvitals serve" in warning
    assert not list(spool.rglob("*.records"))


def test_lost_replies_count_nothing_twice(new_reporter, new_stub, sidecar, run):
    duplicates = []

    def lose_every_first_reply(push):
        reply = sidecar.request("POST", "/v1/push", json=push).json()
        duplicates.append(reply["duplicates"])
        return None if reply["accepted"] else (200, reply)

    reporter = new_reporter(new_stub(lose_every_first_reply).url)
    for start in (0, 5, 10):
        log_steps(reporter, range(start, start + 5))
        assert reporter.flush(30)
    assert sum(duplicates) >= 15
    assert means(sidecar, run) == each_once(range(15))


@pytest.mark.parametrize(
    ("answer", "cure"),
    [
        ((401, {"error": "no", "field": None}), "RLVITALS_TOKEN"),
        ((403, b"Forbidden"), "RLVITALS_TOKEN"),
        ((404, {"error": "no", "field": None}), "RLVITALS_URL"),
        ((200, b"<html>Sign in</html>"), "RLVITALS_URL"),
        ((200, {"ok": True}), "RLVITALS_URL"),
        ((400, b"\xff plain HTTP was sent to an HTTPS port"), "RLVITALS_URL"),
        ((307, b"", {"Location": "/elsewhere"}), "RLVITALS_URL"),
        ((500, b""), "sidecar's log"),
        ((503, b"", {"Retry-After": "soon"}), "sidecar's log"),
    ],
)
def test_records_outlast_any_answer_but_a_verdict(new_reporter, new_stub, warned, answer, cure):
    stub = new_stub(lambda push: answer if push["records"] else accept(push))
    reporter = new_reporter(stub.url)
    log_steps(reporter, [1])
    eventually(lambda: len(stub.requests) > 3)
    assert not reporter.flush(0)
    stub.answer = accept
    assert reporter.flush(30)
    assert stub.steps == [1]
    assert {request.path for request in stub.requests} == {"/v1/push"}
    [warning] = warned()
    assert cure in warning


@pytest.mark.parametrize("status", [429, 503])
def test_retry_after_is_honoured_even_during_a_flush(new_reporter, stub, status):
    busy = [(status, {"error": "busy", "field": None}, {"Retry-After": 1})]
    stub.answer = lambda push: busy.pop() if busy and push["records"] else accept(push)
    reporter = new_reporter(stub.url)
    log_steps(reporter, [1])
    assert reporter.flush(30)
    assert stub.requests[2].time - stub.requests[1].time >= 1


def test_retries_back_off_without_touching_the_global_generator(new_reporter, new_stub):
    stub = new_stub(lambda push: (500, b""))
    state = random.getstate()
    new_reporter(stub.url)
    eventually(lambda: len(stub.requests) >= 5)
    assert stub.requests[4].time - stub.requests[3].time >= 0.4
    assert random.getstate() == state


def test_only_what_the_sidecar_refuses_is_set_aside(
    new_reporter, stub, sidecar, run, spool, warned
):
    def spoil_step_13(push):
        stub.released.wait()
        text = {"stats": {"a": "text"}}
        records = [r | text if r.get("stats") == {"a": 13} else r for r in push["records"]]
        reply = sidecar.request("POST", "/v1/push", json={**push, "records": records})
        return reply.status, reply.json()

    stub.answer = spoil_step_13
    reporter = new_reporter(stub.url)
    log_steps(reporter, range(20))
    until_spooled(reporter)
    stub.released.set()
    assert not reporter.flush(30)
    assert means(sidecar, run) == each_once(step for step in range(20) if step != 13)
    [path] = spool.rglob("*.refused")
    refusal, gap = warned()
    assert str(path) in refusal and "Send a number" in refusal
    assert "partial" in gap

    assert sidecar.request("POST", "/v1/push", json=json.loads(path.read_text())).status == 200
    assert means(sidecar, run) == each_once(range(20))
    assert {point["state"] for point in sidecar.points(run, "a")} == {"complete"}


def test_a_refused_sender_is_not_retried_record_by_record(new_reporter, stub, spool):
    def refuse(push):
        stub.released.wait()
        return 422, {"error": "too many ranks", "field": "world_size"}

    stub.answer = refuse
    reporter = new_reporter(stub.url)
    log_steps(reporter, range(50))
    until_spooled(reporter)
    stub.released.set()
    assert not reporter.flush(30)
    [path] = spool.rglob("*.refused")
    pushes = [json.loads(line) for line in path.read_text().splitlines()]
    assert sum("stats" in record for push in pushes for record in push["records"]) == 50
    assert len(stub.requests) <= 3


def test_a_proxys_small_body_limit_is_met_by_splitting(new_reporter, new_stub, warned):
    stub = new_stub(lambda push: (413, b"<html>") if len(push["records"]) > 3 else accept(push))
    reporter = new_reporter(stub.url)
    log_steps(reporter, range(40))
    assert reporter.flush(30)
    assert (stub.steps, warned()) == (list(range(40)), [])


def test_heartbeats_come_first_and_go_on_while_busy_or_idle(new_reporter, new_stub):
    def slow(push):
        """Each answer takes longer than the time between heartbeats."""
        time.sleep(0.06)
        return accept(push, heartbeat_seconds=0.05)

    stub = new_stub(slow)
    reporter = new_reporter(stub.url)
    log_steps(reporter, range(5000))
    assert reporter.flush(60)
    kinds = "".join("r" if push["records"] else "h" for push in stub.accepted)
    assert kinds.startswith("h") and kinds.count("r") >= 5 and "rr" not in kinds
    eventually(lambda: len(stub.accepted) > len(kinds) + 2)


def test_superseded_records_warn_once(new_reporter, sidecar, run, warned):
    sidecar.step(run, 0, {"a": 9}, attempt=200)
    reporter = new_reporter(sidecar.url, attempt=100)
    for step in range(3):
        log_steps(reporter, [step])
        assert not reporter.flush(30)
    assert not reporter.flush(30)
    [warning] = warned()
    assert "RLVITALS_ATTEMPT" in warning


def test_the_token_goes_only_into_the_header(new_reporter, new_stub, spool, caplog, monkeypatch):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("RLVITALS_TOKEN", "s3cret\n")
    stub = new_stub(lambda push: (400, {"error": "Bearer s3cret\nis odd", "field": None}))
    reporter = new_reporter(stub.url)
    log_steps(reporter, [1])
    assert not reporter.flush(30)
    assert {request.headers["Authorization"] for request in stub.requests} == {"Bearer s3cret"}
    assert "Bearer <token> is odd" in caplog.text
    assert "s3cret" not in caplog.text + spooled(spool).decode()


@pytest.mark.parametrize(
    ("url", "path"),
    [
        ("http://127.0.0.1:{}/", "/v1/push"),
        ("127.0.0.1:{}", "/v1/push"),
        ("localhost:{}/", "/v1/push"),
        ("HTTP://127.0.0.1:{}/team/rl/", "/team/rl/v1/push"),
        ("http://127.0.0.1:{}/v1/push", "/v1/push"),
    ],
)
def test_a_local_address_works_in_any_form_and_skips_the_proxy(
    new_reporter, new_stub, monkeypatch, url, path
):
    stub, proxy = new_stub(), new_stub()
    monkeypatch.setenv("HTTP_PROXY", proxy.url)
    reporter = new_reporter(url.format(stub.port))
    log_steps(reporter, [1])
    assert reporter.flush(30)
    assert ({request.path for request in stub.requests}, proxy.requests) == ({path}, [])


def test_a_remote_address_follows_the_proxy_settings(new_reporter, new_stub, monkeypatch):
    stub, proxy = new_stub(), new_stub()
    monkeypatch.setattr("rlvitals.http.is_local", lambda host: False)
    monkeypatch.setenv("http_proxy", f"me:p%40ss@127.0.0.1:{proxy.port}")
    new_reporter(stub.url)
    request = eventually(lambda: proxy.requests)[0]
    assert (request.path, stub.requests) == (f"{stub.url}/v1/push", [])
    assert request.headers["Proxy-Authorization"] == "Basic bWU6cEBzcw=="  # me:p@ss
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    new_reporter(stub.url, role="direct")
    eventually(lambda: stub.requests)


def test_which_hosts_are_local():
    assert all(map(is_local, ["localhost", "a.localhost", "127.0.0.2", "[::1]"]))
    assert not any(map(is_local, ["localhost.example", "192.0.2.1"]))


def test_no_proxy_takes_ranges(new_reporter, new_stub, monkeypatch):
    stub, proxy = new_stub(), new_stub()
    monkeypatch.setattr("rlvitals.http.is_local", lambda host: False)
    monkeypatch.setenv("http_proxy", proxy.url)
    monkeypatch.setenv("NO_PROXY", ".example, 127.0.0.0/8")
    reporter = new_reporter(stub.url)
    log_steps(reporter, [1])
    assert reporter.flush(30)
    assert (stub.steps, proxy.requests) == ([1], [])


def test_which_hosts_are_in_a_range():
    ranges = "name, 192.0.2.7/25,2001:db8::/32,,198.51.100.0/99"
    assert all(in_ranges(host, ranges) for host in ["192.0.2.127", "[2001:db8::1]"])
    assert not any(in_ranges(host, ranges) for host in ["192.0.2.128", "198.51.100.0", "name"])


@pytest.mark.parametrize("status", [403, 407, 502, None])
def test_a_proxys_error_names_the_proxy(
    new_reporter, new_stub, nowhere, warned, monkeypatch, status
):
    proxy = new_stub(lambda push: (status, b"<html>No</html>")).url if status else nowhere
    monkeypatch.setattr("rlvitals.http.is_local", lambda host: False)
    monkeypatch.setenv("http_proxy", proxy.replace("//", "//me:s3cret@"))
    new_reporter(new_stub().url)
    [warning] = eventually(warned)
    assert f"the proxy {proxy}" in warning and "no_proxy" in warning
    assert "RLVITALS_TOKEN" not in warning and "s3cret" not in warning
