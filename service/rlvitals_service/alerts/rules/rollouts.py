"""Rules on rollouts that are wasted.

A prompt group's rollouts often have the same outcome. Its size is not reported, so it is assumed.
"""

from dataclasses import replace

from rlvitals_service.alerts.detectors.detector import Detector
from rlvitals_service.alerts.rules.series import SeriesRule
from rlvitals_service.alerts.rules.signals import SHARE_RISES, WatchedMetric, in_clusters_of, watch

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
    advice="Groups get equal rewards: check the reward function, and whether the tasks "
    "are too easy or too hard.",
)
