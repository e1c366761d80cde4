"""A real Prometheus on loopback, promtool, and a strict reader of a scrape."""

import json
import subprocess
import time

from prometheus_client.parser import text_string_to_metric_families

from tests.support.needs import PATIENCE, eventually, program
from tests.support.server import Server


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
    result = subprocess.run(command, input=text.encode(), capture_output=True, timeout=PATIENCE)
    complaints = (result.stdout + result.stderr).decode()
    return complaints or (f"exit status {result.returncode}" if result.returncode else "")


class Prometheus(Server):
    """Scrapes a port on loopback every second, and answers as of the scrape that `scrape` saw.

    On a busy machine any later scrape may time out, which would make every series stale.
    """

    def __init__(self, folder, port):
        config = folder / "prometheus.yml"
        job = {"job_name": "rlvitals", "static_configs": [{"targets": [f"127.0.0.1:{port}"]}]}
        config.write_text(
            json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": [job]})
        )
        command = [
            program("prometheus"),
            f"--config.file={config}",
            f"--storage.tsdb.path={folder / 'tsdb'}",
        ]
        super().__init__(command, folder / "prometheus.log")
        self.scraped_at = None

    def scrape(self):
        """Wait for a good scrape that begins after this call, and return its time."""
        now = time.time()

        def good():
            found = self.get("/api/v1/query", query="up[10m]")["data"]["result"]
            return [at for each in found for at, up in each["values"] if at > now and up == "1"]

        self.scraped_at = eventually(good)[-1]
        return self.scraped_at

    def query(self, expression):
        """An instant query's results, each as its labels and its value."""
        found = self.get("/api/v1/query", query=expression, time=self.scraped_at)["data"]["result"]
        return [(each["metric"], float(each["value"][1])) for each in found]

    def value(self, expression):
        """The value of a query that has one result, or None if it has none."""
        results = self.query(expression)
        assert len(results) <= 1, results
        return results[0][1] if results else None
