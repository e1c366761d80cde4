"""The checks that a push can pass or fail by itself, and the form in which the store takes it.

All of this happens before the push's transaction begins, so that it holds no lock.
"""

import json
from contextlib import suppress
from functools import lru_cache
from typing import Any

import msgspec

from rlvitals import configs, wire
from rlvitals.readings import Readings
from rlvitals_service.intake import codec, excess, limits

_OVERHEAD_BYTES = 256  # Roughly what the objects around a record, or around a push, take in memory.


class CheckedPush(msgspec.Struct):
    """A valid push, with what the store needs to know about it.

    Attributes:
        push: The push as it was sent, except that its records' `stats` have moved to `readings`.
        readings: The values of each record.
        encoded: The same values, as the database stores them.
        metrics: The names of all its metrics.
        labels: The names of its slice labels.
        main_metrics: The metrics that a limit must not cost it. See `excess`.
        config: Its config and tags, if it has any. `config_warnings` say what was cut from them.
    """

    push: wire.Push
    readings: list[Readings]
    encoded: list[bytes]
    metrics: set[str]
    labels: set[str]
    main_metrics: frozenset[str] = excess.BUILT_IN_METRICS
    config: configs.FlatConfig | None = None
    config_warnings: list[str] = []

    @property
    def size(self) -> int:
        """Roughly how many bytes it adds to a queue or a commit."""
        objects = 1 + len(self.encoded) + (len(self.config.config) if self.config else 0)
        return sum(map(len, self.encoded)) + _OVERHEAD_BYTES * objects


def check_push(push: wire.Push) -> CheckedPush:
    """Check and encode a push, or raise `wire.PushError`. This empties its records' `stats`."""
    if push.rank >= push.world_size:
        raise wire.PushError(
            "rank",
            f"{push.rank} is not below `world_size` ({push.world_size}). "
            "Number ranks from 0, and send the number of ranks as `world_size`.",
        )
    if push.started is None and any(each.seq is not None for each in push.checkpoints):
        raise _seq_without_started()
    values = sum(len(record.stats) * (1 + len(record.slice)) for record in push.records)
    if values > limits.MAX_VALUES:
        limit = f"{limits.MAX_VALUES:,} values in a push, counted again for each slice label"
        raise limits.exceeded("records", limit, "Send fewer records in each push.")
    readings = [_take_readings(push, index) for index in range(len(push.records))]
    metrics = {name for each in readings for name in each.stats}
    encoded = [codec.encode(each) for each in readings]
    labels = {label for each in readings for stat in each.stats.values() for label in stat.by or ()}
    checked = CheckedPush(push, readings, encoded, metrics, labels)
    if push.config is not None or push.tags is not None:
        checked.config, checked.config_warnings = _flatten(push.config, push.tags)
        push.config, push.tags = checked.config.config or None, checked.config.tags or None
    return checked


def _flatten(config: Any, tags: Any) -> tuple[configs.FlatConfig, list[str]]:
    """`configs.flatten`, cached by the JSON text of its arguments.

    Flattening takes milliseconds, and a program may send one config from every rank at every step.
    """
    with suppress(RecursionError):
        if len(text := json.dumps([config, tags])) <= configs.MAX_BYTES:
            return _flatten_json(text)
    return configs.flatten(config, tags)


@lru_cache(maxsize=8)
def _flatten_json(text: str) -> tuple[configs.FlatConfig, list[str]]:
    """Pushes share the result, so nothing may change it."""
    return configs.flatten(*json.loads(text))


def _seq_without_started() -> wire.PushError:
    return wire.PushError(
        "started", "`seq` requires `started`. Send the Unix time when this process began reporting."
    )


def _take_readings(push: wire.Push, index: int) -> Readings:
    record = push.records[index]
    if record.seq is not None and push.started is None:
        raise _seq_without_started()
    try:
        readings = wire.to_readings(record, push.rank)
    except wire.PushError as error:
        raise wire.PushError(f"records[{index}].{error.field}", error.problem) from None
    record.stats = {}  # The readings hold them now, and this is half of a waiting push's memory.
    return readings
