"""Tokens, TLS, other websites and limits, on loopback."""

import base64
import gzip
import json
import os
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from functools import partial

import pytest
import urllib3

from rlvitals import wire
from rlvitals.client.connection import SidecarConnection
from rlvitals.errors import SetupError
from rlvitals_service.intake import limits
from tests.support.alertmanager import Inbox
from tests.support.browser import chromium
from tests.support.needs import PATIENCE, free_port, program
from tests.support.sidecar import Sidecar

PUSH = {"run": "r", "records": [{"step": 1, "stats": {"a": 1}}]}
ROUTES = [
    ("POST", "/v1/push", {"push", "admin"}),
    ("POST", "/v1/rollouts", {"push", "admin"}),
    ("GET", "/v1/rollouts?run=r", {"read", "admin"}),
    ("GET", "/", {"read", "admin"}),
    ("GET", "/v1/runs", {"read", "admin"}),
    ("GET", "/v1/events", {"read", "admin"}),
    ("GET", "/metrics", {"read", "admin"}),
    ("DELETE", "/v1/runs?run=absent", {"admin"}),
    ("POST", "/v1/alerts/1/mute", {"admin"}),
    ("GET", "/healthz", {"push", "read", "admin", "wrong", None}),
]


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    tokens = {f"RLVITALS_{n.upper()}_TOKEN": f"{n}-secret" for n in ("push", "read", "admin")}
    tokens["RLVITALS_TOKEN"] = "push-secret"  # As when the sidecar starts in the job's environment.
    sidecar = Sidecar(tmp_path_factory.mktemp("guarded"), env=os.environ | tokens).start()
    yield sidecar
    sidecar.stop()


@pytest.mark.parametrize(("method", "path", "allowed"), ROUTES)
@pytest.mark.parametrize("scheme", ["Bearer", "Basic"])
def test_each_token_opens_only_its_routes(guarded, method, path, allowed, scheme):
    for name in ("push", "read", "admin", "wrong", None):
        secret = f"{name}-secret"
        value = secret if scheme == "Bearer" else base64.b64encode(f"me:{secret}".encode()).decode()
        headers = {"Authorization": f"{scheme} {value}"} if name else {}
        body = json.dumps(PUSH) if method == "POST" else None
        reply = guarded.request(method, path, headers=headers, body=body, preload_content=False)
        assert (reply.status not in (401, 403)) == (name in allowed), name
        reply.close()
    assert "secret" not in guarded.log


def test_doctor_says_what_a_token_allows(guarded):
    for token, status in [("push-secret", "ok"), ("read-secret", "warning"), ("wrong", "failed")]:
        checks = json.loads(guarded.command("doctor", "--json", "--token", token).stdout)["checks"]
        assert [check["status"] for check in checks if check["check"] == "token"] == [status]


def test_another_address_needs_a_token(tmp_path):
    command = [sys.executable, "-m", "rlvitals_service", "serve", "--host", "0.0.0.0"]
    done = subprocess.run(
        [*command, "--data-dir", tmp_path], capture_output=True, text=True, timeout=PATIENCE
    )
    assert (done.returncode, "--no-auth" in done.stderr, list(tmp_path.iterdir())) == (2, True, [])


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "http://site.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Host": "site.example:9747", "Origin": "http://site.example:9747"}, 403),
        ({"Host": "node7:9747", "Origin": "http://node7:9747"}, 200),
        ({"Host": "[::1]:9747"}, 200),
        ({"Sec-Fetch-Site": "same-origin"}, 200),
    ],
)
def test_another_website_can_neither_push_nor_read(sidecar, run, headers, status):
    body = json.dumps(PUSH | {"run": run})
    assert sidecar.request("POST", "/v1/push", body=body, headers=headers).status == status
    assert sidecar.request("GET", "/v1/runs", headers=headers).status == status
    assert len(sidecar.points(run, "a")) == (status == 200)


def test_a_link_from_another_website_opens_the_page(sidecar):
    headers = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
    assert sidecar.request("GET", "/", headers=headers).status == 200
    assert sidecar.request("POST", "/v1/push", json=PUSH, headers=headers).status == 403


