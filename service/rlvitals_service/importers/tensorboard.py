"""TensorBoard's event files. As in TensorBoard, each folder that holds some is a run."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlvitals.errors import SetupError
from rlvitals_service.importers.input_file import InputFile
from rlvitals_service.importers.rows import LoggedRow, LoggedRows
from rlvitals_service.importers.tables import STEP_COLUMNS

_LOG_FOLDERS = ("runs", "tensorboard", "tb_logs")


def matches(file: InputFile) -> bool:
    if file.path.is_dir():
        return True
    with file.path.open("rb") as events:
        start = events.read(64)
    # The first event names the format, and the upper half of its 8-byte length is zero.
    return b"brain.Event:" in start and start[4:8] == bytes(4)


def read(file: InputFile) -> LoggedRows:
    return LoggedRows(_rows(file), is_log=True)


def _rows(source: InputFile) -> Iterator[LoggedRow]:
    path = source.path
    # A file's name starts with the time when it was opened.
    files = sorted(path.rglob("*tfevents*")) if path.is_dir() else [path]
    files = [file for file in files if file.is_file()]
    if not files:
        raise SetupError(f"{path} is a folder without TensorBoard event files. Name a file in it.")
    several = len({file.parent for file in files}) > 1
    for file in files:
        job = file.parent
        if several and job != path and job.name in _LOG_FOLDERS:
            job = job.parent
        run = job.relative_to(path).as_posix() if several and job != path else _job_name(job)
        yield from _numbered(_file_rows(source, file, run))


def _job_name(folder: Path) -> str:
    """The folder's name, or that of the job's folder if every job has a folder of this name."""
    folder = folder.resolve()
    return (folder.name in _LOG_FOLDERS and folder.parent.name) or folder.name


def _numbered(rows: Iterator[LoggedRow]) -> Iterator[LoggedRow]:
    """Takes the trainer's step counter out of each row, and uses it to tell steps apart.

    verl's asynchronous trainer writes its last two steps under one event step. That is no resume,
    because its own counter goes on.
    """
    previous: tuple[int, int, float] | None = None
    for row in rows:
        counters = [row.values.pop(name) for name in STEP_COLUMNS if name in row.values]
        if counters and isinstance(counter := counters[0], float) and counter.is_integer():
            event_step = row.step
            if previous:
                last_event_step, last_step, last_counter = previous
                if last_event_step <= event_step <= last_step and counter > last_counter:
                    row.step = last_step + int(counter - last_counter)
            previous = event_step, row.step, counter
        if row.values:
            yield row


def _file_rows(source: InputFile, file: Path, run: str) -> Iterator[LoggedRow]:
    """Each scalar is an event of its own, so consecutive ones of a step are joined in a row."""
    row = None
    for number, event in source.numbered_events(file):
        for tag, value in _scalars(event):
            if row is None or row.step != event.step or tag in row.values:
                if row:
                    yield row
                row = LoggedRow(f"{file}, event {number}", run, event.step, {}, event.wall_time)
            row.values[tag] = value
    if row:
        yield row


def _scalars(event: Any) -> Iterator[tuple[str, float]]:
    for value in event.summary.value:
        if value.HasField("simple_value"):
            yield value.tag, value.simple_value
        elif value.HasField("tensor") and not value.tensor.tensor_shape.dim:
            from tensorboard.util.tensor_util import make_ndarray

            # Plugins such as hparams write a placeholder of this shape.
            is_scalar = value.metadata.plugin_data.plugin_name in ("", "scalars")
            if is_scalar and (array := make_ndarray(value.tensor)).dtype.kind in "fiu":
                yield value.tag, float(array)
