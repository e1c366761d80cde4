"""A stream's running sums and latest means. They change in the transaction that closes a step."""

from collections.abc import Mapping

import msgspec
import sqlalchemy as sa

from rlvitals.catalog import with_derived
from rlvitals.summary import Summary
from rlvitals_service.store import schema
from rlvitals_service.store.database import Transaction, Upsert, matching

_HUGE = 1e290  # A few such sums would make a counter infinite for good.


class Tally(msgspec.Struct, array_like=True, gc=False):
    """Sums over all closed steps, superseded ones too. Split by sign, so that none goes back."""

    count: float = 0.0
    nonfinite: float = 0.0
    positive: float = 0.0
    negative: float = 0.0


class Totals(msgspec.Struct):
    """What a scrape shows of one stream.

    Attributes:
        latest: For each metric, the highest closed step that counts and has it, and its mean there.
        step: The highest closed step that counts.
    """

    tallies: dict[str, Tally] = {}
    latest: dict[str, tuple[int, float | None]] = {}
    step: int | None = None

    def add(self, stats: Mapping[str, Summary]) -> None:
        for name, summary in stats.items():
            if (tally := self.tallies.get(name)) is None:
                tally = self.tallies[name] = Tally()
            tally.nonfinite += summary.nonfinite
            if not abs(summary.sum) < _HUGE:
                tally.nonfinite += summary.count
                continue
            tally.count += summary.count
            if summary.sum >= 0:
                tally.positive += summary.sum
            else:
                tally.negative -= summary.sum

    def show(self, step: int, stats: Mapping[str, Summary]) -> None:
        """Take a counted step's pooled values."""
        self.step = max(step, self.step or 0)
        means = {name: (step, summary.mean) for name, summary in with_derived(stats).items()}
        if step < self.step:
            means |= {name: shown for name, shown in self.latest.items() if shown[0] > step}
        self.latest |= means

    def withdraw(self, first: int, last: float) -> None:
        """Forget means from steps that no longer count."""
        self.latest = {k: v for k, v in self.latest.items() if not first <= v[0] <= last}
        self.step = max((step for step, _ in self.latest.values()), default=None)


_LOAD = sa.select(schema.totals.c.data).where(matching(schema.totals, "stream"))
_SAVE = Upsert(schema.totals)
_decode = msgspec.msgpack.Decoder(Totals).decode


def load(tx: Transaction, stream: int) -> Totals:
    data = tx.value(_LOAD, stream=stream)
    return Totals() if data is None else _decode(data)


def save(tx: Transaction, stream: int, totals: Totals) -> None:
    tx.run(_SAVE, stream=stream, data=msgspec.msgpack.encode(totals))
