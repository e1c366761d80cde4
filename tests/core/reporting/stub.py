"""A loopback server that answers pushes as a test tells it to, and other shared helpers."""

import json
import os
import subprocess
import sys
import textwrap
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.needs import PATIENCE, eventually
from tests.support.patience import REPORTER, stretching


def accept(push, **extra):
    return 200, {"accepted": len(push["records"]), "duplicates": 0, **extra}


class Stub:
    """`answer(push)` gives (status, body[, headers]), or None to hang up without a word."""

    def __init__(self, answer=accept):
        self.answer = answer
        self.requests = []
        self.accepted = []
        self.released = threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.stub = self
        self._server.handle_error = lambda *_: None  # Reporters under test hang up on purpose.
        self.port = self._server.server_port
        self.url = f"http://127.0.0.1:{self.port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def hang(self, push):
        self.released.wait()

    @property
    def records(self):
        return [record for push in self.accepted for record in push["records"]]

    @property
    def steps(self):
        """The step of each record with values. A step's end may travel in a record of its own."""
        return [record["step"] for record in self.records if "stats" in record]

    @property
    def said_closed(self):
        return any(push.get("closed") for push in self.accepted)

    def stop(self):
        self.released.set()
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        stub = self.server.stub
        self.body = self.rfile.read(int(self.headers["Content-Length"]))
        self.push, self.time = json.loads(self.body), time.monotonic()
        stub.requests.append(self)
        if (answer := stub.answer(self.push)) is None:
            return
        status, body, *headers = answer
        if status == 200 and isinstance(body, dict) and "accepted" in body:
            stub.accepted.append(self.push)
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **dict(*headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


def trainer(code, url, run, spool, env=(), patient=True):
    """Run `code` as a process of its own, where `make()` gives a reporter.

    If `patient`, closing waits for a slow server, and so for a dead one too.
    """
    prelude = stretching(REPORTER if patient else {}) + (
        "import os, sys, time, rlvitals\n"
        "def make(**options):\n"
        f"    return rlvitals.Reporter({run!r}, {url!r}, spool_dir={str(spool)!r}, **options)\n"
    )
    command = [sys.executable, "-c", prelude + textwrap.dedent(code)]
    env = os.environ | dict(env)
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=PATIENCE)


def log_steps(reporter, steps):
    for step in steps:
        reporter.log(step, {"a": step})
        reporter.end_step(step)


def until_spooled(reporter):
    """Wait for the first half of a flush: all that was logged is in the spool."""
    answer = []
    reporter._member.sender.pipeline._requests.put(answer)
    eventually(lambda: answer)


def means(sidecar, run, metric="a"):
    return [(p["step"], p["mean"], p["count"]) for p in sidecar.points(run, metric)]


def each_once(steps):
    return [(step, step, 1) for step in steps]
