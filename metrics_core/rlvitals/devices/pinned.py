"""The pinned (page-locked) buffers that let a copy from a CUDA GPU run without the host waiting.

A buffer and its event are reused, and never freed, because freeing either calls CUDA. PyTorch then
records an event on the training stream from whichever thread let go last, and in a forked child the
call aborts the process.

A buffer is reused as soon as its copy has arrived, even if nobody has read it: the bytes move to
ordinary memory first. So only copies that the GPU has yet to make hold pinned memory, however long
the reporter's queue is. Nothing takes a lock, so a fork or a signal handler can't find one held.
"""

from __future__ import annotations

import sys
from collections import deque
from typing import Any

MAX_PINNED_BYTES = 512 * 2**20
"""For the whole process. A copy that would need more waits for the device instead."""
_SMALLEST_BYTES = 2**16
"""Most copies are smaller, and so share the same few buffers."""


class PinnedCopy:
    """Bytes on their way to the host."""

    def __init__(self, buffer: _PinnedBuffer, size: int) -> None:
        self._buffer, self._size = buffer, size
        self._arrived: list[Any] = []

    def read(self) -> Any:
        """The bytes, as an array in ordinary memory. Any thread may call this, and it may wait."""
        if not self._arrived:
            # A new thread's device is GPU 0, and any call to CUDA would open a context there.
            with sys.modules["torch"].cuda.device(self._buffer.device):
                self._buffer.event.synchronize()
            self.leave_buffer()
        return self._arrived[0]

    def leave_buffer(self) -> None:
        """Move the bytes to ordinary memory, once they have arrived."""
        if not self._arrived:
            # Two threads may be here at once. The buffer is not reused before one has finished,
            # so the first entry is whole, and only that is kept.
            self._arrived.append(self._buffer.array[: self._size].copy())
            del self._arrived[1:]


class _PinnedBuffer:
    def __init__(self, device: Any, size: int) -> None:
        torch = sys.modules["torch"]
        self.device = device
        self.tensor = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        self.array = self.tensor.numpy()
        # With `blocking`, a thread that waits for the event sleeps. Otherwise it spins on a core.
        self.event = torch.cuda.Event(blocking=True)
        self.latest: PinnedCopy | None = None


_all_buffers: list[_PinnedBuffer] = []
_rings: dict[tuple[Any, int], deque[_PinnedBuffer]] = {}
"""The buffers of each device and size, from the one that was used longest ago."""


def start_pinned_copy(data: Any, stream: Any) -> PinnedCopy | None:
    """Queue the copy of a 1-D tensor of bytes, or return None if no pinned memory can be had.

    Call it in inference mode, with `stream` and its device current.
    """
    size = max(_SMALLEST_BYTES, 1 << (len(data) - 1).bit_length())  # PyTorch would round it up too.
    ring = _rings.setdefault((data.device, size), deque())
    buffer = _take_idle(ring) or _allocate(data.device, size)
    if buffer is None:
        return None
    buffer.tensor[: len(data)].copy_(data, non_blocking=True)
    buffer.event.record(stream)
    buffer.latest = copy = PinnedCopy(buffer, len(data))
    ring.append(buffer)
    return copy


def _take_idle(ring: deque[_PinnedBuffer]) -> _PinnedBuffer | None:
    try:
        oldest = ring.popleft()
    except IndexError:
        return None
    if not oldest.event.query():
        ring.appendleft(oldest)
        return None
    if oldest.latest:
        oldest.latest.leave_buffer()
    return oldest


def _allocate(device: Any, size: int) -> _PinnedBuffer | None:
    left = MAX_PINNED_BYTES - sum([len(each.array) for each in _all_buffers])
    if size > left // 2:  # Large rollouts must leave room for the statistics.
        return None
    try:
        buffer = _PinnedBuffer(device, size)
    except RuntimeError:  # The system may limit pinned memory too.
        return None
    _all_buffers.append(buffer)
    return buffer
