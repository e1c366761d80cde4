"""Finding the responses that a fault is confined to, such as those of one sampler."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from rlvitals.diagnosis.tokens import Array, TokenTable, to_log_odds
from rlvitals.text import plain

_FLOOR = 0.02
_LABELLED_RATIO = 1.8
_UNLABELLED_RATIO = 3.0  # Higher, because sorting responses by their gap separates any batch.


@dataclass(frozen=True)
class SuspectResponses:
    """Responses with a clearly larger gap than the others.

    Attributes:
        chosen: For each token, whether it is in one of them.
        label: The label that sets them apart, if any does.
        values: Its values among them.
    """

    chosen: Array
    ratio: float
    label: str | None = None
    values: tuple[str, ...] = ()

    def describe(self) -> str:
        if self.label is None:
            return "the responses with the largest gap"
        shown = ", ".join(plain(value) for value in self.values[:5])
        more = f" and {len(self.values) - 5} more" if len(self.values) > 5 else ""
        return f"the responses with {plain(self.label)} {shown}{more}"


def suspects(tokens: TokenTable, labels: Sequence[Mapping[str, str]]) -> SuspectResponses | None:
    unsure = np.isfinite(tokens.x) & (np.minimum(tokens.p, tokens.q) < -0.02)
    size = np.abs(to_log_odds(tokens.p) - to_log_odds(tokens.q))
    counts = tokens.sums(unsure)
    totals = tokens.sums(np.where(unsure, np.log(np.minimum(size, 3) + _FLOOR), 0))
    rows = [labels[number] for number in tokens.sequence[tokens.starts].tolist()]
    best, most = None, 0.0
    for label in sorted({name for row in rows for name in row}):
        names, groups = np.unique([row.get(label, "") for row in rows], return_inverse=True)
        high, ratio, explained = _split(np.bincount(groups, totals), np.bincount(groups, counts))
        if ratio >= _LABELLED_RATIO and explained > most and high[groups].sum() >= 2:
            values = tuple(str(name) or "unset" for name in names[high])
            best = SuspectResponses(tokens.spread(high[groups]), ratio, label, values)
            most = explained
    high, ratio, explained = _split(totals, counts)
    is_stark = ratio >= _UNLABELLED_RATIO and high.sum() >= 2 and counts[high].mean() >= 12
    if is_stark and explained > 2 * most:
        return SuspectResponses(tokens.spread(high), ratio)
    return best


def _split(totals: Array, counts: Array) -> tuple[Array, float, float]:
    """Cut groups in two by mean log gap: the higher ones, their ratio, the variance explained."""
    order = np.argsort(totals / counts.clip(1))
    below, low_total = counts[order].cumsum()[:-1], totals[order].cumsum()[:-1]
    above, high_total = counts.sum() - below, totals.sum() - low_total
    difference = high_total / above.clip(1) - low_total / below.clip(1)
    explained = np.where(np.minimum(below, above) >= 40, difference**2 * below * above, 0)
    high = np.zeros(len(totals), bool)
    if not explained.any():
        return high, 1.0, 0.0
    cut = int(explained.argmax())
    high[order[cut + 1 :]] = True
    return high & (counts > 0), float(np.exp(difference[cut])), float(explained[cut])
