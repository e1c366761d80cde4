"""The sidecar and its peers, each on loopback: how to start it, push to it and read back."""

import contextlib
import json
import os
import subprocess
import threading
import time

import urllib3

from benchmarks.load import CONFIG, METRICS, request, values
from tests.support.alertmanager import Inbox
from tests.support.needs import eventually, free_port
from tests.support.sidecar import Sidecar

COUNT = 4096
OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HF_HUB_OFFLINE": "1"}
_http = urllib3.PoolManager(retries=False, timeout=120)


def push(run, steps, rank=0, world_size=1):
    """With the fields that a reporter sends."""
    records = [
        {
            "seq": step,
            "step": step,
            "last": True,
            "stats": {k: {"sum": v, "count": COUNT} for k, v in values().items()},
        }
        for step in steps
    ]
    who = {"run": run, "rank": rank, "world_size": world_size, "started": 1}
    who |= {"gapless": True, "default_attempt": True, "want_alerts": True}
    if steps[0] == 0 and rank in (0, world_size - 1):
        who["config"] = CONFIG
    return request("/v1/push", json.dumps(who | {"records": records}).encode())


@contextlib.contextmanager
def watched_sidecar(folder, *flags):
    """A sidecar with its alerts, a webhook, an offline W&B export, and a scrape every second."""
    done = threading.Event()

    def scrape():
        while not done.wait(1):
            with contextlib.suppress(urllib3.exceptions.HTTPError):
                sidecar.request("GET", "/metrics")

    with Inbox() as inbox:
        exports = ["--wandb-project", "benchmark", "--webhook-url", inbox.url]
        sidecar = Sidecar(folder, *exports, *flags, env=os.environ | OFFLINE).start()
        threading.Thread(target=scrape, daemon=True).start()
        try:
            yield sidecar
        finally:
            done.set()
            sidecar.stop()


class Rlvitals:
    """`ranks` connections make up one run. With one, every record closes a step."""

    settling_seconds = 5  # For W&B to be imported and to open its runs.

    def __init__(self, ranks, *flags):
        self.ranks, self.flags = ranks, flags

    @contextlib.contextmanager
    def serve(self, folder):
        with watched_sidecar(folder, *self.flags) as self.sidecar:
            yield self.sidecar.port

    def request(self, connection, steps):
        return push(f"r{connection // self.ranks}", steps, connection % self.ranks, self.ranks)

    def readable(self, accepted):
        runs = [run["run"] for run in self.sidecar.get("/v1/runs")["runs"]]
        return sum(self.sidecar.points(r, METRICS[0], points=1)[0]["count"] for r in runs) // COUNT


class _Peer:
    settling_seconds = 1

    @contextlib.contextmanager
    def serve(self, folder):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        env = os.environ | OFFLINE | {"TRACKIO_DIR": str(folder), "TRACKIO_WRITE_TOKEN": "t"}
        with subprocess.Popen(self.command(folder, port), env=env, **quiet) as process:
            try:
                eventually(self._answers, timeout=90)
                yield port
            finally:
                process.kill()

    def _answers(self):
        with contextlib.suppress(urllib3.exceptions.HTTPError):
            return _http.request("GET", self.url)


def _exposition(labels="", suffix=""):
    pairs = [
        (f"{k.replace('/', '_')}_{part}", x)
        for k, v in values().items()
        for part, x in (("s", v), ("n", COUNT))
    ]
    return "".join(f"{name}{labels} {value}{suffix}\n" for name, value in pairs)


class Pushgateway(_Peer):
    """It keeps only each sender's latest push, so all that it accepted is taken as readable."""

    def command(self, folder, port):
        return [
            "prometheus-pushgateway",
            f"--web.listen-address=127.0.0.1:{port}",
            "--persistence.file=",
        ]

    def request(self, connection, steps):
        return request(f"/metrics/job/r/rank/{connection}", _exposition().encode())

    def readable(self, accepted):
        return accepted


class VictoriaMetrics(_Peer):
    start = int(time.time() - 86_400) * 1000

    def command(self, folder, port):
        return [
            "victoria-metrics",
            f"-httpListenAddr=127.0.0.1:{port}",
            f"-storageDataPath={folder}",
        ]

    def request(self, connection, steps):
        lines = [_exposition(f'{{rank="{connection}"}}', f" {self.start + 10 * s}") for s in steps]
        return request("/api/v1/import/prometheus", "".join(lines).encode())

    def readable(self, accepted):
        time.sleep(2)
        _http.request("GET", f"{self.url}/internal/force_flush")
        query = {"query": f"sum(count_over_time({METRICS[0]}_s[2d]))", "nocache": "1"}
        result = _http.request("GET", f"{self.url}/api/v1/query", fields=query).json()
        return int(result["data"]["result"][0]["value"][1])


class Trackio(_Peer):
    def __init__(self, python):
        self.python = python

    def command(self, folder, port):
        options = f"open_browser=False, block_thread=True, host='127.0.0.1', server_port={port}"
        return [self.python, "-c", f"import trackio; trackio.show(share=False, {options})"]

    def request(self, connection, steps):
        logs = [
            {"project": "p", "run": f"r{connection}", "step": s, "metrics": values()} for s in steps
        ]
        body = json.dumps({"logs": logs, "hf_token": None}).encode()
        headers = ("Content-Type: application/json", "X-Trackio-Write-Token: t")
        return request("/api/bulk_log", body, *headers)

    def readable(self, accepted):
        found = 0
        for connection in range(16):
            body = {"project": "p", "run": f"r{connection}", "metric_name": METRICS[0]}
            reply = _http.request("POST", f"{self.url}/api/get_metric_values", json=body)
            found += len(reply.json()["data"])
        return found
