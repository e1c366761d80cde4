"""Enough of every run, in memory, to choose a page of them without reading them all.

The database stays the only truth. Before each use the index finds the runs that may have changed,
whichever sidecar changed them, and reads only those again. A run changes by a push, by a step that
times out, by an alert, or by a sender falling silent.
"""

import math
import sys
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any

import msgspec

from rlvitals_service.alerts import storage
from rlvitals_service.errors import UnavailableError
from rlvitals_service.overview import latest
from rlvitals_service.overview.summary import RULES, summarise
from rlvitals_service.overview.verdict import Health
from rlvitals_service.store import log, streams
from rlvitals_service.store.database import Database, Transaction
from rlvitals_service.store.endings import Activity

_RUNS_PER_TURN = 100


class IndexedRun(msgspec.Struct, frozen=True, gc=False):
    """What a query can ask of a run. The fields that `RunSummary` has too mean the same.

    Attributes:
        means: Each metric's latest mean, by column.
        scores: Those of its columns that are an evaluation's score.
        text: Its name, tags and the config's strings, folded for searching.
        holds_until: It must be read again once `silent_before` has passed this.
    """

    run: str
    state: Activity
    health: Health
    step: int | None
    created_at: float
    heard_at: float
    imported: bool
    acknowledged: bool
    tags: list[str]
    config: dict[str, Any]
    means: dict[str, float | None]
    scores: list[str]
    text: str
    holds_until: float


class IndexedRuns:
    """The runs by name, and how many of them have each metric, score, config key and tag."""

    def __init__(self) -> None:
        self.by_name: dict[str, IndexedRun] = {}
        self.metrics: Counter[str] = Counter()
        self.scores: Counter[str] = Counter()
        self.config_keys: Counter[str] = Counter()
        self.tags: Counter[str] = Counter()

    def put(self, run: IndexedRun) -> None:
        self.remove(run.run)
        self.by_name[run.run] = run
        for counts, names in self._counted(run):
            counts.update(iter(names))

    def remove(self, name: str) -> None:
        if (run := self.by_name.pop(name, None)) is None:
            return
        for counts, names in self._counted(run):
            for each in names:
                counts[each] -= 1
                if not counts[each]:
                    del counts[each]

    def _counted(self, run: IndexedRun) -> Iterable[tuple[Counter[str], Collection[str]]]:
        counters = (self.metrics, self.scores, self.config_keys, self.tags)
        return zip(counters, (run.means, run.scores, run.config, run.tags), strict=True)


class RunIndex:
    """Use `current` to read it. A worker calls `turn`, so that a reader finds little left to do."""

    def __init__(self, database: Database, silent_before: Callable[[], float]) -> None:
        self._database = database
        self._silent_before = silent_before
        self._lock = threading.Lock()
        self._runs = IndexedRuns()
        self._stale: set[str] = set()
        # How the database stood at the last look.
        self._heard: set[streams.Heard] = set()
        self._judged: int | None = None
        self._alerts_version = self._newest_alert = 0
        self._alerting: set[str] = set()

    @contextmanager
    def current(self) -> Iterator[IndexedRuns]:
        """The runs as they are now. Other readers wait meanwhile, so be brief."""
        # The lock comes first, so that each snapshot is newer than the one before.
        with self._lock, self._database.read() as tx:
            silent_before = self._silent_before()
            self._find_stale(tx, silent_before)
            self._read_stale(tx, silent_before, None)
            yield self._runs

    def turn(self) -> bool:
        """Read some of the runs that have changed. Return whether more are waiting."""
        # Nothing depends on this work, so it need not report an outage that others do.
        with suppress(UnavailableError), self._lock, self._database.read() as tx:
            silent_before = self._silent_before()
            if not self._stale:
                self._find_stale(tx, silent_before)
            self._read_stale(tx, silent_before, _RUNS_PER_TURN)
            return bool(self._stale)
        return False

    def _find_stale(self, tx: Transaction, silent_before: float) -> None:
        heard = set(streams.last_heard(tx))
        self._stale.update(run for _, run, _ in heard ^ self._heard)
        self._heard = heard
        known = self._runs.by_name.values()
        self._stale.update(each.run for each in known if each.holds_until < silent_before)
        # From where the rules were, because judging a step may change its run once more.
        if self._judged is not None:
            self._stale.update(span.run for span in log.spans_after(tx, self._judged))
        self._judged = min(RULES.position(tx), log.head(tx))
        if (version := storage.version(tx)) != self._alerts_version:
            # An alert that has changed is firing, was firing at the last look, or is new.
            alerts = storage.firing_or_after(tx, self._newest_alert)
            alerting = {run for _, run in alerts}
            self._stale |= alerting | self._alerting
            self._newest_alert = max([self._newest_alert, *(number for number, _ in alerts)])
            self._alerts_version, self._alerting = version, alerting

    def _read_stale(self, tx: Transaction, silent_before: float, limit: int | None) -> None:
        for name in list(islice(self._stale, limit)):
            if run_streams := streams.of_run(tx, name):
                self._runs.put(_read(tx, run_streams, silent_before))
            else:
                self._runs.remove(name)
            self._stale.remove(name)


def _read(tx: Transaction, run_streams: list[streams.Stream], silent_before: float) -> IndexedRun:
    run = summarise(tx, run_streams, silent_before)
    watched = [] if run.state == "finished" else run_streams
    heard = (streams.next_to_fall_silent(tx, each.id, silent_before) for each in watched)
    strings = [value for value in run.config.values() if isinstance(value, str)]
    return IndexedRun(
        run=run.run,
        state=run.state,
        health=run.health,
        step=run.step,
        created_at=run.created_at,
        heard_at=run.heard_at,
        imported=run.imported,
        acknowledged=run.acknowledged,
        tags=run.tags,
        # Most runs have the same names, so one copy of each serves them all.
        config={sys.intern(key): value for key, value in run.config.items()},
        means={sys.intern(name): each.mean for name, each in run.latest.items()},
        scores=latest.scores(run.latest),
        text="\n".join([run.run, *run.tags, *strings]).casefold(),
        holds_until=min((at for at in heard if at is not None), default=math.inf),
    )
