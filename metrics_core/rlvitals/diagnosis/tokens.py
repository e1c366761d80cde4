"""The counted tokens of many responses as flat arrays, and the gap between their log-probs.

Throughout this package, `p` is the trainer's log-prob, `q` the sampler's, and `x = p - q`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlvitals.catalog import LOG_RATIO_LIMIT
from rlvitals.rollouts import Response

Array = NDArray[Any]

_LOWEST_LOGP = -1e6  # Engines write the lowest float for "impossible", and sums of it overflow.
_CERTAIN_LOGP = -1e-6  # Above this, float32 no longer resolves the log-odds.
_CERTAIN_LOG_ODDS = 4.5  # A probability of 99%.


@dataclass(frozen=True, eq=False)
class TokenTable:
    """One value per counted token in each array, response after response. NaN means unknown.

    Attributes:
        sequence: The number of the token's response.
        position: Its place in the response, the environment's turns included.
        turn: How many of the environment's turns came before it.
        turn_position: Its place in its own turn.
        ends_turn: It is the last token of its turn.
        seen: 1 if it occurred earlier in the response or in the prompt, and otherwise 0.
    """

    p: Array
    q: Array
    entropy: Array
    seen: Array
    lag: Array
    sequence: Array
    position: Array
    turn: Array
    turn_position: Array
    ends_turn: Array

    @classmethod
    def of(cls, responses: Sequence[Response]) -> "TokenTable":
        lengths = np.array([len(each.mask) for each in responses])
        counted = np.flatnonzero(np.concatenate([each.mask for each in responses]))

        def column(name: str) -> Array:
            parts = [getattr(each, name) for each in responses]
            if all(part is None for part in parts):
                return np.full(len(counted), np.nan, np.float32)
            filled = [
                np.full(length, np.nan) if part is None else part
                for part, length in zip(parts, lengths, strict=True)
            ]
            values = np.concatenate(filled, dtype=np.float32)[counted]
            values[np.isinf(values)] = np.nan
            return values.clip(_LOWEST_LOGP, -_LOWEST_LOGP)

        sequence = np.repeat(np.arange(len(responses)), lengths)[counted]
        position = counted - (np.cumsum(lengths) - lengths)[sequence]
        starts_sequence = np.diff(sequence, prepend=-1) != 0
        starts_turn = starts_sequence | (np.diff(counted, prepend=0) != 1)
        turn = np.cumsum(starts_turn) - 1
        return cls(
            p=column("logp"),
            q=column("rollout_logp"),
            entropy=column("entropy"),
            seen=np.fmax(column("repeated"), column("in_prompt")),
            lag=column("lag"),
            sequence=sequence,
            position=position.astype(np.int32),
            turn=(turn - np.maximum.accumulate(turn * starts_sequence)).astype(np.int32),
            turn_position=(counted - counted[starts_turn][turn]).astype(np.int32),
            ends_turn=np.roll(starts_turn, -1),
        )

    def __len__(self) -> int:
        return len(self.p)

    def where(self, chosen: Array) -> "TokenTable":
        if chosen.all():
            return self
        index = np.flatnonzero(chosen)
        return TokenTable(**{each.name: getattr(self, each.name)[index] for each in fields(self)})

    def with_q(self, q: Array) -> "TokenTable":
        return replace(self, q=q)

    @cached_property
    def x(self) -> Array:
        return np.asarray(self.p - self.q)

    @cached_property
    def k3(self) -> Array:
        x = self.x.clip(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT)
        return np.asarray(np.expm1(x) - x)

    @cached_property
    def starts(self) -> Array:
        """The index of each sequence's first token. Values per sequence come in this order."""
        return np.flatnonzero(np.diff(self.sequence, prepend=-1))

    @cached_property
    def lengths(self) -> Array:
        return np.diff(self.starts, append=len(self))

    def sums(self, values: Array) -> Array:
        """Add up a value per token for each sequence."""
        return np.add.reduceat(values, self.starts, dtype=np.float64)

    def spread(self, values: Array) -> Array:
        """Give each token its sequence's value."""
        return np.repeat(values, self.lengths)

    def span(self, row: int) -> slice:
        return slice(self.starts[row], self.starts[row] + self.lengths[row])

    def sequences_with(self, chosen: Array) -> int:
        return int(np.count_nonzero(self.sums(chosen)))

    def standard_error(self, terms: Array) -> float:
        """The standard error of the mean of `terms`, with the evidence counted in sequences.

        A few sequences can agree by chance, so it is never below that of independent tokens.
        """
        centred = terms - terms.mean()
        count = len(self.starts)
        by_sequence = np.square(self.sums(centred)).sum() * count / max(count - 1, 1)
        by_token = np.square(centred).sum(dtype=np.float64)
        return max(float(np.sqrt(max(by_sequence, by_token))) / len(terms), 1e-12)


