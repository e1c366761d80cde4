"""A real `rlvitals serve` process on loopback."""

import os
import signal
import subprocess
import sys

import urllib3

from tests.support.needs import PATIENCE, eventually, free_port
from tests.support.patience import stretching


class Sidecar:
    def __init__(self, folder, *flags, env=None, python=sys.executable, constants=None):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.data_dir = folder / "data"
        self.flags = [str(flag) for flag in flags]
        self.env = env
        self.python = python
        self.process = None
        self._program = ["-m", "rlvitals_service"]
        if constants:
            main = "from rlvitals_service.cli import main; main()"
            self._program = ["-c", stretching(constants) + main]
        self._log = folder / f"sidecar-{self.port}.log"

    def start(self):
        command = [self.python, *self._program, "serve", "--port", str(self.port)]
        with self._log.open("a") as log:
            self.process = subprocess.Popen(
                [*command, "--data-dir", str(self.data_dir), *self.flags],
                stdout=log,
                stderr=log,
                env=self.env,
            )
        eventually(self._answers)
        return self

    def stop(self, how=signal.SIGTERM):
        """End the process and return its exit status."""
        if self.process is None:
            return None
        self.process.send_signal(how)
        return self.process.wait(PATIENCE)

    def kill(self):
        self.stop(signal.SIGKILL)

    @property
    def log(self):
        return self._log.read_text()

    def command(self, *words):
        """Run an `rlvitals` command against this sidecar."""
        command = [self.python, "-m", "rlvitals_service", *map(str, words)]
        env = (self.env or os.environ) | {"RLVITALS_URL": self.url}
        return subprocess.run(command, capture_output=True, text=True, env=env, timeout=PATIENCE)

    def request(self, method, path, **options):
        """On a connection of its own: the sidecar may close an idle one just as it is reused."""
        with urllib3.PoolManager(retries=False, timeout=PATIENCE) as http:
            return http.request(method, self.url + path, **options)

    def get(self, path, **query):
        reply = self.request("GET", path, fields=query)
        assert reply.status == 200, reply.data
        return reply.json() if "json" in reply.headers["content-type"] else reply.data.decode()

    def push(self, run, *records, **fields):
        body = {"run": run, "records": records, **fields}
        reply = self.request("POST", "/v1/push", json=body)
        assert reply.status == 200, reply.data
        return reply.json()

    def step(self, run, step, stats, **fields):
        """Push one rank's whole step."""
        return self.push(run, {"step": step, "last": True, "stats": stats}, **fields)

    def points(self, run, metric, **query):
        """The points of an unsliced series; none if the run or the metric is not there yet."""
        reply = self.request("GET", "/v1/series", fields={"run": run, "metric": metric, **query})
        assert reply.status in (200, 404), reply.data
        series = reply.json().get("series")
        return series[0]["points"] if series else []

    def alerts(self, **query):
        """The alerts, once the rules have judged every step. The route waits only 2 s for that."""
        eventually(lambda: "\nrlvitals_sidecar_alert_lag_seconds 0.0\n" in self.get("/metrics"))
        return self.get("/v1/alerts", **query)["alerts"]

    def _answers(self):
        assert self.process.poll() is None, self.log
        try:
            return self.request("GET", "/healthz").status
        except urllib3.exceptions.HTTPError:
            return False
