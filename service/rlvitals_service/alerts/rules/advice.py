"""What to check when a change is confined to a slice, by the plain meaning of its label."""

import re

from rlvitals_service.alerts.location import is_version

_LAG = re.compile(r"(^|[\W_])(lag|staleness)($|[\W_])", re.IGNORECASE)
_BY_LABEL = {
    "lag": "Check how far the samplers lag behind the trainer: sync weights more often, "
    "or drop older rollouts.",
    "version": "Check why rollouts still come from that policy version, and that it loaded whole.",
    "sampler": "Check that sampler's weights, precision and sampling settings.",
    "turn": "Check how that turn is joined to the one before: its template, its tokenisation, "
    "and tool output in the mask.",
    "update": "Check the number of updates per batch, and the learning rate: each update moves "
    "the policy further from the one that sampled.",
}


def for_label(label: str) -> str | None:
    """None for a label with no meaning of its own."""
    if _LAG.search(label):
        return _BY_LABEL["lag"]
    return _BY_LABEL.get("version" if is_version(label) else label.lower())
