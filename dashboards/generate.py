"""Writes the dashboards' JSON from the catalog: `python -m dashboards.generate`."""

import json
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from grafana_foundation_sdk.builders.dashboard import Dashboard, Row
from grafana_foundation_sdk.cog.encoder import JSONEncoder

from dashboards import panels, queries
from dashboards.panels import Panel
from dashboards.queries import sidecar_rate, sidecar_series
from rlvitals.catalog import HEADLINE, METRICS, Metric
from rlvitals_service.store.tallies import MAX_SLICES_PER_LABEL, OTHER_SLICES, SLICED_METRICS

FOLDER = Path(__file__).parent

_HEADLINE = [METRICS[name] for name in HEADLINE]
_ROLE, _RUN = "{{role}}", "{{run}} ({{role}})"


def all_runs() -> Dashboard:
    about = "Every run side by side, and pooled together."
    # Its links carry no variables, because the other dashboards show one run at a time.
    board = panels.empty_dashboard("runs", "all runs", about, shares_variables=False)
    board.with_variable(
        panels.label_variable("run", queries.EVERY_STREAM, many=True).all_value(".*")
    )
    board.with_variable(_roles()).link(panels.live_page()).annotation(panels.alert_annotations())
    board.annotation(panels.notification_annotations().enable(False))
    columns = [("Step", "none", queries.latest("step")), ("Alerts", "none", queries.firing())]
    columns += [(m.name, panels.unit_of(m), queries.latest(m.name)) for m in _HEADLINE]
    table = panels.run_table("Live runs", "Firing alerts, and the latest closed step.", columns)
    charts = [*_charts(_HEADLINE, _RUN), *_charts([METRICS["reward"]], _RUN), _progress(_RUN)]
    return _fill(
        board,
        {
            "Now": [table, panels.state_panel()],
            "All chosen runs, pooled": [_overall(metric) for metric in _HEADLINE],
            "By run": charts,
        },
    )


def one_run() -> Dashboard:
    board = _run_board("run", "one run", "Every metric of one run.")
    custom = f"rlvitals_custom_count_total{{{queries.STREAMS}}}"
    board.with_variable(
        panels.label_variable("metric", custom, many=False).label("Own metric").multi(True)
    )
    rows = {"Now": _status(), "Headline": [each.span(12) for each in _charts(_HEADLINE)]}
    rows["By slice"] = _slices(SLICED_METRICS)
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
            "By slice": [each.span(12) for each in _slices([rate.name, k3.name])],
            rate.group: [_criteria().span(24), *_charts(_group(rate.group))],
            k3.group: [*_charts(_group(k3.group)), _nonfinite()],
        },
    )


def sidecar() -> Dashboard:
    board = panels.empty_dashboard(
        "sidecar", "sidecar health", "Whether each sidecar is keeping up."
    )
    board.with_variable(
        panels.label_variable("instance", "rlvitals_sidecar_pushes_total", many=True)
    )
    board.link(panels.live_page())
    process = f"{{{queries.SIDECARS}}}"
    name, task, receiver = "{{instance}}", "{{instance}} {{task}}", "{{instance}} {{receiver}}"

    def chart(title: str, about: str, unit: str, expression: str, legend: str = name) -> Panel:
        return panels.chart(title, about, unit, {legend: expression}).min(0)

    up = panels.stat_panel("Up", "1 if the latest scrape worked.", "none", f"up{process}", name)
    broken = f"sum by (instance) (1 - {sidecar_series('task_up')})"
    failing = panels.stat_panel("Failing tasks", "/healthz says why.", "none", broken, name)
    commit = f"{sidecar_rate('commit_seconds')} / ({sidecar_rate('commits')} > 0)"
    lights = [
        panels.traffic_light(up, "red", "green"),
        panels.traffic_light(failing, "green", "red"),
    ]
    # fmt: off
    rows: dict[str, Sequence[Panel]] = {
        "Now": [each.span(12) for each in lights],
        "Pushes": [
            chart("Pushes", "Pushes stored, with heartbeats.", "reqps",
                  sidecar_rate("pushes")),
            chart("Records", "Records stored, without repeats.", "cps",
                  sidecar_rate("records")),
            chart("Refusals", "Well-formed pushes that were not stored: the database failed, the "
                  "queue was full, or a run passed a limit.", "reqps",
                  sidecar_rate("refusals")),
            chart("Commit time", "The mean, with the wait for the database.", "s", commit),
            chart("Time spent committing", "Near 100%, pushes share larger commits and wait "
                  "longer.", "percentunit", sidecar_rate("commit_seconds")),
            chart("Queue", "Pushes that are not yet durable.", "bytes",
                  sidecar_series("waiting_bytes")),
        ],
        "Alerts": [
            chart("Alert lag", "The age of the oldest step that the rules have yet to judge.",
                  "s", sidecar_series("alert_lag_seconds")),
            chart("Notifications waiting", "Empty without receivers.",
                  "none", sidecar_series("outbox_pending"), receiver),
            chart("Failed deliveries", "Tries that a receiver did not take.",
                  "cps", sidecar_rate("delivery_failures"), receiver),
        ],
        "Process": [
            chart("Task failures", "Failed turns of background work, such as exports.",
                  "cps", sidecar_rate("task_failures"), task),
            chart("CPU", "100% is one core. Linux only.", "percentunit",
                  f"rate(process_cpu_seconds_total{process}[$__rate_interval])"),
            chart("Memory", "Resident memory. Linux only.", "bytes",
                  f"process_resident_memory_bytes{process}"),
        ],
    }
    # fmt: on
    return _fill(board, rows)


