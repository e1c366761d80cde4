"""Reporting from a process that unmaps its GPU memory between steps."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from rlvitals.readings import Readings
from rlvitals.reporting.reporter import Reporter
from rlvitals.reporting.values import plain, snapshot
from rlvitals.stats import Stats, nbytes, read
from rlvitals.tensors.engine.labels import Labels


def make_reporter(run: str, url: str | None, rank: int, world_size: int) -> Reporter:
    """slime and AReaL both set this variable when they offload with torch_memory_saver."""
    kind = _Offloading if os.environ.get("TMS_INIT_ENABLE") == "1" else Reporter
    return kind(run, url, rank=rank, world_size=world_size)


class _Offloading(Reporter):
    """Reads a step's tensors in `end_step`, when the trainer has just waited for the device itself.

    The background thread might read them after they are unmapped, which would end the training.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._held: list[tuple[int, Any, Mapping[str, Any] | None]] = []

    def log(
        self, step: int, stats: Stats | Mapping[str, Any], slice: Mapping[str, Any] | None = None
    ) -> None:
        self._held.append((step, stats if isinstance(stats, Stats) else snapshot(stats), slice))

    def end_step(self, step: int) -> None:
        held, self._held = self._held, []
        try:
            for at, stats, labels in held:
                if isinstance(stats, Stats):
                    super().log(at, Stats(_OnHost(read(stats), nbytes(stats))), labels)
                else:
                    super().log(at, plain(stats), labels)
        finally:
            super().end_step(step)


class _OnHost(NamedTuple):
    readings: Readings
    nbytes: int
    sequences: None = None

    def read(self, labels: Labels | None = None) -> Readings:
        return self.readings
