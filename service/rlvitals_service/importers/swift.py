"""ms-swift's rows, which are the same in its logging.jsonl and on its console."""

from typing import TypeVar

STEP_COLUMN = "global_step/max_steps"

_Cell = TypeVar("_Cell")
_PROGRESS = {STEP_COLUMN, "percentage", "elapsed_time", "remaining_time"}
# Evaluations and the closing summary repeat these at a step that already has them.
_STAMPS = ("epoch", "memory(", "train_speed(")


def metrics(row: dict[str, _Cell]) -> dict[str, _Cell | str]:
    """The row with a plain `global_step`, and no progress report. Any other row stays as it is."""
    if "model_parameter_info" in row:  # The last line, which repeats the whole history.
        return {}
    if not isinstance(progress := row.get(STEP_COLUMN), str):
        return {**row}
    is_training = "loss" in row and row["loss"] != ""
    kept = {
        name: cell
        for name, cell in row.items()
        if name not in _PROGRESS and (is_training or not name.startswith(_STAMPS))
    }
    return {**kept, "global_step": progress.partition("/")[0]}
