"""The `[alerts]` table of the config file: changes to built-in rules, and the user's own."""

from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from rlvitals import catalog
from rlvitals_service.alerts.detect import HISTORY, Detector
from rlvitals_service.alerts.model import Severity
from rlvitals_service.alerts.rules import BUILT_IN, Rule, Signal
from rlvitals_service.config_section import Section, suggest

_Text = Annotated[str, Field(min_length=1)]
_TUNING = ("sigmas", "min_change", "min_ratio")


class RuleConfig(Section):
    enabled: bool = True
    severity: Severity | None = None
    role: _Text | None = None
    advice: _Text | None = None
    metric: _Text | None = None
    above: float | None = None
    below: float | None = None
    for_steps: Annotated[int, Field(ge=1, le=HISTORY)] | None = None
    spike: Literal["up", "down"] | None = None
    sigmas: Annotated[float, Field(gt=0)] | None = None
    min_change: Annotated[float, Field(ge=0)] | None = None
    min_ratio: Annotated[float, Field(ge=1)] | None = None


class Override(Section):
    """Rule settings for the runs whose name matches a shell pattern."""

    runs: _Text
    rules: dict[_Text, RuleConfig]


class AlertConfig(Section):
    rules: dict[_Text, RuleConfig] = Field(default={})
    overrides: list[Override] = Field(default=[])

    @model_validator(mode="after")
    def _buildable(self) -> "AlertConfig":
        for overrides in ([], *([each] for each in self.overrides)):
            self._build(overrides)
        return self

    def rules_for(self, run: str) -> dict[str, Rule]:
        """The enabled rules. Of the overrides that match, later ones win."""
        return self._build([each for each in self.overrides if fnmatchcase(run, each.runs)])

    def _build(self, overrides: list[Override]) -> dict[str, Rule]:
        merged: dict[str, dict[str, Any]] = {name: {} for name in BUILT_IN}
        for layer in (self.rules, *(each.rules for each in overrides)):
            for name, config in layer.items():
                merged.setdefault(name, {}).update(config.model_dump(exclude_unset=True))
        configs = {name: RuleConfig(**fields) for name, fields in merged.items()}
        rules = {name: _rule(name, config) for name, config in configs.items()}
        return {name: rule for name, rule in rules.items() if configs[name].enabled}


def _rule(name: str, config: RuleConfig) -> Rule:
    rule = _adjusted(BUILT_IN[name], config) if name in BUILT_IN else _own(name, config)
    tuning = {key: value for key in _TUNING if (value := getattr(config, key)) is not None}
    signals = tuple(Signal(s.metric, replace(s.detector, **tuning)) for s in rule.signals)
    rule = replace(rule, signals=signals, role=config.role, advice=config.advice)
    return replace(rule, severity=config.severity, critical_from=None) if config.severity else rule


def _adjusted(rule: Rule, config: RuleConfig) -> Rule:
    allowed = ["enabled", "severity", "role", "advice"]
    if rule.signals:
        allowed += ["below" if rule.signals[0].detector.falling else "above", "for_steps", *_TUNING]
    if wrong := sorted(config.model_fields_set - set(allowed)):
        raise ValueError(
            f"the built-in rule {rule.name} takes no {wrong[0]}. Use {', '.join(allowed)}, "
            "or give your own rule another name."
        )
    if not rule.signals:
        return rule
    first, *others = rule.signals
    limits = (config.above, config.below, first.detector.limit)
    limit = next((each for each in limits if each is not None), None)
    detector = replace(first.detector, limit=limit, limit_steps=config.for_steps)
    return replace(rule, signals=(Signal(first.metric, detector), *others))


def _own(name: str, config: RuleConfig) -> Rule:
    if config.metric is None:
        raise ValueError(
            f"there is no built-in rule {name}. {suggest(name, list(BUILT_IN))} "
            "A rule of your own needs a metric."
        )
    detectors = [
        Detector("linear", falling, windows=(), limit=limit, limit_steps=config.for_steps or 1)
        for falling, limit in ((False, config.above), (True, config.below))
        if limit is not None
    ]
    if config.spike:
        known = catalog.describe(config.metric)
        scale: Any = "share" if known and known.fraction else "linear"
        falling = config.spike == "down"
        detectors.append(Detector(scale, falling, min_ratio=1.2, sigmas=6, windows=(1, 3)))
    if not detectors:
        raise ValueError(f"the rule {name} can never fire. Give it above, below or spike.")
    return Rule(name, config.metric, tuple(Signal(config.metric, each) for each in detectors))
