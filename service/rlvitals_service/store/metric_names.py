"""Which metrics a stream can be asked for, and which of them are not pooled."""

from rlvitals import catalog
from rlvitals_service.store.streams import Stream

_TRAINERS_OWN_LOGS = ("areal/", "slime/", "trl/", "verl/")
"""The prefixes under which the integrations pass on a trainer's own averages."""


def readable(stream: Stream) -> set[str]:
    """The metrics that were sent, and those that are derived from them."""
    sent = stream.contents.metrics
    return sent | {each.name for each in catalog.DERIVED if each.source in sent}


def unpooled(stream: Stream) -> set[str]:
    """The metrics that came as someone else's averages, without counts."""
    own_logs = {name for name in stream.contents.metrics if name.startswith(_TRAINERS_OWN_LOGS)}
    return stream.contents.unpooled | own_logs
