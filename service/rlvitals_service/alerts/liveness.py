"""A run's signs of life: how fast its steps close, and when each of its ranks was last heard."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

import msgspec

from rlvitals_service.steps import Sender

_DURATIONS_KEPT = 200
SILENT_STEPS = 2
_PACE_KNOWN_AFTER = 3  # Steps.


class Pace(msgspec.Struct):
    """How fast a stream's steps close. It is stored by field name.

    Attributes:
        step: The latest to close.
        closed_at: When it closed, by the sidecar's clock.
        measured_at: The same by the sender's clock. None if the next gap is not a step's duration.
        launch: The latest attempt and process start that were seen.
        launched_at: When that launch was first seen.
    """

    step: int = 0
    closed_at: float | None = None
    measured_at: float | None = None
    durations: list[float] = []
    launch: tuple[int, float] | None = None
    launched_at: float = 0.0

    def step_closed(self, step: int, closed_at: float, measured_at: float) -> None:
        if self.measured_at is not None and measured_at >= self.measured_at:
            self.durations = [*self.durations, measured_at - self.measured_at][-_DURATIONS_KEPT:]
        self.step, self.closed_at, self.measured_at = step, closed_at, measured_at

    def see_launch(self, senders: Sequence[Sender], now: float) -> bool:
        """Give a new launch time to start up. Return whether this is one."""
        launch = (senders[0].attempt, max(sender.began for sender in senders))
        if launch == self.launch:
            return False
        if self.closed_at is not None and self.closed_at < launch[1]:
            self.measured_at = None  # The gap between two launches is not a step's time.
        self.launch, self.launched_at = launch, min(now, max(s.heard_at for s in senders))
        return True


@dataclass(frozen=True)
class Heartbeats:
    """What the liveness rules judge, for one role.

    Attributes:
        senders: The latest process of each rank of the latest launch.
        timeout: The setting `step_timeout`. No liveness rule fires sooner.
        steps_regularly: False for a role that may idle for any time, such as evaluation.
        raised: The senders that ended on an exception, earliest first.
        run_error: The exception that ended the run, in any of its roles.
    """

    senders: Sequence[Sender]
    pace: Pace
    now: float
    timeout: float
    steps_regularly: bool
    raised: Sequence[Sender] = ()
    run_error: str | None = None

    @property
    def watched(self) -> list[Sender]:
        """The senders that can be missed: those that send heartbeats, and have not closed."""
        return [sender for sender in self.senders if sender.heartbeats and not sender.closed]

    @property
    def heard_at(self) -> float:
        """When any open sender was last heard."""
        return max(sender.heard_at for sender in self.senders if not sender.closed)

    @property
    def is_starting(self) -> bool:
        """Whether the launch's pace is unknown. Steps of the launch before may still be closing."""
        unmeasured = self.pace.measured_at is None or len(self.pace.durations) < _PACE_KNOWN_AFTER
        return unmeasured or all(sender.finished_through < 0 for sender in self.senders)

    @property
    def step_seconds(self) -> float:
        """How long a step usually takes, or zero if that is not known yet."""
        return median(self.pace.durations) if self.pace.durations else 0.0

    @property
    def allowed_silence(self) -> float:
        return max(self.timeout, SILENT_STEPS * self.step_seconds)
