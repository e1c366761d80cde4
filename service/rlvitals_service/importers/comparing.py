"""What an import has to send: a file's records, less those that the sidecar already holds."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain

from msgspec.structs import replace

from rlvitals import catalog, wire
from rlvitals.errors import SetupError
from rlvitals.summary import Summary, merge_named
from rlvitals_service.importers.contents import ImportedRun, RecordSource, SourcedRecord, source_of
from rlvitals_service.importers.spilling import SpillingList

# Records without a `seq` are numbered from here: above any number that a reporter counts up to,
# and below the numbers that an export gives them.
_FIRST_SEQ = 2**51
_EXPORT_SEQ = 2**52

StepKey = tuple[str, int, int]  # A role, an attempt and a step.
_StepValues = dict[tuple[int, int], dict[tuple[str, str], float | None]]
"""For each attempt and step, the mean of each role's metrics. None is not finite."""


class DifferentRunError(SetupError):
    """The sidecar has another run under the same name."""


def missing(
    run: ImportedRun, stored: Iterable[wire.Push], *, is_same_run: bool = False
) -> SpillingList[SourcedRecord]:
    """The records that the stored run lacks, each with a `seq` so that a retry is safe.

    Unless they are known to be, the two are the same run only if one has all of the other's values.
    Comparing values instead of files also covers a log that was saved another way, a step that was
    half written, and an import that was interrupted.
    """
    in_file = SpillingList(_without_repeats(run.entries))
    in_sidecar = SpillingList((source_of(push), each) for push in stored for each in push.records)
    next_seq: defaultdict[tuple[str, int, float], int] = defaultdict(lambda: _FIRST_SEQ)
    for source, record in chain(in_file, in_sidecar):
        if record.seq is not None and record.seq < _EXPORT_SEQ:
            next_seq[_process(source)] = max(next_seq[_process(source)], record.seq + 1)
    equal_steps = _equal_compacted_steps(in_file, in_sidecar) if in_sidecar else set()
    if equal_steps:
        in_sidecar = SpillingList(e for e in in_sidecar if _step_key(*e) not in equal_steps)
    unmatched = Counter(
        fingerprint for entry in in_sidecar for _, fingerprint in _fingerprints(*entry)
    )
    stored_markers = {(source, record.step, record.last) for source, record in in_sidecar}

    wanted = SpillingList[SourcedRecord]()
    for source, record in in_file:
        if _step_key(source, record) in equal_steps:
            continue
        if record.stats:
            new = _new_part(unmatched, source, record) if unmatched else record
        else:  # A record without values only marks the end of a step.
            new = None if (source, record.step, record.last) in stored_markers else record
        if new is None:
            continue
        if new.seq is None:
            new = replace(new, seq=next_seq[_process(source)])
            next_seq[_process(source)] += 1
        wanted.append((source, new))
    if is_same_run or not unmatched.total():
        return wanted
    stored_steps = _values_by_step(in_sidecar)
    # Each side has values that the other lacks.
    if differing := next((each for each in wanted if not _only_copies(*each, stored_steps)), None):
        source, record = differing
        raise DifferentRunError(
            f"The sidecar has a different run named {run.name!r}: they part at step {record.step} "
            f"of {source.role!r}. Give another name with --run, or `rlvitals delete` that run."
        )
    return wanted


def _values_by_step(entries: Iterable[SourcedRecord]) -> _StepValues:
    steps: _StepValues = defaultdict(dict)
    for source, record in entries:
        for name, stat in record.stats.items():
            steps[source.attempt, record.step][source.role, name] = _mean(stat)
    return steps


def _only_copies(source: RecordSource, record: wire.Record, stored: _StepValues) -> bool:
    """Whether a record just repeats stored values under catalog names that its step lacks.

    A log that an earlier release imported lacks such copies, and is still the same run. The copy
    of a share may count its opposite.
    """
    known = stored.get((source.attempt, record.step), {})
    copyable = {*known.values(), *(1 - mean for mean in known.values() if mean is not None)}
    return bool(record.stats) and all(
        catalog.describe(name) and (source.role, name) not in known and _mean(stat) in copyable
        for name, stat in record.stats.items()
    )


def _mean(stat: object) -> float | None:
    assert isinstance(stat, wire.Stat)
    return float(stat.sum or 0.0) / stat.count if stat.count else None


def _without_repeats(entries: Iterable[SourcedRecord]) -> Iterator[SourcedRecord]:
    """Leave out a record whose `seq` its process has used before, as the sidecar would."""
    seen = set()
    for source, record in entries:
        identity = _process(source), record.seq
        if record.seq is None or identity not in seen:
            seen.add(identity)
            yield source, record


def _equal_compacted_steps(
    in_file: SpillingList[SourcedRecord], in_sidecar: SpillingList[SourcedRecord]
) -> set[StepKey]:
    """The steps whose ranks one side has merged, and whose totals are the same on both."""
    compacted = {
        _step_key(source, record) for source, record in chain(in_file, in_sidecar) if record.merged
    }

    def totals(entries: Iterable[SourcedRecord]) -> dict[StepKey, dict[str, Summary]]:
        parts = defaultdict(list)
        for source, record in entries:
            if (key := _step_key(source, record)) in compacted:
                parts[key].append(wire.to_readings(record).stats)
        return {key: merge_named(stats) for key, stats in parts.items()}

    def same(a: Summary, b: Summary) -> bool:
        counts = (a.count, a.nonfinite) == (b.count, b.nonfinite)
        return counts and math.isclose(a.sum, b.sum, abs_tol=1e-9 * a.count)

    if not compacted:
        return set()
    left, right = totals(in_file), totals(in_sidecar)
    return {
        key
        for key in left.keys() & right.keys()
        if left[key].keys() == right[key].keys()
        and all(same(summary, right[key][name]) for name, summary in left[key].items())
    }


def _step_key(source: RecordSource, record: wire.Record) -> StepKey:
    return source.role, source.attempt, record.step


def _new_part(
    unmatched: Counter[int], source: RecordSource, record: wire.Record
) -> wire.Record | None:
    """The part of a record that is not stored yet. The rest is taken out of `unmatched`."""
    new = []
    for name, fingerprint in _fingerprints(source, record):
        if unmatched[fingerprint]:
            unmatched[fingerprint] -= 1
        else:
            new.append(name)
    stats = {name: record.stats[name] for name in new}
    return replace(record, stats=stats) if new else None


def _fingerprints(source: RecordSource, record: wire.Record) -> Iterator[tuple[str, int]]:
    """A hash for each value. The sum is hashed as text, because hash(-1.0) == hash(-2.0)."""
    key = (source, record.step)
    for name, stat in record.stats.items():
        assert isinstance(stat, wire.Stat)
        yield name, hash((key, name, stat.count, stat.nonfinite, str(stat.sum or 0.0)))


def _process(source: RecordSource) -> tuple[str, int, float]:
    """What a `seq` is unique within."""
    return source.role, source.rank, source.started
