"""What the demo reads from its sidecar, all through the public HTTP API."""

from itertools import count
from typing import Any

from rlvitals.client.connection import RefusedError, SidecarConnection
from rlvitals.errors import SetupError

Json = dict[str, Any]


class DemoClient(SidecarConnection):
    def is_reachable(self) -> bool:
        """Whether a server answers at the address, even if with a refusal."""
        try:
            self.get("/healthz")
        except SetupError as error:
            return isinstance(error, RefusedError)
        return True

    def free_run_name(self) -> str:
        taken = {each["run"] for each in self.get("/v1/runs")["runs"]}
        names = ("demo" if number == 1 else f"demo-{number}" for number in count(1))
        return next(name for name in names if name not in taken)

    def points(
        self, run: str, metric: str, first: int, last: int, *, pooled: bool = False
    ) -> list[Json]:
        """A metric's steps from `first` to `last`, each alone or all in one point."""
        query = {"metric": metric, "from": first, "to": last, "points": 1 if pooled else None}
        series = self._list("series", run, query)
        return list(series[0]["points"]) if series else []

    def alerts(self, run: str) -> list[Json]:
        """In the order in which they fired."""
        return sorted(self._list("alerts", run, {}), key=lambda alert: alert["id"])

    def _list(self, name: str, run: str, query: Json) -> list[Json]:
        try:
            return list(self.get(f"/v1/{name}", run=run, **query)[name])
        except RefusedError as error:
            if error.status == 404:  # The run's first push has not arrived yet.
                return []
            raise
