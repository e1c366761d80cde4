"""Measures of noise that the detectors share."""

import math
from collections.abc import Sequence
from itertools import pairwise

from rlvitals_service.alerts.detectors import sample_size
from rlvitals_service.alerts.detectors.detector import Detector
from rlvitals_service.alerts.detectors.scales import Observation


class Contrast:
    """Two stretches of a series on one scale. A share's unknown sample size is estimated once."""

    def __init__(
        self, detector: Detector, before: Sequence[Observation], latest: Sequence[Observation]
    ) -> None:
        self._detector, self._before, self._latest = detector, before, latest
        unknown = detector.lacks_sample_size(latest[-1])
        self._samples = sample_size.estimate(before, latest) if unknown else None

    def scaled(self, points: Sequence[Observation]) -> list[float]:
        scaled, samples = self._detector.scaled, self._samples
        return [scaled(point.value, samples or point.independent_samples) for point in points]

    def could_be_chance(self) -> bool:
        """Whether a few events in a share of few samples would explain the difference."""
        if self._samples is None:
            return False
        z_score = sample_size.z_between(self._before, self._latest, self._samples)
        return z_score <= self._detector.sigmas


def winsorised_rms(residuals: Sequence[float]) -> float:
    """The root mean square with the largest few capped, so that one outlier blinds nothing."""
    sizes = sorted(map(abs, residuals))
    if not sizes:
        return 0.0
    cap = 1.5 * sizes[int(0.95 * (len(sizes) - 1))]
    return math.hypot(*(min(size, cap) for size in sizes)) / math.sqrt(len(sizes))


def neighbour_scatter(values: Sequence[float]) -> float:
    """One step's noise, measured between neighbours, where a trend adds next to nothing."""
    return winsorised_rms([later - earlier for earlier, later in pairwise(values)]) / math.sqrt(2)


def small_sample_factor(steps: float) -> float:
    """Widens a margin while the noise is known from few steps, as Student's t does."""
    return 1 + 5 / steps
