"""Which rows a run's log gives, and which W&B run gets each.

W&B's history can't be rewritten. So a partial step waits to be completed before it is written, and
a rollback of steps that were written starts a new W&B run, the next "generation".

The outcome depends on the log alone, so that a replay after a crash reaches the same W&B runs.
"""

import msgspec

from rlvitals_service.steps import State
from rlvitals_service.store.log import Change, Kind


class HistoryRow(msgspec.Struct):
    """One step of one role, as a row of W&B's history. It is stored inside `ExportProgress`.

    Attributes:
        means: The pooled mean of each metric.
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


class ExportProgress(msgspec.Struct):
    """How far one run's export has come. It is stored by name, so new fields need defaults.

    Attributes:
        position: The last entry of the log that was applied.
        ready: Rows to write, oldest first.
        waiting: Partial rows that may still be completed, oldest first, by role and step.
        generation: The number of the current W&B run.
        highest_step: Each role's highest step in the current W&B run.
        relaunched_roles: The role whose rollback began that W&B run, and those that followed it.
        relaunched_at: When the first step after that rollback was measured.
        awaits_ending: The W&B run was last finished while the training run was still running.
    """

    position: int = 0
    ready: list[HistoryRow] = []
    waiting: dict[tuple[str, int], HistoryRow] = {}
    generation: int = 0
    highest_step: dict[str, int] = msgspec.field(default={}, name="highest")
    relaunched_roles: set[str] = msgspec.field(default=set(), name="relaunched")
    relaunched_at: float | None = None
    awaits_ending: bool = False

    def apply(self, change: Change, max_wait: float) -> None:
        """Apply the run's next log entry. A partial step waits for at most `max_wait` seconds."""
        self.stop_waiting(closed_by=change.at - max_wait)
        key = (change.role, change.step)
        if change.kind is Kind.ROLLBACK:
            self._roll_back(change.role, change.step)
        elif change.kind is Kind.REPLACED:
            self.waiting.pop(key, None)
        elif change.kind is Kind.CLOSED:
            if self.relaunched_at is None and change.role in self.relaunched_roles:
                self.relaunched_at = change.time
            self._add(_row(change, change.at))
        elif change.kind is Kind.AMENDED and key in self.waiting:
            self._add(_row(change, self.waiting[key].closed_at))
        self.position = change.id

    def stop_waiting(self, closed_by: float) -> None:
        """Stop waiting for the partial steps that had closed by then."""
        while (row := next(iter(self.waiting.values()), None)) and row.closed_at <= closed_by:
            self._make_ready(row)

    def _add(self, row: HistoryRow) -> None:
        if row.partial:
            self.waiting[row.role, row.step] = row
        else:
            self._make_ready(row)

    def _make_ready(self, row: HistoryRow) -> None:
        self.waiting.pop((row.role, row.step), None)
        if not row.means:
            return
        if self._predates_relaunch(row):
            row.generation = self.generation - 1
        else:
            row.generation = self.generation
            self.highest_step[row.role] = max(row.step, self.highest_step.get(row.role, 0))
        self.ready.append(row)

    def _predates_relaunch(self, row: HistoryRow) -> bool:
        """Whether this is a late row of the last launch, such as one from another role's spool.

        Such a row belongs in the previous W&B run. In the current one, its role's own rollback
        would undo it, and so start yet another W&B run.
        """
        if not self.generation or row.role in self.relaunched_roles:
            return False
        return self.relaunched_at is None or row.time < self.relaunched_at

    def _roll_back(self, role: str, first: int) -> None:
        """Undo a role's steps from `first` on. If one was written, start a new W&B run."""
        self.waiting = {k: v for k, v in self.waiting.items() if k[0] != role or k[1] < first}
        if self.highest_step.get(role, -1) >= first:
            self.generation += 1
            self.highest_step, self.relaunched_roles, self.relaunched_at = {}, set(), None
        self.relaunched_roles.add(role)


def _row(change: Change, closed_at: float) -> HistoryRow:
    means = {name: each.mean for name, each in change.summaries().items() if each.mean is not None}
    partial = change.state is not State.COMPLETE
    return HistoryRow(change.role, change.step, means, partial, change.time, closed_at)
