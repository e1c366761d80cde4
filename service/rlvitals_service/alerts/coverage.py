"""Which of a run's metrics the rules watch, so that silence is not mistaken for health."""

from collections.abc import Iterable, Mapping

import msgspec

from rlvitals.text import plain
from rlvitals_service.alerts.rules import BUILT_IN
from rlvitals_service.alerts.rules.base import Rule, StepRule

_NAMES_LISTED = 40


class Coverage(msgspec.Struct):
    """Each role's metrics, by whether a rule judges their level.

    `nonfinite` checks every metric, but only for NaN and infinity, so it does not count.
    """

    watched: dict[str, list[str]]
    unwatched: dict[str, list[str]]

    def lines(self) -> list[str]:
        """What a command prints under the run's name."""
        return [
            plain(f"  The rules watch, in {role}: {_listing(names)}")
            for role, names in self.watched.items()
        ]

    def problem(self, run: str) -> str | None:
        """If no rule watches anything: the names that the run has, and the cure."""
        if self.watched:
            return None
        names = sorted({name for names in self.unwatched.values() for name in names})
        return plain(
            f"No rule watches any name in {run!r}, so its health can't be judged. "
            f"Its names are: {_listing(names) or 'none'}. "
            "Say what a file's names mean with --map THEIRS=OURS, as in --map mean_score=reward, "
            "or give a rule of your own that `metric`."
        )


def coverage(
    metrics: Mapping[str, Iterable[str]], rules: Mapping[str, Rule] = BUILT_IN
) -> Coverage:
    """Sort each role's metrics. A role is left out of a table in which it has none."""
    found = Coverage({}, {})
    for role, names in metrics.items():
        applying = [r for r in rules.values() if isinstance(r, StepRule) and r.role in (None, role)]
        for name in sorted(names):
            is_watched = any(rule.watches(role, name) for rule in applying)
            (found.watched if is_watched else found.unwatched).setdefault(role, []).append(name)
    return found


def _listing(names: list[str]) -> str:
    more = len(names) - _NAMES_LISTED
    return ", ".join(names[:_NAMES_LISTED]) + (f" and {more:,} more" if more > 0 else "")
