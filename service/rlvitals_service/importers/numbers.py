"""Reading numbers as spreadsheets write them, with either decimal mark."""

import re

NUMBER = r"[+-]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:e[+-]?\d+)?|nan|inf(?:inity)?)"
"""A pattern for a number as a program prints it. Match it without regard to case."""

_EMPTY = {"", "-", "–", "—", "na", "n/a", "#n/a", "<na>", "null", "none", "undefined"}
_NONFINITE = re.compile(r"[+-]?(nan|inf|infinity)")
_SPACED_THOUSANDS = re.compile(r"(?<=\d)[ '’\u00a0\u202f\u2009](?=\d{3}(?!\d))")
_AMBIGUOUS = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")
_WITH_DECIMAL = {
    mark: re.compile(
        rf"[+-]?(([1-9]\d{{0,2}}(\{group}\d{{3}})+|\d+)(\{mark}\d*)?|\{mark}\d+)(e[+-]?\d+)?"
    )
    for mark, group in (".,", ",.")
}


class AmbiguousNumberError(ValueError):
    """The text could be either of two numbers."""


def is_empty(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and cell.strip().lower() in _EMPTY)


class ColumnStyle:
    """What a column's cells show of the way in which its numbers are written."""

    def __init__(self) -> None:
        self.marks: set[str] = set()
        self.has_plain_integer = False

    def see(self, cell: object) -> None:
        if not isinstance(cell, str):
            return
        self.has_plain_integer = self.has_plain_integer or cell.strip().isdecimal()
        if "," in cell or ("." in cell and "." not in self.marks):
            marks = _possible_marks(_tidy(cell).removesuffix("%").rstrip())
            if len(marks) == 1:
                self.marks.add(marks[0])


class NumberReader:
    """Reads one column. Its own cells, such as `0,5`, show what `1,234` means in it.

    Args:
        is_whole: The column holds whole numbers, such as steps.
    """

    def __init__(self, style: ColumnStyle, delimiter: str = ",", *, is_whole: bool = False) -> None:
        marks_seen = style.marks
        # From the mark in an ambiguous number to the column's decimal mark. One that is missing
        # here stays ambiguous. Semicolons between cells hint at decimal commas.
        self._decimal_marks: dict[str, str] = {}
        if is_whole and style.has_plain_integer and not marks_seen:
            self._decimal_marks = {".": "." if delimiter == "," else ",", ",": "."}
        elif marks_seen == {"."}:
            self._decimal_marks = {".": ".", ",": "."}
        elif marks_seen == {","}:
            self._decimal_marks = {",": ","} if delimiter == "," else {".": ",", ",": ","}
        elif not marks_seen and delimiter != ";":
            self._decimal_marks = {".": "."}
        elif not marks_seen:
            self._decimal_marks = {",": ","}
        self._is_guessing = not marks_seen and self._decimal_marks == {",": ","}

    def is_guess(self, cell: object) -> bool:
        """Whether only the semicolons say that this cell's comma is a decimal mark."""
        return self._is_guessing and isinstance(cell, str) and "," in cell

    def read(self, cell: object) -> float | None:
        """The cell's number, or None if it holds something else."""
        if isinstance(cell, bool) or not isinstance(cell, str | int | float):
            return None
        if not isinstance(cell, str):
            return float(str(cell))  # An integer too large for a float becomes infinite.
        text = _tidy(cell)
        if _NONFINITE.fullmatch(text):
            return float(text)
        scale = 100 if text.endswith("%") else 1
        text = text.removesuffix("%").rstrip()
        if ambiguous := _AMBIGUOUS.fullmatch(text):
            if not (mark := self._decimal_marks.get(ambiguous[1])):
                raise AmbiguousNumberError(
                    f"{cell.strip()!r} could be a decimal or have a thousands separator. "
                    "Save the file with decimal points, commas between cells, and no separators."
                )
        elif not (mark := next((m for m, p in _WITH_DECIMAL.items() if p.fullmatch(text)), None)):
            return None
        return float(text.replace("," if mark == "." else ".", "").replace(",", ".")) / scale


def _tidy(cell: str) -> str:
    return _SPACED_THOUSANDS.sub("", cell.strip().lower().replace("−", "-"))


def _possible_marks(text: str) -> list[str]:
    return [mark for mark, pattern in _WITH_DECIMAL.items() if pattern.fullmatch(text)]
