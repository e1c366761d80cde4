"""A real Prometheus on loopback, promtool, and a strict reader of a scrape."""

import json
import subprocess

import urllib3
from prometheus_client.parser import text_string_to_metric_families

from tests.support.needs import eventually, free_port, program


def samples(text, **labels):
    """A scrape's values by name and remaining labels, for the series that have these labels.

    The key is `name` or `name{label=value,...}`. Fails if any series appears twice.
    """
    seen, found = set(), {}
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            series = (sample.name, frozenset(sample.labels.items()))
            assert series not in seen, f"{series} appears twice"
            seen.add(series)
            if labels.items() <= sample.labels.items():
                rest = ",".join(
                    f"{k}={v}" for k, v in sorted(sample.labels.items() - labels.items())
                )
                found[f"{sample.name}{{{rest}}}" if rest else sample.name] = sample.value
    return found


def lint(text):
    """What `promtool check metrics` complains of: nothing, if the scrape is clean."""
    command = [program("promtool"), "check", "metrics"]
    result = subprocess.run(command, input=text.encode(), capture_output=True, timeout=60)
    complaints = (result.stdout + result.stderr).decode()
    return complaints or (f"exit status {result.returncode}" if result.returncode else "")


class Prometheus:
    """Scrapes a port on loopback five times a second. Use it in a `with` block."""

    def __init__(self, folder, port):
        self.address = f"127.0.0.1:{free_port()}"
        self._folder = folder
        self._target = f"127.0.0.1:{port}"
        self._http = urllib3.PoolManager(retries=False, timeout=30)

    def __enter__(self):
        config = self._folder / "prometheus.yml"
        job = {"job_name": "rlvitals", "static_configs": [{"targets": [self._target]}]}
        config.write_text(
            json.dumps({"global": {"scrape_interval": "200ms"}, "scrape_configs": [job]})
        )
        command = [
            program("prometheus"),
            f"--config.file={config}",
            f"--storage.tsdb.path={self._folder / 'tsdb'}",
            f"--web.listen-address={self.address}",
        ]
        self._log = self._folder / "prometheus.log"
        with self._log.open("w") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            eventually(self._has_scraped, timeout=90)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    def query(self, expression):
        """An instant query's results, each as its labels and its value."""
        url = f"http://{self.address}/api/v1/query"
        reply = self._http.request("GET", url, fields={"query": expression})
        assert reply.status == 200, reply.data
        return [
            (each["metric"], float(each["value"][1])) for each in reply.json()["data"]["result"]
        ]

    def value(self, expression):
        """The value of a query that has one result, or None if it has none."""
        results = self.query(expression)
        assert len(results) <= 1, results
        return results[0][1] if results else None

    def _has_scraped(self):
        assert self._process.poll() is None, self._log.read_text()
        try:
            ready = self._http.request("GET", f"http://{self.address}/-/ready").status == 200
        except urllib3.exceptions.HTTPError:
            return False
        return ready and self.value("up") == 1
