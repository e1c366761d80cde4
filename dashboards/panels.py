"""The panels, variables, annotations and links that the dashboards are made of."""

from collections.abc import Mapping, Sequence

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.models import common as kinds
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

from dashboards import queries
from rlvitals.catalog import Metric
from rlvitals.wire import DEFAULT_PORT

Panel = timeseries.Panel | stat.Panel | table.Panel
Link = dashboard.DashboardLink
Variable = dashboard.QueryVariable

TAG = "rlvitals"
_PROMETHEUS = kinds.DataSourceRef("prometheus", "${datasource}")
_GRAFANA = kinds.DataSourceRef("grafana", "-- Grafana --")
# What a link from the table carries over to the run's dashboard.
_LINK_PARAMETERS = "${datasource:queryparam}&${sidecar:queryparam}&${__url_time_range}"


def query(expression: str, legend: str = "", ref: str = "A") -> prometheus.Dataquery:
    built = prometheus.Dataquery().datasource(_PROMETHEUS).ref_id(ref).expr(expression)
    return built.legend_format(legend or "__auto").range()


def chart(title: str, about: str, unit: str, lines: Mapping[str, str]) -> timeseries.Panel:
    """A time series, a third of the page wide. `lines` has the query for each legend."""
    legend = common.VizLegendOptions().show_legend(True).display_mode(kinds.LegendDisplayMode.LIST)
    tooltip = common.VizTooltipOptions().mode(kinds.TooltipDisplayMode.MULTI)
    panel = timeseries.Panel().title(title).description(about).unit(unit).datasource(_PROMETHEUS)
    panel.legend(legend.placement(kinds.LegendPlacement.BOTTOM)).span(8).height(8)
    panel.tooltip(tooltip.sort(kinds.SortOrder.DESCENDING))
    for ref, (name, expression) in zip("ABCDEFGH", lines.items(), strict=False):
        panel.with_target(query(expression, name, ref))
    return panel


def run_chart(title: str, about: str, unit: str, expression: str, legend: str) -> timeseries.Panel:
    """A chart whose lines each belong to a run, and lead to its live page."""
    panel = chart(title, about, unit, {legend: expression})
    # With slow steps, some points have no closed step. The line is drawn across those gaps.
    return panel.span_nulls(True).data_links([live_page("__field.labels.run")])


def metric_chart(metric: Metric, legend: str) -> timeseries.Panel:
    if metric.source:
        expression = queries.latest(metric.name)
        how = "It can't be pooled, so this is the latest closed step at each scrape."
    else:
        expression = queries.pooled(metric)
        how = f"Each point pools the {metric.over} of the steps that closed just before it."
    formula = "" if metric.formula == "as given" else f" Formula: `{metric.formula}`."
    about = f"{metric.meaning}{formula} {how}"
    return run_chart(metric.name, about, unit_of(metric), expression, legend)


def unit_of(metric: Metric) -> str:
    return "percentunit" if metric.fraction else "none"


def stat_panel(title: str, about: str, unit: str, expression: str, legend: str = "") -> stat.Panel:
    """The current value, as a large number."""
    panel = stat.Panel().title(title).description(about).unit(unit).datasource(_PROMETHEUS)
    panel.reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
    panel.graph_mode(kinds.BigValueGraphMode.NONE).color_mode(kinds.BigValueColorMode.NONE)
    return panel.with_target(query(expression, legend).instant()).span(4).height(4)


def state_panel() -> stat.Panel:
    """Each chosen run's state, in words."""
    about = "Running, finished or silent, with the exception that ended one of its processes."
    panel = stat_panel("State", about, "none", queries.state(), "{{run}}: {{state}} {{error}}")
    return panel.text_mode(kinds.BigValueTextMode.NAME).span(24).height(3)


def traffic_light(panel: stat.Panel, at_zero: str, from_one: str) -> stat.Panel:
    """Colour a stat panel: `at_zero` while its value is below 1, and `from_one` otherwise."""
    steps = [model.Threshold(None, at_zero), model.Threshold(1, from_one)]
    thresholds = dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(steps)
    return panel.thresholds(thresholds).color_mode(kinds.BigValueColorMode.BACKGROUND)


