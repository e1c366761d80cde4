"""Rules on training that blows up.

Both metrics have harmless spikes, often several close together, so a rise has to last.
"""

from dataclasses import replace

from rlvitals_service.alerts.detectors.detector import Detector
from rlvitals_service.alerts.rules.causes import unless_a_symptom
from rlvitals_service.alerts.rules.series import SeriesRule
from rlvitals_service.alerts.rules.signals import WatchedMetric, watch

_EXPLODES = Detector("log", min_ratio=10, sigmas=4, every_step=True, warm_up_factor=10)

GRAD_NORM = SeriesRule(
    name="grad_norm",
    title="Gradient norm",
    signals=watch(
        # A step whose groups all have equal rewards has no gradient.
        WatchedMetric("grad_norm", skips_zero=True),
        replace(_EXPLODES, min_change=1, breakout_after=3, ramp_factor=2, creep_factor=10),
    ),
    advice=unless_a_symptom(
        "Check the learning rate, the gradient clipping, and the mismatch with the sampler."
    ),
)
REF_K3 = SeriesRule(
    name="ref_k3",
    title="KL from the reference",
    signals=watch(
        "ref_k3",
        # It starts at zero, and grows a hundredfold as a healthy policy begins to learn.
        replace(_EXPLODES, min_change=0.3, warm_up=30, ramp_factor=5),
        replace(_EXPLODES, min_change=0.03, min_ratio=300, warm_up=30, ramp_factor=None),
    ),
    advice=unless_a_symptom(
        "Read some responses, and check the learning rate and the KL coefficient."
    ),
)
