"""A file's runs, read whole and checked before an import sends anything."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from rlvitals import wire
from rlvitals_service.errors import SetupError
from rlvitals_service.importers import formats
from rlvitals_service.importers.names import composed
from rlvitals_service.importers.rows import name_problem
from rlvitals_service.store.limits import MAX_LABELS, MAX_METRICS


class Source(NamedTuple):
    """The process that a record is from, as a push names it."""

    role: str
    rank: int
    world_size: int
    attempt: int
    started: float


Entry = tuple[Source, wire.Record]


@dataclass
class Role:
    metrics: set[str] = field(default_factory=set)
    unpooled: set[str] = field(default_factory=set)
    labels: set[str] = field(default_factory=set)
    steps: set[int] = field(default_factory=set)
    starts: dict[int, int] = field(default_factory=dict)
    """Each attempt's lowest step."""


@dataclass
class Run:
    name: str
    entries: list[Entry] = field(default_factory=list)
    roles: defaultdict[str, Role] = field(default_factory=lambda: defaultdict(Role))
    closable: set[Source] = field(default_factory=set)
    """Closing any other sender would pass its unfinished last step off as whole."""

    def describe(self) -> dict[str, Any]:
        roles = [
            {
                "role": name,
                "steps": len(role.steps),
                "first_step": min(role.steps),
                "last_step": max(role.steps),
                "resumed_at": [step for _, step in sorted(role.starts.items())[1:]],
                "metrics": sorted(role.metrics),
                "unpooled": sorted(role.unpooled),
            }
            for name, role in self.roles.items()
        ]
        return {"run": self.name, "records": len(self.entries), "roles": roles}


def read(path: Path, name: str | None = None) -> list[Run]:
    """All of a file, checked. `name` renames its only run, or picks one of several."""
    if name is not None and (problem := name_problem(name)):
        raise SetupError(f"--run: {problem}")
    runs: dict[str, Run] = {}
    for where, prepared in formats.read(path):
        push = prepared.push
        if not push.records and push.run not in runs:
            continue
        run = runs.get(push.run) or runs.setdefault(push.run, Run(push.run))
        source = source_of(push)
        if push.closed or any(record.last for record in push.records):
            run.closable.add(source)
        if not push.records:
            continue
        role = run.roles[push.role]
        role.metrics |= prepared.metrics
        role.labels |= prepared.labels
        role.unpooled |= prepared.metrics.intersection(push.unpooled)
        if len(role.metrics) > MAX_METRICS or len(role.labels) > MAX_LABELS:
            raise SetupError(
                f"{where}: a run's role may have at most {MAX_METRICS:,} metric names and "
                f"{MAX_LABELS} slice labels. Keep steps and ids out of names."
            )
        for sent, readings in zip(push.records, prepared.readings, strict=True):
            role.steps.add(sent.step)
            role.starts[push.attempt] = min(sent.step, role.starts.get(push.attempt, sent.step))
            # In the form that an export has, so that the two can be compared.
            record = wire.to_record(
                sent.step,
                readings,
                seq=sent.seq,
                last=sent.last,
                time=sent.time,
                merged=sent.merged,
            )
            run.entries.append((source, record))
    if name is None:
        return list(runs.values())
    if composed(name) in runs and name not in runs:
        name = composed(name)
    if name not in runs and len(runs) > 1:
        raise SetupError(
            f"{path} holds {len(runs)} runs: {', '.join(map(repr, list(runs)[:10]))}. "
            "Give --run one of those names, or leave it out to import them all."
        )
    chosen = runs.get(name) or runs.popitem()[1]
    chosen.name = name
    return [chosen]


def source_of(push: wire.Push) -> Source:
    return Source(push.role, push.rank, push.world_size, push.attempt, push.started or 0.0)
