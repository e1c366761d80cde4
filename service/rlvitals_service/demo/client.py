"""What the demo reads from its sidecar, all through the public HTTP API."""

from itertools import count
from typing import Any

import urllib3

from rlvitals_service.errors import SetupError

Json = dict[str, Any]


class Client:
    def __init__(self, url: str) -> None:
        self.url = url
        self._http = urllib3.PoolManager(retries=urllib3.Retry(1), timeout=30)

    def answers(self) -> bool:
        try:
            self._http.request("GET", f"{self.url}/healthz", retries=False, timeout=1)
        except urllib3.exceptions.HTTPError:
            return False
        return True

    def free_run_name(self) -> str:
        taken = {each["run"] for each in self._get("/v1/runs")["runs"]}
        names = ("demo" if number == 1 else f"demo-{number}" for number in count(1))
        return next(name for name in names if name not in taken)

    def points(
        self, run: str, metric: str, first: int, last: int, *, pooled: bool = False
    ) -> list[Json]:
        """A metric's steps from `first` to `last`, each alone or all in one point."""
        query = {"run": run, "metric": metric, "from": str(first), "to": str(last)}
        series = self._get("/v1/series", query | ({"points": "1"} if pooled else {})).get("series")
        return list(series[0]["points"]) if series else []

    def alerts(self, run: str) -> list[Json]:
        return list(self._get("/v1/alerts", {"run": run}).get("alerts", []))

    def _get(self, path: str, query: dict[str, str] | None = None) -> Json:
        try:
            reply = self._http.request("GET", self.url + path, fields=query)
        except urllib3.exceptions.HTTPError as error:
            raise SetupError(f"The sidecar at {self.url} stopped answering: {error}") from error
        if reply.status == 404 and query:  # The run's first push has not arrived yet.
            return {}
        if reply.status != 200:
            problem = reply.data.decode(errors="replace")
            raise SetupError(f"The sidecar answered {path} with status {reply.status}: {problem}")
        return dict(reply.json())
