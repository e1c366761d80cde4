"""Metrics in the terminal, each with its latest value and a sparkline."""

from dataclasses import dataclass
from statistics import median
from typing import Any

from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.measure import Measurement
from rich.table import Table
from rich.text import Text

from rlvitals.text import plain
from rlvitals_service.alerts import phrases

_BARS = "▁▂▃▄▅▆▇█"
_MAX_UNWRAPPED_NAME = 22

Json = dict[str, Any]


def metric_table(rows: list[Json]) -> RenderableType:
    """Rows that name their `run` are listed under their metric, and share one scale."""
    if not rows:
        return Text("No metrics yet.", "dim")
    table = Table("Metric", "Latest", "Step", "Whole run", "Range", box=None, pad_edge=False)
    table.columns[0].overflow = "fold"
    # A narrow terminal shrinks the sparklines first. Long names wrap, to leave them some room.
    labels = (row.get(key, "") for row in rows for key in ("metric", "run"))
    table.columns[0].no_wrap = all(len(label) <= _MAX_UNWRAPPED_NAME for label in labels)
    for index in (1, 2, 4):
        table.columns[index].no_wrap = True
    for row in rows:
        name, latest = row["metric"], row["latest"]
        role = row["role"] != "trainer" and row["role"]
        label = _with_notes(
            f"  {row['run']}" if "run" in row else name,
            "run" not in row and role,
            not row["pooled"] and "not pooled",
        )
        value = _with_notes(
            "none" if latest["mean"] is None else phrases.value(name, latest["mean"]),
            latest["state"] != "complete" and latest["state"],
            latest["nonfinite"] and f"{latest['nonfinite']} non-finite",
        )
        peers = [each for each in rows if (each["metric"], each["role"]) == (name, row["role"])]
        if "run" in row and row is peers[0]:
            table.add_row(Text(_with_notes(name, role).plain, "bold"))
        scale = [point for each in peers for point in each["history"]]
        table.add_row(label, value, str(latest["step"]), *_trend(name, row["history"], scale))
    return table


def _with_notes(text: str, *notes: object) -> Text:
    """The text, followed in brackets by those notes that are not false."""
    remarks = ", ".join(str(note) for note in notes if note)
    return Text(plain(f"{text} ({remarks})" if remarks else text))


def _trend(metric: str, history: list[Json], scale: list[Json]) -> tuple[RenderableType, str]:
    if all(point["mean"] is None for point in history):
        return "", ""
    span = " to ".join(phrases.value(metric, end) for end in _extremes(history))
    return _Sparkline(history, *_extremes(scale)), span


def _extremes(points: list[Json]) -> tuple[float, float]:
    known = [point for point in points if point["mean"] is not None]
    return min(p["lowest_mean"] for p in known), max(p["highest_mean"] for p in known)


@dataclass
class _Sparkline:
    """A sparkline that shrinks to its column, because cropping would hide the newest steps."""

    history: list[Json]
    low: float
    high: float

    def __rich_measure__(self, console: Console, options: ConsoleOptions) -> Measurement:
        return Measurement(1, len(self.history))

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        size = len(self.history)
        width = min(size, options.max_width)
        buckets = (self.history[i * size // width : (i + 1) * size // width] for i in range(width))
        yield Text("".join(map(self._bar, buckets)), "cyan")

    def _bar(self, bucket: list[Json]) -> str:
        """The bucket's most extreme step, so that no spike is averaged away."""
        if not (known := [point for point in bucket if point["mean"] is not None]):
            return " "
        # Measured from the run's median, because any two steps are equally far from their mean.
        baseline = median(point["mean"] for point in self.history if point["mean"] is not None)
        ends = [point[end] for point in known for end in ("highest_mean", "lowest_mean")]
        value: float = max(ends, key=lambda end: abs(end - baseline))
        return _BARS[round((len(_BARS) - 1) * (value - self.low) / ((self.high - self.low) or 1))]
