"""The rule `mismatch`, which fires on what the rollouts' log-probs show, and needs no history."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rlvitals import diagnosis
from rlvitals.diagnosis.settings import Config, with_settings
from rlvitals.rollouts import Response
from rlvitals_service.alerts import phrases
from rlvitals_service.alerts.blocks import AMBIGUOUS_CAUSES, DiagnosisHistory, kind_of
from rlvitals_service.alerts.model import NamedCause
from rlvitals_service.alerts.rules.base import Explanation, Rule

FAULTS = tuple(cause for cause in diagnosis.CAUSES if cause not in ("none", "unknown"))


class SampleVerdict(NamedTuple):
    """A diagnosis of some responses.

    Attributes:
        causes: Those that the user does not expect, the likeliest first.
        is_conclusive: False if there were too few tokens, or nothing fitted.
        has_sampler: They have the sampler's log-probs. Without those, `k3` is 0.
    """

    causes: list[NamedCause]
    is_conclusive: bool
    is_healthy: bool
    responses: int
    k3: float
    has_sampler: bool


@dataclass(frozen=True, kw_only=True)
class MismatchRule(Rule):
    """`expect` holds the causes that the user has chosen. No alert names those."""

    expect: tuple[str, ...] = ()

    def unexpected(self, causes: Collection[str]) -> set[str]:
        """The faults among a diagnosis' causes that the user has not chosen."""
        expected, ambiguous = {*self.expect}, {*AMBIGUOUS_CAUSES}
        if ambiguous <= {*causes} and expected & ambiguous:
            expected |= ambiguous
        return {*causes}.intersection(FAULTS) - expected

    def diagnose(
        self, responses: Sequence[Response], has_grown: bool, configs: Sequence[Config]
    ) -> SampleVerdict:
        """`has_grown` says that the gap was at its floor earlier in the launch."""
        found = with_settings(diagnosis.diagnose(list(responses)), configs)
        names = {each.cause for each in found.findings}
        is_ambiguous = {*AMBIGUOUS_CAUSES} <= names
        unexpected = self.unexpected(names)
        causes = [
            NamedCause(each.cause, each.evidence, each.fix, each.where)
            for each in found.findings
            if each.cause in unexpected
        ]
        if is_ambiguous and has_grown:  # A wrong template would have been there from the start.
            causes = [each for each in causes if each.cause != "prompt"]
        sized = [(k3, int(each.mask.sum())) for each in responses if (k3 := each.k3) is not None]
        mean = sum(k3 * size for k3, size in sized) / (sum(size for _, size in sized) or 1)
        is_conclusive = bool(causes) or found.cause != "unknown"
        return SampleVerdict(
            causes, is_conclusive, found.cause == "none", len(responses), mean, bool(sized)
        )

    def explain(
        self,
        verdict: SampleVerdict,
        named: NamedCause,
        history: DiagnosisHistory,
        steps: Sequence[int],
        k3_is_bad: bool,
    ) -> Explanation:
        first, last, kind = min(steps), max(steps), kind_of(named.cause)
        when = f"step {last}" if first == last else f"steps {first} to {last}"
        summary = f"Mismatch in {verdict.responses} responses from {when}"
        if verdict.k3:
            summary += f", whose k3 is {phrases.value('k3', verdict.k3)}"
        sentences = [f"{summary}."]
        if kind in history.from_launch:
            sentences.append("It has been there since the launch.")
        elif history.was_healthy:
            sentences.append("Earlier steps did not show it.")
        is_harmless = named.cause in AMBIGUOUS_CAUSES and not k3_is_bad
        if is_harmless:
            sentences.append("k3 is within its limit and steady, so this may be normal here.")
        others = [each.cause for each in verdict.causes if each is not named]
        if confirmed := [cause for cause in others if history.is_confirmed(cause)]:
            evidence = f"{named.evidence} Also possible: {', '.join(confirmed)}."
            named = NamedCause(named.cause, evidence, named.fix, named.where)
        return Explanation(
            metric="k3",
            value=verdict.k3 if verdict.has_sampler else None,
            baseline=None,
            first_step=history.streaks[kind].first_step,
            summary=" ".join(sentences),
            advice="",
            suspects=[named.where] if named.where else [],
            is_harmless=is_harmless,
            cause=named,
        )


MISMATCH = MismatchRule(name="mismatch")
