"""Reading the evidence for an alert from the store: where a change is, and by which criterion."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from rlvitals.catalog import CRITERION_PREFIX, LENGTH_LABEL
from rlvitals.summary import UNLABELLED
from rlvitals_service.alerts import suspects
from rlvitals_service.alerts.detect import Detector
from rlvitals_service.alerts.rules import SEQUENCES, TOKENS
from rlvitals_service.alerts.suspects import Part, Verdict
from rlvitals_service.store import series
from rlvitals_service.store.columns import Column, Table
from rlvitals_service.store.database import Transaction
from rlvitals_service.store.log import Change
from rlvitals_service.store.series import BY_RANK, Window
from rlvitals_service.store.streams import Contents

STEPS_READ = 5
ASSUMED_UNITS = 200.0
_MANY_RANKS = 128  # With more, one earlier step is read, since every rank's record is decoded.


@dataclass
class Cause:
    """What the evidence shows.

    Attributes:
        verdicts: By `rank` or slice label, the likeliest first.
        compared: Whether there were parts to compare at all.
        criterion: The one behind most of a rise in the mask rate.
        rival_criteria: Whether it was one of several.
        k3_ratio: The first suspect's k3 over the others'.
        mask_rate: At the change's first step, so before that step's updates.
    """

    verdicts: dict[str, Verdict] = field(default_factory=dict)
    compared: bool = False
    criterion: str | None = None
    rival_criteria: bool = False
    k3_ratio: float | None = None
    mask_rate: float = 0.0

    def suspects(self) -> list[dict[str, str]]:
        found = [
            {by: value} for by, verdict in self.verdicts.items() for value in verdict.values[:8]
        ]
        if self.criterion and self.rival_criteria:
            found.append({"criterion": self.criterion})
        return found


class Evidence:
    """The steps that show a change, beside some usual steps before it."""

    def __init__(self, tx: Transaction, change: Change, first_step: int, usual: list[int]) -> None:
        self._tx = tx
        self._now = Window(change.stream, first_step, change.step, change.attempt)
        self._usual = usual[-STEPS_READ:]

    @np.errstate(all="ignore")  # Absurd values overflow, and then no part stands out.
    def explain(
        self, contents: Contents, metric: str, detector: Detector, units: float | None
    ) -> Cause:
        first = series.read(self._tx, replace(self._now, last=self._now.first), TOKENS, None)
        cause = Cause(mask_rate=_mean(first[UNLABELLED]) if first else 0.0)
        whole = self._parts(metric, None, units).get(UNLABELLED)
        if whole is None:
            return cause
        baseline = sum(whole.before) / len(whole.before) if whole.before else 0.0
        found = {}
        for by in (BY_RANK, *sorted(contents.labels)):
            parts = self._parts(metric, by, units)
            cause.compared |= len(parts) > 1
            verdict = suspects.find(detector, parts, baseline)
            if verdict and UNLABELLED not in verdict.values:
                found[by] = verdict
        # Length goes with many things, so it is the likeliest only when nothing else stands out.
        for by in sorted(found, key=lambda by: (by == LENGTH_LABEL, -found[by].score)):
            cause.verdicts[by] = found[by]
        if metric == TOKENS:
            self._blame_criterion(cause, contents, whole.mean - baseline)
        if cause.verdicts and metric in (TOKENS, "zero_weight_fraction", "k3"):
            cause.k3_ratio = self._k3_ratio(*next(iter(cause.verdicts.items())))
        return cause

    def ranks_with_nonfinite(self, metric: str) -> Cause:
        tables = series.read(self._tx, self._now, metric, BY_RANK)
        counts = {rank: table[:, Column.NONFINITE].sum() for rank, table in tables.items()}
        ranks = sorted((rank for rank in counts if counts[rank]), key=lambda rank: -counts[rank])
        verdicts = {BY_RANK: Verdict(ranks, 1.0, math.inf)}
        return Cause(verdicts if 0 < len(ranks) <= len(counts) / 2 else {}, len(counts) > 1)

    def _parts(self, metric: str, by: str | None, units: float | None) -> dict[str, Part]:
        now = {v: t for v, t in self._read(metric, by).items() if _count(t)}
        if by and len(now) < 2:
            return {}
        before = self._read_before(metric, by, 1 if len(now) > _MANY_RANKS else STEPS_READ)
        sizes = self._read(SEQUENCES, by) if metric == TOKENS and units else {}
        sizes = sizes if sizes.keys() >= now.keys() else now
        total = sum(map(_count, sizes.values())) or 1.0
        return {
            value: Part(
                _count(table),
                _mean(table),
                math.sqrt(np.nan_to_num(table[:, Column.M2]).sum()) / _count(table),
                (units or ASSUMED_UNITS) * _count(sizes[value]) / total,
                [_mean(row[None]) for row in before.get(value, ()) if row[Column.COUNT]],
            )
            for value, table in now.items()
        }

    def _blame_criterion(self, cause: Cause, contents: Contents, rise: float) -> None:
        rises = {}
        for metric in contents.metrics:
            if metric.startswith(CRITERION_PREFIX):
                for part in self._parts(metric, None, None).values():
                    usual = sum(part.before) / len(part.before) if part.before else 0.0
                    rises[metric.removeprefix(CRITERION_PREFIX)] = part.mean - usual
        top, *others = sorted(rises, key=lambda name: (-rises[name], name)) or [""]
        if top and rises[top] >= max([rise / 2, *(1.5 * rises[name] for name in others)]):
            cause.criterion, cause.rival_criteria = top, bool(others)

    def _k3_ratio(self, by: str, verdict: Verdict) -> float | None:
        tables = self._read("k3", by)
        inside = [table for value, table in tables.items() if value in verdict.values]
        outside = [table for value, table in tables.items() if value not in verdict.values]
        if not inside or not outside or (others := _mean(np.concatenate(outside))) <= 0:
            return None
        return _mean(np.concatenate(inside)) / others

    def _read(self, metric: str, by: str | None) -> dict[str, Table]:
        return series.read(self._tx, self._now, metric, by)

    def _read_before(self, metric: str, by: str | None, steps: int) -> dict[str, Table]:
        rows: dict[str, list[Table]] = {}
        for step in self._usual[-steps:]:
            # A backlog may be read after a rollback, so prefer this attempt to what counts by now.
            window = replace(self._now, first=step, last=step)
            tables = series.read(self._tx, window, metric, by)
            tables = tables or series.read(self._tx, replace(window, attempt=None), metric, by)
            for value, table in tables.items():
                rows.setdefault(value, []).append(table)
        return {value: np.concatenate(tables) for value, tables in rows.items()}


def _count(table: Table) -> float:
    return float(table[:, Column.COUNT].sum())


def _mean(table: Table) -> float:
    return float(table[:, Column.SUM].sum()) / (_count(table) or 1.0)
