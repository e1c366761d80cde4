"""The user's own names, as `--map THEIRS=OURS` gives them."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from rlvitals import catalog, dialects, wire
from rlvitals.dialects.dialect import EVAL_MARK, Converted, one_minus, without_train
from rlvitals.errors import SetupError
from rlvitals_service.config_section import suggest

_ONE_MINUS = "1-"


@dataclass(frozen=True)
class NameMap:
    """Names in a file, and the catalog name under which each is stored as well.

    As in the built-in tables, case and a leading `train/` make no difference.
    """

    targets: dict[str, str] = field(default_factory=dict)

    @classmethod
    def parse(cls, pairs: Iterable[str] | None) -> "NameMap":
        targets: dict[str, str] = {}
        for pair in pairs or ():
            theirs, _, ours = (dialects.normalise(part.strip()) for part in pair.rpartition("="))
            if not theirs or not ours:
                raise SetupError(
                    f"--map {pair!r} must read THEIRS=OURS, as in --map mean_score=reward."
                )
            metric = ours.removeprefix(_ONE_MINUS).removeprefix(EVAL_MARK)
            if not _is_built_in(metric):
                raise SetupError(
                    f"--map {pair!r}: there is no built-in metric {metric!r}. "
                    f"{suggest(metric, list(catalog.METRICS))}"
                )
            for other, target in targets.items():
                same_target = target.removeprefix(_ONE_MINUS) == ours.removeprefix(_ONE_MINUS)
                if _key(other) == _key(theirs) or same_target:
                    raise SetupError(f"--map {pair!r} clashes with '{other}={target}'. Drop one.")
            targets[theirs] = ours
        return cls(targets)

    def recognise(
        self, names: Collection[str], known: dialects.Dialect | None = None
    ) -> dialects.Dialect:
        """The dialect of one run's names, in which the user's come before the built-in copies."""
        copies = {re.escape(_key(name)): _target(ours) for name, ours in self.targets.items()}
        dialect = dialects.recognise(names, known, copies)
        mapped = {_key(name): ours for name, ours in self.targets.items()}
        for name in sorted(names):
            ours = mapped.get(_key(name))
            if ours and not dialect.copy_of(name) and dialect.translate(name)[1] != ours:
                raise SetupError(
                    f"--map: {name!r} can't be mapped, because another name in the file already "
                    "gives that metric. Map it to another, such as reward/NAME, or leave it out."
                )
        return dialect

    def check_found(self, names: Collection[str]) -> None:
        """Refuse a name that is not among a file's, which is probably mistyped."""
        found = set(map(_key, names))
        for name in self.targets:
            if not names:
                raise SetupError("--map: this file is an export, whose names can't be mapped.")
            if _key(name) not in found:
                raise SetupError(
                    f"--map: the file has no numbers named {name!r}. {suggest(name, sorted(names))}"
                )


NO_NAME_MAP = NameMap()


def _is_built_in(metric: str) -> bool:
    fits = len(metric) <= wire.MAX_NAME_LENGTH and not metric.endswith("/")
    return fits and catalog.describe(metric) is not None


def _key(name: str) -> str:
    return without_train(dialects.normalise(name)).lower()


def _target(ours: str) -> str | Converted:
    template = ours.removeprefix(_ONE_MINUS).replace("\\", r"\\")
    return one_minus(template) if ours.startswith(_ONE_MINUS) else template
