"""Which rows a run's log gives, and which W&B run gets each.

The outcome depends on the log alone, so that a replay after a crash reaches the same W&B runs.
"""

import msgspec

from rlvitals_service.steps import State
from rlvitals_service.store.log import Change, Kind


class Row(msgspec.Struct):
    """One step of one role.

    Attributes:
        time: When it was measured.
        closed_at: When it first closed.
        generation: The number of the W&B run that it goes to, once it is ready.
    """

    role: str
    step: int
    means: dict[str, float]
    partial: bool
    time: float
    closed_at: float
    generation: int = 0


class Plan(msgspec.Struct):
    """How far one run's export has come. It is stored, so new fields need defaults.

    Attributes:
        position: The last entry of the log that was taken.
        ready: Rows to write, oldest first.
        waiting: Partial rows that may still be completed, oldest first, by role and step.
        generation: The number of the current W&B run.
        highest: Each role's highest step in the current W&B run.
        relaunched: The roles that have rolled back, from the rollback that began that run on.
        relaunched_at: When the first step after that rollback was measured.
    """

    position: int = 0
    ready: list[Row] = []
    waiting: dict[tuple[str, int], Row] = {}
    generation: int = 0
    highest: dict[str, int] = {}
    relaunched: set[str] = set()
    relaunched_at: float | None = None

    def take(self, change: Change, patience: float) -> None:
        """Follow the run's next entry. A partial step waits for `patience` seconds."""
        self.release(closed_by=change.at - patience)
        key = (change.role, change.step)
        if change.kind is Kind.ROLLBACK:
            self._roll_back(change.role, change.step)
        elif change.kind is Kind.REPLACED:
            self.waiting.pop(key, None)
        elif change.kind is Kind.CLOSED:
            if self.relaunched_at is None and change.role in self.relaunched:
                self.relaunched_at = change.time
            self._offer(_row(change, change.at))
        elif change.kind is Kind.AMENDED and key in self.waiting:
            self._offer(_row(change, self.waiting[key].closed_at))
        self.position = change.id

    def release(self, closed_by: float) -> None:
        """Stop waiting for the partial steps that had closed by then."""
        while (row := next(iter(self.waiting.values()), None)) and row.closed_at <= closed_by:
            self._make_ready(row)

    def _offer(self, row: Row) -> None:
        if row.partial:
            self.waiting[row.role, row.step] = row
        else:
            self._make_ready(row)

    def _make_ready(self, row: Row) -> None:
        self.waiting.pop((row.role, row.step), None)
        if not row.means:
            return
        if self._predates_relaunch(row):
            row.generation = self.generation - 1
        else:
            row.generation = self.generation
            self.highest[row.role] = max(row.step, self.highest.get(row.role, 0))
        self.ready.append(row)

    def _predates_relaunch(self, row: Row) -> bool:
        """Whether this is a late row of the last launch, such as one from another role's spool.

        In the current W&B run, that role's own rollback would undo it and start yet another.
        """
        if not self.generation or row.role in self.relaunched:
            return False
        return self.relaunched_at is None or row.time < self.relaunched_at

    def _roll_back(self, role: str, first: int) -> None:
        self.waiting = {k: v for k, v in self.waiting.items() if k[0] != role or k[1] < first}
        if self.highest.get(role, -1) >= first:
            self.generation += 1
            self.highest, self.relaunched, self.relaunched_at = {}, set(), None
        self.relaunched.add(role)


def _row(change: Change, closed_at: float) -> Row:
    means = {name: s.mean for name, s in change.summaries().items() if s.mean is not None}
    partial = change.state is not State.COMPLETE
    return Row(change.role, change.step, means, partial, change.time, closed_at)
