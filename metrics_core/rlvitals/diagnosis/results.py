"""What `diagnose` returns. Every field is a plain Python value, so it can be sent as JSON."""

import textwrap
from typing import Literal, get_args

import msgspec

Cause = Literal[
    "none",
    "identical",
    "not_logprobs",
    "shift",
    "order",
    "retokenised",
    "filler",
    "last_token",
    "temperature",
    "truncated_sampling",
    "unreported_sampling",
    "penalty",
    "position",
    "prompt",
    "weights",
    "unknown",
]
CAUSES: tuple[Cause, ...] = get_args(Cause)
PlotKind = Literal["scatter", "line", "bar"]

_REPORT_WIDTH = 100


class PlotSeries(msgspec.Struct):
    """Points to draw. `x` holds names in a bar chart, and `kind` overrides that of the plot."""

    name: str
    x: list[float | str]
    y: list[float]
    kind: PlotKind | None = None


class EvidencePlot(msgspec.Struct):
    """The plot that shows a finding's signature, in at most about 1,000 points."""

    kind: PlotKind
    title: str
    x_title: str
    y_title: str
    series: list[PlotSeries]


class CauseFinding(msgspec.Struct):
    """One cause that the rollouts show.

    Attributes:
        evidence: What was measured, with the numbers.
        fix: What to change. The names of settings stand in backticks.
        estimate: The temperature, for `temperature`. The offset of the sampler's log-probs, for
            `shift`. The position where the gap starts, for `position`. Top-p, for
            `truncated_sampling` with a clear floor.
        where: The label and value that the fault is confined to, such as `{"sampler": "3"}`.
        settings: The settings of the run's recorded config that confirm it. `evidence` quotes them.
    """

    cause: Cause
    evidence: str
    fix: str
    plot: EvidencePlot | None = None
    estimate: float | None = None
    where: dict[str, str] = {}
    settings: dict[str, float] = {}


class Diagnosis(msgspec.Struct):
    """The causes of a mismatch, the most certain first. `str()` gives a plain-text report.

    Attributes:
        findings: Never empty. `none` and `unknown` stand alone.
        sequences: How many responses were judged.
        tokens: How many counted tokens they have.
        k3: The mean k3 of those tokens. None without the sampler's log-probs.
        notes: What was left out, and what could not be checked.
    """

    findings: list[CauseFinding]
    sequences: int = 0
    tokens: int = 0
    k3: float | None = None
    notes: list[str] = []

    @property
    def cause(self) -> Cause:
        """The first finding's cause, which is `none` for a healthy batch."""
        return self.findings[0].cause

    def __str__(self) -> str:
        k3 = "" if self.k3 is None else f", k3 {self.k3:.2g}"
        responses = "1 response" if self.sequences == 1 else f"{self.sequences:,} responses"
        lines = [f"Cause: {self.cause} ({responses}, {self.tokens:,} tokens{k3})"]
        for rank, finding in enumerate(self.findings, 1):
            lines += ["", f"{rank}. {finding.cause}"]
            lines += [_paragraph("   Evidence: ", finding.evidence)]
            lines += [_paragraph("   Fix:      ", finding.fix)]
        if self.notes:
            lines += ["", *(_paragraph("Note: ", note) for note in self.notes)]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return str(self)  # A notebook would otherwise print every point of the plots.


def _paragraph(heading: str, text: str) -> str:
    return textwrap.fill(
        text,
        _REPORT_WIDTH,
        initial_indent=heading,
        subsequent_indent=" " * len(heading),
        break_long_words=False,
        break_on_hyphens=False,
    )
