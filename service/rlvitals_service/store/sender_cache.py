"""Keeping a stream's senders in memory from one commit to the next.

Closing a step looks at every rank, and reading a thousand rows would cost each commit more than
all its other work. Whatever changes a stream's senders also gives it a new, random
`senders_version`. So after a failed commit, or another sidecar's, the stored version is unknown
here and the rows are read again.
"""

import secrets
import threading

from rlvitals_service.steps import Sender
from rlvitals_service.store.streams import Stream

_MAX_STREAMS = 256

SendersByAttempt = dict[int, list[Sender]]
"""Each list is in order of `number`, which is therefore the index."""

_lock = threading.Lock()
_by_version: dict[int, SendersByAttempt] = {}


def take(stream: Stream) -> SendersByAttempt:
    """The senders that `keep` was last given, if they are current. The caller may change them."""
    with _lock:
        return _by_version.pop(stream.contents.senders_version, {})


def keep(stream: Stream, senders: SendersByAttempt) -> None:
    """Call this just before the stream is saved."""
    stream.contents.senders_version = secrets.randbits(62) + 1
    with _lock:
        _by_version[stream.contents.senders_version] = senders
        if len(_by_version) > _MAX_STREAMS:
            del _by_version[next(iter(_by_version))]
