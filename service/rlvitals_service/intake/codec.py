"""How readings are stored, so that one metric can be read without decoding the others.

This is part of the database format. It is here so that a push is encoded before its commit begins.
The first byte tells three forms apart:

- Small readings are one MessagePack map.
- Larger ones are `_SECTIONS_MARK` and then `_Sections`.
- Databases before format 0005 hold larger ones as that map compressed with zlib. They are still
  read, but only as a whole.

Summaries are mostly random digits, which zlib shortens little and slowly. So they are only written
in their shortest form, and zlib is kept for what repeats: names, slices and histograms.
"""

import zlib
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from math import copysign
from typing import Any

import msgspec

from rlvitals.histogram import Histogram
from rlvitals.outliers import Outlier
from rlvitals.readings import Readings
from rlvitals.summary import Summary

_SMALL_BYTES = 1024
_SECTIONS_MARK = 0xC1  # MessagePack never uses this byte.
_ZLIB_HEADER = 0x78  # No MessagePack map starts with it.
_GROUP_SIZE = 16  # It is part of the format.
_SLICE_GROUP_BYTES = 2**16  # zlib looks back only half as far, so a longer group saves no space.
_CACHED_NAME_LISTS, _MAX_CACHED_NAME_BYTES = 32, 2**16

_Slices = dict[str, dict[str, Summary]]


class _Sections(msgspec.Struct, array_like=True, gc=False):
    """Decoding this copies only the `names`. A metric's *position* is its place among them.

    Attributes:
        names: The list of metrics, compressed.
        groups: Lists of `_GROUP_SIZE` summaries without their slices, in the order of `names`.
        group_bounds: Where each of those lists starts in `groups`, and where the last one ends.
        checksums: The CRC-32 of each group. zlib checks the other sections itself.
        slices: Compressed maps from a position to that metric's slices.
        slice_starts: The first position in each of those maps.
        detail: The histograms and worst sequences, compressed. It is empty if there are none.
    """

    names: bytes
    groups: memoryview
    group_bounds: list[int]
    checksums: list[int]
    slices: list[memoryview]
    slice_starts: list[int]
    detail: memoryview


class _UndecodedStats(msgspec.Struct):
    """Readings whose summaries are left as bytes."""

    stats: dict[str, msgspec.Raw] = {}


class _WithoutStats(msgspec.Struct):
    """Readings whose summaries are skipped."""

    histograms: dict[str, Histogram] = {}
    worst: list[Outlier] = []


_encode = msgspec.msgpack.Encoder().encode
_decode_whole = msgspec.msgpack.Decoder(Readings).decode
_decode_undecoded = msgspec.msgpack.Decoder(_UndecodedStats).decode
_decode_summary = msgspec.msgpack.Decoder(Summary).decode
_decode_detail = msgspec.msgpack.Decoder(_WithoutStats).decode
_decode_sections = msgspec.msgpack.Decoder(_Sections).decode
_decode_names = msgspec.msgpack.Decoder(list[str]).decode
_decode_group = msgspec.msgpack.Decoder(list[Summary | float]).decode
_decode_slice_group = msgspec.msgpack.Decoder(dict[int, msgspec.Raw]).decode
_decode_slices = msgspec.msgpack.Decoder(_Slices).decode


def encode(readings: Readings) -> bytes:
    whole = _encode(readings)
    if len(whole) <= _SMALL_BYTES:
        return whole
    summaries = list(readings.stats.values())
    short = [_shortened(each) for each in summaries]
    groups = [_encode(short[at : at + _GROUP_SIZE]) for at in range(0, len(short), _GROUP_SIZE)]
    slices = list(_slice_groups(summaries))
    detail = b""
    if readings.histograms or readings.worst:
        detail = _compress(_encode(_WithoutStats(readings.histograms, readings.worst)))
    names = _encode(list(readings.stats))
    sections = (
        (_compress_cached if len(names) <= _MAX_CACHED_NAME_BYTES else _compress)(names),
        b"".join(groups),
        list(accumulate(map(len, groups), initial=0)),
        [zlib.crc32(group) for group in groups],
        [_compress(_encode(group)) for group in slices],
        [min(group) for group in slices],
        detail,
    )
    return bytes([_SECTIONS_MARK]) + _encode(sections)


def decode(data: bytes) -> Readings:
    if data[0] != _SECTIONS_MARK:
        return _decode_whole(_whole(data))
    sections = _sections(data)
    stats = _unsliced_stats(sections)
    if sections.slices:
        stats = dict(_with_slices(sections, stats))
    detail = _detail(sections)
    return Readings(stats, detail.histograms, detail.worst)


def decode_each(data: bytes) -> Iterator[tuple[str, Summary]]:
    """Each metric and its summary, with only one metric's slices decoded at a time."""
    if data[0] != _SECTIONS_MARK:
        undecoded = _decode_undecoded(_whole(data)).stats
        return ((name, _decode_summary(raw)) for name, raw in undecoded.items())
    sections = _sections(data)
    return _with_slices(sections, _unsliced_stats(sections))


