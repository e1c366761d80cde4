"""Dividing a role's rollouts into blocks to diagnose, and which causes to believe. No I/O.

A launch's first steps are one growing block, whose findings count at once. A long run is diagnosed
so often that any test would fail by chance in the end. So later blocks share no response, and a
cause counts only once several of them in a row have found it.
"""

from collections.abc import Iterable

import msgspec

AMBIGUOUS_CAUSES = ("weights", "prompt")
"""One batch can't tell these apart, and either may be a model's normal state."""

LAUNCH_STEPS = 3
CONFIRMING_BLOCKS = 3
CALM_BLOCKS = 4

_RESPONSES, _TOKENS = 16, 1000  # A block with this many need not wait for its third step.
_MOST_STEPS = 8  # A block that is inconclusive even now is given up.


class Block(msgspec.Struct):
    """The samples from the position `start` on. Its counts are of those chosen at random."""

    start: int = 0
    steps: list[int] = []
    responses: int = 0
    tokens: int = 0
    diagnosed_responses: int = 0


class Streak(msgspec.Struct):
    """The latest blocks in a row that found a cause."""

    first_step: int
    blocks: int = 0


class DiagnosisHistory(msgspec.Struct):
    """What is remembered of the rollouts of one role's launch. It is stored by field name.

    Attributes:
        restarts: How many processes of one rank came before this launch's, within the attempt.
        newest_sender: The highest number among the senders of its samples.
        is_launching: `block` holds the launch's first steps.
        streaks: By `kind_of` each cause.
        calm_blocks: How many in a row have found nothing to report.
        was_healthy: Some block has found nothing at all.
        launch_k3: The k3 of the launch's first block.
        from_launch: The kinds of cause that every block since the first has found.
        alerted_cause: The cause that the launch's alert names, unless that has recovered.
    """

    attempt: int
    restarts: int = 0
    newest_sender: int = -1
    is_launching: bool = True
    block: Block = msgspec.field(default_factory=Block)
    streaks: dict[str, Streak] = {}
    calm_blocks: int = 0
    was_healthy: bool = False
    launch_k3: float | None = None
    from_launch: list[str] = []
    alerted_cause: str | None = None

    def add(self, position: int, step: int, responses: int, tokens: int) -> bool:
        """Take in a sample. Return whether it is time to diagnose `block`."""
        is_new_step = step not in self.block.steps
        # A launch's block goes on growing while nothing has been conclusive.
        most_steps = (
            LAUNCH_STEPS if self.is_launching and self.launch_k3 is not None else _MOST_STEPS
        )
        if is_new_step and len(self.block.steps) >= most_steps:
            self.block, self.is_launching = Block(), False
        block = self.block
        block.start = block.start or position
        block.steps += [step] * is_new_step
        block.responses += responses
        block.tokens += tokens
        is_due = block.responses - block.diagnosed_responses >= _RESPONSES
        is_overdue = is_new_step and len(block.steps) >= LAUNCH_STEPS
        if self.is_launching:
            is_due |= is_overdue and block.responses - responses < 2 * _RESPONSES  # Small steps.
        else:
            is_due = is_overdue or (is_due and block.tokens >= _TOKENS)
        if is_due:
            block.diagnosed_responses = block.responses
        return is_due

    def conclude(self, causes: Iterable[str], is_healthy: bool, k3: float) -> None:
        """Take in a conclusive diagnosis of `block`. `causes` are those that are to be reported."""
        kinds = sorted({kind_of(cause) for cause in causes})
        first_step = min(self.block.steps)
        self.streaks = {kind: self.streaks.get(kind, Streak(first_step)) for kind in kinds}
        if self.is_launching:
            self.launch_k3, self.from_launch, self.was_healthy = k3, kinds, is_healthy
            for streak in self.streaks.values():
                streak.blocks = CONFIRMING_BLOCKS
            return
        for streak in self.streaks.values():
            streak.blocks += 1
        self.from_launch = [kind for kind in self.from_launch if kind in kinds]
        self.calm_blocks = 0 if kinds else self.calm_blocks + 1
        self.was_healthy |= is_healthy
        self.block = Block()

    def is_confirmed(self, cause: str) -> bool:
        streak = self.streaks.get(kind_of(cause))
        return streak is not None and streak.blocks >= CONFIRMING_BLOCKS


def kind_of(cause: str | None) -> str:
    """The same for causes that a diagnosis may give in place of each other."""
    return AMBIGUOUS_CAUSES[0] if cause in AMBIGUOUS_CAUSES else cause or ""
