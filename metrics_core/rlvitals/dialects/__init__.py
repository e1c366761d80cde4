"""Each trainer's metric names, and what they are called here.

Imports and integrations both read these tables, so that a metric has one name live and imported.
To add a trainer, describe its names with a `Dialect` in a module of its own, and list that in
`DIALECTS`. Map a name only after reading its formula in the trainer's source.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from rlvitals import catalog
from rlvitals.dialects.areal import AREAL
from rlvitals.dialects.dialect import CatalogCopy, Converted, Dialect, normalise
from rlvitals.dialects.nemo_rl import NEMO_RL
from rlvitals.dialects.openrlhf import OPENRLHF
from rlvitals.dialects.plain import PLAIN
from rlvitals.dialects.prime_rl import PRIME_RL
from rlvitals.dialects.roll import ROLL
from rlvitals.dialects.scripts import SCRIPTS
from rlvitals.dialects.skyrl import SKYRL
from rlvitals.dialects.slime import SLIME
from rlvitals.dialects.swift import SWIFT
from rlvitals.dialects.tinker import TINKER
from rlvitals.dialects.trl import TRL, TRL_REWRITTEN
from rlvitals.dialects.unsloth import UNSLOTH
from rlvitals.dialects.verl import VERL, VERL_REWRITTEN
from rlvitals.wire import MAX_NAME_LENGTH

__all__ = [
    "AREAL",
    "DIALECTS",
    "PLAIN",
    "SLIME",
    "SWIFT",
    "TRL",
    "UNSLOTH",
    "VERL",
    "CatalogCopy",
    "Dialect",
    "component_name",
    "normalise",
    "recognise",
]

# Where two tables have a source for one metric, that of the earlier table is copied.
DIALECTS = (
    *(VERL, TRL, SLIME, AREAL, TINKER, PRIME_RL, SWIFT, UNSLOTH, NEMO_RL, SKYRL, OPENRLHF, ROLL),
    *(VERL_REWRITTEN, TRL_REWRITTEN, SCRIPTS),
)


def recognise(
    names: Iterable[str],
    known: Dialect | None = None,
    users_copies: Mapping[str, str | Converted] | None = None,
) -> Dialect:
    """The dialect of a log with these names. `known` is what its format already says.

    Only verl's and TRL's signatures decide what names are stored under, so that a new table never
    renames a series. Every table whose signature is among the names adds its copies, because
    trainers build on each other. The user's copies come before them all.
    """
    names = set(names)
    naming = known or next((each for each in (VERL, TRL) if each.is_used_in(names)), PLAIN)
    copies = dict(users_copies or {})
    for table in (naming, *(each for each in DIALECTS if each.is_used_in(names))):
        for pattern, target in table.copies.items():
            copies.setdefault(pattern, target)
    return replace(naming, copies=copies).among(names)


def component_name(component: object) -> str:
    """The metric for one part of the reward. A long name is cut to what a push allows."""
    return normalise(f"{catalog.COMPONENT_PREFIX}{component}")[:MAX_NAME_LENGTH]
