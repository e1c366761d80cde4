"""What the rules are given: one closed step, and what they remember of its role."""

from collections.abc import Mapping

import msgspec

from rlvitals.summary import Summary
from rlvitals_service.alerts.blocks import DiagnosisHistory
from rlvitals_service.alerts.detectors.detector import Finding
from rlvitals_service.alerts.detectors.track import Track
from rlvitals_service.alerts.liveness import Pace


class PooledStep(msgspec.Struct, frozen=True):
    """One role's values at one step, pooled over its ranks.

    Attributes:
        is_amendment: The step had closed before, and these are all of its values as they now stand.
    """

    role: str
    number: int
    stats: Mapping[str, Summary]
    is_amendment: bool = False


class RoleState(msgspec.Struct):
    """What the rules remember of one role. It is stored by field name.

    Attributes:
        tracks: By their keys in `SeriesRule.signals_by_key`.
        findings: For each firing rule, the key of the signal that fired, and what it found.
        clean_steps: How many have closed since the latest with a non-finite value.
        nonfinite_steps: The latest steps that had one.
        lost_steps: For a loss or gradient norm that was once finite, how many steps in a row have
            had no finite value of it.
        diagnosis: None until it has sent rollouts.
        slowdown_block: The size of the blocks of steps in which the latest slowdown showed.
        times_updates: Whether a step has had the phase `update`.
    """

    tracks: dict[str, Track] = {}
    findings: dict[str, tuple[str, Finding]] = {}
    pace: Pace = msgspec.field(default_factory=Pace)
    clean_steps: int = 0
    nonfinite_steps: list[int] = []
    lost_steps: dict[str, int] = {}
    diagnosis: DiagnosisHistory | None = None
    slowdown_block: int = 1
    times_updates: bool = False
