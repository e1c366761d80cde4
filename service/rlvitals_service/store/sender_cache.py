"""Keeping what is known of a stream's senders in memory from one commit to the next.

Reading a thousand rows would cost each commit more than all its other work. Whatever changes a
stream's senders also gives it a new, random `senders_version`. So after a failed commit, or another
sidecar's, the stored version is unknown here and the rows are read again.
"""

import secrets
import threading
from dataclasses import dataclass, field

from rlvitals_service.launches import FiledLaunches
from rlvitals_service.store.headcount import Headcount
from rlvitals_service.store.streams import Stream

_MAX_STREAMS = 256
_MAX_SENDERS = 100_000  # About 50 MB. The latest stream is kept whatever its size.

Filed = dict[tuple[int, int | None], FiledLaunches]
"""By attempt and given attempt."""


@dataclass
class KnownSenders:
    """As much as has been read of one stream's senders.

    Attributes:
        headcounts: By attempt.
        filed: None until a sender needs filing.
    """

    headcounts: dict[int, Headcount] = field(default_factory=dict)
    filed: Filed | None = None


_lock = threading.Lock()
_by_version: dict[int, KnownSenders] = {}
_sizes: dict[int, int] = {}  # How many senders each holds.


def take(stream: Stream) -> KnownSenders:
    """What `keep` was last given, if it is current. The caller may change it."""
    with _lock:
        _sizes.pop(stream.contents.senders_version, None)
        return _by_version.pop(stream.contents.senders_version, None) or KnownSenders()


def keep(stream: Stream, known: KnownSenders) -> None:
    """Call this just before the stream is saved."""
    version = stream.contents.senders_version = secrets.randbits(62) + 1
    with _lock:
        _by_version[version] = known
        _sizes[version] = sum(len(each.senders) for each in known.headcounts.values())
        while len(_sizes) > 1 and (
            len(_sizes) > _MAX_STREAMS or sum(_sizes.values()) > _MAX_SENDERS
        ):
            oldest = next(iter(_sizes))
            del _sizes[oldest], _by_version[oldest]
