"""The push format: its types, and their translation to and from summaries.

Unknown fields are ignored, so that a newer reporter can talk to an older sidecar.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from rlvitals.histogram import Histogram
from rlvitals.outliers import Outlier, worst_of
from rlvitals.readings import Readings
from rlvitals.summary import UNLABELLED, Summary, labelled

DEFAULT_PORT = 9747
ROLLOUTS_ROUTE = "/v1/rollouts"
MAX_BODY_BYTES = 8 * 2**20
MAX_RECORDS = 10_000
MAX_NAME_LENGTH = 256
MAX_ERROR_LENGTH = 1000
MAX_PATH_LENGTH = 4096
MAX_REPLY_ALERT_BYTES = 32 * 2**10
MAX_WORLD_SIZE = 65_536
MAX_INTEGER = 2**53
"""Every integer up to here is exact in a float64, so in JSON readers and the store's columns."""

Name = Annotated[str, Meta(min_length=1, max_length=MAX_NAME_LENGTH)]
LabelText = Annotated[str, Meta(max_length=MAX_NAME_LENGTH)]
Natural = Annotated[int, Meta(ge=0, le=MAX_INTEGER)]
UnixTime = Annotated[float, Meta(ge=0, le=1e11)]
Number = float | str
"""JSON has no NaN or infinity, so those may come as the strings in `_NONFINITE_WORDS`."""

_NONFINITE_WORDS = {sign + word for sign in ("", "+", "-") for word in ("nan", "inf", "infinity")}
_ONE_NONFINITE = Summary(nonfinite=1)


class PushError(ValueError):
    """A push breaks the format. `field` is the path to the fault."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}")
        self.field = field
        self.problem = problem


class Stat(msgspec.Struct, omit_defaults=True, gc=False):
    """A `Summary` as it is pushed. Only `count`, and `sum` or `mean`, are required.

    Attributes:
        count: How many finite observations there were. `nonfinite` counts the others.
        m2: The sum of squared deviations from the mean.
        batches: How many micro-batches were pooled. `mean_sum` is the sum of their means.
        by: The same observations split into slices: by label, and then by the label's value.
    """

    count: Natural
    sum: Number | None = None
    mean: Number | None = None
    m2: Number | None = None
    min: Number | None = None
    max: Number | None = None
    nonfinite: Natural = 0
    batches: Natural | None = None
    mean_sum: Number | None = None
    by: dict[Name, dict[LabelText, Stat]] | None = None


class Record(msgspec.Struct, omit_defaults=True, gc=False):
    """Part or all of what one rank measured in one step.

    Attributes:
        seq: The record's number within its sender, by which the sidecar drops a repeat.
        last: The rank has finished this step.
        merged: The record covers several ranks.
        slice: Labels that apply to every observation in it.
        worst: The sequences with the highest k3.
        unpooled: As the push's field, for a sender that learns of such metrics as it goes.
    """

    step: Natural
    seq: Natural | None = None
    last: bool = False
    time: UnixTime | None = None
    merged: bool = False
    slice: dict[Name, LabelText | bool | int | float] = {}
    stats: dict[Name, Stat | Number] = {}
    histograms: Annotated[dict[Name, Histogram], Meta(max_length=32)] = {}
    worst: Annotated[list[Outlier], Meta(max_length=100)] = []
    unpooled: list[Name] = []


class Checkpoint(msgspec.Struct, omit_defaults=True, gc=False):
    """A checkpoint that the trainer has saved, or has `deleted` again.

    Attributes:
        step: The last step whose update it holds.
        seq: Its number in the same sequence as its sender's records.
    """

    path: Annotated[str, Meta(min_length=1, max_length=MAX_PATH_LENGTH)]
    step: Natural
    seq: Natural | None = None
    time: UnixTime | None = None
    deleted: bool = False


class Push(msgspec.Struct, omit_defaults=True):
    """Records from one process. Without records it is a heartbeat.

    Attributes:
        attempt: Which launch of the run this is. A later launch has a higher number.
        started: When the sender started, which tells it from an earlier one of the same rank.
        closed: The sender has ended cleanly.
        unpooled: Metrics whose values are someone else's averages, which came without counts.
        imported: These records are history, so their alerts notify nobody.
        gapless: The sender counts `seq` from 0 without gaps, so a missing number is a lost record.
        next_seq: Every lower `seq` has been sent or lost. It shows a gap that no record follows.
        error: The sender has ended on this exception: its type and first line.
        default_attempt: Whether nobody chose `attempt`, so that the sidecar may order this launch
            by its start. If the push does not say, 0 and a time near `started` are defaults.
        rollbacks: How often this process had rolled back or begun again before this sender.
        sent_at: The sender's clock now. Only the process that made the records can give it.
        clock_offset: In an export, the seconds that were added to this sender's times.
        gaps: In an export, the first and last step of each stretch where this sender lost records.
        want_alerts: The reply is to list the firing alerts of this sender's launch.
        config: This launch's settings, as an object. See `configs`, which cuts what is too large.
        tags: A list of texts. Both fields take any value, so that neither can cost a record.
    """

    run: Name
    records: Annotated[list[Record], Meta(max_length=MAX_RECORDS)]
    role: Name = "trainer"
    rank: Annotated[int, Meta(ge=0, lt=MAX_WORLD_SIZE)] = 0
    world_size: Annotated[int, Meta(ge=1, le=MAX_WORLD_SIZE)] = 1
    attempt: Natural = 0
    started: UnixTime | None = None
    closed: bool = False
    unpooled: list[Name] = []
    imported: bool = False
    gapless: bool = False
    next_seq: Natural | None = None
    error: Annotated[str, Meta(min_length=1, max_length=MAX_ERROR_LENGTH)] | None = None
    default_attempt: bool | None = None
    rollbacks: Natural = 0
    sent_at: UnixTime | None = None
    clock_offset: Annotated[float, Meta(ge=-1e11, le=1e11)] | None = None
    gaps: Annotated[list[tuple[Natural, Natural]], Meta(max_length=MAX_RECORDS)] = []
    checkpoints: Annotated[list[Checkpoint], Meta(max_length=MAX_RECORDS)] = []
    want_alerts: bool = False
    config: Any = None
    tags: Any = None


class FiringAlert(msgspec.Struct, kw_only=True):
    """What a trainer is told of an alert. Most fields are those of `GET /v1/alerts`.

    Attributes:
        muted: Its rule is muted on this run at present.
        liveness: It is about a process that is silent, stuck or has failed, and not about a metric.
    """

    id: int
    incident: int
    role: str
    rule: str
    metric: str
    severity: str
    step: int
    first_step: int
    message: str
    suspects: list[dict[str, str]]
    last_good_step: int | None
    checkpoint: str | None
    checkpoint_step: int | None
    muted: bool
    liveness: bool
    cause: str | None = None


class Reply(msgspec.Struct, omit_defaults=True):
    """The answer to a push that is durably stored.

    Attributes:
        superseded: Accepted records that don't count, because their step is another launch's.
        heartbeat_seconds: In answer to a heartbeat, how often the sidecar wants one.
        database: Identifies the database. If it changes, what was acknowledged before is elsewhere.
        warnings: Sentences for the sender to show its user, each once.
        alerts: The firing alerts of the sender's launch, if it asked for them.
    """

    accepted: int
    duplicates: int
    superseded: int = 0
    heartbeat_seconds: float | None = None
    database: str | None = None
    warnings: list[str] = []
    alerts: list[FiringAlert] = []


def label_text(value: Any) -> str:
    """A slice label's value as text, so that 1, 1.0 and "1" name the same slice."""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value)


