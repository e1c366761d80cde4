"""NeMo-RL's console log: a banner for each step, and later a list such as `• Avg Reward: 0.5`."""

import re
from collections.abc import Iterator, Sequence

from rlvitals_service.importers.input_file import InputFile, error_at, warn_cut_off
from rlvitals_service.importers.numbers import NUMBER
from rlvitals_service.importers.rows import LoggedRow, LoggedRows, Value

_BANNER = re.compile(r"={25} (Epoch|Step) (\d{1,15})/(\d{1,15}) ={25}")
_VALIDATION = re.compile(r"Starting validation at step (\d{1,18})")
_TITLE = re.compile(r" (Training|Validation) Results:\s*$")
_ITEM = re.compile(rf"• ([A-Za-z ]+): ({NUMBER})(?: tokens| steps)?\s*$", re.IGNORECASE)
# As NeMo-RL names the same values in TensorBoard.
_NAMES = {
    "Training": {
        "Loss": "train/loss",
        "Generation KL Error": "train/gen_kl_error",
        "Avg Reward": "train/reward",
        "Avg Total Reward": "train/reward",
        "Avg Filtered Reward": "train/filtered_reward",
        "Mean Generation Length": "train/mean_gen_tokens_per_sample",
        "Avg Trajectory Age": "train/avg_trajectory_age",
    },
    "Validation": {
        "Accuracy": "validation/accuracy",
        "Average response length": "validation/avg_length",
    },
}


def matches(file: InputFile) -> bool:
    has_banner = False
    for _, line in file.numbered_lines():
        has_banner = has_banner or ("==" in line and bool(_BANNER.search(line)))
        if has_banner and _TITLE.search(line):
            return True
    return False


def read(file: InputFile) -> LoggedRows:
    return LoggedRows(_rows(file), is_log=True)


def landmarks(lines: Sequence[str]) -> list[int]:
    """The indices of the lines that the steps of later results depend on."""
    kept: list[int] = []
    validations: list[int] = []
    after_step = False
    for index, line in enumerate(lines):
        if banner := _BANNER.search(line):
            is_step = banner[1] == "Step"
            if is_step and after_step:
                kept.pop()
            kept.append(index)
            after_step = is_step
        elif _VALIDATION.search(line):
            validations = [index]
    return sorted(kept + validations)


class _StepCounter:
    """The steps of the whole run. The banners count from 1 again in each epoch."""

    def __init__(self) -> None:
        self.step: int | None = None
        self._epoch = 1
        self._steps_before = {1: 0}

    def see(self, kind: str, number: int, total: int) -> None:
        if kind == "Epoch":
            if number == self._epoch + 1 and self.step is not None:
                self._steps_before[number] = self.step
            self._epoch, self.step = number, None
        else:
            # If the log starts in a later epoch, those before it had `total` steps each.
            before = self._steps_before.setdefault(self._epoch, (self._epoch - 1) * total)
            self.step = before + number


def _rows(file: InputFile) -> Iterator[LoggedRow]:
    run, counter = file.run_name, _StepCounter()
    validated_step: int | None = None
    names: dict[str, str] = {}
    values: dict[str, Value] = {}
    step = None
    for number, line in file.numbered_lines():
        if values and (not line.strip() or "Timing:" in line):
            if step is None:
                raise error_at(
                    file.at(number), "no banner gives these results' step. Give the whole log."
                )
            yield LoggedRow(file.at(number), run, step, values)
            names, values = {}, {}
        elif names and (item := _ITEM.search(line)):
            if item[1] in names:
                values[names[item[1]]] = float(item[2])
        elif banner := _BANNER.search(line):
            counter.see(banner[1], int(banner[2]), int(banner[3]))
        elif validation := _VALIDATION.search(line):
            validated_step = int(validation[1])
        elif title := _TITLE.search(line):
            names, values = _NAMES[title[1]], {}
            step = counter.step if title[1] == "Training" else validated_step
    if values:
        warn_cut_off(file.at(number))
