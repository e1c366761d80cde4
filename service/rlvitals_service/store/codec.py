"""How readings are stored: MessagePack, compressed with zlib when that is worth the time."""

import zlib

import msgspec

from rlvitals.histogram import Histogram
from rlvitals.outliers import Outlier
from rlvitals.readings import Readings
from rlvitals.summary import Summary

_COMPRESS_ABOVE = 1024
_ZLIB_HEADER = 0x78  # No MessagePack map starts with this byte.


class _Undecoded(msgspec.Struct):
    stats: dict[str, msgspec.Raw] = {}


class _Detail(msgspec.Struct):
    histograms: dict[str, Histogram] = {}
    worst: list[Outlier] = []


_decode_detail = msgspec.msgpack.Decoder(_Detail).decode
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Readings).decode
_decode_names = msgspec.msgpack.Decoder(_Undecoded).decode
_decode_summary = msgspec.msgpack.Decoder(Summary).decode


def encode(readings: Readings) -> bytes:
    data = _encode(readings)
    return zlib.compress(data, 1) if len(data) > _COMPRESS_ABOVE else data


def decode(data: bytes) -> Readings:
    return _decode(_inflate(data))


def decode_metric(data: bytes, metric: str) -> Summary | None:
    """One summary, without building the others."""
    raw = _decode_names(_inflate(data)).stats.get(metric)
    return None if raw is None else _decode_summary(raw)


def decode_detail(data: bytes) -> Readings:
    """Everything but the summaries."""
    detail = _decode_detail(_inflate(data))
    return Readings({}, detail.histograms, detail.worst)


def _inflate(data: bytes) -> bytes:
    return zlib.decompress(data) if data[0] == _ZLIB_HEADER else data
