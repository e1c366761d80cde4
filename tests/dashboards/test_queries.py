"""Every dashboard query, on a real Prometheus that scraped the demo."""

import math
import re
from urllib.parse import quote

import pytest

from tests.support.alertmanager import Inbox
from tests.support.grafana import boards
from tests.support.needs import eventually
from tests.support.prometheus import Prometheus, lint
from tests.support.sidecar import Sidecar

NOT_IN_THE_DEMO = {"ref_k3", "value_loss", "value_clipfrac", "clipfrac_dual", "staleness"}
ODD = "a\\d \"b\" 'c' (.*)|{é},<i>:$x/1"


class Viewer:
    """Fills in variables and asks Prometheus, as Grafana would."""

    def __init__(self, prometheus):
        self.prometheus = prometheus
        self.began = prometheus.scrape()

    def fill(self, text, *runs, interval="1s"):
        names = [re.sub(r"[\\^$*+?.()|[\]{}/]", r"\\\g<0>", run) for run in runs]
        values = {"run": f"({'|'.join(names)})", "role": ".*", "metric": "grad_norm"}
        values |= {"label": ".*", "instance": ".*"}
        text = re.sub(r"\$__(rate_interval|range)", "30m", text).replace("$__interval", interval)
        return re.sub(r"\$\{(\w+):regex\}", lambda m: values[m[1]], text)

    def get(self, path, **fields):
        return self.prometheus.get(f"/api/v1/{path}", **fields)["data"]

    def series(self, expression, *runs):
        end = self.prometheus.scraped_at
        span = {"start": f"{end - math.ceil(end - self.began):.3f}", "end": end, "step": 1}
        return self.get("query_range", query=self.fill(expression, *runs), **span)["result"]

    def marks(self, board, run):
        """The alerts marked at a new scrape, when the point before it is the last scrape."""
        before = self.prometheus.scraped_at
        interval = f"{round(1000 * (self.prometheus.scrape() - before))}ms"
        expression = self.fill(board["annotations"]["list"][0]["expr"], run, interval=interval)
        return [(labels["run"], labels["rule"]) for labels, _ in self.prometheus.query(expression)]

    def value(self, board, kind, title, *runs):
        [panel] = [p for p in boards()[board]["panels"] if (p["type"], p["title"]) == (kind, title)]
        return self.prometheus.value(self.fill(panel["targets"][0]["expr"], *runs))

    def empty_panels(self, *runs):
        empty = set()
        for board in boards().values():
            for panel in board["panels"]:
                for target in panel.get("targets", []):
                    found = self.series(target["expr"], *runs)
                    assert all(math.isfinite(float(v)) for s in found for _, v in s["values"])
                    if "sidecar" not in board["uid"]:
                        assert not any("instance" in each["metric"] for each in found)
                    if not found:
                        empty.add(panel["title"])
        return empty

    def push(self, sidecar, run, step, stats):
        sidecar.step(run, step, stats)
        self.prometheus.scrape()
        assert self.value("run", "stat", "Step", run) == step


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    """A scraped sidecar, whose alerts go to a mock of Grafana."""
    folder = tmp_path_factory.mktemp("watched")
    with Inbox() as grafana:
        config = folder / "rlvitals.toml"
        config.write_text(
            f'[[receivers]]\ntype = "grafana"\nurl = "{grafana.url}/g"\n'
            'headers = { Authorization = "Bearer hush" }\n'
        )
        sidecar = Sidecar(folder, "--config", config).start()
        try:
            with Prometheus(folder, sidecar.port) as prometheus:
                yield sidecar, Viewer(prometheus), grafana
        finally:
            sidecar.stop()


def test_every_query_finds_the_demo(watched):
    sidecar, viewer, _ = watched
    demo = sidecar.command("demo", "--exit", "--url", sidecar.url)
    assert demo.returncode == 0, demo.stderr
    viewer.prometheus.scrape()
    assert viewer.value("run", "stat", "Step", "demo") == 99
    assert viewer.empty_panels("demo") == NOT_IN_THE_DEMO

    for name in ("rejection_fraction", "k3", "approxkl", "clipfrac"):
        points = sidecar.points("demo", name)
        mean = sum(p["sum"] for p in points) / sum(p["count"] for p in points)
        assert viewer.value("runs", "stat", name, "demo") == pytest.approx(mean, rel=1e-9)

    for board in boards().values():
        for variable in board["templating"]["list"]:
            if variable["type"] == "query":
                match, label = re.fullmatch(
                    r"label_values\((.+), (\w+)\)", variable["query"]
                ).groups()
                assert viewer.get(
                    f"label/{label}/values", **{"match[]": viewer.fill(match, "demo")}
                )

    for step in range(2):
        viewer.push(sidecar, "ppo", step, dict.fromkeys(NOT_IN_THE_DEMO, 0.5))
    assert not viewer.empty_panels("demo", "ppo")


