"""Running the rules over one run's log. The sidecar and the backtest share this."""

from collections.abc import Callable, Mapping
from statistics import median

import msgspec

from rlvitals.summary import Summary
from rlvitals_service.alerts import detect, draws, liveness, phrases, rules, wording
from rlvitals_service.alerts.detect import Finding, Track
from rlvitals_service.alerts.diagnosis import ASSUMED_UNITS, STEPS_READ, Cause, Evidence
from rlvitals_service.alerts.incidents import Incidents, resolve
from rlvitals_service.alerts.model import Alert, Notification
from rlvitals_service.alerts.rules import Rule, Signal
from rlvitals_service.alerts.scales import Point
from rlvitals_service.steps import EVAL_ROLE
from rlvitals_service.store import runs, streams
from rlvitals_service.store.database import Transaction
from rlvitals_service.store.log import Change, Kind

_READ_TOGETHER = ("trainer", "driver")
_USUAL_STEPS = 30

_Reading = tuple[Signal, str, Track, Point]


class RoleState(msgspec.Struct):
    """What the rules remember of one role.

    Attributes:
        tracks: By their keys in `Rule.keyed`.
        findings: For each firing rule, the key of the signal that fired, and what it found.
        clean_steps: How many have closed since the latest with a non-finite value.
    """

    tracks: dict[str, Track] = {}
    findings: dict[str, tuple[str, Finding]] = {}
    pace: liveness.Pace = msgspec.field(default_factory=liveness.Pace)
    clean_steps: int = 0


class RunState(msgspec.Struct):
    roles: dict[str, RoleState] = {}
    incidents: Incidents = msgspec.field(default_factory=Incidents)


