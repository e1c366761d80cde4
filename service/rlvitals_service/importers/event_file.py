"""The events in one of TensorBoard's files, each of which has a length and two checksums."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlvitals.errors import SetupError

_HEADER = struct.Struct("<QI")
_FOOTER = struct.Struct("<I")


class DamagedEventError(Exception):
    """An event fails its checksum, or is no event."""


def whole_events(path: Path, offset: int = 0) -> Iterator[tuple[Any, int]]:
    """Each event from `offset` on, with the offset of its end. It stops at one that is cut off.

    TensorBoard's own loader can't start at an offset, and stops at damage without a word.
    """
    try:
        from google.protobuf.message import DecodeError
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c
    except ImportError:
        raise SetupError(
            "Reading event files needs TensorBoard. Run: pip install tensorboard"
        ) from None
    with path.open("rb") as file:
        file.seek(offset)
        while len(header := file.read(_HEADER.size)) == _HEADER.size:
            length, checksum = _HEADER.unpack(header)
            if checksum != masked_crc32c(header[:8]) or length >= 2**31:
                raise DamagedEventError
            data, footer = file.read(length), file.read(_FOOTER.size)
            if len(data) < length or len(footer) < _FOOTER.size:
                return
            if _FOOTER.unpack(footer)[0] != masked_crc32c(data):
                raise DamagedEventError
            offset += _HEADER.size + length + _FOOTER.size
            try:
                yield Event.FromString(data), offset
            except DecodeError:
                raise DamagedEventError from None
