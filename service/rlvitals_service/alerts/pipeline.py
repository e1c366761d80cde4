"""Taking one run through the stages that only read: detect, explain and lifecycle."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import msgspec

from rlvitals_service.alerts import last_good, relaunch
from rlvitals_service.alerts.evidence import Evidence
from rlvitals_service.alerts.feed import Entry
from rlvitals_service.alerts.incidents import Incidents, is_liveness
from rlvitals_service.alerts.lifecycle import Lifecycle
from rlvitals_service.alerts.liveness import Heartbeats
from rlvitals_service.alerts.model import Alert
from rlvitals_service.alerts.naming import CauseNamer
from rlvitals_service.alerts.role_endings import why_over
from rlvitals_service.alerts.rules import liveness
from rlvitals_service.alerts.rules.base import AlertUpdate, Rule, StepRule, new_alert
from rlvitals_service.alerts.rules.diagnosed import MISMATCH
from rlvitals_service.alerts.snapshot import SnapshotReader
from rlvitals_service.alerts.state import PooledStep, RoleState
from rlvitals_service.steps import EVAL_ROLE, State
from rlvitals_service.store import endings, log, runs, streams
from rlvitals_service.store.attachments.reading import Arrival
from rlvitals_service.store.database import Transaction
from rlvitals_service.store.log import Change, Kind

T = TypeVar("T")

logger = logging.getLogger(__name__)


class RunState(msgspec.Struct):
    """All that is remembered of a run between steps. It is stored by field name."""

    roles: dict[str, RoleState] = {}
    incidents: Incidents = msgspec.field(default_factory=Incidents)


class AlertPipeline:
    """Advances a run's `state` in memory. What is to be stored and sent collects in `lifecycle`."""

    def __init__(self, state: RunState, rules: Mapping[str, Rule]) -> None:
        self.state = state
        self.lifecycle = Lifecycle(state.incidents, rules)
        self._rules = rules
        self._step_rules = [rule for rule in rules.values() if isinstance(rule, StepRule)]
        self._namer = CauseNamer(state.roles, self.lifecycle, rules)

    def process(self, tx: Transaction, change: Change) -> None:
        """Take in the next entry of the run's log."""
        role = self.state.roles.setdefault(change.role, RoleState())
        if change.kind in (Kind.ROLLBACK, Kind.REPLACED):
            self._undo(change, role)
        elif change.kind is not Kind.UNCOUNTED:
            self._judge(tx, change, role)
        self.lifecycle.settle(change.at)

    def take_rollouts(self, tx: Transaction, arrival: Arrival, now: float) -> None:
        """Take in the next sample of the run's rollouts."""
        _guarded(arrival, self._namer.take, tx, arrival, now)
        self.lifecycle.settle(now)

    def check_liveness(
        self, tx: Transaction, stream: streams.Stream, now: float, timeout: float, listened: bool
    ) -> bool:
        """Run the liveness rules on one role. Return whether there is anything to store.

        Args:
            listened: False just after the sidecar's own absence. Only an exception is news then.
        """
        pace = self.state.roles.setdefault(stream.role, RoleState()).pace
        senders = streams.current_senders(tx, stream, now - timeout)
        last_good.follow_checkpoints(
            tx, self.lifecycle, self.state.incidents.firing(stream.role).values()
        )
        raised = endings.raised(senders)
        is_ended = endings.of_role(senders, now - timeout).state != "running"
        over = None
        is_closed = all(sender.closed for sender in senders)
        if is_ended and (self.state.incidents.firing(stream.role) if is_closed else listened):
            roles = runs.senders_by_role(tx, streams.of_run(tx, stream.run), now - timeout)
            over = why_over(stream.role, roles, pace, now, timeout)
        for alert in self.state.incidents.firing(stream.role).values():
            if over and (over == "relaunched" or not is_liveness(alert)):
                self.lifecycle.update(alert, AlertUpdate(over), now, pace.step)
        if over == "relaunched" or not (listened or raised):
            self.lifecycle.settle(now)
            return bool(self.lifecycle.changed or self.lifecycle.notifications)
        relaunched = pace.see_launch(senders, now)
        beats = Heartbeats(senders, pace, now, timeout, stream.role != EVAL_ROLE, raised)
        if found := liveness.check(beats):
            # Only now is it worth reading the other roles, one of which may hold the cause.
            run_error = runs.ending(tx, streams.of_run(tx, stream.run), now - timeout).error
            found = liveness.check(replace(beats, run_error=run_error))
        firing = self.state.incidents.firing(stream.role)
        for name, explanation in found.items():
            if self._applies(name, stream.role):
                where = (stream.run, stream.role, senders[0].attempt, pace.step)
                alert = new_alert(self._rules[name], explanation, *where, now)
                if name not in firing:
                    self.lifecycle.raise_alert(alert, explanation)
                    self._mark_last_good(tx, stream.role, [name], log.head(tx))
                elif raised:  # It may have come after the alert, or from more ranks since.
                    self.lifecycle.reword(firing[name], alert)
        for alert in filter(is_liveness, firing.values()):
            if not self._applies(alert.rule, stream.role):
                self.lifecycle.update(alert, AlertUpdate("disabled"), now, pace.step)
            elif not found:  # If it gave way to a worse one, it has not ended.
                self.lifecycle.update(alert, AlertUpdate("recovered"), now, pace.step)
        self.lifecycle.settle(now)
        return relaunched or bool(self.lifecycle.changed or self.lifecycle.notifications)

    def _judge(self, tx: Transaction, change: Change, role: RoleState) -> None:
        step = PooledStep(change.role, change.step, change.summaries(), change.kind is Kind.AMENDED)
        if not step.is_amendment:
            self._namer.release(change.role)
            self._end_earlier_launches(tx, change)
        firing = self.state.incidents.firing(change.role)
        if not step.is_amendment:
            if any(map(is_liveness, firing.values())):
                role.pace.measured_at = None  # A hang must not pass for a step's usual time.
            role.pace.step_closed(change.step, change.at, change.time)

        # Detect.
        disabled = [name for name in firing if not self._applies(name, change.role)]
        updates = dict.fromkeys(disabled, AlertUpdate("disabled"))
        breaches = []
        for rule in self._step_rules:
            if rule.role not in (None, change.role):
                continue
            alert = firing.get(rule.name)
            update = _guarded(change, rule.follow, step, role, alert) if alert else None
            if alert and update and update.resolution == "superseded":
                self.lifecycle.update(firing.pop(rule.name), update, change.at, change.step)
                alert = update = None
            if update:
                updates[rule.name] = update
            if alert is None:
                breach = _guarded(change, rule.detect, step, role)
            elif update and update.resolution:
                continue
            else:
                breach = self._review(change, rule, step, alert, is_urgent=bool(update))
            if breach is not None:
                breaches.append((rule, breach))

        # Explain.
        explained = []
        causes = self.state.incidents.harmful() if breaches else []
        for rule, breach in breaches:
            evidence = Evidence(
                SnapshotReader(tx, change),
                step,
                self.state.roles,
                change.step,
                alerts=[alert for alert in causes if alert.rule != rule.name],
                fired_step=firing[rule.name].step if rule.name in firing else None,
            )
            if explanation := _guarded(change, rule.explain, breach, evidence):
                where = (change.run, change.role, change.attempt, change.step)
                latest = new_alert(rule, explanation, *where, change.at)
                explained.append((rule, breach, explanation, latest))
                if rule.name not in firing and not explanation.is_harmless:
                    causes = [*causes, latest]

        # Lifecycle.
        for rule, breach, explanation, latest in explained:
            if rule.name in firing:
                update = updates.pop(rule.name, None)  # The new explanation replaces its note.
                if update and update.escalate:
                    latest.severity = "critical"
                self.lifecycle.revise(firing[rule.name], latest, explanation, at_once=bool(update))
            else:
                latest.worst = change.readings().worst
                magnitude = _guarded(change, rule.magnitude, breach)
                self.lifecycle.raise_alert(latest, explanation, magnitude)
                self.state.incidents.watch(latest).latest_start = relaunch.latest_start(tx, change)
        for name, update in updates.items():
            self.lifecycle.update(firing[name], update, change.at, change.step)
        for rule, *_ in explained:
            if alert := self.state.incidents.firing(change.role).get(rule.name):
                _guarded(change, self._namer.explain, tx, alert, change.at)
        if explained:
            self._mark_last_good(tx, change.role, [rule.name for rule, *_ in explained], change.id)

    def _review(
        self, change: Change, rule: StepRule[T], step: PooledStep, alert: Alert, is_urgent: bool
    ) -> T | None:
        """The breach behind a firing alert, if it is time to explain that afresh."""
        breach = _guarded(change, rule.review, step, self.state.roles[change.role], alert)
        if breach is None:
            return None
        watch = self.state.incidents.watch(alert)
        magnitude = _guarded(change, rule.magnitude, breach)
        is_far_milder = 10 * (magnitude or 0.0) < (watch.stated_magnitude or 0.0)
        if change.state is State.PARTIAL and is_far_milder and not is_urgent:
            return None  # The ranks that this step lacks may be the ones in trouble.
        watch.see(magnitude, step.number, step.is_amendment)
        return breach if is_urgent or watch.is_due else None

    def _mark_last_good(self, tx: Transaction, role: str, rules: list[str], position: int) -> None:
        """Bring the last good step up to date in the incidents where these rules fire."""
        firing = self.state.incidents.firing(role)
        ids = {firing[name].incident for name in rules if name in firing}
        for incident in self.state.incidents.open:
            if incident.id in ids:
                last_good.mark(tx, self.lifecycle, incident, position)

    def _end_earlier_launches(self, tx: Transaction, change: Change) -> None:
        """A new launch is judged afresh, so trouble that it did not mend gets a new alert."""
        incidents = self.state.incidents
        ended = [alert for each in incidents.open if each.is_history for alert in each.alerts]
        stream = streams.get(tx, change.stream) if ended else None
        if stream and stream.contents.is_history(change.id):
            ended = []
        firing = incidents.firing(change.role).values()
        if firing and change.role != EVAL_ROLE:  # Each evaluation may be a launch of its own.
            start = relaunch.latest_start(tx, change)
            for alert in firing:
                watch = incidents.watch(alert)
                if relaunch.is_later_launch(tx, change, start, watch):
                    ended.append(alert)
                watch.latest_start = start
        for alert in ended:
            if alert.state == "firing" and not is_liveness(alert):
                self.lifecycle.update(alert, AlertUpdate("relaunched"), change.at, change.step)
        if ended:
            self.lifecycle.settle(change.at)

    def _undo(self, change: Change, role: RoleState) -> None:
        """A rollback undoes its step and all later ones, and a replacement only its own."""
        is_rollback = change.kind is Kind.ROLLBACK
        for track in role.tracks.values():
            if is_rollback:
                track.roll_back(change.step)
            elif change.role != EVAL_ROLE:  # A repeated evaluation takes the old one's place.
                track.forget(change.step)
        for alert in self.state.incidents.firing(change.role).values():
            is_unstepped = self.state.incidents.watch(alert).latest_start is None
            if alert.rule == MISMATCH.name and alert.attempt == change.attempt and is_unstepped:
                continue  # It comes from the new launch's rollouts, which overtook its statistics.
            if alert.step == change.step or (is_rollback and alert.step > change.step):
                self.lifecycle.update(alert, AlertUpdate("rollback"), change.at, change.step)
            elif is_rollback:  # The run has gone back into the trouble, so the alert goes on.
                watch = self.state.incidents.watch(alert)
                watch.attempt, watch.latest_start = change.attempt, None
                if alert.latest_step is not None and alert.latest_step >= change.step:
                    alert.latest_step = alert.latest_value = None
                    self.lifecycle.changed[alert.id] = alert

    def _applies(self, rule: str, role: str) -> bool:
        return rule in self._rules and self._rules[rule].role in (None, role)


def _guarded(change: Entry, stage: Callable[..., T], *arguments: Any) -> T | None:
    """Absurd numbers in one step must stop neither the other rules nor the other runs."""
    try:
        return stage(*arguments)
    except (ArithmeticError, IndexError, ValueError):
        logger.exception("Skipped a rule for step %d of %r.", change.step, change.run)
        return None
