"""How readings are stored: MessagePack, compressed with zlib when that is worth the time.

This is part of the database format. It is here so that a push is encoded before its commit begins.
"""

import zlib

import msgspec

from rlvitals.histogram import Histogram
from rlvitals.outliers import Outlier
from rlvitals.readings import Readings
from rlvitals.summary import Summary

_COMPRESS_ABOVE_BYTES = 1024
_ZLIB_HEADER = 0x78  # The first byte of zlib data. No MessagePack map starts with it.


class _UndecodedStats(msgspec.Struct):
    """Readings whose summaries are left as bytes."""

    stats: dict[str, msgspec.Raw] = {}


class _WithoutStats(msgspec.Struct):
    """Readings whose summaries are skipped."""

    histograms: dict[str, Histogram] = {}
    worst: list[Outlier] = []


_decode_detail = msgspec.msgpack.Decoder(_WithoutStats).decode
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Readings).decode
_decode_undecoded = msgspec.msgpack.Decoder(_UndecodedStats).decode
_decode_summary = msgspec.msgpack.Decoder(Summary).decode


def encode(readings: Readings) -> bytes:
    data = _encode(readings)
    return zlib.compress(data, 1) if len(data) > _COMPRESS_ABOVE_BYTES else data


def decode(data: bytes) -> Readings:
    return _decode(_decompress(data))


def decode_metric(data: bytes, metric: str) -> Summary | None:
    """One summary, without building the others."""
    raw = _decode_undecoded(_decompress(data)).stats.get(metric)
    return None if raw is None else _decode_summary(raw)


def decode_detail(data: bytes) -> Readings:
    """Everything but the summaries."""
    detail = _decode_detail(_decompress(data))
    return Readings({}, detail.histograms, detail.worst)


def _decompress(data: bytes) -> bytes:
    return zlib.decompress(data) if data[0] == _ZLIB_HEADER else data