def _run_board(name: str, title: str, about: str) -> Dashboard:
    board = panels.empty_dashboard(name, title, about).link(panels.live_page("run"))
    board.with_variable(panels.label_variable("run", queries.EVERY_STREAM, many=False))
    board.with_variable(_roles()).with_variable(_slice_labels())
    board.annotation(panels.alert_annotations())
    return board.annotation(
        panels.notification_annotations("run:${run:percentencode}").enable(True)
    )


def _roles() -> panels.Variable:
    series = f"{queries.EVERY_STREAM}{{{queries.RUNS}}}"
    return panels.label_variable("role", series, many=True).all_value(".*")


def _slice_labels() -> panels.Variable:
    series = f'{{__name__=~"rlvitals_slice_.+_count_total", {queries.STREAMS}}}'
    return panels.label_variable("label", series, many=True).label("Slice by").all_value(".*")


def _group(name: str) -> list[Metric]:
    return [metric for metric in METRICS.values() if metric.group == name]


def _charts(metrics: Iterable[Metric], legend: str = _ROLE) -> list[Panel]:
    return [panels.metric_chart(metric, legend) for metric in metrics]


def _slices(names: Iterable[str]) -> list[Panel]:
    how = (
        "A line for each value of the labels chosen under Slice by. Past "
        f"{MAX_SLICES_PER_LABEL} values of a label, the rest are pooled as {OTHER_SLICES}."
    )
    return [
        panels.run_chart(
            f"{metric.name} by slice",
            f"{metric.meaning} {how}",
            panels.unit_of(metric),
            queries.by_slice(metric),
            "{{label}}={{slice}} ({{role}})",
        )
        for metric in (METRICS[name] for name in names)
    ]


def _status() -> list[Panel]:
    step = panels.stat_panel(
        "Step", "The latest closed step.", "none", queries.latest("step"), _ROLE
    )
    firing = panels.stat_panel("Alerts", "Alerts that fire now.", "none", queries.firing(), _ROLE)
    stats: list[Panel] = [step, panels.traffic_light(firing, "green", "red")]
    for metric in _HEADLINE:
        about, value = f"{metric.meaning} At the latest closed step.", queries.latest(metric.name)
        stats.append(panels.stat_panel(metric.name, about, panels.unit_of(metric), value, _ROLE))
    return [*stats, panels.state_panel()]


def _overall(metric: Metric) -> Panel:
    about = f"{metric.meaning} Over all {metric.over} since the first step, with any rolled back."
    return panels.stat_panel(
        metric.name, about, panels.unit_of(metric), queries.overall(metric)
    ).span(6)


def _progress(legend: str) -> Panel:
    about = "The latest closed step. It falls at a rollback."
    return panels.run_chart("Step", about, "none", queries.latest("step"), legend).span_nulls(False)


def _nonfinite() -> Panel:
    about = "NaN and infinite observations of any metric, since the first step."
    return panels.run_chart("Non-finite", about, "none", queries.latest("nonfinite_total"), _ROLE)


def _criteria() -> Panel:
    metric = replace(METRICS["rejection_fraction"], name="criterion_rejection_fraction")
    rate = queries.pooled(metric, f"{queries.STREAM}, criterion")
    about = "The share of tokens that each criterion alone would reject. They can overlap."
    return panels.run_chart("By criterion", about, "percentunit", rate, "{{criterion}} ({{role}})")


def _custom() -> Panel:
    metric = Metric("custom", group="", over="", formula="", meaning="", signed=True)
    mean = queries.pooled(metric, selector=queries.STREAMS + ", metric=~`${metric:regex}`")
    about = "A metric that is not built in, pooled. Choose more under Own metric."
    return panels.run_chart("$metric", about, "none", mean, _ROLE).repeat("metric").max_per_row(3)


def _fill(board: Dashboard, rows: Mapping[str, Sequence[Panel]]) -> Dashboard:
    """Add the rows and their panels, each with the next id."""
    number = 0
    for title, row in rows.items():
        board.with_row(Row(title).id(number := number + 1))
        for panel in row:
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
    """Drop the SDK's defaults that do harm.

    Grafana's schema has no table footer and no `auto` for these variables. The placement
    `inControlsMenu` would hide the links and the annotations' switches in a menu.
    """
    unwanted = {"footer", "auto", "auto_count", "auto_min"}
    if fields.get("placement") == "inControlsMenu":
        unwanted.add("placement")
    return {key: value for key, value in fields.items() if key not in unwanted}


if __name__ == "__main__":
    for file_name, text in render().items():
        (FOLDER / file_name).write_text(text, encoding="utf-8")
