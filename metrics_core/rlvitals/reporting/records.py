"""Turning logged calls into checked, merged records. A bad value is left out, and the rest sent."""

import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from rlvitals import catalog, wire
from rlvitals.readings import Readings, pool
from rlvitals.redaction import redact_path
from rlvitals.reporting.values import check_name, to_python, whole_number
from rlvitals.stats import Stats, read
from rlvitals.summary import Summary
from rlvitals.warn_once import WarnOnce

END_OF_STEP = object()

Entry = tuple[Any, ...]
"""One call, as snapshots: the step, the stats or `END_OF_STEP`, the slice, and the Unix time.

A reporter adds its `StepHistory` as a fifth item. It is a plain tuple because the training thread
makes it, and a named one is slower to make.
"""


class LoggedAverages(dict[str, Any]):
    """A trainer's own averages, which came without counts. Their records say so."""


class LoggedRollouts(NamedTuple):
    """Stands in an entry in place of the statistics. Its types need NumPy, so they are not named.

    Attributes:
        rollouts: The `Rollouts`.
        text: Whether its reporter may send text and token ids.
        decoder: That reporter's `PieceDecoder`, or None.
    """

    rollouts: Any
    text: bool
    decoder: Any


_StepAndSlice = tuple[int, tuple[tuple[str, str], ...]]

_MAX_STATS_PER_RECORD = 2_000
"""A record with more is sent in pieces, so that no record comes near the limit on a body."""

_MAX_CHECKED_NAMES = 10_000
_checked_names: set[str] = set()


@dataclass
class _Group:
    """What was logged to one step and slice.

    Attributes:
        unread: They are read together, which costs far less than one at a time.
        time: That of the last call.
    """

    parts: list[Readings] = field(default_factory=list)
    unread: list[Stats] = field(default_factory=list)
    time: float = 0.0


_Groups = defaultdict[_StepAndSlice, _Group]


def to_records(entries: Iterable[Entry], warnings: WarnOnce) -> Iterator[wire.Record]:
    """Merge the entries of each step and slice, but never across the end of a step."""
    groups: _Groups = defaultdict(_Group)
    unpooled: set[str] = set()
    for raw_step, stats, labels, when, *_ in entries:
        try:
            step = whole_number("the step", raw_step)
            if stats is not END_OF_STEP:
                given = stats if isinstance(stats, Stats) else _readings(stats, warnings)
                group = groups[step, slice_labels(labels, warnings)]
                group.time = when
                if isinstance(given, Stats):
                    group.unread.append(given)
                    continue
                group.parts.append(given)
                if isinstance(stats, LoggedAverages):
                    unpooled.update(given.stats)
                continue
        except Exception as error:
            _warn_of_bad_call(warnings, error)
            continue
        records = _merge_groups(_read_groups(groups, warnings), unpooled)
        if not records or records[-1].step != step:
            records.append(wire.Record(step))
        records[-1].last, records[-1].time = True, when
        yield from records
    yield from _merge_groups(_read_groups(groups, warnings), unpooled)


def merge_records(records: Iterable[wire.Record]) -> list[wire.Record]:
    """Pool the records of each step and slice. None of them may end a step."""
    groups: _Groups = defaultdict(_Group)
    unpooled: set[str] = set()
    for record in records:
        unpooled.update(record.unpooled)
        group = groups[record.step, tuple((name, str(text)) for name, text in record.slice.items())]
        group.parts.append(wire.to_readings(msgspec.structs.replace(record, slice={})))
        group.time = record.time or 0.0
    return _merge_groups(groups, unpooled)


def to_checkpoints(entries: Iterable[Entry], warnings: WarnOnce) -> Iterator[wire.Checkpoint]:
    """In place of a slice, these entries have the path and whether it was deleted."""
    for step, _, (path, deleted), when, *_ in entries:
        try:
            text = check_name("the path", redact_path(os.fsdecode(path)), wire.MAX_PATH_LENGTH)
            yield wire.Checkpoint(text, whole_number("the step", step), time=when, deleted=deleted)
        except Exception as error:
            warnings.lose("bad checkpoint", f"ignored a call to checkpoint: {error}")


def _warn_of_bad_call(warnings: WarnOnce, error: Exception) -> None:
    warnings.lose("bad call", f"ignored a call to log or end_step: {error}")


def _read_groups(groups: _Groups, warnings: WarnOnce) -> dict[_StepAndSlice, _Group]:
    """Empty `groups`, and return those that had anything readable, with all of it in `parts`."""
    for group in groups.values():
        if group.unread:
            group.parts += _read_stats(group.unread, warnings)
    readable = {key: group for key, group in groups.items() if group.parts}
    groups.clear()
    return readable


