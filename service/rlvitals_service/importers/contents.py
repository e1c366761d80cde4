"""A file's runs, read whole and checked before an import sends anything."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from rlvitals import wire
from rlvitals.configs import FlatConfig
from rlvitals.dialects import normalise
from rlvitals.errors import SetupError
from rlvitals_service.importers import formats
from rlvitals_service.importers.input_file import error_at
from rlvitals_service.importers.name_map import NO_NAME_MAP, NameMap
from rlvitals_service.importers.rows import name_problem
from rlvitals_service.importers.spilling import SpillingList
from rlvitals_service.intake.check import CheckedPush, check_push
from rlvitals_service.intake.limits import MAX_LABELS, MAX_METRICS


class RecordSource(NamedTuple):
    """The process that a record is from, as a push names it."""

    role: str
    rank: int
    world_size: int
    attempt: int
    started: float
    rollbacks: int = 0


SourcedRecord = tuple[RecordSource, wire.Record]


@dataclass
class ImportedRole:
    """What a file holds for one role of a run."""

    metrics: set[str] = field(default_factory=set)
    unpooled: set[str] = field(default_factory=set)
    labels: set[str] = field(default_factory=set)
    steps: set[int] = field(default_factory=set)
    first_steps: dict[int, int] = field(default_factory=dict)
    """Each attempt's lowest step."""


@dataclass
class ImportedRun:
    name: str
    entries: SpillingList[SourcedRecord] = field(default_factory=SpillingList)
    roles: defaultdict[str, ImportedRole] = field(default_factory=lambda: defaultdict(ImportedRole))
    closable: set[RecordSource] = field(default_factory=set)
    """The processes that ended a step or closed. Closing others would complete unfinished steps."""
    exported: dict[RecordSource, dict[str, Any]] = field(default_factory=dict)
    """What an export says of a process beyond its records, as fields of a push."""
    configs: dict[RecordSource, FlatConfig] = field(default_factory=dict)

    def describe(self) -> dict[str, Any]:
        """The summary that `rlvitals import --json` prints."""
        roles = [
            {
                "role": name,
                "steps": len(role.steps),
                "first_step": min(role.steps),
                "last_step": max(role.steps),
                "resumed_at": [step for _, step in sorted(role.first_steps.items())[1:]],
                "metrics": sorted(role.metrics),
                "unpooled": sorted(role.unpooled),
            }
            for name, role in self.roles.items()
        ]
        return {"run": self.name, "records": len(self.entries), "roles": roles}

    def add(self, checked: CheckedPush, where: str) -> None:
        push, source = checked.push, source_of(checked.push)
        if push.closed or any(record.last for record in push.records):
            self.closable.add(source)
        for name in ("clock_offset", "gaps", "error"):
            if value := getattr(push, name):
                self.exported.setdefault(source, {})[name] = value
        if checked.config:
            self.configs[source] = checked.config
        if not push.records:
            return
        role = self.roles[push.role]
        role.metrics |= checked.metrics
        role.labels |= checked.labels
        role.unpooled |= checked.metrics.intersection(push.unpooled)
        if len(role.metrics) > MAX_METRICS or len(role.labels) > MAX_LABELS:
            raise error_at(
                where,
                f"a run's role may have at most {MAX_METRICS:,} metric names and "
                f"{MAX_LABELS} slice labels. Keep steps and ids out of names.",
            )
        for record in records_of(checked):
            role.steps.add(record.step)
            first_step = role.first_steps.get(push.attempt, record.step)
            role.first_steps[push.attempt] = min(record.step, first_step)
            self.entries.append((source, record))


def records_of(checked: CheckedPush) -> list[wire.Record]:
    """In the form that an export has, so that the two can be compared. JSON can hold it."""
    return [
        wire.to_record(
            sent.step, readings, seq=sent.seq, last=sent.last, time=sent.time, merged=sent.merged
        )
        for sent, readings in zip(checked.push.records, checked.readings, strict=True)
    ]


def read_checked(
    path: Path, encoding: str | None = None, name_map: NameMap = NO_NAME_MAP
) -> Iterator[tuple[str, CheckedPush]]:
    """A file's pushes with their places, checked as the sidecar would check them."""
    for where, push in formats.read(path, encoding, name_map):
        try:
            yield where, check_push(push)
        except wire.PushError as error:
            raise error_at(where, str(error)) from None


def read_runs(
    path: Path,
    name: str | None = None,
    encoding: str | None = None,
    name_map: NameMap = NO_NAME_MAP,
) -> list[ImportedRun]:
    """All of a file, checked. `name` renames its only run, or picks one of several."""
    if name is not None and (problem := name_problem(name)):
        raise SetupError(f"--run: {problem}")
    runs: dict[str, ImportedRun] = {}
    for where, checked in read_checked(path, encoding, name_map):
        push = checked.push
        if (push.records or checked.config) and push.run not in runs:
            runs[push.run] = ImportedRun(push.run)
        if push.run in runs:
            runs[push.run].add(checked, where)
    runs = {key: run for key, run in runs.items() if run.roles}
    return list(runs.values()) if name is None else [_choose(runs, name, path)]


def _choose(runs: dict[str, ImportedRun], name: str, path: Path) -> ImportedRun:
    if normalise(name) in runs and name not in runs:
        name = normalise(name)
    if name not in runs and len(runs) > 1:
        raise SetupError(
            f"{path} holds {len(runs)} runs: {', '.join(map(repr, list(runs)[:10]))}. "
            "Give --run one of those names, or leave it out to import them all."
        )
    chosen = runs.get(name) or runs.popitem()[1]
    chosen.name = name
    return chosen


def source_of(push: wire.Push) -> RecordSource:
    return RecordSource(
        push.role, push.rank, push.world_size, push.attempt, push.started or 0.0, push.rollbacks
    )
