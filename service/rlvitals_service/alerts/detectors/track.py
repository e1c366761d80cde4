"""What is remembered of one series from step to step."""

from statistics import median

import msgspec

from rlvitals_service.alerts.detectors.detector import Detector, Finding
from rlvitals_service.alerts.detectors.scales import Observation

BASELINE_STEPS = 160
TYPICAL_STEPS = 30  # The level that a message calls usual is the median of this many.
FIRING_STEPS = 20
ANCHOR_STEPS = 40
OPENING_STEPS = 5  # A climb is measured from the level of the first few steps.
RAMP_GAP = 20  # A ramp is taken to have begun this many steps before the window that shows it.
RELAPSE_STEPS = 25  # A fault that returns this soon must then stay away as long, or it would flap.
_ABSENT_STEPS = 25


class Track(msgspec.Struct):
    """One series of one rule. It is stored by field name, so a renamed field keeps its old `name`.

    Attributes:
        baseline: The latest healthy steps. A fault's steps stay out, so it never becomes normal.
        while_firing: The latest steps of the latest alert, from the lead-up to it.
        calm_steps: How many steps in a row have looked healthy while the alert fires.
        relapsed: The alert fired soon after the one before it had ended.
        anchor: The best level that the run has held for a while, and the step where it did.
        since_anchor: The steps since the anchor was last reconsidered.
        absent: How many steps have closed since the latest with a value.
        longest_absence: The longest such gap after which a value came again.
    """

    baseline: list[Observation] = msgspec.field(default_factory=list, name="usual")
    while_firing: list[Observation] = msgspec.field(default_factory=list, name="during")
    calm_steps: int = msgspec.field(default=0, name="calm")
    relapsed: bool = False
    anchor: Observation | None = None
    since_anchor: int = 0
    absent: int = 0
    longest_absence: int = 0

    @property
    def latest(self) -> Observation | None:
        healthy = self.baseline[-1] if self.baseline else None
        if self.while_firing and (healthy is None or healthy.step < self.while_firing[-1].step):
            return self.while_firing[-1]
        return healthy

    @property
    def is_abandoned(self) -> bool:
        """Whether values have stopped coming, allowing for a metric that skips steps."""
        return self.absent >= max(_ABSENT_STEPS, 2 * self.longest_absence)

    def is_firing_at(self, step: int) -> bool:
        """Whether this is the latest step of its alert."""
        return bool(self.while_firing) and self.while_firing[-1].step == step

    def typical(self, before_step: float = float("inf")) -> float | None:
        """The median of the latest healthy steps. None if there are none."""
        values = [each.value for each in self.baseline[-TYPICAL_STEPS:] if each.step < before_step]
        return median(values) if values else None

    def note_presence(self, has_value: bool) -> None:
        if not has_value:
            self.absent += 1
        elif self.absent:
            self.absent, self.longest_absence = 0, max(self.absent, self.longest_absence)

    def roll_back(self, step: int) -> None:
        """Forget this step and all later ones."""
        self.baseline = [point for point in self.baseline if point.step < step]
        self.while_firing = [point for point in self.while_firing if point.step < step]
        self.calm_steps = 0
        if self.anchor and self.anchor.step >= step:
            self.anchor = None

    def forget(self, step: int) -> None:
        """Forget one step, such as a stray one that would make every real step look old."""
        self.baseline = [point for point in self.baseline if point.step != step]
        self.while_firing = [point for point in self.while_firing if point.step != step]
        if self.anchor and self.anchor.step == step:
            self.anchor = None

    def forget_leading_zeros(self) -> None:
        while self.baseline and not self.baseline[0].value:
            del self.baseline[0]
            self.anchor = None

    def add_healthy(self, detector: Detector, point: Observation) -> None:
        self.baseline.append(point)
        del self.baseline[:-BASELINE_STEPS]
        self.since_anchor += 1
        if detector.creep_factor and min(self.since_anchor, len(self.baseline)) >= ANCHOR_STEPS:
            self.since_anchor = 0
            level = detector.level([each.value for each in self.baseline[-ANCHOR_STEPS:]])
            if self.anchor is None or detector.sign * (level - self.anchor.value) < 0:
                self.anchor = Observation(point.step, level)

    def amend(self, point: Observation) -> bool:
        """Give a step of the baseline its new value. Return whether it is still remembered."""
        for index, each in enumerate(self.baseline):
            if each.step == point.step:
                self.baseline[index] = point
                return True
        return False

    def add_firing(self, point: Observation) -> None:
        """Add a step of a firing alert, unless it is older than the latest."""
        if self.latest is None or self.latest.step < point.step:
            self.while_firing = [*self.while_firing, point][-FIRING_STEPS:]

    def start_firing(self, finding: Finding, point: Observation) -> None:
        """Take the steps that led up to a finding out of the baseline."""
        self.relapsed = bool(self.while_firing) and (
            sum(each.step > self.while_firing[-1].step for each in self.baseline) < RELAPSE_STEPS
        )
        kept = max(0, len(self.baseline) - (finding.window - 1))
        if finding.shape == "ramp":
            kept = max(kept - RAMP_GAP, min(kept, OPENING_STEPS))
        self.while_firing = [*self.baseline[kept:], point][-FIRING_STEPS:]
        self.calm_steps = 0
        del self.baseline[kept:]


class History:
    """What a detector looks at: a track's baseline, and then the new point.

    Attributes:
        span: The highest value less the lowest. No change among them can be larger.
    """

    def __init__(self, track: Track, point: Observation) -> None:
        self.points = [*track.baseline, point]
        self.values = [each.value for each in self.points]
        self.span = max(self.values) - min(self.values)
        self.anchor = track.anchor
        self.independent_samples = point.independent_samples
