"""Rules on whether a run is alive, judged by the clock against the run's own pace."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from rlvitals_service.alerts.evidence import RANK_LABEL
from rlvitals_service.alerts.liveness import Heartbeats
from rlvitals_service.alerts.phrases import duration, listing
from rlvitals_service.alerts.rules.base import Explanation, Rule

_STALLED_STEPS, _STALLED_LONGEST_STEPS = 5, 2
_START_UP_TIMEOUTS = 30  # For loading, compiling and a first evaluation.
_NAMED_RANKS = 8
_READ_THE_TRACEBACK = "Its traceback is in the job's log."


@dataclass(frozen=True, kw_only=True)
class LivenessRule(Rule):
    """A rule that is checked every few seconds, whether or not a step closes."""

    check: Callable[[Heartbeats], Explanation | None]


def _silent(beats: Heartbeats) -> Explanation | None:
    if beats.raised:
        return _exception(beats)
    if (seconds := beats.now - beats.heard_at) <= beats.allowed_silence:
        return None
    summary = f"No push or heartbeat for {_lasting(seconds, beats)}, and the run did not close."
    advice = "Check whether the job was killed or preempted, or lost its network."
    if beats.run_error:
        summary += f' Another of its roles ended on an exception: "{beats.run_error}".'
        advice = _READ_THE_TRACEBACK
    return _explanation(beats, "heartbeat", seconds, summary, advice)


def _exception(beats: Heartbeats) -> Explanation:
    """Quotes the first exception. The others tend to come from a collective that it broke."""
    first = beats.raised[0]
    who = "The run" if first.world_size == 1 else f"Rank {first.rank}"
    step = first.finished_through
    when = "before finishing a step" if step < 0 else f"after step {step}"
    summary = f'{who} ended on an exception {when}: "{first.error}".'
    alike = [sender.rank for sender in beats.raised if sender.error == first.error]
    suspects = alike if len(alike) < first.world_size else []
    seconds = max(0.0, beats.now - first.heard_at)
    return _explanation(beats, "heartbeat", seconds, summary, _READ_THE_TRACEBACK, suspects)


def _missing_rank(beats: Heartbeats) -> Explanation | None:
    never_heard = set(range(beats.senders[0].world_size)) - {each.rank for each in beats.senders}
    last_heard = dict.fromkeys(never_heard, beats.pace.launched_at)
    last_heard |= {sender.rank: sender.heard_at for sender in beats.watched}
    # Measured from the latest rank to be heard, so that ranks that die together are one silence.
    latest, allowed = beats.heard_at, beats.allowed_silence
    if not (missing := sorted(rank for rank, at in last_heard.items() if latest - at > allowed)):
        return None
    seconds = beats.now - max(last_heard[rank] for rank in missing)
    who = listing("Rank", [str(rank) for rank in missing])
    # The others have gone on since, so the run's latest step is not where these ranks stopped.
    reached = [sender.high_step for sender in beats.senders if sender.rank in missing]
    step = max(reached, default=-1)
    after = f" after step {step}" if step >= 0 else ""
    summary = f"{who} sent nothing for {duration(seconds)}{after}, while the others did."
    if never_heard.issuperset(missing):
        advice = "Check that world_size counts only the ranks that report."
    else:
        advice = "Check its process and its node."
    explanation = _explanation(beats, "heartbeat", seconds, summary, advice, missing)
    return replace(explanation, first_step=min(step, beats.pace.step)) if after else explanation


def _stalled(beats: Heartbeats) -> Explanation | None:
    pace = beats.pace
    if not beats.steps_regularly or (since := pace.closed_at) is None:
        return None
    # The longest step so far allows for regular evaluations and checkpoints.
    longest = max(pace.durations, default=0.0)
    allowed = max(
        beats.timeout, _STALLED_STEPS * beats.step_seconds, _STALLED_LONGEST_STEPS * longest
    )
    if beats.is_starting:
        allowed = max(allowed, _START_UP_TIMEOUTS * beats.timeout)
        since = max(since, pace.launched_at)
    if (seconds := beats.heard_at - since) <= allowed:
        return None
    summary = f"The run is alive, but no step has closed for {_lasting(seconds, beats)}."
    if pace.durations:
        summary += f" A step usually takes {duration(beats.step_seconds)}."
    advice = "Look for a hung collective, sampler or tool call."
    return _explanation(beats, "step", seconds, summary, advice)


# The worst comes first. While it holds, the later ones follow from it and are not raised.
RULES = (
    LivenessRule(name="silent", severity="critical", check=_silent),
    LivenessRule(name="missing_rank", severity="critical", check=_missing_rank),
    LivenessRule(name="stalled", check=_stalled),
)
NAMES = frozenset(rule.name for rule in RULES)


def check(beats: Heartbeats) -> dict[str, Explanation]:
    """The worst thing that is wrong now, under its rule's name. Empty if all is well."""
    for rule in RULES if beats.watched or beats.raised else ():
        if explanation := rule.check(beats):
            return {rule.name: explanation}
    return {}


def _lasting(seconds: float, beats: Heartbeats) -> str:
    return duration(seconds) + (f" after step {beats.pace.step}" if beats.pace.closed_at else "")


def _explanation(
    beats: Heartbeats,
    metric: str,
    seconds: float,
    summary: str,
    advice: str,
    ranks: Sequence[int] = (),
) -> Explanation:
    return Explanation(
        metric=metric,
        value=seconds,
        baseline=None,
        first_step=beats.pace.step,
        summary=summary,
        advice=advice,
        suspects=[{RANK_LABEL: str(rank)} for rank in ranks[:_NAMED_RANKS]],
    )
