"""The parts of a story. They are sent by their fields' names, and never stored."""

from typing import Literal

import msgspec

from rlvitals_service.alerts.earlier_launch import EarlierLaunch
from rlvitals_service.alerts.model import Severity

Certainty = Literal["diagnosed", "possible", "located", "unknown"]


class StoryEvent(msgspec.Struct, kw_only=True):
    """An alert fired at `step`, or a relaunch went on from there.

    Attributes:
        alert: The alert's id. It and `severity` are None for a relaunch.
        text: What the alert said when it fired, or what the relaunch changed.
        notes: What became of the alert, or each setting that changed.
    """

    step: int
    title: str
    text: str
    notes: list[str]
    alert: int | None = None
    severity: Severity | None = None


class StoryCause(msgspec.Struct):
    """What is known of the cause.

    Attributes:
        certainty: The rollouts show a fault (`diagnosed`), or fit one that they can't tell from
            another (`possible`). Otherwise only the place is known (`located`), or not even that.
        name: The diagnosis' name for it, such as `temperature`.
        detail: The diagnosis' evidence and fix.
    """

    certainty: Certainty
    summary: str
    name: str | None = None
    detail: str | None = None


class StoryPeriod(msgspec.Struct):
    """The steps behind one column of figures. `label` is a heading, such as "Before"."""

    label: str
    first: int
    last: int


class StoryFigure(msgspec.Struct):
    """A metric pooled over a period. `nonfinite` counts the values that `mean` leaves out."""

    mean: float | None
    nonfinite: int
    text: str


class StoryMetric(msgspec.Struct):
    """A metric to chart.

    Attributes:
        earlier: The launch to read it from, if the incident's steps were since rolled back.
        pooled: False if it came as someone else's averages, without counts.
        figures: One for each of the story's `periods`. None where it was not reported.
    """

    role: str
    metric: str
    earlier: EarlierLaunch | None
    pooled: bool
    figures: list[StoryFigure | None]


class StoryRollouts(msgspec.Struct):
    """Where the responses from the trouble are.

    Attributes:
        alert: The alert whose steps, from `first` to `last`, have them.
        command: It diagnoses them. None after a rollback, as it reads only the steps that count.
    """

    alert: int
    first: int
    last: int
    link: str
    command: str | None


class Story(msgspec.Struct, kw_only=True):
    """One incident.

    Attributes:
        lead: The id of the alert that is its likeliest origin.
        severity: The highest that any of its alerts has reached.
        status: When it began and how it stands, in sentences.
        first_step: The charts' shared axis runs from here to `last_step`.
        way_back: `last_good_step` and `checkpoint` in sentences, also if there are none.
        worst: The ids of the sequences with the worst k3 when the lead alert fired.
    """

    incident: int
    run: str
    lead: int
    title: str
    severity: Severity
    status: str
    events: list[StoryEvent]
    cause: StoryCause
    first_step: int
    last_step: int
    periods: list[StoryPeriod]
    metrics: list[StoryMetric]
    last_good_step: int | None
    checkpoint: str | None
    checkpoint_step: int | None
    way_back: str
    rollouts: StoryRollouts | None
    worst: list[str]
    link: str
    markdown: str = ""
