"""Everything measured over some tokens: the unit that is sent, stored and pooled."""

from collections.abc import Sequence

import msgspec

from rlvitals.summary import Summary, merge_named


class Readings(msgspec.Struct, omit_defaults=True):
    """The summaries of a micro-batch, a rank's step or a whole step, by metric name."""

    stats: dict[str, Summary] = {}


def pool(parts: Sequence[Readings]) -> Readings:
    """Merge readings exactly. Order matters only to the last bit of a sum."""
    if len(parts) == 1:
        return parts[0]
    return Readings(merge_named(part.stats for part in parts))