@dataclass(frozen=True, eq=False)
class LogOddsGap:
    """The gap in log-odds, on the tokens where neither side is near certain.

    Rounding noise in it is about as large for likely tokens as for rare ones, unlike that in `x`.

    Attributes:
        d: `logit(e^p) - logit(e^q)`, less what the causes found so far explain.
        log_odds: The mean of the two sides' log-odds.
        slack: How much of `abs(d)` those inexact repairs may have left behind.
    """

    tokens: TokenTable
    d: Array
    log_odds: Array
    slack: float = 0.0

    @classmethod
    def of(cls, tokens: TokenTable) -> "LogOddsGap":
        trainer, sampler = to_log_odds(tokens.p), to_log_odds(tokens.q)
        mean = (trainer + sampler) / 2
        unsure = (np.maximum(tokens.p, tokens.q) < _CERTAIN_LOGP) & (mean < _CERTAIN_LOG_ODDS)
        d = (trainer - sampler)[unsure].clip(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT)
        return cls(tokens.where(unsure), d, mean[unsure].clip(-2 * LOG_RATIO_LIMIT))

    def where(self, chosen: Array) -> "LogOddsGap":
        return LogOddsGap(
            self.tokens.where(chosen), self.d[chosen], self.log_odds[chosen], self.slack
        )

    def repaired(self, residual: Array, slack: float) -> "LogOddsGap":
        return replace(self, d=residual, slack=self.slack + slack)

    @cached_property
    def size(self) -> Array:
        return np.asarray(np.abs(self.d))

    @cached_property
    def median(self) -> float:
        return float(np.median(self.size))

    def share_removed(self, residual: Array) -> float:
        return 1 - float(np.abs(residual).mean()) / max(float(self.size.mean()), 1e-12)


def to_log_odds(logp: Array) -> Array:
    return np.asarray(logp - np.log(-np.expm1(np.minimum(logp, _CERTAIN_LOGP))))


@dataclass(frozen=True)
class SlopeFit:
    """A least-squares slope, with other variables held fixed.

    Attributes:
        correlation: The partial correlation.
        score: The slope in standard errors, counted in sequences.
        variance: That of the part of the variable which the others don't explain.
    """

    slope: float
    correlation: float
    score: float
    variance: float
    residual: Array

    @classmethod
    def of(cls, gap: LogOddsGap, variable: Array, *controls: Array) -> "SlopeFit":
        # Take each control out of all later columns in turn (Gram-Schmidt).
        columns = [each - each.mean() for each in (*controls, variable, gap.d)]
        while len(columns) > 2:
            control, *columns = columns
            scale = max(float(np.square(control).mean()), 1e-12)
            columns = [each - control * ((each * control).mean() / scale) for each in columns]
        variable, d = columns
        variance = max(float(np.square(variable).mean()), 1e-12)
        slope = float((variable * d).mean()) / variance
        residual = d - slope * variable
        correlation = slope * variance**0.5 / max(float(d.std()), 1e-12)
        error = gap.tokens.standard_error(variable * residual) / variance
        return cls(slope, correlation, slope / error, variance, residual)
