"""Pushes as `rlvitals export` writes them, one to a line. They keep their names and counts."""

import json
import re
from collections.abc import Iterable, Iterator

from rlvitals import wire
from rlvitals_service.importers import json_text
from rlvitals_service.importers.input_file import InputFile, error_at, warn_cut_off
from rlvitals_service.importers.rows import LocatedPush
from rlvitals_service.intake import parse

_PUSH = re.compile(r'\s*\{.*"records"\s*:\s*\[')


def matches(file: InputFile) -> bool:
    start = json_text.first_line(file)
    return bool(start and _PUSH.match(dict(file.head())[start]))


def read(file: InputFile) -> Iterator[LocatedPush]:
    start = json_text.first_line(file) or 1
    for number, line in file.numbered_lines():
        is_title = number < start and "{" not in line
        if is_title or json_text.is_blank_or_comment(line):
            continue
        try:
            yield file.at(number), parse.decode_push(line.encode())
        except wire.PushError as error:
            if line.endswith("\n") or not isinstance(error, parse.MalformedPushError):
                raise error_at(file.at(number), str(error)) from None
            warn_cut_off(file.at(number))


def from_json(entries: Iterable[tuple[str, object]]) -> Iterator[LocatedPush]:
    """Pushes that a tool has gathered in a JSON list, or indented over several lines."""
    for where, entry in entries:
        try:
            yield where, parse.decode_push(json.dumps(entry).encode())
        except (wire.PushError, RecursionError) as error:
            raise error_at(where, str(error)) from None
