"""The `[alerts]` table of the config file: changes to built-in rules, and the user's own."""

import logging
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

from rlvitals import catalog
from rlvitals_service.alerts.detectors.detector import Detector
from rlvitals_service.alerts.detectors.scales import Scale
from rlvitals_service.alerts.detectors.track import BASELINE_STEPS
from rlvitals_service.alerts.model import Severity
from rlvitals_service.alerts.rules import BUILT_IN, liveness, watched_metric
from rlvitals_service.alerts.rules.base import Rule
from rlvitals_service.alerts.rules.diagnosed import FAULTS, MismatchRule
from rlvitals_service.alerts.rules.series import SeriesRule
from rlvitals_service.alerts.rules.signals import Signal, watch
from rlvitals_service.config_section import Section, suggest

_Text = Annotated[str, Field(min_length=1)]
_TUNING = ("sigmas", "min_change", "min_ratio")

logger = logging.getLogger(__name__)


class RuleConfig(Section):
    """One `[alerts.rules.NAME]` table."""

    enabled: bool = True
    severity: Severity | None = None
    role: _Text | None = None
    advice: _Text | None = None
    metric: _Text | None = None
    above: float | None = None
    below: float | None = None
    for_steps: Annotated[int, Field(ge=1, le=BASELINE_STEPS)] | None = None
    spike: Literal["up", "down"] | None = None
    sigmas: Annotated[float, Field(gt=0)] | None = None
    min_change: Annotated[float, Field(ge=0)] | None = None
    min_ratio: Annotated[float, Field(ge=1)] | None = None
    expect: list[str] = Field(default=[])

    @field_validator("expect")
    @classmethod
    def _check_causes(cls, causes: list[str]) -> list[str]:
        for cause in causes:
            if cause not in FAULTS:
                raise ValueError(f"there is no cause {cause}. {suggest(cause, list(FAULTS))}")
        return causes

    @property
    def limit(self) -> float | None:
        return self.below if self.above is None else self.above


class Override(Section):
    """Rule settings for the runs whose name matches a shell pattern."""

    runs: _Text
    rules: dict[_Text, RuleConfig]


class AlertConfig(Section):
    rules: dict[_Text, RuleConfig] = Field(default={})
    overrides: list[Override] = Field(default=[])

    @model_validator(mode="after")
    def _check_rules(self) -> "AlertConfig":
        for overrides in ([], *([each] for each in self.overrides)):
            self._build(overrides)
        # Only a warning, so that a config that once opened still does.
        for name in self._unused_for_steps():
            logger.warning(
                "for_steps does nothing on the alert rule %r, which has no limit. "
                "Give the rule one with above or below, or remove for_steps.",
                name,
            )
        return self

    def rules_for(self, run: str) -> dict[str, Rule]:
        """The enabled rules. Of the overrides that match, later ones win."""
        return self._build([each for each in self.overrides if fnmatchcase(run, each.runs)])

    def watched_metrics(self) -> set[str]:
        """The metrics that the user's own rules name, for any run."""
        layers = (self.rules, *(each.rules for each in self.overrides))
        return {config.metric for layer in layers for config in layer.values() if config.metric}

    def _unused_for_steps(self) -> list[str]:
        """The rules that are given `for_steps`, and have a limit for no run."""
        layers = (self.rules, *(each.rules for each in self.overrides))
        configs = [item for layer in layers for item in layer.items()]
        limited = {name for name, config in configs if config.limit is not None}
        for name, rule in BUILT_IN.items():
            if isinstance(rule, SeriesRule) and rule.signals[0].detector.limit is not None:
                limited.add(name)
        return sorted({name for name, config in configs if config.for_steps} - limited)

    def _build(self, overrides: list[Override]) -> dict[str, Rule]:
        merged: dict[str, dict[str, Any]] = {name: {} for name in BUILT_IN}
        for layer in (self.rules, *(each.rules for each in overrides)):
            for name, config in layer.items():
                merged.setdefault(name, {}).update(config.model_dump(exclude_unset=True))
        configs = {name: RuleConfig(**fields) for name, fields in merged.items()}
        rules = {name: _configure(name, config) for name, config in configs.items()}
        return {name: rule for name, rule in rules.items() if configs[name].enabled}


def _configure(name: str, config: RuleConfig) -> Rule:
    # A rule with a metric is the user's own, so a new built-in rule never takes its name away.
    is_own = name not in BUILT_IN or (config.metric and name not in liveness.NAMES)
    rule = _own_rule(name, config) if is_own else _adjust_built_in(BUILT_IN[name], config)
    if isinstance(rule, SeriesRule):
        tuning = {key: value for key in _TUNING if (value := getattr(config, key)) is not None}
        main = None if is_own else rule.signals[0].detector
        signals = tuple(Signal(s.metric, _tune(s.detector, tuning, main)) for s in rule.signals)
        # A severity that the user chose holds at any value.
        critical_from = None if config.severity else rule.critical_from
        rule = replace(rule, signals=signals, critical_from=critical_from)
    severity = config.severity or rule.severity
    return replace(rule, severity=severity, role=config.role, user_advice=config.advice)


def _tune(detector: Detector, tuning: dict[str, Any], main: Detector | None) -> Detector:
    """Sizes chosen for a built-in rule's main direction may only make the other one quieter."""
    if main and detector.falling != main.falling:
        tuning = {key: max(value, getattr(detector, key)) for key, value in tuning.items()}
    return replace(detector, **tuning)


def _adjust_built_in(rule: Rule, config: RuleConfig) -> Rule:
    """Check the keys, and set the limit, which belongs to the rule's first detector."""
    allowed = ["enabled", "severity", "role", "advice"]
    if isinstance(rule, SeriesRule):
        first = rule.signals[0].detector
        allowed += ["below" if first.falling else "above", "for_steps", *_TUNING]
        limit = first.limit if config.limit is None else config.limit
        limited = replace(first, limit=limit, limit_steps=config.for_steps or first.limit_steps)
        signals = (Signal(s.metric, limited) if s.detector is first else s for s in rule.signals)
        rule = replace(rule, signals=tuple(signals))
    if isinstance(rule, MismatchRule):
        allowed.append("expect")
        rule = replace(rule, expect=tuple(config.expect))
    if wrong := sorted(config.model_fields_set - set(allowed)):
        raise ValueError(
            f"the built-in rule {rule.name} takes no {wrong[0]}. Use {', '.join(allowed)}, "
            "or give your own rule another name."
        )
    return rule


def _own_rule(name: str, config: RuleConfig) -> Rule:
    if config.metric is None:
        raise ValueError(
            f"there is no built-in rule {name}. {suggest(name, list(BUILT_IN))} "
            "A rule of your own needs a metric."
        )
    if config.expect:
        raise ValueError(f"the rule {name} takes no expect. Only the built-in rule mismatch does.")
    detectors = [
        Detector("linear", falling, windows=(), limit=limit, limit_steps=config.for_steps or 1)
        for falling, limit in ((False, config.above), (True, config.below))
        if limit is not None
    ]
    if config.spike:
        known = catalog.describe(config.metric)
        scale: Scale = "share" if known and known.fraction else "linear"
        falling = config.spike == "down"
        detectors.append(Detector(scale, falling, min_ratio=1.2, sigmas=6, windows=(1, 3)))
    if not detectors:
        raise ValueError(f"the rule {name} can never fire. Give it above, below or spike.")
    signals = watch(watched_metric(config.metric), *detectors)
    return SeriesRule(name=name, title=config.metric, signals=signals)