def decode_unsliced(data: bytes) -> dict[str, Summary]:
    """Every summary, without its slices."""
    if data[0] != _SECTIONS_MARK:
        return {name: _without_slices(summary) for name, summary in decode_each(data)}
    return _unsliced_stats(_sections(data))


def decode_metric(data: bytes, metric: str, with_slices: bool) -> Summary | None:
    """One summary, without building the others."""
    if data[0] != _SECTIONS_MARK:
        if (raw := _decode_undecoded(_whole(data)).stats.get(metric)) is None:
            return None
        return _decode_summary(raw) if with_slices else _without_slices(_decode_summary(raw))
    sections = _sections(data)
    if (position := _positions(sections.names).get(metric)) is None:
        return None
    group, place = divmod(position, _GROUP_SIZE)
    summary = _restored(_group(sections, group)[place])
    if with_slices and (found := bisect_right(sections.slice_starts, position)):
        raw = _decode_slice_group(zlib.decompress(sections.slices[found - 1])).get(position)
        if raw is not None:
            return msgspec.structs.replace(summary, by=_decode_slices(raw))
    return summary


def decode_detail(data: bytes) -> Readings:
    """Everything but the summaries."""
    is_whole = data[0] != _SECTIONS_MARK
    detail = _decode_detail(_whole(data)) if is_whole else _detail(_sections(data))
    return Readings({}, detail.histograms, detail.worst)


def _shortened(summary: Summary) -> object:
    """A lone observation as its value, and other summaries without their trailing defaults."""
    count, total, m2, low, high, nonfinite, batches, mean_sum, _ = msgspec.structs.astuple(summary)
    if nonfinite or batches != 1 or mean_sum is not None:
        return (count, *map(_short, (total, m2, low, high)), nonfinite, batches, _short(mean_sum))
    if m2 is None and low is None and high is None:
        return count, _short(total)
    # 0.0 equals -0.0, so a zero takes the longer form, which keeps the sign of each field.
    if count == 1 and total and total == low == high and m2 == 0 and copysign(1, m2) > 0:
        return _short(total)
    return count, _short(total), _short(m2), _short(low), _short(high)


def _short(number: Any) -> Any:
    """A whole number as an integer, which takes 1 to 5 bytes, not 9, and decodes as that float."""
    if number is None or number % 1 or not -(2**31) < number < 2**31:
        return number
    return int(number) if number or copysign(1, number) > 0 else number


def _restored(short: Summary | float) -> Summary:
    return short if isinstance(short, Summary) else Summary(1, short, 0.0, short, short)


def _without_slices(summary: Summary) -> Summary:
    return summary if summary.by is None else msgspec.structs.replace(summary, by=None)


def _slice_groups(summaries: Sequence[Summary]) -> Iterator[dict[int, msgspec.Raw]]:
    """Metrics share their labels' values, so several are compressed together."""
    group: dict[int, msgspec.Raw] = {}
    size = 0
    for position, summary in enumerate(summaries):
        if summary.by is not None:
            group[position] = raw = msgspec.Raw(_encode(summary.by))
            size += len(raw)
            if size >= _SLICE_GROUP_BYTES:
                yield group
                group, size = {}, 0
    if group:
        yield group


def _compress(data: bytes) -> bytes:
    return zlib.compress(data, 1)


# The ranks and steps of a run nearly all have the same list of names.
_compress_cached = lru_cache(_CACHED_NAME_LISTS)(_compress)


@lru_cache(_CACHED_NAME_LISTS)
def _positions(names: bytes) -> dict[str, int]:
    return {name: at for at, name in enumerate(_decode_names(zlib.decompress(names)))}


def _whole(data: bytes) -> bytes:
    return zlib.decompress(data) if data[0] == _ZLIB_HEADER else data


def _sections(data: bytes) -> _Sections:
    return _decode_sections(memoryview(data)[1:])


def _group(sections: _Sections, number: int) -> list[Summary | float]:
    group = sections.groups[sections.group_bounds[number] : sections.group_bounds[number + 1]]
    if zlib.crc32(group) != sections.checksums[number]:
        raise msgspec.DecodeError("a record's values do not match their checksum")
    summaries: list[Summary | float] = _decode_group(group)
    return summaries


def _unsliced_stats(sections: _Sections) -> dict[str, Summary]:
    short = [each for number in range(len(sections.checksums)) for each in _group(sections, number)]
    return dict(zip(_positions(sections.names), map(_restored, short), strict=True))


def _with_slices(sections: _Sections, stats: dict[str, Summary]) -> Iterator[tuple[str, Summary]]:
    groups = dict(zip(sections.slice_starts, sections.slices, strict=True))
    undecoded: dict[int, msgspec.Raw] = {}
    for position, (name, summary) in enumerate(stats.items()):
        if position in groups:
            undecoded = _decode_slice_group(zlib.decompress(groups[position]))
        if position in undecoded:
            yield name, msgspec.structs.replace(summary, by=_decode_slices(undecoded[position]))
        else:
            yield name, summary


def _detail(sections: _Sections) -> _WithoutStats:
    return _decode_detail(zlib.decompress(sections.detail)) if sections.detail else _WithoutStats()