def safe_label(value: Any) -> str:
    """Text that the sidecar will take, so that one odd label never costs a whole record."""
    if value is None:
        return UNLABELLED
    text = label_text(value.item() if hasattr(value, "item") else value)
    return text.replace("\0", "").encode(errors="replace").decode()[:MAX_NAME_LENGTH]


def to_readings(record: Record, rank: int = 0) -> Readings:
    """Check a record and convert it, with its slice folded into each summary's breakdown."""
    stats = {}
    for name, stat in record.stats.items():
        try:
            stats[name] = to_summary(stat)
        except ValueError as error:
            raise PushError(f"stats.{name}", str(error)) from None
    if record.slice:
        if "rank" in record.slice:
            raise PushError("slice.rank", "`rank` is reserved. Give this label another name.")
        labels = {key: label_text(value) for key, value in record.slice.items()}
        labels = {key: value for key, value in labels.items() if value != UNLABELLED}
        if labels:
            stats = {name: labelled(summary, labels) for name, summary in stats.items()}
    worst = record.worst and worst_of(msgspec.structs.replace(o, rank=rank) for o in record.worst)
    return Readings(stats, record.histograms, worst)


def to_record(step: int, readings: Readings, **fields: Any) -> Record:
    """The inverse of `to_readings`. `fields` are the record's other fields."""
    fields |= {"histograms": readings.histograms, "worst": readings.worst}
    return Record(step, stats=dict(_to_stats(readings.stats)), **fields)


