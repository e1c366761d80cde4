"""What to check when a change is confined to a slice, by the plain meaning of its label."""

import re
from collections.abc import Collection

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
_OF_THE_POLICY = {"policy", "model", "weight", "weights", "param", "actor", "sampler", "rollout"}
"""With one of these words a version is the policy's, which `prompt_version` is not."""
_COUNTED_FROM_ZERO = {"lag", "turn", "update"}
"""At 0 nothing is stale, no turn came before and no update was taken, so none is the cause."""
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


def for_slices(label: str, values: Collection[str]) -> str | None:
    """None for a label with no meaning of its own, or if its meaning can't explain these values."""
    meaning = _meaning(label)
    if meaning in _COUNTED_FROM_ZERO and "0" in values:
        return None
    return _BY_LABEL.get(meaning)


def includes_fresh_samples(label: str, values: Collection[str]) -> bool:
    """Whether one of the slices is lag 0, where the sampler is not behind."""
    return _meaning(label) == "lag" and "0" in values


def _meaning(label: str) -> str:
    words = {word.lower() for word in _WORD.findall(label)}
    if words & {"lag", "staleness"}:
        return "lag"
    if "version" in words and (len(words) == 1 or words & _OF_THE_POLICY):
        return "version"
    return label.lower()
