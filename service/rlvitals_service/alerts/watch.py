"""When a firing alert is judged afresh, and which changes in it are believed. No I/O.

Steps are counted only if they show the trouble, so a run that logs every tenth step is no special
case.
"""

import re
from collections.abc import Sequence

import msgspec

from rlvitals_service.alerts.blocks import kind_of
from rlvitals_service.alerts.model import Alert, NamedCause, Reason
from rlvitals_service.alerts.rules.base import Explanation

_WORSE = 10.0  # This many times the magnitude that people last heard of is news.
_RESTATED = 2.0  # This many times the magnitude in its message is worth a new message.
_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 2, 8  # Steps between reviews.
_NEW_SUSPECT_STEPS = 4
_OTHER_CHANGE_STEPS = 12  # Longer, because a weak fault's suspect does not stand out every time.
_MILDER_STEPS = 25
_NUMBER = re.compile(r"\d[\d,.]*(e[-+]?\d+)?")


class CutShort(msgspec.Struct, frozen=True):
    """The steps after `last_good_step` that closed before the time `at` were in trouble."""

    at: float
    last_good_step: int | None


class Watch(msgspec.Struct):
    """What is remembered of one rule's latest alert on one role. It is stored by field name.

    Attributes:
        attempt: The attempt whose steps it follows.
        latest_start: When the newest process of that launch began.
        steps: How many have shown the trouble. The fields that end in `_at` are such counts.
        cause: Its advice, without the numbers.
        stated_magnitude: That of the step which its message describes.
        candidates: Changes that every review since `candidates_at` has shown.
        news: Why people are to be told of it again.
        is_quiet: It is a harmless condition that came back, so it notifies nobody.
        ended: The alert itself, if it was harmless and has recovered.
        cut_short: The rule's latest alert that ended with its launch, and not by recovering.
        summary: With `advice`, what its rule last said. A cause from the rollouts goes between.
        doubted_cause: The last diagnosis did not find `named_cause`.
        worsened_step: Where it last got much worse. Earlier steps say nothing of its cause.
        cause_tries: How often rollouts that came late were diagnosed, since it was last judged.
        held_until: Until then, it waits for its step's rollouts before it notifies.
        counted_step: The number of the latest step that was counted in `steps`.
    """

    attempt: int
    latest_start: float | None = None
    steps: int = 0
    reviewed_at: int = 0
    changed_at: int = 0
    critical_at: int = 0
    cause: str = ""
    is_harmless: bool = False
    magnitude: float | None = None
    stated_magnitude: float | None = None
    heard_magnitude: float | None = None
    heard_suspects: list[str] = []
    heard_critical: bool = False
    candidates: list[str] = []
    candidates_at: int = 0
    news: Reason | None = None
    is_quiet: bool = False
    ended: Alert | None = None
    cut_short: CutShort | None = None
    summary: str = ""
    advice: str = ""
    named_cause: NamedCause | None = None
    doubted_cause: bool = False
    worsened_step: int = 0
    cause_tries: int = 0
    held_until: float = 0.0
    counted_step: int = -1

    def see(self, magnitude: float | None, step: int, is_amendment: bool = False) -> None:
        """Count a step that shows the trouble, but only once, however many ranks come late."""
        if step > self.counted_step or not is_amendment:
            self.steps, self.counted_step = self.steps + 1, step
        self.magnitude = magnitude
        self.heard_magnitude = self.heard_magnitude or magnitude

    @property
    def is_worse(self) -> bool:
        return self._has_grown(self.heard_magnitude, _WORSE)

    @property
    def is_due(self) -> bool:
        """A review reads the store, so they grow rarer while they show nothing new."""
        interval = min(_LONGEST_INTERVAL, (self.steps - self.changed_at) // 4)
        if self.candidates:
            interval = _SHORTEST_INTERVAL
        return self.is_worse or self.steps - self.reviewed_at >= max(_SHORTEST_INTERVAL, interval)

    @property
    def has_eased(self) -> bool:
        """Whether a critical alert is well clear of being so, and will not soon be again."""
        now, heard = self.magnitude, self.heard_magnitude
        has_halved = now is None or heard is None or now <= heard / 2
        return has_halved and self.steps - self.critical_at >= _MILDER_STEPS

    def believes(self, alert: Alert, latest: Explanation) -> bool:
        """Take in a review. Return whether the alert should now say what it says."""
        self.reviewed_at = self.steps
        verdict = (cause_of(latest), latest.is_harmless)
        is_alike = {*_names(latest.suspects)} == {*_names(alert.suspects)}
        if is_alike and verdict == (self.cause, self.is_harmless):
            self.candidates = []
            return self._has_grown(self.stated_magnitude, _RESTATED)
        named = main_suspects(latest.suspects)
        new = [each for each in named if each not in _names(alert.suspects)]
        changes = new or [repr((named, verdict))]
        self.candidates = [each for each in changes if each in self.candidates]
        if not self.candidates:
            self.candidates, self.candidates_at = changes, self.steps
        needed = _NEW_SUSPECT_STEPS if new else _OTHER_CHANGE_STEPS
        return self.steps - self.candidates_at >= needed

    def adopt(self, latest: Explanation) -> None:
        """The alert now says this."""
        self.cause, self.is_harmless = cause_of(latest), latest.is_harmless
        self.summary, self.advice = latest.summary, latest.advice
        self.stated_magnitude, self.candidates = self.magnitude, []
        self.reviewed_at = self.changed_at = self.steps

    def see_causes(self, found: Sequence[NamedCause]) -> None:
        """Take in a diagnosis. A cause is kept until two in a row have not found it."""
        kind = kind_of(self.named_cause.cause) if self.named_cause else None
        same = next((each for each in found if kind_of(each.cause) == kind), None)
        if kind and not same and not self.doubted_cause:
            self.doubted_cause = True
        else:
            self.named_cause, self.doubted_cause = same or next(iter(found), None), False

    def hear(self, alert: Alert) -> None:
        """Measure later changes from the alert as it stands."""
        self.heard_magnitude = max(self.magnitude or 0.0, self.heard_magnitude or 0.0) or None
        self.heard_suspects = _names(alert.suspects) or self.heard_suspects
        self.heard_critical |= alert.severity == "critical"

    def _has_grown(self, earlier: float | None, factor: float) -> bool:
        return bool(self.magnitude and earlier and self.magnitude >= factor * earlier)


def cause_of(explanation: Explanation) -> str:
    return _NUMBER.sub("", explanation.advice)


def main_suspects(suspects: Sequence[dict[str, str]]) -> list[str]:
    """Those of the likeliest label, such as `rank=3`. A rejection criterion is not a place."""
    places = [each for each in suspects if "criterion" not in each]
    return _names([each for each in places if each.keys() == places[0].keys()])


def _names(suspects: Sequence[dict[str, str]]) -> list[str]:
    return sorted(f"{label}={value}" for each in suspects for label, value in each.items())
