"""Writes the dashboards' JSON from the catalog: `python -m dashboards.generate`."""

import json
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from grafana_foundation_sdk.builders.dashboard import Dashboard, Row
from grafana_foundation_sdk.cog.encoder import JSONEncoder

from dashboards import parts, queries
from dashboards.parts import Panel
from dashboards.queries import own, own_rate
from rlvitals.catalog import HEADLINE, METRICS, Metric

FOLDER = Path(__file__).parent

_HEADLINE = [METRICS[name] for name in HEADLINE]
_ROLE, _RUN = "{{role}}", "{{run}} ({{role}})"


def all_runs() -> Dashboard:
    about = "Every run side by side, and pooled together."
    board = parts.board("runs", "all runs", about, shares_variables=False)  # Others take one run.
    board.with_variable(parts.choice("run", queries.EVERY_STREAM, many=True).all_value(".*"))
    board.with_variable(_roles()).link(parts.live_page()).annotation(parts.alert_marks())
    board.annotation(parts.notification_marks().enable(False))
    columns = [("Step", "none", queries.latest("step")), ("Alerts", "none", queries.firing())]
    columns += [(m.name, parts.unit_of(m), queries.latest(m.name)) for m in _HEADLINE]
    table = parts.run_table("Live runs", "Firing alerts, and the latest closed step.", columns)
    charts = [*_charts(_HEADLINE, _RUN), *_charts([METRICS["reward"]], _RUN), _progress(_RUN)]
    return _fill(
        board,
        {
            "Now": [table],
            "All chosen runs, pooled": [_overall(metric) for metric in _HEADLINE],
            "By run": charts,
        },
    )


def one_run() -> Dashboard:
    board = _run_board("run", "one run", "Every metric of one run.")
    custom = f"rlvitals_custom_count_total{{{queries.STREAMS}}}"
    board.with_variable(parts.choice("metric", custom, many=False).label("Own metric").multi(True))
    rows = {"Now": _status(), "Headline": [each.span(12) for each in _charts(_HEADLINE)]}
    for group in dict.fromkeys(metric.group for metric in METRICS.values()):
        rows[group] = _charts(each for each in _group(group) if each.name not in HEADLINE)
    rows["Progress"] = [_progress(_ROLE).span(12), _nonfinite().span(12)]
    rows["Your own metrics"] = [_custom()]
    return _fill(board, rows)


def mismatch() -> Dashboard:
    about = "How far the sampler is from the trainer, and what the correction drops."
    board = _run_board("mismatch", "mismatch and rejection", about)
    rate, k3 = METRICS["rejection_fraction"], METRICS["k3"]
    totals = [rate, METRICS["seq_rejection_fraction"], k3, METRICS["abs_log_ratio"]]
    return _fill(
        board,
        {
            "The whole run, pooled": [_overall(metric) for metric in totals],
            rate.group: [_criteria().span(24), *_charts(_group(rate.group))],
            k3.group: [*_charts(_group(k3.group)), _nonfinite()],
        },
    )


def sidecar() -> Dashboard:
    board = parts.board("sidecar", "sidecar health", "Whether each sidecar is keeping up.")
    board.with_variable(parts.choice("instance", "rlvitals_sidecar_pushes_total", many=True))
    board.link(parts.live_page())
    process = f"{{{queries.SIDECARS}}}"
    name, task, receiver = "{{instance}}", "{{instance}} {{task}}", "{{instance}} {{receiver}}"

    def chart(title: str, about: str, unit: str, expression: str, legend: str = name) -> Panel:
        return parts.chart(title, about, unit, {legend: expression}).min(0)

    up = parts.figure("Up", "1 if the latest scrape worked.", "none", f"up{process}", name)
    broken = f"sum by (instance) (1 - {own('task_up')})"
    failing = parts.figure("Failing tasks", "/healthz says why.", "none", broken, name)
    commit = f"{own_rate('commit_seconds')} / ({own_rate('commits')} > 0)"
    # fmt: off
    rows: dict[str, Sequence[Panel]] = {
        "Now": [parts.lamp(up, "red", "green").span(12),
                parts.lamp(failing, "green", "red").span(12)],
        "Pushes": [
            chart("Pushes", "Pushes stored, with heartbeats.", "reqps", own_rate("pushes")),
            chart("Records", "Records stored, without repeats.", "cps", own_rate("records")),
            chart("Refusals", "Well-formed pushes that were not stored: the database failed, the "
                  "queue was full, or a run passed a limit.", "reqps", own_rate("refusals")),
            chart("Commit time", "The mean, with the wait for the database.", "s", commit),
            chart("Time spent committing", "Near 100%, pushes share larger commits and wait "
                  "longer.", "percentunit", own_rate("commit_seconds")),
            chart("Queue", "Pushes that are not yet durable.", "bytes", own("waiting_bytes")),
        ],
        "Alerts": [
            chart("Alert lag", "The age of the oldest step that the rules have yet to judge.",
                  "s", own("alert_lag_seconds")),
            chart("Notifications waiting", "Empty without receivers.",
                  "none", own("outbox_pending"), receiver),
            chart("Failed deliveries", "Tries that a receiver did not take.",
                  "cps", own_rate("delivery_failures"), receiver),
        ],
        "Process": [
            chart("Task failures", "Failed turns of background work, such as exports.",
                  "cps", own_rate("task_failures"), task),
            chart("CPU", "100% is one core. Linux only.", "percentunit",
                  f"rate(process_cpu_seconds_total{process}[$__rate_interval])"),
            chart("Memory", "Resident memory. Linux only.", "bytes",
                  f"process_resident_memory_bytes{process}"),
        ],
    }
    # fmt: on
    return _fill(board, rows)


