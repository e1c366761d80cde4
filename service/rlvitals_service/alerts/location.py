"""Where a change is, and the sentence that says so."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rlvitals.catalog import LENGTH_LABEL
from rlvitals_service.alerts import phrases
from rlvitals_service.alerts.evidence import RANK_LABEL

_LISTED_VALUES = 8


class Suspects(NamedTuple):
    """The values of one label that stand out, most first, and their `share` of the change."""

    label: str
    values: list[str]
    share: float
    z_score: float

    @property
    def subject(self) -> str:
        if self.label == RANK_LABEL:
            return phrases.listing("Rank", sorted(self.values, key=int))
        if self.label == LENGTH_LABEL:
            return f"Responses of {' or '.join(self.values)} tokens"
        return phrases.listing("The slice", [f"{self.label}={value}" for value in self.values])


@dataclass(frozen=True)
class Location:
    """Where the evidence puts a change.

    Attributes:
        suspects: For each label that has any, the likeliest label first.
        compared: Whether there were parts to compare at all.
        noun: What was located, if it is not the alert's own change.
        criterion: The rejection criterion behind most of the change.
        among_criteria: Whether that was one of several in use.
        k3_ratio: The likeliest suspects' k3 over the other parts'.
    """

    suspects: Sequence[Suspects] = ()
    compared: bool = False
    noun: str | None = None
    criterion: str | None = None
    among_criteria: bool = False
    k3_ratio: float | None = None

    @property
    def likeliest(self) -> Suspects | None:
        return self.suspects[0] if self.suspects else None

    def as_labels(self) -> list[dict[str, str]]:
        """In the form of `Alert.suspects`."""
        found = [{s.label: value} for s in self.suspects for value in s.values[:_LISTED_VALUES]]
        if self.criterion and self.among_criteria:
            found.append({"criterion": self.criterion})
        return found

    def sentence(self, noun: str) -> str:
        """`noun` names the change: "the rise", "the fall" or "it". Empty if nothing is known."""
        noun = self.noun or noun
        through = f", through {self.criterion}" if self.criterion else ""
        if (first := self.likeliest) is None:
            if self.compared:
                return f"{noun.capitalize()} is everywhere{through}: no rank or slice stands out."
            return f"{noun.capitalize()} comes through {self.criterion}." if self.criterion else ""
        singular = len(first.values) == 1 and first.label != LENGTH_LABEL
        verb, its = ("accounts", "its") if singular else ("account", "their")
        text = f"{first.subject} {verb} for {first.share:.0%} of {noun}{through}"
        if self.k3_ratio and self.k3_ratio >= 2:
            text += f", and {its} k3 is {phrases.multiple(self.k3_ratio)} times the others'"
        return f"{text}."
