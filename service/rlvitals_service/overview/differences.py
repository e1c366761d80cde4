"""What differs between configs: those of several runs, and those of one run's launches."""

import json
import re
from collections.abc import Mapping, Sequence
from itertools import groupby, pairwise

import msgspec

from rlvitals.configs import CUT_KEY, Scalar
from rlvitals_service.store.configs import RecordedConfig

Config = Mapping[str, Scalar]

# Where a launch writes and what it is called. A model's or a data set's path is not among these.
_INCIDENTAL = re.compile(
    r"""(^|[._])(
        (out|output|outputs|log|logs|logging|save|ckpt|checkpoint|cache|tmp|work|run|tensorboard
            |default_local|default_hdfs|rollout_data|validation_data)[._]?(dir|path|folder|root)
        |(run|exp|experiment|trial|job|project|wandb)_?(name|id)
        |wandb_(project|group)|hub_model_id|fileroot|host|hostname|master_addr|port|pid|timestamp
    )$|^(save|name)$""",
    re.VERBOSE | re.IGNORECASE,
)
_RESUME = re.compile(r"(^|[._])resume", re.IGNORECASE)
_SEED = re.compile(r"(^|[._])(seed|random_state)$", re.IGNORECASE)


class Difference(msgspec.Struct):
    """A setting's value in each config, as text, or null where it is absent.

    An `incidental` one only says where a launch writes or what it is called.
    """

    key: str
    values: list[str | None]
    incidental: bool


class Relaunch(msgspec.Struct):
    """A later launch of a role. Each change has the value before it, and the value in it."""

    role: str
    attempt: int
    began: float
    first_step: int | None
    changes: list[Difference]


def as_text(value: Scalar) -> str:
    """A value as JSON. A string loses its quotes, unless it could then be taken for another."""
    if isinstance(value, str) and value and value == value.strip() and value.isprintable():
        try:
            json.loads(value)
        except (ValueError, RecursionError):
            return value
    return json.dumps(value, ensure_ascii=False)


def between(configs: Sequence[Config]) -> list[Difference]:
    """The settings on which they disagree. Those that all of them have come first."""
    found = [
        Difference(
            key,
            [as_text(each[key]) if key in each else None for each in configs],
            bool(_INCIDENTAL.search(key)),
        )
        for key in {key for each in configs for key in each}
        if len({_identity(each, key) for each in configs}) > 1
    ]
    return sorted(found, key=lambda each: (each.incidental, None in each.values, each.key))


def _identity(config: Config, key: str) -> tuple[bool, bool, Scalar]:
    """1 is the same setting as 1.0, but not as true. An absent one is not null."""
    return key in config, isinstance(config.get(key), bool), config.get(key)


def are_replicates(a: Config, b: Config) -> bool:
    """Whether both configs are known in full, and at most their seeds differ."""
    if not a or not b or CUT_KEY in a:
        return False
    return all(d.incidental or _SEED.search(d.key) for d in between([a, b]))


def was_reconfigured(history: Sequence[RecordedConfig]) -> bool:
    """Whether a relaunch changed a setting, other than where to resume from."""
    changes = (change for relaunch in relaunches(history) for change in relaunch.changes)
    return any(not each.incidental and not _RESUME.search(each.key) for each in changes)


def relaunches(history: Sequence[RecordedConfig]) -> list[Relaunch]:
    """What each launch changed. One that has logged nothing may be a bystander, and is skipped."""
    launches = [each for each in history if each.has_records and each.config]
    return [
        Relaunch(role, new.attempt, new.began, new.first_step, between([old.config, new.config]))
        for role, of_role in groupby(launches, lambda each: each.role)
        for old, new in pairwise(of_role)
    ]
