"""`Client`, which reads runs into a notebook."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Any

from rlvitals.client.connection import SidecarConnection
from rlvitals.errors import SetupError

Json = dict[str, Any]

_MAIN_ROLES = ("trainer", "driver")
_INDEX_COLUMNS = ["run", "step"]
_ROLLOUTS_PER_REQUEST = 500


class Client:
    """Reads from a running sidecar. Results are the lists and dicts of the HTTP API.

    Args:
        url: The sidecar. By default `RLVITALS_URL`, or the one on this machine.
        token: A token that may read. By default `RLVITALS_TOKEN`.
    """

    def __init__(self, url: str | None = None, token: str | None = None) -> None:
        self._connection = SidecarConnection(
            url or os.environ.get("RLVITALS_URL"),
            token or os.environ.get("RLVITALS_TOKEN"),
            url_option="url=",
        )

    def __repr__(self) -> str:
        return f"<Client of {self._connection.url}>"

    def runs(self) -> list[Json]:
        """Every run, with its health, config, tags and roles."""
        return list(self._connection.get("/v1/runs")["runs"])

    def alerts(self, run: str | None = None) -> list[Json]:
        """The alerts of one run or of all, firing and resolved, oldest first."""
        return list(self._connection.get("/v1/alerts", run=run)["alerts"])

    def series(
        self,
        run: str,
        metric: str,
        *,
        role: str | None = None,
        by: str | None = None,
        first_step: int | None = None,
        last_step: int | None = None,
        attempt: int | None = None,
        points: int | None = None,
    ) -> list[Json]:
        """One metric by step: a list of series, each with its `labels` and `points`.

        Args:
            role: By default `trainer`, or `driver` if only that has the metric.
            by: `rank` or a slice label, for one series of each value. Otherwise there is one.
            attempt: Read this launch alone, even where a later one has replaced its steps.
            points: Pool neighbouring steps exactly, to at most this many points.
        """
        described = self._describe(run)
        holder = _role_with(described, metric, role)
        if holder is None:
            raise _no_such_metric([described], metric, role)
        query = _steps(first_step, last_step, attempt) | {"by": by, "points": points}
        return self._series(run, holder, metric, query)

    def rollouts(
        self,
        run: str,
        *,
        role: str | None = None,
        first_step: int | None = None,
        last_step: int | None = None,
        attempt: int | None = None,
        slices: Mapping[str, Any] | None = None,
        order: str = "step",
        limit: int | None = None,
    ) -> list[Json]:
        """The responses that the sidecar kept, with their tokens.

        Args:
            slices: Only responses with these labels, such as `{"env": "math"}`.
            order: `step`, `k3`, `reward_high` or `reward_low`.
            limit: At most this many. By default all that match.
        """
        query = _steps(first_step, last_step, attempt) | {"run": run, "role": role, "order": order}
        query["slice"] = [f"{label}={value}" for label, value in (slices or {}).items()]
        found: list[Json] = []
        offset = 0
        while offset is not None and len(found) != limit:
            wanted = _ROLLOUTS_PER_REQUEST if limit is None else limit - len(found)
            size = min(wanted, _ROLLOUTS_PER_REQUEST)
            page = self._connection.get("/v1/rollouts", offset=offset, limit=size, **query)
            found += page["rollouts"]
            offset = page["next"]
        return found

    def frame(
        self,
        runs: str | Iterable[str | Json],
        metrics: str | Iterable[str],
        *,
        role: str | None = None,
    ) -> Any:
        """A pandas table with the columns `run`, `step` and each metric's pooled mean.

        A value is NaN where its step did not report it. Steps that are still open are left out.

        Args:
            runs: Names, or items of `runs()`.
            role: By default `trainer`, or `driver` if only that has the metric.
        """
        try:
            import pandas as pd
        except ImportError as error:
            cure = "Install pandas, or rlvitals with its `pandas` extra."
            raise ImportError(f"Client.frame needs pandas. {cure}") from error

        names = _distinct(
            each["run"] if isinstance(each, Mapping) else each for each in _many(runs)
        )
        columns = _distinct(_many(metrics))
        described = [self._describe(name) for name in names]
        for metric in columns:
            if metric in _INDEX_COLUMNS:
                problem = f"The table has a column {metric!r} of its own."
                raise SetupError(f"{problem} Read a metric of that name with series().")
            if described and not any(_role_with(run, metric, role) for run in described):
                raise _no_such_metric(described, metric, role)
        rows = [row for run in described for row in self._rows(run, columns, role)]
        table = pd.DataFrame(rows, columns=_INDEX_COLUMNS + columns)
        return table.astype({"step": "int64"} | dict.fromkeys(columns, "float64"))

    def _rows(self, run: Json, metrics: list[str], role: str | None) -> list[Json]:
        means: dict[int, Json] = {}
        for metric in metrics:
            holder = _role_with(run, metric, role)
            for series in self._series(run["run"], holder, metric, {}) if holder else []:
                for point in series["points"]:
                    if point["state"] != "open":
                        means.setdefault(point["step"], {})[metric] = point["mean"]
        return [{"run": run["run"], "step": step} | means[step] for step in sorted(means)]

    def _describe(self, run: str) -> Json:
        described: Json = self._connection.get("/v1/runs", run=run)["runs"][0]
        return described

    def _series(self, run: str, role: str, metric: str, query: Json) -> list[Json]:
        reply = self._connection.get("/v1/series", run=run, role=role, metric=metric, **query)
        return list(reply["series"])


def _steps(first_step: int | None, last_step: int | None, attempt: int | None) -> Json:
    return {"from": first_step, "to": last_step, "attempt": attempt}


def _many(one_or_many: Any) -> Iterable[Any]:
    return [one_or_many] if isinstance(one_or_many, str | Mapping) else one_or_many


def _distinct(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))


def _role_with(run: Json, metric: str, role: str | None) -> str | None:
    holders = {each["role"] for each in run["roles"] if metric in each["metrics"]}
    return next((name for name in ([role] if role else _MAIN_ROLES) if name in holders), None)


def _no_such_metric(runs: list[Json], metric: str, role: str | None) -> SetupError:
    roles = [each for run in runs for each in run["roles"]]
    if holders := _distinct(each["role"] for each in roles if metric in each["metrics"]):
        cure = f"Ask with {' or '.join(f'role={name!r}' for name in holders)}."
    elif close := get_close_matches(metric, {name for each in roles for name in each["metrics"]}):
        cure = f"Did you mean {' or '.join(map(repr, close))}?"
    else:
        cure = "runs() lists each role's metrics."
    subject = f"The run {runs[0]['run']!r} has no" if len(runs) == 1 else "None of these runs has a"
    where = repr(role) if role else " or ".join(map(repr, _MAIN_ROLES))
    return SetupError(f"{subject} metric {metric!r} in the role {where}. {cure}")
