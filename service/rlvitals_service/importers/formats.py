"""The formats that can be imported. A file's content, and not its name, says which it has."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from rlvitals.errors import SetupError
from rlvitals_service.importers import delimited, json_rows, push_lines, tensorboard
from rlvitals_service.importers.console import (
    boxes,
    nemo_rl,
    numbered_dicts,
    step_lines,
    transformers,
    verl,
)
from rlvitals_service.importers.input_file import InputFile
from rlvitals_service.importers.name_map import NO_NAME_MAP, NameMap
from rlvitals_service.importers.rows import LocatedPush, LoggedRows, to_pushes


class FileFormat(NamedTuple):
    description: str
    """How the error for an unknown file lists this format."""
    matches: Callable[[InputFile], bool]
    read: Callable[[InputFile], LoggedRows | Iterator[LocatedPush]]
    landmarks: Callable[[Sequence[str]], list[int]] | None = None
    """The indices of the old lines that are still needed to read a growing file's new ones."""


# The first that matches reads the file, so the binary one leads and the loosest come last. Console
# output has to precede tables and JSON, because it can hold both.
FORMATS = (
    FileFormat("TensorBoard events", tensorboard.matches, tensorboard.read),
    FileFormat("an export of pushes", push_lines.matches, push_lines.read),
    FileFormat("verl's console output", verl.matches, verl.read),
    FileFormat("Tinker's or AReaL's console output", boxes.matches, boxes.read),
    FileFormat("TRL's console output", transformers.matches, transformers.read),
    FileFormat(
        "the console output of slime, miles, OpenRLHF, SkyRL, ms-swift or ROLL",
        numbered_dicts.matches,
        numbered_dicts.read,
    ),
    FileFormat("NeMo-RL's console output", nemo_rl.matches, nemo_rl.read, nemo_rl.landmarks),
    FileFormat("lines like prime-rl's `Step 7 | Loss 0.1`", step_lines.matches, step_lines.read),
    FileFormat("a table with a header", delimited.matches, delimited.read),
    FileFormat("JSON rows, as in a trainer_state.json", json_rows.matches, json_rows.read),
)


def read(
    path: Path, encoding: str | None = None, name_map: NameMap = NO_NAME_MAP
) -> Iterator[LocatedPush]:
    """A file's pushes, each with its place in the file. Every failure is a `SetupError`."""
    file = InputFile(path, encoding)
    has_records = False
    try:
        found = format_of(file).read(file)
        if isinstance(found, LoggedRows):
            found = to_pushes(found, name_map)
        else:
            name_map.check_found(())
        for where, push in found:
            has_records = has_records or bool(push.records)
            yield where, push
    except OSError as error:
        raise SetupError(f"Can't read {path}: {error.strerror or error}.") from None
    if not has_records:
        raise SetupError(f"{path} holds no values. Give a file with steps and numbers.")


def format_of(file: InputFile) -> FileFormat:
    if file_format := next((each for each in FORMATS if each.matches(file)), None):
        return file_format
    if not any(line.strip() for _, line in file.numbered_lines()):
        raise SetupError(f"{file.path} is empty. Give a file with steps and numbers.")
    if file.encoding:
        encoding_cure = f"Also check that it is saved as {file.encoding}, as --encoding says."
    else:
        encoding_cure = "Unless it is UTF-8, UTF-16 or Windows-1252, give --encoding."
    raise SetupError(
        f"{file.path} is not a verl log or any other format that can be imported: "
        f"{'; '.join(each.description for each in FORMATS)}. In a table, name a column `step` or "
        f"`global_step`. A log must reach its first step's metrics. {encoding_cure}"
    )
