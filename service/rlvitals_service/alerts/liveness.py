"""Whether a run is silent, misses a rank or has stopped stepping, judged against its own pace."""

from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

import msgspec

from rlvitals_service.alerts.phrases import duration, listing
from rlvitals_service.steps import Sender

_REMEMBERED = 200
_KNOWN_AFTER = 3
_SILENT_STEPS, _STALLED_STEPS, _STALLED_LONGEST = 2, 5, 2
_START_UP_TIMEOUTS = 30  # For loading, compiling and a first evaluation.
_NAMED_RANKS = 8


class Pace(msgspec.Struct):
    """How fast a stream's steps close.

    Attributes:
        closed_at: When the latest closed, by the sidecar's clock. `measured_at` is by the sender's.
        launch: The latest attempt and process start seen, and `launched_at` when that was first.
    """

    step: int = 0
    closed_at: float | None = None
    measured_at: float | None = None
    durations: list[float] = []
    launch: tuple[int, float] | None = None
    launched_at: float = 0.0

    def step_closed(self, step: int, closed_at: float, measured_at: float) -> None:
        if self.measured_at is not None and measured_at >= self.measured_at:
            self.durations = [*self.durations, measured_at - self.measured_at][-_REMEMBERED:]
        self.step, self.closed_at, self.measured_at = step, closed_at, measured_at

    def see_launch(self, senders: Sequence[Sender], now: float) -> bool:
        """Give a new launch time to start up. Return whether this is one."""
        launch = (senders[0].attempt, max(sender.started for sender in senders))
        if launch == self.launch:
            return False
        if self.closed_at is not None and self.closed_at < launch[1]:
            self.measured_at = None  # The gap between two launches is not a step's time.
        self.launch, self.launched_at = launch, min(now, max(s.heard_at for s in senders))
        return True


class Trouble(NamedTuple):
    seconds: float
    message: str
    advice: str
    ranks: Sequence[int] = ()


def check(
    senders: Sequence[Sender], pace: Pace, now: float, timeout: float, steps_regularly: bool
) -> dict[str, Trouble]:
    """What is wrong now, by rule. Only senders that send heartbeats can be missed."""
    watched = [sender for sender in senders if sender.heartbeats and not sender.closed]
    if not watched:
        return {}
    usual = median(pace.durations) if pace.durations else 0.0
    patience = max(timeout, _SILENT_STEPS * usual)
    after = f" after step {pace.step}" if pace.closed_at else ""

    quiet = now - max(sender.heard_at for sender in senders if not sender.closed)
    if quiet > patience:
        message = f"No push or heartbeat for {duration(quiet)}{after}, and the run did not close."
        advice = "Check whether the job was killed or preempted, or lost its network."
        return {"silent": Trouble(quiet, message, advice)}

    # Measured from the latest rank to be heard, so that ranks that die together are one silence.
    heard_at = now - quiet
    absent = dict.fromkeys(range(senders[0].world_size), pace.launched_at)
    for sender in senders:
        del absent[sender.rank]
    last_heard = absent | {sender.rank: sender.heard_at for sender in watched}
    if missing := sorted(rank for rank, at in last_heard.items() if heard_at - at > patience):
        seconds = now - max(last_heard[rank] for rank in missing)
        who = listing("Rank", [str(rank) for rank in missing])
        message = f"{who} sent nothing for {duration(seconds)}{after}, while the others did."
        advice = (
            "Check that world_size counts only the ranks that report."
            if set(missing) <= set(absent)
            else "Check its process and its node."
        )
        return {"missing_rank": Trouble(seconds, message, advice, missing[:_NAMED_RANKS])}

    if not steps_regularly or pace.closed_at is None:
        return {}
    # The longest step so far allows for regular evaluations and checkpoints.
    longest = max(pace.durations, default=0.0)
    allowed = max(timeout, _STALLED_STEPS * usual, _STALLED_LONGEST * longest)
    since = pace.closed_at
    if pace.measured_at is None or len(pace.durations) < _KNOWN_AFTER:
        allowed, since = max(allowed, _START_UP_TIMEOUTS * timeout), max(since, pace.launched_at)
    if (idle := heard_at - since) <= allowed:
        return {}
    message = f"The run is alive, but no step has closed for {duration(idle)}{after}."
    message += f" A step usually takes {duration(usual)}." if pace.durations else ""
    return {"stalled": Trouble(idle, message, "Look for a hung collective, sampler or tool call.")}
