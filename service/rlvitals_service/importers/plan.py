"""What an import would send: a file's records, less those that the sidecar already holds."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from rlvitals import wire
from rlvitals_service.errors import SetupError
from rlvitals_service.importers import formats
from rlvitals_service.importers.names import composed
from rlvitals_service.importers.rows import name_problem
from rlvitals_service.store.limits import MAX_LABELS, MAX_METRICS

_FIRST_SEQ = 2**51  # Above any that a sender counts up to, and below those that an export adds.
_EXPORT_SEQ = 2**52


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
        if not push.records:
            continue
        run = runs.get(push.run) or runs.setdefault(push.run, Run(push.run))
        role = run.roles[push.role]
        role.metrics |= prepared.metrics
        role.labels |= prepared.labels
        role.unpooled |= prepared.metrics.intersection(push.unpooled)
        if len(role.metrics) > MAX_METRICS or len(role.labels) > MAX_LABELS:
            raise SetupError(
                f"{where}: a run's role may have at most {MAX_METRICS:,} metric names and "
                f"{MAX_LABELS} slice labels. Keep steps and ids out of names."
            )
        source = _source(push)
        for sent, readings in zip(push.records, prepared.readings, strict=True):
            role.steps.add(sent.step)
            role.starts[push.attempt] = min(sent.step, role.starts.get(push.attempt, sent.step))
            # In the form that an export has, so that the two can be compared.
            record = wire.to_record(
                sent.step, readings, seq=sent.seq, last=sent.last, time=sent.time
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


def missing(run: Run, stored: Iterable[wire.Push]) -> list[Entry]:
    """What the stored run lacks, numbered so that a retry is safe.

    They are the same run only if one holds all of the other's values. Comparing values, and not
    files, also covers a log saved another way, a step that was half written, and a broken import.
    """
    held: Counter[int] = Counter()
    used: defaultdict[tuple[str, int, float], int] = defaultdict(lambda: _FIRST_SEQ)
    numbered = set()
    for push in stored:
        source = _source(push)
        for record in push.records:
            held.update(fact for _, fact in _facts(source, record))
            if record.seq is not None and record.seq < _EXPORT_SEQ:
                used[_process(source)] = max(used[_process(source)], record.seq + 1)
    for source, record in run.entries:
        if record.seq is not None and record.seq < _EXPORT_SEQ:
            used[_process(source)] = max(used[_process(source)], record.seq + 1)

    wanted = []
    for source, record in run.entries:
        if record.seq is not None:
            if (identity := (_process(source), record.seq)) in numbered:
                continue
            numbered.add(identity)
        if not (new := _less(held, source, record) if held else record):
            continue
        if new.seq is None:
            new = replace(new, seq=used[_process(source)])
            used[_process(source)] += 1
        wanted.append((source, new))
    if wanted and held.total():
        source, record = wanted[0]
        raise SetupError(
            f"The sidecar has a different run named {run.name!r}: they part at step {record.step} "
            f"of {source.role!r}. Give another name with --run, or `rlvitals delete` that run."
        )
    return wanted


def _less(held: Counter[int], source: Source, record: wire.Record) -> wire.Record | None:
    """The part of a record that is not held. What is held is struck off."""
    new = []
    for name, fact in _facts(source, record):
        if held[fact]:
            held[fact] -= 1
        else:
            new.append(name)
    stats = {name: record.stats[name] for name in new if name}
    return replace(record, stats=stats) if new else None


def _facts(source: Source, record: wire.Record) -> Iterator[tuple[str, int]]:
    """A hash for each value. As text, because Python gives -1.0 and -2.0 the same one."""
    place = (source, record.step)
    for name, stat in record.stats.items():
        assert isinstance(stat, wire.Stat)
        yield name, hash((place, name, stat.count, stat.nonfinite, str(stat.sum or 0.0)))
    if not record.stats:
        yield "", hash(place)


def _source(push: wire.Push) -> Source:
    return Source(push.role, push.rank, push.world_size, push.attempt, push.started or 0.0)


def _process(source: Source) -> tuple[str, int, float]:
    """What a `seq` is unique within."""
    return source.role, source.rank, source.started