def test_steps_and_runs_pool_by_their_counts(watched):
    sidecar, viewer, _ = watched
    for step, (total, count) in enumerate([(0, 0), (5, 10), (0, 990)]):
        stats = {"clipfrac": {"sum": total, "count": count}}
        viewer.push(sidecar, ODD, step, stats | {"k1": {"sum": total - count, "count": count}})
    viewer.push(sidecar, "other", 0, {"clipfrac": {"sum": 6, "count": 100}})
    # Averaging the steps' means would give 0.25 and -0.75, and the runs' 0.0325.
    assert viewer.value("run", "timeseries", "clipfrac", ODD) == pytest.approx(5 / 1000)
    assert viewer.value("run", "timeseries", "k1", ODD) == pytest.approx(-995 / 1000)
    assert viewer.value("runs", "stat", "clipfrac", ODD) == pytest.approx(5 / 1000)
    assert viewer.value("runs", "stat", "clipfrac", ODD, "other") == pytest.approx(11 / 1100)


def test_one_bad_environment_shows_in_the_slice_panels(watched, run):
    sidecar, viewer, _ = watched
    for step, count in enumerate((20, 10, 30)):
        parts = {"math": {"sum": 1, "count": 1000}, ODD: {"sum": 4, "count": count}}
        records = [
            {"step": step, "slice": {"env": env}, "stats": {"k3": s, "reward": s | {"sum": -2}}}
            for env, s in parts.items()
        ]
        sidecar.push(run, *records, {"step": step, "last": True, "stats": {}})
        viewer.prometheus.scrape()

    def lines(title):
        [panel] = [each for each in boards()["run"]["panels"] if each["title"] == title]
        found = viewer.prometheus.query(viewer.fill(panel["targets"][0]["expr"], run))
        return {(labels["label"], labels["slice"]): value for labels, value in found}

    # `increase` misses the first step. Averaging the other two would give 0.27.
    assert lines("k3 by slice") == pytest.approx({("env", "math"): 0.001, ("env", ODD): 0.2})
    assert lines("reward by slice")["env", "math"] == pytest.approx(-0.002)
    total = viewer.prometheus.value(f'sum(rlvitals_k3_count_total{{run="{run}"}})')
    assert total == 3060


def test_the_state_panel_says_how_each_run_ended(watched):
    sidecar, viewer, _ = watched
    for run in ("goes-on", "ends", "raises"):
        sidecar.step(run, 0, {"k3": 1})
    sidecar.push("ends", closed=True)
    sidecar.push("raises", closed=True, error=f"KeyError: {ODD}")
    viewer.prometheus.scrape()
    [panel] = [each for each in boards()["runs"]["panels"] if each["title"] == "State"]
    expression = viewer.fill(panel["targets"][0]["expr"], "goes-on", "ends", "raises")
    assert {labels.pop("run"): labels for labels, _ in viewer.prometheus.query(expression)} == {
        "goes-on": {"state": "running"},
        "ends": {"state": "finished"},
        "raises": {"state": "silent", "error": f"KeyError: {ODD}"},
    }
    assert lint(sidecar.get("/metrics")) == ""


def test_an_alert_is_marked_for_as_long_as_it_fires(watched, run):
    sidecar, viewer, _ = watched
    for step in range(12):
        sidecar.step(run, step, {"rejection_fraction": 0.9})
    assert sidecar.alerts(run=run)
    viewer.prometheus.scrape()
    for name in ("runs", "run", "mismatch"):
        assert viewer.marks(boards()[name], run) == [(run, "mask_rate")]


def test_a_spike_between_two_scrapes_is_marked_both_ways(watched):
    sidecar, viewer, grafana = watched
    run = f"{ODD} spike"
    rates = [20, 22, 18, 25, 19] * 6 + [310] + [20, 22, 18, 25, 19] * 4
    stats = [{"rejection_fraction": {"sum": rate, "count": 1000}} for rate in rates]
    viewer.push(sidecar, run, 0, stats[0])
    records = [{"step": n, "last": True, "stats": s} for n, s in enumerate(stats)]
    sidecar.push(run, *records[1:])
    [alert] = sidecar.alerts(run=run)
    assert viewer.marks(boards()["run"], run) == [(run, "mask_rate")]
    assert viewer.marks(boards()["run"], run) == []
    notifications, encoded = boards()["run"]["annotations"]["list"][1], quote(run, safe="")

    def posted():
        return [body for body in grafana.bodies if encoded in body["text"]]

    eventually(lambda: len(posted()) == 2)
    began, ended = posted()
    assert grafana.posts[0].path == "/g/api/annotations"
    assert grafana.posts[0].headers["Authorization"] == "Bearer hush"
    assert began["time"] == pytest.approx(alert["fired_at"] * 1000, abs=1000)
    wanted = {t.replace("${run:percentencode}", encoded) for t in notifications["target"]["tags"]}
    assert wanted | {"state:firing"} <= set(began["tags"])
    assert wanted | {"state:resolved"} <= set(ended["tags"])
    assert "&lt;i&gt;" in began["text"]
    assert "<i>" not in began["text"]
    story = f"{sidecar.url}/?run={encoded}&amp;alert={alert['id']}&amp;incident=1"
    assert f'href="{story}"' in began["text"]
