"""The few kinds of plot that findings use."""

from collections.abc import Mapping

import numpy as np

from rlvitals.diagnosis.results import EvidencePlot, PlotSeries
from rlvitals.diagnosis.tokens import Array, LogOddsGap, TokenTable

GAP_TITLE = "Gap in log-odds (trainer less sampler)"
_POINTS = 400
_WINDOW = 60


def series(name: str, x: Array, y: Array) -> PlotSeries:
    """At most `_POINTS` of the finite points, evenly spread."""
    finite = np.flatnonzero(np.isfinite(x) & np.isfinite(y))
    shown = finite[:: len(finite) // _POINTS + 1]
    xs, ys = ([float(f"{value:.6g}") for value in each[shown].tolist()] for each in (x, y))
    return PlotSeries(name, list(xs), ys)


def against_trainer(title: str, p: Array, values: Mapping[str, Array]) -> EvidencePlot:
    drawn = [series(name, p, each) for name, each in values.items()]
    return EvidencePlot("scatter", title, "Trainer's log-prob", "Sampler's log-prob", drawn)


def one_response(title: str, tokens: TokenTable, index: int) -> EvidencePlot:
    """Both sides' log-probs around the token at `index`."""
    first = max(index - _WINDOW // 3, 0)
    near = first + np.flatnonzero(tokens.sequence[first:][:_WINDOW] == tokens.sequence[index])
    positions = tokens.position[near]
    drawn = [
        series("Trainer", positions, tokens.p[near]),
        series("Sampler", positions, tokens.q[near].clip(-30)),  # A filler may be -9999.
    ]
    return EvidencePlot("line", title, "Position in the response", "Log-prob", drawn)


def by_log_odds(title: str, gap: LogOddsGap, parts: Mapping[str, Array]) -> EvidencePlot:
    drawn = [series(name, gap.log_odds[part], gap.d[part]) for name, part in parts.items()]
    return EvidencePlot("scatter", title, "Mean log-odds of the token", GAP_TITLE, drawn)


def whole_gap(title: str, gap: LogOddsGap) -> EvidencePlot:
    return by_log_odds(title, gap, {"Tokens": np.ones(len(gap.d), bool)})


def by_position(title: str, gap: LogOddsGap) -> EvidencePlot:
    """The mean gap, in bins that widen along the response."""
    position = gap.tokens.position
    bins = np.sqrt(position * min(4.0, 2500 / max(int(position.max()), 1))).astype(int)
    counts = np.bincount(bins)
    x, y = (
        np.bincount(bins, each)[counts > 0] / counts[counts > 0] for each in (position, gap.size)
    )
    y_title = "Mean absolute gap in log-odds"
    return EvidencePlot("line", title, "Position in the response", y_title, [series("Gap", x, y)])


def bars(title: str, x_title: str, y_title: str, values: Mapping[str, float]) -> EvidencePlot:
    drawn = PlotSeries(y_title, list(values), list(values.values()))
    return EvidencePlot("bar", title, x_title, y_title, [drawn])