class Monitor:
    """Updates a run's state, and collects the alerts that `changed` and the `notifications` due."""

    def __init__(
        self,
        tx: Transaction,
        state: RunState,
        enabled: Mapping[str, Rule],
        new_id: Callable[[], int],
    ) -> None:
        self.state = state
        self.changed: dict[int, Alert] = {}
        self.raised: set[int] = set()
        self.notifications: list[Notification] = []
        self._tx = tx
        self._rules = enabled
        self._new_id = new_id

    def follow(self, change: Change) -> None:
        role = self.state.roles.setdefault(change.role, RoleState())
        if change.kind is Kind.ROLLBACK:
            for track in role.tracks.values():
                track.roll_back(change.step)
        if change.kind in (Kind.ROLLBACK, Kind.REPLACED):
            for alert in self.state.incidents.firing(change.role).values():
                later = alert.step > change.step and change.kind is Kind.ROLLBACK
                if later or alert.step == change.step:
                    resolve(self._note(alert), change.at, "rollback")
        elif change.kind is not Kind.UNCOUNTED:
            self._judge(change, role)
        self.notifications += self.state.incidents.notifications(change.at)

    def check_liveness(self, stream: streams.Stream, now: float, timeout: float) -> bool:
        """Return whether the state changed."""
        pace = self.state.roles.setdefault(stream.role, RoleState()).pace
        senders = runs.current_senders(self._tx, stream)
        relaunched = pace.see_launch(senders, now)
        found = liveness.check(senders, pace, now, timeout, stream.role != EVAL_ROLE)
        firing = self.state.incidents.firing(stream.role)
        for name, trouble in found.items():
            if name not in firing and (rule := self._rule(name, stream.role)):
                alert = Alert(
                    run=stream.run,
                    role=stream.role,
                    attempt=senders[0].attempt,
                    rule=name,
                    metric="step" if name == "stalled" else "heartbeat",
                    severity=rule.severity,
                    step=pace.step,
                    first_step=pace.step,
                    value=trouble.seconds,
                    baseline=None,
                    message=f"{trouble.message} {rule.advice or trouble.advice}",
                    suspects=[{"rank": str(rank)} for rank in trouble.ranks],
                    fired_at=now,
                )
                self._raise(alert)
        for name in rules.LIVENESS:
            if name in firing and not self._rule(name, stream.role):
                resolve(self._note(firing[name]), now, "disabled")
            elif name in firing and not found:  # If it gave way to a worse one, it has not ended.
                resolve(self._note(firing[name]), now, "recovered", pace.step)
        due = self.state.incidents.notifications(now)
        self.notifications += due
        return relaunched or bool(self.changed or due)

    def _judge(self, change: Change, role: RoleState) -> None:
        stats = change.summaries()
        firing = self.state.incidents.firing(change.role)
        if change.kind is Kind.CLOSED:
            if firing.keys() & rules.LIVENESS:
                role.pace.measured_at = None  # A hang must not pass for a step's usual time.
            role.pace.step_closed(change.step, change.at, change.time)
        for name, alert in firing.items():
            if not self._rule(name, change.role):
                resolve(self._note(alert), change.at, "disabled")
        self._check_nonfinite(change, role, stats, firing.get("nonfinite"))
        for rule in self._rules.values():
            if rule.signals and rule.role in (None, change.role):
                seen = _read(change, role, rule, stats)
                if rule.name in firing:
                    self._check_end(change, role, rule, seen, firing[rule.name])
                elif seen:
                    self._check_start(change, role, rule, seen)

    def _check_start(
        self, change: Change, role: RoleState, rule: Rule, seen: list[_Reading]
    ) -> None:
        fresh: list[_Reading] = []
        for signal, key, track, point in seen:
            latest = track.latest
            if latest and latest.step == point.step:  # An amendment is judged afresh.
                track.roll_back(point.step)
            if not latest or latest.step <= point.step:
                fresh.append((signal, key, track, point))
            elif any(each.step == point.step for each in track.usual[-_USUAL_STEPS:]):
                # A late rank's record: tried on a copy, which is kept only if it fires.
                trial = msgspec.structs.replace(track)
                trial.roll_back(point.step)
                fresh.append((signal, key, trial, point))
        for signal, key, track, point in fresh:
            finding = detect.detect(signal.detector, track, point)
            lead, _, lead_track, lead_point = fresh[0]
            if finding and (signal.metric == lead.metric or _moved(lead, lead_track, lead_point)):
                role.findings[rule.name] = (key, finding)
                for _, name, each, latest in fresh:
                    each.begin(finding, latest)
                    role.tracks[name] = each
                shown = signal if signal.metric == lead.metric else lead
                self._raise(self._describe(change, rule, shown, lead_track, finding, signal))
                return
        for signal, _, track, point in fresh:
            track.admit(signal.detector, point)

    def _check_end(
        self, change: Change, role: RoleState, rule: Rule, seen: list[_Reading], alert: Alert
    ) -> None:
        key, finding = role.findings[rule.name]
        if (signal := rule.keyed.get(key)) is None:
            return resolve(self._note(alert), change.at, "disabled")
        track = role.tracks[key]
        if track.is_abandoned:
            alert.message += (
                f" {signal.metric} then had no value for {track.absent} steps, "
                "so it is not known to have recovered."
            )
            return resolve(self._note(alert), change.at, "unreported")
        point = next((point for _, name, _, point in seen if name == key), None)
        if point is None or (track.latest and point.step <= track.latest.step):
            return None
        if track.has_ended(signal.detector, finding, point):
            resolve(self._note(alert), change.at, "recovered", change.step)
        elif (
            alert.severity != "critical"
            and signal.metric == alert.metric
            and _critical(rule, point)
        ):
            self._note(alert).severity, alert.escalated = "critical", True
            worse = phrases.value(alert.metric, point.value)
            alert.message += f" It reached {worse} at step {point.step}."
        return None

    def _check_nonfinite(
        self, change: Change, role: RoleState, stats: Mapping[str, Summary], alert: Alert | None
    ) -> None:
        if (rule := self._rule("nonfinite", change.role)) is None:
            return
        bad = [name for name, summary in stats.items() if summary.nonfinite]
        role.clean_steps = 0 if bad else role.clean_steps + (change.kind is Kind.CLOSED)
        if alert and role.clean_steps >= detect.CALM_STEPS:
            resolve(self._note(alert), change.at, "recovered", change.step)
        if alert or not bad:
            return
        metric = min(bad, key=lambda name: (-stats[name].nonfinite, name != "k3", name))
        count, total = stats[metric].nonfinite, stats[metric].nonfinite + stats[metric].count
        cause = Evidence(self._tx, change, change.step, []).ranks_with_nonfinite(metric)
        others = f" So are values of {len(bad) - 1} other metrics." if len(bad) > 2 else ""
        what = (
            f"{metric} is NaN or infinite in {count:,} of {total:,} values at step {change.step}."
        )
        text = f"{what}{others} {wording.location(cause, 'it')}"
        self._raise(self._alert(change, rule, metric, count, 0.0, change.step, text, cause))

    def _describe(
        self,
        change: Change,
        rule: Rule,
        shown: Signal,
        track: Track,
        finding: Finding,
        fired: Signal,
    ) -> Alert:
        point, detector = track.during[-1], shown.detector
        baseline = finding.baseline if fired is shown else None
        if baseline is None and track.usual and (finding.shape != "level" or len(track.usual) > 5):
            baseline = median(each.value for each in track.usual[-_USUAL_STEPS:])
        began = track.during[-finding.window :]
        odd = [p for p in began if baseline is None or detector.matters(p.value, baseline, 0.5)]
        shows = (odd or [point])[-STEPS_READ:]
        evidence = Evidence(self._tx, change, shows[0].step, [each.step for each in track.usual])
        stream = streams.get(self._tx, change.stream)
        assert stream
        if shown.metric == "effective_sample_size":  # It has no parts, but what lowers it does.
            k3 = rules.BUILT_IN["k3"].signals[0]
            cause = evidence.explain(stream.contents, k3.metric, k3.detector, None)
            noun = "the rise in k3"
        else:
            units = point.units and point.units * len(shows)
            if not units and detector.scale == "share":
                units = max(ASSUMED_UNITS, draws.learn(track.usual, shows) * len(shows))
            cause = evidence.explain(stream.contents, shown.metric, detector, units)
            noun = "it" if baseline is None else "the fall" if detector.falling else "the rise"
        what = wording.change(rule.title, shown.metric, point, baseline, detector, finding)
        text = f"{what} {wording.location(cause, noun)}"
        first = (odd or [point])[0].step
        alert = self._alert(change, rule, shown.metric, point.value, baseline, first, text, cause)
        if _critical(rule, point):
            alert.severity = "critical"
        return alert

    def _alert(
        self,
        change: Change,
        rule: Rule,
        metric: str,
        value: float,
        baseline: float | None,
        first_step: int,
        text: str,
        cause: Cause,
    ) -> Alert:
        advice = rule.advice or wording.advice(rule.name, cause, self._risen(change))
        return Alert(
            run=change.run,
            role=change.role,
            attempt=change.attempt,
            rule=rule.name,
            metric=metric,
            severity=rule.severity,
            step=change.step,
            first_step=first_step,
            value=value,
            baseline=baseline,
            message=f"{text.strip()} {advice}".strip(),
            suspects=cause.suspects(),
            worst=change.readings().worst,
            fired_at=change.at,
        )

    def _risen(self, change: Change) -> dict[str, float]:
        """How many times their usual level k3 and approxkl are, in whichever role reports them."""
        together = _READ_TOGETHER if change.role in _READ_TOGETHER else (change.role,)
        stats, risen = change.summaries(), {}
        for name in ("k3", "approxkl"):
            for role in sorted(together, key=lambda role: role == change.role):
                tracks = self.state.roles.get(role, RoleState()).tracks
                track = tracks.get(next(iter(rules.BUILT_IN[name].keyed)), Track())
                point = (
                    rules.point(name, change.step, stats) if role == change.role else track.latest
                )
                usual = [
                    each.value for each in track.usual[-_USUAL_STEPS:] if each.step < change.step
                ]
                if point and point.step >= change.step - 1 and usual and median(usual) > 0:
                    risen[name] = point.value / median(usual)
        return risen

    def _rule(self, name: str, role: str) -> Rule | None:
        rule = self._rules.get(name)
        return rule if rule and rule.role in (None, role) else None

    def _raise(self, alert: Alert) -> None:
        self.state.incidents.raise_alert(alert, self._new_id)
        self.raised.add(self._note(alert).id)

    def _note(self, alert: Alert) -> Alert:
        self.changed[alert.id] = alert
        return alert


def _read(
    change: Change, role: RoleState, rule: Rule, stats: Mapping[str, Summary]
) -> list[_Reading]:
    """The rule's signals that have a value at this step. The others' tracks note its absence."""
    seen = []
    for key, signal in rule.keyed.items():
        track = role.tracks.get(key)
        if point := rules.point(signal.metric, change.step, stats):
            track = track or role.tracks.setdefault(key, Track())
            seen.append((signal, key, track, point))
        if track and (point or change.kind is Kind.CLOSED):
            track.attend(point is not None)
    return seen


def _moved(signal: Signal, track: Track, point: Point) -> bool:
    usual = [each.value for each in track.usual[-_USUAL_STEPS:]]
    return bool(usual) and signal.detector.matters(point.value, median(usual), part=0.25)


def _critical(rule: Rule, point: Point) -> bool:
    return rule.critical_from is not None and point.value >= rule.critical_from
