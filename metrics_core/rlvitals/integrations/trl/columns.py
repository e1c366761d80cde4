"""The columns of a data set that `attach` slices by."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rlvitals import wire
from rlvitals.catalog import LENGTH_LABEL
from rlvitals.rollouts.packing import MAX_NAMED_VALUES

SliceValues = dict[str, list[Any]]


def checked_columns(slices: str | Iterable[str], trainer: Any) -> tuple[str, ...]:
    """The names in `slices`, if the trainer's rows will have them."""
    names = (slices,) if isinstance(slices, str) else tuple(slices)
    if isinstance(slices, Mapping) or len(names) > MAX_NAMED_VALUES:
        raise ValueError(f'slices takes up to {MAX_NAMED_VALUES} names, as in slices=["task"].')
    known = getattr(trainer.train_dataset, "column_names", None)  # A stream may not know them.
    for name in names:
        is_label = isinstance(name, str) and wire.safe_label(name) == name
        if not is_label or name in ("", "rank", LENGTH_LABEL):
            raise ValueError(
                f"{name!r:.80} can't name a slice. Use a column whose name has 1 to "
                f"{wire.MAX_NAME_LENGTH} characters, other than rank and {LENGTH_LABEL}."
            )
        if known is not None and name not in known:
            raise ValueError(
                f"slices names {name!r}, but the data set's columns are {', '.join(known)}."
            )
    return tuple(dict.fromkeys(names))


def slice_values(columns: Sequence[str], rows: Sequence[Mapping[str, Any]]) -> SliceValues:
    """Each column's value in each row. A row that lacks it has no such label."""
    return {name: [row.get(name) for row in rows] for name in columns}


def of_rows(values: SliceValues, rows: Sequence[int]) -> SliceValues:
    return {name: [column[row] for row in rows] for name, column in values.items()}
