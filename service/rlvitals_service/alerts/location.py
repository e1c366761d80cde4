"""Where a change is, and the sentence that says so."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rlvitals.catalog import LENGTH_LABEL
from rlvitals_service.alerts import phrases
from rlvitals_service.alerts.evidence import RANK_LABEL

_LISTED_ITEMS = 12


def is_version(label: str) -> bool:
    """Whether a label, such as `version` or `policy_version`, is the sampler's policy version."""
    return "version" in label.lower()


class Suspects(NamedTuple):
    """The values of one label that stand out, most first, and their `share` of the change."""

    label: str
    values: list[str]
    share: float
    z_score: float

    @property
    def is_singular(self) -> bool:
        return len(self.values) == 1 and self.label != LENGTH_LABEL

    @property
    def subject(self) -> str:
        """All of them, such as `ranks 8 to 23`. Only a very long list ends with a count."""
        if self.label == RANK_LABEL:
            noun, items = "rank", phrases.spans(map(int, self.values))
        else:
            # Shorter first, which puts numbers in their order.
            noun, items = "the slice", sorted(self.values, key=lambda value: (len(value), value))
            if self.label == LENGTH_LABEL:
                return f"responses of {phrases.joined(items)} tokens"
            items = [f"{self.label}={value}" for value in items]
        if len(items) > _LISTED_ITEMS:
            items = [*items[:_LISTED_ITEMS], f"others, {len(self.values):,} in all,"]
        return f"{noun}{'' if self.is_singular else 's'} {phrases.joined(items)}"


class FewTokens(NamedTuple):
    """A handful of tokens hold most of a step's change.

    Attributes:
        among: The step's tokens.
        highest_share: Of the change, that the highest token holds.
        rest_is_steady: The other tokens are known to be at their usual level.
    """

    among: int
    highest_share: float
    rest_is_steady: bool

    def sentence(self, noun: str) -> str:
        if self.highest_share > 0.5:
            return f"One token of {self.among:,} accounts for {self.highest_share:.0%} of {noun}."
        return f"A few tokens of {self.among:,} account for most of {noun}."


@dataclass(frozen=True)
class Location:
    """Where the evidence puts a change: in suspects or a few tokens, everywhere, or it can't tell.

    Attributes:
        suspects: For each label that has any, the likeliest label first.
        across: If it is everywhere, the parts that were compared, such as `8 ranks`.
        doubt: If it can't tell, the reason and the way to find out.
        noun: What was located, if it is not the alert's own change.
        criterion: The rejection criterion behind most of the change.
        among_criteria: Whether that was one of several in use.
        k3_ratio: The likeliest suspects' k3 over the other parts'.
    """

    suspects: Sequence[Suspects] = ()
    across: Sequence[str] = ()
    doubt: str | None = None
    few_tokens: FewTokens | None = None
    noun: str | None = None
    criterion: str | None = None
    among_criteria: bool = False
    k3_ratio: float | None = None

    @property
    def likeliest(self) -> Suspects | None:
        return self.suspects[0] if self.suspects else None

    def as_labels(self) -> list[dict[str, str]]:
        """In the form of `Alert.suspects`: all that `sentence` names, and nothing else."""
        found = [{each.label: value} for each in self.suspects for value in each.values]
        if self.criterion and self.among_criteria:
            found.append({"criterion": self.criterion})
        return found

    def sentence(self, noun: str) -> str:
        """`noun` names the change: "the rise", "the fall" or "it"."""
        noun = self.noun or noun
        through = f", through {self.criterion}" if self.criterion else ""
        if self.suspects:
            return self._name_suspects(f"{noun}{through}")
        if self.few_tokens:
            return self.few_tokens.sentence(noun)
        if self.across:
            parts = phrases.joined(self.across)
            return f"{_capitalised(noun)} is everywhere, across {parts}{through}."
        sentences = [f"It comes through {self.criterion}."] if self.criterion else []
        if self.doubt:
            sentences.append(f"Can't tell where {noun} is: {self.doubt}")
        return " ".join(sentences)

    def _name_suspects(self, change: str) -> str:
        first, *others = self.suspects
        verb, its = ("accounts", "its") if first.is_singular else ("account", "their")
        text = f"{_capitalised(first.subject)} {verb} for {first.share:.0%} of {change}"
        if self.k3_ratio and self.k3_ratio >= 2:
            text += f", and {its} k3 is {phrases.multiple(self.k3_ratio)} times the others'"
        if others:
            text += f". It also shows in {', and in '.join(each.subject for each in others)}"
        return f"{text}."


def _capitalised(text: str) -> str:
    """Unlike `str.capitalize`, this leaves the case of a user's label alone."""
    return text[:1].upper() + text[1:]
