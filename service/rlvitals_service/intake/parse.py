"""From a request's bytes to a checked push, or to an error that names the field and the cure."""

import json
import re
import zlib
from typing import Any

import msgspec

from rlvitals import wire
from rlvitals_service.intake.check import CheckedPush, check_push

_GZIP_MAGIC = b"\x1f\x8b"
_UNSTORABLE = re.compile("[\x00\ud800-\udfff]")
_MAX_DEPTH = 32
_MAX_JSON_VALUES = 600_000  # A decoded value takes far more memory than its text does.
_EXAMPLE = '{"run": "my-run", "records": [{"step": 1, "stats": {"loss": 0.5}}]}'
_SEND_NAME = f"Send text of 1 to {wire.MAX_NAME_LENGTH} characters."
_SEND_INTEGER = "Send a whole number from 0 to 2^53."
_SEND_TIME = "Send a Unix time in seconds."
_CURES = {
    "run": _SEND_NAME,
    "role": _SEND_NAME,
    "records": f"Send a list of at most {wire.MAX_RECORDS:,} records, as in {_EXAMPLE}.",
    "rank": "Send a whole number from 0 to `world_size` - 1.",
    "world_size": f"Send the number of ranks, from 1 to {wire.MAX_WORLD_SIZE:,}.",
    "attempt": _SEND_INTEGER,
    "step": _SEND_INTEGER,
    "seq": _SEND_INTEGER,
    "count": "Send the number of observations, a whole number from 0 to 2^53.",
    "started": _SEND_TIME,
    "time": _SEND_TIME,
    "path": f"Send text of 1 to {wire.MAX_PATH_LENGTH:,} characters.",
    "checkpoints": 'Send a list, each like {"step": 100, "path": "out/checkpoint-100"}.',
    "last": "Send true or false.",
    "closed": "Send true or false.",
    "slice": f"Send an object of labels, with names and values of at most {wire.MAX_NAME_LENGTH} "
    "characters.",
    "histograms": "Send each criterion's `bins`, ascending, with their `tokens` and `sequences`.",
    "worst": 'Send a list of at most 100, each like {"id": "a7", "k3": 0.2, "tokens": 90}.',
    "stats": f"Send an object that maps names of 1 to {wire.MAX_NAME_LENGTH} characters to a "
    'number, or to {"sum": ..., "count": ...}.',
}

_decode = msgspec.json.Decoder(wire.Push).decode


class MalformedPushError(wire.PushError):
    """The body can't be read at all: it is not JSON, or its gzip is damaged."""

    def __init__(self, problem: str) -> None:
        super().__init__("body", problem)


class PushTooLargeError(wire.PushError):
    """The body is too large to be decoded."""

    def __init__(self, problem: str) -> None:
        super().__init__("body", problem)


def too_large() -> PushTooLargeError:
    return PushTooLargeError(
        f"it is over the limit of {wire.MAX_BODY_BYTES // 2**20} MiB, uncompressed. "
        "Send fewer records in each push."
    )


def is_compressed(body: bytes) -> bool:
    return body.startswith(_GZIP_MAGIC)


def parse_push(body: bytes) -> CheckedPush:
    """Decode and check a push, or raise `wire.PushError`."""
    return check_push(decode_push(body))


def decode_push(body: bytes) -> wire.Push:
    """Read a push from JSON, which may be gzipped. This checks only its size and its types."""
    if is_compressed(body):
        body = _gunzip(body)
    # Every JSON value follows one of these characters, so their number bounds that of the values.
    if len(body) > _MAX_JSON_VALUES and sum(map(body.count, (b",", b"[", b"{"))) > _MAX_JSON_VALUES:
        problem = (
            f"it is over the limit of {_MAX_JSON_VALUES:,} JSON values. Send fewer records at once."
        )
        raise PushTooLargeError(problem)
    return _decode_json(body)


def _gunzip(body: bytes) -> bytes:
    inflater = zlib.decompressobj(wbits=31)  # 31 selects the gzip format.
    try:
        plain = inflater.decompress(body, wire.MAX_BODY_BYTES + 1)
    except zlib.error as error:
        raise MalformedPushError(f"the gzip data is damaged ({error}). Resend it.") from None
    if len(plain) > wire.MAX_BODY_BYTES:
        raise too_large()
    if not inflater.eof or inflater.unused_data:
        raise MalformedPushError("it is not one whole gzip stream. Compress it as one.")
    return plain


def _decode_json(body: bytes) -> wire.Push:
    # msgspec reads nearly every push. It would accept a NUL, which PostgreSQL can't store.
    if b"\\u0000" not in body:
        try:
            return _decode(body)
        except (ValueError, RecursionError):
            pass
    # The standard parser is slower, but it takes a BOM, UTF-16 and bare NaN, and lets `7.0` be 7.
    # Its result also lets an error name the metric that is at fault.
    try:
        value = json.loads(body, parse_float=_float_or_int)
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise MalformedPushError(f"it is not JSON ({error}). Send {_EXAMPLE}.") from None
    check_text(value, "")
    try:
        return msgspec.convert(value, wire.Push)
    except msgspec.ValidationError as error:
        raise _explain(error, value) from None


def _float_or_int(text: str) -> float:
    value = float(text)
    return int(value) if value.is_integer() and abs(value) <= wire.MAX_INTEGER else value


def _too_deep() -> MalformedPushError:
    return MalformedPushError(f"it nests deeper than {_MAX_DEPTH} levels. Send {_EXAMPLE}.")


def check_text(value: Any, path: str, depth: int = 0) -> None:
    """Refuse text that a database can't store, anywhere inside a JSON value."""
    if depth > _MAX_DEPTH:
        raise _too_deep()
    if isinstance(value, str) and _UNSTORABLE.search(value):
        raise wire.PushError(path or "body", "it holds a NUL or half a surrogate pair. Remove it.")
    if isinstance(value, dict):
        for key, item in value.items():
            check_text(key, path, depth)
            check_text(item, f"{path}.{key}" if path else key, depth + 1)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            check_text(item, f"{path}[{index}]", depth + 1)


def locate(error: msgspec.ValidationError) -> tuple[str, str]:
    """The path to the field that msgspec refused, and what is wrong with it."""
    problem, _, location = str(error).partition(" - at ")
    path = location.rpartition("$")[2].strip("`.")
    if missing := re.fullmatch(r"Object missing required field `(\w+)`", problem):
        path, problem = f"{path}.{missing[1]}".lstrip("."), "it is missing"
    return path, problem[0].lower() + problem[1:]


def _explain(error: msgspec.ValidationError, push: Any) -> wire.PushError:
    """Reword msgspec's error, adding the cure for the innermost field that has one."""
    path, problem = locate(error)
    cures = [_CURES[word] for word in re.findall(r"\w+", path) if word in _CURES]
    # msgspec writes `[...]` for a key, so find the metric that it means.
    if inside := re.match(r"records\[(\d+)\]\.stats\[\.\.\.\]", path):
        for name, stat in push["records"][int(inside[1])]["stats"].items():
            try:
                msgspec.convert(stat, wire.Stat | wire.Number)
            except msgspec.ValidationError:
                path = path.replace("[...]", f".{name[: wire.MAX_NAME_LENGTH]}", 1)
                break
    cure = cures[-1] if cures else f"Send {_EXAMPLE}."
    return wire.PushError(path or "body", f"{problem}. {cure}")
