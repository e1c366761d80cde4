"""Raising the `mismatch` alert, and naming the cause on the other alerts about the sampler."""

from collections.abc import Mapping

from rlvitals_service.alerts import causes, last_good
from rlvitals_service.alerts.blocks import AMBIGUOUS_CAUSES, CALM_BLOCKS, DiagnosisHistory
from rlvitals_service.alerts.incidents import is_aside
from rlvitals_service.alerts.lifecycle import Lifecycle
from rlvitals_service.alerts.model import Alert, FirstReport
from rlvitals_service.alerts.rules.base import AlertUpdate, Rule, new_alert, word_message
from rlvitals_service.alerts.rules.diagnosed import MismatchRule, SampleVerdict
from rlvitals_service.alerts.rules.mismatch_explanation import is_generic
from rlvitals_service.alerts.rules.series import SeriesRule
from rlvitals_service.alerts.state import RoleState
from rlvitals_service.store.attachments.reading import Arrival
from rlvitals_service.store.database import Transaction

_HOLD_SECONDS = 2.0  # How long a notification waits for its step's rollouts.
_MOST_TRIES = 8  # How often arriving rollouts are diagnosed for one judgement of an alert.


class CauseNamer:
    """The part of a run's pipeline that works from its rollouts."""

    def __init__(
        self, roles: dict[str, RoleState], lifecycle: Lifecycle, rules: Mapping[str, Rule]
    ) -> None:
        self._roles, self._lifecycle, self._rules = roles, lifecycle, rules
        self._incidents = lifecycle.incidents
        self._diagnoser = causes.Diagnoser(roles, rules)

    def take(self, tx: Transaction, arrival: Arrival, now: float) -> None:
        """Take in a sample of rollouts, which may come before or after its step's statistics."""
        sender, rule = causes.sender_of(tx, arrival), self._diagnoser.rule
        is_on = self._rules.get(rule.name) is rule and rule.role in (None, arrival.role)
        alert = self._incidents.firing(arrival.role).get(rule.name) if is_on else None
        if self._diagnoser.begin_launch(tx, arrival, sender) and alert:
            self._lifecycle.update(alert, AlertUpdate("relaunched"), now, arrival.step)
            self._lifecycle.settle(now)
        history = self._roles[arrival.role].diagnosis
        if history is None or sender.attempt != history.attempt:
            return
        for each in {alert.id: alert for alert in self._incidents.remembered()}.values():
            if self._awaits(each, arrival.step):
                self._incidents.watch(each).cause_tries += 1
                self._name(tx, each)
        if is_on and (found := self._diagnoser.take(tx, arrival, history)):
            self._judge(tx, rule, arrival, history, *found, now, sender.closed)

    def explain(self, tx: Transaction, alert: Alert, now: float) -> None:
        """Name the cause of an alert that has just been raised, or judged afresh."""
        watch = self._incidents.watch(alert)
        if not (self._is_diagnosed(alert) and watch.summary):  # An earlier version kept none.
            return
        watch.cause_tries = 0
        is_worse = watch.news == "worse" and any(a is alert for a in self._lifecycle.worsened)
        if is_worse:  # Something else may have gone wrong.
            watch.named_cause, watch.worsened_step = None, alert.latest_step or 0
        if alert.latest_step is None or is_worse:
            watch.held_until = now + _HOLD_SECONDS if self._diagnoser.has_rollouts() else 0.0
        self._name(tx, alert, is_new=alert.latest_step is None)

    def release(self, role: str) -> None:
        """A later step has closed, so no notification waits any longer for rollouts."""
        for alert in self._incidents.firing(role).values():
            self._incidents.watch(alert).held_until = 0.0

    def _is_diagnosed(self, alert: Alert) -> bool:
        rule = self._rules.get(alert.rule)
        return isinstance(rule, SeriesRule) and rule.is_diagnosed

    def _awaits(self, alert: Alert, step: int) -> bool:
        """Whether an alert lacks a cause that this step's rollouts could give it."""
        last = alert.step if alert.latest_step is None else alert.latest_step
        if alert.cause or not (self._is_diagnosed(alert) and alert.first_step <= step <= last):
            return False
        watch = self._incidents.watch(alert)
        is_latest = alert.state == "firing" or alert.rule not in self._incidents.firing(alert.role)
        return is_latest and bool(watch.summary) and watch.cause_tries < _MOST_TRIES

    def _name(self, tx: Transaction, alert: Alert, is_new: bool = False) -> None:
        """`is_new` says that the alert has just been raised, so nobody has read it yet."""
        watch, rule = self._incidents.watch(alert), self._rules[alert.rule]
        found = self._diagnoser.causes_of(tx, alert, watch)
        before = alert.cause
        if found is not None:
            watch.see_causes(found)
        elif alert.baseline is None and watch.named_cause is None:
            # It was bad from the start, so the launch's earlier steps speak for this one.
            known = self._incidents.firing(alert.role).get(self._diagnoser.rule.name)
            watch.named_cause = self._incidents.watch(known).named_cause if known else None
        named = watch.named_cause
        if named or before:
            # One batch says less of why the weights differ than a suspect or a learning rate does.
            keeps_advice = not named or (
                named.cause in AMBIGUOUS_CAUSES and not is_generic(watch.advice)
            )
            advice = rule.user_advice or (watch.advice if keeps_advice else "")
            alert.cause = named.cause if named else None
            alert.message = word_message(watch.summary, named, advice)
            self._lifecycle.changed[alert.id] = alert
        if named:
            incident = self._incidents.of(alert)
            if is_new or (alert.latest_step is None and incident and not incident.notified):
                alert.initial = FirstReport(alert.severity, alert.message, alert.suspects)
            watch.held_until = 0.0

    def _judge(
        self,
        tx: Transaction,
        rule: MismatchRule,
        arrival: Arrival,
        history: DiagnosisHistory,
        verdict: SampleVerdict,
        steps: list[int],
        now: float,
        has_closed: bool,
    ) -> None:
        alert = self._incidents.firing(arrival.role).get(rule.name)
        confirmed = [each for each in verdict.causes if history.is_confirmed(each.cause)]
        if not confirmed:
            if alert and history.calm_blocks >= CALM_BLOCKS:
                self._lifecycle.update(alert, AlertUpdate("recovered"), now, max(steps))
                history.alerted_cause = None
            return
        # A fault comes before what may be normal, and the alert keeps its cause while that lasts.
        held = alert.cause if alert and not history.is_launching else None
        named = min(confirmed, key=lambda c: (c.cause in AMBIGUOUS_CAUSES, c.cause != held))
        if alert is None and has_closed and named.cause == history.alerted_cause:
            return  # These rollouts came late, and their alert has already ended with the run.
        history.alerted_cause = named.cause
        others = [a for a in self._incidents.alerts() if a.state == "firing" and a is not alert]
        k3_is_bad = self._diagnoser.k3_is_bad(others, verdict.k3, history)
        said = rule.explain(verdict, named, history, steps, k3_is_bad)
        latest = new_alert(rule, said, arrival.run, arrival.role, history.attempt, max(steps), now)
        if said.is_harmless:
            latest.severity = "info"
            latest.initial = FirstReport("info", latest.message, latest.suspects)
            if alert and not is_aside(alert):  # The fault has gone, and what is left may be normal.
                self._lifecycle.update(alert, AlertUpdate("recovered"), now, latest.step)
                self._lifecycle.settle(now)
                alert, latest.first_step = None, min(steps)
        is_news = alert is None or alert.severity != latest.severity
        if alert is None:
            self._lifecycle.raise_alert(latest, said)
            alert = self._incidents.firing(arrival.role)[rule.name]
        else:
            if is_news:
                self._lifecycle.promote(alert, latest)
            self._lifecycle.revise(alert, latest, said, at_once=True)
            self._incidents.watch(alert).news = None  # Its incident knows which causes are news.
        alert.cause, self._incidents.watch(alert).named_cause = named.cause, named
        if is_news and (incident := self._incidents.of(alert)):
            last_good.mark(tx, self._lifecycle, incident, arrival.id)
