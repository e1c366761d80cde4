"""Every call to the wandb SDK, which is imported only when there is something to write."""

import hashlib
import importlib.util
import os
import re
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlvitals_service.errors import SetupError
from rlvitals_service.exporters.wandb.progress import HistoryRow
from rlvitals_service.notify.receiver import WandbAlert

# A metric's key is `role/name`. These have no slash, so they can't collide with one.
STEP_KEY = "step"
PARTIAL_KEY = "partial"

_MAX_NAME_LENGTH = 128
_SETTINGS: dict[str, Any] = {
    "init_timeout": 30.0,
    "finish_timeout": 15.0,
    "finish_timeout_raises": True,
    "silent": True,
    # The sidecar's machine, code and output say nothing about the training run.
    "console": "off",
    "disable_git": True,
    "save_code": False,
    "x_disable_machine_info": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}


class WandbClient:
    """Opens W&B runs in one project. The SDK's own process lives only while one is open.

    Attributes:
        needs_restart: The SDK's process has died, so every open W&B run should be finished.
    """

    def __init__(self, project: str, data_dir: Path) -> None:
        if importlib.util.find_spec("wandb") is None:
            raise SetupError("--wandb-project needs rlvitals installed with its `wandb` extra.")
        if not 0 < len(project) <= _MAX_NAME_LENGTH or re.search(r"[/\\#?%:]", project):
            raise SetupError(
                f"--wandb-project must have 1 to {_MAX_NAME_LENGTH} characters, and none of "
                "/ \\ # ? % :. To choose a team, set WANDB_ENTITY."
            )
        self._project = project
        self._data_dir = data_dir.absolute()
        self._lock = threading.Lock()
        self._open_runs = 0
        self.needs_restart = False

    def open(self, run: str, created_at: float, generation: int) -> "WandbSession":
        """Start or resume a run's W&B run. `created_at` tells runs with one name apart."""
        group = run if len(run) <= _MAX_NAME_LENGTH - 16 else f"{run[:96]}-{_digest(run)}"
        with self._lock:
            self._open_runs += 1
        try:
            wandb = self._start()
            opened = wandb.init(
                project=self._project,
                id=f"{_digest(f'{created_at!r} {run}')}-{generation}",
                group=group,
                name=f"{group} ({generation + 1})" if generation else group,
                job_type="rlvitals",
                dir=self._data_dir,  # The SDK adds /wandb.
                resume="allow",
                reinit="create_new",
                settings=wandb.Settings(**_SETTINGS),
            )
            if opened.disabled:
                raise SetupError("The wandb SDK is disabled. Set WANDB_MODE to online or offline.")
            opened.define_metric("*", step_metric=STEP_KEY)
        except BaseException:
            self.release()
            raise
        return WandbSession(self, opened, generation)

    def alert(self, alert: WandbAlert) -> None:
        """Raise an alert about a run that is not in the store, in a W&B run of its own."""
        session = self.open(alert.run, created_at=0.0, generation=0)
        try:
            session.alert(alert)
        finally:
            session.finish()

    def release(self) -> None:
        """Count one W&B run as closed, and stop the SDK's process if it was the last.

        The next `open` starts a new process, which is also how a dead one is replaced.
        """
        with self._lock, suppress(Exception, SystemExit):  # `teardown` exits if the process died.
            self._open_runs -= 1
            if not self._open_runs:
                import wandb

                self.needs_restart = False
                wandb.teardown()

    def _start(self) -> Any:
        """Import the SDK, start its process if need be, and return the module."""
        with self._lock:
            folder = self._data_dir / "wandb"
            folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
            os.environ.setdefault("WANDB_CACHE_DIR", str(folder / "cache"))
            import wandb

            wandb.setup()
            return wandb


class WandbSession:
    """A W&B run, from `init` to `finish`."""

    def __init__(self, client: WandbClient, run: Any, generation: int) -> None:
        self.generation = generation
        self.opened_at = time.monotonic()
        self.rows_written = 0
        self._client = client
        self._run = run

    def write(self, row: HistoryRow) -> None:
        """Queue a row in the SDK. It is safe only once `finish` has returned."""
        means = {f"{row.role}/{name}": mean for name, mean in row.means.items()}
        fixed_keys = {STEP_KEY: row.step, PARTIAL_KEY: int(row.partial), "_timestamp": row.time}
        try:
            self._run.log(means | fixed_keys)
        except OSError:  # `log` talks only to the SDK's process, which every open run shares.
            self._client.needs_restart = True
            raise
        self.rows_written += 1

    def alert(self, alert: WandbAlert) -> None:
        """Queue an alert in the SDK. Like a row, it is safe only once `finish` has returned."""
        self._run.alert(alert.title, alert.text, alert.level)

    def finish(self) -> None:
        """Raises unless every row was uploaded or, offline, written to disk."""
        try:
            log = Path(self._run.settings.log_internal)
            self._run.finish()
            # After an upload error that it won't retry, the SDK drops the rest and only logs that.
            if log.exists() and b"filestream: fatal error" in log.read_bytes():
                raise OSError(f"W&B did not take every row. See {log}.")
        finally:
            self._client.release()


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
