"""Diagnosing stored rollouts: for the rule `mismatch`, and for the cause of other rules' alerts."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby, islice

from rlvitals_service.alerts.blocks import AMBIGUOUS_CAUSES, DiagnosisHistory
from rlvitals_service.alerts.model import Alert, NamedCause
from rlvitals_service.alerts.rules import mismatch
from rlvitals_service.alerts.rules.base import Rule
from rlvitals_service.alerts.rules.diagnosed import MISMATCH, MismatchRule, SampleVerdict
from rlvitals_service.alerts.rules.mismatch_explanation import is_steady
from rlvitals_service.alerts.rules.series import SeriesRule
from rlvitals_service.alerts.state import RoleState
from rlvitals_service.alerts.watch import Watch
from rlvitals_service.steps import EVAL_ROLE, Sender
from rlvitals_service.store import streams
from rlvitals_service.store.attachments import reading
from rlvitals_service.store.database import Transaction
from rlvitals_service.store.series import Window

_MAX_TOKENS = 500_000  # In one diagnosis, which bounds its time.
_ALERT_STEPS = 4  # An alert's cause comes from this many of its latest steps that have rollouts...
_STEPS_SEARCHED = 50  # ...among this many of its latest steps.
_SLICES_OF_WEIGHTS = {"rank", "sampler", "version", "lag"}


class Diagnoser:
    """Reads one run's rollouts. `roles` is what the rules remember, which `take` advances."""

    def __init__(self, roles: dict[str, RoleState], rules: Mapping[str, Rule]) -> None:
        self._roles, self._rules = roles, rules
        rule = rules.get(MISMATCH.name)
        self.rule = rule if isinstance(rule, MismatchRule) else MISMATCH

    def begin_launch(self, tx: Transaction, arrival: reading.Arrival, sender: Sender) -> bool:
        """Start afresh if this sender is of a new launch. Return whether it is."""
        role = self._roles.setdefault(arrival.role, RoleState())
        history = role.diagnosis
        is_new = history is None or sender.attempt > history.attempt
        if history and not is_new:
            if sender.attempt < history.attempt or sender.number <= history.newest_sender:
                return False
            history.newest_sender = sender.number
        senders = streams.senders(tx, arrival.stream, sender.attempt)
        restarts = sum(s.rank == sender.rank and s.number < sender.number for s in senders)
        if history and not is_new and restarts <= history.restarts:
            return False
        role.diagnosis = DiagnosisHistory(sender.attempt, restarts, sender.number)
        return True

    def take(
        self, tx: Transaction, arrival: reading.Arrival, history: DiagnosisHistory
    ) -> tuple[SampleVerdict, list[int]] | None:
        """Add a sample to its block. If that gives a conclusive verdict, it and its steps."""

        def stored(steps: Iterable[int], start: int) -> list[reading.StoredResponse]:
            windows = (Window(arrival.stream, step, step, history.attempt) for step in steps)
            listed = (each for window in windows for each in _random(tx, window))
            return [each for each in listed if start <= each.sample.id <= arrival.id]

        added = stored([arrival.step], arrival.id)
        tokens = sum(each.header.tokens for each in added)
        if not added or not history.add(arrival.id, arrival.step, len(added), tokens):
            return None
        steps = sorted(history.block.steps, reverse=True)
        found = reading.first_tokens(stored(steps, history.block.start), _MAX_TOKENS)
        has_grown = history.was_healthy and not history.is_launching
        verdict = self._diagnose(tx, found, has_grown)
        if not verdict.is_conclusive:
            return None
        history.conclude((each.cause for each in verdict.causes), verdict.is_healthy, verdict.k3)
        return verdict, steps

    def k3_is_bad(self, firing: Iterable[Alert], k3: float, history: DiagnosisHistory) -> bool:
        """Whether k3 has passed its limit or risen. The sample's `k3` counts if none is logged."""
        if any(alert.rule in mismatch.GAP_RULES for alert in firing):
            return True
        rule = self._rules.get(mismatch.K3.name)
        if self._k3_levels(None) or not isinstance(rule, SeriesRule):
            return False
        detector, floor = rule.signals[0].detector, history.launch_k3
        is_high = detector.limit is not None and k3 > detector.limit
        return is_high or bool(floor and detector.matters(k3, floor))

    def has_rollouts(self) -> bool:
        return any(role.diagnosis for name, role in self._roles.items() if name != EVAL_ROLE)

    def causes_of(self, tx: Transaction, alert: Alert, watch: Watch) -> list[NamedCause] | None:
        """What the rollouts of an alert's latest steps show. None if they can't tell."""
        # One job's metrics and rollouts may be in different roles, but an evaluation's are its own.
        is_eval = alert.role == EVAL_ROLE
        sources = [s for s in reading.roles(tx, alert.run) if (s.role == EVAL_ROLE) == is_eval]
        if not sources:
            return None
        source = min(sources, key=lambda each: each.role != alert.role)
        last = alert.step if alert.latest_step is None else alert.latest_step
        worsened = watch.worsened_step if watch.worsened_step <= last else 0  # Or it was undone.
        first = max(alert.first_step, worsened, last - _STEPS_SEARCHED)
        listed = _in_suspects(_random(tx, Window(source.id, first, last)), alert.suspects)
        by_step = islice(groupby(listed, lambda each: each.sample.step), _ALERT_STEPS)
        found = reading.first_tokens((each for _, step in by_step for each in step), _MAX_TOKENS)
        if not found:
            return None
        labels = {label for each in alert.suspects for label in each} - {"criterion"}
        has_grown = alert.baseline is not None and labels <= _SLICES_OF_WEIGHTS
        verdict = self._diagnose(tx, found, has_grown)
        if not verdict.is_conclusive:
            return None
        if watch.is_harmless:  # A few tokens account for it, so the models do not differ more.
            return _unambiguous(verdict.causes)
        if alert.rule in mismatch.GAP_RULES or not self._k3_is_steady(alert.first_step):
            return verdict.causes
        # A gap that was always there does not explain why a correction now costs more.
        return [] if alert.baseline is not None else _unambiguous(verdict.causes)

    def _diagnose(
        self, tx: Transaction, found: Sequence[reading.StoredResponse], has_grown: bool
    ) -> SampleVerdict:
        responses = [reading.load_without_text(tx, each) for each in found]
        return self.rule.diagnose(responses, has_grown, reading.configs_of(tx, found))

    def _k3_is_steady(self, since: int) -> bool:
        levels = self._k3_levels(since)
        return bool(levels) and all(usual and is_steady(now, usual) for now, usual in levels)

    def _k3_levels(self, since: int | None) -> list[tuple[float, float | None]]:
        """For each role that logs k3: its latest value, and its usual one before a step."""
        key = next(iter(mismatch.K3.signals_by_key))
        tracks = [role.tracks[key] for role in self._roles.values() if key in role.tracks]
        return [
            (track.latest.value, None if since is None else track.typical(since))
            for track in tracks
            if track.latest
        ]


