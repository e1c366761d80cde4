"""What a table of one trainer's names is, and how a name is looked up in it."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from rlvitals.catalog import EVAL_ROLE, TRAINER_ROLE
from rlvitals.wire import MAX_NAME_LENGTH

EVAL_MARK = f"{EVAL_ROLE}:"


class Converted(NamedTuple):
    """A catalog name whose value follows from the trainer's. None from `convert` is no value."""

    name: str
    convert: Callable[[float], float | None]


def one_minus(name: str) -> Converted:
    """For a share that counts the opposite, such as the tokens kept and not those rejected."""
    return Converted(name, lambda share: 1 - share)


def unless_zero(name: str) -> Converted:
    """For a value that the trainer logs as 0 when it did not measure it."""
    return Converted(name, lambda value: value or None)


class CatalogCopy(NamedTuple):
    """Where one of a trainer's values is also stored. The lowest `rank` is the best source."""

    role: str
    metric: str
    convert: Callable[[float], float | None] | None
    rank: int

    def value_of(self, logged: float) -> float | None:
        """None if there is nothing to store."""
        return self.convert(logged) if self.convert else logged


@dataclass(frozen=True)
class Dialect:
    """One trainer's names.

    Attributes:
        prefix: Goes before each name that has no equivalent in the catalog.
        catalog_names: The trainer's names that are stored as a catalog metric and nothing else.
        signature: A pattern for names that only this trainer uses, by which its files are known.
        eval_prefix: A pattern for the start of an evaluation's names. What it matches is dropped.
        copies: Patterns for whole names, less any leading `train/`, and the catalog name under
            which each is stored as well. A released name never changes, so a new equivalent goes
            here, not in `catalog_names`. A catalog name that starts with `eval:` is in that role.
            If a log has two sources for one metric, the one that is listed first is copied.
        passed_over: The names in one log that are not copied. `among` finds them.
    """

    prefix: str
    catalog_names: Mapping[str, str]
    signature: str
    eval_prefix: str
    copies: Mapping[str, str | Converted] = field(default_factory=dict)
    passed_over: frozenset[str] = frozenset()

    def is_used_in(self, names: Iterable[str]) -> bool:
        return any(re.match(self.signature, snake_case(name)) for name in names)

    def translate(self, name: str) -> tuple[str, str]:
        """The role and the metric name that one of the trainer's names is stored under."""
        name = self._in_usual_case(name)
        role, short = TRAINER_ROLE, re.sub(r"(?i)^train(er)?/(?=.)", "", name)
        if start := re.match(f"(?i)(?:{self.eval_prefix})(?=.)", name):
            role, short = EVAL_ROLE, name[start.end() :]
        if known := self.catalog_names.get(snake_case(short)):
            return role, known
        if not self.prefix:
            return role, short if role == EVAL_ROLE else name
        return role, self.prefix + short.removeprefix(self.prefix)

    def copy_of(self, name: str) -> tuple[str, str] | None:
        """The role and the catalog name that one of the trainer's names is also stored under."""
        copy = self.find_copy(name)
        return (copy.role, copy.metric) if copy else None

    def find_copy(self, name: str) -> CatalogCopy | None:
        """As `copy_of`, with how the value is converted."""
        if name in self.passed_over:
            return None
        short = without_train(self._in_usual_case(name))
        for rank, (pattern, target) in enumerate(self.copies.items()):
            if found := re.fullmatch(pattern, short, re.IGNORECASE):
                template, convert = target if isinstance(target, Converted) else (target, None)
                role = EVAL_ROLE if template.startswith(EVAL_MARK) else TRAINER_ROLE
                metric = found.expand(template.removeprefix(EVAL_MARK))[:MAX_NAME_LENGTH]
                return CatalogCopy(role, metric, convert, rank)
        return None

    def among(self, names: Iterable[str]) -> "Dialect":
        """This table for a log with these names, in which each metric has at most one source.

        A name that is stored as the metric itself comes before any copy. Two names that fit one
        pattern, such as the rewards of two agents, are parts of the metric, so neither is copied.
        """
        names = set(names)
        stored = set(map(self.translate, names))
        sources: defaultdict[tuple[str, str], list[tuple[int, str]]] = defaultdict(list)
        for name in names:
            if copy := self.find_copy(name):
                sources[copy.role, copy.metric].append((copy.rank, name))
        passed_over = set(self.passed_over)
        for target, ranked in sources.items():
            (best_rank, best), *others = sorted(ranked)
            passed_over.update(name for _, name in others)
            if target in stored or (others and others[0][0] == best_rank):
                passed_over.add(best)
        return replace(self, passed_over=frozenset(passed_over))

    def _in_usual_case(self, name: str) -> str:
        # A spreadsheet may change a header's case. But a trainer's names can include a data set's,
        # whose case matters, so they are lowered only if they are all in capitals.
        name = normalise(name)
        return name.lower() if name.isupper() or not self.prefix else name


def normalise(name: str) -> str:
    """In Unicode's composed form (NFC), because macOS may store accents as separate characters."""
    return unicodedata.normalize("NFC", name)


def snake_case(name: str) -> str:
    """`Response Length` as `response_length`."""
    return "_".join(name.lower().split())


def without_train(name: str) -> str:
    """Loggers differ in whether they put `train/` before the same name."""
    return re.sub(r"(?i)^train(er)?/", "", name)
