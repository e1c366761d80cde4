"""Rules on how the policy behaves."""

import re
from collections.abc import Iterable
from dataclasses import replace

from rlvitals.catalog import COMPONENT_PREFIX
from rlvitals_service.alerts import phrases
from rlvitals_service.alerts.detectors.detector import Detector
from rlvitals_service.alerts.evidence import Evidence
from rlvitals_service.alerts.location import Location
from rlvitals_service.alerts.rules.causes import OF_POLICY, unless_a_symptom
from rlvitals_service.alerts.rules.series import SeriesRule
from rlvitals_service.alerts.rules.signals import WatchedMetric, in_clusters_of, watch

_ENTROPY_RISES = Detector(
    "log", min_ratio=2.5, windows=(3, 5), warm_up=15, warm_up_factor=3, breakout_after=3
)
_LENGTH_CHANGES = Detector("log", min_ratio=3, every_step=True, warm_up=15, ramp_factor=None)
_NOT_A_COMPONENT = re.compile(r"[/_](std|var|min|max|count)$")
_FELL, _HELD = 0.4, 0.1  # Of a component's usual level.


def reward_components(metrics: Iterable[str]) -> list[str]:
    prefixed = (name for name in metrics if name.startswith(COMPONENT_PREFIX))
    return [name for name in prefixed if not _NOT_A_COMPONENT.search(name)]


def _advise_on_reward(_location: Location, evidence: Evidence) -> str:
    """Name the component that fell furthest, if another one held."""
    fallen, has_held = [], False
    for name in reward_components(evidence.step.stats):
        usual, level = evidence.baseline(name), evidence.level(name)
        if usual is not None and level is not None:
            has_held |= usual - level <= _HELD * abs(usual)
            if usual - level > _FELL * abs(usual):
                fallen.append((usual - level, name, level, usual))
    if not (fallen and has_held):
        return "Check the reward function and its judge, then read some responses."
    _, name, level, usual = max(fallen)
    fact = f"{name} fell from {phrases.value(name, usual)} to {phrases.value(name, level)}"
    return f"{fact}: check that reward function, then read some responses."


ENTROPY = SeriesRule(
    name="entropy",
    title="Entropy",
    signals=watch(
        "entropy",
        # The larger a rise is, the less it has to stand out.
        replace(_ENTROPY_RISES, min_change=0.3, sigmas=6, creep_factor=1.5, climb_factor=2),
        replace(_ENTROPY_RISES, min_change=1.5, sigmas=2.5),
        # A healthy run's entropy falls tenfold, but takes its time.
        Detector(
            "log",
            falling=True,
            min_change=0.04,
            min_ratio=6,
            every_step=True,
            warm_up_factor=4,
            breakout_after=1,
            ramp_factor=5,
        ),
    ),
    advice=unless_a_symptom(
        "Read some responses, and check the entropy bonus, the sampling temperature and the "
        "learning rate."
    ),
)
RESPONSE_LENGTH = SeriesRule(
    name="response_length",
    title="Response length",
    signals=watch(
        "response_length",
        replace(_LENGTH_CHANGES, falling=True, warm_up_factor=2.5, breakout_after=1, ramp_factor=4),
        _LENGTH_CHANGES,
    ),
    advice=unless_a_symptom(
        "Read some responses, and check the stop tokens, the length limit and any length penalty."
    ),
)
REWARD = SeriesRule(
    name="reward",
    title="Reward",
    signals=watch(
        "reward",
        Detector(
            "linear",
            falling=True,
            min_change=0.02,
            min_ratio=1.4,
            sigmas=5.5,  # A batch of hard prompts gives reward a heavy lower tail.
            windows=(3, 10),
            warm_up=15,
            warm_up_factor=2.5,
            breakout_after=3,
            streak_steps=20,
            creep_factor=2,
            climb_factor=1.5,
        ),
    ),
    advice=unless_a_symptom(_advise_on_reward, also_of=OF_POLICY),
)
TRUNCATION = SeriesRule(
    name="truncation",
    title="Truncated responses",
    signals=watch(
        WatchedMetric("truncated_fraction", in_clusters_of(1)),
        Detector(
            "share",
            min_change=0.08,
            min_ratio=2,
            warm_up=20,
            warm_up_factor=5,
            breakout_after=3,
            creep_factor=4,
            climb_factor=4,
        ),
        # A share that is already large has no room to double.
        Detector("share", min_change=0.25, warm_up=20, ramp_factor=None, breakout_after=20),
    ),
    advice=unless_a_symptom(
        "Read some responses for repetition, and check the stop tokens and length limit."
    ),
)
REPETITION = SeriesRule(
    name="repetition",
    title="Responses that loop",
    signals=watch(
        # A prompt that leads one response into a loop tends to lead others there too.
        WatchedMetric("repetition_fraction", in_clusters_of(4)),
        Detector("share", min_change=0.05, min_ratio=2, limit=0.3, creep_factor=4, climb_factor=4),
    ),
    advice=unless_a_symptom(
        "The policy repeats itself: read the rollouts that loop, and check whether the reward "
        "pays for length, and the sampling temperature."
    ),
)
