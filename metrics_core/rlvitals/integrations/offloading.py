"""Reporting from a process that unmaps its GPU memory between steps."""

import copy
import os
from collections.abc import Mapping
from typing import Any

from rlvitals.reporting.reporter import Reporter
from rlvitals.reporting.values import snapshot, to_python
from rlvitals.rollouts import Rollouts
from rlvitals.stats import HostMeasurement, Stats, nbytes, read


def make_reporter(
    run: str, url: str | None, rank: int, world_size: int, decode: Any = None, config: Any = None
) -> Reporter:
    """Make a reporter that is safe whether or not this process offloads."""
    # slime and AReaL both set this variable when they offload with torch_memory_saver.
    kind = OffloadingReporter if os.environ.get("TMS_INIT_ENABLE") == "1" else Reporter
    return kind(run, url, rank=rank, world_size=world_size, decode=decode, config=config)


class OffloadingReporter(Reporter):
    """Holds logs until `end_step`, `flush` or `close`, and reads their tensors on that thread.

    The background thread might read them after they are unmapped, which would end the training. At
    the end of a step, the trainer has just waited for the device itself.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._held: list[tuple[int, Any, Mapping[str, Any] | None]] = []

    def log(
        self,
        step: int,
        stats: Stats | Rollouts | Mapping[str, Any],
        slice: Mapping[str, Any] | None = None,
    ) -> None:
        held = stats if isinstance(stats, Stats | Rollouts) else snapshot(stats)
        self._held.append((step, held, slice))

    def end_step(self, step: int) -> None:
        self._send_held()
        super().end_step(step)

    def flush(self, timeout: float | None = 10.0) -> bool:
        self._send_held()
        return super().flush(timeout)

    def close(self) -> None:
        self._send_held()
        super().close()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._send_held()
        super().__exit__(kind, error, traceback)

    def _send_held(self) -> None:
        held, self._held = self._held, []
        for step, stats, labels in held:
            try:
                super().log(step, self._on_host(stats), labels)
            except Exception as error:
                # Losing rollouts makes no step partial.
                tell = self._warnings.warn if isinstance(stats, Rollouts) else self._warnings.lose
                tell("held log", f"dropped a log that can't be read: {error!r}")

    def _on_host(
        self, stats: Stats | Rollouts | dict[str, Any]
    ) -> Stats | Rollouts | dict[str, Any]:
        """Read from the device. An unreadable value of a dict costs only itself."""
        if isinstance(stats, Rollouts):
            return copy.deepcopy(stats)  # A copy's arrays are on the host.
        if isinstance(stats, Stats):
            return Stats(HostMeasurement(read(stats), nbytes(stats)))
        values = {}
        for name, value in stats.items():
            try:
                values[name] = to_python(value)
            except Exception as error:
                self._warnings.lose("held value", f"dropped {name!r}: {error}", str(name))
        return values
