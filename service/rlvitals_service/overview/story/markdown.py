"""A story as Markdown that also reads well unrendered, as in a terminal.

Users' names are all through an alert's message. So any word that could be markup, a link or a
mention goes in a code span, where it means nothing and needs no backslashes. No line begins with
such text, and control characters become spaces.
"""

import re

from rlvitals.text import plain
from rlvitals_service.overview.story.model import Story, StoryEvent, StoryMetric, StoryPeriod

_LETTER = r"[^\W_]"
# An underscore is harmless only inside a word, and a colon only inside a number or at the end.
_HARMLESS_CHARACTER = rf"{_LETTER}|(?<={_LETTER})_(?={_LETTER})|(?<=\d):(?=\d)|[-+=.,;%/'\"()?]"
_HARMLESS_WORD = re.compile(rf"(?!.*www\.)(?:{_HARMLESS_CHARACTER})*")
_CLOSING_PUNCTUATION = ".,;:"


def write(story: Story) -> str:
    cause = " ".join(filter(None, [story.cause.summary, story.cause.detail]))
    blocks = [
        f"## {_text(story.title)}",
        _text(story.status),
        "### What happened",
        "\n".join(_event(number, each) for number, each in enumerate(story.events, 1)),
        "### Cause",
        _text(cause),
        *_figures(story),
        "### Where to go from here",
        "\n".join(f"- {line}" for line in _next_steps(story)),
    ]
    return "\n\n".join(blocks) + "\n"


def _code(text: str) -> str:
    """A code span, fenced by more backticks than the text has in a row."""
    text = plain(text)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if text != text.strip("` ") else ""
    return f"{fence}{padding}{text}{padding}{fence}"


def _text(text: str) -> str:
    def quoted(word: str) -> str:
        core = word.rstrip(_CLOSING_PUNCTUATION)
        return word if _HARMLESS_WORD.fullmatch(core) else _code(core) + word[len(core) :]

    return " ".join(map(quoted, plain(text).split(" ")))


def _event(number: int, event: StoryEvent) -> str:
    marker = f"{number}. "
    severity = f" ({event.severity})" if event.severity else ""
    head = f"{marker}**Step {event.step}**, {_text(event.title)}{severity}: {_text(event.text)}"
    return "\n".join([head, *(f"{' ' * len(marker)}- {_text(note)}" for note in event.notes)])


def _figures(story: Story) -> list[str]:
    if not (story.metrics and story.periods):
        return []
    rows = [
        ["Metric", *map(_heading, story.periods)],
        *(
            [_name(metric), *(each.text if each else "n/a" for each in metric.figures)]
            for metric in story.metrics
        ),
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    lines = (" | ".join(map(str.ljust, row, widths)) for row in rows)
    return ["### Figures", "\n".join(f"| {line} |" for line in lines)]


def _heading(period: StoryPeriod) -> str:
    if period.first == period.last:
        return f"{period.label}, step {period.last}"
    return f"{period.label}, steps {period.first} to {period.last}"


def _name(metric: StoryMetric) -> str:
    name = _code(metric.metric)
    if metric.role != "trainer":
        name += f" ({_text(metric.role)})"
    if not metric.pooled:
        name += ", not pooled"
    return name.replace("|", r"\|")  # In a table, even a code span ends at a bare bar.


def _next_steps(story: Story) -> list[str]:
    lines = [story.way_back + (f" {_code(story.checkpoint)}" if story.checkpoint else "")]
    if rollouts := story.rollouts:
        lines.append(f"Rollouts from the trouble: <{rollouts.link}>")
        if rollouts.command:
            lines.append(f"To diagnose them: {_code(rollouts.command)}")
    else:
        lines.append("No rollouts are kept from the trouble.")
    if story.worst:
        lines.append(f"Worst sequences: {', '.join(map(_code, story.worst))}")
    return [*lines, f"This incident, with its charts: <{story.link}>"]
