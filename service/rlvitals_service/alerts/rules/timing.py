"""The rule on steps that have slowed down. `timing_explanation` says which phase grew."""

from bisect import bisect_left

from rlvitals.catalog import EVAL_ROLE
from rlvitals.phases import SECONDS_PREFIX, STEP_SECONDS, is_occasional
from rlvitals_service.alerts.detectors import slowdown
from rlvitals_service.alerts.detectors.scales import Observation
from rlvitals_service.alerts.detectors.track import Track
from rlvitals_service.alerts.evidence import Evidence
from rlvitals_service.alerts.model import Alert
from rlvitals_service.alerts.rules.base import AlertUpdate, Explanation, StepRule
from rlvitals_service.alerts.rules.timing_explanation import SlowSteps, explain_slow_steps
from rlvitals_service.alerts.state import PooledStep, RoleState
from rlvitals_service.timing import working_time

_KEY = "slow_step"
_UPDATE = f"{SECONDS_PREFIX}update"
_SLOWER_AGAIN = 1.25


class SlowStepRule(StepRule[SlowSteps]):
    """It has one track, of every step's time. Its anchor is where the alert began, and from what.

    Slow steps join the track too, so that a second slowdown shows on top of the first.
    """

    def watches(self, role: str, metric: str) -> bool:
        is_timed = metric.startswith(SECONDS_PREFIX) and not is_occasional(metric)
        return is_timed and role != EVAL_ROLE

    def detect(self, step: PooledStep, state: RoleState) -> SlowSteps | None:
        track = _advance(step, state)
        found = track and slowdown.find_slowdown([each.value for each in track.baseline])
        if not (track and found):
            return None
        steps = [each.step for each in track.baseline]
        before, slow = steps[: -found.slow_steps], steps[-found.slow_steps :]
        onset = slow[found.lead]
        track.anchor, state.slowdown_block = Observation(onset, found.usual), found.block_size
        return SlowSteps(before[-found.baseline_steps :], slow, found.block_size, onset)

    def explain(self, breach: SlowSteps, evidence: Evidence) -> Explanation:
        return explain_slow_steps(breach, evidence)

    def follow(self, step: PooledStep, state: RoleState, alert: Alert) -> AlertUpdate | None:
        track = _advance(step, state)
        if track is None:
            return None
        if track.anchor is None:  # The steps that it was measured against are forgotten.
            return AlertUpdate("unreported")
        onset, usual = track.anchor.step, track.anchor.value
        seconds = [each.value for each in track.baseline]
        found = slowdown.find_slowdown(seconds)
        if found and found.usual > _SLOWER_AGAIN * usual:
            return AlertUpdate("superseded")
        since = [each.value for each in track.baseline if each.step >= onset]
        if calm := slowdown.recovered_steps(since, state.slowdown_block, usual):
            # The slow steps leave the track, or a relapse would look usual.
            track.baseline[-len(since) : -calm] = []
            return AlertUpdate("recovered")
        return None


def _advance(step: PooledStep, state: RoleState) -> Track | None:
    """Take in a step. None unless it is timed, and is the latest."""
    timed = {name: each for name, each in step.stats.items() if name.startswith(SECONDS_PREFIX)}
    means = {name: each.mean for name, each in timed.items() if each.mean is not None}
    if not means or step.role == EVAL_ROLE:
        return None
    if not 0 < (seconds := working_time(means)) < float("inf"):
        return None
    # A step lasts as long as its slowest rank.
    regular = [STEP_SECONDS] if STEP_SECONDS in means else means
    lags = [(timed[n].max or 0.0) - means[n] for n in regular if not is_occasional(n)]
    point = Observation(step.number, seconds + max([0.0, *lags]))

    track = state.tracks.setdefault(_KEY, Track())
    if _UPDATE in means and not state.times_updates:
        state.times_updates, track.baseline = True, []  # The critic's warm-up had none.
    place = bisect_left([each.step for each in track.baseline], step.number)
    if not track.amend(point):
        track.baseline.insert(place, point)
    del track.baseline[: -slowdown.REMEMBERED_STEPS]
    return track if track.baseline[-1] is point else None


SLOW_STEP = SlowStepRule(name="slow_step")