def to_summary(stat: Stat | Number) -> Summary:
    """Check a statistic and convert it. Raises a ValueError that names the cure."""
    if not isinstance(stat, Stat):
        value = _parse_number(stat)
        return Summary(1, value, 0.0, value, value) if math.isfinite(value) else _ONE_NONFINITE

    count, given_sum = stat.count, stat.sum
    # Most statistics are a finite sum and a count, and need none of the checks below.
    bare = stat.m2 is stat.min is stat.max is stat.mean is stat.batches is stat.mean_sum is None
    if bare and type(given_sum) is float and count and math.isfinite(given_sum) and not stat.by:
        return Summary(count, given_sum, None, None, None, stat.nonfinite)
    if stat.sum is not None:
        total = _parse_number(stat.sum)
        if stat.mean is not None and count:
            _check_mean_agrees(total / count, _parse_number(stat.mean))
    elif stat.mean is not None:
        total = _parse_number(stat.mean) * count
    elif count:
        raise ValueError("give `sum` or `mean` beside `count`.")
    if not count or not math.isfinite(total):
        if stat.sum is not None and not count and math.isfinite(total) and total:
            raise ValueError(f"`sum` is {total} but `count` is 0. Send the number of observations.")
        # A non-finite sum says nothing of any observation in it, so they all count as non-finite.
        nonfinite_by = {
            label: {value: Summary(nonfinite=s.count + s.nonfinite) for value, s in parts.items()}
            for label, parts in _breakdown(stat).items()
        }
        return Summary(nonfinite=stat.nonfinite + count, by=nonfinite_by or None)

    m2 = None if stat.m2 is None else _finite_or_none(stat.m2)
    low = None if stat.min is None else _finite_or_none(stat.min)
    high = None if stat.max is None else _finite_or_none(stat.max)
    if m2 is not None and m2 < 0:
        raise ValueError("`m2` is negative. Send the sum of squared deviations, or leave it out.")
    if low is not None and high is not None and low > high:
        raise ValueError(f"`min` ({low}) is above `max` ({high}). Swap them, or leave them out.")
    batches, mean_sum = 1, None
    if stat.batches is not None or stat.mean_sum is not None:
        if not stat.batches or stat.mean_sum is None:
            raise ValueError("send `mean_sum` together with `batches` of at least 1, or neither.")
        batches, mean_sum = stat.batches, _parse_number(stat.mean_sum)
    by = _breakdown(stat) if stat.by else None
    if by:
        _check_slice_sums(by, total, count)
    return Summary(count, total, m2, low, high, stat.nonfinite, batches, mean_sum, by)


def _to_stats(summaries: Mapping[str, Summary]) -> dict[str, Stat]:
    return {name: _to_stat(summary) for name, summary in summaries.items()}


def _to_stat(summary: Summary) -> Stat:
    has_several_batches = summary.mean_sum is not None
    return Stat(
        count=summary.count,
        sum=_json_number(summary.sum),
        m2=_json_number(summary.m2),
        min=summary.min,
        max=summary.max,
        nonfinite=summary.nonfinite,
        batches=summary.batches if has_several_batches else None,
        mean_sum=_json_number(summary.mean_sum),
        by={label: _to_stats(parts) for label, parts in (summary.by or {}).items()} or None,
    )


def _json_number(value: float | None) -> Number | None:
    """NaN and the infinities become strings, because JSON has no numbers for them."""
    return value if value is None or math.isfinite(value) else str(value)


def _parse_number(value: Number) -> float:
    if not isinstance(value, str):
        return value
    if value.lower() not in _NONFINITE_WORDS:
        raise ValueError(
            f'{value[:40]!r} is text. Send a number, or "NaN", "Infinity" or "-Infinity".'
        )
    return float(value)


def _finite_or_none(value: Number) -> float | None:
    number = _parse_number(value)
    return number if math.isfinite(number) else None


def _check_mean_agrees(implied: float, mean: float) -> None:
    if math.isfinite(implied) and not math.isclose(implied, mean, rel_tol=1e-6, abs_tol=1e-12):
        raise ValueError(f"`mean` is {mean} but `sum` / `count` is {implied}. Send only one.")


def _breakdown(stat: Stat) -> dict[str, dict[str, Summary]]:
    """Convert `stat.by`, and check that each label's slices cover every observation."""
    by = {}
    for label, stats in (stat.by or {}).items():
        if label == "rank":
            raise ValueError("the label `rank` is reserved. Give it another name.")
        if any(part.by for part in stats.values()):
            raise ValueError(f"`by.{label}` has a `by` inside it. List each label at the top.")
        by[label] = parts = {value: to_summary(part) for value, part in stats.items()}
        covered = sum([part.count + part.nonfinite for part in parts.values()])
        if covered != stat.count + stat.nonfinite:
            raise ValueError(
                f"`by.{label}` covers {covered} of {stat.count + stat.nonfinite} observations. "
                'Put those without the label under the value "".'
            )
    return by


def _check_slice_sums(by: Mapping[str, Mapping[str, Summary]], total: float, count: int) -> None:
    for label, parts in by.items():
        sums = [part.sum for part in parts.values()]
        # The tolerance follows the magnitude of the observations rather than their sum, which is
        # near zero when they cancel, as advantages do.
        magnitude = sum([abs(p.sum) + math.sqrt(p.count * (p.m2 or 0.0)) for p in parts.values()])
        if abs(sum(sums) - total) > 1e-5 * magnitude + 1e-12 * count:
            raise ValueError(f"`by.{label}` sums to {sum(sums)}, not {total}. Send its parts only.")