def would_warn(causes: Sequence[str], k3: float | None, rules: Mapping[str, Rule]) -> bool:
    """Whether the rule `mismatch` warns of one diagnosis, with no history in which k3 rose."""
    rule, k3_rule = rules.get(MISMATCH.name), rules.get(mismatch.K3.name)
    if not isinstance(rule, MismatchRule) or not (faults := rule.unexpected(causes)):
        return False
    limit = k3_rule.signals[0].detector.limit if isinstance(k3_rule, SeriesRule) else None
    is_high = k3 is not None and limit is not None and k3 > limit
    return is_high or not faults <= {*AMBIGUOUS_CAUSES}


def sender_of(tx: Transaction, arrival: reading.Arrival) -> Sender:
    samples = reading.all_samples(tx, Window(arrival.stream, arrival.step, arrival.step))
    return next(sample.sender for sample in samples if sample.id == arrival.id)


def _unambiguous(causes: list[NamedCause]) -> list[NamedCause]:
    return [each for each in causes if each.cause not in AMBIGUOUS_CAUSES]


def _random(tx: Transaction, window: Window) -> Iterable[reading.StoredResponse]:
    return (each for each in reading.listed(tx, window) if "random" in each.header.reasons)


def _in_suspects(
    found: Iterable[reading.StoredResponse], suspects: Sequence[dict[str, str]]
) -> Iterable[reading.StoredResponse]:
    """Those in the suspects of the likeliest label, if the responses have that label."""
    label = next((name for each in suspects for name in each if name != "criterion"), "")
    values = {each[label] for each in suspects if label in each}
    return (each for each in found if label not in each.slices or each.slices[label] in values)
