"""`rlvitals doctor`: checks everything between a trainer on this machine and the exports."""

import os
import shlex
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import typer
from rich.console import Console
from rich.text import Text

from rlvitals.client.connection import RefusedError, SidecarConnection
from rlvitals.errors import SetupError
from rlvitals.integrations import versions
from rlvitals.reporting import files, folders
from rlvitals.text import plain
from rlvitals_service.cli.options import AsJson, Token, Url, print_json

_COLOURS = {"ok": "green", "warning": "yellow", "failed": "red"}
_LOW_DISK_BYTES = 2**30
_CURES = {
    "database": "Check the free space in the data folder, or the database server.",
    "wandb": "Check WANDB_API_KEY and the sidecar's network. It catches up by itself.",
    "receiver": "Check its address, then run `rlvitals alerts test`.",
}


class DoctorCheck(NamedTuple):
    check: str
    status: Literal["ok", "warning", "failed"]
    detail: str


def doctor(
    spool_dir: Annotated[
        Path | None, typer.Option(envvar="RLVITALS_SPOOL_DIR", help="The reporter's spool.")
    ] = None,
    as_json: AsJson = False,
    url: Url = None,
    token: Token = None,
) -> None:
    """Check the connection, token, database, exports, spool and trainers. Status 1 if one fails."""
    root = (spool_dir or files.default_root()).expanduser()
    checks = [
        *_check_sidecar(url, token),
        *_check_spool(root),
        *_check_backlog(root),
        *_check_trainers(),
    ]
    if as_json:
        print_json({"checks": [check._asdict() for check in checks]})
    for check in [] if as_json else checks:
        status = (f"{check.status:8}", _COLOURS[check.status])
        Console(soft_wrap=True).print(
            Text.assemble(status, plain(f"{check.check}: {check.detail}"))
        )
    if any(check.status == "failed" for check in checks):
        raise typer.Exit(1)


def _check_sidecar(url: str | None, token: str | None) -> Iterator[DoctorCheck]:
    try:
        client = SidecarConnection(url, token, timeout=10)
        try:
            health = client.get("/healthz")
        except RefusedError as refusal:
            health = refusal.answer  # A failing sidecar says why with a 503.
        if not isinstance(health, dict) or not {"version", "checks"} <= health.keys():
            raise SetupError(f"{client.url} does not answer as a sidecar would. Check --url.")
    except SetupError as error:
        yield DoctorCheck("connection", "failed", str(error))
        return
    yield DoctorCheck("connection", "ok", f"rlvitals {health['version']} at {client.url}.")
    yield _check_token(client)
    for name, result in health["checks"].items():
        cure = next((cure for start, cure in _CURES.items() if name.startswith(start)), None)
        if result != "ok":
            yield DoctorCheck(name, "failed", f"{result} {cure or 'See the log of the sidecar.'}")
        elif cure:
            yield DoctorCheck(name, "ok", "Working.")


def _check_token(client: SidecarConnection) -> DoctorCheck:
    """Try a push and a read, to find out what the token allows."""
    allowed = []
    # An empty push is refused as invalid only once its token has passed, and stores nothing.
    for action, method, path in (("push", "POST", "/v1/push"), ("read", "GET", "/v1/catalog")):
        try:
            client.call(method, path, {} if method == "POST" else None)
        except SetupError as error:
            if not isinstance(error, RefusedError) or error.status != 422:
                continue
        allowed.append(action)
    if "push" in allowed:
        return DoctorCheck("token", "ok", f"This shell may {' and '.join(allowed)}.")
    cure = "For a trainer, set RLVITALS_TOKEN to the sidecar's push token."
    if allowed:
        return DoctorCheck("token", "warning", f"This shell may read but not push. {cure}")
    return DoctorCheck("token", "failed", f"The sidecar refuses this shell. {cure}")


def _check_trainers() -> Iterator[DoctorCheck]:
    """Warn of each trainer that is installed beside this command in an untested version."""
    for trainer in versions.TESTED:
        if warning := versions.version_warning(trainer):
            yield DoctorCheck("trainer", "warning", warning)


def _check_spool(root: Path) -> Iterator[DoctorCheck]:
    # The reporter creates the spool, so check the nearest folder that exists already.
    existing = next(
        folder for folder in (root, *root.absolute().parents) if os.access(folder, os.F_OK)
    )
    cure = "Set RLVITALS_SPOOL_DIR to a folder on a disk that outlives the job."
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        yield DoctorCheck("spool", "failed", f"Can't write in {existing}: {error.strerror}. {cure}")
        return
    if (free := shutil.disk_usage(existing).free) < _LOW_DISK_BYTES:
        yield DoctorCheck("spool", "warning", f"{root} has only {free // 2**20} MiB free. {cure}")
    else:
        yield DoctorCheck("spool", "ok", f"{root} is writable.")


def _check_backlog(root: Path) -> Iterator[DoctorCheck]:
    """Find what waits in the spool with no reporter to send it."""
    try:
        paths = folders.find(root)
    except (FileNotFoundError, NotADirectoryError):
        return
    except OSError as error:
        detail = f"Can't read {error.filename}: {error.strerror}. Run this as the job's user."
        yield DoctorCheck("spool", "warning", detail)
        return
    for detail in dict.fromkeys(filter(None, map(_describe_backlog, paths))):
        yield DoctorCheck("spool", "warning", detail)
    for path in sorted(root.glob("*/*.refused")):
        detail = (
            f"The sidecar refused the pushes in {path}. Mend and push them, or delete the file."
        )
        yield DoctorCheck("spool", "warning", detail)


def _describe_backlog(path: Path) -> str | None:
    folder = folders.read_folder(path)
    has_records = bool(folders.segment_files(path))
    if not folder:
        return folders.UNREADABLE.format(path=path) if has_records else None
    run, ending = folder.header.sender.run, folder.ending()
    if not (has_records or (ending and ending.is_news)):
        return None
    command = f"`rlvitals sync {shlex.quote(str(path.parent))}`"
    if not folder.is_in_use():
        what = "undelivered records" if has_records else "an undelivered end"
        return f"The run {run!r} has {what} and no reporter left to send for it. Run {command}."
    if folder.header.offline:
        return f"The run {run!r} is offline. Deliver its records with {command}."
    return f"The run {run!r} has undelivered records. Its reporter sends them once it can connect."