def _run_board(name: str, title: str, about: str) -> Dashboard:
    board = parts.board(name, title, about).link(parts.live_page("run"))
    board.with_variable(parts.choice("run", queries.EVERY_STREAM, many=False))
    board.with_variable(_roles()).annotation(parts.alert_marks())
    return board.annotation(parts.notification_marks("run:${run:percentencode}").enable(True))


def _roles() -> parts.Variable:
    series = f"{queries.EVERY_STREAM}{{{queries.RUNS}}}"
    return parts.choice("role", series, many=True).all_value(".*")


def _group(name: str) -> list[Metric]:
    return [metric for metric in METRICS.values() if metric.group == name]


def _charts(metrics: Iterable[Metric], legend: str = _ROLE) -> list[Panel]:
    return [parts.metric_chart(metric, legend) for metric in metrics]


def _status() -> list[Panel]:
    step = parts.figure("Step", "The latest closed step.", "none", queries.latest("step"), _ROLE)
    firing = parts.figure("Alerts", "Alerts that fire now.", "none", queries.firing(), _ROLE)
    panels: list[Panel] = [step, parts.lamp(firing, "green", "red")]
    for metric in _HEADLINE:
        about, value = f"{metric.meaning} At the latest closed step.", queries.latest(metric.name)
        panels.append(parts.figure(metric.name, about, parts.unit_of(metric), value, _ROLE))
    return panels


def _overall(metric: Metric) -> Panel:
    about = f"{metric.meaning} Over all {metric.over} since the first step, with any rolled back."
    return parts.figure(metric.name, about, parts.unit_of(metric), queries.overall(metric)).span(6)


def _progress(legend: str) -> Panel:
    about = "The latest closed step. It falls at a rollback."
    return parts.run_chart("Step", about, "none", queries.latest("step"), legend).span_nulls(False)


def _nonfinite() -> Panel:
    about = "NaN and infinite observations of any metric, since the first step."
    return parts.run_chart("Non-finite", about, "none", queries.latest("nonfinite_total"), _ROLE)


def _criteria() -> Panel:
    metric = replace(METRICS["rejection_fraction"], name="criterion_rejection_fraction")
    rate = queries.pooled(metric, f"{queries.STREAM}, criterion")
    about = "The share of tokens that each criterion alone would reject. They can overlap."
    return parts.run_chart("By criterion", about, "percentunit", rate, "{{criterion}} ({{role}})")


def _custom() -> Panel:
    metric = Metric("custom", group="", over="", formula="", meaning="", signed=True)
    mean = queries.pooled(metric, selector=queries.STREAMS + ", metric=~`${metric:regex}`")
    about = "A metric that is not built in, pooled. Choose more under Own metric."
    return parts.run_chart("$metric", about, "none", mean, _ROLE).repeat("metric").max_per_row(3)


def _fill(board: Dashboard, rows: Mapping[str, Sequence[Panel]]) -> Dashboard:
    number = 0
    for title, panels in rows.items():
        board.with_row(Row(title).id(number := number + 1))
        for panel in panels:
            board.with_panel(panel.id(number := number + 1))
    return board


def render() -> dict[str, str]:
    """Each file's name and text."""
    with warnings.catch_warnings():
        # The SDK favours the v2 schema, which the dashboards API and file provisioning predate.
        warnings.simplefilter("ignore", DeprecationWarning)
        boards = [make().build() for make in (all_runs, one_run, mismatch, sidecar)]
    plain = json.loads(JSONEncoder().encode(boards), object_hook=_without_bad_defaults)
    return {f"{b['uid']}.json": json.dumps(b, indent=2, ensure_ascii=False) + "\n" for b in plain}


def _without_bad_defaults(fields: dict[str, Any]) -> dict[str, Any]:
    """Drop what the SDK adds unasked.

    Grafana's schema has no table footer and no `auto` for these variables, and that placement
    would hide the links and the annotations' switches in a menu.
    """
    unwanted = {"footer", "auto", "auto_count", "auto_min"}
    if fields.get("placement") == "inControlsMenu":
        unwanted.add("placement")
    return {key: value for key, value in fields.items() if key not in unwanted}


if __name__ == "__main__":
    for file_name, text in render().items():
        (FOLDER / file_name).write_text(text, encoding="utf-8")
