"""The series that rules watch, and how to read one from a step."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from rlvitals.summary import Summary
from rlvitals_service.alerts import suspects
from rlvitals_service.alerts.detectors.detector import Detector
from rlvitals_service.alerts.detectors.scales import Observation
from rlvitals_service.alerts.evidence import Evidence
from rlvitals_service.alerts.location import Location
from rlvitals_service.alerts.state import PooledStep

MASK_RATE = "rejection_fraction"
SEQUENCE_MASK_RATE = "seq_rejection_fraction"

SHARE_RISES = Detector(
    "share", min_change=0.015, min_ratio=1.5, sigmas=4.5, windows=(1, 3), warm_up=5
)
KL_RISES = Detector("log", min_ratio=3, windows=(3,), warm_up=8)
KL_SPIKES = Detector("log", min_ratio=10, sigmas=8, windows=(1,), warm_up=8)

SampleCounter = Callable[[Summary, Mapping[str, Summary]], float | None]
"""Takes a share's summary and all of its step's. Gives its independent samples, if they tell."""
Locator = Callable[[Evidence, str, Detector, float | None], Location]
"""Has the first four arguments of `suspects.locate`."""


@dataclass(frozen=True)
class WatchedMetric:
    """A metric, with what is known of its noise and of how to explain a change in it.

    Attributes:
        independent_samples: For a share. Without it, they are estimated from the share's scatter.
        is_token_share: It is a share of tokens, whose number helps with that estimate.
        locate: Finds where a change in it is.
        stands_in_for: It is read only at steps that lack this other metric.
        skips_zero: A zero means that the step did nothing, and says nothing of the usual level.
    """

    name: str
    independent_samples: SampleCounter | None = None
    is_token_share: bool = False
    locate: Locator = suspects.locate
    stands_in_for: str | None = None
    skips_zero: bool = False

    def observe(self, step: PooledStep) -> Observation | None:
        summary = step.stats.get(self.name)
        if summary is None or (mean := summary.mean) is None or self.stands_in_for in step.stats:
            return None
        count_samples = self.independent_samples
        samples = count_samples(summary, step.stats) if count_samples else None
        has_tokens = samples is None and self.is_token_share and is_counted(summary)
        return Observation(step.number, mean, samples, summary.count if has_tokens else None)


@dataclass(frozen=True)
class Signal:
    """A metric, and what counts as a change in it."""

    metric: WatchedMetric
    detector: Detector


def watch(metric: str | WatchedMetric, *detectors: Detector) -> tuple[Signal, ...]:
    """A signal on one metric for each of these detectors."""
    watched = WatchedMetric(metric) if isinstance(metric, str) else metric
    return tuple(Signal(watched, detector) for detector in detectors)


def in_clusters_of(size: int) -> SampleCounter:
    """For a share of sequences, of which about `size` at a time have the same outcome."""
    return lambda summary, _stats: max(1.0, summary.count / size) if is_counted(summary) else None


def is_counted(summary: Summary) -> bool:
    """False for bare numbers, where `count` counts the numbers and not what they are a share of."""
    return summary.count > summary.batches