def test_a_reporter_pushes_over_tls_with_a_token(tmp_path):
    cert, key, port = tmp_path / "cert.pem", tmp_path / "key.pem", free_port()
    request = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=sidecar"]
    request += ["-addext", "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key]
    subprocess.run([program("openssl"), *request], check=True, capture_output=True)
    url = f"https://127.0.0.1:{port}"
    env = os.environ | {"RLVITALS_TOKEN": "t", "RLVITALS_URL": url, "SSL_CERT_FILE": str(cert)}
    serve = [sys.executable, "-m", "rlvitals_service", "serve", "--port", str(port)]
    serve += ["--data-dir", tmp_path / "data", "--tls-cert", cert, "--tls-key", key]
    script = "import rlvitals; r = rlvitals.Reporter('r'); r.log(1, {'a': 5}); "
    script += f"assert r.flush({PATIENCE})"
    with subprocess.Popen(serve, env=env) as process:
        try:
            subprocess.run([sys.executable, "-c", script], env=env, check=True)
            http = urllib3.PoolManager(ca_certs=str(cert), headers={"Authorization": "Bearer t"})
            found = http.request("GET", f"{url}/v1/series?run=r&metric=a").json()
            for address, cure in ((url, "SSL_CERT_FILE"), (url.replace("s:", ":"), "https://")):
                with pytest.raises(SetupError, match=f"[.] .*{cure}"):
                    SidecarConnection(address).get("/v1/runs")
        finally:
            process.terminate()
    assert found["series"][0]["points"][0]["mean"] == 5
    modes = {path.stat().st_mode & 0o077 for path in (tmp_path / "data").glob("**/*")}
    assert modes | {(tmp_path / "data").stat().st_mode & 0o077} == {0}


def _names(count):
    return dict.fromkeys(map(str, range(count)), 1)


FLOODS = {
    "8 MiB": lambda: b" " * (wire.MAX_BODY_BYTES + 1),
    "8 MiB, uncompressed": lambda: gzip.compress(b" " * 10**8, 1),
    "600,000 JSON values": lambda: b"[" + b"{}," * 10**6,
    "32 levels": lambda: b"[" * 50 + b"]" * 50,
    "256 characters": lambda: [{"step": 1, "stats": {"x" * 257: 1}}],
    "10,000 records": lambda: [{"step": 1}] * 10_001,
    "250,000 values": lambda: [{"step": 1, "slice": _names(30), "stats": _names(4000)}] * 3,
}


@pytest.mark.parametrize("limit", FLOODS)
def test_past_a_limit_the_refusal_names_it(sidecar, run, limit):
    flood = FLOODS[limit]()
    body = flood if isinstance(flood, bytes) else json.dumps({"run": run, "records": flood})
    reply = sidecar.request("POST", "/v1/push", body=body)
    assert (reply.status in (400, 413, 422), limit in reply.json()["error"]) == (True, True)
    assert sidecar.request("GET", f"/v1/runs?run={run}").status == 404


def test_too_many_roles_in_one_commit_cost_only_their_own_push(store):
    roles = [PUSH | {"run": "many", "role": str(n)} for n in range(limits.MAX_ROLES + 1)]
    outcomes = store.commit(PUSH, *roles, PUSH)
    refused = [index for index, each in enumerate(outcomes) if isinstance(each, Exception)]
    assert (refused, store.column("count")) == ([len(roles)], {1: 2})


def test_other_routes_take_only_small_bodies(sidecar):
    assert sidecar.request("POST", "/v1/backtest", body=b" " * (2**20 + 1)).status == 413


def test_in_a_real_browser_the_read_token_opens_the_page_and_another_site_gets_nothing(guarded):
    push = {"headers": {"Authorization": "Bearer push-secret"}}
    step = {"run": "seen", "records": [{"step": 1, "last": True, "stats": {"k3": 0.001}}]}
    script = """async ([url, body]) => {
        const credentials = "include";
        await fetch(`${url}/v1/push`, {method: "POST", mode: "no-cors", credentials, body});
        return fetch(`${url}/v1/runs`, {credentials}).then((r) => r.status, () => "blocked");
    }"""
    with chromium() as browser, Inbox() as other_site:
        login = {"username": "me", "password": "admin-secret", "send": "always"}
        page = browser.new_context(http_credentials=login | {"password": "read-secret"}).new_page()
        page.set_default_timeout(1000 * PATIENCE)
        guarded.request("POST", "/v1/push", json=step, **push)
        page.goto(f"{guarded.url}/?run=seen")
        page.get_by_text("Live", exact=True).wait_for()
        step["records"][0]["step"] = 4321
        guarded.request("POST", "/v1/push", json=step, **push)
        page.get_by_text("step 4,321").first.wait_for()

        page = browser.new_context(http_credentials=login).new_page()
        page.set_default_timeout(1000 * PATIENCE)
        page.goto(guarded.url)
        page.goto(other_site.url)
        assert (
            page.evaluate(script, [guarded.url, json.dumps(step | {"run": "forged"})]) == "blocked"
        )
    found = guarded.request("GET", "/v1/runs", headers={"Authorization": "Bearer read-secret"})
    assert "forged" not in found.data.decode()


def test_overload_is_told_when_to_come_back_and_loses_nothing(new_sidecar):
    small_queue = {"rlvitals_service.store.writer.MAX_WAITING_BYTES": 500_000}
    sidecar = new_sidecar(constants=small_queue).start()
    records = [{"step": 1, "stats": {"a": 1}}] + [{"step": 1}] * 5000
    with closing(sqlite3.connect(sidecar.data_dir / "rlvitals.db", PATIENCE)) as slow_disk:
        slow_disk.execute("BEGIN IMMEDIATE")
        with ThreadPoolExecutor(20) as pool:
            send = partial(
                sidecar.request, "POST", "/v1/push", json={"run": "r", "records": records}
            )
            pushes = [pool.submit(send) for _ in range(20)]
            refused = next(as_completed(pushes)).result()
            assert sidecar.request("GET", "/v1/runs").status == 200
            slow_disk.rollback()
    assert (refused.status, refused.headers["Retry-After"]) == (503, "2")
    assert "faster than they can be stored" in refused.json()["error"]
    accepted = sum(push.result().status == 200 for push in pushes)
    assert 0 < accepted == sidecar.points("r", "a")[0]["count"]
