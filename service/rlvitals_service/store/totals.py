"""A stream's running sums and latest means. They change in the transaction that closes a step."""

from collections.abc import Mapping

import msgspec
import sqlalchemy as sa

from rlvitals.catalog import with_derived
from rlvitals.summary import Summary
from rlvitals_service.store import schema
from rlvitals_service.store.database import Transaction, Upsert, matching
from rlvitals_service.store.tallies import SliceTotals, Tally


class Totals(msgspec.Struct):
    """What a scrape shows of one stream.

    Attributes:
        latest: For each metric, the highest closed step that counts and has it, and its mean there.
        step: The highest closed step that counts.
    """

    tallies: dict[str, Tally] = {}
    latest: dict[str, tuple[int, float | None]] = {}
    step: int | None = None
    slices: SliceTotals = msgspec.field(default_factory=SliceTotals)

    def add(self, stats: Mapping[str, Summary]) -> None:
        """Add records to the running sums. Each record must be added only once."""
        for name, summary in stats.items():
            if (tally := self.tallies.get(name)) is None:
                tally = self.tallies[name] = Tally()
            tally.add(summary)
        self.slices.add(stats)

    def set_latest(self, step: int, stats: Mapping[str, Summary]) -> None:
        """Take a counted step's means, except for metrics that have one from a later step."""
        self.step = max(step, self.step or 0)
        means = {name: (step, summary.mean) for name, summary in with_derived(stats).items()}
        if step < self.step:
            means |= {name: (at, mean) for name, (at, mean) in self.latest.items() if at > step}
        self.latest |= means

    def withdraw(self, first: int, last: float) -> None:
        """Forget means from steps that no longer count."""
        self.latest = {
            name: (at, mean) for name, (at, mean) in self.latest.items() if not first <= at <= last
        }
        self.step = max((step for step, _ in self.latest.values()), default=None)


_LOAD = sa.select(schema.totals.c.data).where(matching(schema.totals, "stream"))
_SAVE = Upsert(schema.totals)
_decode = msgspec.msgpack.Decoder(Totals).decode


def load(tx: Transaction, stream: int) -> Totals:
    data = tx.value(_LOAD, stream=stream)
    return Totals() if data is None else _decode(data)


def save(tx: Transaction, stream: int, totals: Totals) -> None:
    tx.run(_SAVE, stream=stream, data=msgspec.msgpack.encode(totals))
