"""What an import has to send: a file's records, less those that the sidecar already holds."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from rlvitals import wire
from rlvitals.summary import Summary, merge_named
from rlvitals_service.errors import SetupError
from rlvitals_service.importers.plan import Entry, Run, Source, source_of

_FIRST_SEQ = 2**51  # Above any that a sender counts up to, and below those that an export adds.
_EXPORT_SEQ = 2**52

Place = tuple[str, int, int]  # A role, an attempt and a step.


def missing(run: Run, stored: Iterable[wire.Push]) -> list[Entry]:
    """What the stored run lacks, numbered so that a retry is safe.

    They are the same run only if one holds all of the other's values. Comparing values, and not
    files, also covers a log saved another way, a step that was half written, and a broken import.
    """
    ours = list(_without_repeats(run.entries))
    theirs = [(source_of(push), record) for push in stored for record in push.records]
    used: defaultdict[tuple[str, int, float], int] = defaultdict(lambda: _FIRST_SEQ)
    for source, record in (*ours, *theirs):
        if record.seq is not None and record.seq < _EXPORT_SEQ:
            used[_process(source)] = max(used[_process(source)], record.seq + 1)
    alike = _compacted_alike(ours, theirs)
    theirs = [entry for entry in theirs if _place(*entry) not in alike]
    held = Counter(fact for entry in theirs for _, fact in _facts(*entry))
    ends = {(source, record.step, record.last) for source, record in theirs}

    wanted = []
    for source, record in ours:
        if _place(source, record) in alike:
            continue
        if record.stats:
            new = _less(held, source, record) if held else record
        else:
            new = None if (source, record.step, record.last) in ends else record
        if new is None:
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


def _without_repeats(entries: Iterable[Entry]) -> Iterator[Entry]:
    numbered = set()
    for source, record in entries:
        identity = _process(source), record.seq
        if record.seq is None or identity not in numbered:
            numbered.add(identity)
            yield source, record


def _compacted_alike(ours: list[Entry], theirs: list[Entry]) -> set[Place]:
    """The steps whose ranks one side has merged, and whose totals are the same on both."""
    places = {_place(source, record) for source, record in (*ours, *theirs) if record.merged}

    def totals(entries: list[Entry]) -> dict[Place, dict[str, Summary]]:
        parts = defaultdict(list)
        for source, record in entries:
            if (place := _place(source, record)) in places:
                parts[place].append(wire.to_readings(record).stats)
        return {place: merge_named(stats) for place, stats in parts.items()}

    def same(a: Summary, b: Summary) -> bool:
        counts = (a.count, a.nonfinite) == (b.count, b.nonfinite)
        return counts and math.isclose(a.sum, b.sum, abs_tol=1e-9 * a.count)

    left, right = totals(ours), totals(theirs)
    return {
        place
        for place in left.keys() & right.keys()
        if left[place].keys() == right[place].keys()
        and all(same(summary, right[place][name]) for name, summary in left[place].items())
    }


def _place(source: Source, record: wire.Record) -> Place:
    return source.role, source.attempt, record.step


def _less(held: Counter[int], source: Source, record: wire.Record) -> wire.Record | None:
    """The part of a record that is not held. What is held is struck off."""
    new = []
    for name, fact in _facts(source, record):
        if held[fact]:
            held[fact] -= 1
        else:
            new.append(name)
    stats = {name: record.stats[name] for name in new}
    return replace(record, stats=stats) if new else None


def _facts(source: Source, record: wire.Record) -> Iterator[tuple[str, int]]:
    """A hash for each value. As text, because Python gives -1.0 and -2.0 the same one."""
    place = (source, record.step)
    for name, stat in record.stats.items():
        assert isinstance(stat, wire.Stat)
        yield name, hash((place, name, stat.count, stat.nonfinite, str(stat.sum or 0.0)))


def _process(source: Source) -> tuple[str, int, float]:
    """What a `seq` is unique within."""
    return source.role, source.rank, source.started