def run_table(title: str, about: str, columns: Sequence[tuple[str, str, str]]) -> table.Panel:
    """A row for each role of each run. A column is a heading, a unit and a query."""
    panel = table.Panel().title(title).description(about).datasource(_PROMETHEUS)
    for ref, (heading, unit, expression) in zip("ABCDEFGH", columns, strict=False):
        panel.with_target(query(expression, ref=ref).instant().format(PromQueryFormat.TABLE))
        panel.override_by_name(f"Value #{ref}", _properties(displayName=heading, unit=unit))
    run = "__data.fields.run"
    to_run = Link("Dashboard").url(
        f"/d/rlvitals-run?var-run=${{{run}:percentencode}}&{_LINK_PARAMETERS}"
    )
    links = [to_run.build(), live_page(run).build()]
    panel.override_by_name("run", _properties(links=links))
    panel.with_transformation(model.DataTransformerConfig("merge", options={}))
    hidden = {"excludeByName": {"Time": True}}
    panel.with_transformation(model.DataTransformerConfig("organize", options=hidden))
    return panel.span(24).height(7)


def _properties(**values: object) -> list[model.DynamicConfigValue]:
    return [model.DynamicConfigValue(name, value) for name, value in values.items()]


def live_page(run: str | None = None) -> Link:
    """A link to the page of the run in the variable `run`, or else to the front page."""
    url = "${sidecar:raw}/" + (f"?run=${{{run}:percentencode}}" if run else "")
    return Link("Live page").type(model.DashboardLinkType.LINK).url(url).target_blank(True)


def label_variable(label: str, series: str, *, many: bool) -> Variable:
    """A variable of a label's values. With `many`, it starts at all of them."""
    variable = dashboard.QueryVariable(label).label(label.capitalize()).datasource(_PROMETHEUS)
    variable.query(f"label_values({series}, {label})").sort(model.VariableSort.ALPHABETICAL_ASC)
    variable.refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
    if many:
        variable.multi(True).include_all(True).current(_option("$__all", "All"))
    return variable


def _option(value: str, text: str = "") -> model.VariableOption:
    return model.VariableOption(text=text or value, value=value)


def empty_dashboard(
    name: str, title: str, about: str, shares_variables: bool = True
) -> dashboard.Dashboard:
    """An empty dashboard, with the data source and the links to the others."""
    built = dashboard.Dashboard(f"rlvitals: {title}").uid(f"rlvitals-{name}").description(about)
    built.tags([TAG]).time("now-1h", "now").refresh("10s")
    built.tooltip(model.DashboardCursorSync.CROSSHAIR)
    source = dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus")
    built.with_variable(source.current(_option("prometheus")))
    address = f"http://127.0.0.1:{DEFAULT_PORT}"
    sidecar = dashboard.TextBoxVariable("sidecar").label("Live page").default_value(address)
    sidecar.description("Where your browser finds the sidecar, with no slash at the end.")
    built.with_variable(sidecar.current(_option(address)))
    others = Link("Dashboards").type(model.DashboardLinkType.DASHBOARDS).tags([TAG])
    return built.link(others.as_dropdown(True).keep_time(True).include_vars(shares_variables))


def alert_annotations() -> dashboard.AnnotationQuery:
    """Marks each alert on the charts, from Prometheus's series."""
    marks = dashboard.AnnotationQuery().name("Alerts").datasource(_PROMETHEUS).icon_color("red")
    # Grafana draws an annotation's text as HTML, so the names that senders choose are tags.
    marks.title_format("{{rule}}").text_format("{{severity}}").tag_keys("run,role,metric")
    return marks.enable(True).expr(queries.alerts()).step("5s")


def notification_annotations(*tags: str) -> dashboard.AnnotationQuery:
    """What a receiver of the type `grafana` wrote, with all of these tags."""
    target = dashboard.AnnotationTarget().type("tags").tags([TAG, *tags]).limit(100)
    marks = dashboard.AnnotationQuery().name("Notifications").datasource(_GRAFANA)
    return marks.icon_color("orange").target(target.match_any(False))  # type: ignore[arg-type]