def _read_stats(calls: list[Stats], warnings: WarnOnce) -> list[Readings]:
    """If a call can't be read, halve the list until it stands alone, so that no other is lost."""
    try:
        readings = read(*calls)
    except Exception as error:
        if half := len(calls) // 2:
            return _read_stats(calls[:half], warnings) + _read_stats(calls[half:], warnings)
        _warn_of_bad_call(warnings, error)
        return []
    named = _convert_each(readings.stats, "metric", warnings, lambda name, summary: summary)
    return [msgspec.structs.replace(readings, stats=named)]


def _merge_groups(groups: dict[_StepAndSlice, _Group], unpooled: set[str]) -> list[wire.Record]:
    """Pool the `parts` of each group into records."""
    records = []
    for (step, labels), group in groups.items():
        fields: dict[str, Any] = {"slice": dict(labels), "time": group.time}
        record = wire.to_record(step, pool(group.parts), **fields)
        stats = [(name, _compact(stat)) for name, stat in record.stats.items()]
        while len(stats) > _MAX_STATS_PER_RECORD:
            records.append(wire.Record(step, stats=dict(stats[:_MAX_STATS_PER_RECORD]), **fields))
            del stats[:_MAX_STATS_PER_RECORD]
        record.stats = dict(stats)
        records.append(record)
    for record in records if unpooled else ():
        record.unpooled = sorted(unpooled.intersection(record.stats))
    return records


def _compact(stat: wire.Stat | wire.Number) -> wire.Stat | wire.Number:
    """Send a single observation as a bare number: the same meaning in a quarter of the bytes."""
    if isinstance(stat, wire.Stat) and stat.count == 1 and (value := stat.sum) is not None:
        return value if stat == wire.Stat(1, value, m2=0.0, min=value, max=value) else stat
    return stat


def _readings(stats: Any, warnings: WarnOnce) -> Readings:
    if not isinstance(stats, dict):
        raise ValueError(
            "stats must be a Stats, a Rollouts, or a dict from metric names to values."
        )
    # Most values are finite floats under names that have passed before, and need no more checks.
    summaries = {
        name: Summary(1, value, 0.0, value, value)
        for name, value in stats.items()
        if type(value) is float
        and type(name) is str
        and name in _checked_names
        and math.isfinite(value)
    }
    if len(summaries) == len(stats):
        return Readings(summaries)
    others = {name: value for name, value in stats.items() if name not in summaries}
    summaries |= _convert_each(others, "metric", warnings, _summary)
    if len(_checked_names) < _MAX_CHECKED_NAMES:
        _checked_names.update(summaries)
    for metric in catalog.DERIVED:
        # The dict came from `Stats.summaries`, which adds derived metrics. Those can't be pooled,
        # so they are left for the sidecar to derive again from their pooled source.
        if metric.source in summaries and isinstance(stats.get(metric.name), Summary):
            summaries.pop(metric.name, None)
    return Readings(summaries)


def _summary(name: str, value: Any) -> Summary:
    if type(value) is float:
        return wire.to_summary(value)
    value = to_python(value)
    if isinstance(value, Summary):
        # Its constructor checks nothing, so it goes through the push format's checks as a dict.
        value = msgspec.to_builtins(wire.to_record(0, Readings({name: value})).stats[name])
    if isinstance(value, dict):
        # Not strict, because the sum of a float mask is a count too.
        return wire.to_summary(msgspec.convert(value, wire.Stat, strict=False))
    if value is None:
        raise ValueError("it is None. Log a number, or leave it out.")
    return wire.to_summary(value if isinstance(value, str) else float(value))


def slice_labels(labels: Any, warnings: WarnOnce) -> tuple[tuple[str, str], ...]:
    if isinstance(labels, dict):
        texts = _convert_each(labels, "slice label", warnings, _label)
        return tuple(sorted((name, text) for name, text in texts.items() if text))
    if labels is not None:
        warnings.warn("bad slice", 'ignored a slice that is not a dict, such as {"env": "math"}.')
    return ()


def _label(name: str, value: Any) -> str:
    if name == "rank":
        raise ValueError("that name is reserved. Give the label another.")
    value = to_python(value)
    if isinstance(value, dict | Summary):
        raise ValueError("its value must be text or a number.")
    text = "" if value is None else wire.label_text(value)
    return text and check_name("its value", text)


def _convert_each(
    values: dict[Any, Any], what: str, warnings: WarnOnce, convert: Any
) -> dict[str, Any]:
    """Convert each named value, leaving out those that fail."""
    converted = {}
    for name, value in values.items():
        try:
            checked = check_name("its name", name)
            converted[checked] = convert(checked, value)
        except Exception as error:
            shown = f"{name!r:.80}"
            warnings.lose(f"bad {what}", f"left out the {what} {shown}: {error}", shown)
    return converted
