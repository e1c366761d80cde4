"""Rules on rollouts that are wasted.

A prompt group's rollouts often have the same outcome. Its size is not reported, so it is assumed.
"""

from dataclasses import replace

from rlvitals_service.alerts import phrases
from rlvitals_service.alerts.detectors.detector import Detector
from rlvitals_service.alerts.evidence import Evidence
from rlvitals_service.alerts.location import Location
from rlvitals_service.alerts.rules.causes import unless_a_symptom
from rlvitals_service.alerts.rules.policy import REWARD
from rlvitals_service.alerts.rules.series import SeriesRule
from rlvitals_service.alerts.rules.signals import SHARE_RISES, WatchedMetric, in_clusters_of, watch

_NEAR_AN_END = 0.25  # Of the reward's range.


def _advise_on_equal_rewards(_location: Location, evidence: Evidence) -> str:
    """The reward's place in its range tells groups that all succeed from groups that all fail."""
    invalid, wasted = evidence.level("invalid_fraction"), evidence.level("zero_advantage_fraction")
    if invalid and wasted and invalid > wasted / 2:
        return f"{phrases.percent(invalid)} of rollouts are invalid: mend that first."
    if (reward := evidence.level("reward")) is None:
        return "Report reward to tell whether the tasks are too easy or too hard."
    track = evidence.roles[evidence.step.role].tracks.get(next(iter(REWARD.signals_by_key)))
    seen = [reward, *(point.value for point in (track.baseline if track else ()))]
    if summary := evidence.step.stats.get("reward"):
        seen += [each for each in (summary.min, summary.max) if each is not None]
    low, high = min(0.0, *seen), max(1.0, *seen)
    fact = f"Reward is {reward:.3g}, on a scale that seems to run from {low:.3g} to {high:.3g}"
    if reward >= high - _NEAR_AN_END * (high - low):
        return f"{fact}, so the tasks look too easy: add harder ones, and check for reward hacking."
    if reward <= low + _NEAR_AN_END * (high - low):
        return f"{fact}, so the tasks look too hard: check the reward function, or add easier ones."
    return f"{fact}, so it shows no one cause: check that responses to a prompt still differ."


INVALID_ROLLOUTS = SeriesRule(
    name="invalid_rollouts",
    title="Invalid rollouts",
    signals=watch(
        WatchedMetric("invalid_fraction", in_clusters_of(2)),
        replace(SHARE_RISES, min_change=0.05, min_ratio=2, sigmas=5, limit=0.2),
    ),
    advice="Check the environment, its sandboxes and the judge.",
)
ZERO_ADVANTAGE = SeriesRule(
    name="zero_advantage",
    title="Rollouts that teach nothing",
    signals=watch(
        WatchedMetric("zero_advantage_fraction", in_clusters_of(8)),
        Detector("share", min_change=0.3, limit=0.9),
    ),
    advice=unless_a_symptom(_advise_on_equal_rewards),
)
