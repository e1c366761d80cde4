"""Bytes that move to a temporary file as they grow, so that a large read takes little memory."""

import logging
import shutil
import tempfile
import weakref
from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Generator, Hashable, Iterable, Iterator
from typing import IO, Generic, TypeVar

_PIECE_BYTES = 2**18
_REPLY_BYTES_IN_MEMORY = 2**20
_MIN_FREE_BYTES = 256 * 2**20  # The database may be on the same disk, and needs room more.

_Key = TypeVar("_Key", bound=Hashable)

logger = logging.getLogger(__name__)


class _Buffer:
    """Some stretches of the file, and then `tail`, which is still in memory.

    Stretch n holds this buffer's bytes from `bounds[n]` up to `bounds[n + 1]`, at `offsets[n]`.
    """

    def __init__(self) -> None:
        self.bounds = array("q", [0])
        self.offsets = array("q")
        self.tail = bytearray()


class SpillBuffers(Generic[_Key]):
    """A buffer for each key. They are appended to in any order, and then read one at a time.

    If the temporary folder is nearly full, they stay in memory, so that the read still succeeds.

    Args:
        bytes_in_memory: Whenever they hold more than this together, they all move to the file.
    """

    def __init__(self, bytes_in_memory: int = _REPLY_BYTES_IN_MEMORY) -> None:
        self._buffers: defaultdict[_Key, _Buffer] = defaultdict(_Buffer)
        self._limit: float = bytes_in_memory
        self._held = 0
        self._file: IO[bytes] | None = None

    def __iter__(self) -> Iterator[_Key]:
        """The keys, in the order of their first `append`."""
        return iter(self._buffers)

    def size(self, key: _Key) -> int:
        buffer = self._buffers[key]
        return buffer.bounds[-1] + len(buffer.tail)

    def append(self, key: _Key, data: bytes) -> None:
        self._buffers[key].tail += data
        self._held += len(data)
        if self._held > self._limit:
            try:
                self._spill()
            except OSError as error:
                self._limit = float("inf")
                logger.warning("A large read stays in memory: %s. Check TMPDIR.", error)

    def read(self, key: _Key, start: int, stop: int) -> bytearray:
        """A copy of one buffer's bytes from `start` up to `stop`."""
        buffer, data = self._buffers[key], bytearray()
        spilled = buffer.bounds[-1]
        while self._file and (at := start + len(data)) < min(stop, spilled):
            stretch = bisect_right(buffer.bounds, at) - 1
            self._file.seek(buffer.offsets[stretch] + at - buffer.bounds[stretch])
            data += self._file.read(min(stop, buffer.bounds[stretch + 1]) - at)
        data += memoryview(buffer.tail)[max(0, start - spilled) : max(0, stop - spilled)]
        return data

    def pieces(self, keys: Iterable[_Key]) -> Generator[bytes, None, None]:
        """These buffers end to end, in pieces of a convenient size for sending."""
        piece = bytearray()
        for key in keys:
            for start in range(0, self.size(key), _PIECE_BYTES):
                piece += self.read(key, start, start + _PIECE_BYTES)
                if len(piece) >= _PIECE_BYTES:
                    yield bytes(piece)
                    piece.clear()
        if piece:
            yield bytes(piece)

    def _spill(self) -> None:
        """A buffer gives up its tail only once all of that is written, so an error loses none."""
        if shutil.disk_usage(tempfile.gettempdir()).free - self._held < _MIN_FREE_BYTES:
            raise OSError("the temporary folder's disk is nearly full")
        if self._file is None:
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        for buffer in self._buffers.values():
            if buffer.tail:
                offset, written = self._file.seek(0, 2), 0
                while written < len(buffer.tail):
                    written += self._file.write(memoryview(buffer.tail)[written:])
                buffer.offsets.append(offset)
                buffer.bounds.append(buffer.bounds[-1] + written)
                buffer.tail = bytearray()
        self._held = 0


def spilled(pieces: Iterable[bytes]) -> Generator[bytes, None, None]:
    """The same bytes. They are all made now, so reading them later costs next to nothing."""
    buffers = SpillBuffers[None]()
    for piece in pieces:
        buffers.append(None, piece)
    return buffers.pieces([None])
