"""Every call to the wandb SDK, which is imported only when there is something to write."""

import hashlib
import importlib.metadata
import importlib.util
import logging
import os
import re
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlvitals.errors import SetupError
from rlvitals_service.exporters.wandb.progress import HistoryRow
from rlvitals_service.notify.receiver import RunDeliveryError, WandbAlert

# A metric's key is `role/name`. These have no slash, so they can't collide with one.
STEP_KEY = "step"
PARTIAL_KEY = "partial"

_MAX_NAME_LENGTH = 128
_LEAST_VERSION = (0, 32)
_RETRY_REJECTED_ALERT_SECONDS = 3600.0
# A sidecar that starts beside a trainer inherits these. They would make the SDK write into the
# trainer's W&B run, copy its config, or use the trainer's own SDK process.
_TRAINER_VARIABLES = re.compile(
    r"WANDB_(RUN_ID|RESUME(_FROM)?|FORK_FROM|SWEEP_\w+|LAUNCH\w*|CONFIG_PATHS|SERVICE"
    r"|(_|X_)(LABEL|PRIMARY|UPDATE_FINISH_STATE))"
)
_SETTINGS: dict[str, Any] = {
    "init_timeout": 30.0,
    "finish_timeout": 15.0,
    "finish_timeout_raises": True,
    "silent": True,
    "sagemaker_disable": True,  # Or the SDK takes the run's id from the SageMaker job.
    # The sidecar's machine, code and output say nothing about the training run.
    "console": "off",
    "disable_git": True,
    "save_code": False,
    "x_disable_machine_info": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}

logger = logging.getLogger(__name__)


class WandbClient:
    """Opens W&B runs in one project. The SDK's own process lives only while one is open.

    Attributes:
        needs_restart: The SDK's process has died, so every open W&B run should be finished.
    """

    def __init__(self, project: str, data_dir: Path) -> None:
        _check_sdk()
        if not 0 < len(project) <= _MAX_NAME_LENGTH or re.search(r"[/\\#?%:]", project):
            raise SetupError(
                f"--wandb-project must have 1 to {_MAX_NAME_LENGTH} characters, and none of "
                "/ \\ # ? % :. To choose a team, set WANDB_ENTITY."
            )
        self._project = project
        self._data_dir = data_dir.absolute()
        self._lock = threading.Lock()
        self._open_runs = 0
        self._asked_to_stop: set[str] = set()
        self.needs_restart = False
        _drop_trainer_variables()

    def open(self, run: str, created_at: float, generation: int) -> "WandbSession":
        """Start or resume a run's W&B run. `created_at` tells runs with one name apart."""
        group = run if len(run) <= _MAX_NAME_LENGTH - 16 else f"{run[:96]}-{_digest(run)}"
        with self._lock:
            self._open_runs += 1
        try:
            wandb = self._start()
            _log_in(wandb)
            opened = wandb.init(
                project=self._project,
                id=f"{_digest(f'{created_at!r} {run}')}-{generation}",
                group=group,
                name=f"{group} ({generation + 1})" if generation else group,
                job_type="rlvitals",
                dir=self._data_dir,  # The SDK adds /wandb.
                resume="allow",
                reinit="create_new",
                settings=wandb.Settings(**_SETTINGS, stop_fn=lambda: self._ignore_stop(run)),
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
        session.confirm_alert()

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

    def _ignore_stop(self, run: str) -> None:
        """Answer W&B's "Stop run" button. Left to itself, the SDK would interrupt the sidecar."""
        if run not in self._asked_to_stop:
            self._asked_to_stop.add(run)
            logger.warning(
                "Someone pressed Stop on the W&B run of %r. It only mirrors the training run, so "
                "both the training and the export go on.",
                run,
            )

    def _start(self) -> Any:
        """Import the SDK, start its process if need be, and return the module."""
        with self._lock:
            folder = self._data_dir / "wandb"
            folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
            os.environ.setdefault("WANDB_CACHE_DIR", str(folder / "cache"))
            import wandb

            wandb.setup(wandb.Settings(sagemaker_disable=True))
            return wandb


class WandbSession:
    """A W&B run, from `init` to `finish`."""

    def __init__(self, client: WandbClient, run: Any, generation: int) -> None:
        self.generation = generation
        self.opened_at = time.monotonic()
        self.rows_written = 0
        self._client = client
        self._run = run
        self._sdk_log = Path(run.settings.log_internal)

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
        """Queue an alert in the SDK. Call `finish` and then `confirm_alert`."""
        self._run.alert(alert.title, alert.text, alert.level)

    def confirm_alert(self) -> None:
        """Raise if W&B rejected an alert of this finished session. The SDK only logs that."""
        if self._sdk_logged(b"sendAlert: failed"):
            raise RunDeliveryError(
                "had an alert rejected by W&B. The cause is in the W&B run's debug-internal.log, "
                "under wandb/ in the data folder.",
                _RETRY_REJECTED_ALERT_SECONDS,
            )

    def finish(self, *, failed: bool = False) -> None:
        """Raises unless every row was uploaded or, offline, written to disk."""
        try:
            self._run.finish(exit_code=int(failed))
            # After an upload error that it won't retry, the SDK drops the rest and only logs that.
            if self._sdk_logged(b"filestream: fatal error"):
                raise OSError(f"W&B did not take every row. See {self._sdk_log}.")
        finally:
            self._client.release()

    def _sdk_logged(self, words: bytes) -> bool:
        return self._sdk_log.exists() and words in self._sdk_log.read_bytes()


def _check_sdk() -> None:
    """The `wandb` extra names no version, so that it never replaces a trainer's own wandb."""
    if importlib.util.find_spec("wandb") is None:
        raise SetupError("--wandb-project needs rlvitals installed with its `wandb` extra.")
    found = importlib.metadata.version("wandb")
    if tuple(map(int, re.findall(r"\d+", found)[:2])) < _LEAST_VERSION:
        raise SetupError(
            f"--wandb-project needs wandb {'.'.join(map(str, _LEAST_VERSION))} or later, but "
            f"{found} is installed. Upgrade it or, if a trainer depends on that version, run the "
            "sidecar from a virtual environment of its own."
        )


def _drop_trainer_variables() -> None:
    for name in [name for name in os.environ if _TRAINER_VARIABLES.fullmatch(name)]:
        del os.environ[name]
    if os.environ.get("WANDB_MODE") == "shared":  # For several processes that write one W&B run.
        os.environ["WANDB_MODE"] = "online"


def _log_in(wandb: Any) -> None:
    """Find the API key. On a terminal, `wandb.init` would ask for one and wait for ever."""
    if _needs_key(wandb) and not wandb.login(prompt=False, verify=False):
        raise SetupError(
            "There is no W&B API key. Run `wandb login`, or restart the sidecar with "
            "WANDB_API_KEY or WANDB_MODE=offline."
        )


def _needs_key(wandb: Any) -> bool:
    return wandb.setup().settings.mode not in ("offline", "dryrun", "disabled")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
